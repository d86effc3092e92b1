"""The rows of gpu.py: each checks one piece of work against its peer, and times both."""

import copy
import os
import tempfile
import time
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from common import sweep_with_hooks
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

import basinscope
from basinscope.model.devices import release_memory, use_ieee_float32
from basinscope.model.edits import AddEdit
from basinscope.model.engine import Engine
from basinscope.model.engine.self_check import TOLERANCE
from basinscope.model.prefixes import count_distinct_tokens
from basinscope.model.requests import Request
from basinscope.sae.encoder import SaeEncoder

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Cards before Ampere only emulate bfloat16.
DTYPE = torch.float32 if DEVICE == "cpu" else torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
_SIZE_KEYS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_PEER_TOKEN_BUDGET = 8_192
_ACTIVATION_BYTES = 6 << 30
_CAPTURE_SECONDS, _PEER_SECONDS = 2.5, 1
"""The size of a capture and of its peer's sample, as their time at the card's sustained matrix throughput."""
_CHECKED_TOKENS = 1_000
_MAX_ERROR_RATIO = 1.5
"""A capture's error against float32 may be this multiple of the peer's. Both grow with the depth."""
_DECODED_COEFFICIENTS, _NEW_TOKENS, _SWEEP_COEFFICIENTS, _ACTIVE_FEATURES = 16, 30, 32, 60

_GEMMA_OPTIONS = {"num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168, "sliding_window": 1_024}
MODEL_SHAPES = {
    "27b": ("gemma3_text", (262_208, 5_376, 21_504, 62, 32), _GEMMA_OPTIONS),
    "8b": ("llama", (128_256, 4_096, 14_336, 32, 32), {"num_key_value_heads": 8}),
    "tiny": ("gemma3_text", (512, 64, 128, 6, 4), {"num_key_value_heads": 2, "head_dim": 16}),
}
SAE_SHAPES = {"sae": (5_376, 262_144, 4_096), "tiny-sae": (64, 2_048, 256)}
"""The width, the features, and the vectors to encode."""


class Timing(NamedTuple):
    output: Any
    seconds: float


def time_call(function: Callable[[], object], *, warm_up: bool = True) -> Timing:
    for _ in range(1 + warm_up):
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        output = function()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
    return Timing(output, time.perf_counter() - start)


@cache
def measure_sustained_flops() -> float:
    """Over about a second, after as long a warm-up, so that the card's power limit applies."""
    size, seconds = (8_192, 1) if DEVICE == "cuda" else (256, 0.01)
    matrix = torch.randn(size, size, dtype=DTYPE, device=DEVICE)
    count = 1 + int(seconds / time_call(lambda: matrix @ matrix).seconds)
    flops = count * 2 * size**3 / time_call(lambda: [(matrix @ matrix).shape for _ in range(count)]).seconds
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", DTYPE, f"{flops / 1e12:.3g} TFLOPS sustained")
    return flops


def get_free_bytes() -> int:
    release_memory()
    return torch.cuda.mem_get_info()[0] if DEVICE == "cuda" else 2 * _ACTIVATION_BYTES


def create_network(shape: str, device: str, block_count: int | None = None) -> Any:
    model_type, sizes, options = MODEL_SHAPES[shape]
    settings = dict(zip(_SIZE_KEYS, sizes, strict=True)) | ({"num_hidden_layers": block_count} if block_count else {})
    config = AutoConfig.for_model(model_type, **settings, **options, max_position_embeddings=8_192)
    torch.manual_seed(0)
    with torch.device(device):
        network = AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
    network.generation_config = GenerationConfig(pad_token_id=0)  # with no end token, every run is equally long
    return network


def count_fitting_blocks(shape: str, free_bytes: int) -> int:
    """A smaller card gets fewer blocks of the same width, so each kernel keeps its shape."""
    network = create_network(shape, "meta")
    blocks = network.model.layers
    total_bytes, block_bytes = (sum(weight.nbytes for weight in module.parameters()) for module in (network, blocks[0]))
    excess_bytes = max(0, total_bytes + _ACTIVATION_BYTES - free_bytes)
    return max(2, len(blocks) - -(-excess_bytes // block_bytes))


def compute_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest relative error over the first axis."""
    axes = tuple(range(1, expected.ndim))
    return float(np.sqrt(np.square(actual - expected).sum(axes) / np.square(expected).sum(axes)).max())


def capture_with_hooks(
    network: Any, prompts: list[list[int]], dtype: torch.dtype = DTYPE
) -> tuple[torch.Tensor, np.ndarray]:
    """The peer: batches by a token budget, right padding with no mask, no output head, no sync and no store."""
    blocks, order = network.model.layers, np.argsort([-len(prompt) for prompt in prompts], kind="stable").tolist()
    shape = len(prompts), len(blocks), network.config.hidden_size
    states, gathered, start = torch.empty(shape, dtype=dtype, pin_memory=DEVICE == "cuda"), [], 0

    def copy_to_device(values: list) -> torch.Tensor:
        return torch.tensor(values, pin_memory=DEVICE == "cuda").to(DEVICE, non_blocking=True)

    handles = [b.register_forward_hook(lambda *args: gathered.append(args[2].flatten(0, 1)[rows])) for b in blocks]
    while start < len(order):
        length = len(prompts[order[start]])
        batch = [prompts[index] for index in order[start : start + max(1, _PEER_TOKEN_BUDGET // length)]]
        rows = copy_to_device([row * length + len(prompt) - 1 for row, prompt in enumerate(batch)])
        network.model(copy_to_device([prompt + [0] * (length - len(prompt)) for prompt in batch]), use_cache=False)
        states[start : start + len(batch)].copy_(torch.stack(gathered, dim=1), non_blocking=True)
        gathered.clear()
        start += len(batch)
    for handle in handles:
        handle.remove()
    return states, np.argsort(order)


def copy_network(network: Any) -> Any:
    """The copy shares the weights."""
    return copy.deepcopy(network, {id(weight): weight for weight in network.parameters()})


def compute_float32_states(network: Any, prompts: list[list[int]]) -> np.ndarray:
    """The reference: `[layers, prompts, width]` at the last token, from float32 arithmetic on the same weights."""
    reference = copy_network(network)
    for module in reference.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = lambda hidden, weight=module.weight: hidden @ weight.float().T
    reference.model.embed_tokens.register_forward_hook(lambda *args: args[2].float())
    with use_ieee_float32():
        states, order = time_call(lambda: capture_with_hooks(reference, prompts, torch.float32), warm_up=False).output
    return states[order].numpy().swapaxes(0, 1)


def generate_with_hook(network: Any, prompt: list[int], layer: int, vectors: np.ndarray) -> list[list[int]]:
    """The peer: `generate` with every coefficient in one batch, steered from the prompt's last token on."""
    shifts, token_ids = torch.tensor(vectors, device=DEVICE), torch.tensor([prompt] * len(vectors), device=DEVICE)

    def add_shifts(_, __, hidden):
        hidden[:, -1] += shifts

    with network.model.layers[layer].register_forward_hook(add_shifts):
        output = network.generate(token_ids, attention_mask=torch.ones_like(token_ids), max_new_tokens=_NEW_TOKENS)
    return output[:, len(prompt) :].tolist()


def wrap_as_model(engine: Engine, directory: str) -> Any:
    """A model for `capture_prompts`, whose tokenizer reads token ids written as numbers."""
    config = engine.adapter.config
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(config.vocab_size)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    config.save_pretrained(directory)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    Path(directory, "model.safetensors").touch()
    model = basinscope.load_model(directory)
    model.engine = engine
    return model


def time_capture(model: Any, prompts: list[list[int]], checked_count: int) -> Timing:
    """The whole of a default `capture_prompts`. The output is the first prompts' last-token states."""
    table = pd.DataFrame({"text": [" ".join(map(str, prompt)) for prompt in prompts]})
    with tempfile.TemporaryDirectory() as directory:
        seconds = time_call(lambda: basinscope.capture_prompts(table, model, directory), warm_up=False).seconds
        store = basinscope.open(directory)
        vectors = [store.vectors(layer, tokens="last", rows=range(checked_count)) for layer in store.layers]
        return Timing(
            np.stack([v for v, layer in zip(vectors, store.layers, strict=True) if layer != "embed"]), seconds
        )


def select_first_logits(logits: torch.Tensor, _: object = None) -> torch.Tensor:
    return logits[:, :256]


def create_row(seconds: float, peer_seconds: float, error: float, tolerance: float) -> dict[str, object]:
    if not error <= tolerance:
        raise ValueError(
            f"The output differs from the expected one by {error:.3g}, above the tolerance {tolerance:.3g}."
        )
    return {"seconds": seconds, "peer": peer_seconds, "ratio": peer_seconds / seconds, "error": float(error)}


class ModelBenchmark:
    """A plain network for the peers, and an engine for each mode. They all share one copy of the weights."""

    def __init__(self, shape: str) -> None:
        flops = measure_sustained_flops()
        self.shape, self._network = shape, create_network(shape, DEVICE, count_fitting_blocks(shape, get_free_bytes()))
        self._blocks, self._directory = self._network.model.layers, tempfile.TemporaryDirectory()
        self._tokens_per_second = flops / (2 * sum(weight.numel() for weight in self._blocks.parameters()))
        self._models: dict[str, Any] = {}
        self._peers: dict[str, Timing] = {}
        capture_with_hooks(self._network, self._draw_prompts("short")[:600])

    def run_row(self, work: str, mode: str) -> dict[str, object]:
        model = self._get_model(mode)
        run = {"decoding": self._run_decoding, "sweep": self._run_sweep}.get(work, self._run_capture)
        row = run(model, work)
        if notes := model.engine.list_notes():
            raise RuntimeError(" ".join(notes))
        return {"blocks": len(self._blocks)} | row

    def _get_model(self, mode: str) -> Any:
        if mode not in self._models:
            engine = Engine(copy_network(self._network))
            if mode == "compiled":
                print(f"Compilation: {time_call(engine.compile_blocks, warm_up=False).seconds:.0f} s", flush=True)
            self._models[mode] = wrap_as_model(engine, self._directory.name)
            time_capture(self._models[mode], self._draw_prompts("short")[:1_000], 1)
        return self._models[mode]

    def _get_peer(self, work: str, run: Callable[[], Timing]) -> Timing:
        if work not in self._peers:
            self._peers[work] = run()
        return self._peers[work]

    def _draw_prompts(self, work: str) -> list[list[int]]:
        token_count = 600 if self.shape == "tiny" else int(_CAPTURE_SECONDS * self._tokens_per_second)
        long_length = min(3_000, token_count // 2)
        low, high = {"short": (6, 22), "few-shot": (10, 26), "medium": (30, 100)}.get(work, (long_length, long_length))
        rng, vocabulary_size = np.random.default_rng(0), self._network.config.vocab_size
        prefix = rng.integers(vocabulary_size, size=270 if work == "few-shot" else 0).tolist()
        lengths = rng.integers(low, high + 1, max(2, 2 * token_count // (low + high)))
        return [prefix + rng.integers(vocabulary_size, size=length).tolist() for length in lengths]

    def _run_capture(self, model: Any, work: str) -> dict[str, object]:
        prompts = self._draw_prompts(work)

        def run_peer() -> Timing:
            """Its time is linear in the prompts, so it runs on a sample."""
            fraction = _PEER_SECONDS * self._tokens_per_second / sum(map(len, prompts))
            sample = prompts[: max(2, int(fraction * len(prompts)))]
            (states, order), seconds = time_call(lambda: capture_with_hooks(self._network, sample), warm_up=False)
            checked = sample[: max(1, _CHECKED_TOKENS // len(sample[0]))]
            expected = compute_float32_states(self._network, checked)
            error = compute_error(states[order[: len(checked)]].float().numpy().swapaxes(0, 1), expected)
            return Timing((expected, error), seconds * len(prompts) / len(sample))

        (expected, peer_error), peer_seconds = self._get_peer(work, run_peer)
        actual, seconds = time_capture(model, prompts, expected.shape[1])
        rate = count_distinct_tokens(prompts) / seconds
        tolerance = max(_MAX_ERROR_RATIO * peer_error, TOLERANCE[torch.float32])
        row = create_row(seconds, peer_seconds, compute_error(actual, expected), tolerance)
        return row | {"peer's error": peer_error, "tokens/s": rate, "of matmul": rate / self._tokens_per_second}

    @cached_property
    def _steering(self) -> tuple[list[int], int, np.ndarray]:
        """A prompt, a layer, and the difference between two prompts' states there."""
        prompts, layer = self._draw_prompts("medium")[:2], 2 * len(self._blocks) // 3
        states = time_call(lambda: capture_with_hooks(self._network, prompts)[0], warm_up=False).output
        return prompts[0], layer, (states[0, layer] - states[1, layer]).float().numpy()

    def _run_decoding(self, model: Any, work: str) -> dict[str, object]:
        prompt, layer, direction = self._steering
        vectors = np.linspace(0 * direction, direction, _DECODED_COEFFICIENTS, dtype=np.float32)
        peer = self._get_peer(
            work, lambda: time_call(lambda: generate_with_hook(self._network, prompt, layer, vectors))
        )
        requests = [Request(prompt, [AddEdit(layer, v, onward=True)], max_new_tokens=_NEW_TOKENS) for v in vectors]
        responses, seconds = time_call(lambda: model.engine.run(requests))
        differs = np.array([response.new_tokens for response in responses]) != peer.output
        if torch.float32 == DTYPE:
            return create_row(seconds, peer.seconds, differs.mean(), 0)
        # In half precision, rounding can change a near tie and every token after it, so only the first must agree.
        return create_row(seconds, peer.seconds, differs[:, :2].mean(), 0.5)

    def _run_sweep(self, model: Any, work: str) -> dict[str, object]:
        prompt, _, direction = self._steering
        prompt, vectors = prompt[:12], np.linspace(0 * direction, direction, _SWEEP_COEFFICIENTS, dtype=np.float32)
        vectors_by_layer = dict.fromkeys(range(len(self._blocks))[:: max(1, len(self._blocks) // 12)][:12], vectors)
        arguments = self._network, self._blocks, prompt, vectors_by_layer, select_first_logits
        peer = self._get_peer(work, lambda: time_call(lambda: sweep_with_hooks(*arguments)))
        edits = [AddEdit(layer, vector) for layer in vectors_by_layer for vector in vectors]
        requests = [Request(prompt, [edit], metric=select_first_logits) for edit in edits]
        responses, seconds = time_call(lambda: model.engine.run(requests))
        error = compute_error(np.array([[response.value for response in responses]]), peer.output[None])
        return create_row(seconds, peer.seconds, error, TOLERANCE[DTYPE])


class SaeBenchmark:
    """A JumpReLU SAE in float32, on vectors with a large common component, a window at a time as `sae encode` does."""

    def __init__(self, shape: str) -> None:
        from sae_lens import JumpReLUSAE, JumpReLUSAEConfig

        self.shape, (width, feature_count, vector_count) = shape, SAE_SHAPES[shape]
        # Three float32 matrices exist while the encoder is transposed, and then a float16 one.
        while 14 * width * feature_count + (2 << 30) > get_free_bytes():
            feature_count //= 2
        config = JumpReLUSAEConfig(width, feature_count, device=DEVICE, apply_b_dec_to_input=False)
        self._module = module = JumpReLUSAE(config)
        rng = np.random.default_rng(0)
        mean = 5 * rng.standard_normal(width, dtype=np.float32)
        vectors = mean + rng.standard_normal((vector_count, width), dtype=np.float32)
        module.b_enc.copy_(-torch.tensor(mean, device=DEVICE) @ module.W_enc)
        activations = torch.tensor(vectors[:64], device=DEVICE) @ module.W_enc + module.b_enc
        module.threshold.fill_(activations.topk(_ACTIVE_FEATURES).values[:, -1].mean())
        self._windows = np.split(vectors, vector_count // 256)
        self._peer = time_call(lambda: list(map(self._encode_with_sae_lens, self._windows)))

    def _encode_with_sae_lens(self, window: np.ndarray) -> torch.Tensor:
        """With `decode`, since ours also measures the fit."""
        self._module.decode(codes := self._module.encode(torch.tensor(window, device=DEVICE)))
        return codes.to_sparse().cpu()

    def run_row(self, _: str, mode: str) -> dict[str, object]:
        sae = SaeEncoder(self._module)
        sae.use_screening = mode != "default"
        actual, seconds = time_call(lambda: [sae.encode(window)[0] for window in self._windows])
        if sae.notes:
            raise RuntimeError(" ".join(sae.notes))
        error = compute_error(actual[-1].toarray()[None], self._peer.output[-1].to_dense().numpy()[None])
        # Rounding can move a feature that lies at its threshold.
        return {"features": self._module.cfg.d_sae} | create_row(seconds, self._peer.seconds, error, 2e-2)


_current_benchmark: ModelBenchmark | SaeBenchmark | None = None


@torch.inference_mode()
def run_row(shape: str, work: str, mode: str) -> dict[str, object]:
    global _current_benchmark
    if DEVICE == "cpu" and not shape.startswith("tiny"):
        raise RuntimeError(f"The shape {shape} needs a GPU, and torch finds none. Install the build for this driver.")
    os.environ["BASINSCOPE_CUDA_FAST_PATHS"] = "0" if mode == "default" else "1"
    if _current_benchmark is None or _current_benchmark.shape != shape:
        _current_benchmark = None  # frees the previous weights
        _current_benchmark = SaeBenchmark(shape) if shape in SAE_SHAPES else ModelBenchmark(shape)
    return _current_benchmark.run_row(work, mode)
