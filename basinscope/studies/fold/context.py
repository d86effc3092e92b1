"""Scales the fold study's layers, steering coefficients and metric threshold from GPT-2 to another model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

import basinscope
from basinscope.core.result import Result
from basinscope.injection.metrics import MetricSpec
from basinscope.store.reader import StoreReader
from basinscope.studies.findings import Findings, save_with_unique_name

if TYPE_CHECKING:
    from basinscope.model.loading import Model

DIRECTION_ROLES: dict[str, tuple[str, str]] = {
    "8+8": ("structural", "numerical"),
    "4+4": ("small-structural", "small-numerical"),
    "comma": ("comma-structural", "comma-numerical"),
    "bat": ("bat-animal", "bat-sport"),
}
_GPT2_BLOCK_COUNT = 12
_GPT2_HALVING_THRESHOLDS = {2: 26.5, 3: 25.4, 4: 31.3, 8: 41.8}
"""By layer, the coefficient of the author's 8+8 direction that halves GPT-2's digit mass."""
_GPT2_RELATIVE_THRESHOLD = 0.4
"""That coefficient as a fraction of the residual stream's norm."""
_PUBLISHED_MODELS = {"b92c5f70565adf62": "gpt2", "eb59f2d0e3f95a06": "gpt2-medium", "621be4bfecc90c14": "pythia-160m"}
_MIN_BASELINE_FOR_DEFAULT_THRESHOLD = 0.6


@dataclass
class FoldStudy:
    store: StoreReader
    model: Model
    findings: Findings
    metric: MetricSpec
    explicit_threshold: float | None
    resample_count: int
    seed: int
    _direction_names: dict[str, str] = field(default_factory=dict)

    @cached_property
    def published_model(self) -> str | None:
        """The model's name, identified by its weights, if values were published for it under this metric."""
        is_published = self.metric.choice == "digits" and self.model.adapter is None
        return _PUBLISHED_MODELS.get(self.model.fingerprint[:16]) if is_published else None

    def get_published(self, value: float | None) -> float | None:
        """Return a `value` that was published for GPT-2, or None for another model or metric."""
        return value if self.published_model == "gpt2" else None

    def get_prompt_ids(self, role: str) -> pd.Series:
        return self.store.prompts["id"][self.store.prompts["group"] == role]

    def has_roles(self, *roles: str) -> bool:
        return set(roles) <= set(self.store.prompts["group"])

    def scale_layer(self, gpt2_layer: int) -> int:
        return min(self.model.block_count - 1, int(gpt2_layer * self.model.block_count / _GPT2_BLOCK_COUNT + 0.5))

    def scale_alpha(self, gpt2_alpha: float, gpt2_layer: int) -> float:
        """Return the same multiple of the probe prompt's halving threshold as `gpt2_alpha` is in GPT-2.

        Scaling by the norm would fail: at the period, Pythia has 5 times GPT-2's norm and 0.1 times its threshold.
        """
        if self.published_model == "gpt2":
            return gpt2_alpha
        threshold = self._halving_thresholds[self.scale_layer(gpt2_layer)]
        return float(f"{gpt2_alpha * threshold / _GPT2_HALVING_THRESHOLDS[gpt2_layer]:.3g}")

    @cached_property
    def _halving_thresholds(self) -> dict[int, float]:
        """By layer. Where the metric never halves, the fallback is `_GPT2_RELATIVE_THRESHOLD` times the norm."""
        layers = sorted(set(map(self.scale_layer, _GPT2_HALVING_THRESHOLDS)))
        norms = {layer: np.median(np.linalg.norm(self.store.read_vectors(layer), axis=1)) for layer in layers}
        thresholds = {layer: _GPT2_RELATIVE_THRESHOLD * norm for layer, norm in norms.items()}
        for label in "4+4", "8+8":
            if self.has_roles(*DIRECTION_ROLES[label], "probe"):
                rows = self.run_injection(basinscope.inject_threshold, label, "probe", layer=layers, fraction=0.5).rows
                thresholds |= rows.set_index("layer")["alpha"].dropna().to_dict()
        return thresholds

    def fit_direction(self, label: str, groups: Sequence[Any] = ()) -> str:
        """Save the direction between `groups`, by default `DIRECTION_ROLES[label]`, and return its name."""
        if label not in self._direction_names:
            conditions = groups or [f"group={role}" for role in DIRECTION_ROLES[label]]
            self._direction_names[label], _ = save_with_unique_name(
                label.replace("+", "v"),
                conditions,
                lambda name: basinscope.analyze_direction(self.store, *conditions, name=name),
            )
        return self._direction_names[label]

    def run_injection(self, inject: Callable[..., Result], label: str | None, role: str, **options: Any) -> Result:
        """Call `inject` with the direction `label` on the prompts of `role`. A probe role uses only its first."""
        prompt_ids = self.get_prompt_ids(role).iloc[: 1 if role.endswith("probe") else None]
        defaults = {**self.metric.parameters, "metric": self.metric.choice, "read_at": "input", "model": self.model}
        defaults["where"] = [f"id={prompt_id}" for prompt_id in prompt_ids]
        directions = [] if label is None else [self.fit_direction(label)]
        return inject(self.store, *directions, **defaults | options)

    def run_sweep(self, label: str, role: str, gpt2_layer: int, gpt2_alphas: list[int], **options: Any) -> Result:
        layer, alphas = self.scale_layer(gpt2_layer), [self.scale_alpha(alpha, gpt2_layer) for alpha in gpt2_alphas]
        return self.run_injection(basinscope.inject_sweep, label, role, layer=layer, alphas=alphas, kl=False, **options)

    @cached_property
    def metric_threshold(self) -> float:
        """0 for a logit difference. For a probability it is 0.5, or half of a baseline that is too close to 0.5."""
        if self.explicit_threshold is not None or self.metric.name in ("logit-diff", "margin"):
            return self.explicit_threshold or 0.0
        if not self.has_roles("probe"):
            return 0.5
        sweep = self.run_injection(
            basinscope.inject_sweep, None, "probe", direction=np.ones(self.store.width), alphas=0
        )
        baseline = sweep.rows["baseline"][0]
        return 0.5 if _MIN_BASELINE_FOR_DEFAULT_THRESHOLD < baseline <= 1 else baseline / 2

    def record_rows(self, rows: pd.DataFrame, quantity: str, column: str, published: Iterable[Any] = ()) -> None:
        """Record `column` of each row. `quantity` is a format string over the row's columns."""
        for row, value in zip(rows.to_dict("records"), chain(published, repeat(None)), strict=False):
            columns = {key: row[key] for key in ("status", "low", "high") if key in row and column.endswith("alpha")}
            measured = row[column]
            if columns.get("status", "crossed") != "crossed":
                measured, columns = None, {"status": columns["status"]}
            self.findings.record_value(quantity.format(**row), measured, self.get_published(value), **columns)
