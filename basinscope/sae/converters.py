"""Reads the SAE directories of sparsify, dictionary_learning and Gemma Scope 1, through sae-lens's loaders."""

import json
import pickle
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from basinscope.core.errors import InputError
from basinscope.model import require_model_extra

type ConvertedSae = tuple[dict[str, Any], dict[str, Any]]
"""A config and a state dict in sae-lens's format."""

SPARSIFY_WEIGHTS = "sae.safetensors"
_DICTIONARY_CLASSES = (
    "AutoEncoder",
    "AutoEncoderTopK",
    "BatchTopKSAE",
    "GatedAutoEncoder",
    "JumpReluAutoEncoder",
    "MatryoshkaBatchTopKSAE",
)
_GEMMA_SCOPE_PATH = re.compile(r"(gemma-scope-\d+b-(?:pt|it)-(?:res|mlp|att))/(?:.*/)?((?:layer_\d+|embedding)/.*)")


def _convert_sparsify(weights_path: Path, device: str) -> ConvertedSae:
    directory = weights_path.parent
    # sparsify names the directory after the module that the SAE reads, and sae-lens does not know GPT-2's `h.N`.
    name = re.sub(r"^(\w+\.)*h\.", "layers.", directory.name)
    if not re.search(r"layers[._]\d+|^embed_tokens$", name):
        raise InputError(
            f"The sparsify SAE in {directory} does not specify which layer it reads. Name its directory after that "
            "module, as sparsify's trainer does, such as layers.8."
        )
    with tempfile.TemporaryDirectory() as parent:
        if name != directory.name:
            Path(parent, "config.json").symlink_to(directory.parent / "config.json")
            Path(parent, name).symlink_to(directory)
            directory = Path(parent, name)
        return _import_loaders().sparsify_disk_loader(directory, device, {"dtype": "float32"})


def _convert_dictionary_learning(weights_path: Path, device: str) -> ConvertedSae:
    loaders, config = _import_loaders(), json.loads(weights_path.with_name("config.json").read_bytes())
    trainer, buffer = config["trainer"], config.get("buffer", {})
    # sae-lens would read any other class as an AutoEncoder, and any other module as the output of the block.
    if trainer["dict_class"] not in _DICTIONARY_CLASSES:
        raise InputError(f"{weights_path} is a {trainer['dict_class']}. Use one of {', '.join(_DICTIONARY_CLASSES)}.")
    module_name, side = str(trainer.get("submodule_name")), buffer.get("io", "out")
    if side != "out" or re.search("mlp|attn|attention|embed|resid_(pre|mid)", module_name.lower()):
        raise InputError(
            f"{weights_path} was trained on submodule {module_name!r} with io={side!r}. Use a dictionary_learning SAE "
            "of a block's output."
        )
    _require_tensors_only(weights_path)
    with tempfile.TemporaryDirectory() as directory:
        # There is no buffer config if the SAE was trained from a plain iterator.
        (config_path := Path(directory, "config.json")).write_text(json.dumps(config | {"buffer": {"ctx_len": None}}))
        with _redirect_downloads({"config.json": config_path, weights_path.name: weights_path}):
            return loaders.dictionary_learning_sae_huggingface_loader_1("", "", device)[:2]


def _convert_gemma_scope_1(weights_path: Path, device: str) -> ConvertedSae:
    if not (match := _GEMMA_SCOPE_PATH.search(weights_path.as_posix())):
        raise InputError(
            f"{weights_path} does not specify its model and layer. Keep the path that it has on Hugging Face, such as "
            "gemma-scope-2b-pt-res/layer_20/width_16k/average_l0_71."
        )
    with np.load(weights_path, allow_pickle=False) as arrays:
        sizes = {"d_in": len(arrays["b_dec"]), "d_sae": len(arrays["b_enc"])}
    with _redirect_downloads({weights_path.name: weights_path}):
        return _import_loaders().gemma_2_sae_huggingface_loader(match[1], match[2], device, cfg_overrides=sizes)[:2]


def _import_loaders() -> Any:
    with require_model_extra():
        from sae_lens.loading import pretrained_sae_loaders
    return pretrained_sae_loaders


@contextmanager
def _redirect_downloads(paths: Mapping[str, Path]) -> Iterator[None]:
    """Give local files, by base name, to the loaders that sae-lens has only for the Hub."""
    with patch.object(_import_loaders(), "hf_hub_download", lambda filename, **_: paths[filename.rpartition("/")[2]]):
        yield


def _require_tensors_only(path: Path) -> None:
    """sae-lens leaves `weights_only` at torch's default, which an environment variable can disable."""
    import torch

    try:
        torch.load(path, map_location="meta", weights_only=True)
    except pickle.UnpicklingError:  # torch's own message recommends weights_only=False
        raise InputError(
            f"{path} is corrupt or holds pickled Python objects, which are never loaded. Save the SAE's state_dict()."
        ) from None


CONVERTERS: dict[str, Callable[[Path, str], ConvertedSae]] = {
    SPARSIFY_WEIGHTS: _convert_sparsify,
    "ae.pt": _convert_dictionary_learning,
    "params.npz": _convert_gemma_scope_1,
}
"""By the name of the format's weight file. Each takes that file's path and a device."""
