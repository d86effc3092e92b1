"""The `inject` commands that interpolate between stored activations, find a boundary, or edit SAE features."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Unpack

from typer import Option

import basinscope
from basinscope.commands.groups import inject_group
from basinscope.commands.options import (
    AllowOtherModel,
    BasinOptions,
    ByColumn,
    Default,
    DirectionOption,
    KeepOutliers,
    NewTokens,
    OneLayer,
    Pairs,
    Raw,
    Seed,
    SessionOptions,
    SteeringOptions,
    TokenChoice,
    Where,
)
from basinscope.commands.registration import register_command
from basinscope.commands.steering import ThresholdOptions
from basinscope.commands.terminal import emit_result

if TYPE_CHECKING:
    from basinscope import Result, Store

SaeOption = Annotated[str, Option(help="An SAE's directory, or a sae-lens release:id.")]
ScoreLayer = Annotated[str | None, Option(help="The layer of the score.", show_default="after the SAE's layer")]
Between = Annotated[
    tuple[str, str] | None, Option(metavar="A B", help="Two basins, or values of --by.", show_default="the two largest")
]


# A terminal has room for only part of the comparison of a curved path with the straight line.
_PRINTED_COMPARISON = ["status", "linear_width", "matched_largest_step", "linear_largest_step"]
_OMITTED_COMPARISON = ["length", "linear_length", "largest_step", "output_distance", "linear_output_distance", "route"]


class _InterpolationOptions(BasinOptions, SessionOptions, total=False):
    by: ByColumn
    tokens: TokenChoice
    keep_outliers: KeepOutliers


class _PathOptions(_InterpolationOptions, total=False):
    path: Annotated[
        Literal["linear", "slerp", "geodesic"],
        Option(help="A straight line, a rotation about the origin, or the shortest path in the neighbor graph."),
        Default("linear"),
    ]
    k: Annotated[int, Option(help="The number of neighbors in the graph of --path geodesic."), Default(8)]
    steps: Annotated[int, Option(help="The number of values of alpha, from 0 to 1."), Default(11)]


class _DistanceOptions(ThresholdOptions, SteeringOptions, total=False):
    layer: OneLayer
    direction: Annotated[str | None, Option(metavar="NAME|FILE", help="Also give the cosine with this direction.")]
    max_distance: Annotated[float | None, Option(help="The largest norm to search.", show_default="4 x the norm")]
    steps: Annotated[int, Option(help="The maximum number of gradient steps."), Default(30)]
    seed: Seed


class _BoundaryFeatureOptions(_InterpolationOptions, total=False):
    between: Between
    top: Annotated[int, Option(help="The number of features to test."), Default(10)]
    count: Annotated[int, Option(help="The number of pairs across the boundary."), Default(12)]
    allow_other_model: AllowOtherModel
    seed: Seed


class _AblationOptions(SessionOptions, total=False):
    features: Annotated[
        list[int] | None, Option("--feature", help="A feature index. Repeatable.", show_default="the --top most active")
    ]
    top: Annotated[int, Option(help="The number of features to rank, without --feature."), Default(10)]
    progressive: Annotated[bool, Option("--progressive", help="Also ablate the features cumulatively.")]
    layer: ScoreLayer
    max_new_tokens: Annotated[NewTokens, Default(30)]
    raw: Raw
    allow_other_model: AllowOtherModel


def _print_interpolation(result: Result, as_json: bool, csv: Path | None, plot: Path | None) -> None:
    """Print the comparison with the straight line as its own table."""
    if "linear_progress" in result.rows and "each_pair" in result.summary and not as_json:
        pairs, comparison_keys = result.summary["each_pair"], _PRINTED_COMPARISON + _OMITTED_COMPARISON
        tables = {
            "each_pair": [{key: pair[key] for key in pair if key not in comparison_keys} for pair in pairs],
            "comparison": [
                {key: pair[key] for key in ("a", "b", "width", *_PRINTED_COMPARISON, "route")} for pair in pairs
            ],
        }
        result = replace(result, summary=result.summary | tables)
    emit_result(result, as_json, csv, plot, hidden=["kind"] if "by_layer" in result.summary else ["layer", "kind"])


def _print_boundary(result: Result, as_json: bool, csv: Path | None, plot: Path | None) -> None:
    hidden = [*_OMITTED_COMPARISON, "distance", "change", "width_in_distance"] if "status" in result.rows else []
    emit_result(result, as_json, csv, plot, hidden=hidden)


@register_command(
    inject_group,
    example="inject interpolate run.zarr --pair fact-0 story-0",
    print_result=_print_interpolation,
)
def interpolate(
    store: Store,
    pairs: Pairs = None,
    layer: OneLayer = None,
    max_new_tokens: NewTokens = 30,
    locate: Annotated[bool, Option(help="Search between the steps for each flip and for the transition.")] = True,
    **options: Unpack[_PathOptions],
) -> Result:
    """Find where the output flips between two prompts' states.

    Without --pair, it selects one pair between the two largest basins and one within each.
    """
    return basinscope.inject_interpolate(
        store, pairs, layer=layer, max_new_tokens=max_new_tokens, locate=locate, **options
    )


@register_command(
    inject_group,
    example="inject boundary run.zarr --by group --between fact story",
    print_result=_print_boundary,
)
def boundary(
    store: Store,
    between: Between = None,
    count: Annotated[int, Option(help="The number of pairs between the two, and of pairs within them.")] = 20,
    layer: OneLayer = None,
    where: Where = None,
    seed: Seed = 0,
    **options: Unpack[_PathOptions],
) -> Result:
    """Locate the boundary between two basins. Pairs within each basin are the control."""
    return basinscope.inject_boundary(
        store, between=between, count=count, layer=layer, where=where, seed=seed, **options
    )


@register_command(
    inject_group,
    example="inject plane run.zarr --ids fact-0 story-0 math-0 --plot plane.png",
    table=False,
)
def plane(
    store: Store,
    ids: Annotated[tuple[str, str, str], Option(metavar="A B C", help="Three prompt ids. A is the one that runs.")],
    layer: OneLayer = None,
    steps: Annotated[int, Option(help="The number of values of u, and of v, from 0 to 1.")] = 21,
    margin: Annotated[float, Option(help="Extend the grid by this much below 0 and above 1.")] = 0.25,
    tokens: TokenChoice = None,
    **options: Unpack[SessionOptions],
) -> Result:
    """Map the next token over the plane of three prompts' states."""
    return basinscope.inject_plane(store, ids, layer=layer, steps=steps, margin=margin, tokens=tokens, **options)


@register_command(
    inject_group,
    example='inject distance run.zarr --prompt "It was 98." --layer all --metric digits --below 0.5',
    hidden=["line", "steps", "converged", "max_distance"],
)
def distance(store: Store, **options: Unpack[_DistanceOptions]) -> Result:
    """Find the shortest perturbation that crosses a threshold. It searches all directions."""
    return basinscope.inject_distance(store, **options)


@register_command(
    inject_group,
    example="inject drift run.zarr --pair fact-0 story-0",
    hidden=["layer", "text", "distances"],
)
def drift(
    store: Store,
    pairs: Pairs = None,
    layer: OneLayer = None,
    steps: Annotated[int, Option(help="Greedy steps to decode.")] = 40,
    draws: Annotated[
        int, Option(help="Stored states to draw and displace from their basin. 0 disables that test.")
    ] = 24,
    seed: Seed = 0,
    **options: Unpack[_InterpolationOptions],
) -> Result:
    """Test whether basins attract. Injects the state at a flip, and tracks it while decoding."""
    return basinscope.inject_drift(store, pairs, layer=layer, steps=steps, draws=draws, seed=seed, **options)


@register_command(
    inject_group,
    example='inject ablate run.zarr --sae my-sae --direction doubt --prompt "It might be"',
    hidden=["layer", "change", "baseline_text"],
)
def ablate(
    store: Store,
    sae: SaeOption,
    direction: DirectionOption,
    prompts: Annotated[list[str], Option("--prompt", metavar="TEXT", help="A prompt. Repeatable.")],
    values: Annotated[
        list[float] | None, Option("--value", help="The value to clamp to. Repeatable.", show_default="0")
    ] = None,
    **options: Unpack[_AblationOptions],
) -> Result:
    """Zero or clamp SAE features. Ranks them by their effect on a direction's score."""
    return basinscope.inject_ablate(store, sae, prompts, direction=direction, values=values or 0.0, **options)


@register_command(inject_group, example="inject walls run.zarr --sae my-sae")
def walls(store: Store, sae: SaeOption, **options: Unpack[_BoundaryFeatureOptions]) -> Result:
    """Find the SAE features that separate two basins. Measures how far ablating each moves the flip."""
    return basinscope.inject_walls(store, sae, **options)


@register_command(inject_group, example="inject alignment run.zarr --sae my-sae --direction doubt")
def alignment(
    store: Store,
    sae: SaeOption,
    direction: DirectionOption,
    layer: ScoreLayer = None,
    **options: Unpack[_BoundaryFeatureOptions],
) -> Result:
    """Test whether SAE features switch near the boundary. Uses those that ablation ranks highest."""
    return basinscope.inject_alignment(store, sae, direction=direction, layer=layer, **options)
