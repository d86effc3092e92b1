"""Attention sinks in every fit, and statistics of prompts from the vectors of all their tokens."""

import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file, save_file

import basinscope
from basinscope.store.opening import open_store
from tests.support.tiny_saes import save_sae


@pytest.fixture(scope="module")
def sink_model(checkpoint, tmp_path_factory):
    """The states of BOS and of "." have huge norms."""
    directory = shutil.copytree(checkpoint("llama"), tmp_path_factory.mktemp("sink") / "llama")
    original, weights = basinscope.load_model(directory), load_file(directory / "model.safetensors")
    sink_ids = [original.tokenizer.bos_token_id, *original.tokenize_continuation(".")]
    embedding = weights["model.embed_tokens.weight"].clone()
    embedding[sink_ids] *= 1e4
    (directory / "model.safetensors").unlink()
    save_file({**weights, "model.embed_tokens.weight": embedding}, directory / "model.safetensors")
    return basinscope.load_model(directory)


def create_words(count):
    return ["".join(letters) for letters in np.random.default_rng(0).choice(list("abcdefghijklmnop"), (count, 6))]


def capture_codes(directory, prompts, model, tokens, sae):
    basinscope.capture_prompts(pd.DataFrame(prompts), model, directory, layer=1, tokens=tokens, sae=sae)
    return basinscope.open(directory)


def test_frequent_large_norms_are_outliers_only_at_the_first_token(tmp_path, sink_model):
    words = create_words(90)
    texts = [*"abcdefghij", *(f"{word}.a" for word in words[:15]), *words[15:]]
    basinscope.capture_prompts(pd.DataFrame({"text": texts}), sink_model, tmp_path / "s", layer=1, tokens="-2")
    norms = np.linalg.norm(basinscope.open(tmp_path / "s").vectors(), axis=1)
    assert (norms > 10 * np.median(norms)).tolist() == [True] * 25 + [False] * 75
    assert basinscope.analyze_project(tmp_path / "s").summary["outliers"] == list(map(str, range(10)))


def test_a_fifth_of_the_rows_is_no_outlier():
    points = np.random.default_rng(0).normal(size=(200, 8))
    points[:38, 0] += 100
    assert "outliers" not in basinscope.analyze_project(points).summary


def test_fit_of_an_sae_excludes_outliers(tmp_path, sink_model):
    save_sae(tmp_path / "sae")
    fits = []
    for name, texts in ("clean", create_words(30)), ("all", [*create_words(30), "a"]):
        store = capture_codes(tmp_path / name, {"text": texts}, sink_model, "-2", tmp_path / "sae")
        fits.append(open_store(store).manifest.codes[0].fit.model_dump())
    assert fits[1] == pytest.approx(fits[0], rel=1e-3)

    reader = open_store(tmp_path / "all")
    reader.manifest.codes[0].fit.relative_error = 99.0
    reader.container.write_manifest(reader.manifest.to_document())
    row = basinscope.sae_encode(tmp_path / "all", tmp_path / "sae").rows.iloc[0]
    assert (row["prompts_encoded"], row["relative_error"]) == (0, pytest.approx(fits[1]["relative_error"]))


def test_training_excludes_an_outlier_token_and_keeps_its_prompt(tmp_path, sink_model):
    texts = [f"{word}." for word in create_words(40)]
    basinscope.capture_prompts(pd.DataFrame({"text": texts}), sink_model, tmp_path / "s", layer=1, tokens="all")
    summary = basinscope.sae_train(tmp_path / "s", tmp_path / "sae", tokens="all", features=32, k=4, steps=2).summary
    assert (summary["vectors"], summary["outliers"]) == (36 * 6, [f"{row}:7" for row in range(40)])


def test_atlas_of_all_tokens_uses_the_maximum_of_each_prompt(tmp_path, llama):
    labels = np.arange(60) % 2
    prompts = {
        "text": ["xy"[label] + word for label, word in zip(labels, create_words(60), strict=True)],
        "label": labels,
    }
    save_sae(tmp_path / "sae", "topk")
    store = capture_codes(tmp_path / "s", prompts, llama, "all", tmp_path / "sae")
    token_codes = store.codes().toarray().reshape(60, 8, -1)[:, 1:]
    maxima = token_codes.max(axis=1)

    result = basinscope.sae_atlas(store, by="label", top=2)
    rows = result.rows.set_index("feature")
    assert (result.summary["prompts"], result.summary["points"]) == (60, 420)
    np.testing.assert_allclose(rows["frequency"], (maxima > 0).mean(axis=0)[rows.index])
    np.testing.assert_allclose(rows["mean"], maxima.mean(axis=0)[rows.index], rtol=1e-5)
    for feature, ids in rows["top_ids"].items():
        prompt_rows, positions = np.array([point_id.split(":") for point_id in ids], dtype=int).T
        assert token_codes[prompt_rows, positions - 1, feature].tolist() == sorted(maxima[:, feature])[::-1][: len(ids)]

    frequencies = pd.DataFrame(maxima > 0).groupby(labels).mean()
    markers = set(np.flatnonzero(frequencies.loc[1] - frequencies.loc[0] > 0.7))
    assert markers and all(rows["marks_groups"][feature] == ["1"] for feature in markers)
    axes = result.plot().axes[1]
    drawn_features = [int(label.get_text()) for label in axes.get_yticklabels()]
    np.testing.assert_allclose(axes.images[0].get_array(), frequencies[drawn_features].T)

    assert basinscope.analyze_probe(store, "label").rows["prompts"].tolist() == [60]
    assert basinscope.analyze_direction(store, "label=1", "label=0").summary["toward_prompts"] == 30
