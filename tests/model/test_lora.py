"""LoRA adapters, against peft's unmerged model, which is what was trained."""

import json
import shutil
import zipfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import basinscope
from basinscope import InputError
from basinscope.model import checkpoint as checkpoint_module
from basinscope.model import loading
from basinscope.model.loading import Model
from basinscope.model.requests import Request
from tests.support.reference_model import compute_relative_error
from tests.support.tiny_models import (
    VOCABULARY,
    create_byte_tokenizer,
    ignore_peft_warnings,
    save_adapter,
    save_checkpoint,
)
from tests.support.tiny_saes import save_sae

COMMIT = "c" * 40


@pytest.fixture(scope="module")
def adapter(checkpoint, tmp_path_factory):
    return save_adapter(checkpoint("llama"), tmp_path_factory.mktemp("adapters") / "lora")


@pytest.fixture
def forbid_weight_loading(monkeypatch):
    monkeypatch.setattr(Model, "_create_engine", lambda _: pytest.fail("The weights were loaded."))


def update_config(adapter, directory, **values):
    path = shutil.copytree(adapter, directory) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    return directory


def compute_last_states(network, store, layer):
    blocks = next(module for module in network.get_decoder().children() if isinstance(module, torch.nn.ModuleList))
    states = []
    with blocks[layer].register_forward_hook(lambda _, __, output: states.append(output[0, -1])), torch.no_grad():
        for row in range(len(store)):
            network(torch.tensor([store.token_ids(row)]))
    return torch.stack(states).numpy()


def sweep(store, **options):
    return basinscope.inject_sweep(store, np.ones(32), "The capital", layer=2, alphas=[0, 3], **options).rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True, "use_rslora": True, "rank_pattern": {"q_proj": 2}}),
        ("llama", {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["input_layernorm"]}),
        ("llama", {"init_lora_weights": "pissa"}),
        ("llama", {"init_lora_weights": "olora"}),
        ("llama", {"lora_bias": True}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("gpt2", {"target_modules": ["c_attn", "lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn", "lm_head"], "init_lora_weights": "pissa"}),
        ("gpt2", {"target_modules": ["wte"]}),
        ("gemma3_text", {"target_modules": ["q_proj"], "target_parameters": ["lm_head.weight"]}),
        ("gemma3_text", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("gemma3_text", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma3_text", {"modules_to_save": ["lm_head"]}),
        ("gemma3_text", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma3_text", {"trainable_token_indices": list(range(60, 100))}),
        ("gemma3_text", {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_vectors_and_logits_equal_those_of_the_unmerged_model(tmp_path, prompts, checkpoint, family, settings):
    model = basinscope.load_model(adapter := save_adapter(checkpoint(family), tmp_path / "lora", **settings))
    basinscope.capture_prompts(prompts, model, tmp_path / "s", layer=2, tokens="last")
    store, network = basinscope.open(tmp_path / "s"), AutoModelForCausalLM.from_pretrained(checkpoint(family))
    base_states = compute_last_states(network, store, 2)
    with ignore_peft_warnings():
        network = PeftModel.from_pretrained(network, adapter).get_base_model()
    expected = compute_last_states(network, store, 2)
    assert compute_relative_error(store.vectors(2), expected) < 1e-4
    assert compute_relative_error(base_states, expected) > 0.01
    (response,) = model.engine.run([Request(store.token_ids(0), logits=True)])
    expected_logits = network(torch.tensor([store.token_ids(0)])).logits[0, -1].detach().numpy()
    assert compute_relative_error(response.logits, expected_logits) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_store_of_release_0_3_continues_unless_it_merged_into_a_tied_weight(tmp_path, prompts, checkpoint, is_tied):
    adapter = save_adapter(checkpoint("gpt2"), tmp_path / "lora", target_modules=["lm_head" if is_tied else "c_attn"])
    model = basinscope.load_model(adapter)
    model._adapts_tied_weight = False  # this gives the fingerprint that release 0.3.0 computed
    basinscope.capture_prompts(prompts[:6], model, tmp_path / "s", layer=2)
    sweep(tmp_path / "s", model=model)
    for run in sweep, lambda store: basinscope.capture_prompts(prompts[6:], adapter, store, append=True):
        with pytest.raises(InputError, match="merged the adapter into a tied") if is_tied else nullcontext():
            run(tmp_path / "s")


@pytest.mark.slow
def test_an_adapter_on_weights_on_disk_is_refused(adapter, monkeypatch):
    monkeypatch.setattr(loading, "choose_device_map", lambda *_: {"model": "cpu", "lm_head": "disk"})
    with pytest.raises(InputError, match="stays on disk"):
        basinscope.load_model(adapter).load_weights()


def test_added_tokens_and_the_chat_template_come_from_the_adapter(tmp_path, checkpoint):
    tokenizer = create_byte_tokenizer(chat_template="<t5>{{ messages[0].content }}")
    tokenizer.add_tokens([f"<t{index}>" for index in range(6)])
    network = AutoModelForCausalLM.from_pretrained(checkpoint("llama"))
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    peft_model = get_peft_model(network, LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    peft_model.save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "lora")
    (tmp_path / "prompts.txt").write_text("hi\n")
    arguments = tmp_path / "prompts.txt", tmp_path / "lora", tmp_path / "s"
    assert basinscope.capture_prompts(*arguments, chat=True, dry_run=True).summary["tokens"] == 3
    basinscope.capture_prompts(*arguments, layer=1, chat=True)
    store = basinscope.open(tmp_path / "s")
    assert store.token_ids(0)[0] == len(tokenizer) - 1 >= VOCABULARY
    assert compute_relative_error(store.vectors(1), compute_last_states(peft_model.get_base_model(), store, 1)) < 1e-4


@pytest.mark.slow
def test_the_fingerprint_covers_the_weights_and_the_scale_but_not_the_path(tmp_path, llama, adapter):
    fingerprint = basinscope.load_model(adapter).fingerprint
    moved = update_config(adapter, tmp_path / "lora@1", base_model_name_or_path=None)
    assert basinscope.load_model(llama.name, adapter=moved).fingerprint == fingerprint
    others = [
        update_config(adapter, tmp_path / "scaled", lora_alpha=1),
        save_adapter(llama.name, tmp_path / "b", seed=1),
    ]
    assert len({fingerprint, llama.fingerprint, *(basinscope.load_model(other).fingerprint for other in others)}) == 4


@pytest.mark.slow
def test_a_retrained_adapter_neither_resumes_a_store_nor_reuses_its_results(tmp_path, prompts, llama):
    adapter = save_adapter(llama.name, tmp_path / "lora")
    basinscope.capture_prompts(prompts, adapter, tmp_path / "s", layer=2)
    sweep(tmp_path / "s")
    save_adapter(llama.name, adapter, seed=1)
    with pytest.raises(InputError, match="weights"):
        basinscope.capture_prompts(prompts, adapter, tmp_path / "s", layer=2)
    with pytest.raises(InputError, match=r"weights .* differ"):
        sweep(tmp_path / "s")


@pytest.mark.slow
def test_inject_reloads_the_adapter_of_the_store(tmp_path, prompts, llama, adapter):
    merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama.name), adapter).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    create_byte_tokenizer().save_pretrained(tmp_path / "merged")
    for model, name in (adapter, "a"), (tmp_path / "merged", "b"):
        basinscope.capture_prompts(prompts, model, tmp_path / name, layer=2)
    provenance = basinscope.open(tmp_path / "a").provenance
    assert (provenance["model"], provenance["adapter"]) == (llama.name, str(adapter))
    for options in {}, {"model": llama.name}, {"model": adapter}:
        np.testing.assert_allclose(sweep(tmp_path / "a", **options)["value"], sweep(tmp_path / "b")["value"], atol=1e-5)
    with pytest.raises(InputError, match=r"weights .* differ"):
        sweep(tmp_path / "a", model=llama)


@pytest.mark.slow
def test_an_sae_of_the_base_model_needs_allow_other_model(tmp_path, prompts, llama, adapter):
    basinscope.capture_prompts(prompts, adapter, tmp_path / "s", layer=1)
    save_sae(tmp_path / "sae", metadata={"model_name": llama.name})
    with pytest.raises(InputError, match=r"with adapter .*allow_other_model"):
        basinscope.sae_encode(tmp_path / "s", tmp_path / "sae")
    assert len(basinscope.sae_encode(tmp_path / "s", tmp_path / "sae", allow_other_model=True).rows) == 1


@pytest.mark.slow
def test_a_packed_store_omits_the_path_of_its_adapter(tmp_path, prompts, llama, adapter, cli):
    prompts.to_csv(tmp_path / "prompts.csv", index=False)
    options = "--model", llama.name, "--adapter", adapter, "--json"
    assert cli("capture", tmp_path / "prompts.csv", "--out", tmp_path / "s", *options).json["summary"]["prompts"] == 12
    basinscope.analyze_direction(tmp_path / "s", name="d", toward="group=a", away="group=b")
    command = "inject", "sweep", tmp_path / "s.zip", "--direction", "d", "--prompt", "x", "--layer", 2
    basinscope.pack(tmp_path / "s", tmp_path / "s.zip")
    with zipfile.ZipFile(tmp_path / "s.zip") as archive:
        assert not any(adapter.parent.name.encode() in archive.read(name) for name in archive.namelist())
    assert "Pass its path as --adapter" in cli(*command, "--model", llama.name).get_error_line()
    assert cli(*command, *options).json["summary"]["replay_error"] < 1e-4


def test_an_adapter_on_the_hub_is_pinned_to_its_commit(tmp_path, prompts, llama, adapter, monkeypatch):
    snapshot, revisions = shutil.copytree(adapter, tmp_path / COMMIT), []

    def download(name, filename, revision):
        assert name == "owner/lora"
        revisions.append(revision)
        return (snapshot / filename).resolve(strict=True)

    monkeypatch.setattr(checkpoint_module, "hf_hub_download", download)
    basinscope.capture_prompts(prompts, basinscope.load_model(llama.name, adapter="owner/lora@v1"), tmp_path / "s")
    assert basinscope.open(tmp_path / "s").provenance["adapter"] == f"owner/lora@{COMMIT}"
    assert len(sweep(tmp_path / "s")) == 2
    assert revisions[0] == "v1" and set(revisions[1:]) == {COMMIT}


@pytest.mark.usefixtures("forbid_weight_loading")
@pytest.mark.parametrize("settings", [{"num_hidden_layers": 3}, {"num_hidden_layers": 5}, {"hidden_size": 64}, None])
def test_an_adapter_of_other_shapes_is_refused(tmp_path, checkpoint, adapter, settings):
    model = shutil.copytree(checkpoint("llama" if settings else "gpt2"), tmp_path / "model")
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | (settings or {})))
    with pytest.raises(InputError, match="does not fit"):
        basinscope.load_model(model, adapter=adapter, allow_other_model=True)


@pytest.mark.usefixtures("forbid_weight_loading")
@pytest.mark.parametrize("dry_run", [False, True])
def test_an_adapter_of_another_model_with_the_same_shapes_is_refused(tmp_path, prompts, llama, adapter, dry_run):
    other_model = save_checkpoint("llama", tmp_path / "other", seed=1)
    named = update_config(adapter, tmp_path / "named", base_model_name_or_path="owner/Other-Instruct")
    for source in adapter, named:
        with pytest.raises(InputError, match=r"was trained on .*allow_other_model"):
            basinscope.capture_prompts(prompts, other_model, tmp_path / "s", adapter=source, dry_run=dry_run)
    assert not (tmp_path / "s").exists()


@pytest.mark.slow
def test_a_copy_of_the_base_model_is_accepted_and_a_fine_tune_on_request(tmp_path, prompts, llama, adapter):
    copy = shutil.copytree(llama.name, tmp_path / "tiny-llama")
    mirrored = update_config(adapter, tmp_path / "mirrored", base_model_name_or_path="mirror/Tiny-Llama-bnb-4bit")
    assert all(basinscope.load_model(copy, adapter=source).adapter == str(source) for source in (adapter, mirrored))
    other_model = save_checkpoint("llama", tmp_path / "other", seed=1)
    basinscope.capture_prompts(prompts, other_model, tmp_path / "s", adapter=adapter, allow_other_model=True)
    assert len(sweep(tmp_path / "s")) == 2


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "peft_type to 'PROMPT_TUNING'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 4], [2, 4]]}, "layer_replication"),
        ({"init_lora_weights": "pissa_niter_4"}, "cannot be reproduced"),
        ({"init_lora_weights": "lora_ga"}, "cannot be reproduced"),
        ({"use_future_variant": True}, "use_future_variant.*would ignore"),
        ({"megatron_config": {"a": 1}}, "megatron_config"),
        ({"base_model_name_or_path": "/absent/base/model"}, "Pass the base model as `model`"),
        ({"base_model_name_or_path": None}, "Pass the base model as `model`"),
    ],
)
def test_an_unsupported_adapter_config_is_refused(tmp_path, adapter, values, message):
    with pytest.raises(InputError, match=message):
        basinscope.load_model(update_config(adapter, tmp_path / "lora", **values))


def test_a_config_beside_the_adapter_is_ignored_and_weights_are_refused(tmp_path, llama, adapter):
    directory = shutil.copytree(adapter, tmp_path / "lora")
    shutil.copy(Path(llama.name, "config.json"), directory)
    assert basinscope.load_model(directory).name == llama.name
    with pytest.raises(InputError, match="only one is applied"):
        basinscope.load_model(directory, adapter=adapter)
    shutil.copytree(llama.name, directory, dirs_exist_ok=True)
    with pytest.raises(InputError, match="beside its weights"):
        basinscope.load_model(directory)


def test_pickled_objects_in_an_adapter_are_not_loaded(tmp_path, adapter):
    directory = shutil.copytree(adapter, tmp_path / "lora", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(torch.nn.Linear(2, 2), directory / "adapter_model.bin")
    with pytest.raises(InputError, match="pickled Python objects"):
        basinscope.load_model(directory)


@pytest.mark.slow
def test_a_worker_applies_the_adapter(tmp_path, prompts, adapter):
    basinscope.capture_prompts(prompts, adapter, tmp_path / "local", layer=2)
    with basinscope.on_cluster(workers=1):
        basinscope.capture_prompts(prompts, adapter, tmp_path / "cluster", layer=2)
    local, cluster = (basinscope.open(tmp_path / name) for name in ("local", "cluster"))
    assert cluster.provenance["fingerprint"] == local.provenance["fingerprint"]
    assert compute_relative_error(cluster.vectors(2), local.vectors(2)) < 1e-4
