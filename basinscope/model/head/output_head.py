"""Computes logits from the last block's output, with a network whose blocks and embeddings have no weights."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from basinscope.core.errors import InputError
from basinscope.model.adapter import ModelAdapter
from basinscope.model.checkpoint import Checkpoint
from basinscope.model.devices import get_weight_memory, use_ieee_float32
from basinscope.model.engine.recorder import check_logits
from basinscope.model.head.weights import WeightReader
from basinscope.model.lora import attach_head_adapter
from basinscope.model.transfer import copy_to_device

_UNQUANTIZED_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class OutputHead:
    """Runs the model's own `forward`, so that its kind of norm, its soft cap and its logit scale all apply."""

    def __init__(self, adapter: ModelAdapter, device: torch.device, dtype: torch.dtype, returns_tuple: bool) -> None:
        self._adapter, self._device, self._dtype, self._returns_tuple = adapter, device, dtype, returns_tuple

    @use_ieee_float32()
    @torch.inference_mode()
    def compute_logits(self, vectors: np.ndarray) -> torch.Tensor:
        """Float32, on the device. Each vector is the last block's output for a prompt of one token."""
        states = copy_to_device(vectors, self._device).to(self._dtype)[:, None]
        for block in self._adapter.blocks:
            block.forward = lambda *_, **__: (states,) if self._returns_tuple else states
        token_ids = torch.zeros((len(vectors), 1), dtype=torch.int64, device=self._device)
        output = self._adapter.network(input_ids=token_ids, attention_mask=torch.ones_like(token_ids), use_cache=False)
        check_logits(logits := output.logits.view(len(vectors), output.logits.shape[2]), self._dtype)
        return logits.float()


def load_output_head(network: Any, checkpoint: Checkpoint, device_name: str) -> OutputHead | None:
    """`network` has its parameters on the meta device. None if its head needs the whole model's loader."""
    adapter, device, dtype = ModelAdapter(network), torch.device(device_name), network.dtype
    names = _list_head_tensors(adapter)
    required_bytes = sum(network.get_parameter_or_buffer(name).nbytes for name in names)
    if required_bytes > (available_bytes := get_weight_memory(device_name)):
        raise InputError(
            f"The output head of {checkpoint.name!r} needs {required_bytes / 1e9:.1f} GB, and this machine has "
            f"{available_bytes / 1e9:.1f} GB. Use --dtype bfloat16 or a larger machine."
        )
    if not _load_tensors(network, WeightReader(checkpoint, network), names):
        return None
    if checkpoint.adapter and not attach_head_adapter(network, checkpoint.adapter, _get_name(network, adapter.blocks)):
        return None

    def materialize(tensor: torch.Tensor) -> torch.Tensor:
        tensor_dtype = dtype if tensor.is_floating_point() else tensor.dtype
        # The blocks discard their input, so one zero can stand for a whole embedding.
        zero = torch.zeros((), dtype=tensor_dtype, device=device)
        return zero.expand(tensor.shape) if tensor.is_meta else tensor.to(device, tensor_dtype)

    _map_tensors(network.eval().modules(), materialize)
    for returns_tuple in False, True:  # a block returns a tensor in most families, and a tuple in the others
        head = OutputHead(adapter, device, dtype, returns_tuple)
        with suppress(AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            head.compute_logits(np.ones((3, adapter.config.hidden_size)))
            return head
    return None


def _list_head_tensors(adapter: ModelAdapter) -> list[str]:
    """The names of all weights except those of the blocks, the embeddings and another modality's encoder."""
    network = adapter.network
    skipped = set(network.base_model.modules()) - {*adapter.decoder.modules(), *adapter.head.modules()}
    skipped |= {*adapter.blocks.modules(), *(m for m in network.modules() if isinstance(m, torch.nn.Embedding))}
    return [name for name in network.state_dict() if network.get_submodule(name.rpartition(".")[0]) not in skipped]


def _load_tensors(network: Any, reader: WeightReader, names: list[str]) -> bool:
    """Return False if the checkpoint lacks one of the tensors, or has it in a quantized or converted form."""
    for name in names:
        if not (aliases := reader.list_aliases(name)):
            return False
        expected, tensor = network.get_parameter_or_buffer(name), reader.read_tensor(name)
        if tensor.shape != expected.shape or tensor.dtype not in (expected.dtype, *_UNQUANTIZED_DTYPES):
            return False
        parameter = torch.nn.Parameter(tensor.to(expected.dtype), requires_grad=False)
        for module_name, _, attribute in (alias.rpartition(".") for alias in aliases):
            setattr(network.get_submodule(module_name), attribute, parameter)
    return True


def _map_tensors(modules: Iterable[torch.nn.Module], function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Unlike `Module.to`, it can replace a tensor of the meta device. Tied tensors stay tied."""
    function = cache(function)
    for module in modules:
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(function(parameter), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, function(buffer))


def _get_name(network: torch.nn.Module, module: torch.nn.Module) -> str:
    return next(name for name, other in network.named_modules() if other is module)
