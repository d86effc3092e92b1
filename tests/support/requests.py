"""Inputs for engine requests, and their comparison with the reference model."""

import numpy as np

from basinscope.model.edits import AddEdit
from tests.support.reference_model import compute_relative_error
from tests.support.tiny_models import BLOCKS, VOCABULARY, WIDTH

LAYERS = ["embed", *range(BLOCKS)]


def create_tokens(length, seed=0):
    return np.random.default_rng(seed).integers(2, VOCABULARY, length).tolist()


def create_vector(seed):
    return np.random.default_rng(seed).standard_normal(WIDTH).astype(np.float32)


def get_reference_edits(request):
    def create_function(edit):
        return lambda state: edit.vector + (state if isinstance(edit, AddEdit) else 0)

    def get_positions(edit):
        start = edit.position % len(request.tokens)
        return slice(start, None if edit.onward else start + 1)

    return [(edit.layer, get_positions(edit), create_function(edit)) for edit in request.edits]


def assert_matches_reference(engine, reference, requests):
    for request, response in zip(requests, engine.run(requests), strict=True):
        states, logits = reference.run(request.tokens, get_reference_edits(request))
        for layer, actual in zip(request.layers, response.states, strict=True):
            assert compute_relative_error(actual, states[layer][list(request.positions)]) < 1e-4
        if request.logits:
            assert compute_relative_error(response.logits, logits) < 1e-4
        assert response.new_tokens == reference.generate_greedy(
            request.tokens, request.max_new_tokens, get_reference_edits(request)
        )
