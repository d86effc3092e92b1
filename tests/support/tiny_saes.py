"""Tiny random SAEs, saved by sae-lens or in Gemma Scope 2's layout."""

import json
import warnings

import torch
from sae_lens import SAE
from safetensors.torch import save_file

from tests.support.tiny_models import WIDTH

FEATURES = 200


def save_sae(directory, architecture="jumprelu", *, seed=0, width=WIDTH, metadata=None, **settings):
    """Return the sae-lens module. It reads layer 1 unless `metadata` sets `hook_name`."""
    torch.manual_seed(seed)
    config = {"architecture": architecture, "d_in": width, "d_sae": FEATURES, "k": 6, **settings}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*This SAE has non-empty model_from_pretrained_kwargs")
        sae = SAE.from_dict({**config, "metadata": {"hook_name": "blocks.1.hook_resid_post", **(metadata or {})}})
    for name, weight in sae.requires_grad_(False).named_parameters():
        weight.normal_(std=0.2) if name != "threshold" else weight.uniform_(0.5, 6)
    sae.save_model(directory)
    return sae


def save_as_gemma_scope(sae, directory, model_name, layer):
    directory.mkdir(parents=True)
    save_file({name.lower(): weight for name, weight in sae.state_dict().items()}, directory / "params.safetensors")
    config = {"architecture": "jump_relu", "model_name": model_name, "hf_hook_point_in": f"model.layers.{layer}.output"}
    (directory / "config.json").write_text(json.dumps(config))
    return directory
