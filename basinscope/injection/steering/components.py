"""`inject heads` and `inject components`: steering inside a block."""

from typing import Literal, Unpack, get_args

import numpy as np

from basinscope.core.errors import InputError
from basinscope.core.layers import LayerChoice
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ReadLocation
from basinscope.injection.metrics import MetricChoice, MetricSpec, TokenTexts
from basinscope.injection.number_parsing import parse_number
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.injection.steering.experiment import SteeringExperiment
from basinscope.injection.steering.prompts import SteeringPrompts, Texts
from basinscope.model.edits import AddEdit
from basinscope.prompts.selection import RowCondition
from basinscope.prompts.table import PromptSource
from basinscope.store.directions import DirectionSource
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result

HEADS = Method(
    "heads",
    version=2,
    title="Heads",
    description="Steering one attention head at a time.",
    report_order=260,
    plot="steering:draw_heads",
    command="inject heads STORE",
)
COMPONENTS = Method(
    "components",
    version=2,
    title="Components",
    description="Steering the attention output, and the MLP output.",
    report_order=270,
    plot="steering:draw_components",
    command="inject components STORE",
)

HeadMethod = Literal["fit", "slice"]


@document_injection
def inject_heads(
    store: StoreLike,
    direction: DirectionSource,
    prompts: Texts = None,
    *,
    alpha: float,
    method: HeadMethod = "fit",
    layer: LayerChoice | None = None,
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
    """Steer one attention head at a time, at the input of the attention's output projection.

    Parameters
    ----------
    method
        `"fit"` adds the head output whose projection into the residual stream is nearest to the direction (least
        squares). `"slice"` reproduces the fold study: it adds the head's slice of the direction, although the
        direction is in residual coordinates. A direction of the site `heads` is always sliced.

    Returns
    -------
    Result
        One row per layer, prompt and head, with the columns `layer`, `prompt`, `head`, `alpha`, `relative_alpha`,
        `value`, `baseline` and `change`. The summary's "each_prompt" has the heads with the lowest and highest value.

    Examples
    --------
    >>> basinscope.inject_heads("run.zarr", "end", "It was 98.", layer=2, alpha=30, metric="digits").plot()
    """
    if method not in get_args(HeadMethod):
        raise InputError(f"--method must be fit or slice, not {method!r}.")
    session = InjectionSession(store, **model_options)
    inputs = SteeringPrompts(session, prompts, prompt_file, text_column, where, raw)
    experiment = SteeringExperiment(inputs, MetricSpec(metric, target, against), read_at, relative)
    alpha, trials = parse_number("--alpha", alpha), experiment.trials
    resolved = experiment.resolve_steered_direction(direction)
    unit_vectors = experiment.resolve_unit_vectors(resolved, layer)
    if resolved.site == "heads":  # it is in the heads' own coordinates, so its slices need no fit
        method = "slice"

    def compute() -> Result:
        engine = session.model.engine
        vectors = {n: _build_head_vectors(engine.compute_head_maps(n), unit_vectors[n], method) for n in unit_vectors}
        head_count = len(vectors[min(vectors)])
        rows = trials.add_coefficients(trials.build_grid(vectors, head=range(head_count), alpha=[alpha]))
        rows = trials.measure_rows(
            rows, lambda row: [AddEdit(row.layer, row.alpha * vectors[row.layer][row.head], component="heads")]
        )
        values = rows["value"].to_numpy().reshape(-1, head_count)
        each_prompt = rows[["layer", "prompt"]].iloc[::head_count]
        each_prompt = each_prompt.assign(lowest_head=values.argmin(axis=1), highest_head=values.argmax(axis=1))
        return Result(HEADS.name, rows, {"method": method, "each_prompt": each_prompt.to_dict("records")})

    parameters = {"layer": list(unit_vectors), "alpha": alpha, "method": method}
    return get_or_compute_result(HEADS, experiment.create_context(), parameters, compute)


def _build_head_vectors(head_maps: np.ndarray, unit_vector: np.ndarray, method: HeadMethod) -> np.ndarray:
    """Return `[heads, heads × head_width]`: one steering vector for each head, zero outside that head's slice."""
    (head_count, head_width, _), width = head_maps.shape, len(unit_vector)
    if method == "fit":
        slices = np.array([np.linalg.lstsq(head_map.T, unit_vector)[0] for head_map in head_maps])
    elif head_count * head_width == width:
        slices = unit_vector.reshape(head_count, -1)
    else:
        raise InputError(
            f"The heads have width {head_count * head_width}, and the direction {width}. Use --method fit."
        )
    return (np.eye(head_count)[:, :, None] * slices).reshape(head_count, -1)


@document_injection
def inject_components(
    store: StoreLike,
    direction: DirectionSource,
    prompts: Texts = None,
    *,
    alpha: float,
    layer: LayerChoice | None = None,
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
    """Steer at the attention's output, which is upstream of the block's MLP, and at the MLP's output.

    Returns
    -------
    Result
        One row per layer, prompt and component, with the columns `layer`, `prompt`, `component` (attention or mlp),
        `alpha`, `relative_alpha`, `value`, `baseline` and `change`. The summary's "each_prompt" states whether the MLP
        strengthens or weakens the intervention.

    Examples
    --------
    >>> basinscope.inject_components("run.zarr", "end", "It was 98.", layer="2-4", alpha=30, metric="digits").rows
    """
    session = InjectionSession(store, **model_options)
    inputs = SteeringPrompts(session, prompts, prompt_file, text_column, where, raw)
    experiment = SteeringExperiment(inputs, MetricSpec(metric, target, against), read_at, relative)
    alpha, trials = parse_number("--alpha", alpha), experiment.trials
    vectors = experiment.resolve_unit_vectors(experiment.resolve_direction(direction), layer)

    def compute() -> Result:
        rows = trials.add_coefficients(trials.build_grid(vectors, component=["attention", "mlp"], alpha=[alpha]))
        rows = trials.measure_rows(
            rows, lambda row: [AddEdit(row.layer, row.alpha * vectors[row.layer], component=row.component)]
        )
        attention_effects, mlp_effects = rows["change"].abs().to_numpy().reshape(-1, 2).T
        conditions = [np.isclose(attention_effects, mlp_effects, rtol=0.01), attention_effects > mlp_effects]
        verdicts = np.select(conditions, ["changes little", "strengthens the push"], "weakens the push")
        each_prompt = rows[["layer", "prompt"]].iloc[::2].assign(mlp=verdicts)
        return Result(COMPONENTS.name, rows, {"each_prompt": each_prompt.to_dict("records")})

    parameters = {"layer": list(vectors), "alpha": alpha}
    return get_or_compute_result(COMPONENTS, experiment.create_context(), parameters, compute)
