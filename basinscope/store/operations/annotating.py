"""`annotate`: add columns to a store's prompt table."""

import unicodedata

import pandas as pd

from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError, format_choices
from basinscope.core.result import Result
from basinscope.prompts.table import PromptSource, read_prompts
from basinscope.store.opening import StoreLike, open_store


@document_parameters
def annotate(store: StoreLike, file: PromptSource, *, overwrite: bool = False) -> Result:
    """Add columns to a store's prompt table, matched by id. Either all of them are saved, or none.

    Parameters
    ----------
    store
        A store, or its path or URL. A read-only store's columns are saved in the user's data directory.
    file
        A table in any prompt file format, or a DataFrame, with an `id` column. Prompts that it omits keep their
        values. If it has a `text` column, that must match the store's, and then `id` defaults to the row number.
    overwrite
        Allow changing values that are not empty.

    Returns
    -------
    Result
        A row for each `column`, with the number of values `added`, `replaced` and `unchanged`.

    Examples
    --------
    >>> basinscope.annotate("run.zarr", pd.DataFrame({"id": ["0", "1"], "correct": [True, False]}))
    """
    opened = open_store(store)
    prompts = read_prompts(file, needs_text=False)
    stored = opened.captured_prompts.set_index("id")
    table = prompts.table.set_index(_restore_integer_ids(prompts.table["id"], stored.index)).drop(columns="id")
    texts = table.pop("text")
    # read_prompts copies a table's only column to `text`.
    if not prompts.has_ids and (table.eq(texts, axis=0).all(axis=None) or (texts == "").any()):
        raise InputError("The table has no id column. Add one with the prompts' ids, which by default count from 0.")
    if table.columns.empty:
        raise InputError("The table has no column to add besides id and text. Add a column of labels.")
    _check_texts(texts, stored)
    rows, notes = opened.catalog.update_columns(table, overwrite=overwrite)
    if omitted_count := len(stored) - len(table):
        notes.append(f"{omitted_count:,} prompt(s) are not in the table. They keep their values, or have none.")
    return Result("annotate", rows, {"store": opened.name, "prompts": len(table), "notes": [*prompts.notes, *notes]})


def _restore_integer_ids(ids: pd.Series, stored_ids: pd.Index) -> pd.Series:
    """Read the unknown id `7.0` as the stored `7`, since pandas and spreadsheets may cast an id column to float."""
    integer_ids = ids.str.replace(r"^([0-9]+)\.0+$", r"\1", regex=True)
    restored = ids.where(ids.isin(stored_ids) | ~integer_ids.isin(stored_ids), integer_ids)
    return restored if restored.is_unique else ids


def _check_texts(texts: pd.Series, stored: pd.DataFrame) -> None:
    """Refuse a table whose ids belong to other prompts. With `--template`, the file's text is `source_text`."""
    texts = texts[(texts != "") & texts.index.isin(stored.index)]
    candidates = stored.loc[texts.index].filter(["text", "source_text"])
    is_match = candidates.map(_normalize_text).eq(texts.map(_normalize_text), axis=0).any(axis=1)
    if len(mismatched := texts.index[~is_match]):
        first = mismatched[0]
        raise InputError(
            f"{len(mismatched):,} id(s) have another text in the store: {first!r} is "
            f"{format_choices([candidates['text'][first]])}, not {format_choices([texts[first]])}. "
            "Give the store's ids in an id column, and remove the text column if it is not the captured text."
        )


def _normalize_text(text: str) -> str:
    """Ignores what saving a table may change: Unicode form, whitespace, and the apostrophe that escapes a formula."""
    return " ".join(unicodedata.normalize("NFC", text).removeprefix("'").split())
