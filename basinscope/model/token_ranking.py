"""Ranks the next token's candidates on the device, and decodes single tokens."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from basinscope.model.requests import LogitMetric

if TYPE_CHECKING:
    from basinscope.model.loading import Model


def create_ranking_metric(top_count: int, target_ids: Sequence[int]) -> LogitMetric:
    """Each value is `[top_count + len(target_ids), 3]`: a token's id, its rank from 1, and its probability."""
    return lambda logits, _: _rank_tokens(logits, logits.softmax(1), top_count, target_ids)


def create_selection_metric(token_ids: Sequence[int]) -> LogitMetric:
    """Each value holds the log-probability of each of `token_ids`, and then the id of the top token."""
    return lambda logits, _: torch.cat([logits.log_softmax(1)[:, token_ids], logits.argmax(1, keepdim=True)], dim=1)


def rank_scores(scores: np.ndarray, top_count: int, target_ids: Sequence[int]) -> np.ndarray:
    """The values of `create_ranking_metric`, with each token's score in place of its probability."""
    tensor = torch.from_numpy(scores)
    return _rank_tokens(tensor, tensor, top_count, target_ids).numpy()


def _rank_tokens(scores: torch.Tensor, values: torch.Tensor, top_count: int, target_ids: Sequence[int]) -> torch.Tensor:
    top_ids = scores.topk(min(top_count, scores.shape[1])).indices
    token_ids = torch.cat([top_ids, top_ids.new_tensor(target_ids).expand(len(scores), -1)], dim=1)
    ranks = torch.arange(1, token_ids.shape[1] + 1, device=scores.device).repeat(len(scores), 1)
    for column, token_id in enumerate(target_ids, top_ids.shape[1]):
        ranks[:, column] = 1 + (scores > scores[:, token_id, None]).sum(1)
    # float32 represents integers below 2²⁴ exactly.
    return torch.stack([token_ids.float(), ranks.float(), values.gather(1, token_ids)], dim=2)


def decode_tokens(model: Model, token_ids: Iterable[int]) -> dict[int, str]:
    """Map each distinct id to its text, including the leading space that SentencePiece drops from a first token."""
    prefix_ids = model.tokenize_continuation("a")
    return {token_id: model.decode_continuation(prefix_ids, [token_id]) for token_id in set(token_ids)}
