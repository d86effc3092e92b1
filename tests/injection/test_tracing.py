"""`inject patch` at a named span, against plain hooks at positions that are written out by hand."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

import basinscope
from basinscope import InputError
from basinscope.injection.patching.alignment import ROLES, RoleAlignment
from basinscope.injection.patching.pairs import PatchPair, PatchPrompt
from basinscope.model.edits import ReplaceEdit
from basinscope.model.requests import Request
from tests.support.real_models import GPT2
from tests.support.reference_model import ReferenceModel
from tests.support.tiny_models import BLOCKS, WIDTH

# The tiny tokenizer gives BOS, and then one token for each character.
FACTS = pd.DataFrame(
    [
        ("lion", "a lion is", "lion", "xy", "z", "my cat ran", "cat"),
        ("cat", "my cat ran", "cat", "w", "uvw", "my b ran", "b"),
    ],
    columns=["id", "text", "noun", "answer", "other", "clean", "clean_noun"],
)
# For each row, the (target, source) positions of each role in `ROLES`, with `clean` as the source.
MATCHES = [
    [[(1, 2), (2, 3)], [(3, 4)], [(5, 5)], [(6, 6)], [(7, 8), (8, 9)], [(9, 10)]],
    [[(0, 0), (1, 1), (2, 2), (3, 3)], [], [], [(6, 4)], [(7, 5), (8, 6), (9, 7)], [(10, 8)]],
]
SOURCE_TEXTS = {"source_text_column": "clean", "source_span_column": "clean_noun"}
ANSWERS = {"target_column": "answer", "against_column": "other", "answer_prefix": ""}


class ReferencePair:
    """One pair, with a forward pass for each patch and for each token of an answer."""

    def __init__(self, reference, source_ids, target_ids, answer_ids, against_ids=None):
        self.reference, self.target_ids, self.answers = reference, target_ids, (answer_ids, against_ids)
        self.source_states = reference.compute_states(source_ids)
        self.source_value, self.target_value = self.measure(source_ids), self.measure(target_ids)

    def measure(self, prompt_ids, edits=()):
        answer, against = (
            sum(log_softmax(self.reference.run(prompt_ids + ids[:i], edits)[1])[ids[i]] for i in range(len(ids or ())))
            for ids in self.answers
        )
        return answer - against if self.answers[1] else np.exp(answer)

    def patch(self, layer, matches):
        edits = [(layer, target, lambda _, s=source: self.source_states[layer][s]) for target, source in matches]
        return self.measure(self.target_ids, edits)


def assert_roles_match(rows, pairs, matches_by_pair, tolerance=2e-4):
    expected = []
    for layer, role in zip(rows["layer"], rows["position"], strict=True):
        cells = [
            (np.mean([pair.patch(layer, [match]) for match in matches]), pair.source_value, pair.target_value)
            for pair, matches_by_role in zip(pairs, matches_by_pair, strict=True)
            if (matches := matches_by_role[ROLES.index(role)])
        ]
        values, sources, targets = np.array(cells).T
        recoveries = (values - targets) / (sources - targets)
        expected.append([values.mean(), np.average(recoveries, weights=abs(sources - targets)), len(cells)])
    expected = np.array(expected)
    assert np.ptp(expected[:, 1]) > 0.1
    np.testing.assert_allclose(rows["value"], expected[:, 0], atol=tolerance)
    np.testing.assert_allclose(rows[["pooled_recovery", "pairs"]], expected[:, 1:], atol=10 * tolerance)


@pytest.fixture(scope="module")
def gemma(checkpoint):
    return basinscope.load_model(checkpoint("gemma3_text")), ReferenceModel(checkpoint("gemma3_text"))


@pytest.fixture
def facts(tmp_path, gemma):
    basinscope.capture_prompts(FACTS, gemma[0], tmp_path / "facts.zarr", layer=1, tokens="span-end:noun")
    return tmp_path / "facts.zarr"


def create_reference_pair(gemma, source, target, *answers):
    model, reference = gemma
    source_ids, target_ids = (model.tokenizer(text)["input_ids"] for text in (source, target))
    return ReferencePair(reference, source_ids, target_ids, *map(model.tokenize_continuation, answers))


def test_roles_of_source_texts_match_plain_hooks(facts, gemma):
    options = {"position": "span:noun", "layer": [0, BLOCKS - 2, BLOCKS - 1], "model": gemma[0]}
    result = basinscope.inject_patch(facts, **options, **SOURCE_TEXTS, **ANSWERS)
    assert result.rows["position"].tolist() == 3 * list(ROLES) and result.summary["stored_states"] == 0
    pairs = [create_reference_pair(gemma, row.clean, row.text, row.answer, row.other) for row in FACTS.itertuples()]
    assert_roles_match(result.rows, pairs, MATCHES)
    assert [row["position"] for row in result.summary["largest_effects"]] == list(ROLES)
    axes = result.plot().axes[0]
    np.testing.assert_allclose(axes.images[0].get_array().T.ravel(), result.rows["pooled_recovery"])
    assert axes.get_yticklabels()[1].get_text() == "first token of {noun} (1 pair)"


@pytest.mark.parametrize(
    ("options", "matches"),
    [
        ({"position": "span-end:noun"}, [(6, 6)]),
        ({"position": "span:noun", "joint": True}, [(3, 4), (5, 5), (6, 6)]),
    ],
)
def test_span_of_stored_prompts_matches_plain_hooks(facts, gemma, options, matches):
    result = basinscope.inject_patch(facts, [("cat", "lion")], target="ab", against="c", model=gemma[0], **options)
    pair = create_reference_pair(gemma, "my cat ran", "a lion is", "ab", "c")
    np.testing.assert_allclose(result.rows["value"], [pair.patch(n, matches) for n in range(BLOCKS)], atol=2e-4)
    assert set(result.rows["position"]) == {options["position"]} and result.summary["stored_states"] == 1


def test_steps_of_an_answer_stay_in_the_batch_of_their_fork(gemma, monkeypatch):
    executor, prompt = gemma[0].engine.executor, list(range(5, 15))
    forks = [[ReplaceEdit(0, np.zeros(WIDTH), position=position)] for position in range(10)]
    requests = [Request(prompt + answer_ids, edits) for edits in forks for answer_ids in ([], [3], [3, 4], [], [2])]
    monkeypatch.setattr(executor, "pass_tokens", 40)
    batches = list(executor.split_batches(requests))
    assert len(batches) > 1 and [index for batch in batches for index in batch] == list(range(len(requests)))


def test_default_source_is_the_next_prompt_with_another_answer(tmp_path, gemma):
    table = pd.DataFrame({"text": [f"{letter} is" for letter in "abcde"], "answer": list("xxyzx")})
    basinscope.capture_prompts(table, gemma[0], tmp_path / "s", layer=0, tokens="last")
    options = {"target_column": "answer", "against_column": "answer", "layer": 0, "model": gemma[0]}
    pairs = basinscope.inject_patch(tmp_path / "s", **options).summary["each_pair"]
    assert [pair["source"] + pair["target"] for pair in pairs] == ["20", "21", "32", "43", "24"]
    with pytest.raises(InputError, match="Every selected prompt has the answer 'x'"):
        basinscope.inject_patch(tmp_path / "s", where="answer=x", **options)


def test_source_text_gets_the_template_and_the_chat_format(tmp_path, gemma):
    table = pd.DataFrame({"text": ["a cat sat", "my cat ran"], "noun": "cat", "clean": ["my cat ran", ""], "tag": "t"})
    basinscope.capture_prompts(table, gemma[0], tmp_path / "s", layer=0, chat=True, template="Q {text}", system="{tag}")
    for position in "span:noun", "last-user":
        options = {"position": position, "target": "x", "against": "y", "model": gemma[0]}
        actual = basinscope.inject_patch(tmp_path / "s", source_text_column="clean", **options).rows
        expected = basinscope.inject_patch(tmp_path / "s", [("1", "0")], **options).rows
        pd.testing.assert_frame_equal(actual, expected, atol=1e-3)


def test_first_token_is_exchanged_only_with_another(tmp_path, checkpoint):
    model = basinscope.load_model(checkpoint("llama"))
    table = pd.DataFrame({"text": ["<s>e", "ab<s>e", "cd<s>e"], "noun": "<s>"})
    basinscope.capture_prompts(table, model, tmp_path / "s", layer=0, tokens="last")
    options = {"position": "span-end:noun", "layer": 0, "model": model}
    result = basinscope.inject_patch(tmp_path / "s", [("0", "1"), ("2", "1")], **options)
    assert [pair["status"] for pair in result.summary["each_pair"]] == ["not_aligned", "patched"]
    with pytest.raises(InputError, match="first token of only one prompt"):
        basinscope.inject_patch(tmp_path / "s", [("0", "1")], **options)


def test_command_is_reproduced_in_the_report_until_its_span_changes(cli, facts, tmp_path):
    options = ["--position", "span:noun", "--source-text-column", "clean", "--source-span-column", "clean_noun"]
    rows = cli("inject", "patch", facts, *options, "--layer", 0, "--json").json["rows"]
    page = tmp_path / "report.html"
    cli("report", facts, "--out", page)
    assert "--source-span-column clean_noun" in page.read_text("utf-8")
    basinscope.annotate(facts, pd.DataFrame({"id": ["lion"], "noun": "li"}), overwrite=True)
    assert basinscope.results(facts).rows.query("method == 'patching'")["status"].tolist() == ["outdated"]
    assert cli("inject", "patch", facts, *options, "--layer", 0, "--json").json["rows"] != rows


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"position": "span:verb"}, "verb"),
        ({"position": "span"}, "span-end:COLUMN"),
        ({"position": "span:noun"}, r"'lion \(clean\)' does not contain its 'noun'"),
        ({"source_span_column": "noun"}, "requires"),
        ({"source_column": "id"}, "Pass either"),
        ({"target_column": "answer", "against_column": "ANSWER"}, "two different columns"),
    ],
)
def test_invalid_input_raises(facts, gemma, options, message):
    with pytest.raises(InputError, match=message):
        basinscope.inject_patch(facts, source_text_column="clean", model=gemma[0], **options)


@st.composite
def draw_prompt(draw):
    before, span, after = (draw(st.integers(minimum, 4)) for minimum in (0, 1, 1))
    return PatchPrompt("", None, [0] * (before + span + after), range(before, before + span))


@settings(derandomize=True, max_examples=60)
@given(draw_prompt(), draw_prompt())
def test_roles_partition_a_prompt_and_keep_the_token_order(source, target):
    def list_matches(source, target):
        patches_by_role = RoleAlignment().list_patches(PatchPair(source, target, None, {}))
        return [tuple(match) for patches in patches_by_role for (match,) in patches]

    assert list_matches(target, target) == [(position, position) for position in range(len(target.token_ids))]
    matches = list_matches(source, target)
    assert (np.diff(matches, axis=0) > 0).all() and matches == [match[::-1] for match in list_matches(target, source)]


@pytest.mark.slow
def test_gpt2_matches_plain_hooks(tmp_path):
    model, reference = basinscope.load_model(GPT2), ReferenceModel(GPT2)
    table = pd.DataFrame(
        {
            "text": ["The capital of France is", "In the United Arab Emirates the capital is"],
            "country": ["France", "United Arab Emirates"],
            "capital": ["Paris", "Abu Dhabi"],
        }
    )
    basinscope.capture_prompts(table, model, tmp_path / "s", layer=0, tokens="last")
    columns = {"target_column": "capital", "against_column": "capital"}
    rows = basinscope.inject_patch(tmp_path / "s", position="span:country", layer=4, model=model, **columns).rows
    prompts = [model.tokenizer(text)["input_ids"] for text in table["text"]]
    answers = [model.tokenize_continuation(f" {capital}") for capital in table["capital"]]
    pairs = [ReferencePair(reference, prompts[1 - i], prompts[i], answers[1 - i], answers[i]) for i in range(2)]
    matches = [[[(2, 1)], [], [], [(3, 4)], [], [(4, 7)]], [[(1, 2)], [], [], [(4, 3)], [], [(7, 4)]]]
    assert_roles_match(rows, pairs, matches, tolerance=1e-3)
