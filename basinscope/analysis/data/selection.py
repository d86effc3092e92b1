"""Step 2 of loading a dataset: selecting layers and rows, excluding outliers, and sampling."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.distances import estimate_distance_memory
from basinscope.analysis.algorithms.points import select_active_columns
from basinscope.analysis.algorithms.spaces import TRANSFORMED_SPACES
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.full_dataset import BLOCK_ROWS, FullDataset
from basinscope.core import limits
from basinscope.core.errors import InputError, require_at_least
from basinscope.core.layers import LayerChoice, Site, parse_layers
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.prompts.selection import RowCondition, parse_conditions, select_rows
from basinscope.store.codes import SaeChoice, read_codes, resolve_code_sets
from basinscope.store.conversions import build_point_table
from basinscope.store.lazy import create_lazy_vectors
from basinscope.store.outliers import MAX_NORM_RATIO, compute_norms, flag_large_norms, flag_outliers
from basinscope.store.reader import StoreReader
from basinscope.store.result_cache import ResultContext, get_or_compute_result
from basinscope.store.schema.checksums import compute_checksum
from basinscope.store.schema.manifest import ActivationKey, CodeSet

OUTLIERS = Method("outliers", version=4)

MAX_POINTS = 20_000
ALL_POINTS = limits.MAX_TOKENS
PROJECTIONS = ("pca", "umap")
_SPACES = ("raw", "codes", *TRANSFORMED_SPACES, *PROJECTIONS)


@dataclass(frozen=True)
class Selection:
    """The options that determine which datasets a source yields."""

    layer: LayerChoice | None
    tokens: str | None = None
    where: RowCondition | None = None
    space: str | None = None
    """`raw`, `codes`, or a transform. A transform applies to the codes if `sae` is set, and else to the raw vectors."""
    sae: SaeChoice = None
    seed: int = 0
    """The seed of the sample and of UMAP."""
    max_points: int = MAX_POINTS
    keep_outliers: bool = False
    site: Site | None = "resid"
    """None selects the store's default site."""
    remove: str | None = None
    """The column that is regressed out of the vectors, before `space` is applied."""
    notes: tuple[str, ...] = ()
    """They say which of these options were inherited."""

    def __post_init__(self) -> None:
        require_at_least("--max-points", self.max_points, 100)
        if self.space not in (None, *_SPACES):
            raise InputError(f"--space must be one of {', '.join(_SPACES)}, not {self.space!r}.")
        if self.space == "raw" and self.sae is not None:
            raise InputError("--sae cannot be combined with --space raw.")
        if self.remove is not None and self.uses_codes:
            raise InputError("--remove needs the stored vectors. Omit --space codes and --sae.")

    @property
    def uses_codes(self) -> bool:
        return self.space == "codes" or self.sae is not None

    def require_unprojected(self, method: str) -> Selection:
        """Reject PCA and UMAP, which distort what `method` measures."""
        if self.space in PROJECTIONS:
            raise InputError(f"{method} needs the whole space, not its {self.space}. Choose another --space.")
        return self

    def require_vectors(self, method: str) -> Selection:
        """Reject codes too."""
        if self.uses_codes:
            raise InputError(f"{method} needs the stored vectors, not codes. Choose another --space.")
        return self.require_unprojected(method)

    def resolve_activation_keys(self, store: StoreReader) -> list[tuple[ActivationKey, CodeSet | None]]:
        if not self.uses_codes:
            return [(key, None) for key in store.resolve_activation_keys(self.layer, self.tokens, self.site)]
        code_sets = resolve_code_sets(store, self.layer, self.tokens, self.sae, self.site)
        return [(codes.activation_key, codes) for codes in code_sets]


def select_datasets(source: StoreReader | np.ndarray, selection: Selection) -> Iterator[Dataset]:
    """Yield the untransformed dataset of each selected layer."""
    conditions = parse_conditions(selection.where)
    if isinstance(source, np.ndarray):
        datasets = _select_from_array(source, conditions, selection)
    else:
        keys = selection.resolve_activation_keys(source)
        datasets = (_select_from_store(source, key, codes, conditions, selection) for key, codes in keys)
    yield from datasets if selection.remove is None else (each.remove_column(selection.remove) for each in datasets)


def _select_from_array(array: np.ndarray, conditions: list[str], selection: Selection) -> Iterator[Dataset]:
    if selection.uses_codes:
        raise InputError("Codes come from a store, not an array. Omit --space and --sae.")
    if selection.site not in (None, "resid"):
        raise InputError("An array has no sites. Omit --site.")
    stacked = array[:, None] if array.ndim == 2 else array
    layer_count = stacked.shape[1]
    prompts = pd.DataFrame({"id": np.arange(len(stacked)).astype(str), "text": ""})
    rows = select_rows(prompts, conditions)
    layers = round(2 * layer_count / 3) - 1 if selection.layer is None else selection.layer
    for layer in parse_layers(layers, range(layer_count), "the array", all_includes_embed=False):
        vectors = stacked[rows if conditions else slice(None), int(layer)]
        dataset = Dataset(
            FullDataset(prompts.iloc[rows], rows, vectors), ActivationKey("last", layer), conditions, None
        )
        dataset = dataset.apply_outliers(
            np.flatnonzero(flag_large_norms(compute_norms(vectors))), selection.keep_outliers
        )
        yield dataset.resample(selection.max_points, selection.seed)


def _select_from_store(
    store: StoreReader, key: ActivationKey, codes: CodeSet | None, conditions: list[str], selection: Selection
) -> Dataset:
    """The open store caches the last dataset, so that consecutive methods share its distances and neighbors."""
    max_points, seed, keep_outliers = selection.max_points, selection.seed, selection.keep_outliers
    cache_key = key, codes and codes.path, conditions, store.get_readable_prompts(key), max_points, keep_outliers
    cached_key, dataset = store.memory_cache.get("dataset", (None, None))
    if cached_key != cache_key or dataset.sampling.get("seed", seed) != seed:
        store.memory_cache["dataset"] = cached_key, dataset = None, None  # frees it before the next one is read
        full_dataset, features = _read_full_dataset(store, key, codes, conditions, max_points)
        dataset = Dataset(full_dataset, key, conditions, store, codes, features)
        dataset = dataset.apply_outliers(_find_outliers(store, key, full_dataset, codes), keep_outliers)
        store.memory_cache["dataset"] = cache_key, (dataset := dataset.resample(max_points, seed))
    return dataset


def _read_full_dataset(
    store: StoreReader, key: ActivationKey, codes: CodeSet | None, conditions: list[str], max_points: int
) -> tuple[FullDataset, np.ndarray | None]:
    """Also return the feature index of each column of codes. Codes are sparse, so they are always read into memory."""
    rows = select_rows(store.prompts.iloc[: store.get_readable_prompts(key)], conditions)
    prompts, features = build_point_table(store, key, rows), None
    if codes:
        is_included = store.get_default_rows(key, rows)
        prompts = prompts[is_included]
        vectors, features = select_active_columns(read_codes(store, codes, rows)[0][is_included])
    else:
        fit_count = len(prompts) if len(prompts) <= max_points else max_points // 2
        required_bytes = estimate_distance_memory(fit_count, store.get_width(key.site))
        limits.require_memory(required_bytes, f"Analysing {fit_count:,} points", "Lower --max-points")
        vectors = store.read_rows(key, rows) if fit_count == len(prompts) else create_lazy_vectors(store, key, rows)
    return FullDataset(prompts.reset_index(drop=True), prompts.index.to_numpy(), vectors), features


def _find_outliers(
    store: StoreReader, key: ActivationKey, full_dataset: FullDataset, codes: CodeSet | None
) -> np.ndarray:
    """Return indices into `full_dataset`, from the raw vectors' norms. Cached if that saves a pass over the store."""
    rows = np.unique(full_dataset.rows)
    if not codes and not full_dataset.is_lazy:
        return np.flatnonzero(flag_outliers(store, key, rows, compute_norms(full_dataset.vectors)))

    def compute_indices() -> Result:
        raw = full_dataset
        if codes:
            prompts = build_point_table(store, key, rows)
            vectors = (
                store.read_rows(key, rows) if len(prompts) <= BLOCK_ROWS else create_lazy_vectors(store, key, rows)
            )
            raw = FullDataset(prompts, prompts.index.to_numpy(), vectors)
        is_outlier = flag_outliers(store, key, rows, raw.map_points(compute_norms))
        return Result(OUTLIERS.name, pd.DataFrame(), {}, arrays={"indices": np.flatnonzero(is_outlier)})

    context = ResultContext(store.results, [key])
    parameters = {"rows": compute_checksum(rows)}
    result = get_or_compute_result(OUTLIERS, context, parameters, compute_indices, depends_on=[MAX_NORM_RATIO])
    indices = result.arrays["indices"].astype(np.int64)
    return np.flatnonzero(np.isin(np.flatnonzero(store.get_default_rows(key, rows)), indices)) if codes else indices
