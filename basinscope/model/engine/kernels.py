"""Faster kernels for the same arithmetic at the same precision."""

import math
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.nn.functional import gelu, linear
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from basinscope.model.adapter import ModelAdapter
from basinscope.model.engine.fused_norm import fuse_norm
from basinscope.model.requests import Request

_PACKING_ROW_HINT = 1_024
_MIN_ONEDNN_ROWS, _MAX_ONEDNN_ROWS = 3, 256
_MIN_ONEDNN_COLUMNS = 16_384
_GELU_CHUNK_SIZE = 1 << 17


def has_onednn(device: torch.device) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()


@cache
def _has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def compute_x86_linear(hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """In float32. With AVX-512, oneDNN is at least as fast as torch's BLAS; with AVX2, only for few rows.

    With AVX2 and plain weights, as the output head has, BLAS is twice as fast for the two rows of a steered decoding.
    """
    if hidden.requires_grad:  # oneDNN's operator has no derivative
        return linear(hidden, weight, bias)
    row_count = hidden.shape[:-1].numel()
    prefers_onednn = row_count >= _MIN_ONEDNN_ROWS and (
        row_count <= _MAX_ONEDNN_ROWS or len(weight) >= _MIN_ONEDNN_COLUMNS
    )
    if weight.is_mkldnn or prefers_onednn or _has_avx512():
        return torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")
    product = linear(hidden, weight)
    return product if bias is None else product.add_(bias)


class X86Linear(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._weight, self.bias = weight.detach().contiguous(), bias

    @torch.inference_mode(False)  # autograd cannot save an inference tensor
    def set_packed(self, packed: bool) -> None:
        """Convert the weight to or from oneDNN's layout in place, so that the weight is never held twice."""
        if packed != self._weight.is_mkldnn:
            self._weight = (
                torch.ops.mkldnn._reorder_linear_weight(self._weight, _PACKING_ROW_HINT) if packed else self.weight
            )

    @property
    def weight(self) -> torch.Tensor:
        """For the few families that read a layer's weight and do not call it."""
        return self._weight.to_dense()

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return compute_x86_linear(hidden, self._weight, self.bias)


class WidenedLinear(torch.nn.Module):
    """Half-precision weights, multiplied in float32. A CPU with no instructions for them is otherwise far slower."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias.float()
        return linear(hidden.float(), self.weight.float(), bias).to(hidden.dtype)


class SigmoidGelu(torch.nn.Module):
    """GPT-2's GELU in place, by (1 + tanh u) / 2 = sigmoid 2u. On a CPU, sigmoid is three times as fast as tanh."""

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if hidden.requires_grad:
            return gelu(hidden, approximate="tanh")
        slope = math.sqrt(8 / math.pi)
        offset = hidden.new_tensor(slope)
        for chunk in hidden.view(-1).split(_GELU_CHUNK_SIZE):
            chunk *= torch.addcmul(offset, chunk, chunk, value=0.044715 * slope).mul_(chunk).sigmoid_()
        return hidden


def _has_native_matmul(dtype: torch.dtype) -> bool:
    onednn = torch.ops.mkldnn
    return bool(onednn._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else onednn._is_mkldnn_fp16_supported())


def _select_module(module: Any, adapter: ModelAdapter) -> torch.nn.Module:
    dtype, device = adapter.network.dtype, adapter.device
    if type(module) is NewGELUActivation and dtype == torch.float32:
        return SigmoidGelu() if device.type == "cpu" else torch.nn.GELU(approximate="tanh")
    if adapter.uses_cuda_fast_paths:
        return fuse_norm(module)
    if has_onednn(device) and not adapter.offloaded and type(module) in (torch.nn.Linear, Conv1D):
        weight = module.weight.T if type(module) is Conv1D else module.weight
        if dtype == torch.float32:
            return X86Linear(weight, module.bias)
        if not _has_native_matmul(dtype):
            return WidenedLinear(weight.contiguous(), module.bias)
    return module


def find_x86_layers(adapter: ModelAdapter) -> list[X86Linear]:
    """Not the head, which often shares its weight with the embedding: packing it would hold that twice."""
    return [module for module in adapter.blocks.modules() if isinstance(module, X86Linear)]


def set_weight_layout(layers: Sequence[X86Linear], requests: Sequence[Request]) -> None:
    """With AVX2, a capture's many rows are faster on plain weights, and the few of an injection on packed ones."""
    token_count = sum(len(request.tokens) for request in requests)
    is_capture = token_count > _MAX_ONEDNN_ROWS and all(request.is_read_only for request in requests)
    for layer in layers:
        layer.set_packed(_has_avx512() or not is_capture)


def _check_onednn() -> None:
    """Raise unless torch's private oneDNN operators exist and agree with `linear`, in both weight layouts."""
    # oneDNN, and torch's wrapper of it, cache a kernel for each matrix shape, up to 1,024 of about a megabyte each.
    # Every pass has its own number of rows, so memory would grow with the prompts. Both read these on first use.
    # A shape takes several entries, and a decoding step that exceeds the capacity compiles every kernel again.
    for name in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(name, "32")
    weight = torch.linspace(-1, 1, 64).view(8, 8)
    layer = X86Linear(weight, weight[0])
    for packed in True, False:
        layer.set_packed(packed)
        torch.testing.assert_close(layer(weight), linear(weight, weight, weight[0]))


def replace_modules(adapter: ModelAdapter) -> Callable[[], None]:
    """Replace modules by faster equivalents, and return a function that restores the originals.

    If this raises, nothing was replaced.
    """
    head: Any = adapter.head
    fast_head = head
    if has_onednn(adapter.device) and not adapter.offloaded:
        _check_onednn()
        if type(head) is torch.nn.Linear and head.weight.dtype == torch.float32:
            fast_head = X86Linear(head.weight, head.bias)
    originals = [(parent, *child) for parent in adapter.blocks.modules() for child in parent.named_children()]

    def install_modules(children: list[tuple[torch.nn.Module, str, torch.nn.Module]], new_head: Any) -> None:
        for parent, name, child in children:
            setattr(parent, name, child)
        if new_head is not adapter.head:
            adapter.head = new_head
            adapter.network.set_output_embeddings(new_head)

    install_modules([(parent, name, _select_module(child, adapter)) for parent, name, child in originals], fast_head)
    return lambda: install_modules(originals, head)
