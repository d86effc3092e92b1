"""Metrics of each prompt's own answers, which come from columns and may have several tokens."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from basinscope.core.errors import InputError, format_choices
from basinscope.injection.metrics import MetricChoice, MetricSpec, TokenTexts, resolve_token_ids
from basinscope.injection.steering.baselines import Baselines, get_baselines
from basinscope.injection.steering.prompts import SteeringPrompts
from basinscope.injection.steering.trials import Trial, TrialRunner
from basinscope.model.answers import AnswerQuery, tokenize_answers
from basinscope.model.requests import LogitMetric, Request
from basinscope.prompts.fields import Field, read_answer

_ANSWER_METRICS = ("prob", "logit-diff", "margin")


class _Step(NamedTuple):
    """One token of an answer, to be scored after the prompt and the answer's earlier tokens."""

    prefix_ids: list[int]
    token_ids: tuple[int, ...]
    """One token of an answer, or all the alternatives of `--target` or `--against`."""
    sign: int
    """1 for the target, and -1 for the answer that it is compared with."""


class AnswerMetric(MetricSpec):
    """The validated `--metric`, where `--target-column` or `--against-column` replaces the fixed tokens."""

    def __init__(
        self,
        choice: MetricChoice | None,
        target: TokenTexts,
        against: TokenTexts,
        columns: tuple[str | None, str | None],
        prefix: str | None,
        prompts: SteeringPrompts,
    ) -> None:
        if choice not in (None, *_ANSWER_METRICS):
            raise InputError(f"With --target-column or --against-column, --metric is {', '.join(_ANSWER_METRICS)}.")
        if (target and columns[0] is not None) or (against and columns[1] is not None):
            raise InputError("Pass one of --target and --target-column, and one of --against and --against-column.")
        # The base class checks that the metric has the sides that it needs.
        placeholders = [None if name is None else f"column {name}" for name in columns]
        super().__init__(choice, target or placeholders[0], against or placeholders[1])
        self._target, self._against = (
            texts if name is None else [] for texts, name in zip((self._target, self._against), columns, strict=True)
        )
        self._prompts, self._prefix = prompts, prefix
        fields = [None if name is None else prompts.find_field(name) for name in columns]
        self._columns = [field and field.name for field in fields]
        self.answers = [field and self._read_answers(field) for field in fields]
        """The texts of `--target-column` and of `--against-column`. None for a side that has no column."""

    @property
    def parameters(self) -> dict[str, Any]:
        columns = dict(zip(("target_column", "against_column"), self._columns, strict=True))
        return {**super().parameters, **columns, "answer_prefix": self._prefix}

    def _read_answers(self, field: Field) -> list[str]:
        table = self._prompts.table
        cells = zip(table["id"], table[field.column].fillna(""), strict=True)
        answers = [read_answer({field.column: cell}, field, f"Prompt {prompt_id!r}") for prompt_id, cell in cells]
        if len(empty_ids := table["id"][[not answer.strip(" ") for answer in answers]]):
            raise InputError(
                f"Column {field.name!r} has an empty answer for {len(empty_ids):,} prompt(s): ids "
                f"{format_choices(empty_ids, 5)}. Fill it in, or select other prompts with --where."
            )
        return answers

    @cached_property
    def _tokenized_answers(self) -> tuple[list[list[_Step]], int]:
        """Each prompt's steps, and the number of answers that were given a leading space."""
        model, all_steps, spaced_count = self._prompts.session.model, [], 0
        fixed_ids = [tuple(resolve_token_ids(model, texts)) for texts in (self._target, self._against)]
        row_answers = zip(*(answers for answers in self.answers if answers is not None), strict=True)
        rows = zip(self._prompts.table["id"], self._prompts.token_ids, row_answers, strict=True)
        queries = [AnswerQuery(prompt_id, [token_ids], answers) for prompt_id, token_ids, answers in rows]
        for query, tokenized in zip(queries, tokenize_answers(model, queries, self._prefix), strict=True):
            column_sides = ([(token_id,) for token_id in token_ids] for token_ids in tokenized.token_ids)
            sides = [
                ([ids] if ids else []) if answers is None else next(column_sides)
                for ids, answers in zip(fixed_ids, self.answers, strict=True)
            ]
            if sides[0] == sides[1]:
                raise InputError(
                    f"Prompt {query.prompt_id!r} has the same answer as target and as against. Change one."
                )
            if self._prefix is None:
                spaced_count += sum(map(operator.ne, tokenized.texts, query.answers, strict=True))
            all_steps.append(
                [
                    _Step([ids[0] for ids in side[:position]], side[position], sign)
                    for side, sign in zip(sides, (1, -1), strict=True)
                    for position in range(len(side))
                ]
            )
        return all_steps, spaced_count

    @property
    def steps(self) -> list[list[_Step]]:
        return self._tokenized_answers[0]

    def list_notes(self) -> list[str]:
        if not (count := self._tokenized_answers[1]):
            return []
        return [f"Added a leading space to {count:,} answer(s), which the unsteered model finds likelier with it."]

    def combine_steps(self, values: np.ndarray, steps: Sequence[_Step]) -> float:
        """Return the metric of one trial, from the margin or the log probability of each of its `steps`."""
        if self.name == "margin":
            return values.min()
        log_value = values @ [step.sign for step in steps]
        return np.exp(log_value) if self.name == "prob" else log_value


@dataclass
class AnswerTrialRunner(TrialRunner):
    """Runs one request for each token of an answer. The engine computes their shared prefix once."""

    metric: AnswerMetric

    @cached_property
    def baselines(self) -> Baselines:
        values = self.evaluate((index, ()) for index in range(len(self.prompts.texts)))
        return get_baselines(self.prompts, None, self.component)._replace(values=values)

    def check_inputs(self) -> object:
        return self.metric.steps

    def evaluate(self, trials: Iterable[Trial], trial_count: int = 0, metric: LogitMetric | None = None) -> np.ndarray:
        from basinscope.model.logit_metrics import create_log_probability_metric, create_margin_metric

        if metric:
            return super().evaluate(trials, trial_count, metric)
        get_step_metric = cache(create_margin_metric if self.metric.name == "margin" else create_log_probability_metric)
        steps, trial_steps = self.metric.steps, list[list[_Step]]()

        def generate_requests() -> Iterable[Request]:
            for index, edits in trials:
                token_ids = self.prompts.token_ids[index]
                # A negative position would count from the end of the answer's tokens.
                pinned_edits = [e if e.newest else replace(e, position=e.position % len(token_ids)) for e in edits]
                trial_steps.append(steps[index])
                for step in steps[index]:
                    yield Request(token_ids + step.prefix_ids, pinned_edits, metric=get_step_metric(step.token_ids))

        values = self._run_requests(generate_requests(), trial_count * sum(map(len, steps)) // len(steps))
        trial_values = np.split(values, np.cumsum(list(map(len, trial_steps)))[:-1])
        return np.array(list(map(self.metric.combine_steps, trial_values, trial_steps, strict=True)))
