"""`inject generate`: greedy or sampled decoding under one or more steering interventions."""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Unpack

import numpy as np

from basinscope.core.errors import InputError, require_at_least
from basinscope.core.hook_point import Component
from basinscope.core.layers import LayerChoice, format_layers
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ReadLocation
from basinscope.injection.metrics import MetricChoice, MetricSpec, TokenTexts
from basinscope.injection.number_parsing import Numbers, parse_number, parse_numbers
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.injection.steering.experiment import SteeringExperiment
from basinscope.injection.steering.prompts import SteeringPrompts, Texts
from basinscope.injection.steering.trials import SteeredPositions, TrialRunner
from basinscope.model.edits import Edit, SetProjectionEdit
from basinscope.model.requests import Request, Sampling
from basinscope.prompts.selection import RowCondition
from basinscope.prompts.table import PromptSource
from basinscope.store.directions import DirectionSource
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result

GENERATION = Method(
    "generation",
    version=3,
    title="Steering",
    description="Text decoded under steering.",
    report_order=300,
    command="inject generate STORE",
    override_options=lambda parameters: {"direction": parameters.get("varied_direction")},
)


@dataclass(frozen=True, eq=False)
class _Intervention:
    direction_name: str
    layer: int
    coefficient: float | None
    """None for directional ablation."""
    unit_vector: np.ndarray
    component: Component


class _Condition(NamedTuple):
    """The interventions of one continuation."""

    interventions: list[_Intervention]
    coefficient: float | None = None
    """The coefficient of `--direction`. None if that is ablated."""

    def __str__(self) -> str:
        labels, ablated = [], [item for item in self.interventions if item.coefficient is None]
        for item in self.interventions:
            if item.coefficient is not None:
                labels.append(f"{item.coefficient:+g} {item.direction_name} at {item.layer}")
        if ablated:
            labels.append(f"ablate {ablated[0].direction_name} at {format_layers(item.layer for item in ablated)}")
        return ", ".join(labels) or "none"


@document_injection
def inject_generate(
    store: StoreLike,
    prompts: Texts = None,
    pushes: Iterable[Sequence[Any]] = (),
    *,
    direction: DirectionSource | None = None,
    alpha: float | None = None,
    alphas: Numbers | None = None,
    ablate: bool = False,
    layer: LayerChoice | None = None,
    direction_layer: int | None = None,
    at: SteeredPositions = "onward",
    alone: bool = False,
    unpushed: bool = True,
    max_new_tokens: int = 30,
    temperature: float | None = None,
    top_p: float = 1.0,
    samples: int = 1,
    seed: int = 0,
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
    """Decode under one or more steering interventions, and without them.

    Parameters
    ----------
    pushes
        Interventions of the form `(direction, layer, alpha)`, which are applied together.
    direction
        A saved name, file or array. With `alpha`, `alphas` or `ablate`, it is applied together with `pushes`.
    alphas
        Decode once for each of these coefficients of `direction`: numbers, `"0,20,30"` or `"START:STOP:STEP"`.
    ablate
        Also decode with the component along `direction` removed, at every selected layer and every position.
    direction_layer
        Use this layer's vector of `direction` at every selected layer. None uses each layer's own.
    at
        The positions at which vectors are added: `"onward"` from the prompt's last token, `"once"` at that token, only
        the `"newest"` token at each step, or `"all"` tokens.
    alone
        Also decode under each intervention in isolation.
    unpushed
        Also decode without an intervention.
    temperature
        The sampling temperature, or 0 for greedy decoding. None selects 1 if `top_p` or `samples` is set, and else 0.
    top_p
        Sample from the smallest set of most likely tokens whose probability reaches this value.
    samples
        The number of continuations for each prompt and set of interventions.

    Returns
    -------
    Result
        One row per prompt, set of interventions and sample, with the columns `layer` (the first steered block),
        `prompt`, `pushes`, `sample`, `text`, `value` (the metric at the first new token), `token_ids`, `id` and the
        prompt's other columns. With `alpha` or `alphas`, there are also `alpha` and `relative_alpha`.

    Examples
    --------
    >>> basinscope.inject_generate("run.zarr", "It was 98.", [("end", 3, -50), ("end", 8, 50)], at="newest").rows
    >>> basinscope.inject_generate("run.zarr", "It was 98.", direction="end", alphas=[20, 40], samples=5).rows
    """
    require_at_least("--max-new-tokens", max_new_tokens, 1)
    sampling = _parse_sampling(temperature, top_p, samples, seed)
    coefficients, push_specs = _parse_coefficients(alpha, alphas), list(pushes)
    is_malformed = any(isinstance(spec, str) or len(spec) != 3 for spec in push_specs)
    if (
        is_malformed
        or (direction is not None) != bool(coefficients or ablate)
        or (direction is None and not push_specs)
    ):
        raise InputError(
            "Pass --direction with --alpha, --alphas or --ablate, or --push with a direction, layer and coefficient."
        )
    if direction is None and (layer, direction_layer) != (None, None):
        raise InputError("--layer and --direction-layer require --direction. Each --push has its own layer.")
    if not (coefficients or push_specs) and at in ("once", "newest"):
        raise InputError(f"--ablate applies at every position, so --at {at} would have no effect. Omit it.")
    session = InjectionSession(store, **model_options)
    inputs = SteeringPrompts(session, prompts, prompt_file, text_column, where, raw)
    experiment = SteeringExperiment(inputs, MetricSpec(metric, target, against), read_at, relative, at)
    trials, fixed = experiment.trials, list[_Intervention]()
    for source, layer_choice, value in push_specs:
        coefficient = parse_number("A steering coefficient", value)
        fixed += [
            replace(item, coefficient=coefficient) for item in _resolve_ablations(experiment, source, layer_choice)
        ]
    ablations = [] if direction is None else _resolve_ablations(experiment, direction, layer, direction_layer)
    conditions = [] if ablations else [_Condition(fixed, 0)]
    for coefficient in coefficients:
        added = [replace(item, coefficient=coefficient) for item in ablations] if coefficient or alphas is None else []
        conditions.append(_Condition(fixed + added, coefficient))
    if ablate:
        conditions.append(_Condition(fixed + ablations))
    conditions = _add_control_conditions(conditions, fixed, alone, unpushed)
    first_layer = min(item.layer for item in fixed + ablations)
    grid = trials.build_grid([first_layer], pushes=range(len(conditions)), sample=range(samples))

    @cache
    def get_trials(component: Component) -> TrialRunner:
        return trials if component == trials.component else replace(trials, component=component)

    @cache  # requests share their computation only if their edits are the same objects
    def get_edit(item: _Intervention, coefficient: float | None) -> Edit:
        if coefficient is None:
            return SetProjectionEdit(item.layer, item.unit_vector, 0, component=item.component, position=0, onward=True)
        return get_trials(item.component).create_edit(item.layer, coefficient * item.unit_vector)

    def create_request(prompt_index: int, condition: _Condition, sample: int) -> Request:
        edits, token_ids = [], inputs.token_ids[prompt_index]
        for item in condition.interventions:
            if (coefficient := item.coefficient) is not None:
                coefficient = get_trials(item.component).get_absolute_coefficient(prompt_index, item.layer, coefficient)
            edits.append(get_edit(item, coefficient))
        request = Request(
            token_ids, edits, metric=trials.baselines.logit_metrics[prompt_index], max_new_tokens=max_new_tokens
        )
        if not sampling:
            return request
        # Conditions share their random numbers, so their continuations differ only through the interventions.
        prompt_hash = zlib.crc32(np.array(token_ids, "<i8").tobytes())
        return replace(request, sampling=replace(sampling, seed=(seed, prompt_hash, sample)))

    def compute() -> Result:
        session.require_context(inputs.texts, inputs.token_ids, max_new_tokens)
        requests = [create_request(row.Index, conditions[row.pushes], row.sample) for row in grid.itertuples()]
        responses, texts = session.generate_texts(requests, "Decoding")
        rows = grid.assign(pushes=np.array(list(map(str, conditions)), dtype=object)[grid["pushes"]], text=texts)
        rows = rows.assign(value=[float(r.value) for r in responses], token_ids=[r.new_tokens for r in responses])
        if coefficients:
            row_coefficients = np.array([condition.coefficient for condition in conditions], float)[grid["pushes"]]
            scaled_rows = get_trials(ablations[0].component).add_coefficients(
                grid.assign(layer=ablations[0].layer, alpha=row_coefficients)
            )
            rows = rows.assign(**{name: scaled_rows[name].to_numpy() for name in ("alpha", "relative_alpha")})
        summary = {"at": at, "temperature": sampling and sampling.temperature}
        return Result(GENERATION.name, rows.assign(id=inputs.table["id"]), summary)

    parameters: dict[str, Any] = {"pushes": [[item.direction_name, item.layer, item.coefficient] for item in fixed]}
    parameters |= {"at": at, "alone": alone, "unpushed": unpushed, "max_new_tokens": max_new_tokens}
    if ablations:
        parameters |= {"varied_direction": ablations[0].direction_name, "layer": [item.layer for item in ablations]}
        parameters |= {"alpha": coefficients[0]} if alpha is not None else {"alphas": coefficients}
        parameters |= {"ablate": ablate, "direction_layer": direction_layer}
    if sampling:
        parameters |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "samples": samples, "seed": seed}
    context, prompt_ids = experiment.create_context(), inputs.table["id"].tolist()
    result = get_or_compute_result(GENERATION, context, parameters, compute, depends_on=[prompt_ids])
    return inputs.attach_columns(result, grid.index.to_numpy())


def _parse_coefficients(alpha: float | None, alphas: Numbers | None) -> list[float]:
    if alpha is None:
        return [] if alphas is None else parse_numbers("--alphas", alphas)
    if alphas is not None:
        raise InputError("Pass one of --alpha and --alphas.")
    return [parse_number("--alpha", alpha)]


def _parse_sampling(temperature: float | None, top_p: float, samples: int, seed: int) -> Sampling | None:
    """Return None for greedy decoding."""
    require_at_least("--samples", samples, 1)
    require_at_least("--seed", seed, 0)
    if not 0 < top_p <= 1:
        raise InputError(f"--top-p must be above 0 and at most 1, not {top_p}.")
    if temperature is None:
        temperature = 1 if samples > 1 or top_p < 1 else 0
    if not 0 <= temperature < math.inf:
        raise InputError(f"--temperature must be a finite number of at least 0, not {temperature}.")
    if not temperature and samples > 1:
        raise InputError(f"--temperature 0 is greedy, so the {samples} --samples would be identical. Raise it.")
    return Sampling(float(temperature), float(top_p)) if temperature else None


def _resolve_ablations(
    experiment: SteeringExperiment,
    source: DirectionSource,
    layer: LayerChoice | None,
    direction_layer: int | None = None,
) -> list[_Intervention]:
    """Return the direction's intervention at each selected layer, with no coefficient."""
    # A vector of one layer's heads has no meaning in another layer's.
    direction = experiment.resolve_direction(source, None if direction_layer is None else "resid")
    if direction_layer is None:
        vectors = experiment.resolve_unit_vectors(direction, layer)
    else:
        (source_layer,) = experiment.resolve_layers(direction_layer, direction, option="--direction-layer")
        layers = experiment.resolve_layers(source_layer if layer is None else layer)
        vectors = dict.fromkeys(layers, experiment.get_unit_vector(direction, source_layer))
    return [_Intervention(direction.name, n, None, vector, direction.component) for n, vector in vectors.items()]


def _add_control_conditions(
    conditions: list[_Condition], fixed: list[_Intervention], alone: bool, unpushed: bool
) -> list[_Condition]:
    """Append the baseline and each single intervention, unless they are among `conditions` already."""
    controls = [_Condition([], 0)] if unpushed else []
    if alone:
        controls += [
            _Condition([item], 0 if item in fixed else item.coefficient) for c in conditions for item in c.interventions
        ]
    return list({tuple(condition.interventions): condition for condition in conditions + controls}.values())
