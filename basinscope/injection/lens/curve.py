"""`inject lens --target-column`: the logit lens of each prompt's own answer, averaged by layer."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError, format_choices
from basinscope.core.methods import Method
from basinscope.core.progress import track_progress
from basinscope.core.result import Result
from basinscope.injection.lens.head_session import HeadContext
from basinscope.injection.lens.inputs import LOGIT_BATCH_SIZE, LensInput
from basinscope.injection.session import InjectionSession
from basinscope.injection.steering.answers import read_answer_column
from basinscope.injection.steering.effects import estimate_means
from basinscope.model.answers import AnswerQuery, TokenizedAnswers, list_answer_spellings
from basinscope.prompts.fields import find_field
from basinscope.prompts.selection import select_rows
from basinscope.store.result_cache import get_or_compute_result
from basinscope.store.schema.manifest import ActivationKey

if TYPE_CHECKING:
    from basinscope.model.loading import Model

LENS_CURVE = Method(
    "lenscurve",
    title="Answers by layer",
    description="How far each layer favors the prompts' own answers, through the final norm and output head.",
    report_order=133,
    plot="lens:draw_lens_curve",
    command="inject lens STORE",
)

_TIED_ERROR = "Both answers of every prompt start with the same token. Use columns whose tokens differ."
_BLANK_ERROR = (
    "The answers start with a whitespace token, and a stored vector predicts only that token. Capture prompts that end "
    'with the whitespace, and pass --answer-prefix "".'
)


def compute_lens_curve(
    session: InjectionSession, inputs: LensInput, where: list[str], columns: list[str], prefix: str | None
) -> Result:
    """`inputs` are the stored vectors of the prompts in `where`. `columns` hold the target and the optional against."""
    store, keys = session.store, inputs.activation_keys
    if keys[0].tokens == "all":
        raise InputError("--target-column reads one vector for each prompt. Use other --tokens, such as last.")
    table = store.prompts.iloc[: min(map(store.get_readable_prompts, keys))]
    table, fields = table.iloc[select_rows(table, where)], [find_field(list(table), name) for name in columns]
    texts = list(zip(*(read_answer_column(table, field) for field in fields), strict=True))

    def compute() -> Result:
        from basinscope.model.token_ranking import decode_tokens

        answers = _tokenize_answers(session, table, texts, prefix)
        ids = pd.Index(table["id"])
        token_ids = np.array([[ids[0] for ids in item.token_ids] for item in answers])
        notes = _list_notes(answers, texts, prefix)
        token_texts = decode_tokens(session.model, token_ids.ravel().tolist())
        # Many tokenizers split " 5" into " " and "5", and the probability of that space says nothing about the answer.
        is_blank = np.array(
            [any(len(side) > 1 and token_texts[side[0]].isspace() for side in item.token_ids) for item in answers]
        )
        is_tied = (token_ids[:, 0] == token_ids[:, -1]) & (len(fields) > 1) & ~is_blank
        if (is_skipped := is_blank | is_tied).all():
            raise InputError(_BLANK_ERROR if is_blank.any() else _TIED_ERROR)
        for mask, cause in (is_blank, "a whitespace token"), (is_tied, "the same token"):
            if mask.any():
                examples = format_choices(ids[mask], 5)
                notes.append(f"Skipped {mask.sum():,} prompt(s) whose answers start with {cause}: ids {examples}.")
        rows = _read_rows(session, inputs, ids, token_ids, token_texts)
        rows = rows[~rows["id"].isin(ids[is_skipped])].reset_index(drop=True)
        metric = "logit_diff" if len(fields) > 1 else "log_probability"
        by_layer = {
            name: rows.pivot(index="layer", columns="id", values=name).reindex(inputs.layers)
            for name in (metric, "correct")
        }
        means = estimate_means(by_layer[metric]).assign(accuracy=by_layer["correct"].mean(axis=1))
        summary: dict[str, Any] = {"prompts": int((~is_skipped).sum()), "metric": metric}
        summary |= {"each_layer": means.reset_index().to_dict("records"), "notes": [*inputs.notes, *notes]}
        return Result(LENS_CURVE.name, rows, summary)

    parameters: dict[str, Any] = dict(zip(("target_column", "against_column"), (f.name for f in fields), strict=False))
    parameters |= {"answer_prefix": prefix, "where": where, "layer": inputs.layers, **inputs.parameters}
    return get_or_compute_result(
        LENS_CURVE, HeadContext(store.results, keys, session, lambda: None), parameters, compute
    )


def _tokenize_answers(
    session: InjectionSession, table: pd.DataFrame, texts: list[tuple[str, ...]], prefix: str | None
) -> list[TokenizedAnswers]:
    """Like `tokenize_answers`, but it compares first tokens, whose probabilities the stored last layer gives."""
    store, model = session.store, session.model
    queries = [AnswerQuery(prompt_id, [[0]], answers) for prompt_id, answers in zip(table["id"], texts, strict=True)]
    spellings = list_answer_spellings(model, queries, prefix)
    if all(len(candidates) == 1 for candidates in spellings):
        return [candidates[0] for candidates in spellings]
    key = ActivationKey("last", model.block_count - 1)
    if key not in store.manifest.activation_keys or store.get_readable_prompts(key) <= table.index.max():
        raise InputError(
            f"The store lacks --tokens last at layer {key.layer}, which shows whether an answer starts with a space. "
            'Pass --answer-prefix " ", or --answer-prefix "" for none.'
        )
    token_ids = np.array([[[ids[0] for ids in candidates[i].token_ids] for i in (0, -1)] for candidates in spellings])
    choices = []
    for start in range(0, len(table), store.manifest.window_rows):
        window = slice(start, start + store.manifest.window_rows)
        vectors = store.read_rows(key, table.index.to_numpy()[window])
        log_probabilities, _ = _score_tokens(model, vectors, token_ids[window])
        choices += np.logaddexp.reduce(log_probabilities, axis=2).argmax(axis=1).tolist()
    return [candidates[-choice] for candidates, choice in zip(spellings, choices, strict=True)]


def _score_tokens(model: Model, vectors: np.ndarray, token_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the log-probabilities of `token_ids`, whose first axis is that of `vectors`, and each top token's id."""
    from basinscope.model.token_ranking import create_selection_metric

    log_probabilities, top_ids = [], []
    for start in range(0, len(vectors), LOGIT_BATCH_SIZE):
        batch = slice(start, start + LOGIT_BATCH_SIZE)
        distinct_ids, indices = np.unique(token_ids[batch], return_inverse=True)
        values = model.apply_output_head(vectors[batch], create_selection_metric(distinct_ids.tolist()))
        log_probabilities.append(np.take_along_axis(values, indices.reshape(len(values), -1), axis=1))
        top_ids.append(values[:, -1].astype(int))
    return np.concatenate(log_probabilities, dtype=float).reshape(token_ids.shape), np.concatenate(top_ids)


def _read_rows(
    session: InjectionSession, inputs: LensInput, ids: pd.Index, token_ids: np.ndarray, token_texts: dict[int, str]
) -> pd.DataFrame:
    tables = []
    with track_progress("Reading", inputs.vector_count, session.show_progress) as progress_callback:
        for labels, vectors, _ in inputs.read_blocks():
            block_ids = token_ids[indices := ids.get_indexer(labels["id"])]
            values, top_ids = _score_tokens(session.model, vectors, block_ids)
            names = zip(("target", "against"), block_ids.T, strict=False)
            columns: dict[str, Any] = {name: list(map(token_texts.get, side)) for name, side in names}
            columns |= {"log_probability": values[:, 0], "correct": top_ids == block_ids[:, 0]}
            if "against" in columns:
                columns |= {"logit_diff": values[:, 0] - values[:, 1], "correct": values[:, 0] > values[:, 1]}
            tables.append(labels.assign(**columns).set_axis(indices))
            progress_callback(len(vectors))
    return pd.concat(tables).sort_index(kind="stable")


def _list_notes(answers: list[TokenizedAnswers], texts: list[tuple[str, ...]], prefix: str | None) -> list[str]:
    notes = []
    if prefix is None and (count := sum(tuple(a.texts) != given for a, given in zip(answers, texts, strict=True))):
        notes.append(f"Added a leading space to the answers of {count:,} prompt(s), where it is likelier.")
    if count := sum(len(ids) > 1 for item in answers for ids in item.token_ids):
        notes.append(f"{count:,} answer(s) have several tokens. A stored vector predicts only the first.")
    return notes
