"""What Gemma 3 27B needs, on tiny models: its layout, offloading, running out of memory and a gated download."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from sae_lens import SAE
from sae_lens.loading import pretrained_sae_loaders
from safetensors.torch import load_file, save_file

import basinscope
from basinscope import BasinscopeError, InputError
from basinscope.model import checkpoint as checkpoint_module
from basinscope.model import devices, loading
from basinscope.model.edits import AddEdit
from basinscope.model.requests import Request
from basinscope.sae import files as files_module
from tests.support.hooks import create_feature_edit
from tests.support.processes import run_without_modules
from tests.support.reference_model import ReferenceModel, compute_relative_error
from tests.support.requests import LAYERS, assert_matches_reference, create_tokens, create_vector
from tests.support.tiny_models import BLOCKS, WIDTH, save_multimodal_gemma
from tests.support.tiny_saes import FEATURES, save_as_gemma_scope, save_sae


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_multimodal_gemma(tmp_path_factory.mktemp("hub") / "gemma-3-27b-it")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_multimodal_gemma_supports_capture_encode_atlas_and_ablate(tmp_path, gemma, prompts, cli, dtype):
    saes, sae_directories = {}, {}
    for layer in 1, 2:
        saes[layer] = save_sae(tmp_path / "scratch", seed=layer, apply_b_dec_to_input=False)
        directory = tmp_path / "resid_post" / f"layer_{layer}_width_262k_l0_small"
        sae_directories[layer] = save_as_gemma_scope(saes[layer], directory, "gemma-v3-27b-it", layer)
    prompts.to_csv(tmp_path / "p.csv", index=False)
    store_path, dtype_arguments = tmp_path / "s", ["--dtype", dtype, "--json"]
    captured = cli(
        "capture",
        tmp_path / "p.csv",
        "--model",
        gemma,
        "--out",
        store_path,
        "--sae",
        sae_directories[1],
        *dtype_arguments,
    ).json
    assert captured["summary"]["plan"] == "tree"
    assert cli("sae", "encode", store_path, "--sae", sae_directories[2]).code == 0
    store, reference, tolerance = (
        basinscope.open(store_path),
        ReferenceModel(gemma),
        1e-4 if dtype == "float32" else 0.05,
    )
    expected = [reference.compute_states(store.token_ids(row)) for row in range(12)]
    for layer, sae in saes.items():
        assert compute_relative_error(store.vectors(layer), [states[layer][-1] for states in expected]) < tolerance
        assert np.allclose(store.codes(layer).toarray(), sae.encode(torch.tensor(store.vectors(layer))), atol=1e-4)

    atlas = run_without_modules(
        ["torch", "transformers", "sae_lens"], "sae", "atlas", store_path, "--layer", 1, "--json"
    )
    feature = json.loads(atlas.stdout)["rows"][0]["feature"]
    assert cli("analyze", "direction", store_path, "--name", "ab", "--toward", "group=a", "--away", "group=b").code == 0
    command = [
        "inject",
        "ablate",
        store_path,
        "--sae",
        sae_directories[1],
        "--feature",
        feature,
        "--value",
        0,
        "--direction",
        "ab",
    ]
    (row,) = cli(*command, "--layer", 3, "--prompt", prompts["text"][0], *dtype_arguments).json["rows"]
    state = reference.run(store.token_ids(0), create_feature_edit(saes[1], [feature], 0))[0][3][-1]
    assert abs(row["score"] - state @ store.direction("ab", 3)) < tolerance * np.linalg.norm(state)


@pytest.mark.slow
def test_a_gemma_scope_release_is_read_as_sae_lens_reads_it(tmp_path, monkeypatch):
    release, name = "gemma-scope-2-27b-it-res", "layer_40_width_262k_l0_medium"
    save_as_gemma_scope(save_sae(tmp_path / "scratch"), tmp_path / "resid_post" / name, "gemma-v3-27b-it", 40)

    def download(repo_id, filename, subfolder="", **_):
        assert repo_id == "google/gemma-scope-2-27b-it"
        return str(tmp_path / subfolder / filename)

    monkeypatch.setattr(files_module, "hf_hub_download", download)
    monkeypatch.setattr(pretrained_sae_loaders, "hf_hub_download", download)
    monkeypatch.setattr(
        pretrained_sae_loaders, "get_safetensors_tensor_shapes", lambda *_: {"w_enc": [WIDTH, FEATURES]}
    )
    vectors = 3 * np.random.default_rng(0).standard_normal((9, WIDTH), dtype=np.float32)
    basinscope.import_vectors(vectors, tmp_path / "s", layer=40)
    (row,) = basinscope.sae_encode(tmp_path / "s", f"{release}:{name}").rows.to_dict("records")
    expected = SAE.from_pretrained(release, name).encode(torch.tensor(vectors)).detach()
    assert expected.any() and np.allclose(basinscope.open(tmp_path / "s").codes(40).toarray(), expected, atol=1e-5)
    assert row["neuronpedia_id"] == "gemma-3-27b-it/40-gemmascope-2-res-262k"
    files = files_module.SaeFiles(f"{release}:{name}")
    files.require_compatible(WIDTH, {"model": "google/gemma-3-27b-it"}, allow_other_model=False)
    with pytest.raises(InputError, match="not on google/gemma-3-27b-pt"):
        files.require_compatible(WIDTH, {"model": "google/gemma-3-27b-pt"}, allow_other_model=False)


def test_a_multimodal_checkpoint_with_missing_weights_is_an_error(tmp_path, prompts):
    weights = load_file(file := save_multimodal_gemma(tmp_path / "model") / "model.safetensors")
    save_file({name: value.clone() for name, value in weights.items() if "1.mlp.gate" not in name}, file)
    with pytest.raises(InputError, match="would stay random"):
        basinscope.capture_prompts(prompts, tmp_path / "model", tmp_path / "s")


def test_offloaded_weights_give_the_same_numbers(llama, monkeypatch):
    device_map = {f"model.{name}": "cpu" for name in ("norm", "rotary_emb", "layers.0", "layers.3")}
    device_map |= dict.fromkeys(("model.embed_tokens", "model.layers.1", "model.layers.2", "lm_head"), "disk")
    monkeypatch.setattr(loading, "choose_device_map", lambda *_: device_map)
    engine = basinscope.load_model(llama.name).engine
    assert engine.adapter.offloaded and engine.executor.name == "tree"
    assert next(engine.adapter.blocks[1].parameters()).is_meta
    requests = [
        Request(create_tokens(9), edits, LAYERS, logits=True, max_new_tokens=4)
        for edits in ([], [AddEdit(1, create_vector(0))])
    ]
    assert_matches_reference(engine, ReferenceModel(llama.name), requests)


def test_weights_are_sharded_only_if_they_exceed_one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80e9, 81e9))
    assert [devices.choose_device_map("cuda", size) for size in (55e9, 110e9)] == ["cuda", "auto"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_batch_size_is_reduced_after_out_of_memory(checkpoint, family):
    engine, failures = basinscope.load_model(checkpoint(family)).engine, []

    def raise_if_batch_too_large(_, args):
        if args[0].shape[:2].numel() > 60:
            failures.append(True)
            raise torch.OutOfMemoryError("CUDA out of memory.")

    engine.adapter.blocks[BLOCKS - 1].register_forward_pre_hook(raise_if_batch_too_large)
    requests = [Request(create_tokens(20, seed), layers=LAYERS, max_new_tokens=2) for seed in range(32)]
    assert_matches_reference(engine, ReferenceModel(checkpoint(family)), requests)
    assert len(failures) == 4  # of 32, 16, 8 and 4 prompts, once each
    with pytest.raises(BasinscopeError, match="out of memory on a single prompt"):
        engine.run([Request(create_tokens(61), layers=LAYERS)])


def test_gated_model_error_explains_how_to_get_access(tmp_path, cli, monkeypatch):
    def raise_gated_error(*_, **__):
        raise GatedRepoError("401 Client Error.", response=SimpleNamespace(status_code=401, headers={}, request=None))

    monkeypatch.setattr(checkpoint_module, "hf_hub_download", raise_gated_error)
    (tmp_path / "p.txt").write_text("hello")
    message = cli(
        "capture", tmp_path / "p.txt", "--model", "google/gemma-3-27b-it", "--out", tmp_path / "s"
    ).get_error_line()
    assert "gated" in message and "HF_TOKEN" in message
