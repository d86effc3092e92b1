"""Each prompt's activations and metric value without an intervention."""

from typing import NamedTuple

import numpy as np

from basinscope.core.hook_point import Component
from basinscope.injection.metrics import MetricSpec
from basinscope.injection.steering.prompts import SteeringPrompts
from basinscope.model.requests import LogitMetric, Request

_MAX_OLDER_ENTRIES = 8
_MAX_PROMPTS_PER_OLDER_ENTRY = 16


class Baselines(NamedTuple):
    states: np.ndarray
    """`[prompts, blocks, width]`: the steered component at the last token."""
    norms: np.ndarray
    """`[prompts, blocks]`: the norms of `states`."""
    logit_metrics: list[LogitMetric]
    """One for each prompt, since `kl` depends on the prompt's baseline logits."""
    values: np.ndarray


def get_baselines(prompts: SteeringPrompts, metric: MetricSpec | None, component: Component) -> Baselines:
    """Return the baselines, or without `metric` only their states. The open store caches a few in memory."""
    if metric and not metric.is_cacheable:
        return _compute_baselines(prompts, metric, component)
    memory_cache, token_ids = prompts.session.store.memory_cache, prompts.token_ids
    key = prompts.session.describe_model()["identity"], token_ids, metric and metric.parameters, component
    entries = memory_cache.get("baselines", [])
    if (baselines := next((value for entry_key, value in entries if entry_key == key), None)) is None:
        older_entries = [entry for entry in entries if len(entry[1].states) <= _MAX_PROMPTS_PER_OLDER_ENTRY]
        baselines = _compute_baselines(prompts, metric, component)
        memory_cache["baselines"] = [*older_entries[-_MAX_OLDER_ENTRIES:], (key, baselines)]
    return baselines


def _compute_baselines(prompts: SteeringPrompts, metric: MetricSpec | None, component: Component) -> Baselines:
    from basinscope.model.logit_metrics import create_divergence_metric

    model = prompts.session.model
    logit_metric, layers = metric.create_logit_metric(model) if metric else None, range(model.block_count)
    needs_logits = metric is not None and not logit_metric
    requests = [
        Request(ids, (), layers, logits=needs_logits, metric=logit_metric, component=component)
        for ids in prompts.token_ids
    ]
    responses = prompts.session.run_requests(requests)
    states = np.stack([response.states[:, 0] for response in responses])
    norms = np.linalg.norm(states.astype(np.float64), axis=2)
    if metric and logit_metric:
        return Baselines(states, norms, [logit_metric] * len(states), metric.check_values([r.value for r in responses]))
    divergence_metrics = [create_divergence_metric(r.logits) for r in responses if r.logits is not None]
    return Baselines(states, norms, divergence_metrics, np.zeros(len(states)))
