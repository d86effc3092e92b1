"""Builds the token table of prompts, with each row's prefill and the positions of its token choices."""

import re
from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError
from basinscope.core.ragged import compute_offsets
from basinscope.model.chat_template import Messages
from basinscope.model.formatting import PromptFormat, PromptRenderer, RowFormatter, TokenizerLike, encode_prompts
from basinscope.prompts.conversations import parse_messages
from basinscope.store.schema.token_choices import get_span_column
from basinscope.store.schema.tokens import TokenTable
from basinscope.tokenization.spans import SpanError, SpanLocator, combine_span_errors


@dataclass(frozen=True)
class TokenTableBuilder:
    model: TokenizerLike
    formatting: PromptFormat
    chat_time: datetime | None
    range_choices: Sequence[str]
    """The token choices whose positions the store records."""
    is_text_renamed: bool = False
    """Whether the prompts come from other columns, so that the table holds the file's own `text` as `source_text`."""
    json_columns: Collection[str] = ()
    is_legacy: bool = False
    """These two are those of the `PromptTable`."""
    option: str = "--tokens"
    """The option that error messages name."""
    includes_first_token: bool = False
    """Whether a span of several tokens may start at position 0. With `is_legacy`, it always may."""

    def build(
        self, table: pd.DataFrame, chats: Mapping[int, Messages], formats: Sequence[PromptFormat] | None = None
    ) -> tuple[TokenTable, int]:
        """Return the tokens of `table`, and the number of truncated prompts.

        `chats` is keyed by the table's index. `formats` replace those that `formatting` gives each row.
        """
        prompt_ids, formatting = table["id"].tolist(), self.formatting
        contents = [chats.get(row, text) for row, text in zip(table.index, table["text"], strict=True)]
        table = restore_text_column(table, self.is_text_renamed)
        formats = self.fill_formats(table) if formats is None else formats
        includes_first_token = self.includes_first_token or self.is_legacy
        renderer, span_errors = PromptRenderer(self.model, formatting, self.chat_time), list[SpanError]()
        columns = {
            name: table[name].tolist() for name in ("id", *filter(None, map(get_span_column, self.range_choices)))
        }
        ranges = {choice: np.empty((len(table), 2), np.int32) for choice in self.range_choices}

        def render(row: int, content: str | Messages, prefill: str | None) -> str:
            return renderer.render(prompt_ids[row], content, replace(formats[row], prefill=prefill or None))[0]

        texts, lengths, ids, ends, last_user, truncated_count = [], [], array("i"), array("i"), array("i"), 0
        for row, prompt in enumerate(
            encode_prompts(self.model, prompt_ids, contents, formatting, self.chat_time, formats)
        ):
            texts.append(prompt.text)
            lengths.append(len(prompt.ids))
            ids.fromlist(prompt.ids)
            ends.frombytes(prompt.ends.tobytes())
            last_user.append(prompt.last_user)
            truncated_count += prompt.truncated
            for choice, positions in ranges.items():
                cells = {name: values[row] for name, values in columns.items()}
                locator = SpanLocator(
                    cells,
                    contents[row],
                    formats[row].prefill,
                    prompt,
                    partial(render, row),
                    includes_first_token,
                    self.option,
                )
                try:
                    positions[row] = locator.find_token_range(choice)
                except SpanError as error:
                    span_errors.append(error.with_traceback(None))
        if span_errors:
            raise combine_span_errors(span_errors)
        ids_array, ends_array, last_user_array = (np.asarray(values, np.int32) for values in (ids, ends, last_user))
        text_array, offsets = np.array(texts, dtype=object), compute_offsets(lengths)
        return TokenTable(text_array, ids_array, ends_array, offsets, last_user_array, ranges), truncated_count

    def fill_formats(self, table: pd.DataFrame) -> list[PromptFormat]:
        """Return each row's format, with the fields of `--system` and `--prefill` filled in."""
        formatter = RowFormatter(self.formatting, list(table), is_legacy=self.is_legacy)
        return formatter.fill_rows(restore_text_column(table, self.is_text_renamed), self.json_columns)

    def add_missing_ranges(self, stored: TokenTable, table: pd.DataFrame, chat_columns: Collection[str]) -> TokenTable:
        """Locate new token choices in stored prompts, by rendering `table`, the stored prompt table, again."""
        if not (choices := [choice for choice in self.range_choices if choice not in stored.ranges]):
            return stored
        chats = _parse_stored_chats(table, chat_columns, self.is_legacy)
        tokens, _ = replace(self, range_choices=choices).build(table, chats)
        for row, prompt_id in enumerate(table["id"]):
            if tokens.get_ids(row) != stored.get_ids(row):
                raise InputError(
                    f"Stored prompt {prompt_id!r} gets other tokens with these options, so --tokens {choices[0]} "
                    "cannot be located in it. Pass the prompt file and options of its capture, or choose another --out."
                )
        return replace(stored, ranges=stored.ranges | tokens.ranges)


def restore_text_column(table: pd.DataFrame, is_text_renamed: bool) -> pd.DataFrame:
    """A span or a prefill that names `text` means the prompt file's column, which `table` may hold as `source_text`."""
    source_columns = [name for name in table if re.fullmatch("(source_)+text", name)]
    return table.assign(text=table[max(source_columns, key=len)]) if is_text_renamed and source_columns else table


def _parse_stored_chats(table: pd.DataFrame, chat_columns: Collection[str], is_legacy: bool) -> dict[int, Messages]:
    chats = {}
    for column in table.columns.intersection(list(chat_columns)):
        for row, cell in enumerate(table[column]):
            if messages := parse_messages(cell, f"Stored row {row}", is_legacy=is_legacy):
                chats[row] = messages
    return chats
