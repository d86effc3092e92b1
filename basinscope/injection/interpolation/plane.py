"""`inject plane`: the next token over a grid on the plane through three stored activations."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd

from basinscope.analysis.data.pipeline import merge_layer_results
from basinscope.core.errors import InputError, format_choices
from basinscope.core.layers import LayerChoice
from basinscope.core.methods import Method
from basinscope.core.progress import track_progress
from basinscope.core.result import Result
from basinscope.injection.interpolation.distributions import (
    compute_distributions,
    compute_total_variations,
    iterate_distributions,
)
from basinscope.injection.interpolation.paths import resolve_single_token_keys
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.model.edits import ReplaceEdit
from basinscope.model.requests import Request
from basinscope.prompts.selection import find_rows_by_id
from basinscope.store.opening import StoreLike
from basinscope.store.reader import StoreReader
from basinscope.store.result_cache import get_or_compute_result
from basinscope.store.schema.manifest import ActivationKey

PLANE = Method(
    "plane",
    title="Planes",
    description="Prompt A's next token, over the plane through three stored activations.",
    report_order=155,
    plot="boundaries:draw_plane",
    command="inject plane STORE",
)

_CORNERS = np.array([[0, 0], [1, 0], [0, 1]])
_MAX_GRID_SIZE = 501
_MIN_RELATIVE_HEIGHT = 1e-4  # of the triangle, as a fraction of its longest side
_ROUNDING_ERROR = 1e-6  # of a float32 activation, as a fraction of its norm


@document_injection
def inject_plane(
    store: StoreLike,
    ids: Sequence[object],
    *,
    layer: LayerChoice | None = None,
    steps: int = 21,
    margin: float = 0.25,
    tokens: str | None = None,
    **model_options: Unpack[ModelOptions],
) -> Result:
    """Run prompt A with one token's activation replaced by A + u(B − A) + v(C − A), over a grid of u and v.

    Parameters
    ----------
    ids
        The ids of the prompts A, B and C.
    steps
        The number of values of u, and of v, from 0 to 1.
    margin
        Extend the grid by this much below 0 and above 1, rounded up to whole steps.

    Returns
    -------
    Result
        One row per layer and grid point, with the columns `layer`, `u`, `v`, `token` (the most likely next token),
        `token_id`, `probability`, `nearest` (the id of the corner whose output is nearest) and `output_distance` (the
        total variation distance to that output). The summary's "each_corner" describes A, B and C.

    Examples
    --------
    >>> basinscope.inject_plane("run.zarr", ["fact-0", "story-0", "math-0"], layer=4).plot("plane.png")
    """
    corner_ids = [] if isinstance(ids, str) else list(map(str, ids))
    if len(corner_ids) != 3 or len(set(corner_ids)) != 3:
        raise InputError(f"--ids takes three different prompt ids, not {ids!r}.")
    coordinates = _build_coordinates(steps, margin)
    session = InjectionSession(store, **model_options)
    keys = resolve_single_token_keys(session.store, layer, tokens)
    corners = {key: _read_corners(session.store, key, corner_ids) for key in keys}  # validated before the model loads

    def map_layer(key: ActivationKey) -> Result:
        parameters = {"ids": corner_ids, "layer": key.layer, "tokens": key.tokens, "steps": steps, "margin": margin}
        compute = partial(_map_plane, session, key, *corners[key], coordinates)
        return get_or_compute_result(PLANE, session.create_context(key), parameters, compute)

    return merge_layer_results(list(map(map_layer, keys)), session.store, layer is None)


def _build_coordinates(step_count: int, margin: float) -> np.ndarray:
    """Return the values of u and of v, which include exactly 0 and 1."""
    if step_count < 2 or not 0 <= margin < math.inf:
        raise InputError(f"--steps must be at least 2 and --margin at least 0, not {step_count} and {margin}.")
    margin_steps = math.ceil(round(margin * (step_count - 1), 9))
    if (size := step_count + 2 * margin_steps) > _MAX_GRID_SIZE:
        raise InputError(f"The grid has {size:,} points a side, over {_MAX_GRID_SIZE}. Lower --steps or --margin.")
    return np.arange(-margin_steps, step_count + margin_steps) / (step_count - 1)


def _read_corners(store: StoreReader, key: ActivationKey, ids: list[str]) -> tuple[list[int], np.ndarray]:
    """Return the three prompts' rows and states, or raise if the states do not span a plane."""
    rows = find_rows_by_id(store.prompts.iloc[: store.get_readable_prompts(key)], ids)
    states = store.read_vectors(key.layer, key.tokens, rows).astype(np.float64)
    longest_side = np.linalg.norm(states - np.roll(states, 1, axis=0), axis=1).max()
    doubled_area = np.linalg.svdvals(states[1:] - states[0]).prod()
    min_height = max(_MIN_RELATIVE_HEIGHT * longest_side, _ROUNDING_ERROR * np.linalg.norm(states, axis=1).max())
    if doubled_area <= min_height * longest_side:
        raise InputError(
            f"The states of {format_choices(ids)} at layer {key.layer} are collinear, or two are equal, so they span "
            "no plane. Choose other --ids or another --layer, or use inject interpolate for a line."
        )
    return rows, states


def _map_plane(
    session: InjectionSession, key: ActivationKey, store_rows: list[int], states: np.ndarray, coordinates: np.ndarray
) -> Result:
    (token_ids, position), basis = session.get_stored_prompt(store_rows[0], key.tokens), states[1:] - states[0]
    prompts = session.store.prompts.iloc[store_rows]

    def create_request(point: np.ndarray) -> Request:
        return Request(token_ids, [ReplaceEdit(key.layer, states[0] + point @ basis, position=position)], logits=True)

    corner_distributions = compute_distributions(session, map(create_request, _CORNERS))
    grid, tables = pd.MultiIndex.from_product([coordinates] * 2, names=["u", "v"]).to_frame(index=False), []
    with track_progress("Mapping the plane", len(grid), session.show_progress) as progress_callback:
        for batch in iterate_distributions(session, map(create_request, grid.to_numpy()), progress_callback):
            distances = compute_total_variations(batch, corner_distributions)
            columns = {"token_id": batch.argmax(axis=1), "probability": batch.max(axis=1)}
            columns["nearest"] = prompts["id"].to_numpy()[distances.argmin(axis=1)]
            tables.append(pd.DataFrame({**columns, "output_distance": distances.min(axis=1)}))
    rows = grid.join(pd.concat(tables, ignore_index=True))
    texts = {i: session.model.decode_continuation(token_ids, [i]) for i in rows["token_id"].unique().tolist()}
    rows.insert(2, "token", rows["token_id"].map(texts))
    rows.insert(0, "layer", key.layer)

    corner_tokens = rows.set_index(["u", "v"])["token"][list(map(tuple, _CORNERS))]
    each_corner = prompts[["id", "text"]].assign(u=_CORNERS[:, 0], v=_CORNERS[:, 1], token=corner_tokens.to_numpy())
    each_corner["distance"] = np.linalg.norm(states - states[0], axis=1)
    each_corner["nearest_fraction"] = [(rows["nearest"] == prompt_id).mean() for prompt_id in prompts["id"]]
    cosine = np.clip(basis[0] @ basis[1] / np.linalg.norm(basis, axis=1).prod(), -1, 1)
    summary = {"layer": key.layer, "points": len(rows), "distinct_tokens": len(texts)}
    summary |= {"angle": np.degrees(np.arccos(cosine)), "each_corner": each_corner.to_dict("records")}
    return Result(PLANE.name, rows, summary)
