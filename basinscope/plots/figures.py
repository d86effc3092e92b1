"""Draws a result with the plot function that its method declares, one panel per layer."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import IO

import matplotlib
from matplotlib.figure import Figure

from basinscope.core.errors import InputError
from basinscope.core.methods import get_method
from basinscope.core.outputs import open_output
from basinscope.core.result import Result
from basinscope.plots.fonts import apply_fallback_fonts
from basinscope.plots.style import DEFAULT_PANEL_HEIGHT, RC_PARAMS, slice_evenly

_MAX_PANELS = 6


def draw_figure(result: Result, path: str | Path | IO[bytes] | None, dpi: int = 200) -> Figure:
    """Return the figure of `result`, and save it to `path` unless that is None."""
    method = get_method(result.method)
    if method is None or method.plot is None:
        raise InputError(f"A result of {result.method} has no figure.")
    layer_summaries = result.summary.get("by_layer", ()) if method.plots_each_layer else ()
    # A prompt's own column may have the name of an optional one of the result, such as `low`.
    result = replace(result, rows=result.rows.drop(columns=result.summary.get("prompt_columns", []), errors="ignore"))
    layer_results = [_select_layer(result, summary) for summary in layer_summaries] or [result]
    drawn_results = layer_results[slice_evenly(len(layer_results), _MAX_PANELS)]
    plots = [(method.load_plot(), layer_result) for layer_result in drawn_results]
    if method.overview_plot and len(layer_results) > 1:
        plots.insert(0, (method.load_overview_plot(), result))
    with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # `apply_fallback_fonts` says so in the figure
        figure = Figure(figsize=(10, DEFAULT_PANEL_HEIGHT * len(plots)), layout="constrained")
        if len(drawn_results) < len(layer_results):
            figure.suptitle(f"Panels for {len(drawn_results)} of {len(layer_results)} layers")
        panels = figure.subfigures(len(plots), 1, squeeze=False)[:, 0]
        for panel, (draw_panel, panel_result) in zip(panels, plots, strict=True):
            draw_panel(panel, panel_result)
        apply_fallback_fonts(figure)
        if isinstance(path, str | os.PathLike):
            with open_output(path) as file:
                figure.savefig(file, dpi=dpi, format=Path(path).suffix.removeprefix(".").lower() or None)
        elif path is not None:
            figure.savefig(path, dpi=dpi)
    return figure


def _select_layer(result: Result, layer_summary: dict) -> Result:
    """Return the part of a multi-layer result that belongs to one entry of `summary["by_layer"]`."""
    layer = layer_summary["layer"]
    arrays = {name.partition("/")[0]: array for name, array in result.arrays.items() if name.endswith(f"/{layer}")}
    return replace(result, rows=result.rows[result.rows["layer"] == layer], summary=layer_summary, arrays=arrays)
