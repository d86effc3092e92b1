"""Reads .npy, .npz, .safetensors, PyTorch and GGUF files as NumPy arrays. Pickled code is never run."""

import pickle
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from basinscope.core import limits
from basinscope.core.errors import InputError, summarize_error

type TensorFile = tuple[dict[str, np.ndarray], dict[str, str]]
"""The tensors by name, and the file's metadata. A file of one unnamed tensor has the name ""."""

_SAFETENSORS_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_MEMORY_HINT = "Save the vectors as one .npy file, which is memory-mapped"


def read_tensor_file(path: Path) -> TensorFile:
    from safetensors import SafetensorError

    try:
        return _READERS.get(path.suffix.lower(), _read_npy)(path)
    except InputError:
        raise
    except (EOFError, OSError, OverflowError, SafetensorError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {path} ({summarize_error(error)}). Save numbers with numpy.save, safetensors or torch.save."
        ) from error


def _read_npy(path: Path) -> TensorFile:
    return {"": np.lib.format.open_memmap(path, mode="r")}, {}


def _read_npz(path: Path) -> TensorFile:
    with zipfile.ZipFile(path) as archive:
        limits.require_memory(sum(member.file_size for member in archive.infolist()), f"Reading {path}", _MEMORY_HINT)
    with np.load(path, allow_pickle=False) as arrays:
        return {name: np.asarray(array) for name, array in arrays.items()}, {}


def _read_safetensors(path: Path) -> TensorFile:
    from safetensors import deserialize, safe_open

    limits.require_memory(3 * path.stat().st_size, f"Reading {path}", _MEMORY_HINT)
    tensors = {}
    for name, tensor in deserialize(path.read_bytes()):
        if tensor["dtype"] not in _SAFETENSORS_DTYPES:
            raise ValueError(f"it holds {tensor['dtype']}, not floats")
        values = np.frombuffer(tensor["data"], _SAFETENSORS_DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        # NumPy has no bfloat16, which is the upper half of a float32.
        tensors[name] = (values.astype(np.uint32) << 16).view(np.float32) if tensor["dtype"] == "BF16" else values
    with safe_open(path, "np") as file:
        return tensors, file.metadata() or {}


def _read_torch(path: Path) -> TensorFile:
    try:
        import torch
    except ImportError as error:
        raise InputError(f"Reading {path.name} needs torch. Install it, or save the tensors as .npy.") from error

    def convert_tensor(tensor: Any) -> np.ndarray:
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"it holds a {type(tensor).__name__}, not a tensor or a dict of tensors")
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)

    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        tensors = content if isinstance(content, Mapping) else {"": content}
        return {str(name): convert_tensor(tensor) for name, tensor in tensors.items()}, {}
    except pickle.UnpicklingError:
        # torch's own message recommends weights_only=False.
        raise InputError(
            f"{path.name} is corrupt or holds pickled Python objects, which are never loaded. "
            "Save only a tensor or a dict of tensors."
        ) from None
    except (IndexError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(summarize_error(error)) from error


def _read_gguf(path: Path) -> TensorFile:
    from basinscope.store.operations.control_vectors import read_control_vector

    return read_control_vector(path)


_READERS: dict[str, Callable[[Path], TensorFile]] = {
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".safetensors": _read_safetensors,
    ".pt": _read_torch,
    ".pth": _read_torch,
    ".gguf": _read_gguf,
}
TENSOR_SUFFIXES = tuple(_READERS)
