"""The commands that recreate a store's named columns and directions, which the commands of other results refer to."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from itertools import count
from pathlib import PurePath
from typing import Any

import pandas as pd

from basinscope.analysis.clusters import CLUSTERS
from basinscope.analysis.direction import SCORES
from basinscope.analysis.probes.probe import PROBE
from basinscope.core.errors import DamagedStoreError
from basinscope.core.methods import get_method
from basinscope.core.result import Result
from basinscope.core.text import escape_control_characters
from basinscope.store.catalog.items import ANNOTATE_METHOD, IMPORT_METHOD, SavedItem
from basinscope.store.reader import StoreReader


@dataclass
class Definition:
    title: str
    command: str | None = None
    note: str = ""


class Definitions:
    def __init__(self, store: StoreReader, results: Sequence[Result], omitted_columns: Collection[str]) -> None:
        self._store, self._omitted_columns = store, set(omitted_columns)
        self._options: dict[str | None, dict[str, Any]] = {}
        self.items = list(map(self._define_item, [*self._sort_columns(), *store.catalog.list_items("direction")]))
        # `analyze clusters` always writes a column, so any other run gets a name that no later command reads.
        taken_names = {name.casefold() for name in store.prompts.columns}
        free_names = (name for number in count(2) if (name := f"cluster_{number}") not in taken_names)
        self._scratch_options = {
            result.cache_key: {"name": next(free_names)}
            for result in results
            if result.method == CLUSTERS.name
            if result.cache_key not in self._options
        }

    def get_name(self, result: Result) -> str | None:
        """Return the column or the direction that `result` was saved as."""
        return self._options.get(result.cache_key, {}).get("name")

    def format_command(self, result: Result) -> str | None:
        options = self._options.get(result.cache_key) or self._scratch_options.get(result.cache_key, {})
        return _format_command(result, options)

    def _sort_columns(self) -> list[SavedItem]:
        """Order the added columns so that each follows those that it was computed from."""
        catalog = self._store.catalog
        names = set(catalog.list_column_names()) - self._omitted_columns
        items = {item.name: item for item in catalog.list_items("column") if item.name in names}
        dependencies = {
            name: [other for other in catalog.list_read_columns(item.origin.parameters) if other in names]
            for name, item in items.items()
        }
        try:
            return [items[name] for name in TopologicalSorter(dependencies).static_order()]
        except CycleError:  # a column was replaced by a result that read it
            return list(items.values())

    def _define_item(self, item: SavedItem) -> Definition:
        catalog, origin = self._store.catalog, item.origin
        title = f"{item.kind.capitalize()} {escape_control_characters(item.name, 60)}"
        if origin.method == ANNOTATE_METHOD:
            return Definition(title, note="It was added from a file, with basinscope annotate.")
        if not self._omitted_columns.isdisjoint(catalog.list_read_columns(origin.parameters)):
            return Definition(title, note="It was computed from a column that is not embedded.")
        try:
            if reason := catalog.explain_outdated(item):
                return Definition(title, note=f"It is outdated: {escape_control_characters(reason, 300)}.")
            if origin.method == IMPORT_METHOD:
                return Definition(title, self._format_import(item), "It was imported, so its command needs that file.")
        except DamagedStoreError:
            return Definition(title, note="It is corrupt.")
        if origin.release is None and origin.method != SCORES.name:
            return Definition(title, note="An earlier release saved it, and did not record its command.")
        options = {"name": origin.parameters.get("name", item.name)}
        if origin.method == PROBE.name and item.kind == "column":
            options = {"predictions": item.name}
        elif origin.method == PROBE.name:
            options |= {name: origin.parameters.get(name) for name in ("toward", "fpr")}
        if origin.result:
            self._options[origin.result] = options | self._options.get(origin.result, {})
        result = Result(origin.method, pd.DataFrame(), {}, origin.parameters, source=self._store)
        note = "It was then corrected with basinscope annotate." if item.is_edited else ""
        return Definition(title, _format_command(result, options), note)

    def _format_import(self, item: SavedItem) -> str:
        file_name, layers = (
            str(item.origin.parameters.get("file", "FILE")),
            list(self._store.catalog.read_vectors(item)[0]),
        )
        words = ["basinscope", "direction", "import", PurePath(self._store.name).name, file_name, "--name", item.name]
        return shlex.join([*words, *(["--layer", str(layers[0])] if len(layers) == 1 else [])])


def _format_command(result: Result, options: dict[str, Any]) -> str | None:
    method = get_method(result.method)
    named_result = replace(result, parameters=result.parameters | options)
    return method.format_command(named_result, PurePath(result.source.name).name) if method else None
