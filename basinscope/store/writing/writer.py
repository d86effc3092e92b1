"""Writes a store one window at a time. A window's chunks are synced before its commit record is written."""

import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from basinscope.core.errors import BasinscopeError
from basinscope.store.backends.container import Container
from basinscope.store.schema.checksums import HashAlgorithm, compute_checksum, encode_canonical_json, is_half_precision
from basinscope.store.schema.layout import StoreLayout
from basinscope.store.schema.manifest import ActivationKey, ArrayKey, CommitRecord
from basinscope.store.schema.nodes import ArraySpec

WindowArrays = dict[ArrayKey, Callable[[], np.ndarray]]
"""For each array of a window, the function that returns its rows. A writer thread calls it."""
type WindowChecksums = Iterable[tuple[str, tuple[int, str]]]
"""The items of a `CommitRecord`. Each is yielded when its array is on the disk."""
type MapFunction = Callable[..., Iterable]
"""`map`, or the `map` of an executor if the container is a directory."""


class WindowRequest(NamedTuple):
    """The prompts and arrays of one window that must be computed."""

    rows: range
    array_keys: list[ArrayKey]
    generated_ids: np.ndarray | None = None
    """The stored decoding of the leading `rows`, if `array_keys` has `generated` vectors, which must describe it."""
    answer_ids: Sequence[Sequence[list[int]]] = ()
    """For each row, the token ids of each spelling of its answer, if `array_keys` has the target's columns."""


def create_writer_pool() -> ThreadPoolExecutor:
    """One core compresses more slowly than a GPU computes. The extra threads cover the waits for fsync."""
    return ThreadPoolExecutor(min(32, 4 + (os.process_cpu_count() or 1)))


@dataclass
class WindowSlot:
    """The target rows of one window in each array. It is small enough to send to a worker."""

    window: int
    prompt_count: int
    targets: dict[ArrayKey, tuple[ArraySpec, range]]
    window_hash: HashAlgorithm

    def write(self, container: Container, arrays: WindowArrays, map_function: MapFunction = map) -> WindowChecksums:
        def write_array(key: ArrayKey) -> tuple[str, tuple[int, str]]:
            (spec, span), values = self.targets[key], arrays[key]()
            if values.shape != (shape := (len(span), *spec.shape[1:])):
                raise BasinscopeError(f"Window {self.window} of {key.path} has shape {values.shape}, not {shape}.")
            # Half precision comes only from the engine, which has checked it on the device.
            if isinstance(key, ActivationKey) and not is_half_precision(values) and not np.isfinite(values).all():
                raise BasinscopeError(f"Window {self.window} of {key.path} has values that are not finite.")
            container.write(spec, span.start, values)
            return key.path, (self.prompt_count, compute_checksum(values, self.window_hash))

        return map_function(write_array, self.targets)


class StoreWriter:
    def __init__(
        self, container: Container, layout: StoreLayout, commits: dict[int, CommitRecord] | None = None
    ) -> None:
        self._container = container
        self._layout = layout
        self._commits = commits or {}

    def initialize_store(self, valid_paths: Collection[str] = (), map_function: MapFunction = map) -> None:
        """Create every node, and write the table arrays that are not in `valid_paths`."""
        manifest = self._layout.manifest
        deque(map_function(self._container.create_node, manifest.get_node_specs()), maxlen=0)
        specs = [spec for path, spec in manifest.get_table_specs().items() if path not in valid_paths]
        deque(map_function(lambda spec: self._container.write(spec, 0, self._layout.table[spec.path]), specs), maxlen=0)

    def write_window(self, window: int, arrays: WindowArrays, map_function: MapFunction = map) -> WindowChecksums:
        """Start writing the window's rows of `arrays`. Pass the result to `commit_window`."""
        return self.create_slot(window, arrays).write(self._container, arrays, map_function)

    def create_slot(self, window: int, keys: Iterable[ArrayKey]) -> WindowSlot:
        manifest = self._layout.manifest
        rows = manifest.get_window_rows(window)
        targets = {key: (manifest.get_array_spec(key), self._layout.get_row_span(key, rows)) for key in keys}
        return WindowSlot(window, len(rows), targets, manifest.window_hash)

    def commit_window(self, window: int, checksums: WindowChecksums) -> None:
        """Wait for the arrays of `checksums`, and commit them. The window's other committed arrays are kept."""
        commit, spec = self._commits.get(window, {}) | dict(checksums), self._layout.manifest.commits_spec
        self._container.write(spec, window, np.array([encode_canonical_json(commit).decode()], dtype=object))
        self._commits[window] = commit

    def finalize(self) -> None:
        """Mark the manifest as finished. The caller writes it."""
        manifest = self._layout.manifest
        manifest.site_checksums = {
            key.path: compute_checksum([self._commits[window][key.path][1] for window in range(manifest.window_count)])
            for key in manifest.array_keys
        }
