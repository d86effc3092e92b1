"""The `inject` commands that read and patch activations."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

from typer import Option

import basinscope
from basinscope.commands.groups import inject_group
from basinscope.commands.options import AllLayers, AllowOtherModel, MetricOptions, RowOptions, SessionOptions
from basinscope.commands.registration import register_command
from basinscope.commands.terminal import emit_result
from basinscope.core.layers import Site
from basinscope.core.types import LensMethod

if TYPE_CHECKING:
    from basinscope import Result, Store

# `emit_result` truncates a table beyond these.
_MAX_LENS_LINES, _MAX_LENS_CELL_LENGTH = 40, 200


class _LensOptions(RowOptions, SessionOptions, total=False):
    method: Annotated[
        LensMethod | None,
        Option(
            help="jacobian runs the later blocks; logit applies only the output head.",
            show_default="jacobian with --direction or --sae, else logit",
        ),
    ]
    sae: Annotated[str | None, Option(help="Read features of this SAE: a directory, or a sae-lens release:id.")]
    features: Annotated[
        list[int] | None,
        Option(
            "--feature", metavar="N", help="A feature index. Repeatable.", show_default="those that the report shows"
        ),
    ]
    allow_other_model: AllowOtherModel
    target_column: Annotated[
        str | None, Option(metavar="COLUMN", help="Follow each prompt's answer in this column through the layers.")
    ]
    against_column: Annotated[str | None, Option(metavar="COLUMN", help="The answer to compare it with.")]
    answer_prefix: Annotated[
        str | None, Option(metavar="TEXT", help="The text before each answer.", show_default="a space, if likelier")
    ]


class _PatchOptions(MetricOptions, SessionOptions, total=False):
    target_column: Annotated[str | None, Option(metavar="COLUMN", help="Take --target from the source prompt's row.")]
    against_column: Annotated[
        str | None,
        Option(
            metavar="COLUMN", help="Take --against from the source's row, or the target's if it is the same column."
        ),
    ]
    answer_prefix: Annotated[
        str | None, Option(metavar="TEXT", help="The text before each answer.", show_default="a space, if likelier")
    ]
    source_column: Annotated[
        str | None, Option(metavar="COLUMN", help="Pair each prompt with the source whose id it has in this column.")
    ]
    source_text_column: Annotated[
        str | None, Option(metavar="COLUMN", help="Pair each prompt with the source text in this column.")
    ]
    source_span_column: Annotated[
        str | None,
        Option(metavar="COLUMN", help="The column of the source's span.", show_default="that of --position"),
    ]
    where: Annotated[list[str] | None, Option(metavar="COLUMN=VALUE", help="Filter the targets. Repeatable.")]


def _print_lens(result: Result, as_json: bool, csv: Path | None, plot: Path | None) -> None:
    """Print one line per vector, if its tokens fit in a cell. Of a long table, print only the deepest layer."""
    lists_tokens = "token" in result.rows
    if lists_tokens and not as_json and csv is None:
        rows, notes, layers = result.rows, result.summary["notes"], result.parameters["layer"]
        if (
            result.summary["vectors"] * len(layers) > _MAX_LENS_LINES
            and result.summary["vectors"] > 1
            and len(layers) > 1
        ):
            rows = rows[rows["layer"] == layers[-1]]
            notes = [*notes, f"The table shows layer {layers[-1]} only. --csv, --json and --plot cover all layers."]
        values = rows["effect" if "effect" in rows else "probability"]
        cells = [
            f"{token!r} {value:.3g}" + (f" (rank {rank:,})" if rank > result.parameters["top"] else "")
            for token, value, rank in zip(rows["token"], values, rows["rank"], strict=True)
        ]
        vectors = rows.assign(tokens=cells).groupby(
            [name for name in ("id", "layer", "size") if name in rows], sort=False
        )
        table = vectors["tokens"].agg(", ".join).reset_index()
        is_truncated = table["tokens"].str.len().max() > _MAX_LENS_CELL_LENGTH
        result = replace(result, rows=rows if is_truncated else table, summary=result.summary | {"notes": notes})
    emit_result(result, as_json, csv, plot, table=lists_tokens, hidden=["target_ids"])


@register_command(inject_group, example="inject lens run.zarr --by group", print_result=_print_lens)
def lens(
    store: Store,
    layer: AllLayers = "all",
    top: Annotated[int | None, Option(help="The number of tokens to list.", show_default="5, or 10 with --sae")] = None,
    target: Annotated[
        list[str] | None, Option(metavar="TOKEN", help="Also list this token, at any rank. Repeatable.")
    ] = None,
    by: Annotated[str | None, Option(metavar="COLUMN", help="Read the centroid of each value of this column.")] = None,
    direction: Annotated[
        list[str] | None, Option(metavar="NAME|FILE", help="Read a direction instead of stored vectors. Repeatable.")
    ] = None,
    reverse: Annotated[bool, Option("--reverse", help="Negate the direction or the feature.")] = False,
    **options: Unpack[_LensOptions],
) -> Result:
    """List the tokens that a vector stands for.

    It reads stored vectors, centroids, directions or SAE features, with the logit lens or the Jacobian lens.
    """
    return basinscope.inject_lens(
        store, layer=layer, top=top, target=target, by=by, direction=direction or None, reverse=reverse, **options
    )


@register_command(
    inject_group,
    example='inject patch run.zarr --pair mary john --target " John" --against " Mary" --plot patch.png',
    table=False,
    hidden=["each_pair"],
)
def patch(
    store: Store,
    pairs: Annotated[
        list[tuple[str, str]] | None,
        Option("--pair", metavar="SOURCE TARGET", help="Two prompt ids. Repeat it for the mean of several pairs."),
    ] = None,
    site: Annotated[
        Site, Option(help="The residual stream, the attention's or MLP's output, or each head's output.")
    ] = "resid",
    layer: AllLayers = "all",
    position: Annotated[
        str | None,
        Option(
            help="9, -1, 5-9, 3,5,8, last, last-user, span-end:COLUMN or all. span:COLUMN and response give all "
            "positions, averaged by their role.",
            show_default="all, or last for heads",
        ),
    ] = None,
    joint: Annotated[bool, Option("--joint", help="Patch the positions, or a span, together.")] = False,
    **options: Unpack[_PatchOptions],
) -> Result:
    """Find the states that carry a behavior, by activation patching.

    Runs a target prompt with one state of a source prompt, by layer and position or head.
    With --target-column and no sources, each prompt's source is the next one that has another answer.
    It prints the largest effects. --csv, --json and --plot give the whole grid.
    """
    return basinscope.inject_patch(store, pairs, site=site, layer=layer, position=position, joint=joint, **options)
