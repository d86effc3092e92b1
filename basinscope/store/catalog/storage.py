"""Where saved items are kept: in the store, or in the user's data directory if the store is read-only."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from filelock import FileLock, Timeout

from basinscope.core import limits
from basinscope.core.directories import get_cache_directory, get_data_directory
from basinscope.core.errors import DamagedStoreError, InputError
from basinscope.core.store_paths import USER_DATA_LOCK, WRITER_LOCK
from basinscope.store.array_reader import ArrayReader
from basinscope.store.backends.files import DirectoryBackend
from basinscope.store.backends.payloads import delete_parts
from basinscope.store.catalog import legacy
from basinscope.store.catalog.items import NAMESPACES, EncodedItem, ItemKey, Namespace, SavedItem
from basinscope.store.catalog.layers import (
    INDEX_FILE,
    PART_OWNER,
    IndexLayer,
    ItemLayer,
    read_index_content,
    write_index,
)
from basinscope.store.schema.checksums import compute_checksum
from basinscope.store.schema.manifest import FORMAT_VERSION, Manifest


class CatalogStorage:
    def __init__(self, store: ArrayReader, layer: ItemLayer | None = None) -> None:
        """With `layer`, the items are only those of that layer, and no file is read."""
        self._store = store
        self._contents: tuple[bytes | None, bytes | None] | None = None
        self._store_layers: list[ItemLayer] = [layer] if layer else []
        self._user_layers: list[ItemLayer] = []
        """These take precedence. Within each list, later layers do."""
        self._absorbed: list[str] = []
        if layer is None:
            self.refresh()

    def refresh(self) -> bool:
        """Read the indexes again, and return whether they have changed."""
        store = self._store
        store_content = self._contents[0] if self._contents and store.is_archive else self._read_store_index()
        has_user_items = self._marker_path.exists() if store.is_writable else self._user_root.is_dir()
        user_content = read_index_content(self._user_files) if has_user_items else None
        if (store_content, user_content) == self._contents:
            return False
        self._load_layers(store_content, user_content)
        self._contents = store_content, user_content
        return True

    def list_names(self, namespace: Namespace) -> list[str]:
        layers = *self._store_layers, *self._user_layers
        return list(dict.fromkeys(name for layer in layers for name in layer.list_names(namespace)))

    def find_item(self, key: ItemKey) -> tuple[SavedItem, ItemLayer] | None:
        return _find_item([*self._store_layers, *self._user_layers], key)

    def is_deletable(self, key: ItemKey) -> bool:
        return self._store.is_writable or any(key[1] in layer.list_names(key[0]) for layer in self._user_layers)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Serializes read-modify-write cycles among threads and processes."""
        with FileLock(self._target_files.get_path(USER_DATA_LOCK)):
            yield

    def commit(
        self, changed: Sequence[EncodedItem], deleted: Collection[ItemKey] = (), *, has_writer_lock: bool = False
    ) -> Path | None:
        """Apply all the changes or none, under `lock`. Returns the directory if it is not the store's."""
        store, files = self._store, self._target_files
        items = self._collect_items({encoded.item.key: encoded for encoded in changed}, deleted)
        try:
            if store.is_writable:
                self._upgrade_manifest(has_writer_lock)
            elif not store.is_archive and "://" not in store.location:
                DirectoryBackend(self._marker_path.parent).write(self._marker_path.name, b"")
            write_index(files, items.values(), self._absorbed)
        finally:  # this also removes the parts of a save that failed or was killed
            _delete_unused_parts(files)
        if store.is_writable:
            self._marker_path.unlink(missing_ok=True)
            for file_name in {legacy.COLUMNS_FILE, *map(legacy.get_file_name, [*items, *deleted])}:
                (files.root / "results" / file_name).unlink(missing_ok=True)
        return None if store.is_writable else files.root

    def _collect_items(
        self, changed: dict[ItemKey, EncodedItem], deleted: Collection[ItemKey]
    ) -> dict[ItemKey, SavedItem | EncodedItem]:
        """The content of the next index. Items of other layers are encoded, so that they move into it."""
        layers = [*self._store_layers, *self._user_layers] if self._store.is_writable else self._user_layers
        keys = [
            (namespace, name) for layer in layers for namespace in NAMESPACES for name in layer.list_names(namespace)
        ]
        items: dict[ItemKey, SavedItem | EncodedItem] = {}
        for key in dict.fromkeys([*keys, *changed]):
            if key in changed:
                items[key] = changed[key]
            elif key not in deleted:
                with suppress(DamagedStoreError):  # its corrupt file stays where it is
                    if found := _find_item(layers, key):
                        item, layer = found
                        is_written = isinstance(layer, IndexLayer) and layer.files is self._target_files
                        items[key] = item if is_written else layer.encode_item(item)
        return items

    def _read_store_index(self) -> bytes | None:
        with self._store.explain_corruption():
            return read_index_content(self._store.container.files)

    def _load_layers(self, store_content: bytes | None, user_content: bytes | None) -> None:
        store, files = self._store, self._store.container.files
        store_indexes = [IndexLayer(files, store_content, store.name)] if store_content is not None else []
        user_indexes = []
        if user_content is not None:
            user_indexes = [IndexLayer(self._user_files, user_content, str(self._user_files.root))]
        self._store_layers = [*store_indexes]
        if store_content is None or store.manifest.format < FORMAT_VERSION:
            self._store_layers.append(legacy.LegacyLayer(store, files, store.name))
        own_indexes = [*store_indexes, *user_indexes] if store.is_writable else user_indexes
        absorbed = [name for index in own_indexes for name in index.absorbed]
        # Releases up to 0.2.1 saved the directions of a read-only store in the cache, for all of its copies.
        cache_directory = get_cache_directory() / "results" / store.manifest_checksum
        directories = [cache_directory] if store.manifest.format < 3 else []
        directories += legacy.find_user_directories(store)
        self._user_layers = []
        for directory in (directory for directory in directories if directory.name not in absorbed):
            layer = legacy.LegacyLayer(store, DirectoryBackend(directory), str(directory))
            if directory == cache_directory and store.is_writable:
                self._store_layers.insert(0, layer)
            else:
                self._user_layers.append(layer)
        self._user_layers += user_indexes
        self._absorbed = sorted({*absorbed, *(directory.name for directory in directories)})

    def _upgrade_manifest(self, has_writer_lock: bool) -> None:
        """Make earlier releases refuse the store, since they would not see the items in its index."""
        store = self._store
        if store.manifest.format == FORMAT_VERSION:
            return
        lock = FileLock(self._target_files.get_path(WRITER_LOCK))
        try:
            if not has_writer_lock:
                lock.acquire(timeout=0)
            manifest = Manifest.from_document(store.container.read_manifest(), store.name)
            manifest.format = FORMAT_VERSION
            store.container.write_manifest(manifest.to_document())
        except Timeout:
            raise InputError(f"Another process is writing to {store.name}. Run this again when it exits.") from None
        finally:
            lock.release()
        store.manifest.format = FORMAT_VERSION

    @property
    def _target_files(self) -> DirectoryBackend:
        files = self._store.container.files
        return files if self._store.is_writable and isinstance(files, DirectoryBackend) else self._user_files

    @cached_property
    def _user_root(self) -> Path:
        return get_data_directory() / "catalogs"

    @cached_property
    def _user_files(self) -> DirectoryBackend:
        return DirectoryBackend(self._user_root / _compute_identity(self._store)[:32])

    @cached_property
    def _marker_path(self) -> Path:
        """Exists if the user saved items while this directory was read-only. Other writable copies ignore those."""
        return self._user_root / "directories" / compute_checksum(self._store.location)[:32]


def _find_item(layers: Sequence[ItemLayer], key: ItemKey) -> tuple[SavedItem, ItemLayer] | None:
    return next(((item, layer) for layer in reversed(layers) if (item := layer.find_item(key))), None)


def _delete_unused_parts(files: DirectoryBackend) -> None:
    content = read_index_content(files)
    items = IndexLayer(files, content, str(files.root)).list_items() if content is not None else []
    delete_parts(files, PART_OWNER, (checksum for item in items for checksum in (*item.data, *item.estimator)))


def _compute_identity(store: ArrayReader) -> str:
    """Identifies a store by its content, whatever its path or URL.

    An archive is identified by its manifest and its own items. A directory's owner may still append to it and annotate
    it, so it is identified by its first capture.
    """
    manifest, files = store.manifest, store.container.files
    if store.is_archive:
        names = (name for name in files.list_names("results") if name == INDEX_FILE or legacy.ITEM_FILE.fullmatch(name))
        contents = {name: files.read(f"results/{name}", limits.MAX_FILE_BYTES) or b"" for name in names}
        return compute_checksum(
            [store.manifest_checksum, {name: sha256(data).hexdigest() for name, data in contents.items()}]
        )
    provenance = {key: value for key, value in manifest.provenance.items() if key != "later_runs"}
    row_count = [*manifest.additions, manifest.prompts, manifest.prompts][1]
    with store.explain_corruption():
        texts = [store.read_table(manifest.get_column_path(index))[:row_count].tolist() for index in (0, 1)]
    return compute_checksum([provenance, texts])
