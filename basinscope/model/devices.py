"""Device selection and memory management."""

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
