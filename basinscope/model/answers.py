"""Converts each prompt's answers to the tokens that continue it, with the prefix that the model finds likelier."""

from collections.abc import Sequence
from functools import cache
from itertools import batched
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from basinscope.core.errors import InputError
from basinscope.model.requests import Request

if TYPE_CHECKING:
    from basinscope.model.loading import Model

_QUERIES_PER_BATCH = 512


class AnswerQuery(NamedTuple):
    """Answers that are compared with each other, and so share one prefix."""

    prompt_id: str
    prompts: Sequence[Sequence[int]]
    """The token ids that the answers follow: one prompt, or both of a pair."""
    answers: Sequence[str]


class TokenizedAnswers(NamedTuple):
    texts: list[str]
    """Each answer with its prefix."""
    token_ids: list[list[int]]


def tokenize_answers(model: Model, queries: Sequence[AnswerQuery], prefix: str | None = None) -> list[TokenizedAnswers]:
    """Without `prefix`, a query's answers get a space if that raises their total probability in the unedited model.

    Every query is validated before the weights are loaded.
    """
    candidates, selected = list_answer_spellings(model, queries, prefix), []
    for batch in batched(zip(queries, candidates, strict=True), _QUERIES_PER_BATCH, strict=False):
        selected += _select_likeliest(model, batch)
    return selected


def list_answer_spellings(
    model: Model, queries: Sequence[AnswerQuery], prefix: str | None = None
) -> list[list[TokenizedAnswers]]:
    """The candidates of `tokenize_answers` for each query. An answer that starts with whitespace gets no more."""
    tokenize = cache(model.tokenize_continuation)
    candidates = []
    for query in queries:
        as_given = tuple((prefix or "") + answer for answer in query.answers)
        spaced = tuple(answer if answer[:1].isspace() else f" {answer}" for answer in query.answers)
        spellings = dict.fromkeys([as_given, spaced] if prefix is None else [as_given])
        tokenized = [TokenizedAnswers(list(texts), list(map(tokenize, texts))) for texts in spellings]
        candidates.append(_filter_candidates(model, query, tokenized))
    return candidates


def _filter_candidates(model: Model, query: AnswerQuery, candidates: list[TokenizedAnswers]) -> list[TokenizedAnswers]:
    """Return those that fit the model's context after every prompt."""
    if not all(token_ids for candidate in candidates for token_ids in candidate.token_ids):
        raise InputError(f"An answer of prompt {query.prompt_id!r} has no tokens. Replace it.")
    lengths, prompt = [max(map(len, item.token_ids)) for item in candidates], max(query.prompts, key=len)
    max_length = model.clamp_max_new_tokens(prompt, max(lengths))
    if min(lengths) > max_length:
        raise InputError(
            f"Prompt {query.prompt_id!r} and its answer of {min(lengths):,} tokens exceed the model's context of "
            f"{model.context:,} tokens. Shorten one."
        )
    return [candidate for candidate, length in zip(candidates, lengths, strict=True) if length <= max_length]


def _select_likeliest(
    model: Model, batch: Sequence[tuple[AnswerQuery, list[TokenizedAnswers]]]
) -> list[TokenizedAnswers]:
    """Runs one request for each token of an answer. The engine computes their shared prefix once."""
    from basinscope.model.logit_metrics import create_log_probability_metric

    get_metric = cache(lambda token_id: create_log_probability_metric([token_id]))
    sequences = [
        (query_index, candidate_index, prompt, token_ids)
        for query_index, (query, candidates) in enumerate(batch)
        for candidate_index, candidate in enumerate(candidates if len(candidates) > 1 else ())
        for prompt in query.prompts
        for token_ids in candidate.token_ids
    ]
    requests = [
        Request([*prompt, *token_ids[:position]], metric=get_metric(token_id))
        for *_, prompt, token_ids in sequences
        for position, token_id in enumerate(token_ids)
    ]
    responses = iter(model.engine.run(requests) if requests else ())
    log_totals = np.full((len(batch), 2), -np.inf)
    for query_index, candidate_index, _, token_ids in sequences:
        index = query_index, candidate_index
        log_totals[index] = np.logaddexp(log_totals[index], sum(float(next(responses).value) for _ in token_ids))
    return [candidates[best] for (_, candidates), best in zip(batch, log_totals.argmax(axis=1), strict=True)]
