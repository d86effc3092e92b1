"""The report's sections: one for each method, with an entry for each of its saved results."""

import base64
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from io import BytesIO
from itertools import chain
from typing import Any

import pandas as pd

from basinscope.analysis.data.current_basins import describe_clustering
from basinscope.core.layers import get_layer_depth
from basinscope.core.methods import Method, list_reported_methods
from basinscope.core.result import Result, to_jsonable
from basinscope.core.text import escape_control_characters
from basinscope.plots.figures import draw_figure
from basinscope.report.definitions import Definitions
from basinscope.report.formatting import format_lines, format_text
from basinscope.report.saved_results import Omissions
from basinscope.report.titles import disambiguate_titles, format_entry_title
from basinscope.store.schema.checksums import compute_checksum

_MAX_FIGURES = 8
_MAX_ROWS = 100
_MAX_EFFECT_ROWS = 1_024
"""The limit for a summary's table or a grid of effects: every head of 32 layers of 32."""
_MAX_SLIDERS = 12
_MAX_CONTINUED_PROMPTS, _MAX_CONDITIONS = 3, 10
_OMITTED_COLUMNS = ["distances", "token_ids"]
_EFFECT_COLUMNS = ("pooled_recovery", "recovery", "change")
_GRID_METHODS = ("patching", "heads")
_OMITTED_SUMMARY_KEYS = ("notes", "largest_effects")
_VERDICT_COLUMNS = ["verdict", "claim", "quantity", "measured", "published", "control", "rule"]


@dataclass
class ReportTable:
    columns: list[str]
    rows: list[list[str]]
    total_row_count: int
    name: str

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, name: str = "", max_rows: int = _MAX_ROWS) -> ReportTable:
        frame = frame.drop(columns=_OMITTED_COLUMNS, errors="ignore").dropna(axis=1, how="all")
        records = to_jsonable(frame.head(max_rows).to_dict("records"))
        rows = [[format_text(value, 300) for value in record.values()] for record in records]
        return cls(list(map(escape_control_characters, frame.columns)), rows, len(frame), format_text(name, 100))


@dataclass
class SectionEntry:
    title: str
    command: str | None
    tables: list[ReportTable]
    """The tables of the result's summary, and then its rows."""
    summary: dict[str, str]
    """The other values of the result's summary."""
    notes: list[str]
    figure: str | None = None
    """A base64-encoded PNG."""
    sliders: list[dict[str, Any]] = field(default_factory=list)
    continuations: list[dict[str, Any]] = field(default_factory=list)
    verdicts: ReportTable | None = None


@dataclass
class Section:
    method: Method
    entries: list[SectionEntry]


def build_sections(
    results: Iterable[Result],
    definitions: Definitions,
    omissions: Omissions,
    is_byproduct: Callable[[Result], bool],
) -> list[Section]:
    """Return the sections in report order. A result for which `is_byproduct` holds comes last, and has no figure."""
    results_by_method = defaultdict(list)
    for result in results:
        results_by_method[result.method].append(result)
    sections = []
    for method in list_reported_methods(results_by_method):
        groups = _group_layer_scans(results_by_method.pop(method.name, []))
        entries: list[SectionEntry] = []
        shown_results = []
        for parts in sorted(
            groups, key=lambda parts: (is_byproduct(parts[0]), _get_entry_order(parts[0], definitions))
        ):
            try:
                result = _merge_layer_scans(parts)
                entries.append(entry := _build_entry(result, definitions))
                shown_results.append(result)
                if is_byproduct(result):
                    entry.notes = [f"Fitted to color the map: {format_text(describe_clustering(result.summary), 100)}."]
                else:
                    _add_figure(entry, method, result, len(entries))
            except AttributeError, IndexError, KeyError, TypeError, ValueError:  # an archive can hold any document
                omissions.add(method.name, "could not be read")
        if entries:
            titles = disambiguate_titles([entry.title for entry in entries], shown_results)
            sections.append(Section(method, [replace(e, title=t) for e, t in zip(entries, titles, strict=True)]))
    for result in chain.from_iterable(results_by_method.values()):
        omissions.add(result.method, "this release has no section for the method")
    return sections


def _get_entry_order(result: Result, definitions: Definitions) -> tuple[Any, ...]:
    """Named results come first. The others are ordered by what they measured, and then by depth."""
    parameters = {name: value for name, value in result.parameters.items() if name != "layer"}
    layer = result.parameters.get("layer")
    layer = layer[0] if isinstance(layer, list) and layer else layer
    depth = get_layer_depth(layer) if isinstance(layer, int) else -1
    subject = format_entry_title(replace(result, parameters=parameters), None)
    return (name := definitions.get_name(result)) is None, name or "", subject, depth, str(parameters)


def _group_layer_scans(results: list[Result]) -> Iterable[list[Result]]:
    """Group the parts of each layer scan, which is cached per layer. Any other result is a group of one."""
    groups: dict[object, list[Result]] = defaultdict(list)
    for index, result in enumerate(results):
        is_scan = result.method == "layers"
        key = compute_checksum([result.source.name, {**result.parameters, "layer": None}]) if is_scan else index
        groups[key].append(result)
    return groups.values()


def _merge_layer_scans(parts: list[Result]) -> Result:
    if len(parts) == 1:
        return parts[0]
    rows = pd.concat([part.rows for part in parts]).drop_duplicates("layer")
    rows = rows.sort_values("layer", key=lambda layers: layers.map(get_layer_depth), ignore_index=True)
    return replace(parts[0], rows=rows, summary={}, parameters={**parts[0].parameters, "layer": rows["layer"].tolist()})


def _build_row_table(result: Result) -> ReportTable:
    """A grid of effects is sorted by their magnitude, as are any other effects of which only some fit."""
    rows, is_grid = result.rows, result.method in _GRID_METHODS
    column = next((name for name in _EFFECT_COLUMNS if name in rows), None)
    if column is None or not (is_grid or len(rows) > _MAX_ROWS):
        return ReportTable.from_frame(rows, "rows")
    rows = rows.sort_values(column, key=lambda values: values.astype(float).abs(), ascending=False, kind="stable")
    return ReportTable.from_frame(rows, f"rows, largest |{column}| first", _MAX_EFFECT_ROWS if is_grid else _MAX_ROWS)


def _build_entry(result: Result, definitions: Definitions) -> SectionEntry:
    summary, tables = {}, []
    for key, value in result.summary.items():
        if key in _OMITTED_SUMMARY_KEYS or value in (None, [], {}):
            continue
        if isinstance(value, list) and isinstance(value[0], dict):
            tables.append(ReportTable.from_frame(pd.DataFrame(value), key, _MAX_EFFECT_ROWS))
        else:
            summary[escape_control_characters(key)] = format_text(value, 100)
    tables.append(_build_row_table(result))
    notes = list(map(escape_control_characters, result.summary.get("notes", ())))
    title = format_entry_title(result, definitions.get_name(result))
    entry = SectionEntry(title, definitions.format_command(result), tables, summary, notes)
    if "verdict" in result.rows and "claim" in result.rows:
        entry.verdicts = ReportTable.from_frame(result.rows.dropna(subset="verdict")[_VERDICT_COLUMNS])
    if result.method == "generation":
        entry.continuations = _build_continuations(result.rows)
        if (shown_count := sum(len(card["texts"]) for card in entry.continuations)) < len(result.rows):
            notes.append(f"These are {shown_count} of {len(result.rows):,} continuations.")
    if result.method == "interpolation":
        entry.sliders = _build_sliders(result)
        if len(entry.sliders) < (pair_count := len(result.summary["each_pair"])):
            notes.append(f"The sliders show {len(entry.sliders)} of {pair_count:,} pairs.")
    return entry


def _add_figure(entry: SectionEntry, method: Method, result: Result, entry_number: int) -> None:
    if not method.plot or (entry.continuations and "each_condition" not in result.summary):  # no text was scored
        return
    if entry_number > _MAX_FIGURES:
        entry.notes.append(f"A section draws its first {_MAX_FIGURES} figures. Add --plot to the command for this one.")
        return
    try:
        draw_figure(result, image := BytesIO(), dpi=110)
        entry.figure = base64.b64encode(image.getvalue()).decode()
    except AttributeError, IndexError, KeyError, TypeError, ValueError:
        entry.notes.append("The figure requires data that this page lacks. Run the command with --plot.")


def _build_continuations(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """For each of the first prompts: the first sample of each condition, starting with the unsteered one."""
    cards = []
    for prompt in rows["prompt"].unique()[:_MAX_CONTINUED_PROMPTS]:
        texts = rows[rows["prompt"] == prompt].drop_duplicates("pushes").set_index("pushes")["text"]
        texts = texts.rename({"none": "unsteered"}).sort_index(key=lambda labels: labels != "unsteered", kind="stable")
        items = texts.head(_MAX_CONDITIONS).items()
        lines = {format_text(label, 200): format_lines(text, 600) for label, text in items}
        cards.append({"prompt": format_lines(prompt, 600), "texts": lines})
    return cards


def _build_sliders(result: Result) -> list[dict[str, Any]]:
    step_count = int(result.parameters["steps"])
    return [
        {end: format_lines(pair[f"{end}_text"] or pair[end], 300) for end in "ab"}
        | {
            "kind": {"across": "Across groups", "within": "Within a group"}.get(pair.get("kind"), ""),
            "flips": list(map(float, pair["flips"])),
            "texts": list(map(str, result.rows["text"].iloc[index * step_count : (index + 1) * step_count])),
        }
        for index, pair in enumerate(result.summary["each_pair"][:_MAX_SLIDERS])
        if pair.get("status") != "no path"
    ]
