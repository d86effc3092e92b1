"""Heat maps of activation patching and of the logit lens."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from basinscope.core.result import Result
from basinscope.core.text import escape_control_characters
from basinscope.plots.style import (
    DEFAULT_PANEL_HEIGHT,
    add_legend_below,
    get_group_style,
    set_panel_height,
    set_tick_labels,
    slice_evenly,
)

_MAX_HEAD_PANELS = 4
_MAX_POSITION_LABELS = 64
_MAX_LENS_ROWS = 30
_MAX_LENS_COLUMNS = 13
_MAX_TARGET_CURVES = 14
_SITE_NAMES = {"resid": "the residual stream", "attn": "attention outputs", "mlp": "MLP outputs", "heads": "heads"}


def _pivot(rows: pd.DataFrame, index: str, columns: str, values: str) -> pd.DataFrame:
    """Like `DataFrame.pivot`, in order of first occurrence, since layers mix `embed` with integers."""
    table = rows.pivot(index=index, columns=columns, values=values)
    return table.reindex(index=rows[index].unique(), columns=rows[columns].unique())


def _format_token(token: str, max_length: int) -> str:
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
    title = f"Patching {_SITE_NAMES[summary['site']]}, {subject}"

    column, parts = "position", [rows]
    if "head" in rows:
        effects = rows[effect].abs().groupby(rows["position"]).max()
        column, parts = "head", [rows[rows["position"] == p] for p in sorted(effects.nlargest(_MAX_HEAD_PANELS).index)]
        if len(parts) < len(effects):
            title += f": the {len(parts)} of {len(effects)} positions with the largest effect"
    all_axes = panel.subplots(1, len(parts), squeeze=False, sharey=True)[0]
    for axes, part in zip(all_axes, parts, strict=True):
        table = _pivot(part, "layer", column, effect)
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
        tokens = dict.fromkeys(_format_token(row[name], 12) or "*" for name in ("source_token", "token") if name in row)
        labels.append(f"{escape_control_characters(row['position'], 30)} {' → '.join(tokens)}".strip())
    return labels


def draw_lens(panel: SubFigure, result: Result) -> None:
    """One layer gives ids by ranks, one id gives ranks by layers, and otherwise each cell is the top token."""
    rows, parameters = result.rows, result.parameters
    ids, layers = rows["id"].unique(), rows["layer"].unique()
    top_rows = rows[rows["rank"] <= parameters["top"]].drop_duplicates(["id", "layer", "rank"])
    subject = {"prompts": "prompt", "directions": "direction"}.get(result.summary["source"], parameters["by"])
    subject = escape_control_characters(subject, 30)
    if len(layers) == 1:
        index, column, title = "id", "rank", f"Logit lens at layer {layers[0]}"
    elif len(ids) == 1:
        index, column, title = "rank", "layer", f"Logit lens of {subject} {escape_control_characters(ids[0], 40)}"
    else:
        index, column, title = "id", "layer", "Logit lens: the top token"
        top_rows = top_rows[top_rows["rank"] == 1]
    if parameters.get("site", "resid") != "resid":
        title += f", of {_SITE_NAMES[parameters['site']]}"
    if parameters.get("reverse"):
        title += ", reversed"
    if len(ids) > _MAX_LENS_ROWS:
        title += f", for the first {_MAX_LENS_ROWS} of {len(ids):,}"
    top_rows = top_rows[top_rows[index].isin(top_rows[index].unique()[:_MAX_LENS_ROWS])]
    # Counted from the last layer, which is the model's output and is always drawn.
    drawn_columns = (
        layers[::-1][slice_evenly(len(layers), _MAX_LENS_COLUMNS)]
        if column == "layer"
        else range(1, _MAX_LENS_COLUMNS + 1)
    )
    top_rows = top_rows[top_rows[column].isin(drawn_columns)]

    target_rows = rows[rows["token_id"].isin(result.summary["target_ids"])]
    heights = [1.3 + 0.28 * top_rows[index].nunique(), *([3.2] if len(target_rows) and len(layers) > 1 else [])]
    set_panel_height(panel, sum(heights))
    axes, *curve_axes = panel.subplots(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    _draw_token_cells(panel, axes, top_rows, index, column)
    axes.set(title=title, xlabel=column, ylabel=subject if index == "id" else index)
    if curve_axes:
        _draw_target_curves(curve_axes[0], target_rows)


def _draw_token_cells(panel: SubFigure, axes: Axes, rows: pd.DataFrame, index: str, column: str) -> None:
    probabilities, tokens = (_pivot(rows, index, column, name) for name in ("probability", "token"))
    limit = float(rows["probability"].max())
    image = axes.imshow(probabilities.to_numpy(float), cmap="Blues", vmin=0, vmax=limit, aspect="auto")
    max_length = 120 // tokens.shape[1]
    for row in rows.itertuples():
        x, y = tokens.columns.get_loc(getattr(row, column)), tokens.index.get_loc(getattr(row, index))
        color = "white" if row.probability > 0.6 * limit else "black"
        axes.text(x, y, _format_token(row.token, max_length), ha="center", va="center", color=color, size=7)
    set_tick_labels(axes.xaxis, tokens.columns)
    set_tick_labels(axes.yaxis, tokens.index, 24)
    panel.colorbar(image, ax=axes, label="probability", pad=0.01)


def _draw_target_curves(axes: Axes, rows: pd.DataFrame) -> None:
    curves, entries = list(rows.groupby(["id", "token_id"], sort=False)), []
    for index, (_, curve) in enumerate(curves[:_MAX_TARGET_CURVES]):
        axes.plot(curve["probability"].to_numpy(), linewidth=1.2, markersize=3, **get_group_style(index))
        entries.append((f"{curve['id'].iloc[0]}: {curve['token'].iloc[0]!r}", get_group_style(index)))
    if omitted_count := len(curves) - len(entries):
        entries.append((f"{omitted_count:,} more are not drawn", {}))
    set_tick_labels(axes.xaxis, rows["layer"].unique(), max_count=32)
    axes.set(xlabel="layer", ylabel="probability of --target", ylim=(0, None))
    add_legend_below(axes, entries)
