"""Reads the rows of `inject generate` as prompts: each is a prompt with one of its continuations."""

from collections import Counter

from basinscope.core.text import escape_spreadsheet_formula
from basinscope.prompts.header_detection import Records

GENERATED_TEMPLATE = "{prompt}{text}"
_COLUMNS = {"prompt", "pushes", "sample", "text", "token_ids"}


def has_generated_rows(records: Records) -> bool:
    return bool(records.rows) and records.rows[0][1].keys() >= _COLUMNS


def convert_generated_rows(records: Records, *, as_messages: bool) -> None:
    """Number the continuations of each prompt in `id`, and keep the prompt's own as `source_id`."""
    counts = Counter[str]()
    is_escaped = isinstance(records.rows[0][1]["token_ids"], str)  # only a CSV file has its lists as text
    for _, record in records.rows:
        for name, cell in record.items():
            if is_escaped and isinstance(cell, str) and escape_spreadsheet_formula(cell[1:]) == cell:
                record[name] = cell[1:]
        if "id" in record:
            prompt_id = record["source_id"] = str(record["id"])
            record["id"] = f"{prompt_id}-{counts[prompt_id]}"
            counts[prompt_id] += 1
        if as_messages:
            turns = ("user", record["prompt"]), ("assistant", record["text"] or "")
            record["messages"] = [{"role": role, "content": content} for role, content in turns]
    records.notes.append("read each row of inject generate as a prompt of its own, with the id ID-N.")
