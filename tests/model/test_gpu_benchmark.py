"""benchmarks/gpu.py, as far as a CPU can run it."""

import os
from importlib import import_module
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def add_benchmarks_to_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setenv("BASINSCOPE_CUDA_FAST_PATHS", "0")  # restores the variable, which a row sets


def run_faulty_row(shape, work, mode):
    if work == "crash":
        os._exit(1)
    if work == "raise":
        raise ValueError("the outputs differ")
    return {"ratio": 2}


def test_rows_continue_after_an_exception_and_a_crash():
    rows = [("8b", work, "fast") for work in ("raise", "short", "crash", "long")]
    results = import_module("gpu").run_rows(rows, run_faulty_row)
    assert [row.get("ratio") or row["failure"] for row in results] == ["ValueError", 2, "BrokenProcessPool", 2]


@pytest.mark.slow
def test_tiny_rows_match_their_peers():
    gpu = import_module("gpu")
    rows = [gpu.run_row(*row) for row in gpu.list_rows(["tiny", "tiny-sae"], gpu.WORK, ["fast"])]
    assert len(rows) == 7 and max(row["error"] for row in rows) < 1e-4


def test_blocks_are_fitted_to_the_free_memory(monkeypatch):
    import torch

    gpu_rows = import_module("gpu_rows")
    monkeypatch.setattr(gpu_rows, "DTYPE", torch.bfloat16)
    # Gemma 3 27B has 2.82 GB of embeddings and 0.826 GB in each block, and 6 GiB stay free for activations.
    assert [gpu_rows.count_fitting_blocks("27b", gibibytes << 30) for gibibytes in (15, 78)] == [8, 62]
