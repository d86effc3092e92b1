"""Checksums of values, not of files, so that they hold in any container and after a chunk has grown."""

import hashlib
import json
from typing import Any, Literal

import numpy as np
import xxhash

HashAlgorithm = Literal["sha256", "xxh3_128"]
_HASH_FUNCTIONS: dict[HashAlgorithm, Any] = {"sha256": hashlib.sha256, "xxh3_128": xxhash.xxh3_128}
_WIDENED_BLOCK_VALUES = 1 << 18  # fits in the cache, and releases the GIL only a few times for a chunk


def is_half_precision(array: np.ndarray) -> bool:
    """The engine's float16 and bfloat16 states are passed on as they are, and widened to float32 only when encoded."""
    return array.dtype.name in ("float16", "bfloat16")


def compute_checksum(value: Any, algorithm: HashAlgorithm = "sha256") -> str:
    """The hash of a numeric array's little-endian bytes, or of the canonical JSON of anything else.

    Half precision is hashed as the float32 that a store holds.
    """
    hash_function = _HASH_FUNCTIONS[algorithm]
    if isinstance(value, np.ndarray):
        if is_half_precision(value):
            digest, values = hash_function(), value.ravel()
            for start in range(0, len(values), _WIDENED_BLOCK_VALUES):
                digest.update(_widen(values[start : start + _WIDENED_BLOCK_VALUES]).data)
            return digest.hexdigest()
        if value.dtype.kind in "fi":
            return hash_function(np.ascontiguousarray(value, value.dtype.newbyteorder("<")).data).hexdigest()
        value = value.tolist()
    return hash_function(encode_canonical_json(value)).hexdigest()


def _widen(values: np.ndarray) -> np.ndarray:
    """The little-endian bytes of the float32 values."""
    if values.dtype == np.float16:
        return values.astype("<f4")
    # An integer cast is vectorized, unlike ml_dtypes'. Starting two bytes early moves each value to the upper half.
    widened = np.empty(1 + len(values), "<u4")
    widened[0], widened[1:] = 0, values.view(np.uint16)
    return widened.view(np.uint8)[2:-2]


def encode_canonical_json(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def add_checksum(content: dict[str, Any]) -> dict[str, Any]:
    return {**content, "checksum": compute_checksum(content)}


def verify_checksum(document: Any) -> dict[str, Any]:
    content = dict(document)
    if content.pop("checksum", None) != compute_checksum(content):
        raise ValueError("its checksum does not match")
    return content
