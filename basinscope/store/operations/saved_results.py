"""`results`: list and delete a store's cached results, directions and added columns."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import pandas as pd

from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import DamagedStoreError, InputError, format_choices
from basinscope.core.result import Result
from basinscope.store.annotations import ANNOTATIONS_FILE
from basinscope.store.backends.files import DirectoryBackend
from basinscope.store.documents import read_document
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.reader import StoreReader
from basinscope.store.result_cache import get_direction_file_name
from basinscope.store.user_data import USER_DATA_PREFIXES, UserData

_COLUMNS = ["name", "kind", "method", "status", "parameters"]
_HASH_LENGTH = 32
_SHORT_HASH_LENGTH = 8


@dataclass
class _Entry:
    name: str
    kind: str
    """`result`, `direction` or `column`."""
    method: str
    status: str
    """`current`, `outdated` or `corrupt`."""
    parameters: dict[str, Any] = field(default_factory=dict)
    file_name: str = ANNOTATIONS_FILE


@document_parameters
def results(store: StoreLike, *, delete: str | Sequence[str] | None = None) -> Result:
    """List a store's cached results, directions and added columns, or delete some.

    Parameters
    ----------
    delete
        One name or a list: a `name` from the listing, or a `method` to delete all of its cached results.
        Write `"direction:NAME"`, `"column:NAME"` or `"result:NAME"` if a name is ambiguous.

    Returns
    -------
    Result
        One row for each entry that remains, with the columns `name`, `kind` (`result`, `direction` or `column`),
        `method`, `status` (`current`, `outdated` or `corrupt`) and `parameters`.

    Examples
    --------
    >>> basinscope.results("run.zarr", delete="direction:doubt").rows
    """
    opened = open_store(store, allow_partial=True)
    entries, summary = _list_entries(opened), dict[str, Any](store=opened.name)
    if delete:
        names = [delete] if isinstance(delete, str) else delete
        matches = [entry for name in names for entry in _find_entries(entries, name)]
        deleted = [entry for entry in entries if entry in matches]
        for entry in deleted:
            _delete_entry(opened, entry)
        entries, summary["deleted"] = _list_entries(opened), [entry.name for entry in deleted]
    return Result("results", pd.DataFrame(list(map(asdict, entries)), columns=_COLUMNS), summary)


def _list_entries(store: StoreReader) -> list[_Entry]:
    annotations, cache = store.annotations, store.results
    entries = [
        _Entry(name, "column", column.method, "current" if annotations.count_matched(name) else "outdated")
        for name, column in annotations.load().items()
    ]
    for name in cache.list_direction_names():
        entries.append(entry := _Entry(name, "direction", "direction", "corrupt", {}, get_direction_file_name(name)))
        with suppress(AttributeError, DamagedStoreError, KeyError, TypeError):
            _describe_document(store, entry, cache.read_direction(name))
    backends = {file_name: backend for backend, file_name in cache.list_files()}
    for file_name, backend in sorted(backends.items()):
        if not file_name.startswith(USER_DATA_PREFIXES):
            method, _, key = file_name.removesuffix(".json").rpartition("-")
            name = f"{method}-{key[:_SHORT_HASH_LENGTH] if len(key) == _HASH_LENGTH else key}"
            entries.append(entry := _Entry(name, "result", method, "corrupt", {}, file_name))
            with suppress(AttributeError, DamagedStoreError, KeyError, TypeError):
                _describe_document(store, entry, read_document(backend, file_name))
    return entries


def _describe_document(store: StoreReader, entry: _Entry, document: Any) -> None:
    entry.method = str(document["method"])
    entry.parameters = {key: value for key, value in document["parameters"].items() if value not in (None, [])}
    entry.status = "current" if store.results.is_current(document) else "outdated"


def _find_entries(entries: Sequence[_Entry], name: str) -> list[_Entry]:
    def list_aliases(entry: _Entry) -> list[str]:
        names = [entry.name, entry.method] if entry.kind == "result" else [entry.name]
        return [*names, *(f"{entry.kind}:{alias}" for alias in names)]

    matches = [entry for entry in entries if name in list_aliases(entry)]
    if not matches:
        saved = format_choices(entry.name for entry in entries) or "nothing"
        raise InputError(f"The store has no result, direction or added column {name!r}. It has {saved}.")
    if len(kinds := sorted({entry.kind for entry in matches})) > 1:
        raise InputError(f"{name!r} is ambiguous. Write one of {format_choices(f'{kind}:{name}' for kind in kinds)}.")
    return matches


def _delete_entry(store: StoreReader, entry: _Entry) -> None:
    if entry.kind == "column":
        store.annotations.delete(entry.name)
        return
    user_data = UserData(store)
    is_deleted = user_data.delete_external(entry.file_name)
    for backend, file_name in list(store.results.list_files()):
        # An HDF5 store's unpacked copy holds the user's cached results, but only copies of its directions.
        is_copy = entry.kind == "direction" and backend is store.container.files and not user_data.is_directory_store
        if file_name == entry.file_name and isinstance(backend, DirectoryBackend) and not is_copy:
            backend.get_path(f"results/{file_name}").unlink()
            is_deleted = True
    if not is_deleted:
        raise InputError(f"{store.name} is read-only, so its {entry.kind} {entry.name!r} cannot be deleted.")
