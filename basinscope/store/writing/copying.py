"""Copies a store, or selected rows and arrays of it, into another container. Every read is verified."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from basinscope.core import limits
from basinscope.core.hub import is_pinned_name
from basinscope.core.store_paths import is_store_file
from basinscope.store.backends.container import Container
from basinscope.store.backends.files import FileBackend
from basinscope.store.catalog.copying import copy_items
from basinscope.store.catalog.items import ItemKey
from basinscope.store.codes import are_codes_current, read_codes, write_block
from basinscope.store.reader import StoreReader
from basinscope.store.schema.layout import StoreLayout
from basinscope.store.schema.manifest import ActivationKey, Manifest
from basinscope.store.writing.writer import StoreWriter, WindowArrays


class StoreCopy(NamedTuple):
    manifest: Manifest
    item_keys: list[ItemKey]
    result_keys: list[str]


def copy_store(
    store: StoreReader,
    target: Container,
    rows: np.ndarray | None = None,
    keys: Sequence[ActivationKey] | None = None,
    progress_callback: Callable[[int], None] = lambda count: None,
    *,
    stored_only: bool = False,
) -> StoreCopy:
    """The copy gets the saved items and the results that are valid for it.

    With `stored_only`, it gets the files of the store's own as they are, and none that the user saved outside it.
    """
    source = store.manifest
    with store.explain_corruption():
        prompts = store.read_planned_prompts().iloc[: len(store)]
    rows = np.arange(len(prompts)) if rows is None else rows
    keys, generated = keys or source.activation_keys, source.generated
    if generated:
        layers = [layer for layer in generated.layers if ActivationKey("last", layer) in keys]
        generated = generated.model_copy(update={"layers": layers})
    layout = StoreLayout.create(
        prompts.iloc[rows],
        store.tokens.select_rows(rows) if source.token_count else None,
        keys,
        generated=generated,
        measures=source.measures,
        target_column=source.target_column,
        width=source.width,
        heads=source.heads,
        window_rows=source.window_rows,
        additions=source.additions if len(rows) == source.prompts else [0],
        provenance=strip_local_paths(source.provenance),
        options=source.options,
        mean_excludes=source.mean_excludes,
        chat_time=source.chat_time,
        window_hash=source.window_hash,  # cached results identify their inputs by these checksums
    )
    manifest = layout.manifest
    writer = StoreWriter(target, layout)
    writer.initialize_store()
    for window in range(manifest.window_count):
        window_rows = rows[manifest.get_window_rows(window)]
        arrays: WindowArrays = {key: partial(store.read_rows, key, window_rows) for key in manifest.array_keys}
        writer.commit_window(window, writer.write_window(window, arrays))
        progress_callback(len(window_rows))
    writer.finalize()
    copy = StoreReader(target, manifest, store.name)
    for codes in source.codes:
        if codes.activation_key in manifest.activation_keys and are_codes_current(store, codes):
            checksum = copy.get_array_checksum(codes.activation_key)
            copied_codes = codes.model_copy(update={"blocks": [], "source": checksum})
            write_block(target, copied_codes, len(rows), checksum, *read_codes(store, codes, rows))
            target.create_node(copied_codes.group)
            manifest.codes.append(copied_codes)
    result_keys = []
    if stored_only:
        manifest.format = source.format
        _copy_saved_files(store.container.files, target.files)
    else:
        # An archive cannot be read while it is written.
        copy.captured_prompts = store.captured_prompts.iloc[rows].reset_index(drop=True)
        catalog = copy_items(store.catalog, copy, has_all_prompts=len(rows) == source.prompts)
        result_keys = store.results.copy_results(target.files, catalog)
    target.write_manifest(manifest.to_document())
    return StoreCopy(manifest, [] if stored_only else catalog.list_keys(), result_keys)


def _copy_saved_files(source: FileBackend, target: FileBackend) -> None:
    for key in (f"results/{name}" for name in source.list_names("results")):
        if is_store_file(PurePath(key)) and (content := source.read(key, limits.MAX_FILE_BYTES)):
            target.write(key, content)


def strip_local_paths(provenance: dict[str, Any]) -> dict[str, Any]:
    is_local = {"model": not provenance.get("revision"), "adapter": not is_pinned_name(provenance.get("adapter"))}
    return provenance | {
        key: re.split(r"[/\\]", provenance[key])[-1] for key in is_local if is_local[key] and provenance.get(key)
    }
