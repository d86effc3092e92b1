"""`analyze layers`: the quality of k-means clusters at each layer, with significance tests."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement, islice

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.dbscan import NOISE
from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.algorithms.group_statistics import compute_adjusted_rand_index
from basinscope.analysis.algorithms.kmeans import fit_kmeans
from basinscope.analysis.algorithms.nearest_centroid import compute_nearest_centroid_accuracy
from basinscope.analysis.algorithms.projection import compute_principal_coordinates, count_main_components
from basinscope.analysis.algorithms.sampling import (
    SIGNIFICANCE_LEVEL,
    compute_permutation_p_value,
    create_rng,
    sample_rows,
)
from basinscope.analysis.algorithms.silhouette import compute_silhouettes
from basinscope.analysis.algorithms.unimodality import compute_kmeans_p_value
from basinscope.analysis.data.current_basins import Groups, resolve_column_groups
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.inheritance import inherit_from_column
from basinscope.analysis.data.null_samples import compute_space_distances, iterate_null_distances
from basinscope.analysis.data.pipeline import iterate_datasets, load_dataset, merge_layer_results
from basinscope.analysis.data.selection import MAX_POINTS, Selection
from basinscope.analysis.data.sources import DataSource, open_source
from basinscope.analysis.probes.folds import plan_folds
from basinscope.core.cluster import current_cluster
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError, require_at_least
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.methods import Method
from basinscope.core.progress import track_progress
from basinscope.core.result import Result, to_jsonable
from basinscope.core.types import FullSpace
from basinscope.prompts.selection import RowCondition
from basinscope.store.codes import SaeChoice
from basinscope.store.lazy import StoreAddress
from basinscope.store.reader import StoreReader
from basinscope.store.result_cache import get_or_compute_result

LAYERS = Method(
    "layers",
    version=6,
    title="Layers",
    description="Cluster quality per layer. p_null tests against unimodal data.",
    report_order=30,
    plot="charts:draw_layers",
    command="analyze layers STORE",
)

_MAX_SEARCHED_K = 10
_MAX_K = 1_000
_TEST_SAMPLE_SIZE = 500
_MAX_ROTATED_POINTS = 3_000
_SHUFFLE_BATCH_CLUSTERS = 4_000
_MAX_CLASSIFIED_GROUPS = 1_000


@document_parameters
def analyze_layers(
    store: DataSource,
    *,
    layer: LayerChoice = "all",
    k: int | None = None,
    by: str | None = None,
    shuffles: int = 0,
    draws: int = 39,
    seed: int = 0,
    space: FullSpace | None = None,
    sae: SaeChoice = None,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    max_points: int = MAX_POINTS,
    keep_outliers: bool = False,
    progress: bool = False,
) -> Result:
    """Measure how well the prompts cluster at each layer.

    Parameters
    ----------
    store
        A store's path or URL, an open `Store`, or an array of shape `[n, d]` or `[n, layers, d]`.
    layer
        The layers to scan: `3`, `"3,5,8"`, `"0-11"`, `"embed"`, `"all"` or a list.
    k
        The number of k-means clusters. None selects the k from 2 to 10 with the best silhouette.
    by
        The column that `group_accuracy` predicts. None selects `group`.
    shuffles
        The number of label permutations for `p_shuffle`, the basin study's test. It is significant for noise too.
    draws
        The number of Gaussian samples for `p_null`. 0 skips the test.

    Returns
    -------
    Result
        One row per layer, with the columns `layer`, `k`, `silhouette`, `p_shuffle`, `p_null`, `sizes`, `components_90`
        and `ari_with_previous`. Groups add `group_accuracy`, and codes add `active_features`.

    Examples
    --------
    >>> basinscope.analyze_layers("run.zarr", by="group").summary["best_layer_for_groups"]
    """
    if k is not None and not 2 <= k <= _MAX_K:
        raise InputError(f"--k must be from 2 to {_MAX_K:,}, not {k}.")
    require_at_least("--shuffles", shuffles, 0)
    require_at_least("--draws", draws, 0)
    source, layer_results = open_source(store), []
    selection = Selection(
        layer, tokens, where, space, sae, seed, max_points, keep_outliers, site=site
    ).require_unprojected("A layer scan")
    selection = inherit_from_column(source, selection, by, allows_projection=False)
    scan = partial(_get_or_compute_scan, k=k, by=by, shuffles=shuffles, draws=draws, seed=seed)
    layers = (
        [key.layer for key, _ in selection.resolve_activation_keys(source)] if isinstance(source, StoreReader) else []
    )
    scans: Iterator[Result] = map(scan, iterate_datasets(source, selection))
    if (cluster := current_cluster.get()) and isinstance(source, StoreReader):
        address = StoreAddress.from_store(source)
        jobs = (partial(_scan_on_worker, scan, address, replace(selection, layer=index)) for index in layers)
        scans = cluster.stream(jobs, ordered=True)
    with track_progress("Clustering layers", len(layers), progress) as update_progress:
        for layer_result in scans:
            layer_results.append(layer_result)
            update_progress(1)
    result = _summarize_scan(layer_results, source)
    result.summary["notes"][:0] = selection.notes
    return result


def _summarize_scan(layer_results: list[Result], source: StoreReader | np.ndarray) -> Result:
    result, first_summary = merge_layer_results(layer_results, source, default_layer=False), layer_results[0].summary
    scored = result.rows.dropna(subset="silhouette")
    best = scored.loc[scored["silhouette"].idxmax()] if len(scored) else {}
    result.rows["k"] = result.rows["k"].astype("Int64")
    result.arrays["ari"] = ari = _compute_ari_matrix([layer_result.arrays for layer_result in layer_results])
    result.rows["ari_with_previous"] = [np.nan, *ari.diagonal(1)]
    accuracies = result.rows.set_index("layer").get("group_accuracy", pd.Series()).dropna()
    result.summary = {
        **{key: first_summary[key] for key in ("site", "prompts", "approximate", "sample") if key in first_summary},
        "best_layer": to_jsonable(best.get("layer")),
        "best_silhouette": to_jsonable(best.get("silhouette")),
        "best_layer_for_groups": to_jsonable(accuracies.idxmax()) if len(accuracies) else None,
        "mean_ari_between_layers": to_jsonable(pd.Series(ari[np.triu_indices(len(ari), 1)]).mean()),
        "notes": result.summary["notes"],
    }
    if outliers := [prompt_id for each in layer_results for prompt_id in each.summary.get("outliers", ())]:
        result.summary["outliers"] = list(dict.fromkeys(outliers))
    return result


def _get_or_compute_scan(
    dataset: Dataset, k: int | None, by: str | None, shuffles: int, draws: int, seed: int
) -> Result:
    dataset.require_points((k or 2) + 1, f"A silhouette of {k or 2} clusters", ", or lower --k" if k else "")
    groups = resolve_column_groups(dataset, by)
    column = groups.column if groups and by else None
    parameters = {"k": k, "shuffles": shuffles, "draws": draws, "seed": seed, **({"by": column} if column else {})}
    compute = partial(_scan_layer, dataset, groups, k, shuffles, draws, seed)
    return get_or_compute_result(LAYERS, dataset.create_context(column), parameters, compute)


def _scan_on_worker(scan: Callable[[Dataset], Result], address: StoreAddress, selection: Selection) -> Result:
    return scan(load_dataset(address.open(), selection))


def _compute_ari_matrix(layer_arrays: list[dict[str, np.ndarray]]) -> np.ndarray:
    """Compare each two layers' labels on their common inliers. NaN for a layer that could not be clustered."""
    matrix = np.full((len(layer_arrays), len(layer_arrays)), np.nan)
    for (i, a), (j, b) in combinations_with_replacement(enumerate(layer_arrays), 2):
        _, in_a, in_b = np.intersect1d(a["indices"], b["indices"], assume_unique=True, return_indices=True)
        if a["labels"].any() and b["labels"].any() and len(in_a):
            matrix[i, j] = matrix[j, i] = compute_adjusted_rand_index(a["labels"][in_a], b["labels"][in_b])
    return matrix


def _scan_layer(
    dataset: Dataset, groups: Groups | None, k: int | None, shuffles: int, sample_count: int, seed: int
) -> Result:
    distances, rng, notes = dataset.distances, create_rng(seed), []
    indices, distinct_count = (
        np.arange(len(dataset.full_dataset))[dataset.point_indices],
        len(distances.distinct_indices),
    )
    row = {"k": None, "silhouette": np.nan, "p_shuffle": np.nan, "p_null": np.nan, "sizes": [len(dataset)]}
    row["components_90"] = count_main_components(distances.points) if distinct_count > 1 else 0
    if groups:
        row["group_accuracy"] = _compute_group_accuracy(dataset, groups.labels[dataset.point_indices], seed)
    if dataset.codes:
        row["active_features"] = (dataset.untransformed.vectors != 0).sum() / len(dataset)
    if distinct_count < (k or 2):
        notes.append(f"Layer {dataset.layer} has {distinct_count} distinct vector(s), too few to cluster.")
        arrays = {"labels": np.zeros(len(dataset), int), "indices": indices}
        return Result(LAYERS.name, pd.DataFrame([row]), {"notes": notes}, arrays=arrays)
    ks = [k] if k else range(2, min(_MAX_SEARCHED_K, distinct_count, len(dataset) - 1) + 1)
    silhouette, labels = _find_best_clustering(distances, ks, rng)
    labels = pd.factorize(labels)[0]
    row |= {"k": labels.max() + 1, "silhouette": silhouette, "sizes": sorted(np.bincount(labels).tolist())[::-1]}

    if dataset.codes and sample_count:
        sample_count = 0
        notes.append("Codes have no p_null: a Gaussian is not sparse, so it is no valid null for them.")
    sample = sample_rows(len(dataset), max(_TEST_SAMPLE_SIZE, 2 * max(ks)), rng)
    if len(sample) < len(dataset) and (shuffles or sample_count):
        notes.append(f"The comparisons with null samples use {len(sample):,} of the prompts.")
    if shuffles:
        row["p_shuffle"] = compute_shuffle_p_value(distances.select_subset(sample), labels[sample], shuffles, rng)
    if sample_count:
        # An intersection-union test: p_null is the larger of the valley test's and the Gaussian test's p-values.
        # The Gaussian test is skipped if the valley test alone is not significant.
        row["p_null"] = valley_p = compute_kmeans_p_value(dataset.valley_distances, labels)
        if valley_p <= SIGNIFICANCE_LEVEL:
            row["p_null"] = max(valley_p, _compute_gaussian_p_value(dataset, sample, ks, sample_count, rng))
    return Result(LAYERS.name, pd.DataFrame([row]), {"notes": notes}, arrays={"labels": labels, "indices": indices})


def _compute_group_accuracy(dataset: Dataset, labels: np.ndarray, seed: int) -> float:
    is_labeled, labels = labels != NOISE, labels.copy()
    labels[is_labeled], present_labels = pd.factorize(labels[is_labeled])  # a sample may lack some groups
    if not 1 < len(present_labels) <= _MAX_CLASSIFIED_GROUPS:
        return np.nan
    points = dataset.distances.points
    folds = plan_folds(dataset.prompts, points, labels, create_rng(seed))
    return compute_nearest_centroid_accuracy(points, points, labels, folds)


def _find_best_clustering(
    distances: PairwiseDistances, ks: Sequence[int], rng: np.random.Generator
) -> tuple[float, np.ndarray]:
    """Return the best silhouette over `ks`, and its labels."""
    points = distances.points
    if len(distances) <= min(_MAX_ROTATED_POINTS, points.shape[1] / 1.2):  # the same distances in fewer dimensions
        points = compute_principal_coordinates(points)
    labelings = fit_kmeans(points, ks, rng)
    scores = np.nan_to_num(compute_silhouettes(distances, labelings), nan=-1)
    return float(scores.max()), labelings[scores.argmax()]


def compute_shuffle_p_value(
    distances: PairwiseDistances, labels: np.ndarray, shuffles: int, rng: np.random.Generator
) -> float:
    """The published test. It rejects for any data, since k-means beats shuffled labels on noise too."""
    batch_size, null_values = max(1, _SHUFFLE_BATCH_CLUSTERS // (labels.max() + 1)), []
    for start in range(0, shuffles, batch_size):
        shuffled = rng.permuted(np.tile(labels, (min(batch_size, shuffles - start), 1)), axis=1)
        null_values.append(compute_silhouettes(distances, shuffled))
    return compute_permutation_p_value(compute_silhouettes(distances, [labels])[0] - 1e-6, np.concatenate(null_values))


def _compute_gaussian_p_value(
    dataset: Dataset, rows: np.ndarray, ks: Sequence[int], sample_count: int, rng: np.random.Generator
) -> float:
    """Test the silhouette of `rows` against Gaussians with their covariance. Stop once p cannot be significant."""
    vectors = dataset.untransformed.vectors[rows]
    observed = _find_best_clustering(compute_space_distances(dataset.space, vectors), ks, rng)[0]
    null_values = np.full(sample_count, -np.inf)
    for index, distances in enumerate(islice(iterate_null_distances(dataset.space, vectors, rng), sample_count)):
        null_values[index] = _find_best_clustering(distances, ks, rng)[0]
        p_value, exceedance_count = compute_permutation_p_value(observed, null_values), (null_values >= observed).sum()
        if exceedance_count and p_value > SIGNIFICANCE_LEVEL:
            return max(exceedance_count / (index + 1), p_value)  # Besag and Clifford's sequential p-value
    return p_value
