"""The dtype and the tokenizer that a checkpoint gets, against those that transformers chooses."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import basinscope
from basinscope.model import checkpoint as checkpoint_module
from basinscope.model import loading
from basinscope.model.metadata import ModelMetadata


def update_json(path, update):
    update(document := json.loads(path.read_bytes()))
    path.write_text(json.dumps(document))


def save_without_dtype(source, directory, dtype, layout):
    shutil.copytree(source, directory, ignore=shutil.ignore_patterns("*.safetensors"))
    network = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    if layout == "pickle":
        torch.save(network.state_dict(), directory / "pytorch_model.bin")
    else:
        network.save_pretrained(directory, max_shard_size="40KB" if layout == "sharded" else "1GB")
    update_json(directory / "config.json", lambda config: config.pop("dtype"))
    return directory


@pytest.mark.parametrize(("dtype", "layout"), [("bfloat16", "single"), ("float16", "sharded"), ("bfloat16", "pickle")])
def test_auto_dtype_comes_from_the_weights_if_the_config_has_none(tmp_path, llama, monkeypatch, dtype, layout):
    directory = save_without_dtype(llama.name, tmp_path / "model", dtype, layout)
    assert AutoModelForCausalLM.from_pretrained(directory).dtype == getattr(torch, dtype)
    assert basinscope.load_model(directory, device="cpu").dtype == "float32"
    monkeypatch.setattr(loading, "choose_device", lambda _: "cuda")
    assert basinscope.load_model(directory).dtype == dtype
    assert ModelMetadata(directory, None, "auto", "auto").dtype == ("float32" if layout == "pickle" else dtype)


def test_the_dtype_of_a_hub_model_needs_no_download_of_its_weights(tmp_path, llama, monkeypatch):
    snapshot = save_without_dtype(llama.name, tmp_path / ("c" * 40), "bfloat16", "sharded")

    def download(_, filename, revision):
        assert not filename.endswith(".safetensors")
        return (snapshot / filename).resolve(strict=True)

    header = SimpleNamespace(tensors={"a": SimpleNamespace(dtype="U8"), "b": SimpleNamespace(dtype="BF16")})
    monkeypatch.setattr(checkpoint_module, "hf_hub_download", download)
    monkeypatch.setattr(checkpoint_module, "file_exists", lambda _, name, revision: (snapshot / name).exists())
    monkeypatch.setattr(checkpoint_module, "parse_safetensors_file_metadata", lambda *_, revision: header)
    assert ModelMetadata("owner/model", None, "auto", "auto").dtype == "bfloat16"


@pytest.mark.slow
def test_the_wrong_pattern_of_a_mistral_tokenizer_is_corrected(tmp_path, checkpoint):
    directory = shutil.copytree(checkpoint("mistral"), tmp_path / "model")
    # transformers inspects only a vocabulary of over 100,000 tokens.
    tokens = {f"t{index}": index for index in range(258, 100_010)}
    update_json(directory / "tokenizer.json", lambda tokenizer: tokenizer["model"]["vocab"].update(tokens))
    unchanged = basinscope.load_model(directory)
    update_json(directory / "config.json", lambda config: config.update(transformers_version="4.50.0"))
    model, reference = (
        basinscope.load_model(directory),
        AutoTokenizer.from_pretrained(directory, fix_mistral_regex=True),
    )
    actual, expected, original = (
        str(tokenizer.backend_tokenizer.pre_tokenizer)
        for tokenizer in (model.tokenizer, reference, unchanged.tokenizer)
    )
    assert actual == expected != original
    assert model.get_provenance()["tokenizer_fingerprint"] != unchanged.get_provenance()["tokenizer_fingerprint"]
