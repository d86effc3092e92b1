"""The prompts of a steering experiment: from arguments, from a file or from the store."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import PurePath
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError
from basinscope.core.result import Result
from basinscope.injection.metrics import to_text_list
from basinscope.injection.session import InjectionSession
from basinscope.model.formatting import PromptFormat, RowFormatter
from basinscope.prompts.fields import Field, UnknownFieldError, find_field, list_field_names
from basinscope.prompts.selection import RowCondition, parse_conditions, select_rows
from basinscope.prompts.table import PromptSource, PromptTable, read_prompts
from basinscope.tokenization.table_builder import restore_text_column

Texts = str | Sequence[str] | None


class SteeringPrompts:
    def __init__(
        self,
        session: InjectionSession,
        texts: Texts,
        prompt_file: PromptSource | None,
        text_column: str | None,
        where: RowCondition | None,
        raw: bool,
        *,
        use_template: bool = True,
        default_to_store: bool = False,
    ) -> None:
        """`default_to_store` selects every stored prompt if no other argument gives one."""
        self.session, self.raw, self.conditions, store = session, raw, parse_conditions(where), session.store
        self.texts, self.notes = to_text_list(texts), list[str]()
        self.source_parameters = {"prompt_file": list_file_names(prompt_file), "text_column": text_column}
        self.contents: list[Any] = list(self.texts)
        """The text or the chat messages of each prompt that must be tokenized."""
        self.stored_rows: list[int] = []
        """The store's rows of the remaining prompts, whose stored token ids are reused."""
        self._argument_count, self._source_table = len(self.texts), pd.DataFrame()
        unfilled_count, file_formats = None, list[PromptFormat]()
        if prompt_file is not None:
            prompt_table, is_filled = self._read_file(prompt_file, text_column, use_template)
            unfilled_count = len(self.texts) if is_filled else None
            selected = prompt_table.table.iloc[select_rows(prompt_table.table, where)]
            is_text_renamed = is_filled or prompt_table.uses_other_text_column(text_column)
            self._source_table = restore_text_column(selected, is_text_renamed)
            self.contents += [prompt_table.chats.get(row, text) for row, text in selected["text"].items()]
            self.texts += selected["text"].tolist()
            self.notes += prompt_table.notes
            file_formats = [] if raw else self._fill_formats(prompt_table)
        elif where or (default_to_store and not self.texts):
            rows = select_rows(store.prompts, where).tolist()
            self._source_table = restore_text_column(store.prompts.iloc[rows], session.has_template)
            self.texts += store.prompts["text"].iloc[rows].tolist()
            self.contents, self.stored_rows = (list(self.texts), []) if raw else (self.contents, rows)
        if not self.texts:
            raise InputError("A prompt is required: pass --prompt TEXT or --prompts FILE, or select rows with --where.")
        shared_count = len(self.contents) - len(file_formats)
        self.formats = [PromptFormat() if raw else session.formatter.shared_format] * shared_count + file_formats
        """The chat settings of each of `contents`."""
        if use_template and not raw:
            if shared_count and session.formatter.has_system_fields:
                self.notes.append("The store's system messages come from a column, which these prompts lack.")
            indices = [
                index for index, content in enumerate(self.contents[:unfilled_count]) if isinstance(content, str)
            ]
            filled_texts, notes = session.fill_template([self.contents[index] for index in indices])
            for index, text in zip(indices, filled_texts, strict=True):
                self.contents[index] = self.texts[index] = text
            self.notes += notes

    def _read_file(self, source: PromptSource, text_column: str | None, use_template: bool) -> tuple[PromptTable, bool]:
        """Also return whether the store's template was applied, which it is if the file has its columns."""
        session = self.session
        is_chat = session.stored_format.chat and not self.raw
        read_table = partial(read_prompts, source, chat=is_chat, is_legacy=session.is_legacy)
        template = session.store.manifest.options.get("template") or ""
        # `fill_template` applies a template of `text` alone, to the texts that do not have its form yet.
        has_other_fields = any(name.casefold() != "text" for name in list_field_names(template))
        if not has_other_fields or self.raw or text_column or not use_template:
            return read_table(text_column=text_column), False
        try:
            return read_table(template=template), True
        except UnknownFieldError:
            with suppress(InputError):  # the file has no text column either
                return read_table(), False
            raise

    def _fill_formats(self, prompts: PromptTable) -> list[PromptFormat]:
        """The selected rows' own system messages and tools. Empty if the file lacks a column of `--system`."""
        session = self.session
        try:
            formatter = RowFormatter(
                replace(session.stored_format, prefill=None), list(prompts.table), is_legacy=session.is_legacy
            )
        except UnknownFieldError:
            return []
        self.notes += formatter.notes
        formats = formatter.fill_rows(self._source_table, prompts.json_columns)
        return [replace(item, prefill=session.formatter.shared_format.prefill) for item in formats]

    @cached_property
    def token_ids(self) -> list[list[int]]:
        stored_ids = [self.session.get_stored_prompt(row)[0] for row in self.stored_rows]
        return self.session.encode(self.contents, raw=self.raw, row_formats=self.formats) + stored_ids

    @cached_property
    def table(self) -> pd.DataFrame:
        """Each prompt's `id` and other columns, as in its file. A prompt given as an argument has only an `id`."""
        id_prefix = "prompt-" if len(self._source_table) else ""
        arguments = pd.DataFrame({"id": [f"{id_prefix}{index}" for index in range(self._argument_count)]}, dtype="str")
        return pd.concat([arguments, self._source_table], ignore_index=True)

    def get_cache_key(self) -> list[Any]:
        """Together with the store's options and tokens, this determines `token_ids`."""
        return [self.contents, self.stored_rows, [[item.system, item.chat_options] for item in self.formats]]

    def require_columns(self, name: str) -> None:
        """Raise if a prompt was given as an argument, and so lacks the column `name`."""
        if self._argument_count:
            raise InputError(f"--prompt has no column {name!r}. Pass --prompts FILE, or select rows with --where.")

    def find_field(self, name: str) -> Field:
        self.require_columns(name)
        return find_field(list(self.table), name)

    def attach_columns(self, result: Result, prompt_indices: np.ndarray) -> Result:
        """Append each row's prompt's columns, with the prefix `prompt_` where the result has one of that name.

        They are not cached, so a new annotation does not invalidate a result that needs the model.
        """
        columns = {}
        for name, values in self.table.drop(columns=["id", "text"], errors="ignore").items():
            while name in result.rows or name in columns:
                name = f"prompt_{name}"
            columns[name] = values.array[prompt_indices]
        result.rows = pd.concat([result.rows, pd.DataFrame(columns, result.rows.index)], axis=1)
        result.summary["prompt_columns"] = list(columns)
        return result


def list_file_names(source: PromptSource | None) -> list[str]:
    """Return the names under which a result records prompt files: no directory, host or query."""
    paths = [] if source is None else source if isinstance(source, list | tuple) else [source]
    locations = (os.fspath(path) if isinstance(path, str | os.PathLike) else "TABLE" for path in paths)
    return [PurePath(urlsplit(location).path if "://" in location else location).name for location in locations]
