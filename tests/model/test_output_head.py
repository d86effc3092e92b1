"""The logit lens without the model's blocks, against plain transformers with the whole model."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

import basinscope
from basinscope import InputError
from basinscope.model import checkpoint as checkpoint_module
from basinscope.model.checkpoint import Checkpoint, compute_file_digest
from basinscope.model.head.weights import WeightReader
from tests.support.tiny_models import (
    ALL_FAMILIES,
    WIDTH,
    create_byte_tokenizer,
    get_auto_class,
    ignore_peft_warnings,
    save_adapter,
    save_checkpoint,
)

VECTORS = 3 * np.random.default_rng(0).standard_normal((5, WIDTH)).astype(np.float32)
INDEX = "model.safetensors.index.json"


def perturb_vectors(network):
    """Norms start as the identity, and biases as zero, which would hide one that was not loaded."""
    for parameter in network.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.3 * torch.randn_like(parameter))


@torch.no_grad()
def compute_expected_logits(network):
    def replace_output(_, __, output):
        states = torch.tensor(VECTORS)[:, None]
        return (states, *output[1:]) if isinstance(output, tuple) else states

    blocks = next(module for module in network.get_decoder().children() if isinstance(module, torch.nn.ModuleList))
    with blocks[-1].register_forward_hook(replace_output):
        return network.eval()(torch.full((len(VECTORS), 1), 9), use_cache=False).logits[:, 0].numpy()


def assert_head_matches(model, network, *, loads_blocks=False):
    logits = model.apply_output_head(VECTORS, lambda logits, _: logits)
    np.testing.assert_allclose(logits, compute_expected_logits(network), atol=1e-4)
    assert ("engine" in vars(model)) == loads_blocks


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_logits_equal_those_of_the_whole_model(tmp_path, family):
    save_checkpoint(family, tmp_path, change=perturb_vectors)
    assert_head_matches(basinscope.load_model(tmp_path), get_auto_class(family).from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma2", {"final_logit_softcapping": 1.5}),
        ("granite", {"logits_scaling": 8.0}),
        ("cohere", {"logit_scale": 0.1}),
        ("opt", {"word_embed_proj_dim": 16, "do_layer_norm_before": False}),
        ("llama", {"tie_word_embeddings": True}),
    ],
)
def test_soft_cap_scale_projection_and_tying_apply(tmp_path, monkeypatch, family, config):
    monkeypatch.setitem(ALL_FAMILIES, family, ALL_FAMILIES.get(family, {"intermediate_size": 48}))
    save_checkpoint(family, tmp_path, change=perturb_vectors, config=config)
    assert_head_matches(basinscope.load_model(tmp_path), get_auto_class(family).from_pretrained(tmp_path))


@pytest.mark.parametrize("layout", ["pickle", "no prefix", "untied despite the config"])
def test_checkpoint_layouts(tmp_path, layout):
    save_checkpoint("gpt2", tmp_path, change=perturb_vectors)
    path = tmp_path / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    path.unlink()
    if layout == "pickle":
        torch.save(tensors, tmp_path / "pytorch_model.bin")
    elif layout == "no prefix":
        save_file({key.removeprefix("transformer."): tensor for key, tensor in tensors.items()}, path)
    else:
        save_file(tensors | {"lm_head.weight": tensors["transformer.wte.weight"].flip(0)}, path)
    assert_head_matches(basinscope.load_model(tmp_path), get_auto_class("gpt2").from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "lm_head"], "use_dora": True, "modules_to_save": ["model.norm"]}),
        ("gemma3", {"target_modules": ["q_proj"]}),
        ("gpt2", {"target_modules": ["c_attn", "lm_head"]}),
        ("gpt2", {"target_modules": ["wte"]}),
        ("gpt2", {"target_modules": ["lm_head"], "init_lora_weights": "pissa"}),
        ("gemma3_text", {"target_modules": ["q_proj"], "target_parameters": ["lm_head.weight"]}),
        ("gemma3_text", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma3_text", {"modules_to_save": ["lm_head"]}),
        ("gemma3_text", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma3_text", {"trainable_token_indices": list(range(60, 100))}),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_adapter_applies_to_the_head(tmp_path, checkpoint, family, settings):
    adapter = save_adapter(checkpoint(family), tmp_path, **settings)
    with ignore_peft_warnings():
        network = PeftModel.from_pretrained(get_auto_class(family).from_pretrained(checkpoint(family)), adapter)
    loads_blocks = "init_lora_weights" in settings
    assert_head_matches(basinscope.load_model(adapter), network.get_base_model(), loads_blocks=loads_blocks)


@pytest.fixture
def sharded(tmp_path):
    """The directory of a sharded Llama, and the shards that hold neither its final norm nor its head."""
    source = save_checkpoint("llama", tmp_path / "source", change=perturb_vectors)
    get_auto_class("llama").from_pretrained(source).save_pretrained(tmp_path / "model", max_shard_size="40KB")
    create_byte_tokenizer().save_pretrained(tmp_path / "model")
    shards = json.loads((tmp_path / "model" / INDEX).read_text())["weight_map"]
    block_shards = set(shards.values()) - {shards["model.norm.weight"], shards["lm_head.weight"]}
    assert len(block_shards) >= 3
    return tmp_path / "model", sorted(block_shards)


def test_only_the_needed_shards_are_downloaded(tmp_path, sharded, monkeypatch):
    directory, block_shards = sharded
    downloads = []

    def download(_, filename, revision):
        if not (directory / filename).exists():
            raise FileNotFoundError(filename)
        downloads.append(filename)
        return directory / filename

    def get_metadata(url):
        return SimpleNamespace(etag=compute_file_digest(directory / url.rpartition("/")[2]))

    monkeypatch.setattr(checkpoint_module, "hf_hub_download", download)
    monkeypatch.setattr(checkpoint_module, "file_exists", lambda _, name, revision: (directory / name).exists())
    monkeypatch.setattr(checkpoint_module, "get_hf_file_metadata", get_metadata)
    model = basinscope.load_model(directory)
    expected_fingerprint = model.checkpoint.compute_weights_fingerprint()
    model.checkpoint = Checkpoint("owner/model", None)
    assert model.get_provenance(download=False)["fingerprint"] == expected_fingerprint
    assert not [name for name in downloads if name.endswith(".safetensors")]
    assert_head_matches(model, get_auto_class("llama").from_pretrained(directory))
    assert not set(downloads) & set(block_shards)


def test_lens_checks_the_files_that_it_has(tmp_path, sharded, prompts):
    directory, block_shards = sharded
    basinscope.capture_prompts(prompts, directory, store := tmp_path / "s", layer=2)
    complete = basinscope.inject_lens(store)
    assert complete.summary["replay_error"] is None and "no prompt was replayed" in complete.summary["notes"][0]

    def copy_model(name):
        return shutil.copytree(directory, tmp_path / name)

    weights = copy_model("weights") / block_shards[0]
    save_file({key: tensor + 1 for key, tensor in load_file(weights).items()}, weights)
    config = copy_model("config") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.5}))
    create_byte_tokenizer(post_template="$A").save_pretrained(copy_model("tokenizer"))
    for name in "weights", "config", "tokenizer":
        with pytest.raises(InputError, match=f"The {name} of .* differ"):
            basinscope.inject_lens(store, model=tmp_path / name)
    for shard in block_shards:
        (directory / shard).unlink()
    partial = basinscope.inject_lens(store)
    assert partial.rows.equals(complete.rows) and "weights are not verified" in partial.summary["notes"][0]


def test_missing_head_shard_is_named(tmp_path, sharded):
    directory, _ = sharded
    shard = json.loads((directory / INDEX).read_text())["weight_map"]["lm_head.weight"]
    (directory / shard).unlink()
    basinscope.import_vectors(VECTORS, tmp_path / "s")
    with pytest.raises(InputError, match=shard):
        basinscope.inject_lens(tmp_path / "s", model=directory)


def test_quantized_head_is_left_to_the_whole_loader(tmp_path, monkeypatch):
    network = get_auto_class("llama").from_pretrained(save_checkpoint("llama", tmp_path))
    read_tensor = WeightReader.read_tensor
    monkeypatch.setattr(WeightReader, "read_tensor", lambda *arguments: read_tensor(*arguments).to(torch.int8))
    assert_head_matches(basinscope.load_model(tmp_path), network, loads_blocks=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA for mapped memory")
def test_model_of_27_billion_parameters_is_read_under_a_memory_cap(tmp_path, sharded):
    directory, block_shards = sharded
    expected_ids = compute_expected_logits(get_auto_class("llama").from_pretrained(directory)).argmax(axis=1)
    for shard in block_shards:
        (directory / shard).unlink()
    config = json.loads((directory / "config.json").read_text())
    config |= {"num_hidden_layers": 94, "intermediate_size": 3_000_000}  # 108 GB in float32
    (directory / "config.json").write_text(json.dumps(config))
    basinscope.import_vectors(VECTORS, tmp_path / "s")
    code = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (4 << 30,) * 2); import basinscope.__main__"
    arguments = "inject", "lens", tmp_path / "s", "--model", directory, "--top", "1", "--device", "cpu", "--json"
    process = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert [row["token_id"] for row in json.loads(process.stdout)["rows"]] == expected_ids.tolist()
