"""The grid of trials of a steering experiment, and their evaluation. A trial is one prompt run with one edit list."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import Any, Literal

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError
from basinscope.core.hook_point import Component
from basinscope.core.progress import track_progress
from basinscope.injection.metrics import MetricSpec
from basinscope.injection.steering.baselines import Baselines, get_baselines
from basinscope.injection.steering.prompts import SteeringPrompts
from basinscope.model.edits import AddEdit, Edit
from basinscope.model.requests import LogitMetric, Request

Trial = tuple[int, Sequence[Edit]]
"""A prompt's index, and the edits to run it with."""

SteeredPositions = Literal["onward", "once", "newest", "all"]

_EDIT_POSITIONS: dict[str, dict[str, Any]] = {
    "onward": {"onward": True},
    "once": {},
    "newest": {"newest": True},
    "all": {"onward": True, "position": 0},
}
_TRIALS_PER_BATCH = 4_096
_MAX_TRIALS = 10_000_000


@dataclass
class TrialRunner:
    prompts: SteeringPrompts
    metric: MetricSpec
    relative: bool
    """Whether coefficients are given as fractions of the steered activation's norm."""
    at: SteeredPositions = "once"
    component: Component = "block"
    """The activation that is steered, and whose states and norms are in `baselines`."""

    def __post_init__(self) -> None:
        if self.at not in _EDIT_POSITIONS:
            raise InputError(f"--at must be one of {', '.join(_EDIT_POSITIONS)}, not {self.at!r}.")

    @cached_property
    def baselines(self) -> Baselines:
        return get_baselines(self.prompts, self.metric, self.component)

    def create_edit(self, layer: int, vector: np.ndarray) -> Edit:
        """Return the edit that adds `vector` to `component` of block `layer`, at the positions `at`."""
        return AddEdit(layer, vector, component=self.component, **_EDIT_POSITIONS[self.at])

    def check_inputs(self) -> object:
        """Tokenize the metric's targets and the prompts, which raises for an invalid one. It needs no weights."""
        return self.metric.create_logit_metric(self.prompts.session.model), self.prompts.token_ids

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

    def evaluate(self, trials: Iterable[Trial], trial_count: int = 0, metric: LogitMetric | None = None) -> np.ndarray:
        """Return each trial's value of `metric`, by default the experiment's. `trial_count` enables a progress bar."""
        token_ids, metrics = self.prompts.token_ids, self.baselines.logit_metrics
        requests = (Request(token_ids[index], edits, metric=metric or metrics[index]) for index, edits in trials)
        return self._run_requests(requests, trial_count)

    def _run_requests(self, requests: Iterable[Request], request_count: int) -> np.ndarray:
        session, values = self.prompts.session, list[np.ndarray]()
        with track_progress("Steering", request_count, session.show_progress) as progress_callback:
            for batch in batched(requests, _TRIALS_PER_BATCH, strict=False):
                values += [response.value for response in session.model.engine.run(batch, progress_callback)]
        return self.metric.check_values(values)

    def measure_rows(self, rows: pd.DataFrame, create_edits: Callable[[Any], Sequence[Edit]]) -> pd.DataFrame:
        """Return a grid's `rows` with the columns `value`, `baseline` and `change`, under each row's edits."""
        values = self.evaluate(((row.Index, create_edits(row)) for row in rows.itertuples()), len(rows))
        baselines = self.baselines.values[rows.index]
        return rows.assign(value=values, baseline=baselines, change=values - baselines)
