"""Metrics that reduce the next token's logits to a scalar, on the device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from basinscope.model.requests import LogitMetric
from basinscope.model.transfer import copy_to_device


def create_log_probability_metric(tokens: Sequence[int]) -> LogitMetric:
    return lambda logits, _: (logits[:, tokens].logsumexp(1) - logits.logsumexp(1)).clamp(max=0)


def create_token_metric(tokens: Sequence[int]) -> LogitMetric:
    """Two columns: the log of the tokens' total probability, and 1 if one of them has the top logit or else 0."""

    def compute_metric(logits: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        token_logits = logits[:, tokens]
        is_top = token_logits.amax(1) == logits.amax(1)
        return torch.stack([(token_logits.logsumexp(1) - logits.logsumexp(1)).clamp(max=0), is_top.float()], dim=1)

    return compute_metric


def create_logit_difference_metric(tokens: Sequence[int], against: Sequence[int]) -> LogitMetric:
    """For sets of tokens, the log of the ratio of their probabilities."""
    return lambda logits, _: logits[:, tokens].logsumexp(1) - logits[:, against].logsumexp(1)


def create_margin_metric(tokens: Sequence[int]) -> LogitMetric:
    """The top logit among these tokens minus the top one among all others."""

    def compute_metric(logits: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        other_logits = logits.index_fill(1, torch.tensor(tokens, device=logits.device), -torch.inf)
        return logits[:, tokens].amax(1) - other_logits.amax(1)

    return compute_metric


def create_divergence_metric(baseline: np.ndarray) -> LogitMetric:
    """KL(baseline ‖ edited), in nats. `baseline` holds logits."""

    def compute_metric(logits: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        baseline_log_probs = copy_to_device(baseline, logits.device).log_softmax(0)
        terms = baseline_log_probs.exp() * (baseline_log_probs - logits.log_softmax(1))
        return terms.nan_to_num(nan=0).sum(1).clamp(min=0)  # a token of probability 0 contributes 0

    return compute_metric


def create_progress_metric(start: np.ndarray, end: np.ndarray) -> LogitMetric:
    """0 at the distribution `start` and 1 at `end`, by total variation distance."""

    def compute_metric(logits: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        probabilities = logits.softmax(1)
        start_distance, end_distance = (
            (probabilities - copy_to_device(endpoint, logits.device)).abs_().sum(1) for endpoint in (start, end)
        )
        return start_distance / (start_distance + end_distance)

    return compute_metric


def create_projection_metric(direction: np.ndarray) -> LogitMetric:
    return lambda _, final_states: final_states @ copy_to_device(direction, final_states.device)


def create_custom_metric(function: Callable[[np.ndarray], float]) -> LogitMetric:
    return lambda logits, _: torch.tensor(
        [float(function(row)) for row in logits.cpu().numpy().copy()], dtype=torch.float64
    )
