"""The sources of saved items: an index file with its parts, or memory."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from pydantic import BaseModel

from basinscope.core import limits
from basinscope.core.errors import DamagedStoreError, summarize_error
from basinscope.store.backends.documents import parse_document, write_document
from basinscope.store.backends.files import FileBackend
from basinscope.store.backends.payloads import decode_payload, read_parts, write_parts
from basinscope.store.catalog.items import (
    DIRECTION_NAME,
    RESERVED_COLUMNS,
    EncodedItem,
    ItemKey,
    Namespace,
    SavedItem,
)

INDEX_FILE = "catalog.json"
PART_OWNER = "catalog"


class ItemLayer(Protocol):
    def list_names(self, namespace: Namespace) -> list[str]: ...

    def find_item(self, key: ItemKey) -> SavedItem | None: ...

    def read_data(self, item: SavedItem) -> tuple[dict[str, np.ndarray], Any]: ...

    def encode_item(self, item: SavedItem) -> EncodedItem: ...


class _Index(BaseModel):
    items: list[SavedItem]
    absorbed: list[str] = []


class IndexLayer:
    """The items that `results/catalog.json` lists. Replacing that file commits a change to any number of them."""

    def __init__(self, files: FileBackend, content: bytes, directory_name: str) -> None:
        self.files = files
        try:
            index = _Index.model_validate(parse_document(content, INDEX_FILE))
            _check_names(index.items)
        except (DamagedStoreError, ValueError) as error:
            raise DamagedStoreError(
                f"Cannot read the saved items in {directory_name} ({summarize_error(error)}). "
                f"Restore that file, or delete results/{INDEX_FILE} and save the items again."
            ) from error
        self._items = {item.key: item for item in index.items}
        self.absorbed = index.absorbed
        """The names of the user's directories of release 0.3.0 whose items were moved into this index."""

    def list_items(self) -> list[SavedItem]:
        return list(self._items.values())

    def list_names(self, namespace: Namespace) -> list[str]:
        return [name for item_namespace, name in self._items if item_namespace == namespace]

    def find_item(self, key: ItemKey) -> SavedItem | None:
        return self._items.get(key)

    def read_data(self, item: SavedItem) -> tuple[dict[str, np.ndarray], Any]:
        return decode_payload(read_parts(self.files, PART_OWNER, item.data))

    def encode_item(self, item: SavedItem) -> EncodedItem:
        return EncodedItem(item, *(read_parts(self.files, PART_OWNER, parts) for parts in (item.data, item.estimator)))


class MemoryLayer:
    def __init__(self) -> None:
        self.items: dict[ItemKey, EncodedItem] = {}

    def list_names(self, namespace: Namespace) -> list[str]:
        return [name for item_namespace, name in self.items if item_namespace == namespace]

    def find_item(self, key: ItemKey) -> SavedItem | None:
        return self.items[key].item if key in self.items else None

    def read_data(self, item: SavedItem) -> tuple[dict[str, np.ndarray], Any]:
        return decode_payload(self.items[item.key].data)

    def encode_item(self, item: SavedItem) -> EncodedItem:
        return self.items[item.key]


def read_index_content(files: FileBackend) -> bytes | None:
    return files.read(f"results/{INDEX_FILE}", limits.MAX_FILE_BYTES)


def write_index(files: FileBackend, items: Iterable[SavedItem | EncodedItem], absorbed: Sequence[str] = ()) -> None:
    """Write the parts of each `EncodedItem`, and then the index. The parts of a `SavedItem` must be in `files`."""
    parts: dict[str, bytes] = {}
    records = []
    for item in items:
        if isinstance(item, EncodedItem):
            parts |= {**item.data, **item.estimator}
        records.append((item.item if isinstance(item, EncodedItem) else item).model_dump(exclude_defaults=True))
    write_parts(files, PART_OWNER, parts)
    write_document(files, INDEX_FILE, {"items": records, "absorbed": list(absorbed)})


def _check_names(items: Sequence[SavedItem]) -> None:
    if sum(item.kind == "column" for item in items) > limits.MAX_COLUMNS:
        raise ValueError(f"it has over {limits.MAX_COLUMNS:,} columns")
    for item in items:
        if item.name in RESERVED_COLUMNS if item.kind == "column" else not DIRECTION_NAME.fullmatch(item.name):
            raise ValueError(f"{item.name[:100]!r} cannot name a {item.kind}")
