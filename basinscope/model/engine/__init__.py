"""The engine that runs every forward pass. docs/architecture.md describes it."""

from basinscope.model.engine.engine import Engine

__all__ = ["Engine"]
