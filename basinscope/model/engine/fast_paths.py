"""The optional optimizations of an engine, and the reason for each that is disabled."""

from enum import Enum

from basinscope.core.errors import summarize_error


class FastPath(Enum):
    """Each value names the optimization in a note."""

    CAUSAL_KERNEL = "The causal attention kernel"
    FAST_MODULES = "The replacement of linear layers, norms and activations by faster kernels"
    KV_CACHE = "Decoding from a key-value cache"
    CUDA_GRAPHS = "CUDA graph replay"
    COMPILED_BLOCKS = "Block compilation"


class FastPaths:
    def __init__(self) -> None:
        self.disabled: dict[FastPath, str] = {}

    def __contains__(self, path: FastPath) -> bool:
        return path not in self.disabled

    def disable(self, path: FastPath, cause: Exception | str) -> None:
        self.disabled[path] = cause if isinstance(cause, str) else f"it failed ({summarize_error(cause)})"

    def list_notes(self) -> list[str]:
        return [f"{path.value} is disabled, which is slower: {reason}." for path, reason in self.disabled.items()]
