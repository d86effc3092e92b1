"""The inputs and outputs of the engine. They import without torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from basinscope.core.hook_point import Component
from basinscope.core.layers import Layer, get_layer_depth
from basinscope.model.edits import Edit

if TYPE_CHECKING:
    import torch

type LogitMetric = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Maps float32 logits and the final normalized states to metric values. Each has one row for each request."""


class StateBuffer(Protocol):
    """The states that one forward pass read."""

    def read(self, layer: Layer, rows: slice | np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Sampling:
    """Sample each token from the softmax of the logits over `temperature`, within the nucleus of mass `top_p`."""

    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | tuple[int, ...] = 0
    first_step: int = 0
    """The number of tokens that were already drawn from this seed."""

    def advance(self, step_count: int) -> Sampling:
        return replace(self, first_step=self.first_step + step_count)


class Scoring(NamedTuple):
    """Reduce the next token's distribution at each of `positions`, which are consecutive and not empty."""

    positions: range
    labels: Sequence[int] | None = None
    """The token to score at each position. None asks for the entropy."""


class TokenScores(NamedTuple):
    """One item for each position of a `Scoring`."""

    values: np.ndarray
    """The label's log-probability, or the entropy, in nats."""
    top_ids: np.ndarray


@dataclass(frozen=True)
class Request:
    """Token ids, edits, and what to read."""

    tokens: Sequence[int]
    edits: Sequence[Edit] = ()
    layers: Sequence[Layer] = ()
    """Read `component` at these layers, after any edit there."""
    positions: Sequence[int | range] = (-1,)
    """The tokens to read. A range gives the mean of its tokens."""
    logits: bool = False
    """Read the logits of the token that follows the prompt."""
    metric: LogitMetric | None = None
    """Reduce those logits on the device. Requests that share a metric are reduced together."""
    max_new_tokens: int = 0
    """While decoding, `layers` are read at each new token too."""
    component: Component = "block"
    """Only the residual stream, `block`, can be read while decoding."""
    sampling: Sampling | None = None
    """Without it, decoding is greedy."""
    scoring: Scoring | None = None
    """Its logits are computed after the pass, a block at a time. It cannot be combined with decoding."""

    @property
    def needs_head(self) -> bool:
        return self.logits or self.metric is not None or self.max_new_tokens > 0

    @property
    def needs_all_blocks(self) -> bool:
        return self.needs_head or self.scoring is not None or self.component == "head_input"

    @property
    def is_read_only(self) -> bool:
        """Whether the request has no edit and its pass stops before the output head, as in a capture."""
        return not (self.edits or self.needs_head)

    @property
    def edits_newest_token(self) -> bool:
        return any(edit.newest for edit in self.edits)

    def get_edits_at(self, position: int, *, newest: bool) -> list[Edit]:
        """The edits that apply at `position`, in the prompt or after it."""
        length = len(self.tokens)
        return [
            edit
            for edit in self.edits
            if (
                newest
                if edit.newest
                else position in edit.get_positions(length) or (edit.onward and position >= length)
            )
        ]

    def get_required_depth(self, block_count: int) -> int:
        return block_count if self.needs_all_blocks else max(map(get_layer_depth, self.layers), default=0)


@dataclass
class Response:
    buffer: StateBuffer | None
    """Holds the states of the whole batch, until `load_states` copies this request's."""
    layers: Sequence[Layer]
    rows: range
    """This request's rows of `buffer`."""
    _states: np.ndarray = field(init=False)
    value: np.ndarray = field(init=False)
    """The value of the request's metric."""
    gradient: np.ndarray = field(init=False)
    """Set by `Engine.compute_gradients`."""
    read_scores: Callable[[], TokenScores] = field(init=False)
    """Waits for the result of the request's `scoring`. Raises if the logits overflowed. Thread-safe."""
    logits: np.ndarray | None = None
    new_tokens: list[int] = field(default_factory=list)
    """The continuation, without the end token."""
    end_token: int | None = None
    """The token that ended decoding, if any."""
    generated_states: list[np.ndarray] = field(default_factory=list)
    """`[layers, width]` at each new token that went through the model."""

    @property
    def states(self) -> np.ndarray:
        """Float32, of shape `[layers, positions, width]`."""
        self.load_states()
        return self._states

    def load_states(self) -> None:
        if self.buffer is not None:
            rows = slice(self.rows.start, self.rows.stop)
            states = [self.buffer.read(layer, rows) for layer in self.layers]
            self._states, self.buffer = (
                np.array(states, np.float32) if states else np.empty((0, 1, 0), np.float32),
                None,
            )

    def count_remaining_tokens(self, request: Request) -> int:
        return request.max_new_tokens - len(self.new_tokens) if self.end_token is None else 0

    def get_trajectory(self) -> np.ndarray:
        """`[layers, steps, width]`: the state that produced each token, if the last position read was the prompt's."""
        return np.stack([self.states[:, -1], *self.generated_states], axis=1)
