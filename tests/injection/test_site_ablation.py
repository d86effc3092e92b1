"""`inject ablate` edits the site that its SAE reads."""

import pytest
import torch

import basinscope
from basinscope import InputError
from tests.support.hooks import LLAMA_COMPONENTS
from tests.support.reference_model import ReferenceModel
from tests.support.stores import capture_with_direction
from tests.support.tiny_saes import save_sae


@pytest.mark.slow
@pytest.mark.parametrize(("site", "hook_name", "width"), [("mlp", "hook_mlp_out", 32), ("heads", "attn.hook_z", 64)])
def test_clamped_feature_equals_a_plain_hook(site, hook_name, width, tmp_path, prompts, llama, checkpoint):
    sae = save_sae(tmp_path / "sae", "standard", width=width, metadata={"hook_name": f"blocks.1.{hook_name}"})
    store = capture_with_direction(tmp_path / "s", prompts, llama, layer=2, site=["resid", site])
    options = {"sae": tmp_path / "sae", "direction": "ab", "model": llama}
    rows = basinscope.inject_ablate(
        store, prompts=prompts["text"][0], features=7, values=5, max_new_tokens=0, **options
    ).rows

    def clamp_feature(_, inputs, output=None):
        states = (inputs[0] if output is None else output)[0, 1:]
        states += torch.outer(5 - sae.encode(states)[:, 7], sae.W_dec[7])

    reference = ReferenceModel(checkpoint("llama"))
    baseline = reference.compute_states(store.token_ids(0))[2][-1]
    module = reference.blocks[1].get_submodule(LLAMA_COMPONENTS[site])
    with (module.register_forward_pre_hook if site == "heads" else module.register_forward_hook)(clamp_feature):
        edited = reference.compute_states(store.token_ids(0))[2][-1]
    assert rows["change"].tolist() == pytest.approx([(edited - baseline) @ store.direction("ab", 2)], rel=1e-3)
    with pytest.raises(InputError, match="paths are interpolated in the residual stream"):
        basinscope.inject_walls(store, sae=tmp_path / "sae", by="group", model=llama)
