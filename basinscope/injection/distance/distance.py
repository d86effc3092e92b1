"""`inject distance`: the shortest perturbation, in any direction, that takes the metric past a threshold."""

import math
from dataclasses import dataclass
from itertools import batched
from typing import Any, Unpack

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.sampling import create_rng
from basinscope.core.errors import InputError, require_at_least
from basinscope.core.layers import LayerChoice
from basinscope.core.methods import Method
from basinscope.core.progress import track_progress
from basinscope.core.result import Result
from basinscope.core.types import MetricName, ReadLocation
from basinscope.injection.distance.objective import Objective
from basinscope.injection.distance.search import confirm_crossings, find_nearest_crossings
from basinscope.injection.metrics import MetricSpec, MetricThreshold, TokenTexts
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.injection.steering.experiment import SteeringExperiment
from basinscope.injection.steering.prompts import SteeringPrompts, Texts
from basinscope.injection.steering.trials import TrialRunner
from basinscope.model.edits import AddEdit
from basinscope.model.requests import Request
from basinscope.prompts.selection import RowCondition
from basinscope.prompts.table import PromptSource
from basinscope.store.directions import DirectionSource
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result

DISTANCE = Method(
    "distance",
    title="Distance to the decision boundary",
    description="The shortest perturbation found, in any direction, that crosses the threshold. It is an upper bound.",
    report_order=215,
    plot="distance:draw_distance",
    command="inject distance STORE",
)

_DEFAULT_MAX_RELATIVE_DISTANCE = 4
_INITIAL_RELATIVE_RADIUS = 0.05
_SEARCHES_PER_BATCH = 256
_MAX_SAVED_VALUES = 2**21
_TOP_TOKEN_COUNT = 5


@document_injection
def inject_distance(
    store: StoreLike,
    prompts: Texts = None,
    *,
    below: float | None = None,
    above: float | None = None,
    fraction: float | None = None,
    layer: LayerChoice | None = None,
    direction: DirectionSource | None = None,
    max_distance: float | None = None,
    steps: int = 30,
    seed: int = 0,
    metric: MetricName | None = None,
    target: TokenTexts = None,
    against: TokenTexts = None,
    prompt_file: PromptSource | None = None,
    text_column: str | None = None,
    where: RowCondition | None = None,
    raw: bool = False,
    read_at: ReadLocation = "output",
    relative: bool = False,
    **model_options: Unpack[ModelOptions],
) -> Result:
    """Find the shortest perturbation of the last token's activation that crosses `below`, `above` or `fraction`.

    The search is local, so each distance is an upper bound. An ordinary forward pass confirms it.

    Parameters
    ----------
    direction
        Also give each perturbation's cosine with this direction: a saved name, a file or an array.
    max_distance
        The largest norm to search. None selects 4 times the residual stream's norm.
    steps
        The maximum number of gradient steps of a search.
    seed
        The seed of the initial perturbation for `"kl"`. Other metrics start from zero.
    metric
        A function of the next token's logits, by name. None selects `"logit-diff"` if `against` is given, `"prob"` if
        only `target` is given, and otherwise `"kl"`.
    relative
        Interpret `max_distance` as a fraction of the residual stream's norm.

    Returns
    -------
    Result
        One row per layer and prompt, with the columns `layer`, `prompt`, `distance`, `status` (crossed, already or
        never), `relative_distance`, `baseline`, `line` (the metric's threshold), `value` (the metric after the
        perturbation), `kl`, `top_tokens`, `steps`, `converged` and `max_distance`, and `cosine` with `direction`.
        `arrays["perturbations"]` has one vector per row.

    Examples
    --------
    >>> basinscope.inject_distance("run.zarr", "It was 98.", layer="all", metric="digits", below=0.5).rows
    """
    require_at_least("--steps", steps, 1)
    if callable(metric):
        raise InputError("The search needs the gradient of --metric, so it takes a metric's name and not a function.")
    if not (threshold := MetricThreshold(below, above, fraction)):
        raise InputError("A metric threshold is required: pass --below, --above or --fraction.")
    if max_distance is not None and not 0 < max_distance < math.inf:
        raise InputError(f"--max-distance must be a finite number above 0, not {max_distance}.")
    session = InjectionSession(store, **model_options)
    inputs = SteeringPrompts(session, prompts, prompt_file, text_column, where, raw)
    experiment = SteeringExperiment(inputs, MetricSpec(metric, target, against), read_at, relative)
    if direction is None:
        unit_vectors, layers = {}, experiment.resolve_layers(layer)
    else:
        layers = list(unit_vectors := experiment.resolve_unit_vectors(experiment.resolve_direction(direction), layer))
    initial_direction = create_rng(seed).standard_normal(session.store.width)
    search = _DistanceSearch(Objective(experiment.trials), threshold, max_distance, steps, initial_direction)

    def compute() -> Result:
        grid, tables, perturbations = experiment.trials.build_grid(layers), [], []
        saves_perturbations = len(grid) * session.store.width <= _MAX_SAVED_VALUES
        with track_progress("Searching", len(grid), session.show_progress) as progress_callback:
            # Sorting by prompt puts the layers of a prompt in one batch, where they share its unedited tokens.
            for batch in batched(order := np.argsort(grid.index, kind="stable"), _SEARCHES_PER_BATCH, strict=False):
                rows, vectors = search.measure_rows(grid.iloc[list(batch)])
                if unit_vectors:
                    projections = np.vecdot(vectors, [unit_vectors[row_layer] for row_layer in rows["layer"]])
                    rows["cosine"] = projections / rows["distance"].where(rows["status"] == "crossed").to_numpy()
                tables.append(rows)
                if saves_perturbations:
                    perturbations.append(vectors)
                progress_callback(len(batch))
        rows, arrays = pd.concat(tables).iloc[order.argsort()], {}
        summary = _summarize_distances(rows)
        if saves_perturbations:
            arrays["perturbations"] = np.concatenate(perturbations)[order.argsort()]
        else:
            summary["notes"].append(f"The perturbations have over {_MAX_SAVED_VALUES:,} values, and are not saved.")
        return Result(DISTANCE.name, rows, summary, arrays=arrays)

    parameters = {"layer": layers, **vars(threshold), "max_distance": max_distance, "steps": steps, "seed": seed}
    return get_or_compute_result(DISTANCE, experiment.create_context(), parameters, compute)


def _summarize_distances(rows: pd.DataFrame) -> dict[str, Any]:
    summary: dict[str, Any] = {name: int((rows["status"] == name).sum()) for name in ("crossed", "already", "never")}
    crossed_rows = rows[rows["status"] == "crossed"]
    summary["mean_distance"] = crossed_rows["distance"].mean()
    if rows["layer"].nunique() > 1:
        # Exclude layers at which a prompt never crosses, since their means are biased low.
        complete_rows = crossed_rows[~crossed_rows["layer"].isin(rows["layer"][rows["status"] == "never"])]
        means = complete_rows.groupby("layer")[["distance", "relative_distance"]].mean()
        summary["nearest_layer"], summary["nearest_layer_for_its_norm"] = means.idxmin() if len(means) else (None, None)
    summary["notes"] = notes = ["Each distance is an upper bound: the search is local, so a shorter one may exist."]
    if summary["never"]:
        notes.append(
            f"{summary['never']:,} search(es) found no crossing. Check that the metric can reach the threshold, or "
            "raise --max-distance or --steps."
        )
    if unconverged_count := (~crossed_rows["converged"]).sum():
        notes.append(f"{unconverged_count:,} search(es) crossed without converging. More --steps may shorten them.")
    return summary


@dataclass(frozen=True)
class _DistanceSearch:
    objective: Objective
    threshold: MetricThreshold
    max_distance: float | None
    max_steps: int
    initial_direction: np.ndarray
    """Where a search starts if the objective has no gradient at zero."""

    @property
    def _trials(self) -> TrialRunner:
        return self.objective.trials

    def measure_rows(self, rows: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
        """Return a grid's `rows` with the result's columns, and their perturbations, which are 0 unless crossed."""
        trials, threshold = self._trials, self.threshold
        baselines, norms = trials.baselines.values[rows.index], trials.baselines.norms[rows.index, rows["layer"]]
        max_distances = _DEFAULT_MAX_RELATIVE_DISTANCE * norms
        if self.max_distance is not None:
            max_distances = self.max_distance * (norms if trials.relative else np.ones(len(rows)))
        lines = threshold.resolve_values(baselines)
        is_already_past = threshold.compute_signed_margin(baselines, baselines) > 0
        rows = rows.assign(distance=np.nan, status="", relative_distance=np.nan, baseline=baselines, line=lines)
        rows = rows.assign(value=baselines, kl=np.nan, top_tokens=None, steps=0, converged=is_already_past)
        rows["max_distance"] = max_distances
        vectors, is_crossed = np.zeros((len(rows), len(self.initial_direction))), np.zeros(len(rows), bool)
        if (is_searched := ~is_already_past & np.isfinite(self.objective.transform_values(lines))).any():
            vectors[is_searched], outcomes = self._search_rows(rows[is_searched])
            is_crossed[is_searched] = outcomes.pop("is_crossed")
            for column, values in outcomes.items():
                rows.loc[is_searched, column] = values
        vectors[~is_crossed] = 0
        has_distance = is_crossed | is_already_past
        distances = np.where(has_distance, np.linalg.norm(vectors, axis=1), np.nan)
        statuses = np.select([is_already_past, is_crossed], ["already", "crossed"], "never")
        divergences, top_tokens = np.full(len(rows), np.nan), np.full(len(rows), None)
        for index, effect in zip(
            np.flatnonzero(has_distance), self._describe_effects(rows[has_distance], vectors[has_distance]), strict=True
        ):
            divergences[index], top_tokens[index] = effect
        rows = rows.assign(distance=distances, status=statuses, relative_distance=distances / norms)
        return rows.assign(kl=np.where(is_already_past, 0, divergences), top_tokens=top_tokens), vectors

    def _search_rows(self, rows: pd.DataFrame) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the perturbations, and each one's `is_crossed`, `value`, `steps` and `converged`."""
        trials, objective, prompt_indices, layers = self._trials, self.objective, rows.index, rows["layer"].tolist()
        baselines, lines, max_distances = (rows[column].to_numpy() for column in ("baseline", "line", "max_distance"))
        signs = np.sign(self.threshold.compute_signed_margin(lines + 1 + abs(lines), baselines))
        objective_lines, engine = objective.transform_values(lines), trials.prompts.session.model.engine
        values, has_crossed = baselines.copy(), np.zeros(len(rows), bool)

        def compute_gradients(indices: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            requests = [
                Request(trials.prompts.token_ids[p], [AddEdit(layers[i], point)], metric=objective.logit_metrics[p])
                for i, p, point in zip(indices, prompt_indices[indices], points, strict=True)
            ]
            objective_values, gradients = engine.compute_gradients(requests)
            return signs[indices] * (objective_values - objective_lines[indices]), signs[indices, None] * gradients

        def is_past_threshold(indices: np.ndarray, points: np.ndarray) -> np.ndarray:
            """Also record the value at each search's last crossing point, or without one, the nearest to the line."""
            edits = ([AddEdit(layers[i], point)] for i, point in zip(indices, points, strict=True))
            new_values = trials.evaluate(zip(prompt_indices[indices], edits, strict=True)).values
            is_past = self.threshold.compute_signed_margin(new_values, baselines[indices]) > 0
            is_nearer = ~has_crossed[indices] & (signs[indices] * (new_values - values[indices]) > 0)
            values[indices] = np.where(is_past | is_nearer, new_values, values[indices])
            has_crossed[indices] |= is_past
            return is_past

        # A perturbation persists in the residual stream, so its scale is the smallest norm from its layer on.
        norms = np.array([trials.baselines.norms[p, n:].min() for p, n in zip(prompt_indices, layers, strict=True)])
        radii = np.minimum(_INITIAL_RELATIVE_RADIUS * norms, max_distances)
        initial_lengths = radii if objective.is_flat_at_zero else np.zeros(len(rows))
        initial_points = np.outer(initial_lengths, self.initial_direction / np.linalg.norm(self.initial_direction))
        outcome = find_nearest_crossings(compute_gradients, initial_points, radii, max_distances, self.max_steps)
        points, is_crossed = confirm_crossings(is_past_threshold, outcome.points, max_distances)
        outcomes = {"is_crossed": is_crossed, "value": values, "steps": outcome.step_counts}
        return points, {**outcomes, "converged": outcome.is_converged}

    def _describe_effects(self, rows: pd.DataFrame, vectors: np.ndarray) -> list[tuple[float, list[str]]]:
        """Return each row's KL(baseline ‖ perturbed) in nats, and its most likely tokens after the perturbation."""
        from scipy.special import rel_entr, softmax

        session, token_ids, effects = self._trials.prompts.session, self._trials.prompts.token_ids, []
        requests = [
            Request(token_ids[row.Index], [AddEdit(row.layer, vector)], logits=True)
            for row, vector in zip(rows.itertuples(), vectors, strict=True)
        ]
        prompt_indices = rows.index.unique()
        responses = session.run_requests([*requests, *(Request(token_ids[p], logits=True) for p in prompt_indices)])
        baselines = dict(zip(prompt_indices, responses[len(requests) :], strict=True))
        for prompt_index, response in zip(rows.index, responses, strict=False):
            before, after = softmax(np.array([baselines[prompt_index].logits, response.logits], np.float64), axis=1)
            top_ids = np.argsort(-after, kind="stable")[:_TOP_TOKEN_COUNT].tolist()
            texts = [session.model.decode_continuation(token_ids[prompt_index], [token_id]) for token_id in top_ids]
            effects.append((max(0.0, rel_entr(before, after).sum()), texts))
        return effects
