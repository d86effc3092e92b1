"""`analyze clusters`: Leiden communities of whitened mean vectors, which group prompts by what they are about."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.communities.controls import MAX_MODULARITY_POINTS
from basinscope.analysis.algorithms.communities.fit import MIN_DISTINCT_POINTS, ClusterFit, StructureTest, fit_clusters
from basinscope.analysis.algorithms.communities.keywords import extract_keywords
from basinscope.analysis.algorithms.communities.model import fit_novelty_arrays
from basinscope.analysis.algorithms.dbscan import NOISE
from basinscope.analysis.algorithms.group_statistics import compute_adjusted_rand_index
from basinscope.analysis.algorithms.sampling import create_rng, sample_rows
from basinscope.analysis.data.confounds import measure_confounds
from basinscope.analysis.data.context import DatasetContext
from basinscope.analysis.data.current_basins import Groups, resolve_column_groups
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.full_dataset import group_indices_by_label
from basinscope.analysis.data.labels import save_labels
from basinscope.analysis.data.pipeline import merge_layer_results
from basinscope.analysis.data.selection import MAX_POINTS, Selection, select_datasets
from basinscope.analysis.data.sources import DataSource, list_stored_layers, open_source
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError, format_choices, require_at_least
from basinscope.core.layers import EMBED, Layer, LayerChoice, Site, get_layer_depth
from basinscope.core.methods import Method
from basinscope.core.progress import show_status
from basinscope.core.result import Result
from basinscope.core.types import FullSpace
from basinscope.prompts.selection import RowCondition, parse_conditions
from basinscope.store.codes import SaeChoice
from basinscope.store.fits import FitSettings, add_layer
from basinscope.store.reader import StoreReader
from basinscope.store.result_cache import get_or_compute_result

CLUSTERS: Method = Method(
    "clusters",
    version=4,
    title="Clusters",
    description="Leiden communities of the prompts' vectors, tested against unimodal distributions.",
    report_order=5,
    plot="clusters:draw_clusters",
    command="analyze clusters STORE",
    # The defaults of these two differ from those of the other analyses, so the command always names them.
    override_options=lambda parameters: {name: [parameters[name]] for name in ("space", "tokens")},
)

_MODEL_PREFIX = "model."
_DEFAULT_DEPTH_FRACTION = 0.2
_MAX_RESOLUTION = 100
_MAX_MAP_POINTS = 1_500
_CENTRAL_PROMPT_COUNT = 3
_MAX_LISTED_GROUPS = 3
_FORM_THRESHOLD = 0.8
_MIN_STABLE_JACCARD_INDEX = 0.75
"""The mean Jaccard index from which a cluster counts as reproduced in subsamples."""


@document_parameters
def analyze_clusters(
    store: DataSource,
    *,
    name: str = "cluster",
    resolution: float | None = None,
    by: str | None = None,
    layer: LayerChoice | None = None,
    tokens: str | None = None,
    site: Site | None = None,
    space: FullSpace = "whitened",
    sae: SaeChoice = None,
    where: RowCondition | None = None,
    draws: int = 10,
    seed: int = 0,
    max_points: int = MAX_POINTS,
    remove: str | None = None,
    keep_outliers: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Group the prompts by what they are about, and save the labels as a column.

    Parameters
    ----------
    store
        A store's path or URL, an open `Store`, or an array of shape `[n, d]` or `[n, layers, d]`.
    name
        The column that receives the labels. It replaces a column of that name that an analysis wrote.
    resolution
        Leiden's resolution: a higher one gives more clusters. None chooses it from the data.
    by
        The column that the clusters are compared with. None selects `group`, if it exists.
    layer
        `3`, `"3,5,8"`, `"0-11"`, `"embed"`, `"all"` or a list. None selects the layer nearest a fifth of the depth.
    tokens
        The stored token choice. None selects `"mean"` if the store has it.
    space
        The space in which neighbors are found. With `sae`, it is computed from that SAE's codes.
    draws
        The number of null samples (at least 5 are used), and of subsamples for stability. 0 disables both controls.
    overwrite
        Replace column `name` even if it was captured or annotated.

    Returns
    -------
    Result
        One row per prompt, with the columns `layer`, `id`, `cluster` (from 0, largest first; -1 for outliers) and
        `distance` (to its centroid). The summary describes each cluster under `each_cluster`.

    Examples
    --------
    >>> basinscope.analyze_clusters("run.zarr").summary["each_cluster"]
    """
    require_at_least("--draws", draws, 0)
    if resolution is not None and not 0 < resolution <= _MAX_RESOLUTION:
        raise InputError(f"--resolution must be above 0 and at most {_MAX_RESOLUTION}, not {resolution}.")
    resolution = None if resolution is None else float(resolution)  # 5 and 5.0 get one cache key
    source, notes = open_source(store), list[str]()
    if not isinstance(source, np.ndarray):
        inputs = {"where": parse_conditions(where), "by": by, "remove": remove}
        source.catalog.check_column_name(name, inputs, overwrite=overwrite)
    if space != "codes" and sae is None:
        layer, tokens, notes = _resolve_default_vectors(source, layer, tokens, site)
    selection = Selection(layer, tokens, where, space, sae, seed, max_points, keep_outliers, site=site, remove=remove)
    selection.require_unprojected("Finding clusters")

    def analyze_layer(dataset: Dataset) -> Result:
        dataset.require_points(MIN_DISTINCT_POINTS, "Finding clusters")
        groups = resolve_column_groups(dataset, by)
        parameters = {"resolution": resolution, "by": by, "space": space, "draws": draws, "seed": seed}
        compute = partial(_compute_clusters, dataset, groups, selection, resolution, draws)
        with show_status(f"Finding clusters at layer {dataset.layer}", progress):
            return get_or_compute_result(
                CLUSTERS, _ClusterContext(**vars(dataset.create_context(by))), parameters, compute
            )

    results = [analyze_layer(dataset) for dataset in select_datasets(source, selection)]
    result = merge_layer_results(results, source, layer is None)
    result.summary["notes"][:0] = notes
    if isinstance(source, np.ndarray):
        return result
    if len(results) > 1 or result.parameters["tokens"] == "all":
        result.summary["notes"].append("No column was saved: that needs one layer, and one vector per prompt.")
    else:
        result.summary["column"] = name
        _save_clusters(source, name, result, selection, overwrite)
    return result


def _save_clusters(store: StoreReader, name: str, result: Result, selection: Selection, overwrite: bool) -> None:
    ((key, codes),) = selection.resolve_activation_keys(store)
    fit = FitSettings.create(store, key, kind="clusters", sae=codes and codes.fingerprint)
    fit.remove = result.parameters.get("remove")
    fit.categories = result.arrays["categories"].tolist() if "categories" in result.arrays else None
    model_keys = [array_name for array_name in result.arrays if array_name.startswith(_MODEL_PREFIX)]
    arrays = {array_name.removeprefix(_MODEL_PREFIX): result.arrays[array_name] for array_name in model_keys}
    settings, estimator = {"space": result.summary["space"], "fit": fit.to_dict()}, add_layer(arrays, key.layer)
    save_labels(store, name, result, "cluster", overwrite=overwrite, settings=settings, estimator=estimator)


@dataclass
class _ClusterContext(DatasetContext):
    """Records `--space`, which `fit_clusters` applies to the untransformed dataset."""

    def merge_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return super().merge_parameters(parameters) | {"space": parameters["space"]}


def _resolve_default_vectors(
    source: StoreReader | np.ndarray, layer: LayerChoice | None, tokens: str | None, site: Site | None
) -> tuple[LayerChoice | None, str | None, list[str]]:
    """Return the layer and the token choice, with notes on the defaults that were used."""
    notes = []
    if isinstance(source, np.ndarray):
        block_count = source.shape[1] if source.ndim == 3 else 1
        layers: list[Layer] = list(range(block_count))
    else:
        choices = list(source.manifest.get_site_layers(source.resolve_site(site)))
        if tokens is None and "mean" in choices:
            tokens = "mean"
        elif tokens is None:
            fix = " Means follow meaning better: add them with `capture --append --tokens mean`."
            notes.append(
                f"The store has no mean vectors, so this uses those that it has ({choices[0]})."
                + (fix if source.manifest.token_count else "")
            )
        block_count, layers = source.block_count, list_stored_layers(source, tokens, site)
    if layer is None:
        depth = _DEFAULT_DEPTH_FRACTION * block_count
        layer = min(layers, key=lambda stored: (stored == EMBED, abs(get_layer_depth(stored) - depth)))
        if len(layers) > 1:
            notes.append(f"Used layer {layer}, nearest a fifth of the depth. --layer picks another.")
    return layer, tokens, notes


def _compute_clusters(
    dataset: Dataset, groups: Groups | None, selection: Selection, resolution: float | None, sample_count: int
) -> Result:
    space, seed = selection.space or "raw", selection.seed
    sae_inputs = _read_sae_inputs(dataset, selection) if dataset.codes and sample_count else None
    fit = fit_clusters(dataset.vectors, space, resolution, sample_count, seed, sae_inputs)
    labels, distances = _assign_points(dataset, fit)
    sizes = np.bincount(labels[labels != NOISE])
    size_order = np.argsort(-sizes, kind="stable")
    labels, cluster_count = np.append(size_order.argsort(), NOISE)[labels], int(np.count_nonzero(sizes))
    fitted_labels = labels[dataset.point_indices]

    rows = pd.DataFrame({"id": dataset.full_dataset.ids, "cluster": labels, "distance": distances})
    summary: dict[str, Any] = {
        "tokens": dataset.activation_key.tokens,
        "space": fit.space,
        "clusters": cluster_count,
        "resolution": fit.partition.resolution,
        "silhouette": fit.partition.silhouette if cluster_count > 1 else None,
        **(fit.test._asdict() if fit.test else dict.fromkeys(StructureTest._fields)),
        "resampled_ari": fit.stability.ari if fit.stability else None,
        **measure_confounds(dataset, fitted_labels),
    }
    if groups is not None:
        is_labeled = groups.labels != NOISE
        rows["group"] = np.array([*groups.names, None], dtype=object)[groups.labels]
        summary |= groups.parameters
        if is_labeled.any():
            summary["ari_with_groups"] = compute_adjusted_rand_index(labels[is_labeled], groups.labels[is_labeled])
    keywords = extract_keywords(dataset.prompts["text"], fitted_labels, distances[dataset.point_indices], cluster_count)
    stabilities = fit.stability.jaccard_indices[size_order].tolist() if fit.stability else None
    summary["each_cluster"] = [
        {
            "cluster": label,
            "size": len(members),
            "stability": stabilities[label] if stabilities else None,
            "stable": stabilities[label] >= _MIN_STABLE_JACCARD_INDEX if stabilities else None,
            "keywords": keywords[label],
            **_describe_members(rows.iloc[members], dataset.full_dataset.prompts["text"]),
        }
        for label, members in sorted(group_indices_by_label(labels).items())
    ]
    summary["notes"] = _collect_notes(summary, fit, space)
    map_sample = sample_rows(len(dataset), _MAX_MAP_POINTS, create_rng(seed))
    arrays = {
        "map_rows": np.arange(len(rows))[dataset.point_indices][map_sample],
        "map_coordinates": fit.coordinates[map_sample],
    }
    if dataset.store is not None and dataset.activation_key.tokens != "all":
        model = replace(fit.model, centroids=fit.model.centroids[size_order[:cluster_count]])
        novelty = fit_novelty_arrays(dataset.vectors, fitted_labels, fit.distinct_rows, fit.space, create_rng(seed))
        model_arrays = model.to_arrays() | novelty | dataset.feature_columns
        if dataset.removal and dataset.removed_effects is not None:
            model_arrays["removal"] = dataset.removed_effects
            if (categories := dataset.removal.coding.categories) is not None:
                arrays["categories"] = np.array(categories, object)
        arrays |= {_MODEL_PREFIX + name: array for name, array in model_arrays.items()}
    return Result(CLUSTERS.name, rows, summary, arrays=arrays)


def _read_sae_inputs(dataset: Dataset, selection: Selection) -> np.ndarray:
    """Return a sample of the stored vectors that the codes of `dataset` encode."""
    assert dataset.store is not None
    key, max_points = dataset.activation_key, 2 * MAX_MODULARITY_POINTS
    selection = replace(
        selection, layer=key.layer, tokens=key.tokens, site=key.site, space=None, sae=None, max_points=max_points
    )
    return next(select_datasets(dataset.store, selection)).vectors


def _assign_points(dataset: Dataset, fit: ClusterFit) -> tuple[np.ndarray, np.ndarray]:
    """Return the label of every point of the full dataset, and its distance to that centroid."""
    point_count = len(dataset.full_dataset)
    labels, distances = np.full(point_count, NOISE), np.full(point_count, np.nan)
    if dataset.sample is not None:
        blocks = dataset.full_dataset.map_blocks(fit.model.assign_vectors)
        labels[:], distances[:] = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
        labels[dataset.outlier_indices], distances[dataset.outlier_indices] = NOISE, np.nan
    labels[dataset.point_indices], distances[dataset.point_indices] = fit.model.assign_coordinates(fit.coordinates)
    return labels, distances


def _describe_members(members: pd.DataFrame, texts: pd.Series) -> dict[str, Any]:
    central = members.nsmallest(_CENTRAL_PROMPT_COUNT, "distance")
    description: dict[str, Any] = {}
    if "group" in members:
        description["groups"] = members["group"].value_counts().head(_MAX_LISTED_GROUPS).to_dict()
    return description | {"nearest_text": texts.iloc[central.index[0]], "central_ids": central["id"].tolist()}


def _collect_notes(summary: dict[str, Any], fit: ClusterFit, requested_space: str) -> list[str]:
    notes = []
    if fit.space != requested_space:
        notes.append("These are clusters of the untransformed vectors, where a density valley separates them.")
    if unstable := [str(cluster["cluster"]) for cluster in summary["each_cluster"] if cluster["stable"] is False]:
        notes.append(
            f"{len(unstable)} of the {summary['clusters']} clusters are not reproduced in subsamples (stability under "
            f"{_MIN_STABLE_JACCARD_INDEX}), so do not treat them as real groups: {format_choices(unstable, 20)}. "
            f"A --resolution under {summary['resolution']:g} gives fewer clusters."
        )
    if fit.test is None and summary["clusters"] > 1:
        notes.append("With --draws 0 these clusters are untested. Leiden also splits a unimodal distribution.")
    elif fit.test is not None and summary["clusters"] == 1:
        notes.append(
            f"The prompts are one cluster: a unimodal distribution splits as well (p_null = {fit.test.p_null:.2g}). "
            f"--draws 0 gives Leiden's {fit.partition.cluster_count} untested communities."
        )
    if (summary["explained_by_form"] or 0) >= _FORM_THRESHOLD:
        notes.append("The prompts' last tokens or lengths predict these clusters, which may then not reflect meaning.")
    return notes
