"""Options that several commands share. A command takes a `TypedDict` of them as `**options: Unpack[...]`."""

import json
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, TypedDict

from typer import Argument, Option

from basinscope.core.errors import InputError
from basinscope.core.layers import Site
from basinscope.core.types import ClusteringMethod, Dtype, MetricName, ReadLocation


@dataclass(frozen=True)
class Default:
    """The default value of a `TypedDict` key, as `Annotated` metadata."""

    value: object


def parse_chat_options(assignments: list[str] | None) -> dict[str, Any] | None:
    """Parse `KEY=VALUE` strings. A value is JSON if it can be, since the string "False" is truthy in a template."""
    options = {}
    for assignment in assignments or ():
        key, separator, value = assignment.partition("=")
        if not separator or not key:
            raise InputError(f"--chat-option {assignment!r} is invalid. Use KEY=VALUE, such as enable_thinking=false.")
        try:
            options[key] = json.loads(
                value.lower() if value.lower() in ("true", "false") else value, parse_constant=str
            )
        except ValueError:
            options[key] = value
    return options or None


def _check_chat_options(assignments: list[str] | None) -> list[str] | None:
    """Runs during parsing, so that a batch rejects an invalid line before it runs any."""
    parse_chat_options(assignments)
    return assignments


StoreArgument = Annotated[
    str, Argument(metavar="STORE", help="A store's directory, .zip, .h5, or http(s), s3 or hf URL.")
]
OneLayer = Annotated[
    str | None, Option("--layer", help="3, 3,5,8, 0-11 or all.", show_default="the one nearest 2/3 of the depth")
]
AllLayers = Annotated[str, Option("--layer", help="3, 3,5,8, 0-11 or all.")]
TokenChoice = Annotated[str | None, Option("--tokens", help="The stored token choice to use.", show_default="last")]
StoredSite = Annotated[Site | None, Option("--site", help="The stored site to use.", show_default="resid")]
Where = Annotated[
    list[str] | None,
    Option(
        "--where",
        metavar="COLUMN=VALUE",
        help="Filter the prompts, with =, == (exact), !=, <, <=, > or >=. Repeatable.",
    ),
]
Seed = Annotated[int, Option("--seed", help="The seed of every random choice."), Default(0)]
TextColumn = Annotated[str | None, Option("--text-column", help="The column of text.", show_default="text or prompt")]
ModelName = Annotated[str, Option("--model", help="A causal language model's Hugging Face name or directory.")]
Device = Annotated[str, Option("--device", help="auto, cpu, cuda or mps."), Default("auto")]
ChatOptions = Annotated[
    list[str] | None,
    Option(
        "--chat-option", metavar="KEY=VALUE", help="A chat template variable. Repeatable.", callback=_check_chat_options
    ),
]
Pairs = Annotated[list[tuple[str, str]] | None, Option("--pair", metavar="A B", help="Two prompt ids. Repeatable.")]
Saes = Annotated[list[str] | None, Option("--sae", help="An SAE's directory, or a sae-lens release:id. Repeatable.")]
StoredSae = Annotated[str | None, Option("--sae", help="The SAE whose stored codes to use, if there are several.")]
AllowOtherModel = Annotated[
    bool, Option("--allow-other-model", help="Accept an SAE or adapter of another model, such as a fine-tune's base.")
]
DirectionOption = Annotated[
    str,
    Option(
        "--direction", metavar="NAME|FILE", help="A saved direction, or a file such as .npy, .safetensors or .gguf."
    ),
]
Directions = Annotated[
    list[str] | None,
    Option("--direction", metavar="NAME|FILE", help="A direction. Repeatable.", show_default="all saved directions"),
]
ByColumn = Annotated[str | None, Option("--by", metavar="COLUMN", help="Group by this column, not by basin.")]
GroupColumn = Annotated[str | None, Option(metavar="COLUMN", help="The column of group labels.", show_default="group")]
KeepOutliers = Annotated[
    bool, Option("--keep-outliers", help="Also fit on first tokens, and on rare rows of over 10 times the median norm.")
]
Raw = Annotated[bool, Option("--raw", help="Do not apply the store's chat template and --template.")]
NewTokens = Annotated[int, Option("--max-new-tokens", help="The maximum number of tokens to decode.")]


class OutputOptions(TypedDict):
    as_json: Annotated[bool, Option("--json", help='Print only {"rows": [...], "summary": {...}}.')]
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write the rows to a CSV file.")]


class FigureOptions(TypedDict):
    plot: Annotated[Path | None, Option(metavar="FILE", help="Write the figure to a .png, .svg or .pdf file.")]


class StoreOptions(TypedDict):
    store: Annotated[StoreArgument, Default(Parameter.empty)]
    seed: Seed
    allow_partial: Annotated[bool, Option("--allow-partial", help="Use the committed part of an incomplete store.")]


class ClusterOptions(TypedDict):
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")]
    workers: Annotated[int | None, Option(metavar="N", help="Run on a local Dask cluster of N workers.")]


class RowOptions(TypedDict, total=False):
    tokens: TokenChoice
    site: StoredSite
    where: Where
    keep_outliers: KeepOutliers


class DatasetOptions(RowOptions, total=False):
    max_points: Annotated[
        int, Option(help="Above this count, fit on a seeded sample of half as many."), Default(20_000)
    ]
    seed: Seed


class BasinOptions(TypedDict, total=False):
    eps: Annotated[
        float | None, Option(help="Recompute basins with this DBSCAN radius.", show_default="the last analyze basins")
    ]
    min_samples: Annotated[int | None, Option(help="Recompute basins with this minimum core neighborhood size.")]
    method: Annotated[ClusteringMethod | None, Option(help="Recompute basins with this algorithm.")]
    basin_sample: Annotated[
        tuple[int, int] | None,
        Option(metavar="MAX_POINTS SEED", help="Recompute basins with this --max-points and --seed."),
    ]


class GroupedDatasetOptions(BasinOptions, DatasetOptions): ...


class LoadingOptions(TypedDict, total=False):
    revision: Annotated[str | None, Option(help="The model's branch, tag or commit.")]
    adapter: Annotated[str | None, Option(metavar="LORA", help="A LoRA adapter's directory or Hugging Face name.")]
    device: Device
    dtype: Annotated[Dtype, Option(help="auto is float32 on a CPU, and the checkpoint's on a GPU."), Default("auto")]
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Allow the model's repository to run code.")]
    progress: bool


class SessionOptions(LoadingOptions, total=False):
    model: Annotated[str | None, Option(help="The model's name or directory.", show_default="the store's")]


class FormattingOptions(TypedDict, total=False):
    text_column: TextColumn
    template: Annotated[str | None, Option(help='Build the text from columns: "The capital of {country} is".')]
    chat: Annotated[bool, Option("--chat", help="Apply the model's chat template.")]
    system: Annotated[str | None, Option(help="The system message, with --chat. {NAME} is that column's value.")]
    prefill: Annotated[
        str | None, Option(help="The start of the assistant's message, with --chat. {NAME} is that column's value.")
    ]
    truncate: Annotated[bool, Option("--truncate", help="Truncate prompts to the model's context length.")]


class TargetOptions(TypedDict, total=False):
    target: Annotated[list[str] | None, Option(metavar="TEXT", help="An answer, with any leading space. Repeatable.")]
    against: Annotated[list[str] | None, Option(metavar="TEXT", help="The answer to compare it with. Repeatable.")]


class MetricOptions(TargetOptions, total=False):
    metric: Annotated[
        MetricName | None,
        Option(help="A function of the next token's logits.", show_default="from --target, or else kl"),
    ]


class _SteeringInputOptions(TypedDict, total=False):
    prompts: Annotated[list[str] | None, Option("--prompt", metavar="TEXT", help="A prompt. Repeatable.")]
    prompt_file: Annotated[list[str] | None, Option("--prompts", metavar="FILE", help="A prompt file. Repeatable.")]
    text_column: TextColumn
    where: Annotated[list[str] | None, Option(metavar="COLUMN=VALUE", help="Filter --prompts, or else the store.")]
    read_at: Annotated[
        ReadLocation, Option(help="Take the direction from the steered block's output or input."), Default("output")
    ]
    relative: Annotated[bool, Option("--relative", help="Interpret coefficients as fractions of the residual's norm.")]
    raw: Raw


class SteeringOptions(_SteeringInputOptions, MetricOptions, SessionOptions): ...
