"""Registers an attention function with transformers, so that a model's own blocks call the engine's kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface

TREE_ATTENTION = "basinscope_tree"


class AttentionOptions(NamedTuple):
    """The settings of one attention layer."""

    window: int
    """The sliding window, or 0 for none."""
    scale: float
    softcap: float
    """The soft cap of the scores, or 0 for none."""
    sinks: torch.Tensor | None
    """One logit for each head, which joins the softmax and has no value vector."""

    @property
    def is_plain_softmax(self) -> bool:
        return not self.softcap and self.sinks is None


AttentionFunction = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, AttentionOptions], torch.Tensor]
"""Query, key, value and result have shape `[tokens, heads, head_dim]`."""

_current_function: ContextVar[AttentionFunction] = ContextVar("current_attention_function")


@contextmanager
def use_attention(function: AttentionFunction) -> Iterator[None]:
    token = _current_function.set(function)
    try:
        yield
    finally:
        _current_function.reset(token)


def _call_current_function(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    window: int,
    scale: float,
    softcap: float,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    return _current_function.get()(query, key, value, AttentionOptions(window, scale, softcap, sinks)).contiguous()


# torch.compile does not trace into a custom operator, so one compiled graph serves every token tree.
_attention_operator = torch.library.custom_op("basinscope::attention", _call_current_function, mutates_args=())
_attention_operator.register_fake(lambda query, key, value, *_: query.new_empty((*query.shape[:2], value.shape[2])))


@dataclass(frozen=True)
class _SlidingWindow:
    size: int


def _create_mask(local_size: int | None = None, **_: Any) -> _SlidingWindow | None:
    # Some families pass their sliding window only to the mask function.
    return _SlidingWindow(local_size) if local_size else None


def _forward_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: _SlidingWindow | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None and not isinstance(attention_mask, _SlidingWindow):
        raise TypeError("the model builds its own attention mask")
    if any(isinstance(argument, torch.Tensor) and argument.is_floating_point() for argument in kwargs.values()):
        raise TypeError("its attention has a bias")
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    window = 0 if attention_mask is None else attention_mask.size
    scale = query.shape[2] ** -0.5 if scaling is None else scaling
    function = _attention_operator if torch.compiler.is_compiling() else _call_current_function
    return function(query, key, value, window, scale, softcap or 0.0, s_aux)[None], None


AttentionInterface.register(TREE_ATTENTION, _forward_attention)
AttentionMaskInterface.register(TREE_ATTENTION, _create_mask)
