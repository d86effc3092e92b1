"""`inject walls` and `inject alignment`: the SAE features at the decision boundary between two basins or groups."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.rank_tests import MIN_RANK_TEST_SIZE
from basinscope.analysis.algorithms.sampling import create_rng
from basinscope.analysis.data.current_basins import BasinOptions, resolve_groups
from basinscope.analysis.data.pairs import sample_pairs, select_two_groups
from basinscope.analysis.data.pipeline import load_dataset
from basinscope.analysis.data.selection import Selection
from basinscope.core.errors import InputError, require_at_least
from basinscope.core.layers import Layer, LayerChoice
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ClusteringMethod
from basinscope.injection.ablate import AblationExperiment, select_top_features
from basinscope.injection.interpolation.feature_comparison import (
    CANDIDATES_PER_TOP_FEATURE,
    FINE_ALPHA_GRID,
    compute_alignment_p_value,
    compute_switch_rates,
    compute_walls_p_value,
    rank_features_by_separation,
    select_markers_and_controls,
)
from basinscope.injection.interpolation.paths import (
    ALPHA_GRID,
    InterpolationPath,
    build_paths,
    find_level_crossings,
    measure_transitions,
    resolve_single_token_keys,
)
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.injection.session_sae import SessionSae
from basinscope.store.directions import DirectionSource, find_direction
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result

WALLS = Method(
    "walls",
    version=3,
    title="Walls",
    description="The shift of the flip position when a feature is ablated.",
    report_order=180,
    plot="geometry:draw_walls",
    command="inject walls STORE",
)
ALIGNMENT = Method(
    "alignment",
    version=3,
    title="Alignment",
    description="Whether the features that ablation ranks highest switch near the decision boundary.",
    report_order=190,
    plot="geometry:draw_alignment",
    command="inject alignment STORE",
    override_options=lambda parameters: {"layer": parameters["read_layer"]},
)

_MAX_GROUP_SAMPLE = 500


@document_injection
def inject_walls(
    store: StoreLike,
    sae: str | os.PathLike[str],
    *,
    by: str | None = None,
    between: Sequence[object] | None = None,
    top: int = 10,
    count: int = 12,
    seed: int = 0,
    tokens: str | None = None,
    allow_other_model: bool = False,
    eps: float | None = None,
    min_samples: int | None = None,
    method: ClusteringMethod | None = None,
    basin_sample: Sequence[int] | None = None,
    keep_outliers: bool = False,
    **model_options: Unpack[ModelOptions],
) -> Result:
    """Measure how far ablating an SAE feature shifts the decision boundary between two basins or groups.

    It compares the features that best separate the two groups with random active features, at the SAE's layer.

    Parameters
    ----------
    sae
        An SAE's directory, or a sae-lens `release:id`.
    top
        The number of separating features, and of random features.
    count
        The maximum number of pairs across the two groups.

    Returns
    -------
    Result
        One row per feature, with the columns `layer`, `feature`, `separation` (2 × AUC − 1), `mean_a`, `mean_b`,
        `kind` (marker or random), `shift` (the mean shift of the midpoint, in α), `moved` (the mean absolute shift)
        and `flips_lost`.

    Examples
    --------
    >>> basinscope.inject_walls("run.zarr", "my-sae", by="group", between=["fact", "story"]).rows
    """
    session = InjectionSession(store, **model_options)
    basin_options = BasinOptions(eps, min_samples, method, basin_sample)
    session_sae = SessionSae(session, sae, allow_other_model)
    experiment = _BoundaryExperiment(session_sae, by, between, top, count, seed, tokens, basin_options, keep_outliers)
    return experiment.get_result(WALLS, {}, experiment.measure_ablation_shifts)


@document_injection
def inject_alignment(
    store: StoreLike,
    sae: str | os.PathLike[str],
    *,
    direction: DirectionSource,
    layer: LayerChoice | None = None,
    by: str | None = None,
    between: Sequence[object] | None = None,
    top: int = 10,
    count: int = 12,
    seed: int = 0,
    tokens: str | None = None,
    allow_other_model: bool = False,
    eps: float | None = None,
    min_samples: int | None = None,
    method: ClusteringMethod | None = None,
    basin_sample: Sequence[int] | None = None,
    keep_outliers: bool = False,
    **model_options: Unpack[ModelOptions],
) -> Result:
    """Test whether the features that ablation ranks highest switch on or off near the decision boundary more often.

    Parameters
    ----------
    sae
        An SAE's directory, or a sae-lens `release:id`.
    layer
        The layer at which the direction's score is measured. None selects the stored layer after the SAE's that is
        nearest two thirds of the depth.
    top
        The number of top features. They are compared with the rest of the 4 × `top` most active ones.
    count
        The maximum number of pairs across the two groups.

    Returns
    -------
    Result
        One row per feature, with the columns `layer`, `feature`, `effect` (of its ablation on the score), `kind` (top
        or other), `switches` and `switches_near_wall` (the fractions of paths on which it switches anywhere, and
        within 0.1 of the midpoint).

    Examples
    --------
    >>> basinscope.inject_alignment("run.zarr", "my-sae", direction="doubt", by="group").summary["p_value"]
    """
    session = InjectionSession(store, **model_options)
    basin_options = BasinOptions(eps, min_samples, method, basin_sample)
    session_sae = SessionSae(session, sae, allow_other_model)
    experiment = _BoundaryExperiment(session_sae, by, between, top, count, seed, tokens, basin_options, keep_outliers)
    resolved, score_layer = find_direction(session.store, direction), session_sae.resolve_score_key(layer).layer
    compute = partial(experiment.measure_alignment, score_layer, resolved.get_unit_vector(score_layer))
    fingerprints = {resolved.name: resolved.fingerprint}
    parameters = {"direction": resolved.name, "read_layer": score_layer, "fingerprints": fingerprints}
    return experiment.get_result(ALIGNMENT, parameters, compute)


class _BoundaryExperiment:
    """Interpolation paths across two basins or groups, at the SAE's layer."""

    def __init__(
        self,
        sae: SessionSae,
        by: str | None,
        between: Sequence[object] | None,
        top: int,
        count: int,
        seed: int,
        tokens: str | None,
        basin_options: BasinOptions,
        keep_outliers: bool,
    ) -> None:
        require_at_least("--top", top, 1)
        self._sae, self._session, self._top, self._rng = sae, sae.session, top, create_rng(seed)
        if sae.files.site != "resid":
            raise InputError(
                f"SAE {sae.files.name!r} reads --site {sae.files.site}, and paths are interpolated in the residual "
                "stream. Use an SAE of that."
            )
        (key,) = resolve_single_token_keys(sae.session.store, sae.files.layer, tokens)
        self._dataset = load_dataset(sae.session.store, Selection(key.layer, key.tokens, keep_outliers=keep_outliers))
        self._groups = resolve_groups(self._dataset, by, basin_options)
        self._members = select_two_groups(self._dataset, self._groups, between)
        self._pair_rows = self._dataset.rows[sample_pairs(self._members, count, self._rng)[0]]
        self._parameters = {"layer": key.layer, "tokens": key.tokens, "sae": sae.files.name, **self._groups.parameters}
        self._parameters |= self._dataset.outlier_parameters
        self._parameters |= {"between": list(self._members), "top": top, "count": count, "seed": seed}

    def get_result(self, method: Method, parameters: dict[str, Any], compute: Callable[[], Result]) -> Result:
        context, parameters = self._session.create_context(self._dataset.activation_key), self._parameters | parameters
        dependencies = [self._sae.files.fingerprint, self._groups]
        result = get_or_compute_result(method, context, parameters, compute, depends_on=dependencies)
        result.summary["notes"] += self._sae.list_warnings()
        return result

    def _measure_paths(self) -> tuple[list[InterpolationPath], np.ndarray]:
        """Return the paths that have a transition, and their midpoints."""
        paths = build_paths(self._session, self._dataset.activation_key, self._pair_rows)
        midpoints = measure_transitions(self._session, paths)[0]["midpoint"].dropna()
        if not (paths := [paths[index] for index in midpoints.index]):
            raise InputError("The next token's distribution is the same in both groups. Select others with --between.")
        return paths, midpoints.to_numpy()

    def measure_ablation_shifts(self) -> Result:
        paths, midpoints = self._measure_paths()
        states = np.array(list(map(InterpolationPath.interpolate_state, paths, midpoints, strict=True)), np.float32)
        codes = self._sae.encoder.encode(states)[0]
        # Ablating a feature that is inactive at a midpoint leaves the state there unchanged.
        rows = self._rank_features_by_separation().loc[lambda ranked: ranked["feature"].isin(codes.indices)]
        if rows.empty:
            raise InputError("No feature of these groups is active at a path's midpoint. Raise --count.")
        rows = select_markers_and_controls(rows, abs(codes).sum(axis=0), self._top, self._rng)
        # The copies keep `progress_metric`, so progress is measured between the unablated endpoints.
        ablated_paths = [
            replace(path, extra_edits=[self._sae.create_edit([feature], 0.0, path.position)])
            for feature in rows["feature"]
            for path in paths
        ]
        new_midpoints = find_level_crossings(self._session, ablated_paths, ALPHA_GRID, [0.5])[0].reshape(len(rows), -1)
        shifts = np.nan_to_num(new_midpoints, nan=1.0) - midpoints  # without a crossing, the midpoint is at least 1
        rows = rows.assign(shift=shifts.mean(axis=1), moved=np.abs(shifts).mean(axis=1))
        rows["flips_lost"] = np.isnan(new_midpoints).sum(axis=1)
        features = rows["feature"].to_numpy()
        edit_norms = abs(codes[:, features].toarray().T) * self._sae.compute_decoder_norms(features)[:, None]
        p_value = compute_walls_p_value(shifts, edit_norms, (rows["kind"] == "marker").to_numpy())
        return self._build_result(WALLS, rows, "marker", "moved", len(paths), p_value)

    def _rank_features_by_separation(self) -> pd.DataFrame:
        samples = (self._rng.permutation(indices)[:_MAX_GROUP_SAMPLE] for indices in self._members.values())
        codes = [self._sae.encoder.encode(self._dataset.vectors[indices])[0] for indices in samples]
        features = np.union1d(*(matrix.indices for matrix in codes))
        if not len(features):
            raise InputError("No feature of this SAE is active on these prompts. Use an SAE of this model and layer.")
        return rank_features_by_separation(features, *(matrix[:, features].toarray() for matrix in codes))

    def measure_alignment(self, score_layer: Layer, unit_vector: np.ndarray) -> Result:
        paths, midpoints = self._measure_paths()
        states = np.array([path.interpolate_state(alpha) for path in paths for alpha in FINE_ALPHA_GRID], np.float32)
        codes = self._sae.encoder.encode(states)[0]
        candidates = select_top_features(abs(codes).sum(axis=0), CANDIDATES_PER_TOP_FEATURE * self._top)
        token_ids = [self._session.get_stored_prompt(row)[0] for row in self._pair_rows.ravel()]
        ablation = AblationExperiment(self._sae, score_layer, unit_vector, np.nan, [""] * len(token_ids), token_ids)
        ablation_rows, ranking = ablation.ablate_features(candidates, 0, [0.0], False, 0)
        rows, features = ranking[["feature", "effect"]], ranking["feature"].to_numpy()
        is_active = (codes[:, features].toarray() != 0).reshape(len(paths), len(FINE_ALPHA_GRID), -1)
        is_top = np.arange(len(rows)) < self._top
        rows["kind"] = np.where(is_top, "top", "other")
        rows["switches"], rows["switches_near_wall"] = compute_switch_rates(is_active, midpoints)
        activations = ablation_rows.groupby("feature")["activation"].mean().loc[features].to_numpy()
        edit_norms = activations * self._sae.compute_decoder_norms(features)
        p_value = compute_alignment_p_value(rows["switches_near_wall"].to_numpy(), edit_norms, is_top, self._rng)
        result = self._build_result(ALIGNMENT, rows, "top", "switches_near_wall", len(paths), p_value)
        result.summary["read_layer"] = score_layer
        return result

    def _build_result(
        self, method: Method, rows: pd.DataFrame, kind: str, column: str, path_count: int, p_value: float | None
    ) -> Result:
        """The summary has the mean of `column` for the features of `kind`, and for the others."""
        values, other_values = rows[column][rows["kind"] == kind], rows[column][rows["kind"] != kind]
        rows.insert(0, "layer", self._dataset.layer)
        summary = {key: self._parameters[key] for key in ("layer", "sae", "between")} | self._groups.summary
        summary |= {"routes": path_count, f"{column}_{kind}": values.mean(), f"{column}_others": other_values.mean()}
        summary["p_value"] = p_value
        if p_value is None:
            summary["notes"] = [f"The rank test needs {MIN_RANK_TEST_SIZE} features of each kind."]
        return Result(method.name, rows, self._dataset.annotate_summary(summary, self._groups.column))
