"""Which tokens `response` and the span choices read, what `--prefill` fills in, and the errors of each."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import basinscope
from basinscope import InputError
from basinscope.model.formatting import PromptFormat
from basinscope.store.opening import open_store
from basinscope.store.schema.token_choices import get_choice_group_name
from basinscope.tokenization.table_builder import TokenTableBuilder
from tests.support.tiny_models import CONTEXT, save_checkpoint

CONVERSATION = [
    {"role": "user", "content": "Name a city."},
    {"role": "assistant", "content": "Rome"},
    {"role": "user", "content": "Again."},
    {"role": "assistant", "content": "  Rome, again\n"},
]


def capture_example(output_directory, model, record, choice, **options):
    """Return what `info` marks for `choice`."""
    basinscope.capture_prompts(pd.DataFrame([record]), model, output_directory, layer=0, tokens=choice, **options)
    return basinscope.info(output_directory).summary[f"example_{choice}"]


@pytest.mark.parametrize(
    ("record", "choice", "options", "expected"),
    [
        ({"text": "a big cat", "x": " big "}, "span:x", {}, "a ⟦big⟧ cat"),
        ({"text": "a big cat", "x": "big"}, "span-end:x", {}, "a bi⟦g⟧ cat"),
        ({"text": "in 東京 now", "x": "東京"}, "span-end:x", {}, "in 東⟦京⟧ now"),
        ({"text": "category of a cat", "x": "cat"}, "span:x", {}, "category of a ⟦cat⟧"),
        ({"text": "unhappy", "x": "happy"}, "span:x", {}, "un⟦happy⟧"),
        ({"text": "hi"}, "span:text", {"template": "Q: {text} A:"}, "Q: ⟦hi⟧ A:"),
        ({"text": "hi", "source_text": "i"}, "span:text", {}, "⟦hi⟧"),
        (
            {"q": "Q", "text": "A"},
            "response",
            {"chat": True, "text_column": "q", "prefill": "{text}"},
            "<s>[user]Q</s>[assistant]⟦A⟧",
        ),
        ({"x": "a.*b"}, "span:x", {"template": "Is {x} a+b?"}, "Is ⟦a.*b⟧ a+b?"),
        ({"text": "a user", "x": "user"}, "span:x", {"chat": True}, "<s>[user]a ⟦user⟧</s>[assistant]"),
        ({"text": " hi "}, "span:text", {"chat": True, "system": "hi"}, "<s>[system]hi</s>[user]⟦hi⟧</s>[assistant]"),
        ({"text": "q", "x": "B"}, "span:x", {"chat": True, "prefill": "({x})"}, "<s>[user]q</s>[assistant](⟦B⟧)"),
        ({"text": "q", "x": "B"}, "response", {"chat": True, "prefill": "({x})"}, "<s>[user]q</s>[assistant]⟦(B)⟧"),
        (
            {"messages": CONVERSATION},
            "response",
            {"chat": True},
            "<s>[user]Name a city.</s>[assistant]Rome</s>[user]Again.</s>[assistant]⟦Rome, again⟧",
        ),
    ],
)
def test_info_marks_the_tokens_that_were_read(tmp_path, llama, record, choice, options, expected):
    assert capture_example(tmp_path / "s", llama, record, choice, **options) == expected


def test_info_marks_the_continuation_for_generated(tmp_path, llama):
    example = capture_example(tmp_path / "s", llama, {"text": "Once"}, "generated", generate=5)
    assert example == f"Once⟦{basinscope.open(tmp_path / 's').continuations()[0]}⟧"


@given(
    st.text("ab é東\n", max_size=8),
    st.text("cd ü京😀", min_size=1, max_size=6).filter(str.strip),
    st.text("ab ß", max_size=8),
    st.booleans(),
)
def test_span_tokens_decode_to_the_value(llama, before, value, after, chat):
    table = pd.DataFrame({"id": ["0"], "text": [before + value + after], "x": [value]})
    tokens, _ = TokenTableBuilder(llama, PromptFormat(chat), None, ["span:x"]).build(table, {})
    positions = tokens.get_range("span:x", 0)
    assert llama.tokenizer.decode(tokens.get_ids(0)[positions.start : positions.stop]) == value.strip()
    assert tokens.text[0][slice(*tokens.get_character_range(positions, 0))] == value.strip()


@pytest.mark.parametrize(
    ("record", "choice", "options", "message"),
    [
        ({"text": "a cat", "x": "Cat"}, "span:x", {}, r"Prompt '0' does not contain its 'x' \('Cat'\)"),
        ({"text": "a cat", "x": "user"}, "span:x", {"chat": True}, "does not contain its 'x'"),
        ({"text": "cat or cat", "x": "cat"}, "span-end:x", {}, r"contains its 'x' \('cat'\) 2 times"),
        ({"text": "aaa", "x": "aa"}, "span:x", {}, "2 times"),
        ({"text": "A or B", "x": "A"}, "span:x", {"chat": True, "prefill": "{x}"}, "2 times"),
        ({"text": "a cat", "x": " "}, "span:x", {}, "has no value in column 'x'"),
        ({"text": "a cat"}, "span:x", {}, "There is no column 'x'"),
        ({"text": "a cat"}, "span:", {}, "Unknown `tokens` 'span:'"),
        ({"text": "a" * CONTEXT + " cat", "x": "cat"}, "span:x", {"truncate": True}, "to `truncate`"),
        ({"messages": CONVERSATION[:3]}, "response", {"chat": True}, "Prompt '0' has no answer"),
        (
            {"messages": [CONVERSATION[0], {"role": "assistant", "content": " "}]},
            "response",
            {"chat": True},
            "no answer",
        ),
        ({"text": "a cat"}, "response", {"chat": True}, "has no answer"),
        ({"text": "a cat"}, "response", {}, "`tokens` response needs `chat`"),
        ({"text": "a cat"}, "generated", {}, "Add `generate`"),
        ({"text": "q", "x": ""}, "last", {"chat": True, "prefill": "{x}"}, "column 'x', which `prefill` names"),
    ],
)
def test_invalid_token_choice_fails_before_the_weights_load(tmp_path, checkpoint, record, choice, options, message):
    model = basinscope.load_model(checkpoint("llama"))
    with pytest.raises(InputError, match=message):
        capture_example(tmp_path / "s", model, record, choice, **options)
    assert "engine" not in vars(model)
    assert not (tmp_path / "s").exists()


def test_truncation_keeps_the_positions_of_the_remaining_text(tmp_path, llama):
    record = {"text": "a cat " + "z" * CONTEXT, "x": "cat", "answer": "Yes"}
    options = {"chat": True, "prefill": "{answer}", "truncate": True, "tokens": ["response", "span:x"]}
    basinscope.capture_prompts(pd.DataFrame([record]), llama, tmp_path / "s", layer=0, **options)
    tokens = open_store(tmp_path / "s").tokens
    texts = {
        choice: llama.tokenizer.decode(tokens.get_ids(0)[slice(*bounds[0])]) for choice, bounds in tokens.ranges.items()
    }
    assert (texts, tokens.lengths[0]) == ({"response": "Yes", "span:x": "cat"}, CONTEXT)


def test_response_is_located_in_a_template_that_rewrites_reasoning(tmp_path):
    template = (
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}<think></think>{% endif %}"
        "{{ m.content.split('</think>')[-1] | trim }}</s>{% endfor %}"
    )
    model = basinscope.load_model(save_checkpoint("llama", tmp_path / "model", chat_template=template))
    record = {"messages": [CONVERSATION[0], {"role": "assistant", "content": "<think>Hm</think> Rome"}], "x": "Hm"}
    example = capture_example(tmp_path / "s", model, record, "response", chat=True)
    assert example == "[user]Name a city.</s>[assistant]<think></think>⟦Rome⟧"
    with pytest.raises(InputError, match="in text that the chat template changes"):
        capture_example(tmp_path / "t", model, record, "span:x", chat=True)


def test_append_locates_the_response_in_stored_conversations(tmp_path, llama):
    for name, messages in ("a", CONVERSATION), ("b", CONVERSATION[:2]):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"id": name, "messages": messages}))
    basinscope.capture_prompts(tmp_path / "a.jsonl", llama, tmp_path / "s", chat=True, layer=0)
    basinscope.capture_prompts(tmp_path / "b.jsonl", llama, tmp_path / "s", chat=True, tokens="response", append=True)
    marked_texts = open_store(tmp_path / "s").read_marked_texts("response", [0, 1])
    assert [text[start:stop] for text, start, stop in marked_texts] == ["Rome, again", "Rome"]


def test_append_refuses_a_new_token_choice_if_stored_prompts_render_differently(tmp_path, llama):
    basinscope.capture_prompts(pd.DataFrame([{"id": "a", "messages": CONVERSATION}]), llama, tmp_path / "s", chat=True)
    with pytest.raises(InputError, match="Stored prompt 'a' gets other tokens"):
        table = pd.DataFrame({"id": ["b"], "text": ["Hello"]})
        basinscope.capture_prompts(table, llama, tmp_path / "s", chat=True, tokens="span:text", append=True)


def test_span_reads_the_first_token_only_if_it_has_no_other(tmp_path):
    model = save_checkpoint("gpt2", tmp_path / "model", post_template="$A")
    table = pd.DataFrame({"text": ["Rome is", "In Rome", "R is"], "x": ["Rome", "Rome", "R"]})
    (note,) = basinscope.capture_prompts(table, model, tmp_path / "s", tokens="span:x", layer=0).summary["notes"]
    assert open_store(tmp_path / "s").tokens.ranges["span:x"].tolist() == [[1, 4], [3, 7], [0, 1]]
    assert note.startswith("--tokens span:x reads the first token of 1 prompt(s)")


def test_repeated_spans_are_counted_and_an_occurrence_can_be_chosen(tmp_path, llama):
    table = pd.DataFrame({"text": ["in Peru", "Chad in Chad", "Mali, Mali"], "Land": ["Peru", "Chad", "Mali"]})
    with pytest.raises(InputError, match=r"span:Land:last\. In all, 2 prompt\(s\) repeat their span \(ids '1', '2'\)"):
        basinscope.capture_prompts(table, llama, tmp_path / "s", tokens="span:land")
    basinscope.capture_prompts(table, llama, tmp_path / "s", tokens=["span:land:first", "span-end:land:last"], layer=0)
    basinscope.pack(tmp_path / "s", tmp_path / "s.zip")
    ranges = {choice: bounds.tolist() for choice, bounds in open_store(tmp_path / "s.zip").tokens.ranges.items()}
    assert ranges == {"span:Land:first": [[4, 8], [1, 5], [1, 5]], "span-end:Land:last": [[7, 8], [12, 13], [10, 11]]}


def test_span_columns_get_distinct_portable_directory_names():
    columns = ["x", "X", "end-x", "../x", "a/b", "é", "a:b", "x" * 300]
    names = [get_choice_group_name(f"{kind}:{column}") for kind in ("span", "span-end") for column in columns]
    assert len({name.casefold() for name in names}) == len(names)
    assert all(len(name) < 100 and set(name) <= set("abcdefghijklmnopqrstuvwxyz0123456789.-_") for name in names)


@pytest.mark.slow
def test_spans_cover_whole_subword_tokens_of_a_real_tokenizer():
    from basinscope.model.metadata import ModelMetadata

    model = ModelMetadata("HuggingFaceTB/SmolLM2-135M-Instruct", None, "cpu", "auto")
    # The template's default system message has "Hugging Face" too.
    table = pd.DataFrame({"id": ["0"], "text": ["Who founded Hugging Face?"], "x": ["Hugging Face"], "a": ["Clément"]})
    builder = TokenTableBuilder(
        model, PromptFormat(True, prefill="{a} did"), None, ["span:x", "span-end:x", "response"]
    )
    tokens, _ = builder.build(table, {})
    texts = np.array(tokens.get_token_texts(0))
    actual = {choice: "".join(texts[slice(*bounds[0])]) for choice, bounds in tokens.ranges.items()}
    assert actual == {"span:x": " Hugging Face", "span-end:x": " Face", "response": "Clément did"}
    assert "".join(texts[: tokens.ranges["span:x"][0, 0]]).endswith("Who founded")
