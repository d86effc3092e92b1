"""`inject dominance`: which of two opposite interventions at different layers determines the metric."""

from itertools import combinations
from typing import Any, Unpack

import numpy as np

from basinscope.core.errors import InputError
from basinscope.core.layers import LayerChoice
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ReadLocation
from basinscope.injection.metrics import MetricChoice, MetricSpec, MetricThreshold, TokenTexts
from basinscope.injection.number_parsing import parse_number
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.injection.steering.experiment import SteeringExperiment
from basinscope.injection.steering.prompts import SteeringPrompts, Texts
from basinscope.model.edits import Edit
from basinscope.prompts.selection import RowCondition
from basinscope.prompts.table import PromptSource
from basinscope.store.directions import DirectionSource
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result

DOMINANCE = Method(
    "dominance",
    version=2,
    title="Dominance",
    description="Which of two opposite interventions determines the output.",
    report_order=230,
    plot="steering:draw_dominance",
    command="inject dominance STORE",
)


@document_injection
def inject_dominance(
    store: StoreLike,
    direction: DirectionSource,
    prompts: Texts = None,
    *,
    alpha: float,
    below: float | None = None,
    above: float | None = None,
    fraction: float | None = None,
    layer: LayerChoice = "all",
    metric: MetricChoice | None = None,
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
    """Steer by +α at one layer and by −α at a later one, for every pair of layers.

    The earlier layer wins if the metric is past the threshold. Without a threshold, the winner is the intervention
    whose value in isolation is nearer to the joint value.

    Parameters
    ----------
    layer
        Two or more layers, such as `"3,5,8"`, `"0-11"`, `"all"` or a list.

    Returns
    -------
    Result
        One row per pair of layers and prompt, with the columns `layer`, `later_layer`, `prompt`, `alpha`,
        `relative_alpha`, `value`, `baseline`, `earlier_alone`, `later_alone`, `winner` and, if a threshold is given,
        `contested` (the earlier intervention crosses it in isolation).

    Examples
    --------
    >>> basinscope.inject_dominance("run.zarr", "end", "It was 98.", alpha=40, metric="digits", below=0.5).summary
    """
    session = InjectionSession(store, **model_options)
    inputs = SteeringPrompts(session, prompts, prompt_file, text_column, where, raw)
    experiment = SteeringExperiment(inputs, MetricSpec(metric, target, against), read_at, relative)
    threshold, alpha = MetricThreshold(below, above, fraction), parse_number("--alpha", alpha)
    vectors = experiment.resolve_unit_vectors(experiment.resolve_steered_direction(direction), layer)
    layers, trials = list(vectors), experiment.trials
    if len(layers) < 2:
        raise InputError("Dominance needs at least two layers. Select them with --layer, or capture more.")

    def create_edits(prompt_index: int, layer: int, sign: int) -> list[Edit]:
        coefficient = sign * trials.get_absolute_coefficient(prompt_index, layer, alpha)
        return [trials.create_edit(prompt_index, layer, coefficient * vectors[layer])]

    def create_pair_edits(row: Any) -> list[Edit]:
        return create_edits(row.Index, row.layer, 1) + create_edits(row.Index, row.later_layer, -1)

    def compute() -> Result:
        isolated_rows = trials.build_grid(layers, sign=[1, -1])
        isolated_rows = trials.measure_rows(isolated_rows, lambda row: create_edits(row.Index, row.layer, row.sign))
        isolated_values = isolated_rows["value"].to_numpy().reshape(len(layers), -1, 2)
        pairs = np.array(list(combinations(range(len(layers)), 2)))
        rows = trials.build_grid(range(len(pairs)))
        first, second = pairs[rows["layer"]].T
        rows["layer"] = np.take(layers, first)
        rows.insert(1, "later_layer", np.take(layers, second))
        rows = trials.measure_rows(trials.add_coefficients(rows.assign(alpha=alpha)), create_pair_edits)
        values, baselines = rows["value"].to_numpy(), rows["baseline"].to_numpy()
        earlier_values, later_values = isolated_values[first, rows.index, 0], isolated_values[second, rows.index, 1]
        is_later_dominant = abs(values - later_values) <= abs(values - earlier_values)
        if threshold:
            is_later_dominant = threshold.compute_signed_margin(values, baselines) < 0
        rows = rows.drop(columns="change").assign(earlier_alone=earlier_values, later_alone=later_values)
        rows["winner"], is_adjacent = np.where(is_later_dominant, "later", "earlier"), second == first + 1
        summary = {"pairs": len(rows), "later_wins": is_later_dominant.sum()}
        summary |= {"neighbours": is_adjacent.sum(), "later_wins_of_neighbours": is_later_dominant[is_adjacent].sum()}
        if threshold:
            rows["contested"] = is_contested = threshold.compute_signed_margin(earlier_values, baselines) > 0
            summary |= {
                "contested": is_contested.sum(),
                "later_wins_of_contested": is_later_dominant[is_contested].sum(),
            }
        return Result(DOMINANCE.name, rows, summary)

    parameters = {"layer": layers, "alpha": alpha, **vars(threshold)}
    return get_or_compute_result(DOMINANCE, experiment.create_context(), parameters, compute)
