"""RMS normalization in one kernel, in place of the seven or more that transformers launches."""

import torch
from torch.nn.functional import rms_norm


class FusedRMSNorm(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, eps: float, *, adds_one: bool) -> None:
        """With `adds_one` the scale is `1 + weight`, as in Gemma."""
        super().__init__()
        self.weight, self._eps, self._adds_one = weight, eps, adds_one

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if hidden.ndim == 4 and not hidden.is_contiguous():  # the heads of a query or key, transposed
            return self._normalize(hidden.transpose(1, 2)).transpose(1, 2)
        return self._normalize(hidden)

    def _normalize(self, hidden: torch.Tensor) -> torch.Tensor:
        if not self._adds_one:
            return rms_norm(hidden, hidden.shape[-1:], self.weight, self._eps)
        # `1 + weight` in half precision would round away the low bits of a small weight.
        normalized = rms_norm(hidden, hidden.shape[-1:], None, self._eps)
        return torch.addcmul(normalized, normalized, self.weight)


def fuse_norm(module: torch.nn.Module) -> torch.nn.Module:
    """The fused equivalent of an RMS norm of transformers, or `module` if it has none."""
    weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    is_rms_norm = type(module).__name__.endswith("RMSNorm") and not module._forward_hooks
    if not is_rms_norm or not isinstance(weight, torch.Tensor) or weight.ndim != 1 or not isinstance(eps, float):
        return module
    sample = torch.linspace(-1, 3, len(weight), dtype=weight.dtype, device=weight.device)[None]
    expected = module(sample).float()
    # With large weights both variants are within the tolerance, so the nearer one is selected first.
    variants = (FusedRMSNorm(weight, eps, adds_one=adds_one) for adds_one in (False, True))
    fused = min(variants, key=lambda variant: (variant(sample).float() - expected).norm().item())
    is_equal = torch.allclose(fused(sample).float(), expected, 4 * torch.finfo(weight.dtype).eps, 1e-2)
    return fused if is_equal else module
