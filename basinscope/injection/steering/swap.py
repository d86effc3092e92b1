"""`inject swap`: set an activation's projection on a direction, and keep its orthogonal component."""

from typing import Unpack

import numpy as np

from basinscope.core.layers import LayerChoice
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ReadLocation
from basinscope.injection.metrics import MetricChoice, MetricSpec, TokenTexts
from basinscope.injection.number_parsing import parse_number
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.injection.steering.experiment import SteeringExperiment
from basinscope.injection.steering.prompts import SteeringPrompts, Texts
from basinscope.model.edits import SetProjectionEdit
from basinscope.prompts.selection import RowCondition
from basinscope.prompts.table import PromptSource
from basinscope.store.directions import DirectionSource
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result

SWAP = Method(
    "swap",
    version=2,
    title="Swaps",
    description="The projection on a direction is set, and the orthogonal component is unchanged.",
    report_order=240,
    plot="steering:draw_swap",
    command="inject swap STORE",
)

_GROUP_NAMES = ("toward", "away")


@document_injection
def inject_swap(
    store: StoreLike,
    direction: DirectionSource,
    prompts: Texts = None,
    *,
    to: str | float = "toward",
    layer: LayerChoice | None = None,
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
    """Set the last token's projection on a direction, and measure the metric.

    Parameters
    ----------
    to
        The new projection, or `"toward"` or `"away"` for the mean projection of that group of the direction.

    Returns
    -------
    Result
        One row per layer and prompt, with the columns `layer`, `prompt`, `projection`, `new_projection`,
        `norm_change` (relative), `value`, `baseline` and `change`.

    Examples
    --------
    >>> basinscope.inject_swap("run.zarr", "end", "It was 98.", layer="3-6", metric="digits").rows
    """
    session = InjectionSession(store, **model_options)
    inputs = SteeringPrompts(session, prompts, prompt_file, text_column, where, raw)
    experiment = SteeringExperiment(inputs, MetricSpec(metric, target, against), read_at, relative)
    resolved, trials = experiment.resolve_steered_direction(direction), experiment.trials
    vectors = experiment.resolve_unit_vectors(resolved, layer)
    if to in _GROUP_NAMES:
        groups = {n: experiment.read_calibration(resolved, n)[_GROUP_NAMES.index(to)] for n in vectors}
        projections = {n: float(groups[n].mean(axis=0) @ vector) for n, vector in vectors.items()}
    else:
        projections = dict.fromkeys(vectors, parse_number("--to", to))

    def compute() -> Result:
        rows = trials.build_grid(vectors)
        states = trials.baselines.states[rows.index, rows["layer"]]
        row_vectors = np.array([vectors[layer] for layer in rows["layer"]])
        rows["projection"] = (states * row_vectors).sum(axis=1, dtype=float)
        rows["new_projection"] = rows["layer"].map(projections)
        new_states = states + (rows["new_projection"] - rows["projection"]).to_numpy()[:, None] * row_vectors
        rows["norm_change"] = np.linalg.norm(new_states, axis=1) / trials.baselines.norms[rows.index, rows["layer"]] - 1
        rows = trials.measure_rows(
            rows,
            lambda row: [
                SetProjectionEdit(row.layer, vectors[row.layer], row.new_projection, component=resolved.component)
            ],
        )
        return Result(SWAP.name, rows, {})

    return get_or_compute_result(SWAP, experiment.create_context(), {"layer": list(vectors), "to": to}, compute)
