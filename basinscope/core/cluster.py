"""The Dask client, for a running cluster or a local one that it starts."""

import logging
import os
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from itertools import islice
from typing import Any

from basinscope.core.errors import BasinscopeError, InputError, require_at_least, summarize_error

LIBRARY_MEMORY_BYTES = 700_000_000
_CONNECT_TIMEOUT_SECONDS = 5
_FIRST_WORKER_TIMEOUT_SECONDS = 10
_NO_WORKER_TIMEOUT_SECONDS = 60
_PAUSE_MEMORY_FRACTION = 0.8
_LOOPBACK = "127.0.0.1"
_INTACT_NOTE = "Committed data is intact"
_SCHEDULER_LOST_MESSAGE = f"The scheduler is unreachable. {_INTACT_NOTE}; restart it, and run the command again."

current_cluster: ContextVar[Cluster | None] = ContextVar("current_cluster", default=None)


@contextmanager
def on_cluster(scheduler: str | None = None, *, workers: int | None = None) -> Iterator[None]:
    """Run captures, SAE encoding and large analyses on a Dask cluster, within a `with` block.

    Parameters
    ----------
    scheduler
        The address of a running Dask scheduler.
    workers
        Start a local cluster with this number of workers. If both are None, work runs in this process.

    Yields
    ------
    None
        The client disconnects, and a local cluster stops, when the block exits.

    Examples
    --------
    >>> with basinscope.on_cluster(workers=4):
    ...     basinscope.analyze_layers("run.zarr")
    """
    if scheduler is None and workers is None:
        yield
        return
    if scheduler is not None and workers is not None:
        raise InputError("--scheduler joins a cluster and --workers starts one. Pass one of them.")
    import dask
    from distributed import Client

    with ExitStack() as stack:
        stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"}))
        address = scheduler if workers is None else stack.enter_context(_start_local_cluster(workers)).scheduler_address
        try:
            client = stack.enter_context(Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False))
        except (OSError, ValueError, RuntimeError) as error:
            raise BasinscopeError(
                f"Cannot reach a Dask scheduler at {address} ({summarize_error(error)[:80]}). Start one with "
                "`dask scheduler`, and give the address that it prints."
            ) from error
        try:
            client.wait_for_workers(1, _FIRST_WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            raise BasinscopeError(f"The scheduler has no workers. Start some with `dask worker {address}`.") from None
        stack.callback(current_cluster.reset, current_cluster.set(Cluster(client)))
        yield


def _start_local_cluster(count: int) -> Any:
    """Divide the cores and the memory equally, with one GPU per worker if there are any. All listen on loopback."""
    from dask.system import CPU_COUNT
    from distributed import Nanny, Scheduler, SpecCluster
    from distributed.system import MEMORY_LIMIT

    require_at_least("--workers", count, 1)
    gpus, network_options = _list_gpus(), {"host": _LOOPBACK, "dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"}
    if count > (max_count := len(gpus) or 4 * CPU_COUNT):
        raise InputError(f"--workers can be at most {max_count} here{', one per GPU' if gpus else ''}.")
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), max(1, CPU_COUNT // count))
    settings = {"nthreads": 1, "memory_limit": MEMORY_LIMIT // count, "silence_logs": logging.CRITICAL}
    # Dask would otherwise give every worker one core.
    config = {"distributed.nanny.pre-spawn-environ": threads}
    nannies = {
        index: {
            "cls": Nanny,
            "options": {
                **network_options,
                **settings,
                "config": config,
                "env": threads | ({"CUDA_VISIBLE_DEVICES": gpus[index]} if gpus else {}),
            },
        }
        for index in range(count)
    }
    return SpecCluster(
        nannies, {"cls": Scheduler, "options": {**network_options, "port": 0}}, silence_logs=logging.CRITICAL
    )


def _list_gpus() -> list[str]:
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in visible_devices.split(",") if gpu not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    process = subprocess.run(
        ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    )
    return [] if process.returncode else process.stdout.split()


class Cluster:
    def __init__(self, client: Any) -> None:
        self._client = client

    @property
    def workers(self) -> dict[str, dict[str, Any]]:
        return self._client.scheduler_info(n_workers=-1)["workers"]

    def run_on_each_worker[T](self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """Submit tasks, since `Client.run` blocks the worker's event loop and so its heartbeat."""
        submit = self._client.submit
        futures = [
            submit(function, *arguments, workers=[address], allow_other_workers=True, pure=False)
            for address in self.workers
        ]
        return self.gather(futures)

    def require_memory(self, byte_count: int, purpose: str) -> None:
        """Dask pauses a worker near its memory limit and cannot spill a model to disk, so the job would hang."""
        for address, worker in self.workers.items():
            if 0 < (limit := worker["memory_limit"] or 0) * _PAUSE_MEMORY_FRACTION < byte_count:
                raise BasinscopeError(
                    f"{purpose} needs {byte_count / _PAUSE_MEMORY_FRACTION / 1e9:.1f} GB on each worker, and {address} "
                    f"may use {limit / 1e9:.1f} GB. Start fewer workers, or raise their `--memory-limit`."
                )

    def compute(self, graphs: list[Any]) -> list[Any]:
        return self.gather(self._client.compute(graphs))

    def gather(self, futures: list[Any]) -> list[Any]:
        pending = set(futures)
        while pending:
            pending -= self._wait_for_any(pending)
        return [self._get_result(future) for future in futures]

    def stream[T](self, jobs: Iterable[Callable[[], T]], *, ordered: bool = False) -> Iterator[T]:
        """Yield the jobs' results. At most two jobs per thread are in flight, which bounds memory use."""
        pending_jobs, running = iter(jobs), list[Any]()
        try:
            while True:
                capacity = 2 * max(1, sum(worker["nthreads"] for worker in self.workers.values())) - len(running)
                running += [self._client.submit(job, pure=False) for job in islice(pending_jobs, max(0, capacity))]
                if not running:
                    return
                for future in self._wait_for_any(set(running[:1] if ordered else running)):
                    running.remove(future)
                    yield self._get_result(future)
        finally:
            with suppress(Exception):  # the scheduler may be unreachable
                self._client.cancel(running)

    def _wait_for_any(self, futures: set[Any]) -> set[Any]:
        """Wait until at least one future is done, and raise the error of any that failed."""
        from distributed import wait

        last_active_time = time.monotonic()
        while not (done := {future for future in futures if future.done()}):
            with self._translate_errors(), self._client.as_current(), suppress(TimeoutError):
                wait(futures, timeout=2, return_when="FIRST_COMPLETED")
                continue
            if any(worker.get("status") != "paused" for worker in self.workers.values()):
                last_active_time = time.monotonic()
            if self._client.status != "running":
                raise BasinscopeError(_SCHEDULER_LOST_MESSAGE)
            if time.monotonic() - last_active_time > _NO_WORKER_TIMEOUT_SECONDS:
                raise BasinscopeError(
                    f"Every worker is disconnected, or paused at its memory limit. {_INTACT_NOTE}; start workers "
                    "with more memory, and run the command again."
                )
        for future in done:
            if future.status != "finished":
                self._get_result(future)
        return done

    def _get_result(self, future: Any) -> Any:
        with self._translate_errors():
            return future.result()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from concurrent.futures import CancelledError

        from distributed import KilledWorker

        try:
            yield
        except KilledWorker as error:
            raise BasinscopeError(
                f"One task killed every worker that ran it, probably by exhausting memory. {_INTACT_NOTE}; "
                "give the workers more memory, and run the command again."
            ) from error
        except CancelledError as error:
            raise BasinscopeError(_SCHEDULER_LOST_MESSAGE) from error


_worker_resources: dict[Hashable, Any] = {}
_worker_resource_lock = threading.Lock()


def get_worker_resource[T](key: Hashable, load: Callable[[], T]) -> T:
    """Cache one model or SAE per worker process, and release it before loading another."""
    with _worker_resource_lock:
        if key not in _worker_resources:
            _worker_resources.clear()
            _worker_resources[key] = load()
        return _worker_resources[key]
