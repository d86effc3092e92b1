"""`--at`, `--ablate` and whole answers in `sweep`, `threshold`, `controls` and `generate`, compared with hooks."""

import shlex

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, logsumexp

import basinscope
from basinscope import InputError
from basinscope.core.methods import get_method
from basinscope.store.opening import open_store
from tests.injection.test_steering import SteeringFixture
from tests.support.figures import assert_figure_shows
from tests.support.real_models import GPT2

FACTS = pd.DataFrame(
    [
        ("f0", "a", "The capital of New Zealand is", "New Zealand", " Wellington", " Rome"),
        ("f1", "a", "In Peru the capital city is", "Peru", " Lima", " San Juan"),
        ("f2", "b", "So Sri Lanka has its seat in", "Sri Lanka", " Colombo", " Oslo"),
        ("f3", "c", "And France is ruled from", "France", " Paris", " New Delhi"),
    ],
    columns=["id", "group", "text", "subject", "right", "wrong"],
)
COLUMNS = {"target_column": "right", "against_column": "wrong"}


class FactFixture(SteeringFixture):
    def run(self, method_name, **options):
        options = {"direction": "ab", "layer": 1, "model": self.model, **options}
        return getattr(basinscope, f"inject_{method_name}")(self.store, **options)

    def tokenize(self, text):
        return self.model.tokenizer(text)["input_ids"]

    def find_positions(self, fact, at):
        """The subject's tokens, from the lengths of two prefixes of the text."""
        before = fact.text[: fact.text.index(fact.subject)]
        is_space_joined = self.model.name == GPT2
        start, stop = (
            len(self.tokenize(t)) for t in (before.rstrip() if is_space_joined else before, before + fact.subject)
        )
        return slice(start if at == "span:subject" else stop - 1, stop)

    def create_addition(self, positions, alpha, layer=1):
        return [(layer, positions, lambda states: states + alpha * self.get_unit_vector(layer))]

    def compute_log_probability(self, text, answer, edits=()):
        prompt_ids, answer_ids = (
            self.tokenize(text),
            self.model.tokenizer(answer, add_special_tokens=False)["input_ids"],
        )
        all_logits = [self.reference.run(prompt_ids + answer_ids[:n], edits)[1] for n in range(len(answer_ids))]
        return sum(log_softmax(logits)[token] for logits, token in zip(all_logits, answer_ids, strict=True))

    def compute_difference(self, fact, edits=()):
        right, wrong = (self.compute_log_probability(fact.text, answer, edits) for answer in (fact.right, fact.wrong))
        return right - wrong


@pytest.fixture(scope="module")
def setup(tmp_path_factory, checkpoint):
    return FactFixture(tmp_path_factory.mktemp("store"), FACTS, checkpoint("gemma3_text"))


def assert_commands_match_hooks(setup, at, alpha, facts):
    options = {"at": at, "where": [f"id={name}" for name in facts["id"]], **COLUMNS}
    tables = [
        setup.run("sweep", alphas=alpha, kl=False, **options).rows,
        setup.run("controls", alpha=alpha, draws=1, **options).rows.query("kind == 'direction'"),
        texts := setup.run("generate", alpha=alpha, unpushed=False, max_new_tokens=3, **options).rows,
    ]
    for index, fact in enumerate(facts.itertuples()):
        edits = setup.create_addition(positions := setup.find_positions(fact, at), alpha)
        expected = setup.compute_difference(fact, edits)
        for rows in tables:
            assert (rows["subject"].iloc[index], rows["value"].iloc[index]) == (
                fact.subject,
                pytest.approx(expected, abs=1e-3),
            )
        assert texts["token_ids"][index] == setup.reference.generate_greedy(setup.tokenize(fact.text), 3, edits)
    baseline = tables[0]["baseline"].iloc[-1]
    assert abs(expected - baseline) > 0.01
    line = {"above" if expected > baseline else "below": (baseline + expected) / 2}
    (row,) = setup.run("threshold", max_alpha=alpha, **line, **options | {"where": f"id={fact.id}"}).rows.itertuples()
    actual = setup.compute_difference(fact, setup.create_addition(positions, row.alpha))
    assert actual == pytest.approx(row.line, abs=abs(expected - baseline) / 50)


@pytest.mark.parametrize("at", ["span:subject", "span-end:subject"])
def test_every_command_steers_the_span_as_hooks_do(setup, at):
    assert_commands_match_hooks(setup, at, 8, FACTS.iloc[[1, 3]])


@pytest.mark.slow
def test_gpt2_interventions_and_scores_match_hooks(tmp_path):
    from tests.injection.test_scored_generation import assert_scores_match_reference

    setup = FactFixture(tmp_path / "s", FACTS, GPT2, layer=1)
    assert_commands_match_hooks(setup, "span:subject", 40, FACTS.iloc[[2]])
    result = setup.run("generate", alpha=40, where="id=f0", score="ac", max_new_tokens=4)
    assert_scores_match_reference(setup, result.rows, lambda states, _: states[-1] @ setup.get_unit_vector(1, "ac"))


def test_span_of_a_file_matches_the_store_and_scales_by_its_norm(setup):
    options = {"at": "span-end:subject", "alphas": 0.5, "relative": True, "target": "x"}
    stored, from_file = (setup.run("sweep", prompt_file=source, **options) for source in (None, FACTS))
    assert from_file.rows["value"].tolist() == pytest.approx(stored.rows["value"].tolist(), rel=1e-4)
    assert "steered at their last token" in stored.summary["notes"][0]
    for fact, alpha in zip(FACTS.itertuples(), stored.rows["alpha"], strict=True):
        states = setup.reference.compute_states(setup.tokenize(fact.text))[1]
        assert alpha == pytest.approx(np.linalg.norm(states[setup.find_positions(fact, options["at"])]) / 2, rel=1e-4)


@pytest.mark.parametrize(("at", "direction_layer"), [("once", None), ("all", 1), ("span:subject", None)])
def test_sweep_ablates_all_layers_together(setup, at, direction_layer):
    options = {"at": at, "layer": "0,2", "direction_layer": direction_layer, "where": "id=f3", **COLUMNS}
    result = setup.run("sweep", ablate=True, alphas=[0, 2], kl=True, **options)
    fact, units = FACTS.iloc[3], {n: setup.get_unit_vector(direction_layer or n) for n in (0, 2)}
    positions = setup.find_positions(fact, at) if at.startswith("span") else slice(None)
    edits = [(n, positions, lambda x, u=u: x - np.outer(x @ u, u)) for n, u in units.items()]
    expected = pytest.approx(setup.compute_difference(fact, edits), abs=1e-3)
    assert result.rows["ablated"].tolist() == [""] * 4 + ["0,2"] and result.rows["value"][4] == expected
    effect = result.summary["each_alpha"][-1]
    assert (effect["alpha"], effect["wrong_way"], effect["mean_change"]) == (None, None, result.rows["change"][4])
    assert setup.run("generate", ablate=True, alpha=2, max_new_tokens=1, **options).rows["value"][1] == expected
    assert [line.get_ydata()[0] for line in result.plot().subfigs[0].axes[-1].lines][-1] == effect["kl"] > 0


def test_ablation_alone_has_one_row_and_one_point_for_each_prompt(setup):
    result = setup.run("sweep", ablate=True, kl=False, **COLUMNS)
    (points,) = result.plot().subfigs[0].axes[0].collections
    assert result.rows["id"].equals(FACTS["id"])
    np.testing.assert_allclose(points.get_offsets(), result.rows[["baseline", "value"]])


def test_figures_ignore_prompt_columns_with_the_names_of_optional_ones(setup):
    options = {"prompt_file": FACTS[:1].assign(low="text", ablated="yes"), "target": "x"}
    assert_figure_shows(setup.run("threshold", fraction=1.1, max_alpha=4, **options))
    assert_figure_shows(setup.run("sweep", alphas=[1, 2], **options))


def test_fixed_answers_of_several_tokens_match_hooks(setup):
    text, last = "It was", len(setup.tokenize("It was")) - 1
    edits = setup.create_addition(last, 4)
    log_p = {answer: setup.compute_log_probability(text, answer, edits) for answer in ("ab", "acd", "x", "y", "zz")}
    for options, expected in [
        ({"target": "acd"}, log_p["acd"]),
        ({"target": ["ab", "x", "acd", "y", "xq", "ab"]}, logsumexp([log_p[a] for a in ("ab", "acd", "x", "y")])),
        ({"target": ["ab", "x"], "against": "zz"}, np.logaddexp(log_p["ab"], log_p["x"]) - log_p["zz"]),
    ]:
        (value,) = setup.run("sweep", prompts=text, alphas=4, **options).rows["value"]
        assert (value if "against" in options else np.log(value)) == pytest.approx(expected, abs=1e-3)
    (row,) = setup.run("swap", prompts=text, target="acd").rows.itertuples()
    assert np.log(row.baseline) == pytest.approx(setup.compute_log_probability(text, "acd"), abs=1e-3)


@pytest.mark.parametrize("metric", ["prob", "margin"])
def test_accuracy_and_flip_rate_follow_greedy_decoding(setup, metric):
    """Each answer is the model's own continuation: unsteered for three prompts, and steered for the last."""
    texts, alpha, greedy_ids = [f"{n} is {n * 7}" for n in range(40)], 30, {}
    for text in texts:
        token_ids = setup.tokenize(text)
        all_edits = (), setup.create_addition(len(token_ids) - 1, alpha)
        pair = [setup.reference.generate_greedy(token_ids, 2, edits) for edits in all_edits]
        decoded = [setup.model.tokenizer.decode(ids) for ids in pair]
        if pair == [setup.model.tokenize_continuation(answer) for answer in decoded] and all(map(str.strip, decoded)):
            greedy_ids[text] = decoded
        if len(greedy_ids) == 4:
            break
    answers = [pair[index == 3] for index, pair in enumerate(greedy_ids.values())]
    before, after = (np.array([pair[side] for pair in greedy_ids.values()]) == answers for side in (0, 1))
    options = {"target_column": "answer", "answer_prefix": "", "alphas": [0, alpha], "metric": metric, "kl": False}
    result = setup.run("sweep", prompt_file=pd.DataFrame({"text": list(greedy_ids), "answer": answers}), **options)
    assert result.rows["correct"].tolist() == np.column_stack([before, after]).ravel().tolist()
    assert result.summary["baseline_accuracy"] == before.mean() and (before != after).any()
    actual = [(effect["accuracy"], effect["flip_rate"]) for effect in result.summary["each_alpha"]]
    assert actual == [(before.mean(), 0), (after.mean(), (before != after).mean())]


def test_controls_test_the_mean_change_over_prompts(setup):
    result = setup.run("controls", alpha=6, draws=5, where="group=a", target="x", against="y")
    means = result.rows.pivot_table("change", ["kind", "draw"], "id").mean(axis=1)
    assert len(result.summary["mean_over_prompts"]) == 3
    for entry in result.summary["mean_over_prompts"]:
        count = (means[entry["kind"]].abs() >= abs(means["direction", 0]) * (1 - 1e-4)).sum()
        assert (entry["direction_change"], entry["p_value"]) == pytest.approx((means["direction", 0], (count + 1) / 6))


@pytest.mark.parametrize(
    "command",
    [
        "sweep --alphas 3 --ablate --no-kl",
        "threshold --above -99",
        "controls --alpha 3 --draws 1",
        "generate --alpha 3",
    ],
)
def test_result_is_reproduced_and_follows_its_columns(setup, cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    basinscope.capture_prompts(FACTS.drop(columns=["subject", "right"]), setup.model, "s", layer=1)
    basinscope.analyze_direction("s", "group=a", "group=b", name="ab")
    basinscope.annotate("s", pd.DataFrame({"id": ["f0"], "subject": ["New Zealand"], "right": ["+"]}))
    name, *options = command.split()
    arguments = ["inject", name, "s", *options, "--direction", "ab", "--where", "id=f0", "--json"]
    arguments += ["--at", "span-end:SUBJECT", "--target-column", "right"]
    rows = [cli(*arguments).json["rows"]]

    def list_results():
        return [result for result in open_store("s").results.list_current_results() if "at" in result.parameters]

    (result,) = list_results()
    assert (
        cli(*shlex.split(get_method(result.method).format_command(result, "s"))[1:], "--json").json["rows"] == rows[0]
    )
    for column, cell in ("subject", "capital"), ("right", "-"):
        basinscope.annotate("s", pd.DataFrame({"id": ["f0"], column: [cell]}), overwrite=True)
        assert not list_results()
        rows.append(cli(*arguments).json["rows"])
    assert (
        len(
            {
                (table[0]["relative_alpha"], table[0].get("baseline"), table[0].get("value"), table[0].get("max_alpha"))
                for table in rows
            }
        )
        == 3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": "sometimes"}, "Unknown `at` 'sometimes'"),
        ({"at": "span:absent"}, "no column 'absent'"),
        ({"at": "span:right"}, "does not contain its 'right'"),
        ({"at": "span:subject", "prompts": "x"}, "has no column 'subject'"),
        ({"at": "-9", "prompts": "x"}, "none for `at` -9"),
        ({"at": "newest", "ablate": True, "prompts": "x"}, "every position"),
        ({"target": "", "prompts": "x"}, "has no tokens"),
    ],
)
def test_invalid_interventions_are_rejected(setup, options, message):
    with pytest.raises(InputError, match=message):
        setup.run("sweep", **options)
