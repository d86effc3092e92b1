"""Encodes vectors with a loaded sae-lens module, and edits its features."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array, vstack
from torch.nn.functional import embedding_bag

from basinscope.core.errors import BasinscopeError, summarize_error
from basinscope.model import cuda
from basinscope.model.devices import use_ieee_float32
from basinscope.model.edits import Edit
from basinscope.model.transfer import copy_to_device
from basinscope.sae.screening import ScreenedEncoder

_CPU_CODES_PER_BATCH, _GPU_CODES_PER_BATCH = 1 << 26, 1 << 28
_SELF_CHECK_ROWS = 32
_INDEPENDENT_FEATURES = ("standard", "jumprelu")
_FEATURE_AXIS = {"W_enc": 1, "W_dec": 0, "b_enc": 0, "threshold": 0}


class SaeEncoder:
    def __init__(self, module: Any, *, is_centered: bool = False) -> None:
        """`is_centered` is for an SAE trained on TransformerLens's residuals, each of which has a mean of zero."""
        self._module = module.eval()
        module.turn_off_forward_pass_hook_z_reshaping()  # the heads are stored concatenated
        self._is_centered = is_centered
        self._architecture = module.cfg.architecture()
        self.use_screening = cuda.is_enabled(module.W_enc.device) and self._architecture in _INDEPENDENT_FEATURES
        self._screened_encoder: ScreenedEncoder | None = None
        self.notes: list[str] = []

    @use_ieee_float32()
    @torch.inference_mode()
    def encode(self, vectors: np.ndarray) -> tuple[csr_array, np.ndarray]:
        """Return the codes, and for each row the squared error and the cosine of its reconstruction."""
        module, matrices, row_metrics = self._module, [], []
        feature_count = module.cfg.d_sae
        batch_size = max(1, (_GPU_CODES_PER_BATCH if module.W_enc.is_cuda else _CPU_CODES_PER_BATCH) // feature_count)
        for start in range(0, len(vectors), batch_size):
            inputs = self._preprocess(copy_to_device(vectors[start : start + batch_size], module.W_enc.device))
            indices, values = self._encode_screened(inputs) or self._encode_dense(inputs)
            reconstructed = self._decode(indices, values, len(inputs))
            errors = (reconstructed - inputs).square().sum(dim=1)
            row_metrics.append(
                torch.stack([errors, torch.cosine_similarity(reconstructed, inputs)], dim=1).cpu().numpy()
            )
            if not np.isfinite(row_metrics[-1]).all():
                raise BasinscopeError(
                    "The SAE returned NaN or infinity, so its weights are corrupt. Download it again."
                )
            matrices.append(csr_array((values.cpu().numpy(), indices.cpu().numpy()), (len(inputs), feature_count)))
        return vstack(matrices, format="csr"), np.concatenate(row_metrics)

    def _encode_dense(self, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        codes = self._module.encode(inputs)
        indices = codes.nonzero().T
        return indices, codes[indices[0], indices[1]]

    def _encode_screened(self, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        if self.use_screening and self._screened_encoder is None:
            try:
                self._screened_encoder = self._create_screened_encoder(inputs)
            except (RuntimeError, ValueError) as error:
                self.use_screening = False
                self.notes.append(f"SAE screening is disabled, which is slower: {summarize_error(error)}.")
        if self._screened_encoder is None:
            return None
        return self._screened_encoder.encode(self._module.process_sae_in(inputs))

    def _create_screened_encoder(self, inputs: torch.Tensor) -> ScreenedEncoder:
        """Raises ValueError unless it matches sae-lens on the first inputs."""
        module, sample = self._module, inputs[:_SELF_CHECK_ROWS]
        encoder = ScreenedEncoder(module, module.process_sae_in(inputs))
        if screened := encoder.encode(module.process_sae_in(sample)):
            expected = module.encode(sample)
            actual = torch.zeros_like(expected).index_put_(tuple(screened[0]), screened[1])
            # Rounding can move one feature that lies at its threshold.
            if (~torch.isclose(actual, expected, 1e-3, 1e-4 * expected.abs().max().item())).sum() > 1:
                raise ValueError("its codes differed from those of sae-lens")
        return encoder

    def _decode(self, indices: torch.Tensor, values: torch.Tensor, row_count: int) -> torch.Tensor:
        module, shape = self._module, (row_count, self._module.cfg.d_sae)
        if self._architecture in _INDEPENDENT_FEATURES and len(values) < row_count * shape[1] / 50:
            # This reads only the decoder rows of the active features.
            offsets = torch.searchsorted(indices[0].contiguous(), torch.arange(row_count, device=values.device))
            sums = embedding_bag(indices[1], module.W_dec, offsets, mode="sum", per_sample_weights=values)
            return module.run_time_activation_norm_fn_out(sums + module.b_dec)
        if self._architecture == "topk" and not values.is_mps:
            with torch.sparse.check_sparse_tensor_invariants(False):  # some versions warn unless this is explicit
                return module.decode(torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True))
        return module.decode(values.new_zeros(shape).index_put_(tuple(indices), values))

    def _preprocess(self, states: torch.Tensor) -> torch.Tensor:
        states = states.to(self._module.device, torch.float32)
        return states - states.mean(-1, keepdim=True) if self._is_centered else states

    @use_ieee_float32()
    def compute_shift(self, states: torch.Tensor, features: np.ndarray | torch.Tensor, value: float) -> torch.Tensor:
        """Return the change in each state from setting `features` to `value`: (value − activation) × decoder row."""
        module, inputs = self._module, self._preprocess(states)
        feature_indices = copy_to_device(features, inputs.device)
        if self._architecture in _INDEPENDENT_FEATURES:
            activations = self._select_features(feature_indices).encode(inputs)
        else:
            activations = module.encode(inputs)[:, feature_indices]
        decoder_rows = module.W_dec[feature_indices]
        if getattr(module.cfg, "rescale_acts_by_decoder_norm", False):
            decoder_rows = torch.nn.functional.normalize(decoder_rows, dim=1)
        shift = (value - activations) @ decoder_rows
        # Input normalization is inverted by a scale and an offset. Only the scale applies to a difference.
        scaled, offset = module.run_time_activation_norm_fn_out(torch.stack([shift, torch.zeros_like(shift)]))
        return (scaled - offset).to(states.device)

    def _select_features(self, features: torch.Tensor) -> Any:
        """Return a copy of the module with only `features`, so that encoding costs O(len(features))."""
        subset = copy.copy(self._module)
        subset._parameters = {
            name: weight.index_select(_FEATURE_AXIS[name], features) if name in _FEATURE_AXIS else weight
            for name, weight in subset._parameters.items()
        }
        return subset


@dataclass(frozen=True, eq=False)
class SetFeaturesEdit(Edit):
    """Zeroes or clamps features, and preserves the SAE's reconstruction error."""

    sae: SaeEncoder
    features: np.ndarray
    value: float

    def apply(self, states: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        return states + self.sae.compute_shift(states, self.features, self.value)
