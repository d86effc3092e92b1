"""The `inject` commands that steer along a direction."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, Unpack

from typer import Option

import basinscope
from basinscope.commands.groups import inject_group
from basinscope.commands.options import (
    AllLayers,
    Default,
    DirectionOption,
    Directions,
    NewTokens,
    OneLayer,
    Seed,
    SteeringOptions,
)
from basinscope.commands.registration import register_command
from basinscope.commands.terminal import emit_result

if TYPE_CHECKING:
    from basinscope import Result, Store

Alpha = Annotated[float, Option(help="The steering coefficient.")]
Positions = Annotated[
    str,
    Option(
        metavar="TOKENS",
        help="once (the prompt's last token), onward from it, newest, all, or span:COLUMN, span-end:COLUMN and other "
        "names of capture --tokens.",
    ),
]


class ThresholdOptions(TypedDict, total=False):
    below: Annotated[float | None, Option(help="The threshold is crossed below this value.")]
    above: Annotated[float | None, Option(help="The threshold is crossed above this value.")]
    fraction: Annotated[float | None, Option(help="The threshold is this fraction of the baseline value.")]


class _LayerOptions(SteeringOptions, total=False):
    layer: OneLayer


class _DominanceOptions(ThresholdOptions, SteeringOptions): ...


class _InterventionOptions(_LayerOptions, total=False):
    """The intervention and the metric of `sweep`, `threshold`, `controls` and `generate`."""

    at: Annotated[Positions, Default("once")]
    target_column: Annotated[
        str | None, Option(metavar="COLUMN", help="Each prompt's own answer, of one token or several.")
    ]
    against_column: Annotated[str | None, Option(metavar="COLUMN", help="The answer to compare it with.")]
    answer_prefix: Annotated[
        str | None, Option(metavar="TEXT", help="The text before each answer.", show_default="a space, if likelier")
    ]


class _AblationOptions(_InterventionOptions, total=False):
    ablate: Annotated[
        bool,
        Option("--ablate", help="Also remove --direction at all of --layer: at every token, or at a span of --at."),
    ]
    direction_layer: Annotated[
        int | None,
        Option(help="Use this layer's vector of --direction at every --layer.", show_default="each one's own"),
    ]


class _ControlOptions(ThresholdOptions, _InterventionOptions, total=False):
    seed: Seed


class _SearchOptions(ThresholdOptions, _LayerOptions, total=False):
    reverse: Annotated[bool, Option("--reverse", help="Steer against the direction.")]
    max_alpha: Annotated[float | None, Option(help="The largest coefficient to search.", show_default="4 x the norm")]
    step: Annotated[float | None, Option(help="The step of the search grid.", show_default="the norm / 16")]


class _ThresholdSearchOptions(_SearchOptions, _InterventionOptions): ...


class _SweepOptions(_AblationOptions, total=False):
    kl: Annotated[
        bool | None,
        Option("--kl/--no-kl", help="Measure the KL divergence on other prompts.", show_default="with several prompts"),
    ]
    kl_prompts: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Those other prompts. Repeatable.", show_default="8 built-in ones"),
    ]


class _GenerationOptions(_AblationOptions, total=False):
    direction: Annotated[str | None, Option(metavar="NAME|FILE", help="Steer along it, or ablate it, at --layer.")]
    alpha: Annotated[float | None, Option(help="The coefficient of --direction.")]
    alphas: Annotated[str | None, Option(help="Several coefficients of --direction: 0,20,30 or 0:40:5.")]
    at: Annotated[Positions, Default("onward")]
    alone: Annotated[bool, Option("--alone", help="Also run each intervention separately.")]
    unpushed: Annotated[bool, Option(help="Also run the baseline, without steering."), Default(True)]
    max_new_tokens: Annotated[NewTokens, Default(30)]
    temperature: Annotated[
        float | None, Option(help="The sampling temperature.", show_default="greedy, or 1 with --top-p or --samples")
    ]
    top_p: Annotated[float, Option(help="Sample from the most likely tokens of this total probability."), Default(1.0)]
    samples: Annotated[int, Option(help="Continuations for each prompt and intervention."), Default(1)]
    seed: Seed
    match: Annotated[str | None, Option(metavar="REGEX", help="Test whether this pattern occurs in each text.")]
    score: Annotated[
        str | None,
        Option(metavar="PROBE", help="Score each text with this probe or direction, in the unsteered model."),
    ]


def _print_result(
    hidden: list[str], result: Result, as_json: bool, csv: Path | None, plot: Path | None, *, table: bool = True
) -> None:
    """Print `result` without its prompts' own columns, which can be wider than a terminal."""
    hidden = [*hidden, "id", "prompt_columns", *result.summary["prompt_columns"]]
    emit_result(result, as_json, csv, plot, table=table, hidden=hidden)


def _print_generation(result: Result, as_json: bool, csv: Path | None, plot: Path | None) -> None:
    """To fit a terminal, a mean and its interval share a cell, and a scored text has no other numbers."""
    hidden = ["layer", "sample", "token_ids", "alpha", "relative_alpha"]
    if (conditions := result.summary.get("each_condition")) and not as_json:
        hidden += ["value", "fluency", "repetition"]
        result = replace(result, summary=result.summary | {"each_condition": list(map(_join_intervals, conditions))})
    _print_result(hidden, result, as_json, csv, plot)


def _join_intervals(condition: dict[str, Any]) -> dict[str, Any]:
    cells = {name: value for name, value in condition.items() if not name.endswith(("_low", "_high", "alpha"))}
    for name, value in cells.items():
        if condition.get(f"{name}_low") is not None:
            cells[name] = f"{value:.2f} ({condition[f'{name}_low']:.2f} to {condition[f'{name}_high']:.2f})"
    return cells


def _register_steering_command[F: Callable[..., Result]](example_options: str, **settings: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        example = f'inject {function.__name__} run.zarr {example_options} --prompt "It was 98." --metric digits'
        return register_command(inject_group, example=example, **settings)(function)

    return register


@_register_steering_command(
    "--direction end --alphas 0,20,30",
    print_result=partial(_print_result, ["applied_alpha", "change", "baseline_correct"]),
)
def sweep(
    store: Store,
    direction: DirectionOption,
    alphas: Annotated[str | None, Option(help="0,20,30 or 0:40:5.", show_default="from 0 to the norm")] = None,
    **options: Unpack[_SweepOptions],
) -> Result:
    """Measure the effect and the cost of steering. Gives the metric for each prompt, layer and coefficient."""
    return basinscope.inject_sweep(store, direction, alphas=alphas, **options)


@_register_steering_command(
    "--direction end --layer all --below 0.5", print_result=partial(_print_result, ["applied_alpha"])
)
def threshold(
    store: Store,
    direction: DirectionOption,
    draws: Annotated[
        int, Option(help="Bootstrap resamples to draw of the direction's prompts, for a 95% interval.")
    ] = 0,
    seed: Seed = 0,
    **options: Unpack[_ThresholdSearchOptions],
) -> Result:
    """Find the smallest coefficient that crosses a threshold."""
    return basinscope.inject_threshold(store, direction, draws=draws, seed=seed, **options)


@_register_steering_command(
    "--direction end --alpha 30 --below 0.5", print_result=partial(_print_result, [], table=False)
)
def controls(
    store: Store,
    direction: DirectionOption,
    alpha: Alpha,
    draws: Annotated[int, Option(help="Random directions to draw for each kind of control.")] = 100,
    shuffled: Annotated[bool, Option(help="Include the directions from shuffled labels.")] = True,
    covariance: Annotated[bool, Option(help="Include random directions with the stored states' covariance.")] = True,
    **options: Unpack[_ControlOptions],
) -> Result:
    """Compare a direction with random ones. They are isotropic, shuffled-label and covariance-matched."""
    return basinscope.inject_controls(
        store, direction, alpha=alpha, draws=draws, shuffled=shuffled, covariance=covariance, **options
    )


@_register_steering_command("--direction end --layer 3-6")
def swap(
    store: Store,
    direction: DirectionOption,
    to: Annotated[str, Option(help="A projection; or toward or away, for that group's mean.")] = "toward",
    **options: Unpack[_LayerOptions],
) -> Result:
    """Set the state's projection on a direction. Keeps its orthogonal component."""
    return basinscope.inject_swap(store, direction, to=to, **options)


@_register_steering_command("--layer 5-11 --factors 1,0.5")
def damp(
    store: Store,
    factors: Annotated[str, Option(help="The scale factors of each block's residual update.")] = "1,0.5,0.25",
    layer: Annotated[str | None, Option(help="The blocks to scale together.", show_default="the later half")] = None,
    direction: Annotated[str | None, Option(metavar="NAME|FILE", help="Project the final state on it.")] = None,
    direction_layer: Annotated[
        int | None, Option(help="The layer of --direction.", show_default="2/3 of the depth")
    ] = None,
    **options: Unpack[SteeringOptions],
) -> Result:
    """Scale down the residual updates of some blocks."""
    return basinscope.inject_damp(
        store, factors=factors, layer=layer, direction=direction, direction_layer=direction_layer, **options
    )


@_register_steering_command("--direction end --layer 2 --alpha 30")
def heads(
    store: Store,
    direction: DirectionOption,
    alpha: Alpha,
    method: Annotated[
        Literal["fit", "slice"],
        Option(help="Add the head's least-squares fit to the direction, or its slice of it as the fold study does."),
    ] = "fit",
    **options: Unpack[_LayerOptions],
) -> Result:
    """Steer one attention head at a time."""
    return basinscope.inject_heads(store, direction, alpha=alpha, method=method, **options)


@_register_steering_command("--direction end --layer 2-4 --alpha 30")
def components(store: Store, direction: DirectionOption, alpha: Alpha, **options: Unpack[_LayerOptions]) -> Result:
    """Steer a block's attention output, and its MLP output."""
    return basinscope.inject_components(store, direction, alpha=alpha, **options)


@_register_steering_command("--direction end --direction bat --layer 4 --alpha 30", hidden=["relative_alpha"])
def cross(
    store: Store,
    alpha: Alpha,
    directions: Directions = None,
    read_layer: Annotated[int | None, Option(help="The layer of the scores.", show_default="the deepest")] = None,
    draws: Annotated[int, Option(help="Random directions to draw as the control.")] = 20,
    seed: Seed = 0,
    **options: Unpack[_LayerOptions],
) -> Result:
    """Steer along each direction, and read the others' scores."""
    return basinscope.inject_cross(
        store, directions, alpha=alpha, read_layer=read_layer, draws=draws, seed=seed, **options
    )


@_register_steering_command("--direction end --alpha 40 --below 0.5", hidden=["relative_alpha"])
def dominance(
    store: Store,
    direction: DirectionOption,
    alpha: Alpha,
    layer: AllLayers = "all",
    **options: Unpack[_DominanceOptions],
) -> Result:
    """Steer with opposite signs at two layers. Finds which determines the output."""
    return basinscope.inject_dominance(store, direction, alpha=alpha, layer=layer, **options)


@_register_steering_command("--direction end --layer 4 --below 0.5", hidden=["applied_alpha"])
def temperature(
    store: Store,
    direction: DirectionOption,
    temperatures: Annotated[str, Option(help="The divisors of the attention scores.")] = "0.5:2:0.25",
    **options: Unpack[_SearchOptions],
) -> Result:
    """Find the threshold at each attention temperature. Fits a power law."""
    return basinscope.inject_temperature(store, direction, temperatures=temperatures, **options)


@_register_steering_command("--push end 3 -50 --push end 8 50", print_result=_print_generation)
def generate(
    store: Store,
    pushes: Annotated[
        list[tuple[str, str, float]] | None,
        Option("--push", metavar="DIRECTION LAYER ALPHA", help="A steering intervention. Repeatable."),
    ] = None,
    **options: Unpack[_GenerationOptions],
) -> Result:
    """Decode text under steering, and compare it with the baseline. --match and --score suggest a coefficient."""
    return basinscope.inject_generate(store, pushes=pushes or (), **options)
