"""The steering methods, compared with forward hooks and closed forms."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, logsumexp, softmax

import basinscope
from basinscope.injection.root_finding import find_first_crossings
from basinscope.injection.steering.temperature import fit_power_law
from tests.support.figures import assert_figure_shows
from tests.support.hooks import COMPONENT_MODULES, register_add_hook
from tests.support.real_models import GPT2
from tests.support.reference_model import ReferenceModel

TEXT = "It was 98."


class SteeringFixture:
    def __init__(self, path, prompts, model_directory, **capture_options):
        self.model, self.reference = basinscope.load_model(model_directory), ReferenceModel(model_directory)
        basinscope.capture_prompts(prompts, self.model, path, **capture_options)
        basinscope.analyze_direction(path, "group=a", "group=b", name="ab")
        basinscope.analyze_direction(path, "group=a", "group=c", name="ac")
        self.store, self.token_ids = basinscope.open(path), self.model.tokenizer(TEXT)["input_ids"]

    def run_method(self, method_name, direction="ab", **options):
        options = {"prompts": TEXT, "metric": "digits", "model": self.model, **options}
        direction_option = {"direction": direction} if direction else {}
        result = getattr(basinscope, f"inject_{method_name}")(self.store, **direction_option, **options)
        if method_name != "generate":
            assert_figure_shows(result)
        return result

    def get_unit_vector(self, layer, name="ab"):
        return self.store.direction(name, layer)

    def compute_logits(self, *additions):
        return self.reference.run(
            self.token_ids, [(layer, -1, lambda x, v=vector: x + v) for layer, vector in additions]
        )[1]

    def compute_digit_mass(self, *additions, logits=None):
        tokens = self.model.tokenizer.convert_tokens_to_ids(list("0123456789"))
        return softmax(self.compute_logits(*additions) if logits is None else logits)[tokens].sum()


@pytest.fixture
def setup(request, tmp_path, prompts, checkpoint):
    return SteeringFixture(tmp_path / "s", prompts, checkpoint(getattr(request, "param", "llama")))


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["gpt2", "gemma3_text", "falcon"], indirect=True)
def test_sweep_matches_hooks_for_every_metric(setup):
    x, y, z = setup.model.tokenizer.convert_tokens_to_ids(list("xyz"))
    baseline_log_probs = log_softmax(setup.compute_logits())
    metrics = [
        ({"metric": "digits"}, lambda logits: setup.compute_digit_mass(logits=logits)),
        ({"metric": None, "target": ["x", "y"]}, lambda logits: softmax(logits)[[x, y]].sum()),
        ({"metric": "logit-diff", "target": "x", "against": ["y", "z"]}, lambda v: v[x] - logsumexp(v[[y, z]])),
        ({"metric": "margin", "target": "x"}, lambda logits: logits[x] - np.delete(logits, x).max()),
        ({"metric": "kl"}, lambda logits: np.exp(baseline_log_probs) @ (baseline_log_probs - log_softmax(logits))),
        ({"metric": np.std}, np.std),
    ]
    for options, expected in metrics:
        rows = setup.run_method("sweep", layer="0,3", alphas="-4,0:6:3", **options).rows
        assert rows[["layer", "alpha"]].to_numpy().tolist() == [[n, a] for n in (0, 3) for a in (-4, 0, 3, 6)]
        values = [
            expected(setup.compute_logits((row.layer, row.alpha * setup.get_unit_vector(row.layer))))
            for row in rows.itertuples()
        ]
        assert rows["value"].tolist() == pytest.approx(values, abs=2e-5)


def test_read_at_input_with_relative_coefficient(setup):
    (row,) = setup.run_method("sweep", layer=2, alphas=0.5, relative=True, read_at="input").rows.itertuples()
    assert (row.alpha, row.relative_alpha) == pytest.approx(
        (np.linalg.norm(setup.reference.compute_states(setup.token_ids)[2][-1]) / 2, 0.5)
    )
    assert row.value == pytest.approx(setup.compute_digit_mass((2, row.alpha * setup.get_unit_vector(1))), abs=1e-5)


def test_baselines_are_cached_per_prompt_and_metric(setup):
    for alpha, (text, target) in enumerate([(TEXT, "x"), ("ab", "x"), (TEXT, "y"), (TEXT, "x"), ("ab", "x")]):
        (actual,) = setup.run_method("sweep", prompts=text, metric=None, target=target, layer=1, alphas=alpha).rows[
            "baseline"
        ]
        logits = setup.reference.run(setup.model.tokenizer(text)["input_ids"], [])[1]
        assert actual == pytest.approx(softmax(logits)[setup.model.tokenizer.convert_tokens_to_ids(target)], rel=1e-4)


def test_coefficient_lost_to_rounding_is_reported(setup):
    result = setup.run_method("sweep", layer=2, alphas=[1e-4, 20], model=None, dtype="bfloat16")
    assert result.rows["applied_alpha"].tolist() == pytest.approx([0, 20], rel=0.01, abs=5e-5)
    assert "Rounding changed 1" in result.summary["notes"][0]


def test_prompts_from_file_and_store_match_prompt_arguments(setup, tmp_path, prompts):
    prompts.to_csv(tmp_path / "p.csv", sep=";", index=False)
    expected_rows = setup.run_method("sweep", prompts=prompts["text"][4:8].tolist(), alphas=3).rows
    for source in {"prompt_file": tmp_path / "p.csv"}, {}:
        rows = setup.run_method("sweep", prompts=None, where="group=b", alphas=3, **source).rows
        assert rows.drop(columns=["id", "group"]).equals(expected_rows.drop(columns="id"))


def test_changed_metric_function_or_direction_misses_the_cache(setup):
    assert [setup.run_method("sweep", alphas=1, metric=lambda _, n=n: n).rows["value"][0] for n in (1, 2)] == [1, 2]
    first_value = setup.run_method("sweep", alphas=5).rows["value"][0]
    basinscope.analyze_direction(setup.store, "group=b", "group=a", name="ab", overwrite=True)
    assert setup.run_method("sweep", alphas=5).rows["value"][0] != first_value


@given(st.lists(st.tuples(st.floats(-5, 120), st.floats(1.01, 30)), min_size=1, max_size=6))
def test_curve_with_two_crossings_returns_the_first(spans):
    starts, lengths = np.array(spans).T

    def compute_margins(indices, alphas):
        return (alphas - starts[indices]) * (starts[indices] + lengths[indices] - alphas)

    initial_margins = compute_margins(np.arange(len(spans)), 0)
    actual = find_first_crossings(
        compute_margins, [np.arange(101.0)] * len(spans), initial_margins, 1e-3, lambda _: None
    )
    expected = np.where(initial_margins >= 0, 0, np.where((starts > 0) & (starts <= 100), starts, np.nan))
    assert actual == pytest.approx(expected, abs=5e-3, nan_ok=True)


@pytest.mark.parametrize(
    ("curve", "crossing"),
    [
        (lambda x: np.floor(x / 0.3) - 11.5, 3.6),
        (lambda x: 1e-6 - np.exp(-9 * x), np.log(1e6) / 9),
        (lambda x: np.tanh(50 * (x - 7.77)), 7.77),
    ],
    ids=["step function", "exponential tail", "steep sigmoid"],
)
def test_ill_conditioned_curves_are_refined_to_tolerance(curve, crossing):
    actual = find_first_crossings(
        lambda _, x: curve(x), [np.arange(0.0, 20, 4)], curve(np.zeros(1)), 1 / 512, lambda _: None
    )
    assert actual == pytest.approx([crossing], abs=4 / 512)


@pytest.mark.slow
def test_threshold_matches_first_crossing_of_reference_scan(setup):
    rows = setup.run_method("threshold", layer="all", metric="kl", above=0.2, reverse=True).rows
    baseline_log_probs = log_softmax(setup.compute_logits())
    for row in rows.itertuples():
        alphas = np.linspace(0, 1.002 * row.alpha, 60)
        values = [
            np.exp(baseline_log_probs)
            @ (
                baseline_log_probs
                - log_softmax(setup.compute_logits((row.layer, -a * setup.get_unit_vector(row.layer))))
            )
            for a in alphas
        ]
        assert row.status == "crossed" and max(values[:-1]) < 0.2 < values[-1]


def test_non_monotonic_metric_returns_first_crossing(setup):
    target_logits = setup.compute_logits((3, 8 * setup.get_unit_vector(3)))

    def compute_distance(logits):
        return np.linalg.norm(logits - target_logits)

    (row,) = setup.run_method("threshold", layer=3, metric=compute_distance, fraction=0.5).rows.itertuples()
    assert (
        3 < row.alpha < 5
        and compute_distance(setup.compute_logits((3, row.max_alpha * setup.get_unit_vector(3)))) > row.line
    )


def test_already_and_never_rows_are_excluded_from_means(setup):
    texts = [TEXT, "abc", "The capital of 12"]
    baselines = setup.run_method("sweep", prompts=texts, alphas=0).rows["baseline"]
    result = setup.run_method("threshold", prompts=texts, below=baselines.median() * 1.001, max_alpha=1e-6)
    assert sorted(result.rows["status"]) == ["already", "already", "never"] and result.summary["mean_alpha"] is None
    assert result.rows["alpha"].fillna(-1).tolist() == [0 if s == "already" else -1 for s in result.rows["status"]]
    assert setup.run_method("threshold", layer="all", above=2).summary["easiest_layer"] is None


def test_bootstrap_interval_contains_the_threshold(setup):
    (row,) = setup.run_method("threshold", metric="kl", above=0.1, draws=30).rows.itertuples()
    assert 0 < row.low < row.alpha < row.high


def test_swap_sets_only_the_projection(setup):
    (row,), unit = setup.run_method("swap", layer=2, read_at="input").rows.itertuples(), setup.get_unit_vector(1)
    state = setup.reference.compute_states(setup.token_ids)[2][-1]
    vector = (setup.store.vectors(1)[:4].mean(axis=0) - state) @ unit * unit
    assert row.value == pytest.approx(setup.compute_digit_mass((2, vector)), abs=1e-5)
    assert row.norm_change == pytest.approx(np.linalg.norm(state + vector) / np.linalg.norm(state) - 1, abs=1e-5)


def test_controls_use_unit_vectors_and_label_permutations(setup):
    result = setup.run_method("controls", layer=1, alpha=4, draws=30, fraction=0.9)
    rows, vectors = result.rows, setup.store.vectors(1)[:8]
    assert rows["kind"].value_counts().to_dict() == {"random": 30, "shuffled": 30, "covariance": 30, "direction": 1}
    assert rows["value"][0] == pytest.approx(setup.compute_digit_mass((1, 4 * setup.get_unit_vector(1))), abs=1e-5)
    splits = [np.array([1 if n >> i & 1 else -1 for i in range(8)]) @ vectors for n in range(256) if n.bit_count() == 4]
    possible_values = np.array([setup.compute_digit_mass((1, 4 * split / np.linalg.norm(split))) for split in splits])
    assert all(abs(possible_values - value).min() < 1e-5 for value in rows["value"][rows["kind"] == "shuffled"])
    random_rows, control_summary = rows[rows["kind"] == "random"], result.summary["each_control"][0]
    assert control_summary["crossed"] == (random_rows["value"] < 0.9 * random_rows["baseline"]).sum()


def test_damping_scales_blocks_and_projects_the_final_state(setup):
    (row,) = setup.run_method("damp", layer="2-3", factors=0.4, direction_layer=1).rows.itertuples()
    final_states = []
    for block in setup.reference.blocks[2:]:
        block.register_forward_hook(lambda _, inputs, output: inputs[0] + 0.4 * (output - inputs[0]))
    setup.reference.network.lm_head.register_forward_pre_hook(
        lambda _, inputs: final_states.append(inputs[0][0, -1].numpy())
    )
    assert (row.value, row.projection) == pytest.approx(
        (setup.compute_digit_mass(), final_states[0] @ setup.get_unit_vector(1)), abs=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "gemma3_text"])
def test_heads_and_components_match_hooks(tmp_path, prompts, checkpoint, family):
    setup = SteeringFixture(tmp_path / "s", prompts, checkpoint(family))
    modules = {
        component: setup.reference.blocks[1].get_submodule(name)
        for component, name in COMPONENT_MODULES[family].items()
    }
    for row in setup.run_method("components", layer=1, alpha=5).rows.itertuples():
        with register_add_hook(modules[row.component], 5 * setup.get_unit_vector(1), -1):
            assert row.value == pytest.approx(setup.compute_digit_mass(), abs=1e-5)
    results = {"fit": setup.run_method("heads", layer=1, alpha=5)}
    if family.startswith("gpt"):
        results["slice"] = setup.run_method("heads", layer=1, alpha=5, method="slice")
    weight = modules["heads"].weight.detach()
    head_weights = (weight.T if family == "gpt2" else weight).chunk(4, dim=1)  # GPT-2's Conv1D is transposed
    for method, result in results.items():
        assert result.summary["method"] == method
        for row in result.rows.itertuples():
            vector = np.zeros((4, head_weights[0].shape[1]), np.float32)
            if method == "slice":
                vector[row.head] = setup.get_unit_vector(1).reshape(4, 8)[row.head]
            else:
                vector[row.head] = torch.linalg.pinv(head_weights[row.head]).numpy() @ setup.get_unit_vector(1)
            with register_add_hook(modules["heads"], 5 * vector.ravel(), -1, before=True):
                assert row.value == pytest.approx(setup.compute_digit_mass(), abs=1e-5)


@pytest.mark.slow
def test_default_head_method_ranks_gpt2_name_mover_head_first(tmp_path):
    """Head 9.9 has the largest activation-patching recovery in layer 9 for this pair of prompts.

    The ranking by steering depends on the prompt: on `target_text`, head 9.4 is first.
    """
    source_text = "After John and Mary went to the store, Mary gave a bottle of milk to"
    target_text = source_text.replace("Mary gave", "John gave")
    model, prompts = basinscope.load_model(GPT2), pd.DataFrame({"text": [source_text, target_text], "id": ["s", "t"]})
    basinscope.capture_prompts(prompts, model, tmp_path / "s", layer=9)
    basinscope.analyze_direction(tmp_path / "s", "id=s", "id=t", name="ioi")
    options = {"layer": 9, "alpha": 30, "target": " John", "against": " Mary", "model": model}
    for method_option, expected_head in ({}, 9), ({"method": "slice"}, 8):
        rows = basinscope.inject_heads(tmp_path / "s", "ioi", source_text, **options, **method_option).rows
        assert rows["head"][rows["change"].abs().idxmax()] == expected_head


@pytest.mark.parametrize("setup", ["opt", "mamba"], indirect=True)
@pytest.mark.parametrize("method_name", ["heads", "components"])
def test_unsupported_block_types_are_rejected(setup, method_name):
    with pytest.raises(basinscope.InputError, match="Llama-style"):
        setup.run_method(method_name, alpha=1)


def test_cross_effects_and_cosines(setup):
    rows = setup.run_method("cross", None, layer=1, alpha=3).rows
    cosines = basinscope.analyze_cosines(setup.store).rows
    assert cosines["cosine"].tolist() == pytest.approx(
        [setup.get_unit_vector(n) @ setup.get_unit_vector(n, "ac") for n in range(4)]
    )
    assert rows["cosine"].tolist() == pytest.approx([1, cosines["cosine"][1], cosines["cosine"][1], 1])
    for row in rows.itertuples():
        steered_states = setup.reference.run(
            setup.token_ids, [(1, -1, lambda x, row=row: x + 3 * setup.get_unit_vector(1, row.pushed))]
        )[0]
        state_change = steered_states[3][-1] - setup.reference.compute_states(setup.token_ids)[3][-1]
        assert row.score_change == pytest.approx(state_change @ setup.get_unit_vector(3, row.read), abs=1e-4)


def test_dominance_steers_both_layers_in_one_pass(setup):
    threshold = setup.compute_digit_mass()
    result = setup.run_method("dominance", alpha=6, above=threshold)
    assert len(result.rows) == 6 and result.summary["neighbours"] == 3
    for row in result.rows.itertuples():
        first, second = (
            (row.layer, 6 * setup.get_unit_vector(row.layer)),
            (row.later_layer, -6 * setup.get_unit_vector(row.later_layer)),
        )
        expected = (
            setup.compute_digit_mass(first, second),
            setup.compute_digit_mass(first),
            setup.compute_digit_mass(second),
        )
        assert (row.value, row.earlier_alone, row.later_alone) == pytest.approx(expected, abs=1e-5)
        assert row.winner == ("earlier" if expected[0] > threshold else "later")


def test_temperature_divides_the_attention_scores_during_the_search(setup):
    rows = setup.run_method("temperature", layer=1, temperatures=[0.5, 2], metric="kl", above=3).rows
    baseline_log_probs = log_softmax(setup.compute_logits())
    for row in rows.itertuples():
        for block in setup.reference.blocks:
            block.self_attn.scaling = 16**-0.5 / row.temperature
        actual = [
            np.exp(baseline_log_probs)
            @ (baseline_log_probs - log_softmax(setup.compute_logits((1, a * setup.get_unit_vector(1)))))
            for a in (0, row.alpha or 0)
        ]
        assert actual[0] == pytest.approx(row.baseline, abs=1e-4)
        assert row.status != "crossed" or actual[1] == pytest.approx(3, abs=0.02)


@pytest.mark.parametrize(("scale", "critical", "exponent"), [(30, 2.2, 0.5), (0.01, 5, 1.3)])
def test_fit_recovers_power_law_and_rejects_increasing_curve(scale, critical, exponent):
    temperatures = np.linspace(0.5, 2, 7)
    fit = fit_power_law(temperatures, scale * (critical - temperatures) ** exponent)
    assert [fit[key] for key in ("scale", "critical_temperature", "exponent")] == pytest.approx(
        [scale, critical, exponent], rel=0.01
    )
    assert fit_power_law(temperatures, 1 + temperatures)["exponent"] is None


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["gpt2", "gemma3_text", "falcon"], indirect=True)
@pytest.mark.parametrize("at", ["onward", "once", "newest", "all"])
def test_generation_with_two_interventions_matches_reference_loop(setup, at):
    last_position = len(setup.token_ids) - 1
    positions = {"onward": slice(last_position, None), "once": last_position, "newest": -1, "all": slice(None)}[at]
    edits = [
        (0, positions, lambda x: x - 3 * setup.get_unit_vector(0)),
        (2, positions, lambda x: x + 9 * setup.get_unit_vector(2, "ac")),
    ]
    rows = setup.run_method(
        "generate", None, pushes=[("ab", 0, -3), ("ac", 2, 9)], at=at, alone=True, max_new_tokens=6
    ).rows
    assert rows["pushes"].tolist() == ["-3 ab at 0, +9 ac at 2", "none", "-3 ab at 0", "+9 ac at 2"]
    assert rows["token_ids"].tolist() == [
        setup.reference.generate_greedy(setup.token_ids, 6, subset) for subset in (edits, [], edits[:1], edits[1:])
    ]
