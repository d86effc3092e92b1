"""A saved column's values. They overlay the captured table, which never changes, so a capture can resume or append."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xxhash
from pydantic import BaseModel

from basinscope.core.errors import DamagedStoreError, InputError, format_choices
from basinscope.prompts.columns import EXCLUDED_LABEL
from basinscope.store.array_reader import ArrayReader
from basinscope.store.backends.payloads import encode_payload
from basinscope.store.schema.checksums import compute_checksum


class ColumnCells(BaseModel):
    rows: list[str]
    """Keys of `PromptRows`. A prompt without one keeps its captured value, or is empty."""
    values: list[str]
    replaced: list[str] | None
    """The captured value that each one replaced. None if that is unknown, as before format 4."""

    @classmethod
    def parse(cls, values: Any) -> ColumnCells:
        try:
            cells = cls.model_validate(values)
            if not len(cells.rows) == len(cells.values) == len(cells.replaced or cells.rows):
                raise ValueError("the lengths differ")
        except ValueError as error:
            raise DamagedStoreError("its values are invalid") from error
        return cells

    def encode(self) -> dict[str, bytes]:
        return encode_payload({}, dict(self))


@dataclass
class AppliedColumn:
    values: pd.Series
    """One for each planned prompt."""
    has_labels: bool
    unmatched_count: int
    """The saved values of prompts that the store no longer has."""
    conflict_count: int
    """The saved values that are not used, because a later capture gave their prompts other values."""

    @cached_property
    def is_empty(self) -> bool:
        return bool((self.values == "").all())

    @cached_property
    def checksum(self) -> str:
        """A suffix says whether `EXCLUDED_LABEL` is missing or a value. Formats 1 to 3 recorded none."""
        suffix = f":{int(self.has_labels)}" if (self.values == EXCLUDED_LABEL).any() else ""
        return compute_checksum(self.values.tolist()) + suffix


class PromptRows:
    """Matches saved cells to a store's prompts."""

    def __init__(self, store: ArrayReader) -> None:
        self._store = store

    @cached_property
    def keys(self) -> list[str]:
        """The text's hash and the id, since ids alone, such as row numbers, recur after `capture --overwrite`."""
        fallback = str(self._store.manifest.provenance.get("vectors_fingerprint"))  # for an import without text
        ids, texts = (self._store.captured_prompts[name].tolist() for name in ("id", "text"))
        return [
            f"{xxhash.xxh32_hexdigest((text or fallback).encode())}:{prompt_id}"
            for prompt_id, text in zip(ids, texts, strict=True)
        ]

    def find_rows(self, ids: Iterable[object]) -> np.ndarray:
        requested, stored = pd.Index(list(map(str, ids)), dtype="str"), self._store.captured_prompts["id"]
        rows = pd.Index(stored).get_indexer(requested)
        if len(unknown := requested[rows < 0]):
            raise InputError(
                f"The store has no prompt for {len(unknown):,} id(s): {format_choices(unknown, 5)}. "
                f"Its ids are {format_choices(stored, 3)}. Correct those ids, or remove their rows."
            )
        return rows

    def apply_cells(self, name: str, cells: ColumnCells, has_labels: bool) -> AppliedColumn:
        rows, values, column = self._match_keys(cells.rows), np.array(cells.values, object), self._read_captured(name)
        is_matched = is_used = rows >= 0
        if cells.replaced is not None and name in self._store.manifest.captured_columns:
            captured = column[rows]
            is_conflict = (captured != "") & (captured != np.array(cells.replaced, object)) & (captured != values)
            is_used = is_matched & ~is_conflict
        column[rows[is_used]] = values[is_used]
        counts = int((~is_matched).sum()), int((is_matched & ~is_used).sum())
        return AppliedColumn(pd.Series(column, dtype="str"), has_labels, *counts)

    def update_cells(
        self, name: str, cells: ColumnCells | None, rows: Sequence[int] | np.ndarray, values: Iterable[str]
    ) -> ColumnCells:
        """Return `cells` with `values` at the row indices `rows`, and with every replaced value recorded."""
        captured, merged = self._read_captured(name), dict[str, tuple[str, str]]()
        if cells:
            replaced = cells.replaced or np.append(captured, "")[self._match_keys(cells.rows)].tolist()
            merged.update(zip(cells.rows, zip(cells.values, replaced, strict=True), strict=True))
        merged.update((self.keys[row], (value, captured[row])) for row, value in zip(rows, values, strict=True))
        pairs = merged.values()
        return ColumnCells(rows=list(merged), values=[pair[0] for pair in pairs], replaced=[pair[1] for pair in pairs])

    def select_cells(self, cells: ColumnCells) -> ColumnCells:
        """Return the cells of the store's prompts, and no others."""
        indices = np.flatnonzero(self._match_keys(cells.rows) >= 0).tolist()
        return ColumnCells(**{name: values and [values[index] for index in indices] for name, values in cells})

    def _match_keys(self, keys: list[str]) -> np.ndarray:
        """The row index of each key, or -1."""
        return np.arange(len(keys)) if keys == self.keys else pd.Index(self.keys).get_indexer(keys)

    def _read_captured(self, name: str) -> np.ndarray:
        table = self._store.captured_prompts
        return np.array(table[name], object) if name in table else np.full(len(table), "", object)
