"""Evaluates a metric on one prompt. An answer of several tokens takes a request for each of its tokens."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from basinscope.core.errors import InputError
from basinscope.model.edits import Edit
from basinscope.model.requests import LogitMetric, Request

if TYPE_CHECKING:
    from basinscope.injection.session import InjectionSession

_REQUESTS_PER_BATCH = 4_096

type Answer = tuple[tuple[int, ...], ...]
"""The accepted token ids at each position. Only an answer of one position has several."""


class Measurement(NamedTuple):
    value: float
    correct: float = math.nan
    """1 if the model gives the target, and 0 if not. NaN for a metric without a target."""


class Measurements(NamedTuple):
    """The fields of `Measurement` as arrays, with one item for each trial."""

    values: np.ndarray
    correct: np.ndarray

    @classmethod
    def from_items(cls, items: Sequence[Measurement]) -> Measurements:
        table = np.array(items, np.float64).reshape(-1, 2)
        if not np.isfinite(table[:, 0]).all():
            raise InputError("The metric returned NaN or infinity. Use one that is finite for all logits.")
        return cls(*table.T)


class MetricStep(NamedTuple):
    answer_ids: list[int]
    """The answer's tokens that follow the prompt in this step's request."""
    logit_metric: LogitMetric


@dataclass(frozen=True)
class PromptMetric:
    steps: Sequence[MetricStep]
    combine: Callable[[Sequence[np.ndarray]], Measurement]
    """Maps the `Response.value` of each step to the result."""

    @classmethod
    def from_logit_metric(cls, logit_metric: LogitMetric) -> PromptMetric:
        return cls([MetricStep([], logit_metric)], lambda values: Measurement(float(values[0])))

    def create_requests(self, token_ids: Sequence[int], edits: Sequence[Edit] = ()) -> list[Request]:
        """One for each step. The engine computes their shared prefix once."""
        if len(self.steps) > 1:  # a negative position would count from the end of the answer's tokens
            edits = [
                edit if edit.newest or edit.position >= 0 else replace(edit, position=edit.position + len(token_ids))
                for edit in edits
            ]
        return [
            Request([*token_ids, *answer_ids] if answer_ids else token_ids, edits, metric=logit_metric)
            for answer_ids, logit_metric in self.steps
        ]


def create_answer_metric(name: str, targets: Sequence[Answer], against: Sequence[Answer]) -> PromptMetric:
    """Return `prob`, `margin` or `logit-diff`. The answers of each side must be mutually exclusive."""
    from basinscope.model import logit_metrics

    answers = [*targets, *against]
    if name == "logit-diff" and list(map(len, answers)) == [1, 1]:
        step = MetricStep([], logit_metrics.create_logit_difference_metric(targets[0][0], against[0][0]))
        return PromptMetric([step], lambda values: _measure_difference(values[0]))
    create_step_metric = logit_metrics.create_margin_metric if name == "margin" else logit_metrics.create_token_metric
    steps = [
        MetricStep([ids[0] for ids in answer[:position]], create_step_metric(token_ids))
        for answer in answers
        for position, token_ids in enumerate(answer)
    ]
    answer_starts = np.cumsum([0, *map(len, answers[:-1])])

    def combine(values: Sequence[np.ndarray]) -> Measurement:
        table = np.array(values, np.float64)
        if name == "margin":
            return _measure_difference(np.minimum.reduceat(table, answer_starts).max())
        log_probabilities = np.add.reduceat(table[:, 0], answer_starts)
        target_total, against_total = map(np.logaddexp.reduce, np.split(log_probabilities, [len(targets)]))
        if name == "logit-diff":
            return _measure_difference(target_total - against_total)
        return Measurement(math.exp(min(0, target_total)), np.minimum.reduceat(table[:, 1], answer_starts).max())

    return PromptMetric(steps, combine)


def _measure_difference(difference: np.ndarray | float) -> Measurement:
    return Measurement(float(difference), float(difference > 0))


def measure_trials(
    session: InjectionSession,
    trials: Iterable[tuple[PromptMetric, Sequence[int], Sequence[Edit]]],
    progress_callback: Callable[[float], None] = lambda _: None,
) -> Measurements:
    """Evaluate each metric on its token ids under its edits. `progress_callback` counts trials."""
    measurements, metrics, requests = list[Measurement](), list[PromptMetric](), list[Request]()

    def run_batch() -> None:
        first_requests = (index == 0 for metric in metrics for index in range(len(metric.steps)))
        responses = session.model.engine.run(requests, lambda n: progress_callback(sum(islice(first_requests, n))))
        values = (response.value for response in responses)
        measurements.extend(metric.combine(list(islice(values, len(metric.steps)))) for metric in metrics)
        metrics.clear()
        requests.clear()

    for metric, token_ids, edits in trials:
        metrics.append(metric)
        requests += metric.create_requests(token_ids, edits)
        if len(requests) >= _REQUESTS_PER_BATCH:
            run_batch()
    if requests:
        run_batch()
    return Measurements.from_items(measurements)
