"""`inject sweep`: the metric at each prompt, layer and steering coefficient."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Unpack

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError
from basinscope.core.layers import LayerChoice, format_layers
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ReadLocation
from basinscope.injection.metrics import MetricChoice, MetricSpec, TokenTexts
from basinscope.injection.number_parsing import Numbers, parse_numbers
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.injection.steering.context import omit_prompt_texts
from basinscope.injection.steering.effects import UNRELATED_PROMPTS, summarize_accuracy, summarize_changes
from basinscope.injection.steering.experiment import SteeringExperiment
from basinscope.injection.steering.positions import EditPositions
from basinscope.injection.steering.prompts import SteeringPrompts, Texts, list_file_names
from basinscope.injection.steering.trials import TrialRunner
from basinscope.model.edits import Edit
from basinscope.prompts.selection import RowCondition
from basinscope.prompts.table import PromptSource
from basinscope.store.directions import DirectionSource
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result

SWEEP = Method(
    "sweep",
    version=5,
    title="Dose and response",
    description="The metric at each steering coefficient.",
    report_order=200,
    plot="steering:draw_sweep",
    command="inject sweep STORE",
    override_options=omit_prompt_texts,
)

_DEFAULT_RELATIVE_ALPHAS = "0:1:0.05"
_MAX_SHARED_EDITS = 1_024


@document_injection
def inject_sweep(
    store: StoreLike,
    direction: DirectionSource,
    prompts: Texts = None,
    *,
    alphas: Numbers | None = None,
    ablate: bool = False,
    layer: LayerChoice | None = None,
    direction_layer: int | None = None,
    at: str = "once",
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
        steered activation's norm, or none with `ablate`.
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
        other columns. A metric with a target adds `correct` and `baseline_correct`. An ablation has one row per prompt,
        with no `alpha`, its layers in `ablated` and the first of them in `layer`. For each layer and coefficient, the
        summary's "each_alpha" has `mean_change`, its 95% interval from `low` to `high`, `wrong_way` (the fraction of
        changes whose sign is opposite to α's), `accuracy`, `flip_rate` and `kl`. It also has "baseline_accuracy".

    Examples
    --------
    >>> basinscope.inject_sweep("run.zarr", "end", "It was 98.", alphas=[0, 20, 30], metric="digits").plot()
    >>> basinscope.inject_sweep("run.zarr", "plural", target_column="plural", against_column="singular").summary
    """
    if alphas is None and not ablate:
        alphas, relative = _DEFAULT_RELATIVE_ALPHAS, True
    if kl is False and kl_prompts is not None:
        raise InputError("--kl-prompts has no effect if the KL divergence is turned off. Omit one of the two options.")
    session = InjectionSession(store, **model_options)
    spec = MetricSpec(metric, target, against, target_column, against_column, answer_prefix)
    experiment = SteeringExperiment.from_options(
        session, prompts, prompt_file, text_column, where, raw, spec, at, read_at, relative
    )
    trials, inputs, kl_inputs = experiment.trials, experiment.trials.prompts, None
    if alphas is None and trials.positions.at == "newest":
        raise InputError("--ablate applies at every position, so --at newest would have no effect. Omit it.")
    vectors = experiment.resolve_shared_vectors(experiment.resolve_steered_direction(direction), layer, direction_layer)
    sweep = _Sweep(vectors, [] if alphas is None else parse_numbers("--alphas", alphas), ablate)
    if kl or kl_prompts is not None or (kl is None and len(inputs.texts) > 1):
        kl_texts = UNRELATED_PROMPTS if kl_prompts is None else None
        kl_inputs = SteeringPrompts(session, kl_texts, kl_prompts, None, None, raw, use_template=False)
        experiment.notes += kl_inputs.notes
    grid = sweep.build_grid(trials)

    def compute() -> Result:
        rows, notes = trials.add_coefficients(grid), []
        rows["applied_alpha"] = trials.compute_applied_coefficients(rows, vectors)
        if count := ((rows["applied_alpha"] - rows["alpha"]).abs() > 0.1 * rows["alpha"].abs()).sum():
            notes.append(
                f"Rounding changed {count:,} coefficient(s) by over 10%; see applied_alpha, or use --dtype float32."
            )
        rows = sweep.measure_rows(trials, rows)
        summary: dict[str, Any] = {"prompts": len(inputs.texts), "kl_prompts": kl_inputs and len(kl_inputs.texts)}
        if "correct" in rows:
            summary["baseline_accuracy"] = trials.baselines.correct.mean()
        effects = sweep.summarize_effects(trials, rows)
        if kl_inputs:
            effects["kl"] = sweep.measure_divergences(trials, kl_inputs)
            if trials.positions.is_token_name:
                notes.append(
                    f"For kl, the other prompts were steered at their last token, not at {trials.positions.at}."
                )
        summary["each_alpha"] = effects.to_dict("records") if len(inputs.texts) > 1 or kl_inputs else []
        return Result(SWEEP.name, rows.assign(id=inputs.table["id"]), {**summary, "notes": notes})

    parameters: dict[str, Any] = {"layer": list(vectors), "alphas": sweep.coefficients, "at": trials.positions.at}
    parameters |= {"ablate": ablate, "direction_layer": direction_layer}
    parameters |= {"kl": kl, "kl_prompts": list_file_names(kl_prompts)}
    other_inputs = [kl_inputs and kl_inputs.get_cache_key()]
    result = get_or_compute_result(SWEEP, experiment.create_context(), parameters, compute, depends_on=other_inputs)
    return inputs.attach_columns(result, grid.index.to_numpy())


@dataclass
class _Sweep:
    """The conditions of a sweep: each coefficient at each layer, and then the ablation of all the layers together."""

    unit_vectors: dict[int, np.ndarray]
    coefficients: list[float]
    ablate: bool

    def build_grid(self, trials: TrialRunner) -> pd.DataFrame:
        """Return one row for each condition and prompt. An ablation's `alpha` is NaN."""
        grids = [trials.build_grid(self.unit_vectors, alpha=self.coefficients)] if self.coefficients else []
        if not self.ablate:
            return grids[0]
        rows = pd.concat([*grids, trials.build_grid([min(self.unit_vectors)], alpha=[np.nan])])
        return rows.assign(ablated=np.where(rows["alpha"].isna(), format_layers(self.unit_vectors), ""))

    def measure_rows(self, trials: TrialRunner, rows: pd.DataFrame) -> pd.DataFrame:
        @lru_cache(_MAX_SHARED_EDITS)  # prompts share an edited prefix only if their edits are the same objects
        def get_edits(positions: EditPositions, layer: int, alpha: float | None) -> list[Edit]:
            if alpha is None:
                return [positions.create_ablation(n, unit, trials.component) for n, unit in self.unit_vectors.items()]
            return [positions.create_addition(layer, alpha * self.unit_vectors[layer], trials.component)]

        def get_row_edits(row: Any) -> list[Edit]:
            if np.isnan(row.alpha):
                return get_edits(trials.positions.get_ablation_positions(row.Index), row.layer, None)
            return get_edits(trials.positions.get_addition_positions(row.Index), row.layer, row.alpha)

        return trials.measure_rows(rows, get_row_edits, with_correct=True)

    def summarize_effects(self, trials: TrialRunner, rows: pd.DataFrame) -> pd.DataFrame:
        """Return one row for each condition."""
        column = "relative_alpha" if trials.relative else "alpha"
        keys = rows[rows.index == 0].filter(["layer", column, "ablated"]).reset_index(drop=True)
        coefficients = keys[column].to_numpy()
        effects = keys.join(summarize_changes(_group_by_condition(rows["change"]), coefficients))
        if "correct" in rows:
            correct = _group_by_condition(rows["correct"])
            effects = effects.join(summarize_accuracy(correct, trials.baselines.correct, coefficients))
        return effects.drop(columns="wrong_way") if trials.metric.name == "kl" else effects  # it can only rise

    def measure_divergences(self, trials: TrialRunner, prompts: SteeringPrompts) -> np.ndarray:
        """Return each condition's mean KL(baseline ‖ steered) on `prompts`, whose last token replaces a named one."""
        at = "last" if trials.positions.is_token_name else trials.positions.at
        kl_trials = TrialRunner.create(prompts, MetricSpec("kl", None, None), trials.relative, at)
        kl_trials.component = trials.component
        rows = self.measure_rows(kl_trials, kl_trials.add_coefficients(self.build_grid(kl_trials)))
        divergences = rows["value"].mask(rows["alpha"] == 0, 0)  # at 0, the measured value is rounding error
        return _group_by_condition(divergences).mean(axis=1)


def _group_by_condition(column: pd.Series) -> np.ndarray:
    """Reshape a grid's column, which is indexed by prompt, to `[conditions, prompts]`."""
    return column.sort_index(kind="stable").to_numpy().reshape(column.index.nunique(), -1).T
