"""Selects the saved results that the page shows, and records why each of the others is left out."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from basinscope.analysis.data.basin_fit import BASINS, STABILITY
from basinscope.analysis.scoring.score import SCORE, TURN_COLUMNS
from basinscope.core.errors import DamagedStoreError
from basinscope.core.methods import get_method
from basinscope.core.result import Result
from basinscope.core.text import escape_control_characters
from basinscope.prompts.selection import describe_spelling_variants
from basinscope.report.formatting import format_count
from basinscope.store.catalog.options import list_read_fits
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey

_GROUP_KEYS = ("group", "groups", "each_group", "universal_in", "marks_groups")
"""The columns and summary entries in which analyses record values of the column `group`."""


class Omissions:
    """Counts the results that are left out, by reason and method."""

    def __init__(self) -> None:
        self._counts: dict[str, Counter[str]] = {}

    def add(self, method_name: str, reason: str) -> None:
        self._counts.setdefault(reason, Counter())[escape_control_characters(method_name, 40)] += 1

    def format_sentences(self) -> list[str]:
        return [
            f"{format_count(counts.total(), 'saved result')} ({', '.join(sorted(counts))}): {reason}."
            for reason, counts in self._counts.items()
        ]


def has_parameters(result: Result, key: ActivationKey, **expected: object) -> bool:
    """Return whether `result` is of the one array `key`, and has the `expected` parameters."""
    expected |= {"layer": key.layer, "tokens": key.tokens, "site": key.site_parameters.get("site")}
    return all(result.parameters.get(name) == value for name, value in expected.items())


def get_activation_key(result: Result) -> ActivationKey:
    """Return the array that a result of one layer was computed from."""
    return ActivationKey(
        result.parameters.get("tokens", "last"),
        result.parameters.get("layer", 0),
        result.parameters.get("site", "resid"),
    )


def list_shown_results(store: StoreReader, omitted_columns: Collection[str], omissions: Omissions) -> list[Result]:
    """Return the current results that have a section, without any value of `omitted_columns`."""
    current = store.results.list_current_results()
    current_keys = {result.cache_key for result in current}
    for key in (file.key for file in store.results.list_files() if file.key not in current_keys):
        if not _is_intermediate(method_name := key.removeprefix("findings-").partition("-")[0]):
            omissions.add(method_name, "outdated or corrupt")
    shown = [result for result in current if not _is_intermediate(result.method) and not _is_sample_fit(result)]
    return remove_omitted_columns(store, shown, omitted_columns, omissions)


def remove_omitted_columns(
    store: StoreReader, results: Sequence[Result], columns: Collection[str], omissions: Omissions
) -> list[Result]:
    """Drop the results whose options name one of `columns`, and remove `group`, which analyses read by default."""
    kept = []
    for result in results:
        if not set(columns).isdisjoint(_list_source_columns(store, result)):
            omissions.add(result.method, "computed from a column that is not embedded")
        elif result.method == SCORE.name and not set(columns).isdisjoint(TURN_COLUMNS):
            kept.append(replace(result, rows=result.rows.drop(columns=list(TURN_COLUMNS), errors="ignore")))
        else:
            kept.append(result)
    if "group" not in columns:
        return kept
    notes_quote_groups = bool(describe_spelling_variants(store.prompts, ["group"]))
    return [
        replace(
            result,
            rows=result.rows.drop(columns=list(_GROUP_KEYS), errors="ignore"),
            summary=_remove_group_values(result.summary) | ({"notes": []} if notes_quote_groups else {}),
        )
        for result in kept
    ]


def _list_source_columns(store: StoreReader, result: Result) -> list[str]:
    """The scores of a saved fit predict the columns that it was fitted on, so those count too."""
    catalog, parameters = store.catalog, result.parameters
    columns = catalog.list_read_columns(parameters)
    for item in filter(None, map(catalog.find_fit, list_read_fits(parameters))):
        columns += catalog.list_read_columns(item.origin.parameters)
    return columns


def _remove_group_values(value: Any) -> Any:
    if isinstance(value, dict):
        items = (item for item in value.items() if item[0] not in _GROUP_KEYS or isinstance(item[1], int))
        return {key: _remove_group_values(item) for key, item in items}
    return list(map(_remove_group_values, value)) if isinstance(value, list) else value


def find_label_results(store: StoreReader, results: Sequence[Result]) -> dict[str, Result]:
    """Map each column that holds an analysis's labels, uncorrected, to that result if it is among `results`."""
    by_key = {result.cache_key: result for result in results if result.cache_key}
    items = (item for item in store.catalog.list_items("column") if not item.is_edited)
    return {item.name: by_key[item.origin.result] for item in items if item.origin.result in by_key}


def list_basin_keys(store: StoreReader) -> list[ActivationKey]:
    """Return the arrays whose basins were tuned or evaluated, and not merely fitted for another method."""
    origins = [item.origin for item in store.catalog.list_items("basins")]
    for file in store.results.list_files():
        with suppress(DamagedStoreError):
            origins += [file.read_origin()] if file.key.startswith(f"{STABILITY.name}-") else []
    return [key for key in store.manifest.activation_keys if any(key.path in origin.vectors for origin in origins)]


def _is_intermediate(method_name: str) -> bool:
    method = get_method(method_name)
    return method is not None and not method.title and not method.command


def _is_sample_fit(result: Result) -> bool:
    """Return whether `result` has the basins of the fitted points only. Another result extends it to all points."""
    return result.method == BASINS.name and len(result.rows) < result.summary.get(
        "points", result.summary.get("prompts", 0)
    )
