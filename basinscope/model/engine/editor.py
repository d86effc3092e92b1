"""Applies edits to rows of activations, with one operation for all rows that have the same kind of edit."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from basinscope.core.hook_point import HookPoint
from basinscope.model.edits import Edit, Operand
from basinscope.model.requests import Request
from basinscope.model.transfer import copy_to_device


class Editor:
    """Its operands are on the device from the start, so `apply` never waits for the host."""

    def __init__(self, edits_by_row: Iterable[tuple[int, list[Edit]]], device: torch.device) -> None:
        # A row's edits keep their order, since all first edits are applied before any second one.
        groups: dict[tuple[int, Hashable], list[tuple[int, Edit]]] = defaultdict(list)
        for row, edits in edits_by_row:
            for rank, edit in enumerate(edits):
                groups[rank, edit.kind].append((row, edit))
        self.edits: dict[HookPoint, list[tuple[Edit, torch.Tensor]]] = {}
        """For each hook point, the merged edits and the rows that each applies to."""
        for key in sorted(groups, key=lambda key: key[0]):
            rows, row_edits = zip(*groups[key], strict=True)
            merged = _merge_edits(row_edits, device)
            self.edits.setdefault(merged.hook_point, []).append((merged, copy_to_device(np.array(rows), device)))
        self._block_input: torch.Tensor | None = None

    @classmethod
    def from_requests(cls, requests: Sequence[Request], rows: Sequence[np.ndarray], device: torch.device) -> Editor:
        """`rows[i][p]` holds token `p` of request `i`. A row that requests share is edited once."""
        edits_by_row: dict[int, list[Edit]] = {}
        for request, request_rows in zip(requests, rows, strict=True):
            request_edits: dict[int, list[Edit]] = defaultdict(list)
            for edit in request.edits:
                for position in edit.get_positions(len(request_rows)):
                    request_edits[int(request_rows[position])].append(edit)
            edits_by_row |= request_edits
        return cls(edits_by_row.items(), device)

    def apply(self, hook_point: HookPoint, hidden: torch.Tensor) -> torch.Tensor:
        """Must be called on the residual stream at every depth, in order."""
        if hook_point in self.edits:
            hidden = hidden.clone(memory_format=torch.contiguous_format)
            states = inputs = hidden.view(-1, hidden.shape[-1])
            if hook_point.component == "block" and hook_point.depth and self._block_input is not None:
                inputs = self._block_input.reshape(states.shape).to(states.device)
            for edit, rows in self.edits[hook_point]:
                rows = rows.to(states.device)
                states[rows] = edit.apply(states[rows], inputs[rows]).to(states.dtype)
        if hook_point.component == "block":
            self._block_input = hidden
        return hidden


def _merge_edits(row_edits: Sequence[Edit], device: torch.device) -> Edit:
    """One edit with its operands on the device, from an edit for each row. All are of one kind."""
    first = row_edits[0]

    def merge_operand(name: str, value: Operand) -> torch.Tensor:
        if any(edit is not first for edit in row_edits):
            stack: Any = torch.stack if isinstance(value, torch.Tensor) else np.stack
            value = stack([vars(edit)[name] for edit in row_edits])
        return copy_to_device(value, device)

    operands = {name: value for name, value in vars(first).items() if isinstance(value, np.ndarray | torch.Tensor)}
    tensors: dict[str, Any] = {name: merge_operand(name, value) for name, value in operands.items()}
    return replace(first, **tensors)
