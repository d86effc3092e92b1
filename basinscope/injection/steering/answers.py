"""Metrics of each prompt's own answers, which come from columns and may have several tokens."""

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
from basinscope.model.requests import LogitMetric, Request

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
        self._columns = [None if name is None else prompts.find_column(name) for name in columns]
        self.answers = [None if name is None else self._read_answers(name) for name in self._columns]
        """The texts of `--target-column` and of `--against-column`. None for a side that has no column."""

    @property
    def parameters(self) -> dict[str, Any]:
        columns = dict(zip(("target_column", "against_column"), self._columns, strict=True))
        return {**super().parameters, **columns, "answer_prefix": self._prefix}

    def _read_answers(self, column: str) -> list[str]:
        table = self._prompts.table
        answers = table[column].fillna("")
        if len(empty_ids := table["id"][answers.str.strip(" ") == ""]):
            raise InputError(
                f"Column {column!r} has an empty answer for {len(empty_ids):,} prompt(s): ids "
                f"{format_choices(empty_ids, 5)}. Fill it in, or select other prompts with --where."
            )
        return answers.tolist()

    @cached_property
    def _tokenized_answers(self) -> tuple[list[list[_Step]], int]:
        """Each prompt's steps, and the number of answers that were given a leading space."""
        model, all_steps, spaced_count = self._prompts.session.model, [], 0
        fixed_ids = [tuple(resolve_token_ids(model, texts)) for texts in (self._target, self._against)]
        prompt_ids = self._prompts.table["id"].tolist()
        for index, (prompt_id, token_ids) in enumerate(zip(prompt_ids, self._prompts.token_ids, strict=True)):
            sides = [[ids] if ids else [] for ids in fixed_ids]
            for side, answers in enumerate(self.answers):
                if answers is None:
                    continue
                if (prefix := self._prefix) is None:
                    prefix = " " if needs_leading_space(model.tokenizer.decode(token_ids[-4:]), answers[index]) else ""
                    spaced_count += len(prefix)
                sides[side] = [(token_id,) for token_id in model.tokenize_continuation(prefix + answers[index])]
                if not sides[side]:
                    raise InputError(
                        f"The answer {answers[index]!r} of prompt {prompt_id!r} has no tokens. Replace it."
                    )
            if sides[0] == sides[1]:
                raise InputError(f"Prompt {prompt_id!r} has the same answer as target and as against. Change one.")
            if model.clamp_max_new_tokens(token_ids, token_count := max(map(len, sides))) < token_count:
                raise InputError(
                    f"Prompt {prompt_id!r} and its answer of {token_count:,} tokens exceed the model's context of "
                    f"{model.context:,} tokens. Shorten one."
                )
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
        return [f'Added a leading space to {count:,} answer(s). --answer-prefix "" scores them as they are.']

    def combine_steps(self, values: np.ndarray, steps: Sequence[_Step]) -> float:
        """Return the metric of one trial, from the margin or the log probability of each of its `steps`."""
        if self.name == "margin":
            return values.min()
        log_value = values @ [step.sign for step in steps]
        return np.exp(log_value) if self.name == "prob" else log_value


def needs_leading_space(prompt: str, answer: str) -> bool:
    """Whether `answer` would otherwise join the prompt's last word or follow a colon, in a script that has case."""

    def is_cased(character: str) -> bool:
        return character.islower() or character.isupper()

    last, first = prompt[-1:], answer[0]
    if is_cased(first):
        return is_cased(last) or last.isdigit() or last in (":", "?")
    return first.isdigit() and (is_cased(last) or last == "?" or (last == ":" and is_cased(prompt[-2:-1])))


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
