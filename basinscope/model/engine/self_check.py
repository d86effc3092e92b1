"""Checks each fast path against plain forward passes. Packing is silently wrong for some architectures."""

import os
import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from basinscope.core.errors import BasinscopeError, InputError, summarize_error
from basinscope.core.layers import EMBED, Layer
from basinscope.model.adapter import ModelAdapter
from basinscope.model.edits import AddEdit, ReplaceEdit
from basinscope.model.engine.attention import check_flash_attention
from basinscope.model.engine.attention_backend import TREE_ATTENTION
from basinscope.model.engine.batch_executor import BatchExecutor
from basinscope.model.engine.compilation import Backend, CompiledBlocks
from basinscope.model.engine.fast_paths import FastPath, FastPaths
from basinscope.model.engine.kernels import replace_modules
from basinscope.model.engine.tree_executor import TreeExecutor
from basinscope.model.metadata_cache import get_file_signature, get_library_versions, read_metadata, write_metadata
from basinscope.model.requests import Request, Response

Executor = TreeExecutor | BatchExecutor

TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 5e-2}
_TREE_LAYER_TYPES = {"full_attention", "sliding_attention"}
_PROBE_LENGTH = 6
_KERNEL_LIBRARIES = ("torch", "transformers", "numpy", "accelerate", "peft", "kernels")
_KERNEL_VARIABLE = re.compile("(ATEN|DNNL|MKL|ONEDNN|TORCH|PYTORCH)(?!.*_CACHE_)")
"""The environment variables that can select a kernel. Loading a model sets some that only configure caches."""


class PassedChecks:
    """A disk cache of the checks that passed with every fast path enabled. A failure is never cached.

    `model_key` identifies the model's files; None disables the cache. So does a GPU, since its verdicts also depend on
    the driver and on free memory.
    """

    def __init__(self, adapter: ModelAdapter, model_key: object) -> None:
        self._key = None
        if model_key is not None and adapter.device.type == "cpu" and not adapter.offloaded:
            source_files = sorted(Path(__file__).parents[1].rglob("*.py"))
            self._key = [
                model_key,
                str(adapter.network.dtype),
                get_library_versions(_KERNEL_LIBRARIES),
                list(map(get_file_signature, source_files)),
                [platform.node(), platform.machine(), torch.backends.cpu.get_cpu_capability()],
                [torch.get_num_threads(), torch.backends.mkldnn.enabled],
                {name: value for name, value in os.environ.items() if _KERNEL_VARIABLE.match(name)},
            ]

    def __contains__(self, check_name: str) -> bool:
        return self._key is not None and read_metadata([check_name, self._key]) is True

    def add(self, check_name: str) -> None:
        if self._key is not None:
            write_metadata([check_name, self._key], True)


def select_executor(
    adapter: ModelAdapter, fast_paths: FastPaths, passed_checks: PassedChecks
) -> tuple[Executor, str | None]:
    """The tree executor if it is correct for this model. Otherwise the batch executor, and the reason."""
    network, reference = adapter.network, BatchExecutor(adapter)
    if "packing check" in passed_checks:
        replace_modules(adapter)
        network.set_attn_implementation(TREE_ATTENTION)
        return TreeExecutor(adapter, fast_paths), None
    try:
        probe = _create_probe(adapter, reference)
        expected = _collect_outputs(reference.run(probe))
    except BasinscopeError:
        raise
    except Exception as error:
        raise InputError(f"Cannot run {type(network).__name__} as a causal model: {summarize_error(error)}") from error

    # The first two prompts differ only after the first token that is read.
    first, sibling = np.array(expected[:-1])[:, :2, 0].swapaxes(0, 1)
    if np.linalg.norm(first - sibling) > TOLERANCE[network.dtype] * np.linalg.norm(first):
        raise InputError(f"{type(network).__name__} has non-causal attention. Use a causal language model.")
    # Chunked attention and the like differ from full attention only at lengths that no probe reaches.
    if unsupported := set(getattr(adapter.config, "layer_types", None) or ()) - _TREE_LAYER_TYPES:
        return reference, f"it has {', '.join(sorted(unsupported))} layers"
    if not network.is_backend_compatible():
        return reference, "it does not use transformers' attention interface"

    original_attention = network.config._attn_implementation
    executor = TreeExecutor(adapter, fast_paths)
    # The probe's whole prompts then use the causal kernel, and its branches the masked one.
    min_chain_length, executor.min_chain_length = executor.min_chain_length, _PROBE_LENGTH - 1

    def run_probe() -> tuple[list[np.ndarray], list[np.ndarray]]:
        network.set_attn_implementation(TREE_ATTENTION)
        if FastPath.CAUSAL_KERNEL in fast_paths:
            check_flash_attention(adapter.device, network.dtype)
        return _collect_outputs(executor.run(probe)), expected

    def check_attention() -> str | None:
        """Try the causal kernel, then only the masked one. Return the failure of the last."""
        fast_paths.disabled.pop(FastPath.CAUSAL_KERNEL, None)
        if (failure := _find_failure(adapter, run_probe)) is None:
            return None
        fast_paths.disable(FastPath.CAUSAL_KERNEL, failure)
        return _find_failure(adapter, run_probe)

    try:
        restore_modules = replace_modules(adapter)
        if failure := check_attention():
            restore_modules()
    except Exception as error:  # a private torch operator is missing or has changed
        failure = f"it failed ({summarize_error(error)})"
    if failure:
        fast_paths.disable(FastPath.FAST_MODULES, failure)
        if failure := check_attention():
            network.set_attn_implementation(original_attention)
            fast_paths.disabled.clear()
            return reference, failure
    executor.min_chain_length = min_chain_length
    if not fast_paths.disabled:
        passed_checks.add("packing check")
    return executor, None


def check_decoding(
    adapter: ModelAdapter, executor: TreeExecutor, fast_paths: FastPaths, passed_checks: PassedChecks
) -> None:
    """Compare decoded states with one pass over the same tokens, which `select_executor` has checked."""
    if not fast_paths.disabled and "decoding check" in passed_checks:
        return
    layers, vector = _list_layers(adapter), np.full(adapter.config.hidden_size, 0.1, dtype=np.float32)
    step_count = 6 if executor.decoder.graph_recorder else 3
    requests = [
        Request(token_ids, edits, layers, max_new_tokens=step_count)
        for token_ids, edits in zip(
            _sample_prompts(adapter, 2), ([], [AddEdit(0, vector, position=3, onward=True)]), strict=True
        )
    ]

    def run_probe() -> tuple[list[np.ndarray], list[np.ndarray]]:
        decoded = executor.run(requests)
        sequences = [
            [*request.tokens, *response.new_tokens[: len(response.generated_states)]]
            for request, response in zip(requests, decoded, strict=True)
        ]
        prefilled = executor.run(
            [
                replace(request, tokens=sequence, positions=range(_PROBE_LENGTH - 1, len(sequence)), max_new_tokens=0)
                for request, sequence in zip(requests, sequences, strict=True)
            ]
        )
        actual, expected = (
            [response.get_trajectory() for response in decoded],
            [response.states for response in prefilled],
        )
        return list(np.concatenate(actual, axis=1)), list(np.concatenate(expected, axis=1))

    failure = _find_failure(adapter, run_probe)
    if failure is not None and executor.decoder.graph_recorder:
        fast_paths.disable(FastPath.CUDA_GRAPHS, failure)
        failure = _find_failure(adapter, run_probe)
    if failure is not None:
        fast_paths.disable(FastPath.KV_CACHE, failure)
    if not fast_paths.disabled:
        passed_checks.add("decoding check")


def compile_blocks(adapter: ModelAdapter, executor: TreeExecutor, fast_paths: FastPaths, backend: Backend) -> None:
    """Give the executor compiled blocks, if they match the eager ones."""
    # The compiler tunes its kernels for the first shapes that it sees, so this probe is a realistic pass.
    prompts = _sample_prompts(adapter, max(2, executor.pass_tokens // (2 * _PROBE_LENGTH)))
    requests = [Request(token_ids, layers=_list_layers(adapter)) for token_ids in prompts]

    def run_requests() -> list[np.ndarray]:
        return list(np.stack([response.states for response in executor.run(requests)[:16]], axis=1))

    def run_probe() -> tuple[list[np.ndarray], list[np.ndarray]]:
        expected = run_requests()
        executor.compiled_blocks = CompiledBlocks(adapter.blocks, backend)
        return run_requests(), expected

    if (failure := _find_failure(adapter, run_probe)) is not None:
        fast_paths.disable(FastPath.COMPILED_BLOCKS, failure)


def _find_failure(
    adapter: ModelAdapter, run_probe: Callable[[], tuple[Sequence[np.ndarray], Sequence[np.ndarray]]]
) -> str | None:
    """Why a probe, which returns actual and expected arrays, does not pass; or None if it does."""
    try:
        pairs = zip(*run_probe(), strict=True)
        error = np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-12) for a, b in pairs])
    except Exception as exception:
        return f"a probe failed ({summarize_error(exception)})"
    return None if error <= TOLERANCE[adapter.network.dtype] else f"a probe differed from a plain pass by {error:.1e}"


def _list_layers(adapter: ModelAdapter) -> list[Layer]:
    return [EMBED, *range(len(adapter.blocks))]


def _sample_prompts(adapter: ModelAdapter, count: int) -> list[list[int]]:
    vocabulary_size = min(adapter.vocabulary_size, 2_000)
    return np.random.default_rng(0).integers(vocabulary_size // 8, vocabulary_size, (count, _PROBE_LENGTH)).tolist()


def _create_probe(adapter: ModelAdapter, reference: BatchExecutor) -> list[Request]:
    """Siblings that must not see each other, a second root, and a fork in mid-prompt and mid-depth."""
    first, sibling, other = _sample_prompts(adapter, 3)
    middle = (len(adapter.blocks) - 1) // 2
    state = reference.run([Request(other, layers=[middle])])[0].states[0, 0]
    prompts = [
        (first, []),
        (first[:3] + sibling[:3], []),
        (other, []),
        (first, [ReplaceEdit(middle, state, position=3)]),
    ]
    layers = _list_layers(adapter)
    return [Request(token_ids, edits, layers, positions=(2, -2, -1), logits=True) for token_ids, edits in prompts]


def _collect_outputs(responses: list[Response]) -> list[np.ndarray]:
    """The states of each layer, `[requests, positions, width]`, and then the logits."""
    logits = np.array([response.logits for response in responses])
    # Some models exclude a token with the lowest float.
    return [*np.stack([response.states for response in responses], axis=1), np.where(logits > -1e30, logits, 0)]
