"""`results`: list and delete a store's saved items and cached results."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import DamagedStoreError, InputError, format_choices
from basinscope.core.result import Result
from basinscope.store.catalog.items import ItemKey, Origin
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.reader import StoreReader
from basinscope.store.result_cache import explain_outdated_result
from basinscope.store.result_files import ResultFile

_COLUMNS = ["name", "kind", "method", "status", "reason", "origin", "parameters"]
_HASH_LENGTH = 32
_SHORT_HASH_LENGTH = 8


@dataclass
class _Entry:
    key: ItemKey | str
    """Of an item, or of a cached result."""
    is_deletable: bool
    name: str
    kind: str
    method: str
    status: str = "corrupt"
    reason: str = ""
    origin: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)

    def describe_origin(self, origin: Origin, reason: str | None) -> None:
        self.status, self.reason, self.origin = "outdated" if reason else "current", reason or "", origin.describe()
        self.parameters = {key: value for key, value in origin.parameters.items() if value not in (None, [])}


@document_parameters
def results(store: StoreLike, *, delete: str | Sequence[str] | None = None) -> Result:
    """List a store's added columns, directions, probes, current basins and cached results, or delete some.

    Parameters
    ----------
    delete
        One name or a list: a `name` from the listing, or a `method` to delete all of its cached results.
        Write `"KIND:NAME"`, such as `"direction:doubt"`, if a name is ambiguous. Either all are deleted, or none.

    Returns
    -------
    Result
        One row for each entry that remains, with the columns `name`, `kind` (`column`, `direction`, `probe`, `basins`
        or `result`), `method`, `status` (`current`, `outdated` or `corrupt`), `reason` (why it is outdated), `origin`
        (the vectors that it came from) and `parameters`.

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
        _delete_entries(opened, deleted)
        entries, summary["deleted"] = _list_entries(opened), [entry.name for entry in deleted]
    return Result("results", pd.DataFrame(list(map(vars, entries)), columns=_COLUMNS), summary)


def _list_entries(store: StoreReader) -> list[_Entry]:
    items = [_describe_item(store, key) for key in store.catalog.list_keys()]
    return items + [_describe_result(store, file) for file in store.results.list_files()]


def _describe_item(store: StoreReader, key: ItemKey) -> _Entry:
    catalog, (namespace, name) = store.catalog, key
    name = f"current-basins-{name[:_SHORT_HASH_LENGTH]}" if namespace == "basins" else name
    entry = _Entry(key, catalog.is_deletable(key), name, namespace, namespace)
    with suppress(DamagedStoreError):
        item = catalog.verify_item(key)
        entry.describe_origin(item.origin, catalog.explain_outdated(item))
        entry.kind, entry.method = item.kind, item.origin.method if item.kind == "column" else item.kind
        entry.origin += ", corrected with annotate" if item.is_edited else ""
    return entry


def _describe_result(store: StoreReader, file: ResultFile) -> _Entry:
    method, _, digest = file.key.rpartition("-")
    name = f"{method}-{digest[:_SHORT_HASH_LENGTH] if len(digest) == _HASH_LENGTH else digest}"
    entry = _Entry(file.key, store.results.is_deletable(file), name, "result", method)
    with suppress(DamagedStoreError):
        file.read_parts()
        origin = Origin(method=method) if file.is_legacy else file.read_origin()
        entry.describe_origin(origin, explain_outdated_result(file, store.catalog))
        entry.origin, entry.method = "" if file.is_legacy else entry.origin, origin.method
    return entry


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


def _delete_entries(store: StoreReader, entries: Sequence[_Entry]) -> None:
    for entry in entries:
        if not entry.is_deletable:
            raise InputError(
                f"{store.name} is read-only, so its {entry.kind} {entry.name!r} cannot be deleted. Nothing was deleted."
            )
    store.catalog.delete_items([entry.key for entry in entries if isinstance(entry.key, tuple)])
    store.results.delete_results([entry.key for entry in entries if isinstance(entry.key, str)])
