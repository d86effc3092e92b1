"""`inject controls`: the same coefficient along isotropic, shuffled-label and covariance-matched directions."""

import math
from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.sampling import compute_permutation_p_value, create_rng, sample_rows
from basinscope.core.errors import require_at_least
from basinscope.core.layers import LayerChoice, format_layers
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ReadLocation
from basinscope.injection.metrics import MetricChoice, MetricSpec, MetricThreshold, TokenTexts
from basinscope.injection.number_parsing import parse_number
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.injection.steering.context import omit_prompt_texts
from basinscope.injection.steering.experiment import SteeringExperiment
from basinscope.injection.steering.prompts import Texts
from basinscope.prompts.selection import RowCondition
from basinscope.prompts.table import PromptSource
from basinscope.store.directions import DirectionSource, compute_unit_differences
from basinscope.store.opening import StoreLike
from basinscope.store.outliers import compute_norms, flag_outliers
from basinscope.store.reader import StoreReader
from basinscope.store.result_cache import get_or_compute_result
from basinscope.store.schema.manifest import ActivationKey

CONTROLS = Method(
    "controls",
    version=4,
    title="Controls",
    description="The same coefficient along isotropic, shuffled-label and covariance-matched directions.",
    report_order=220,
    plot="steering:draw_controls",
    command="inject controls STORE",
    override_options=omit_prompt_texts,
)

_MAX_COVARIANCE_STATES = 10_000


@document_injection
def inject_controls(
    store: StoreLike,
    direction: DirectionSource,
    prompts: Texts = None,
    *,
    alpha: float,
    draws: int = 100,
    shuffled: bool = True,
    covariance: bool = True,
    below: float | None = None,
    above: float | None = None,
    fraction: float | None = None,
    layer: LayerChoice | None = None,
    at: str = "once",
    seed: int = 0,
    metric: MetricChoice | None = None,
    target: TokenTexts = None,
    against: TokenTexts = None,
    target_column: str | None = None,
    against_column: str | None = None,
    answer_prefix: str | None = None,
    prompt_file: PromptSource | None = None,
    text_column: str | None = None,
    where: RowCondition | None = None,
    raw: bool = False,
    read_at: ReadLocation = "output",
    relative: bool = False,
    **model_options: Unpack[ModelOptions],
) -> Result:
    """Compare steering along a direction with steering along three kinds of control direction.

    Parameters
    ----------
    draws
        The number of control directions of each kind.
    shuffled
        Include directions that are computed from permuted group labels.
    covariance
        Include random directions that are drawn with the covariance of the stored states.

    Returns
    -------
    Result
        One row per layer, prompt and direction, with the columns `layer`, `prompt`, `kind` (direction, random,
        shuffled or covariance), `draw`, `alpha`, `relative_alpha`, `cosine`, `value`, `baseline`, `change`, `crossed`
        if a threshold is given, `id` and the prompt's other columns. The summary's "each_control" has a p-value for
        each layer, prompt and kind. For several prompts, "mean_over_prompts" has one for the mean change.

    Examples
    --------
    >>> basinscope.inject_controls("run.zarr", "end", "It was 98.", alpha=30, metric="digits", below=0.5).summary
    """
    require_at_least("--draws", draws, 1)
    session = InjectionSession(store, **model_options)
    spec = MetricSpec(metric, target, against, target_column, against_column, answer_prefix)
    experiment = SteeringExperiment.from_options(
        session, prompts, prompt_file, text_column, where, raw, spec, at, read_at, relative
    )
    threshold, alpha = MetricThreshold(below, above, fraction), parse_number("--alpha", alpha)
    resolved, rng, trials = experiment.resolve_steered_direction(direction), create_rng(seed), experiment.trials
    unit_vectors, kinds = experiment.resolve_unit_vectors(resolved, layer), ["direction", *["random"] * draws]
    if shuffled and resolved.groups:
        kinds += ["shuffled"] * draws
    elif shuffled:
        experiment.notes.append("The direction has no groups, so there are no labels to shuffle.")

    stored_keys = {n: key for n in unit_vectors if covariance and (key := experiment.find_stored_states(resolved, n))}

    def stack_directions(layer: int) -> np.ndarray:
        vectors = [unit_vectors[layer], sample_unit_vectors(draws, len(unit_vectors[layer]), rng)]
        if resolved.groups:  # drawn even without `shuffled`, so that later layers get the same random directions
            toward, away = experiment.read_calibration(resolved, layer)
            vectors.append(sample_shuffled_directions(toward, away, draws, rng))
        return np.vstack(vectors)

    def sample_matched_directions(layer: int) -> np.ndarray:
        layer_rng = np.random.default_rng([seed, layer, 1])  # independent of `rng`, and of the other layers
        return sample_covariance_directions(
            _sample_states(session.store, stored_keys[layer], layer_rng), draws, layer_rng
        )

    def measure_directions(vectors: dict[int, np.ndarray], kinds: list[str], first_draw: int) -> pd.DataFrame:
        rows = trials.add_coefficients(trials.build_grid(vectors, draw=range(len(kinds)), alpha=[alpha]))
        rows.insert(2, "kind", np.take(kinds, rows["draw"].to_numpy()))
        own_vectors = {layer: unit_vectors[layer].astype(float) for layer in vectors}
        rows["cosine"] = [vectors[row.layer][row.draw] @ own_vectors[row.layer] for row in rows.itertuples()]
        rows = trials.measure_rows(
            rows, lambda row: [trials.create_edit(row.Index, row.layer, row.alpha * vectors[row.layer][row.draw])]
        )
        return rows.assign(draw=rows["draw"] + first_draw)

    def compute() -> Result:
        tables, notes = [measure_directions({n: stack_directions(n) for n in unit_vectors}, kinds, 0)], []
        matched_vectors = {n: vectors for n in stored_keys if (vectors := sample_matched_directions(n)).any()}
        if matched_vectors:  # in batches of their own, so that they cannot change the other rows' rounding
            tables.append(measure_directions(matched_vectors, ["covariance"] * draws, len(kinds)))
        if covariance and (unmatched_layers := unit_vectors.keys() - matched_vectors.keys()):
            notes.append(
                f"There are no covariance-matched controls at layer(s) {format_layers(unmatched_layers)}, where the "
                "store has fewer than 2 distinct states. Capture more prompts at those layers."
            )
        rows = pd.concat(tables)
        if threshold:
            rows["crossed"] = threshold.compute_signed_margin(rows["value"].to_numpy(), rows["baseline"].to_numpy()) > 0
        groups = [group for _, group in rows.groupby(["layer", rows.index], sort=False)]
        each_control = [entry for group in groups for entry in _summarize_controls(group)]
        summary = {"draws": draws, "each_control": each_control, "notes": notes}
        if len(trials.prompts.texts) > 1:
            summary["mean_over_prompts"] = _summarize_mean_changes(rows)
        return Result(CONTROLS.name, pd.concat(groups).assign(id=trials.prompts.table["id"]), summary)

    parameters = {"layer": list(unit_vectors), "alpha": alpha, "draws": draws, "shuffled": shuffled, "seed": seed}
    parameters |= {"at": trials.positions.at, "covariance": covariance, **vars(threshold)}
    checksums = list(map(session.store.get_array_checksum, stored_keys.values()))
    result = get_or_compute_result(CONTROLS, experiment.create_context(), parameters, compute, depends_on=checksums)
    group_indices = (result.rows["kind"] == "direction").to_numpy().cumsum() - 1  # each group starts with that row
    return trials.prompts.attach_columns(result, group_indices % len(trials.prompts.texts))


def _sample_states(store: StoreReader, key: ActivationKey, rng: np.random.Generator) -> np.ndarray:
    """Return a sample of at most about `_MAX_COVARIANCE_STATES` stored vectors, without outliers."""
    states_per_prompt = store.tokens.lengths.mean() if key.tokens == "all" else 1
    rows = sample_rows(store.get_readable_prompts(key), math.ceil(_MAX_COVARIANCE_STATES / states_per_prompt), rng)
    states = store.read_rows(key, rows)
    return states[~flag_outliers(store, key, rows, compute_norms(states))]


def _summarize_controls(rows: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Compare the first of `rows`, which is the direction's, with each kind of the others."""
    change = rows["change"].iloc[0]
    for _, control_rows in rows.iloc[1:].groupby("kind", sort=False):
        summary = {**control_rows.filter(["layer", "prompt", "kind"]).iloc[0], "direction_change": change}
        summary["median_size_of_change"] = control_rows["change"].abs().median()
        summary["p_value"] = compute_control_p_value(change, control_rows["change"].to_numpy())
        yield summary | ({"crossed": control_rows["crossed"].sum()} if "crossed" in control_rows else {})


def _summarize_mean_changes(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Every prompt gets the same control directions, so each direction has a mean change over the prompts."""
    means = rows.groupby(["layer", "draw", "kind"], as_index=False)["change"].mean()
    return [entry for _, layer_means in means.groupby("layer") for entry in _summarize_controls(layer_means)]


def sample_shuffled_directions(
    toward: np.ndarray, away: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the unit difference of the two groups' means under `count` permutations of their labels."""
    weights = np.r_[np.full(len(toward), 1 / len(toward)), np.full(len(away), -1 / len(away))]
    return compute_unit_differences(rng.permuted(np.tile(weights, (count, 1)), axis=1), np.vstack([toward, away]))


def sample_covariance_directions(states: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` normalized draws from a Gaussian with the covariance of `states`. They are 0 if that is 0."""
    weights = rng.standard_normal((count, len(states)))
    return compute_unit_differences(weights - weights.mean(axis=1, keepdims=True), states)


def compute_control_p_value(change: float, control_changes: np.ndarray) -> float:
    """Return a two-sided Monte Carlo p-value. Changes that are equal up to rounding count as ties."""
    return compute_permutation_p_value(abs(change) * (1 - 1e-4), np.abs(control_changes))


def sample_unit_vectors(count: int, width: int, rng: np.random.Generator) -> np.ndarray:
    vectors = rng.standard_normal((count, width))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
