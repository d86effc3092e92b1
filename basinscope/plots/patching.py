"""Heat maps of activation patching."""

import pandas as pd
from matplotlib.figure import SubFigure

from basinscope.core.result import Result
from basinscope.core.text import escape_control_characters
from basinscope.plots.style import (
    DEFAULT_PANEL_HEIGHT,
    set_panel_height,
    set_tick_labels,
)

_MAX_HEAD_PANELS = 4
_MAX_POSITION_LABELS = 64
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
    set_panel_height(panel, max(DEFAULT_PANEL_HEIGHT, 1.8 + 0.13 * rows["layer"].nunique()))
    limit = max(float(rows[effect].abs().max()), 1e-6)
    pair = next(pair for pair in summary["each_pair"] if pair["status"] == "patched")
    subject = f"pooled over {summary['pairs']:,} pairs"
    if summary["pairs"] == 1:
        subject = (
            f"from {escape_control_characters(pair['source'], 25)} into {escape_control_characters(pair['target'], 25)}"
        )
    title = f"Patching {SITE_NAMES[summary['site']]}, {subject}"

    column, parts = "position", [rows]
    if "head" in rows:
        effects = rows[effect].abs().groupby(rows["position"]).max()
        column, parts = "head", [rows[rows["position"] == p] for p in sorted(effects.nlargest(_MAX_HEAD_PANELS).index)]
        if len(parts) < len(effects):
            title += f": the {len(parts)} of {len(effects)} positions with the largest effect"
    all_axes = panel.subplots(1, len(parts), squeeze=False, sharey=True)[0]
    for axes, part in zip(all_axes, parts, strict=True):
        table = pivot_in_order(part, "layer", column, effect)
        image = axes.imshow(table.to_numpy(float), cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto", origin="lower")
        set_tick_labels(axes.yaxis, table.index)
        position_labels = _format_positions(part)
        if column == "head":
            set_tick_labels(axes.xaxis, table.columns, max_count=32 // len(parts))
            axes.set_xlabel(f"head, at position {position_labels[0]}")
        else:
            style = (
                {"rotation": 90, "fontsize": 8}
                if len(position_labels) > 32
                else {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
            )
            set_tick_labels(axes.xaxis, position_labels, max_count=_MAX_POSITION_LABELS, **style)
            legend = "source → target where they differ" + ("; * varies by pair" if summary["pairs"] > 1 else "")
            axes.set_xlabel(f"position and token ({legend})" if "token" in rows else "positions")
    all_axes[0].set_ylabel("layer")
    panel.suptitle(title, x=0.01, ha="left")
    panel.colorbar(
        image, ax=all_axes, label=f"{effect.replace('_', ' ')} of {escape_control_characters(summary['metric'], 30)}"
    )


def _format_positions(rows: pd.DataFrame) -> list[str]:
    labels = []
    for row in rows.drop_duplicates("position").to_dict("records"):
        tokens = dict.fromkeys(format_token(row[name], 12) or "*" for name in ("source_token", "token") if name in row)
        labels.append(f"{escape_control_characters(row['position'], 30)} {' → '.join(tokens)}".strip())
    return labels
