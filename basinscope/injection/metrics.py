"""`--metric`, a scalar function of the next token's logits, and the threshold that it is compared with."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from basinscope.core.errors import InputError, format_choices
from basinscope.core.types import MetricName
from basinscope.model.requests import LogitMetric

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
    """The validated `--metric`, `--target` and `--against`."""

    def __init__(self, choice: MetricChoice | None, target: TokenTexts, against: TokenTexts) -> None:
        self._target, self._against = to_text_list(target), to_text_list(against)
        self.choice = choice or ("logit-diff" if self._against else "prob" if self._target else "kl")
        self.name = self.choice if isinstance(self.choice, str) else getattr(self.choice, "__name__", "function")
        if isinstance(self.choice, str) and self.choice not in _REQUIRED_OPTIONS:
            raise InputError(f"Unknown --metric {self.choice!r}. Use {', '.join(_REQUIRED_OPTIONS)}.")
        required_options = _REQUIRED_OPTIONS[self.choice] if isinstance(self.choice, str) else ()
        for option, texts in ("--target", self._target), ("--against", self._against):
            if bool(texts) != (option in required_options):
                raise InputError(f"--metric {self.name} {'takes no' if texts else 'needs'} {option}.")
        if overlap := set(self._target) & set(self._against):
            raise InputError(f"{min(overlap)!r} is in both --target and --against. Remove one.")

    @property
    def parameters(self) -> dict[str, Any]:
        return {"metric": self.name, "target": self._target, "against": self._against}

    @property
    def is_cacheable(self) -> bool:
        """False for a Python function, whose behavior no cache key can capture."""
        return isinstance(self.choice, str)

    def create_logit_metric(self, model: Model) -> LogitMetric | None:
        """Return None for `kl`, which depends on each prompt's baseline logits."""
        from basinscope.model import logit_metrics

        if not isinstance(self.choice, str):
            return logit_metrics.create_custom_metric(self.choice)
        target_ids = resolve_token_ids(model, DIGITS if self.name == "digits" else self._target)
        match self.choice:
            case "digits" | "prob":
                return logit_metrics.create_probability_metric(target_ids)
            case "logit-diff":
                return logit_metrics.create_logit_difference_metric(target_ids, resolve_token_ids(model, self._against))
            case "margin":
                return logit_metrics.create_margin_metric(target_ids)
        return None

    def check_values(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """Return the metric's `values` as float64, or raise if one is not finite."""
        if not np.isfinite(array := np.array(values, dtype=np.float64)).all():
            raise InputError(f"The metric {self.name} returned NaN or infinity. Use one that is finite for all logits.")
        return array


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
