"""Reads and writes directions as tensor files, including those of other tools."""

from pathlib import Path
from typing import Any

import numpy as np

from basinscope.core import limits
from basinscope.core.errors import InputError
from basinscope.core.layers import EMBED, Layer, LayerChoice, Site, get_hook_name, parse_layers
from basinscope.core.outputs import open_output
from basinscope.store.operations.tensor_files import TENSOR_SUFFIXES, read_tensor_file
from basinscope.store.operations.tensor_layers import assign_tensor_layers, find_tensor_site, parse_ascending_layers
from basinscope.store.reader import StoreReader

EXPORT_SUFFIXES = (".npy", ".safetensors", ".gguf")
_ESTIMATOR_PREFIX = "estimator."


def write_direction_file(
    path: Path, vectors: dict[Layer, np.ndarray], estimator: dict[str, np.ndarray], metadata: dict[str, str], site: Site
) -> None:
    """Only a `.safetensors` file holds `estimator`."""
    from safetensors.numpy import save

    with open_output(path) as file:
        if path.suffix.lower() == ".npy":
            stacked = np.stack(list(vectors.values()))
            np.save(file, stacked[0] if len(stacked) == 1 else stacked)
        elif path.suffix.lower() == ".gguf":
            from basinscope.store.operations.control_vectors import encode_control_vector

            file.write(encode_control_vector(vectors, metadata))
        else:
            tensors = {get_hook_name(layer, site): vector for layer, vector in vectors.items()}
            tensors |= {_ESTIMATOR_PREFIX + name: np.ascontiguousarray(array) for name, array in estimator.items()}
            file.write(save(tensors, metadata))


def read_direction_file(
    store: StoreReader, path: Path, layer: LayerChoice | None
) -> tuple[dict[Layer, np.ndarray], dict[str, np.ndarray], dict[str, str]]:
    """The vectors by layer, the estimator, and the metadata, which gives their site and may identify their model."""
    if path.suffix.lower() not in TENSOR_SUFFIXES:
        raise InputError(f"Cannot read a direction from {path}. Its name must end in {', '.join(TENSOR_SUFFIXES)}.")
    if path.is_file() and path.stat().st_size > limits.MAX_FILE_BYTES:
        raise InputError(f"Cannot read {path}: it is over {limits.MAX_FILE_BYTES >> 20} MiB. Save only the direction.")
    tensors, metadata = read_tensor_file(path)
    estimator_names = [name for name in tensors if name.startswith(_ESTIMATOR_PREFIX)]
    estimator = {name.removeprefix(_ESTIMATOR_PREFIX): tensors.pop(name) for name in estimator_names}
    if estimator and not tensors:
        return {}, estimator, metadata | {"basinscope_site": "resid"}
    if (site := find_tensor_site(list(tensors), path.name)) == "heads":
        store.resolve_site(site)  # only a store of that site records its width
    vectors: dict[Layer, np.ndarray] = {}
    for name, tensor_layer in assign_tensor_layers(list(tensors), metadata, layer, path.name).items():
        vectors |= assign_vectors_to_layers(store, tensors[name], tensor_layer, path.name, site)
    return vectors, estimator, metadata | {"basinscope_site": site}


def assign_vectors_to_layers(
    store: StoreReader, array: np.ndarray, layer: LayerChoice | None, name: str, site: Site = "resid"
) -> dict[Layer, np.ndarray]:
    """`array` is `[width]` or `[layers, width]`. A single vector applies to every layer if `layer` is None."""
    array, width = np.atleast_2d(array.squeeze()), store.get_width(site)
    if array.dtype.kind not in "fiu" or array.ndim != 2 or not np.isfinite(array).all():
        raise InputError(f"{name} must hold finite numbers of shape [width] or [layers, width].")
    if array.shape[1] != width:
        raise InputError(
            f"{name} has width {array.shape[1]}, and the model has {width}. Use a direction of this model."
        )
    if not array.any():
        raise InputError(f"{name} is zero and cannot be normalized. Use another direction.")
    model_layers: list[Layer] = [EMBED, *range(store.block_count)]
    candidates: list[list[Any]] = [model_layers, model_layers[1:], store.layers]
    if layer is not None and len(array) > 1:
        candidates = [parse_ascending_layers(layer, model_layers, "the model")]
    elif layer is not None:
        candidates = [parse_layers(layer, model_layers, "the model", all_includes_embed=False)]
    for layers in candidates:
        if len(array) in (1, len(layers)):
            return dict(zip(layers, np.broadcast_to(array.astype(np.float64), (len(layers), width)), strict=True))
    raise InputError(f"{name} has {len(array)} vectors. Specify their layers with direction import --layer.")
