"""The identity of a model, cached on disk so that a cached result is served without importing torch."""

import os
import platform
from pathlib import Path
from typing import TYPE_CHECKING, Any

from basinscope.model import AdapterSource
from basinscope.model.checkpoint import Checkpoint
from basinscope.model.metadata_cache import get_library_versions
from basinscope.store.schema.checksums import compute_checksum

if TYPE_CHECKING:
    from basinscope.model.loading import Model

_LIBRARIES = ("torch", "transformers", "tokenizers")
_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_DEVICE_FILE_PATTERNS = ("nvidia[0-9]*", "kfd", "dxg")


def describe_model(model: Model, *, download: bool) -> dict[str, Any]:
    """Return its `provenance`, and its `identity`: a checksum of all that a result depends on, except its names."""
    provenance = model.get_provenance(download=download)
    unnamed = {key: value for key, value in provenance.items() if key not in ("model", "adapter")}
    identity = compute_checksum([unnamed, model.runtime_fingerprint, get_library_versions(_LIBRARIES)])
    return {"provenance": provenance, "identity": identity}


def get_description_key(
    name: str | os.PathLike[str],
    revision: str | None,
    device: str,
    dtype: str,
    trust_remote_code: bool,
    adapter: AdapterSource | None = None,
) -> object:
    """Return a cache key that changes whenever `describe_model` could, for the model that these arguments load."""
    device_files = [sorted(map(str, Path("/dev").glob(pattern))) for pattern in _DEVICE_FILE_PATTERNS]
    # These decide what `--device auto` and `--dtype auto` resolve to.
    host = [platform.node(), platform.machine(), device_files, [os.environ.get(name) for name in _DEVICE_VARIABLES]]
    files = Checkpoint(name, revision, adapter).get_signature()
    return ["model", files, device, dtype, trust_remote_code, host, get_library_versions([*_LIBRARIES, "peft"])]
