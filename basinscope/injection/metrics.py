"""`--metric`, a scalar function of the model's predictions, and the threshold that it is compared with."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from basinscope.core.errors import InputError, format_choices
from basinscope.core.types import MetricName
from basinscope.injection.prompt_metrics import Answer, PromptMetric, create_answer_metric

if TYPE_CHECKING:
    from basinscope.model.loading import Model

MetricChoice = MetricName | Callable[[np.ndarray], float]
TokenTexts = str | Sequence[str] | None

DIGITS = tuple("0123456789")
_REQUIRED_OPTIONS = {
    "digits": (),
    "prob": ("--target",),
    "logit-diff": ("--target", "--against"),
    "margin": ("--target",),
    "kl": (),
}


def to_text_list(texts: str | Sequence[str] | None) -> list[str]:
    return [texts] if isinstance(texts, str) else [] if texts is None else list(texts)


class MetricSpec:
    """The validated `--metric`, with its fixed answers or the columns that hold each prompt's own."""

    def __init__(
        self,
        choice: MetricChoice | None,
        target: TokenTexts,
        against: TokenTexts,
        target_column: str | None = None,
        against_column: str | None = None,
        answer_prefix: str | None = None,
    ) -> None:
        self._target, self._against, self.answer_prefix = to_text_list(target), to_text_list(against), answer_prefix
        columns = {"target_column": target_column, "against_column": against_column}
        self.columns = {parameter: name for parameter, name in columns.items() if name is not None}
        """The values of `target_column` and `against_column`, as far as those are given."""
        self._bound_metrics: dict[tuple[tuple[int, ...], ...], PromptMetric | None] = {}
        sides = {"--target": (self._target, target_column), "--against": (self._against, against_column)}
        options = [option for option, (texts, column) in sides.items() if texts or column is not None]
        self.choice = choice or ("logit-diff" if "--against" in options else "prob" if options else "kl")
        self.name = self.choice if isinstance(self.choice, str) else getattr(self.choice, "__name__", "function")
        if isinstance(self.choice, str) and self.choice not in _REQUIRED_OPTIONS:
            raise InputError(f"Unknown --metric {self.choice!r}. Use {', '.join(_REQUIRED_OPTIONS)}.")
        required_options = _REQUIRED_OPTIONS[self.choice] if isinstance(self.choice, str) else ()
        for option, (texts, column) in sides.items():
            if texts and column is not None:
                raise InputError(f"Pass either {option} or {option}-column, not both.")
            if option in options and option not in required_options:
                raise InputError(f"--metric {self.name} takes no {option}{'' if texts else '-column'}.")
            if option not in options and option in required_options:
                raise InputError(f"--metric {self.name} needs {option}.")
        if overlap := set(self._target) & set(self._against):
            raise InputError(f"{min(overlap)!r} is in both --target and --against. Remove one.")
        if answer_prefix is not None and not self.columns:
            raise InputError("--answer-prefix requires --target-column or --against-column.")

    @property
    def parameters(self) -> dict[str, Any]:
        parameters = {"metric": self.name, "target": self._target, "against": self._against, **self.columns}
        return parameters | ({"answer_prefix": self.answer_prefix} if self.columns else {})

    def bind(self, model: Model, column_answers: Sequence[Sequence[int]] = ()) -> PromptMetric | None:
        """Return the metric of a prompt whose `columns` have these token ids. It needs no weights.

        None for `kl`, which depends on the prompt's baseline logits. Equal answers get the same object, so that the
        engine reduces their logits together.
        """
        if (key := tuple(map(tuple, column_answers))) not in self._bound_metrics:
            self._bound_metrics[key] = self._create_prompt_metric(model, dict(zip(self.columns, key, strict=True)))
        return self._bound_metrics[key]

    def _create_prompt_metric(self, model: Model, column_answers: dict[str, tuple[int, ...]]) -> PromptMetric | None:
        from basinscope.model.logit_metrics import create_custom_metric

        if not isinstance(self.choice, str):
            return PromptMetric.from_logit_metric(create_custom_metric(self.choice))
        if self.choice == "kl":
            return None
        if self.choice == "digits":
            return create_answer_metric("prob", [(tuple(resolve_token_ids(model, DIGITS)),)], [])
        targets, against = (
            _merge_answers([column_answers[name]] if name in column_answers else _tokenize_texts(model, texts))
            for name, texts in (("target_column", self._target), ("against_column", self._against))
        )
        if targets == against:
            raise InputError("The target and the answer that it is compared with have the same tokens. Change one.")
        return create_answer_metric(self.name, targets, against)

    @property
    def is_cacheable(self) -> bool:
        """False for a Python function, whose behavior no cache key can capture."""
        return isinstance(self.choice, str)


def _tokenize_texts(model: Model, texts: Sequence[str]) -> list[tuple[int, ...]]:
    if not all(answers := [tuple(model.tokenize_continuation(text)) for text in texts]):
        raise InputError("A --target or --against has no tokens. Pass its text, including any leading space.")
    return answers


def _merge_answers(answers: Sequence[tuple[int, ...]]) -> list[Answer]:
    """Single tokens become one answer. An answer that extends another is dropped, since the shorter one includes it."""
    answers = list(dict.fromkeys(answers))
    answers = [ids for ids in answers if not any(ids[:length] in answers for length in range(1, len(ids)))]
    single_ids = tuple(ids[0] for ids in answers if len(ids) == 1)
    sequences: list[Answer] = [tuple((token_id,) for token_id in ids) for ids in answers if len(ids) > 1]
    return [(single_ids,), *sequences] if single_ids else sequences


def resolve_token_ids(model: Model, texts: Sequence[str]) -> list[int]:
    """Return the distinct token ids of `texts`, each of which must be one token."""
    token_ids = []
    for text in texts:
        if len(text_ids := model.tokenize_continuation(text)) != 1:
            token_texts = format_choices(model.tokenizer.decode([token_id]) for token_id in text_ids)
            raise InputError(
                f"The target {text!r} is {len(text_ids)} tokens ({token_texts}), and must be one. Pass its first "
                "token, including any leading space."
            )
        token_ids += text_ids
    return list(dict.fromkeys(token_ids))


@dataclass(frozen=True)
class MetricThreshold:
    """The validated `--below`, `--above` and `--fraction`. It is falsy if none is given."""

    below: float | None = None
    above: float | None = None
    fraction: float | None = None

    def __post_init__(self) -> None:
        values = [value for value in vars(self).values() if value is not None]
        if len(values) > 1 or not all(map(math.isfinite, values)) or self.fraction == 1:
            raise InputError("Pass one of --below, --above and --fraction, as a finite number. A fraction cannot be 1.")

    def __bool__(self) -> bool:
        return any(value is not None for value in vars(self).values())

    def resolve_values(self, baselines: np.ndarray) -> np.ndarray:
        """Return the absolute threshold for each baseline value."""
        if self.fraction is None:
            return np.full(np.shape(baselines), self.above if self.below is None else self.below, dtype=float)
        if not np.all(baselines):
            raise InputError("The metric's baseline is 0, so --fraction is undefined. Use --below or --above.")
        return self.fraction * baselines

    def compute_signed_margin(self, values: np.ndarray, baselines: np.ndarray) -> np.ndarray:
        """Return a positive margin for a value strictly past the threshold, and a negative one for any other."""
        thresholds = self.resolve_values(baselines)
        sign = np.sign(thresholds - baselines) if self.fraction is not None else -1 if self.above is None else 1
        margins = sign * (values - thresholds)
        return np.where(margins == 0, -1e-30, margins)
