"""Applies a LoRA adapter to a network, through peft."""

import pickle
import warnings
from collections import defaultdict
from dataclasses import fields
from typing import Any

import torch

from basinscope.core.errors import InputError, format_choices
from basinscope.model.checkpoint import LoraCheckpoint, translate_load_errors
from basinscope.model.devices import use_ieee_float32

_KEY_PREFIX = "base_model.model."
_HARMLESS_WARNINGS = (
    "fan_in_fan_out is set to",  # peft corrects it for each layer's type, as it did in training
    "Model has `tie_word_embeddings=True` and a tied layer",  # `apply_adapter` unties the weights before it merges
    "`lora_bias=True` was passed but",  # `apply_adapter` does not merge such an adapter
)


def check_adapter_shapes(meta_network: Any, adapter: LoraCheckpoint, model_name: str) -> bool:
    """Refuse an adapter whose tensors do not match `meta_network`, a network without weights, one to one.

    Return whether it adds a low-rank update to a tied weight, such as an embedding that is also the output head.
    """
    from peft.tuners.lora import LoraLayer

    config, tensors = _read_adapter(adapter)
    config.init_lora_weights = True  # initializations such as PiSSA read the base weights
    tied_modules = {module for module, _ in _find_tied_parameters(meta_network)}
    try:
        _attach_adapter(meta_network, adapter, config, tensors, low_cpu_mem_usage=True, torch_device="cpu")
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        # torch names the first mismatch on the second line.
        cause = " ".join(str(error).split())[:240]
        raise InputError(
            f"Adapter {adapter.name!r} does not fit {model_name!r} ({cause}). "
            f"Use the model that it was trained on, {adapter.base_name or 'which its config does not name'}."
        ) from error
    return any(
        isinstance(layer, LoraLayer) and layer.get_base_layer() in tied_modules for layer in meta_network.modules()
    )


@use_ieee_float32()
def apply_adapter(network: Any, adapter: LoraCheckpoint) -> Any:
    """Return `network` with the adapter merged into its weights, or attached to them where merging would differ."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    config, tensors = _read_adapter(adapter)
    peft_model = _attach_adapter(network, adapter, config, tensors, torch_device="cpu")
    # Quantizing the sum would round away most of the adapter, an offloaded weight cannot be untied, and a layer may
    # have no bias to add `lora_bias` to.
    is_offloaded = any(parameter.is_meta for parameter in network.parameters())
    if getattr(network, "is_quantized", False) or is_offloaded or config.lora_bias:
        return peft_model.get_base_model()
    # Merging writes into a weight, and the adapter was trained with the other users of a tied weight unchanged.
    targets = {layer.get_base_layer() for layer in network.modules() if isinstance(layer, BaseTunerLayer)}
    for module, name in _find_tied_parameters(network):
        if module in targets:
            setattr(module, name, torch.nn.Parameter(getattr(module, name).detach().clone(), requires_grad=False))
    network.config.tie_word_embeddings = False
    return peft_model.merge_and_unload(safe_merge=True)


def attach_head_adapter(network: Any, adapter: LoraCheckpoint, blocks_name: str) -> bool:
    """Attach the adapter, unmerged, to a network whose blocks have no weights. Return False if it needs those."""
    config, tensors = _read_adapter(adapter)
    if all(key.startswith(f"{_KEY_PREFIX}{blocks_name}.") for key in tensors):
        return True
    if config.init_lora_weights not in (True, False, "gaussian"):  # such as PiSSA, which changes the base weights
        return False
    _attach_adapter(network, adapter, config, tensors, low_cpu_mem_usage=True, torch_device="cpu")
    return True


def _find_tied_parameters(network: Any) -> list[tuple[torch.nn.Module, str]]:
    """Return the module and the attribute name of each use of a parameter that has several."""
    uses = defaultdict(list)
    for module in network.modules():
        for name, parameter in module.named_parameters(recurse=False):
            uses[id(parameter)].append((module, name))
    return [use for group in uses.values() if len(group) > 1 for use in group]


def _read_adapter(adapter: LoraCheckpoint) -> tuple[Any, dict[str, Any]]:
    from peft import LoraConfig, load_peft_weights

    path, known_keys = adapter.download_weights(), {field.name for field in fields(LoraConfig)}
    if unknown_keys := sorted(key for key, value in adapter.config.items() if value and key not in known_keys):
        raise InputError(
            f"Adapter {adapter.name!r} sets {format_choices(unknown_keys)}, which the installed peft would ignore. "
            "Upgrade peft, or remove each such key that does not affect inference from adapter_config.json."
        )
    with translate_load_errors(adapter.name, "weights", "adapter"):
        try:
            config = LoraConfig.from_peft_type(**{k: v for k, v in adapter.config.items() if k in known_keys})
            return config, load_peft_weights(str(path.parent), "cpu")
        except pickle.UnpicklingError:  # torch's own message recommends weights_only=False
            raise InputError(
                f"{path} is corrupt or holds pickled Python objects, which are never loaded. Save it as safetensors."
            ) from None


def _attach_adapter(network: Any, adapter: LoraCheckpoint, config: Any, tensors: dict[str, Any], **options: Any) -> Any:
    from peft import PeftModel

    _resize_embeddings(network, tensors)
    with warnings.catch_warnings():
        for message in _HARMLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        directory = adapter.download_weights().parent
        return PeftModel.from_pretrained(network, directory, config=config, strict_adapter_check="error", **options)


def _resize_embeddings(network: Any, tensors: dict[str, Any]) -> None:
    """If fine-tuning changed the vocabulary, peft saved both embedding matrices whole. Give the network their size."""
    names = {module: name for name, module in network.named_modules()}
    row_counts = [
        next((len(tensors[key]) for key in (f"{prefix}.weight", f"{prefix}.base_layer.weight") if key in tensors), None)
        for module in (network.get_input_embeddings(), network.get_output_embeddings())
        for prefix in [_KEY_PREFIX + names[module]]
    ]
    if all(row_counts) and row_counts[0] != network.get_input_embeddings().num_embeddings:
        network.resize_token_embeddings(row_counts[0], mean_resizing=False)
