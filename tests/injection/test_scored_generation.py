"""`inject generate --match` and `--score`, compared with plain transformers, `analyze score` and SciPy."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import log_softmax

import basinscope
from basinscope import InputError
from basinscope.injection.generation.summary import summarize_conditions
from basinscope.injection.generation.text_measures import compute_repetition
from basinscope.report.saved_results import Omissions, list_shown_results
from basinscope.store.opening import open_store
from tests.injection.test_steering import SteeringFixture
from tests.support.figures import assert_figure_shows

PROMPTS = pd.DataFrame({"text": [f"{word} {n * 37}" for word in ("It was", "Once", "x") for n in range(6)]}).assign(
    group=np.repeat(list("abc"), 6), word=lambda table: table["text"].str.split().str[-1], parity=["even", "odd"] * 9
)
TOKEN_CHOICES = ["last", "-2", "mean", "generated", "span:word"]


@pytest.fixture(scope="module")
def setup(tmp_path_factory, checkpoint):
    options = {"tokens": TOKEN_CHOICES, "generate": 2, "layer": "1,2"}
    return SteeringFixture(tmp_path_factory.mktemp("store"), PROMPTS, checkpoint("gemma3_text"), **options)


def run_generation(setup, **options):
    options = {"prompts": ["It was", "abc"], "direction": "ab", "layer": 1, "alphas": [9], **options}
    return basinscope.inject_generate(setup.store, **{"max_new_tokens": 5, "model": setup.model, **options})


def assert_scores_match_reference(setup, rows, compute_score, layer=1):
    """`compute_score` takes the unsteered states of a prompt and its continuation, and the prompt's length."""
    for row in rows.itertuples():
        prompt_ids, new_ids = setup.model.tokenizer(row.prompt)["input_ids"], row.token_ids
        log_probs = [log_softmax(setup.reference.run(prompt_ids + new_ids[:n])[1])[t] for n, t in enumerate(new_ids)]
        assert row.fluency == pytest.approx(np.mean(log_probs), abs=1e-3)
        states = setup.reference.compute_states(prompt_ids + new_ids)[layer]
        assert row.score == pytest.approx(compute_score(states, len(prompt_ids)), rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("tokens", TOKEN_CHOICES)
def test_score_and_fluency_come_from_the_unsteered_model(setup, tokens):
    basinscope.analyze_probe(setup.store, by="parity", tokens=tokens, layer=2, name="odd", overwrite=True)
    select = {
        "last": lambda states, _: states[-1],
        "-2": lambda states, _: states[-2],
        "mean": lambda states, _: states[1:].mean(axis=0),
        "generated": lambda states, length: states[length - 1 : -1].mean(axis=0),
        "span:word": lambda states, length: states[length:].mean(axis=0),
    }[tokens]
    # The probe is affine along its saved direction, so its scores of the stored prompts give its scale and offset.
    unit, stored_scores = setup.get_unit_vector(2, "odd"), basinscope.analyze_score(setup.store, "odd").rows["score"]
    line = stats.linregress(setup.store.vectors(2, tokens=tokens) @ unit, stored_scores)
    result = run_generation(setup, score="odd")
    assert_scores_match_reference(
        setup, result.rows, lambda *args: line.intercept + line.slope * select(*args) @ unit, 2
    )


def test_scoring_adds_one_unedited_pass_and_only_when_asked(setup, monkeypatch):
    engine, calls = setup.model.engine, []
    run_generation(setup, alphas=[1])  # the baselines are now cached
    monkeypatch.setattr(
        engine, "run", lambda requests, *args, run=engine.run: calls.append(requests) or run(requests, *args)
    )
    plain = run_generation(setup, alphas=[2])
    assert len(calls) == 1 and "fluency" not in plain.rows and "each_condition" not in plain.summary
    scored = run_generation(setup, alphas=[2], match="[a-m]", score="ac")
    assert len(calls) == 3 and len(calls[2]) == len(scored.rows)
    assert not any(request.edits or request.max_new_tokens for request in calls[2])
    assert scored.rows[plain.rows.columns].equals(plain.rows)
    assert scored.rows["match"].tolist() == [bool(re.search("[a-m]", text)) for text in plain.rows["text"]]
    for result in plain, scored:
        assert_figure_shows(result)


def test_replaced_probe_outdates_the_result(setup, tmp_path):
    def save_probe(toward):
        basinscope.analyze_probe(setup.store, by="parity", layer=2, name="p", toward=toward, overwrite=True)
        basinscope.direction_export(setup.store, "p", tmp_path / "p.safetensors", overwrite=True)

    def run_both():
        return [
            run_generation(setup, score=name).rows["score"].to_numpy() for name in ("p", tmp_path / "p.safetensors")
        ]

    save_probe("odd")
    first = run_both()
    save_probe("even")
    assert not [r for r in open_store(setup.store).results.list_current_results() if r.parameters.get("score") == "p"]
    np.testing.assert_allclose(run_both(), [-first[0]] * 2, atol=1e-4)


def test_probe_removes_the_column_of_each_prompt(setup):
    basinscope.analyze_probe(setup.store, by="parity", layer=2, name="removed", remove="group")
    first, second = (
        run_generation(setup, prompts=None, prompt_file=PROMPTS[:1].assign(group=group), score="removed").rows["score"]
        for group in "ab"
    )
    assert (first - second).iloc[0] == pytest.approx((first - second).iloc[1], abs=1e-3) != 0
    with pytest.raises(InputError, match="no column 'group'"):
        run_generation(setup, score="removed")


@given(st.lists(st.integers(0, 2), max_size=30))
def test_repetition_counts_the_trigrams_that_occurred_earlier(token_ids):
    text = "".join(map(str, token_ids))
    repeats = [text.find(text[start : start + 3]) < start for start in range(len(text) - 2)]
    assert compute_repetition(token_ids) == pytest.approx(np.mean(repeats) if repeats else 0)


def build_rows(conditions, prompt_count=12):
    """`conditions` maps a coefficient to its match count, fluency and repetition. Each prompt has 2 samples."""
    noise = np.random.default_rng(0).normal(0, 0.1, (prompt_count, 2))
    records = [
        (prompt, f"{alpha:+g}" if alpha else "none", alpha, prompt < count, fluency + noise[prompt, sample], repetition)
        for prompt in range(prompt_count)
        for alpha, (count, fluency, repetition) in conditions.items()
        for sample in range(2)
    ]
    return pd.DataFrame(records, columns=["prompt", "pushes", "alpha", "match", "fluency", "repetition"]).set_index(
        "prompt"
    )


def test_intervals_are_over_prompts_and_match_scipy():
    rows = build_rows({0: (0, -1, 0), 5: (7, -1.5, 0)})
    for condition, count in zip(summarize_conditions(rows, False)["each_condition"], (0, 7), strict=True):
        means = rows[rows["pushes"] == condition["pushes"]].groupby("prompt")["fluency"].mean()
        expected = means.mean(), *stats.ttest_1samp(means, 0).confidence_interval()
        assert [condition[f"fluency{suffix}"] for suffix in ("", "_low", "_high")] == pytest.approx(expected)
        expected = count / 12, *stats.binomtest(count, 12).proportion_ci(method="wilson")
        assert [condition[f"match{suffix}"] for suffix in ("", "_low", "_high")] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({1: (6, -1.2, 0), 3: (9, -1.6, 0), 2: (9, -1.5, 0), 4: (12, -4, 0)}, 2),
        ({1: (6, -1.2, 0), 2: (12, -0.5, 0.6)}, 1),
        ({1: (6, -1.2, 0), 2: (12, np.nan, np.nan)}, 1),
        ({1: (1, -1.2, 0), 2: (12, -4, 0)}, None),
    ],
    ids=["smallest of the best", "loop", "empty", "no clear effect"],
)
def test_suggested_coefficient_has_the_largest_effect_on_intact_text(conditions, expected):
    summary = summarize_conditions(build_rows({0: (0, -1, 0)} | conditions), False)
    assert summary.get("suggested_alpha") == expected and summary["each_condition"][-1]["degraded"]
    assert ("No coefficient" in "".join(summary["notes"])) == (expected is None)


def test_empty_continuations_have_no_scores(setup, monkeypatch):
    monkeypatch.setattr(setup.model.engine.adapter, "end_tokens", set(range(len(setup.model.tokenizer))))
    result = run_generation(setup, alphas=[7], match="^$", score="ac", max_new_tokens=1)
    assert result.rows["match"].all() and result.rows[["score", "fluency", "repetition"]].isna().all(axis=None)
    assert [condition["empty"] for condition in result.summary["each_condition"]] == [1, 1]
    assert_figure_shows(result)


@pytest.mark.slow
def test_command_prints_intervals_and_the_report_shows_the_figure(checkpoint, cli, tmp_path):
    SteeringFixture(store := tmp_path / "s", PROMPTS, checkpoint("llama"), layer=1)
    options = ["--direction", "ab", "--where", "group=c", "--match", "<b>|[a-m]", "--max-new-tokens", 2]
    assert " to " in cli("inject", "generate", store, *options).out.partition("each_condition")[2]
    assert len(cli("inject", "generate", store, *options, "--json").json["summary"]["each_condition"]) == 7
    basinscope.write_report(store, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "fluency_low" in page and "requires data that this page lacks" not in page and "<b>|" not in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"match": "(a"}, "not a valid regular expression"),
        ({"match": "ship|"}, "matches the empty string"),
        ({"score": "absent"}, "no probe, direction or clusters"),
        ({"score": "three"}, "no single class"),
    ],
)
def test_invalid_measures_are_rejected(setup, options, message):
    basinscope.analyze_probe(setup.store, by="group", layer=2, name="three")
    with pytest.raises(InputError, match=message):
        run_generation(setup, **options)


def test_default_coefficients_do_not_make_a_push_relative(setup):
    options = {"alphas": None, "match": "a", "pushes": [("ac", 1, 0.5)], "max_new_tokens": 1}
    with pytest.raises(InputError, match="`alphas`"):
        run_generation(setup, **options)
    assert run_generation(setup, relative=True, **options).rows["relative_alpha"].nunique() == 7


def test_one_prompt_gives_no_verdict_on_the_coefficients(setup):
    notes = run_generation(setup, prompts="It was", match="a", samples=3, max_new_tokens=1).summary["notes"]
    assert any("at least 2 prompts" in note for note in notes) and not any("No coefficient" in note for note in notes)


def test_report_omits_scores_of_a_probe_whose_column_is_omitted(setup):
    basinscope.analyze_probe(setup.store, by="parity", layer=2, name="private", overwrite=True)
    result = run_generation(setup, score="private", max_new_tokens=1)
    for omitted_column, is_shown in ("word", True), ("parity", False):
        shown_results = list_shown_results(open_store(setup.store), [omitted_column], Omissions())
        assert (result.cache_key in [item.cache_key for item in shown_results]) == is_shown
