"""The commands that recreate a store's named columns and directions, which the commands of other results refer to."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from itertools import count
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from basinscope.analysis.clusters import CLUSTERS
from basinscope.analysis.direction import SCORES
from basinscope.analysis.probes.probe import PROBE
from basinscope.core.errors import BasinscopeError
from basinscope.core.methods import get_method
from basinscope.core.result import Result
from basinscope.core.text import escape_control_characters
from basinscope.report.saved_results import list_read_columns
from basinscope.store.annotations import USER_METHOD
from basinscope.store.directions import Direction, find_direction
from basinscope.store.reader import StoreReader


@dataclass
class Definition:
    title: str
    command: str | None = None
    note: str = ""


class Definitions:
    """A result does not record the name that it was saved under, so names are matched to results by their content."""

    def __init__(
        self,
        store: StoreReader,
        results: Sequence[Result],
        label_columns: Mapping[str, Result],
        omitted_columns: Collection[str],
    ) -> None:
        self._store, self._results, self._omitted_columns = store, results, omitted_columns
        self._options: dict[str | None, dict[str, Any]] = {}
        self.items = [self._define_column(name, label_columns.get(name)) for name in self._sort_columns(label_columns)]
        self.items += map(self._define_direction, store.results.list_direction_names())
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

    def _sort_columns(self, label_columns: Mapping[str, Result]) -> list[str]:
        """Order the added columns so that each follows those that it was computed from."""
        names = [name for name in self._store.annotations.list_names() if name not in self._omitted_columns]
        dependencies = {
            name: list_read_columns(label_columns[name].parameters, names) if name in label_columns else []
            for name in names
        }
        try:
            return list(TopologicalSorter(dependencies).static_order())
        except CycleError:  # a column was replaced by a result that read it
            return names

    def _define_column(self, name: str, result: Result | None) -> Definition:
        title = f"Column {escape_control_characters(name, 60)}"
        if self._store.annotations.get_method(name) == USER_METHOD:
            return Definition(title, note="It was added from a file, with basinscope annotate.")
        return self._define_result(title, result, {"name": name})

    def _define_direction(self, name: str) -> Definition:
        title = f"Direction {name}"
        try:
            direction = find_direction(self._store, name, None)
        except BasinscopeError:
            return Definition(title, note="It is outdated or corrupt.")
        definition = direction.groups
        if list_read_columns(definition, self._omitted_columns):
            return Definition(title, note="It was computed from a column that is not embedded.")
        if not definition:
            file_name = str(self._store.results.get_direction(name)["parameters"].get("file", "FILE"))
            words = ["basinscope", "direction", "import", PurePath(self._store.name).name, file_name, "--name", name]
            words += ["--layer", str(direction.layers[0])] if len(direction.layers) == 1 else []
            return Definition(title, shlex.join(words), "It was imported, so its command needs that file.")
        if definition.get("is_probe"):
            result = next((result for result in self._results if _is_probe_of(result, direction)), None)
            toward = definition["toward"][0].partition("==")[2]
            return self._define_result(title, result, {"name": name, "toward": toward})
        result = next((result for result in self._results if _is_scores_of(result, definition)), None)
        result = result or Result(SCORES.name, pd.DataFrame(), {}, definition, source=self._store, cache_key=title)
        return self._define_result(title, result, {"name": name})

    def _define_result(self, title: str, result: Result | None, options: dict[str, Any]) -> Definition:
        if result is None:
            return Definition(title, note="The result that it came from is not on this page, so it has no command.")
        self._options.setdefault(result.cache_key, options)
        return Definition(title, _format_command(result, options))


def _format_command(result: Result, options: dict[str, Any]) -> str | None:
    method = get_method(result.method)
    named_result = replace(result, parameters=result.parameters | options)
    return method.format_command(named_result, PurePath(result.source.name).name) if method else None


def _is_scores_of(result: Result, definition: dict[str, Any]) -> bool:
    names = "toward", "away", "where", "tokens", "site", "keep_outliers", "sae"
    return result.method == SCORES.name and all(
        (result.parameters.get(name) or None) == (definition.get(name) or None) for name in names
    )


def _is_probe_of(result: Result, direction: Direction) -> bool:
    """The direction is the probe's weights at every layer, or their negation."""
    weights = {name: array for name, array in result.arrays.items() if name.startswith("direction/")}
    return (
        result.method == PROBE.name
        and weights.keys() == {f"direction/{layer}" for layer in direction.vectors}
        and all(np.array_equal(abs(weights[f"direction/{n}"]), abs(vector)) for n, vector in direction.vectors.items())
    )
