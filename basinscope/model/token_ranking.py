"""Ranks the next token's candidates on the device, and decodes single tokens."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from basinscope.model.requests import LogitMetric

if TYPE_CHECKING:
    from basinscope.model.loading import Model


def create_ranking_metric(top_count: int, target_ids: Sequence[int]) -> LogitMetric:
    """Each value is `[top_count + len(target_ids), 3]`: a token's id, its rank from 1, and its probability."""

    def compute_metric(logits: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        top_ids = logits.topk(top_count).indices
        token_ids = torch.cat([top_ids, top_ids.new_tensor(target_ids).expand(len(logits), -1)], dim=1)
        ranks = torch.arange(1, token_ids.shape[1] + 1, device=logits.device).repeat(len(logits), 1)
        for column, token_id in enumerate(target_ids, top_count):
            ranks[:, column] = 1 + (logits > logits[:, token_id, None]).sum(1)
        # float32 represents integers below 2²⁴ exactly.
        return torch.stack([token_ids.float(), ranks.float(), logits.softmax(1).gather(1, token_ids)], dim=2)

    return compute_metric


def decode_tokens(model: Model, token_ids: Iterable[int]) -> dict[int, str]:
    """Map each distinct id to its text, including the leading space that SentencePiece drops from a first token."""
    prefix_ids = model.tokenize_continuation("a")
    return {token_id: model.decode_continuation(prefix_ids, [token_id]) for token_id in set(token_ids)}
