"""Analyses in code space, the atlas, and training."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from sae_lens import SAE
from scipy.sparse import issparse
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_score

import basinscope
from basinscope import InputError
from basinscope.analysis import layer_scan
from basinscope.analysis.algorithms.projection import compute_principal_coordinates
from basinscope.analysis.data.pipeline import load_dataset
from basinscope.analysis.data.selection import Selection
from tests.support.figures import assert_figure_shows
from tests.support.tiny_saes import FEATURES, save_as_gemma_scope, save_sae

GROUPS = np.repeat(list("abc"), 40)


@pytest.fixture
def expected_codes():
    """Feature 0 is always active, features 1 to 3 each in one group, and the others with probability 0.02."""
    rng = np.random.default_rng(0)
    codes = rng.random((120, FEATURES)) * (rng.random((120, FEATURES)) < 0.02)
    codes[:, :4] = (20 + rng.random((120, 4))) * np.c_[np.ones(120), GROUPS[:, None] == list("abc")]
    return codes.astype(np.float32)


@pytest.fixture
def encoded_store(tmp_path, expected_codes):
    """A store whose vectors are the expected codes, and whose SAE copies them to every tenth of its features."""
    table = pd.DataFrame({"text": [f"prompt {n}" for n in range(120)], "group": GROUPS})
    basinscope.import_vectors(expected_codes, tmp_path / "s", prompts=table, layer=1)
    metadata = {"neuronpedia_id": "tiny/1-res"}
    sae = save_sae(tmp_path / "sae", "standard", width=FEATURES, d_sae=10 * FEATURES, metadata=metadata)
    for weight in sae.parameters():
        weight.zero_()
    sae.W_enc[:, ::10] = sae.W_dec[::10] = torch.eye(FEATURES)
    sae.save_model(tmp_path / "sae")
    basinscope.sae_encode(tmp_path / "s", tmp_path / "sae")
    return basinscope.open(tmp_path / "s")


def test_clusters_of_codes_score_another_store_with_the_same_sae(encoded_store, expected_codes, tmp_path):
    labels = basinscope.analyze_clusters(encoded_store, space="codes", draws=0).rows["cluster"]
    assert labels.groupby(GROUPS).nunique().tolist() == [1] * 3 and labels.nunique() == 3
    rows = np.arange(100, 50, -1)  # no prompt of group a, so fewer features are active than in the fit
    basinscope.import_vectors(expected_codes[rows], new_store := tmp_path / "new", layer=1)
    options = {"using": "cluster", "from_store": encoded_store}
    with pytest.raises(InputError, match=r"no SAE codes\. Add them with sae encode"):
        basinscope.analyze_score(new_store, **options)
    save_sae(tmp_path / "other", width=FEATURES)
    basinscope.sae_encode(new_store, tmp_path / "other")
    with pytest.raises(InputError, match="no codes of SAE"):
        basinscope.analyze_score(new_store, **options)
    basinscope.sae_encode(new_store, tmp_path / "sae")
    scores = basinscope.analyze_score(new_store, **options).rows
    expected_scores = basinscope.analyze_score(encoded_store, "cluster").rows["score"][rows]
    assert scores["label"].tolist() == labels[rows].tolist()
    assert scores["score"].tolist() == pytest.approx(expected_scores.tolist()) and scores["score"].nunique() > 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("basins", {}),
        ("basins", {"eps": 1.8, "where": "group=a"}),
        ("centroids", {}),
        ("centroids", {"by": "group"}),
        ("detours", {"draws": 0}),
        ("local", {}),
        ("voids", {}),
        ("direction", {"toward": "group=a", "away": "group=c"}),
    ],
)
def test_sparse_and_dense_inputs_give_equal_results(encoded_store, method, options):
    assert issparse(load_dataset(encoded_store, Selection(None, space="codes")).vectors)
    analyze = getattr(basinscope, f"analyze_{method}")
    sparse, dense = analyze(encoded_store, space="codes", **options), analyze(encoded_store, **options)
    pd.testing.assert_frame_equal(sparse.rows, dense.rows, rtol=1e-5)
    assert sparse.summary["sae"] == "sae"
    assert_figure_shows(sparse)
    if method == "centroids":
        assert np.allclose(sparse.arrays["centroids"], dense.arrays["centroids"][:, sparse.arrays["features"] // 10])


@pytest.mark.parametrize("max_rotated_points", [0, 3_000])
def test_layer_scan_of_codes_omits_p_null_with_a_note(encoded_store, expected_codes, monkeypatch, max_rotated_points):
    monkeypatch.setattr(layer_scan, "_MAX_ROTATED_POINTS", max_rotated_points)
    result = basinscope.analyze_layers(encoded_store, space="codes")
    (row,) = result.rows.to_dict("records")
    assert row["k"] == 3 and row["silhouette"] == pytest.approx(silhouette_score(expected_codes, GROUPS), abs=1e-5)
    assert row["active_features"] == pytest.approx(np.count_nonzero(expected_codes) / 120)
    assert np.isnan(row["p_null"]) and "no p_null" in result.summary["notes"][0]


def test_principal_coordinates_of_sparse_codes(encoded_store, expected_codes):
    sparse = load_dataset(encoded_store, Selection(None, space="codes")).vectors
    for count in 2, None:
        assert np.allclose(
            abs(compute_principal_coordinates(sparse, count)[:, :2]),
            abs(PCA(2).fit_transform(expected_codes)),
            atol=1e-3,
        )


@pytest.mark.slow
def test_codes_of_262_144_features_stay_sparse(tmp_path):
    basinscope.import_vectors(np.random.default_rng(0).standard_normal((400, 8)), tmp_path / "s", layer=1)
    save_sae(tmp_path / "sae", "topk", width=8, d_sae=262_144, k=20)
    basinscope.sae_encode(tmp_path / "s", tmp_path / "sae")
    tracemalloc.start()
    for analyze in basinscope.analyze_layers, basinscope.analyze_centroids, basinscope.analyze_detours:
        assert len(analyze(tmp_path / "s", space="codes").rows)
    assert len(basinscope.sae_atlas(tmp_path / "s").rows) > 100
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150e6  # dense float32 codes alone would take 420 MB


def test_atlas_frequencies_and_markers(encoded_store, expected_codes):
    result = basinscope.sae_atlas(encoded_store)
    rows, is_active = result.rows.set_index("feature").sort_index(), expected_codes.any(axis=0)
    assert rows.index.tolist() == (10 * np.flatnonzero(is_active)).tolist()
    assert np.allclose(rows["frequency"], (expected_codes > 0).mean(axis=0)[is_active])
    assert np.allclose(rows["mean"], expected_codes.mean(axis=0)[is_active])
    assert rows["top_prompts"][20] == [f"prompt {row}" for row in np.argsort(-expected_codes[:, 2])[:3]]
    assert result.summary["universal"] == [0] and rows["universal_in"][0] == ["a", "b", "c"]
    assert {feature: marks for feature, marks in rows["marks_groups"].items() if marks} == {
        10: ["a"],
        20: ["b"],
        30: ["c"],
    }
    assert {feature: marks for feature, marks in rows["marks_basins"].items() if marks} == {10: [0], 20: [1], 30: [2]}
    assert rows["link"][30] == "https://neuronpedia.org/tiny/1-res/30"
    assert not any("poorly" in note for note in result.summary["notes"])
    assert_figure_shows(result)


@pytest.mark.slow
def test_random_small_groups_have_no_markers(tmp_path):
    table = pd.DataFrame({"group": np.arange(60) % 20})
    basinscope.import_vectors(
        np.random.default_rng(0).standard_normal((60, 32)), tmp_path / "s", prompts=table, layer=1
    )
    save_sae(tmp_path / "sae", "topk", k=30)
    basinscope.sae_encode(tmp_path / "s", tmp_path / "sae")
    assert not any(basinscope.sae_atlas(tmp_path / "s").rows["marks_groups"])


@pytest.mark.slow
def test_a_trained_sae_loads_in_sae_lens_and_explains_held_out_vectors(tmp_path):
    rng = np.random.default_rng(0)
    mixtures = rng.random((3_000, 40)) * (rng.random((3_000, 40)) < 0.06)
    vectors = (500 + 30 * mixtures @ rng.standard_normal((40, 24))).astype(np.float32)
    basinscope.import_vectors(vectors, tmp_path / "s", layer=5)
    result = basinscope.sae_train(tmp_path / "s", tmp_path / "sae", k=4, steps=200)
    sae, held_out = SAE.load_from_disk(tmp_path / "sae"), torch.tensor(vectors[result.arrays["held_out"]])
    explained = 1 - (sae(held_out) - held_out).square().sum() / (held_out - held_out.mean(dim=0)).square().sum()
    assert len(held_out) == 300 and result.summary["explained_variance"] == pytest.approx(explained.item(), abs=1e-3)
    assert explained > 0.85 and sae.cfg.metadata.hook_name == "blocks.5.hook_resid_post"
    with pytest.raises(InputError, match="`overwrite`"):
        basinscope.sae_train(tmp_path / "s", tmp_path / "sae")
    gemma = save_as_gemma_scope(save_sae(tmp_path / "scratch"), tmp_path / "gemma", "any", 5)
    with pytest.raises(InputError, match="never overwritten"):
        basinscope.sae_train(tmp_path / "s", gemma, overwrite=True)
    repeated = basinscope.sae_train(tmp_path / "s", tmp_path / "sae", k=4, steps=200, overwrite=True)
    assert repeated.rows.equals(result.rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--where", "id=3"], "at least 20"), (["--features", 8], "at least 32"), (["--layer", "all"], "one layer")],
)
def test_training_rejects_invalid_options(clusters, tmp_path, cli, options, message):
    assert message in cli("sae", "train", clusters, "--out", tmp_path / "sae", *options).get_error_line()
    assert not (tmp_path / "sae").exists()


@pytest.mark.parametrize("space", ["standardized", "cosine", "whitened"])
def test_transforms_apply_to_codes(encoded_store, space):
    result = basinscope.analyze_layers(encoded_store, sae="sae", space=space, shuffles=0)
    assert result.parameters["sae"] == "sae" and result.rows["group_accuracy"][0] > 0.9


def test_clusters_of_codes_are_tested_on_the_stored_vectors(encoded_store):
    of_codes, of_vectors = (basinscope.analyze_clusters(encoded_store, sae=sae, draws=3) for sae in ("sae", None))
    assert of_codes.summary["ari_with_groups"] == 1
    assert of_codes.summary["modularity"] == of_vectors.summary["modularity"]
