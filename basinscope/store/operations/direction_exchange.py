"""`direction export` and `direction import`."""

import os
from pathlib import Path

import pandas as pd

from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError
from basinscope.core.hub import format_model_name
from basinscope.core.layers import EMBED, Layer, LayerChoice, format_layers, parse_layers
from basinscope.core.outputs import check_output_paths
from basinscope.core.result import Result
from basinscope.store.catalog.items import IMPORT_METHOD
from basinscope.store.direction_files import EXPORT_SUFFIXES, write_direction_file
from basinscope.store.directions import Direction
from basinscope.store.fits import FIT_METADATA_KEY, FitSettings, is_fit_file, load_fit_file, read_fit
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.writing.copying import strip_local_paths


@document_parameters
def direction_export(
    store: StoreLike,
    name: str,
    out: str | os.PathLike[str],
    *,
    layer: LayerChoice = "all",
    overwrite: bool = False,
) -> Result:
    """Write a direction's unit vectors, or a probe, to a file.

    Parameters
    ----------
    name
        The name of a saved direction or probe.
    out
        A `.npy` file, for an array of shape `[width]` or `[layers, width]`; a `.safetensors` file, for one tensor
        per layer, the model's fingerprint and all that `analyze_score` needs; or a `.gguf` file, for a llama.cpp
        control vector.
    layer
        The layers to write. `"all"` includes `embed` only in a `.safetensors` file, and omits 0 in a `.gguf` file.
    overwrite
        Replace an existing file.

    Returns
    -------
    Result
        No rows. The summary has the keys `name`, `out`, `layers` and `notes`.

    Examples
    --------
    >>> basinscope.direction_export("run.zarr", "story", "story.safetensors")
    """
    reader, path = open_store(store), Path(out).expanduser()
    is_saved = ("direction", name) in reader.catalog.list_keys() or not is_fit_file(reader, name)
    check_output_paths({"OUT": out}, [reader] if is_saved else [reader, name])
    if path.suffix.lower() not in EXPORT_SUFFIXES:
        raise InputError(f"Cannot export to {out}. Its name must end in .npy, .safetensors or .gguf.")
    if path.is_dir() or (path.exists() and not overwrite):
        raise InputError(f"{out} exists. Choose another name{'' if path.is_dir() else ', or pass --overwrite'}.")
    model, notes = strip_local_paths(reader.provenance), []
    if is_saved:
        item = reader.catalog.get_direction(name, allow_outdated=True)
        fit = read_fit(reader, item)
        if reason := reader.catalog.explain_outdated(item):
            notes.append(f"Direction {name!r} is outdated: {reason}. The file has it as it was saved.")
            if not item.origin.model or not reader.catalog.matches_model(item.origin):
                model = {"model": "unnamed", **item.origin.model}
    else:
        fit = load_fit_file(reader, name)
    # Only a named tensor can identify the layer `embed`.
    is_safetensors = path.suffix.lower() == ".safetensors"
    if not fit.vectors and not is_safetensors:
        raise InputError(f"Probe {name!r} has no single vector, so only a .safetensors file can hold it.")
    layers = parse_layers(layer, fit.layers, f"direction {name!r}", all_includes_embed=is_safetensors)
    direction = Direction(fit.name, fit.vectors, site=fit.settings.site)
    if path.suffix.lower() == ".gguf":
        if 0 in layers and layer == "all" and len(layers) > 1:
            layers.remove(0)
            notes.append("Left out layer 0, which llama.cpp does not steer.")
        _check_control_vector(direction, layers)
    metadata = (
        {"model": format_model_name(model), "model_fingerprint": model["fingerprint"]}
        if model.get("fingerprint")
        else {}
    )
    fit = fit.select_layers(layers)
    if is_safetensors and fit.settings != FitSettings(site=direction.site):
        metadata[FIT_METADATA_KEY] = fit.settings.model_dump_json(exclude_defaults=True)
    elif fit.estimator or fit.settings.tokens not in (None, "last"):
        notes.append("The file has only the vectors. To score other prompts as this store does, use .safetensors.")
    vectors = {layer: direction.get_unit_vector(layer) for layer in layers if fit.vectors}
    write_direction_file(path, vectors, fit.estimator, metadata, direction.site)
    summary = {"name": name, "out": str(out), "layers": format_layers(layers), "notes": notes}
    return Result("export", pd.DataFrame(), summary)


def _check_control_vector(direction: Direction, layers: list[Layer]) -> None:
    if not direction.is_compatible("resid"):
        raise InputError(
            f"Direction {direction.name!r} is of --site {direction.site}, and llama.cpp steers only the residual "
            "stream. Export it as .safetensors."
        )
    if layers[0] in (EMBED, 0):
        raise InputError(f"llama.cpp does not steer layer {layers[0]}. Pass a --layer from 1 up, or use .safetensors.")


@document_parameters
def direction_import(
    store: StoreLike,
    file: str | os.PathLike[str],
    *,
    name: str,
    layer: LayerChoice | None = None,
    allow_other_model: bool = False,
    overwrite: bool = False,
) -> Result:
    """Save a direction, or an exported probe, from a file in the store.

    Parameters
    ----------
    file
        A `.npy`, `.npz`, `.safetensors`, `.pt` or `.pth` file with an array of shape `[width]` or `[layers, width]`,
        or with one tensor per layer; or a `.gguf` control vector of llama.cpp.
    name
        The name to save it under.
    layer
        The layers of the vectors, in ascending order. None infers them from the tensor names, the metadata or the
        number of vectors. A single vector without a layer applies to every layer.
    allow_other_model
        Accept a direction that was exported from another model, such as the base of a fine-tune.
    overwrite
        Replace a different direction of the same name.

    Returns
    -------
    Result
        No rows. The summary has the keys `name`, `layers` and `notes`.

    Examples
    --------
    >>> basinscope.direction_import("run.zarr", "refusal.npy", name="refusal", layer=8)
    """
    reader = open_store(store)
    fit = load_fit_file(reader, file, layer, allow_other_model=allow_other_model)
    width = reader.get_width(fit.settings.site)  # checked here for a probe without vectors, such as a regression
    if any(array.shape[-1:] != (width,) for key, array in fit.estimator.items() if key.startswith("weights/")):
        raise InputError(
            f"The weights in {fit.name} do not have the model's width, {width}. Use a probe of this model."
        )
    vectors = {layer: vector for layer, vector in fit.vectors.items() if vector.any()}
    origin, settings = reader.catalog.create_origin(IMPORT_METHOD, {"file": fit.name}, []), fit.settings
    notes = reader.catalog.save_direction(
        name,
        vectors,
        origin,
        site=settings.site,
        settings={"fit": settings.to_dict()} if settings.tokens else None,
        estimator=fit.estimator,
        overwrite=overwrite,
    )
    if Path(file).suffix.lower() == ".gguf" and layer is None and 0 in fit.vectors:
        notes.append(
            "Read direction.N as the output of block N, counted from 0. If the file counts the embedding as 0, or "
            "starts at a later block, pass its layers as --layer."
        )
    layers = format_layers(vectors or fit.layers)
    return Result("import", pd.DataFrame(), {"name": name, "layers": layers, "notes": notes})
