"""The table in docs/models.md: each row is measured on a tiny random checkpoint, against plain transformers."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import basinscope
from basinscope import InputError
from basinscope.model.edits import AddEdit
from basinscope.model.engine.fast_paths import FastPath
from basinscope.model.requests import Request
from tests.support.reference_model import ReferenceModel, compute_relative_error
from tests.support.tiny_models import (
    ALL_FAMILIES,
    BLOCKS,
    WIDTH,
    create_byte_tokenizer,
    get_auto_class,
    ignore_peft_warnings,
    save_adapter,
    save_checkpoint,
)

_PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text("utf-8")
_SUPPORT_LEVELS = {  # token tree, key-value cache, sites
    "Everything": [True, True, True],
    "Only the residual stream": [True, True, False],
    "Only the residual stream, unshared": [False, False, False],
}
TABLE = {
    family: _SUPPORT_LEVELS[level]
    for level, families in re.findall(r"^\| (\w[^|]*) \| (`.*`) \|$", _PAGE.partition("|---|---|")[2], re.MULTILINE)
    for family in re.findall(r"`(\w+)`", families)
}
PROMPTS = [[0, 40, 41, 42, 43, 44, 45, 46], [0, 40, 41, 42, 90], [0, 7]]
VECTOR = np.random.default_rng(0).standard_normal(64, dtype=np.float32)


class NetworkReference(ReferenceModel):
    def __init__(self, network):
        self.network = network.eval()
        self.blocks = next(m for m in network.get_decoder().children() if isinstance(m, torch.nn.ModuleList))


def assert_matches_reference(engine, network, tolerance=1e-4):
    """Every layer's states and the greedy continuation, with and without an edit."""
    reference, layers = NetworkReference(network), range(BLOCKS)
    vector = VECTOR[: engine.get_width("block")]
    for scale in 0, 1:
        requests = [Request(tokens, [AddEdit(1, scale * vector)], layers, max_new_tokens=3) for tokens in PROMPTS]
        for tokens, response in zip(PROMPTS, engine.run(requests), strict=True):
            edits = [(1, len(tokens) - 1, lambda state, scale=scale: state + scale * vector)]
            states = reference.run(tokens, edits)[0]
            assert compute_relative_error(response.states[:, 0], [states[layer][-1] for layer in layers]) < tolerance
            assert list(response.new_tokens) == reference.generate_greedy(tokens, 3, edits)


def supports_sites(engine):
    """The engine checks that each block's input, `attn` and `mlp` sum to its output, or else refuses the family."""
    try:
        return engine.get_width("heads") > 0
    except InputError:
        return False


def test_the_table_lists_every_tested_family():
    assert TABLE.keys() == ALL_FAMILIES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_a_family_supports_what_the_table_says(tmp_path, checkpoint, prompts, family):
    model, network = (
        basinscope.load_model(checkpoint(family)),
        get_auto_class(family).from_pretrained(checkpoint(family)),
    )
    assert_matches_reference(engine := model.engine, network)
    uses_tree = engine.fallback_reason is None
    assert [uses_tree, uses_tree and FastPath.KV_CACHE in engine.fast_paths, supports_sites(engine)] == TABLE.get(
        family
    )

    captured = basinscope.capture_prompts(prompts, model, tmp_path / "s", layer=2, tokens="last").summary
    planned = basinscope.capture_prompts(prompts, model.name, layer=2, dry_run=True).summary
    assert (planned["width"], planned["tokens"]) == (WIDTH, captured["tokens"])
    store = basinscope.open(tmp_path / "s")
    expected = NetworkReference(network).compute_states(store.token_ids(5))[2][-1]
    assert compute_relative_error(store.vectors(2)[5], expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_an_adapter_equals_the_unmerged_model(tmp_path, checkpoint, family):
    targets = ["in_proj"] if family == "mamba" else r".*\.(q_proj|qkv_proj|c_attn|query_key_value)"
    adapter = save_adapter(checkpoint(family), tmp_path, target_modules=targets)
    with ignore_peft_warnings():
        network = PeftModel.from_pretrained(get_auto_class(family).from_pretrained(checkpoint(family)), adapter)
    assert_matches_reference(basinscope.load_model(adapter).engine, network.get_base_model())


@pytest.fixture(scope="module")
def wide_checkpoint(tmp_path_factory):
    """With AVX512-BF16, bitsandbytes repacks 4-bit weights, which needs widths that are multiples of 64."""
    config = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
    return save_checkpoint("llama", tmp_path_factory.mktemp("wide"), config=config)


@pytest.fixture(scope="module")
def quantized_checkpoint(wide_checkpoint, tmp_path_factory):
    """The tiny Llama in bitsandbytes's NF4, as QLoRA uses it."""
    directory = tmp_path_factory.mktemp("nf4")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    network = AutoModelForCausalLM.from_pretrained(wide_checkpoint, quantization_config=config, device_map="cpu")
    network.save_pretrained(directory)
    create_byte_tokenizer().save_pretrained(directory)
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_4_bit_checkpoint_equals_plain_transformers(
    tmp_path, wide_checkpoint, quantized_checkpoint, has_adapter, monkeypatch
):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)  # the reference is in float32
    adapter = save_adapter(wide_checkpoint, tmp_path) if has_adapter else None
    network = AutoModelForCausalLM.from_pretrained(quantized_checkpoint, device_map="cpu")
    assert network.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    if adapter:
        network = PeftModel.from_pretrained(network, adapter).get_base_model()
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    engine = basinscope.load_model(quantized_checkpoint, adapter=adapter, allow_other_model=True).engine
    assert_matches_reference(engine, network)
    assert engine.fallback_reason is None and supports_sites(engine)


@pytest.mark.slow
def test_a_4_bit_store_replays_only_on_its_own_weights(tmp_path, prompts, llama, quantized_checkpoint):
    basinscope.capture_prompts(prompts, quantized_checkpoint, tmp_path / "s", layer=2)
    assert basinscope.inject_sweep(tmp_path / "s", VECTOR, "x", alphas=[1], layer=2).summary["replay_error"] < 1e-4
    with pytest.raises(InputError, match=r"weights .* differ"):
        basinscope.inject_sweep(tmp_path / "s", VECTOR, "x", alphas=[1], layer=2, model=llama)


@pytest.mark.slow
def test_quantized_weights_that_exceed_the_memory_are_refused(quantized_checkpoint, monkeypatch):
    size = (quantized_checkpoint / "model.safetensors").stat().st_size
    monkeypatch.setattr("basinscope.model.loading.get_weight_memory", lambda _: size - 1)
    with pytest.raises(InputError, match="GB in quantized form"):
        basinscope.load_model(quantized_checkpoint).load_weights()
