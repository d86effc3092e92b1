"""Pretrained models: equality with the reference model, and the basin study's reference values."""

from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import torch
from sae_lens import SAE
from sklearn.metrics import adjusted_rand_score
from transformers import AutoTokenizer

import basinscope
from tests.support.real_models import GPT2, PYTHIA, SMOLLM2
from tests.support.reference_model import ReferenceModel, compute_relative_error

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def smollm2():
    return basinscope.load_model(SMOLLM2, device="cpu")


@pytest.fixture(scope="module")
def five_kinds(tmp_path_factory, data, smollm2):
    basinscope.capture_prompts(data / "five_kinds.csv", smollm2, out := tmp_path_factory.mktemp("five"), layer=19)
    return basinscope.open(out)


@pytest.mark.parametrize("name", [GPT2, PYTHIA, SMOLLM2])
def test_stored_vectors_equal_the_reference(tmp_path, name):
    texts = pd.read_csv(files("basinscope.studies") / "data" / "prompts.csv")["text"][::17].tolist()
    texts += [" ".join(texts), "An end token <|endoftext|> in the middle", "Hi"]
    result = basinscope.capture_prompts(pd.DataFrame({"text": texts}), name, tmp_path / "s", device="cpu")
    store, token_ids = basinscope.open(tmp_path / "s"), AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    assert result.summary["plan"] == "tree"
    assert [store.token_ids(row) for row in range(len(texts))] == token_ids
    actual = np.stack([store.vectors(layer) for layer in ["embed", *store.layers]])

    def compute_reference_vectors(dtype):
        runs = map(ReferenceModel(name, dtype).compute_states, token_ids)
        return np.stack([[states[-1] for states in run.values()] for run in runs], axis=1)

    expected_float32 = compute_reference_vectors(torch.float32)
    assert compute_relative_error(actual.reshape(len(actual), -1), expected_float32.reshape(len(actual), -1)) < 1e-4
    # Pythia's plain float32 pass differs from float64 by over 1e-4 on single vectors: its attention scores reach 1e5.
    assert (
        compute_relative_error(actual, compute_reference_vectors(torch.float64) if name == PYTHIA else expected_float32)
        < 1e-4
    )


def test_a_real_chat_template_gives_the_tokenizers_own_ids(tmp_path, smollm2):
    table, options = pd.DataFrame({"text": ["Name a colour."]}), {"chat": True, "tokens": "last-user", "layer": 0}
    basinscope.capture_prompts(table, smollm2, tmp_path / "s", **options)
    chat = [{"role": "user", "content": "Name a colour."}]
    expected = smollm2.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert basinscope.open(tmp_path / "s").token_ids(0) == expected
    assert "colour⟦.⟧<|im_end|>" in basinscope.info(tmp_path / "s").summary["example_last-user"]
    assert basinscope.capture_prompts(table, SMOLLM2, dry_run=True, **options).summary["tokens"] == len(expected)


def test_reference_interpolation(tmp_path, smollm2):
    table = pd.DataFrame({"text": ["The capital of France is", "The longest river in Africa is the"]})
    basinscope.capture_prompts(table, smollm2, tmp_path / "s", layer=24)
    rows = basinscope.inject_interpolate(tmp_path / "s", [(0, 1)], model=smollm2).rows
    texts = rows["text"]
    assert rows["leaked"][0] == [] and {"nile", "river"} <= set(rows["leaked"][6])
    starts = [" Paris. Paris is the largest city in France and"] * 2 + [" the capital of the country."] * 4
    starts += [" Nile River."] * 5
    assert [text[: len(start)] for text, start in zip(texts, starts, strict=True)] == starts


def test_reference_silhouette_and_detours(five_kinds):
    assert basinscope.analyze_centroids(five_kinds, by="group").summary["silhouette"] == pytest.approx(0.3369, abs=1e-4)
    pairs = [("capital-0", "capital-1"), ("capital-0", "emotion-0"), ("banking-0", "math-0")]
    actual = basinscope.analyze_detours(five_kinds, pairs).rows[["geodesic", "linear", "ratio"]]
    assert np.allclose(
        actual, [[47.843, 30.791, 1.5538], [524.29, 161.36, 3.2493], [799.55, 105.02, 7.6130]], rtol=1e-4
    )


def test_reference_basins(five_kinds):
    def compute_ari(eps):
        return adjusted_rand_score(
            five_kinds.prompts["group"], basinscope.analyze_basins(five_kinds, eps=eps).rows["basin"]
        )

    assert basinscope.analyze_basins(five_kinds, eps=0.5).summary["basins"] == 0
    assert list(map(compute_ari, [70.8, 84.7, 155])) == pytest.approx([0.70, 0.84, 0.17], abs=0.01)
    assert compute_ari(None) >= 0.75
    hdbscan = basinscope.analyze_basins(five_kinds, method="hdbscan").summary["ari_with_groups"]
    assert hdbscan == pytest.approx(0.79, abs=0.01)


@pytest.mark.parametrize(
    ("pattern", "options", "count"),
    [
        ("banking77_test.csv", {}, 3_080),
        ("banking77_train.csv", {}, 10_003),
        ("country_capital.json", {"template": "The capital of {input} is"}, 197),
        ("emotions/*.json", {}, 1_250),
        ("five_kinds.csv", {}, 205),
        ("fold_calibration.csv", {}, 16),
        ("fold_prompts.csv", {}, 81),
        ("gsm8k_test.jsonl", {"text_column": "question"}, 1_319),
        ("mt_bench.jsonl", {"text_column": "turns", "chat": True}, 80),
        ("s64_paths.csv", {"template": "From {from} to {to}"}, 64),
        ("wikipedia_sentences.txt", {}, 14_750),
    ],
)
def test_every_real_prompt_set_is_captured(tmp_path, data, smollm2, pattern, options, count):
    paths = sorted(data.glob(pattern))
    summary = basinscope.capture_prompts(paths, smollm2, tmp_path / "s", layer="embed", **options).summary
    assert summary["prompts"] == count
    assert basinscope.open(tmp_path / "s").vectors().shape == (summary["prompts"], 576)


def test_a_trained_sae_explains_new_prompts_and_its_ablation_equals_a_hook(tmp_path, smollm2):
    table = pd.read_csv(files("basinscope.studies") / "data" / "prompts.csv")
    basinscope.capture_prompts(table, smollm2, tmp_path / "s", layer="12,24")
    trained = basinscope.sae_train(tmp_path / "s", tmp_path / "sae", layer=12, features=512, steps=100)
    store, sae = basinscope.open(tmp_path / "s"), SAE.load_from_disk(tmp_path / "sae").requires_grad_(False)
    held_out = torch.tensor(store.vectors(12, rows=trained.arrays["held_out"]))
    assert 1 - (sae(held_out) - held_out).square().sum() / (held_out - held_out.mean(dim=0)).square().sum() >= 0.7

    basinscope.analyze_direction(store, "group=story", "group=fact", name="story")
    text, feature = table["text"][0], int(sae.encode(torch.tensor(store.vectors(12)[0])).argmax())
    options = {"direction": "story", "layer": 24, "features": feature, "max_new_tokens": 4, "model": smollm2}
    (row,) = basinscope.inject_ablate(store, tmp_path / "sae", text, **options).rows.itertuples()

    def zero_feature(states):
        return torch.tensor(states) - sae.encode(torch.tensor(states))[:, [feature]] * sae.W_dec[feature]

    reference, edits = ReferenceModel(SMOLLM2), [(12, slice(None), zero_feature)]  # this tokenizer adds no BOS
    assert row.score == pytest.approx(
        reference.run(store.token_ids(0), edits)[0][24][-1] @ store.direction("story", 24), rel=1e-4
    )
    assert (
        row.text == smollm2.tokenizer.decode(reference.generate_greedy(store.token_ids(0), 4, edits))
        and abs(row.change) > 0.5
    )
