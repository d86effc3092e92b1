"""Stored codes: equality with sae-lens, resuming, repair, invalidation and packing."""

import itertools
import json
import shutil
import weakref

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import zarr
from scipy.sparse import csr_matrix

import basinscope
from basinscope import DamagedStoreError, InputError
from basinscope.model import loading
from basinscope.sae import encoding, files
from basinscope.store.backends.files import DirectoryBackend
from basinscope.store.opening import open_store
from basinscope.store.schema import manifest as store_format
from tests.support.tiny_models import WIDTH
from tests.support.tiny_saes import FEATURES, save_sae


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(encoding, "_WINDOWS_PER_BLOCK", 1)
    monkeypatch.setattr(store_format, "_NUMBER_CHUNK_ROWS", 50)


def assert_codes(store, sae, layer=1, tokens=None, preprocess=lambda vectors: vectors):
    store = basinscope.open(store)
    expected = sae.encode(preprocess(torch.tensor(store.vectors(layer, tokens)))).numpy()
    actual = store.codes(layer, tokens)
    assert isinstance(actual, csr_matrix) and 0 < actual.nnz == np.count_nonzero(expected)
    assert np.allclose(actual.toarray(), expected, atol=1e-4)


def read_store_files(store):
    return {path: path.read_bytes() for path in store.rglob("*") if path.is_file() and "lock" not in path.name}


@pytest.mark.slow
@pytest.mark.parametrize("normalize", ["none", "layer_norm", "constant_norm_rescale"])
@pytest.mark.parametrize("architecture", ["standard", "topk", "jumprelu", "gated"])
def test_codes_and_fit_equal_sae_lens(store, tmp_path, architecture, normalize):
    sae = save_sae(tmp_path / "sae", architecture, normalize_activations=normalize)
    (row,) = basinscope.sae_encode(store, tmp_path / "sae").rows.to_dict("records")
    assert_codes(store, sae)
    vectors = torch.tensor(basinscope.open(store).vectors(1))
    reconstructed = sae(vectors)
    unexplained = (vectors - reconstructed).square().sum() / (vectors - vectors.mean(dim=0)).square().sum()
    assert row["explained_variance"] == pytest.approx(1 - float(unexplained), abs=1e-4)
    assert row["cosine"] == pytest.approx(float(torch.cosine_similarity(vectors, reconstructed).mean()), abs=1e-4)
    assert row["active_features"] == pytest.approx(basinscope.open(store).codes().nnz / 12)


@pytest.mark.slow
def test_inputs_are_centered_for_a_resid_pre_sae_with_centered_weights(store, tmp_path):
    metadata = {
        "hook_name": "blocks.2.hook_resid_pre",
        "model_from_pretrained_kwargs": {"center_writing_weights": True},
    }
    sae = save_sae(tmp_path / "sae", "standard", metadata=metadata)
    basinscope.sae_encode(store, tmp_path / "sae")
    assert_codes(store, sae, layer=1, preprocess=lambda vectors: vectors - vectors.mean(dim=1, keepdim=True))


@pytest.mark.slow
def test_a_release_is_loaded_with_its_scaling_and_then_works_offline(store, tmp_path, monkeypatch):
    from sae_lens.loading import pretrained_sae_loaders
    from sae_lens.saes import sae as sae_module

    sae = save_sae(tmp_path / "hub" / "one", "standard", normalize_activations="expected_average_only_in")
    with monkeypatch.context() as patch:
        (tmp_path / "hub/one/sparsity.safetensors").write_bytes(b"")
        patch.setattr(pretrained_sae_loaders, "hf_hub_download", create_mock_download(tmp_path / "hub"))
        patch.setattr(sae_module, "get_norm_scaling_factor", lambda *_: 3.0)
        basinscope.sae_encode(store, "someone/saes:one")
    assert_codes(store, sae, preprocess=lambda vectors: 3 * vectors)
    assert basinscope.sae_encode(store, "someone/saes:one").rows["prompts_encoded"].tolist() == [0]
    assert basinscope.open(store).codes(sae="one").shape == (12, FEATURES)


def create_mock_download(directory):
    def download(filename, **_):
        if "sparsity" in filename:
            raise files.EntryNotFoundError(filename)
        return str(directory / filename)

    return download


@pytest.mark.slow
def test_capture_adds_each_saes_layer_and_holds_one_set_of_weights_at_a_time(tmp_path, prompts, llama, monkeypatch):
    first = save_sae(tmp_path / "first")
    second = save_sae(tmp_path / "second", "topk", metadata={"hook_name": "model.layers.3"})
    loaded, resident_counts = [], []

    def track_loads(create):
        def load(*arguments):
            resident_counts.append(sum(weights() is not None for weights in loaded))
            loaded.append(weakref.ref(instance := create(*arguments)))
            return instance

        return load

    monkeypatch.setattr(loading, "Engine", track_loads(loading.Engine))
    monkeypatch.setattr(files.SaeFiles, "load", track_loads(files.SaeFiles.load))
    options = {"layer": 1, "tokens": ["last", "mean", "all"], "sae": [tmp_path / "first", tmp_path / "second"]}
    for _ in range(2):
        basinscope.capture_prompts(prompts, llama.name, tmp_path / "s", **options)
    assert resident_counts == [0, 0, 0]
    for tokens in "last", "all":
        assert_codes(tmp_path / "s", first, 1, tokens)
        assert_codes(tmp_path / "s", second, 3, tokens)
    with pytest.raises(InputError, match="never a mean"):
        basinscope.sae_encode(tmp_path / "s", tmp_path / "first", tokens="mean")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": WIDTH + 1}, "width 33, and these have width 32"),
        ({"metadata": {"hook_name": "blocks.9.hook_resid_post"}}, "layers 0-3"),
        ({"metadata": {"hook_name": "blocks.1.mlp.hook_post"}}, "one of the sites"),
        ({"metadata": {"hook_name": None}}, "which layer"),
        ({"metadata": {"model_name": "gpt2-small"}}, "trained on gpt2-small, not on"),
    ],
)
def test_incompatible_sae_is_rejected_before_any_work(store, tmp_path, prompts, llama, cli, settings, message):
    save_sae(tmp_path / "good")
    save_sae(tmp_path / "wrong", **settings)
    before, model = read_store_files(store), basinscope.load_model(llama.name)
    assert (
        message in cli("sae", "encode", store, "--sae", tmp_path / "good", "--sae", tmp_path / "wrong").get_error_line()
    )
    assert read_store_files(store) == before
    with pytest.raises(InputError, match=message):
        basinscope.capture_prompts(prompts, model, tmp_path / "new", sae=tmp_path / "wrong")
    assert not (tmp_path / "new").exists() and model._fingerprint is None


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("{dir}/layer3", "--append --layer 3 --tokens last"),
        ("{dir}/absent", "no SAE directory"),
        ("{dir}", "none of sae_weights.safetensors"),
        ("no-such-release:id", "not found"),
        ("gpt2-small-res-jb:blocks.8.hook_resid_prre", "'blocks.8.hook_resid_pre'"),
    ],
)
def test_missing_sae_or_layer_is_named_in_the_error(store, tmp_path, cli, name, message):
    save_sae(tmp_path / "layer3", metadata={"hook_name": "blocks.3.hook_resid_post"})
    assert message in cli("sae", "encode", store, "--sae", name.format(dir=tmp_path)).get_error_line()


@pytest.mark.slow
def test_model_aliases_match_and_allow_other_model_skips_the_check(tmp_path, prompts, checkpoint, cli):
    model = shutil.copytree(checkpoint("gpt2"), tmp_path / "gpt2")
    save_sae(tmp_path / "alias", metadata={"model_name": "gpt2-small"})
    save_sae(tmp_path / "other", seed=1, metadata={"model_name": "openai-community/gpt2-medium"})
    basinscope.capture_prompts(prompts, model, tmp_path / "s", sae=tmp_path / "alias")
    error = cli("sae", "encode", tmp_path / "s", "--sae", tmp_path / "other").get_error_line()
    assert "gpt2-medium" in error and "--allow-other-model" in error
    assert cli("sae", "encode", tmp_path / "s", "--sae", tmp_path / "other", "--allow-other-model").code == 0
    assert "Pick one with --sae" in cli("sae", "atlas", tmp_path / "s").get_error_line()
    assert cli("sae", "atlas", tmp_path / "s", "--sae", tmp_path / "other", "--json").json["summary"]["sae"] == "other"


@pytest.mark.slow
def test_another_sae_under_the_same_path_is_refused_unless_overwritten(store, tmp_path, prompts, llama):
    save_sae(tmp_path / "sae")
    basinscope.sae_encode(store, tmp_path / "sae")
    stale = basinscope.sae_atlas(store).rows
    retrained = save_sae(tmp_path / "sae", seed=1)
    save_sae(tmp_path / "second", seed=2)
    with pytest.raises(InputError, match="another SAE named 'sae'"):
        basinscope.sae_encode(store, tmp_path / "sae")
    with pytest.raises(InputError, match=r"another SAE \(sae.*not second"):
        basinscope.capture_prompts(prompts, llama, store, layer="1,2", sae=tmp_path / "second")
    basinscope.sae_encode(store, tmp_path / "sae", overwrite=True)
    assert_codes(store, retrained)
    assert len(list(store.glob("codes/*/"))) == 1 and not basinscope.sae_atlas(store).rows.equals(stale)


@pytest.mark.slow
def test_retraining_one_sae_replaces_only_its_own_codes(store, tmp_path, prompts, llama):
    other = save_sae(tmp_path / "other", seed=5)
    save_sae(tmp_path / "sae", "topk")
    basinscope.sae_encode(store, [tmp_path / "other", tmp_path / "sae"])
    rescaled = save_sae(tmp_path / "sae", "topk", rescale_acts_by_decoder_norm=True)  # the same weights
    with pytest.raises(InputError, match="their feature indices differ"):
        basinscope.inject_ablate(store, tmp_path / "sae", "Hi", direction="any")
    result = basinscope.capture_prompts(prompts, llama, store, layer="1,2", sae=tmp_path / "sae", overwrite=True)
    assert "Removed the old codes of sae at layer 1." in result.summary["notes"]
    reloaded = basinscope.open(store)
    for name, sae in ("other", other), ("sae", rescaled):
        assert np.allclose(reloaded.codes(sae=name).toarray(), sae.encode(torch.tensor(reloaded.vectors(1))), atol=1e-4)


@pytest.mark.slow
def test_outdated_codes_and_directions_are_reported_and_kept(store, tmp_path, llama, cli):
    save_sae(tmp_path / "sae")
    basinscope.sae_encode(store, tmp_path / "sae")
    basinscope.analyze_direction(store, "group=a", "group=b", name="ab")
    appended = basinscope.capture_prompts(pd.DataFrame({"id": ["x"], "text": ["x"]}), llama, store, append=True)
    for result in appended, basinscope.verify(store):
        assert [note.split()[:2] for note in result.summary["notes"]] == [["The", "codes"], ["Direction", "'ab'"]]
    assert "sae encode" in cli("pack", store, tmp_path / "a.zip").get_error_line(1)
    summary = cli("pack", store, tmp_path / "a.zip", "--allow-partial", "--json").json["summary"]
    assert summary["codes"] == [] and "'ab'" in summary["notes"][0]


@pytest.mark.slow
def test_analyses_of_all_token_codes_exclude_first_tokens(tmp_path, prompts, llama):
    save_sae(tmp_path / "sae")
    basinscope.capture_prompts(prompts, llama, tmp_path / "s", layer=1, tokens="all", sae=tmp_path / "sae")
    store = basinscope.open(tmp_path / "s")
    is_included = np.concatenate([np.arange(len(store.token_ids(row))) > 0 for row in range(12)])
    assert len(basinscope.analyze_basins(store, space="codes").rows) == is_included.sum()
    assert len(basinscope.analyze_basins(store).rows) == len(is_included)


@pytest.mark.slow
def test_resume_after_any_failed_write_keeps_committed_blocks(store, tmp_path):
    sae, write, encoded_counts = save_sae(tmp_path / "sae", "topk"), DirectoryBackend.write, []
    for write_index in itertools.count():
        copy, calls = shutil.copytree(store, tmp_path / f"copy{write_index}"), itertools.count()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                DirectoryBackend,
                "write",
                lambda *arguments, counter=calls, index=write_index: (
                    write(*arguments) if next(counter) < index else 1 / 0
                ),
            )
            try:
                basinscope.sae_encode(copy, tmp_path / "sae")
                break
            except ZeroDivisionError:
                assert basinscope.verify(copy).summary["faults"] == 0
        with pytest.raises(basinscope.BasinscopeError, match="sae encode"):
            basinscope.open(copy).codes()
        encoded_counts += basinscope.sae_encode(copy, tmp_path / "sae").rows["prompts_encoded"].tolist()
        assert_codes(copy, sae)
        assert basinscope.verify(copy).summary["ok"]
    assert encoded_counts == sorted(encoded_counts, reverse=True) and set(encoded_counts) == {12, 8, 4, 0}


@pytest.mark.slow
def test_corruption_of_any_code_file_is_detected_and_repaired(store, tmp_path, cli):
    sae = save_sae(tmp_path / "sae", "topk")
    basinscope.sae_encode(store, tmp_path / "sae")
    for path in [path for path in store.glob("codes/*/**/*") if path.is_file()]:
        path.write_bytes(path.read_bytes()[:-3])
        assert "Run sae encode again" in cli("verify", store).get_error_line(1)
        if path.name != "zarr.json":
            assert "sae encode" in cli("analyze", "basins", store, "--space", "codes").get_error_line(1)
        basinscope.sae_encode(store, tmp_path / "sae")
        assert basinscope.verify(store).summary["ok"]
    assert_codes(store, sae)


@pytest.mark.slow
def test_after_an_append_old_codes_are_not_served_and_only_new_prompts_are_encoded(store, tmp_path, llama):
    sae = save_sae(tmp_path / "sae")
    basinscope.sae_encode(store, tmp_path / "sae")
    for new_ids in "ab", "c":
        basinscope.capture_prompts(
            pd.DataFrame({"id": list(new_ids), "text": list(new_ids)}), llama, store, append=True
        )
        with pytest.raises(DamagedStoreError, match="before the store changed"):
            basinscope.open(store).codes()
        assert basinscope.sae_encode(store, tmp_path / "sae").rows["prompts_encoded"][0] == (
            2 if new_ids == "ab" else 3
        )
        assert_codes(store, sae)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".zip", ".h5"])
def test_packed_codes_are_readable_by_zarr_and_h5py(tmp_path, prompts, llama, small_windows, suffix):
    sae = save_sae(tmp_path / "sae")
    basinscope.capture_prompts(
        prompts, llama, tmp_path / "s", layer="1,2", tokens=["last", "all"], sae=tmp_path / "sae"
    )
    basinscope.pack(tmp_path / "s", archive := tmp_path / f"part{suffix}", where="group=b")
    assert basinscope.pack(tmp_path / "s", tmp_path / f"none{suffix}", layer=2).summary["codes"] == []
    assert basinscope.verify(archive).summary["ok"]
    for tokens in "last", "all":
        assert_codes(archive, sae, 1, tokens)
    root = h5py.File(archive) if suffix == ".h5" else zarr.open_group(zarr.storage.ZipStore(archive), mode="r")
    (group,) = [root["codes"][name] for name in root["codes"] if ".last." in name]
    matrix = csr_matrix(tuple(group[name][:] for name in ("data", "indices", "indptr")), tuple(group.attrs["shape"]))
    assert (matrix != basinscope.open(tmp_path / "s").codes()[4:8]).nnz == 0
    assert str(tmp_path) not in json.dumps(open_store(archive).manifest.to_document())


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".zip", ".h5"])
def test_inactive_sae_gives_empty_codes_and_a_warning(store, tmp_path, cli, suffix):
    sae = save_sae(tmp_path / "sae")
    sae.threshold.fill_(1e9)
    sae.save_model(tmp_path / "sae")
    basinscope.sae_encode(store, tmp_path / "sae")
    basinscope.pack(store, archive := store.with_suffix(suffix))
    assert basinscope.open(archive).codes().nnz == 0
    for command in ["sae", "atlas"], ["analyze", "layers", "--space", "codes"], ["analyze", "basins", "--sae", "sae"]:
        result = cli(*command, archive, "--plot", tmp_path / "figure.png")
        assert result.code == 0 and "poorly" in result.err, result.err


@pytest.mark.slow
def test_low_explained_variance_on_similar_prompts_is_not_a_poor_fit(tmp_path):
    rng = np.random.default_rng(0)
    basinscope.import_vectors(1 + 1e-3 * rng.standard_normal((30, WIDTH)), tmp_path / "s", layer=1)
    sae = save_sae(tmp_path / "sae", "topk", apply_b_dec_to_input=False)
    sae.b_dec.fill_(1.05)
    sae.W_dec.mul_(1e-3)
    sae.save_model(tmp_path / "sae")
    result = basinscope.sae_encode(tmp_path / "s", tmp_path / "sae")
    assert result.rows["explained_variance"][0] < 0 and not result.summary["notes"]
