"""`--remove`: subtracts the least-squares prediction from a column. The vectors keep their overall mean."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from basinscope.analysis.data.full_dataset import FullDataset
from basinscope.core.errors import InputError
from basinscope.prompts.columns import NonNumericColumnError, is_analysis_column, read_labels, read_numbers


@dataclass(frozen=True)
class ColumnCoding:
    """A code is a numeric column's value, or an index into `categories`. The vector of a NaN code is not changed."""

    column: str
    categories: list[str] | None

    @classmethod
    def infer(cls, values: pd.Series, prompt_count: int) -> ColumnCoding:
        """A column is numeric if all of its cells are, unless it holds an analysis's labels."""
        column, categories = str(values.name), sorted(read_labels(values).dropna().unique())
        if not categories:
            raise InputError(f"No selected prompt has a value in column {column!r}. Choose another --remove.")
        try:
            is_numeric = not is_analysis_column(values) and np.isfinite(read_numbers(values)).any()
        except NonNumericColumnError:
            is_numeric = False
        if not is_numeric and len(categories) == prompt_count:
            raise InputError(
                f"Every prompt has its own value in column {column!r}, so --remove would leave nothing. "
                "Choose a column of shared values or of numbers."
            )
        return cls(column, None if is_numeric else categories)

    def encode(self, values: pd.Series) -> np.ndarray:
        if self.categories is None:
            return np.where(np.isfinite(numbers := read_numbers(values)), numbers, np.nan)
        return np.where((indices := pd.Index(self.categories).get_indexer(read_labels(values))) < 0, np.nan, indices)

    def compute_sums(self, vectors: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """The sufficient statistics of a block, which add up over blocks."""
        return self._build_design(codes).T @ vectors

    def solve(self, sums: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """The effects: a vector for each category, or an intercept and a slope. A category with no code gets 0."""
        codes = codes[~np.isnan(codes)]
        if not len(codes):
            return np.zeros_like(sums)
        if self.categories is None:
            slope = (sums[1] - codes.mean() * sums[0]) / (len(codes) * codes.var() if np.ptp(codes) else np.inf)
            return np.stack([-codes.mean() * slope, slope])
        sizes = np.bincount(codes.astype(int), minlength=len(sums))[:, None]
        return np.where(sizes > 0, sums / np.maximum(sizes, 1) - sums.sum(axis=0) / len(codes), 0)

    def subtract(self, effects: np.ndarray, vectors: np.ndarray, codes: np.ndarray) -> np.ndarray:
        return (vectors - self._build_design(codes) @ effects).astype(np.result_type(vectors.dtype, np.float32))

    def _build_design(self, codes: np.ndarray) -> csr_array:
        rows = np.flatnonzero(~np.isnan(codes))
        if self.categories is None:
            return csr_array(np.column_stack([~np.isnan(codes), np.nan_to_num(codes)]))
        return csr_array((np.ones(len(rows)), (rows, codes[rows].astype(int))), (len(codes), len(self.categories)))


@dataclass(frozen=True)
class Removal:
    """The removal of a column from the points `source`, which can be fitted on any of them."""

    coding: ColumnCoding
    source: FullDataset
    codes: np.ndarray

    @classmethod
    def create(cls, source: FullDataset, column: str) -> Removal:
        coding = ColumnCoding.infer(source.prompts[column], len(np.unique(source.rows)))
        return cls(coding, source, coding.encode(source.prompts[column]))

    def fit_effects(self, is_fitted: np.ndarray) -> np.ndarray:
        codes = np.where(is_fitted, self.codes, np.nan)
        return self.coding.solve(np.sum(self.source.map_blocks(self.coding.compute_sums, codes), axis=0), codes)

    def compute_residuals(self, is_fitted: np.ndarray) -> np.ndarray:
        return self.subtract_effects(self.fit_effects(is_fitted)).vectors

    def describe(self) -> list[str]:
        """Notes for the user."""
        column, categories = self.coding.column, self.coding.categories
        notes = [
            f"Removed column {column!r}, {f'with its {len(categories):,} values' if categories else 'as a number'}."
        ]
        if count := len(np.unique(self.source.rows[np.isnan(self.codes)])):
            notes.append(f"{count:,} prompt(s) have no value of {column!r}, so nothing was removed there.")
        return notes

    def subtract_effects(self, effects: np.ndarray) -> FullDataset:
        subtract, vectors = partial(self.coding.subtract, effects), self.source.vectors
        if not self.source.is_lazy:
            return replace(self.source, vectors=self.source.map_points(subtract, self.codes))
        import dask.array

        codes = dask.array.from_array(self.codes, chunks=vectors.chunks[:1])
        residuals = dask.array.blockwise(subtract, "ij", vectors, "ij", codes, "i", meta=np.empty((0, 0), np.float32))
        return replace(self.source, vectors=residuals)
