"""llama.cpp's control vectors: GGUF files in which the tensor `direction.N` is added to the output of block N.

Blocks are counted from 0, as here. llama.cpp rejects a file with `direction.0`, which other tools write for block 0.
"""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFWriter

from basinscope.core.errors import InputError
from basinscope.core.layers import Layer

_ARCHITECTURE = "controlvector"
_METADATA_PREFIX = "basinscope."
_FLOAT_TYPES = (GGMLQuantizationType.F16, GGMLQuantizationType.F32, GGMLQuantizationType.F64)


class _BoundedReader(GGUFReader):
    """`GGUFReader` reads empty values past the end of the file, so a corrupt array length would loop indefinitely."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        if len(values := super()._get(offset, dtype, count, override_order)) < count:
            raise EOFError("it is truncated or corrupt")
        return values


def read_control_vector(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return the vectors, each named by its layer's number, and the metadata that `encode_control_vector` wrote."""
    try:
        reader = _BoundedReader(path)
    except (EOFError, KeyError, ValueError) as error:
        raise InputError(f"{path.name} is not a valid GGUF file ({error}). Get a fresh copy.") from error
    vectors = {}
    for tensor in reader.tensors:
        match = re.fullmatch(r"direction\.(0|[1-9][0-9]*)", tensor.name)
        if not match or tensor.tensor_type not in _FLOAT_TYPES:
            raise InputError(
                f"{path.name} holds the {tensor.tensor_type.name} tensor {tensor.name[:60]!r}. Use a control vector, "
                "whose tensors are floats and named direction.1, direction.2 and so on."
            )
        vectors[match[1]] = tensor.data
    keys = [key for key in reader.fields if key.startswith(_METADATA_PREFIX)]
    return vectors, {key.removeprefix(_METADATA_PREFIX): str(reader.fields[key].contents()) for key in keys}


def encode_control_vector(vectors: Mapping[Layer, np.ndarray], metadata: Mapping[str, str]) -> bytes:
    """Return the file's contents. Every layer must be at least 1."""
    with tempfile.TemporaryDirectory() as directory:
        writer = GGUFWriter(path := Path(directory, "vector.gguf"), _ARCHITECTURE)
        # llama.cpp ignores these two keys, but its generator writes them and other readers require them.
        writer.add_string(f"{_ARCHITECTURE}.model_hint", metadata.get("model", "unknown"))
        writer.add_uint32(f"{_ARCHITECTURE}.layer_count", len(vectors))
        for key, value in metadata.items():
            writer.add_string(_METADATA_PREFIX + key, value)
        for layer, vector in vectors.items():
            writer.add_tensor(f"direction.{layer}", vector.astype(np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()
