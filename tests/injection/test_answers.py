"""The prefix and the text of an answer from a column, against plain transformers."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax, logsumexp

import basinscope
from basinscope import InputError
from basinscope.model.answers import AnswerQuery, tokenize_answers
from tests.support.real_models import GPT2
from tests.support.reference_model import ReferenceModel
from tests.support.tiny_models import WIDTH


@pytest.fixture(scope="module")
def reference(llama):
    return ReferenceModel(llama.name)


def compute_log_probability(reference, prompt_ids, answer_ids):
    return sum(log_softmax(reference.run(prompt_ids + answer_ids[:n])[1])[token] for n, token in enumerate(answer_ids))


@settings(max_examples=8)
@given(st.lists(st.text("ab", min_size=1, max_size=3), min_size=1, max_size=2), st.text("xy", min_size=1, max_size=2))
def test_selected_prefix_has_the_larger_total_probability(llama, reference, texts, answer):
    prompts, totals = llama.tokenizer(texts)["input_ids"], {}
    for prefix in "", " ":
        answer_ids = llama.tokenizer([prefix + answer, " z"], add_special_tokens=False)["input_ids"]
        totals[prefix] = logsumexp([compute_log_probability(reference, p, a) for p in prompts for a in answer_ids])
    (tokenized,) = tokenize_answers(llama, [AnswerQuery("0", prompts, [answer, " z"])])
    assert tokenized.texts == [max(totals, key=totals.get) + answer, " z"]


def test_answer_may_be_a_message_or_an_item_of_a_list(store, llama):
    table = pd.DataFrame([{"text": "q", "plain": "ab", "chosen": [{"role": "assistant", "content": "ab"}]}])
    options = {"prompt_file": table.assign(aliases=[["c", "ab"]]), "alphas": 0, "layer": 1, "model": llama}

    def get_baseline(column):
        return basinscope.inject_sweep(store, np.ones(WIDTH), target_column=column, **options).rows["baseline"][0]

    assert get_baseline("chosen") == get_baseline("aliases[1]") == get_baseline("plain")
    with pytest.raises(InputError, match=r"2 answers in 'aliases'"):
        get_baseline("aliases")


def test_patch_is_computed_again_after_its_answers_are_corrected(store, llama):
    def list_target_tokens(answer):
        basinscope.annotate(store, pd.DataFrame({"id": ["p0"], "answer": [answer]}), overwrite=True)
        options = {"target_column": "answer", "answer_prefix": "", "layer": 1, "position": -1, "model": llama}
        return basinscope.inject_patch(store, [("p0", "p1")], **options).summary["each_pair"][0]["target_tokens"]

    assert (list_target_tokens("x"), list_target_tokens("y")) == (["x"], ["y"])


@pytest.mark.slow
def test_gpt2_selects_the_prefix_in_sweep_and_patch(tmp_path):
    model, reference = basinscope.load_model(GPT2, device="cpu"), ReferenceModel(GPT2)
    table = pd.DataFrame(
        [
            ("A cup of coffee costs", "$3", " $3"),
            ("He left in 2004.", "He", " He"),
            ("They left in 2004.", "They", " They"),
            ("Pi is about 3.", "14", "14"),
            ("The word is unbeliev", "able", "able"),
        ],
        columns=["text", "answer", "expected"],
    )
    basinscope.capture_prompts(table, model, tmp_path / "s", layer=1)
    options = {"target_column": "answer", "layer": 1, "model": model}
    rows = basinscope.inject_sweep(tmp_path / "s", np.ones(model.width), alphas=0, kl=False, **options).rows
    expected = [
        compute_log_probability(reference, *model.tokenizer([row.text, row.expected])["input_ids"])
        for row in table.itertuples()
    ]
    assert np.log(rows["baseline"]).tolist() == pytest.approx(expected, abs=1e-3)
    result = basinscope.inject_patch(tmp_path / "s", [(1, 2)], against_column="answer", position=-1, **options)
    (pair,) = result.summary["each_pair"]
    assert (pair["target_tokens"], pair["against_tokens"]) == ([" He"], [" They"])
