"""`--match` and `--score`, with `fluency` and `repetition`. The unsteered model reads all the texts in one pass."""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from basinscope.analysis.scoring.inputs import load_fit
from basinscope.analysis.scoring.scorer import Scorer
from basinscope.core.errors import InputError
from basinscope.core.hook_point import SITE_COMPONENTS
from basinscope.injection.steering.prompts import SteeringPrompts
from basinscope.model.requests import Request, Response, Scoring
from basinscope.store.schema.manifest import ActivationKey
from basinscope.store.schema.token_choices import is_mean_choice, parse_token_choice


class TextMeasures:
    def __init__(self, prompts: SteeringPrompts, match: str | None, score: str | os.PathLike[str] | None) -> None:
        """Validates both options without the model."""
        try:
            self._pattern = None if match is None else re.compile(match)
        except (OverflowError, re.PatternError) as error:
            raise InputError(f"--match {match!r} is not a valid regular expression: {error}.") from error
        if self._pattern and self._pattern.search("") and self._pattern.search("text"):
            raise InputError(f"--match {match!r} matches the empty string, and so every text. Check for a stray |.")
        self._prompts, self._probe = prompts, None if score is None else _TextProbe(prompts, os.fspath(score))
        self.parameters = {"match": match, "score": self._probe and self._probe.name}
        self.cache_key = self._probe and self._probe.cache_key
        self.notes = self._probe.notes if self._probe else []
        self.summary: dict[str, Any] = self._probe.summary if self._probe else {}

    def measure_texts(
        self, prompt_indices: np.ndarray, continuations: Sequence[Response], texts: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Return the columns of the rows. An empty continuation has only `match`."""
        rows = [row for row, continuation in enumerate(continuations) if continuation.new_tokens]
        requests = [self._create_request(prompt_indices[row], continuations[row]) for row in rows]
        responses, values = self._prompts.session.run_requests(requests, "Scoring"), dict[str, Any]()
        if self._probe:
            values["score"] = self._probe.score_responses(responses, prompt_indices[rows]) if rows else []
        values["fluency"] = [response.read_scores().values.mean(dtype=float) for response in responses]
        values["repetition"] = [compute_repetition(continuations[row].new_tokens) for row in rows]
        columns = {name: np.full(len(texts), np.nan) for name in values}
        for name, column in columns.items():
            column[rows] = values[name]
        if self._pattern is None:
            return columns
        return {"match": np.array([bool(self._pattern.search(text)) for text in texts]), **columns}

    def _create_request(self, prompt_index: int, continuation: Response) -> Request:
        prompt_ids = self._prompts.token_ids[prompt_index]
        token_ids = prompt_ids + continuation.new_tokens
        scoring = Scoring(range(len(prompt_ids) - 1, len(token_ids) - 1), continuation.new_tokens)
        if (probe := self._probe) is None:
            return Request(token_ids, scoring=scoring)
        position = probe.get_position(len(prompt_ids), len(token_ids), has_ended=continuation.end_token is not None)
        component = SITE_COMPONENTS[probe.key.site]
        return Request(token_ids, (), [probe.key.layer], [position], component=component, scoring=scoring)


class _TextProbe:
    """A saved probe or direction, and the vector of a prompt and its continuation that it reads."""

    def __init__(self, prompts: SteeringPrompts, name: str) -> None:
        store = prompts.session.store
        fit, self.notes = load_fit(store, None, name)
        settings, self._prompts, self.name = fit.settings, prompts, fit.name
        if settings.kind == "clusters" or (len(settings.classes) > 2 and settings.toward is None):
            raise InputError(
                f"{fit.name!r} points to no single class, so its scores cannot be averaged. For --score, save a probe "
                "with analyze probe --name and --toward."
            )
        if not fit.layers:
            raise InputError(f"{fit.name!r} has no array at any layer. Save it again.")
        (layer,) = store.resolve_layers(fit.layers, settings.layer, repr(fit.name))
        self.key = ActivationKey(parse_token_choice(settings.tokens or "last"), layer, settings.site)
        self._scorer, self._has_legacy_mean = Scorer(store, fit, self.key), settings.has_legacy_mean
        removed_cells = (
            settings.remove and prompts.table[prompts.find_field(settings.remove).column].fillna("").tolist()
        )
        self.cache_key = [fit.compute_checksum(), removed_cells]
        self.summary = {"score_layer": layer, "score_tokens": self.key.tokens}

    def get_position(self, prompt_length: int, length: int, *, has_ended: bool) -> int | range:
        """Return what a capture of both would read. The continuation takes the place of a response or a span."""
        choice = self.key.tokens
        if choice == "generated":  # the states that produced each token, including an end token
            return range(prompt_length - 1, length - 1 + has_ended)
        if choice == "mean":
            return range(0 if self._has_legacy_mean else 1, length)
        if choice == "all" or is_mean_choice(choice):
            return range(prompt_length, length)
        return max(int(choice), -length) if choice.startswith("-") else -1

    def score_responses(self, responses: Sequence[Response], prompt_indices: np.ndarray) -> np.ndarray:
        vectors = np.array([response.states[0, 0] for response in responses])
        return self._scorer.score_vectors(vectors, self._prompts.table.iloc[prompt_indices])


def compute_repetition(token_ids: Sequence[int]) -> float:
    """Return the fraction of the token trigrams that repeat an earlier one."""
    trigrams = list(zip(token_ids, token_ids[1:], token_ids[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0
