"""Each kind of edit against plain hooks, with no cache, on tiny random models."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

import basinscope
from basinscope.model.edits import (
    AddEdit,
    MaskedReplaceEdit,
    ScaleBlockEdit,
    SetProjectionEdit,
    create_temperature_edit,
)
from basinscope.model.requests import Request
from tests.support.hooks import COMPONENT_MODULES, get_hidden_states, register_add_hook
from tests.support.reference_model import ReferenceModel, compute_relative_error
from tests.support.requests import create_tokens, create_vector
from tests.support.tiny_models import BLOCKS, END, WIDTH

PROMPT, STEPS = create_tokens(9), 6


def assert_matches_hooks(engine, reference, edits, hooks):
    """The logits, the tokens and the state at each step, with other requests in the same batch."""
    requests = [
        Request(PROMPT, request_edits, [BLOCKS - 1], logits=True, max_new_tokens=STEPS)
        for request_edits in ([], edits, edits[:1])
    ]
    unedited, actual, _ = engine.run(requests)
    assert compute_relative_error(unedited.logits, reference.run(PROMPT)[1]) < 1e-4
    assert compute_relative_error(actual.logits, unedited.logits) > 1e-3
    with ExitStack() as stack:
        for hook in hooks():
            stack.enter_context(hook)
        assert compute_relative_error(actual.logits, reference.run(PROMPT)[1]) < 1e-4
        assert actual.new_tokens == reference.generate_greedy(PROMPT, STEPS)
        steps = len(actual.new_tokens) + (actual.end_token == END)
        states = [reference.compute_states(PROMPT + actual.new_tokens[:step])[BLOCKS - 1][-1] for step in range(steps)]
    assert compute_relative_error(actual.get_trajectory()[0], states) < 1e-4


TIMINGS = {
    "once": ({}, 8),
    "onward": ({"position": 3, "onward": True}, slice(3, None)),
    "newest": ({"newest": True}, -1),
}


@pytest.mark.parametrize("timing", TIMINGS)
@pytest.mark.parametrize("family", [*COMPONENT_MODULES, "phi3", "gptj", "bloom", "mamba"])
def test_two_additions_in_one_request(load_model_pair, family, timing):
    (engine, reference), (options, tokens) = load_model_pair(family), TIMINGS[timing]
    edits = [AddEdit(layer, 2 * create_vector(layer), **options) for layer in (0, 2)]
    assert_matches_hooks(
        engine,
        reference,
        edits,
        lambda: [register_add_hook(reference.blocks[e.layer], e.vector, tokens) for e in edits],
    )


@pytest.mark.parametrize("timing", TIMINGS)
@pytest.mark.parametrize("component", ["attention", "mlp", "heads"])
@pytest.mark.parametrize("family", COMPONENT_MODULES)
def test_addition_inside_a_block(load_model_pair, family, component, timing):
    (engine, reference), (options, tokens) = load_model_pair(family), TIMINGS[timing]
    heads, head_width, _ = engine.compute_head_maps(1).shape
    vector = np.resize(create_vector(1), heads * head_width if component == "heads" else WIDTH)
    module = reference.blocks[1].get_submodule(COMPONENT_MODULES[family][component])
    assert_matches_hooks(
        engine,
        reference,
        [AddEdit(1, vector, component=component, **options), AddEdit(2, create_vector(2))],
        lambda: [
            register_add_hook(module, vector, tokens, before=component == "heads"),
            register_add_hook(reference.blocks[2], create_vector(2), 8),
        ],
    )


@pytest.mark.parametrize("family", COMPONENT_MODULES)
def test_head_maps_are_slices_of_the_output_projection(load_model_pair, family):
    engine, reference = load_model_pair(family)
    weight = reference.blocks[2].get_submodule(COMPONENT_MODULES[family]["heads"]).weight.detach().numpy()
    assert np.allclose(np.concatenate(engine.compute_head_maps(2)), weight if family == "gpt2" else weight.T, atol=1e-6)


@pytest.mark.parametrize("family", ["opt", "bloom", "gptj", "mamba"])
def test_components_of_unknown_blocks_are_refused(load_model_pair, family):
    with pytest.raises(basinscope.InputError, match="cannot be edited"):
        load_model_pair(family)[0].run([Request(PROMPT, [AddEdit(1, create_vector(0), component="mlp")], logits=True)])


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3_text", "gptj", "bloom"])
def test_scaled_blocks_and_a_set_projection(load_model_pair, family):
    engine, reference = load_model_pair(family)
    unit = create_vector(0) / np.linalg.norm(create_vector(0))

    def scale_block(_, inputs, output):
        get_hidden_states(output)[:] = inputs[0] + 0.25 * (get_hidden_states(output) - inputs[0])

    def set_projection(_, __, output):
        get_hidden_states(output)[0, 8] += (7 - get_hidden_states(output)[0, 8] @ torch.tensor(unit)) * torch.tensor(
            unit
        )

    edits = [SetProjectionEdit(0, unit, 7), *(ScaleBlockEdit(layer, 0.25, position=0, onward=True) for layer in (1, 2))]
    hooks = set_projection, scale_block, scale_block
    assert_matches_hooks(
        engine,
        reference,
        edits,
        lambda: map(torch.nn.Module.register_forward_hook, reference.blocks, hooks, strict=False),
    )


@pytest.mark.parametrize("family", COMPONENT_MODULES)
def test_attention_temperature_divides_every_score(checkpoint, load_model_pair, family):
    engine, scaled_reference = load_model_pair(family)[0], ReferenceModel(checkpoint(family))
    for module in scaled_reference.network.modules():
        if hasattr(module, "scaling"):
            module.scaling /= 2.5
    edited = [create_temperature_edit(2.5), AddEdit(1, create_vector(0))]
    unedited, actual = engine.run([Request(PROMPT, e, logits=True, max_new_tokens=STEPS) for e in ([], edited)])
    reference_edits = [(1, 8, lambda state: state + create_vector(0))]
    assert compute_relative_error(actual.logits, scaled_reference.run(PROMPT, reference_edits)[1]) < 1e-4
    assert actual.new_tokens == scaled_reference.generate_greedy(PROMPT, STEPS, reference_edits)
    assert compute_relative_error(unedited.logits, load_model_pair(family)[1].run(PROMPT)[1]) < 1e-4


def test_attention_temperature_is_refused_by_the_batch_executor(load_model_pair):
    with pytest.raises(basinscope.InputError, match="temperature cannot be set"):
        load_model_pair("bloom")[0].run([Request(PROMPT, [create_temperature_edit(2)], logits=True)])


@pytest.mark.parametrize("family", [*COMPONENT_MODULES, "gpt_oss"])
def test_components_are_read_after_their_edits_in_one_shared_pass(load_model_pair, family):
    (engine, reference), modules = load_model_pair(family), COMPONENT_MODULES.get(family, COMPONENT_MODULES["llama"])
    vector = np.resize(create_vector(0), engine.get_width("heads"))
    mask = np.arange(len(vector)) < len(vector) // 4
    edits = [MaskedReplaceEdit(1, sign * vector, mask == (sign > 0), component="heads", position=3) for sign in (1, -1)]
    cases = [(request_edits, component) for request_edits in ([], edits[:1], edits[1:]) for component in modules]
    responses = engine.run([Request(PROMPT, e, [1, 3], (3, range(2, 9)), component=c) for e, c in cases])
    for (request_edits, component), response in zip(cases, responses, strict=True):
        states = []

        def replace_heads(_, inputs, request_edits=request_edits):
            for edit in request_edits:
                inputs[0][0, 3, edit.mask] = torch.tensor(edit.vector[edit.mask])

        def record(_, inputs, output, component=component, states=states):
            hidden = get_hidden_states(inputs if component == "heads" else output)[0]
            states.append([hidden[3].numpy().copy(), hidden[2:].mean(0).numpy()])

        with ExitStack() as stack:
            stack.enter_context(
                reference.blocks[1].get_submodule(modules["heads"]).register_forward_pre_hook(replace_heads)
            )
            for layer in 1, 3:
                stack.enter_context(
                    reference.blocks[layer].get_submodule(modules[component]).register_forward_hook(record)
                )
            reference.run(PROMPT)
        assert compute_relative_error(response.states, states) < 1e-4
