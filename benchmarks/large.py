"""Analyses of stores too large for exact distances, and how well a sample's basins agree with exact ones."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import Row, run_command, time_call, time_command_best_of_three
from sklearn.metrics import adjusted_rand_score

import basinscope

_CLUSTER_FRACTIONS = np.array([0.4, 0.25, 0.15, 0.1, 0.06, 0.03, 0.01])
_READ_BLOCK_ROWS = 20_480


def create_store(count: int, directory: str, width: int = 768) -> str:
    """Seven clusters of unequal size and spread, with a decaying spectrum, and 1% of outliers."""
    rng = np.random.default_rng(count)
    centers, stds = (
        rng.normal(0, 0.5 * np.sqrt(768 / width), (len(_CLUSTER_FRACTIONS), width)),
        np.linspace(2, 3, len(_CLUSTER_FRACTIONS)),
    )
    groups = rng.choice(len(_CLUSTER_FRACTIONS), count, p=_CLUSTER_FRACTIONS)
    points = np.lib.format.open_memmap(f"{directory}/points.npy", "w+", np.float32, (count, width))
    for start in range(0, count, 10_000):
        labels = groups[start : start + 10_000]
        scales = stds[labels] * np.where(rng.random(len(labels)) < 0.01, 3, 1)
        noise = rng.standard_normal((len(labels), width), np.float32) / np.sqrt(np.arange(1, width + 1))
        points[start : start + len(labels)] = centers[labels] + scales[:, None] * noise
    table = pd.DataFrame({"text": [f"Prompt number {n}, which is about as long as a real one." for n in range(count)]})
    basinscope.import_vectors(points, store := f"{directory}/store", prompts=table.assign(group=groups))
    Path(directory, "points.npy").unlink()
    return store


def measure_sample_agreement() -> Row:
    with tempfile.TemporaryDirectory() as directory:
        store, labels, seconds = create_store(20_000, directory), [], []
        for max_points in 4_000, 20_000:
            started = time.perf_counter()
            labels.append(basinscope.analyze_basins(store, draws=0, max_points=max_points).rows["basin"])
            seconds.append(time.perf_counter() - started)
    remark = f"ARI {adjusted_rand_score(*labels):.3f}; {labels[0].max() + 1} and {labels[1].max() + 1} basins"
    return Row(
        "Basins of 20,000 × 768, from a sample of 4,000", seconds[0], "our exact basins", seconds[1], remark=remark
    )


def measure_page_load(page: Path) -> float:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--enable-unsafe-swiftshader"],
            chromium_sandbox=os.geteuid() != 0,
        )
        tab, started = browser.new_page(), time.perf_counter()
        tab.goto(page.as_uri())
        tab.wait_for_selector(".modebar")
        tab.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return time.perf_counter() - started


def generate_rows() -> Iterator[Row]:
    yield measure_sample_agreement()
    with tempfile.TemporaryDirectory() as directory:
        store = create_store(100_000, directory)
        yield measure_scoring(store)
        for name in "basins", "layers", "clusters":
            yield Row(f"`analyze {name}`, 100,000 × 768", command=run_command("analyze", name, store))
        measurements = run_command("report", store, "--out", page := Path(directory, "page.html"))
        load_remark = f"; opens in {measure_page_load(page):.1f} s" if shutil.which("chromium") else ""
        remark = f"{page.stat().st_size / 1e6:.0f} MB{load_remark}"
        yield Row("`report` of those, 100,000 × 768", command=measurements, remark=remark)


def read_vectors(path: str) -> None:
    store = basinscope.open(path)
    for start in range(0, len(store), _READ_BLOCK_ROWS):
        store.vectors(rows=np.arange(start, min(start + _READ_BLOCK_ROWS, len(store))))


def measure_scoring(path: str) -> Row:
    """The probe predicts a column that the scored store lacks, as a monitor's does."""
    with tempfile.TemporaryDirectory() as directory:
        prompts = basinscope.open(training := create_store(2_000, directory)).prompts
        basinscope.annotate(training, prompts[["id"]].assign(is_first=prompts["group"] == "0"))
        basinscope.analyze_probe(training, "is_first", name="monitor")
        basinscope.direction_export(training, "monitor", file := Path(directory, "monitor.safetensors"))
        command, seconds = run_command("analyze", "score", path, "--using", file), []
        for _ in range(2):
            basinscope.results(path, delete="score")
            runs = partial(basinscope.analyze_score, path, file), partial(read_vectors, path)
            seconds.append([time_call(run)[1] for run in runs])
    ours, peer = np.min(seconds, axis=0)
    title = f"`analyze score`, {len(basinscope.open(path)):,} × 768"
    return Row(title, ours, "reading the vectors", peer, command)


def generate_million_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        store = create_store(1_000_000, directory)
        yield Row("`info`, 1,000,000 × 768", command=time_command_best_of_three("info", store))
        yield measure_scoring(store)
        yield Row("`analyze clusters`, 1,000,000 × 768", command=run_command("analyze", "clusters", store))
