"""Cached results and saved directions: documents in `results/` that record the checksums of their inputs."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from basinscope import __version__
from basinscope.core.directories import get_cache_directory
from basinscope.core.errors import DamagedStoreError, InputError, format_choices
from basinscope.core.layers import Layer, Site, get_hook_name
from basinscope.core.methods import Method
from basinscope.core.result import Result, to_jsonable
from basinscope.core.store_paths import is_store_file
from basinscope.store.backends.files import DirectoryBackend, FileBackend
from basinscope.store.documents import read_document, write_document
from basinscope.store.schema.checksums import compute_checksum
from basinscope.store.schema.manifest import ActivationKey
from basinscope.store.user_data import USER_DATA_PREFIXES, UserData

if TYPE_CHECKING:
    from basinscope.store.reader import StoreReader

_FILE_NAME = re.compile(r"[a-z]+-[A-Za-z0-9_.-]+\.json")
_DIRECTION_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")


def get_direction_file_name(name: str) -> str:
    if not _DIRECTION_NAME.fullmatch(name):
        raise InputError(f"{name!r} cannot name a direction. Use up to 100 letters, digits, dots, - and _.")
    return f"direction-{name}.json"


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
    """The documents in a store's `results/`. Those of a read-only store are in the user's cache or data directory."""

    def __init__(self, store: StoreReader) -> None:
        self._store = store
        self._store_files = store.container.files
        manifest_checksum = compute_checksum(store.manifest.model_dump())
        self._cache_files = DirectoryBackend(get_cache_directory() / "results" / manifest_checksum)
        self._user_data = UserData(store, self._cache_files)

    def read_result(
        self, method_name: str, key: object, parameters: dict[str, Any], activation_keys: Sequence[ActivationKey]
    ) -> Result | None:
        """Return None if the result is absent or corrupt."""
        inputs = self._describe_inputs(activation_keys, method_name, parameters)
        cache_key = _build_cache_key(method_name, key, parameters, inputs)
        for files in self._cache_files, self._store_files:
            with suppress(DamagedStoreError, KeyError, TypeError, ValueError):
                if (document := read_document(files, f"{cache_key}.json")) and document["inputs"] == inputs:
                    return _to_result(document, cache_key)
        return None

    def write_result(
        self, method_name: str, key: object, result: Result, activation_keys: Sequence[ActivationKey]
    ) -> Result:
        """Return `result` as `read_result` will return it."""
        document = self._to_document(result, activation_keys)
        cache_key = _build_cache_key(method_name, key, result.parameters, document["inputs"])
        with suppress(OSError):  # the result is valid even if it cannot be cached
            self._write_document(f"{cache_key}.json", document)
        return _to_result(document, cache_key)

    def save_findings(self, result: Result) -> None:
        """Replace the table of a study's previous run."""
        document = self._to_document(result, self._store.manifest.activation_keys)
        self._write_document(f"findings-{result.method}.json", document)

    def list_current_results(self) -> list[Result]:
        """Return the valid results whose inputs are unchanged, except those that this release has recomputed."""
        results = {}
        for files, name in self.list_files():
            with suppress(AttributeError, DamagedStoreError, KeyError, TypeError, ValueError):
                document = None if name.startswith(USER_DATA_PREFIXES) else read_document(files, name)
                if document and self.is_current(document):
                    result, release = _to_result(document, name.removesuffix(".json")), document.get("release", "0.1.0")
                    results[name] = replace(result, source=self._store, release=release)
                    if release != __version__:
                        results[name].summary["saved_by"] = "an earlier release, so its command may now give more"
        return [result for result in results.values() if not _is_superseded(result, results.values())]

    def save_direction(
        self,
        name: str,
        vectors: dict[Layer, np.ndarray],
        parameters: dict[str, Any],
        sources: Sequence[ActivationKey],
        *,
        site: Site = "resid",
        overwrite: bool = False,
    ) -> list[str]:
        """Save a direction, and return notes for the user. Another definition under `name` needs `overwrite`.

        `sources` are the arrays that it was computed from. An imported one has none, and records the model.
        """
        arrays = {get_hook_name(layer, site): vector for layer, vector in vectors.items()}
        document = self._to_document(Result("direction", pd.DataFrame(), {}, parameters, arrays), sources)
        if not sources:
            document["model"] = self._describe_model()
        with suppress(DamagedStoreError):  # a corrupt file can be replaced
            existing = self.read_direction(name)
            if existing and not overwrite and _get_definition(existing) != _get_definition(document):
                raise InputError(
                    f"The store has another direction named {name!r}. Choose another --name, or pass --overwrite."
                )
        if (path := self._user_data.write(get_direction_file_name(name), document)) is None:
            return []
        return [f"{self._store.name} is read-only, so direction {name!r} was saved in {path}. pack includes it."]

    def record_model_in_directions(self) -> None:
        """Add the model to imported directions that lack it, so that they are not applied to a replacement's model."""
        for name in self.list_direction_names():
            with suppress(DamagedStoreError, KeyError, TypeError):
                document = read_document(self._store_files, file_name := get_direction_file_name(name))
                if document and not document["inputs"]["sites"] and "model" not in document:
                    write_document(self._store_files, file_name, {**document, "model": self._describe_model()})

    def get_direction(self, name: str) -> dict[str, Any]:
        document = self.read_direction(name)
        if document is None:
            saved_names = f"Saved: {format_choices(names)}. " if (names := self.list_direction_names()) else ""
            raise InputError(f"The store has no direction {name!r}. {saved_names}Create one with analyze direction.")
        if not self.is_current(document):
            raise InputError(_explain_outdated_direction(name, document))
        return document

    def describe_outdated_direction(self, name: str) -> list[str]:
        """Return a note if the direction exists and is not current."""
        if (document := self.read_direction(name)) is None or self.is_current(document):
            return []
        return [_explain_outdated_direction(name, document)]

    def read_direction(self, name: str) -> dict[str, Any] | None:
        """The direction's document, whether or not it is current."""
        return self._user_data.read(get_direction_file_name(name))

    def list_direction_names(self) -> list[str]:
        file_names = (name for name in self._list_user_files() if name.startswith("direction-"))
        names = (name.removeprefix("direction-").removesuffix(".json") for name in file_names)
        return sorted(filter(_DIRECTION_NAME.fullmatch, names))

    def save_settings(self, name: str, settings: dict[str, Any], key: ActivationKey) -> None:
        """Replace the settings stored as `name`. They remain valid after an append to `key`."""
        document = self._to_document(Result("settings", pd.DataFrame(), {}, settings), [key])
        self._user_data.write(f"settings-{name}.json", document)

    def read_settings(self, name: str) -> dict[str, Any] | None:
        document = self._user_data.read(f"settings-{name}.json")
        return document and document["parameters"]

    def read_documents(self, *, stored_only: bool = False) -> Iterator[tuple[str, dict[str, Any]]]:
        """Every valid result, direction and settings record with its file name, whether or not it is current.

        `stored_only` omits those in the user's cache and data directories.
        """
        for files, name in self.list_files():
            is_included = files is self._store_files if stored_only else not name.startswith(USER_DATA_PREFIXES)
            with suppress(DamagedStoreError):
                if is_included and (document := read_document(files, name)):
                    yield name, document
        for name in [] if stored_only else self._list_user_files():
            with suppress(DamagedStoreError):
                if document := self._user_data.read(name):
                    yield name, document

    def _list_user_files(self) -> list[str]:
        return sorted(filter(_FILE_NAME.fullmatch, self._user_data.list_file_names()))

    def list_files(self) -> Iterator[tuple[FileBackend, str]]:
        for files in self._store_files, self._cache_files:
            yield from ((files, name) for name in files.list_names("results") if _is_document(files, name))

    def is_current(self, document: dict[str, Any]) -> bool:
        """Whether the prompts, and those input arrays that this store contains, have the recorded checksums."""
        checksums = document["inputs"]["sites"]
        if not checksums:
            return document["method"] == "direction" and self._matches_model(document.get("model") or {})
        keys = [key for key in self._store.manifest.activation_keys if key.path in checksums]
        if not keys or document["method"] == "settings":
            return bool(keys)
        expected = {**document["inputs"], "sites": {key.path: checksums[key.path] for key in keys}}
        return self._describe_inputs(keys, document["method"], document["parameters"]) == expected

    def _describe_model(self) -> dict[str, Any]:
        return {"fingerprint": self._store.provenance.get("fingerprint"), "width": self._store.width}

    def _matches_model(self, model: dict[str, Any]) -> bool:
        """A value that is unknown on either side, such as the fingerprint of imported vectors, matches."""
        return all(value is None or model.get(key) in (None, value) for key, value in self._describe_model().items())

    def _describe_inputs(self, keys: Sequence[ActivationKey], method_name: str, parameters: object) -> dict[str, Any]:
        """Return the checksums of the prompts, of the arrays `keys`, and of the annotations that the result reads."""
        columns = {path: digest for path, digest in self._store.manifest.table_checksums.items() if "prompts/" in path}
        inputs = {
            "prompts": compute_checksum(columns),
            "sites": {key.path: self._store.get_array_checksum(key) for key in keys},
        }
        # Analyses read the column `group` without naming it in their parameters.
        implicit_columns = () if method_name == "direction" else ["group"]
        if checksums := self._store.annotations.compute_checksums(parameters, implicit_columns):
            inputs["annotations"] = checksums
        return inputs

    def _to_document(self, result: Result, keys: Sequence[ActivationKey]) -> dict[str, Any]:
        document = {
            "method": result.method,
            "release": __version__,
            "parameters": result.parameters,
            "inputs": self._describe_inputs(keys, result.method, result.parameters),
            "summary": result.summary,
            "rows": {name: result.rows[name].tolist() for name in result.rows},
            "float_columns": list(result.rows.select_dtypes("float")),
            "arrays": result.arrays,
        }
        return to_jsonable(document)

    def _write_document(self, name: str, document: dict[str, Any]) -> None:
        try:
            write_document(self._store_files, name, document)
            self._cache_files.get_path(f"results/{name}").unlink(missing_ok=True)
        except OSError:
            write_document(self._cache_files, name, document)


def _build_cache_key(method_name: str, key: object, parameters: dict[str, Any], inputs: dict[str, Any]) -> str:
    return f"{method_name}-{compute_checksum(to_jsonable([key, parameters, inputs]))[:32]}"


def _is_superseded(result: Result, others: Iterable[Result]) -> bool:
    """Whether `result` is from an earlier release, and this release has one with all of its parameters."""
    parameters = {key: value for key, value in result.parameters.items() if value is not None}
    return "saved_by" in result.summary and any(
        "saved_by" not in other.summary
        and other.method == result.method
        and parameters.items() <= other.parameters.items()
        for other in others
    )


def _is_document(files: FileBackend, name: str) -> bool:
    """False for a user's own file in `results/`, which must not be reported as a corrupt result."""
    if not _FILE_NAME.fullmatch(name):
        return False
    with suppress(DamagedStoreError):
        return is_store_file(PurePath("results", name)) or read_document(files, name) is not None
    return False


def _get_definition(document: dict[str, Any]) -> object:
    """A direction's identity: its parameters and token choice, or its vectors if it was imported."""
    if not (array_paths := document["inputs"]["sites"]):
        return document["arrays"]
    parameters = {
        key: sorted(value) if isinstance(value, list) else value
        for key, value in document["parameters"].items()
        if value
    }
    return parameters, {path.split("/")[1] for path in array_paths}


def _explain_outdated_direction(name: str, document: dict[str, Any]) -> str:
    if document["inputs"]["sites"]:
        return f"Direction {name!r} dates from before the store changed. Run analyze direction or analyze probe again."
    return (
        f"Direction {name!r} was imported for the model that the store had before --overwrite. "
        "direction export still writes it to a file."
    )


def _to_result(document: dict[str, Any], cache_key: str) -> Result:
    rows = pd.DataFrame(document["rows"]).astype(dict.fromkeys(document["float_columns"], float))
    arrays = {name: np.array(values) for name, values in document["arrays"].items()}
    summary, parameters = dict(document["summary"]), dict(document["parameters"])
    return Result(str(document["method"]), rows, summary, parameters, arrays, cache_key=cache_key)
