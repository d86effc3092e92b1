"""The pairs of prompts of `inject patch`, with each pair's metric and aligned tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from basinscope.core.errors import InputError
from basinscope.injection.metrics import MetricChoice, MetricSpec, TokenTexts, to_text_list
from basinscope.injection.session import InjectionSession
from basinscope.model.answers import AnswerQuery, tokenize_answers
from basinscope.prompts.columns import flag_missing
from basinscope.prompts.fields import find_field, read_answer
from basinscope.prompts.selection import find_column, find_rows_by_id, select_rows
from basinscope.store.reader import StoreReader


@dataclass
class PatchPair:
    session: InjectionSession
    source_id: str
    target_id: str
    source_row: int
    target_row: int
    answers: list[str]
    """The texts of `--target-column` and `--against-column`, as far as those are given."""
    metric: MetricSpec
    """Its answers have no prefix until `AnswerOptions.add_prefixes` has run."""

    @cached_property
    def source_tokens(self) -> list[int]:
        return self.session.get_stored_prompt(self.source_row)[0]

    @cached_property
    def target_tokens(self) -> list[int]:
        return self.session.get_stored_prompt(self.target_row)[0]

    @property
    def aligned_length(self) -> int:
        """The number of final tokens that can be patched. A first token, an attention sink, matches only another."""
        shorter, longer = sorted([len(self.source_tokens), len(self.target_tokens)])
        return shorter - (shorter < longer)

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

    def read_answers(self, source: pd.Series, target: pd.Series) -> list[str]:
        """Columns are read from the source's row. If both are one column, `against` is read from the target's."""
        names = [name for name in (self.target_column, self.against_column) if name is not None]
        fields = [find_field(list(source.index), name) for name in names]
        answers = []
        for field, prompt in zip(fields, (source, target if len(set(fields)) == 1 else source), strict=False):
            answers.append(read_answer(prompt.to_dict(), field, f"Prompt {prompt['id']!r}"))
            if not answers[-1].strip(" "):
                raise InputError(
                    f"Prompt {prompt['id']!r} has no answer in column {field.name!r}. Add one, or omit its pair."
                )
        return answers

    def create_metric(self, answers: Sequence[str], source_id: str, target_id: str) -> MetricSpec:
        target = self.target if self.target_column is None else answers[0]
        against = self.against if self.against_column is None else answers[-1]
        try:
            return MetricSpec(self.metric, target, against)
        except InputError as error:
            if answers:
                error.add_note(f"The pair is {source_id!r} and {target_id!r}.")
            raise

    def add_prefixes(self, pairs: Sequence[PatchPair]) -> None:
        """One prefix serves both answers of a pair, after both of its prompts."""
        if not pairs[0].answers:
            return
        queries = [
            AnswerQuery(pair.target_id, [pair.source_tokens, pair.target_tokens], pair.answers) for pair in pairs
        ]
        for pair, tokenized in zip(
            pairs, tokenize_answers(pairs[0].session.model, queries, self.answer_prefix), strict=True
        ):
            pair.metric = self.create_metric(tokenized.texts, pair.source_id, pair.target_id)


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
    prompts, pairs = session.store.prompts, []
    source_rows, target_rows = (find_rows_by_id(prompts, ids) for ids in zip(*id_pairs, strict=True))
    for (source_id, target_id), source_row, target_row in zip(id_pairs, source_rows, target_rows, strict=True):
        texts = answers.read_answers(prompts.iloc[source_row], prompts.iloc[target_row])
        metric = answers.create_metric(texts, source_id, target_id)
        pairs.append(PatchPair(session, source_id, target_id, source_row, target_row, texts, metric))
    return pairs
