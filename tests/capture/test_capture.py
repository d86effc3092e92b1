"""What `capture` stores, for each token choice and chat option."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import basinscope
from basinscope import BasinscopeError, InputError
from basinscope.capture import scheduling
from basinscope.store.opening import open_store
from tests.support.reference_model import ReferenceModel, compute_relative_error
from tests.support.tiny_models import BLOCKS, BOS, CONTEXT, END, FAMILIES, save_checkpoint
from tests.support.tiny_saes import save_sae

ALL_LAYERS = ["embed", *range(BLOCKS)]


def capture_texts(texts, model, output_directory, **options):
    basinscope.capture_prompts(pd.DataFrame({"text": texts}), model, output_directory, **options)
    return basinscope.open(output_directory)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_stored_layer_equals_a_hook_on_its_block(tmp_path, checkpoint, family, small_windows):
    texts = ["ab", "abcdef", "a dozen byte", "a dozen bytes and then many more", "é"]
    store, reference = capture_texts(texts, checkpoint(family), tmp_path / "s"), ReferenceModel(checkpoint(family))
    expected = [
        reference.compute_states(ids) for ids in AutoTokenizer.from_pretrained(checkpoint(family))(texts)["input_ids"]
    ]
    assert store.layers == list(range(BLOCKS))
    for layer in ["embed", *store.layers]:
        assert compute_relative_error(store.vectors(layer), [states[layer][-1] for states in expected]) < 1e-4


def test_default_stores_last_and_mean_at_every_layer(tmp_path, llama):
    store = capture_texts(["one", "two words"], llama, tmp_path / "s")
    assert open_store(store).manifest.vectors == dict.fromkeys(["last", "mean"], ALL_LAYERS)
    states = [ReferenceModel(llama.name).compute_states(store.token_ids(row))[2] for row in range(2)]
    assert compute_relative_error(store.vectors(2), [prompt[-1] for prompt in states]) < 1e-4
    assert compute_relative_error(store.vectors(2, "mean"), [prompt[1:].mean(axis=0) for prompt in states]) < 1e-4


@pytest.mark.parametrize("options", [{}, {"append": True}, {"overwrite": True}])
def test_repair_of_a_last_token_store_adds_no_mean(store, prompts, llama, options):
    next(store.glob("vectors/last/*/c.1.*")).unlink()
    summary = basinscope.capture_prompts(prompts, llama, store, layer="1,2", **options).summary
    assert (summary["token_choices"], summary["prompts_run"]) == (["last"], 4)
    assert basinscope.verify(store).summary["ok"]


def test_last_token_store_gains_mean_only_on_request_or_when_replaced(store, prompts, llama):
    def get_token_choices(table, **options):
        return basinscope.capture_prompts(table, llama, store, **options).summary["token_choices"]

    assert get_token_choices(prompts, layer="1,2", dry_run=True) == ["last"]
    assert get_token_choices(prompts.assign(id=prompts["id"] + "x"), layer=3, append=True) == ["last"]
    assert get_token_choices(prompts, tokens="mean", append=True) == ["last", "mean"]
    assert get_token_choices(prompts, tokens="last", overwrite=True) == ["last"]
    for dry_run in True, False:
        assert get_token_choices(prompts[:5], overwrite=True, dry_run=dry_run) == ["last", "mean"]


@pytest.mark.slow
def test_default_adds_an_saes_layer_for_the_last_token_only(tmp_path, prompts, llama):
    save_sae(tmp_path / "sae")
    for expected_count in 12, 0:
        summary = basinscope.capture_prompts(prompts, llama, tmp_path / "s", layer=3, sae=tmp_path / "sae").summary
        assert summary["prompts_run"] == expected_count and [codes["tokens"] for codes in summary["codes"]] == ["last"]
    assert open_store(tmp_path / "s").manifest.vectors == {"last": [1, 3], "mean": [3]}


def test_each_token_choice_reads_its_tokens(tmp_path, llama, small_windows):
    texts = ["one </s> holds the end token", "two", "three " * 30, "4!", "and five " * 20, "six"]
    store = capture_texts(texts, llama, tmp_path / "s", layer="1,3", tokens=["last", "-2", "mean", "all"])
    assert store.token_ids(0)[0] == BOS and END in store.token_ids(0)
    reference = ReferenceModel(llama.name)
    for layer in 1, 3:
        states = [reference.compute_states(llama.tokenizer(text)["input_ids"])[layer] for text in texts]
        assert compute_relative_error(store.vectors(layer), [prompt_states[-1] for prompt_states in states]) < 1e-4
        assert (
            compute_relative_error(store.vectors(layer, "-2"), [prompt_states[-2] for prompt_states in states]) < 1e-4
        )
        assert (
            compute_relative_error(
                store.vectors(layer, "mean"), [prompt_states[1:].mean(axis=0) for prompt_states in states]
            )
            < 1e-4
        )
        assert compute_relative_error(store.vectors(layer, "all"), np.concatenate(states)) < 1e-4
        assert (
            compute_relative_error(store.vectors(layer, "all", rows=[5, 2]), np.concatenate([states[5], states[2]]))
            < 1e-4
        )


def test_chat_stores_the_templates_tokens_with_one_bos(tmp_path, llama):
    options = {"system": "Be brief.", "prefill": " Well,", "chat_options": {"thinking": True}}
    store = capture_texts(["Why? "], llama, tmp_path / "s", chat=True, tokens=["last", "last-user"], **options)
    rendered = "<s>[system]Be brief.</s>[user]Why?</s>[assistant](hm) Well,"
    ids = llama.tokenizer(rendered, add_special_tokens=False)["input_ids"]
    assert store.token_ids(0) == ids and ids.count(BOS) == 1
    assert store.prompts["text"][0] == "Why? "
    mark_index = ids.index(llama.tokenizer.convert_tokens_to_ids("?"))
    assert (
        compute_relative_error(
            store.vectors(2, "last-user")[0], ReferenceModel(llama.name).compute_states(ids)[2][mark_index]
        )
        < 1e-4
    )
    assert basinscope.info(store).summary["example_last-user"] == rendered.replace("?", "⟦?⟧")


def test_a_messages_list_is_a_conversation(tmp_path, llama):
    messages = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    (tmp_path / "p.jsonl").write_text(json.dumps({"messages": messages}))
    basinscope.capture_prompts(tmp_path / "p.jsonl", llama, tmp_path / "s", chat=True, tokens="last-user")
    example = basinscope.info(tmp_path / "s").summary["example_last-user"]
    assert example == "<s>[user]Hi</s>[assistant]Hi</s>[user]H⟦i⟧</s>[assistant]"


def test_chat_option_false_is_parsed_as_a_boolean(tmp_path, llama, cli):
    (tmp_path / "p.txt").write_text("Hi")
    command = ["capture", tmp_path / "p.txt", "--model", llama.name, "--chat", "--json", "--chat-option"]
    enabled, disabled = (
        cli(*command, f"thinking={value}", "--out", tmp_path / value).json for value in ("true", "False")
    )
    assert enabled["summary"]["tokens"] - disabled["summary"]["tokens"] == len("(hm)")


def test_a_long_prompt_is_refused_before_any_work_unless_truncated(tmp_path, checkpoint):
    model, texts = basinscope.load_model(checkpoint("gpt2")), ["short", "y" * 300]
    with pytest.raises(InputError, match=f"'1' has 301 tokens.*{CONTEXT}.*`truncate`"):
        capture_texts(texts, model, tmp_path / "s")
    assert not (tmp_path / "s").exists() and "engine" not in vars(model)
    assert (
        capture_texts(texts, model, tmp_path / "s", truncate=True).token_ids(1)
        == model.tokenizer("y" * 199)["input_ids"]
    )
    chat = capture_texts(texts, model, tmp_path / "chat", truncate=True, chat=True).token_ids(1)
    assert len(chat) == CONTEXT and model.tokenizer.decode(chat).endswith("yy</s>[assistant]")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": BLOCKS}, "embed,0-3"),
        ({"layer": -1}, "embed,0-3"),
        ({"layer": "3-1"}, "Cannot read layer"),
        ({"tokens": "all"}, "`layer`"),
        ({"tokens": "last-user"}, "`chat`"),
        ({"tokens": "first"}, "last-user"),
        ({"tokens": "-9"}, "'0' has 3 token"),
        ({"system": "Be brief."}, "Add `chat`"),
        ({"dtype": "int4"}, "bfloat16"),
        ({"device": "tpu"}, "not available"),
    ],
)
def test_invalid_option_names_the_fix_and_writes_nothing(tmp_path, llama, options, message):
    with pytest.raises(InputError, match=message):
        capture_texts(["ab"], llama.name, tmp_path / "s", **options)
    assert not (tmp_path / "s").exists()


def set_large_embedding(network):
    network.get_input_embeddings().weight[:, 0] = 99_840  # near 1e5, and exact in bfloat16


def test_bfloat16_beyond_the_range_of_float16_is_stored_exactly(tmp_path):
    model_directory = save_checkpoint("llama", tmp_path / "model", change=set_large_embedding)
    store = capture_texts(["ab"], model_directory, tmp_path / "s", dtype="bfloat16")
    assert store.vectors("embed")[0, 0] == 99_840
    assert store.provenance["dtype"] == "bfloat16"


def test_an_overflow_stops_the_run_and_commits_nothing(tmp_path):
    model_directory = save_checkpoint("llama", tmp_path / "model", change=set_large_embedding)
    with pytest.raises(BasinscopeError, match="float16 overflows"):
        capture_texts(["ab"], model_directory, tmp_path / "s", dtype="float16")
    assert not (tmp_path / "s").exists()


def test_nan_in_a_later_window_is_never_committed(tmp_path, llama, small_windows, monkeypatch):
    def set_nan_embedding(network):
        network.get_input_embeddings().weight[llama.tokenizer.convert_tokens_to_ids("!")] = torch.nan

    model_directory = save_checkpoint("llama", tmp_path / "model", change=set_nan_embedding)
    # Masked attention multiplies NaN by 0, so it spreads to the other prompts of its pass, and none is committed.
    with pytest.raises(BasinscopeError, match="NaN or infinity at layer 0"):
        capture_texts(list("abcde!"), model_directory, tmp_path / "s", layer=0)
    assert not (tmp_path / "s").exists()
    monkeypatch.setattr(scheduling, "get_pass_tokens", lambda _: 1)
    with pytest.raises(BasinscopeError, match="NaN"):
        capture_texts(list("abcde!"), model_directory, tmp_path / "s")
    assert basinscope.open(tmp_path / "s", allow_partial=True).vectors(1).shape[0] == 4


def test_a_half_precision_checkpoint_runs_in_float32_on_a_cpu(tmp_path):
    model_directory = save_checkpoint("llama", tmp_path / "model", change=torch.nn.Module.half)
    assert capture_texts(["ab"], model_directory, tmp_path / "s", device="cpu").provenance["dtype"] == "float32"


def test_missing_weights_are_an_error(tmp_path):
    weights = load_file(file := save_checkpoint("llama", tmp_path / "model") / "model.safetensors")
    save_file({name: value.clone() for name, value in weights.items() if "2.mlp.up" not in name}, file)
    with pytest.raises(InputError, match="would stay random"):
        capture_texts(["ab"], tmp_path / "model", tmp_path / "s")


def test_oversized_weights_are_rejected_before_download(tmp_path, llama):
    model_directory = shutil.copytree(llama.name, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((model_directory / "config.json").read_text())
    (model_directory / "config.json").write_text(json.dumps({**config, "intermediate_size": 10**10}))
    with pytest.raises(InputError, match=r"needs 15360\.0 GB"):
        capture_texts(["ab"], model_directory, tmp_path / "s")


def test_insufficient_disk_space_is_detected_before_the_model_runs(tmp_path, llama, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    with pytest.raises(InputError, match="GB free"):
        capture_texts(["ab"], llama.name, tmp_path / "s")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"chat": True, "system": "Hello"}, {"tokens": "all", "layer": "0-3"}])
def test_dry_run_estimates_tokens_and_disk_usage_without_weights(tmp_path, llama, options):
    model_directory = shutil.copytree(llama.name, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    table = pd.DataFrame({"text": [f"{number**7}" for number in range(1_000)]})
    estimate = basinscope.capture_prompts(table, model_directory, tmp_path / "s", dry_run=True, **options).summary
    assert not (tmp_path / "s").exists()
    assert basinscope.capture_prompts(table, llama, tmp_path / "s", **options).summary["tokens"] == estimate["tokens"]
    size = sum(file.stat().st_size for file in (tmp_path / "s").rglob("*") if file.is_file())
    assert 0.6 < size / estimate["estimated_bytes"] < 1.1
