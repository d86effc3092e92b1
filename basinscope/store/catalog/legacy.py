"""Reads the saved items of formats 1 to 3, which have a JSON file for all columns, and one for each other item."""

import json
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from basinscope.core import limits
from basinscope.core.directories import get_data_directory
from basinscope.core.errors import DamagedStoreError, summarize_error
from basinscope.store.array_reader import ArrayReader
from basinscope.store.backends.documents import read_document
from basinscope.store.backends.files import FileBackend
from basinscope.store.backends.payloads import encode_payload
from basinscope.store.catalog.items import (
    ANNOTATE_METHOD,
    DIRECTION_NAME,
    IMPORT_METHOD,
    RESERVED_COLUMNS,
    EncodedItem,
    ItemKey,
    Namespace,
    Origin,
    SavedItem,
)
from basinscope.store.catalog.options import list_read_columns
from basinscope.store.schema.checksums import compute_checksum

COLUMNS_FILE = "annotation-columns.json"
_PREFIXES = {"direction": "direction-", "basins": "settings-"}
ITEM_FILE = re.compile(rf"{re.escape(COLUMNS_FILE)}|(direction|settings)-{DIRECTION_NAME.pattern}\.json")


class _Column(BaseModel):
    method: str
    values: list[str | None]


class _Columns(BaseModel):
    rows: list[str] = []
    columns: dict[str, _Column] = Field(default={}, max_length=limits.MAX_COLUMNS)


class LegacyLayer:
    def __init__(self, store: ArrayReader, files: FileBackend, directory_name: str) -> None:
        self._store, self._files, self._directory_name = store, files, directory_name
        self._documents: dict[ItemKey, dict[str, Any] | None] = {}

    def list_names(self, namespace: Namespace) -> list[str]:
        if namespace == "column":
            return list(self._columns.columns)
        prefix = _PREFIXES[namespace]
        file_names = (name for name in self._file_names if name.startswith(prefix) and ITEM_FILE.fullmatch(name))
        return [name.removeprefix(prefix).removesuffix(".json") for name in file_names]

    def find_item(self, key: ItemKey) -> SavedItem | None:
        namespace, name = key
        if namespace == "column":
            if (column := self._columns.columns.get(name)) is None:
                return None
            settings = {"has_labels": column.method != ANNOTATE_METHOD}
            return SavedItem(kind="column", name=name, origin=Origin(method=column.method), settings=settings)
        if (document := self._read_document(key)) is None:
            return None
        try:
            return self._convert_document(key, document)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise DamagedStoreError(f"results/{get_file_name(key)} is corrupt") from error

    def read_data(self, item: SavedItem) -> tuple[dict[str, np.ndarray], Any]:
        if item.kind == "column":
            rows, values = self._columns.rows, self._columns.columns[item.name].values
            if None in values:
                rows = [row for row, value in zip(rows, values, strict=True) if value is not None]
                values = [value for value in values if value is not None]
            return {}, {"rows": rows, "values": values, "replaced": None}
        try:
            arrays = (self._read_document(item.key) or {})["arrays"]
            return {name: np.array(values, np.float64) for name, values in arrays.items()}, None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DamagedStoreError(f"results/{get_file_name(item.key)} is corrupt") from error

    def encode_item(self, item: SavedItem) -> EncodedItem:
        return EncodedItem.create(item, {} if item.kind == "basins" else encode_payload(*self.read_data(item)), {})

    @cached_property
    def _file_names(self) -> list[str]:
        return self._files.list_names("results")

    @cached_property
    def _columns(self) -> _Columns:
        try:
            document = _Columns.model_validate(read_document(self._files, COLUMNS_FILE) or {})
            for name, column in document.columns.items():
                if name in RESERVED_COLUMNS or len(column.values) != len(document.rows):
                    raise ValueError(f"column {name[:100]!r} is invalid")
        except (DamagedStoreError, ValueError) as error:
            raise DamagedStoreError(
                f"Cannot read the annotations in {self._directory_name} ({summarize_error(error)}). "
                f"Restore that file, or delete results/{COLUMNS_FILE} and run annotate again."
            ) from error
        return document

    def _read_document(self, key: ItemKey) -> dict[str, Any] | None:
        """A server may allow no listing, so a document is read by name."""
        if key not in self._documents:
            document = read_document(self._files, file_name := get_file_name(key))
            if document and "replaces" in document:  # the user's document applies until the store's own changes
                with suppress(DamagedStoreError):
                    stored = read_document(self._store.container.files, file_name)
                    document = None if stored and compute_checksum(stored) != document["replaces"] else document
            self._documents[key] = document
        return self._documents[key]

    def _convert_document(self, key: ItemKey, document: dict[str, Any]) -> SavedItem:
        (namespace, name), paths = key, document["inputs"]["sites"]
        if not paths:
            origin = Origin(method=IMPORT_METHOD, parameters=document["parameters"], model=document.get("model") or {})
            return SavedItem(kind="direction", name=name, origin=origin)
        choices = (key.tokens for key in self._store.manifest.activation_keys if key.path in paths)
        tokens = {"tokens": next(choices, next(iter(paths)).split("/")[1])}
        if namespace == "basins":
            origin = Origin(method="basins", parameters=tokens, vectors=paths)
            return SavedItem(kind="basins", name=name, origin=origin, settings=document["parameters"])
        groups, inputs = document["parameters"] | tokens, document["inputs"]
        columns = dict.fromkeys(list_read_columns(groups, self._store.manifest.columns))
        origin = Origin(
            method="probe" if groups.get("is_probe") else "scores",
            parameters=groups,
            vectors=paths,
            prompts=inputs["prompts"],
            columns=columns | inputs.get("annotations", {}),
        )
        return SavedItem(kind="direction", name=name, origin=origin, settings={"groups": groups})


def get_file_name(key: ItemKey) -> str:
    return COLUMNS_FILE if key[0] == "column" else f"{_PREFIXES[key[0]]}{key[1]}.json"


def find_user_directories(store: ArrayReader) -> list[Path]:
    """The directories in which release 0.3.0 saved this store's items while it was read-only, by rising precedence.

    It named each after the store's location. `store.json` records a local store's manifest and modification time.
    """
    root, is_url = get_data_directory() / "stores", "://" in store.location
    if not root.is_dir():
        return []
    own_directory = root / compute_checksum(store.location.partition("?")[0] if is_url else store.location)[:32]
    directories, path = [], Path(store.location)
    for record_file in () if is_url else sorted(root.glob("*/store.json")):
        with suppress(OSError, KeyError, TypeError, ValueError):
            record = json.loads(record_file.read_bytes())
            (checksum, modification_time), status = record["identity"], path.stat()
            if not store.is_archive:
                status = (path / "zarr.json").stat()
            is_moved = modification_time == status.st_mtime_ns and (
                store.is_archive or not Path(record["path"]).exists()
            )
            if checksum == store.manifest_checksum and (is_moved or record_file.parent == own_directory):
                directories.append(record_file.parent)
    if own_directory.is_dir() and (is_url or not store.is_archive):  # an append changes a directory's manifest
        directories.append(own_directory)
    return sorted(set(directories), key=lambda directory: (directory == own_directory, directory))
