"""Decoding from a preallocated key-value cache.

A step has fixed shapes, keeps its positions and edits in tensors, and never waits for the device. So on CUDA it is
recorded once and replayed as a graph.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from basinscope.model.adapter import ModelAdapter
from basinscope.model.cuda import GraphRecorder
from basinscope.model.devices import is_out_of_memory
from basinscope.model.engine.attention_backend import use_attention
from basinscope.model.engine.editor import Editor
from basinscope.model.engine.fast_paths import FastPath, FastPaths
from basinscope.model.engine.kv_cache import CacheCursor, KVCache
from basinscope.model.engine.recorder import StepRecorder, create_overflow_error, list_depths, select_step_states
from basinscope.model.engine.sampling import NON_FINITE_TOKEN, TokenSelector
from basinscope.model.requests import Request, Response
from basinscope.model.transfer import HostCopy, copy_to_device

StepOutput = tuple[torch.Tensor, torch.Tensor]
"""The next token of each request, and the states `[depths, requests, width]` that produced it."""

_MIN_GRAPH_STEPS = 4
# The host reads a GPU's tokens only this often, to find the requests that have ended.
_GPU_STEPS_PER_READ = 8
# Up to this many rows, a step's time is that of reading the weights, so removing finished rows gains nothing.
_CPU_MIN_ROWS, _GPU_MIN_ROWS = 4, 256


def append_token(adapter: ModelAdapter, response: Response, token_id: int) -> None:
    if token_id == NON_FINITE_TOKEN:
        raise create_overflow_error("in its logits", adapter.network.dtype)
    if token_id in adapter.end_tokens:
        response.end_token = token_id
    else:
        response.new_tokens.append(token_id)


class DecodeStep:
    """One decoding step of a fixed set of requests. A request that has finished keeps its row, which is ignored.

    A request whose edit follows the newest token has a second row, which re-runs the previous token without that edit.
    """

    def __init__(
        self, adapter: ModelAdapter, cache: KVCache, indices: Sequence[int], responses: Sequence[Response]
    ) -> None:
        """`indices` select from the cache's requests, and `responses` has an entry for each of those requests."""
        self._adapter, self._request_count, device = adapter, len(indices), adapter.device
        requests = [cache.requests[index] for index in indices]
        self.depths = list_depths(requests)
        reruns = [row for row, request in enumerate(requests) if request.edits_newest_token]
        # Each row is a request, and how far its token is behind that request's newest.
        rows = [(index, 0) for index in indices] + [(indices[row], 1) for row in reruns]
        offsets = [len(responses[index].new_tokens) - lag for index, lag in rows]
        token_ids = [
            responses[index].new_tokens[offset - 1] if offset else cache.requests[index].tokens[-1]
            for (index, _), offset in zip(rows, offsets, strict=True)
        ]
        step_count = max(responses[index].count_remaining_tokens(cache.requests[index]) for index in indices)
        samplings = [
            request.sampling and request.sampling.advance(offsets[row]) for row, request in enumerate(requests)
        ]
        self._selector = TokenSelector(adapter, samplings, step_count)
        request_indices, lags = np.array(rows).T
        self._cursor = CacheCursor(cache, request_indices, lags, np.array(offsets))
        self._token_ids = copy_to_device(np.array(token_ids), device)
        self._rerun_rows = copy_to_device(np.array(reruns, dtype=np.int64), device)

        def create_editor(step: int) -> Editor:
            edits = (
                cache.requests[index].get_edits_at(
                    len(cache.requests[index].tokens) - 1 + offset + step, newest=not lag
                )
                for (index, lag), offset in zip(rows, offsets, strict=True)
            )
            return Editor(enumerate(edits), device)

        # Only the first step can re-run a prompt's last token, which may have edits that later tokens do not.
        self._editor = create_editor(0)
        self._later_editor = create_editor(1) if reruns else self._editor

    def run(self) -> StepOutput:
        """If this raises, the cursor has not moved and the step can run again."""
        adapter, editor, count = self._adapter, self._editor, self._request_count
        recorder = StepRecorder(self.depths, editor, slice(count))
        positions = self._cursor.start_step()
        with (
            use_attention(partial(self._cursor.attend, editor)),
            adapter.register_residual_hooks(recorder.hook, lambda hidden: hidden[:, :count]),
            adapter.register_component_hooks(editor.edits, editor.apply),
        ):
            next_ids = self._selector.select(adapter.forward_packed(self._token_ids, positions))
        states = recorder.stack_states()
        self._token_ids.copy_(torch.cat([next_ids.clamp(min=0), self._token_ids[self._rerun_rows]]))
        self._cursor.advance()
        self._editor = self._later_editor
        return next_ids, states


class Decoder:
    def __init__(self, adapter: ModelAdapter, fast_paths: FastPaths) -> None:
        self._adapter, self._fast_paths = adapter, fast_paths
        on_cpu = adapter.device.type == "cpu"
        self._steps_per_read = 1 if on_cpu else _GPU_STEPS_PER_READ
        self._min_rows = _CPU_MIN_ROWS if on_cpu else _GPU_MIN_ROWS
        self.graph_recorder = GraphRecorder(adapter.device) if adapter.uses_cuda_fast_paths else None

    def decode(self, cache: KVCache, responses: Sequence[Response]) -> None:
        """Continue each of the cache's requests, whose response already holds its first token."""

        def count_remaining(index: int) -> int:
            return responses[index].count_remaining_tokens(cache.requests[index])

        while indices := list(filter(count_remaining, range(len(responses)))):
            step = DecodeStep(self._adapter, cache, indices, responses)
            remaining = list(map(count_remaining, indices))
            run_step = self._create_step_runner(step, max(remaining))
            # A step is built again, with fewer rows, once a quarter of a large batch has finished.
            min_active = 1 if len(indices) <= self._min_rows else 0.75 * len(indices)
            while np.count_nonzero(remaining) >= min_active:
                outputs = [run_step() for _ in range(min(self._steps_per_read, max(remaining)))]
                for token_ids, states in outputs:
                    self._append_step(
                        [(cache.requests[index], responses[index]) for index in indices],
                        token_ids.read().tolist(),
                        states.read().astype(np.float32, copy=False),
                        step.depths,
                    )
                remaining = list(map(count_remaining, indices))

    def _append_step(
        self, rows: Sequence[tuple[Request, Response]], token_ids: list[int], states: np.ndarray, depths: list[int]
    ) -> None:
        for row, ((request, response), token_id) in enumerate(zip(rows, token_ids, strict=True)):
            if response.count_remaining_tokens(request):
                append_token(self._adapter, response, token_id)
                response.generated_states.append(select_step_states(states, depths, row, request))

    def _create_step_runner(self, step: DecodeStep, step_count: int) -> Callable[[], tuple[HostCopy, HostCopy]]:
        """The function that runs the next step. With a graph, its first call runs eagerly, then records one."""
        use_graph = FastPath.CUDA_GRAPHS in self._fast_paths and step_count >= _MIN_GRAPH_STEPS
        recorder, run = self.graph_recorder if use_graph else None, step.run

        def run_step() -> tuple[HostCopy, HostCopy]:
            nonlocal recorder, run
            output = None
            if recorder:
                try:
                    output = recorder.warm_up(step.run)
                    run = recorder.record(step.run)
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        self._fast_paths.disable(FastPath.CUDA_GRAPHS, error)
                    elif output is None:  # otherwise only the graph did not fit, and the steps run eagerly
                        raise
                recorder = None
            token_ids, states = output or run()
            return HostCopy(token_ids.clone()), HostCopy(states.clone())

        return run_step
