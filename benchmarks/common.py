"""What the benchmarks share: the directory of real prompts, timing and printing."""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


class MissingDataError(Exception):
    """A suite needs a public prompt set that is not in the repository."""


def get_data_path(name: str) -> Path:
    if not (path := Path(os.environ.get("BASINSCOPE_DATA", "")) / name).is_file():
        raise MissingDataError(f"it needs {name}. Give its directory as BASINSCOPE_DATA (see docs/performance.md)")
    return path


@dataclass
class Row:
    """One line of the table in docs/performance.md."""

    work: str
    ours: float | None = None
    """Seconds for the Python function."""
    beside: str = ""
    peer: float | None = None
    command: dict[str, float] | None = None
    remark: str = ""


def time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def time_alternately(runs: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """The best time of each. The runs alternate, so that other load affects all of them."""
    seconds = dict.fromkeys(runs, float("inf"))
    for _ in range(repeats):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    return seconds


def run_command(*arguments: object) -> dict[str, float]:
    """The time and peak memory of a basinscope command, start-up included."""
    # A child's peak starts at its parent's size, so a small intermediate process starts it.
    launcher = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-S", "-c", launcher, sys.executable, "-m", "basinscope", *map(str, arguments)]
    start = time.perf_counter()
    peak = int(subprocess.check_output(command)) * (1 if sys.platform == "darwin" else 1_024)
    return {"seconds": time.perf_counter() - start, "peak (GB)": peak / 1e9}


def time_command_best_of_three(*arguments: object) -> dict[str, float]:
    return min((run_command(*arguments) for _ in range(3)), key=lambda run: run["seconds"])


def capture_sorted_batches(network, blocks, prompts: list[list[int]], batch_size: int) -> np.ndarray:
    """The peer: a model with no output head, hooks on its blocks, and padded batches of similar lengths."""
    import torch

    states = np.empty((len(blocks), len(prompts), network.config.hidden_size), np.float32)
    order, gathered = np.argsort(list(map(len, prompts)), kind="stable"), []

    def gather_last_tokens(_, __, hidden):
        gathered.append(hidden[torch.arange(len(rows), device=network.device), lengths - 1])

    hooks = [block.register_forward_hook(gather_last_tokens) for block in blocks]
    for start in range(0, len(prompts), batch_size):
        rows = order[start : start + batch_size]
        tokens = [torch.tensor(prompts[row]) for row in rows]
        padded = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True).to(network.device)
        lengths = torch.tensor(list(map(len, tokens)), device=network.device)
        with torch.inference_mode():
            network(
                padded,
                attention_mask=torch.arange(padded.shape[1], device=network.device) < lengths[:, None],
                use_cache=False,
            )
            states[:, rows] = torch.stack(gathered).float().cpu()
        gathered.clear()
    for hook in hooks:
        hook.remove()
    return states


def sweep_with_hooks(
    network, blocks, prompt: list[int], vectors_by_layer: dict[int, np.ndarray], metric: Callable
) -> np.ndarray:
    """The peer: a hook on one block at a time, every coefficient in one batch, and the head on the last token only."""
    import torch

    values = []
    for layer, vectors in vectors_by_layer.items():

        def add_vectors(_, __, hidden, vectors=vectors):
            hidden[:, -1] += torch.tensor(vectors, device=hidden.device)

        with torch.inference_mode(), blocks[layer].register_forward_hook(add_vectors):
            tokens = torch.tensor([prompt] * len(vectors), device=network.device)
            values.append(metric(network(tokens, use_cache=False, logits_to_keep=1).logits[:, -1].float()).cpu())
    return torch.cat(values).numpy()


def show(rows: list[dict[str, object]]) -> None:
    print(f"{platform.machine()}, {os.cpu_count()} cores")
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format), flush=True)
