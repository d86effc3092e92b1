"""Capture of every layer in float32, beside a sorted transformers loop and beside three libraries."""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import MODELS, Row, capture_sorted_batches, get_data_path, run_command, time_alternately
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoModelForCausalLM

import basinscope
from basinscope.model.engine.kernels import X86Linear, has_onednn

_LIBRARIES = {"transformer_lens": "TransformerLens", "nnsight": "nnsight", "lmprobe": "lmprobe"}
_PEERS_PYTHON = Path(__file__).parents[1] / ".peers/bin/python"
_BATCH_SIZES, _LARGE_RUN_BATCH_SIZES = (8, 16, 32), (16, 32)
_QUESTIONS = ("capital of", "currency of", "largest city of", "main language of", "population of", "highest peak of")


def load_workloads() -> dict[str, list[str]]:
    countries = [row["input"] for row in json.loads(get_data_path("country_capital.json").read_text("utf-8"))]
    prefix = "Answer the following geography question with a single word or number. What is the"
    return {
        "banking77": pd.read_csv(get_data_path("banking77_train.csv"))["text"].tolist()[4_000:],
        "templated": [f"{prefix} {question} {country}?" for country in countries for question in _QUESTIONS],
        "GSM8K": pd.read_json(get_data_path("gsm8k_test.jsonl"), lines=True)["question"].tolist()[500:],
    }


def compute_max_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return (np.linalg.norm(actual - expected, axis=2) / np.linalg.norm(expected, axis=2)).max()


def time_capture(model, texts: list[str]) -> tuple[float, np.ndarray]:
    """Includes tokenizing and writing the store."""
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        basinscope.capture_prompts(pd.DataFrame({"text": texts}), model, directory, tokens="last")
        seconds = time.perf_counter() - start
        return seconds, np.stack(list(map(basinscope.open(directory).vectors, range(model.block_count))))


def time_sorted_loop(network, tokenizer, texts: list[str], batch_size: int) -> tuple[float, np.ndarray]:
    blocks = next(module for module in network.children() if isinstance(module, torch.nn.ModuleList))
    start = time.perf_counter()
    states = capture_sorted_batches(network, blocks, tokenizer(texts)["input_ids"], batch_size)
    return time.perf_counter() - start, states


def time_command(name: str, texts: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        pd.DataFrame({"text": texts}).to_csv(prompt_path := f"{directory}/prompts.csv", index=False)
        return run_command("capture", prompt_path, "--model", name, "--out", f"{directory}/store", "--device", "cpu")


def measure_peak_flops() -> float:
    weight, inputs = torch.randn(3_072, 768), torch.randn(1_536, 768)
    runs = {"torch": lambda: inputs @ weight.T}
    if has_onednn(weight.device):
        (packed := X86Linear(weight, None)).set_packed(True)
        runs["oneDNN"] = partial(packed, inputs)
    return 2 * len(inputs) * weight.numel() / min(time_alternately(runs, 10).values())


def compare_with_sorted_loop(label: str, sizes: dict[str, int], batch_sizes: tuple[int, ...]) -> Iterator[Row]:
    workloads, name = load_workloads(), MODELS[label]
    model, network = basinscope.load_model(name, device="cpu"), AutoModel.from_pretrained(name, dtype=torch.float32)
    time_capture(model, workloads["banking77"][-8:])  # loads the weights before any timing
    weight_count = sum(
        weight.numel() for key, weight in network.named_parameters() if key.startswith(("h.", "layers."))
    )
    for workload, count in sizes.items():
        texts, title = workloads[workload][:count], f"Capture, {label}, {count:,} {workload}"
        runs = [
            (time_capture(model, texts), time_sorted_loop(network, model.tokenizer, texts, batch_size))
            for batch_size in batch_sizes
        ]
        (seconds, actual), (peer_seconds, expected) = (min(side, key=itemgetter(0)) for side in zip(*runs, strict=True))
        assert compute_max_error(actual, expected) < 1e-4, title
        row = Row(title, seconds, "sorted loop", peer_seconds)
        if workload == "banking77":
            row.command = time_command(name, texts)
        if workload == "GSM8K":
            flops, peak = 2 * weight_count * sum(map(len, model.tokenizer(texts)["input_ids"])), measure_peak_flops()
            row.remark = f"{flops / seconds / peak:.0%} of the best matrix product, {peak / 1e9:.0f} GFLOPS"
        yield row


def generate_rows() -> Iterator[Row]:
    for label in MODELS:
        yield from compare_with_sorted_loop(label, {"banking77": 512, "templated": 1_000, "GSM8K": 160}, _BATCH_SIZES)


def generate_tenfold_rows() -> Iterator[Row]:
    yield from compare_with_sorted_loop("GPT-2", {"banking77": 5_120}, _LARGE_RUN_BATCH_SIZES)


def capture_losses(model, texts: list[str]) -> np.ndarray:
    """Includes tokenizing, and writing the last token of every layer."""
    with tempfile.TemporaryDirectory() as directory:
        basinscope.capture_prompts(pd.DataFrame({"text": texts}), model, directory, tokens="last", measure="loss")
        return basinscope.open(directory).prompts["loss"].to_numpy(float)


@torch.inference_mode()
def compute_sorted_losses(network, tokenizer, texts: list[str], batch_size: int) -> np.ndarray:
    """The peer: padded batches of similar lengths, and nothing but the loss."""
    prompts, losses = tokenizer(texts)["input_ids"], np.empty(len(texts))
    order = np.argsort(list(map(len, prompts)), kind="stable")
    for start in range(0, len(order), batch_size):
        rows = order[start : start + batch_size]
        labels = pad_sequence([torch.tensor(prompts[row]) for row in rows], batch_first=True, padding_value=-100)
        logits = network(labels[:, :-1].clamp(min=0), use_cache=False).logits
        token_losses = cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="none")
        losses[rows] = token_losses.view(len(rows), -1).sum(1) / (labels[:, 1:] >= 0).sum(1)
    return losses


def generate_loss_rows(count: int = 512, batch_sizes: tuple[int, ...] = _BATCH_SIZES) -> Iterator[Row]:
    workloads, name = load_workloads(), MODELS["GPT-2"]
    model, network = basinscope.load_model(name, device="cpu"), AutoModelForCausalLM.from_pretrained(name)
    capture_losses(model, workloads["banking77"][-2:])  # loads the weights before any timing
    for workload in "banking77", "templated":
        texts, seconds, peer_seconds = workloads[workload][:count], [], []
        for batch_size in batch_sizes:
            start = time.process_time()
            actual = capture_losses(model, texts)
            seconds.append(time.process_time() - start)
            start = time.process_time()
            expected = compute_sorted_losses(network, model.tokenizer, texts, batch_size)
            peer_seconds.append(time.process_time() - start)
            np.testing.assert_allclose(actual, expected, atol=1e-3)
        title = f"Capture with `--measure loss`, GPT-2, {count:,} {workload}"
        yield Row(title, min(seconds), "sorted loop, loss only", min(peer_seconds), remark="CPU time")


def generate_library_rows() -> Iterator[Row]:
    name, texts, peer_seconds = MODELS["GPT-2"], load_workloads()["banking77"][:512], {}
    model = basinscope.load_model(name, device="cpu")
    seconds, expected = min((time_capture(model, texts) for _ in range(3)), key=itemgetter(0))
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "texts.json").write_text(json.dumps(texts))
        for library, label in _LIBRARIES.items():
            subprocess.run([_PEERS_PYTHON, Path(__file__).with_name("peers.py"), library, name, directory], check=True)
            peer_seconds[label], actual = np.load(Path(directory, "peer.npz")).values()
            assert compute_max_error(actual, expected) < 1e-4, label
    fastest = min(peer_seconds, key=peer_seconds.get)
    remark = ", ".join(f"{label} {value:.0f} s" for label, value in peer_seconds.items())
    yield Row("Capture, GPT-2, 512 banking77, in file order", seconds, fastest, peer_seconds[fastest], remark=remark)


def generate_half_precision_rows() -> Iterator[Row]:
    texts, seconds, states = load_workloads()["banking77"][:128], {}, {}
    for dtype in "float32", "bfloat16":
        time_capture(model := basinscope.load_model(MODELS["GPT-2"], device="cpu", dtype=dtype), texts[:2])
        seconds[dtype], states[dtype] = min((time_capture(model, texts) for _ in range(3)), key=itemgetter(0))
    remark = f"worst relative error {compute_max_error(states['bfloat16'], states['float32']):.2g}"
    title = "Capture in bfloat16, GPT-2, 128 banking77"
    yield Row(title, seconds["bfloat16"], "our float32", seconds["float32"], remark=remark)
