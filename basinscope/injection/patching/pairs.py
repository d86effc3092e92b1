"""The pairs of prompts of `inject patch`, with each pair's metric and aligned tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from basinscope.core.errors import InputError
from basinscope.injection.metrics import MetricChoice, MetricSpec, TokenTexts, to_text_list
from basinscope.injection.replay import is_imported
from basinscope.injection.session import InjectionSession
from basinscope.injection.steering.answers import needs_leading_space
from basinscope.prompts.columns import flag_missing
from basinscope.prompts.selection import find_column, find_rows_by_id, select_rows
from basinscope.store.reader import StoreReader


@dataclass
class PatchPair:
    session: InjectionSession
    source_id: str
    target_id: str
    source_row: int
    target_row: int
    metric: MetricSpec

    @cached_property
    def source_tokens(self) -> list[int]:
        return self.session.get_stored_prompt(self.source_row)[0]

    @cached_property
    def target_tokens(self) -> list[int]:
        return self.session.get_stored_prompt(self.target_row)[0]

    @property
    def aligned_length(self) -> int:
        """The number of final tokens that both prompts have."""
        return min(len(self.source_tokens), len(self.target_tokens))

    def is_in_shared_prefix(self, offset: int) -> bool:
        """Whether the prompts have the same tokens up to `offset`, a negative index, and thus the same states there."""
        stop = offset + 1 or None
        return self.source_tokens[:stop] == self.target_tokens[:stop]


@dataclass
class AnswerOptions:
    """The metric, whose tokens are either the same for all pairs or taken from columns."""

    metric: MetricChoice | None
    target: TokenTexts
    against: TokenTexts
    target_column: str | None
    against_column: str | None
    answer_prefix: str | None

    def __post_init__(self) -> None:
        for option, texts, column in (
            ("--target", self.target, self.target_column),
            ("--against", self.against, self.against_column),
        ):
            if to_text_list(texts) and column is not None:
                raise InputError(f"Pass either {option} or {option}-column, not both.")
        if self.answer_prefix is not None and self.target_column is None and self.against_column is None:
            raise InputError("--answer-prefix requires --target-column or --against-column.")

    def describe(self, metric_name: str) -> dict[str, Any]:
        texts = {"target": to_text_list(self.target), "against": to_text_list(self.against)}
        return vars(self) | texts | {"metric": metric_name}

    def create_metric(self, source: pd.Series, target: pd.Series, target_text: str) -> MetricSpec:
        """Columns are read from the source's row. If both are one column, `against` is read from the target's."""
        target_column, against_column = (
            None if name is None else find_column(source.index, name)
            for name in (self.target_column, self.against_column)
        )
        answers = [self.target, self.against]
        if target_column is not None:
            answers[0] = self._read_answer(source, target_column, target_text)
        if against_column is not None:
            answers[1] = self._read_answer(
                target if against_column == target_column else source, against_column, target_text
            )
        try:
            return MetricSpec(self.metric, *answers)
        except InputError as error:
            if target_column or against_column:
                error.add_note(f"The pair is {source['id']!r} and {target['id']!r}.")
            raise

    def _read_answer(self, prompt: pd.Series, column: str, preceding_text: str) -> str:
        if not (answer := str(prompt[column])).strip(" "):
            raise InputError(f"Prompt {prompt['id']!r} has no answer in column {column!r}. Add one, or omit its pair.")
        if self.answer_prefix is not None:
            return self.answer_prefix + answer
        return f" {answer}" if needs_leading_space(preceding_text, answer) else answer


def list_column_pairs(store: StoreReader, source_column: str, where: list[str]) -> list[list[str]]:
    """Each prompt that matches `where` and has an id in `source_column` is the target of a pair."""
    prompts = store.prompts
    targets = prompts.iloc[select_rows(prompts, where)]
    column = find_column(prompts.columns, source_column)
    if not (id_pairs := targets.loc[~flag_missing(targets[column]), [column, "id"]].to_numpy().tolist()):
        raise InputError(f"No selected prompt has an id in column {column!r}. Change --source-column or --where.")
    if "merged_from" not in store.provenance:
        return id_pairs
    ids = set(prompts["id"])
    return [[_resolve_merged_id(source_id, target_id, ids), target_id] for source_id, target_id in id_pairs]


def _resolve_merged_id(source_id: str, target_id: str, ids: set[str]) -> str:
    """Each `merge` may prefix the ids with `STORE/`, but not the cells that hold them. The target has that prefix."""
    parts = target_id.split("/")
    candidates = ("/".join([*parts[:count], source_id]) for count in range(len(parts)))
    return next((candidate for candidate in candidates if candidate in ids), source_id)


def build_pairs(
    session: InjectionSession, id_pairs: Sequence[Sequence[str]], answers: AnswerOptions
) -> list[PatchPair]:
    store, prompts, pairs = session.store, session.store.prompts, []
    rendered_texts = prompts["text"].to_numpy() if is_imported(store) else store.tokens.text
    source_rows, target_rows = (find_rows_by_id(prompts, ids) for ids in zip(*id_pairs, strict=True))
    for (source_id, target_id), source_row, target_row in zip(id_pairs, source_rows, target_rows, strict=True):
        metric = answers.create_metric(prompts.iloc[source_row], prompts.iloc[target_row], rendered_texts[target_row])
        pairs.append(PatchPair(session, source_id, target_id, source_row, target_row, metric))
    return pairs
