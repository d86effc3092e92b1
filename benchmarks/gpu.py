"""Checks the engine against plain transformers on this card and times it, on random weights. Needs no network.

The rows run in a worker process. One that fails is reported, and the rest continue in a new worker, since a CUDA error
invalidates the whole context.
"""

import argparse
import multiprocessing
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from common import show

CAPTURES = "short", "few-shot", "medium", "long"
WORK = *CAPTURES, "decoding", "sweep"
MODES = "default", "fast", "compiled"


def list_rows(shapes: list[str], work: list[str], modes: list[str]) -> Iterator[tuple[str, str, str]]:
    for shape in shapes:
        for mode in modes:
            names = ["encoding"] if shape.endswith("sae") else work
            yield from ((shape, name, mode) for name in names if mode != "compiled" or name in CAPTURES)


def run_row(shape: str, work: str, mode: str) -> dict[str, object]:
    import gpu_rows  # only the worker imports torch

    return gpu_rows.run_row(shape, work, mode)


def run_rows(
    rows: Iterable[tuple[str, str, str]], run: Callable[..., dict[str, object]]
) -> Iterator[dict[str, object]]:
    create_worker = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    worker = create_worker()
    for shape, work, mode in rows:
        try:
            result = worker.submit(run, shape, work, mode).result()
        except Exception as error:
            traceback.print_exception(error)
            result = {"failure": type(error).__name__}
            worker.shutdown()
            worker = create_worker()
        yield {"shape": shape, "work": work, "mode": mode} | result
    worker.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", choices=["8b", "27b", "sae"], help="default: all")
    parser.add_argument("--work", nargs="+", choices=WORK, default=WORK)
    parser.add_argument("--mode", nargs="+", choices=MODES)
    parser.add_argument("--tiny", action="store_true", help="small shapes that run on a CPU")
    arguments = parser.parse_args()
    if not arguments.tiny and not shutil.which("nvidia-smi"):
        parser.error("the full shapes need a CUDA GPU with at least 16 GB; pass --tiny")
    shapes = ["tiny", "tiny-sae"] if arguments.tiny else arguments.shapes or ["8b", "27b", "sae"]
    modes = arguments.mode or (MODES[:2] if arguments.tiny else MODES)
    rows, start = [], time.perf_counter()
    for row in run_rows(list_rows(shapes, arguments.work, modes), run_row):
        print(f"{time.perf_counter() - start:.0f} s: {row}", flush=True)
        rows.append(row)
    show(rows)
    sys.exit(any("failure" in row for row in rows))


if __name__ == "__main__":
    main()
