"""Finds the prompts that `--append` must add. Appending is idempotent."""

from itertools import count, islice

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError
from basinscope.prompts.conversations import SYSTEM_COLUMNS
from basinscope.prompts.table import PromptTable
from basinscope.store.reader import StoreReader


def find_rows_to_append(store: StoreReader, prompts: PromptTable) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the prompt table after the append, and the indices of the new rows in `prompts`."""
    stored, incoming = store.read_planned_prompts(), prompts.table
    if not (prompts.has_ids or _matches_by_row_number(stored, prompts)):
        start_row = _find_start_row(store, stored, prompts)
        stored_ids = stored["id"].iloc[start_row : start_row + len(incoming)].tolist()
        taken_ids = set(stored["id"])
        free_ids = (name for name in map(str, count(len(stored))) if name not in taken_ids)
        incoming = incoming.assign(id=[*stored_ids, *islice(free_ids, len(incoming) - len(stored_ids))])
    rows = pd.Index(stored["id"]).get_indexer(incoming["id"])
    is_stored = rows >= 0
    for column in incoming:
        new_values = incoming[column].to_numpy()[is_stored]
        stored_values = stored[column].to_numpy()[rows[is_stored]] if column in stored else np.full(len(new_values), "")
        if (is_changed := new_values != stored_values).any():
            prompt_id = incoming["id"].to_numpy()[is_stored][is_changed.argmax()]
            raise InputError(
                f"Prompt {prompt_id!r} is already stored with another {column}. "
                "An append changes no stored prompt: give it a new id, or capture to another --out."
            )
    table = pd.concat([stored, incoming[~is_stored]], ignore_index=True).fillna("") if not is_stored.all() else stored
    return table, np.flatnonzero(~is_stored)


def _list_content_columns(stored: pd.DataFrame, prompts: PromptTable) -> list[str]:
    """The columns that identify a prompt without an id. A conversation's text is only its last turn."""
    system_columns = [name for name in prompts.table if str(name).casefold() in SYSTEM_COLUMNS]
    return [name for name in ("text", *prompts.stored_chat_columns, *system_columns) if name in stored]


def _matches_by_row_number(stored: pd.DataFrame, prompts: PromptTable) -> bool:
    """Whether the file's row numbers can serve as ids, as when the store holds another subset of the same file."""
    rows, columns = pd.Index(stored["id"]).get_indexer(prompts.table["id"]), _list_content_columns(stored, prompts)
    if not (is_stored := rows >= 0).any():
        return prompts.is_subset
    return bool(
        (stored[columns].iloc[rows[is_stored]].to_numpy() == prompts.table[columns][is_stored].to_numpy()).all()
    )


def _find_start_row(store: StoreReader, stored: pd.DataFrame, prompts: PromptTable) -> int:
    """Return the store row at which prompts without ids start: where they were added before, or after the last."""
    incoming, columns = prompts.table, _list_content_columns(stored, prompts)
    stored_rows, incoming_rows = stored[columns].to_numpy().tolist(), incoming[columns].to_numpy().tolist()
    for start in store.manifest.additions:
        overlap = stored_rows[start : start + len(incoming_rows)]
        if overlap and overlap == incoming_rows[: len(overlap)]:
            return start
    repeated = set(map(tuple, stored_rows)) & set(map(tuple, incoming_rows))
    if 2 * len(repeated) > min(len(stored_rows), len(incoming_rows)):
        raise InputError(
            "Most of these prompts are stored already, but in other rows, and there are no ids to match them by. "
            "Append a file with only the new prompts."
        )
    return len(stored_rows)
