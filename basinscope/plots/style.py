"""Colors, legends and tick labels that all figures share."""

from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D

from basinscope.core.text import shorten_labels

# The Okabe-Ito colorblind-safe palette. Groups beyond it repeat the colors with the next marker.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
MARKERS = "o^sDvP"
GRAY = "#B4B4B4"
RC_PARAMS: Any = {
    "text.parse_math": False,  # dollar signs in prompts are literal
    "text.usetex": False,
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "legend.frameon": False,
}
DEFAULT_PANEL_HEIGHT, TALL_PANEL_HEIGHT = 4.6, 5.6

_MAX_LEGEND_ENTRIES = 15


def get_group_style(index: int) -> dict[str, Any]:
    return {"color": COLORS[index % len(COLORS)], "marker": MARKERS[index // len(COLORS) % len(MARKERS)]}


def slice_evenly(length: int, max_count: int) -> slice:
    """Return a slice with a constant stride that selects at most `max_count` of `length` items."""
    return slice(None, None, max(1, -(-length // max_count)))


def set_panel_height(panel: SubFigure, inches: float) -> None:
    """Resize the figure for a panel whose height is not `DEFAULT_PANEL_HEIGHT`. Call it once per panel."""
    figure: Any = panel.get_figure(root=True)
    figure.set_figheight(figure.get_figheight() + inches - DEFAULT_PANEL_HEIGHT)


def set_tick_labels(
    axis: Axis, labels: Iterable[object], max_length: int = 200, max_count: int = 1_000, **text_style: Any
) -> None:
    """Label the positions 0, 1, 2..., or at most `max_count` evenly spaced ones, with escaped and truncated text."""
    texts = shorten_labels(labels, max_length)
    selection = slice_evenly(len(texts), max_count)
    axis.set_ticks(range(len(texts))[selection], texts[selection], **text_style)


def add_legend_below(axes: Axes, entries: Sequence[tuple[str, dict[str, Any]]]) -> None:
    """Add a legend from pairs of a label and `Line2D` keyword arguments."""
    if len(entries) > _MAX_LEGEND_ENTRIES:
        entries = [*entries[:_MAX_LEGEND_ENTRIES], (f"and {len(entries) - _MAX_LEGEND_ENTRIES:,} more", {})]
    handles = [Line2D([], [], **{"linestyle": "", **style}) for _, style in entries]
    labels = shorten_labels((label for label, _ in entries), 44)
    axes.legend(handles, labels, loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2, fontsize=8)


def draw_placeholder(axes: Axes, text: str) -> None:
    """Replace the axes with `text`, for a result that has no data to draw."""
    axes.text(0.5, 0.5, text, ha="center", transform=axes.transAxes)
    axes.set_axis_off()
