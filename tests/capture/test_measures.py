"""`capture --measure` and `--target-column`."""

import numpy as np
import pandas as pd
import pytest
import torch

import basinscope
from basinscope import BasinscopeError, InputError
from basinscope.model.answers import AnswerQuery, tokenize_answers
from basinscope.model.engine import scoring
from basinscope.store.writing.writer import StoreWriter
from tests.support.reference_model import ReferenceModel
from tests.support.tiny_models import VOCABULARY, get_auto_class, save_checkpoint

ALL_MEASURES = {"measure": ["loss", "entropy"], "target_column": "answer"}
NUMBERS = ["loss", "entropy", "target_logprob"]
COLUMNS = ["loss", "entropy", "top_token", "target_logprob", "target_correct"]


def capture(prompts, model, out, **options):
    basinscope.capture_prompts(prompts, model, out, **{"layer": 1, "tokens": "last"} | options)
    return basinscope.open(out).prompts


def assert_same_measures(actual, expected):
    np.testing.assert_allclose(actual[NUMBERS].astype(float), expected[NUMBERS].astype(float), atol=1e-4)
    for column in "top_token", "target_correct":
        assert actual[column].tolist() == expected[column].tolist()


@pytest.fixture
def prompts(prompts, small_windows):
    return prompts.assign(answer=["yes", " no", "x"] * 4, other="maybe")


@pytest.fixture
def expected(tmp_path, prompts, llama):
    return capture(prompts, llama, tmp_path / "expected", **ALL_MEASURES)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3", "gemma4_text", "opt", "qwen3_vl", "bloom", "mamba"])
@torch.no_grad()
def test_measures_equal_those_of_transformers(tmp_path, prompts, family, monkeypatch):
    monkeypatch.setattr(scoring, "_CPU_BLOCK_LOGITS", 7 * VOCABULARY)
    config = {"final_logit_softcapping": 1.5} if family in ("gemma2", "gemma4_text") else None
    directory = save_checkpoint(family, tmp_path / "model", config=config)
    model, prompts = basinscope.load_model(directory), prompts.iloc[[0, 1, 2, 8, 9]]
    network = get_auto_class(family).from_pretrained(directory, attn_implementation="eager")
    table = capture(prompts, model, tmp_path / "s", **ALL_MEASURES)
    for row in table.itertuples():
        prompt = model.tokenizer(row.text)["input_ids"]
        (answer,) = tokenize_answers(model, [AnswerQuery(row.id, [prompt], [row.answer])])[0].token_ids
        token_ids, last = torch.tensor([*prompt, *answer]), len(prompt) - 1
        log_probs = network(token_ids[None]).logits[0, :-1].log_softmax(1)
        scores = log_probs.gather(1, token_ids[1:, None])
        entropy = torch.distributions.Categorical(logits=log_probs[last]).entropy()
        expected = [-scores[:last].mean(), entropy, scores[last:].sum()]
        np.testing.assert_allclose([float(getattr(row, name)) for name in NUMBERS], expected, atol=2e-4)
        top_token = model.tokenizer.decode(log_probs[last].argmax())
        assert row.top_token in (top_token, repr(top_token)) and row.top_token.strip()


def test_target_correct_says_whether_greedy_decoding_gives_the_answer(tmp_path, prompts):
    def restrict_to_letters(network):
        letter_rows = network.lm_head.weight[66:92].clone()
        network.lm_head.weight.zero_()[66:92] = letter_rows

    directory = save_checkpoint("llama", tmp_path / "model", change=restrict_to_letters)
    model, reference = basinscope.load_model(directory), ReferenceModel(directory)
    texts = prompts["text"][:4]
    greedy = [model.tokenizer.decode(reference.generate_greedy(model.tokenizer(t)["input_ids"], 3)) for t in texts]
    answers = [greedy[0], greedy[1][:2] + "?", "?" + greedy[2][1:], greedy[3][0]]
    table = capture(pd.DataFrame({"text": texts, "a": answers}), model, tmp_path / "s", target_column="A")
    assert table["target_correct"].tolist() == ["true", "false", "false", "true"]


def test_a_missing_value_is_a_blank_cell(tmp_path, llama, small_windows):
    table = pd.DataFrame({"text": ["<s>"] * 4 + ["ab"], "answer": [""] * 4 + ["c"]})
    capture(table, llama, tmp_path / "s")
    table = capture(table, llama, tmp_path / "s", append=True, measure="loss", target_column="answer")
    assert (table[["loss", "target_logprob", "target_correct"]] == "").all(axis=1).tolist() == [True] * 4 + [False]
    assert basinscope.verify(tmp_path / "s").summary["ok"]


def test_prompts_share_one_pass_and_logits_come_in_blocks(tmp_path, llama, monkeypatch):
    monkeypatch.setattr(scoring, "_CPU_BLOCK_LOGITS", 4 * VOCABULARY)
    adapter, pass_sizes, head_sizes = llama.engine.adapter, [], []
    with (
        adapter.blocks[0].register_forward_hook(lambda _, __, output: pass_sizes.append(output.shape[1])),
        adapter.head.register_forward_hook(lambda _, __, output: head_sizes.append(output.shape[1])),
    ):
        capture(pd.DataFrame({"text": ["prefix a", "prefix b"], "answer": "x"}), llama, tmp_path / "s", **ALL_MEASURES)
    # BOS and 7 shared tokens, then each prompt's letter and the space of its answer.
    assert (pass_sizes, head_sizes) == ([12], [4, 4, 4])


def test_an_interrupted_capture_resumes(tmp_path, prompts, llama, expected, monkeypatch):
    commit_window = StoreWriter.commit_window

    def fail_after_first(writer, window, checksums):
        if window:
            raise OSError("disk full")
        commit_window(writer, window, checksums)

    capture(prompts, llama, tmp_path / "s")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(StoreWriter, "commit_window", fail_after_first)
        capture(prompts, llama, tmp_path / "s", append=True, **ALL_MEASURES)
    partial_table = basinscope.open(tmp_path / "s", allow_partial=True).prompts
    assert (partial_table["loss"] != "").tolist() == [True] * 4 + [False] * 8
    assert_same_measures(capture(prompts, llama, tmp_path / "s", **ALL_MEASURES), expected)


def test_an_append_adds_measures_and_measures_new_prompts(tmp_path, prompts, llama, expected):
    capture(prompts[:6], llama, tmp_path / "s", measure="entropy")
    basinscope.analyze_direction(tmp_path / "s", "group=a", "group=b", name="d")
    with pytest.raises(InputError, match=r"other `measure` columns.*`append`"):
        capture(prompts[:6], llama, tmp_path / "s", measure="loss")
    capture(prompts[:6], llama, tmp_path / "s", append=True, measure="loss", target_column="answer")
    assert set(basinscope.results(tmp_path / "s").rows["status"]) == {"current"}
    assert_same_measures(capture(prompts, llama, tmp_path / "s", append=True), expected)
    with pytest.raises(InputError, match=r"\(answer, not other\)"):
        capture(prompts, llama, tmp_path / "s", append=True, target_column="other")


def test_a_corrupt_measure_is_reported_and_repaired(tmp_path, prompts, llama, expected):
    (tmp_path / "expected/measures/loss/c.1").write_bytes(b"corrupt")
    assert basinscope.verify(tmp_path / "expected").rows["part"].tolist() == ["measures/loss"]
    assert_same_measures(capture(prompts, llama, tmp_path / "expected", append=True), expected)


@pytest.mark.parametrize("suffix", ["zip", "h5"])
def test_pack_keeps_measures_and_filters_by_them(tmp_path, expected, suffix):
    losses = expected["loss"].astype(float)
    basinscope.pack(tmp_path / "expected", path := tmp_path / f"s.{suffix}", where=f"loss>{losses.median()}")
    assert_same_measures(basinscope.open(path).prompts, expected[losses > losses.median()])
    assert basinscope.verify(path).summary["ok"] and basinscope.info(path).summary["columns"][-5:] == COLUMNS


def test_merge_keeps_shared_measures_and_corrections(tmp_path, prompts, llama, expected):
    capture(prompts[:5], llama, tmp_path / "a", **ALL_MEASURES)
    capture(prompts[5:10], llama, tmp_path / "b", **ALL_MEASURES)
    basinscope.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "ab")
    assert_same_measures(capture(prompts[10:], llama, tmp_path / "ab", append=True), expected)
    capture(prompts[10:], llama, tmp_path / "c", measure="loss", target_column="other")
    basinscope.annotate(tmp_path / "a", pd.DataFrame({"id": ["p0"], "loss": "9"}), overwrite=True)
    notes = basinscope.merge([tmp_path / "a", tmp_path / "c"], tmp_path / "ac").summary["notes"]
    merged = basinscope.open(tmp_path / "ac").prompts
    assert merged.columns.intersection(COLUMNS).tolist() == ["loss"] and "'target_correct'" in notes[0]
    assert merged["loss"][0] == "9" and merged["loss"].all()


def test_what_read_a_measure_is_outdated_when_it_changes(tmp_path, prompts, llama):
    prompts = prompts.assign(answer="x", other="y")  # both give the same passes, and so identical vectors
    median = capture(prompts, llama, tmp_path / "s", target_column="answer")["target_logprob"].astype(float).median()
    conditions = f"target_logprob>{median}", f"target_logprob<{median}"
    assert basinscope.analyze_direction(tmp_path / "s", *conditions, name="d").summary["toward_prompts"] == 6
    capture(prompts, llama, tmp_path / "s", overwrite=True, target_column="other")
    assert set(basinscope.results(tmp_path / "s").rows["reason"]) == {"column 'target_logprob' has changed"}


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"measure": "perplexity"}, "Use loss or entropy"),
        ({"Loss": "1"}, {"measure": "loss"}, "column 'Loss', which the prompts already have"),
        ({}, {"target_column": "missing"}, "no column 'missing'"),
        ({"answer": " "}, {"target_column": "answer"}, "no answer for any prompt"),
        ({"answer": "x" * 200}, {"target_column": "answer"}, "exceed the model's context"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, prompts, llama, columns, options, message):
    with pytest.raises(InputError, match=message):
        capture(prompts.assign(**columns), llama, tmp_path / "s", **options)
    assert not (tmp_path / "s").exists()


def test_a_measure_and_a_saved_column_never_replace_each_other(tmp_path, prompts, llama):
    capture(prompts, llama, tmp_path / "s", measure="loss")
    with pytest.raises(InputError, match="already has other values"):
        basinscope.annotate(tmp_path / "s", pd.DataFrame({"id": ["p0"], "LOSS": "1"}))
    basinscope.annotate(tmp_path / "s", pd.DataFrame({"id": ["p0"], "entropy": "1"}))
    with pytest.raises(InputError, match="column 'entropy'"):
        capture(prompts, llama, tmp_path / "s", append=True, measure="entropy")


def test_logits_that_overflow_write_nothing(tmp_path, prompts, llama):
    with (
        llama.engine.adapter.head.register_forward_hook(lambda _, __, logits: logits * torch.inf),
        pytest.raises(BasinscopeError, match="NaN or infinity in its logits"),
    ):
        capture(prompts, llama, tmp_path / "s", measure="entropy")
    assert not (tmp_path / "s").exists()
