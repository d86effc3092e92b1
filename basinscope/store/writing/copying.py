"""Copies a store, or selected rows and arrays of it, into another container. Every read is verified."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from basinscope.core.hub import is_pinned_name
from basinscope.store.backends.container import Container
from basinscope.store.codes import are_codes_current, read_codes, write_block
from basinscope.store.documents import write_document
from basinscope.store.reader import StoreReader
from basinscope.store.schema.layout import StoreLayout
from basinscope.store.schema.manifest import ActivationKey
from basinscope.store.writing.writer import StoreWriter, WindowArrays


def copy_store(
    store: StoreReader,
    target: Container,
    rows: np.ndarray | None = None,
    keys: Sequence[ActivationKey] | None = None,
    progress_callback: Callable[[int], None] = lambda count: None,
    *,
    stored_only: bool = False,
) -> tuple[StoreReader, list[str]]:
    """Return the copy, and the file names of the results that are valid for it and were copied.

    `stored_only` omits the results and directions that the user saved outside a read-only store.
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
    target.write_manifest(manifest.to_document())

    store.annotations.copy_to(copy, rows, stored_only=stored_only)
    results = {}
    for name, document in store.results.read_documents(stored_only=stored_only):
        with suppress(KeyError, TypeError):  # a malformed result can be computed again
            # A result for other prompts would be stale there, and could disclose the excluded ones.
            if copy.results.is_current(document):
                results[name] = document
    for name, document in results.items():
        write_document(target.files, name, document)
    return copy, list(results)


def strip_local_paths(provenance: dict[str, Any]) -> dict[str, Any]:
    is_local = {"model": not provenance.get("revision"), "adapter": not is_pinned_name(provenance.get("adapter"))}
    return provenance | {
        key: re.split(r"[/\\]", provenance[key])[-1] for key in is_local if is_local[key] and provenance.get(key)
    }
