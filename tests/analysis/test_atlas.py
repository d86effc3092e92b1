"""The atlas's contexts against sae-lens on plain hooks, and its AUC against scikit-learn."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csc_array
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM, AutoTokenizer

import basinscope
from basinscope.analysis.features import featured, maxima
from basinscope.analysis.features.separation import find_best_separation
from basinscope.store.opening import open_store
from tests.support.tiny_saes import FEATURES, save_sae

PROMPT_COUNT = 48


@pytest.fixture(scope="module")
def encoded(tmp_path_factory, llama, checkpoint):
    """A store, its prompts, and for each prompt the tokenizer's character offsets and sae-lens's codes."""
    directory, rng = tmp_path_factory.mktemp("atlas"), np.random.default_rng(0)
    alphabets = ["abc é", "cde 😀", "efg\n"]
    texts = ["".join(rng.choice(list(alphabets[n % 3]), rng.integers(3, 40))) + "." for n in range(PROMPT_COUNT)]
    table = pd.DataFrame({"text": [f"x{text}" for text in texts], "kind": list("pqr") * (PROMPT_COUNT // 3)})
    table.loc[:4, "kind"] = ""
    sae = save_sae(directory / "sae", "topk")
    basinscope.capture_prompts(table, llama, directory / "s", layer=1, tokens=["last", "all"], sae=directory / "sae")
    path, states = checkpoint("llama"), []
    model, tokenizer = AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    encodings = [tokenizer(text, return_offsets_mapping=True) for text in table["text"]]
    with torch.no_grad(), model.model.layers[1].register_forward_hook(lambda *call: states.append(call[2][0])):
        for encoding in encodings:
            model(torch.tensor([encoding["input_ids"]]))
    offsets = [encoding["offset_mapping"] for encoding in encodings]
    return directory / "s", table, offsets, [sae.encode(values).numpy() for values in states]


@pytest.mark.parametrize("tokens", ["all", "last"])
def test_contexts_and_auc_match_sae_lens(encoded, monkeypatch, tokens):
    store, table, offsets, codes = encoded
    monkeypatch.setattr(maxima, "_BLOCK_ENTRIES", 100)
    rows = basinscope.sae_atlas(store, tokens=tokens, by="kind").rows
    peaks = np.array([values[1 if tokens == "all" else -1 :].max(axis=0) for values in codes])
    assert sorted(rows["feature"]) == np.flatnonzero(peaks.any(axis=0)).tolist()
    assert rows["auc"].is_monotonic_decreasing and rows["auc"][0] > 0.6
    kinds = table["kind"][5:]
    for row in rows.itertuples():
        expected_values, marked_tokens = np.sort(peaks[:, row.feature])[::-1], []
        assert len(row.contexts) == min(3, np.count_nonzero(expected_values))
        for point_id, context, text, value in zip(row.top_ids, row.contexts, row.top_prompts, expected_values):  # noqa: B905
            prompt, position = map(int, point_id.split(":")) if tokens == "all" else (int(point_id), -1)
            assert codes[prompt][position, row.feature] == pytest.approx(value, abs=1e-4)
            (start, end), (before, _, remainder) = offsets[prompt][position], context.strip("…").partition("«")
            token, _, after = remainder.partition("»")
            assert text == table["text"][prompt] and token == text[start:end]
            assert text[:start].endswith(before) and text[end:].startswith(after)
            marked_tokens.append(token)
        if row.frequency * PROMPT_COUNT <= 3:
            assert set(row.top_tokens) == set(marked_tokens)
    for row in rows.iloc[::9].itertuples():
        aucs = {kind: roc_auc_score(kinds == kind, peaks[5:, row.feature].round(4)) for kind in "pqr"}
        assert row.auc == pytest.approx(max(aucs.values()), abs=0.01)
        assert aucs.get(row.separates, 0.5) == pytest.approx(row.auc, abs=0.01)


def test_examples_have_the_activation_of_each_token(encoded, cli):
    store, table, offsets, codes = encoded
    peaks = np.array([values[1:].max(axis=0) for values in codes])
    counts = np.count_nonzero(peaks, axis=0)
    frequent, rare, inactive = (int(index) for index in (counts.argmax(), (counts == 1).argmax(), counts.argmin()))
    arguments = ["sae", "atlas", store, "--tokens", "all", "--by", "kind"]
    arguments += [word for feature in (rare, inactive, frequent, rare) for word in ("--feature", feature)]
    result = cli(*arguments, "--json").json
    assert [row["feature"] for row in result["rows"]] == result["summary"]["featured"] == [rare, frequent]
    assert any(f"no row: '{inactive}'." in note for note in result["summary"]["notes"])
    for row in result["rows"]:
        values = peaks[:, row["feature"]]
        expected = pd.Series(values > 0)[5:].groupby(table["kind"]).mean().to_dict()
        assert row["group_frequencies"] == pytest.approx(expected)
        for example in row["examples"]:
            prompt, start, count = int(example["id"]), example["start"], len(example["tokens"])
            expected = [None, *codes[prompt][1:, row["feature"]]][start : start + count]
            assert example["activations"] == pytest.approx(expected, abs=1e-4)
            assert example["activations"][example["position"] - start] == pytest.approx(values[prompt], abs=1e-4)
            ends = [0, *(end for _, end in offsets[prompt])]
            assert "".join(example["tokens"]) == table["text"][prompt][ends[start] : ends[start + count]]
            if example["quantile"]:
                low, high = np.quantile(values[values > 0], example["quantile"] + np.array([-0.06, 0.06]))
                assert low - 1e-4 <= example["activation"] <= high + 1e-4
    assert [example["quantile"] for example in result["rows"][1]["examples"]][9:] == [
        None,
        *np.repeat([0.75, 0.5, 0.25], 2),
    ]
    assert result["rows"][0]["contexts"][0].count("«") == 1 and "«" in cli(*arguments).out
    assert f"from 0 to {FEATURES - 1}" in cli(*arguments, "--feature", FEATURES).get_error_line()


@pytest.mark.parametrize("seed", range(5))
def test_auc_with_ties_and_unlabeled_prompts_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(1, 4, (40, 12)) * (rng.random((40, 12)) < np.linspace(0.05, 1, 12))
    labels = np.append(rng.integers(-1, 3, 39), 3)  # group 3 is too small to test
    order = np.argsort(-values, axis=0).T
    is_active = np.take_along_axis(values.T, order, axis=1) > 0
    data, starts = -np.sort(-values.T)[is_active], np.append(0, is_active.sum(axis=1).cumsum())
    groups, aucs = find_best_separation(csc_array((data.astype(float), order[is_active], starts), (40, 12)), labels, 4)
    kept = labels >= 0
    expected = np.array([[roc_auc_score(labels[kept] == g, column[kept]) for g in range(3)] for column in values.T])
    assert aucs == pytest.approx(expected.max(axis=1).clip(0.5))
    assert np.c_[expected, np.full(12, 0.5)][np.arange(12), groups] == pytest.approx(aucs)


def test_featured_features_cover_every_group_and_belong_to_one_sae(encoded, monkeypatch):
    monkeypatch.setattr(featured, "MAX_FEATURED", 6)
    result = basinscope.sae_atlas(encoded[0], tokens="all", by="kind", top=1)
    assert set(result.summary["featured"]) == set(result.rows.groupby("separates").head(2)["feature"])
    store = open_store(encoded[0])
    listed = featured.list_featured_features(store, store.manifest.codes[0].fingerprint)
    assert set(result.summary["featured"]) <= set(listed) and not featured.list_featured_features(store, "0" * 64)


def test_atlas_of_imported_vectors_and_of_an_sae_that_is_never_active(tmp_path, cli):
    table = pd.DataFrame({"text": ["x" * 300] * 12, "group": ["a", "b"] * 6})
    basinscope.import_vectors(
        np.random.default_rng(0).standard_normal((12, 32)), tmp_path / "s", prompts=table, layer=1
    )
    sae = save_sae(tmp_path / "sae", "standard")
    basinscope.sae_encode(tmp_path / "s", tmp_path / "sae")
    (row,) = json.loads(basinscope.sae_atlas(tmp_path / "s", features=0, top=1).to_json())["rows"]
    assert row["contexts"] == row["examples"][0]["tokens"] == ["x" * 200 + "…"] and row["top_tokens"] == []
    sae.b_enc.fill_(-100)
    sae.save_model(tmp_path / "sae")
    basinscope.sae_encode(tmp_path / "s", tmp_path / "sae", overwrite=True)
    assert "features_that_fire: 0" in cli("sae", "atlas", tmp_path / "s", "--plot", tmp_path / "figure.png").out


def test_a_column_without_labels_is_refused(encoded):
    with pytest.raises(basinscope.InputError, match="No selected prompt has a label in column 'kind'"):
        basinscope.sae_atlas(encoded[0], tokens="last", by="kind", where=[f"id={n}" for n in range(5)])
