"""Derives a capture's rows from a prompt table: `--each-turn`, `--where` and `--sample`."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError, require_at_least
from basinscope.prompts.conversations import Message
from basinscope.prompts.selection import RowCondition, select_rows
from basinscope.prompts.table import PromptTable, describe_invisible_characters

_TURN_COLUMNS = ("conversation", "turn")


def select_prompts(
    prompts: PromptTable, *, each_turn: bool, where: RowCondition | None, sample: int | None, seed: int
) -> PromptTable:
    """Split conversations into turns, filter the rows, and sample the file's prompts that still have a row."""
    if not each_turn and not where and sample is None:
        return prompts
    if each_turn:
        prompts = _rename_turn_columns(prompts)
    # The table is indexed by the row of `prompts`, which repeats for each turn.
    table = _list_turns(prompts) if each_turn else prompts.table
    row_count, notes = len(table), list(prompts.notes)
    if where:
        table = table.iloc[select_rows(table, where)]
    if sample is not None:
        require_at_least("--sample", sample, 1)
        require_at_least("--seed", seed, 0)
        # A larger sample includes a smaller one, so that an append extends it.
        sampled_rows = np.random.default_rng(seed).permutation(table.index.unique())[:sample]
        table = table[table.index.isin(sampled_rows)]
    if where or sample is not None:
        file_notes = describe_invisible_characters(prompts.table)
        notes = [note for note in notes if note not in file_notes] + describe_invisible_characters(table)
        notes.append(f"Selected {len(table):,} of {row_count:,} {'user turns' if each_turn else 'prompts'}.")
    chats = {row: prompts.chats[source] for row, source in enumerate(table.index) if source in prompts.chats}
    subset = replace(prompts, table=table.reset_index(drop=True), chats=chats, notes=notes, is_subset=True)
    return _truncate_conversations(subset) if each_turn else subset


def _rename_turn_columns(prompts: PromptTable) -> PromptTable:
    """The file's own `conversation` or `turn` gets the prefix `source_`."""
    taken, names = set(prompts.table.columns.str.casefold()), dict[str, str]()
    for column in (column for column in prompts.table.columns if column.casefold() in _TURN_COLUMNS):
        names[column] = column
        while names[column].casefold() in taken:
            names[column] = f"source_{names[column]}"
    return replace(
        prompts,
        table=prompts.table.rename(columns=names),
        chat_columns={names.get(column, column) for column in prompts.chat_columns},
        json_columns={names.get(column, column) for column in prompts.json_columns},
        notes=[*prompts.notes, *(f"The file's column {old!r} is stored as {new!r}." for old, new in names.items())],
    )


def _list_user_indices(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "user"]


def _list_turns(prompts: PromptTable) -> pd.DataFrame:
    """A row for each user message, which is its `text`. A prompt that is not a conversation has one turn."""
    if not prompts.chats:
        raise InputError("--each-turn splits conversations, and the prompts have none. Pass a file with messages.")
    turns = []
    for row, (prompt_id, text) in enumerate(zip(prompts.table["id"], prompts.table["text"], strict=True)):
        messages = prompts.chats.get(row, [{"role": "user", "content": text}])
        if not (indices := _list_user_indices(messages)):
            raise InputError(f"Prompt {prompt_id!r} has no user message for --each-turn. Remove it.")
        turns += [(row, str(turn), messages[index]["content"]) for turn, index in enumerate(indices, 1)]
    rows, numbers, texts = map(list, zip(*turns, strict=True))
    table = prompts.table.iloc[rows].assign(text=texts, conversation=lambda table: table["id"], turn=numbers)
    return table.assign(id=table["conversation"] + "-" + table["turn"])


def _truncate_conversations(prompts: PromptTable) -> PromptTable:
    """End each row's messages at its turn, also in the table, from which an append renders them again."""
    table, turns = prompts.table, prompts.table["turn"].tolist()
    chats = {
        row: messages[: _list_user_indices(messages)[int(turns[row]) - 1] + 1]
        for row, messages in prompts.chats.items()
    }
    for column in prompts.stored_chat_columns:
        table[column] = [
            json.dumps(chats[row], ensure_ascii=False, default=str) if cell and row in chats else cell
            for row, cell in enumerate(table[column])
        ]
    return replace(prompts, chats=chats, has_ids=True)
