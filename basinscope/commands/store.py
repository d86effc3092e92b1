"""The commands that create, describe, verify, modify and share a store without a model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import basinscope
from basinscope.commands.groups import direction_group, root_group
from basinscope.commands.options import AllLayers, StoreArgument, TextColumn, Where
from basinscope.commands.registration import register_command
from basinscope.core.errors import DamagedStoreError
from basinscope.core.hook_point import parse_site

if TYPE_CHECKING:
    from basinscope import Result, Store

OverwriteFile = Annotated[bool, Option("--overwrite", help="Replace a file at OUT.")]


@register_command(root_group, name="import", example="import states.npy --prompts prompts.csv --layer 8 --out run.zarr")
def import_vectors(
    vectors: Annotated[
        Path, Argument(metavar="VECTORS", help="A .npy, .npz, .safetensors or .pt file of [n, d] or [n, layers, d].")
    ],
    out: Annotated[str, Option(metavar="STORE", help="The output directory.")],
    prompts: Annotated[str | None, Option(metavar="FILE", help="A prompt file with one row per vector.")] = None,
    layer: Annotated[
        str | None, Option(help="The array's layers, or the first of them.", show_default="from the file, or 0")
    ] = None,
    text_column: TextColumn = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a different store at --out.")] = False,
    progress: bool = False,
) -> Result:
    """Create a store from vectors that another tool saved."""
    return basinscope.import_vectors(
        vectors, out, prompts=prompts, layer=layer, text_column=text_column, overwrite=overwrite, progress=progress
    )


@register_command(root_group, example="info run.zarr", table=False)
def info(store: StoreArgument) -> Result:
    """Show a store's contents and provenance."""
    return basinscope.info(store)


def _require_valid_store(result: Result) -> None:
    if not result.summary["ok"]:
        raise DamagedStoreError(result.summary["verdict"])


@register_command(root_group, example="verify run.zarr", check_result=_require_valid_store)
def verify(store: StoreArgument) -> Result:
    """Verify every checksum of a store, and list its corrupt parts."""
    return basinscope.verify(store)


@register_command(root_group, example="pack run.zarr layer19.zip --layer 19", figure=False)
def pack(
    store: Store,
    out: Annotated[str, Argument(metavar="OUT", help="The .zip or .h5 to write: a path, or an s3:// or hf:// URL.")],
    layer: AllLayers = "all",
    tokens: Annotated[list[str] | None, Option(help="Only these token choices. Repeatable.")] = None,
    site: Annotated[list[str] | None, Option(help="Only these sites. Repeatable.")] = None,
    where: Where = None,
    public: Annotated[bool, Option("--public", help="Allow or create a public hf:// repository.")] = False,
    overwrite: OverwriteFile = False,
    progress: bool = False,
) -> Result:
    """Write a store to one archive file. It can hold a subset of the layers and prompts."""
    sites = [parse_site(name) for name in site or ()]
    return basinscope.pack(
        store,
        out,
        layer=layer,
        tokens=tokens,
        site=sites,
        where=where,
        public=public,
        overwrite=overwrite,
        progress=progress,
    )


@register_command(root_group, example="annotate run.zarr labels.csv")
def annotate(
    store: StoreArgument,
    file: Annotated[str, Argument(metavar="FILE", help="A table with an id column and the columns to add.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Allow changing values that are not empty.")] = False,
) -> Result:
    """Add or replace columns of a store's prompts, matched by id."""
    return basinscope.annotate(store, file, overwrite=overwrite)


@register_command(root_group, example="merge cities.zarr animals.zarr --out both.zarr")
def merge(
    stores: Annotated[list[str], Argument(metavar="STORE STORE...", help="The stores to concatenate.")],
    out: Annotated[str, Option(metavar="STORE", help="The output directory.")],
    progress: bool,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a different store at --out.")] = False,
) -> Result:
    """Concatenate stores of one model into a new store."""
    return basinscope.merge(stores, out, overwrite=overwrite, progress=progress)


@register_command(root_group, example="results run.zarr --delete direction:doubt")
def results(
    store: StoreArgument,
    delete: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Delete the entry of this name, or all results of this method. Repeatable."),
    ] = None,
) -> Result:
    """List or delete cached results, directions and added columns."""
    return basinscope.results(store, delete=delete)


@register_command(
    direction_group, name="export", example="direction export run.zarr doubt doubt.safetensors", figure=False
)
def export_direction(
    store: Store,
    name: Annotated[str, Argument(metavar="NAME", help="A saved direction.")],
    out: Annotated[str, Argument(metavar="OUT", help="The .npy, .safetensors or .gguf file to write.")],
    layer: AllLayers = "all",
    overwrite: OverwriteFile = False,
) -> Result:
    """Write a saved direction's unit vectors to a file."""
    return basinscope.direction_export(store, name, out, layer=layer, overwrite=overwrite)


@register_command(
    direction_group, name="import", example="direction import run.zarr theirs.npy --name theirs", figure=False
)
def import_direction(
    store: Store,
    file: Annotated[str, Argument(metavar="FILE", help="A .npy, .npz, .safetensors, .pt or .gguf file.")],
    name: Annotated[str, Option(help="Save it under this name.")],
    layer: Annotated[str | None, Option(help="The layers of its vectors.", show_default="from the file")] = None,
    allow_other_model: Annotated[bool, Option("--allow-other-model", help="Accept another model's direction.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a direction of this name.")] = False,
) -> Result:
    """Save a direction from a file in the store."""
    return basinscope.direction_import(
        store, file, name=name, layer=layer, allow_other_model=allow_other_model, overwrite=overwrite
    )
