"""Device selection, memory management and float32 precision."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from basinscope.core.errors import InputError
from basinscope.core.limits import get_memory_limit

_MAX_WEIGHT_FRACTION = 0.9


def choose_device(device: str) -> str:
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available = [name for name, is_available in availability.items() if is_available]
    if device != "auto" and device not in available:
        raise InputError(f"Device {device!r} is not available here. Use --device auto or {' or '.join(available)}.")
    return available[0] if device == "auto" else device


def get_weight_memory(device: str) -> int:
    """Return the bytes available for weights: main memory, and with CUDA that of every GPU."""
    gpus = range(torch.cuda.device_count() if device == "cuda" else 0)
    return get_memory_limit() + sum(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)


def choose_device_map(device: str, weight_bytes: int) -> str | None:
    """One GPU if the weights fit on it. Otherwise accelerate shards them, and offloads the remainder to the CPU."""
    if device == "cuda" and not 0 < weight_bytes <= _MAX_WEIGHT_FRACTION * torch.cuda.mem_get_info()[0]:
        return "auto"
    return None if device == "cpu" else device


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)


def release_memory() -> None:
    clear_device_cache(garbage_collection=True)


class _PrecisionOverride:
    """torch's settings are process-wide: the first thread to enter sets them, and the last restores them."""

    def __init__(self) -> None:
        self._lock, self._entry_count, self._restore_stack = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._set_ieee()
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._restore_stack.close()

    def _set_ieee(self) -> None:
        """torch raises where its per-operator settings and its two older flags disagree, so this sets both kinds."""
        backends: Any = torch.backends
        cudnn, mkldnn, stack = backends.cudnn, backends.mkldnn, self._restore_stack
        cudnn_allows_tf32 = cudnn.conv.fp32_precision == "tf32"
        operators = backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv
        for operator in operators:
            stack.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
        stack.callback(setattr, cudnn, "allow_tf32", cudnn_allows_tf32)
        cudnn.allow_tf32 = False
        for operator in operators:
            operator.fp32_precision = "ieee"
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")


_precision_override = _PrecisionOverride()


@contextmanager
def use_ieee_float32() -> Iterator[None]:
    """Disable TF32, bfloat16 products of float32 tensors, and autocast. Also a decorator.

    The caller may have enabled them, and so does TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1, which NVIDIA's images set.
    """
    with _precision_override, ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
