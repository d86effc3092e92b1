"""Spherical and geodesic paths, widths by layer, and planes, compared with forward hooks and scikit-learn."""

from functools import cache
from itertools import pairwise

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_rgba
from scipy.spatial import geometric_slerp
from scipy.special import softmax
from sklearn.neighbors import kneighbors_graph

import basinscope
from basinscope import InputError
from basinscope.core.methods import get_method
from basinscope.injection.interpolation import distributions
from basinscope.injection.interpolation.curves import Polyline, SphericalArc
from tests.support.figures import get_legend_labels, get_line_points, get_scatter_points
from tests.support.real_models import GPT2
from tests.support.reference_model import ReferenceModel

FAMILIES = ["gpt2", "llama", "gemma3_text", "falcon"]
TEXTS = [f"{start} {number * 37}" for start in ("The capital of", "Once upon a time,", "x") for number in range(4)]
PROMPTS = pd.DataFrame({"id": [f"p{n}" for n in range(12)], "text": TEXTS, "group": np.repeat(list("abc"), 4)})


class FamilyFixture:
    def __init__(self, directory, path):
        self.model, self.reference = basinscope.load_model(directory), ReferenceModel(directory)
        basinscope.capture_prompts(PROMPTS, self.model, path)
        self.store = basinscope.open(path)

    def compute_distribution(self, row, layer=None, state=None):
        edits = [] if layer is None else [(layer, -1, lambda _: state)]
        return softmax(self.reference.run(self.store.token_ids(row), edits)[1])


@pytest.fixture(scope="module")
def load_family(tmp_path_factory, checkpoint):
    return cache(lambda family: FamilyFixture(checkpoint(family), tmp_path_factory.mktemp("maps") / "s"))


def compute_total_variation(p, q):
    return abs(p - q).sum(axis=-1) / 2


def sample_reference_path(vectors, a, b, path_kind, k, alphas):
    """Return the states at `alphas`, and the indices of the path's vertices."""
    route = [a, b]
    if path_kind == "slerp":
        norms = np.linalg.norm(vectors[route], axis=1)
        units = geometric_slerp(*vectors[route] / norms[:, None], alphas)
        return units * np.interp(alphas, [0, 1], norms)[:, None], route
    if path_kind == "geodesic":
        route = nx.dijkstra_path(nx.Graph(kneighbors_graph(vectors, k, mode="distance")), a, b)
    lengths = np.cumsum([0, *(np.linalg.norm(u - v) for u, v in pairwise(vectors[route]))])
    return np.transpose([np.interp(alphas * lengths[-1], lengths, column) for column in vectors[route].T]), route


@given(seed=st.integers(0, 10_000), count=st.integers(2, 6))
def test_polyline_has_exact_ends_and_moves_at_most_at_constant_speed(seed, count):
    vertices = np.random.default_rng(seed).integers(-1, 2, (count, 2)).astype(np.float32)  # some are equal
    curve = Polyline(vertices, np.arange(count))
    states = np.array(list(map(curve.interpolate_state, np.linspace(0, 1, 41))))
    assert np.array_equal(states[[0, -1]], vertices[[0, -1]])
    assert np.linalg.norm(np.diff(states, axis=0), axis=1).max() == pytest.approx(curve.length / 40)


def test_spherical_arc_handles_parallel_opposite_and_zero_ends():
    def create_arc(*ends):
        return SphericalArc(Polyline(np.array(ends, np.float32), np.arange(2)))

    assert create_arc([1, 1], [3, 3]).interpolate_state(0.5) == pytest.approx([2, 2])
    assert create_arc([2, 0], [0, 2]).length == pytest.approx(np.pi, rel=1e-4)
    assert not create_arc([1, 1], [-2, -2]).is_defined and not create_arc([0, 0], [1, 0]).is_defined


@pytest.mark.slow
@pytest.mark.parametrize("path_kind", ["slerp", "geodesic"])
@pytest.mark.parametrize("family", FAMILIES)
def test_path_and_its_comparison_match_reference_hooks(load_family, monkeypatch, family, path_kind):
    monkeypatch.setattr(distributions, "_REQUESTS_PER_BATCH", 2)
    fixture, alphas = load_family(family), np.linspace(0, 1, 7)
    vectors, token_ids = fixture.store.vectors(1).astype(np.float64), fixture.store.token_ids(0)
    graph = nx.Graph(kneighbors_graph(vectors, 3, mode="distance"))
    b, _ = max(nx.single_source_dijkstra_path(graph, 0).items(), key=lambda item: len(item[1]))
    options = {"layer": 1, "path": path_kind, "k": 3, "steps": 7, "max_new_tokens": 2, "model": fixture.model}
    result = basinscope.inject_interpolate(fixture.store, [("p0", f"p{b}")], **options)
    (pair,), real_outputs = result.summary["each_pair"], np.array(list(map(fixture.compute_distribution, range(12))))
    for prefix, kind in ("linear_", "linear"), ("", path_kind):
        states, route = sample_reference_path(vectors, 0, b, kind, 3, alphas)
        outputs = np.array([fixture.compute_distribution(0, 1, state) for state in states])
        from_start, from_end = (compute_total_variation(outputs, outputs[index]) for index in (0, -1))
        assert result.rows[f"{prefix}progress"].tolist() == pytest.approx(
            from_start / (from_start + from_end), abs=1e-4
        )
        expected_step = compute_total_variation(outputs[1:], outputs[:-1]).max()
        expected_distance = compute_total_variation(outputs[:, None], real_outputs).min(axis=1).mean()
        assert pair[f"{prefix}largest_step"] == pytest.approx(expected_step, abs=1e-4)
        assert pair[f"{prefix}output_distance"] == pytest.approx(expected_distance, abs=1e-4)
    assert pair["route"] == [f"p{index}" for index in route] and (path_kind == "slerp" or len(route) > 2)
    assert pair["length"] > pair["linear_length"] == pytest.approx(np.linalg.norm(vectors[0] - vectors[b]))
    matched_alphas = np.linspace(0, 1, round(6 * pair["length"] / pair["linear_length"]) + 1)
    matched_states, _ = sample_reference_path(vectors, 0, b, path_kind, 3, matched_alphas)
    outputs = np.array([fixture.compute_distribution(0, 1, state) for state in matched_states])
    expected_step = compute_total_variation(outputs[1:], outputs[:-1]).max()
    assert pair["matched_largest_step"] == pytest.approx(expected_step, abs=1e-4)
    for text, state in zip(result.rows["text"], states, strict=True):
        new_ids = fixture.reference.generate_greedy(token_ids, 2, [(1, len(token_ids) - 1, lambda _, x=state: x)])
        assert text == fixture.model.tokenizer.decode(new_ids)
    lines = get_line_points(result.plot().axes[0])
    assert pytest.approx(result.rows[["progress", "linear_progress"]].to_numpy()) == np.array(lines)[..., 1].T


@pytest.fixture
def split_store(tmp_path, llama):
    """An imported store whose three groups are components of the graph of 2 neighbors."""
    rng = np.random.default_rng(0)
    vectors = 3 * rng.standard_normal((3, llama.width)).repeat(4, axis=0) + 0.3 * rng.standard_normal((12, llama.width))
    basinscope.import_vectors(vectors, tmp_path / "split", prompts=PROMPTS, layer=1)
    return tmp_path / "split"


@pytest.mark.slow
@pytest.mark.parametrize(
    "pairs", [[("p0", "p5")], [("p0", "p5"), ("p0", "p1")]], ids=["alone", "with a connected pair"]
)
@pytest.mark.parametrize("locate", [True, False])
def test_pair_without_a_path_says_so(split_store, llama, pairs, locate):
    options = {"path": "geodesic", "k": 2, "steps": 3, "max_new_tokens": 1, "locate": locate, "model": llama}
    result = basinscope.inject_interpolate(split_store, pairs, **options)
    statuses, (pair, *others) = ["no path", "measured"][: len(pairs)], result.summary["each_pair"]
    assert result.rows["status"].tolist() == np.repeat(statuses, 3).tolist()
    assert result.rows["text"][:3].isna().all() and result.rows["text"][3:].notna().all()
    assert (pair["status"], pair["flips"], pair.get("width")) == ("no path", None, None)
    assert all(other["status"] == "measured" and other["distinct_outputs"] >= 1 for other in others)
    assert "no path from 'p0 to p5'" in " ".join(result.summary["notes"])
    assert result.plot().axes[0].texts[0].get_text() == "There is no geodesic path."
    connected = basinscope.inject_interpolate(split_store, pairs, **options | {"k": 8})
    assert set(connected.rows["status"]) == {"measured"}


@pytest.mark.slow
@pytest.mark.parametrize("k", [2, 8])
def test_boundary_on_geodesics_agrees_with_interpolate(split_store, llama, k):
    options = {"path": "geodesic", "k": k, "steps": 5, "model": llama}
    result = basinscope.inject_boundary(split_store, by="group", between=["a", "b"], count=2, **options)
    rows, columns = result.rows, ["width", "linear_width", "length", "largest_step", "linear_output_distance"]
    assert rows["status"].tolist() == ["no path" if k == 2 else "measured"] * 2 + ["measured"] * 2
    expected = basinscope.inject_interpolate(
        split_store, zip(rows["a"], rows["b"], strict=True), max_new_tokens=1, **options
    )
    pd.testing.assert_frame_equal(rows[columns], pd.DataFrame(expected.summary["each_pair"])[columns], atol=1e-4)
    assert rows["width_in_distance"].tolist() == pytest.approx((rows["width"] * rows["length"]).tolist(), nan_ok=True)
    points = get_scatter_points(result.plot().axes[2])
    assert points == pytest.approx(rows[["linear_largest_step", "matched_largest_step"]].dropna().to_numpy())
    assert f"--path geodesic --k {k} --steps 5" in get_method("boundary").format_command(result, "s")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["interpolate --pair p0 p5 --pair p0 p1 --max-new-tokens 1", "boundary --by group"])
def test_terminal_shows_the_comparison_and_the_missing_path(split_store, llama, cli, command):
    name, *options = command.split()
    output = cli("inject", name, split_store, *options, "--path", "geodesic", "--k", 2, "--model", llama.name)
    assert "matched_largest_step" in output.out and "no path" in output.out and "A larger --k" in output.err


def test_boundary_without_any_path_has_no_measurement(split_store, llama):
    result = basinscope.inject_boundary(split_store, by="id", between=["p0", "p9"], path="geodesic", k=2, model=llama)
    assert result.rows["status"].tolist() == ["no path"] and result.summary["each_kind"][0]["median_width"] is None
    assert get_legend_labels(result.plot().axes[1])[-1] == "1 pair(s) have no path"


@pytest.mark.slow
def test_width_by_layer_matches_each_layer_and_is_drawn(load_family):
    fixture, pairs = load_family("llama"), [("p0", "p5"), ("p1", "p9")]
    options = {"max_new_tokens": 1, "model": fixture.model}
    result = basinscope.inject_interpolate(fixture.store, pairs, layer="0,2", **options)
    table = pd.DataFrame(result.summary["width_by_layer"])
    for layer, widths in table.groupby("layer")["width"]:
        each_pair = basinscope.inject_interpolate(fixture.store, pairs, layer=layer, **options).summary["each_pair"]
        assert widths.tolist() == [pair["width"] for pair in each_pair]
    (axes,) = result.plot().subfigs[0].axes
    assert get_legend_labels(axes) == ["p0 to p5", "p1 to p9"]
    assert get_line_points(axes)[1] == pytest.approx(table.query("a == 'p1'")[["layer", "width"]].to_numpy())
    unlocated = basinscope.inject_interpolate(fixture.store, pairs, layer="0,2", locate=False, **options)
    assert "width_by_layer" not in unlocated.summary and "No width" in unlocated.plot().axes[0].texts[0].get_text()


def test_interpolation_selects_the_same_pairs_for_every_layer(load_family):
    fixture = load_family("llama")
    options = {"by": "group", "steps": 2, "max_new_tokens": 1, "locate": False, "model": fixture.model}
    expected = basinscope.inject_interpolate(fixture.store, layer=2, **options).rows[["a", "b"]].to_numpy().tolist()
    rows = basinscope.inject_interpolate(fixture.store, layer="0,2", **options).rows
    assert rows[["a", "b"]].to_numpy().tolist() == expected * 2


@pytest.mark.slow
def test_boundary_width_by_layer_is_the_median_of_each_kind(load_family):
    fixture = load_family("llama")
    result = basinscope.inject_boundary(fixture.store, layer="0,2", by="group", count=3, model=fixture.model)
    medians = result.rows.groupby(["layer", "kind"])["width"].median()
    assert result.summary["width_by_layer"] == medians.reset_index().to_dict("records")
    assert not any("own pairs" in note for note in result.summary["notes"])
    assert get_line_points(result.plot().subfigs[0].axes[0])[0][:, 1] == pytest.approx(medians[:, "across"])


@pytest.mark.parametrize(("options", "message"), [({"path": "arc"}, "slerp, geodesic"), ({"k": 12}, "lower `k`")])
def test_invalid_path_options_are_rejected(split_store, llama, options, message):
    with pytest.raises(InputError, match=message):
        basinscope.inject_interpolate(split_store, [("p0", "p5")], model=llama, **{"path": "geodesic", **options})


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_plane_matches_reference_hooks(load_family, family):
    fixture, ids = load_family(family), ["p5", "p0", "p10"]
    result = basinscope.inject_plane(fixture.store, ids, layer=1, steps=3, margin=0.2, model=fixture.model)
    rows, (a, b, c) = result.rows, fixture.store.vectors(1, rows=[5, 0, 10]).astype(np.float64)
    assert rows["u"].unique().tolist() == rows["v"].unique().tolist() == [-0.5, 0, 0.5, 1, 1.5] and len(rows) == 25
    corner_outputs = np.array([fixture.compute_distribution(5, 1, state) for state in (a, b, c)])
    for row in rows.itertuples():
        output = fixture.compute_distribution(5, 1, a + row.u * (b - a) + row.v * (c - a))
        distances = compute_total_variation(output, corner_outputs)
        assert (row.token_id, row.token) == (output.argmax(), fixture.model.tokenizer.decode([output.argmax()]))
        assert (row.probability, row.output_distance) == pytest.approx((output.max(), distances.min()), abs=1e-4)
        assert row.nearest == ids[distances.argmin()]
    assert [(corner["u"], corner["v"]) for corner in result.summary["each_corner"]] == [(0, 0), (1, 0), (0, 1)]


def test_plane_figure_colors_each_cell_as_its_legend_says(load_family):
    fixture = load_family("llama")
    result = basinscope.inject_plane(fixture.store, ["p5", "p0", "p10"], layer=1, steps=4, model=fixture.model)
    corner_labels = {"p5": f"A: {TEXTS[5]}", "p0": f"B: {TEXTS[0]}", "p10": f"C: {TEXTS[10]}"}
    left, right = result.plot().axes
    colors = [to_rgba(handle.get_color()) for handle in right.get_legend().legend_handles]
    label_colors = dict(zip(get_legend_labels(right), colors, strict=True))
    token_colors = {}
    for row in result.rows.itertuples():
        cell = round(3 * row.v) + 1, round(3 * row.u) + 1
        assert tuple(right.images[0].get_array()[cell]) == label_colors[corner_labels[row.nearest]]
        color = tuple(left.images[0].get_array()[cell])
        assert token_colors.setdefault(row.token_id, color) == color
    assert len(set(token_colors.values())) == len(get_legend_labels(left)) == min(7, len(token_colors))


@pytest.mark.parametrize("position", [0.3, 0, -2])
def test_collinear_states_are_rejected_before_the_model_loads(tmp_path, cli, position):
    a, b = 50 + np.random.default_rng(0).standard_normal((2, 32))
    basinscope.import_vectors(np.array([a, b, a + position * (b - a)]), tmp_path / "s", prompts=PROMPTS[:3], layer=1)
    command = ["inject", "plane", tmp_path / "s", "--ids", "p0", "p1", "p2", "--model", tmp_path / "absent"]
    assert "collinear" in cli(*command).get_error_line()


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        (["p0", "p1"], {}, "three different"),
        (["p0", "p1", "p0"], {}, "three different"),
        (["p0", "p1", "q"], {}, "no prompt with id 'q'"),
        (["p0", "p1", "p2"], {"steps": 1}, "at least 2"),
        (["p0", "p1", "p2"], {"margin": float("nan")}, "at least 0"),
        (["p0", "p1", "p2"], {"steps": 400}, "600 points a side"),
    ],
)
def test_invalid_plane_options_are_rejected(split_store, ids, options, message):
    with pytest.raises(InputError, match=message):
        basinscope.inject_plane(split_store, ids, **options)


@pytest.mark.slow
def test_reference_widths_by_layer_on_gpt2(tmp_path):
    model, words = basinscope.load_model(GPT2), ["big", "in", "large"]
    table = pd.DataFrame({"id": words, "text": [f"The house was {word}" for word in words]})
    basinscope.capture_prompts(table, model, tmp_path / "s")
    options = {"layer": "0,2,4,7,10", "steps": 51, "max_new_tokens": 1, "model": model}
    result = basinscope.inject_interpolate(tmp_path / "s", [("big", "in"), ("big", "large")], **options)
    widths = pd.DataFrame(result.summary["width_by_layer"]).groupby("b")["width"].agg(list)
    assert widths["in"] == pytest.approx([0.21, 0.42, 0.57, 0.60, 0.63], abs=0.02)
    assert widths["large"] == pytest.approx([0.69, 0.70, 0.76, 0.70, 0.76], abs=0.02)
