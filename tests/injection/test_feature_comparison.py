"""The p-values of `inject walls` and `inject alignment` when activation is a confounder."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import mannwhitneyu

from basinscope.injection.interpolation.feature_comparison import (
    compute_alignment_p_value,
    compute_walls_p_value,
    select_markers_and_controls,
)

TRIAL_COUNT = 200


def compute_rejection_rate(p_values):
    return np.mean(np.array(p_values) <= 0.05)


@pytest.mark.parametrize(("marker_gradient", "min_rate", "max_rate"), [(1, 0, 0.1), (10, 0.9, 1)])
def test_walls_rejects_for_larger_gradients_and_not_for_larger_activations(marker_gradient, min_rate, max_rate):
    rng, is_marker, p_values = np.random.default_rng(0), np.arange(20) < 10, []
    for _ in range(TRIAL_COUNT):
        edit_norms = rng.lognormal(size=(20, 6)) * np.where(is_marker, 10, 1)[:, None]
        edit_norms[~is_marker, 2:] = 0
        gradients = rng.standard_normal((20, 6)) * np.where(is_marker, marker_gradient, 1)[:, None]
        p_values.append(compute_walls_p_value(edit_norms * gradients, edit_norms, is_marker))
    assert min_rate <= compute_rejection_rate(p_values) <= max_rate


def test_alignment_holds_its_level_when_activation_determines_both_effect_and_switch_rate():
    rng, p_values, unadjusted_p_values = np.random.default_rng(0), [], []
    for _ in range(TRIAL_COUNT):
        activations = rng.lognormal(size=40)
        switch_rates = rng.binomial(6, activations / (1 + activations)) / 6
        is_top = np.argsort(-abs(activations * rng.standard_normal(40))).argsort() < 10
        p_values.append(compute_alignment_p_value(switch_rates, activations, is_top, rng))
        unadjusted_p_values.append(mannwhitneyu(switch_rates[is_top], switch_rates[~is_top], alternative="greater")[1])
    assert compute_rejection_rate(p_values) <= 0.1
    assert compute_rejection_rate(unadjusted_p_values) > 0.5


def test_alignment_p_value_matches_the_closed_form():
    """Each of 4 strata has one top feature. In 2 strata it alone switches, which has probability (1/5)²."""
    indices = np.arange(20)
    switch_rates, is_top = np.isin(indices, [0, 5]).astype(float), indices % 5 == 0
    p_value = compute_alignment_p_value(switch_rates, 20.0 - indices, is_top, np.random.default_rng(0))
    assert p_value == pytest.approx(1 / 25, abs=0.015)


@pytest.mark.parametrize(("feature_count", "marker_count", "control_count"), [(1, 1, 0), (9, 5, 4), (30, 10, 10)])
def test_features_are_divided_equally_between_markers_and_controls(feature_count, marker_count, control_count):
    ranked_rows = pd.DataFrame({"feature": range(feature_count)})
    rows = select_markers_and_controls(ranked_rows, np.ones(feature_count), 10, np.random.default_rng(0))
    assert rows["kind"].tolist() == ["marker"] * marker_count + ["random"] * control_count
    assert rows["feature"][:marker_count].tolist() == list(range(marker_count)) and rows["feature"].is_unique
