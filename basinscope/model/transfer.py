"""Copies between the host and the device. With the CUDA fast paths, they do not block the host."""

import numpy as np
import torch
from ml_dtypes import bfloat16

from basinscope.model import cuda


def copy_to_device(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Floating-point arrays become float32, and integer arrays int64."""
    if isinstance(values, torch.Tensor):
        return values.to(device)
    dtype = {"f": np.float32, "i": np.int64}.get(values.dtype.kind, values.dtype)
    tensor = torch.from_numpy(np.require(values, dtype, ["C_CONTIGUOUS", "WRITEABLE"]))
    return cuda.upload(tensor, device) if cuda.is_enabled(device) else tensor.to(device)


def to_numpy(values: torch.Tensor) -> np.ndarray:
    return values.cpu().float().numpy()


class HostCopy:
    """An asynchronous copy of a tensor to the host, in its own dtype. The tensor must not change afterwards."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._event: torch.cuda.Event | None = None
        if cuda.is_enabled(tensor.device):
            self._tensor, self._event = cuda.start_download(tensor)
        else:
            self._tensor = tensor.cpu()
        is_bfloat16 = tensor.dtype == torch.bfloat16
        self._array = self._tensor.view(torch.uint16).numpy().view(bfloat16) if is_bfloat16 else self._tensor.numpy()

    def read(self, index: object = ...) -> np.ndarray:
        """Wait for the copy, and return `tensor[index]`. Thread-safe."""
        if self._event:
            self._event.synchronize()
        return self._array[index]  # type: ignore[call-overload]
