"""The code that runs only on CUDA: asynchronous copies, FlashAttention, and graph replay."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch


def is_enabled(device: torch.device) -> bool:
    """Whether `device` uses the CUDA fast paths. docs/gpu.md explains why they are opt-in."""
    return device.type == "cuda" and os.environ.get("BASINSCOPE_CUDA_FAST_PATHS") == "1"


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from pageable memory would wait for the kernels that are queued before it."""
    return tensor.pin_memory().to(device, non_blocking=True)


@cache
def _get_download_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def start_download(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.cuda.Event]:
    """A pinned copy of `tensor`, which is valid after the event. Its own stream overlaps it with later kernels."""
    pinned, stream = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True), _get_download_stream(tensor.device)
    stream.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.stream(stream):
        pinned.copy_(tensor, non_blocking=True)
    tensor.record_stream(stream)
    return pinned, stream.record_event(torch.cuda.Event(blocking=True))


def supports_flash_attention(query: torch.Tensor) -> bool:
    if (
        not is_enabled(query.device)
        or query.dtype == torch.float32
        or not torch.backends.cuda.is_flash_attention_available()
    ):
        return False
    head_dim = query.shape[-1]
    return torch.cuda.get_device_capability(query.device) >= (8, 0) and head_dim <= 256 and head_dim % 8 == 0


class FlashAttention:
    """Causal attention for several chains in one call. A chain's queries are the last tokens of its path."""

    def __init__(self, chains: Sequence[tuple[range, np.ndarray]], device: torch.device) -> None:
        """Each chain is its rows of the query tensor, and the nodes of its path."""
        rows, paths = zip(*chains, strict=True)
        lengths = np.array([list(map(len, rows)), list(map(len, paths))])
        self._max_lengths = lengths.max(axis=1).tolist()
        offsets = np.pad(lengths.cumsum(axis=1), ((0, 0), (1, 0))).astype(np.int32)
        indices = offsets, np.concatenate(paths), np.concatenate([np.arange(run.start, run.stop) for run in rows])
        self._offsets, self._key_nodes, self.query_rows = (upload(torch.from_numpy(a), device) for a in indices)

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int, scale: float
    ) -> torch.Tensor:
        """`query` holds the rows in `query_rows`. `window` is 0 for no sliding window."""
        key, value = key.index_select(0, self._key_nodes), value.index_select(0, self._key_nodes)
        limits = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        # The public `varlen_attn` prefers cuDNN, which plans each shape anew. The self-check guards this private call.
        return torch.ops.aten._flash_attention_forward(
            query, key, value, *self._offsets, *self._max_lengths, 0.0, True, False, scale=scale, **limits
        )[0]


@contextmanager
def forbid_host_sync() -> Iterator[None]:
    """Make an operation that waits for the GPU raise a RuntimeError."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    torch._C._cuda_set_sync_debug_mode(2)  # the public setter warns that it is a prototype
    try:
        yield
    finally:
        torch._C._cuda_set_sync_debug_mode(previous_mode)


class GraphRecorder:
    """Records functions with static shapes as CUDA graphs. Only the latest graph may be replayed."""

    def __init__(self, device: torch.device) -> None:
        # torch reuses a pool of streams for each priority, and no download may run on a stream that is recording.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._graph: torch.cuda.CUDAGraph | None = None

    def warm_up[T](self, function: Callable[[], T]) -> T:
        """Run `function` once. A host sync raises here, since during `record` it would invalidate the stream."""
        with self._use_stream(), forbid_host_sync():
            return function()

    def record[T](self, function: Callable[[], T]) -> Callable[[], T]:
        """Return a function that replays `function`. Each replay overwrites the tensors that the last returned."""
        graph, pool = torch.cuda.CUDAGraph(), self._graph.pool() if self._graph else None
        with self._use_stream():
            # Writer threads wait on events meanwhile, which the default error mode forbids.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                output = function()
            finally:
                graph.capture_end()
        self._graph = graph

        def replay() -> T:
            graph.replay()
            return output

        return replay

    @contextmanager
    def _use_stream(self) -> Iterator[None]:
        main_stream = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            main_stream.wait_stream(self._stream)
