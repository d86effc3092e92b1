"""From prompts to tokens: chat templates, the template's clock and special tokens, against plain transformers."""

import json
import shutil
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import basinscope
from basinscope import InputError
from basinscope.capture import planning
from basinscope.injection.session import InjectionSession
from basinscope.model import formatting
from basinscope.model.chat_template import ChatRenderer
from basinscope.model.metadata import ModelMetadata
from basinscope.store.opening import open_store
from basinscope.store.schema.layout import StoreLayout
from basinscope.tokenization import table_builder
from tests.support.hooks import create_feature_edit
from tests.support.reference_model import ReferenceModel
from tests.support.stores import capture_with_direction
from tests.support.tiny_models import BOS, CHAT_TEMPLATE, END, create_byte_tokenizer, save_checkpoint
from tests.support.tiny_saes import save_sae

FULL_TEMPLATE = """{{ bos_token }}
{% set state = namespace(count=0) %}
{% if tools is not none %}{{ tools | tojson(indent=1) }}{% endif %}
{% for message in messages %}
  {% if loop.index > 50 %}{% break %}{% endif %}
  {% set state.count = state.count + 1 %}
  <{{ message.role }} {{ state.count }} {{ message.name is defined }} {{ message.reasoning_content }}>
  {% if message.role == 'assistant' %}
    {% generation %}{{ message.content }}{{ eos_token }}{% endgeneration %}
  {% else %}{{ message.content | tojson }}{% endif %}
{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""
KNOWN_ROLES_TEMPLATE = CHAT_TEMPLATE.replace("in messages", "in messages if message.role in ['user', 'assistant']")
DATED_TEMPLATE = "{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE
REASONING_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}</s>"
    "{% endfor %}{% if add_generation_prompt %}[assistant]<think>\n{% endif %}"
)
ANSWERED = [{"role": "user", "content": "Red or blue?"}, {"role": "assistant", "content": "Blue"}]
TOKENIZER = create_byte_tokenizer()


@pytest.fixture
def create_model(tmp_path, llama):
    def create(**tokenizer_options):
        directory = shutil.copytree(llama.name, tmp_path / "model", dirs_exist_ok=True)
        create_byte_tokenizer(**tokenizer_options).save_pretrained(directory)
        return directory

    return create


@pytest.fixture
def set_clock(monkeypatch):
    def set_offset(days):
        class ShiftedDatetime(datetime):
            @classmethod
            def now(cls):
                return datetime(2026, 3, 11, 12) + timedelta(days=days)

        for module in planning, formatting:
            monkeypatch.setattr(module, "datetime", ShiftedDatetime)

    return set_offset


def capture_records(prompts, model, output_directory, **options):
    column = "text" if isinstance(prompts[0], str) else "messages"
    source = output_directory.with_suffix(".jsonl")
    source.write_text("\n".join(json.dumps({column: prompt}) for prompt in prompts))
    result = basinscope.capture_prompts(source, model, output_directory, layer=1, **options)
    return result.summary if options.get("dry_run") else basinscope.open(output_directory)


def capture_as_format_1(prompts, model, output_directory, **options):
    create_layout = StoreLayout.create

    def create_legacy_layout(*arguments, **fields):
        return create_layout(*arguments, **fields | {"chat_time": None, "window_hash": "sha256", "format": 1})

    options["tokens"] = "last"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StoreLayout, "create", create_legacy_layout)
        assert open_store(capture_records(prompts, model, output_directory, **options)).manifest.format == 1


message_strategy = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "assistant"]), "content": st.text("aé<&\"' \n", min_size=1)},
    optional={"name": st.none() | st.just("x"), "thinking": st.just("hm")},
)


@given(
    st.lists(message_strategy, max_size=4),
    st.sampled_from([FULL_TEMPLATE, CHAT_TEMPLATE, {"default": CHAT_TEMPLATE, "tool_use": FULL_TEMPLATE}]),
    st.sampled_from([{}, {"thinking": True}, {"tools": [{"z": "<é>", "a": 1}]}]),
)
def test_rendering_equals_apply_chat_template(later_messages, source, options):
    messages = [{"role": "user", "content": " Hi "}, *later_messages]
    is_answered = messages[-1]["role"] == "assistant"
    TOKENIZER.chat_template = source
    expected = TOKENIZER.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=not is_answered, continue_final_message=is_answered, **options
    )
    renderer = ChatRenderer(source, TOKENIZER.special_tokens_map, options, datetime.now())
    assert renderer.render_prompt("0", messages, None)[0] == expected


@pytest.mark.parametrize(
    "create_tokenizer", [basinscope.load_model, lambda name: ModelMetadata(name, None, "cpu", "auto")]
)
def test_ids_and_offsets_equal_those_of_transformers_despite_saved_padding_and_truncation(
    create_model, create_tokenizer
):
    directory, texts = create_model(), ["a", "Café ☃ 漢字 </s> end", " x\n\ny "]
    backend = Tokenizer.from_file(path := str(directory / "tokenizer.json"))
    backend.enable_truncation(3)
    backend.enable_padding(length=40)
    backend.save(path)
    encoded = formatting.encode_prompts(create_tokenizer(directory), texts, texts, formatting.PromptFormat())
    for text, prompt in zip(texts, encoded, strict=True):
        expected = TOKENIZER(text, return_offsets_mapping=True)
        assert prompt.ids == expected["input_ids"]
        assert prompt.ends.tolist() == [end for _, end in expected["offset_mapping"]]


@pytest.mark.parametrize("layout", ["jinja file", "named files", "named list", "processor file"])
def test_dry_run_and_capture_count_the_same_tokens(tmp_path, create_model, layout):
    named = {"default": FULL_TEMPLATE, "tool_use": CHAT_TEMPLATE}
    directory = create_model(chat_template=named if layout == "named files" else FULL_TEMPLATE)
    expected = AutoTokenizer.from_pretrained(directory).apply_chat_template(ANSWERED[:1], add_generation_prompt=True)
    if layout in ("named list", "processor file"):
        (directory / "chat_template.jinja").unlink()
    if layout == "named list":
        settings = json.loads((path := directory / "tokenizer_config.json").read_text())
        templates = [{"name": name, "template": template} for name, template in named.items()]
        path.write_text(json.dumps({**settings, "chat_template": templates}))
    if layout == "processor file":
        (directory / "chat_template.json").write_text(json.dumps({"chat_template": FULL_TEMPLATE}))
    assert capture_records([ANSWERED[:1]], directory, tmp_path / "s", chat=True).token_ids(0) == expected["input_ids"]
    summary = capture_records([ANSWERED[:1]], directory, tmp_path / "s", chat=True, dry_run=True)
    assert summary["tokens"] == len(expected["input_ids"])


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([{"role": "developer", "content": "Be calm"}, *ANSWERED[:1]], {}, "message 1 of prompt '0'.*developer"),
        ("Hi", {"system": "Be calm"}, "drop message 1.*system.*Be calm"),
        ("Hi", {"chat_options": {"enable_thinking": False}}, "enable_thinking would have no effect.*'thinking'"),
        ("Hi", {"chat_options": {"add_generation_prompt": False}}, "add_generation_prompt would have no effect"),
        (ANSWERED, {"prefill": "So"}, "ends with an assistant message"),
    ],
)
def test_input_that_the_template_would_drop_is_refused(tmp_path, create_model, prompt, options, message, dry_run):
    model = create_model(chat_template=KNOWN_ROLES_TEMPLATE)
    with pytest.raises(InputError, match=message):
        capture_records([prompt], model, tmp_path / "s", chat=True, dry_run=dry_run, **options)
    assert not (tmp_path / "s").exists()


def test_last_is_the_last_token_of_a_final_assistant_message(tmp_path, llama):
    summary = basinscope.info(
        capture_records([ANSWERED], llama, tmp_path / "s", chat=True, tokens=["last", "last-user"])
    ).summary
    assert summary["example_last"] == "<s>[user]Red or blue?</s>[assistant]Blu⟦e⟧"
    assert summary["example_last-user"] == "<s>[user]Red or blue⟦?⟧</s>[assistant]Blue"


@pytest.mark.parametrize(
    ("prefill", "expected"),
    [(" So", "<think></think> So"), ("<think>So", "<think>So"), ("Hm</think>So", "<think>\nHm</think>So")],
)
def test_a_prefill_starts_the_answer_unless_it_contains_reasoning(prefill, expected):
    text, _ = ChatRenderer(REASONING_TEMPLATE, {}, {}, datetime.now()).render_prompt("0", ANSWERED[:1], prefill)
    assert text == f"[user]Red or blue?</s>[assistant]{expected}"


@pytest.mark.slow
@pytest.mark.parametrize("first_capture", [capture_records, capture_as_format_1])
def test_repair_append_and_injection_use_the_first_captures_date(tmp_path, create_model, set_clock, first_capture):
    model = basinscope.load_model(create_model(chat_template=DATED_TEMPLATE))
    set_clock(days=0)
    first_capture(["a", "b"], model, tmp_path / "s", chat=True)
    set_clock(days=40)
    assert InjectionSession(tmp_path / "s", model=model).encode(["a"]) == [basinscope.open(tmp_path / "s").token_ids(0)]
    next((tmp_path / "s").glob("vectors/last/*/c.*")).unlink()
    assert capture_records(["a", "b"], model, tmp_path / "s", chat=True).vectors(1).shape[0] == 2
    appended = capture_records(["c"], model, tmp_path / "s", chat=True, append=True)
    assert open_store(appended).tokens.text[2] == "11 Mar 2026<s>[user]c</s>[assistant]"
    basinscope.pack(appended, tmp_path / "s.zip")
    assert basinscope.info(tmp_path / "s.zip").summary["chat_time"] == "2026-03-11T12:00:00"


def test_a_format_1_store_whose_time_cannot_be_inferred_is_refused(tmp_path, create_model, set_clock):
    model = basinscope.load_model(create_model(chat_template="{{ strftime_now('%H:%M') }}" + CHAT_TEMPLATE))
    set_clock(days=0)
    capture_as_format_1(["a"], model, tmp_path / "s", chat=True)
    set_clock(days=0.25)
    with pytest.raises(InputError, match="reads the clock"):
        capture_records(["c"], model, tmp_path / "s", chat=True, append=True)
    with pytest.raises(InputError, match="reads the clock"):
        InjectionSession(tmp_path / "s", model=model).encode(["a"])


def test_injection_refuses_another_chat_template(tmp_path, llama, create_model):
    store = capture_records(["a"], llama, tmp_path / "s", chat=True)
    with pytest.raises(InputError, match="not the one that the store was captured with"):
        InjectionSession(store, model=create_model(chat_template=FULL_TEMPLATE)).encode(["a"])


def test_injection_fills_the_stores_template_once(tmp_path, llama):
    session = InjectionSession(capture_records(["a"], llama, tmp_path / "s", template="Q: {text} {{A}}:"), model=llama)
    assert session.fill_template(["b", "Q: b {A}:"]) == (["Q: b {A}:"] * 2, [])
    basinscope.capture_prompts(pd.DataFrame({"city": ["Rome"]}), llama, tmp_path / "t", template="In {city}")
    texts, notes = InjectionSession(tmp_path / "t", model=llama).fill_template(["b"])
    assert texts == ["b"] and "as given" in notes[0]


@pytest.mark.parametrize("post_template", ["<s> $A", "<s> $A </s>"])
def test_a_prompt_has_one_bos_and_no_appended_eos(tmp_path, create_model, post_template):
    store = capture_records(["ab", "<s>ab", "ab</s>"], create_model(post_template=post_template), tmp_path / "s")
    expected = [BOS, *TOKENIZER.convert_tokens_to_ids(["a", "b"])]
    assert [store.token_ids(row) for row in range(3)] == [expected, expected, [*expected, END]]


@pytest.mark.parametrize(
    ("prompt", "post_template", "chat"), [("<s>ab", "<s> $A", False), ("ab", "$A </s>", False), (ANSWERED, "$A", True)]
)
def test_rows_tokenized_by_release_0_2_are_never_extended(tmp_path, create_model, prompt, post_template, chat):
    model = basinscope.load_model(create_model(post_template=post_template))
    text = model.tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True) if chat else prompt
    ((ids, ends),) = model.tokenize([text], add_special_tokens=not chat)
    with pytest.MonkeyPatch.context() as patch:
        ends = np.maximum.accumulate(ends)
        patch.setattr(table_builder, "encode_prompts", lambda *_: [formatting.EncodedPrompt(text, ids, ends, -1)])
        capture_as_format_1([prompt], model, tmp_path / "s", chat=chat)
    with pytest.raises(InputError, match="an earlier release stored a second BOS"):
        capture_records([ANSWERED[:1] if chat else "new"], model, tmp_path / "s", chat=chat, append=True)


def test_decoding_stops_at_an_end_token_that_only_the_tokenizer_names(tmp_path):
    directory = save_checkpoint("llama", tmp_path / "model")
    unstopped = open_store(capture_records(["ab"], directory, tmp_path / "unstopped", generate=6))
    decoded_ids = unstopped.read_rows(unstopped.manifest.generation_keys[0], None)[0].tolist()
    tokenizer = create_byte_tokenizer()
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(decoded_ids[2])
    tokenizer.save_pretrained(directory)
    stopped = capture_records(["ab"], directory, tmp_path / "stopped", generate=6)
    assert len(stopped.trajectories(1)[0]) == decoded_ids.index(decoded_ids[2]) + 1
    with pytest.raises(InputError, match="decoded past the tokenizer's end token"):
        capture_records(["new"], directory, tmp_path / "unstopped", append=True)


def test_ablation_never_edits_a_first_token_that_is_not_bos(tmp_path, create_model, prompts):
    model = basinscope.load_model(create_model(post_template="$A"))
    store, sae = capture_with_direction(tmp_path / "s", prompts, model), save_sae(tmp_path / "sae")
    options = {"direction": "ab", "layer": 3, "features": 0, "values": 9, "max_new_tokens": 0, "model": model}
    (score,) = basinscope.inject_ablate(store, tmp_path / "sae", "The cat", **options).rows["score"]
    states = ReferenceModel(model.name).run(model.tokenizer("The cat")["input_ids"], create_feature_edit(sae, [0], 9))[
        0
    ]
    assert score == pytest.approx(states[3][-1] @ store.direction("ab", 3), abs=2e-4)
