"""Directions as GGUF control vectors, against llama.cpp itself where `llama-debug` is installed."""

import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import basinscope
from basinscope import InputError
from basinscope.store.directions import find_direction
from basinscope.store.opening import open_store
from tests.support.reference_model import compute_relative_error
from tests.support.tiny_models import BLOCKS, VOCABULARY, WIDTH

VECTORS = np.random.default_rng(0).standard_normal((BLOCKS, WIDTH), dtype=np.float32)
UNIT_VECTORS = VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)


@pytest.fixture
def direction_store(store, tmp_path):
    """Its direction `d` has a vector at every layer."""
    np.save(tmp_path / "d.npy", VECTORS)
    basinscope.direction_import(store, tmp_path / "d.npy", name="d")
    return store


def write_gguf(path, tensors, writer=None):
    writer = writer or gguf.GGUFWriter(None, "controlvector")
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_gguf_model(path, network):
    """The tiny Llama in llama.cpp's format, with a SentencePiece vocabulary of bytes."""
    config, writer = network.config, gguf.GGUFWriter(None, "llama")
    writer.add_block_count(BLOCKS)
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add_length in writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count:
        add_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(VOCABULARY - 4))])
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, BLOCKS), {}
    for name, weight in network.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent pairs, and transformers the two halves
            weight = weight.reshape(-1, 2, config.head_dim // 2, WIDTH).swapaxes(1, 2).reshape(weight.shape)
        tensors[names.get_name(name, try_suffixes=[".weight"])] = weight.numpy()
    return write_gguf(path, tensors, writer)


def compute_steered_logits(network, token_ids, layer, vector):
    with network.model.layers[layer].register_forward_hook(lambda _, __, output: output + torch.tensor(vector)):
        return network(torch.tensor(token_ids)[None]).logits[0, -1].numpy()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp's llama-debug on PATH")
@pytest.mark.parametrize("layer", range(1, BLOCKS))
def test_llama_cpp_adds_an_exported_vector_at_the_same_layer(direction_store, llama, tmp_path, layer):
    network = AutoModelForCausalLM.from_pretrained(llama.name).requires_grad_(False)
    write_gguf_model(tmp_path / "model.gguf", network)
    basinscope.direction_export(direction_store, "d", tmp_path / "d.gguf", layer=layer)
    options = "--control-vector-scaled d.gguf:30 --save-logits --threads 1 --flash-attn off -ctk f32 -ctv f32"
    command = ["llama-debug", "--model", "model.gguf", "--prompt", "Once upon", *options.split()]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=120)
    logits = np.fromfile(tmp_path / "data" / "llamacpp-model.bin", np.float32)
    token_ids = np.fromfile(tmp_path / "data" / "llamacpp-model-tokens.bin", np.int32)
    errors = [
        compute_relative_error(logits, compute_steered_logits(network, token_ids, block, 30 * UNIT_VECTORS[layer]))
        for block in range(BLOCKS)
    ]
    assert errors.pop(layer) < 1e-3 and min(errors) > 0.05


def test_export_names_each_tensor_after_its_layer_and_imports_again(direction_store, tmp_path, cli):
    summary = cli("direction", "export", direction_store, "d", tmp_path / "d.gguf", "--json").json["summary"]
    assert summary["layers"] == "1-3" and "layer 0" in summary["notes"][0]
    reader = gguf.GGUFReader(tmp_path / "d.gguf")
    assert reader.fields["general.architecture"].contents() == "controlvector"
    assert [tensor.name for tensor in reader.tensors] == ["direction.1", "direction.2", "direction.3"]
    assert tmp_path.parent.name.encode() not in (tmp_path / "d.gguf").read_bytes()
    basinscope.direction_import(direction_store, tmp_path / "d.gguf", name="copy")
    vectors = find_direction(open_store(direction_store), "copy").vectors
    np.testing.assert_allclose([vectors[layer] for layer in (1, 2, 3)], UNIT_VECTORS[1:], atol=1e-6)


@pytest.mark.parametrize(("layer", "expected_layers"), [(None, [1, 3]), ("0,2", [0, 2])])
def test_import_follows_the_tensor_names_unless_layer_is_given(store, tmp_path, layer, expected_layers):
    path = write_gguf(tmp_path / "d.gguf", {"direction.3": VECTORS[1], "direction.1": VECTORS[0]})
    basinscope.direction_import(store, path, name="d", layer=layer)
    vectors = find_direction(open_store(store), "d").vectors
    assert sorted(vectors) == expected_layers
    np.testing.assert_allclose([vectors[layer] for layer in expected_layers], VECTORS[:2], atol=1e-6)


def test_a_control_vector_of_another_model_is_refused(direction_store, tmp_path, prompts, checkpoint):
    basinscope.direction_export(direction_store, "d", tmp_path / "d.gguf")
    basinscope.capture_prompts(prompts, checkpoint("gpt2"), tmp_path / "other", layer=1)
    with pytest.raises(InputError, match="another model"):
        basinscope.direction_import(tmp_path / "other", tmp_path / "d.gguf", name="d")


@pytest.mark.parametrize("layer", [0, "0-2"])
def test_layer_0_is_not_exported(direction_store, tmp_path, layer):
    with pytest.raises(InputError, match="does not steer layer 0"):
        basinscope.direction_export(direction_store, "d", tmp_path / "d.gguf", layer=layer)
    assert not (tmp_path / "d.gguf").exists()


def test_direction_0_is_imported_with_its_numbering_stated(store, tmp_path):
    vectors = np.eye(2, WIDTH, dtype=np.float16)
    path = write_gguf(tmp_path / "d.gguf", {f"direction.{index}": vector for index, vector in enumerate(vectors)})
    summary = basinscope.direction_import(store, path, name="d").summary
    assert "block N, counted from 0" in summary["notes"][-1]
    basinscope.direction_import(store, path, name="shifted", layer="embed,0")
    for name, layers in ("d", (0, 1)), ("shifted", ("embed", 0)):
        saved = find_direction(open_store(store), name).vectors
        np.testing.assert_array_equal([saved[layer] for layer in layers], vectors)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"token_embd.weight": VECTORS}, "Use a control vector"),
        ({"direction.1": VECTORS[0].astype(np.int32)}, "I32"),
        ({f"direction.{BLOCKS}": VECTORS[0]}, f"no layer {BLOCKS}"),
        ({"direction.1": VECTORS[0, 1:]}, "has width"),
        ({}, "holds the tensors"),
    ],
)
def test_an_invalid_control_vector_is_refused(store, tmp_path, tensors, message):
    with pytest.raises(InputError, match=message):
        basinscope.direction_import(store, write_gguf(tmp_path / "d.gguf", tensors), name="d")


def test_a_corrupt_file_is_refused(store, tmp_path):
    content = write_gguf(tmp_path / "d.gguf", {"direction.1": VECTORS[0]}).read_bytes()
    array_type, value_type = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT8
    oversized_array = b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", array_type, value_type, 1 << 60)
    for corrupt in oversized_array, *(content[:size] for size in range(0, len(content), 7)):
        (tmp_path / "d.gguf").write_bytes(corrupt)
        with pytest.raises(InputError, match="not a valid GGUF"):
            basinscope.direction_import(store, tmp_path / "d.gguf", name="d")


def test_a_direction_of_heads_keeps_its_site_and_is_not_a_control_vector(store, tmp_path, prompts, llama):
    basinscope.capture_prompts(prompts, llama, heads_store := tmp_path / "heads", layer="1,2", site="heads")
    basinscope.analyze_direction(heads_store, "group=a", "group=b", name="d")
    with pytest.raises(InputError, match="steers only the residual stream"):
        basinscope.direction_export(heads_store, "d", tmp_path / "d.gguf")
    basinscope.direction_export(heads_store, "d", tmp_path / "d.safetensors")
    basinscope.direction_import(heads_store, tmp_path / "d.safetensors", name="copy")
    assert basinscope.pack(heads_store, tmp_path / "heads.zip", site="heads").summary["sites"] == ["heads"]
    original, copy = (find_direction(open_store(tmp_path / "heads.zip"), name, "heads") for name in ("d", "copy"))
    np.testing.assert_allclose(copy.get_unit_vector(2), original.get_unit_vector(2), atol=1e-6)
    with pytest.raises(InputError, match="heads"):
        basinscope.direction_import(store, tmp_path / "d.safetensors", name="d")
