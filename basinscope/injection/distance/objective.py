"""The function that the search linearizes: the metric, on a scale where it is nearly linear in the perturbation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from basinscope.injection.metrics import DIGITS, resolve_token_ids
from basinscope.injection.steering.trials import TrialRunner
from basinscope.model.requests import LogitMetric

if TYPE_CHECKING:
    import torch

_MIN_DIVERGENCE = 1e-12


@dataclass
class Objective:
    """The log-odds of a probability, the square root of a KL divergence, or a difference of logits as it is."""

    trials: TrialRunner

    @property
    def is_flat_at_zero(self) -> bool:
        """A divergence has its minimum at the baseline, so its gradient there gives no direction."""
        return self.trials.metric.name == "kl"

    @property
    def _is_probability(self) -> bool:
        return self.trials.metric.name in ("digits", "prob")

    @cached_property
    def logit_metrics(self) -> list[LogitMetric]:
        """One for each prompt."""
        metric, model = self.trials.metric, self.trials.prompts.session.model
        # A gradient is taken through one request, so this raises for an answer of several tokens.
        target_ids = resolve_token_ids(model, DIGITS if metric.name == "digits" else metric.parameters["target"])
        resolve_token_ids(model, metric.parameters["against"])
        metrics = [item.steps[0].logit_metric for item in self.trials.baselines.metrics]
        if self._is_probability:
            return [_create_log_odds_metric(target_ids)] * len(metrics)
        return list(map(_create_root_metric, metrics)) if self.is_flat_at_zero else metrics

    def transform_values(self, values: np.ndarray) -> np.ndarray:
        """Convert values of the metric. One outside the interior of its range gives NaN or infinity."""
        with np.errstate(divide="ignore", invalid="ignore"):
            if self._is_probability:
                return np.log(values) - np.log1p(-values)
            return np.where(values > 0, np.sqrt(values), np.nan) if self.is_flat_at_zero else values


def _create_log_odds_metric(token_ids: Sequence[int]) -> LogitMetric:
    """Unlike the probability, this does not saturate in float32."""

    def compute_metric(logits: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        other_logits = logits.clone()
        other_logits[:, token_ids] = -math.inf
        return logits[:, token_ids].logsumexp(1) - other_logits.logsumexp(1)

    return compute_metric


def _create_root_metric(metric: LogitMetric) -> LogitMetric:
    return lambda logits, states: metric(logits, states).clamp(min=_MIN_DIVERGENCE).sqrt()
