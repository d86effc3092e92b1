"""Interventions on a forward pass. They are plain data that import without torch, and never modify the model."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from basinscope.core.hook_point import Component, HookPoint
from basinscope.core.layers import EMBED, Layer, get_layer_depth

if TYPE_CHECKING:
    import torch

Operand = Any
"""A NumPy array, or a tensor that requires a gradient. `apply` is called on a copy of the edit that has tensors."""


@dataclass(frozen=True, eq=False)
class Edit(ABC):
    """By default an edit applies once, to the residual stream at the prompt's last token."""

    layer: Layer
    component: Component = field(default="block", kw_only=True)
    position: int = field(default=-1, kw_only=True)
    token_count: int = field(default=1, kw_only=True)
    """The number of consecutive tokens from `position`."""
    onward: bool = field(default=False, kw_only=True)
    """Also apply to every later token, including generated ones."""
    newest: bool = field(default=False, kw_only=True)
    """Apply only to the newest token of each decoding step. Later tokens attend to it unedited."""

    @abstractmethod
    def apply(self, states: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        """The edited `[tokens, width]` states. For a block's output, `inputs` is the block's input."""

    @property
    def hook_point(self) -> HookPoint:
        return HookPoint(self.layer, self.component)

    @property
    def fork_depth(self) -> int:
        """The number of blocks whose output this edit does not affect."""
        return max(0, get_layer_depth(self.layer) - (self.component != "block"))

    @property
    def kind(self) -> Hashable:
        """Edits of one kind are applied in one operation. Those that differ get their operands stacked by row."""
        return self

    def get_positions(self, length: int) -> range:
        first = self.position % length
        return range(first, length if self.onward else first + self.token_count)


@dataclass(frozen=True, eq=False)
class _VectorEdit(Edit):
    vector: Operand

    @property
    def kind(self) -> Hashable:
        return type(self), type(self.vector).__name__, self.hook_point


class ReplaceEdit(_VectorEdit):
    def apply(self, states: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        return self.vector.to(states.device)


class AddEdit(_VectorEdit):
    def apply(self, states: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        return states + self.vector.to(states.device)


@dataclass(frozen=True, eq=False)
class MaskedReplaceEdit(_VectorEdit):
    mask: Operand
    """True for each coordinate to replace."""

    def apply(self, states: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        return self.vector.to(states.device).where(self.mask.to(states.device), states)


@dataclass(frozen=True, eq=False)
class SetProjectionEdit(Edit):
    direction: Operand
    """A unit vector."""
    value: float

    def apply(self, states: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        direction = self.direction.to(states.device)
        return states + (self.value - states.float() @ direction)[:, None] * direction


@dataclass(frozen=True, eq=False)
class ScaleBlockEdit(Edit):
    factor: float

    def apply(self, states: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        return inputs.float().lerp(states.float(), self.factor)


@dataclass(frozen=True, eq=False)
class _DivideQueries(Edit):
    divisor: float

    def apply(self, states: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        return states / self.divisor


def create_temperature_edit(temperature: float) -> Edit:
    """An edit that divides every attention score, before any soft cap."""
    return _DivideQueries(EMBED, temperature, component="queries", position=0, onward=True)
