"""Finds the prompts that `--append` must add. Appending is idempotent."""

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError
from basinscope.prompts.conversations import SYSTEM_COLUMNS
from basinscope.prompts.table import PromptTable
from basinscope.store.reader import StoreReader


def find_rows_to_append(store: StoreReader, prompts: PromptTable) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the prompt table after the append, and the indices of the new rows in `prompts`."""
    stored, incoming = store.read_planned_prompts(), prompts.table
    if not prompts.has_ids:
        start_row = _find_start_row(store, stored, prompts)
        stored_ids = stored["id"].iloc[start_row : start_row + len(incoming)].tolist()
        new_ids = [str(row) for row in range(start_row + len(stored_ids), start_row + len(incoming))]
        if colliding_ids := set(new_ids) & set(stored["id"]):
            raise InputError(f"The new prompts would get the stored id {min(colliding_ids)!r}. Give them an id column.")
        incoming = incoming.assign(id=stored_ids + new_ids)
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


def _find_start_row(store: StoreReader, stored: pd.DataFrame, prompts: PromptTable) -> int:
    """Return the store row at which prompts without ids start: where they were added before, or after the last."""
    # A conversation's text is only its last turn.
    incoming = prompts.table
    system_columns = [name for name in incoming if str(name).casefold() in SYSTEM_COLUMNS]
    columns = [name for name in ("text", *sorted(prompts.chat_columns), *system_columns) if name in stored]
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
