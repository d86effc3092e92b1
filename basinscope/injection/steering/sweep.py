"""`inject sweep`: the metric at each prompt, layer and steering coefficient."""

from typing import Any, Unpack

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError
from basinscope.core.layers import LayerChoice
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ReadLocation
from basinscope.injection.metrics import MetricChoice, MetricSpec, TokenTexts
from basinscope.injection.number_parsing import Numbers, parse_numbers
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.injection.steering.answers import AnswerMetric
from basinscope.injection.steering.effects import UNRELATED_PROMPTS, measure_divergences, summarize_changes
from basinscope.injection.steering.experiment import SteeringExperiment
from basinscope.injection.steering.prompts import SteeringPrompts, Texts, list_file_names
from basinscope.injection.steering.trials import SteeredPositions
from basinscope.prompts.selection import RowCondition
from basinscope.prompts.table import PromptSource
from basinscope.store.directions import DirectionSource
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result

SWEEP = Method(
    "sweep",
    version=4,
    faulty_releases=("0.3.0",),
    title="Dose and response",
    description="The metric at each steering coefficient.",
    report_order=200,
    plot="steering:draw_sweep",
    command="inject sweep STORE",
    # Answers are columns, which prompts that are given as text would lack.
    override_options=lambda parameters: {"prompts": None} if "target_column" in parameters else {},
)

_DEFAULT_RELATIVE_ALPHAS = "0:1:0.05"


@document_injection
def inject_sweep(
    store: StoreLike,
    direction: DirectionSource,
    prompts: Texts = None,
    *,
    alphas: Numbers | None = None,
    layer: LayerChoice | None = None,
    at: SteeredPositions = "once",
    metric: MetricChoice | None = None,
    target: TokenTexts = None,
    against: TokenTexts = None,
    target_column: str | None = None,
    against_column: str | None = None,
    answer_prefix: str | None = None,
    kl: bool | None = None,
    kl_prompts: PromptSource | None = None,
    prompt_file: PromptSource | None = None,
    text_column: str | None = None,
    where: RowCondition | None = None,
    raw: bool = False,
    read_at: ReadLocation = "output",
    relative: bool = False,
    **model_options: Unpack[ModelOptions],
) -> Result:
    """Add α × the unit direction to an activation, and measure the metric, its mean change and the cost.

    Parameters
    ----------
    alphas
        The steering coefficients: numbers, `"0,20,30"` or `"START:STOP:STEP"`. None selects 21 values from 0 to the
        steered activation's norm.
    at
        The steered positions: `"once"` at the prompt's last token, `"onward"` from it through an answer's tokens, only
        the `"newest"` token before each prediction, or `"all"` tokens.
    target_column
        The column of each prompt's own answer, of one token or several. It replaces `target`. If no prompts are given,
        every stored prompt is used.
    against_column
        The column of the answer that `"logit-diff"` compares it with. It replaces `against`.
    answer_prefix
        The text before each answer. None adds a space where the unsteered model finds the answers likelier with it.
    kl
        Measure the KL divergence that each coefficient causes on other prompts. None does so unless the sweep has a
        single prompt and no `kl_prompts`.
    kl_prompts
        A file, URL or DataFrame of those other prompts. None selects 8 built-in prompts on unrelated subjects.

    Returns
    -------
    Result
        One row per layer, prompt and coefficient, with the columns `layer`, `prompt`, `alpha`, `relative_alpha`,
        `applied_alpha` (after rounding to the model's dtype), `value`, `baseline`, `change`, `id` and the prompt's
        other columns. For each layer and coefficient, the summary's "each_alpha" has `mean_change`, its 95% interval
        from `low` to `high`, `wrong_way` (the fraction of changes whose sign is opposite to α's) and `kl`.

    Examples
    --------
    >>> basinscope.inject_sweep("run.zarr", "end", "It was 98.", alphas=[0, 20, 30], metric="digits").plot()
    >>> basinscope.inject_sweep("run.zarr", "plural", target_column="plural", against_column="singular").summary
    """
    if alphas is None:
        alphas, relative = _DEFAULT_RELATIVE_ALPHAS, True
    columns = target_column, against_column
    if not (has_answers := columns != (None, None)) and answer_prefix is not None:
        raise InputError("--answer-prefix requires --target-column or --against-column.")
    if kl is False and kl_prompts is not None:
        raise InputError("--kl-prompts has no effect if the KL divergence is turned off. Omit one of the two options.")
    session = InjectionSession(store, **model_options)
    inputs = SteeringPrompts(session, prompts, prompt_file, text_column, where, raw, default_to_store=has_answers)
    answer_metric = AnswerMetric(metric, target, against, columns, answer_prefix, inputs) if has_answers else None
    experiment = SteeringExperiment(inputs, answer_metric or MetricSpec(metric, target, against), read_at, relative, at)
    coefficients, trials, kl_inputs = parse_numbers("--alphas", alphas), experiment.trials, None
    vectors = experiment.resolve_unit_vectors(experiment.resolve_steered_direction(direction), layer)
    if kl or kl_prompts is not None or (kl is None and len(inputs.texts) > 1):
        kl_texts = UNRELATED_PROMPTS if kl_prompts is None else None
        kl_inputs = SteeringPrompts(session, kl_texts, kl_prompts, None, None, raw, use_template=False)
        experiment.notes += kl_inputs.notes
    grid = trials.build_grid(vectors, alpha=coefficients)

    def summarize_effects(rows: pd.DataFrame) -> pd.DataFrame:
        levels = {"layer": list(vectors), "relative_alpha" if relative else "alpha": coefficients}
        keys = pd.MultiIndex.from_product(list(levels.values()), names=list(levels)).to_frame(index=False)
        changes = rows["change"].to_numpy().reshape(len(vectors), -1, len(coefficients)).swapaxes(1, 2)
        effects = keys.join(summarize_changes(changes.reshape(len(keys), -1), np.tile(coefficients, len(vectors))))
        if kl_inputs:
            effects["kl"] = measure_divergences(trials, kl_inputs, vectors, coefficients)
        return effects.drop(columns="wrong_way") if trials.metric.name == "kl" else effects  # it can only rise

    def compute() -> Result:
        rows, notes = trials.add_coefficients(grid), answer_metric.list_notes() if answer_metric else []
        rows["applied_alpha"] = trials.compute_applied_coefficients(rows, vectors)
        if count := ((rows["applied_alpha"] - rows["alpha"]).abs() > 0.1 * rows["alpha"].abs()).sum():
            notes.append(
                f"Rounding changed {count:,} coefficient(s) by over 10%; see applied_alpha, or use --dtype float32."
            )
        rows = trials.measure_rows(rows, lambda row: [trials.create_edit(row.layer, row.alpha * vectors[row.layer])])
        summary: dict[str, Any] = {"prompts": len(inputs.texts), "kl_prompts": kl_inputs and len(kl_inputs.texts)}
        summary["each_alpha"] = summarize_effects(rows).to_dict("records") if len(inputs.texts) > 1 or kl_inputs else []
        return Result(SWEEP.name, rows.assign(id=inputs.table["id"]), {**summary, "notes": notes})

    parameters: dict[str, Any] = {"layer": list(vectors), "alphas": coefficients, "at": at}
    parameters |= {"kl": kl, "kl_prompts": list_file_names(kl_prompts)}
    if has_answers:
        parameters |= {"prompt_file": list_file_names(prompt_file), "text_column": text_column}
        parameters["where"] = inputs.conditions
    other_inputs = [
        inputs.table["id"].tolist(),
        answer_metric and answer_metric.answers,
        kl_inputs and kl_inputs.get_cache_key(),
    ]
    result = get_or_compute_result(SWEEP, experiment.create_context(), parameters, compute, depends_on=other_inputs)
    return inputs.attach_columns(result, grid.index.to_numpy())
