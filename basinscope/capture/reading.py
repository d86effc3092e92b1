"""Builds the engine requests for a group of windows, and gathers the responses into arrays."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from basinscope.capture.heads import get_head_shape
from basinscope.capture.measures import list_measure_requests
from basinscope.core.errors import InputError
from basinscope.core.hook_point import SITE_COMPONENTS
from basinscope.core.layers import Layer, Site
from basinscope.model.requests import Request, Response, StateBuffer
from basinscope.store.schema.manifest import ActivationKey, ArrayKey, GenerationKey, GenerationSpec
from basinscope.store.schema.tokens import TokenTable, append_generated_tokens
from basinscope.store.writing.writer import WindowArrays, WindowRequest

if TYPE_CHECKING:
    from basinscope.model.loading import Model

type _Input = tuple[list[int], Sequence[int | range]]
"""Token ids, and the positions to read."""


class _Plan(NamedTuple):
    """The requests for the prompts of a window, and the function that turns their responses into arrays."""

    requests: list[Request]
    create_arrays: Callable[[Sequence[Response]], WindowArrays]


def compute_windows(
    model: Model,
    tokens: TokenTable,
    generated: GenerationSpec | None,
    progress_callback: Callable[[float], None],
    windows: Sequence[WindowRequest],
) -> list[WindowArrays]:
    """Run the windows' prompts together. On a GPU this returns before they finish, and the arrays' readers wait."""
    arrays: list[WindowArrays] = [{} for _ in windows]
    prompt_count = sum(len(window.rows) for window in windows)

    def run_plans(plans: list[list[_Plan]], progress_total: int) -> None:
        """`plans` has a list for each window. A prompt may get several requests, which share their computation."""
        if any(plans):
            requests = [request for window_plans in plans for plan in window_plans for request in plan.requests]
            scale = progress_total / max(1, len(requests))
            responses = iter(model.engine.submit(requests, lambda count: progress_callback(count * scale)))
            for window_arrays, window_plans in zip(arrays, plans, strict=True):
                for plan in window_plans:
                    window_arrays |= plan.create_arrays(list(islice(responses, len(plan.requests))))

    prompt_plans = [_plan_prompts(model, tokens, generated, window) for window in windows]
    run_plans(prompt_plans, prompt_count)
    continuation_plans = [_plan_continuations(model, tokens, *pair) for pair in zip(windows, arrays, strict=True)]
    run_plans(continuation_plans, 0 if any(prompt_plans) else prompt_count)
    return arrays


def _plan_prompts(
    model: Model, tokens: TokenTable, generated: GenerationSpec | None, window: WindowRequest
) -> list[_Plan]:
    # Every token is read only at the layers that store every token.
    key_groups: dict[bool, list[ActivationKey]] = defaultdict(list)
    for key in window.array_keys:
        if isinstance(key, ActivationKey) and key.tokens != "generated":
            key_groups[key.tokens == "all"].append(key)
    plans = []
    for keys in key_groups.values():
        choices = _list_choices(keys)
        inputs = [
            (tokens.get_ids(row), [position for choice in choices for position in tokens.get_positions(choice, row)])
            for row in window.rows
        ]
        plans += _plan_vectors(model, inputs, keys)
    if generated and any(isinstance(key, GenerationKey) for key in window.array_keys):
        plans.append(_plan_decoding(model, tokens, window.rows, generated))
    return plans + [_Plan(*plan) for plan in list_measure_requests(model, tokens, window)]


def _plan_continuations(model: Model, tokens: TokenTable, window: WindowRequest, arrays: WindowArrays) -> list[_Plan]:
    """`generated` is read in a second pass over each prompt and its continuation, stored or just decoded."""
    if not (keys := [key for key in window.array_keys if isinstance(key, ActivationKey) and key.tokens == "generated"]):
        return []
    generated_ids = [] if window.generated_ids is None else list(window.generated_ids)
    if len(generated_ids) < len(window.rows):
        generated_ids += list(arrays[GenerationKey("ids")]()[len(generated_ids) :])
    inputs = list(map(append_generated_tokens, map(tokens.get_ids, window.rows), generated_ids, strict=True))
    return _plan_vectors(model, inputs, keys)


def _list_choices(keys: Sequence[ActivationKey]) -> list[str]:
    return list(dict.fromkeys(key.tokens for key in keys))


def _plan_vectors(model: Model, inputs: Sequence[_Input], keys: list[ActivationKey]) -> list[_Plan]:
    """One plan for each site. The positions of `inputs` are in the order of `_list_choices(keys)`."""
    choices = _list_choices(keys)

    def create_arrays(site_keys: list[ActivationKey], width: int, responses: Sequence[Response]) -> WindowArrays:
        sources = {choice: _locate_rows(responses, offset, len(choices)) for offset, choice in enumerate(choices)}
        return {key: partial(_gather_vectors, sources[key.tokens], key.layer, width) for key in site_keys}

    plans = []
    for site in dict.fromkeys(key.site for key in keys):
        site_keys, component = [key for key in keys if key.site == site], SITE_COMPONENTS[site]
        layers = tuple(dict.fromkeys(key.layer for key in site_keys))
        requests = [Request(token_ids, (), layers, positions, component=component) for token_ids, positions in inputs]
        plans.append(_Plan(requests, partial(create_arrays, site_keys, _get_checked_width(model, site))))
    return plans


def _get_checked_width(model: Model, site: Site) -> int:
    """Raises if the model's components are unknown, or if its heads differ from those of its config."""
    if site == "resid":
        return model.width
    width = model.engine.get_width(SITE_COMPONENTS[site])
    if site == "heads" and (heads := get_head_shape(model.get_setting, model.width)).count * heads.width != width:
        raise InputError(
            f"The heads of a {model.config.model_type} model have {width} values, not the "
            f"{heads.count} × {heads.width} of its config. Use --site attn."
        )
    return width


def _locate_rows(responses: Sequence[Response], offset: int, step: int) -> dict[StateBuffer, np.ndarray]:
    """For each buffer, `[2, count]`: rows of the window's array, and the rows of the buffer that fill them."""
    row_pairs: dict[StateBuffer, list[tuple[int, int]]] = defaultdict(list)
    count = 0
    for response in responses:
        assert response.buffer is not None
        rows = response.rows[offset::step]
        row_pairs[response.buffer] += enumerate(rows, count)
        count += len(rows)
    return {buffer: np.array(pairs).T for buffer, pairs in row_pairs.items()}


def _gather_vectors(sources: dict[StateBuffer, np.ndarray], layer: Layer, width: int) -> np.ndarray:
    if len(sources) == 1:
        ((buffer, (_, source_rows)),) = sources.items()
        return buffer.read(layer, source_rows)
    dtype = next(iter(sources)).read(layer, slice(0)).dtype
    vectors = np.empty((sum(pairs.shape[1] for pairs in sources.values()), width), dtype)
    for buffer, (target_rows, source_rows) in sources.items():
        vectors[target_rows] = buffer.read(layer, source_rows)
    return vectors


def _plan_decoding(model: Model, tokens: TokenTable, rows: range, generated: GenerationSpec) -> _Plan:
    requests = [
        Request(token_ids, (), generated.layers, max_new_tokens=model.clamp_max_new_tokens(token_ids, generated.steps))
        for token_ids in map(tokens.get_ids, rows)
    ]

    def create_arrays(responses: Sequence[Response]) -> WindowArrays:
        """After the end token, ids are -1 and states are NaN."""
        token_ids = np.full((len(responses), generated.steps), -1, dtype=np.int32)
        states = np.full((len(generated.layers), *token_ids.shape, model.width), np.nan, dtype=np.float32)
        for row, response in enumerate(responses):
            generated_ids = response.new_tokens + ([] if response.end_token is None else [response.end_token])
            token_ids[row, : len(generated_ids)] = generated_ids
            if generated.layers:  # a packed store may have the decoded text and none of its states
                states[:, row, : len(generated_ids)] = response.get_trajectory()
        texts = [
            model.decode_continuation(request.tokens, response.new_tokens)
            for request, response in zip(requests, responses, strict=True)
        ]
        arrays: dict[ArrayKey, np.ndarray] = {
            GenerationKey("ids"): token_ids,
            GenerationKey("text"): np.array(texts, dtype=object),
        }
        arrays |= zip(map(GenerationKey, generated.layers), states, strict=True)
        return {key: values.view for key, values in arrays.items()}

    return _Plan(requests, create_arrays)
