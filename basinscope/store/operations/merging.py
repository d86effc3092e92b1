"""`merge`: the prompts of several stores of one model, as a new store."""

import os
import re
from collections.abc import Sequence
from functools import partial, reduce
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError, format_choices
from basinscope.core.hub import format_model_name
from basinscope.core.layers import format_layers
from basinscope.core.outputs import check_output_paths
from basinscope.core.progress import track_progress
from basinscope.core.ragged import compute_offsets
from basinscope.core.result import Result
from basinscope.store.chat_time import have_same_chat_time
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.operations.rendering_checks import require_same_rendering
from basinscope.store.reader import StoreReader
from basinscope.store.schema.checksums import compute_checksum
from basinscope.store.schema.layout import StoreLayout
from basinscope.store.schema.manifest import ActivationKey, ArrayKey, GenerationSpec
from basinscope.store.schema.measures import TARGET_COLUMNS, MeasureColumn
from basinscope.store.schema.tokens import TokenTable
from basinscope.store.writing.output_store import lock_output_directory
from basinscope.store.writing.writer import WindowArrays

_SOURCE_COLUMN = "store"
_PER_STORE_OPTIONS = ("template", "truncate")
"""Capture options that may differ, since the stored text and tokens already reflect them."""


@document_parameters
def merge(
    stores: Sequence[StoreLike], out: str | os.PathLike[str], *, overwrite: bool = False, progress: bool = False
) -> Result:
    """Concatenate stores of one model into a new store. An interrupted merge resumes when it is run again.

    Parameters
    ----------
    stores
        Two or more finished stores, or their paths or URLs. They are not modified. The new store has the layers,
        sites, token choices and measures that they share, their columns, and a column `store` that names each
        prompt's source.
    out
        The directory to write.
    overwrite
        Replace a different store at `out`.

    Returns
    -------
    Result
        One row per source, with the columns `store`, `prompts`, `first_row` and `duplicates`, which counts
        the prompts whose text an earlier source has too. They are kept.

    Examples
    --------
    >>> basinscope.merge(["cities.zarr", "animals.zarr"], "both.zarr")
    """
    if isinstance(stores, str) or not isinstance(stores, Sequence) or len(stores) < 2:
        raise InputError("merge needs a list of at least 2 stores.")
    sources = [open_store(store) for store in stores]
    check_output_paths({"--out": out}, sources)
    names, notes = _name_sources(sources), list[str]()
    layout = _plan_layout(sources, names, notes)
    manifest, offsets = layout.manifest, compute_offsets([len(source) for source in sources])

    def read_rows(key: ArrayKey, rows: range) -> np.ndarray:
        bounds = np.clip(offsets, rows.start, rows.stop)
        spans = zip(sources, bounds[:-1] - offsets[:-1], bounds[1:] - offsets[:-1], strict=True)
        return np.concatenate(
            [source.read_rows(key, np.arange(start, stop)) for source, start, stop in spans if start < stop]
        )

    with lock_output_directory(out, overwrite=overwrite) as output_store:
        plan = output_store.prepare(layout)
        plan.require_disk_space(lambda key: 4 * int(np.prod(manifest.get_array_spec(key).shape[1:])))
        with track_progress("Merging", plan.missing_prompt_count, progress) as progress_callback:

            def read_window(rows: range, keys: list[ArrayKey]) -> list[WindowArrays]:
                progress_callback(len(rows))
                return [{key: partial(read_rows, key, rows) for key in keys}]

            plan.run(
                ([request], partial(read_window, request.rows, request.array_keys)) for request in plan.list_requests()
            )
        notes += output_store.describe_outdated()
    duplicate_counts = _count_duplicates(sources)
    if duplicate_count := sum(duplicate_counts):
        notes.append(
            f"{duplicate_count:,} prompt(s) are duplicates of prompts in an earlier store. They are kept, so analyses "
            "count them twice. To drop them, merge copies made with pack --where."
        )
    summary = {"store": str(out), "prompts": manifest.prompts, "layers": format_layers(manifest.layers), "notes": notes}
    rows = {"store": names, "prompts": np.diff(offsets), "first_row": offsets[:-1], "duplicates": duplicate_counts}
    return Result("merge", pd.DataFrame(rows), summary)


def _count_duplicates(sources: Sequence[StoreReader]) -> list[int]:
    """For each source, the prompts whose rendered text, or imported text, is in an earlier source."""
    counts, earlier_texts = [], set[str]()
    for source in sources:
        texts = (source.read_table("tokens/text") if source.manifest.token_count else source.prompts["text"]).tolist()
        counts.append(sum(text in earlier_texts for text in texts))
        earlier_texts.update(filter(None, texts))
    return counts


def _name_sources(sources: Sequence[StoreReader]) -> list[str]:
    """Each store's file name without its suffix, numbered if two are equal."""
    if len({source.location for source in sources}) < len(sources):
        raise InputError("One store is given twice. Give each store once.")
    names = [PurePosixPath(re.sub(r"\?.*", "", source.location).replace("\\", "/")).stem for source in sources]
    return names if len(set(names)) == len(names) else [f"{name}-{number}" for number, name in enumerate(names, 1)]


def _plan_layout(sources: Sequence[StoreReader], names: Sequence[str], notes: list[str]) -> StoreLayout:
    first, manifests = sources[0].manifest, [source.manifest for source in sources]
    keys = [key for key in first.activation_keys if all(key in other.activation_keys for other in manifests)]
    for source in sources:
        _check_compatible(sources[0], source, keys)
    require_same_rendering(sources)
    if not have_same_chat_time(sources):
        times = format_choices(other.chat_time or "unknown" for other in manifests)
        raise InputError(
            f"The chat template writes the date into the prompts, and the stores differ in chat_time ({times}). Add "
            "the other prompts to one store with capture --append, which keeps its date."
        )
    generated = _find_shared_generation(sources)
    keys = [key for key in keys if generated or key.tokens != "generated"]
    if not keys:
        raise InputError("The stores share no layer and token choice at any site. Add them with capture --append.")
    measures = _find_shared_measures(sources)
    for source in sources:
        lost_measures = [column for column in _list_unedited_measures(source, sources) if column not in measures]
        notes += _describe_omissions(source, keys, generated, lost_measures)

    provenance = {
        **first.provenance,
        "merged_from": [_describe_source(*pair) for pair in zip(names, sources, strict=True)],
    }
    if not first.token_count:
        provenance["vectors_fingerprint"] = compute_checksum([other.site_checksums for other in manifests])
        notes.append("Imported stores record no model, so only their width was checked.")
    options = dict(first.options)
    if any(other.options.get("template") != options.get("template") for other in manifests):
        options["template"] = None
        notes.append("The stores have different templates, so inject applies none to new prompts.")
    if "truncate" in options:
        options["truncate"] = any(other.options.get("truncate") for other in manifests)
    return StoreLayout.create(
        _concatenate_prompts(sources, names, notes),
        reduce(TokenTable.concatenate, (source.tokens for source in sources)) if first.token_count else None,
        keys,
        width=first.width,
        heads=first.heads,
        window_rows=min(other.window_rows for other in manifests),
        additions=compute_offsets([other.prompts for other in manifests])[:-1].tolist(),
        provenance=provenance,
        options=options,
        generated=generated,
        measures=measures,
        target_column=first.target_column if set(measures) & set(TARGET_COLUMNS) else None,
        mean_excludes=first.mean_excludes,
        chat_time=next(filter(None, (other.chat_time for other in manifests)), None),
    )


def _check_compatible(first: StoreReader, other: StoreReader, keys: Sequence[ActivationKey]) -> None:
    if not other.finished:
        raise InputError(f"{other.name} is partial. Run its capture again to finish it, then merge.")
    expected, actual = (_describe_settings(store, keys) for store in (first, other))
    for setting in expected | actual:
        if expected.get(setting) != actual.get(setting):
            values: list[Any] = [format_model_name(store.provenance) for store in (first, other)]
            if setting != "model weights":
                values = [expected.get(setting), actual.get(setting)]
            raise InputError(
                f"{first.name} and {other.name} differ in {setting} ({format_choices(values)}), so their vectors are "
                "not comparable. Capture both with the same model and options, or use analyze compare."
            )


def _describe_settings(store: StoreReader, keys: Sequence[ActivationKey]) -> dict[str, Any]:
    """Everything that must be equal in all merged stores, by its name in the error message."""
    manifest, provenance = store.manifest, store.provenance
    return {
        "origin": "capture" if manifest.token_count else "import",
        "model weights": provenance.get("fingerprint"),
        "width": manifest.width,
        "model config": provenance.get("config_fingerprint"),
        "tokenizer or chat template": provenance.get("tokenizer_fingerprint"),
        "dtype": provenance.get("dtype"),
        "the token that mean excludes": manifest.mean_excludes if any(key.tokens == "mean" for key in keys) else None,
        **{f"option {key}": value for key, value in manifest.options.items() if key not in _PER_STORE_OPTIONS},
    }


def _find_shared_generation(sources: Sequence[StoreReader]) -> GenerationSpec | None:
    specs = [spec for source in sources if (spec := source.manifest.generated)]
    if len(specs) < len(sources) or len({spec.steps for spec in specs}) > 1:
        return None
    layers = [layer for layer in specs[0].layers if all(layer in spec.layers for spec in specs)]
    return specs[0].model_copy(update={"layers": layers})


def _find_shared_measures(sources: Sequence[StoreReader]) -> list[MeasureColumn]:
    """The target's columns are shared only if they describe the same `target_column`."""
    has_one_target = len({source.manifest.target_column for source in sources}) == 1
    return [
        column
        for column in sources[0].manifest.measures
        if all(column in _list_unedited_measures(source, sources) for source in sources)
        and (has_one_target or column not in TARGET_COLUMNS)
    ]


def _list_unedited_measures(source: StoreReader, sources: Sequence[StoreReader]) -> list[MeasureColumn]:
    """A measure that the user changed in any store is merged as a column of text, which keeps those changes."""
    return [
        column
        for column in source.manifest.measures
        if not any(column in other.manifest.measures and other.catalog.find_item("column", column) for other in sources)
    ]


def _describe_omissions(
    source: StoreReader, keys: Sequence[ActivationKey], generated: GenerationSpec | None, lost_measures: Sequence[str]
) -> list[str]:
    manifest, omissions = source.manifest, []
    if count := len(manifest.activation_keys) - len(keys):
        omissions.append(f"{count} array(s) of layers, sites or token choices that another store lacks")
    if manifest.generated != generated:
        omissions.append("decoding that another store lacks")
    if lost_measures:
        omissions.append(f"measures {format_choices(lost_measures)}, which another store lacks")
    if manifest.codes:
        omissions.append("SAE codes (run sae encode again)")
    if names := source.catalog.list_direction_names():
        omissions.append(f"directions {format_choices(names, 5)} (direction export and import copy them)")
    if names := _list_analysis_columns(source):
        omissions.append(f"analysis columns {format_choices(names, 5)}, whose labels hold only within that store")
    return [f"Left out of {source.name}: {'; '.join(omissions)}."] if omissions else []


def _list_analysis_columns(source: StoreReader) -> list[str]:
    return [name for name in source.prompts if source.catalog.is_analysis_column(name)]


def _describe_source(name: str, source: StoreReader) -> dict[str, Any]:
    return {
        "store": name,
        "prompts": len(source),
        **{key: source.provenance.get(key) for key in ("device", "versions")},
    }


def _unify_column_names(tables: Sequence[pd.DataFrame]) -> list[pd.DataFrame]:
    """Names match ignoring case, as in `find_column`, and take their first spelling unless a table has both."""
    spellings: dict[str, str] = {}
    renamed_tables = []
    for table in tables:
        keys = table.columns.str.casefold()
        unambiguous_names = table.columns[~keys.duplicated(keep=False)]
        names = {name: spellings.setdefault(name.casefold(), name) for name in unambiguous_names}
        renamed_tables.append(table.rename(columns=names))
    return renamed_tables


def _concatenate_prompts(sources: Sequence[StoreReader], names: Sequence[str], notes: list[str]) -> pd.DataFrame:
    tables = _unify_column_names(
        [
            source.prompts.drop(columns=[*_list_analysis_columns(source), *_list_unedited_measures(source, sources)])
            for source in sources
        ]
    )
    if pd.concat([table["id"] for table in tables]).duplicated().any():
        tables = [table.assign(id=f"{name}/" + table["id"]) for table, name in zip(tables, names, strict=True)]
        notes.append(f"The stores share ids, so each id starts with its store's name, as in {tables[0]['id'][0]!r}.")
    merged = pd.concat(tables, ignore_index=True).fillna("")
    column = _SOURCE_COLUMN
    while column in merged.columns.str.casefold():
        column = f"merged_{column}"
    if column != _SOURCE_COLUMN:
        notes.append(f"Column {_SOURCE_COLUMN!r} exists, so each prompt's source is in column {column!r}.")
    return merged.assign(**{column: np.repeat(names, list(map(len, tables)))})
