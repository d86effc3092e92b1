"""Applies a LoRA adapter to a network, through peft."""

import pickle
import warnings
from typing import Any

from basinscope.core.errors import InputError
from basinscope.model.checkpoint import LoraCheckpoint, translate_load_errors
from basinscope.model.devices import use_ieee_float32

_KEY_PREFIX = "base_model.model."


def check_adapter_shapes(meta_network: Any, adapter: LoraCheckpoint, model_name: str) -> None:
    """Refuse an adapter whose tensors do not match `meta_network`, a network without weights, one to one."""
    config, tensors = _read_adapter(adapter)
    config.init_lora_weights = True  # initializations such as PiSSA read the base weights
    try:
        _attach_adapter(meta_network, adapter, config, tensors, low_cpu_mem_usage=True, torch_device="cpu")
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        # torch names the first mismatch on the second line.
        cause = " ".join(str(error).split())[:240]
        raise InputError(
            f"Adapter {adapter.name!r} does not fit {model_name!r} ({cause}). "
            f"Use the model that it was trained on, {adapter.base_name or 'which its config does not name'}."
        ) from error


@use_ieee_float32()
def apply_adapter(network: Any, adapter: LoraCheckpoint) -> Any:
    """Return `network` with the adapter merged into its weights, or attached to them if they are quantized."""
    peft_model = _attach_adapter(network, adapter, *_read_adapter(adapter), torch_device="cpu")
    if getattr(network, "is_quantized", False):  # quantizing the sum would round away most of the adapter
        return peft_model.get_base_model()
    with warnings.catch_warnings(action="ignore"):
        return peft_model.merge_and_unload(safe_merge=True)


def _read_adapter(adapter: LoraCheckpoint) -> tuple[Any, dict[str, Any]]:
    from peft import LoraConfig, load_peft_weights

    path = adapter.download_weights()
    with translate_load_errors(adapter.name, "weights", "adapter"):
        try:
            return LoraConfig.from_pretrained(str(path.parent)), load_peft_weights(str(path.parent), "cpu")
        except pickle.UnpicklingError:  # torch's own message recommends weights_only=False
            raise InputError(
                f"{path} is corrupt or holds pickled Python objects, which are never loaded. Save it as safetensors."
            ) from None


def _attach_adapter(network: Any, adapter: LoraCheckpoint, config: Any, tensors: dict[str, Any], **options: Any) -> Any:
    from peft import PeftModel

    _resize_embeddings(network, tensors)
    with warnings.catch_warnings(action="ignore"):  # peft warns about training settings, such as fan_in_fan_out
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
