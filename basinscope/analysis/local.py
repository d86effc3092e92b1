"""`analyze local`: the intrinsic dimension and the curvature around each prompt."""

from functools import partial
from itertools import islice

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.algorithms.points import Points, to_dense
from basinscope.analysis.algorithms.sampling import create_rng
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.null_samples import iterate_null_distances, supports_gaussian_null
from basinscope.analysis.data.pipeline import analyze_each_layer
from basinscope.analysis.data.selection import MAX_POINTS, Selection
from basinscope.analysis.data.sources import DataSource
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError, require_at_least
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import FullSpace
from basinscope.prompts.selection import RowCondition
from basinscope.store.codes import SaeChoice
from basinscope.store.result_cache import get_or_compute_result

LOCAL = Method(
    "local",
    version=2,
    title="Local geometry",
    description="Intrinsic dimension and curvature around each prompt.",
    report_order=80,
    plot="geometry:draw_local",
    command="analyze local STORE",
)

_DEFAULT_K, _MIN_K, _MAX_K = 20, 3, 1_000
_TWONN_UNCENSORED_FRACTION = 0.9
_MAX_BATCH_VALUES = 2_000_000


@document_parameters
def analyze_local(
    store: DataSource,
    *,
    layer: LayerChoice | None = None,
    k: int | None = None,
    draws: int = 3,
    seed: int = 0,
    space: FullSpace | None = None,
    sae: SaeChoice = None,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    max_points: int = MAX_POINTS,
    keep_outliers: bool = False,
) -> Result:
    """Estimate the intrinsic dimension and the curvature around each prompt.

    Parameters
    ----------
    store
        A store's path or URL, an open `Store`, or an array of shape `[n, d]` or `[n, layers, d]`.
    k
        The number of neighbors, from 3 to 1,000. None selects 20, or fewer if there are few prompts.
    draws
        The number of Gaussian samples whose estimates the summary lists as controls. 0 skips them.

    Returns
    -------
    Result
        One row per layer and prompt, with the columns `layer`, `id`, `dimension`, `curvature` and `tangent_dimension`.

    Examples
    --------
    >>> basinscope.analyze_local("run.zarr", layer=8).summary["twonn_dimension"]
    """
    if k is not None and not _MIN_K <= k <= _MAX_K:
        raise InputError(f"--k must be from {_MIN_K} to {_MAX_K:,}, not {k}.")
    require_at_least("--draws", draws, 0)

    def analyze_layer(dataset: Dataset) -> Result:
        compute = partial(_measure_local_geometry, dataset, k, draws, seed)
        return get_or_compute_result(LOCAL, dataset.create_context(), {"k": k, "draws": draws, "seed": seed}, compute)

    selection = Selection(layer, tokens, where, space, sae, seed, max_points, keep_outliers, site=site)
    return analyze_each_layer(analyze_layer, store, selection.require_unprojected("Local geometry"))


def _measure_local_geometry(dataset: Dataset, k: int | None, control_count: int, seed: int) -> Result:
    distinct = dataset.distances.distinct_indices
    if len(distinct) <= (k or _MIN_K):
        raise InputError(
            f"Local geometry needs over {k or _MIN_K} distinct vectors, and layer {dataset.layer} has "
            f"{len(distinct)}. Add prompts{', or lower --k' if k else ''}."
        )
    k, distances = k or min(_DEFAULT_K, len(distinct) - 1), dataset.distances.select_subset(distinct)
    distinct_rows, summary = _estimate_geometry(distances, k)
    rows = distinct_rows.iloc[np.searchsorted(distinct, dataset.distances.first_copy)].reset_index(drop=True)
    rows.insert(0, "id", dataset.ids)
    if control_count and supports_gaussian_null(dataset):
        samples = iterate_null_distances(dataset.space, dataset.untransformed.vectors[distinct], create_rng(seed))
        controls = pd.DataFrame(_estimate_geometry(sample, k)[1] for sample in islice(samples, control_count))
        summary |= controls.mean().add_prefix("gaussian_").to_dict()
    notes = []
    if len(distinct) < len(dataset):
        notes.append(f"{len(dataset) - len(distinct):,} repeated vector(s) count once.")
    if rows["dimension"].isna().any():
        notes.append("A prompt whose neighbors are all equidistant has no dimension.")
    return Result(LOCAL.name, rows, {"k": k, **summary, "notes": notes})


def _estimate_geometry(distances: PairwiseDistances, k: int) -> tuple[pd.DataFrame, dict[str, float]]:
    neighbors, lengths = distances.find_neighbors(k)
    log_lengths = np.log(np.maximum(lengths.astype(np.float64), 1e-300))
    inverse_dimensions = (log_lengths[:, -1:] - log_lengths[:, :-1]).mean(axis=1)  # Levina and Bickel's estimator
    patches = np.column_stack([np.arange(len(distances)), neighbors])
    # One point's estimate is noisy, so the tangent plane uses the patch's harmonic mean. k // 2 leaves a residual.
    harmonic_means = 1 / np.maximum(inverse_dimensions[patches].mean(axis=1), 1 / k)
    tangent_dimensions = np.clip(np.round(harmonic_means), 1, k // 2).astype(int)
    rows = pd.DataFrame(
        {
            "dimension": 1 / np.where(inverse_dimensions > 1e-6, inverse_dimensions, np.nan),
            "curvature": _compute_residual_variances(distances.points, patches, tangent_dimensions),
            "tangent_dimension": tangent_dimensions,
        }
    )
    medians = {f"median_{name}": rows[name].dropna().median() for name in ("dimension", "curvature")}
    return rows, {"twonn_dimension": _estimate_twonn_dimension(log_lengths[:, 1] - log_lengths[:, 0]), **medians}


def _compute_residual_variances(points: Points, patches: np.ndarray, tangent_dimensions: np.ndarray) -> np.ndarray:
    """Return the fraction of each patch's variance that lies outside its tangent plane."""
    fractions, patch_size = np.empty(len(patches)), patches.shape[1]
    step = max(1, _MAX_BATCH_VALUES // (patch_size * points.shape[1]))
    for start in range(0, len(patches), step):
        batch = slice(start, start + step)
        values = to_dense(points[patches[batch].ravel()]).reshape(len(patches[batch]), patch_size, -1)
        values = values - values.mean(axis=1, keepdims=True)
        variances = np.maximum(np.linalg.eigvalsh(values @ values.transpose(0, 2, 1))[:, ::-1], 0)
        is_residual = np.arange(patch_size) >= tangent_dimensions[batch, None]
        fractions[batch] = (variances * is_residual).sum(axis=1) / variances.sum(axis=1)
    return fractions


def _estimate_twonn_dimension(log_ratios: np.ndarray) -> float:
    """The maximum-likelihood estimate from log(second distance / first distance). The largest 10% are censored."""
    uncensored_count = int(_TWONN_UNCENSORED_FRACTION * len(log_ratios))
    total = np.minimum(log_ratios, np.sort(log_ratios)[uncensored_count - 1]).sum()
    return uncensored_count / total if total > 1e-6 * uncensored_count else np.nan
