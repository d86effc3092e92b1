"""The fallback executor: one unpadded row for each request, through the model's own attention and cache."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from basinscope.core.hook_point import HookPoint
from basinscope.core.layers import EMBED
from basinscope.model.adapter import ModelAdapter
from basinscope.model.engine.editor import Editor
from basinscope.model.engine.recorder import (
    ActivationRecorder,
    StepRecorder,
    check_logits,
    list_depths,
    read_logits,
    select_step_states,
)
from basinscope.model.engine.sampling import TokenSelector
from basinscope.model.engine.scoring import TokenScorer
from basinscope.model.requests import Request, Response
from basinscope.model.transfer import to_numpy

_PASS_TOKENS = 2_048


class BatchExecutor:
    name = "separate"

    def __init__(self, adapter: ModelAdapter) -> None:
        self._adapter = adapter
        # `generate` fills unset options from the checkpoint's config, which may hold a repetition penalty.
        adapter.network.generation_config = GenerationConfig(
            do_sample=False, eos_token_id=adapter.end_tokens or None, pad_token_id=(adapter.end_tokens or [0])[0]
        )

    def split_batches(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """Indices of requests, in batches with equal prompt length and `max_new_tokens`."""
        indices_by_shape = defaultdict(list)
        for index, request in enumerate(requests):
            indices_by_shape[len(request.tokens), request.max_new_tokens].append(index)
        for shape, indices in indices_by_shape.items():
            batch_size = max(1, _PASS_TOKENS // sum(shape))
            yield from (indices[start : start + batch_size] for start in range(0, len(indices), batch_size))

    def run(self, requests: Sequence[Request]) -> list[Response]:
        adapter, network = self._adapter, self._adapter.network
        token_ids = torch.tensor([list(request.tokens) for request in requests], device=adapter.device)
        length, max_new_tokens = token_ids.shape[1], requests[0].max_new_tokens
        rows = list(np.arange(token_ids.numel()).reshape(token_ids.shape))
        recorder = ActivationRecorder(requests, rows, len(adapter.blocks), adapter.device)
        scorer = TokenScorer(adapter, requests, rows)
        depths, selector = list_depths(requests), TokenSelector(adapter, [r.sampling for r in requests], max_new_tokens)
        head_inputs: list[torch.Tensor] = []
        first_logits: list[torch.Tensor] = []
        steps: list[StepRecorder] = []

        def hook(hook_point: HookPoint, hidden: torch.Tensor) -> torch.Tensor:
            if not first_logits:
                if hidden.shape[:-1] != token_ids.shape:
                    raise TypeError("its blocks do not pass on one residual vector for each token")
                return recorder.hook(hook_point, hidden)
            # A model with no cache runs the prompt again at each step, so the prompt's edits apply again.
            prompt_length = length if hidden.shape[1] > length else 0
            if hook_point == HookPoint(EMBED):
                steps.append(_create_step_recorder(requests, depths, hidden.shape[1] - prompt_length, adapter.device))
            generated = steps[-1].hook(hook_point, hidden[:, prompt_length:])
            if not prompt_length:
                return generated
            return torch.cat([recorder.hook(hook_point, hidden[:, :prompt_length]), generated], dim=1)

        def before_head(hidden: torch.Tensor) -> torch.Tensor:
            if not head_inputs:
                recorder.read_head_inputs(hidden)
                head_inputs.append(hidden[:, -1])
            return hidden[:, -1:]

        def after_pass(_: Any, __: Any, output: Any) -> None:
            check_logits(output.logits[:, -1], network.dtype)
            if not first_logits:
                first_logits.append(output.logits[:, -1])

        def force_selected_token(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            return torch.full_like(logits, -torch.inf).scatter_(1, selector.select(logits)[:, None], 0)

        continuations: list[list[int]] = [[] for _ in requests]
        with (
            scorer.record_pass(),
            adapter.register_residual_hooks(hook, before_head),
            adapter.register_component_hooks(recorder.hook_points, hook),
            network.register_forward_hook(after_pass),
        ):
            # The mask is explicit, or `generate` would treat an end token in the prompt as padding.
            inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
            if max_new_tokens:
                output = network.generate(
                    **inputs, max_new_tokens=max_new_tokens, logits_processor=[force_selected_token]
                )
                continuations = output[:, length:].tolist()
            else:
                network(**inputs, use_cache=False)

        responses = recorder.create_responses()
        scorer.attach_scores(responses)
        if first_logits:
            read_logits(requests, responses, first_logits[0], head_inputs[0])
        step_states = [to_numpy(step.stack_states()) for step in steps]
        for row, (request, response, continuation) in enumerate(zip(requests, responses, continuations, strict=True)):
            response.new_tokens = list(takewhile(lambda token: token not in adapter.end_tokens, continuation))
            response.end_token = next(iter(continuation[len(response.new_tokens) :]), None)
            response.generated_states = [
                select_step_states(states, depths, row, request) for states in step_states[: len(response.new_tokens)]
            ]
        return responses


def _create_step_recorder(
    requests: Sequence[Request], depths: list[int], token_count: int, device: torch.device
) -> StepRecorder:
    """For hidden states that hold `token_count` generated tokens of each request in turn."""
    edits = (
        request.get_edits_at(len(request.tokens), newest=False) for request in requests for _ in range(token_count)
    )
    return StepRecorder(depths, Editor(enumerate(edits), device), slice(token_count - 1, None, token_count))
