"""`analyze basins`: unsupervised density clusters, with their stability and confounds."""

from basinscope.analysis.algorithms.clustering import ClusteringConfig
from basinscope.analysis.data.basin_fit import DEFAULT_SUBSAMPLE_COUNT, evaluate_basins
from basinscope.analysis.data.current_basins import set_current_basins
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.labels import save_labels
from basinscope.analysis.data.pipeline import analyze_each_layer
from basinscope.analysis.data.selection import MAX_POINTS, Selection
from basinscope.analysis.data.sources import DataSource, open_source
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError, require_at_least
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.progress import show_status
from basinscope.core.result import Result
from basinscope.core.types import ClusteringMethod, Space
from basinscope.prompts.selection import RowCondition, parse_conditions
from basinscope.store.codes import SaeChoice
from basinscope.store.reader import StoreReader


@document_parameters
def analyze_basins(
    store: DataSource,
    *,
    layer: LayerChoice | None = None,
    eps: float | None = None,
    min_samples: int = 5,
    method: ClusteringMethod = "dbscan",
    draws: int = DEFAULT_SUBSAMPLE_COUNT,
    name: str | None = None,
    overwrite: bool = False,
    seed: int = 0,
    space: Space | None = None,
    sae: SaeChoice = None,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    max_points: int = MAX_POINTS,
    keep_outliers: bool = False,
    progress: bool = False,
) -> Result:
    """Cluster the prompts by density.

    The clusters become the store's current basins for this layer, site, tokens, space, SAE and selection.

    Parameters
    ----------
    store
        A store's path or URL, an open `Store`, or an array of shape `[n, d]` or `[n, layers, d]`.
    eps
        DBSCAN's radius. None chooses it from the data.
    min_samples
        The minimum number of prompts per core neighborhood, or HDBSCAN's minimum cluster size.
    method
        The clustering algorithm.
    draws
        The number of subsamples that measure stability. 0 skips them.
    name
        Also save the labels as this column of the store. It requires one layer and one vector per prompt.
    overwrite
        Let `name` replace a column that no analysis wrote.

    Returns
    -------
    Result
        One row per layer and prompt, with the columns `layer`, `id`, `basin` (from 0, or -1 for noise and outliers)
        and, if the store has that column, `group`.

    Examples
    --------
    >>> basinscope.analyze_basins("run.zarr", layer=8, space="cosine", name="basin").summary["basins"]
    """
    clustering = ClusteringConfig(eps, min_samples, method)
    require_at_least("--draws", draws, 0)
    require_at_least("--seed", seed, 0)
    source, selection = (
        open_source(store),
        Selection(layer, tokens, where, space, sae, seed, max_points, keep_outliers, site=site),
    )
    if name is not None:
        keys = selection.resolve_activation_keys(source) if isinstance(source, StoreReader) else []
        if not isinstance(source, StoreReader) or len(keys) != 1 or keys[0][0].tokens == "all":
            raise InputError(
                "--name saves one label per prompt: it needs a store, one --layer, and --tokens other than all."
            )
        source.catalog.check_column_name(name, {"where": parse_conditions(where)}, overwrite=overwrite)

    def analyze_layer(dataset: Dataset) -> Result:
        with show_status(f"Finding basins at layer {dataset.layer}", progress):
            result = evaluate_basins(dataset, clustering, draws, seed)
        set_current_basins(dataset, clustering, selection)
        return result

    result = analyze_each_layer(analyze_layer, source, selection)
    if name is not None and isinstance(source, StoreReader):
        save_labels(source, name, result, "basin", overwrite=overwrite)
        result.summary["name"] = name
    return result
