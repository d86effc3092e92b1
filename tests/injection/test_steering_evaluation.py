"""Per-prompt answers, sweep summaries, sampling, ablation and matched controls, compared with forward hooks."""

import shlex

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.special import log_softmax, softmax

import basinscope
from basinscope import InputError
from basinscope.core.hook_point import SITE_COMPONENTS
from basinscope.core.methods import get_method
from basinscope.injection.steering.controls import compute_control_p_value, sample_covariance_directions
from basinscope.injection.steering.effects import UNRELATED_PROMPTS
from basinscope.store.opening import open_store
from tests.injection.test_steering import TEXT, SteeringFixture
from tests.support.figures import get_line_points
from tests.support.hooks import COMPONENT_MODULES, get_hidden_states
from tests.support.real_models import GPT2

FAMILIES = ["gpt2", "llama", "gemma3_text", "falcon"]
QUESTIONS = pd.DataFrame(
    {
        "id": ["q0", "q1", "q2"],
        "text": ["It was 98.", "abc", "The capital of 12"],
        "right": ["6", " de", " Rome is"],
        "wrong": [" It", "-", " Rio"],
        "value": ["u", "v", "w"],
    }
)


@pytest.fixture(scope="module")
def fixtures_by_family():
    return {}


@pytest.fixture
def setup(request, fixtures_by_family, tmp_path_factory, prompts, checkpoint):
    """Tests share the store and the model of each family."""
    if (family := getattr(request, "param", "llama")) not in fixtures_by_family:
        fixtures_by_family[family] = SteeringFixture(tmp_path_factory.mktemp("store"), prompts, checkpoint(family))
    return fixtures_by_family[family]


def run_sweep(setup, table=QUESTIONS, **options):
    options = {"target_column": "right", "layer": 1, "alphas": [-3, 0, 5], "model": setup.model, **options}
    return basinscope.inject_sweep(setup.store, "ab", prompt_file=table, **options)


def compute_answer_logits(setup, text, answer, layer, vector, at="once"):
    """Return the logits before each token of `answer`, and those tokens."""
    prompt_ids = setup.model.tokenizer(text)["input_ids"]
    answer_ids = setup.model.tokenizer(answer, add_special_tokens=False)["input_ids"]
    last = len(prompt_ids) - 1
    positions = {"once": last, "onward": slice(last, None), "newest": -1, "all": slice(None)}[at]
    edits = [(layer, positions, lambda states: states + vector)]
    return [setup.reference.run(prompt_ids + answer_ids[:n], edits)[1] for n in range(len(answer_ids))], answer_ids


def compute_log_probability(*arguments):
    return sum(log_softmax(logits)[token] for logits, token in zip(*compute_answer_logits(*arguments), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("setup", FAMILIES, indirect=True)
@pytest.mark.parametrize("at", ["once", "onward", "newest", "all"])
def test_answer_columns_match_hooks(setup, at):
    rows = run_sweep(setup, against_column="wrong", at=at, alphas=[0, 5], kl=False).rows
    for row in rows.itertuples():
        right, wrong = (
            compute_log_probability(setup, row.prompt, answer, 1, row.alpha * setup.get_unit_vector(1), at)
            for answer in (row.right, row.wrong)
        )
        assert row.value == pytest.approx(right - wrong, abs=2e-4)
    assert rows["baseline"][1::2].tolist() == pytest.approx(rows["value"][::2].tolist(), abs=1e-4)


def test_probability_margin_and_fixed_against_tokens_match_hooks(setup):
    option_sets = {}, {"metric": "margin"}, {"against": ["x", "y"]}
    tables = [run_sweep(setup, alphas=5, **options).rows for options in option_sets]
    for index, question in enumerate(QUESTIONS.itertuples()):
        arguments = setup, question.text, question.right, 1, 5 * setup.get_unit_vector(1)
        all_logits, tokens = compute_answer_logits(*arguments)
        margin = min(v[token] - np.delete(v, token).max() for v, token in zip(all_logits, tokens, strict=True))
        against = softmax(all_logits[0])[setup.model.tokenizer.convert_tokens_to_ids(["x", "y"])].sum()
        log_probability = compute_log_probability(*arguments)
        expected = np.exp(log_probability), margin, log_probability - np.log(against)
        assert [rows["value"][index] for rows in tables] == pytest.approx(expected, rel=1e-3, abs=0)


def test_one_token_answers_match_fixed_tokens(setup):
    rows = run_sweep(setup, QUESTIONS.assign(right="+", wrong="-"), against_column="wrong").rows
    expected_rows = run_sweep(setup, target_column=None, target="+", against="-").rows
    assert rows["value"].tolist() == pytest.approx(expected_rows["value"].tolist(), abs=1e-5)


def test_rows_have_the_ids_and_columns_of_their_prompts(setup):
    rows = run_sweep(setup, layer="1,2", alphas=[1, 2], where=["value=u", "value=w"]).rows
    assert rows[["id", "prompt_value"]].to_numpy().tolist() == ([["q0", "u"]] * 2 + [["q2", "w"]] * 2) * 2
    rows = setup.run_method("generate", where="id=p5", alpha=1, max_new_tokens=1).rows
    assert rows[["id", "group"]].fillna("").to_numpy().tolist() == [["prompt-0", ""]] * 2 + [["p5", "b"]] * 2


def test_cache_depends_on_answers_and_not_on_other_columns(setup):
    first, relabelled, changed = (
        run_sweep(setup, table) for table in (QUESTIONS, QUESTIONS.assign(value="z"), QUESTIONS.assign(right="+"))
    )
    assert first.cache_key == relabelled.cache_key != changed.cache_key
    assert set(relabelled.rows["prompt_value"]) == {"z"}


def test_answer_column_defaults_to_every_stored_prompt(setup, prompts):
    rows = run_sweep(setup, None, target_column="GROUP", alphas=2).rows
    assert rows["id"].tolist() == prompts["id"].tolist()
    expected = compute_log_probability(setup, prompts["text"][0], "a", 1, 2 * setup.get_unit_vector(1))
    assert np.log(rows["value"][0]) == pytest.approx(expected, abs=1e-4)


def test_file_without_text_column_uses_the_template_of_the_store(setup, tmp_path):
    table = QUESTIONS.rename(columns={"text": "subject"})
    basinscope.capture_prompts(table, setup.model, tmp_path / "s", template="{value}: {subject}", layer=1)
    options = {"target_column": "right", "alphas": 2, "kl": False, "model": setup.model}
    stored, from_file = (
        basinscope.inject_sweep(tmp_path / "s", np.ones(32), prompt_file=source, **options) for source in (None, table)
    )
    assert from_file.rows["prompt"][1] == "v: abc" and from_file.summary["notes"] == stored.summary["notes"]
    assert from_file.rows["value"].tolist() == pytest.approx(stored.rows["value"].tolist(), rel=1e-4, abs=0)


@pytest.mark.parametrize("relative", [False, True])
def test_summary_matches_scipy_and_hooks(setup, relative):
    result = run_sweep(setup, against_column="wrong", layer="0,2", alphas=[-0.5, 0, 2], relative=relative)
    column, effects = "relative_alpha" if relative else "alpha", result.summary["each_alpha"]
    assert [(effect["layer"], effect[column]) for effect in effects] == [(n, a) for n in (0, 2) for a in (-0.5, 0, 2)]
    assert (effects[1]["mean_change"], effects[1]["wrong_way"], effects[1]["kl"]) == (0, None, 0)
    for effect in effects[0], effects[5]:
        layer, alpha, rows, divergences = effect["layer"], effect[column], result.rows, []
        changes = rows["change"][(rows["layer"] == layer) & (rows[column] == alpha)]
        expected = changes.mean(), *stats.ttest_1samp(changes, 0).confidence_interval(), (changes * alpha < 0).mean()
        assert [effect[key] for key in ("mean_change", "low", "high", "wrong_way")] == pytest.approx(expected)
        for token_ids in setup.model.tokenizer(list(UNRELATED_PROMPTS))["input_ids"]:
            states, logits = setup.reference.run(token_ids)
            vector = alpha * setup.get_unit_vector(layer) * (np.linalg.norm(states[layer][-1]) if relative else 1)
            steered_logits = setup.reference.run(token_ids, [(layer, -1, lambda x, v=vector: x + v)])[1]
            divergences.append(stats.entropy(softmax(logits), softmax(steered_logits)))
        assert effect["kl"] == pytest.approx(np.mean(divergences), abs=1e-5)


def test_kl_prompts_replace_the_built_in_prompts(setup):
    expected = setup.run_method("sweep", metric="kl", alphas=4, layer=1)
    assert expected.summary["each_alpha"] == []
    (effect,) = run_sweep(setup, QUESTIONS[1:2], alphas=4, kl_prompts=QUESTIONS[:1]).summary["each_alpha"]
    assert effect["kl"] == pytest.approx(expected.rows["value"][0], abs=1e-6) and effect["low"] is None


def test_sweep_figure_shows_the_mean_its_interval_and_the_cost(setup):
    result = run_sweep(setup, against_column="wrong")
    effects, (curves, means, accuracies, costs) = (
        pd.DataFrame(result.summary["each_alpha"]),
        result.plot().subfigs[0].axes,
    )
    assert len(get_line_points(curves)) == 3 and "column right" in curves.get_ylabel()
    np.testing.assert_allclose(get_line_points(means)[0], effects[["alpha", "mean_change"]])
    np.testing.assert_allclose(get_line_points(accuracies)[0], effects[["alpha", "accuracy"]])
    np.testing.assert_allclose(get_line_points(costs)[0], effects[["alpha", "kl"]])
    assert set(means.collections[0].get_paths()[0].vertices[:, 1]) == {*effects["low"], *effects["high"]}


@pytest.mark.parametrize(
    ("method_name", "options", "title"),
    [
        ("threshold", {"below": 0.5}, "digit mass below 0.5"),
        ("threshold", {"fraction": 0.8, "layer": "1,2"}, "digit mass past 0.8 × its baseline"),
        ("temperature", {"above": 0.2, "temperatures": 1}, "digit mass above 0.2"),
    ],
)
def test_threshold_figures_name_the_metric_and_threshold(setup, method_name, options, title):
    assert setup.run_method(method_name, **options).plot().subfigs[0].get_suptitle() == f"Threshold: {title}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"table": QUESTIONS.assign(right=["a", "", " "])}, r"'right' has an empty answer for 2 .*'q1', 'q2'"),
        ({"table": QUESTIONS.assign(wrong=["a", None, "b"]), "against_column": "wrong"}, "'wrong' has an empty answer"),
        ({"table": QUESTIONS.assign(wrong="6"), "against_column": "wrong"}, "'q0': .* the same tokens"),
        ({"table": QUESTIONS.assign(right="x" * 300)}, "exceed the model's context"),
        ({"target_column": "absent"}, "no column 'absent'"),
        ({"prompts": "x"}, "has no column 'right'"),
        ({"metric": "kl"}, "takes no `target_column`"),
        ({"metric": "logit-diff"}, "needs `against`"),
        ({"target": "x"}, "Pass either"),
        ({"target_column": None, "answer_prefix": " "}, "requires"),
        ({"kl": False, "kl_prompts": QUESTIONS}, "turned off"),
    ],
)
def test_invalid_answers_are_rejected(setup, options, message):
    with pytest.raises(InputError, match=message):
        run_sweep(setup, **options)


@pytest.mark.parametrize("setup", FAMILIES, indirect=True)
@pytest.mark.parametrize("direction_layer", [None, 1])
def test_coefficients_and_ablation_match_reference_loop(setup, direction_layer):
    options = {"layer": "0,2", "direction_layer": direction_layer, "max_new_tokens": 5}
    rows = setup.run_method("generate", alphas="-4,0,6", ablate=True, **options).rows
    assert rows["pushes"].tolist() == ["-4 ab at 0, -4 ab at 2", "none", "+6 ab at 0, +6 ab at 2", "ablate ab at 0,2"]
    assert rows["alpha"].tolist() == pytest.approx([-4, 0, 6, np.nan], nan_ok=True)
    units = {layer: setup.get_unit_vector(direction_layer or layer) for layer in (0, 2)}
    onward = slice(len(setup.token_ids) - 1, None)
    conditions = [[(n, onward, lambda x, v=alpha * u: x + v) for n, u in units.items()] for alpha in (-4, 0, 6)]
    conditions.append([(n, slice(None), lambda x, u=u: x - np.outer(x @ u, u)) for n, u in units.items()])
    for row, edits in zip(rows.itertuples(), conditions, strict=True):
        assert row.token_ids == setup.reference.generate_greedy(setup.token_ids, 5, edits)
        logits = setup.reference.run(setup.token_ids, edits)[1]
        assert row.value == pytest.approx(setup.compute_digit_mass(logits=logits), abs=1e-5)


@pytest.mark.parametrize("setup", ["llama", "falcon"], indirect=True)
def test_samples_follow_the_steered_distribution(setup):
    options = {"alpha": 6, "layer": 1, "unpushed": False, "max_new_tokens": 1}
    rows = setup.run_method("generate", temperature=0.3, top_p=0.6, samples=2_000, **options).rows
    probabilities = softmax(setup.compute_logits((1, 6 * setup.get_unit_vector(1))) / 0.3)
    order = np.argsort(-probabilities)
    nucleus = order[: np.searchsorted(probabilities[order].cumsum(), 0.6) + 1]
    tokens = [token_ids[0] if token_ids else setup.model.tokenizer.eos_token_id for token_ids in rows["token_ids"]]
    counts = np.bincount(tokens, minlength=len(probabilities))[nucleus]
    assert len(nucleus) > 1 and counts.sum() == 2_000
    assert stats.chisquare(counts, 2_000 * probabilities[nucleus] / probabilities[nucleus].sum()).pvalue > 0.001


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["gpt2", "falcon"], indirect=True)
def test_samples_depend_only_on_seed_prompt_and_intervention(setup):
    def sample_tokens(**options):
        rows = setup.run_method("generate", layer=1, max_new_tokens=6, **options).rows
        return rows.query("prompt == @TEXT and alpha == 3 and sample < 3")["token_ids"].tolist()

    expected = sample_tokens(alpha=3, samples=3)
    assert len(set(map(tuple, expected))) == 3
    assert sample_tokens(prompts=["abc", "It was 12.", TEXT], alphas=[-1, 3], ablate=True, samples=5) == expected
    assert sample_tokens(alpha=3, temperature=1) == expected[:1]
    assert sample_tokens(alpha=3, samples=3, seed=1) != expected
    assert sample_tokens(alpha=3, top_p=1e-6) == sample_tokens(alpha=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 1, "alphas": [2]}, "one of `alpha` and `alphas`"),
        ({"direction": None, "ablate": True}, "Pass `direction`"),
        ({"ablate": True, "at": "once"}, "every position"),
        ({"alpha": 1, "temperature": -1}, "`temperature` must"),
        ({"alpha": 1, "temperature": float("nan")}, "`temperature` must"),
        ({"alpha": 1, "top_p": 0}, "`top_p` must"),
        ({"alpha": 1, "samples": 0}, "`samples` must"),
        ({"alpha": 1, "samples": 2, "temperature": 0}, "identical"),
    ],
)
def test_invalid_generation_options_are_rejected(setup, options, message):
    with pytest.raises(InputError, match=message):
        setup.run_method("generate", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "sweep s --prompts q.csv --where value=u --target-column right --against-column wrong --kl-prompts q.csv",
        "sweep s --where group=a --target-column group --answer-prefix '' --no-kl --at onward --alphas 1",
        "generate s --prompt x --push ac 0 1 --alphas 1,2 --ablate --samples 2 --seed 3 --max-new-tokens 2",
        "generate s --prompt x --alpha 0 --layer all --direction-layer 1 --max-new-tokens 2",
        "controls s --prompt x --alpha 1 --draws 2 --no-covariance",
    ],
)
def test_recorded_command_reproduces_the_result(prompts, checkpoint, cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    SteeringFixture("s", prompts, checkpoint("llama"))
    QUESTIONS.to_csv("q.csv", index=False)
    expected = cli("inject", *shlex.split(command), "--direction", "ab", "--json").json
    (result,) = (r for r in open_store("s").results.list_current_results() if "metric" in r.parameters)
    recorded_command = get_method(result.method).format_command(result, "s")
    assert cli(*shlex.split(recorded_command)[1:], "--json").json["rows"] == expected["rows"]


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["gpt2", "falcon"], indirect=True)
def test_covariance_controls_leave_the_other_rows_unchanged(setup):
    options = {"prompts": [TEXT, "ab", TEXT], "layer": "1,2", "alpha": 4, "draws": 5, "below": 0.04}
    result, expected = (setup.run_method("controls", covariance=flag, **options) for flag in (True, False))
    assert result.rows["kind"].tolist() == ["direction", *np.repeat(["random", "shuffled", "covariance"], 5)] * 6
    assert result.rows.query("kind != 'covariance'").reset_index(drop=True).equals(expected.rows)
    assert [c for c in result.summary["each_control"] if c["kind"] != "covariance"] == expected.summary["each_control"]
    isotropic = np.random.default_rng(0).standard_normal((5, setup.store.width))
    expected_cosines = isotropic @ setup.get_unit_vector(1) / np.linalg.norm(isotropic, axis=1)
    assert result.rows["cosine"][1:6].tolist() == pytest.approx(expected_cosines)


@pytest.mark.parametrize("setup", ["gpt2", "gemma3_text", "falcon"], indirect=True)
def test_covariance_controls_of_two_states_lie_along_their_difference(setup, tmp_path, prompts):
    basinscope.capture_prompts(prompts[3:5], setup.model, tmp_path / "pair", layer=1)
    difference = np.subtract(*basinscope.open(tmp_path / "pair").vectors(1))
    options = {"alpha": 4, "draws": 12, "layer": "1,2", "metric": "digits", "model": setup.model}
    result = basinscope.inject_controls(tmp_path / "pair", np.ones(len(difference)), TEXT, **options)
    rows = result.rows.query("kind == 'covariance'")
    assert set(rows["layer"]) == {1} and "controls at layer(s) 2," in result.summary["notes"][-1]
    for row in rows.itertuples():
        vector = np.sign(row.cosine * difference.sum()) * difference / np.linalg.norm(difference)
        assert row.value == pytest.approx(setup.compute_digit_mass((1, 4 * vector)), abs=1e-5)


def test_covariance_directions_match_normalized_gaussian_draws():
    rng = np.random.default_rng(0)
    states = 50 + rng.standard_normal((40, 4)) @ rng.standard_normal((4, 4))
    actual = sample_covariance_directions(states, 20_000, rng)
    expected = rng.multivariate_normal(np.zeros(4), np.cov(states.T), 20_000)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(actual.T @ actual / 20_000, expected.T @ expected / 20_000, atol=0.015)
    assert not sample_covariance_directions(states[[0, 0, 0]], 3, rng).any()


@pytest.mark.parametrize("sample_states", [np.random.Generator.standard_normal, np.random.Generator.random])
def test_covariance_p_value_holds_its_level_for_unrelated_groups(sample_states):
    """The metric reads the axis of largest variance, which a difference of any two groups tends to follow."""
    rng, p_values = np.random.default_rng(0), []
    for _ in range(600):
        states = sample_states(rng, (30, 20)) / np.arange(1, 21)
        difference = states[:15].mean(axis=0) - states[15:].mean(axis=0)
        control_changes = sample_covariance_directions(states, 39, rng)[:, 0]
        p_values.append(compute_control_p_value(difference[0] / np.linalg.norm(difference), control_changes))
    assert stats.binomtest(int((np.array(p_values) <= 0.05).sum()), 600, 0.05).pvalue > 0.01


@pytest.mark.slow
def test_gpt2_crosses_along_covariance_matched_directions_only(tmp_path, data):
    model = basinscope.load_model(GPT2)
    basinscope.capture_prompts(data / "fold_calibration.csv", model, tmp_path / "s", layer=3)
    basinscope.analyze_direction(tmp_path / "s", "group=structural", "group=numerical", name="end")
    options = {"alpha": 30, "draws": 200, "metric": "digits", "below": 0.5, "shuffled": False, "model": model}
    rows = basinscope.inject_controls(tmp_path / "s", "end", "The temperature was 98.", **options).rows
    counts = rows.groupby("kind")["crossed"].sum()
    assert (counts["direction"], counts["random"]) == (1, 0)
    assert counts["covariance"] == pytest.approx(46, abs=17)  # 2 standard deviations of a difference of two counts


class SiteFixture(SteeringFixture):
    """The store holds only `site`, so its directions are of that site."""

    def __init__(self, path, prompts, checkpoint, family, site):
        super().__init__(path, prompts, checkpoint(family), site=site)
        self.is_input = site == "heads"
        self.modules = [
            b.get_submodule(COMPONENT_MODULES[family][SITE_COMPONENTS[site]]) for b in self.reference.blocks
        ]

    def register_edit(self, layer, function, positions=slice(-1, None)):
        def hook(_, inputs, output=None):
            states = get_hidden_states(inputs if self.is_input else output)[0]
            states[positions] = torch.tensor(function(states[positions].numpy()))

        module = self.modules[layer]
        return module.register_forward_pre_hook(hook) if self.is_input else module.register_forward_hook(hook)

    def read_state(self, layer):
        states = []
        with self.register_edit(layer, lambda x: states.append(x[0].copy()) or x):
            self.compute_logits()
        return states[0]

    def measure_addition(self, layer, vector):
        with self.register_edit(layer, lambda x: x + vector):
            return self.compute_digit_mass()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3_text"])
@pytest.mark.parametrize("site", ["attn", "mlp", "heads"])
def test_direction_is_steered_at_its_own_site(tmp_path, prompts, checkpoint, family, site):
    setup = SiteFixture(tmp_path / "s", prompts, checkpoint, family, site)
    unit, state = setup.get_unit_vector(1), setup.read_state(1)
    rows = {
        "sweep": setup.run_method("sweep", layer=1, alphas=2, relative=True).rows,
        "controls": setup.run_method("controls", layer=1, alpha=2, draws=2, relative=True).rows,
        "cross": setup.run_method("cross", None, layer=1, alpha=2, draws=2, relative=True).rows,
        "generate": setup.run_method("generate", layer=1, alpha=2, max_new_tokens=1, relative=True).rows,
    }
    alpha = 2 * np.linalg.norm(state)
    expected = setup.measure_addition(1, alpha * unit)
    for name, table in rows.items():
        assert (table["alpha"][0], table["value"][0]) == pytest.approx((alpha, expected), rel=1e-4), name
    assert set(rows["controls"]["kind"]) == {"direction", "random", "shuffled", "covariance"}
    with setup.register_edit(1, lambda x: x + alpha * unit):
        steered_state = setup.read_state(3)
    score_change = (steered_state - setup.read_state(3)) @ setup.get_unit_vector(3)
    assert rows["cross"]["score_change"][0] == pytest.approx(score_change, abs=1e-4)

    (row,) = setup.run_method("swap", layer=1, to=3).rows.itertuples()
    assert row.value == pytest.approx(setup.measure_addition(1, (3 - state @ unit) * unit), abs=1e-5)
    fraction = (1 + expected / row.baseline) / 2
    (row,) = setup.run_method("threshold", layer=1, fraction=fraction).rows.itertuples()
    assert setup.measure_addition(1, row.alpha * unit) == pytest.approx(row.line, rel=1e-3)
    (row,) = setup.run_method("dominance", layer="1,2", alpha=alpha).rows.itertuples()
    assert row.earlier_alone == pytest.approx(expected, abs=1e-5)

    (row, _) = setup.run_method("generate", layer=1, ablate=True, max_new_tokens=5).rows.itertuples()
    with setup.register_edit(1, lambda x: x - np.outer(x @ unit, unit), slice(None)):
        assert row.token_ids == setup.reference.generate_greedy(setup.token_ids, 5)
        assert row.value == pytest.approx(setup.compute_digit_mass(), abs=1e-5)


def test_heads_direction_is_sliced_and_is_rejected_in_the_residual_stream(tmp_path, prompts, checkpoint):
    setup = SiteFixture(tmp_path / "s", prompts, checkpoint, "llama", "heads")
    for row in setup.run_method("heads", layer=1, alpha=5).rows.itertuples():
        vector = 5 * setup.get_unit_vector(1) * (np.arange(64) // 16 == row.head)
        assert row.value == pytest.approx(setup.measure_addition(1, vector), abs=1e-5)
    for method_name, options, message in [
        ("components", {}, "coordinates"),
        ("generate", {"direction_layer": 1}, "coordinates"),
        ("controls", {"read_at": "input"}, "applies to the residual stream"),
        ("cross", {"direction": None, "directions": ["ab", np.ones(32)]}, "one site"),
    ]:
        with pytest.raises(InputError, match=message):
            setup.run_method(method_name, alpha=1, **options)
