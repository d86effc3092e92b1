"""Encodes with a JumpReLU or ReLU SAE by screening in float16, and computing only the candidates in float32.

A feature is active if `x · w + b` exceeds its threshold. With `x - center` and `w` scaled to unit length, their
float16 product is within `_COSINE_MARGIN` of the exact cosine. So a feature whose product is further than that below
its threshold is certainly inactive, and the codes are those of the dense float32 product.
"""

from typing import Any

import torch

# Two inputs and the output round by 2**-11 each, and cuBLAS may round partial sums too.
_COSINE_MARGIN = 2**-9
_FLOAT32_MARGIN = 2**-16
# A gathered row costs about as much as 400 entries of the dense product.
_MAX_CANDIDATE_FRACTION = 1 / 400
_MIN_CANDIDATE_LIMIT = 1 << 12
_GATHER_VALUES = 1 << 27


class ScreenedEncoder:
    def __init__(self, module: Any, sample: torch.Tensor) -> None:
        """`sample` holds typical outputs of `process_sae_in`. Subtracting their median tightens the bound."""
        # A feature's weights are made contiguous. The module keeps a view of them, so they are not held twice.
        self._weights = module.W_enc.data.T.contiguous()
        module.W_enc.data = self._weights.T
        self._bias = module.b_enc.data
        self._threshold = getattr(module, "threshold", torch.zeros_like(self._bias)).data.clamp(min=0)
        self._center = sample.median(dim=0).values
        norms = self._weights.norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
        self._unit_weights = torch.empty_like(self._weights, dtype=torch.float16)
        torch.div(self._weights, norms[:, None], out=self._unit_weights)
        distances = (self._threshold - self._bias - self._weights @ self._center) / norms
        self._distances = distances - _FLOAT32_MARGIN * self._center.norm()
        """How far an input must lie from the center, along each feature, to activate it."""

    def encode(self, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The `[2, count]` indices and the values of the active features, or None if a dense product is cheaper."""
        offsets = inputs - self._center
        inverse_norms = 1 / offsets.norm(dim=1).clamp(min=1e-15)
        cosines = (offsets * inverse_norms[:, None]).half() @ self._unit_weights.T
        cutoffs = torch.addr(inputs.new_full((), -_COSINE_MARGIN), inverse_norms, self._distances)
        is_candidate = ~(cosines <= cutoffs)  # NaN stays a candidate, so that the caller sees it
        if is_candidate.sum() > max(_MIN_CANDIDATE_LIMIT, _MAX_CANDIDATE_FRACTION * is_candidate.numel()):
            return None
        indices = is_candidate.nonzero().T
        batches = indices.split(max(1, _GATHER_VALUES // inputs.shape[1]), dim=1)
        values = torch.cat([(inputs[rows] * self._weights[features]).sum(dim=1) for rows, features in batches])
        values += self._bias[indices[1]]
        is_active = ~(values <= self._threshold[indices[1]])
        return indices[:, is_active], values[is_active]
