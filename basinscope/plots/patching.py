"""Heat maps of activation patching."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from basinscope.core.result import Result
from basinscope.core.text import escape_control_characters
from basinscope.plots.style import (
    DEFAULT_PANEL_HEIGHT,
    set_panel_height,
    set_tick_labels,
)
from basinscope.store.schema.token_choices import get_span_column

_MAX_HEAD_PANELS = 4
_MAX_POSITION_LABELS = 64
_TRACING_HEIGHT = 3.4
_ROLE_LABELS = {
    "before": "before {}",
    "span-first": "first token of {}",
    "span-middle": "middle tokens of {}",
    "span-last": "last token of {}",
    "after": "after {}",
    "last": "last token of the prompt",
}
SITE_NAMES = {"resid": "the residual stream", "attn": "attention outputs", "mlp": "MLP outputs", "heads": "heads"}


def pivot_in_order(rows: pd.DataFrame, index: str, columns: str, values: str) -> pd.DataFrame:
    """Like `DataFrame.pivot`, in order of first occurrence, since layers mix `embed` with integers."""
    table = rows.pivot(index=index, columns=columns, values=values)
    return table.reindex(index=rows[index].unique(), columns=rows[columns].unique())


def format_token(token: str, max_length: int) -> str:
    """Spaces are drawn as middle dots and other invisible characters as escapes, since they distinguish tokens."""
    text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in token)
    return escape_control_characters(text.replace(" ", "·"), max_length)


def draw_patching(panel: SubFigure, result: Result) -> None:
    rows, summary, effect = result.rows, result.summary, result.summary["ranked_by"]
    is_tracing = summary.get("aligned_by_role") and "head" not in rows
    height = _TRACING_HEIGHT if is_tracing else max(DEFAULT_PANEL_HEIGHT, 1.8 + 0.13 * rows["layer"].nunique())
    set_panel_height(panel, height)
    limit = max(float(rows[effect].abs().max()), 1e-6)
    pair = next(pair for pair in summary["each_pair"] if pair["status"] == "patched")
    subject = f"pooled over {summary['pairs']:,} pairs"
    if summary["pairs"] == 1:
        subject = (
            f"from {escape_control_characters(pair['source'], 25)} into {escape_control_characters(pair['target'], 25)}"
        )
    title = f"Patching {SITE_NAMES[summary['site']]}, {subject}"

    parts = [rows]
    if "head" in rows:
        effects = rows[effect].abs().groupby(rows["position"], sort=False).max()
        positions = effects.index[effects.index.isin(effects.nlargest(_MAX_HEAD_PANELS).index)]
        parts = [rows[rows["position"] == position] for position in positions]
        if len(parts) < len(effects):
            title += f": the {len(parts)} of {len(effects)} positions with the largest effect"
    all_axes = panel.subplots(1, len(parts), squeeze=False, sharey=True)[0]
    for axes, part in zip(all_axes, parts, strict=True):
        table = pivot_in_order(part, "layer", "head" if "head" in rows else "position", effect)
        values = table.T if is_tracing else table
        image = axes.imshow(values.to_numpy(float), cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto", origin="lower")
        set_tick_labels(axes.xaxis if is_tracing else axes.yaxis, table.index, max_count=32 if is_tracing else 1_000)
        if is_tracing:
            axes.invert_yaxis()
            set_tick_labels(axes.yaxis, _format_roles(rows, result.parameters["position"]))
        elif "head" in rows:
            set_tick_labels(axes.xaxis, table.columns, max_count=32 // len(parts))
            axes.set_xlabel(f"head, at position {_format_positions(part)[0]}")
        else:
            _label_positions(axes, rows, summary["pairs"])
    all_axes[0].set(**{"xlabel" if is_tracing else "ylabel": "layer"})
    panel.suptitle(title, x=0.01, ha="left")
    panel.colorbar(
        image, ax=all_axes, label=f"{effect.replace('_', ' ')} of {escape_control_characters(summary['metric'], 30)}"
    )


def _label_positions(axes: Axes, rows: pd.DataFrame, pair_count: int) -> None:
    labels = _format_positions(rows)
    style = (
        {"rotation": 90, "fontsize": 8}
        if len(labels) > 32
        else {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    )
    set_tick_labels(axes.xaxis, labels, max_count=_MAX_POSITION_LABELS, **style)
    legend = "source → target where they differ" + ("; * varies by pair" if pair_count > 1 else "")
    axes.set_xlabel(f"position and token ({legend})" if "token" in rows else "positions")


def _format_roles(rows: pd.DataFrame, choice: str) -> list[str]:
    """A role that only some pairs have is labeled with their number."""
    column, labels = get_span_column(choice), []
    name = f"{{{escape_control_characters(column, 24)}}}" if column else "the response"
    for row in rows.drop_duplicates("position").to_dict("records"):
        labels.append(_ROLE_LABELS[row["position"]].format(name))
        if "pairs" in row and row["pairs"] < rows["pairs"].max():
            labels[-1] += f" ({row['pairs']:,} {'pair' if row['pairs'] == 1 else 'pairs'})"
    return labels


def _format_positions(rows: pd.DataFrame) -> list[str]:
    labels = []
    for row in rows.drop_duplicates("position").to_dict("records"):
        tokens = dict.fromkeys(format_token(row[name], 12) or "*" for name in ("source_token", "token") if name in row)
        labels.append(f"{escape_control_characters(row['position'], 30)} {' → '.join(tokens)}".strip())
    return labels
