"""`inject generate`: greedy or sampled decoding under one or more steering interventions."""

import math
import os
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
from basinscope.injection.generation.summary import BASELINE_LABEL, summarize_conditions
from basinscope.injection.generation.text_measures import TextMeasures
from basinscope.injection.metrics import MetricChoice, MetricSpec, TokenTexts
from basinscope.injection.number_parsing import Numbers, parse_number, parse_numbers
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.injection.steering.context import omit_prompt_texts
from basinscope.injection.steering.experiment import SteeringExperiment
from basinscope.injection.steering.positions import EditPositions
from basinscope.injection.steering.prompts import Texts
from basinscope.injection.steering.trials import TrialRunner
from basinscope.model.edits import Edit
from basinscope.model.requests import Request, Response, Sampling
from basinscope.prompts.selection import RowCondition
from basinscope.prompts.table import PromptSource
from basinscope.store.directions import DirectionSource
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result

GENERATION = Method(
    "generation",
    version=4,
    title="Steering",
    description="Text decoded under steering.",
    report_order=300,
    plot="generation:draw_generation",
    command="inject generate STORE",
    override_options=lambda parameters: {
        "direction": parameters.get("varied_direction"),
        **omit_prompt_texts(parameters),
    },
)

_DEFAULT_RELATIVE_ALPHAS = "0,0.1,0.2,0.3,0.45,0.6,0.8"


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
        return ", ".join(labels) or BASELINE_LABEL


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
    at: str = "onward",
    alone: bool = False,
    unpushed: bool = True,
    max_new_tokens: int = 30,
    temperature: float | None = None,
    top_p: float = 1.0,
    samples: int = 1,
    seed: int = 0,
    match: str | None = None,
    score: str | os.PathLike[str] | None = None,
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
    """Decode under one or more steering interventions, and without them.

    Parameters
    ----------
    pushes
        Interventions of the form `(direction, layer, alpha)`, which are applied together.
    direction
        A saved name, file or array. With `alpha`, `alphas` or `ablate`, it is applied together with `pushes`.
    alphas
        Decode once for each of these coefficients of `direction`: numbers, `"0,20,30"` or `"START:STOP:STEP"`. With
        `match` or `score` and no other coefficient, None selects 7 values from 0 to 0.8 times the activation's norm.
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
    match
        A regular expression to search for in each continuation.
    score
        A saved probe or direction, or a file of `direction_export`, to apply to each continuation in the unsteered
        model.

    Returns
    -------
    Result
        One row per prompt, set of interventions and sample, with the columns `layer` (the first steered block),
        `prompt`, `pushes`, `sample`, `text`, `value` (the metric after the steered prompt), `token_ids`, `id` and the
        prompt's other columns. With `alpha` or `alphas`, there are also `alpha` and `relative_alpha`. `match` and
        `score` add the columns of those names, and `fluency` and `repetition`. The summary's "each_condition" then has
        their means, with 95% intervals in `match_low`, `match_high` and so on, and `degraded`. "suggested_alpha" is the
        coefficient with the largest effect among those that are not degraded.

    Examples
    --------
    >>> basinscope.inject_generate("run.zarr", "It was 98.", [("end", 3, -50), ("end", 8, 50)], at="newest").rows
    >>> basinscope.inject_generate("run.zarr", "It was 98.", direction="end", alphas=[20, 40], samples=5).rows
    """
    require_at_least("--max-new-tokens", max_new_tokens, 1)
    sampling = _parse_sampling(temperature, top_p, samples, seed)
    is_scored, push_specs = match is not None or score is not None, list(pushes)
    # `relative` also scales the coefficients of `pushes`, so the default must not turn it on for them.
    has_default = is_scored and direction is not None and (relative or not push_specs)
    if has_default and alpha is None and alphas is None and not ablate:
        alphas, relative = _DEFAULT_RELATIVE_ALPHAS, True
    coefficients = _parse_coefficients(alpha, alphas)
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
    session = InjectionSession(store, **model_options)
    spec = MetricSpec(metric, target, against, target_column, against_column, answer_prefix)
    experiment = SteeringExperiment.from_options(
        session, prompts, prompt_file, text_column, where, raw, spec, at, read_at, relative
    )
    trials, inputs, fixed = experiment.trials, experiment.trials.prompts, list[_Intervention]()
    if not (coefficients or push_specs) and trials.positions.at in ("once", "newest"):
        raise InputError(f"--ablate applies at every position, so --at {at} would have no effect. Omit it.")
    measures = TextMeasures(inputs, match, score) if is_scored else None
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
    def get_edit(item: _Intervention, coefficient: float | None, positions: EditPositions) -> Edit:
        if coefficient is None:
            return positions.create_ablation(item.layer, item.unit_vector, item.component)
        return positions.create_addition(item.layer, coefficient * item.unit_vector, item.component)

    def get_prompt_edit(prompt_index: int, item: _Intervention) -> Edit:
        if item.coefficient is None:
            return get_edit(item, None, trials.positions.get_ablation_positions(prompt_index))
        coefficient = get_trials(item.component).get_absolute_coefficient(prompt_index, item.layer, item.coefficient)
        return get_edit(item, coefficient, trials.positions.get_addition_positions(prompt_index))

    def create_request(prompt_index: int, condition: _Condition, sample: int) -> Request:
        token_ids, first_step = inputs.token_ids[prompt_index], trials.baselines.metrics[prompt_index].steps[0]
        edits = [get_prompt_edit(prompt_index, item) for item in condition.interventions]
        request = Request(token_ids, edits, metric=first_step.logit_metric, max_new_tokens=max_new_tokens)
        if not sampling:
            return request
        # Conditions share their random numbers, so their continuations differ only through the interventions.
        prompt_hash = zlib.crc32(np.array(token_ids, "<i8").tobytes())
        return replace(request, sampling=replace(sampling, seed=(seed, prompt_hash, sample)))

    def measure_values(requests: list[Request], responses: list[Response]) -> np.ndarray:
        """Decoding gives the metric of the next token. An answer of several tokens needs a pass of its own."""
        metrics = [trials.baselines.metrics[index] for index in grid.index]
        if all(len(item.steps) == 1 for item in metrics):
            return np.array([item.combine([r.value]).value for item, r in zip(metrics, responses, strict=True)])
        row_trials = [(index, request.edits) for index, request in zip(grid.index, requests, strict=True)]
        return trials.evaluate(row_trials[::samples]).values.repeat(samples)

    def compute() -> Result:
        # The last new token is an input only in the pass that scores the text.
        session.require_context(inputs.texts, inputs.token_ids, max_new_tokens + bool(measures))
        requests = [create_request(row.Index, conditions[row.pushes], row.sample) for row in grid.itertuples()]
        responses, texts = session.generate_texts(requests, "Decoding")
        rows = grid.assign(pushes=np.array(list(map(str, conditions)), dtype=object)[grid["pushes"]], text=texts)
        rows = rows.assign(value=measure_values(requests, responses), token_ids=[r.new_tokens for r in responses])
        if coefficients:
            row_coefficients = np.array([condition.coefficient for condition in conditions], float)[grid["pushes"]]
            scaled_rows = get_trials(ablations[0].component).add_coefficients(
                grid.assign(layer=ablations[0].layer, alpha=row_coefficients)
            )
            rows = rows.assign(**{name: scaled_rows[name].to_numpy() for name in ("alpha", "relative_alpha")})
        summary = {"at": trials.positions.at, "temperature": sampling and sampling.temperature}
        if measures:
            rows = rows.assign(**measures.measure_texts(grid.index.to_numpy(), responses, texts))
            summary |= measures.summary | summarize_conditions(rows, relative)
        return Result(GENERATION.name, rows.assign(id=inputs.table["id"]), summary)

    parameters: dict[str, Any] = {"pushes": [[item.direction_name, item.layer, item.coefficient] for item in fixed]}
    parameters |= {"at": trials.positions.at, "alone": alone, "unpushed": unpushed, "max_new_tokens": max_new_tokens}
    if ablations:
        parameters |= {"varied_direction": ablations[0].direction_name, "layer": [item.layer for item in ablations]}
        parameters |= {"alpha": coefficients[0]} if alpha is not None else {"alphas": coefficients}
        parameters |= {"ablate": ablate, "direction_layer": direction_layer}
    if sampling:
        parameters |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "samples": samples, "seed": seed}
    if measures:
        parameters |= measures.parameters
        experiment.notes += measures.notes
    result = get_or_compute_result(GENERATION, experiment.create_context(), parameters, compute, depends_on=[measures])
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
    direction = experiment.resolve_direction(source, None)
    vectors = experiment.resolve_shared_vectors(direction, layer, direction_layer)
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
