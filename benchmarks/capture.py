"""Capture of every layer in float32, beside a sorted transformers loop and beside three libraries."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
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
_BATCH_SIZES = 8, 16, 32
_PEER_SAMPLE_TOKENS = 1_500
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


def time_sorted_loop(
    run_loop: Callable[[list[list[int]], int], np.ndarray], prompts: list[list[int]]
) -> tuple[float, np.ndarray, np.ndarray]:
    """The seconds at the best batch size, and the indices and output of the prompts that ran.

    Evenly spaced batches of the sorted prompts run, and their time is scaled by the number of padded tokens.
    """
    lengths, runs = np.array(list(map(len, prompts))), []
    for batch_size in _BATCH_SIZES:
        batches = np.split(np.argsort(lengths, kind="stable"), range(batch_size, len(prompts), batch_size))
        padded_counts = np.array([len(batch) * lengths[batch].max() for batch in batches])
        stride = min(len(batches), max(1, padded_counts.sum() // _PEER_SAMPLE_TOKENS))
        indices, start = np.concatenate(batches[stride // 2 :: stride]), time.perf_counter()
        output = run_loop([prompts[index] for index in indices], batch_size)
        scale = padded_counts.sum() / padded_counts[stride // 2 :: stride].sum()
        runs.append((scale * (time.perf_counter() - start), indices, output))
    return min(runs, key=itemgetter(0))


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


def compare_with_sorted_loop(label: str, sizes: list[tuple[str, int]]) -> Iterator[Row]:
    workloads, name = load_workloads(), MODELS[label]
    model, network = basinscope.load_model(name, device="cpu"), AutoModel.from_pretrained(name, dtype=torch.float32)
    time_capture(model, workloads["banking77"][-8:])  # loads the weights before any timing
    blocks = next(module for module in network.children() if isinstance(module, torch.nn.ModuleList))
    run_loop = partial(capture_sorted_batches, network, blocks)
    weight_count = sum(weight.numel() for weight in blocks.parameters())
    for workload, count in sizes:
        texts, title = workloads[workload][:count], f"Capture, {label}, {count:,} {workload}"
        seconds, actual = time_capture(model, texts)
        peer_seconds, indices, expected = time_sorted_loop(run_loop, model.tokenizer(texts)["input_ids"])
        assert compute_max_error(actual[:, indices], expected) < 1e-4, title
        row = Row(title, seconds, "sorted loop", peer_seconds)
        if (label, workload) == ("GPT-2", "banking77"):
            row.command = time_command(name, texts)
        if workload == "GSM8K":
            flops, peak = 2 * weight_count * sum(map(len, model.tokenizer(texts)["input_ids"])), measure_peak_flops()
            row.remark = f"{flops / seconds / peak:.0%} of the best matrix product, {peak / 1e9:.0f} GFLOPS"
        yield row


def generate_rows() -> Iterator[Row]:
    sizes = [("templated", 1_000), ("GSM8K", 96), ("banking77", 320)]
    yield from compare_with_sorted_loop("GPT-2", sizes)
    command = time_command(MODELS["GPT-2"], load_workloads()["banking77"][:3_200])
    yield Row("Capture, GPT-2, 3,200 banking77", command=command)
    yield from compare_with_sorted_loop("SmolLM2", sizes)


def capture_losses(model, texts: list[str]) -> np.ndarray:
    """Includes tokenizing, and writing the last token of every layer."""
    with tempfile.TemporaryDirectory() as directory:
        basinscope.capture_prompts(pd.DataFrame({"text": texts}), model, directory, tokens="last", measure="loss")
        return basinscope.open(directory).prompts["loss"].to_numpy(float)


@torch.inference_mode()
def compute_sorted_losses(network, prompts: list[list[int]], batch_size: int) -> np.ndarray:
    """The peer: padded batches of similar lengths, and nothing but the loss."""
    losses = np.empty(len(prompts))
    order = np.argsort(list(map(len, prompts)), kind="stable")
    for start in range(0, len(order), batch_size):
        rows = order[start : start + batch_size]
        labels = pad_sequence([torch.tensor(prompts[row]) for row in rows], batch_first=True, padding_value=-100)
        logits = network(labels[:, :-1].clamp(min=0), use_cache=False).logits
        token_losses = cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="none")
        losses[rows] = token_losses.view(len(rows), -1).sum(1) / (labels[:, 1:] >= 0).sum(1)
    return losses


def generate_loss_rows() -> Iterator[Row]:
    workloads, name = load_workloads(), MODELS["GPT-2"]
    model, network = basinscope.load_model(name, device="cpu"), AutoModelForCausalLM.from_pretrained(name)
    capture_losses(model, workloads["banking77"][-2:])  # loads the weights before any timing
    for workload in "banking77", "templated":
        texts, start = workloads[workload][:320], time.perf_counter()
        actual = capture_losses(model, texts)
        seconds, prompts = time.perf_counter() - start, model.tokenizer(texts)["input_ids"]
        peer_seconds, indices, expected = time_sorted_loop(partial(compute_sorted_losses, network), prompts)
        np.testing.assert_allclose(actual[indices], expected, atol=1e-3)
        title = f"Capture with `--measure loss`, GPT-2, {len(texts)} {workload}"
        yield Row(title, seconds, "sorted loop, loss only", peer_seconds)


def generate_library_rows() -> Iterator[Row]:
    name, texts, peer_seconds = MODELS["GPT-2"], load_workloads()["banking77"][:320], {}
    model = basinscope.load_model(name, device="cpu")
    seconds, expected = min((time_capture(model, texts) for _ in range(2)), key=itemgetter(0))
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "texts.json").write_text(json.dumps(texts))
        for library, label in _LIBRARIES.items():
            subprocess.run([_PEERS_PYTHON, Path(__file__).with_name("peers.py"), library, name, directory], check=True)
            peer_seconds[label], actual = np.load(Path(directory, "peer.npz")).values()
            assert compute_max_error(actual, expected) < 1e-4, label
    fastest = min(peer_seconds, key=peer_seconds.get)
    remark = ", ".join(f"{label} {value:.0f} s" for label, value in peer_seconds.items())
    yield Row("Capture, GPT-2, 320 banking77, in file order", seconds, fastest, peer_seconds[fastest], remark=remark)


def generate_half_precision_rows() -> Iterator[Row]:
    texts, seconds, states = load_workloads()["banking77"][:128], {}, {}
    for dtype in "float32", "bfloat16":
        time_capture(model := basinscope.load_model(MODELS["GPT-2"], device="cpu", dtype=dtype), texts[:2])
        seconds[dtype], states[dtype] = min((time_capture(model, texts) for _ in range(3)), key=itemgetter(0))
    remark = f"worst relative error {compute_max_error(states['bfloat16'], states['float32']):.2g}"
    title = "Capture in bfloat16, GPT-2, 128 banking77"
    yield Row(title, seconds["bfloat16"], "our float32", seconds["float32"], remark=remark)
