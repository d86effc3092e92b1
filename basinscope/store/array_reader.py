"""Reads a store's arrays. Returned values are committed, checksum-verified, and either copies or read-only."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from basinscope.core import limits
from basinscope.core.errors import DamagedStoreError
from basinscope.core.ragged import concatenate_ranges
from basinscope.core.store_paths import USER_DATA_LOCK
from basinscope.prompts.selection import RowSelection, resolve_row_indices
from basinscope.store.backends.container import Container, read_incrementally
from basinscope.store.backends.files import DirectoryBackend
from basinscope.store.schema.checksums import compute_checksum
from basinscope.store.schema.manifest import TOKEN_OFFSETS, ActivationKey, ArrayKey, CommitRecord, Manifest
from basinscope.store.schema.nodes import ArraySpec, NodeSpec

_THREAD_COUNT = 8


def map_parallel[S, T](function: Callable[[S], T], items: Sequence[S]) -> Iterator[T]:
    """Yield the results in order. Items are submitted in small batches, so that an error stops the rest."""
    if len(items) == 1:
        yield function(items[0])
        return
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for start in range(0, len(items), 4 * _THREAD_COUNT):
            yield from pool.map(function, items[start : start + 4 * _THREAD_COUNT])


def create_corruption_error(name: str, cause: object, repair_command: str = "its capture") -> DamagedStoreError:
    return DamagedStoreError(
        f"{name} is corrupt: {cause}. Run {repair_command} again to repair it, or get a fresh copy."
    )


class ArrayReader:
    def __init__(self, container: Container, manifest: Manifest, name: str, *, allow_partial: bool = False) -> None:
        self.container = container
        self.manifest = manifest
        self.name = name
        """The path as the user gave it, or the URL without credentials."""
        self.location = name
        """The absolute path, or the URL with its credentials."""
        self.allow_partial = allow_partial
        self.memory_cache: dict[object, Any] = {}
        """Intermediate values that later calls reuse, such as the last layer's distance matrix."""
        self._checked_nodes: set[NodeSpec] = set()
        self._commit_records: dict[int, CommitRecord] = {}
        self._table_arrays: dict[str, np.ndarray] = {}

    @property
    def finished(self) -> bool:
        return self.manifest.site_checksums is not None

    @cached_property
    def manifest_checksum(self) -> str:
        return compute_checksum(self.manifest.model_dump())

    @cached_property
    def is_archive(self) -> bool:
        """Whether the store is one file. An HDF5 file may be read through a directory in the cache."""
        files = self.container.files
        return (
            str(files.root) != self.location if isinstance(files, DirectoryBackend) else not files.is_remote_directory
        )

    @cached_property
    def is_writable(self) -> bool:
        """Whether the store is a local directory in which the user may save."""
        if self.is_archive or self.container.files.is_remote_directory:
            return False
        paths = (Path(self.location, key) for key in ("", "results", "commits", USER_DATA_LOCK))
        return all(os.access(path, os.W_OK) for path in paths if path.exists())

    @cached_property
    def captured_prompts(self) -> pd.DataFrame:
        """The planned prompts and their measures, blank until committed. It is shared, and must not be modified."""
        with self.explain_corruption():
            table = self.read_planned_prompts()
            for key in self.manifest.measure_keys:
                cells = key.format_cells(self._gather_rows(key, np.arange(self.get_committed_prompts(key))))
                table[key.column] = pd.Series(cells + [""] * (len(table) - len(cells)), dtype="str")
            return table

    def read_planned_prompts(self) -> pd.DataFrame:
        """The captured prompt table, including rows that are not committed yet."""
        manifest = self.manifest
        columns = {
            name: self.read_table(manifest.get_column_path(index)).tolist()
            for index, name in enumerate(manifest.columns)
        }
        return pd.DataFrame(columns, dtype="str")

    def get_readable_prompts(self, key: ArrayKey) -> int:
        """The number of prompts that may be read from the array. A partial store requires `allow_partial`."""
        count = self.get_committed_prompts(key)
        if not self.allow_partial and not self.finished:
            count = min(map(self.get_committed_prompts, self.manifest.array_keys))
        if count < self.manifest.prompts and not (count and self.allow_partial):
            raise DamagedStoreError(
                f"{self.name} is partial: {count:,} of {self.manifest.prompts:,} prompts are committed. "
                f"Run the same capture again to finish it{', or pass --allow-partial' if count else ''}."
            )
        return count

    def get_committed_prompts(self, key: ArrayKey) -> int:
        """The number of leading prompts that are committed in the array."""
        if self.finished:
            return self.manifest.prompts
        count = 0
        for window in range(self.manifest.window_count):
            try:
                count += self.read_commit_record(window).get(key.path, (0, ""))[0]
            except DamagedStoreError:
                break
            if count < self.manifest.get_window_rows(window).stop:
                break
        return count

    def get_array_checksum(self, key: ArrayKey) -> str:
        """The checksum of the array's committed windows."""
        if self.manifest.site_checksums is not None:
            return self.manifest.site_checksums.get(key.path, "")
        windows = range(-(-self.get_committed_prompts(key) // self.manifest.window_rows))
        return compute_checksum([self.read_commit_record(window)[key.path][1] for window in windows])

    def read_rows(self, key: ArrayKey, rows: RowSelection | None) -> np.ndarray:
        """The array's values for the prompts at `rows`, or for all readable prompts if `rows` is None."""
        count, row_bytes = self.get_readable_prompts(key), 4 * math.prod(self.manifest.get_array_spec(key).shape[1:])
        indices = None if rows is None else resolve_row_indices(rows, count)
        resident_rows = count if indices is None else max(len(indices), self.manifest.window_rows)
        limits.require_memory(row_bytes * resident_rows, f"Reading {key.path}")
        with self.explain_corruption():
            self.read_commit_record((count - 1) // self.manifest.window_rows if rows is None else 0)
            return self._gather_rows(key, np.arange(count) if indices is None else indices)

    def read_table(self, path: str) -> np.ndarray:
        """A read-only view of an array of the prompt or token table."""
        if path not in self._table_arrays:
            spec = self.manifest.get_table_specs()[path]
            limits.require_memory(8 * spec.shape[0], f"Reading {path}")
            values = read_incrementally(self.read_array, spec, 0, spec.shape[0])
            if compute_checksum(values) != self.manifest.table_checksums.get(path):
                raise DamagedStoreError(f"{path} does not match its checksum")
            values.flags.writeable = False
            self._table_arrays[path] = values
        return self._table_arrays[path].view()

    def read_commit_record(self, window: int) -> CommitRecord:
        if window not in self._commit_records:
            text = self.read_array(self.manifest.commits_spec, window, window + 1)[0]
            try:
                record = {path: (int(count), str(checksum)) for path, (count, checksum) in json.loads(text).items()}
                if not all(0 < count <= len(self.manifest.get_window_rows(window)) for count, _ in record.values()):
                    raise ValueError(text)
            except (AttributeError, OverflowError, RecursionError, TypeError, ValueError) as error:
                raise DamagedStoreError(f"the commit record of window {window} is corrupt") from error
            self._commit_records[window] = record
        return self._commit_records[window]

    def read_window(self, key: ArrayKey, window: int) -> np.ndarray:
        """The committed values of one window."""
        rows = self.manifest.get_window_rows(window)
        count, expected_checksum = self.read_commit_record(window).get(key.path, (0, ""))
        if count < (len(rows) if self.finished else 1):
            raise DamagedStoreError(f"window {window} of {key.path} was never committed")
        spans = self._get_row_spans(key, np.array(rows[:count]))
        values = self.read_array(self.manifest.get_array_spec(key), int(spans[0, 0]), int(spans[-1, 1]))
        if compute_checksum(values, self.manifest.window_hash) != expected_checksum:
            raise DamagedStoreError(f"window {window} of {key.path} does not match its checksum")
        return values

    def read_array(self, spec: ArraySpec, start: int, stop: int) -> np.ndarray:
        """Rows `start:stop`, verified only by the checksums of their chunks."""
        if spec not in self._checked_nodes:
            # An append resizes the arrays before it updates the manifest.
            self.container.check_node(spec, may_be_longer=not self.finished)
            self._checked_nodes.add(spec)
        return self.container.read(spec, start, stop)

    def skip_metadata_checks(self) -> None:
        """Read chunks without first comparing their array's metadata with the manifest."""
        self._checked_nodes.update(self.manifest.get_node_specs())

    @contextmanager
    def explain_corruption(self) -> Iterator[None]:
        """Add the store's name and the repair to the message of a `DamagedStoreError`."""
        try:
            yield
        except DamagedStoreError as error:
            raise create_corruption_error(self.name, error) from error

    def _get_row_spans(self, key: ArrayKey, rows: np.ndarray) -> np.ndarray:
        """The `[start, stop)` rows in the array of each prompt at `rows`."""
        if not isinstance(key, ActivationKey) or key.tokens != "all":
            return np.stack([rows, rows + 1], axis=1)
        spans = self.read_table(TOKEN_OFFSETS)[rows]
        limits.require_memory(4 * self.manifest.get_width(key.site) * int(np.diff(spans).sum()), f"Reading {key.path}")
        return spans

    def _gather_rows(self, key: ArrayKey, rows: np.ndarray) -> np.ndarray:
        spans, window_rows = self._get_row_spans(key, rows), self.manifest.window_rows
        lengths = spans[:, 1] - spans[:, 0]
        source_rows = concatenate_ranges(spans[:, 0], lengths)
        indices_by_window = pd.Series(source_rows).groupby(np.repeat(rows // window_rows, lengths)).indices
        spec = self.manifest.get_array_spec(key)
        output = np.empty((len(source_rows), *spec.shape[1:]), dtype=object if spec.dtype == "string" else spec.dtype)

        def copy_window(window: int) -> None:
            start, indices = self._get_row_spans(key, np.array([window * window_rows]))[0, 0], indices_by_window[window]
            output[indices] = self.read_window(key, window)[source_rows[indices] - start]

        list(map_parallel(copy_window, [int(window) for window in indices_by_window]))
        return output
