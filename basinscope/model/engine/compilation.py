"""Compiles a model's blocks with torch.compile, for captures that are long enough to amortize it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from basinscope.model.adapter import ModelAdapter

Backend = str | Callable[..., object]

# Compilation saves memory traffic in proportion to tokens × blocks × width. The break-even point is an estimate:
# 30 s of compilation, against a saving of 2 ms in each block for 8,192 tokens of width 5,376.
_BREAK_EVEN_VALUES = 7e11


def should_compile(adapter: ModelAdapter, token_count: int) -> bool:
    values = token_count * len(adapter.blocks) * adapter.config.hidden_size
    return adapter.uses_cuda_fast_paths and values >= _BREAK_EVEN_VALUES


class CompiledBlocks:
    """All blocks share their compiled code. Hooks on a block run outside it; hooks on its submodules do not run."""

    def __init__(self, blocks: torch.nn.ModuleList, backend: Backend) -> None:
        self._functions = [
            (block, torch.compile(block.forward, dynamic=True, fullgraph=True, backend=backend)) for block in blocks
        ]

    @contextmanager
    def activate(self, block_count: int) -> Iterator[None]:
        """Within this context, the first `block_count` blocks run compiled."""
        active = self._functions[: max(0, block_count)]
        for block, function in active:
            block.forward = function
        try:
            yield
        finally:
            for block, _ in active:
                del block.forward
