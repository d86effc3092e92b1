"""Finds the windows that a store is missing, and writes them in this process or on a cluster."""

import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial

import numpy as np

from basinscope.core.cluster import Cluster
from basinscope.core.errors import InputError
from basinscope.store.backends.files import DirectoryBackend
from basinscope.store.backends.zarr_container import ZarrContainer
from basinscope.store.operations.verification import IntegrityReport
from basinscope.store.reader import StoreReader
from basinscope.store.schema.layout import StoreLayout
from basinscope.store.schema.manifest import ArrayKey, GenerationKey
from basinscope.store.writing.cleanup import remove_store_files, remove_temporary_files
from basinscope.store.writing.staging import clear_staging, open_staging_area
from basinscope.store.writing.writer import (
    StoreWriter,
    WindowArrays,
    WindowChecksums,
    WindowRequest,
    create_writer_pool,
)

Job = Callable[[], list[WindowArrays]]
"""Computes a group of windows."""
type _StartedWindows = list[tuple[int, WindowChecksums]]

# Groups that are computed and not yet on the disk. It bounds memory when the disk is slower than the model.
_MAX_PENDING_GROUPS = 2


class WritePlan:
    def __init__(
        self, files: DirectoryBackend, layout: StoreLayout, existing: StoreReader | None, report: IntegrityReport
    ) -> None:
        self._files, self._layout, self._existing, self._report = files, layout, existing, report
        self._container = ZarrContainer(files)
        manifest = layout.manifest
        self._generated_mean_keys = {key for key in manifest.activation_keys if key.tokens == "generated"}
        self.missing: dict[int, dict[ArrayKey, int]] = {}
        """For each incomplete window and array: the number of prompts that are already valid."""
        paths = {key: key.path for key in manifest.array_keys}
        for window in range(manifest.window_count):
            commit, row_count = report.valid_commits.get(window, {}), len(manifest.get_window_rows(window))
            valid_counts = {key: commit.get(path, (0, ""))[0] for key, path in paths.items()}
            # A second decoding could choose other tokens, so its arrays are recomputed together.
            decoded_count = min((valid_counts[key] for key in manifest.generation_keys), default=0)
            valid_counts |= dict.fromkeys(manifest.generation_keys, decoded_count)
            valid_counts |= {key: min(valid_counts[key], decoded_count) for key in self._generated_mean_keys}
            if incomplete := {key: count for key, count in valid_counts.items() if count < row_count}:
                self.missing[window] = incomplete

    def get_missing_rows(self, window: int) -> range:
        return self._layout.manifest.get_window_rows(window)[min(self.missing[window].values()) :]

    def list_requests(self) -> list[WindowRequest]:
        return [
            WindowRequest(self.get_missing_rows(window), list(keys), self._read_generated_ids(window))
            for window, keys in self.missing.items()
        ]

    def _read_generated_ids(self, window: int) -> np.ndarray | None:
        """The valid stored decoding of the window's missing rows, if `generated` vectors need it."""
        valid_counts, key = self.missing[window], GenerationKey("ids")
        if self._existing is None or valid_counts.get(key) == 0 or self._generated_mean_keys.isdisjoint(valid_counts):
            return None
        return self._existing.read_window(key, window)[min(valid_counts.values()) : valid_counts.get(key)]

    @property
    def missing_prompt_count(self) -> int:
        return sum(len(self.get_missing_rows(window)) for window in self.missing)

    @property
    def corrupt_count(self) -> int:
        return len(self._report.faults)

    def require_disk_space(self, get_row_bytes: Callable[[ArrayKey], float]) -> None:
        manifest = self._layout.manifest
        row_bytes = {key: get_row_bytes(key) for key in manifest.array_keys}
        required_bytes = sum(
            len(self._layout.get_row_span(key, manifest.get_window_rows(window)[valid_count:])) * row_bytes[key]
            for window, valid_counts in self.missing.items()
            for key, valid_count in valid_counts.items()
        )
        free_bytes = shutil.disk_usage(self._files.root).free
        if self._existing is None:  # overwriting a store frees its chunks
            free_bytes += sum(chunk.stat().st_size for chunk in self._files.root.glob("vectors/*/*/c.*"))
        if required_bytes > free_bytes:
            raise InputError(
                f"The vectors need about {required_bytes / 1e9:,.2f} GB, and the disk has "
                f"{free_bytes / 1e9:,.2f} GB free. Store fewer layers with --layer, or choose another disk."
            )

    def run(
        self,
        jobs: Iterable[tuple[list[WindowRequest], Job]],
        cluster: Cluster | None = None,
        progress_callback: Callable[[int], None] = lambda count: None,
    ) -> None:
        """`jobs` must cover `list_requests`. `progress_callback` gets each cluster window's prompt count."""
        existing = self._existing
        if existing is not None and existing.finished and not self.missing and not self._report.faults:
            return
        clear_staging(self._files)
        writer = StoreWriter(self._container, self._layout, dict(self._report.valid_commits))
        # Deferred until a window is computed, so that an immediate model failure leaves the directory unchanged.
        initialize = cache(partial(self._initialize_store, writer))
        groups = (self._complete_windows(*job) for job in jobs)
        if cluster:
            with open_staging_area(self._files) as staging:
                cluster.run_on_each_worker(staging.require_visible)
                tasks = (
                    partial(
                        staging.write, [writer.create_slot(window, self.missing[window]) for window in windows], job
                    )
                    for windows, job in groups
                )
                for staged in cluster.stream(tasks):
                    initialize()
                    for window, attempt, checksums in staged:
                        staging.commit_attempt(attempt)
                        writer.commit_window(window, checksums.items())
                        progress_callback(len(self.get_missing_rows(window)))
        else:
            _stream_to_disk(writer, groups, initialize)
        initialize()
        writer.finalize()
        self._container.write_manifest(self._layout.manifest.to_document())

    def _complete_windows(self, requests: list[WindowRequest], job: Job) -> tuple[list[int], Job]:
        """The windows' indices, and a job that prepends each window's valid stored rows to the computed ones."""
        manifest = self._layout.manifest
        windows = [request.rows.start // manifest.window_rows for request in requests]
        stored_rows: list[dict[ArrayKey, tuple[np.ndarray, int]]] = [{} for _ in windows]
        for window, stored in zip(windows, stored_rows, strict=True):
            rows = manifest.get_window_rows(window)
            for key, valid_count in self.missing[window].items():
                if valid_count and self._existing is not None:
                    kept_count, added_count = (
                        len(self._layout.get_row_span(key, prompt_rows))
                        for prompt_rows in (rows[:valid_count], rows[valid_count:])
                    )
                    stored[key] = self._existing.read_window(key, window)[:kept_count], added_count
        return windows, partial(_prepend_stored_rows, job, stored_rows)

    def _initialize_store(self, writer: StoreWriter) -> None:
        manifest, root = self._layout.manifest, self._files.root
        valid_paths: set[str] = set()
        if self._existing is None:
            remove_store_files(root)
        else:
            stored = self._existing.manifest
            self._container.write_manifest(stored.model_copy(update={"site_checksums": None}).to_document())
            valid_paths = {
                path
                for path in self._report.valid_table_paths
                if stored.table_checksums[path] == manifest.table_checksums[path]
            }
        remove_temporary_files(root)
        with create_writer_pool() as pool:
            writer.initialize_store(valid_paths, pool.map)
        self._container.write_manifest(manifest.to_document())


def _prepend_stored_rows(job: Job, stored_rows: list[dict[ArrayKey, tuple[np.ndarray, int]]]) -> list[WindowArrays]:
    def concatenate(read_new: Callable[[], np.ndarray], stored: np.ndarray, added_count: int) -> np.ndarray:
        return np.concatenate([stored, read_new()[-added_count:]])

    return [
        arrays | {key: partial(concatenate, arrays[key], *rows) for key, rows in stored.items()}
        for arrays, stored in zip(job(), stored_rows, strict=True)
    ]


def _stream_to_disk(
    writer: StoreWriter, groups: Iterator[tuple[list[int], Job]], initialize: Callable[[], None]
) -> None:
    """Run the jobs in this thread, while a pool reads their arrays from the device and writes them.

    One thread queues the writes and another commits the windows in order, so the pool never waits for a commit.
    """
    pending: deque[Future[None]] = deque()

    def start_group(
        previous: Future[_StartedWindows] | None, windows: list[int], group: list[WindowArrays]
    ) -> _StartedWindows:
        if previous:
            previous.result()  # nothing is written unless the store is initialized
        else:  # reading raises if the model overflowed, which must leave the directory unchanged
            deque(pool.map(lambda read: read().shape, group[0].values()), maxlen=0)
            initialize()
        return [(window, writer.write_window(window, group.pop(0), pool.map)) for window in windows]

    def commit_group(previous: Future[None] | None, started: Future[_StartedWindows]) -> None:
        if previous:
            previous.result()  # nothing is committed after a failed write
        for window, checksums in started.result():
            writer.commit_window(window, checksums)

    started = None
    with create_writer_pool() as pool, ThreadPoolExecutor(1) as starter, ThreadPoolExecutor(1) as committer:
        for windows, job in groups:
            started = starter.submit(start_group, started, windows, job())
            pending.append(committer.submit(commit_group, pending[-1] if pending else None, started))
            while len(pending) > _MAX_PENDING_GROUPS or (len(pending) > 1 and pending[0].done()):
                pending.popleft().result()
    for future in pending:
        future.result()
