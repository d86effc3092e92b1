"""The Zarr v3 container.

Zarr gets each array's metadata from the manifest, never from the archive, so an archive cannot choose a codec or a
chunk size. The archive's own copy is only compared with it.
"""

import asyncio
import json
import math
import struct
from functools import cache, reduce
from typing import Any

import google_crc32c
import numpy as np
import zarr
from numcodecs import VLenUTF8
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.storage import MemoryStore, StorePath

from basinscope.core import limits
from basinscope.core.errors import DamagedStoreError, InputError, summarize_error
from basinscope.store.backends.blosc_frames import BLOSC_BLOCK_BYTES, BLOSC_LEVEL, encode_frame
from basinscope.store.backends.container import MissingDataError
from basinscope.store.backends.files import FileBackend
from basinscope.store.schema.checksums import encode_canonical_json, is_half_precision
from basinscope.store.schema.manifest import MANIFEST_KEY
from basinscope.store.schema.nodes import ArraySpec, GroupSpec, NodeSpec

# Other readers then see NaN, not zeros, where a row was never written.
_FILL_VALUES = {"float32": "NaN", "int32": -1, "int64": -1, "string": ""}
_GROUP_METADATA = {"zarr_format": 3, "node_type": "group"}


def _build_metadata(node: NodeSpec) -> dict[str, Any]:
    if isinstance(node, GroupSpec):
        return {**_GROUP_METADATA, "attributes": node.attributes} if node.attributes else _GROUP_METADATA
    codecs: list[dict[str, Any]] = [{"name": "vlen-utf8", "configuration": {}}]
    if node.dtype != "string":
        blosc = {"typesize": np.dtype(node.dtype).itemsize, "cname": node.compressor, "clevel": BLOSC_LEVEL}
        codecs = [
            {"name": "bytes", "configuration": {"endian": "little"}},
            {"name": "blosc", "configuration": {**blosc, "shuffle": "shuffle", "blocksize": BLOSC_BLOCK_BYTES}},
        ]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(node.shape),
        "data_type": node.dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [node.chunk_rows, *node.shape[1:]]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": _FILL_VALUES[node.dtype],
        "codecs": [*codecs, {"name": "crc32c"}],
        "dimension_names": list(node.dimensions),
    }


class _ChunkReader(MemoryStore):
    """Serves one array's chunks to zarr. A missing chunk is an error, as is one that declares another size."""

    def __init__(self, files: FileBackend, spec: ArraySpec) -> None:
        super().__init__()
        self._files, self._spec = files, spec

    async def get(self, key: str, prototype: BufferPrototype | None = None, byte_range: Any = None) -> Buffer | None:
        spec = self._spec
        if spec.dtype == "string":  # the header holds the number of strings
            limit, offset, expected = limits.MAX_FILE_BYTES, 0, spec.chunk_rows
        else:  # the header holds the decompressed size
            size = spec.chunk_rows * math.prod(spec.shape[1:]) * np.dtype(spec.dtype).itemsize
            limit, offset, expected = size + 1_024, 4, size
        content = await asyncio.to_thread(self._files.read, key, limit)
        if content is None:
            raise MissingDataError(f"chunk {key} is missing")
        if content[offset : offset + 4] != struct.pack("<I", expected):
            raise DamagedStoreError(f"chunk {key} is corrupt")
        assert prototype is not None
        return prototype.buffer.from_bytes(content)


def _encode_chunk(spec: ArraySpec, values: np.ndarray) -> bytes:
    """Apply the codecs of `_build_metadata`. zarr's own pipeline copies each chunk, and runs on one event loop."""
    dtype = object if spec.dtype == "string" else np.dtype(spec.dtype).newbyteorder("<")
    dtype = values.dtype if is_half_precision(values) else dtype  # `encode_frame` widens it
    chunk = np.ascontiguousarray(values, dtype)
    if len(chunk) < spec.chunk_rows:
        padding = np.full(
            (spec.chunk_rows - len(chunk), *chunk.shape[1:]),
            np.nan if spec.dtype == "float32" else _FILL_VALUES[spec.dtype],
            dtype,
        )
        chunk = np.concatenate([chunk, padding])
    parts = [bytes(VLenUTF8().encode(chunk))] if spec.dtype == "string" else encode_frame(chunk, spec.compressor)
    return b"".join([*parts, struct.pack("<I", reduce(google_crc32c.extend, parts, 0))])


class ZarrContainer:
    def __init__(self, files: FileBackend) -> None:
        self.files = files
        self._get_array = cache(lambda spec: _open_array(spec, _ChunkReader(files, spec)))

    def read_manifest(self) -> Any | None:
        root = self._read_json("zarr.json")
        if root is None:
            return None
        attributes = root.get("attributes")
        if not isinstance(attributes, dict) or MANIFEST_KEY not in attributes:
            if self.files.read("commits/zarr.json", limits.MAX_METADATA_BYTES) is None:
                return None
            raise DamagedStoreError("zarr.json has no manifest")
        return attributes[MANIFEST_KEY]

    def write_manifest(self, document: dict[str, Any]) -> None:
        self.files.write(
            "zarr.json", encode_canonical_json({**_GROUP_METADATA, "attributes": {MANIFEST_KEY: document}})
        )

    def create_node(self, node: NodeSpec) -> None:
        self.files.write(_get_metadata_key(node), encode_canonical_json(_build_metadata(node)))

    def check_node(self, node: NodeSpec, *, may_be_longer: bool) -> None:
        key, expected = _get_metadata_key(node), _build_metadata(node)
        actual = self._read_json(key)
        if actual is None:
            raise MissingDataError(f"{key} is missing")
        shape = actual.get("shape")
        if may_be_longer and isinstance(node, ArraySpec) and isinstance(shape, list) and shape:
            is_longer = isinstance(shape[0], int) and node.shape[0] <= shape[0] <= limits.MAX_TOKENS
            actual["shape"] = [node.shape[0] if is_longer else shape[0], *shape[1:]]
        if mismatches := [name for name, value in expected.items() if actual.get(name) != value]:
            raise DamagedStoreError(f"the {mismatches[0]} in {key} does not match the manifest")

    def read(self, spec: ArraySpec, start: int, stop: int) -> np.ndarray:
        try:
            values = np.asarray(self._get_array(spec)[start:stop])
        except (ValueError, RuntimeError) as error:
            raise DamagedStoreError(
                f"a chunk of {spec.path}, rows {start} to {stop - 1}, is corrupt "
                f"({summarize_error(error).split('.')[0]})"
            ) from error
        return values.astype(object) if spec.dtype == "string" else values

    def write(self, spec: ArraySpec, start: int, values: np.ndarray) -> None:
        for offset in range(0, len(values), spec.chunk_rows):
            chunk = _encode_chunk(spec, values[offset : offset + spec.chunk_rows])
            if len(chunk) > limits.MAX_FILE_BYTES:
                raise InputError(
                    f"{spec.chunk_rows:,} rows of {spec.path} hold over {limits.MAX_FILE_BYTES >> 20} MiB. "
                    "Drop or shorten that column."
                )
            indices = ".0" * (len(spec.shape) - 1)
            self.files.write(f"{spec.path}/c.{(start + offset) // spec.chunk_rows}{indices}", chunk)

    def _read_json(self, key: str) -> dict[str, Any] | None:
        content = self.files.read(key, limits.MAX_METADATA_BYTES)
        try:
            return None if content is None else dict(json.loads(content))
        except (ValueError, TypeError, RecursionError) as error:
            raise DamagedStoreError(f"{key} is not valid JSON") from error


def _get_metadata_key(node: NodeSpec) -> str:
    return f"{node.path}/zarr.json".lstrip("/")


def _open_array(spec: ArraySpec, store: MemoryStore) -> Any:
    metadata: Any = _build_metadata(spec)
    return zarr.Array(zarr.AsyncArray(metadata, StorePath(store, spec.path)))
