"""Applies a fit to one stored array, a window at a time."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise, starmap

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.communities.model import ClusterModel, NoveltyModel
from basinscope.analysis.algorithms.points import Points, to_dense
from basinscope.analysis.data.removal import ColumnCoding
from basinscope.analysis.probes.discriminant import compute_margins
from basinscope.core.errors import InputError
from basinscope.core.ragged import concatenate_ranges
from basinscope.prompts.selection import find_column
from basinscope.store.array_reader import map_parallel
from basinscope.store.codes import read_codes, resolve_code_sets
from basinscope.store.directions import Direction
from basinscope.store.fits import Fit
from basinscope.store.outliers import compute_norms, flag_outliers
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey

Columns = dict[str, np.ndarray]


class Scorer:
    def __init__(self, store: StoreReader, fit: Fit, key: ActivationKey) -> None:
        self._store, self._fit, self._key, self._arrays = store, fit, key, fit.get_arrays(key.layer)
        settings = fit.settings
        self.code_set = settings.sae and resolve_code_sets(store, key.layer, key.tokens, settings.sae, key.site)[0]
        self._coding = None
        if settings.remove is not None:
            if settings.remove.casefold() not in map(str.casefold, store.prompts):
                raise InputError(
                    f"{fit.name!r} removes column {settings.remove!r}, which the store lacks. Add it with annotate."
                )
            self._coding = ColumnCoding(find_column(store.prompts.columns, settings.remove), settings.categories)
        width = len(self._arrays.get("features", ())) or store.get_width(key.site)
        try:
            self._predict = self._create_predictor()
            if not np.isfinite(self._score_block(np.zeros((1, width), np.float32), np.zeros(1))["score"]).all():
                raise ValueError("its scores are not finite")
        except InputError:
            raise
        except (IndexError, KeyError, ValueError) as error:
            raise InputError(
                f"The arrays of {fit.name!r} do not apply to vectors of width {width}. Use a fit of this model."
            ) from error

    @property
    def label_names(self) -> list[str]:
        """The names of the values in the column `label`. Empty if those are cluster numbers."""
        return self._fit.settings.classes

    def get_threshold(self) -> float | None:
        """A threshold applies only to the vectors that it was calibrated on. Every token has that of the highest."""
        settings, key = self._fit.settings, self._key
        name = "max_threshold" if key.tokens == "all" else "threshold"
        is_calibrated = key.site == settings.site and key.tokens in ("all", settings.tokens) and name in self._arrays
        return float(self._arrays[name].max()) if is_calibrated else None

    def encode_removed_column(self, rows: np.ndarray) -> np.ndarray:
        if self._coding is None:
            return np.zeros(len(rows))
        return self._coding.encode(self._store.prompts[self._coding.column].iloc[rows])

    def score_vectors(self, vectors: np.ndarray, prompts: pd.DataFrame) -> np.ndarray:
        """Return the score of each of `vectors`, which are not stored. `prompts` has a row for each."""
        codes = (
            self._coding.encode(prompts[find_column(prompts.columns, self._coding.column)]) if self._coding else None
        )
        return self._score_block(vectors, np.zeros(len(vectors)) if codes is None else codes)["score"]

    def score_rows(self, rows: np.ndarray) -> pd.DataFrame:
        """Return `row`, `score` and the fit's other outputs for the ascending `rows`.

        With `--tokens all`, there is a row with a `position` for each token that a fit would use.
        """
        store, key = self._store, self._key
        store.get_readable_prompts(key)
        is_per_token, window_rows = key.tokens == "all", store.manifest.window_rows
        offsets = store.tokens.offsets if is_per_token else np.arange(rows[-1] + 2)
        lengths = offsets[rows + 1] - offsets[rows]
        point_rows, points = rows.repeat(lengths), concatenate_ranges(offsets[rows], lengths)
        removal_codes = self.encode_removed_column(rows).repeat(lengths)
        sae_codes = read_codes(store, self.code_set, rows)[0][:, self._arrays["features"]] if self.code_set else None

        def score_window(block: slice) -> Columns:
            window = int(point_rows[block.start]) // window_rows
            vectors = store.read_window(key, window)
            if len(vectors) != block.stop - block.start:
                vectors = vectors[points[block] - offsets[window * window_rows]]
            columns = self._score_block(vectors if sae_codes is None else sae_codes[block], removal_codes[block])
            return columns | ({"norm": compute_norms(vectors)} if is_per_token else {})

        bounds = [0, *(np.flatnonzero(np.diff(point_rows // window_rows)) + 1).tolist(), len(points)]
        with store.explain_corruption():
            blocks = list(map_parallel(score_window, list(starmap(slice, pairwise(bounds)))))
        columns = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
        if not is_per_token:
            return pd.DataFrame({"row": rows, **columns})
        positions = points - offsets[point_rows]
        is_scored = (positions > 0) & ~flag_outliers(store, key, rows, columns.pop("norm"))
        return pd.DataFrame({"row": point_rows, "position": positions, **columns})[is_scored].reset_index(drop=True)

    def _score_block(self, vectors: Points, removal_codes: np.ndarray) -> Columns:
        if self._coding is not None:
            vectors = self._coding.subtract(self._arrays["removal"], vectors, removal_codes)
        return self._predict(vectors)

    def _create_predictor(self) -> Callable[[Points], Columns]:
        settings, arrays = self._fit.settings, self._arrays
        if settings.kind == "direction":
            unit_vector = Direction.from_fit(self._fit).get_unit_vector(self._key.layer)
            return lambda vectors: {"score": vectors @ unit_vector}
        if settings.kind == "clusters":
            return partial(
                _assign_clusters,
                ClusterModel.from_arrays(arrays),
                NoveltyModel.from_arrays(arrays),
                arrays["distances"],
            )
        weights, intercepts = arrays["weights"], arrays["intercepts"]
        if intercepts.shape != (max(1, len(settings.classes)),) or weights.shape[:-1] != intercepts.shape:
            raise ValueError("the shapes differ")
        if settings.kind == "regression":
            return lambda vectors: {"score": vectors @ weights[0] + intercepts[0]}
        toward = None if settings.toward is None else settings.classes.index(settings.toward)
        return partial(_classify, weights, intercepts, toward)


def select_highest_tokens(table: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
    """The highest-scoring token of each prompt at `rows`. Its values are missing if the prompt has no scored token."""
    return table.loc[table.groupby("row")["score"].idxmax()].set_index("row").reindex(rows).reset_index()


def _classify(weights: np.ndarray, intercepts: np.ndarray, toward: int | None, vectors: np.ndarray) -> Columns:
    scores = vectors @ weights.T + intercepts
    labels = scores.argmax(axis=1)
    return {"score": compute_margins(scores, labels if toward is None else toward), "label": labels}


def _assign_clusters(
    model: ClusterModel, novelty: NoveltyModel, held_out_distances: np.ndarray, vectors: Points
) -> Columns:
    vectors = vectors if model.pca_transform.mean is None else to_dense(vectors)
    labels, distances = model.assign_vectors(vectors)[0], novelty.compute_distances(vectors)
    quantiles = np.searchsorted(held_out_distances, distances) / len(held_out_distances)
    return {"score": quantiles, "label": labels, "distance": distances}
