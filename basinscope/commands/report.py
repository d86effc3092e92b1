"""The `report` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import basinscope
from basinscope.commands.groups import root_group
from basinscope.commands.options import Seed, StoredSite, TokenChoice
from basinscope.commands.registration import register_command
from basinscope.core.types import Projection

if TYPE_CHECKING:
    from basinscope import Result, Store


@register_command(root_group, example="report run.zarr --out run.html", cluster=True, figure=False)
def report(
    store: Store,
    out: Annotated[Path, Option(metavar="PAGE.html", help="The output file.")],
    layer: Annotated[
        str | None, Option(help="The layers of the map.", show_default="up to six; two above 5,000 prompts")
    ] = None,
    by: Annotated[
        str | None,
        Option(
            metavar="COLUMN", help="Summarize and color by this column.", show_default="the clusters, or the basins"
        ),
    ] = None,
    space: Annotated[
        Projection | None, Option(help="The map's initial projection.", show_default="pca, or the clusters' t-SNE")
    ] = None,
    tokens: TokenChoice = None,
    site: StoredSite = None,
    columns: Annotated[
        list[str] | None,
        Option(
            metavar="A,B|all|none",
            help="The columns to embed beside id, text and --by. Results of any other column are left out.",
            show_default="all but long free text",
        ),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file at --out that is not a report.")] = False,
    seed: Seed = 0,
    progress: bool = False,
) -> Result:
    """Write an HTML page with the findings, a map and every result. Does not require torch."""
    return basinscope.write_report(
        store,
        out,
        layer=layer,
        by=by,
        space=space,
        tokens=tokens,
        site=site,
        columns=columns,
        overwrite=overwrite,
        seed=seed,
        progress=progress,
    )
