"""Results that can be computed again, each with its origin. A read-only store's are in the user's cache directory."""

from collections.abc import Callable, Sequence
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
        return [*context.get_cache_key(), *map(_get_dependency_key, depends_on)]

    def compute_result() -> Result:
        result = context.compute_result(compute)
        return replace(result, summary=to_jsonable(result.summary), parameters=parameters)

    if cache := context.cache:
        origin = cache.create_origin(method, parameters, context.activation_keys)
        if (result := cache.read_result(origin, build_key())) is None:
            result = compute_result()  # it may load a model, which changes the key
            result = cache.write_result(origin, build_key(), result)
    else:
        result = compute_result()
    context.finalize_result(result)
    return result


def _get_dependency_key(value: object) -> object:
    return compute_checksum(value) if isinstance(value, np.ndarray) else getattr(value, "cache_key", value)


class ResultCache:
    def __init__(self, store: ArrayReader, catalog: CatalogReader) -> None:
        self._store, self._catalog = store, catalog
        self._store_files = store.container.files
        self._cache_files = DirectoryBackend(get_cache_directory() / "results" / store.manifest_checksum)

    def create_origin(self, method: Method, parameters: dict[str, Any], keys: Sequence[ActivationKey]) -> Origin:
        # Analyses read the column `group` without naming it in their parameters.
        origin = self._catalog.create_origin(method.name, parameters, keys, implicit_columns=["group"])
        return origin.model_copy(update={"version": method.version})

    def read_result(self, origin: Origin, key: list[Any]) -> Result | None:
        """Return None if the result is absent or corrupt."""
        cache_key = _build_cache_key(origin, key)
        for files in self._cache_files, self._store_files:
            with suppress(DamagedStoreError):
                if (file := ResultFile(files, cache_key)).document:
                    return file.read_result()
        return None

    def write_result(self, origin: Origin, key: list[Any], result: Result) -> Result:
        """Return `result` as `read_result` will return it, even if it cannot be cached."""
        cache_key = _build_cache_key(origin, key)
        return write_result_file(self._get_target_files(), cache_key, origin, result, is_optional=True)

    def save_findings(self, method: Method, result: Result) -> None:
        """Replace the table of a study's previous run."""
        origin = self.create_origin(method, result.parameters, self._store.manifest.activation_keys)
        write_result_file(self._get_target_files(), f"findings-{method.name}", origin, result)

    def list_files(self) -> list[ResultFile]:
        """The file of each result, sorted by key. Of several for one key, the one that a lookup reads first."""
        files = sorted(self.list_all_files(), key=lambda file: (file.key, not file.is_legacy))
        return list({file.key: file for file in files}.values())

    def list_all_files(self) -> list[ResultFile]:
        return [*list_result_files(self._store_files), *list_result_files(self._cache_files)]

    def list_current_results(self) -> list[Result]:
        """Return the results that are neither corrupt nor outdated."""
        results = []
        for file in self.list_files():
            with suppress(DamagedStoreError):
                if explain_outdated_result(file, self._catalog) is None:
                    results.append(replace(file.read_result(), source=self._store))
        return results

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
                if explain_outdated_result(file, catalog) is None:
                    file.copy_to(target)
                    keys.append(file.key)
        return keys

    def _get_target_files(self) -> DirectoryBackend:
        files = self._store_files
        return files if self._store.is_writable and isinstance(files, DirectoryBackend) else self._cache_files


def explain_outdated_result(file: ResultFile, catalog: CatalogReader) -> str | None:
    """None if the result is current, and otherwise the reason."""
    if file.is_legacy or not _has_current_version(origin := file.read_origin()):
        return "it was computed by another version of that method, so run it again"
    return catalog.explain_outdated(origin)


def _has_current_version(origin: Origin) -> bool:
    if origin.release == __version__:  # avoids the lookup, which imports every method
        return True
    return (method := get_method(origin.method)) is not None and method.version == origin.version


def _build_cache_key(origin: Origin, key: list[Any]) -> str:
    inputs: dict[str, Any] = {"prompts": origin.prompts, "sites": origin.vectors}
    if columns := {name: checksum for name, checksum in origin.columns.items() if checksum}:
        inputs["annotations"] = columns
    if origin.codes:
        inputs["codes"] = origin.codes
    return f"{origin.method}-{compute_checksum(to_jsonable([[origin.version, *key], origin.parameters, inputs]))[:32]}"
