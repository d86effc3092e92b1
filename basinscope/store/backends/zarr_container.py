"""The Zarr v3 container.

Each array's metadata comes from the manifest, never from the archive, so an archive cannot choose a codec or a chunk
size. The archive's own copy is only compared with it. The fixed codecs are applied directly: the zarr library copies
each chunk, runs on one event loop, and is slow to import.
"""

import json
import math
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import VLenUTF8

from basinscope.core import limits
from basinscope.core.errors import DamagedStoreError, InputError, summarize_error
from basinscope.store.backends.blosc_frames import BLOSC_BLOCK_BYTES, BLOSC_LEVEL, decode_frame, encode_frame
from basinscope.store.backends.container import MissingDataError
from basinscope.store.backends.files import FileBackend
from basinscope.store.schema.checksums import encode_canonical_json, is_half_precision
from basinscope.store.schema.manifest import MANIFEST_KEY
from basinscope.store.schema.nodes import ArraySpec, GroupSpec, NodeSpec

# Other readers then see NaN, not zeros, where a row was never written.
_FILL_VALUES = {"float32": "NaN", "int32": -1, "int64": -1, "string": ""}
_GROUP_METADATA = {"zarr_format": 3, "node_type": "group"}
_CONCURRENT_READS = 10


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


def _encode_chunk(spec: ArraySpec, values: np.ndarray) -> bytes:
    """Apply the codecs of `_build_metadata`."""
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


def _decode_chunk(spec: ArraySpec, content: bytes) -> np.ndarray:
    """Invert `_encode_chunk`. The sizes in the header are checked first, since the codecs trust them."""
    encoded = content[:-4]
    if content[-4:] != struct.pack("<I", google_crc32c.value(encoded)):
        raise ValueError("its CRC does not match")
    if spec.dtype == "string":
        if encoded[:4] != struct.pack("<I", spec.chunk_rows):
            raise ValueError("it declares another number of strings")
        return VLenUTF8().decode(encoded)
    return decode_frame(encoded, (spec.chunk_rows, *spec.shape[1:]), np.dtype(spec.dtype).newbyteorder("<"))


class ZarrContainer:
    def __init__(self, files: FileBackend) -> None:
        self.files = files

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
        stop = min(stop, spec.shape[0])
        if stop <= start:
            return np.empty((0, *spec.shape[1:]), object if spec.dtype == "string" else spec.dtype)
        indices, offset = range(start // spec.chunk_rows, -(-stop // spec.chunk_rows)), start % spec.chunk_rows
        if len(indices) == 1:
            return self._read_chunk(spec, indices[0])[offset : offset + stop - start]
        with ThreadPoolExecutor(_CONCURRENT_READS) as pool:
            chunks = list(pool.map(partial(self._read_chunk, spec), indices))
        return np.concatenate(chunks)[offset : offset + stop - start]

    def _read_chunk(self, spec: ArraySpec, index: int) -> np.ndarray:
        key, limit = _get_chunk_key(spec, index), limits.MAX_FILE_BYTES
        if spec.dtype != "string":
            limit = spec.chunk_rows * math.prod(spec.shape[1:]) * np.dtype(spec.dtype).itemsize + 1_024
        if (content := self.files.read(key, limit)) is None:
            raise MissingDataError(f"chunk {key} is missing")
        try:
            return _decode_chunk(spec, content)
        except (ValueError, RuntimeError) as error:
            raise DamagedStoreError(f"chunk {key} is corrupt ({summarize_error(error)})") from error

    def write(self, spec: ArraySpec, start: int, values: np.ndarray) -> None:
        for offset in range(0, len(values), spec.chunk_rows):
            chunk = _encode_chunk(spec, values[offset : offset + spec.chunk_rows])
            if len(chunk) > limits.MAX_FILE_BYTES:
                raise InputError(
                    f"{spec.chunk_rows:,} rows of {spec.path} hold over {limits.MAX_FILE_BYTES >> 20} MiB. "
                    "Drop or shorten that column."
                )
            self.files.write(_get_chunk_key(spec, (start + offset) // spec.chunk_rows), chunk)

    def _read_json(self, key: str) -> dict[str, Any] | None:
        content = self.files.read(key, limits.MAX_METADATA_BYTES)
        try:
            return None if content is None else dict(json.loads(content))
        except (ValueError, TypeError, RecursionError) as error:
            raise DamagedStoreError(f"{key} is not valid JSON") from error


def _get_metadata_key(node: NodeSpec) -> str:
    return f"{node.path}/zarr.json".lstrip("/")


def _get_chunk_key(spec: ArraySpec, index: int) -> str:
    return f"{spec.path}/c.{index}{'.0' * (len(spec.shape) - 1)}"
