"""The input of every analysis: the points of one layer, with their prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.algorithms.points import Points
from basinscope.analysis.algorithms.sampling import create_rng, sample_rows
from basinscope.analysis.data.context import DatasetContext
from basinscope.analysis.data.full_dataset import FullDataset
from basinscope.analysis.data.removal import Removal
from basinscope.core.errors import InputError, format_choices
from basinscope.core.layers import Layer
from basinscope.prompts.selection import describe_spelling_variants, find_column, find_rows_by_id
from basinscope.store.outliers import MAX_NORM_RATIO
from basinscope.store.reader import StoreReader
from basinscope.store.schema.checksums import compute_checksum
from basinscope.store.schema.manifest import ActivationKey, CodeSet


class AppliedTransform(NamedTuple):
    """How a transformed dataset derives from its source."""

    source: Dataset
    parameters: dict[str, Any]
    apply: Callable[[Points], Points]
    linear_part: Callable[[Points], Points] | None
    """For `whitened`, the transform without row normalization."""
    refit: Callable[[Dataset, int], Dataset]
    """Fits the same kind of transform on another dataset, with a seed."""


@dataclass
class Dataset:
    """The points that a method is fitted on: `full_dataset` without its outliers, or a sample of that."""

    full_dataset: FullDataset
    activation_key: ActivationKey
    where: list[str]
    store: StoreReader | None
    codes: CodeSet | None = None
    features: np.ndarray | None = None
    """For codes, the feature index of each column. Features that are never active have no column."""
    outlier_indices: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    """The points of `full_dataset` that fits exclude."""
    keeps_outliers: bool = False
    """Whether there are outliers, and `--keep-outliers` includes them."""
    sample: np.ndarray | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    """The parameters that determine `sample`."""
    transform: AppliedTransform | None = None
    removal: Removal | None = None
    removed_effects: np.ndarray | None = None
    """What `removal` has subtracted from the stored vectors, before `transform`."""

    def __len__(self) -> int:
        return len(self.full_dataset if self.is_complete else self.point_indices)

    @property
    def layer(self) -> Layer:
        return self.activation_key.layer

    @property
    def space(self) -> str:
        return self.transform.parameters["space"] if self.transform else "codes" if self.codes else "raw"

    @property
    def is_complete(self) -> bool:
        """Whether fits use every point of `full_dataset`."""
        return self.sample is None and not len(self.outlier_indices)

    @cached_property
    def is_inlier(self) -> np.ndarray:
        mask = np.ones(len(self.full_dataset), dtype=bool)
        mask[self.outlier_indices] = False
        return mask

    @cached_property
    def point_indices(self) -> Any:
        """The index that selects the fitted points from an array with one row per point of `full_dataset`."""
        if self.is_complete:
            return slice(None)
        return np.flatnonzero(self.is_inlier) if self.sample is None else self.sample[self.is_inlier[self.sample]]

    @cached_property
    def vectors(self) -> Points:
        is_loaded = self.is_complete and not self.full_dataset.is_lazy
        return self.full_dataset.vectors if is_loaded else self.full_dataset.select_points(self.point_indices)

    @cached_property
    def prompts(self) -> pd.DataFrame:
        return self.full_dataset.prompts.iloc[self.point_indices].reset_index(drop=True)

    @cached_property
    def rows(self) -> np.ndarray:
        return self.full_dataset.rows[self.point_indices]

    @cached_property
    def ids(self) -> np.ndarray:
        return self.prompts["id"].to_numpy(dtype=object)

    @cached_property
    def distances(self) -> PairwiseDistances:
        return PairwiseDistances(self.vectors)

    @cached_property
    def valley_distances(self) -> PairwiseDistances:
        """The distances for tests of density valleys.

        UMAP, and the row normalization of centered vectors, create valleys in unimodal data, so these precede both.
        """
        if self.transform and self.transform.linear_part:
            return PairwiseDistances(self.transform.linear_part(self.untransformed.vectors))
        return self.unprojected.distances

    @property
    def untransformed(self) -> Dataset:
        """The same points as raw vectors or codes."""
        return self.transform.source if self.transform else self

    @property
    def unprojected(self) -> Dataset:
        """The same points before PCA or UMAP."""
        return self.untransformed if self.space in ("pca", "umap") else self

    @property
    def feature_columns(self) -> dict[str, np.ndarray]:
        """The entry of `Result.arrays` that identifies the columns of its vectors."""
        return {} if self.features is None else {"features": self.features}

    @property
    def outlier_parameters(self) -> dict[str, bool]:
        return {"keep_outliers": True} if self.keeps_outliers else {}

    def apply_outliers(self, indices: np.ndarray, keep_outliers: bool) -> Dataset:
        if keep_outliers:
            return replace(self, keeps_outliers=bool(len(indices)))
        return replace(self, outlier_indices=indices)

    def remove_column(self, name: str) -> Dataset:
        """Regress the column out of an untransformed dataset. Every inlier is fitted, even if there is a sample."""
        removal = Removal.create(self.full_dataset, find_column(self.full_dataset.prompts.columns, name))
        effects = removal.fit_effects(self.is_inlier)
        return replace(self, full_dataset=removal.subtract_effects(effects), removal=removal, removed_effects=effects)

    def refit_removal(self, is_fitted: np.ndarray) -> FullDataset:
        """Return `full_dataset` as it is if the removal is fitted only on the inliers of the mask `is_fitted`."""
        assert self.removal is not None
        points = self.removal.subtract_effects(self.removal.fit_effects(is_fitted & self.is_inlier))
        return replace(points, transform=self.transform.apply) if self.transform else points

    def resample(self, max_points: int, seed: int) -> Dataset:
        """Return the dataset that `max_points` and `seed` give, which is `self` if they change nothing."""
        sampling = {"max_points": max_points, "seed": seed} if len(self.full_dataset) > max_points else {}
        if transform := self.transform:
            is_unchanged = sampling == self.sampling and transform.parameters.get("seed", seed) == seed
            return self if is_unchanged else transform.refit(transform.source.resample(max_points, seed), seed)
        if sampling == self.sampling:
            return self
        sample = sample_rows(len(self.full_dataset), max_points // 2, create_rng(seed)) if sampling else None
        return replace(self, sample=sample, sampling=sampling)

    def include_ids(self, ids: Sequence[object]) -> Dataset:
        """Return a dataset whose sample includes `ids`. An unknown id or an outlier raises `InputError`."""
        rows = find_rows_by_id(self.full_dataset.prompts, ids) if len(ids) else []
        if len(excluded := np.intersect1d(rows, self.outlier_indices).astype(int)):
            raise InputError(
                f"Prompt {self.full_dataset.ids[excluded[0]]!r} is an outlier at layer {self.layer}, so fits "
                "exclude it. Choose another prompt, or pass --keep-outliers."
            )
        if self.sample is None or np.isin(rows, self.sample).all():
            return self
        if self.transform:
            return self.transform.refit(self.transform.source.include_ids(ids), self.sampling["seed"])
        sampling = {**self.sampling, "added": compute_checksum(rows)}
        return replace(self, sample=np.union1d(self.sample, rows), sampling=sampling)

    def require_points(self, count: int, method: str, fix: str = "") -> None:
        if len(self) < count:
            raise InputError(f"{method} needs at least {count} prompts, and there are {len(self)}. Add prompts{fix}.")

    def annotate_summary(self, summary: dict[str, Any], label_column: str | None) -> dict[str, Any]:
        """Return `summary` with the outliers' ids, and with notes on them and on spellings in `label_column`."""
        notes = [*summary.get("notes", ()), *(self.removal.describe() if self.removal else ())]
        if label_column is not None and label_column in self.full_dataset.prompts:
            notes += describe_spelling_variants(self.full_dataset.prompts, [label_column])
        if not len(self.outlier_indices):
            return {**summary, "notes": notes}
        ids = self.full_dataset.ids[self.outlier_indices].tolist()
        rule = f"norm over {MAX_NORM_RATIO} times the median"
        if self.activation_key.tokens == "all" and not self.codes:
            rule = f"a prompt's first token, or {rule}"
        notes.append(
            f"Excluded {len(ids):,} outlier(s) from the fit ({rule}): {format_choices(ids, 5)}. "
            "--keep-outliers keeps them."
        )
        return {**summary, "outliers": ids, "notes": list(dict.fromkeys(notes))}

    def create_context(self, by: str | None = None, *, exact: bool = False) -> DatasetContext:
        """`by` is the column that groups the result. An `exact` result is not fitted on the sample."""
        cache = None if self.store is None else self.store.results
        return DatasetContext(cache, [self.activation_key], self, exact, by or "group")
