"""Finds the basins that `analyze basins` made current, so that the page describes those."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict

from basinscope.analysis.algorithms.clustering import ClusteringConfig
from basinscope.analysis.algorithms.spaces import TRANSFORMED_SPACES
from basinscope.analysis.data.basin_fit import BASINS
from basinscope.analysis.data.current_basins import CURRENT, read_current_options
from basinscope.core.errors import InputError
from basinscope.core.result import Result
from basinscope.plots.maps import load_result_dataset
from basinscope.report.saved_results import get_activation_key, has_parameters
from basinscope.report.titles import format_entry_title
from basinscope.store.schema.manifest import ActivationKey


class TunedBasins:
    """An array can have current basins in each space and for each selection. The page uses one set of them.

    It covers every prompt, in a space that is not a projection. Raw basins come first, unless they are the defaults.
    """

    def __init__(self, results: Sequence[Result], keys: Collection[ActivationKey]) -> None:
        """`keys` has every array that may have current basins."""
        self._results = [
            result
            for result in results
            if result.method == BASINS.name and get_activation_key(result) in keys and _is_current(result)
        ]
        self._used: dict[ActivationKey, Result] = {}
        for result in sorted(filter(_is_usable, self._results), key=_get_priority):
            self._used.setdefault(get_activation_key(result), result)

    @property
    def spaces(self) -> dict[ActivationKey, str]:
        """The space of the basins that the page uses, for each array that has any."""
        return {key: result.parameters["space"] for key, result in self._used.items()}

    def describe_unused(self, keys: Collection[ActivationKey]) -> list[str]:
        """Return a note on the other current basins of `keys`, if there are any."""
        titles = [
            format_entry_title(result, None)
            for result in self._results
            if (key := get_activation_key(result)) in keys
            and result is not self._used.get(key)
            and not _has_defaults(result)
        ]
        if not titles:
            return []
        return [f"The summary and the map do not use these basins, which are under Basins: {'; '.join(titles)}."]


def _is_current(result: Result) -> bool:
    with suppress(InputError, KeyError, TypeError, ValueError):  # its parameters select no dataset of this store
        options = read_current_options(load_result_dataset(result))
        clustering = asdict(options.build_clustering())
        return options != CURRENT and has_parameters(result, get_activation_key(result), **clustering)
    return False


def _is_usable(result: Result) -> bool:
    is_restricted = any(map(result.parameters.get, ("where", "sae", "keep_outliers")))
    return not is_restricted and result.parameters["space"] in ("raw", *TRANSFORMED_SPACES)


def _has_defaults(result: Result) -> bool:
    defaults = asdict(ClusteringConfig())
    return _is_usable(result) and has_parameters(result, get_activation_key(result), space="raw", **defaults)


def _get_priority(result: Result) -> tuple[bool, bool, str]:
    return _has_defaults(result), result.parameters["space"] != "raw", result.parameters["space"]
