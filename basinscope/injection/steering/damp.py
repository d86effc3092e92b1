"""`inject damp`: scale the updates that a set of blocks adds to the residual stream."""

from typing import Unpack

from basinscope.core.errors import InputError
from basinscope.core.layers import LayerChoice, format_layers
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ReadLocation
from basinscope.injection.metrics import MetricChoice, MetricSpec, TokenTexts
from basinscope.injection.number_parsing import Numbers, parse_numbers
from basinscope.injection.prompt_metrics import PromptMetric
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.injection.steering.experiment import SteeringExperiment
from basinscope.injection.steering.prompts import SteeringPrompts, Texts
from basinscope.model.edits import ScaleBlockEdit
from basinscope.prompts.selection import RowCondition
from basinscope.prompts.table import PromptSource
from basinscope.store.directions import DirectionSource
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result

DAMPING = Method(
    "damping",
    version=2,
    title="Damping",
    description="The metric when later blocks' residual updates are scaled down.",
    report_order=250,
    plot="steering:draw_damping",
    command="inject damp STORE",
)


@document_injection
def inject_damp(
    store: StoreLike,
    prompts: Texts = None,
    *,
    factors: Numbers = "1,0.5,0.25",
    layer: LayerChoice | None = None,
    direction: DirectionSource | None = None,
    direction_layer: int | None = None,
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
    """Replace the output of each selected block with input + factor × (output − input), at every position.

    Parameters
    ----------
    factors
        The scale factors: numbers, `"1,0.5"` or `"START:STOP:STEP"`.
    layer
        The blocks that are scaled together. None selects the second half of the model.
    direction
        A saved name, file or array, on which the final normalized activation is projected.
    direction_layer
        The layer whose vector of `direction` is used. None selects the one nearest two thirds of the depth.

    Returns
    -------
    Result
        One row per prompt and factor, with the columns `layer` (the first scaled block), `prompt`, `factor`, `value`,
        `baseline`, `change` and, if `direction` is given, `projection`.

    Examples
    --------
    >>> basinscope.inject_damp("run.zarr", "It was 98.", layer="5-11", factors=[1, 0.5], metric="digits").rows
    """
    session = InjectionSession(store, **model_options)
    inputs = SteeringPrompts(session, prompts, prompt_file, text_column, where, raw)
    experiment = SteeringExperiment(inputs, MetricSpec(metric, target, against), read_at, relative)
    scales, trials, block_count = parse_numbers("--factors", factors), experiment.trials, session.store.block_count
    blocks, vector = experiment.resolve_layers(range(block_count // 2, block_count) if layer is None else layer), None
    if direction is not None:
        resolved = experiment.resolve_direction(direction)
        (direction_layer,) = experiment.resolve_layers(direction_layer, resolved, option="--direction-layer")
        vector = experiment.get_unit_vector(resolved, direction_layer)
    elif direction_layer is not None:
        raise InputError("--direction-layer requires --direction.")

    def compute() -> Result:
        from basinscope.model.logit_metrics import create_projection_metric

        edits = {scale: [ScaleBlockEdit(block, scale, position=0, onward=True) for block in blocks] for scale in scales}
        rows = trials.measure_rows(trials.build_grid(blocks[:1], factor=scales), lambda row: edits[row.factor])
        if vector is not None:
            row_trials = ((row.Index, edits[row.factor]) for row in rows.itertuples())
            projection = PromptMetric.from_logit_metric(create_projection_metric(vector))
            rows["projection"] = trials.evaluate(row_trials, metric=projection).values
        return Result(DAMPING.name, rows, {"blocks": format_layers(blocks), "direction_layer": direction_layer})

    parameters = {"layer": blocks, "factors": scales, "direction_layer": direction_layer}
    return get_or_compute_result(DAMPING, experiment.create_context(), parameters, compute)
