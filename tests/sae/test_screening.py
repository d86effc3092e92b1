"""Screened SAE encoding against sae-lens's dense product."""

import numpy as np
import pytest
import torch
from sae_lens import JumpReLUSAE, JumpReLUSAEConfig, StandardSAE, StandardSAEConfig

from basinscope.sae import screening
from basinscope.sae.encoder import SaeEncoder

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def create_case(architecture, scale, seed, **options):
    """An SAE whose features have unequal norms, and vectors with a large common component."""
    torch.manual_seed(seed)
    classes = (JumpReLUSAE, JumpReLUSAEConfig) if architecture == "jumprelu" else (StandardSAE, StandardSAEConfig)
    module = classes[0](classes[1](48, 2_000, device=DEVICE, **options)).requires_grad_(False)
    vectors = scale * (torch.randn(200, 48, device=DEVICE) + 10 * torch.randn(48, device=DEVICE))
    module.W_enc.mul_(torch.rand(2_000, device=DEVICE) + 0.05)
    module.W_enc[:, 7] = 0
    module.b_dec.normal_(std=1 if "normalize_activations" in options else scale)
    activations = module.process_sae_in(vectors) @ module.W_enc
    margins = 2.7 * activations.std(dim=0)
    module.b_enc.copy_(-activations.mean(dim=0) - (0 if architecture == "jumprelu" else margins))
    if architecture == "jumprelu":
        module.threshold.copy_(margins)
    return module, vectors


def encode_screened(module, vectors):
    sae = SaeEncoder(module)
    sae.use_screening = True
    return sae, *sae.encode(vectors.cpu().numpy())


@pytest.mark.parametrize("scale", [1e-3, 1, 1e5])
@pytest.mark.parametrize("options", [{}, {"apply_b_dec_to_input": False}, {"normalize_activations": "layer_norm"}])
@pytest.mark.parametrize("architecture", ["jumprelu", "standard"])
def test_screening_finds_the_dense_active_set(architecture, scale, options, monkeypatch):
    module, vectors = create_case(architecture, scale, len(options), **options)
    expected = module.encode(vectors)
    expected_errors = (module.decode(expected) - vectors).square().sum(dim=1).cpu()
    monkeypatch.setattr(SaeEncoder, "_encode_dense", None)
    sae, codes, fit = encode_screened(module, vectors)
    assert not sae.notes and codes.nnz > 500
    assert np.array_equal(codes.toarray() > 0, expected.cpu() > 0)
    assert np.allclose(codes.toarray(), expected.cpu(), atol=1e-4 * expected.max().item())
    assert np.allclose(fit[:, 0], expected_errors, rtol=1e-3)


def test_screening_that_misses_features_is_disabled_with_a_note(monkeypatch):
    monkeypatch.setattr(screening, "_COSINE_MARGIN", -0.1)
    module, vectors = create_case("jumprelu", 1, 0)
    sae, codes, _ = encode_screened(module, vectors)
    assert np.allclose(codes.toarray(), module.encode(vectors).cpu(), atol=1e-4)
    assert len(sae.notes) == 1 and "differed" in sae.notes[0]


def test_dense_codes_skip_the_gather():
    module, vectors = create_case("jumprelu", 1, 0)
    module.threshold.zero_()
    assert screening.ScreenedEncoder(module, vectors).encode(module.process_sae_in(vectors)) is None
    assert np.allclose(encode_screened(module, vectors)[1].toarray(), module.encode(vectors).cpu(), atol=1e-4)
