"""The text around the tokens on which a feature is active, from the stored token offsets."""

from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.sources import read_last_tokens
from basinscope.analysis.features.maxima import FeatureBlock

EXAMPLE_COUNT = 10
"""The number of strongest prompts that a feature's examples and its top tokens come from."""
_QUANTILES, _EXAMPLES_PER_QUANTILE = (0.75, 0.5, 0.25), 2
_TOP_TOKEN_COUNT = 3
_SHORT_WINDOW, _LONG_WINDOW = (6, 3), (24, 8)
"""The numbers of tokens before and after the marked one."""
_MAX_EXCERPT_LENGTH = 200


class ContextReader:
    """A point is an index into the `full_dataset`. Without token offsets, a context is the start of the prompt."""

    def __init__(self, dataset: Dataset) -> None:
        assert dataset.store is not None
        store, points = dataset.store, dataset.full_dataset
        self._rows, self._prompts = points.rows, store.prompts
        self._has_all_tokens, self._is_inlier = dataset.activation_key.tokens == "all", dataset.is_inlier
        last_tokens = read_last_tokens(store, dataset.activation_key, points.rows, points.ids)
        self._has_offsets = bool(last_tokens and store.tokens.ends.any())
        if last_tokens and self._has_offsets:
            self._tokens, self._texts = store.tokens, store.tokens.text.tolist()
            self._indices = self._tokens.offsets[points.rows] + last_tokens[1]

    def format_contexts(self, points: np.ndarray) -> list[str]:
        """Return a line such as `…my new «card» has not…` for each point."""
        if not self._has_offsets:
            return self._read_excerpts(points)
        # A prompt's last tokens may be its template's, so a single token choice needs more of those before them.
        window = _SHORT_WINDOW if self._has_all_tokens else _LONG_WINDOW
        contexts = []
        for row, left, start, end, right in self._find_characters(points, window):
            text = self._texts[row]
            if stripped := text[start:end].lstrip():
                start = end - len(stripped)
            prefix, suffix = "…" * (left > 0), "…" * (right < len(text))
            contexts.append(f"{prefix}{text[left:start].lstrip(' ')}«{text[start:end]}»{text[end:right]}{suffix}")
        return contexts

    def list_top_tokens(self, block: FeatureBlock) -> list[list[str]]:
        """Return each feature's tokens of largest total activation, among the peaks of its strongest prompts."""
        top_tokens: list[list[str]] = [[] for _ in block.features]
        if self._has_offsets:
            (entries, lengths), (codes, texts) = block.select_strongest(EXAMPLE_COUNT), self._token_codes
            keys = [np.arange(len(lengths)).repeat(lengths), codes[block.peak_points[entries]]]
            totals = pd.Series(block.maxima.data[entries]).groupby(keys, sort=False).sum()
            best = totals.sort_values(ascending=False, kind="stable").groupby(level=0).head(_TOP_TOKEN_COUNT)
            for column, code in best.index.tolist():
                top_tokens[column].append(texts[code])
        return top_tokens

    def collect_examples(self, block: FeatureBlock, column: int) -> dict[int, dict[str, Any]]:
        """Return, by point, a feature's strongest prompts, whose `quantile` is None, and a few at each quantile."""
        count = int(block.counts[column])
        quantiles: dict[int, float | None] = dict.fromkeys(range(min(count, EXAMPLE_COUNT)))
        for quantile in _QUANTILES:
            first_rank = int((1 - quantile) * count)
            for rank in range(first_rank, min(count, first_rank + _EXAMPLES_PER_QUANTILE)):
                quantiles.setdefault(rank, quantile)
        entries = block.maxima.indptr[column] + np.array(list(quantiles))
        points, activations = block.peak_points[entries], block.codes[:, [column]].toarray()[:, 0]
        return {
            point: {
                "id": self._prompts["id"].iat[self._rows[point]],
                "quantile": quantile,
                "activation": float(activations[point]),
            }
            | self._describe_tokens(point, activations)
            for point, quantile in zip(points, quantiles.values(), strict=True)
        }

    def _describe_tokens(self, point: int, activations: np.ndarray) -> dict[str, Any]:
        """An activation is None for a token that has no codes, or that is an outlier."""
        if not self._has_offsets:
            excerpts = self._read_excerpts(np.array([point]))
            return {"position": None, "start": 0, "token_count": 1, "tokens": excerpts, "activations": [None]}
        row, (before, after) = self._rows[point], _LONG_WINDOW
        offset, length = self._tokens.offsets[row], int(self._tokens.offsets[row + 1] - self._tokens.offsets[row])
        position = int(self._indices[point] - offset)
        start, stop = max(0, position - before), min(length, position + after + 1)
        first_point, stop_point = self._indices.searchsorted([offset + start, offset + stop])
        values: list[float | None] = [None] * (stop - start)
        for other in first_point + np.flatnonzero(self._is_inlier[first_point:stop_point]):
            values[self._indices[other] - offset - start] = float(activations[other])
        bounds = [0, *self._tokens.ends[offset : offset + stop].tolist()][start:]
        tokens = [self._texts[row][left:right] for left, right in pairwise(bounds)]
        return {"position": position, "start": start, "token_count": length, "tokens": tokens, "activations": values}

    @cached_property
    def _token_codes(self) -> tuple[np.ndarray, list[str]]:
        """The distinct texts of the points' tokens, without surrounding spaces, and each point's index in them."""
        spans = self._find_characters(np.arange(len(self._rows)), (0, 0))
        tokens = (self._texts[row][start:end] for row, _, start, end, _ in spans)
        indices: dict[str, int] = {}
        return np.array([indices.setdefault(token.strip() or token, len(indices)) for token in tokens]), list(indices)

    def _find_characters(self, points: np.ndarray, window: tuple[int, int]) -> zip[tuple[int, int, int, int, int]]:
        """Return each point's prompt row, and the characters at which its window and its token start and end."""
        rows, indices, ends = self._rows[points], self._indices[points], self._tokens.ends
        first, last = self._tokens.offsets[rows], self._tokens.offsets[rows + 1] - 1
        left, start = (np.where(index > first, ends[index.clip(1) - 1], 0) for index in (indices - window[0], indices))
        start = np.minimum(start, ends[indices] - 1).clip(0)  # the tokens of one character's bytes have the same end
        right = ends[np.minimum(indices + window[1], last)]
        return zip(rows.tolist(), left.tolist(), start.tolist(), ends[indices].tolist(), right.tolist(), strict=True)

    def _read_excerpts(self, points: np.ndarray) -> list[str]:
        texts = self._prompts["text"].iloc[self._rows[points]]
        return [text if len(text) <= _MAX_EXCERPT_LENGTH else f"{text[:_MAX_EXCERPT_LENGTH]}…" for text in texts]
