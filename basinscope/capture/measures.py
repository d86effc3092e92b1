"""`--measure` and `--target-column`: the columns that a capture computes from the model's logits."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, get_args

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError, format_choices
from basinscope.model.answers import AnswerQuery, list_answer_spellings
from basinscope.model.requests import Request, Response, Scoring
from basinscope.prompts.fields import find_field, read_answer
from basinscope.store.reader import StoreReader
from basinscope.store.schema.measures import MEASURE_COLUMNS, TARGET_COLUMNS, MeasureColumn, MeasureKey
from basinscope.store.schema.tokens import TokenTable
from basinscope.store.writing.writer import WindowArrays, WindowRequest

if TYPE_CHECKING:
    from basinscope.model.loading import Model

type _Readers = dict[MeasureColumn, Callable[[Sequence[Response]], float | str]]
"""For each column, the function from the responses of a prompt's requests to its value."""

# Enough of the prompt for a token to be decoded with its leading space.
_DECODING_CONTEXT_TOKENS = 8


@dataclass(frozen=True)
class MeasurePlan:
    columns: list[MeasureColumn]
    target_column: str | None
    answers: list[str]
    """With `target_column`, each prompt's answer, which may be empty."""
    prompt_ids: list[str]

    def list_notes(self) -> list[str]:
        if not (empty_count := self.answers.count("")):
            return []
        return [
            f"{empty_count:,} prompt(s) have no answer in {self.target_column!r}, so their target columns are blank."
        ]

    def add_answer_ids(self, window: WindowRequest, model: Model, tokens: TokenTable) -> WindowRequest:
        """Tokenize and validate the answers that the window needs. This does not load the weights."""
        if not any(MeasureKey(column) in window.array_keys for column in TARGET_COLUMNS):
            return window
        rows = [row for row in window.rows if self.answers[row]]
        queries = [AnswerQuery(self.prompt_ids[row], [tokens.get_ids(row)], [self.answers[row]]) for row in rows]
        spellings = dict(zip(rows, list_answer_spellings(model, queries), strict=True))
        return window._replace(
            answer_ids=[[item.token_ids[0] for item in spellings.get(row, ())] for row in window.rows]
        )


def plan_measures(
    names: Collection[str], target_column: str | None, table: pd.DataFrame, base: StoreReader | None
) -> MeasurePlan:
    """An append to `base` keeps its measures, and computes them for the new prompts."""
    if unknown_names := [name for name in names if name not in MEASURE_COLUMNS]:
        raise InputError(f"Unknown --measure {unknown_names[0]!r}. Use {' or '.join(MEASURE_COLUMNS)}.")
    columns = {column for name in names for column in MEASURE_COLUMNS[name]}
    columns.update(() if target_column is None else TARGET_COLUMNS)
    taken_names = list(table.columns)
    if base is not None:
        saved_names = [name for namespace, name in base.catalog.list_keys() if namespace == "column"]
        taken_names += [name for name in saved_names if name not in base.manifest.measures]
        columns.update(base.manifest.measures)
        target_column = base.manifest.target_column if target_column is None else target_column
    if conflicts := [name for name in taken_names if name.casefold() in columns]:
        raise InputError(
            f"The capture would write column {format_choices(conflicts)}, which the prompts already have. Rename it in "
            "the prompt file, or remove a saved one with results --delete."
        )
    prompt_ids, answers = table["id"].tolist(), []
    if target_column is not None:
        field = find_field(list(table), target_column)
        for prompt_id, cell in zip(prompt_ids, table[field.column], strict=True):
            answer = cell and read_answer({field.column: cell}, field, f"Prompt {prompt_id!r}")
            answers.append(answer if answer.strip(" ") else "")
        if not any(answers):
            raise InputError(f"Column {field.name!r} has no answer for any prompt. Choose another --target-column.")
        target_column = field.name
    return MeasurePlan(
        [name for name in get_args(MeasureColumn) if name in columns], target_column, answers, prompt_ids
    )


def list_measure_requests(
    model: Model, tokens: TokenTable, window: WindowRequest
) -> list[tuple[list[Request], Callable[[Sequence[Response]], WindowArrays]]]:
    """For each measure of the window: its requests, and the function that turns their responses into arrays."""
    if not (columns := {key.column for key in window.array_keys if isinstance(key, MeasureKey)}):
        return []
    prompts = list(map(tokens.get_ids, window.rows))
    measures = []
    if "loss" in columns:
        measures.append(list(map(_plan_loss, prompts)))
    if not columns.isdisjoint(MEASURE_COLUMNS["entropy"]):
        measures.append([_plan_entropy(model, prompt) for prompt in prompts])
    if not columns.isdisjoint(TARGET_COLUMNS):
        measures.append(list(map(_plan_target, prompts, window.answer_ids, strict=True)))
    return [
        ([request for requests, _ in plans for request in requests], partial(_create_arrays, plans, columns))
        for plans in measures
    ]


def _create_arrays(
    plans: Sequence[tuple[list[Request], _Readers]], columns: set[MeasureColumn], responses: Sequence[Response]
) -> WindowArrays:
    def read_column(column: MeasureColumn) -> np.ndarray:
        remaining = iter(responses)
        values = [readers[column](list(islice(remaining, len(requests)))) for requests, readers in plans]
        return np.array(values, object if column == "top_token" else np.float32)

    return {MeasureKey(column): partial(read_column, column) for column in plans[0][1] if column in columns}


def _plan_loss(prompt: list[int]) -> tuple[list[Request], _Readers]:
    if len(prompt) == 1:
        return [], {"loss": lambda _: np.nan}
    request = Request(prompt, scoring=Scoring(range(len(prompt) - 1), prompt[1:]))
    return [request], {"loss": lambda responses: -responses[0].read_scores().values.mean(dtype=np.float64)}


def _plan_entropy(model: Model, prompt: list[int]) -> tuple[list[Request], _Readers]:
    def read_top_token(responses: Sequence[Response]) -> str:
        top_ids = responses[0].read_scores().top_ids.tolist()
        text = model.decode_continuation(prompt[-_DECODING_CONTEXT_TOKENS:], top_ids)
        return text if text.strip() and text.isprintable() else repr(text)  # a blank cell would count as missing

    request = Request(prompt, scoring=Scoring(range(len(prompt) - 1, len(prompt))))
    return [request], {"entropy": lambda responses: responses[0].read_scores().values[0], "top_token": read_top_token}


def _plan_target(prompt: list[int], spellings: Sequence[list[int]]) -> tuple[list[Request], _Readers]:
    """Every spelling is scored in the capture's pass. As in `tokenize_answers`, the likeliest is the answer."""

    def read_log_probability(responses: Sequence[Response]) -> float:
        return max((response.read_scores().values.sum(dtype=np.float64) for response in responses), default=np.nan)

    def read_correctness(responses: Sequence[Response]) -> float:
        greedy_ids = [response.read_scores().top_ids.tolist() for response in responses]
        return max((float(ids == answer) for ids, answer in zip(greedy_ids, spellings, strict=True)), default=np.nan)

    start = len(prompt) - 1
    requests = [Request(prompt + ids[:-1], scoring=Scoring(range(start, start + len(ids)), ids)) for ids in spellings]
    return requests, {"target_logprob": read_log_probability, "target_correct": read_correctness}
