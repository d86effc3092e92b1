"""The `sae` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

from typer import Argument, Option

import basinscope
from basinscope.commands.groups import sae_group
from basinscope.commands.options import (
    AllowOtherModel,
    BasinOptions,
    Device,
    GroupColumn,
    OneLayer,
    RowOptions,
    Seed,
    StoredSae,
)
from basinscope.commands.registration import register_command
from basinscope.commands.terminal import emit_result, print_table

if TYPE_CHECKING:
    from basinscope import Result, Store

_PRINTED_COLUMNS = ("feature", "separates", "auc", "frequency", "max")
_PRINTED_FEATURE_COUNT = 15


class _TrainingOptions(RowOptions, total=False):
    layer: Annotated[str | None, Option(help="One layer.", show_default="the one nearest 2/3 of the depth")]
    features: Annotated[int | None, Option(help="The number of features.", show_default="4 x the width")]
    device: Device
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an SAE at --out.")]
    seed: Seed
    progress: bool


class _AtlasOptions(BasinOptions, RowOptions): ...


@register_command(sae_group, example="sae train run.zarr --layer 8 --out my-sae", figure=False)
def train(
    store: Store,
    out: Annotated[Path, Option(metavar="DIR", help="The output directory, in sae-lens's format.")],
    k: Annotated[int, Option(help="Active features per vector.")] = 32,
    steps: Annotated[int, Option(help="Training steps, of 256 vectors each.")] = 400,
    **options: Unpack[_TrainingOptions],
) -> Result:
    """Train a TopK SAE on a store's vectors."""
    return basinscope.sae_train(store, out, k=k, steps=steps, **options)


@register_command(
    sae_group, example="sae encode run.zarr --sae gpt2-small-res-jb:blocks.8.hook_resid_pre", cluster=True
)
def encode(
    store: Annotated[str, Argument(metavar="STORE", help="A store's directory.")],
    sae: Annotated[list[str], Option(help="An SAE's directory, or a sae-lens release:id. Repeatable.")],
    tokens: Annotated[
        list[str] | None, Option(help="Only these token choices. Repeatable.", show_default="all but means")
    ] = None,
    allow_other_model: AllowOtherModel = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the codes of another SAE of this name.")] = False,
    device: Device = "auto",
    progress: bool = False,
) -> Result:
    """Encode the stored vectors with an SAE. Run it again to resume, repair or update the codes.

    An SAE that was trained with BOS, such as gpt2-small-res-jb, needs a store from capture --bos.
    """
    return basinscope.sae_encode(
        store,
        sae,
        tokens=tokens,
        allow_other_model=allow_other_model,
        overwrite=overwrite,
        device=device,
        progress=progress,
    )


def _print_atlas(result: Result, as_json: bool, csv: Path | None, plot: Path | None) -> None:
    """Print the features that the report lists first, with a line for each context."""
    from basinscope.analysis.features.featured import select_featured_rows

    rows = result.rows
    if not (as_json or csv or rows.empty):
        columns = ["layer"] * (rows["layer"].nunique() > 1) + [name for name in _PRINTED_COLUMNS if name in rows]
        shown = rows if result.parameters["features"] else select_featured_rows(rows).head(_PRINTED_FEATURE_COUNT)
        records = [
            (dict.fromkeys(record, "") if index else record) | {"contexts": context}
            for record, contexts in zip(shown[columns].to_dict("records"), shown["contexts"], strict=True)
            for index, context in enumerate(contexts)
        ]
        print_table(records, max_rows=len(records))
        if len(shown) < len(rows):
            print(f"… and {len(rows) - len(shown):,} more features; --csv FILE or --json gives all.\n")
    emit_result(result, as_json, csv, plot, table=False, hidden=["featured", "sae_fingerprint"])


@register_command(
    sae_group,
    example="sae atlas run.zarr --csv features.csv --plot features.png",
    print_result=_print_atlas,
)
def atlas(
    store: Store,
    sae: StoredSae = None,
    by: GroupColumn = None,
    top: Annotated[int, Option(help="Top prompts to list per feature.")] = 3,
    features: Annotated[
        list[int] | None,
        Option("--feature", help="List only this feature, in detail, and embed it in the report. Repeatable."),
    ] = None,
    layer: OneLayer = None,
    **options: Unpack[_AtlasOptions],
) -> Result:
    """List the tokens, prompts and groups that activate each feature. Does not require torch."""
    return basinscope.sae_atlas(store, sae=sae, by=by, top=top, features=features, layer=layer, **options)
