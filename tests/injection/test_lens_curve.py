"""`inject lens --target-column`, against plain hooks."""

import shlex

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import log_softmax

import basinscope
from basinscope import InputError
from basinscope.core.methods import get_method
from basinscope.store.opening import open_store
from tests.support.figures import assert_figure_shows
from tests.support.real_models import GPT2
from tests.support.reference_model import ReferenceModel
from tests.support.tiny_models import BLOCKS

COLUMNS = {"target_column": "right", "against_column": "wrong"}


def compute_log_probabilities(reference, token_ids, layer):
    """The last token's state at `layer` replaces the last block's output."""
    state = reference.compute_states(token_ids)[layer][-1]
    return log_softmax(reference.run(token_ids, [(len(reference.blocks) - 1, -1, lambda _: state)])[1])


@pytest.fixture
def answered_store(store):
    answers = {"right": [*"abcdefghijk", "long"], "wrong": [*"zyxwvutsrq", "kk", "p"]}
    basinscope.annotate(store, pd.DataFrame({"id": [f"p{n}" for n in range(12)], **answers}))
    return store


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3"])
def test_values_match_plain_hooks(tmp_path, checkpoint, prompts, small_windows, family):
    prompts = prompts.assign(right=list("abcdefghijkl"), wrong=list("zyxwvutsrqpo"))
    basinscope.capture_prompts(prompts, checkpoint(family), tmp_path / "s", layer="embed,1,3", tokens="last")
    options = {"layer": "embed,1,3", "where": "group!=b", "answer_prefix": "", **COLUMNS}
    result, store = basinscope.inject_lens(tmp_path / "s", **options), basinscope.open(tmp_path / "s")
    reference, encode = (
        ReferenceModel(checkpoint(family)),
        basinscope.load_model(checkpoint(family)).tokenize_continuation,
    )
    selected, layers = prompts[prompts["group"] != "b"], ["embed", 1, BLOCKS - 1]
    assert result.rows["id"].tolist() == selected["id"].repeat(3).tolist()
    expected = np.array(
        [
            [compute_log_probabilities(reference, store.token_ids(row), layer)[encode(a + b)] for layer in layers]
            for row, a, b in selected[["right", "wrong"]].itertuples()
        ]
    )
    differences = expected[..., 0] - expected[..., 1]
    np.testing.assert_allclose(result.rows["log_probability"], expected[..., 0].ravel(), atol=1e-3)
    np.testing.assert_allclose(result.rows["logit_diff"], differences.ravel(), atol=1e-3)
    for means, layer, values in zip(result.summary["each_layer"], layers, differences.T, strict=True):
        assert (means["layer"], means["accuracy"]) == (layer, (values > 0).mean())
        interval = stats.ttest_1samp(values, 0).confidence_interval()
        assert [means["mean"], means["low"], means["high"]] == pytest.approx([values.mean(), *interval], abs=1e-3)
    assert_figure_shows(result)


def test_without_against_the_top_token_is_correct(answered_store, llama):
    rows = basinscope.inject_lens(answered_store, layer=2, top=260, model=llama).rows
    rows = rows[rows["token"].str.fullmatch("[!-~]")].groupby("id").head(1)
    basinscope.annotate(answered_store, rows[["id", "token"]])
    result = basinscope.inject_lens(answered_store, layer=2, target_column="token", answer_prefix="", model=llama)
    assert result.rows["correct"].tolist() == (rows["rank"] == 1).tolist() and result.rows["correct"].nunique() == 2
    np.testing.assert_allclose(np.exp(result.rows["log_probability"]), rows["probability"], rtol=1e-4)
    assert result.summary["metric"] == "log_probability" and "against" not in result.rows
    assert_figure_shows(result)


def test_long_and_tied_answers_are_noted(answered_store, llama):
    result = basinscope.inject_lens(answered_store, answer_prefix="", model=llama, **COLUMNS)
    assert "p10" not in set(result.rows["id"]) and result.summary["prompts"] == 11
    assert result.rows["target"].iloc[-1] == "l"
    notes = " ".join(result.summary["notes"])
    assert "2 answer(s) have several tokens" in notes and "Skipped 1 prompt(s)" in notes and "'p10'" in notes


def test_answer_that_starts_with_a_whitespace_token_is_skipped(answered_store, llama):
    basinscope.annotate(answered_store, pd.DataFrame({"id": ["p3"], "right": [" 5"]}), overwrite=True)
    result = basinscope.inject_lens(answered_store, target_column="right", answer_prefix="", model=llama)
    assert "p3" not in set(result.rows["id"]) and result.summary["prompts"] == 11
    assert any("a whitespace token: ids 'p3'" in note for note in result.summary["notes"])


def test_command_reproduces_the_result_until_its_column_changes(cli, answered_store, llama):
    result = basinscope.inject_lens(answered_store, answer_prefix="", model=llama, **COLUMNS)
    command = shlex.split(get_method(result.method).format_command(result, str(answered_store)))[1:]
    assert cli(*command, "--json").json["rows"] == result.rows.to_dict("records")
    output = cli(*command).out
    assert "accuracy" in output and "p0" not in output
    basinscope.annotate(answered_store, pd.DataFrame({"id": ["p0"], "wrong": ["x"]}), overwrite=True)
    assert not open_store(answered_store).results.list_current_results()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"against_column": "wrong"}, "need `target_column`"),
        ({"target_column": "missing"}, "no column"),
        ({"target_column": "right", "by": "group"}, "takes no"),
        ({"target_column": "right", "method": "jacobian"}, "takes no"),
        ({"target_column": "right"}, "whether an answer starts with a space"),
        ({"target_column": "right", "against_column": "right", "answer_prefix": ""}, "same token"),
        ({"target_column": "right", "answer_prefix": " "}, "whitespace token"),
    ],
)
def test_invalid_input_raises(answered_store, llama, options, message):
    with pytest.raises(InputError, match=message):
        basinscope.inject_lens(answered_store, model=llama, **options)


@pytest.mark.slow
def test_gpt2_matches_plain_hooks_with_the_likelier_spelling(tmp_path):
    texts = ["The capital of France is", "The capital of Italy is", 'Its capital is called "']
    prompts = pd.DataFrame({"text": texts, "right": ["Paris", "Rome", "London"], "wrong": ["London", "Paris", "Paris"]})
    basinscope.capture_prompts(prompts, model := basinscope.load_model(GPT2), tmp_path / "s")
    rows = basinscope.inject_lens(tmp_path / "s", layer=9, **COLUMNS).rows
    assert rows["target"].tolist() == [" Paris", " Rome", "London"]
    reference = ReferenceModel(GPT2)
    for text, row in zip(texts, rows.itertuples(), strict=True):
        values = compute_log_probabilities(reference, model.tokenizer(text).input_ids, 9)
        target, against = (values[model.tokenize_continuation(token)[0]] for token in (row.target, row.against))
        assert row.logit_diff == pytest.approx(target - against, abs=1e-3)
