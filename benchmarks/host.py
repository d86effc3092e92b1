"""Work on the host that limits a GPU, and that any machine can measure."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import MODELS, Row, get_data_path, run_command, time_alternately, time_call
from sklearn.metrics import adjusted_rand_score
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import basinscope

_RELEASE_COMMIT = "5ea77f8"  # 0.3.0


def benchmark_long_capture() -> Row:
    name, text = MODELS["SmolLM2"], "The committee met again on day {} to review the harbour's accounts. "
    model, network = basinscope.load_model(name, device="cpu"), AutoModel.from_pretrained(name, dtype=torch.float32)
    prompts = [model.tokenizer("".join(map(text.format, range(500))))["input_ids"][:5_000]]
    table, outputs = pd.DataFrame({"text": model.tokenizer.batch_decode(prompts)}), {}

    def capture(table: pd.DataFrame) -> None:
        with tempfile.TemporaryDirectory() as directory:
            basinscope.capture_prompts(table, model, directory, tokens="last")
            outputs["actual"] = basinscope.open(directory).vectors(20)

    @torch.inference_mode()
    def run_transformers() -> None:
        states = [network(torch.tensor([ids]), use_cache=False, output_hidden_states=True) for ids in prompts]
        outputs["expected"] = np.array([output.hidden_states[21][0, -1] for output in states])

    capture(pd.DataFrame({"text": ["Loads the weights"]}))
    seconds = time_alternately({"ours": partial(capture, table), "peer": run_transformers}, 1)
    assert np.linalg.norm(outputs["actual"] - outputs["expected"]) < 1e-4 * np.linalg.norm(outputs["expected"])
    return Row("Capture, SmolLM2, a prompt of 5,000 tokens", seconds["ours"], "plain transformers", seconds["peer"])


def save_model(directory: Path, width: int) -> Path:
    """A random Llama with 32 negligible blocks, and GPT-2's tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(MODELS["GPT-2"])
    sizes = {"hidden_size": width, "intermediate_size": 8, "num_attention_heads": 1, "head_dim": 8}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=32, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def measure_beside_release(workload: str, width: int, prompt_sets: list[list[str]]) -> list[tuple[dict, dict]]:
    """For each prompt set, the measurements of host_workloads.py with this checkout and with release 0.3.0."""
    with tempfile.TemporaryDirectory() as name:
        directory, repository = Path(name), Path(__file__).resolve().parents[1]
        archive = subprocess.check_output(["git", "archive", _RELEASE_COMMIT, "basinscope"], cwd=repository)
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(directory / "release")
        command = [sys.executable, repository / "benchmarks/host_workloads.py", workload]
        command.append(save_model(directory / "model", width))
        for index, texts in enumerate(prompt_sets):
            command.append(path := directory / f"{index}.csv")
            pd.DataFrame({"text": texts, "group": np.arange(len(texts)) % 77}).to_csv(path, index=False)
        ours, released = (
            json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source)}))
            for source in (repository, directory / "release")
        )
    return list(zip(ours, released, strict=True))


def benchmark_host_capture(texts: list[str]) -> Row:
    ((ours, released),) = measure_beside_release("capture", 4_096, [texts[::5]])
    title = f"Host work of a capture, {len(texts[::5]):,} banking77 × 33 × 4,096, bfloat16"
    remark = f"CPU time; writes {ours['bytes'] / 1e9:.2f} GB, and 0.3.0 {released['bytes'] / 1e9:.2f} GB"
    return Row(title, ours["seconds"], "release 0.3.0", released["seconds"], remark=remark)


def benchmark_capture_planning(texts: list[str]) -> Iterator[Row]:
    examples = "".join(f"Message: {text}\nIntent: {index}\n\n" for index, text in enumerate(texts[::600]))
    short_texts = [f"{text} {index}" for index, text in zip(range(100_000), cycle(texts))]
    prompt_sets = {
        "100,000 banking77": short_texts,
        "10,000 banking77 after 17 shared examples": [f"{examples}Message: {text}\nIntent:" for text in texts[:10_000]],
    }
    measurements = measure_beside_release("planning", 64, list(prompt_sets.values()))
    tokenizer = AutoTokenizer.from_pretrained(MODELS["GPT-2"]).backend_tokenizer
    remarks = f"tokenizing alone takes {time_call(lambda: tokenizer.encode_batch(short_texts))[1]:.1f} s", ""
    for name, (ours, released), remark in zip(prompt_sets, measurements, remarks, strict=True):
        title = f"Before a capture's first pass, {name}"
        yield Row(title, ours["seconds"], "release 0.3.0", released["seconds"], remark=remark)


def compare_rounded_means(layer: int = 10, intent_count: int = 10) -> Row:
    """Clusters and probes of the stored bfloat16 means, beside those of the same states' float32 means."""
    table = pd.read_csv(get_data_path("banking77_test.csv"))
    table = table[table["category"].isin(table["category"].unique()[:intent_count])]
    with tempfile.TemporaryDirectory() as directory:
        options = {"layer": layer, "tokens": ["mean", "all"], "dtype": "bfloat16", "device": "cpu"}
        basinscope.capture_prompts(table, MODELS["SmolLM2"], Path(directory, "capture"), **options)
        store, labels, accuracies = basinscope.open(Path(directory, "capture")), [], []
        stops = np.cumsum([len(store.token_ids(row)) for row in range(len(store))])
        exact = np.array([states[1:].mean(axis=0) for states in np.split(store.vectors(layer, "all"), stops[:-1])])
        for name, means in {"rounded": store.vectors(layer, "mean"), "exact": exact}.items():
            basinscope.import_vectors(means, path := Path(directory, name), prompts=table)
            labels.append(basinscope.analyze_clusters(path, draws=0).rows["cluster"])
            accuracies.append(basinscope.analyze_probe(path, "category").rows["accuracy"].item())
    remark = (
        f"Beside float32 means: ARI {adjusted_rand_score(*labels):.3f} between their clusters; "
        f"probe accuracy {accuracies[0]:.3f} and {accuracies[1]:.3f}"
    )
    return Row(f"Means in bfloat16, SmolLM2, {len(table)} banking77", remark=remark)


def benchmark_cached_injection() -> Row:
    with tempfile.TemporaryDirectory() as directory:
        table = pd.DataFrame({"id": ["a", "b"], "text": ["The house was big", "The house was in"]})
        basinscope.capture_prompts(table, MODELS["GPT-2"], directory)
        first, cached = (run_command("inject", "interpolate", directory, "--pair", "a", "b") for _ in range(2))
    remark = f"{cached['seconds'] / first['seconds']:.2f} times its first run, which takes {first['seconds']:.0f} s"
    return Row("`inject interpolate`, GPT-2, cached", command=cached, remark=remark)


def generate_rows() -> Iterator[Row]:
    yield benchmark_long_capture()
    yield benchmark_cached_injection()
    texts = pd.read_csv(get_data_path("banking77_train.csv"))["text"].tolist()
    yield benchmark_host_capture(texts)
    yield compare_rounded_means()
    yield from benchmark_capture_planning(texts)
