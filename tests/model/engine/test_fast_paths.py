"""Each fast path against plain transformers, and its fallback. With a GPU, these run on it."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import basinscope
from basinscope.model.cuda import forbid_host_sync
from basinscope.model.edits import AddEdit, ReplaceEdit, ScaleBlockEdit, SetProjectionEdit, create_temperature_edit
from basinscope.model.engine import attention, decoder, kernels, kv_cache, sampling, self_check
from basinscope.model.engine.fast_paths import FastPath
from basinscope.model.engine.fused_norm import FusedRMSNorm, fuse_norm
from basinscope.model.engine.token_tree import TokenTree
from basinscope.model.prefixes import count_distinct_tokens
from basinscope.model.requests import Request, Sampling
from tests.support.reference_model import ReferenceModel, compute_relative_error
from tests.support.requests import LAYERS, assert_matches_reference, create_tokens, create_vector
from tests.support.tiny_models import BLOCKS, PACKED

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(autouse=True)
def enable_cuda_fast_paths(monkeypatch):
    monkeypatch.setenv("BASINSCOPE_CUDA_FAST_PATHS", "1")


def load_engine(directory, dtype="float32"):
    return basinscope.load_model(directory, dtype=dtype).engine


def create_mixed_requests(**options):
    """Long chains with short and long prefixes, branches, and forks inside and after a chain."""
    prefix = create_tokens(30)
    prompts = [
        prefix,
        prefix[:2] + create_tokens(40, 1),
        prefix[:25] + create_tokens(9, 2),
        create_tokens(3, 3),
        create_tokens(70, 4),
    ]
    edits = [AddEdit(1, create_vector(0), position=4, onward=True)], [ReplaceEdit(2, create_vector(1))]
    requests = [Request(prompt, (), LAYERS, (0, -2, -1), **options) for prompt in prompts]
    return requests + [Request(prefix, request_edits, LAYERS, (0, -2, -1), **options) for request_edits in edits]


@given(st.lists(st.lists(st.sampled_from([2, 3, 258]), min_size=1, max_size=7), min_size=1, max_size=12))
def test_subtree_intervals_are_the_prefix_relation(prompts):
    tree = TokenTree([Request(prompt, layers=[0]) for prompt in prompts], BLOCKS)
    prefixes = [tuple(tree.token_ids[tree.get_ancestors(node)]) for node in range(tree.size)]
    assert prefixes == sorted({tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))})
    assert count_distinct_tokens(prompts) == tree.size
    for key, key_prefix in enumerate(prefixes):
        descendants = [node for node, prefix in enumerate(prefixes) if prefix[: len(key_prefix)] == key_prefix]
        assert descendants == list(range(key, tree.subtree_ends[key]))


@pytest.mark.parametrize("family", PACKED)
def test_causal_chains_and_uncached_masks_equal_plain_hooks(checkpoint, family, monkeypatch):
    monkeypatch.setattr(attention, "_CPU_KEYS_PER_BATCH", 64)
    monkeypatch.setattr(attention, "_MAX_CACHED_MASK_SIZE", 0)
    engine = load_engine(checkpoint(family))
    engine.executor.min_chain_length = 8
    assert_matches_reference(
        engine, ReferenceModel(checkpoint(family)), create_mixed_requests(logits=True, max_new_tokens=7)
    )
    assert set(engine.fast_paths.disabled) <= {FastPath.CUDA_GRAPHS}


@pytest.mark.slow
def test_rows_that_finish_early_are_removed_without_changing_the_others(checkpoint):
    options = [{}, {"newest": True}, {"position": 1, "onward": True}]
    requests = [
        Request(
            create_tokens(4 + n % 3, n // 2),
            [AddEdit(1, create_vector(n), **options[n % 3])],
            [2],
            max_new_tokens=2 + n,
        )
        for n in range(13)
    ]
    engine = load_engine(checkpoint("gemma3_text"))
    for request, response in zip(requests, engine.run(requests), strict=True):
        (alone,) = engine.run([request])
        assert response.new_tokens == alone.new_tokens
        assert compute_relative_error(response.get_trajectory(), alone.get_trajectory()) < 1e-4


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        operands = [tuple(x.shape) if torch.is_tensor(x) else x for x in tree_leaves((args, kwargs))]
        self.calls.append((operator, operands))
        has_mask_index = "index" in str(operator) and any(
            getattr(index, "dtype", None) == torch.bool for index in tree_leaves(args[1:2])
        )
        assert not has_mask_index, operator
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "gemma2", "gemma3_text"])
def test_a_decoding_step_has_no_host_sync_and_constant_shapes(checkpoint, family, monkeypatch):
    unit = create_vector(0) / np.linalg.norm(create_vector(0))
    edit_lists = [
        [AddEdit(1, create_vector(1), newest=True)],
        [
            SetProjectionEdit(0, unit, 3, position=2, onward=True),
            AddEdit(2, create_vector(2), component="mlp", onward=True),
        ],
        [ScaleBlockEdit(1, 0.5, position=0, onward=True), create_temperature_edit(2)],
    ]
    requests = [
        Request(
            create_tokens(3 + n), edits, LAYERS, max_new_tokens=4 + 2 * n, sampling=Sampling(0.5, 0.9) if n else None
        )
        for n, edits in enumerate(edit_lists)
    ]
    engine, logs, run_step = basinscope.load_model(checkpoint(family), device="cpu").engine, [], decoder.DecodeStep.run
    engine.run(requests)

    def run_logged_step(step):
        with OperatorLog() as log, pytest.MonkeyPatch.context() as patch:
            for name in "tolist", "numpy", "cpu":
                patch.setattr(torch.Tensor, name, None)
            patch.setattr(torch, "from_numpy", None)
            logs.append(log.calls)
            return run_step(step)

    monkeypatch.setattr(sampling, "_sort_descending", lambda x: x.sort(descending=True).values)  # as on a GPU
    monkeypatch.setattr(decoder.DecodeStep, "run", run_logged_step)
    engine.run(requests)
    assert len(logs) == 7 and all(calls == logs[0] for calls in logs)
    sync_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    names = {str(operator) for operator, _ in logs[0] if sync_tags & set(operator.tags)}
    assert names <= {"aten.index.Tensor"}  # dynamic only with a boolean index, which the log refuses
    assert not any(str(operator).startswith(("aten.item", "aten.is_nonzero")) for operator, _ in logs[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gemma3_text"])
def test_a_fused_norm_equals_the_models_own(checkpoint, family, dtype):
    torch.manual_seed(0)
    norms = [m for m in ReferenceModel(checkpoint(family), dtype).blocks[0].modules() if "RMSNorm" in type(m).__name__]
    for norm in norms:
        norm.requires_grad_(False).weight.normal_()
        fused, reference = fuse_norm(norm), deepcopy(norm).double()
        assert isinstance(fused, FusedRMSNorm)
        heads = 50 * torch.randn(1, 7, 4, len(norm.weight)).to(dtype)
        for hidden in heads, heads.transpose(1, 2):
            assert (
                compute_relative_error(fused(hidden).double(), reference(hidden.double())) < 4 * torch.finfo(dtype).eps
            )


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_model_with_fused_norms_equals_plain_hooks(checkpoint, family, monkeypatch):
    monkeypatch.setattr(kernels, "_select_module", lambda module, _: fuse_norm(module))
    engine = load_engine(checkpoint(family))
    assert isinstance(engine.adapter.blocks[0].input_layernorm, FusedRMSNorm)
    assert_matches_reference(engine, ReferenceModel(checkpoint(family)), create_mixed_requests(max_new_tokens=3))


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_compiled_blocks_equal_plain_hooks_and_share_their_graphs(checkpoint, family, monkeypatch):
    def count_calls(graph, _):
        graphs.append(graph)
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    torch.compiler.reset()
    monkeypatch.setattr(kernels, "_select_module", lambda module, _: module)  # the x86 layers never run compiled
    engine, graphs, calls = load_engine(checkpoint(family)), [], []
    engine.compile_blocks(count_calls)
    calls.clear()
    assert_matches_reference(engine, ReferenceModel(checkpoint(family)), create_mixed_requests()[:5])
    assert not engine.list_notes() and len(calls) == BLOCKS - 1 and len(graphs) <= 2
    assert_matches_reference(engine, ReferenceModel(checkpoint(family)), create_mixed_requests())
    assert len(calls) == BLOCKS - 1  # a batch with edits runs eagerly


def scale_output(function):
    return lambda *arguments: 1.1 * function(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fast_path", "owner", "name", "replacement"),
    [
        (FastPath.CAUSAL_KERNEL, attention, "_attend_causal", scale_output(attention._attend_causal)),
        (
            FastPath.FAST_MODULES,
            kernels,
            "_select_module",
            lambda m, _: torch.nn.Tanh() if "SiLU" in str(type(m)) else m,
        ),
        (FastPath.KV_CACHE, kv_cache, "attend_masked", scale_output(attention.attend_masked)),
        (FastPath.COMPILED_BLOCKS, self_check, "CompiledBlocks", None),
    ],
)
def test_a_broken_fast_path_is_disabled_with_a_note(checkpoint, monkeypatch, fast_path, owner, name, replacement):
    monkeypatch.setattr(owner, name, replacement)
    engine = basinscope.load_model(checkpoint("llama"), device="cpu").engine
    engine.executor.min_chain_length = 8
    if fast_path is FastPath.COMPILED_BLOCKS:
        engine.compile_blocks()
    assert_matches_reference(engine, ReferenceModel(checkpoint("llama")), create_mixed_requests(max_new_tokens=4))
    assert [note.partition(" is disabled")[0] for note in engine.list_notes()] == [fast_path.value]


@needs_cuda
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "qwen3", "gemma2", "gemma3_text"])
def test_cuda_graphs_replay_and_a_capture_never_waits(checkpoint, family, monkeypatch):
    engine, replays, replay = load_engine(checkpoint(family)), [], torch.cuda.CUDAGraph.replay
    engine.run([Request(create_tokens(4), max_new_tokens=2)])
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    assert_matches_reference(engine, ReferenceModel(checkpoint(family)), create_mixed_requests(max_new_tokens=12))
    assert len(replays) == 10 and not engine.list_notes()
    with forbid_host_sync():
        engine.submit([Request(create_tokens(length, length), (), LAYERS, (-1, range(1, 4))) for length in (5, 9, 150)])


@needs_cuda
@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "gemma3_text"])
def test_flash_attention_equals_the_masked_kernel(checkpoint, family):
    engine, states = load_engine(checkpoint(family), "float16"), []
    for engine.executor.min_chain_length in 8, 1_000:
        states.append([response.states for response in engine.run(create_mixed_requests())])
    assert not engine.list_notes() and compute_relative_error(*states) < 2e-2


def test_missing_private_torch_operator_falls_back_to_the_models_modules(checkpoint, monkeypatch):
    monkeypatch.setattr(kernels, "has_onednn", lambda _: True)
    monkeypatch.setattr(kernels, "compute_x86_linear", None)
    engine = basinscope.load_model(checkpoint("gpt2"), device="cpu").engine
    assert list(engine.fast_paths.disabled) == [FastPath.FAST_MODULES] and engine.executor.name == "tree"
    assert_matches_reference(engine, ReferenceModel(checkpoint("gpt2")), create_mixed_requests(max_new_tokens=3))


def test_a_gemma_norm_with_large_weights_keeps_its_offset(checkpoint):
    norm = ReferenceModel(checkpoint("gemma2"), torch.bfloat16).blocks[0].input_layernorm.requires_grad_(False)
    norm.weight.copy_(torch.linspace(45, 67, len(norm.weight)))
    hidden = torch.linspace(1, 2, len(norm.weight), dtype=torch.bfloat16)[None]
    assert compute_relative_error(fuse_norm(norm)(hidden).float(), norm(hidden).float()) < 0.008
