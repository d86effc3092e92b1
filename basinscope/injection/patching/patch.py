"""`inject patch`: run a target prompt with one state from a source prompt, for every layer and position or head."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Unpack

from basinscope.core.errors import InputError
from basinscope.core.hook_point import parse_site
from basinscope.core.layers import EMBED, Layer, LayerChoice, Site, parse_layers
from basinscope.core.methods import Method
from basinscope.core.progress import track_progress
from basinscope.core.result import Result
from basinscope.injection.metrics import MetricChoice, TokenTexts
from basinscope.injection.patching.grid import PatchGrid, list_stored_keys, parse_positions
from basinscope.injection.patching.pairs import AnswerOptions, build_pairs, list_column_pairs
from basinscope.injection.patching.recovery import summarize_measurements
from basinscope.injection.session import InjectionContext, InjectionSession, ModelOptions, document_injection
from basinscope.prompts.selection import RowCondition, parse_conditions, parse_id_pairs
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result

PATCHING = Method(
    "patching",
    version=2,
    faulty_releases=("0.3.0",),
    title="Activation patching",
    description="The target prompt runs with one state of the source prompt. Recovery is 1 at the source's metric.",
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
    where: RowCondition | None = None,
    **model_options: Unpack[ModelOptions],
) -> Result:
    """Run the target prompt with one state taken from the source prompt, for every layer and position, or head.

    Parameters
    ----------
    pairs
        Pairs `(source, target)` of prompt ids. With several, the rows are their mean.
    site
        The state to patch: the residual stream after a block, what its attention or MLP adds, or one head's output.
    layer
        `3`, `"3,5,8"`, `"0-11"`, `"embed"`, `"all"` or a list. The store does not need to have them.
    position
        `9`, `-1`, `"5-9"`, `"last"`, `"all"` or a list, in the target. None selects all, or for `"heads"` the last.
    joint
        Patch the positions together, instead of one at a time.
    target_column
        Take each pair's `target` from this column of its source prompt.
    against_column
        Take each pair's `against` from this column of its source prompt, or of its target if it is `target_column`.
    answer_prefix
        The text before a column's answer. None adds a space where the model finds the answers likelier with it.
    source_column
        Instead of `pairs`, pair each prompt that matches `where` with the source whose id it has in this column.

    Returns
    -------
    Result
        One row per layer and position, and `head` for heads, with the columns `layer`, `position`, `token`,
        `source_token`, `value` (the patched metric) and `recovery`: (value − target) / (source − target). With several
        pairs these are means, beside `recovery_se`, `pooled_recovery` and `pairs`. The summary has "source_value",
        "target_value", "each_pair", and the "largest_effects" in the column that "ranked_by" names.

    Examples
    --------
    >>> basinscope.inject_patch("run.zarr", [("mary", "john")], target=" John", against=" Mary").rows
    """
    site, given_pairs, conditions = parse_site(site), parse_id_pairs(pairs), parse_conditions(where)
    if bool(given_pairs) == (source_column is not None):
        raise InputError("Pass either --pair SOURCE TARGET or --source-column.")
    if given_pairs and conditions:
        raise InputError("--where selects the targets of --source-column, so --pair does not take it.")
    answers = AnswerOptions(metric, target, against, target_column, against_column, answer_prefix)
    position_choice = _format_positions(position, site)
    session = InjectionSession(store, **model_options)
    blocks = range(session.store.block_count)
    available: list[Layer] = [EMBED, *blocks] if site == "resid" else list(blocks)
    layers = parse_layers(layer, available, f"the model's {site}", all_includes_embed=False)
    id_pairs = given_pairs if source_column is None else list_column_pairs(session.store, source_column, conditions)
    patch_pairs = build_pairs(session, id_pairs, answers)

    @cache
    def build_grid() -> tuple[PatchGrid, int]:
        """Validate the positions and tokenize the answers. Also return the longest target's length."""
        target_length = max(len(pair.target_tokens) for pair in patch_pairs)
        grid = PatchGrid(session, site, layers, parse_positions(position_choice, target_length), joint)
        answers.add_prefixes(patch_pairs)
        for pair in patch_pairs:
            pair.metric.create_logit_metric(session.model)
            if not pair.aligned_length:
                raise InputError(
                    f"One of the prompts {pair.source_id!r} and {pair.target_id!r} has a single token, whose state "
                    "cannot be exchanged with a later token's. Use prompts of at least 2 tokens."
                )
            if not grid.get_aligned_offsets(pair):
                raise InputError(
                    f"Prompts {pair.source_id!r} and {pair.target_id!r} are aligned only at their last "
                    f"{pair.aligned_length} token(s). Use a --position from -{pair.aligned_length} to -1."
                )
        return grid, target_length

    def compute() -> Result:
        grid, target_length = build_grid()
        if (count := len(patch_pairs) * math.prod(grid.shape)) > _MAX_PATCHES:
            raise InputError(f"{count:,} patches exceed the limit of {_MAX_PATCHES:,}. Narrow --layer or --position.")
        with track_progress("Patching", count, session.show_progress) as progress_callback:
            measurements = list(grid.measure_pairs(patch_pairs, progress_callback))
        return Result(PATCHING.name, *summarize_measurements(grid, measurements, position_choice, target_length))

    first_metric = patch_pairs[0].metric
    parameters: dict[str, Any] = {
        "pairs": given_pairs,
        "source_column": source_column,
        "where": conditions,
        "site": site,
    }
    parameters |= {"layer": layers, "position": position_choice, "joint": joint, **answers.describe(first_metric.name)}
    keys = list_stored_keys(session.store, site, layers) or session.store.manifest.activation_keys[:1]
    context = InjectionContext(session.store.results if first_metric.is_cacheable else None, keys, session, build_grid)
    row_inputs = [id_pairs, [pair.answers for pair in patch_pairs]]  # `annotate` can change either
    return get_or_compute_result(PATCHING, context, parameters, compute, depends_on=row_inputs)


def _format_positions(position: int | str | Iterable[int] | None, site: Site) -> str:
    if position is None:
        return "last" if site == "heads" else "all"
    return (
        ",".join(map(str, position))
        if isinstance(position, Iterable) and not isinstance(position, str)
        else str(position)
    )
