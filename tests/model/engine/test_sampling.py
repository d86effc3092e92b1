"""Seeded sampling against the model's distribution and transformers' own logits warpers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from basinscope.model.edits import AddEdit
from basinscope.model.engine.fast_paths import FastPath
from basinscope.model.engine.sampling import TokenSelector
from basinscope.model.requests import Request, Sampling
from tests.support.requests import create_tokens, create_vector


def assert_follows_distribution(token_ids, probabilities):
    counts, expected = np.bincount(token_ids, minlength=len(probabilities)), len(token_ids) * probabilities
    assert not counts[probabilities == 0].any()
    bins = np.where(expected >= 5, np.arange(len(counts)) + 1, 0)  # rare tokens share one bin
    counts, expected = (np.bincount(bins, values) for values in (counts, expected))
    assert chisquare(counts[expected > 0], expected[expected > 0], sum_check=False).pvalue > 1e-3


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.6, 1), (2, 0.8), (1, 0.5)])
def test_tokens_follow_the_warped_distribution(temperature, top_p):
    logits = torch.randn(1, 50, generator=torch.Generator().manual_seed(0))
    logits[0, 7] = -torch.inf
    warped = TopPLogitsWarper(top_p)(None, TemperatureLogitsWarper(float(temperature))(None, logits))
    samplings = [Sampling(temperature, top_p, seed) for seed in range(500)]
    selector = TokenSelector(SimpleNamespace(logit_count=50, device=logits.device), samplings, 10)
    token_ids = np.concatenate([selector.select(logits.expand(500, -1)) for _ in range(10)])
    assert_follows_distribution(token_ids, warped.double().softmax(1)[0].numpy())


def test_first_and_second_tokens_follow_the_models_distributions(load_model_pair):
    (engine, reference), prompt, sampling = load_model_pair("llama"), create_tokens(4), {"temperature": 0.4}

    def compute_probabilities(token_ids):
        return torch.tensor(reference.run(token_ids)[1] / sampling["temperature"]).softmax(0).numpy()

    responses = engine.run(
        [Request(prompt, max_new_tokens=2, sampling=Sampling(**sampling, seed=n)) for n in range(1_500)]
    )
    sequences = np.array([[*response.new_tokens, response.end_token, -1][:2] for response in responses], dtype=object)
    assert_follows_distribution(sequences[:, 0].astype(int), first_probabilities := compute_probabilities(prompt))
    top_token = int(first_probabilities.argmax())
    second_tokens = sequences[sequences[:, 0] == top_token, 1].astype(int)
    assert len(second_tokens) > 150
    assert_follows_distribution(second_tokens, compute_probabilities([*prompt, top_token]))


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "phi3", "bloom"])
def test_samples_depend_on_neither_the_batch_nor_the_cache(load_model_pair, family, monkeypatch):
    engine, edits = load_model_pair(family)[0], [AddEdit(1, create_vector(0), onward=True)]
    requests = [
        Request(create_tokens(5, n // 4), edits[: n % 2], max_new_tokens=4 + n, sampling=Sampling(1.5, 0.9, (3, n)))
        for n in range(7)
    ]
    requests.append(Request(create_tokens(5), max_new_tokens=6))
    batched = [response.new_tokens for response in engine.run(requests)]
    assert batched == [engine.run([request])[0].new_tokens for request in requests]
    assert batched[0] != batched[2][:4] and batched[-1] == load_model_pair(family)[1].generate_greedy(
        create_tokens(5), 6
    )
    monkeypatch.setitem(engine.fast_paths.disabled, FastPath.KV_CACHE, "a test")
    assert batched == [response.new_tokens for response in engine.run(requests)]
