"""The `capture` command."""

from typing import TYPE_CHECKING, Annotated, Unpack

from typer import Argument, Option

import basinscope
from basinscope.commands.groups import root_group
from basinscope.commands.options import (
    AllowOtherModel,
    ChatOptions,
    FormattingOptions,
    LoadingOptions,
    ModelName,
    Saes,
    Seed,
    Where,
    parse_chat_options,
)
from basinscope.commands.registration import register_command
from basinscope.core.hook_point import parse_site

if TYPE_CHECKING:
    from basinscope import Result


class _CaptureOptions(FormattingOptions, LoadingOptions, total=False):
    bos: Annotated[bool, Option("--bos", help="Start each prompt with BOS, where the tokenizer adds none.")]
    each_turn: Annotated[bool, Option("--each-turn", help="Store a row for each user turn of a conversation.")]
    where: Where
    sample: Annotated[int | None, Option(metavar="N", help="Keep a random sample of N prompts or conversations.")]
    seed: Seed
    layer: Annotated[str | None, Option(help="3, 3,5,8, 0-11, embed or all.", show_default="all")]
    tokens: Annotated[
        list[str] | None,
        Option(
            help="last, -N, last-user, mean, all, response, generated, span:COLUMN or span-end:COLUMN. A span may end "
            "in :first or :last. Repeatable.",
            show_default="last and mean",
        ),
    ]
    measure: Annotated[
        list[str] | None, Option(help="Add columns: loss, or entropy (with top_token) of the next token. Repeatable.")
    ]
    target_column: Annotated[
        str | None, Option(metavar="COLUMN", help="Add target_logprob and target_correct for this column's answers.")
    ]
    generate: Annotated[int | None, Option(metavar="N", help="Decode N greedy steps; store text and states.")]
    generate_layer: Annotated[
        str | None, Option(help="The layers whose states --generate stores.", show_default="those captured")
    ]
    sae: Saes
    allow_other_model: AllowOtherModel
    append: Annotated[bool, Option("--append", help="Add prompts, layers, sites, tokens, measures or decoding.")]
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a different store at --out.")]
    dry_run: Annotated[bool, Option("--dry-run", help="Only report token counts and disk usage. Does not need torch.")]


@register_command(root_group, example="capture prompts.csv --model openai-community/gpt2 --out run.zarr", cluster=True)
def capture(
    prompts: Annotated[
        list[str], Argument(help="Files or URLs: .csv, .tsv, .json, .jsonl, .txt, .parquet or .xlsx, optionally .gz.")
    ],
    model: ModelName,
    out: Annotated[str | None, Option(metavar="STORE", help="The output directory.")] = None,
    site: Annotated[
        list[str] | None, Option(help="resid, attn, mlp or heads. Repeatable.", show_default="resid")
    ] = None,
    chat_options: ChatOptions = None,
    **options: Unpack[_CaptureOptions],
) -> Result:
    """Store a model's activations for some prompts. Run it again to resume or repair."""
    sites = list(map(parse_site, site or ()))
    return basinscope.capture_prompts(
        prompts, model, out, site=sites, chat_options=parse_chat_options(chat_options), **options
    )
