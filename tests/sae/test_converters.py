"""SAEs in the layouts of sparsify, dictionary_learning and Gemma Scope 1, against each one's published formula."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import basinscope
from basinscope import InputError
from basinscope.sae import find_sae
from tests.support.tiny_models import WIDTH

FEATURES, K = 48, 5
_GENERATOR = torch.Generator().manual_seed(0)
ENCODER, DECODER = torch.randn(2, FEATURES, WIDTH, generator=_GENERATOR)
BIAS, GATE_BIAS, LOG_SCALE, THRESHOLD = torch.rand(4, FEATURES, generator=_GENERATOR)
CENTER = torch.randn(WIDTH, generator=_GENERATOR)
INPUTS = torch.randn(20, WIDTH, generator=_GENERATOR)

_PRODUCTS = (INPUTS - CENTER) @ ENCODER.T
RELU_CODES = (_PRODUCTS + BIAS).relu()
TOP_K_CODES = RELU_CODES * RELU_CODES.ge(RELU_CODES.topk(K).values[:, -1:])
JUMP_CODES = (INPUTS @ ENCODER.T + BIAS) * (INPUTS @ ENCODER.T + BIAS > THRESHOLD)
LINEAR_WEIGHTS = {"encoder.weight": ENCODER, "encoder.bias": BIAS, "decoder.weight": DECODER.T.contiguous()}
MATRIX_WEIGHTS = {"W_enc": ENCODER.T.contiguous(), "b_enc": BIAS, "W_dec": DECODER, "b_dec": CENTER}
_TOP_K_BUFFERS = {"b_dec": CENTER, "k": torch.tensor(K), "threshold": torch.tensor(2.0)}
_GATED_WEIGHTS = {"decoder_bias": CENTER, "r_mag": LOG_SCALE, "gate_bias": GATE_BIAS, "mag_bias": BIAS}
DICTIONARIES = {
    "AutoEncoder": (LINEAR_WEIGHTS | {"bias": CENTER}, RELU_CODES),
    "AutoEncoderTopK": (LINEAR_WEIGHTS | _TOP_K_BUFFERS, TOP_K_CODES),
    "BatchTopKSAE": (LINEAR_WEIGHTS | _TOP_K_BUFFERS, RELU_CODES * (RELU_CODES > 2)),
    "MatryoshkaBatchTopKSAE": (MATRIX_WEIGHTS | _TOP_K_BUFFERS, RELU_CODES * (RELU_CODES > 2)),
    "JumpReluAutoEncoder": (MATRIX_WEIGHTS | {"threshold": THRESHOLD}, JUMP_CODES),
    "GatedAutoEncoder": (
        {"encoder.weight": ENCODER, "decoder.weight": DECODER.T, **_GATED_WEIGHTS},
        (_PRODUCTS + GATE_BIAS > 0) * (LOG_SCALE.exp() * _PRODUCTS + BIAS).relu(),
    ),
}


def save_sparsify(directory, model_name=None, **settings):
    directory.mkdir(parents=True, exist_ok=True)
    tensors = {"encoder.weight": ENCODER, "encoder.bias": BIAS, "W_dec": DECODER, "b_dec": CENTER}
    save_file(tensors, directory / "sae.safetensors")
    config = {"activation": "topk", "expansion_factor": 32, "num_latents": FEATURES, "k": K, "d_in": WIDTH}
    (directory / "cfg.json").write_text(json.dumps(config | settings))
    if model_name:
        (directory.parent / "config.json").write_text(json.dumps({"model": model_name}))
    return directory


def save_dictionary(directory, content, buffer=None, **settings):
    trainer = {"dict_class": "AutoEncoder", "activation_dim": WIDTH, "dict_size": FEATURES, "k": K, "layer": 2}
    trainer |= {"lm_name": "owner/tiny", "submodule_name": None, **settings}
    (directory / "config.json").write_text(json.dumps({"trainer": trainer} | ({"buffer": buffer} if buffer else {})))
    torch.save(content, directory / "ae.pt")
    return directory


def save_gemma_scope(directory):
    directory.mkdir(parents=True)
    np.savez(directory / "params.npz", **MATRIX_WEIGHTS, threshold=THRESHOLD)
    return directory


def assert_encodes(directory, expected_codes, layer, site="resid"):
    files = find_sae(directory)
    assert (files.layer, files.site, files.width, files.features) == (layer, site, WIDTH, FEATURES)
    codes, metrics = files.load("cpu").encode(INPUTS.numpy())
    np.testing.assert_allclose(codes.toarray(), expected_codes, atol=1e-4)
    squared_errors = (expected_codes @ DECODER + CENTER - INPUTS).square().sum(1)
    np.testing.assert_allclose(metrics[:, 0], squared_errors, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "layer", "site"),
    [
        ("layers.2", 2, "resid"),
        ("h.3", 3, "resid"),
        ("layers.1.mlp", 1, "mlp"),
        ("h.1.attn", 1, "attn"),
        ("embed_tokens", "embed", "resid"),
    ],
)
def test_sparsify_codes(tmp_path, name, layer, site):
    assert_encodes(save_sparsify(tmp_path / name), TOP_K_CODES, layer, site)


@pytest.mark.parametrize("dict_class", DICTIONARIES)
def test_dictionary_learning_codes(tmp_path, dict_class):
    tensors, expected_codes = DICTIONARIES[dict_class]
    assert_encodes(save_dictionary(tmp_path, tensors, dict_class=dict_class), expected_codes, 2)


@pytest.mark.parametrize(
    ("parent", "site"),
    [
        ("gemma-scope-2b-pt-res", "resid"),
        ("models--google--gemma-scope-9b-it-res/snapshots/abc", "resid"),
        ("results/gemma-scope-2b-pt-mlp", "mlp"),
        ("gemma-scope-2b-pt-att", "heads"),
    ],
)
def test_gemma_scope_1_codes(tmp_path, parent, site):
    assert_encodes(save_gemma_scope(tmp_path / parent / "layer_12/width_16k/average_l0_71"), JUMP_CODES, 12, site)


@pytest.mark.slow
def test_a_store_is_encoded_only_for_the_model_that_the_sae_names(tmp_path, store, llama, cli):
    directory = save_sparsify(tmp_path / "run" / "h.2", "owner/other")
    assert "trained on owner/other" in cli("sae", "encode", store, "--sae", directory).get_error_line()
    save_sparsify(directory, llama.name)
    assert cli("sae", "encode", store, "--sae", directory).code == 0
    assert set(np.diff(basinscope.open(store).codes(2).indptr)) == {K}


def test_the_fingerprint_changes_with_k_and_not_with_the_path(tmp_path):
    first, copy, other = (find_sae(save_sparsify(tmp_path / f"{name}/h.2", k=k)) for name, k in enumerate((3, 3, 4)))
    assert first.fingerprint == copy.fingerprint != other.fingerprint


def test_a_sparsify_sae_before_a_post_norm_is_refused(tmp_path):
    files = find_sae(save_sparsify(tmp_path / "layers.1.mlp"))
    files.require_compatible(WIDTH, {"model": "google/gemma-2b"}, allow_other_model=True)
    with pytest.raises(InputError, match="before the normalization"):
        files.require_compatible(WIDTH, {"model": "google/gemma-2-2b"}, allow_other_model=True)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("my-sae", {}, "which layer"),
        ("layers.1", {"transcode": True}, "transcoders"),
        ("layers.1", {"activation": "groupmax"}, "groupmax"),
        ("layers.1", {"num_latents": 7}, "shape"),
    ],
)
def test_an_unsupported_sparsify_sae_is_refused(tmp_path, name, settings, message):
    with pytest.raises(InputError, match=message):
        find_sae(save_sparsify(tmp_path / name, **settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dict_class": "AutoEncoderNew"}, "AutoEncoderNew"),
        ({"submodule_name": "mlp_out_layer_2"}, "mlp_out_layer_2"),
        ({"buffer": {"io": "in", "ctx_len": 8}}, "io='in'"),
    ],
)
def test_a_dictionary_that_sae_lens_would_misread_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        find_sae(save_dictionary(tmp_path, DICTIONARIES["AutoEncoder"][0], **settings))


def test_pickled_objects_are_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(InputError, match="pickled Python objects"):
        find_sae(save_dictionary(tmp_path, torch.nn.Linear(2, 2)))
    directory = save_gemma_scope(tmp_path / "gemma-scope-2b-pt-res/layer_1/width_16k/a")
    np.savez(directory / "params.npz", **MATRIX_WEIGHTS, threshold=np.array([{}]))
    with pytest.raises(InputError, match="Object arrays cannot be loaded"):
        find_sae(directory)


def test_gemma_scope_1_outside_its_published_path_is_refused(tmp_path):
    with pytest.raises(InputError, match="Keep the path"):
        find_sae(save_gemma_scope(tmp_path / "sae"))
