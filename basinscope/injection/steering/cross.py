"""`inject cross`: the effect of steering along one direction on the score along another."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from basinscope.analysis.algorithms.sampling import create_rng
from basinscope.core.errors import InputError, require_at_least
from basinscope.core.layers import LayerChoice, parse_layers
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ReadLocation
from basinscope.injection.metrics import MetricChoice, MetricSpec, TokenTexts
from basinscope.injection.number_parsing import parse_number
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.injection.steering.controls import sample_unit_vectors
from basinscope.injection.steering.experiment import SteeringExperiment
from basinscope.injection.steering.prompts import SteeringPrompts, Texts
from basinscope.model.edits import Edit
from basinscope.model.requests import Request
from basinscope.prompts.selection import RowCondition
from basinscope.prompts.table import PromptSource
from basinscope.store.directions import DirectionSource
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result

CROSS = Method(
    "cross",
    version=2,
    title="Cross-effects",
    description="Steering along one direction, measured along another.",
    report_order=280,
    plot="steering:draw_cross",
    command="inject cross STORE",
    override_options=lambda parameters: {"directions": parameters["direction"].split(", ")},
)


@document_injection
def inject_cross(
    store: StoreLike,
    directions: Sequence[DirectionSource] | None = None,
    prompts: Texts = None,
    *,
    alpha: float,
    layer: LayerChoice | None = None,
    read_layer: int | None = None,
    draws: int = 20,
    seed: int = 0,
    metric: MetricChoice | None = None,
    target: TokenTexts = None,
    against: TokenTexts = None,
    prompt_file: PromptSource | None = None,
    text_column: str | None = None,
    where: RowCondition | None = None,
    raw: bool = False,
    read_at: ReadLocation = "output",
    relative: bool = False,
    **model_options: Unpack[ModelOptions],
) -> Result:
    """Steer along each direction, and measure the change in the score along every direction at a later layer.

    Parameters
    ----------
    directions
        Two or more saved names, files or arrays. None selects every saved direction.
    read_layer
        The layer at which scores are measured. None selects the deepest one at which every direction has a vector.
    draws
        The number of random control directions.

    Returns
    -------
    Result
        One row per layer, prompt and ordered pair of directions, with the columns `layer`, `prompt`, `pushed` (the
        steering direction), `read` (the scored one), `alpha`, `relative_alpha`, `cosine`, `score_change`,
        `change_in_gaps` (in units of the distance between the scored direction's groups), `random_score_change` and
        `random_change_in_gaps` (root mean squares over the controls), `value` and `baseline`.

    Examples
    --------
    >>> basinscope.inject_cross("run.zarr", ["end", "bat"], "It was 98.", layer=4, alpha=30).rows
    """
    require_at_least("--draws", draws, 0)
    session = InjectionSession(store, **model_options)
    inputs = SteeringPrompts(session, prompts, prompt_file, text_column, where, raw)
    experiment = SteeringExperiment(inputs, MetricSpec(metric, target, against), read_at, relative)
    alpha, trials, store = parse_number("--alpha", alpha), experiment.trials, session.store
    sources = [directions] if isinstance(directions, str) else directions or store.catalog.list_direction_names()
    resolved = list(map(experiment.resolve_steered_direction, sources))
    if (count := len(resolved)) < 2:
        raise InputError(
            "A cross-effect needs two directions. Save them with analyze direction, or repeat --direction."
        )
    layers = experiment.resolve_layers(layer, *resolved)
    unit_vectors = {n: [experiment.get_unit_vector(direction, n) for direction in resolved] for n in layers}
    shared_layers = [n for n in range(layers[-1], store.block_count) if all(n in d.vectors for d in resolved)]
    if not shared_layers:
        raise InputError(f"The directions share no layer at or after layer {layers[-1]}. Pass an earlier --layer.")
    choice = shared_layers[-1] if read_layer is None else read_layer
    (score_layer,) = parse_layers(choice, shared_layers, "the range of --read-layer", all_includes_embed=False)

    def compute() -> Result:
        control_vectors = sample_unit_vectors(draws, len(unit_vectors[layers[0]][0]), create_rng(seed))
        vectors = {n: np.vstack([*unit_vectors[n], control_vectors]) for n in layers}

        def create_edits(row: Any) -> list[Edit]:
            return [trials.create_edit(row.Index, row.layer, row.alpha * vectors[row.layer][row.pushed])]

        grid = trials.add_coefficients(trials.build_grid(layers, pushed=range(count + draws), alpha=[alpha]))
        requests = [
            Request(inputs.token_ids[row.Index], create_edits(row), [score_layer], component=trials.component)
            for row in grid.itertuples()
        ]
        states = np.array([response.states[0, 0] for response in session.run_requests(requests, "Steering")])
        score_vectors = np.array([direction.get_unit_vector(score_layer) for direction in resolved], float)
        changes = (states - trials.baselines.states[grid.index, int(score_layer)]) @ score_vectors.T
        changes, control_changes = np.split(changes.reshape(-1, count + draws, count), [count], axis=1)
        control_rms = np.sqrt((control_changes**2).mean(axis=1)) if draws else np.full_like(changes[:, 0], np.nan)

        rows = trials.add_coefficients(trials.build_grid(layers, pushed=range(count), read=range(count), alpha=[alpha]))
        group_distances = np.array([direction.get_group_distance(score_layer) for direction in resolved])[rows["read"]]
        rows["cosine"] = [vectors[row.layer][row.pushed] @ vectors[row.layer][row.read] for row in rows.itertuples()]
        for prefix, values in ("", changes.ravel()), ("random_", control_rms.repeat(count, axis=0).ravel()):
            rows[f"{prefix}score_change"], rows[f"{prefix}change_in_gaps"] = values, values / group_distances
        metric_rows = trials.measure_rows(grid[grid["pushed"] < count], create_edits)
        rows = rows.assign(**{name: metric_rows[name].to_numpy().repeat(count) for name in ("value", "baseline")})
        names = np.array([direction.name for direction in resolved], dtype=object)
        rows = rows.assign(pushed=names[rows["pushed"]], read=names[rows["read"]])
        return Result(CROSS.name, rows, {"read_layer": score_layer})

    parameters = {"layer": layers, "alpha": alpha, "read_layer": score_layer, "draws": draws, "seed": seed}
    return get_or_compute_result(CROSS, experiment.create_context(), parameters, compute)
