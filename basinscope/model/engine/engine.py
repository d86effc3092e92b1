"""The one way that basinscope runs a model."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from basinscope.core.errors import BasinscopeError, InputError
from basinscope.core.hook_point import BLOCK_PARTS, Component
from basinscope.core.layers import EMBED
from basinscope.model.adapter import ModelAdapter
from basinscope.model.components import get_component_modules, probe_components
from basinscope.model.devices import is_out_of_memory, release_memory, use_ieee_float32
from basinscope.model.engine import self_check
from basinscope.model.engine.compilation import Backend, should_compile
from basinscope.model.engine.fast_paths import FastPath, FastPaths
from basinscope.model.engine.gradients import run_with_gradients
from basinscope.model.engine.kernels import find_x86_layers, set_weight_layout
from basinscope.model.engine.tree_executor import TreeExecutor
from basinscope.model.requests import Request, Response
from basinscope.model.transfer import copy_to_device, to_numpy

ProgressCallback = Callable[[int], None]
_BatchRunner = Callable[[list[Request]], list[Response]]


class Engine:
    """Takes over a transformers causal model, whose attention, linear layers and norms it may replace."""

    @use_ieee_float32()
    @torch.inference_mode(False)  # the modules that it creates must work under autograd
    @torch.no_grad()
    def __init__(self, network: Any, model_key: object = None) -> None:
        """`model_key` identifies the files that `network` was loaded from, so that passed self-checks are cached."""
        self.adapter = ModelAdapter(network.eval().requires_grad_(False))
        self.fast_paths = FastPaths()
        self._passed_checks = self_check.PassedChecks(self.adapter, model_key)
        self.executor, self.fallback_reason = self_check.select_executor(
            self.adapter, self.fast_paths, self._passed_checks
        )
        self._x86_layers = find_x86_layers(self.adapter)
        self._long_rope_start = _get_long_rope_start(self.adapter.config)
        self._lock = threading.RLock()
        self._out_of_memory_size = math.inf
        self._is_decoding_checked = False
        self._heads_width = 0

    def run(self, requests: Sequence[Request], progress_callback: ProgressCallback | None = None) -> list[Response]:
        """Return a response for each request. `progress_callback` receives the size of each finished batch."""
        responses = self.submit(requests, progress_callback)
        for response in responses:
            response.load_states()
        return responses

    @use_ieee_float32()
    @torch.inference_mode()
    def submit(self, requests: Sequence[Request], progress_callback: ProgressCallback | None = None) -> list[Response]:
        """Like `run`, but the states may still be on the device. Reading them waits, and raises if they overflowed."""
        self._validate(requests)
        with self._lock:
            set_weight_layout(self._x86_layers, requests)
            if any(request.max_new_tokens > 1 for request in requests):
                self._check_decoding()
            responses = self._run_segments(requests, progress_callback, self.executor.run)
            self._resume_decoding(requests, responses)
        return responses

    @use_ieee_float32()
    @torch.inference_mode(False)
    def compute_gradients(self, requests: Sequence[Request]) -> tuple[np.ndarray, np.ndarray]:
        """Each request's metric, and its gradient with respect to the vector of its first edit, an `AddEdit`."""
        self._validate(requests)
        with self._lock:
            for layer in self._x86_layers:  # the backward pass needs the plain weights
                layer.set_packed(False)
            responses = self._run_segments(
                requests, None, partial(run_with_gradients, self.executor.run, self.adapter.device)
            )
        return np.array([response.value for response in responses]), np.array([r.gradient for r in responses])

    def optimize_for(self, token_count: int) -> None:
        """Prepare for a capture of `token_count` distinct tokens."""
        if should_compile(self.adapter, token_count):
            self.compile_blocks()

    @use_ieee_float32()
    @torch.inference_mode()
    def compile_blocks(self, backend: Backend = "inductor") -> None:
        """Requests that only read states then run on compiled blocks, if those pass the self-check."""
        with self._lock:
            is_allowed = FastPath.COMPILED_BLOCKS in self.fast_paths
            if is_allowed and isinstance(self.executor, TreeExecutor) and self.executor.compiled_blocks is None:
                self_check.compile_blocks(self.adapter, self.executor, self.fast_paths, backend)

    def list_notes(self) -> list[str]:
        """Each reason why this engine is slower than it could be."""
        notes = self.fast_paths.list_notes()
        if self.fallback_reason:
            notes.append(f"Prompts shared no work on this model, which is slower: {self.fallback_reason}.")
        if self.adapter.offloaded:
            notes.append("Some weights did not fit on the GPU and were offloaded, which is much slower.")
        return notes

    @use_ieee_float32()
    @torch.inference_mode()
    def compute_head_maps(self, layer: int) -> np.ndarray:
        """`[heads, head_dim, width]`: what a unit of each head's output adds to the projection of all heads."""
        width, adapter = self.get_width("heads"), self.adapter
        projection = get_component_modules(adapter.blocks[layer])["heads"]
        device = next((p.device for p in projection.parameters() if not p.is_meta), adapter.device)
        outputs = to_numpy(projection(torch.eye(width + 1, width, dtype=adapter.network.dtype, device=device)))
        return (outputs[:-1] - outputs[-1]).reshape(adapter.config.num_attention_heads, -1, outputs.shape[1])

    @use_ieee_float32()
    @torch.inference_mode()
    def compute_logit_changes(self, input_changes: np.ndarray) -> np.ndarray:
        """What adding each row to the output head's input adds to its output, before any soft cap or logit scale."""
        inputs = copy_to_device(np.pad(input_changes, ((0, 1), (0, 0))), self.adapter.device)
        with self._lock:
            outputs = to_numpy(self.adapter.head(inputs.to(self.adapter.network.dtype)))
        return outputs[:-1] - outputs[-1]

    def get_width(self, component: Component) -> int:
        """The width of a component's vectors. Raises if the model's components are unknown."""
        if component != "block":
            self._check_components()
        return self._heads_width if component == "heads" else self.adapter.config.hidden_size

    @use_ieee_float32()
    @torch.inference_mode()
    def _check_components(self) -> None:
        with self._lock:
            eps = torch.finfo(self.adapter.network.dtype).eps
            self._heads_width = self._heads_width or probe_components(self.adapter.blocks, self.executor.run, eps)

    def _check_decoding(self) -> None:
        if isinstance(self.executor, TreeExecutor) and not self._is_decoding_checked:
            self_check.check_decoding(self.adapter, self.executor, self.fast_paths, self._passed_checks)
            self._is_decoding_checked = True

    def _run_segments(
        self, requests: Sequence[Request], progress_callback: ProgressCallback | None, run: _BatchRunner
    ) -> list[Response]:
        """Run each request for as long as its key-value cache stays valid."""
        # LongRoPE rotates a whole pass by its longest sequence, so a pass must stay on one side of the switch.
        indices_by_regime: dict[bool, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            indices_by_regime[len(request.tokens) > self._long_rope_start].append(index)
        responses: dict[int, Response] = {}
        for indices in indices_by_regime.values():
            segments = [self._clamp_to_valid_cache(requests[index]) for index in indices]
            for batch in self.executor.split_batches(segments):
                batch_responses = self._run_batch([segments[member] for member in batch], run)
                responses.update(zip((indices[member] for member in batch), batch_responses, strict=True))
                if progress_callback:
                    progress_callback(len(batch))
        return [responses[index] for index in range(len(requests))]

    def _run_batch(self, requests: list[Request], run: _BatchRunner) -> list[Response]:
        """A batch that runs out of memory is halved, and so is every later one that is as large."""
        size = sum(len(request.tokens) + request.max_new_tokens for request in requests)
        if size < self._out_of_memory_size or len(requests) == 1:
            try:
                return run(requests)
            except Exception as error:
                if not is_out_of_memory(error):
                    if not isinstance(self.executor, TreeExecutor) or not self.executor.uses_compiled_blocks(requests):
                        raise
                    # New shapes can trigger a recompilation, which can fail after the self-check has passed.
                    self.fast_paths.disable(FastPath.COMPILED_BLOCKS, error)
                    return self._run_batch(requests, run)
                if len(requests) == 1:
                    raise BasinscopeError(
                        "The device ran out of memory on a single prompt. Use --dtype bfloat16, shorter prompts or "
                        "a larger device."
                    ) from error
                self._out_of_memory_size = 0.75 * size
            release_memory()  # only now, since the exception references the tensors
        middle = len(requests) // 2
        return self._run_batch(requests[:middle], run) + self._run_batch(requests[middle:], run)

    def _clamp_to_valid_cache(self, request: Request) -> Request:
        step_count = request.max_new_tokens
        if len(request.tokens) <= self._long_rope_start < math.inf:
            step_count = min(step_count, int(self._long_rope_start) - len(request.tokens) + 1)
        if FastPath.KV_CACHE not in self.fast_paths or (self.fallback_reason and request.edits_newest_token):
            step_count = min(step_count, 1)
        return request if step_count == request.max_new_tokens else replace(request, max_new_tokens=step_count)

    def _resume_decoding(self, requests: Sequence[Request], responses: list[Response]) -> None:
        """Re-run prefill for requests whose key-value cache was invalidated."""
        pairs = list(zip(requests, responses, strict=True))
        while pairs := [(request, response) for request, response in pairs if response.count_remaining_tokens(request)]:
            continuations = [
                Request(
                    [*request.tokens, *response.new_tokens],
                    [e if e.newest else replace(e, position=e.position % len(request.tokens)) for e in request.edits],
                    request.layers,
                    max_new_tokens=response.count_remaining_tokens(request),
                    sampling=request.sampling and request.sampling.advance(len(response.new_tokens)),
                )
                for request, response in pairs
            ]
            for (_, response), continuation in zip(
                pairs, self._run_segments(continuations, None, self.executor.run), strict=True
            ):
                response.new_tokens += continuation.new_tokens
                response.generated_states += [continuation.states[:, -1], *continuation.generated_states]
                response.end_token = continuation.end_token

    def _validate(self, requests: Sequence[Request]) -> None:
        layers, vocabulary_size = {EMBED, *range(len(self.adapter.blocks))}, self.adapter.vocabulary_size
        for request in requests:
            length = len(request.tokens)
            if not length or not 0 <= min(request.tokens) <= max(request.tokens) < vocabulary_size:
                raise InputError(
                    f"A prompt needs token ids from 0 to {vocabulary_size - 1}. Use the model's own tokenizer."
                )
            if not layers.issuperset([*request.layers, *(edit.layer for edit in request.edits)]):
                raise InputError(f"There is no such layer: the model has layers embed,0-{len(layers) - 2}.")
            if request.component != "block" and (EMBED in request.layers or request.max_new_tokens):
                raise InputError("Only the residual stream can be read at layer embed, or while decoding.")
            if request.scoring and request.max_new_tokens:
                raise InputError("A request cannot both score tokens and decode.")
            positions = [edit.position for edit in request.edits]
            for position in *request.positions, *([request.scoring.positions] if request.scoring else ()):
                positions += (position[0], position[-1]) if isinstance(position, range) else (position,)
            if invalid := [position for position in positions if not -length <= position < length]:
                raise InputError(f"Position {invalid[0]} lies outside a prompt of {length} tokens.")
        components = {edit.component for request in requests for edit in request.edits}
        components |= {request.component for request in requests}
        if "queries" in components and self.fallback_reason:
            raise InputError(
                f"This model's attention temperature cannot be set, since {self.fallback_reason}. Use another model."
            )
        if components.intersection(BLOCK_PARTS):
            self._check_components()


def _get_long_rope_start(config: Any) -> float:
    """The length above which the model switches to its long-context rotations, or infinity."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in (parameters, *parameters.values()):
        if isinstance(rope, dict) and (rope.get("rope_type") == "longrope" or "long_mscale" in rope):
            return rope["original_max_position_embeddings"]
    return math.inf
