"""The binary data of a result or a saved item: arrays and JSON values in one safetensors buffer, split into files."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from safetensors import SafetensorError
from safetensors.numpy import load, save
from xxhash import xxh3_128_hexdigest

from basinscope.core import limits
from basinscope.core.errors import DamagedStoreError, summarize_error
from basinscope.core.result import to_jsonable
from basinscope.store.backends.files import DirectoryBackend, FileBackend

PartChecksum = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]

_JSON_TENSOR = "json"
_ARRAY_PREFIX = "array/"


def encode_payload(arrays: Mapping[str, np.ndarray], values: Any = None) -> dict[str, bytes]:
    """Return the parts by checksum, in order. `arrays` must be numeric or boolean, and `values` must be JSON."""
    tensors = {f"{_ARRAY_PREFIX}{name}": np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps(values, separators=(",", ":"), allow_nan=False)
    content, step = save({**tensors, _JSON_TENSOR: np.frombuffer(text.encode(), np.uint8)}), limits.MAX_FILE_BYTES
    parts = (content[start : start + step] for start in range(0, len(content), step))
    # Seeding with the index gives equal parts distinct names.
    return {xxh3_128_hexdigest(part, index): part for index, part in enumerate(parts)}


def decode_payload(parts: Mapping[str, bytes]) -> tuple[dict[str, np.ndarray], Any]:
    try:
        tensors = load(b"".join(parts.values()))
        values = json.loads(tensors.pop(_JSON_TENSOR).tobytes())
    except (KeyError, RecursionError, SafetensorError, ValueError) as error:
        raise DamagedStoreError(f"saved data is corrupt ({summarize_error(error)})") from error
    return {name.removeprefix(_ARRAY_PREFIX): tensors[name] for name in sorted(tensors)}, values


def split_numeric_arrays(values: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Separate arrays and series that safetensors can hold from the others, which are converted to JSON lists."""
    arrays, lists = {}, {}
    for name, value in values.items():
        if isinstance(value.dtype, np.dtype) and value.dtype.kind in "fiub":
            arrays[name] = np.asarray(value)
        else:
            lists[name] = to_jsonable(value.tolist())
    return arrays, lists


def read_parts(files: FileBackend, owner: str, checksums: Sequence[str]) -> dict[str, bytes]:
    """`owner` is the name, without its suffix, of the document that lists `checksums`."""
    parts, byte_count = {}, 0
    for index, checksum in enumerate(checksums):
        content = files.read(key := _get_key(owner, checksum), limits.MAX_FILE_BYTES)
        if content is None or xxh3_128_hexdigest(content, index) != checksum:
            raise DamagedStoreError(f"{key} is missing or corrupt")
        parts[checksum], byte_count = content, byte_count + len(content)
        if index:
            limits.require_memory(3 * byte_count, f"Reading results/{owner}", "Delete it with results --delete")
    return parts


def write_parts(files: FileBackend, owner: str, parts: Mapping[str, bytes]) -> None:
    for checksum, content in parts.items():
        files.write(_get_key(owner, checksum), content)


def delete_parts(files: DirectoryBackend, owner: str, kept_checksums: Iterable[str] = ()) -> None:
    kept_paths = {files.root / _get_key(owner, checksum) for checksum in kept_checksums}
    for path in set(files.root.glob(_get_key(owner, "[0-9a-f]" * 32))) - kept_paths:
        path.unlink(missing_ok=True)


def _get_key(owner: str, checksum: str) -> str:
    return f"results/{owner}.{checksum}.data"
