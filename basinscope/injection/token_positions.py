"""Locates a token name, such as `span:COLUMN`, in the prompts of an injection, as `capture --tokens` does."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError
from basinscope.injection.replay import is_imported
from basinscope.injection.session import InjectionSession
from basinscope.model.chat_template import Messages
from basinscope.model.formatting import PromptFormat
from basinscope.prompts.conversations import parse_messages
from basinscope.store.schema.token_choices import get_span_column, has_stored_positions, resolve_span_column
from basinscope.store.schema.tokens import TokenTable
from basinscope.tokenization.table_builder import TokenTableBuilder


@dataclass(frozen=True)
class TokenLocator:
    """Gives the positions of `choice` in each prompt's token ids. It needs the tokenizer, but not the weights."""

    session: InjectionSession
    choice: str
    """A result of `parse_prompt_tokens`."""
    option: str
    """The option that error messages name."""
    includes_first_token: bool = False
    """Whether a span of several tokens may start at position 0, which a capture leaves out of its mean."""

    def get_cache_key(self, table: pd.DataFrame) -> list[str]:
        """Return the cells of `table` that the positions depend on, which `annotate` can change."""
        column = get_span_column(self._resolve_choice(table))
        return table[column].fillna("").tolist() if column in table else []

    def locate_new(
        self, table: pd.DataFrame, contents: Sequence[str | Messages], formats: Sequence[PromptFormat]
    ) -> list[range]:
        """`table` has the `id` and the columns of each of `contents`, which `formats` render.

        Its `text` is that of `restore_text_column`.
        """
        if not contents:
            return []
        self._require_chat(is_chat=formats[0].chat)
        choice = self._resolve_choice(table)
        builder = self._create_builder(choice, is_chat=formats[0].chat)
        return self._get_ranges(_build_tokens(builder, table, contents, formats), choice, table["id"])

    def locate_stored(self, rows: Sequence[int]) -> list[range]:
        """A span is located by rendering the stored prompt again, so the store need not have been captured with it."""
        store = self.session.store
        table = store.prompts.iloc[list(rows)]
        if is_imported(store):
            return self.locate_new(table, table["text"].tolist(), [self.session.formatter.shared_format] * len(table))
        choice, stored = self._resolve_choice(table), store.tokens.select_rows(np.array(rows, dtype=np.int64))
        self._require_chat(is_chat=self.session.stored_format.chat)
        # The store does not record whether `--text-column` renamed the file's `text` to `source_text`.
        is_ambiguous = get_span_column(choice) == "text" and "source_text" in table and not self.session.has_template
        if not has_stored_positions(choice) or not len(table) or (is_ambiguous and choice in stored.ranges):
            return self._get_ranges(stored, choice, table["id"])
        builder = self._create_builder(choice, is_chat=self.session.stored_format.chat)
        formatting = replace(builder.formatting, truncate=bool(store.manifest.options.get("truncate")))
        builder = replace(builder, formatting=formatting, is_text_renamed=self.session.has_template)
        formats = builder.fill_formats(table)
        contents = _recover_contents(builder, table, formats, stored)
        if None not in contents:
            return self._get_ranges(_build_tokens(builder, table, contents, formats), choice, table["id"])
        if choice in stored.ranges:
            return self._get_ranges(stored, choice, table["id"])
        raise InputError(
            f"The columns of stored prompt {table['id'].iloc[contents.index(None)]!r} no longer render to its tokens, "
            f"so {self.option} {choice} cannot be located in it. Capture it again with --tokens {choice}."
        )

    def _resolve_choice(self, table: pd.DataFrame) -> str:
        return resolve_span_column(self.choice, list(dict.fromkeys([*table, "text"])))

    def _require_chat(self, *, is_chat: bool) -> None:
        if self.choice in ("last-user", "response") and not is_chat:
            raise InputError(f"{self.option} {self.choice} needs prompts that were captured with --chat.")

    def _create_builder(self, choice: str, *, is_chat: bool) -> TokenTableBuilder:
        session = self.session
        formatting = session.stored_format if is_chat else PromptFormat(bos=session.stored_format.bos)
        return TokenTableBuilder(
            session.model,
            formatting,
            session.resolve_chat_time(formatting) if is_chat else None,
            [choice] if has_stored_positions(choice) else [],
            is_legacy=session.is_legacy,
            option=self.option,
            includes_first_token=self.includes_first_token,
        )

    def _get_ranges(self, tokens: TokenTable, choice: str, prompt_ids: pd.Series) -> list[range]:
        ranges = [tokens.get_range(choice, row) for row in range(len(prompt_ids))]
        for prompt_id, positions, length in zip(prompt_ids, ranges, tokens.lengths, strict=True):
            if positions.start < 0:
                raise InputError(
                    f"Prompt {prompt_id!r} has {length} token(s), and none for {self.option} {choice}. Choose other "
                    "tokens, or remove that prompt."
                )
        return ranges


def _build_tokens(
    builder: TokenTableBuilder, table: pd.DataFrame, contents: Sequence[Any], formats: Sequence[PromptFormat]
) -> TokenTable:
    table = table.reset_index(drop=True).fillna("")
    return builder.build(table if "text" in table else table.assign(text=""), dict(enumerate(contents)), formats)[0]


def _recover_contents(
    builder: TokenTableBuilder, table: pd.DataFrame, formats: Sequence[PromptFormat], stored: TokenTable
) -> list[str | Messages | None]:
    """For each row, the text or the conversation that renders to its `stored` tokens, or None.

    The store does not record which column a conversation was read from.
    """
    candidates = [
        (row, content)
        for row, cells in enumerate(table.to_dict("records"))
        for content in [*(_list_conversations(cells, builder.is_legacy) if formats[row].chat else ()), cells["text"]]
    ]
    builder, contents = replace(builder, range_choices=()), list[str | Messages | None]([None] * len(table))

    def compare_candidates(selected: Sequence[tuple[int, str | Messages]]) -> None:
        rows, selected_contents = zip(*selected, strict=True)
        tokens = _build_tokens(builder, table.iloc[list(rows)], selected_contents, [formats[row] for row in rows])
        for index, (row, content) in enumerate(selected):
            if contents[row] is None and tokens.get_ids(index) == stored.get_ids(row):
                contents[row] = content

    # A conversation of another column may not render at all, so those rows are compared one candidate at a time.
    for batch in [candidates] if len(candidates) == len(table) else ([candidate] for candidate in candidates):
        with suppress(InputError):
            compare_candidates(batch)
    return contents


def _list_conversations(cells: dict[Any, Any], is_legacy: bool) -> Iterator[Messages]:
    for cell in cells.values():
        with suppress(InputError):  # an unrelated column may hold invalid JSON
            if messages := parse_messages(cell, "A stored prompt", is_legacy=is_legacy):
                yield messages
