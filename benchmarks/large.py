"""Every analysis on stores too large for exact distances, and how well a sample's basins agree with exact ones."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from common import Row, run_command, time_command_best_of_three
from sklearn.metrics import adjusted_rand_score

import basinscope

_CLUSTER_FRACTIONS = np.array([0.4, 0.25, 0.15, 0.1, 0.06, 0.03, 0.01])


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
        store, labels, seconds = create_store(30_000, directory), [], []
        for max_points in 6_000, 30_000:
            started = time.perf_counter()
            labels.append(basinscope.analyze_basins(store, draws=0, max_points=max_points).rows["basin"])
            seconds.append(time.perf_counter() - started)
    remark = f"ARI {adjusted_rand_score(*labels):.3f}; {labels[0].max() + 1} and {labels[1].max() + 1} basins"
    return Row("Basins of 30,000 × 768, from a tenth", seconds[0], "our exact basins", seconds[1], remark=remark)


def measure_wide_basins() -> Row:
    """The largest exact fit, at the width of Gemma 3 27B."""
    with tempfile.TemporaryDirectory() as directory:
        store, start = create_store(20_000, directory, width=5_376), os.times()
        measurements, end = run_command("analyze", "basins", store), os.times()
    cpu_seconds = end.children_user + end.children_system - start.children_user - start.children_system
    return Row("`analyze basins`, 20,000 × 5,376", command=measurements, remark=f"{cpu_seconds:.0f} s of CPU time")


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
    yield measure_wide_basins()
    with tempfile.TemporaryDirectory() as directory:
        store = create_store(100_000, directory)
        options = {"direction": ["--toward", "group=0", "--away", "group=1"], "compare": [store]}
        for name in "basins", "centroids", "layers", "project", "detours", "voids", "local", "direction", "compare":
            for cached in Path(store).glob("results/*-*"):
                cached.unlink()
            yield Row(
                f"`analyze {name}`, 100,000 × 768", command=run_command("analyze", name, store, *options.get(name, ()))
            )


def generate_report_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        store = create_store(100_000, directory)
        measurements = run_command("report", store, "--out", page := Path(directory, "page.html"))
        load_remark = f"; opens in {measure_page_load(page):.1f} s with no GPU" if shutil.which("chromium") else ""
        yield Row(
            "`report`, 100,000 × 768", command=measurements, remark=f"{page.stat().st_size / 1e6:.0f} MB{load_remark}"
        )


def generate_million_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        store = create_store(1_000_000, directory)
        yield Row("`info`, 1,000,000 × 768", command=time_command_best_of_three("info", store))
        yield Row("`analyze basins`, 1,000,000 × 768", command=run_command("analyze", "basins", store))
        yield Row(
            "`analyze centroids`, 1,000,000 × 768",
            command=run_command("analyze", "centroids", store),
            remark="after basins",
        )
