"""A path between two stored activations, and where along it the model's output changes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError
from basinscope.core.layers import Layer, LayerChoice
from basinscope.injection.interpolation.curves import Curve, Polyline
from basinscope.injection.root_finding import refine_brackets
from basinscope.injection.session import InjectionSession
from basinscope.model.edits import Edit, ReplaceEdit
from basinscope.model.requests import LogitMetric, Request
from basinscope.prompts.selection import find_rows_by_id
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey
from basinscope.store.schema.token_choices import is_mean_choice

ALPHA_GRID = np.linspace(0, 1, 11)
_MAX_STEPS = 10_001
_MIN_TOTAL_VARIATION = 0.01
_TOLERANCE_IN_STEPS = 0.01


@dataclass
class InterpolationPath:
    token_ids: list[int]
    """The tokens of prompt A, which is the one that runs."""
    position: int
    layer: Layer
    curve: Curve
    extra_edits: Sequence[Edit] = ()
    """Applied after the activation is replaced."""
    progress_metric: LogitMetric | None = field(default=None, repr=False)
    """0 at A's next-token distribution and 1 at B's. `measure_transitions` sets it, unless the two nearly agree."""
    endpoint_top_tokens: Sequence[int] = ()
    """The most likely next token at α = 0 and at α = 1. `measure_transitions` sets it."""

    def interpolate_state(self, alpha: float) -> np.ndarray:
        return self.curve.interpolate_state(alpha)

    def create_request(self, alpha: float, suffix_ids: Sequence[int] = (), **fields: Any) -> Request:
        edits = [ReplaceEdit(self.layer, self.interpolate_state(alpha), position=self.position), *self.extra_edits]
        return Request([*self.token_ids, *suffix_ids], edits, **fields)


def build_alpha_grid(step_count: int) -> np.ndarray:
    if not 2 <= step_count <= _MAX_STEPS:
        raise InputError(f"--steps must be from 2 to {_MAX_STEPS:,}, not {step_count}.")
    return np.arange(step_count) / (step_count - 1)


def resolve_single_token_keys(store: StoreReader, layer: LayerChoice | None, tokens: str | None) -> list[ActivationKey]:
    keys = store.resolve_activation_keys(layer, tokens)
    if keys[0].tokens == "all" or is_mean_choice(keys[0].tokens):
        raise InputError(
            f"Injection needs one token's activation, not --tokens {keys[0].tokens}. Use last, -N or last-user."
        )
    return keys


def find_pair_rows(store: StoreReader, key: ActivationKey, pairs: Sequence[Sequence[str]]) -> np.ndarray:
    """Return `[pairs, 2]`: the store's row of each prompt id."""
    prompts = store.prompts.iloc[: store.get_readable_prompts(key)]
    return np.reshape(find_rows_by_id(prompts, [prompt_id for pair in pairs for prompt_id in pair]), (-1, 2))


def build_paths(session: InjectionSession, key: ActivationKey, pair_rows: np.ndarray) -> list[InterpolationPath]:
    """Return the linear path of each pair."""
    states = session.store.read_vectors(key.layer, key.tokens, pair_rows.ravel()).reshape(len(pair_rows), 2, -1)
    return [
        InterpolationPath(*session.get_stored_prompt(rows[0], key.tokens), key.layer, Polyline(ends, rows))
        for rows, ends in zip(pair_rows, states, strict=True)
    ]


def measure_transitions(
    session: InjectionSession, paths: Sequence[InterpolationPath], grid: np.ndarray = ALPHA_GRID
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return each path's `change` (in total variation distance), `midpoint` and `width`, and its progress curve."""
    from scipy.special import softmax

    from basinscope.model.logit_metrics import create_progress_metric

    responses = session.run_requests([path.create_request(alpha, logits=True) for path in paths for alpha in (0, 1)])
    changes = []
    for index, path in enumerate(paths):
        start, end = softmax(np.array([response.logits for response in responses[2 * index : 2 * index + 2]]), axis=1)
        changes.append(float(np.abs(start - end).sum() / 2))
        path.endpoint_top_tokens = start.argmax(), end.argmax()
        path.progress_metric = create_progress_metric(start, end) if changes[-1] >= _MIN_TOTAL_VARIATION else None
    crossings, curves = find_level_crossings(session, paths, grid, (0.1, 0.5, 0.9))
    widths = crossings[:, 2] - crossings[:, 0]
    return pd.DataFrame({"change": changes, "midpoint": crossings[:, 1], "width": widths}), curves


def find_level_crossings(
    session: InjectionSession, paths: Sequence[InterpolationPath], grid: np.ndarray, levels: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first α at which progress reaches each level (`[paths, levels]`, or NaN), and progress on `grid`."""

    def measure_progress(path_indices: np.ndarray, alphas: np.ndarray) -> np.ndarray:
        requests = {
            index: paths[path_index].create_request(alphas[index], metric=metric)
            for index, path_index in enumerate(path_indices)
            if (metric := paths[path_index].progress_metric)
        }
        values = np.full(len(alphas), np.nan)
        values[list(requests)] = [response.value for response in session.run_requests(list(requests.values()))]
        return values

    curves = measure_progress(np.arange(len(paths)).repeat(len(grid)), np.tile(grid, len(paths))).reshape(-1, len(grid))
    margins = curves[:, None] - np.array(levels)[:, None]
    first_steps, crossings = (margins >= 0).argmax(axis=2), np.where(margins[..., 0] >= 0, grid[0], np.nan)
    path_indices, level_indices = np.nonzero(first_steps)
    steps = first_steps[path_indices, level_indices][:, None] + [-1, 0]
    brackets = np.hstack([grid[steps], np.take_along_axis(margins[path_indices, level_indices], steps, axis=1)])

    def compute_margins(indices: np.ndarray, alphas: np.ndarray) -> np.ndarray:
        return measure_progress(path_indices[indices], alphas) - np.take(levels, level_indices[indices])

    crossings[path_indices, level_indices] = refine_brackets(compute_margins, brackets, _TOLERANCE_IN_STEPS)
    return crossings, curves


@dataclass
class TokenFlip:
    """Between `lower_alpha` and `upper_alpha`, the greedy token after `generated_ids` stops being `token_id`."""

    path: InterpolationPath
    lower_alpha: float
    upper_alpha: float
    generated_ids: Sequence[int]
    token_id: int


def locate_flips(session: InjectionSession, flips: Sequence[TokenFlip]) -> np.ndarray:
    """Return the α of each flip: the root of its token's logit margin."""
    from basinscope.model.logit_metrics import create_margin_metric

    metrics = {flip.token_id: create_margin_metric([flip.token_id]) for flip in flips}

    def compute_margins(flip_indices: np.ndarray, alphas: np.ndarray) -> np.ndarray:
        requests = [
            flips[i].path.create_request(alpha, flips[i].generated_ids, metric=metrics[flips[i].token_id])
            for i, alpha in zip(flip_indices, alphas, strict=True)
        ]
        return -np.array([response.value for response in session.run_requests(requests)], dtype=float)

    bounds = np.reshape([(flip.lower_alpha, flip.upper_alpha) for flip in flips], (-1, 2))
    margins = compute_margins(np.arange(len(flips)).repeat(2), bounds.ravel()).reshape(-1, 2)
    return refine_brackets(compute_margins, np.hstack([bounds, margins]), _TOLERANCE_IN_STEPS)
