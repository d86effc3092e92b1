"""`inject patch`: run a target prompt with one state from a source prompt, for every layer and position or head."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Unpack

from basinscope.core.errors import InputError
from basinscope.core.hook_point import parse_site
from basinscope.core.layers import EMBED, Layer, LayerChoice, Site, parse_layers
from basinscope.core.methods import Method
from basinscope.core.progress import track_progress
from basinscope.core.result import Result
from basinscope.injection.metrics import MetricChoice, MetricSpec, TokenTexts
from basinscope.injection.patching.alignment import ROLES, Alignment, EndAlignment, JointAlignment, RoleAlignment
from basinscope.injection.patching.grid import AlignedPair, PatchGrid, list_stored_keys
from basinscope.injection.patching.pairs import PairOptions, PairTable, PatchPair
from basinscope.injection.patching.recovery import summarize_measurements
from basinscope.injection.session import InjectionContext, InjectionSession, ModelOptions, document_injection
from basinscope.prompts.selection import RowCondition, parse_conditions, parse_id_pairs
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result
from basinscope.store.schema.token_choices import get_span_column, is_mean_choice, parse_named_position, parse_positions

PATCHING = Method(
    "patching",
    version=3,
    title="Activation patching",
    description="The target prompt runs with one state of the source prompt. Recovery is 1 at the source's metric. "
    "Around a span, positions are averaged by their role.",
    report_order=135,
    plot="patching:draw_patching",
    command="inject patch STORE",
)

_MAX_PATCHES = 10_000_000


@document_injection
def inject_patch(
    store: StoreLike,
    pairs: Iterable[Sequence[object]] | None = None,
    *,
    site: Site = "resid",
    layer: LayerChoice = "all",
    position: int | str | Iterable[int] | None = None,
    joint: bool = False,
    metric: MetricChoice | None = None,
    target: TokenTexts = None,
    against: TokenTexts = None,
    target_column: str | None = None,
    against_column: str | None = None,
    answer_prefix: str | None = None,
    source_column: str | None = None,
    source_text_column: str | None = None,
    source_span_column: str | None = None,
    where: RowCondition | None = None,
    **model_options: Unpack[ModelOptions],
) -> Result:
    """Run the target prompt with one state taken from the source prompt, for every layer and position, or head.

    Parameters
    ----------
    pairs
        Pairs `(source, target)` of prompt ids. With several, the rows are their mean. If no option gives the
        sources, each prompt that matches `where` gets the next one with another answer in `target_column`.
    site
        The state to patch: the residual stream after a block, what its attention or MLP adds, or one head's output.
    layer
        `3`, `"3,5,8"`, `"0-11"`, `"embed"`, `"all"` or a list. The store does not need to have them.
    position
        `9`, `-1`, `"5-9"`, `"last"`, `"all"` or a list, in the target. None selects all, or for `"heads"` the last.
        `"span-end:COLUMN"` and `"last-user"` name one token in each prompt. `"span:COLUMN"` and `"response"` patch
        every position, and average them by role: `before`, `span-first`, `span-middle`, `span-last`, `after`, `last`.
    joint
        Patch the positions, or a span's tokens, together instead of one at a time.
    target_column
        Take each pair's `target` from this column of its source prompt.
    against_column
        Take each pair's `against` from this column of its source prompt, or of its target if it is `target_column`.
    answer_prefix
        The text before a column's answer. None adds a space where the model finds the answers likelier with it.
    source_column
        Instead of `pairs`, pair each prompt that matches `where` with the source whose id it has in this column.
    source_text_column
        Instead of `pairs`, pair each prompt that matches `where` with its text in this column. Both answers then
        come from the prompt's row.
    source_span_column
        The column that holds the source's span. None uses the column of `position`.

    Returns
    -------
    Result
        One row per layer and position, and `head` for heads, with the columns `layer`, `position`, `token`,
        `source_token`, `value` (the patched metric) and `recovery`: (value − target) / (source − target). With several
        pairs these are means, beside `recovery_se`, `pooled_recovery` and `pairs`. The summary has "source_value",
        "target_value", "each_pair", and the "largest_effects" (for a span, that of each role) in the column that
        "ranked_by" names.

    Examples
    --------
    >>> basinscope.inject_patch("run.zarr", [("mary", "john")], target=" John", against=" Mary").rows
    """
    site = parse_site(site)
    position_choice = _format_positions(position, site)
    named_position = parse_named_position(position_choice)
    metric_spec = MetricSpec(metric, target, against, target_column, against_column, answer_prefix)
    options = PairOptions(
        parse_id_pairs(pairs), source_column, source_text_column, source_span_column, parse_conditions(where)
    )
    options.validate(metric_spec)
    if source_span_column is not None and not (named_position and get_span_column(named_position)):
        raise InputError("--source-span-column requires --position span:COLUMN or span-end:COLUMN.")
    session = InjectionSession(store, **model_options)
    blocks = range(session.store.block_count)
    available: list[Layer] = [EMBED, *blocks] if site == "resid" else list(blocks)
    layers = parse_layers(layer, available, f"the model's {site}", all_includes_embed=False)
    pair_table = PairTable(session, options, metric_spec)

    @cache
    def align_pairs() -> tuple[Alignment, list[AlignedPair]]:
        """Tokenize the prompts and the answers, and validate the positions."""
        patch_pairs = pair_table.tokenize(named_position)
        alignment = _create_alignment(patch_pairs, position_choice, named_position, joint)
        aligned_pairs = [AlignedPair(pair, alignment.list_patches(pair)) for pair in patch_pairs]
        if not any(pair.patches for pair in aligned_pairs):
            raise InputError(
                f"In every pair, --position {named_position} is the first token of only one prompt, whose state cannot "
                "be exchanged with a later token's. Capture with --bos, or put text before the span."
            )
        return alignment, aligned_pairs

    def compute() -> Result:
        alignment, aligned_pairs = align_pairs()
        grid = PatchGrid(session, site, layers, alignment, metric_spec.name)
        if (count := grid.count_cells(aligned_pairs)) > _MAX_PATCHES:
            raise InputError(f"{count:,} patches exceed the limit of {_MAX_PATCHES:,}. Narrow --layer or --position.")
        with track_progress("Patching", count, session.show_progress) as progress_callback:
            measurements = list(grid.measure_pairs(aligned_pairs, progress_callback))
        lengths = {len(prompt.token_ids) for pair, _ in aligned_pairs for prompt in (pair.source, pair.target)}
        rows, summary = summarize_measurements(grid, measurements, not named_position and len(lengths) > 1)
        summary["notes"] += pair_table.notes
        return Result(PATCHING.name, rows, summary)

    parameters: dict[str, Any] = vars(options) | {"site": site, "layer": layers}
    parameters |= {"position": named_position or position_choice, "joint": joint}
    parameters |= dict.fromkeys(["target_column", "against_column", "answer_prefix"]) | metric_spec.parameters
    keys = list_stored_keys(session.store, site, layers) or session.store.manifest.activation_keys[:1]
    context = InjectionContext(session.store.results if metric_spec.is_cacheable else None, keys, session, align_pairs)
    row_inputs = pair_table.get_cache_key(named_position)
    return get_or_compute_result(PATCHING, context, parameters, compute, depends_on=row_inputs)


def _create_alignment(pairs: Sequence[PatchPair], choice: str, named_position: str | None, joint: bool) -> Alignment:
    if named_position is None:
        target_length = max(len(pair.target.token_ids) for pair in pairs)
        alignment = EndAlignment(parse_positions(choice, target_length), target_length)
        return JointAlignment(alignment, choice) if joint else alignment
    if is_mean_choice(named_position) and not joint:
        return RoleAlignment()
    return JointAlignment(RoleAlignment([role for role in ROLES if role.startswith("span-")]), named_position)


def _format_positions(position: int | str | Iterable[int] | None, site: Site) -> str:
    if position is None:
        return "last" if site == "heads" else "all"
    return (
        ",".join(map(str, position))
        if isinstance(position, Iterable) and not isinstance(position, str)
        else str(position)
    )
