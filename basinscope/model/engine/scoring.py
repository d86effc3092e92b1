"""Reduces the logits at many positions of a pass, a block of rows at a time, for either executor."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from basinscope.model.adapter import ModelAdapter
from basinscope.model.engine.recorder import create_overflow_error
from basinscope.model.requests import Request, Response, TokenScores
from basinscope.model.transfer import HostCopy, copy_to_device

_CPU_BLOCK_LOGITS, _GPU_BLOCK_LOGITS = 1 << 24, 1 << 27
_NO_LABEL = -1


class TokenScorer:
    """Computes each request's `scoring`. A token that several requests share goes through the output head once."""

    def __init__(self, adapter: ModelAdapter, requests: Sequence[Request], rows: Sequence[np.ndarray]) -> None:
        """`rows[i][p]` is the row of the flattened hidden states that holds token `p` of request `i`."""
        self._adapter, self._requests = adapter, requests
        scored_rows, labels = [np.zeros(0, np.int64)], list[int]()
        for request, token_rows in zip(requests, rows, strict=True):
            if scoring := request.scoring:
                scored_rows.append(token_rows[scoring.positions.start : scoring.positions.stop])
                labels += [_NO_LABEL] * len(scoring.positions) if scoring.labels is None else scoring.labels
        # A score is one position of one request, and `_row_indices` gives its index in `rows`.
        self.rows, self._row_indices = np.unique(np.concatenate(scored_rows), return_inverse=True)
        self._labels = np.array(labels, np.int64)

    @contextmanager
    def record_pass(self) -> Iterator[None]:
        """Run the forward pass inside this block, and remove its hooks before the block ends."""
        if not len(self.rows):
            yield
            return
        with self._adapter.record_head_inputs() as head:
            yield
            states = head.inputs.flatten(0, -2)
            limit = _CPU_BLOCK_LOGITS if self._adapter.device.type == "cpu" else _GPU_BLOCK_LOGITS
            block_size = max(1, limit // self._adapter.logit_count)
            blocks = [
                self._reduce(head.compute_logits(states[rows]), index * block_size)
                for index, rows in enumerate(copy_to_device(self.rows, states.device).split(block_size))
            ]
        self._score_order = np.argsort(np.concatenate([indices for indices, *_ in blocks]))
        self._values, self._top_ids, self._top_logits = (
            HostCopy(torch.cat(parts)) for parts in zip(*(tensors for _, tensors in blocks), strict=True)
        )

    def attach_scores(self, responses: Sequence[Response]) -> None:
        stop = 0
        for request, response in zip(self._requests, responses, strict=True):
            if request.scoring:
                start, stop = stop, stop + len(request.scoring.positions)
                response.read_scores = partial(self._read_scores, slice(start, stop))

    def _reduce(self, logits: torch.Tensor, start: int) -> tuple[np.ndarray, tuple[torch.Tensor, ...]]:
        """For the block of `rows` at `start`: its scores' indices and values, and each row's top id and logit."""
        is_in_block = (self._row_indices >= start) & (self._row_indices < start + len(logits))
        labeled, unlabeled = (
            np.flatnonzero(is_in_block & mask) for mask in (self._labels != _NO_LABEL, self._labels == _NO_LABEL)
        )
        label_rows, entropy_rows, labels = (
            copy_to_device(values, logits.device)
            for values in (
                self._row_indices[labeled] - start,
                self._row_indices[unlabeled] - start,
                self._labels[labeled],
            )
        )
        logits = logits.float()
        top_logits, top_ids = logits.max(dim=1)
        label_logits = logits.sub_(top_logits[:, None])[label_rows, labels]
        log_probs = logits[entropy_rows].log_softmax(1)
        entropies = -(log_probs.exp() * log_probs).nan_to_num_(nan=0).sum(1)  # a token of probability 0 contributes 0
        log_totals = logits.exp_().sum(1).log_()
        values = torch.cat([label_logits - log_totals[label_rows], entropies])
        return np.concatenate([labeled, unlabeled]), (values, top_ids, top_logits)

    def _read_scores(self, scores: slice) -> TokenScores:
        row_indices = self._row_indices[scores]
        if not np.isfinite(self._top_logits.read(row_indices)).all():  # a maximum is NaN if any value is
            raise create_overflow_error("in its logits", self._adapter.network.dtype)
        return TokenScores(self._values.read(self._score_order[scores]), self._top_ids.read(row_indices))
