"""Each faster kernel against the layer that it replaces."""

import pytest
import torch
from transformers.activations import NewGELUActivation

from basinscope.model.engine import kernels
from basinscope.model.engine.kernels import SigmoidGelu, WidenedLinear, X86Linear, has_onednn
from tests.support.reference_model import compute_relative_error
from tests.support.tiny_models import WIDTH


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.skipif(not has_onednn(torch.device("cpu")), reason="needs an x86 CPU")
@pytest.mark.parametrize("avx512", [True, False])
@pytest.mark.parametrize("rows", [1, 256, 257])
@pytest.mark.parametrize("bias", [torch.linspace(-1, 1, 70), None])
def test_an_x86_layer_is_a_linear_layer(monkeypatch, avx512, rows, bias):
    monkeypatch.setattr(kernels, "_has_avx512", lambda: avx512)
    states = torch.randn(1, rows, WIDTH)
    for weight in torch.randn(70, WIDTH), torch.randn(WIDTH, 70).T:
        layer = X86Linear(weight, bias)
        expected = states.double() @ weight.double().T + (0 if bias is None else bias)
        for packed in False, True, False:
            layer.set_packed(packed)
            assert compute_relative_error(layer(states), expected) < 1e-6
            assert torch.equal(layer.weight, weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bias", [True, False])
def test_a_widened_layer_rounds_only_its_output(dtype, bias):
    layer, states = torch.nn.Linear(WIDTH, 9, bias, dtype=dtype).requires_grad_(False), torch.randn(5, WIDTH).to(dtype)
    actual = WidenedLinear(layer.weight.clone(), layer.bias.clone() if bias else None)(states)
    assert actual.dtype == dtype
    assert torch.allclose(actual.double(), layer.double()(states.double()), rtol=torch.finfo(dtype).eps, atol=1e-6)


def test_the_sigmoid_gelu_is_gpt2s():
    values = torch.cat([torch.linspace(-12, 12, 300_001), torch.tensor([-1e30, -1e4, 0, 1e4, 1e30])])[None]
    assert torch.allclose(SigmoidGelu()(values.clone()).double(), NewGELUActivation()(values.double()), 1e-6, 1e-7)
