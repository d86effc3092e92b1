"""Results that can be computed again, each with its origin. A read-only store's are in the user's cache directory."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from basinscope import __version__
from basinscope.core.directories import get_cache_directory
from basinscope.core.errors import DamagedStoreError
from basinscope.core.methods import Method, get_method
from basinscope.core.result import Result, to_jsonable
from basinscope.store.array_reader import ArrayReader
from basinscope.store.backends.files import DirectoryBackend, FileBackend
from basinscope.store.catalog.items import Origin
from basinscope.store.catalog.reading import CatalogReader
from basinscope.store.result_files import ResultFile, list_result_files, write_result_file
from basinscope.store.schema.checksums import compute_checksum
from basinscope.store.schema.manifest import ActivationKey


@dataclass
class ResultContext:
    """The data that a result is computed from. Subclasses add what all results of a dataset or a model share."""

    cache: ResultCache | None
    """None disables caching."""
    activation_keys: Sequence[ActivationKey]
    """The result is invalid if one of these arrays changes. An archive that contains one includes the result."""

    def merge_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return parameters

    def get_cache_key(self) -> list[Any]:
        """Called before the lookup, and again after a computation, which may have loaded a model."""
        return []

    def compute_result(self, compute: Callable[[], Result]) -> Result:
        """Called on a cache miss. The return value is cached."""
        return compute()

    def finalize_result(self, result: Result) -> None:
        """Called on a cache hit and on a miss. Its changes to `result` are not cached."""


def get_or_compute_result(
    method: Method,
    context: ResultContext,
    parameters: dict[str, Any],
    compute: Callable[[], Result],
    *,
    depends_on: Sequence[object] = (),
) -> Result:
    """Return the cached result, or else compute and cache it.

    `parameters` are recorded in the result, and reproduce it. `depends_on` holds every other input: upstream results
    or other objects with a `cache_key`, arrays, and JSON values.
    """
    parameters = to_jsonable(context.merge_parameters(parameters))

    def build_key() -> list[Any]:
        return [method.version, *context.get_cache_key(), *map(_get_dependency_key, depends_on)]

    cache, activation_keys = context.cache, context.activation_keys
    result = cache.read_result(method.name, build_key(), parameters, activation_keys) if cache else None
    if result is None:
        result = context.compute_result(compute)
        result = replace(result, summary=to_jsonable(result.summary), parameters=parameters)
        if cache:
            result = cache.write_result(method.name, build_key(), result, activation_keys)
    context.finalize_result(result)
    return result


def _get_dependency_key(value: object) -> object:
    return compute_checksum(value) if isinstance(value, np.ndarray) else getattr(value, "cache_key", value)


class ResultCache:
    def __init__(self, store: ArrayReader, catalog: CatalogReader) -> None:
        self._store, self._catalog = store, catalog
        self._store_files = store.container.files
        self._cache_files = DirectoryBackend(get_cache_directory() / "results" / store.manifest_checksum)

    def read_result(
        self, method_name: str, key: object, parameters: dict[str, Any], activation_keys: Sequence[ActivationKey]
    ) -> Result | None:
        """Return None if the result is absent or corrupt."""
        cache_key = _build_cache_key(method_name, key, self._create_origin(method_name, parameters, activation_keys))
        for is_legacy in False, True:
            for files in self._cache_files, self._store_files:
                with suppress(DamagedStoreError):
                    if (file := ResultFile(files, cache_key, is_legacy)).document:
                        return file.read_result()
        return None

    def write_result(
        self, method_name: str, key: object, result: Result, activation_keys: Sequence[ActivationKey]
    ) -> Result:
        """Return `result` as `read_result` will return it."""
        origin = self._create_origin(result.method, result.parameters, activation_keys)
        cache_key = _build_cache_key(method_name, key, origin)
        # The result is valid even if it cannot be cached.
        return write_result_file(self._get_target_files(), cache_key, origin, result, is_optional=True)

    def save_findings(self, result: Result) -> None:
        """Replace the table of a study's previous run."""
        origin = self._create_origin(result.method, result.parameters, self._store.manifest.activation_keys)
        write_result_file(self._get_target_files(), f"findings-{result.method}", origin, result)

    def list_files(self) -> list[ResultFile]:
        """The file of each result, sorted by key. Of several for one key, the one that a lookup reads first."""
        files = sorted(self.list_all_files(), key=lambda file: (file.key, not file.is_legacy))
        return list({file.key: file for file in files}.values())

    def list_all_files(self) -> list[ResultFile]:
        return [*list_result_files(self._store_files), *list_result_files(self._cache_files)]

    def read_origin(self, file: ResultFile) -> Origin:
        directions = self._catalog.list_direction_names() if file.is_legacy else ()
        return file.read_origin(self._store.manifest.columns, directions)

    def list_current_results(self) -> list[Result]:
        """Return the valid results whose inputs are unchanged, except those that this release has recomputed."""
        results = []
        for file in self.list_files():
            with suppress(DamagedStoreError):
                if self._catalog.explain_outdated(origin := self.read_origin(file)) is None:
                    results.append(result := replace(file.read_result(), source=self._store, release=origin.release))
                    if origin.release != __version__:
                        result.summary["saved_by"] = "an earlier release, so its command may now give more"
        return [result for result in results if not _is_superseded(result, results)]

    def is_deletable(self, file: ResultFile) -> bool:
        return file.files is self._cache_files or self._store.is_writable

    def delete_results(self, keys: Sequence[str]) -> None:
        for file in self.list_all_files():
            if file.key in keys and self.is_deletable(file):
                file.delete()

    def copy_results(self, target: FileBackend, catalog: CatalogReader) -> list[str]:
        """Copy the results that are current by the `catalog` of `target`, and return their keys."""
        keys = []
        for file in self.list_files():
            with suppress(DamagedStoreError):  # it can be computed again
                # A result for other prompts would be outdated there, and could disclose the excluded ones.
                if catalog.explain_outdated(self.read_origin(file)) is None:
                    file.copy_to(target)
                    keys.append(file.key)
        return keys

    def _create_origin(self, method_name: str, parameters: dict[str, Any], keys: Sequence[ActivationKey]) -> Origin:
        # Analyses read the column `group` without naming it in their parameters.
        return self._catalog.create_origin(method_name, parameters, keys, implicit_columns=["group"])

    def _get_target_files(self) -> DirectoryBackend:
        files = self._store_files
        return files if self._store.is_writable and isinstance(files, DirectoryBackend) else self._cache_files


def explain_fault(method_name: str, release: str | None) -> str | None:
    """The reason why a result is outdated although its inputs are unchanged, or None."""
    method = None if release == __version__ else get_method(method_name)  # the lookup imports every method
    if method and release in method.faulty_releases:
        return "computed by a release with a fault in that method, so run it again"
    return None


def _build_cache_key(method_name: str, key: object, origin: Origin) -> str:
    """The same in all formats, so that results of earlier releases are found."""
    inputs: dict[str, Any] = {"prompts": origin.prompts, "sites": origin.vectors}
    if columns := {name: checksum for name, checksum in origin.columns.items() if checksum}:
        inputs["annotations"] = columns
    return f"{method_name}-{compute_checksum(to_jsonable([key, origin.parameters, inputs]))[:32]}"


def _is_superseded(result: Result, others: Iterable[Result]) -> bool:
    """Whether `result` is from an earlier release, and this release has one with all of its parameters."""
    parameters = {key: value for key, value in result.parameters.items() if value is not None}
    return "saved_by" in result.summary and any(
        "saved_by" not in other.summary
        and other.method == result.method
        and parameters.items() <= other.parameters.items()
        for other in others
    )
