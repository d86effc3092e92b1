"""An SAE gets the inputs that it was trained on, or it is refused."""

import numpy as np
import pytest

import basinscope
from basinscope import InputError
from tests.support.tiny_models import WIDTH, save_checkpoint
from tests.support.tiny_saes import save_sae


def create_metadata(hook="blocks.1.hook_resid_post", **model_options):
    return {"hook_name": hook, "model_from_pretrained_kwargs": model_options}


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (create_metadata("blocks.1.attn.hook_z", fold_value_biases=True), "changed with fold_value_biases"),
        (create_metadata("blocks.1.attn.hook_z", refactor_factored_attn_matrices=True), "changed with refactor"),
        (create_metadata("blocks.1.attn.hook_z") | {"hook_head_index": 0}, "only head 0"),
        (create_metadata("hook_embed") | {"model_name": "gpt2-small"}, "token embedding alone"),
        (create_metadata(checkpoint_index=0), "checkpoint_index.*allow_other_model"),
        (create_metadata(revision="step1000"), "step1000.*allow_other_model"),
    ],
)
def test_a_setting_that_changes_the_inputs_is_refused(tmp_path, prompts, llama, metadata, message):
    save_sae(tmp_path / "sae", metadata=metadata)
    with pytest.raises(InputError, match=message):
        basinscope.capture_prompts(prompts, llama, tmp_path / "s", sae=tmp_path / "sae")
    assert not (tmp_path / "s").exists()


def test_settings_that_preserve_the_residual_stream_are_accepted(tmp_path, store):
    options = {"fold_value_biases": True, "fold_ln": True, "dtype": "bfloat16", "load_in_4bit": False}
    save_sae(tmp_path / "sae", metadata=create_metadata(**options) | {"prepend_bos": True})
    assert basinscope.sae_encode(store, tmp_path / "sae").rows["prompts_encoded"].tolist() == [12]


def test_an_sae_that_was_trained_with_bos_requires_it(tmp_path, prompts):
    model = basinscope.load_model(save_checkpoint("gpt2", tmp_path / "model", post_template="$A"))
    save_sae(sae := tmp_path / "sae", metadata={"prepend_bos": True})
    basinscope.capture_prompts(prompts, model, tmp_path / "plain")
    for run in (
        lambda: basinscope.capture_prompts(prompts, model, tmp_path / "s", sae=sae),
        lambda: basinscope.sae_encode(tmp_path / "plain", sae),
        lambda: basinscope.inject_ablate(tmp_path / "plain", sae=sae, direction=np.ones(WIDTH), prompts="x"),
    ):
        with pytest.raises(InputError, match=r"starts with BOS.*`bos`"):
            run()
    for name, options in ("template", {"template": "<s>{text}"}), ("chat", {"chat": True}), ("bos", {"bos": True}):
        assert basinscope.capture_prompts(prompts, model, tmp_path / name, sae=sae, **options).summary["codes"]
    basinscope.import_vectors(np.eye(WIDTH), tmp_path / "imported", layer=1)
    assert len(basinscope.sae_encode(tmp_path / "imported", sae).rows) == 1
