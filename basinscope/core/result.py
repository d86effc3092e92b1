"""The return type of every command and its Python function."""

import json
import math
import os
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pandas.io.common import infer_compression

from basinscope.core.outputs import check_output_paths, open_output
from basinscope.core.text import escape_spreadsheet_formula

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(eq=False, repr=False)
class Result:
    """A table, a summary and the parameters that produced them."""

    method: str
    rows: pd.DataFrame
    summary: dict[str, Any]
    parameters: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    """Vectors that do not fit in a table, such as centroids."""
    source: Any = None
    """The store or array that was analyzed. Figures read their projections from it."""
    cache_key: str | None = None
    """Identifies a cached result, and is part of the key of every result that is computed from it."""

    def to_json(self) -> str:
        """Return the JSON object that `--json` prints."""
        content = {"rows": self.rows.to_dict("records"), "summary": self.summary, "parameters": self.parameters}
        return json.dumps(to_jsonable(content), allow_nan=False)

    def to_csv(self, path: str | Path) -> None:
        """Write the rows as `--csv` does. Lists become JSON, and no cell can run as a formula."""
        check_output_paths({"The CSV file": path}, [self.source])
        cells = self.rows.map(_format_csv_cell, na_action="ignore").rename(columns=escape_spreadsheet_formula)
        # pandas infers the compression from a path, but not from an open file.
        method = infer_compression(os.fspath(path), "infer")
        compression = {"method": method, "archive_name": Path(path).stem} if method in ("zip", "tar") else method
        with open_output(path) as file:
            cells.to_csv(file, index=False, lineterminator="\r\n", compression=compression)

    def plot(self, path: str | Path | None = None) -> Figure:
        """Draw this result's figure, and save it if a path is given."""
        check_output_paths({"The figure": path}, [self.source])
        # Resolved at run time, since `plots` depends on the modules that create results.
        return resolve_name("basinscope.plots.figures:draw_figure")(self, path)

    def _repr_html_(self) -> str:
        scalars = {key: value for key, value in self.summary.items() if isinstance(value, str | int | float)}
        notes = "".join(f"<p><em>{escape(note)}</em></p>" for note in self.summary.get("notes", ()))
        return render_notebook_html(self.method, scalars, self.rows) + notes

    def __repr__(self) -> str:
        return f"<{self.method} result; summary: {', '.join(self.summary)}>\n{self.rows!r}"


def render_notebook_html(title: str, scalars: dict[str, Any], table: pd.DataFrame) -> str:
    caption = " · ".join(
        f"{key}: {value:.4g}" if isinstance(value, float) else f"{key}: {value}" for key, value in scalars.items()
    )
    rows = (
        table.to_html(max_rows=12, max_cols=20, index=False, notebook=True, show_dimensions=True) if len(table) else ""
    )
    # The classes stop MathJax from interpreting a prompt's dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(title)}</b> {escape(caption)}</p>{rows}</div>'


def to_jsonable(value: Any) -> Any:
    """Convert `value` to JSON types. NaN, infinity and `pd.NA` become None."""
    if value is None or type(value) in (str, int):  # fast paths for the most common cell types
        return value
    if type(value) is list:
        return [item if type(item) is str else to_jsonable(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub" and np.isfinite(value).all():
        return value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_jsonable(item) for item in value]
    if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return value


def _format_csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(to_jsonable(value), ensure_ascii=False)
    return escape_spreadsheet_formula(value)
