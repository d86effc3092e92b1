"""Gives each steered prompt its metric: of the fixed answers, or of its own from the columns."""

import operator
from functools import cached_property

import pandas as pd

from basinscope.core.errors import InputError, format_choices
from basinscope.injection.metrics import MetricSpec
from basinscope.injection.prompt_metrics import PromptMetric
from basinscope.injection.steering.prompts import SteeringPrompts
from basinscope.model.answers import AnswerQuery, TokenizedAnswers, tokenize_answers
from basinscope.prompts.fields import Field, read_answer


def read_answer_column(table: pd.DataFrame, field: Field) -> list[str]:
    """Return each row's answer. An empty one is an error that names its prompt."""
    cells = zip(table["id"], table[field.column].fillna(""), strict=True)
    answers = [read_answer({field.column: cell}, field, f"Prompt {prompt_id!r}") for prompt_id, cell in cells]
    if len(empty_ids := table["id"][[not answer.strip(" ") for answer in answers]]):
        raise InputError(
            f"Column {field.name!r} has an empty answer for {len(empty_ids):,} prompt(s): ids "
            f"{format_choices(empty_ids, 5)}. Fill it in, or select other prompts with --where."
        )
    return answers


class PromptAnswers:
    def __init__(self, prompts: SteeringPrompts, spec: MetricSpec) -> None:
        self._prompts, self._spec = prompts, spec
        columns = [read_answer_column(prompts.table, prompts.find_field(name)) for name in spec.columns.values()]
        self.texts = list(zip(*columns, strict=True))
        """For each prompt, its cell of each of `spec.columns`. Empty if there are no such columns."""

    @cached_property
    def _tokenized(self) -> list[TokenizedAnswers]:
        rows = zip(self._prompts.table["id"], self._prompts.token_ids, self.texts, strict=True)
        queries = [AnswerQuery(prompt_id, [token_ids], answers) for prompt_id, token_ids, answers in rows]
        return tokenize_answers(self._prompts.session.model, queries, self._spec.answer_prefix)

    @cached_property
    def metrics(self) -> list[PromptMetric]:
        """One for each prompt. Empty for `kl`, which depends on the baseline logits."""
        model = self._prompts.session.model
        if not self.texts:
            return [metric] * len(self._prompts.texts) if (metric := self._spec.bind(model)) else []
        metrics = []
        for prompt_id, answers in zip(self._prompts.table["id"], self._tokenized, strict=True):
            try:
                metrics.append(self._spec.bind(model, answers.token_ids))
            except InputError as error:
                raise InputError(f"Prompt {prompt_id!r}: {error.args[0]}") from error
        return list(filter(None, metrics))

    def list_notes(self) -> list[str]:
        if not self.texts or self._spec.answer_prefix is not None:
            return []
        pairs = zip(self._tokenized, self.texts, strict=True)
        if not (count := sum(sum(map(operator.ne, tokenized.texts, texts, strict=True)) for tokenized, texts in pairs)):
            return []
        return [f"Added a leading space to {count:,} answer(s), which the unsteered model finds likelier with it."]
