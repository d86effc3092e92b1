"""Current basins: the clustering of the last `analyze basins`, which every consumer of basins uses by default."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.clustering import ClusteringConfig
from basinscope.analysis.algorithms.dbscan import NOISE
from basinscope.analysis.data.basin_fit import (
    BASINS,
    DEFAULT_SUBSAMPLE_COUNT,
    assign_basins,
    evaluate_basins,
    fit_basins,
)
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.pipeline import analyze_each_layer
from basinscope.analysis.data.selection import Selection
from basinscope.analysis.data.sources import DataSource
from basinscope.core.errors import DamagedStoreError, InputError
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.result import Result
from basinscope.prompts.columns import flag_missing, is_analysis_column
from basinscope.prompts.selection import find_column, split_condition
from basinscope.store.schema.checksums import compute_checksum

_is_ignored = ContextVar("current_basins_ignored", default=False)


@contextmanager
def ignore_current_basins() -> Iterator[None]:
    """Within the block, current basins are neither read nor replaced, so results depend only on the arguments."""
    token = _is_ignored.set(True)
    try:
        yield
    finally:
        _is_ignored.reset(token)


@dataclass(frozen=True)
class BasinOptions:
    """Any field that is not None overrides the current basins. The other fields then take their defaults."""

    eps: float | None = None
    min_samples: int | None = None
    method: str | None = None
    sample: Sequence[int] | None = None
    """The `max_points` and `seed` of the fit. By default they are the consumer's."""

    def __post_init__(self) -> None:
        self.build_clustering()
        if self.sample is not None and (len(self.sample) != 2 or self.sample[0] < 100 or self.sample[1] < 0):
            raise InputError(f"--basin-sample takes MAX_POINTS >= 100 and SEED >= 0, not {self.sample}.")

    def build_clustering(self) -> ClusteringConfig:
        fields = {"eps": self.eps, "min_samples": self.min_samples, "method": self.method}
        return ClusteringConfig(**{name: value for name, value in fields.items() if value is not None})  # type: ignore[arg-type]


CURRENT = BasinOptions()


@dataclass
class Groups:
    """Basins, or the values of a column."""

    labels: np.ndarray
    """For each point of the full dataset, an index into `names`, or -1 for noise, outliers and unlabeled points."""
    names: list[Any]
    parameters: dict[str, Any]
    """The options that select these groups again, whatever the current basins are."""
    summary: dict[str, Any] = field(default_factory=dict)
    """The keys that a consumer adds to its summary."""
    basins: Result | None = None
    """The result that the labels come from, unless they come from a column."""

    @property
    def cache_key(self) -> str:
        return compute_checksum([compute_checksum(self.labels), self.basins and self.basins.cache_key])

    @property
    def column(self) -> str | None:
        return self.parameters.get("by")

    @property
    def kind(self) -> str:
        return "group" if self.column else "basin"


def resolve_groups(
    dataset: Dataset, by: str | None = None, options: BasinOptions = CURRENT, *, fitted_only: bool = False
) -> Groups:
    """The values of column `by`, else the basins of explicit `options`, else the current or the default basins.

    Call it before `Dataset.include_ids`, which changes the sample that basins would be fitted on. With `fitted_only`,
    the basins' labels cover only the fitted points, whose ids are in `Groups.basins`.
    """
    if by is not None:
        if not (groups := _group_by_column(dataset, by)).names:
            raise InputError(f"No selected prompt has a label in column {groups.column!r}. Change --by or --where.")
        return groups
    fit_dataset, clustering, sample = _resolve_fit(dataset, options)
    basins, parameters = (fit_basins if fitted_only else assign_basins)(fit_dataset, clustering), asdict(clustering)
    if fit_dataset is not dataset:
        parameters["basin_sample"] = sample
    summary = {"basins_used": describe_clustering(basins.summary)}
    names = list(range(basins.summary["basins"]))
    return Groups(basins.rows["basin"].to_numpy(), names, parameters, summary, basins)


def resolve_column_groups(dataset: Dataset, by: str | None) -> Groups | None:
    """The values of column `by`, else those of column `group`, else None."""
    return _group_by_column(dataset, by or "group") if by or "group" in dataset.prompts else None


def resolve_optional_groups(
    dataset: Dataset, by: str | None = None, options: BasinOptions = CURRENT, *, fitted_only: bool = False
) -> Groups | None:
    """For a consumer that works without basins. None if `dataset` has too few points for the default clustering."""
    is_too_small = by is None and len(dataset) < ClusteringConfig.min_samples
    if is_too_small and _resolve_fit(dataset, options)[1] == ClusteringConfig():
        return None
    return resolve_groups(dataset, by, options, fitted_only=fitted_only)


def analyze_current_basins(
    store: DataSource,
    *,
    layer: LayerChoice | None = None,
    tokens: str | None = None,
    site: Site | None = None,
    space: str | None = None,
    seed: int = 0,
) -> Result:
    """The result of `analyze_basins` for the current basins of all prompts. It does not replace them."""

    def evaluate_layer(dataset: Dataset) -> Result:
        fit_dataset, clustering, sample = _resolve_fit(dataset, CURRENT)
        return evaluate_basins(fit_dataset, clustering, DEFAULT_SUBSAMPLE_COUNT, sample[1] if sample else seed)

    return analyze_each_layer(evaluate_layer, store, Selection(layer, tokens, space=space, seed=seed, site=site))


def describe_clustering(summary: dict[str, Any]) -> str:
    """One line, from the summary of `analyze_basins`."""
    parts = [summary["method"]]
    if summary["eps"] is not None:
        parts.append(f"eps {summary['eps']:.6g}{' (automatic)' if summary['eps_chosen'] else ''}")
    parts.append(f"min_samples {summary['min_samples']}")
    return f"{summary['basins']:,} by {', '.join(parts)}"


def set_current_basins(dataset: Dataset, clustering: ClusteringConfig, selection: Selection) -> None:
    if dataset.store is None or _is_ignored.get():
        return
    settings = {**asdict(clustering), "sample": [selection.max_points, selection.seed]}
    catalog, parameters = dataset.store.catalog, dataset.create_context().merge_parameters(asdict(clustering))
    origin = catalog.create_origin(BASINS.name, parameters, [dataset.activation_key], unused_parameters=["where"])
    catalog.save_basins(_get_settings_name(dataset), settings, origin)


def read_current_options(dataset: Dataset) -> BasinOptions:
    """All fields are None if `analyze basins` has not run on this dataset."""
    if dataset.store is None or _is_ignored.get():
        return CURRENT
    try:
        item = dataset.store.catalog.find_item("basins", _get_settings_name(dataset))
        return BasinOptions(**item.settings) if item else CURRENT
    except (DamagedStoreError, InputError, KeyError, TypeError) as error:
        raise DamagedStoreError(
            f"The record of the current basins at layer {dataset.layer} is corrupt. Run analyze basins again."
        ) from error


def _group_by_column(dataset: Dataset, by: str) -> Groups:
    """An analysis's labels are in numeric order. Other values are in the order of their first rows."""
    column = find_column(dataset.prompts.columns, by)
    values = dataset.full_dataset.prompts[column]
    is_labeled = dataset.is_inlier & ~flag_missing(values)
    names = list(values[is_labeled].unique())
    if is_analysis_column(values):
        names.sort(key=lambda name: (len(name), name))
    labels = np.where(is_labeled, pd.Index(names).get_indexer(values), NOISE)
    return Groups(labels, names, {"by": column})


def _resolve_fit(dataset: Dataset, options: BasinOptions) -> tuple[Dataset, ClusteringConfig, list[int] | None]:
    if options == CURRENT:
        options = read_current_options(dataset)
    if options.sample is None:
        return dataset, options.build_clustering(), None
    return dataset.resample(*options.sample), options.build_clustering(), list(options.sample)


def _get_settings_name(dataset: Dataset) -> str:
    """Identifies the layer, site, tokens, space, SAE and selection. Condition order and column case are ignored."""
    conditions = (split_condition(condition, dataset.prompts.columns) for condition in dataset.where)
    filters = sorted({f"{column}{operator}{value.removeprefix('=')}" for column, operator, value in conditions})
    space: list[object] = [dataset.transform and dataset.space, dataset.codes and dataset.codes.fingerprint]
    space += [dataset.removal.coding.column] if dataset.removal else []
    return compute_checksum(["basins", dataset.activation_key.path, space, filters, dataset.keeps_outliers])[:32]
