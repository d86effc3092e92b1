"""The grid of trials of a steering experiment, and their evaluation. A trial is one prompt run with one edit list."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError
from basinscope.core.hook_point import Component
from basinscope.core.progress import track_progress
from basinscope.injection.metrics import MetricSpec
from basinscope.injection.prompt_metrics import Measurements, PromptMetric, measure_trials
from basinscope.injection.steering.answers import PromptAnswers
from basinscope.injection.steering.baselines import Baselines, get_baselines
from basinscope.injection.steering.positions import SteeredPositions
from basinscope.injection.steering.prompts import SteeringPrompts
from basinscope.model.edits import Edit

Trial = tuple[int, Sequence[Edit]]
"""A prompt's index, and the edits to run it with."""

_MAX_TRIALS = 10_000_000


@dataclass
class TrialRunner:
    positions: SteeredPositions
    metric: MetricSpec
    answers: PromptAnswers
    relative: bool
    """Whether coefficients are given as fractions of the steered activation's norm."""
    component: Component = "block"
    """The activation that is steered, and whose states and norms are in `baselines`."""

    @classmethod
    def create(cls, prompts: SteeringPrompts, metric: MetricSpec, relative: bool, at: str) -> TrialRunner:
        return cls(SteeredPositions(prompts, at), metric, PromptAnswers(prompts, metric), relative)

    @property
    def prompts(self) -> SteeringPrompts:
        return self.positions.prompts

    @cached_property
    def baselines(self) -> Baselines:
        return get_baselines(self.positions, self.metric, self.answers, self.component)

    def create_edit(self, prompt_index: int, layer: int, vector: np.ndarray) -> Edit:
        """Return the edit that adds `vector` to `component` of block `layer`, at the prompt's steered positions."""
        return self.positions.get_addition_positions(prompt_index).create_addition(layer, vector, self.component)

    def check_inputs(self) -> object:
        """Tokenize the prompts and the answers, which raises for an invalid one before the weights are loaded."""
        return self.positions.ranges, self.answers.metrics

    def build_grid(self, layers: Iterable[int], **factors: Sequence[Any]) -> pd.DataFrame:
        """Return one row for each layer, prompt and combination of `factors`, indexed by the prompt's index."""
        levels = {"layer": list(layers), "prompt": range(len(self.prompts.texts)), **factors}
        if (count := math.prod(map(len, levels.values()))) > _MAX_TRIALS:
            raise InputError(f"{count:,} trials exceed the limit of {_MAX_TRIALS:,}. Use fewer prompts or layers.")
        rows = pd.MultiIndex.from_product(list(levels.values()), names=list(levels)).to_frame(index=False)
        rows.index = rows["prompt"].to_numpy()
        return rows.assign(prompt=np.array(self.prompts.texts, dtype=object)[rows.index])

    def get_absolute_coefficient(self, prompt_index: int, layer: int, coefficient: float) -> float:
        return coefficient * self.baselines.norms[prompt_index, layer] if self.relative else coefficient

    def add_coefficients(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return `rows` with `alpha` as an absolute coefficient, and `relative_alpha` as a fraction of the norm."""
        norms = self.baselines.norms[rows.index, rows["layer"]]
        if self.relative:
            return rows.assign(alpha=rows["alpha"] * norms, relative_alpha=rows["alpha"])
        return rows.assign(relative_alpha=rows["alpha"] / norms)

    def compute_applied_coefficients(self, rows: pd.DataFrame, unit_vectors: Mapping[int, np.ndarray]) -> np.ndarray:
        """Return each row's effective `alpha` after the steered activation is rounded to the model's dtype."""
        model, coefficients = self.prompts.session.model, rows["alpha"].to_numpy(float, copy=True)
        if model.dtype != "float32":
            for index, row in enumerate(rows.itertuples()):
                state, vector = self.baselines.states[row.Index, row.layer], unit_vectors[row.layer]
                coefficients[index] = (model.round_to_dtype(state + row.alpha * vector) - state) @ vector
        return coefficients

    def evaluate(
        self, trials: Iterable[Trial], trial_count: int = 0, metric: PromptMetric | None = None
    ) -> Measurements:
        """Measure each trial with `metric`, by default the experiment's. `trial_count` enables a progress bar."""
        session, token_ids, metrics = self.prompts.session, self.prompts.token_ids, self.baselines.metrics
        items = ((metric or metrics[index], token_ids[index], edits) for index, edits in trials)
        with track_progress("Steering", trial_count, session.show_progress) as progress_callback:
            return measure_trials(session, items, progress_callback)

    def measure_rows(
        self, rows: pd.DataFrame, create_edits: Callable[[Any], Sequence[Edit]], *, with_correct: bool = False
    ) -> pd.DataFrame:
        """Return a grid's `rows` with the columns `value`, `baseline` and `change`, under each row's edits.

        `with_correct` adds `correct` and `baseline_correct`, if the metric has a target.
        """
        values, correct = self.evaluate(((row.Index, create_edits(row)) for row in rows.itertuples()), len(rows))
        baselines = self.baselines.values[rows.index]
        rows = rows.assign(value=values, baseline=baselines, change=values - baselines)
        if not with_correct or np.isnan(correct).any():
            return rows
        return rows.assign(correct=correct > 0, baseline_correct=self.baselines.correct[rows.index] > 0)
