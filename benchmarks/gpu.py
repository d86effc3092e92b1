"""Checks each fast path against plain transformers and times it, on random weights. Needs no network."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from common import show, sweep_with_hooks
from sae_lens import JumpReLUSAE, JumpReLUSAEConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

import basinscope
from basinscope.model.devices import release_memory
from basinscope.model.edits import AddEdit, ReplaceEdit
from basinscope.model.engine import Engine
from basinscope.model.engine.self_check import TOLERANCE
from basinscope.model.prefixes import count_distinct_tokens
from basinscope.model.requests import Request
from basinscope.sae.encoder import SaeEncoder

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
_SIZE_KEYS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_PEER_TOKEN_BUDGET = 8_192
_INTERPOLATION_STEPS, _NEW_TOKENS, _SWEEP_COEFFICIENTS, _ACTIVE_FEATURES = 11, 30, 32, 60


class Shape(NamedTuple):
    model_type: str
    sizes: tuple[int, ...]
    options: dict[str, Any]
    token_count: int
    """The distinct tokens in each capture."""


_GEMMA_OPTIONS = {"num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168, "sliding_window": 1_024}
SHAPES = {
    "27b": Shape("gemma3_text", (262_208, 5_376, 21_504, 62, 32), _GEMMA_OPTIONS, 80_000),
    "8b": Shape("llama", (128_256, 4_096, 14_336, 32, 32), {"num_key_value_heads": 8}, 240_000),
    "tiny": Shape("gemma3_text", (512, 64, 128, 6, 4), {"num_key_value_heads": 2, "head_dim": 16}, 600),
}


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


def measure_sustained_flops() -> float:
    """Over about a second, after as long a warm-up, so that the card's power limit applies."""
    size, count = (8_192, 600) if DEVICE == "cuda" else (256, 10)
    matrix = torch.randn(size, size, dtype=DTYPE, device=DEVICE)
    return count * 2 * size**3 / time_call(lambda: [(matrix @ matrix).shape for _ in range(count)]).seconds


def compute_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest relative error over the first axis."""
    axes = tuple(range(1, expected.ndim))
    return float(np.sqrt(np.square(actual - expected).sum(axes) / np.square(expected).sum(axes)).max())


def draw_workloads(shape: Shape, rng: np.random.Generator) -> dict[str, list[list[int]]]:
    def draw_prompts(min_length: int, max_length: int) -> list[list[int]]:
        lengths = rng.integers(min_length, max_length + 1, max(2, 2 * shape.token_count // (min_length + max_length)))
        return [rng.integers(shape.sizes[0], size=length).tolist() for length in lengths]

    long_length = min(3_000, shape.token_count // 2)
    prefix = draw_prompts(270, 270)[0]
    return {
        "short": draw_prompts(6, 22),
        "few-shot": [prefix + suffix for suffix in draw_prompts(10, 26)],
        "medium": draw_prompts(30, 100),
        "long": draw_prompts(long_length, long_length),
    }


def capture_with_hooks(network: Any, prompts: list[list[int]]) -> tuple[torch.Tensor, np.ndarray]:
    """The peer: batches by a token budget, right padding with no mask, no output head, no sync and no store."""
    blocks, order = network.model.layers, np.argsort([-len(prompt) for prompt in prompts], kind="stable").tolist()
    shape = len(prompts), len(blocks), network.config.hidden_size
    states, gathered, start = torch.empty(shape, dtype=DTYPE, pin_memory=DEVICE == "cuda"), [], 0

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


def interpolate_with_generate(network: Any, prompt: list[int], layer: int, states: np.ndarray) -> list[list[int]]:
    """The peer: `generate` with a hook, and every coefficient in one batch."""

    def replace_last_state(_, __, hidden):
        if hidden.shape[1] > 1:
            hidden[:, -1] = torch.tensor(states)

    token_ids = torch.tensor([prompt] * len(states), device=DEVICE)
    with network.model.layers[layer].register_forward_hook(replace_last_state):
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
    """The whole of `capture_prompts`, for every layer. The output is the first prompts' last-token states."""
    table = pd.DataFrame({"text": [" ".join(map(str, prompt)) for prompt in prompts]})
    with tempfile.TemporaryDirectory() as directory:
        seconds = time_call(
            lambda: basinscope.capture_prompts(table, model, directory, tokens="last"), warm_up=False
        ).seconds
        store = basinscope.open(directory)
        return Timing(np.stack([store.vectors(layer, rows=range(checked_count)) for layer in store.layers]), seconds)


def select_first_logits(logits: torch.Tensor, _: object = None) -> torch.Tensor:
    return logits[:, :256]


def benchmark_model(shape: Shape, flops: float, *, compile_blocks: bool) -> Iterator[dict[str, object]]:
    sizes = dict(zip(_SIZE_KEYS, shape.sizes, strict=True))
    config = AutoConfig.for_model(shape.model_type, **sizes, **shape.options, max_position_embeddings=8_192)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        network = AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
    network.generation_config = GenerationConfig(pad_token_id=0)  # with no end token, every run is equally long
    blocks, rng = network.model.layers, np.random.default_rng(0)
    seconds_per_token = 2 * sum(weight.numel() for weight in blocks.parameters()) / flops
    workloads = draw_workloads(shape, rng)

    # The engine takes the network over, so the peers run first. A peer's time is linear, so it runs on a sample.
    capture_with_hooks(network, workloads["short"][:600])
    peers = {}
    for name, prompts in workloads.items():
        sample = prompts[: max(2, len(prompts) * shape.token_count // (3 * sum(map(len, prompts))))]
        (states, order), seconds = time_call(lambda sample=sample: capture_with_hooks(network, sample), warm_up=False)
        peers[name] = Timing(states[order[:128]].float().numpy().swapaxes(0, 1), seconds * len(prompts) / len(sample))
    layer, prompt = 2 * len(blocks) // 3, workloads["medium"][0]
    start, end = peers["medium"].output[layer, :2]
    states = np.linspace(start, end, _INTERPOLATION_STEPS, dtype=np.float32)
    generated = time_call(lambda: interpolate_with_generate(network, prompt, layer, states))
    vectors = np.linspace(0 * start, end - start, _SWEEP_COEFFICIENTS, dtype=np.float32)
    sweep_layers = range(len(blocks))[:: max(1, len(blocks) // 12)][:12]
    swept = time_call(
        lambda: sweep_with_hooks(
            network, blocks, prompt[:12], dict.fromkeys(sweep_layers, vectors), select_first_logits
        )
    )

    engine = Engine(network)
    requests = [Request(prompt, [ReplaceEdit(layer, state)], max_new_tokens=_NEW_TOKENS) for state in states]
    responses, seconds = time_call(lambda: engine.run(requests))
    # In bfloat16, rounding can change a near tie and every token after it, so only the first tokens must agree.
    differs = np.array([response.new_tokens for response in responses]) != generated.output
    assert differs[:, :2].mean() < 0.5 and (torch.float32 != DTYPE or not differs.any()), "the tokens differ"
    yield create_row(
        f"interpolation, {_INTERPOLATION_STEPS} × {_NEW_TOKENS}", seconds, generated.seconds, differs.mean()
    )

    edits = [AddEdit(sweep_layer, vector) for sweep_layer in sweep_layers for vector in vectors]
    requests = [Request(prompt[:12], [edit], metric=select_first_logits) for edit in edits]
    responses, seconds = time_call(lambda: engine.run(requests))
    error = compute_error(np.array([[response.value for response in responses]]), swept.output[None])
    assert error < TOLERANCE[DTYPE], f"the sweep differs from plain transformers by {error}"
    yield create_row(f"sweep, {len(sweep_layers)} × {_SWEEP_COEFFICIENTS}", seconds, swept.seconds, error)

    with tempfile.TemporaryDirectory() as directory:
        model = wrap_as_model(engine, directory)
        for mode in ("eager", "compiled") if compile_blocks else ("eager",):
            if mode == "compiled":
                print(f"Compilation: {time_call(engine.compile_blocks, warm_up=False).seconds:.0f} s", flush=True)
            time_capture(model, workloads["short"][:1_000], 1)
            for name, prompts in workloads.items():
                actual, seconds = time_capture(model, prompts, peers[name].output.shape[1])
                error = compute_error(actual, peers[name].output)
                assert error < TOLERANCE[DTYPE], f"the {name} capture differs from plain transformers by {error}"
                token_count = count_distinct_tokens(prompts)
                yield create_row(f"capture, {len(prompts)} {name}, {mode}", seconds, peers[name].seconds, error) | {
                    "tokens/s": token_count / seconds,
                    "of matmul": token_count * seconds_per_token / seconds,
                }
    assert not engine.list_notes(), engine.list_notes()


def benchmark_sae(width: int, feature_count: int, vector_count: int) -> dict[str, object]:
    """A JumpReLU SAE in float32, on vectors with a large common component, a window at a time as `sae encode` does."""
    module = JumpReLUSAE(JumpReLUSAEConfig(width, feature_count, device=DEVICE, apply_b_dec_to_input=False))
    rng = np.random.default_rng(0)
    mean = 5 * rng.standard_normal(width, dtype=np.float32)
    vectors = mean + rng.standard_normal((vector_count, width), dtype=np.float32)
    module.b_enc.copy_(-torch.tensor(mean, device=DEVICE) @ module.W_enc)
    activations = torch.tensor(vectors[:64], device=DEVICE) @ module.W_enc + module.b_enc
    module.threshold.fill_(activations.topk(_ACTIVE_FEATURES).values[:, -1].mean())
    windows = np.split(vectors, vector_count // 256)

    def encode_with_sae_lens(window: np.ndarray) -> torch.Tensor:
        """With `decode`, since ours also measures the fit."""
        module.decode(codes := module.encode(torch.tensor(window, device=DEVICE)))
        return codes.to_sparse().cpu()

    expected, peer_seconds = time_call(lambda: list(map(encode_with_sae_lens, windows)))
    sae = SaeEncoder(module)
    sae.use_screening = True
    actual, seconds = time_call(lambda: [sae.encode(window)[0] for window in windows])
    error = compute_error(actual[-1].toarray()[None], expected[-1].to_dense().numpy()[None])
    assert error < 2e-2 and not sae.notes, (
        f"the codes differ by {error}"
    )  # rounding can move a feature at its threshold
    return create_row(f"SAE encoding, {vector_count} vectors", seconds, peer_seconds, error)


def create_row(work: str, seconds: float, peer_seconds: float, error: float) -> dict[str, object]:
    row = {"work": work, "seconds": seconds, "peer": peer_seconds, "ratio": peer_seconds / seconds, "error": error}
    print(f"{work}: {seconds:.2f} s beside {peer_seconds:.2f} s", flush=True)
    return row


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", choices=[*SHAPES, "sae"], help="default: 27b, 8b and sae")
    parser.add_argument("--tiny", action="store_true", help="small shapes that run on a CPU")
    parser.add_argument("--no-compile", action="store_true", help="leave out the captures on compiled blocks")
    arguments = parser.parse_args()
    os.environ.setdefault("BASINSCOPE_CUDA_FAST_PATHS", "1")
    if not arguments.tiny and DEVICE == "cpu":
        parser.error("the full shapes need a CUDA GPU with 80 GB; pass --tiny")
    flops, rows = measure_sustained_flops(), []
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", DTYPE, f"{flops / 1e12:.3g} TFLOPS sustained")
    for name in ["tiny", "sae"] if arguments.tiny else arguments.shapes or ["27b", "8b", "sae"]:
        if name == "sae":
            rows.append(
                {"shape": name} | benchmark_sae(*((64, 2_048, 256) if arguments.tiny else (5_376, 262_144, 8_192)))
            )
        else:
            compile_blocks = DEVICE == "cuda" and not arguments.no_compile
            rows += [
                {"shape": name} | row for row in benchmark_model(SHAPES[name], flops, compile_blocks=compile_blocks)
            ]
        release_memory()
    show(rows)


if __name__ == "__main__":
    main()
