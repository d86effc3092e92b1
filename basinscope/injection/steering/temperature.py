"""`inject temperature`: the threshold coefficient as a function of attention temperature, and its power-law fit."""

from typing import Unpack

import numpy as np

from basinscope.core.errors import InputError
from basinscope.core.layers import LayerChoice
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ReadLocation
from basinscope.injection.metrics import MetricChoice, MetricSpec, MetricThreshold, TokenTexts
from basinscope.injection.number_parsing import Numbers, parse_numbers
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.injection.steering.experiment import SteeringExperiment
from basinscope.injection.steering.prompts import SteeringPrompts, Texts
from basinscope.injection.steering.threshold import ThresholdSearch, count_statuses
from basinscope.model.edits import create_temperature_edit
from basinscope.prompts.selection import RowCondition
from basinscope.prompts.table import PromptSource
from basinscope.store.directions import DirectionSource
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result

TEMPERATURE = Method(
    "temperature",
    version=2,
    title="Attention temperature",
    description="The threshold coefficient at each attention temperature.",
    report_order=290,
    plot="steering:draw_temperature",
    command="inject temperature STORE",
)

_MIN_FIT_POINTS = 4
_FIT_KEYS = ("exponent", "exponent_low", "exponent_high", "critical_temperature", "scale", "r_squared")
# Bounds on (Tc − max T) / (max T − min T). A fit that converges to a bound has no critical temperature.
_MIN_OFFSET, _MAX_OFFSET = 1e-4, 100


@document_injection
def inject_temperature(
    store: StoreLike,
    direction: DirectionSource,
    prompts: Texts = None,
    *,
    temperatures: Numbers = "0.5:2:0.25",
    below: float | None = None,
    above: float | None = None,
    fraction: float | None = None,
    reverse: bool = False,
    max_alpha: float | None = None,
    step: float | None = None,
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
    """Find the threshold coefficient at each attention temperature T, and fit k(Tc − T)^δ to the coefficients.

    Parameters
    ----------
    temperatures
        The divisors of every attention score: numbers, `"0.5,1,2"` or `"START:STOP:STEP"`.

    Returns
    -------
    Result
        One row per layer, prompt and temperature, with the columns `layer`, `prompt`, `temperature`, `alpha`,
        `status`, `relative_alpha`, `applied_alpha`, `baseline`, `line` (the metric's threshold) and `max_alpha`.
        The summary's "fits" has the fit for each layer and prompt.

    Examples
    --------
    >>> basinscope.inject_temperature("run.zarr", "end", "It was 98.", layer=4, metric="digits", below=0.5).plot()
    """
    session = InjectionSession(store, **model_options)
    inputs = SteeringPrompts(session, prompts, prompt_file, text_column, where, raw)
    experiment = SteeringExperiment(inputs, MetricSpec(metric, target, against), read_at, relative)
    search = ThresholdSearch(experiment.trials, MetricThreshold(below, above, fraction), reverse, max_alpha, step)
    if (levels := sorted(parse_numbers("--temperatures", temperatures)))[0] <= 0:
        raise InputError(f"--temperatures must be above 0, not {levels[0]:g}.")
    vectors = experiment.resolve_unit_vectors(experiment.resolve_steered_direction(direction), layer)

    def compute() -> Result:
        edits = {level: [create_temperature_edit(level)] for level in levels}
        rows = experiment.trials.build_grid(vectors, temperature=levels)
        rows = search.find_thresholds(rows, vectors, [edits[level] for level in rows["temperature"]])
        summary, fits = count_statuses(rows), []
        for start in range(0, len(rows), len(levels)):
            curve = rows.iloc[start : start + len(levels)]
            points = curve.loc[curve["status"] == "crossed", ["temperature", "alpha"]].to_numpy(float)
            fit = fit_power_law(*points.T) | {"exponent_without_coldest": fit_power_law(*points[1:].T)["exponent"]}
            fits.append({**curve[["layer", "prompt"]].iloc[0], **fit})
        if any(fit["exponent"] is None for fit in fits):
            summary["notes"].append(f"A fit needs {_MIN_FIT_POINTS} thresholds that decrease with temperature.")
        return Result(TEMPERATURE.name, rows, {**summary, "fits": fits})

    parameters = {"layer": list(vectors), "temperatures": levels, **search.parameters}
    return get_or_compute_result(TEMPERATURE, experiment.create_context(), parameters, compute)


def fit_power_law(temperatures: np.ndarray, alphas: np.ndarray) -> dict[str, float | None]:
    """Fit α = k(Tc − T)^δ by least squares over k, Tc and δ. The 95% interval on δ is from the linearized model."""
    from scipy.optimize import least_squares
    from scipy.special import stdtrit

    if len(alphas) < _MIN_FIT_POINTS or not np.ptp(alphas):
        return dict.fromkeys(_FIT_KEYS)
    max_temperature, span, max_alpha = temperatures.max(), np.ptp(temperatures), alphas.max()
    x, y = (max_temperature - temperatures) / span, alphas / max_alpha

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        amplitude, offset, exponent = parameters
        return amplitude * ((offset + x) / (offset + 1)) ** exponent - y

    bounds = [0, _MIN_OFFSET, 0], [np.inf, _MAX_OFFSET, 20]
    fits = (least_squares(compute_residuals, [1, offset, 0.5], bounds=bounds) for offset in (0.01, 0.2, 2))
    best_fit = min(fits, key=lambda fit: fit.cost)
    amplitude, offset, exponent = best_fit.x
    if not (1.1 * _MIN_OFFSET < offset < 0.9 * _MAX_OFFSET and 1e-3 < exponent < 19):
        return dict.fromkeys(_FIT_KEYS)
    degrees_of_freedom, squared_error = len(alphas) - 3, 2 * best_fit.cost
    variance = np.linalg.pinv(best_fit.jac.T @ best_fit.jac)[2, 2] * squared_error / degrees_of_freedom
    margin = stdtrit(degrees_of_freedom, 0.975) * np.sqrt(variance)
    scale = max_alpha * amplitude / (span * (offset + 1)) ** exponent
    r_squared = 1 - squared_error / (len(alphas) * y.var())
    values = exponent, exponent - margin, exponent + margin, max_temperature + offset * span, scale, r_squared
    return dict(zip(_FIT_KEYS, values, strict=True))
