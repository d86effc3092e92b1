"""Reads activations and logits during a forward pass, for either executor."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from basinscope.core.errors import BasinscopeError
from basinscope.core.hook_point import HookPoint
from basinscope.core.layers import EMBED, Layer, get_layer_depth
from basinscope.model.adapter import EarlyExit
from basinscope.model.engine.editor import Editor
from basinscope.model.requests import LogitMetric, Request, Response
from basinscope.model.transfer import HostCopy, copy_to_device, to_numpy

_METRIC_BATCH_SIZE = 128


def list_depths(requests: Iterable[Request]) -> list[int]:
    """The depths that any of the requests reads, in ascending order."""
    return sorted(map(get_layer_depth, _collect_layers(requests)))


def _collect_layers(requests: Iterable[Request]) -> set[Layer]:
    return {layer for layers in {tuple(request.layers) for request in requests} for layer in layers}


class ActivationRecorder:
    """Applies the requests' edits to one forward pass over their prompts, and gathers what they read."""

    def __init__(
        self, requests: Sequence[Request], rows: Sequence[np.ndarray], block_count: int, device: torch.device
    ) -> None:
        """`rows[i][p]` is the row of the flattened hidden states that holds token `p` of request `i`."""
        self._requests = requests
        self.editor = Editor.from_requests(requests, rows, device)
        self._readers = {
            component: _ComponentReader(
                [pair for pair in zip(requests, rows, strict=True) if pair[0].component == component], device
            )
            for component in {request.component for request in requests}
        }
        read_points = {HookPoint(layer, key) for key, reader in self._readers.items() for layer in reader.layers}
        self.hook_points = {*self.editor.edits, *read_points}
        """Where the pass is edited or read."""
        self.read_rows = np.concatenate([reader.rows for reader in self._readers.values()])
        needs_head = any(request.needs_all_blocks for request in requests)
        self.depth = block_count if needs_head else max((point.depth for point in read_points), default=0)
        """The number of blocks that must run."""
        self._exit_point = None if needs_head else HookPoint(self.depth - 1 if self.depth else EMBED)

    def hook(self, hook_point: HookPoint, hidden: torch.Tensor) -> torch.Tensor:
        hidden = self.editor.apply(hook_point, hidden)
        if reader := self._readers.get(hook_point.component):
            reader.gather(hook_point.depth, hidden)
        if hook_point == self._exit_point:
            raise EarlyExit
        return hidden

    def read_head_inputs(self, hidden: torch.Tensor) -> None:
        if reader := self._readers.get("head_input"):
            reader.gather(self.depth, hidden)

    def create_responses(self) -> list[Response]:
        """Start the copy to the host, and return without waiting for it."""
        responses = {component: iter(reader.create_responses()) for component, reader in self._readers.items()}
        return [next(responses[request.component]) for request in self._requests]


class _ComponentReader:
    """Gathers the vectors of the requests that read one component."""

    def __init__(self, requests: Sequence[tuple[Request, np.ndarray]], device: torch.device) -> None:
        """Each request comes with the rows of its tokens."""
        self._requests, self._device = [request for request, _ in requests], device
        self.layers = _collect_layers(self._requests)
        self.depths = sorted(map(get_layer_depth, self.layers))
        # Each output vector is the mean of one bag of rows.
        bags = [
            rows[position.start : position.stop] if isinstance(position, range) else rows[[position]]
            for request, rows in requests
            for position in (request.positions if request.layers else ())
        ]
        self.rows = np.concatenate([np.zeros(0, dtype=np.int64), *bags])
        self._row_indices = copy_to_device(self.rows, device)
        self._bag_offsets = copy_to_device(np.cumsum([0, *map(len, bags)])[:-1], device)
        self._dtype = torch.float32
        self._states: dict[int, torch.Tensor] = {}

    def gather(self, depth: int, hidden: torch.Tensor) -> None:
        if depth not in self.depths or depth in self._states:
            return
        states, rows = hidden.reshape(-1, hidden.shape[-1]), self._row_indices.to(hidden.device)
        if len(rows) == len(self._bag_offsets):
            vectors = states.index_select(0, rows)
        else:
            # Summed in float32, then rounded to the precision of the inputs, which halves the bytes to store.
            means = embedding_bag(rows, states.float(), self._bag_offsets.to(rows.device), mode="mean")
            vectors = means.to(states.dtype)
        self._dtype, self._states[depth] = hidden.dtype, vectors.to(self._device)

    def create_responses(self) -> list[Response]:
        states = torch.stack(list(self._states.values())) if self._states else torch.empty((0, 0, 1))
        buffer, responses, stop = ActivationBuffer(states, self.depths, self._dtype), [], 0
        self._states = {}
        for request in self._requests:
            start, stop = stop, stop + (len(request.positions) if request.layers else 0)
            responses.append(Response(buffer, request.layers, range(start, stop)))
        return responses


class ActivationBuffer:
    """The vectors that one forward pass read, of shape `[depths, rows, width]`, on their way to the host."""

    def __init__(self, states: torch.Tensor, depths: Sequence[int], model_dtype: torch.dtype) -> None:
        self._index_by_depth = {depth: index for index, depth in enumerate(depths)}
        self._model_dtype = model_dtype
        # An extremum is NaN if any value is.
        self._is_finite = HostCopy(states.amax(dim=2).isfinite() & states.amin(dim=2).isfinite())
        self._states = HostCopy(states)

    def read(self, layer: Layer, rows: slice | np.ndarray) -> np.ndarray:
        """Wait for the copy, and return vectors in the model's dtype. Raises if one is not finite. Thread-safe."""
        index = self._index_by_depth[get_layer_depth(layer)], rows
        if not self._is_finite.read(index).all():
            raise create_overflow_error(f"at layer {layer}", self._model_dtype)
        return self._states.read(index)


class StepRecorder:
    """Applies edits to one decoding step, and gathers the rows in `rows` at `depths`."""

    def __init__(self, depths: Sequence[int], editor: Editor, rows: slice) -> None:
        self._depths, self._editor, self._rows = depths, editor, rows
        self._states: list[torch.Tensor] = []

    def hook(self, hook_point: HookPoint, hidden: torch.Tensor) -> torch.Tensor:
        hidden = self._editor.apply(hook_point, hidden)
        if hook_point.component == "block" and hook_point.depth in self._depths:
            self._states.append(hidden.reshape(-1, hidden.shape[-1])[self._rows].clone())
        return hidden

    def stack_states(self) -> torch.Tensor:
        """`[depths, rows, width]`."""
        states = [state.to(self._states[0].device) for state in self._states]
        return torch.stack(states) if states else torch.empty((0, 0, 0))


def select_step_states(states: np.ndarray, depths: Sequence[int], row: int, request: Request) -> np.ndarray:
    """One request's `[layers, width]` from `StepRecorder.stack_states`."""
    indices = np.searchsorted(depths, [get_layer_depth(layer) for layer in request.layers])
    return states[indices, row] if len(indices) else np.empty((0, 0), dtype=np.float32)


def read_logits(
    requests: Sequence[Request], responses: Sequence[Response], logits: torch.Tensor, final_states: torch.Tensor
) -> None:
    """Give each response the logits or the metric that it asked for. The tensors have a row for each."""
    rows_by_metric: dict[LogitMetric, list[int]] = defaultdict(list)
    for row, request in enumerate(requests):
        if request.logits:
            responses[row].logits = to_numpy(logits[row])
        if request.metric is not None:
            rows_by_metric[request.metric].append(row)
    for metric, rows in rows_by_metric.items():
        for start in range(0, len(rows), _METRIC_BATCH_SIZE):
            batch = rows[start : start + _METRIC_BATCH_SIZE]
            index = slice(batch[0], batch[-1] + 1) if batch[-1] - batch[0] < len(batch) else batch  # a slice is a view
            values = metric(logits[index].float(), final_states[index].float()).cpu().numpy()
            for row, value in zip(batch, values, strict=True):
                responses[row].value = value


def check_logits(logits: torch.Tensor, dtype: torch.dtype) -> None:
    # A maximum is NaN if any value is. Some models exclude a token with minus infinity.
    if not torch.isfinite(logits.amax(dim=-1)).all():
        raise create_overflow_error("in its logits", dtype)


def create_overflow_error(location: str, dtype: torch.dtype) -> BasinscopeError:
    cause = (
        "float16 overflows above 65,504, so use --dtype bfloat16 or float32"
        if dtype == torch.float16
        else "its weights, or an injected vector, are broken or far too large"
    )
    return BasinscopeError(f"The model gave NaN or infinity {location}: {cause}.")
