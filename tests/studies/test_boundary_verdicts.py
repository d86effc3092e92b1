"""The rules of the studies' experiments on sharpness, geodesics and distance, on measurements with a known outcome."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import basinscope
from basinscope import Result
from basinscope.studies.basins import paths
from basinscope.studies.findings import Findings
from basinscope.studies.fold import thresholds

VALUES = np.linspace(0.4, 0.6, 6)
PAIRS = pd.DataFrame({"a": list("012345"), "b": list("6789ab"), "kind": "across"})


@pytest.fixture
def findings(tmp_path):
    findings = Findings(tmp_path, inputs=[], overwrite=False, figures=False, progress=False)
    findings.record_claim = Mock()
    return findings


@pytest.fixture
def study(findings):
    store = SimpleNamespace(layers=[0, 1, 2])
    return SimpleNamespace(findings=findings, store=store, layer=1, seed=0, injection_options={})


def get_outcomes(findings):
    return [call.args[1] for call in findings.record_claim.call_args_list]


@pytest.mark.parametrize(
    ("early_widths", "expected"),
    [(VALUES - 0.1, True), (VALUES + 0.1, False), (VALUES, False), ([None, None, 0.1, 0.1, 0.1, 0.1], None)],
)
def test_sharpness_verdict_compares_the_same_pairs_at_two_layers(study, monkeypatch, early_widths, expected):
    by_layer = [
        {"layer": layer, "each_pair": [{"width": width} for width in widths]}
        for layer, widths in enumerate([early_widths, VALUES])
    ]
    monkeypatch.setattr(basinscope, "inject_boundary", Mock(return_value=Result("boundary", PAIRS, {})))
    interpolate = Mock(return_value=Result("interpolation", PAIRS, {"by_layer": by_layer}))
    monkeypatch.setattr(basinscope, "inject_interpolate", interpolate)
    paths.run_sharpness(study)
    assert get_outcomes(study.findings) == [expected] and interpolate.call_args.kwargs["layer"] == [0, 1]


@pytest.mark.parametrize(
    ("factor", "route", "expected"),
    [(0.3, "axb", [True, True]), (0.9, "axb", [False, True]), (1.2, "axb", [False, False]), (1, "ab", [None, None])],
)
def test_geodesic_verdict_uses_equal_steps_on_a_connected_graph(study, monkeypatch, factor, route, expected):
    rows = PAIRS.assign(
        route=[list(route)] * len(PAIRS), length=5, linear_length=1, largest_step=1, linear_largest_step=VALUES
    )
    rows = rows.assign(
        matched_largest_step=factor * VALUES, output_distance=factor * VALUES, linear_output_distance=VALUES
    )
    monkeypatch.setattr(basinscope, "inject_boundary", boundary := Mock(return_value=Result("boundary", rows, {})))
    build_graph = basinscope.neighbour_graph
    # Two clusters of 12 points are connected only if each point has more than 11 neighbors.
    points = np.random.default_rng(0).standard_normal((24, 3)) + 50 * np.repeat([[1], [-1]], 12, axis=0)
    monkeypatch.setattr(basinscope, "neighbour_graph", lambda _, layer, k: build_graph(points, k=k))
    rows["b"] = list(map(str, range(12, 18)))
    paths.run_geodesic(study)
    assert get_outcomes(study.findings) == expected and boundary.call_args.kwargs["k"] == 16


@pytest.mark.parametrize(
    ("alpha", "status", "expected"), [(7, "crossed", True), (9, "crossed", False), (np.nan, "never", None)]
)
def test_distance_verdict_compares_the_threshold_with_the_shortest_distance(findings, alpha, status, expected):
    distances = pd.DataFrame({"layer": [3], "distance": 4.0, "status": "crossed", "cosine": 0.0})
    alphas = pd.DataFrame({"layer": [3], "alpha": alpha, "status": status})
    study = Mock(findings=findings, scale_layer=lambda layer: layer)
    study.run_injection.side_effect = [
        Result("distance", distances, {"nearest_layer": 3}),
        Result("threshold", alphas, {}),
    ]
    thresholds.run_distance(study)
    assert get_outcomes(findings) == [expected, True]
