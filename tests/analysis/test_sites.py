"""Analyses, probes, directions and SAEs on a site equal those on that site's vectors."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sae_lens import SAE

import basinscope
from basinscope import InputError
from basinscope.store.directions import find_direction
from basinscope.store.opening import open_store
from tests.support.tiny_saes import save_sae

HEAD_COUNT, HEAD_WIDTH = 4, 16


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list(letters), 12)) + "." for letters in ("abcde", "vwxyz") for _ in range(30)]
    return pd.DataFrame({"text": texts, "group": np.repeat(["a", "b"], 30), "random": rng.permutation(["c", "d"] * 30)})


@pytest.fixture
def site_store(tmp_path, table, llama, copy_template):
    capture = partial(basinscope.capture_prompts, table, llama, layer="1,2", site=["resid", "mlp", "heads"])
    return basinscope.open(copy_template("sites", capture, tmp_path / "s"))


def import_vectors(vectors, table, output_directory):
    basinscope.import_vectors(vectors, output_directory, prompts=table, layer=2)
    return output_directory


ANALYSES = {
    "basins": {"draws": 0},
    "centroids": {"by": "group"},
    "clusters": {"draws": 0, "tokens": "last"},
    "detours": {"by": "group", "draws": 0},
    "direction": {"toward": "group=a", "away": "group=b"},
    "layers": {"draws": 0, "shuffles": 0, "k": 2},
    "local": {"draws": 0},
    "nearest": {"id": "0"},
    "probe": {"by": "group"},
    "project": {"by": "group"},
    "voids": {"by": "group"},
}


@pytest.mark.parametrize("name", ANALYSES)
def test_analysis_of_a_site_equals_that_of_its_imported_vectors(name, site_store, table, tmp_path):
    analyze, options = getattr(basinscope, f"analyze_{name}"), {**ANALYSES[name], "layer": 2}
    imported = import_vectors(site_store.vectors(2, site="heads"), table, tmp_path / "imported")
    analyze(site_store, **options)  # this result of the residual stream must not be reused
    actual = analyze(site_store, site="heads", **options)
    pd.testing.assert_frame_equal(actual.rows, analyze(imported, **options).rows, rtol=1e-4)
    assert actual.parameters["site"] == actual.summary["site"] == "heads"


def test_compare_reads_two_sites_of_one_store(site_store):
    def compute_gram_matrix(site):
        vectors = site_store.vectors(2, site=site).astype(float)
        return (centered := vectors - vectors.mean(axis=0)) @ centered.T

    result = basinscope.analyze_compare(site_store, site_store, layer=2, site="mlp", other_site="heads", draws=0)
    first, second = compute_gram_matrix("mlp"), compute_gram_matrix("heads")
    expected = (first * second).sum() / np.linalg.norm(first) / np.linalg.norm(second)
    assert result.rows.set_index("measure")["value"]["cka"] == pytest.approx(expected, abs=0.05)
    assert "The stores were read at --site mlp and heads." in result.summary["notes"]


def test_each_head_scores_as_a_probe_of_its_own_coordinates(site_store, table, tmp_path, cli):
    output = cli("analyze", "probe", tmp_path / "s", "--by", "group", "--per-head", "--json").json
    rows = pd.DataFrame(output["rows"]).set_index(["layer", "head"])
    assert list(rows.index) == [(layer, head) for layer in (1, 2) for head in range(HEAD_COUNT)]
    heads = site_store.vectors(2, site="heads").reshape(-1, site_store.head_count, HEAD_WIDTH)
    for head in range(HEAD_COUNT):
        expected = basinscope.analyze_probe(import_vectors(heads[:, head], table, tmp_path / f"h{head}"), "group").rows
        assert rows.loc[(2, head), ["accuracy", "auc"]].tolist() == pytest.approx(
            expected.loc[0, ["accuracy", "auc"]].tolist()
        )
    best_layer, best_head = rows["accuracy"].idxmax()
    assert (output["summary"]["best_layer"], output["summary"]["best_head"]) == (best_layer, best_head)
    assert output["summary"]["top_heads"][0] == f"{best_layer}.{best_head}"


def test_head_figure_shows_each_accuracy(site_store):
    result = basinscope.analyze_probe(site_store, "random", per_head=True)
    axes = result.plot().get_axes()[0]
    np.testing.assert_allclose(axes.images[0].get_array(), result.rows["accuracy"].to_numpy().reshape(2, HEAD_COUNT))
    assert axes.patches[0].get_xy() == (result.summary["best_head"] - 0.5, result.summary["best_layer"] - 1.5)


def test_best_head_for_random_labels_is_reported_as_chance(site_store):
    result = basinscope.analyze_probe(site_store, "random", per_head=True)
    assert result.summary["accuracy"] > 0.6
    assert result.summary["notes"][-1].endswith("the probe's accuracy does not clearly beat chance.")


@pytest.mark.parametrize("options", [{"site": "mlp"}, {"name": "d"}, {"space": "codes"}])
def test_per_head_refuses_other_sites_and_names(site_store, options):
    with pytest.raises(InputError, match="`per_head` scores the raw vectors of `site` heads"):
        basinscope.analyze_probe(site_store, "group", per_head=True, **options)


def test_direction_records_its_site(site_store):
    for site in "resid", "mlp", "heads":
        basinscope.analyze_direction(site_store, "group=a", "group=b", name=site, site=site)
        vectors = site_store.vectors(2, site=site)
        difference = vectors[:30].mean(axis=0) - vectors[30:].mean(axis=0)
        np.testing.assert_allclose(site_store.direction(site, 2), difference / np.linalg.norm(difference), atol=1e-5)
        direction = find_direction(open_store(site_store), site, None)
        assert direction.site == site
        np.testing.assert_array_equal(direction.compute_calibration(open_store(site_store), 2)[0], vectors[:30])
    with pytest.raises(InputError, match="another direction named 'mlp'"):
        basinscope.analyze_direction(site_store, "group=a", "group=b", name="mlp")
    basinscope.analyze_probe(site_store, "group", site="heads", name="probe")
    assert find_direction(open_store(site_store), "probe", "heads").site == "heads"


def test_directions_are_compared_only_in_the_same_coordinates(site_store):
    for site in "resid", "mlp", "heads":
        basinscope.analyze_direction(site_store, "group=a", "group=b", name=site, site=site)
    result = basinscope.analyze_cosines(site_store, layer=2)
    assert result.rows["cosine"].tolist() == pytest.approx(
        [site_store.direction("mlp", 2) @ site_store.direction("resid", 2)]
    )
    assert "Left out direction 'heads'" in result.summary["notes"][0]
    with pytest.raises(InputError, match="can be compared only with"):
        basinscope.analyze_cosines(site_store, ["heads", "mlp"])
    with pytest.raises(InputError, match="is of `site` heads, whose coordinates are not those of resid"):
        basinscope.analyze_centroids(site_store, by="group", direction="heads", site="resid")
    scores = basinscope.analyze_centroids(site_store, by="group", direction="resid", site="mlp", layer=2).rows[
        "mean_score"
    ]
    expected = (site_store.vectors(2, site="mlp") @ site_store.direction("resid", 2)).reshape(2, 30).mean(axis=1)
    np.testing.assert_allclose(scores, expected, rtol=1e-4)


@pytest.mark.slow
def test_sae_of_the_heads_adds_its_site_to_a_capture_and_equals_sae_lens(tmp_path, table, llama):
    metadata = {"hook_name": "blocks.1.attn.hook_z"}
    sae = save_sae(tmp_path / "sae", width=HEAD_COUNT * HEAD_WIDTH, metadata=metadata, reshape_activations="hook_z")
    basinscope.capture_prompts(table, llama, tmp_path / "s", layer=2, sae=tmp_path / "sae")
    store = basinscope.open(tmp_path / "s")
    expected = sae.encode(torch.tensor(store.vectors(1, site="heads")).reshape(-1, HEAD_COUNT, HEAD_WIDTH))
    np.testing.assert_allclose(store.codes().toarray(), expected, atol=1e-4)
    assert len(basinscope.sae_atlas(store).rows) == (expected > 0).any(axis=0).sum()
    with pytest.raises(InputError, match="no codes for `site` resid, only for 'heads'"):
        store.codes(site="resid")


@pytest.mark.slow
def test_sae_trained_on_a_site_encodes_that_site(site_store, store, tmp_path):
    basinscope.sae_train(site_store, tmp_path / "sae", layer=2, site="mlp", features=64, k=4, steps=5)
    rows = basinscope.sae_encode(tmp_path / "s", tmp_path / "sae").rows
    assert rows[["layer", "site", "tokens"]].to_numpy().tolist() == [[2, "mlp", "last"]]
    sae, encoded = SAE.load_from_disk(tmp_path / "sae"), basinscope.open(tmp_path / "s")
    assert sae.cfg.metadata.hook_name == "blocks.2.hook_mlp_out"
    expected = sae.encode(torch.tensor(encoded.vectors(2, site="mlp"))).detach().numpy()
    np.testing.assert_allclose(encoded.codes(site="mlp").toarray(), expected, atol=1e-4)
    basinscope.import_vectors(expected, tmp_path / "codes", prompts=encoded.prompts[["text"]], layer=2)
    labels = [
        basinscope.analyze_clusters(source, draws=0, space="cosine", **options).rows["cluster"].tolist()
        for source, options in ((encoded, {"sae": "sae"}), (tmp_path / "codes", {}))
    ]
    assert labels[0] == labels[1]
    with pytest.raises(InputError, match="Add it with capture `append` `site` mlp"):
        basinscope.sae_encode(store, tmp_path / "sae")


def test_sae_refuses_every_mean(tmp_path, table, llama):
    save_sae(tmp_path / "sae")
    basinscope.capture_prompts(table, llama, tmp_path / "s", layer=1, tokens=["span:text", "span-end:text"])
    assert basinscope.sae_encode(tmp_path / "s", tmp_path / "sae").rows["tokens"].tolist() == ["span-end:text"]
    with pytest.raises(InputError, match="never a mean"):
        basinscope.sae_encode(tmp_path / "s", tmp_path / "sae", tokens="span:text")
    with pytest.raises(InputError, match="never a mean"):
        basinscope.sae_train(tmp_path / "s", tmp_path / "other", tokens="span:text")
