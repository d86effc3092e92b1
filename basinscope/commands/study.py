"""The `demo` and `study` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

from typer import Option

import basinscope
from basinscope.commands.groups import root_group, study_group
from basinscope.commands.options import (
    AllowOtherModel,
    ChatOptions,
    Default,
    FormattingOptions,
    LoadingOptions,
    ModelName,
    Saes,
    Seed,
    TargetOptions,
    TextColumn,
    parse_chat_options,
)
from basinscope.commands.registration import register_command
from basinscope.commands.study_summaries import print_summary
from basinscope.core.types import MetricName
from basinscope.studies import DEMO_MODEL, GPT2

if TYPE_CHECKING:
    from basinscope import Result

StudyDirectory = Annotated[Path, Option(metavar="DIR", help="The output directory for stores, tables and figures.")]


class _StudyOptions(LoadingOptions, total=False):
    figures: Annotated[bool, Option(help="Draw each experiment's figure."), Default(True)]
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a different run's stores and modified outputs.")]
    seed: Seed


class _BasinStudyOptions(FormattingOptions, _StudyOptions, total=False):
    prompts: Annotated[
        list[str] | None, Option(metavar="FILE", help="A prompt file. Repeatable.", show_default="bundled")
    ]
    toward: Annotated[list[str] | None, Option(metavar="COLUMN=VALUE", help="The compass direction's target group.")]
    away: Annotated[list[str] | None, Option(metavar="COLUMN=VALUE", help="The compass direction's control group.")]
    other_model: Annotated[str | None, Option(help="The model to compare with.", show_default="GPT-2 or SmolLM2")]
    layer: Annotated[
        str | None,
        Option(help="The layers to capture. It studies the one nearest 2/3 of the depth.", show_default="all"),
    ]
    tokens: Annotated[str, Option(help="last, -N or last-user."), Default("last")]
    generate: Annotated[int, Option(metavar="N", help="Steps to decode, for trajectories and attractors."), Default(40)]
    sae: Saes
    allow_other_model: AllowOtherModel


class _FoldStudyOptions(TargetOptions, _StudyOptions, total=False):
    prompts: Annotated[
        list[str] | None, Option(metavar="FILE", help="Its group column gives each role.", show_default="bundled")
    ]
    text_column: TextColumn
    metric: Annotated[MetricName | None, Option(help="Any but kl.", show_default="from --target, or else digits")]
    line: Annotated[float | None, Option(help="The metric's threshold.", show_default="0.5, or 0 for logits")]
    draws: Annotated[
        int, Option(help="Bootstrap resamples to draw per interval. 0 also disables the slower controls."), Default(40)
    ]


@register_command(root_group, example="demo", print_result=print_summary)
def demo(
    out: Annotated[
        str, Option(metavar="DIR", help="The output directory for the store and figures.")
    ] = "basinscope-demo",
    model: ModelName = DEMO_MODEL,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a different demo's store and modified outputs.")
    ] = False,
    **options: Unpack[LoadingOptions],
) -> Result:
    """Run a whole job on a small pretrained model."""
    return basinscope.demo(out, model=model, overwrite=overwrite, **options)


@register_command(study_group, example=f"study basins --model {GPT2} --out basins", print_result=print_summary)
def basins(
    out: StudyDirectory,
    model: ModelName = DEMO_MODEL,
    chat_options: ChatOptions = None,
    **options: Unpack[_BasinStudyOptions],
) -> Result:
    """Test whether prompts form basins with sharp boundaries. Run it again to resume."""
    return basinscope.study_basins(out, model=model, chat_options=parse_chat_options(chat_options), **options)


@register_command(study_group, example=f"study fold --model {GPT2} --out fold", print_result=print_summary)
def fold(out: StudyDirectory, model: ModelName = GPT2, **options: Unpack[_FoldStudyOptions]) -> Result:
    """Test whether the model switches sharply between interpretations. Run it again to resume."""
    return basinscope.study_fold(out, model=model, **options)
