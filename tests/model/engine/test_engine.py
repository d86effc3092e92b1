"""The engine against plain transformers, on tiny random models."""

import gc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

import basinscope
from basinscope.model.edits import AddEdit, ReplaceEdit
from basinscope.model.engine import Engine, attention, self_check
from basinscope.model.requests import Request
from tests.support.reference_model import ReferenceModel, compute_relative_error
from tests.support.requests import LAYERS, assert_matches_reference, create_tokens, create_vector
from tests.support.tiny_models import BLOCKS, END, FAMILIES, PACKED, VOCABULARY, WIDTH, save_checkpoint


@pytest.mark.parametrize("family", FAMILIES)
def test_only_families_that_cannot_be_packed_fall_back(load_model_pair, family):
    engine, _ = load_model_pair(family)
    assert engine.executor.name == ("tree" if family in PACKED else "separate"), engine.fallback_reason


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_prompts_equal_separate_plain_passes(load_model_pair, family):
    start = create_tokens(9)
    prompts = [
        create_tokens(3, 1),
        create_tokens(7, 2),
        create_tokens(12, 3),
        create_tokens(150, 4),
        create_tokens(1, 5),
    ]
    prompts += [
        start,
        start,
        start[:4],
        start + create_tokens(40, 6),
        start[:6] + create_tokens(9, 7),
        [5, END, END, 7],
    ]
    assert_matches_reference(
        *load_model_pair(family), [Request(p, (), LAYERS, range(len(p)), logits=True) for p in prompts]
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_edits_change_only_their_own_request_and_persist_through_decoding(load_model_pair, family):
    prompt = create_tokens(9)
    edit_lists = [
        [],
        [ReplaceEdit(1, create_vector(1))],
        [ReplaceEdit(1, create_vector(2))],
        [AddEdit(0, create_vector(3), position=2)],
        [AddEdit("embed", create_vector(4), position=0)],
        [ReplaceEdit(BLOCKS - 1, create_vector(5))],
        [AddEdit(1, create_vector(9), position=1, onward=True)],
        [
            AddEdit(2, create_vector(6), position=3),
            ReplaceEdit(0, create_vector(7), position=6),
            AddEdit(2, create_vector(8), position=6),
        ],
    ]
    requests = [Request(prompt, edits, LAYERS, (0, 4, -1), logits=True, max_new_tokens=8) for edits in edit_lists]
    assert_matches_reference(*load_model_pair(family), [*requests, Request(create_tokens(20, 1), max_new_tokens=3)])


_edits = st.builds(
    lambda kind, layer, seed, position, onward: kind(layer, create_vector(seed), position=position, onward=onward),
    st.sampled_from([AddEdit, ReplaceEdit]),
    st.sampled_from(LAYERS),
    st.integers(0, 3),
    st.integers(-3, 2),
    st.booleans(),
)


@pytest.mark.slow
@given(st.data(), st.sampled_from(["gpt2", "gemma3_text", "gptj"]), st.sampled_from([8, 1_536]))
def test_any_mix_of_requests_equals_plain_passes(load_model_pair, data, family, pass_tokens):
    engine, reference = load_model_pair(family)
    edits = st.sampled_from(data.draw(st.lists(_edits, min_size=1, max_size=4)))
    request = st.builds(
        Request,
        st.lists(st.integers(2, 3), min_size=3, max_size=9),
        st.lists(edits, max_size=3),
        st.lists(st.sampled_from(LAYERS), max_size=2),
        st.lists(st.integers(-3, 2), min_size=1, max_size=2),
        st.booleans(),
        max_new_tokens=st.sampled_from([0, 0, 1, 4]),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine.executor, "pass_tokens", pass_tokens, raising=False)
        assert_matches_reference(engine, reference, data.draw(st.lists(request, min_size=1, max_size=6)))


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_zero_vector_has_no_effect_and_nonzero_vector_changes_logits(load_model_pair, family):
    edits = [[], [AddEdit(1, np.zeros(WIDTH))], [AddEdit(1, 9 * create_vector(0))]]
    baseline, zero, edited = load_model_pair(family)[0].run([Request(create_tokens(5), e, logits=True) for e in edits])
    assert compute_relative_error(zero.logits, baseline.logits) < 1e-5
    assert compute_relative_error(edited.logits, baseline.logits) > 0.05


def count_tokens_by_block(engine, requests):
    counts = [0] * BLOCKS

    def count(block, _, output):
        counts[list(engine.adapter.blocks).index(block)] += output.shape[1]

    hooks = [block.register_forward_hook(count) for block in engine.adapter.blocks]
    engine.run(requests)
    for hook in hooks:
        hook.remove()
    return counts


def test_a_shared_prefix_runs_once_and_nothing_runs_past_the_deepest_read(load_model_pair):
    requests = [Request([*create_tokens(20), 2 + n, 9], layers=[1], positions=range(22)) for n in range(10)]
    assert count_tokens_by_block(load_model_pair("llama")[0], requests) == [40, 40, 0, 0]


def test_a_sweep_forks_at_its_edited_token_and_layer(load_model_pair):
    requests = [Request(create_tokens(50), [AddEdit(0, n * create_vector(0))], logits=True) for n in range(32)]
    assert count_tokens_by_block(load_model_pair("llama")[0], requests)[:3] == [50, 49 + 32, 49 + 32]


def test_tree_executor_that_fails_the_self_check_is_not_used(checkpoint, monkeypatch):
    attend = attention.AttentionPlan.attend
    monkeypatch.setattr(attention.AttentionPlan, "attend", lambda *arguments: 1.01 * attend(*arguments))
    engine = basinscope.load_model(checkpoint("llama")).engine
    assert "differed from a plain pass" in engine.fallback_reason
    assert_matches_reference(
        engine, ReferenceModel(checkpoint("llama")), [Request(create_tokens(8), (), LAYERS, max_new_tokens=4)]
    )


def test_a_model_that_sees_later_tokens_is_refused():
    config = AutoConfig.for_model("bert", vocab_size=99, hidden_size=24, num_hidden_layers=2, initializer_range=0.2)
    with pytest.raises(basinscope.InputError, match="non-causal"):
        Engine(AutoModelForCausalLM.from_config(config))


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_decoding_ignores_the_checkpoint_generation_config(tmp_path, family):
    def enable_sampling(network):
        network.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=9.0)

    folder = save_checkpoint(family, tmp_path, change=enable_sampling)
    assert_matches_reference(
        basinscope.load_model(folder).engine, ReferenceModel(folder), [Request(create_tokens(30), max_new_tokens=25)]
    )


@pytest.mark.parametrize("family", ["llama", "gptj"])
def test_decoding_stops_at_the_end_token_for_that_request_alone(tmp_path, load_model_pair, family):
    requests = [Request(create_tokens(6, seed), max_new_tokens=8) for seed in range(4)]
    full_continuations = [response.new_tokens for response in load_model_pair(family)[0].run(requests)]
    end = full_continuations[0][3]
    folder = save_checkpoint(family, tmp_path, change=lambda n: n.generation_config.update(eos_token_id=[END, end]))
    truncated = [response.new_tokens for response in basinscope.load_model(folder).engine.run(requests)]
    assert truncated == [tokens[: [*tokens, end].index(end)] for tokens in full_continuations]
    assert len(truncated[0]) <= 3 < max(map(len, truncated))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["gpt2", "gemma3_text"])
def test_half_precision_uses_the_tree_and_stays_near_float32(checkpoint, family, dtype):
    engine = basinscope.load_model(checkpoint(family), dtype=dtype).engine
    (response,) = engine.run([Request(create_tokens(30), layers=[BLOCKS - 1])])
    assert engine.executor.name == "tree", engine.fallback_reason
    error = compute_relative_error(
        response.states[0, 0], ReferenceModel(checkpoint(family)).compute_states(create_tokens(30))[BLOCKS - 1][-1]
    )
    assert 1e-5 < error < self_check.TOLERANCE[getattr(torch, dtype)]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (Request([]), "token ids"),
        (Request([VOCABULARY]), "token ids"),
        (Request([5], layers=[BLOCKS]), "embed,0-3"),
        (Request([5], [AddEdit(0, create_vector(0), position=1)]), "outside a prompt"),
    ],
)
def test_invalid_request_is_refused(load_model_pair, request_, message):
    with pytest.raises(basinscope.InputError, match=message):
        load_model_pair("llama")[0].run([request_])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"layers": [1]}, {"max_new_tokens": 3}])
def test_a_run_frees_its_tensors_without_the_garbage_collector(load_model_pair, options):
    engine, request = load_model_pair("llama")[0], Request(create_tokens(9), [AddEdit(0, np.ones(WIDTH))], **options)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        engine.run([request])
        gc.collect()
        assert not any(isinstance(one, torch.Tensor) for one in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
