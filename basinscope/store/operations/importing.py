"""`import`: creates a store from another tool's vectors."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from basinscope import __version__
from basinscope.core import limits
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError
from basinscope.core.layers import Layer, LayerChoice, format_layers
from basinscope.core.outputs import check_output_paths
from basinscope.core.progress import track_progress
from basinscope.core.result import Result
from basinscope.prompts.table import PromptSource, read_prompts
from basinscope.store.operations.tensor_files import read_tensor_file
from basinscope.store.operations.tensor_layers import ALL_LAYERS, assign_tensor_layers, parse_ascending_layers
from basinscope.store.schema.checksums import compute_checksum
from basinscope.store.schema.layout import StoreLayout
from basinscope.store.schema.manifest import ActivationKey, ArrayKey
from basinscope.store.writing.output_store import lock_output_directory
from basinscope.store.writing.writer import WindowArrays


@document_parameters
def import_vectors(
    vectors: str | os.PathLike[str] | np.ndarray,
    out: str | os.PathLike[str],
    *,
    prompts: PromptSource | None = None,
    layer: LayerChoice | None = None,
    text_column: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Create a store from vectors that another tool computed. They are stored as float32.

    Parameters
    ----------
    vectors
        An array of shape `[n, d]` or `[n, layers, d]`, or a `.npy`, `.npz`, `.safetensors`, `.pt` or `.pth` file with
        such an array or with one `[n, d]` tensor per layer.
    out
        The directory to write.
    prompts
        A file, URL or DataFrame with one row per vector, for the ids, text and other columns.
    layer
        Every layer in ascending order, or the first of consecutive layers. None uses the file's tensor names or
        metadata, and otherwise starts at 0.
    overwrite
        Replace a different store at `out`.

    Returns
    -------
    Result
        No rows. The summary has the keys `store`, `prompts`, `width`, `layers` and `notes`.

    Examples
    --------
    >>> basinscope.import_vectors("states.npy", "run.zarr", prompts="prompts.csv", layer="4,8")
    """
    check_output_paths({"--out": out}, [vectors, prompts])
    arrays, layers = _load_vectors(vectors, layer)
    row_count, _, width = arrays[0].shape
    table = pd.DataFrame({"id": np.arange(row_count).astype(str), "text": ""})
    notes: Sequence[str] = ()
    if prompts is not None:
        prompt_table = read_prompts(prompts, text_column=text_column, needs_text=False)
        table, notes = prompt_table.table, prompt_table.notes
        if len(table) != row_count:
            raise InputError(
                f"There are {row_count:,} vectors and {len(table):,} prompts. Give one prompt for each vector."
            )
    provenance = {"source": "import", "versions": {"basinscope": __version__}}
    layout = StoreLayout.create(
        table,
        None,
        [ActivationKey("last", layer) for layer in layers],
        width=width,
        window_rows=limits.MAX_WINDOW_ROWS,
        provenance=provenance,
    )
    manifest = layout.manifest
    windows = map(manifest.get_window_rows, range(manifest.window_count))
    manifest.provenance["vectors_fingerprint"] = compute_checksum(
        [width, *(compute_checksum(_read_finite_block(arrays, rows)) for rows in windows)]
    )

    with lock_output_directory(out, overwrite=overwrite) as output_store:
        plan = output_store.prepare(layout)
        plan.require_disk_space(lambda _: 4 * width)
        with track_progress("Importing", plan.missing_prompt_count, progress) as progress_callback:

            def read_window(rows: range, keys: list[ArrayKey]) -> list[WindowArrays]:
                block = _read_finite_block(arrays, rows)
                progress_callback(len(rows))
                return [
                    {key: block[:, layers.index(key.layer)].view for key in manifest.activation_keys if key in keys}
                ]

            plan.run(
                ([request], partial(read_window, request.rows, request.array_keys)) for request in plan.list_requests()
            )
        notes = [*notes, *output_store.describe_outdated()]
    summary = {"store": str(out), "prompts": row_count, "width": width, "layers": format_layers(layers)}
    return Result("import", pd.DataFrame(), {**summary, "notes": notes})


def _load_vectors(
    vectors: str | os.PathLike[str] | np.ndarray, layer: LayerChoice | None
) -> tuple[list[np.ndarray], list[Layer]]:
    """Arrays of shape `[n, layers, d]`, and the layers of their concatenated second axes."""
    if isinstance(vectors, str | os.PathLike):
        tensors, metadata = read_tensor_file(path := Path(vectors).expanduser())
        tensor_layers = assign_tensor_layers(list(tensors), metadata, layer, path.name)
    else:
        tensors, tensor_layers = {"": np.asarray(vectors)}, {"": layer}
    arrays, layers = [], []
    for name, tensor_layer in tensor_layers.items():
        array = tensors[name]
        if array.dtype.kind not in "fiu" or array.ndim not in (2, 3) or not array.size:
            raise InputError(
                f"The vectors are {array.dtype} of shape {array.shape}. Give numbers, [n, d] or [n, layers, d]."
            )
        arrays.append(array[:, None] if array.ndim == 2 else array)
        layers += _resolve_layers(tensor_layer, arrays[-1].shape[1])
    if len(arrays) > 1 and (len(layers) > len(arrays) or len({array.shape for array in arrays}) > 1):
        shapes = ", ".join(sorted({str(tensor.shape) for tensor in tensors.values()}))
        raise InputError(f"The tensors have shapes {shapes}. Give each layer's tensor the same shape, [n, d].")
    return arrays, layers


def _resolve_layers(layer: LayerChoice | None, layer_count: int) -> list[Layer]:
    layers = parse_ascending_layers(0 if layer is None else layer, ALL_LAYERS, "a store")
    if len(layers) == 1:
        layers = ALL_LAYERS[ALL_LAYERS.index(layers[0]) :][:layer_count]
    if len(layers) != layer_count:
        raise InputError(
            f"The vectors have {layer_count} layers, and --layer names {len(layers)}. Name each, or the first."
        )
    return layers


def _read_finite_block(arrays: Sequence[np.ndarray], rows: range) -> np.ndarray:
    with np.errstate(over="ignore"):  # an overflow gives infinity, which is refused below
        block = np.concatenate([array[rows.start : rows.stop] for array in arrays], axis=1, dtype=np.float32)
    is_finite = np.isfinite(block).all(axis=(1, 2))
    if not is_finite.all():
        raise InputError(f"Vector {rows[int(is_finite.argmin())]} holds NaN or infinity as float32. Fix or remove it.")
    return block
