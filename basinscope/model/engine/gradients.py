"""The gradient of each request's metric with respect to the vector of its first edit."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import cast

import numpy as np
import torch

from basinscope.model.edits import AddEdit
from basinscope.model.requests import LogitMetric, Request, Response
from basinscope.model.transfer import copy_to_device, to_numpy


def run_with_gradients(
    run: Callable[[list[Request]], list[Response]], device: torch.device, requests: list[Request]
) -> list[Response]:
    """Run one batch, and set each response's `gradient`. Requests are independent, so one backward pass serves all."""
    vectors = copy_to_device(np.array([vars(r.edits[0])["vector"] for r in requests], float), device).requires_grad_()
    totals: list[torch.Tensor] = []

    @cache
    def record_metric(metric: LogitMetric | None) -> LogitMetric:
        assert metric is not None

        def compute_metric(logits: torch.Tensor, final_states: torch.Tensor) -> torch.Tensor:
            values = metric(logits, final_states)
            totals.append(values.sum())
            return values.detach()

        return compute_metric

    with torch.enable_grad():
        tracked = [
            Request(
                request.tokens,
                [replace(cast(AddEdit, request.edits[0]), vector=vector), *request.edits[1:]],
                metric=record_metric(request.metric),
            )
            for request, vector in zip(requests, vectors.unbind(), strict=True)
        ]
        responses = run(tracked)
        (gradients,) = torch.autograd.grad(totals, vectors)
    for response, gradient in zip(responses, to_numpy(gradients), strict=True):
        response.gradient = gradient
    return responses
