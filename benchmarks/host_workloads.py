"""Measures one capture's work on the host, for host.py, with whichever basinscope is on `PYTHONPATH`.

Usage: host_workloads.py WORKLOAD MODEL PROMPTS... It prints JSON, and uses only what release 0.3.0 also has.
"""

import json
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch

import basinscope
from basinscope.model import prefixes

_REPEAT_COUNT = 2


class StopCaptureError(Exception):
    """Ends a capture after its planning."""


def measure_capture(model: Any, prompts: str, directory: Path) -> dict[str, float]:
    """The CPU time of all threads outside `Engine.submit`, and the bytes written."""
    submit, engine_seconds = model.engine.submit, []

    def submit_and_time(*arguments: Any) -> Any:
        start = time.thread_time()
        responses = submit(*arguments)
        engine_seconds.append(time.thread_time() - start)
        return responses

    with patch.object(model.engine, "submit", submit_and_time):
        start = time.process_time()
        basinscope.capture_prompts(prompts, model, directory)
        seconds = time.process_time() - start - sum(engine_seconds)
    return {"seconds": seconds, "bytes": sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())}


def measure_planning(model: Any, prompts: str, directory: Path) -> dict[str, float]:
    """The elapsed time until the first `Engine.submit`."""
    stop_times = []

    def record_time_and_stop(*_: Any) -> None:
        stop_times.append(time.perf_counter())
        raise StopCaptureError

    with patch.object(model.engine, "submit", record_time_and_stop), suppress(StopCaptureError):
        start = time.perf_counter()
        basinscope.capture_prompts(prompts, model, directory)
    return {"seconds": stop_times[0] - start}


def skip_block(block: Any) -> None:
    """Make `block` return its input. It still calls attention, which the engine's token tree requires."""
    attention = block.self_attn
    for projection in attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj:
        projection.forward = lambda hidden: hidden[..., : attention.head_dim].contiguous()

    def forward(hidden: torch.Tensor, **options: Any) -> torch.Tensor:
        attention(hidden, **options)
        return hidden

    block.forward = forward


def main(workload: str, model_directory: str, *prompt_files: str) -> None:
    torch.set_num_threads(1)  # so that the engine runs on the calling thread
    prefixes._CPU_PASS_TOKENS = prefixes._GPU_PASS_TOKENS  # the states reach the host in a GPU's batches
    model = basinscope.load_model(model_directory, device="cpu", dtype="bfloat16")
    measure = {"capture": measure_capture, "planning": measure_planning}[workload]
    with tempfile.TemporaryDirectory() as directory:
        basinscope.capture_prompts(pd.DataFrame({"text": ["Loads the weights"]}), model, Path(directory, "warm-up"))
    assert model.engine.executor.name == "tree"
    # The engine's time is not measured. One block makes the states distinct, so they compress as real ones do.
    for block in model.engine.adapter.blocks[1:]:
        skip_block(block)

    def measure_once(prompt_file: str) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as directory:
            return measure(model, prompt_file, Path(directory))

    best = [min(map(measure_once, [path] * _REPEAT_COUNT), key=lambda run: run["seconds"]) for path in prompt_files]
    print(json.dumps(best))


if __name__ == "__main__":
    main(*sys.argv[1:])
