"""`inject threshold`: the smallest steering coefficient at which the metric crosses a threshold."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.sampling import create_rng
from basinscope.core.errors import InputError, require_at_least
from basinscope.core.layers import LayerChoice
from basinscope.core.methods import Method
from basinscope.core.progress import track_progress
from basinscope.core.result import Result
from basinscope.core.types import ReadLocation
from basinscope.injection.metrics import MetricChoice, MetricSpec, MetricThreshold, TokenTexts
from basinscope.injection.root_finding import find_first_crossings
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.injection.steering.context import omit_prompt_texts
from basinscope.injection.steering.experiment import SteeringExperiment
from basinscope.injection.steering.prompts import Texts
from basinscope.injection.steering.trials import TrialRunner
from basinscope.model.edits import Edit
from basinscope.prompts.selection import RowCondition
from basinscope.prompts.table import PromptSource
from basinscope.store.directions import DirectionSource, compute_unit_differences
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result

THRESHOLD = Method(
    "threshold",
    version=3,
    title="Thresholds and depth",
    description="The smallest steering coefficient at which the metric crosses its threshold.",
    report_order=210,
    plot="steering:draw_threshold",
    command="inject threshold STORE",
    override_options=omit_prompt_texts,
)

_STEPS_PER_NORM = 16
_DEFAULT_MAX_RELATIVE_ALPHA = 4
_MIN_STEPS = 16
_MAX_STEPS = 100_000
_TOLERANCE_IN_STEPS = 1 / 512


@document_injection
def inject_threshold(
    store: StoreLike,
    direction: DirectionSource,
    prompts: Texts = None,
    *,
    below: float | None = None,
    above: float | None = None,
    fraction: float | None = None,
    reverse: bool = False,
    max_alpha: float | None = None,
    step: float | None = None,
    layer: LayerChoice | None = None,
    at: str = "once",
    draws: int = 0,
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
    """Find the smallest steering coefficient at which the metric crosses `below`, `above` or `fraction`.

    Parameters
    ----------
    draws
        The number of bootstrap resamples of the direction's prompts, for a 95% interval on each coefficient.

    Returns
    -------
    Result
        One row per layer and prompt, with the columns `layer`, `prompt`, `alpha`, `status` (crossed, already or
        never), `relative_alpha`, `applied_alpha`, `baseline`, `line` (the metric's threshold), `max_alpha`, `id`
        and the prompt's other columns. With `draws`, the interval is in `low` and `high`.

    Examples
    --------
    >>> basinscope.inject_threshold("run.zarr", "end", "It was 98.", layer="all", metric="digits", below=0.5).rows
    """
    require_at_least("--draws", draws, 0)
    session = InjectionSession(store, **model_options)
    spec = MetricSpec(metric, target, against, target_column, against_column, answer_prefix)
    experiment = SteeringExperiment.from_options(
        session, prompts, prompt_file, text_column, where, raw, spec, at, read_at, relative
    )
    search = ThresholdSearch(experiment.trials, MetricThreshold(below, above, fraction), reverse, max_alpha, step)
    resolved, rng, trials = experiment.resolve_steered_direction(direction), create_rng(seed), experiment.trials
    vectors = experiment.resolve_unit_vectors(resolved, layer)
    resamples = {
        n: _bootstrap_direction(experiment.read_calibration(resolved, n), draws, rng) for n in vectors if draws
    }

    def compute() -> Result:
        rows = search.find_thresholds(trials.build_grid(vectors), vectors)
        if draws:
            grid = trials.build_grid(vectors, draw=range(draws))
            row_vectors = [resamples[row.layer][row.draw] for row in grid.itertuples()]
            alphas, _ = search.find_crossings(grid, row_vectors, trials.baselines.values[grid.index], [()] * len(grid))
            # The bounds are order statistics, so a search that never crosses ranks last and needs no finite value.
            alphas = np.nan_to_num(alphas, nan=np.inf).reshape(len(rows), draws)
            low = np.quantile(alphas, 0.025, axis=1, method="lower")
            high = np.quantile(alphas, 0.975, axis=1, method="higher")
            rows["low"], rows["high"] = np.where(np.isfinite([low, high]), [low, high], np.nan)
        rows["id"] = trials.prompts.table["id"]
        return Result(THRESHOLD.name, rows, count_statuses(rows) | _summarize_coefficients(rows))

    parameters = {"layer": list(vectors), "at": trials.positions.at, **search.parameters, "draws": draws, "seed": seed}
    result = get_or_compute_result(THRESHOLD, experiment.create_context(), parameters, compute)
    return trials.prompts.attach_columns(result, trials.build_grid(vectors).index.to_numpy())


def _bootstrap_direction(groups: list[np.ndarray], sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the unit difference of the two groups' means for each of `sample_count` bootstrap resamples."""
    toward_weights, away_weights = (rng.multinomial(n, np.full(n, 1 / n), sample_count) / n for n in map(len, groups))
    return compute_unit_differences(np.hstack([toward_weights, -away_weights]), np.vstack(groups))


def count_statuses(rows: pd.DataFrame) -> dict[str, Any]:
    """Return the number of searches with each status, and `notes`."""
    counts, notes = {name: int((rows["status"] == name).sum()) for name in ("crossed", "already", "never")}, []
    if counts["never"]:
        notes.append(f"{counts['never']:,} search(es) never crossed. Raise --max-alpha, or toggle --reverse.")
    return {**counts, "notes": notes}


def _summarize_coefficients(rows: pd.DataFrame) -> dict[str, Any]:
    crossed_rows = rows[rows["status"] == "crossed"]
    summary: dict[str, Any] = {"mean_alpha": crossed_rows["alpha"].mean()}
    if rows["layer"].nunique() > 1:
        # Exclude layers at which a prompt never crosses, since their means are biased low.
        complete_rows = crossed_rows[~crossed_rows["layer"].isin(rows["layer"][rows["status"] == "never"])]
        means = complete_rows.groupby("layer")[["alpha", "relative_alpha"]].mean()
        summary["easiest_layer"], summary["easiest_layer_for_its_norm"] = means.idxmin() if len(means) else (None, None)
    return summary


@dataclass(frozen=True)
class ThresholdSearch:
    trials: TrialRunner
    threshold: MetricThreshold
    reverse: bool
    max_alpha: float | None
    step: float | None

    def __post_init__(self) -> None:
        if not self.threshold:
            raise InputError("A metric threshold is required: pass --below, --above or --fraction.")
        for option, value in ("--max-alpha", self.max_alpha), ("--step", self.step):
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{option} must be above 0, not {value}. --reverse negates the direction.")

    @property
    def parameters(self) -> dict[str, Any]:
        return {**vars(self.threshold), "reverse": self.reverse, "max_alpha": self.max_alpha, "step": self.step}

    def find_thresholds(
        self, rows: pd.DataFrame, unit_vectors: Mapping[int, np.ndarray], fixed_edits: Sequence[Sequence[Edit]] = ()
    ) -> pd.DataFrame:
        """Search each row of a grid. A row's `fixed_edits` apply to all its trials, including its baseline."""
        trials, baselines = self.trials, self.trials.baselines.values[rows.index]
        if fixed_edits:
            baselines = trials.evaluate(zip(rows.index, fixed_edits, strict=True)).values
        row_vectors = [unit_vectors[layer] for layer in rows["layer"]]
        alphas, max_alphas = self.find_crossings(rows, row_vectors, baselines, fixed_edits or [()] * len(rows))
        baseline_exceeds_threshold = self.threshold.compute_signed_margin(baselines, baselines) > 0
        statuses = np.select([baseline_exceeds_threshold, np.isnan(alphas)], ["already", "never"], "crossed")
        norms = trials.baselines.norms[rows.index, rows["layer"]]
        rows = rows.assign(alpha=alphas, status=statuses, relative_alpha=alphas / norms)
        signed_vectors = {layer: -vector if self.reverse else vector for layer, vector in unit_vectors.items()}
        rows["applied_alpha"] = trials.compute_applied_coefficients(rows, signed_vectors)
        return rows.assign(baseline=baselines, line=self.threshold.resolve_values(baselines), max_alpha=max_alphas)

    def find_crossings(
        self,
        rows: pd.DataFrame,
        row_vectors: Sequence[np.ndarray],
        baselines: np.ndarray,
        fixed_edits: Sequence[Sequence[Edit]],
    ) -> tuple[np.ndarray, list[float]]:
        """Return each row's first crossing, or NaN, and the upper bound of its search."""
        prompt_indices, layers, sign = rows.index.to_numpy(), rows["layer"].tolist(), -1 if self.reverse else 1

        def compute_margins(row_indices: np.ndarray, alphas: np.ndarray) -> np.ndarray:
            trials = (
                (
                    prompt_indices[i],
                    [
                        *fixed_edits[i],
                        self.trials.create_edit(prompt_indices[i], layers[i], sign * alpha * row_vectors[i]),
                    ],
                )
                for i, alpha in zip(row_indices, alphas, strict=True)
            )
            return self.threshold.compute_signed_margin(self.trials.evaluate(trials).values, baselines[row_indices])

        grids = list(map(self._build_alpha_grid, prompt_indices, layers, strict=True))
        initial_margins = self.threshold.compute_signed_margin(baselines, baselines)
        with track_progress("Searching", len(grids), self.trials.prompts.session.show_progress) as progress_callback:
            alphas = find_first_crossings(
                compute_margins, grids, initial_margins, _TOLERANCE_IN_STEPS, progress_callback
            )
        return alphas, [grid[-1] for grid in grids]

    def _build_alpha_grid(self, prompt_index: int, layer: int) -> np.ndarray:
        norms = self.trials.baselines.norms[prompt_index, layer:]
        to_absolute = partial(self.trials.get_absolute_coefficient, prompt_index, layer)
        bound = _DEFAULT_MAX_RELATIVE_ALPHA * norms[0] if self.max_alpha is None else to_absolute(self.max_alpha)
        if self.step is not None:
            if bound / (step := to_absolute(self.step)) > _MAX_STEPS:
                raise InputError(f"The search grid has over {_MAX_STEPS:,} steps. Raise --step, or lower --max-alpha.")
            return np.r_[np.arange(0, bound, step), bound]
        # The added vector persists in the residual stream, so a large activation that later blocks cancel must not
        # coarsen the grid: the step follows the smallest norm from `layer` on.
        linear_bound = min(bound, _DEFAULT_MAX_RELATIVE_ALPHA * norms.min())
        step_count = max(_MIN_STEPS, math.ceil(_STEPS_PER_NORM * linear_bound / norms.min()))
        # Beyond a few norms the added vector dominates the activation and the metric saturates, so steps are geometric.
        geometric_grid = np.geomspace(linear_bound, bound, 1 + math.ceil(8 * math.log2(bound / linear_bound)))
        return np.r_[np.linspace(0, linear_bound, 1 + step_count), geometric_grid[1:]]
