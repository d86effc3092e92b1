"""`inject distance`, compared with closed forms, and with plain autograd and a constrained optimizer."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import rel_entr, softmax

import basinscope
from basinscope import InputError
from basinscope.injection.distance import distance
from basinscope.injection.distance.search import confirm_crossings, find_nearest_crossings
from tests.support.figures import get_bar_widths, get_legend_labels, get_line_points
from tests.support.hooks import get_hidden_states
from tests.support.real_models import GPT2
from tests.support.reference_model import ReferenceModel
from tests.support.stores import capture_with_direction

PROMPT = "It was 98."


def run_search(compute_margin, width, radius=0.1, max_distance=100.0):
    """`compute_margin` maps a tensor to a scalar. Return the confirmed point, whether it crosses, and the outcome."""

    def compute_gradients(_, points):
        gradient, margin = torch.func.grad_and_value(compute_margin)(torch.tensor(points[0]))
        return margin.numpy()[None], gradient.numpy()[None]

    def is_past_threshold(_, points):
        return np.array([float(compute_margin(torch.tensor(points[0]))) > 0])

    limits = np.array([max_distance])
    outcome = find_nearest_crossings(compute_gradients, np.zeros((1, width)), np.array([radius]), limits, 60)
    points, is_crossed = confirm_crossings(is_past_threshold, outcome.points, limits)
    return points[0], is_crossed[0], outcome


@given(seed=st.integers(0, 10_000), offset=st.floats(0.01, 50))
def test_search_finds_the_distance_to_a_plane(seed, offset):
    normal = torch.nn.functional.normalize(torch.tensor(np.random.default_rng(seed).standard_normal(6)), dim=0)
    point, is_crossed, outcome = run_search(lambda x: 3 * (x @ normal - offset), 6)
    assert is_crossed and outcome.is_converged[0]
    assert offset < np.linalg.norm(point) <= 1.002 * offset


@pytest.mark.parametrize("curvature", [-0.2, 0.3, 2, 5])
def test_search_finds_the_nearest_point_of_a_curved_boundary(curvature):
    """Undamped steps diverge where the curvature times the distance exceeds 1."""
    point, is_crossed, _ = run_search(lambda x: x[0] - 2 - curvature * (x[1] - 1) ** 2, 2)
    y = np.linspace(-10, 10, 200_001)
    assert is_crossed
    assert np.linalg.norm(point) == pytest.approx(np.hypot(2 + curvature * (y - 1) ** 2, y).min(), rel=0.005)


@pytest.mark.parametrize(
    "compute_margin",
    [lambda x: x[0].tanh() - 2, lambda x: 0 * x[0] - 1, lambda x: x[0] - 101, lambda x: x[0].abs().sqrt() - 50],
    ids=["bounded", "constant", "past the limit", "non-finite gradient"],
)
def test_search_reports_no_crossing_with_a_finite_point(compute_margin):
    point, is_crossed, _ = run_search(compute_margin, 2)
    assert not is_crossed and np.linalg.norm(point) <= 100.001


@pytest.fixture(scope="module")
def load_family(tmp_path_factory, checkpoint):
    @cache
    def load(family):
        model, path = basinscope.load_model(checkpoint(family)), tmp_path_factory.mktemp("distance") / "s"
        basinscope.capture_prompts(pd.DataFrame({"text": ["one", "two"]}), model, path)
        return path, model, ReferenceModel(checkpoint(family))

    return load


def compute_logits(reference, token_ids, layer, perturbation):
    """Differentiable logits, with `perturbation` added to the last token's state by a hook."""

    def add_perturbation(_, __, output):
        get_hidden_states(output)[0, -1] += torch.as_tensor(perturbation).float()

    with reference.blocks[layer].register_forward_hook(add_perturbation):
        return reference.network(torch.tensor([token_ids]), use_cache=False).logits[0, -1].double()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "gemma2", "mixtral", "falcon", "mamba"])
def test_distance_matches_a_constrained_optimizer_on_plain_autograd(load_family, family):
    path, model, reference = load_family(family)
    token_ids, (target, against) = model.tokenizer(PROMPT)["input_ids"], model.tokenizer("ab")["input_ids"][1:]

    def compute_difference(layer, perturbation):
        logits = compute_logits(reference, token_ids, layer, perturbation)
        return logits[target] - logits[against]

    line = compute_difference(0, np.zeros(model.width)).item() + 1
    result = basinscope.inject_distance(path, PROMPT, layer="0,2,3", target="a", against="b", above=line, model=model)
    assert result.rows["status"].tolist() == ["crossed"] * 3
    for row, perturbation in zip(result.rows.itertuples(), result.arrays["perturbations"], strict=True):
        assert np.linalg.norm(perturbation) == pytest.approx(row.distance) and row.value > line
        assert compute_difference(row.layer, perturbation).item() == pytest.approx(row.value, abs=1e-4)

        def compute_gradient(x, layer=row.layer):
            return torch.autograd.grad(compute_difference(layer, x := torch.tensor(x, requires_grad=True)), x)[
                0
            ].numpy()

        constraint = {"type": "ineq", "fun": lambda x, layer=row.layer: compute_difference(layer, x).item() - line}
        optimum = minimize(
            lambda x: (x @ x / 2, x),
            np.zeros(model.width),
            jac=True,
            constraints=constraint | {"jac": compute_gradient},
            method="SLSQP",
            tol=1e-5,
        )
        # Both searches are local. The hook confirmed the crossing, so a shorter one, as with routed experts, is valid.
        assert 0.9 < row.distance / np.linalg.norm(optimum.x) < 1.01


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"metric": "digits", "fraction": 0.5},
        {"target": "a", "above": 0.05},
        {"metric": "margin", "target": "a", "above": -1},
        {"metric": "kl", "above": 0.1},
    ],
    ids=["digits", "prob", "margin", "kl"],
)
def test_each_metric_ends_at_its_threshold_and_describes_the_output(load_family, options):
    path, model, reference = load_family("llama")
    result = basinscope.inject_distance(path, PROMPT, layer=1, model=model, **options)
    (row,), (perturbation,) = result.rows.itertuples(), result.arrays["perturbations"]
    token_ids, (a, *digits) = model.tokenizer(PROMPT)["input_ids"], model.tokenizer("a0123456789")["input_ids"][1:]
    before, after = (softmax(reference.run(token_ids, [(1, -1, lambda x, v=v: x + v)])[1]) for v in (0, perturbation))
    expected = {"digits": after[digits].sum(), "prob": after[a], "kl": rel_entr(before, after).sum()}
    expected["margin"] = np.log(after[a] / np.delete(after, a).max())
    assert row.status == "crossed" and row.value == pytest.approx(expected[options.get("metric", "prob")], rel=1e-3)
    assert row.value == pytest.approx(row.line, rel=0.02) and (row.value - row.line) * (row.baseline - row.line) < 0
    assert row.kl == pytest.approx(expected["kl"], rel=1e-3)
    assert row.top_tokens == [model.tokenizer.decode([token_id]) for token_id in np.argsort(-after)[:5]]


@pytest.mark.slow
def test_distance_is_below_the_threshold_along_a_direction_and_gives_its_cosine(tmp_path, prompts, llama):
    store = capture_with_direction(tmp_path / "s", prompts, llama)
    options = {"layer": 1, "metric": "kl", "above": 0.1, "model": llama}
    result = basinscope.inject_distance(store, PROMPT, direction="ab", **options)
    (row,), (perturbation,) = result.rows.itertuples(), result.arrays["perturbations"]
    assert row.distance < basinscope.inject_threshold(store, "ab", PROMPT, **options).rows["alpha"][0]
    assert row.cosine == pytest.approx(perturbation @ store.direction("ab", 1) / row.distance, abs=1e-5)
    along_itself = basinscope.inject_threshold(store, perturbation, PROMPT, **options)
    assert along_itself.rows["alpha"][0] == pytest.approx(row.distance, rel=0.003)


@pytest.mark.slow
def test_rows_do_not_depend_on_their_batch(load_family, monkeypatch):
    path, model, _ = load_family("llama")
    texts, options = [PROMPT, "Hello", PROMPT], {"metric": "digits", "fraction": 0.7, "model": model}
    monkeypatch.setattr(distance, "_SEARCHES_PER_BATCH", 4)
    result = basinscope.inject_distance(path, texts, layer="1-3", **options)
    assert result.rows[["layer", "prompt"]].to_numpy().tolist() == [[n, text] for n in (1, 2, 3) for text in texts]
    assert np.linalg.norm(result.arrays["perturbations"], axis=1) == pytest.approx(result.rows["distance"])
    for row in result.rows[1::3].itertuples():
        alone = basinscope.inject_distance(path, row.prompt, layer=row.layer, **options)
        assert alone.rows["distance"][0] == pytest.approx(row.distance, rel=0.002)
    means = result.rows.groupby("layer")["distance"].mean()
    assert result.summary["nearest_layer"] == means.idxmin() and "upper bound" in result.summary["notes"][0]
    left, right = result.plot().axes
    for axes, column in (left, "distance"), (right, "relative_distance"):
        assert np.array(get_line_points(axes))[..., 1].T.ravel() == pytest.approx(result.rows[column])
    assert get_legend_labels(left) == texts


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"metric": "digits", "above": 1.5},
        {"metric": "digits", "below": 0},
        {"metric": "kl", "below": 0},
        {"target": "a", "against": "b", "above": 1e6},
        {"metric": "digits", "above": 0.9, "max_distance": 0.01, "relative": True},
    ],
)
def test_unreachable_boundary_has_the_status_never(load_family, options):
    path, model, _ = load_family("llama")
    result = basinscope.inject_distance(path, PROMPT, layer=2, model=model, **options)
    (row,) = result.rows.itertuples()
    assert row.status == "never" and np.isnan([row.distance, row.kl]).all() and not result.arrays["perturbations"].any()
    assert abs(row.value - row.line) <= abs(row.baseline - row.line)
    assert result.summary["mean_distance"] is None and "found no crossing" in result.summary["notes"][1]
    assert result.plot().axes[0].texts[0].get_text() == "no crossing found"


def test_baseline_past_the_threshold_has_distance_zero(load_family, cli):
    path, _, _ = load_family("llama")
    output = cli("inject", "distance", path, "--prompt", PROMPT, "--metric", "digits", "--below", 0.99, "--json").json
    (row,) = output["rows"]
    assert (row["status"], row["distance"], row["value"]) == ("already", 0, row["baseline"])
    assert row["kl"] == 0


def test_single_layer_figure_has_a_bar_for_each_prompt(load_family):
    path, model, _ = load_family("llama")
    result = basinscope.inject_distance(path, [PROMPT, "Hi"], layer=3, metric="digits", fraction=2, model=model)
    assert get_bar_widths(result.plot().axes[0]) == pytest.approx(result.rows["distance"])


def test_half_precision_crossing_is_confirmed(load_family):
    path, model, _ = load_family("llama")
    options = {"layer": 1, "metric": "digits", "fraction": 0.5}
    (row,) = basinscope.inject_distance(path, PROMPT, dtype="bfloat16", **options).rows.itertuples()
    expected = basinscope.inject_distance(path, PROMPT, model=model, **options).rows["distance"][0]
    assert row.value < row.line and row.distance == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "threshold is required"),
        ({"above": 1, "metric": np.max}, "not a function"),
        ({"above": 1, "max_distance": 0}, "above 0"),
        ({"above": 1, "steps": 0}, "at least 1"),
        ({"fraction": 2}, "baseline is 0"),
    ],
)
def test_invalid_options_are_rejected(load_family, options, message):
    path, model, _ = load_family("llama")
    with pytest.raises(InputError, match=message):
        basinscope.inject_distance(path, PROMPT, model=model, **options)


@pytest.mark.slow
def test_reference_distance_on_gpt2(tmp_path, data):
    model, text = basinscope.load_model(GPT2), "The temperature was 98."
    basinscope.capture_prompts(data / "fold_calibration.csv", model, tmp_path / "s", layer=3)
    basinscope.analyze_direction(tmp_path / "s", "group=structural", "group=numerical", name="end")
    result = basinscope.inject_distance(tmp_path / "s", text, direction="end", metric="digits", below=0.5, model=model)
    (row,), (perturbation,) = result.rows.itertuples(), result.arrays["perturbations"]
    assert row.distance <= 4.9 and abs(row.cosine) < 0.03
    logits = ReferenceModel(GPT2).run(model.tokenizer(text)["input_ids"], [(3, -1, lambda x: x + perturbation)])[1]
    assert 0.49 < softmax(logits)[model.tokenizer.convert_tokens_to_ids(list("0123456789"))].sum() < 0.5
