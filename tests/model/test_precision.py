"""float32 is IEEE float32, whatever the caller has set in torch."""

import threading
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch

import basinscope
from basinscope.model.devices import use_ieee_float32
from tests.support.tiny_models import save_adapter

BACKENDS = torch.backends
OPERATORS = BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv
SETTINGS = {
    "default": lambda: None,
    "high": lambda: torch.set_float32_matmul_precision("high"),  # as TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 does
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
    "operator": lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
    "generic": lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
}


def get_precisions():
    return [operator.fp32_precision for operator in OPERATORS]


@pytest.fixture(autouse=True)
def reset_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    BACKENDS.fp32_precision = "none"


class Tf32Emulation(torch.overrides.TorchFunctionMode):
    """Rounds the operands of float32 products to TF32's 10 bits wherever cuBLAS would."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_product = getattr(function, "__name__", "") in ("linear", "matmul", "__matmul__", "addmm", "mm", "bmm")
        if is_product and BACKENDS.cuda.matmul.fp32_precision == "tf32":
            args = [self.round(x) if torch.is_tensor(x) and x.dtype == torch.float32 else x for x in args]
        return function(*args, **kwargs or {})

    @staticmethod
    def round(tensor):
        return tensor if tensor.is_meta else tensor + (tensor.half().float() - tensor).detach()


@pytest.mark.parametrize("setting", SETTINGS)
def test_settings_are_overridden_and_restored(setting):
    SETTINGS[setting]()
    expected = get_precisions()
    with use_ieee_float32():
        assert set(get_precisions()) == {"ieee"}
        assert not BACKENDS.cuda.matmul.allow_tf32 and not BACKENDS.cudnn.allow_tf32
    assert get_precisions() == expected
    if setting in ("high", "medium"):
        assert torch.get_float32_matmul_precision() == setting


def test_the_last_thread_to_exit_restores_the_settings():
    SETTINGS["high"]()
    override = use_ieee_float32()
    with use_ieee_float32():
        (thread := threading.Thread(target=override.__enter__)).start()
        thread.join()
    assert BACKENDS.cuda.matmul.fp32_precision == "ieee"
    override.__exit__(None, None, None)
    assert BACKENDS.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.slow
def test_results_do_not_depend_on_tf32_or_autocast(tmp_path, checkpoint):
    prompts = pd.DataFrame({"text": [f"number {number * 37}" for number in range(24)]})
    adapter, matrix = save_adapter(checkpoint("llama"), tmp_path / "lora"), torch.rand(32, 32)

    def compute_results(name, context):
        path, sae = tmp_path / name, tmp_path / f"{name}-sae"
        with context:
            model = basinscope.load_model(adapter, dtype="float32")
            basinscope.capture_prompts(prompts, model, path, layer=1, tokens="last")
            basinscope.sae_train(path, sae, layer=1, features=64, k=4, steps=5)
            fit = basinscope.sae_encode(path, sae).rows["relative_error"]
            assert model.engine.list_notes() == []
            return (matrix @ matrix).float(), basinscope.open(path).vectors(1), fit

    product, *expected = compute_results("ieee", nullcontext())
    SETTINGS["high"]()
    for name, context in ("tf32", Tf32Emulation()), ("autocast", torch.autocast("cpu")):
        reduced_product, *actual = compute_results(name, context)
        assert not torch.allclose(reduced_product, product, rtol=1e-5)
        for actual_values, expected_values in zip(actual, expected, strict=True):
            np.testing.assert_allclose(actual_values, expected_values, rtol=1e-6, atol=1e-6)
