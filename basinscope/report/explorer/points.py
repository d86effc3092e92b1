"""The points that the page embeds: their prompts' texts, and the characters that each vector was read from."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from basinscope.plots.style import slice_evenly
from basinscope.report.explorer.encoding import encode_array
from basinscope.store.conversions import build_point_table
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey
from basinscope.store.schema.token_choices import is_mean_choice
from basinscope.store.schema.tokens import TokenTable

MAX_POINTS = 200_000
MAX_TEXT_LENGTH = 50_000_000
"""The total of the embedded texts, in characters. Above it the page has fewer prompts, since no text is truncated."""


@dataclass
class PagePoints:
    """The vectors of an even sample of the prompts: one per prompt, or for `--tokens all` one per token."""

    store: StoreReader
    prompt_rows: np.ndarray
    table: pd.DataFrame
    """One row per point, indexed by the row of its prompt in the store."""
    indices: np.ndarray
    """The index of each point in a layer's full dataset."""
    are_tokens: bool

    @classmethod
    def from_store(cls, store: StoreReader, keys: list[ActivationKey]) -> PagePoints:
        rows = np.arange(min(map(store.get_readable_prompts, keys)))
        table = build_point_table(store, keys[0], rows)
        text_length = int(store.prompts["text"].str.len().sum())
        fraction = min(MAX_POINTS / len(table), MAX_TEXT_LENGTH / max(1, text_length))
        rows = rows[slice_evenly(len(rows), max(1, int(len(rows) * fraction)))]
        indices = np.flatnonzero(table.index.isin(rows))
        return cls(store, rows, table.iloc[indices], indices, keys[0].tokens == "all")

    @cached_property
    def ids(self) -> pd.Index:
        return pd.Index(self.table["id"])

    @cached_property
    def prompts(self) -> pd.DataFrame:
        return self.store.prompts.iloc[self.prompt_rows]

    @cached_property
    def _tokens(self) -> TokenTable | None:
        return self.store.tokens if self.store.manifest.token_count else None

    def encode_texts(self, token_choices: set[str]) -> dict[str, Any]:
        tokens = self._tokens
        return {
            "ids": self.prompts["id"].tolist(),
            "texts": self.prompts["text"].tolist(),
            "promptIndices": encode_array(self.prompt_rows.searchsorted(self.table.index)),
            "spans": {choice: self._encode_spans(tokens, choice) for choice in sorted(token_choices)} if tokens else {},
        }

    def _encode_spans(self, tokens: TokenTable, choice: str) -> dict[str, Any]:
        """Encode the text that the model was given, and each point's characters in it, in UTF-16 code units."""
        rows, spans = self.prompt_rows.tolist(), []
        marked_texts = self.store.read_marked_texts(choice, rows, tokens)
        for row, (text, start, stop) in zip(rows, marked_texts, strict=True):
            if choice == "all":
                spans += self.find_token_ranges(row, tokens.get_range(choice, row))
            else:
                spans += _convert_to_utf16(text, [(start, stop) if stop else (-1, -1)])
        starts, ends = np.array(spans).T
        wrappers = _encode_wrappers(self.prompts["text"].tolist(), [marked.text for marked in marked_texts])
        return {
            **wrappers,
            "starts": encode_array(starts),
            "ends": encode_array(ends),
            "isMean": is_mean_choice(choice),
        }

    def find_token_ranges(self, row: int, positions: Iterable[int]) -> list[tuple[int, int]]:
        """Return the characters of each token in the text that the model was given, in UTF-16 code units."""
        tokens = self._tokens or self.store.tokens
        ranges = [tokens.get_character_range(range(position, position + 1), row) for position in positions]
        return _convert_to_utf16(tokens.text[row], ranges)

    def read_texts(self, token_choice: str, rows: np.ndarray, ids: np.ndarray) -> list[str]:
        """Return the text of each of a dataset's points: that of its prompt, or for `all` that of its token."""
        if token_choice != "all" or self._tokens is None:
            return self.store.prompts["text"].iloc[rows].tolist()
        token_texts = {row: self._tokens.get_token_texts(row) for row in np.unique(rows)}
        return [token_texts[row][int(point_id.rpartition(":")[2])] for row, point_id in zip(rows, ids, strict=True)]


def _encode_wrappers(texts: list[str], rendered_texts: list[str]) -> dict[str, Any]:
    """A wrapper is the list of strings that, joined by a prompt's text, give the text that was tokenized.

    Most prompts share one, such as a chat template's prefix and suffix.
    """
    indices: dict[tuple[str, ...], int] = {}
    codes = []
    for text, rendered in zip(texts, rendered_texts, strict=True):
        parts = tuple(rendered.rsplit(text, 1)) if text else (rendered,)
        codes.append(indices.setdefault(parts, len(indices)))
    return {"wrappers": list(indices), "wrapperCodes": encode_array(codes)}


def _convert_to_utf16(text: str, ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """JavaScript counts a code point above U+FFFF twice."""
    if text.isascii():
        return ranges
    wide = [match.start() for match in re.finditer("[\U00010000-\U0010ffff]", text)]
    return [(start + bisect_left(wide, start), end + bisect_left(wide, end)) for start, end in ranges]
