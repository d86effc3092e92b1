"""Flips, transitions, boundaries, drift and boundary features, compared with forward hooks."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import mannwhitneyu

import basinscope
from basinscope.injection.interpolation.interpolate import _extract_words
from tests.support.figures import assert_figure_shows
from tests.support.reference_model import ReferenceModel
from tests.support.stores import save_labels
from tests.support.tiny_saes import save_sae

PAIR = [("p0", "p5")]


@pytest.fixture(scope="module")
def reference(llama):
    return ReferenceModel(llama.name)


class ReferencePath:
    def __init__(self, reference, store, a, b, layer, transform=lambda state: state):
        self.reference, self.layer, self.transform = reference, layer, transform
        rows = [int(name[1:]) for name in (a, b)]
        self.token_ids, (self.a, self.b) = store.token_ids(rows[0]), store.vectors(layer, rows=rows)
        self.endpoint_probs = [
            softmax(reference.run(self.token_ids, [(layer, -1, lambda _, x=x: x)])[1]) for x in (self.a, self.b)
        ]

    def create_edits(self, alpha):
        return [(self.layer, len(self.token_ids) - 1, lambda _: self.transform((1 - alpha) * self.a + alpha * self.b))]

    def measure_progress(self, alpha):
        distance_to_a, distance_to_b = (
            abs(softmax(self.reference.run(self.token_ids, self.create_edits(alpha))[1]) - end).sum()
            for end in self.endpoint_probs
        )
        return distance_to_a / (distance_to_a + distance_to_b)

    def find_crossings(self, *levels):
        alphas = np.linspace(0, 1, 101)
        return np.interp(levels, np.maximum.accumulate(list(map(self.measure_progress, alphas))), alphas)


@pytest.mark.slow
def test_flips_are_located_and_the_transition_is_measured(store, llama, reference):
    result = basinscope.inject_interpolate(store, PAIR, layer=1, max_new_tokens=4, model=llama)
    (pair,), path = result.summary["each_pair"], ReferencePath(reference, basinscope.open(store), *PAIR[0], 1)
    assert len(pair["flips"]) == result.rows["flipped"].sum() > 0
    for flip, grid_alpha in zip(pair["flips"], result.rows["alpha"][result.rows["flipped"]], strict=True):
        assert grid_alpha - 0.1 <= flip <= grid_alpha
        before, after = (
            reference.generate_greedy(path.token_ids, 4, path.create_edits(flip + step)) for step in (-0.002, 0.002)
        )
        assert before != after
    assert np.allclose(result.rows["progress"], list(map(path.measure_progress, result.rows["alpha"])), atol=1e-4)
    start, middle, end = path.find_crossings(0.1, 0.5, 0.9)
    assert (pair["midpoint"], pair["width"]) == pytest.approx((middle, end - start), abs=0.003)


def test_constant_path_has_no_transition(store, llama):
    (pair,) = basinscope.inject_interpolate(store, [("p0", "p0")], model=llama).summary["each_pair"]
    assert (pair["flips"], pair["midpoint"], pair["width"], pair["leaked"]) == ([], None, None, [])


def test_extract_words_ignores_case_and_stop_words():
    assert _extract_words("The keeper, named PARIS, is a keeper.") == {"keeper", "named", "paris"}


@pytest.mark.slow
def test_boundary_samples_pairs_across_and_within_groups(store, llama, reference):
    opened_store = basinscope.open(store)
    rows = basinscope.inject_boundary(store, by="group", between=["c", "a"], layer=1, model=llama).rows
    group = opened_store.prompts.set_index("id")["group"]
    assert [group[a] + group[b] for a, b in rows[["a", "b"]].to_numpy()] == ["ca"] * 4 + ["cc"] * 2 + ["aa"] * 2
    assert rows["kind"].tolist() == ["across"] * 4 + ["within"] * 4
    for row in rows[::3].itertuples():
        path = ReferencePath(reference, opened_store, row.a, row.b, 1)
        assert row.midpoint == pytest.approx(path.find_crossings(0.5)[0], abs=0.003)
        if path.endpoint_probs[0].argmax() != path.endpoint_probs[1].argmax():
            first = [
                reference.generate_greedy(path.token_ids, 1, path.create_edits(row.flip + step))
                for step in (-0.02, 0.02)
            ]
            assert first[0] == [path.endpoint_probs[0].argmax()] != first[1]


def test_drift_matches_reference_decoding_from_each_initial_state(store, llama, reference):
    opened_store = basinscope.open(store)
    result = basinscope.inject_drift(store, PAIR, by="group", layer=1, steps=6, model=llama)
    centroids, path = (
        opened_store.vectors(1).reshape(3, 4, -1).mean(axis=1),
        ReferencePath(reference, opened_store, *PAIR[0], 1),
    )
    rows = result.rows.set_index(["start", "basin"])
    starts = {"flip": path.create_edits(rows["alpha"].iloc[0]), "unedited": []}
    starts["centroid c"] = [(1, len(path.token_ids) - 1, lambda _: centroids[2])]
    for start, edits in starts.items():
        generated_ids = reference.generate_greedy(path.token_ids, 6, edits)
        trajectory = reference.run(path.token_ids + generated_ids, edits)[0][1][len(path.token_ids) - 1 :][:6]
        distances = np.linalg.norm(trajectory - centroids[1], axis=1)
        assert rows.loc[(start, "b"), "distances"] == pytest.approx(distances, rel=1e-4)
        assert rows.loc[(start, "b"), "monotonic_fraction"] == (np.diff(distances) < 0).mean()
    assert result.summary["displaced"] == 12 and 0 < result.summary["p_return"] <= 1


@pytest.mark.slow
def test_ablation_shifts_the_midpoint_as_a_reference_hook_does(store, tmp_path, llama, reference):
    sae, opened_store = save_sae(tmp_path / "sae"), basinscope.open(store)
    options = {"by": "group", "between": ["a", "b"], "count": 1, "model": llama}
    result = basinscope.inject_walls(store, tmp_path / "sae", top=4, **options)
    pair = basinscope.inject_boundary(store, layer=1, **options).rows.iloc[0]
    codes = sae.encode(torch.tensor(opened_store.vectors(1))).numpy()
    separation = np.sign(codes[:4, None] - codes[None, 4:8]).mean(axis=(0, 1))
    assert result.rows["separation"].tolist() == pytest.approx(separation[result.rows["feature"]])
    a, b = opened_store.vectors(1, rows=[int(pair["a"][1:]), int(pair["b"][1:])])
    midpoint_codes = sae.encode(torch.tensor(a + pair["midpoint"] * (b - a), dtype=torch.float32)).numpy()
    expected_separation = np.sort(abs(separation[midpoint_codes > 0]))[:-5:-1]
    assert result.rows["separation"].abs()[:4].tolist() == pytest.approx(expected_separation)
    edit_norms = (midpoint_codes * sae.W_dec.norm(dim=1).numpy())[result.rows["feature"]]
    shifts_per_unit = result.rows["moved"] / edit_norms
    expected_p_value = mannwhitneyu(shifts_per_unit[:4], shifts_per_unit[4:], alternative="greater").pvalue
    assert result.summary["p_value"] == pytest.approx(expected_p_value)
    assert result.rows["kind"].tolist() == ["marker"] * 4 + ["random"] * 4
    assert_figure_shows(result)
    row = result.rows.loc[result.rows["moved"].idxmax()]

    def ablate_feature(state):
        state = torch.tensor(state, dtype=torch.float32)
        return state - sae.encode(state)[row["feature"]] * sae.W_dec[row["feature"]]

    new_midpoint = ReferencePath(reference, opened_store, pair["a"], pair["b"], 1, ablate_feature).find_crossings(0.5)[
        0
    ]
    assert row["shift"] == pytest.approx(new_midpoint - pair["midpoint"], abs=0.004) and row["moved"] > 0.01


@pytest.mark.slow
def test_alignment_switch_counts_match_sae_lens(store, tmp_path, llama):
    sae, opened_store = save_sae(tmp_path / "sae"), basinscope.open(store)
    basinscope.analyze_direction(store, "group=a", "group=b", name="ab")
    options = {"by": "group", "between": ["a", "c"], "count": 3, "model": llama}
    result = basinscope.inject_alignment(store, tmp_path / "sae", direction="ab", **options)
    switches_near_boundary = []
    for pair in basinscope.inject_boundary(store, layer=1, **options).rows[:3].itertuples():
        a, b = opened_store.vectors(1, rows=[int(pair.a[1:]), int(pair.b[1:])])
        alphas = np.linspace(0, 1, 51, dtype=np.float32)[:, None]
        active = sae.encode(torch.tensor((1 - alphas) * a + alphas * b)).numpy() > 0
        switches_near_boundary.append(
            (active[1:] != active[:-1])[abs(alphas[1:, 0] - 0.01 - pair.midpoint) <= 0.1].any(axis=0)
        )
    assert result.rows["switches_near_wall"].tolist() == pytest.approx(
        np.mean(switches_near_boundary, axis=0)[result.rows["feature"]]
    )
    assert result.rows["switches_near_wall"].any() and result.rows["effect"].is_monotonic_decreasing
    assert_figure_shows(result)


@pytest.mark.slow
@pytest.mark.parametrize(("column", "values"), [("Topic", ["x y", "z"]), ("kind", [7, 2.5]), ("layer", ["-1", "a=b"])])
def test_boundary_groups_by_any_captured_column(tmp_path, prompts, llama, column, values):
    labels = dict(zip("ac", map(str, values), strict=True))
    prompts[column] = prompts["group"].map(labels).fillna("other")
    basinscope.capture_prompts(prompts, llama, tmp_path / "s", layer=1)
    options = {"count": 2, "model": llama}
    actual = basinscope.inject_boundary(tmp_path / "s", by=column.lower(), between=values, **options)
    expected = basinscope.inject_boundary(tmp_path / "s", by="group", between=["a", "c"], **options)
    assert actual.rows.equals(expected.rows)
    assert (actual.parameters["by"], actual.summary["between"]) == (column, list(labels.values()))


def test_boundary_by_a_column_of_unique_values_has_no_pairs_within(store, llama):
    result = basinscope.inject_boundary(store, by="id", between=["p0", "p9"], model=llama)
    assert result.rows[["a", "b", "kind"]].to_numpy().tolist() == [["p0", "p9", "across"]]
    assert result.summary["p_narrower_across"] is None


@pytest.mark.slow
def test_boundary_groups_by_a_saved_cluster_column_and_follows_its_replacement(store, llama):
    def get_across_pair(labels):
        save_labels(store, "cluster", ["p0", "p4", "p8"], labels)
        rows = basinscope.inject_boundary(store, by="cluster", layer=1, model=llama).rows
        return rows[["a", "b"]].to_numpy().tolist()

    # The other nine prompts are labeled -1, which must not be selected as the largest group.
    assert get_across_pair([0, 1, -1]) == [["p0", "p4"]]
    assert get_across_pair([0, -1, 1]) == [["p0", "p8"]]
