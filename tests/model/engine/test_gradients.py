"""Gradients with respect to an edit, against autograd through plain hooks."""

import numpy as np
import pytest
import torch

import basinscope
from basinscope.model.edits import AddEdit
from basinscope.model.requests import Request
from tests.support.hooks import get_hidden_states
from tests.support.reference_model import compute_relative_error
from tests.support.requests import create_tokens, create_vector
from tests.support.tiny_models import BLOCKS, FAMILIES


def compute_log_probability(logits, _=None):
    return logits.log_softmax(1)[:, 5]


def compute_reference_gradient(reference, request):
    vectors = [torch.tensor(edit.vector, requires_grad=True) for edit in request.edits]

    def register_hook(edit, vector):
        def add_vector(_, __, output):
            hidden = get_hidden_states(output).clone()
            hidden[0, edit.position] += vector
            return (hidden, *output[1:]) if isinstance(output, tuple | list) else hidden

        return reference.blocks[edit.layer].register_forward_hook(add_vector)

    handles = list(map(register_hook, request.edits, vectors, strict=True))
    value = compute_log_probability(reference.network(torch.tensor([request.tokens]), use_cache=False).logits[:, -1])
    for handle in handles:
        handle.remove()
    return value.item(), torch.autograd.grad(value.sum(), vectors[0])[0].numpy()


def create_requests():
    edit_lists = [[AddEdit(layer, create_vector(layer))] for layer in range(BLOCKS)]
    edit_lists += [[AddEdit(0, create_vector(7), position=-3), AddEdit(2, create_vector(8))], edit_lists[1]]
    prompts = create_tokens(7), create_tokens(7)[:4], create_tokens(140, 1)
    return [Request(prompt, edits, metric=compute_log_probability) for prompt in prompts for edits in edit_lists]


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_equal_plain_autograd(load_model_pair, family):
    (engine, reference), requests = load_model_pair(family), create_requests()
    before = engine.run(requests[:1])[0].value
    values, gradients = engine.compute_gradients(requests)
    expected_values, expected_gradients = zip(
        *(compute_reference_gradient(reference, r) for r in requests), strict=True
    )
    assert np.allclose(values, expected_values, atol=1e-4)
    assert compute_relative_error(gradients, expected_gradients) < 1e-3
    assert engine.run(requests[:1])[0].value == before


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text"])
def test_half_precision_gradients_are_near_those_of_float32(load_model_pair, checkpoint, family):
    engine, requests = basinscope.load_model(checkpoint(family), dtype="bfloat16").engine, create_requests()[:6]
    with torch.inference_mode():
        gradients = engine.compute_gradients(requests)[1]
    assert compute_relative_error(gradients, load_model_pair(family)[0].compute_gradients(requests)[1]) < 0.15
