"""The pairs of prompts of `inject patch`, with their tokens, spans and metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError
from basinscope.injection.metrics import MetricSpec
from basinscope.injection.prompt_metrics import PromptMetric
from basinscope.injection.session import InjectionSession
from basinscope.injection.token_positions import TokenLocator
from basinscope.model.answers import AnswerQuery, TokenizedAnswers, tokenize_answers
from basinscope.prompts.columns import flag_missing
from basinscope.prompts.conversations import parse_messages
from basinscope.prompts.fields import Field, find_field, read_answer
from basinscope.prompts.selection import find_column, find_rows_by_id, select_rows
from basinscope.store.reader import StoreReader
from basinscope.store.schema.token_choices import replace_span_column
from basinscope.tokenization.table_builder import restore_text_column


class PatchPrompt(NamedTuple):
    id: str
    row: int | None
    """Its row in the store. None for the text of `--source-text-column`, which has no stored states."""
    token_ids: list[int]
    span: range
    """The tokens that `--position` names. Empty if it gives numbers."""


class PatchPair(NamedTuple):
    source: PatchPrompt
    target: PatchPrompt
    metric: PromptMetric | None
    """None for `kl`, which depends on the source's logits."""
    answers: dict[str, list[str]]
    """The texts of `target` and `against`, with their prefix."""


@dataclass(frozen=True)
class PairOptions:
    """The options that give each target its source."""

    pairs: Sequence[Sequence[str]]
    source_column: str | None
    source_text_column: str | None
    source_span_column: str | None
    where: list[str]

    def validate(self, metric: MetricSpec) -> None:
        count = bool(self.pairs) + (self.source_column is not None) + (self.source_text_column is not None)
        if count > 1 or not (count or "target_column" in metric.columns):
            raise InputError(
                "Pass either --pair SOURCE TARGET, --source-column or --source-text-column. Without them, "
                "--target-column pairs prompts whose answers differ."
            )
        if self.pairs and self.where:
            raise InputError("--where selects the targets, so --pair does not take it.")


class PairTable:
    """The rows and answers of the pairs, which need no model. `tokenize` needs the tokenizer."""

    def __init__(self, session: InjectionSession, options: PairOptions, metric: MetricSpec) -> None:
        self._session, self._options, self._metric, prompts = session, options, metric, session.store.prompts
        self._fields = [find_field(list(prompts), name) for name in metric.columns.values()]
        self.notes = list[str]()
        self._source_texts: list[Any] | None = None
        """The text or the messages of each source, if `--source-text-column` gives them."""
        if options.source_text_column is not None:
            self._source_rows = self._target_rows = self._read_source_texts(options.source_text_column)
        elif options.pairs or options.source_column is not None:
            id_pairs = options.pairs or _list_column_pairs(session.store, str(options.source_column), options.where)
            self._source_rows, self._target_rows = (
                list(find_rows_by_id(prompts, ids)) for ids in zip(*id_pairs, strict=True)
            )
        else:
            self._target_rows = select_rows(prompts, options.where).tolist()
            self._source_rows = self._choose_source_rows()
        self._sources, self._targets = prompts.iloc[self._source_rows], prompts.iloc[self._target_rows]

    def get_cache_key(self, choice: str | None) -> list[Any]:
        """Return the cells that the pairs depend on, which `annotate` can change. `choice` names their spans."""
        key = [self._sources["id"].tolist(), self._targets["id"].tolist(), self._answers, self._source_texts]
        if choice is None:
            return key
        source_locator, target_locator = self._create_locators(choice)
        return [*key, source_locator.get_cache_key(self._sources), target_locator.get_cache_key(self._targets)]

    def tokenize(self, choice: str | None) -> list[PatchPair]:
        """One prefix serves both answers of a pair, after both of its prompts."""
        source_locator, target_locator = (None, None) if choice is None else self._create_locators(choice)
        targets = self._read_stored_prompts(self._target_rows, target_locator)
        sources = (
            self._read_stored_prompts(self._source_rows, source_locator)
            if self._source_texts is None
            else self._encode_source_texts(self._source_texts, source_locator)
        )
        queries = [
            AnswerQuery(target.id, [source.token_ids, target.token_ids], answers)
            for source, target, answers in zip(sources, targets, self._answers, strict=True)
        ]
        answers = (
            tokenize_answers(self._session.model, queries, self._metric.answer_prefix)
            if self._fields
            else [TokenizedAnswers([], [])] * len(queries)
        )
        return list(map(self._create_pair, sources, targets, answers, strict=True))

    def _read_source_texts(self, name: str) -> list[int]:
        """Return the rows that have one."""
        session = self._session
        if len(self._fields) > len(set(self._fields)):
            raise InputError(
                "With --source-text-column, both answers come from one row. Pass two different columns as "
                "--target-column and --against-column."
            )
        cells = _select_cells(session.store, name, self._options.where, "--source-text-column", "a text")
        conversations = [
            parse_messages(cell, f"Column {name!r}", is_legacy=session.is_legacy)
            if session.stored_format.chat
            else None
            for cell in cells
        ]
        texts, notes = session.fill_template(cells.tolist())
        self._source_texts = [messages or text for messages, text in zip(conversations, texts, strict=True)]
        self.notes += notes
        return cells.index.tolist()

    def _choose_source_rows(self) -> list[int]:
        """Each target's source is the next selected prompt that has another answer, and the first follows the last."""
        records = self._session.store.prompts.iloc[self._target_rows].to_dict("records")
        answers = np.array([_read_answer(record, self._fields[0]).strip() for record in records], dtype=object)
        if not len(run_starts := np.flatnonzero(answers != np.roll(answers, 1))):
            raise InputError(
                f"Every selected prompt has the answer {answers[0]!r}, so none has a source with another. Change "
                "--where, or pass --source-text-column."
            )
        self.notes.append(f"Each prompt's source is the next one with another {self._fields[0].name!r}.")
        next_runs = run_starts.searchsorted(np.arange(len(answers)), side="right") % len(run_starts)
        return [self._target_rows[index] for index in run_starts[next_runs]]

    @cached_property
    def _answers(self) -> list[list[str]]:
        """Columns are read from the source's row. If both are one column, `against` is read from the target's."""
        columns, all_answers = list(dict.fromkeys(["id", *(field.column for field in self._fields)])), []
        is_one_column = len(set(self._fields)) == 1
        sources, targets = (table[columns].to_dict("records") for table in (self._sources, self._targets))
        for source, target in zip(sources, targets, strict=True):
            answers = list(map(_read_answer, (source, target if is_one_column else source), self._fields, strict=False))
            texts = self._merge_answers(answers)
            if overlap := set(texts["target"]) & set(texts["against"]):
                raise InputError(
                    f"{min(overlap)!r} is in both --target and --against. The pair is {source['id']!r} and "
                    f"{target['id']!r}. Change an answer, or omit the pair."
                )
            all_answers.append(answers)
        return all_answers

    def _merge_answers(self, column_answers: Sequence[str]) -> dict[str, list[str]]:
        """The texts of both sides, each from its column or else from its option."""
        cells = {name: [text] for name, text in zip(self._metric.columns, column_answers, strict=True)}
        return {side: cells.get(f"{side}_column", self._metric.parameters[side]) for side in ("target", "against")}

    def _create_locators(self, choice: str) -> tuple[TokenLocator, TokenLocator]:
        """For the sources and the targets. Position 0 is matched by its own rule, so a span keeps it."""
        column = self._options.source_span_column
        source, target = (
            TokenLocator(self._session, name, "--position", includes_first_token=True)
            for name in (choice if column is None else replace_span_column(choice, column), choice)
        )
        return source, target

    def _read_stored_prompts(self, rows: list[int], locator: TokenLocator | None) -> list[PatchPrompt]:
        session, distinct_rows = self._session, list(dict.fromkeys(rows))
        spans = locator.locate_stored(distinct_rows) if locator else [range(0)] * len(distinct_rows)
        ids = session.store.prompts["id"].iloc[distinct_rows]
        prompts = {
            row: PatchPrompt(prompt_id, row, session.get_stored_prompt(row)[0], span)
            for row, prompt_id, span in zip(distinct_rows, ids, spans, strict=True)
        }
        return [prompts[row] for row in rows]

    def _encode_source_texts(self, contents: list[Any], locator: TokenLocator | None) -> list[PatchPrompt]:
        session = self._session
        table = restore_text_column(self._sources, session.has_template)
        formats = session.formatter.fill_rows(table)
        table = table.assign(id=table["id"] + f" ({self._options.source_text_column})")
        token_ids = session.encode(contents, row_formats=formats)
        try:
            spans = locator.locate_new(table, contents, formats) if locator else [range(0)] * len(contents)
        except InputError as error:
            if self._options.source_span_column is None:
                error.add_note("If the source has another span, name its column with --source-span-column.")
            raise
        return list(map(PatchPrompt, table["id"], [None] * len(table), token_ids, spans, strict=True))

    def _create_pair(self, source: PatchPrompt, target: PatchPrompt, answers: TokenizedAnswers) -> PatchPair:
        try:
            metric = self._metric.bind(self._session.model, answers.token_ids)
        except InputError as error:
            if answers.texts:
                error.add_note(f"The pair is {source.id!r} and {target.id!r}.")
            raise
        return PatchPair(source, target, metric, self._merge_answers(answers.texts))


def _read_answer(prompt: dict[Any, Any], field: Field) -> str:
    if not (answer := read_answer(prompt, field, f"Prompt {prompt['id']!r}")).strip(" "):
        raise InputError(f"Prompt {prompt['id']!r} has no answer in column {field.name!r}. Add one, or omit its pair.")
    return answer


def _select_cells(store: StoreReader, name: str, where: list[str], option: str, description: str) -> pd.Series:
    """The filled cells of the prompts that match `where`, indexed by their row."""
    prompts = store.prompts
    column, rows = find_column(prompts.columns, name), select_rows(prompts, where)
    cells = prompts[column].iloc[rows].set_axis(rows)
    if not len(cells := cells[~flag_missing(cells)]):
        raise InputError(f"No selected prompt has {description} in column {column!r}. Change {option} or --where.")
    return cells


def _list_column_pairs(store: StoreReader, source_column: str, where: list[str]) -> list[list[str]]:
    """Each prompt that matches `where` and has an id in `source_column` is the target of a pair."""
    cells = _select_cells(store, source_column, where, "--source-column", "an id")
    id_pairs = list(map(list, zip(cells, store.prompts["id"].iloc[cells.index], strict=True)))
    if "merged_from" not in store.provenance:
        return id_pairs
    ids = set(store.prompts["id"])
    return [[_resolve_merged_id(source_id, target_id, ids), target_id] for source_id, target_id in id_pairs]


def _resolve_merged_id(source_id: str, target_id: str, ids: set[str]) -> str:
    """Each `merge` may prefix the ids with `STORE/`, but not the cells that hold them. The target has that prefix."""
    parts = target_id.split("/")
    candidates = ("/".join([*parts[:count], source_id]) for count in range(len(parts)))
    return next((candidate for candidate in candidates if candidate in ids), source_id)
