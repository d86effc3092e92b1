"""Each prompt's activations and metric value without an intervention."""

from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from basinscope.core.hook_point import Component
from basinscope.injection.metrics import MetricSpec
from basinscope.injection.prompt_metrics import Measurement, Measurements, PromptMetric
from basinscope.injection.steering.answers import PromptAnswers
from basinscope.injection.steering.positions import SteeredPositions
from basinscope.model.requests import Request

_MAX_OLDER_ENTRIES = 8
_MAX_PROMPTS_PER_OLDER_ENTRY = 16


class Baselines(NamedTuple):
    states: np.ndarray
    """`[prompts, blocks, width]`: the mean of the steered component over `SteeredPositions.ranges`."""
    norms: np.ndarray
    """`[prompts, blocks]`: the norms of `states`."""
    metrics: list[PromptMetric]
    """One for each prompt, since `kl` depends on the prompt's baseline logits."""
    values: np.ndarray
    correct: np.ndarray


def get_baselines(
    positions: SteeredPositions, metric: MetricSpec, answers: PromptAnswers, component: Component
) -> Baselines:
    """The open store caches a few in memory."""
    if not metric.is_cacheable:
        return _compute_baselines(positions, answers, component)
    session, token_ids = positions.prompts.session, positions.prompts.token_ids
    key = session.describe_model()["identity"], token_ids, positions.ranges, metric.parameters, answers.texts, component
    entries = session.store.memory_cache.get("baselines", [])
    if (baselines := next((value for entry_key, value in entries if entry_key == key), None)) is None:
        older_entries = [entry for entry in entries if len(entry[1].states) <= _MAX_PROMPTS_PER_OLDER_ENTRY]
        baselines = _compute_baselines(positions, answers, component)
        session.store.memory_cache["baselines"] = [*older_entries[-_MAX_OLDER_ENTRIES:], (key, baselines)]
    return baselines


def _compute_baselines(positions: SteeredPositions, answers: PromptAnswers, component: Component) -> Baselines:
    from basinscope.model.logit_metrics import create_divergence_metric

    session, metrics, groups = positions.prompts.session, answers.metrics, []
    layers = range(session.model.block_count)
    for index, (token_ids, tokens) in enumerate(zip(positions.prompts.token_ids, positions.ranges, strict=True)):
        first, *others = metrics[index].create_requests(token_ids) if metrics else [Request(token_ids, logits=True)]
        groups.append([replace(first, layers=layers, positions=[tokens], component=component), *others])
    responses = iter(session.run_requests([request for group in groups for request in group]))
    response_groups = [list(islice(responses, len(group))) for group in groups]
    states = np.stack([first.states[:, 0] for first, *_ in response_groups])
    if metrics:
        pairs = zip(metrics, response_groups, strict=True)
        measurements = [metric.combine([response.value for response in group]) for metric, group in pairs]
    else:
        all_logits = [first.logits for (first,) in response_groups if first.logits is not None]
        metrics = [PromptMetric.from_logit_metric(create_divergence_metric(logits)) for logits in all_logits]
        measurements = [Measurement(0)] * len(metrics)
    norms = np.array([np.linalg.norm(prompt_states.astype(np.float64), axis=1) for prompt_states in states])
    return Baselines(states, norms, metrics, *Measurements.from_items(measurements))
