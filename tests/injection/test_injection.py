"""`inject interpolate`, and the checks that the model matches the store."""

import json
import shutil

import numpy as np
import pytest

import basinscope
from basinscope import BasinscopeError, InputError
from basinscope.injection.session import InjectionSession
from tests.support.reference_model import ReferenceModel
from tests.support.tiny_models import save_checkpoint

PAIR = [("p0", "p5")]


@pytest.mark.parametrize(("family", "position"), [("gpt2", -1), ("gpt2", -2), ("gemma3_text", -1), ("falcon", -1)])
def test_interpolation_matches_reference_hook_and_greedy_loop(tmp_path, prompts, checkpoint, family, position):
    model, reference = basinscope.load_model(checkpoint(family)), ReferenceModel(checkpoint(family))
    basinscope.capture_prompts(prompts, model, tmp_path / "s", tokens=str(position))
    rows = basinscope.inject_interpolate(tmp_path / "s", PAIR, layer=0, steps=5, max_new_tokens=20).rows
    first, second = model.tokenizer([prompts["text"][0], prompts["text"][5]])["input_ids"]
    a, b = (reference.compute_states(ids)[0][position] for ids in (first, second))
    assert rows["alpha"].tolist() == [0, 0.25, 0.5, 0.75, 1]
    for row in rows.itertuples():
        edit = (0, len(first) + position, lambda _, alpha=row.alpha: (1 - alpha) * a + alpha * b)
        assert row.text == model.tokenizer.decode(reference.generate_greedy(first, 20, [edit]))
    assert rows["text"][0] == model.tokenizer.decode(reference.generate_greedy(first, 20))
    assert rows["flipped"].any()


@pytest.mark.slow
def test_different_weights_are_rejected_and_a_copy_is_accepted(store, tmp_path, llama):
    with pytest.raises(InputError, match="differ from those of the store's model"):
        basinscope.inject_interpolate(store, PAIR, model=save_checkpoint("llama", tmp_path / "other", seed=1))
    model_copy = shutil.copytree(llama.name, tmp_path / "copy")
    assert basinscope.inject_interpolate(store, PAIR, model=model_copy, steps=2).summary["replay_error"] < 1e-5


@pytest.mark.slow
def test_replay_check_detects_changed_config(store, tmp_path, llama):
    basinscope.inject_interpolate(store, PAIR, model=llama, steps=2)  # a cached result must not skip the check
    config_file = shutil.copytree(llama.name, tmp_path / "copy") / "config.json"
    config_file.write_text(json.dumps({**json.loads(config_file.read_text()), "hidden_act": "relu"}))
    with pytest.raises(BasinscopeError, match="replay check failed"):
        basinscope.inject_interpolate(store, PAIR, model=config_file.parent, steps=2)


def test_replay_check_accepts_another_dtype(store):
    assert 1e-4 < basinscope.inject_interpolate(store, PAIR, dtype="bfloat16", steps=2).summary["replay_error"] < 0.1


def test_packed_store_of_local_model_requires_model(store):
    basinscope.pack(store, store.with_suffix(".zip"))
    with pytest.raises(InputError, match="`model`"):
        basinscope.inject_interpolate(store.with_suffix(".zip"), PAIR)


@pytest.mark.slow
def test_imported_store_requires_model_and_is_reported_as_unverified(store, tmp_path, prompts, llama):
    np.save(tmp_path / "v.npy", basinscope.open(store).vectors(2))
    basinscope.import_vectors(tmp_path / "v.npy", tmp_path / "imported", prompts=prompts, layer=2)
    with pytest.raises(InputError, match="`model`"):
        basinscope.inject_interpolate(tmp_path / "imported", PAIR)
    result = basinscope.inject_interpolate(tmp_path / "imported", PAIR, model=llama)
    assert result.rows.equals(basinscope.inject_interpolate(store, PAIR, model=llama, layer=2).rows)
    assert "not verified" in result.summary["notes"][-1]


def test_mean_vectors_are_rejected(tmp_path, prompts, llama):
    basinscope.capture_prompts(prompts, llama, tmp_path / "s", tokens="mean")
    with pytest.raises(InputError, match="one token"):
        basinscope.inject_interpolate(tmp_path / "s", PAIR)


def test_decoding_past_the_context_length_is_rejected(store, llama):
    with pytest.raises(InputError, match="leaves 184 token"):
        basinscope.inject_interpolate(store, PAIR, model=llama, max_new_tokens=185)


def test_a_new_prompt_gets_the_prefill_before_its_first_field(tmp_path, prompts, llama):
    basinscope.capture_prompts(prompts, llama, tmp_path / "s", layer=1, chat=True, prefill="It is {group}.")
    (token_ids,) = InjectionSession(tmp_path / "s", llama).encode(["x"])
    assert llama.tokenizer.decode(token_ids).endswith("[assistant]It is")
