"""`inject ablate`: zero or clamp SAE features, and measure a direction's score and the generated text."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Unpack

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError, require_at_least
from basinscope.core.layers import Layer, LayerChoice
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.injection.metrics import to_text_list
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.injection.session_sae import SessionSae
from basinscope.model.requests import Request
from basinscope.store.directions import DirectionSource, find_direction
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result

ABLATION = Method(
    "ablation",
    version=3,
    title="Ablation",
    description="The change in a direction's score when an SAE feature is zeroed or clamped.",
    report_order=170,
    plot="features:draw_ablation",
    command="inject ablate STORE",
)

AblationCondition = tuple[list[int], float]
"""Feature indices, and the value that they are set to."""


@document_injection
def inject_ablate(
    store: StoreLike,
    sae: str | os.PathLike[str],
    prompts: str | Sequence[str],
    *,
    direction: DirectionSource,
    features: int | Sequence[int] | None = None,
    values: float | Sequence[float] = 0.0,
    top: int = 10,
    progressive: bool = False,
    layer: LayerChoice | None = None,
    max_new_tokens: int = 30,
    raw: bool = False,
    allow_other_model: bool = False,
    **model_options: Unpack[ModelOptions],
) -> Result:
    """Set SAE features to a value after the first token, and measure the last token's score along a direction.

    Parameters
    ----------
    sae
        An SAE's directory, or a sae-lens `release:id`.
    features
        The indices of the features to edit. None selects the `top` most active ones on the prompts.
    values
        The values to set each feature to. 0 ablates it.
    top
        The number of features, if `features` is None.
    progressive
        Also ablate the features cumulatively, in order of decreasing effect.
    layer
        The layer at which the score is measured. None selects the stored layer after the SAE's that is nearest two
        thirds of the depth.

    Returns
    -------
    Result
        One row per prompt, feature and value, with the columns `layer`, `prompt`, `feature`, `value`, `activation`
        (the feature's maximum), `baseline`, `score`, `change`, `change_in_gaps` (in units of the distance between the
        direction's groups), `text`, `baseline_text` and, with `progressive`, `removed`. The summary's "ranking" sorts
        the features by effect.

    Examples
    --------
    >>> basinscope.inject_ablate("run.zarr", "my-sae", "It might be", direction="doubt", top=5).summary["ranking"]
    """
    texts = to_text_list(prompts)
    feature_indices = list(dict.fromkeys(map(int, np.ravel([] if features is None else features))))
    clamp_values = list(dict.fromkeys(np.ravel(values).astype(float).tolist()))
    require_at_least("--top", top, 1)
    require_at_least("--max-new-tokens", max_new_tokens, 0)
    if not texts or not clamp_values or not all(map(math.isfinite, clamp_values)):
        raise InputError("Pass at least one --prompt, and only finite numbers as --value.")
    session = InjectionSession(store, **model_options)
    files = (session_sae := SessionSae(session, sae, allow_other_model)).files
    session_sae.check_features(feature_indices)
    key, resolved = session_sae.resolve_score_key(layer), find_direction(session.store, direction)
    vector, group_distance = resolved.get_unit_vector(key.layer), resolved.get_group_distance(key.layer)
    texts, notes = (texts, []) if raw else session.fill_template(texts)

    @cache
    def encode_prompts() -> list[list[int]]:
        token_ids = session.encode(texts, raw=raw)
        session.require_context(texts, token_ids, max_new_tokens)
        return token_ids

    def compute() -> Result:
        experiment = AblationExperiment(session_sae, key.layer, vector, group_distance, texts, encode_prompts())
        rows, ranking = experiment.ablate_features(feature_indices, top, clamp_values, progressive, max_new_tokens)
        summary: dict[str, Any] = {"layer": key.layer, "sae": files.name, "sae_layer": files.layer}
        summary |= {"direction": resolved.name, "gap": group_distance, "ranking": ranking.to_dict("records")}
        is_active = rows.groupby("feature", sort=False)["activation"].any()
        if 0 in clamp_values and (inactive := ", ".join(map(str, is_active.index[~is_active]))):
            summary["notes"] = [f"Feature {inactive} is inactive on these prompts, so zeroing it may have no effect."]
        return Result(ABLATION.name, rows, summary)

    parameters: dict[str, Any] = {"sae": files.name, "direction": resolved.name}
    parameters |= {"fingerprints": {resolved.name: resolved.fingerprint}, "prompts": texts}
    parameters |= {"features": feature_indices, "values": clamp_values, "top": top, "raw": raw}
    parameters |= {"progressive": progressive, "layer": key.layer, "max_new_tokens": max_new_tokens}
    context = session.create_context(key, check_inputs=encode_prompts)
    dependencies = [files.fingerprint, files.layer, files.site, vector, group_distance]
    result = get_or_compute_result(ABLATION, context, parameters, compute, depends_on=dependencies)
    if layer is None:
        notes.append(f"Measured the score at layer {key.layer}. --layer selects another.")
    result.summary["notes"] += notes + session_sae.list_warnings()
    return result


def select_top_features(activations: np.ndarray, count: int) -> list[int]:
    """Return the indices of the `count` largest `activations` that are positive, in decreasing order."""
    return [int(index) for index in np.argsort(-activations, kind="stable")[:count] if activations[index] > 0]


@dataclass
class AblationExperiment:
    sae: SessionSae
    score_layer: Layer
    unit_vector: np.ndarray
    group_distance: float
    texts: list[str]
    token_ids: list[list[int]]

    def ablate_features(
        self, features: list[int], top: int, values: list[float], progressive: bool, max_new_tokens: int
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the rows, and the features ranked by their effect at `values[0]`. No `features` selects the `top`."""
        if not (features := features or select_top_features(self._max_activations.mean(axis=0), top)):
            raise InputError("No feature of this SAE is active on these prompts. Select one with --feature.")
        conditions = [([feature], value) for feature in features for value in values]
        rows = self._measure_conditions(conditions, max_new_tokens)
        changes = rows[rows["value"] == values[0]].groupby("feature", sort=False)["change"]
        ranking = pd.DataFrame({"effect": changes.agg(lambda change: change.abs().mean()), "change": changes.mean()})
        ranking = ranking.sort_values("effect", ascending=False, kind="stable").reset_index()
        ranking["change_in_gaps"] = ranking["change"] / self.group_distance
        if progressive:
            order, counts = ranking["feature"].tolist(), range(1, len(ranking) + 1)
            cumulative_rows = self._measure_conditions([(order[:count], 0.0) for count in counts], max_new_tokens)
            cumulative_rows["removed"] = np.tile(counts, len(self.texts))
            rows = pd.concat([rows.assign(removed=0), cumulative_rows], ignore_index=True)
        return rows, ranking

    @cached_property
    def _max_activations(self) -> np.ndarray:
        """`[prompts, features]`: the largest magnitude over the edited positions."""
        layers = [self.sae.files.layer]
        requests = [
            Request(ids, (), layers, range(_get_first_position(ids), len(ids)), component=self.sae.component)
            for ids in self.token_ids
        ]
        codes = (self.sae.encoder.encode(response.states[0])[0] for response in self.sae.session.run_requests(requests))
        return np.stack([abs(matrix).max(axis=0).toarray() for matrix in codes])

    def _measure_conditions(self, conditions: list[AblationCondition], max_new_tokens: int) -> pd.DataFrame:
        """Run every prompt unedited and under every condition, in one engine call."""
        max_activations = self._max_activations
        # Prompts share the edit objects, so that the engine can share their prefixes.
        edit_lists = {
            position: [[], *([self.sae.create_edit(*condition, position, onward=True)] for condition in conditions)]
            for position in (0, 1)
        }
        requests = [
            Request(ids, edits, [self.score_layer], max_new_tokens=max_new_tokens)
            for ids in self.token_ids
            for edits in edit_lists[_get_first_position(ids)]
        ]
        responses, outputs = self.sae.session.generate_texts(requests, "Ablating")
        scores, records = [response.states[0, 0].astype(np.float64) @ self.unit_vector for response in responses], []
        for prompt_index, text in enumerate(self.texts):
            baseline_index = prompt_index * (1 + len(conditions))
            for index, (features, value) in enumerate(conditions, start=baseline_index + 1):
                change = scores[index] - scores[baseline_index]
                records.append(
                    {"layer": self.score_layer, "prompt": text, "feature": features[-1], "value": value}
                    | {"activation": max_activations[prompt_index, features[-1]], "baseline": scores[baseline_index]}
                    | {"score": scores[index], "change": change, "change_in_gaps": change / self.group_distance}
                    | {"text": outputs[index], "baseline_text": outputs[baseline_index]}
                )
        return pd.DataFrame(records)


def _get_first_position(token_ids: Sequence[int]) -> int:
    """The first token is an attention sink with an outlier norm, so it is edited only if it is the whole prompt."""
    return 1 if len(token_ids) > 1 else 0
