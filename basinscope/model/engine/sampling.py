"""Selects the next token of each request, greedily or by seeded sampling, with no host sync.

Sampling uses the Gumbel-max trick twice: for one of about √V buckets of the vocabulary, then within that bucket. The
noise is drawn on the host from each request's own seed, so a request's tokens do not depend on its batch. Unlike an
inverse CDF, an argmax is also insensitive to the rounding of the logits.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import pad

from basinscope.model.adapter import ModelAdapter
from basinscope.model.requests import Sampling
from basinscope.model.transfer import copy_to_device

NON_FINITE_TOKEN = -1


class TokenSelector:
    def __init__(self, adapter: ModelAdapter, samplings: Sequence[Sampling | None], step_count: int) -> None:
        """A row whose sampling is None is greedy. `select` is valid for `step_count` calls."""
        self._samplings = {row: sampling for row, sampling in enumerate(samplings) if sampling}
        if not self._samplings:
            return
        bucket_size, device, noise = math.isqrt(adapter.logit_count - 1) + 1, adapter.device, []
        for sampling in self._samplings.values():
            # A Gumbel variate takes one output of the bit generator.
            rng = np.random.Generator(np.random.PCG64(sampling.seed).advance(sampling.first_step * 2 * bucket_size))
            noise.append(rng.gumbel(size=(step_count, 2, bucket_size)).astype(np.float32))
        self._noise = copy_to_device(np.stack(noise, axis=2), device)
        self._rows = copy_to_device(np.array(list(self._samplings)), device)
        settings = np.array([(sampling.temperature, sampling.top_p) for sampling in self._samplings.values()], float)
        self._temperatures, self._top_p = copy_to_device(settings.T[:, :, None], device)
        self._uses_top_p = settings[:, 1].min() < 1
        self._step = torch.zeros(1, dtype=torch.int64, device=device)

    def select(self, logits: torch.Tensor) -> torch.Tensor:
        """The next token of each row, or `NON_FINITE_TOKEN`."""
        maxima, token_ids = logits.max(dim=-1)
        if self._samplings:
            token_ids[self._rows] = self._sample(logits[self._rows].float(), self._noise.index_select(0, self._step)[0])
            self._step.add_(1)
        return token_ids.masked_fill(~maxima.isfinite(), NON_FINITE_TOKEN)

    def _sample(self, logits: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        logits = (logits - logits.amax(dim=1, keepdim=True)) / self._temperatures
        if self._uses_top_p:  # keep the smallest set of top tokens whose probability reaches top_p
            ranked = _sort_descending(logits)
            probabilities = ranked.softmax(dim=1)
            is_dropped = (probabilities.cumsum(dim=1) - probabilities >= self._top_p) & (self._top_p < 1)
            cutoffs = ranked.masked_fill(is_dropped, torch.inf).amin(dim=1, keepdim=True)
            logits = logits.masked_fill(logits < cutoffs, -torch.inf)
        size = noise.shape[2]
        buckets = pad(logits, (0, size * size - logits.shape[1]), value=-torch.inf).view(-1, size, size)
        bucket = (buckets.logsumexp(dim=2) + noise[0]).argmax(dim=1)
        members = buckets.gather(1, bucket[:, None, None].expand(-1, 1, size))[:, 0]
        return bucket * size + (members + noise[1]).argmax(dim=1)


def _sort_descending(values: torch.Tensor) -> torch.Tensor:
    if values.device.type == "cpu":  # NumPy's sort is vectorized, and computes no indices
        return torch.from_numpy(np.sort(values.neg().numpy(), axis=1)).neg_()
    return values.sort(dim=1, descending=True).values
