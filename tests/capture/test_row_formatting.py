"""How a row becomes a prompt: fields, nested values, conversations, chat columns and older stores' rendering."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import basinscope
from basinscope import InputError
from basinscope.capture import residuals
from basinscope.injection.session import InjectionSession
from basinscope.injection.steering.prompts import SteeringPrompts
from basinscope.prompts.fields import FieldTemplate, escape_fields
from basinscope.prompts.table import read_prompts
from basinscope.store.opening import open_store
from basinscope.studies.basins.context import BasinStudy
from tests.support.stores import capture_with_direction
from tests.support.tiny_models import CHAT_TEMPLATE, WIDTH

ROW = {"text": "q", "x": "{id}", "Best Answer": "B", "fact": {"city": {"name": "Bern"}}, "choices": ["a", "b", "c"]}
USER, ANSWER = {"role": "user", "content": "Pick one."}, {"role": "assistant", "content": "Tea."}
SYSTEM = {"role": "system", "content": "Be calm."}


@pytest.fixture
def render(tmp_path, llama):
    """A function that captures rows, and returns their rendered texts."""

    def capture_rows(rows, **options):
        rows = pd.DataFrame(rows) if isinstance(rows, list) else rows
        basinscope.capture_prompts(rows, llama, tmp_path / "s", **{"layer": 0, "tokens": "last", **options})
        return open_store(tmp_path / "s").tokens.text.tolist()

    return capture_rows


@pytest.fixture
def set_template(llama, monkeypatch):
    return lambda template: monkeypatch.setattr(llama.tokenizer, "chat_template", template)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{X}, { best answer }", "{id}, B"),
        ("{fact.city.name} {fact[city]['name']} {choices[0]}{choices[-1]}", "Bern Bern ac"),
        ("{choices}", "a, b, c"),
        ('{"a": {"b": {choices[1]}}} {} {1 + 2}', '{"a": {"b": b}} {} {1 + 2}'),
        (r'{{name}} \boxed{{{choices[1]}}} {{"a": {choices[1]}}}', r'{name} \boxed{b} {"a": b}'),
        (r"{choices[0]}\n\nA: 1 \neq 2{\n}so \\nb", "a\n\nA: 1 \\neq 2\nso \\nb"),
    ],
)
def test_three_options_share_one_syntax(render, text, expected):
    (rendered,) = render([ROW], chat=True, template=text, system=text, prefill=text)
    assert rendered == f"<s>[system]{expected}</s>[user]{expected}</s>[assistant]{expected}"


@pytest.mark.parametrize("option", ["template", "system", "prefill"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{x} {anwser}", r"no column 'anwser'.*write \{\{anwser\}\}"),
        ("{fact.town}", "no 'town'.*only 'city'"),
        ("{choices[3]}", "no '3'"),
        ("{fact}", r"as in \{fact.city\}"),
        ("{x:>4}", "takes no format"),
        (r"{x}\nanswer", r"write \{\\n\}answer"),
    ],
)
def test_invalid_field_is_refused(render, option, text, message):
    with pytest.raises(InputError, match=message):
        render([ROW], chat=True, **{option: text})


@given(st.lists(st.sampled_from(["{x}", "{{", "}}", "a", " ", '"', ":"])))
def test_template_equals_str_format(pieces):
    template = "".join(["{x}", *pieces])
    table = read_prompts(pd.DataFrame({"x": ["{y}"]}), template=template).table
    assert table["text"][0] == template.format(x="{y}")


@given(st.lists(st.sampled_from(["{", "}", "x", "\\", "n", "\n"])).map("".join))
def test_escaped_text_renders_as_itself(text):
    assert FieldTemplate.parse("--system", escape_fields(text), ["x"]).fill({}, "") == text


def test_study_formats_a_table_without_the_stores_columns(render, tmp_path):
    options = {"chat": True, "system": "As {x}", "prefill": "It {{is}} {x}"}
    render([ROW], **options)
    study = SimpleNamespace(store=open_store(tmp_path / "s"), formatting_options=options)
    adapted = BasinStudy._adapt_formatting(study, table := pd.DataFrame({"text": ["b"]}))
    assert render(table, overwrite=True, **adapted) == ["<s>[user]b</s>[assistant]It {is}"]


def test_template_path_is_a_column_for_spans(render, tmp_path):
    render([ROW], template="In {fact.city.name} now", tokens="span:fact.city.name")
    assert basinscope.info(tmp_path / "s").summary["example_span:fact.city.name"] == "In ⟦Bern⟧ now"


def test_text_that_looks_like_a_list_is_not_joined(render):
    assert render([{"x": '["a", "b"]'}], template="f({x}) {x[1]}") == ['f(["a", "b"]) b']


def test_info_distinguishes_a_backslash_from_a_line_break(render, cli, tmp_path):
    render([ROW], template=r"{text}\nA \neq")
    assert r"q\nA \\ne" in cli("info", tmp_path / "s").out


def test_messages_in_arrows_json_type_or_in_text_are_decoded(tmp_path):
    messages = [SYSTEM, {**USER, "name": "guest"}]
    cells = pa.array(map(json.dumps, messages), pa.json_())
    nested = pa.StructArray.from_arrays([cells[:1]], ["inner"])
    table = pa.table({"messages": pa.ListArray.from_arrays([0, 2], cells), "outer": nested})
    pyarrow.parquet.write_table(table, tmp_path / "p.parquet")
    frames = pd.DataFrame({"messages": [cells.to_pylist()]}), pd.DataFrame({"prompt": [json.dumps(messages)]})
    for source in tmp_path / "p.parquet", *frames:
        assert read_prompts(source, chat=True).chats == {0: messages}
    assert json.loads(read_prompts(tmp_path / "p.parquet", chat=True).table["outer"][0]) == {"inner": SYSTEM}


def test_dataset_with_mixed_message_keys_equals_its_file(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = [{"messages": [SYSTEM, {**USER, "name": "guest"}]}, {"messages": [USER]}]
    (path := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path))
    assert read_prompts(dataset, chat=True).chats == read_prompts(path, chat=True).chats


@pytest.mark.parametrize("chosen", [[ANSWER], [USER, ANSWER], ANSWER, json.dumps([ANSWER])])
def test_prefill_of_messages_is_the_answers_text(render, chosen):
    texts = render([{"prompt": [USER], "chosen": chosen}], chat=True, prefill="{chosen}")
    assert texts == ["<s>[user]Pick one.</s>[assistant]Tea."]


def test_roles_are_normalized_and_need_no_user(render):
    rows = [{"messages": [{**SYSTEM, "role": " System "}, {**ANSWER, "role": "model"}]}]
    assert render(rows, chat=True) == ["<s>[system]Be calm.</s>[assistant]Tea."]


def test_system_column_applies_to_capture_append_and_injection(render, tmp_path, llama):
    rows = [{"system": system, "text": "Hi"} for system in ("Be kind.", "", "Be rude.")]
    expected = [f"<s>{start}[user]Hi</s>[assistant]" for start in ("[system]Be kind.</s>", "", "[system]Be rude.</s>")]
    assert render(rows[:2], chat=True) == expected[:2]
    assert render(rows[2:], chat=True, append=True, tokens="span:text") == expected
    options = {"model": llama, "alphas": 1, "layer": 0, "target": "x", "kl": False}
    stored, first, last = (
        basinscope.inject_sweep(tmp_path / "s", np.ones(WIDTH), **source, **options).rows["baseline"].tolist()
        for source in ({"where": "text=Hi"}, *({"prompt_file": pd.DataFrame([row])} for row in rows[::2]))
    )
    assert first + last == pytest.approx(stored[::2], rel=1e-4) and first != pytest.approx(last, rel=1e-2)


def test_tools_column_reaches_the_template(render, set_template):
    set_template("{{ tools | tojson }}" + CHAT_TEMPLATE)
    texts = render([{"text": "a", "tools": [{"name": "f"}]}, {"text": "b"}], chat=True)
    assert texts == ['[{"name": "f"}]<s>[user]a</s>[assistant]', "null<s>[user]b</s>[assistant]"]


def test_template_that_needs_content_parts_gets_them(render, set_template):
    set_template(
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'system' %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}{% endfor %}"
    )
    texts = render([{"messages": [SYSTEM, USER, ANSWER]}], chat=True, tokens=["last-user", "response"])
    assert texts == ["[system]Be calm.[user]Pick one.[assistant]Tea."]


@pytest.mark.parametrize(
    ("condition", "value"),
    [*(("think is defined and think is false", value) for value in (0, "no", "flase")), ("not think", "off")],
)
def test_chat_option_that_would_leave_thinking_on_is_refused(render, set_template, condition, value):
    set_template(CHAT_TEMPLATE + "{% if " + condition + " %}(off){% endif %}")
    with pytest.raises(InputError, match=r"as true\. Pass think=true or think=false"):
        render([ROW], chat=True, chat_options={"think": value})
    assert render([ROW], chat=True, chat_options={"think": False})[0].endswith("(off)")


def test_chat_options_that_the_template_reads_as_meant_are_accepted(render, set_template):
    set_template(CHAT_TEMPLATE + "{{ effort }}")
    assert render([ROW], chat=True, chat_options={"thinking": 1, "effort": "none"})[0].endswith("(hm)none")


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ({"note": "n", "questions": ["a", "b"]}, {}),
        ({"note": "n", "steps": [{"k": 1}], "questions": ["a", "b"]}, {"text_column": "questions"}),
        ({"summary": {}, "rows": [{"text": "a"}, {"text": "b"}]}, {}),
    ],
)
def test_list_of_prompts_is_found_beside_other_keys(tmp_path, content, options):
    (tmp_path / "p.json").write_text(json.dumps(content))
    assert read_prompts(tmp_path / "p.json", **options).table["text"].tolist() == ["a", "b"]


def test_injection_applies_the_template_to_a_file_that_has_its_columns(render, tmp_path, llama):
    render([{"city": "Rome"}], template="In {city}")
    session = InjectionSession(tmp_path / "s", llama)
    for column, expected in ("city", "In Bern"), ("text", "Bern"):
        assert SteeringPrompts(session, None, pd.DataFrame({column: ["Bern"]}), None, None, False).texts == [expected]


def test_new_prompts_get_the_prefill_up_to_its_first_field(render, tmp_path, llama):
    render([ROW], chat=True, system="As {x}", prefill="It {{is}} {x}.")
    (token_ids,) = InjectionSession(tmp_path / "s", llama).encode(["b"])
    assert llama.tokenizer.decode(token_ids) == "<s>[user]b</s>[assistant]It {is}"


def test_rows_of_inject_generate_are_captured(render, tmp_path, llama, prompts):
    store = capture_with_direction(tmp_path / "source", prompts, llama, layer=1)
    result = basinscope.inject_generate(store, "x", direction="ab", alpha=1, max_new_tokens=1, model=llama)
    result.rows["text"] = ["- one", " two"]
    result.to_csv(path := tmp_path / "rows.csv")
    assert render(path) == ["x- one", "x two"]
    table = open_store(tmp_path / "s").prompts
    assert table[["id", "source_id"]].to_numpy().tolist() == [["0-0", "0"], ["0-1", "0"]]
    assert render(path, text_column="text", overwrite=True) == ["- one", " two"]
    assert render(path, chat=True, tokens="response", overwrite=True)[0] == "<s>[user]x</s>[assistant]- one"


def test_store_of_release_0_3_keeps_its_rendering_until_it_is_overwritten(render, tmp_path, llama, monkeypatch):
    options = {"chat": True, "template": r"{text}\nA {choices}", "system": "{x}", "prefill": "{{x}} {choices}"}
    legacy = r'<s>[system]{x}</s>[user]q\nA a</s>[assistant]{{id}} ["a", "b", "c"]'
    with monkeypatch.context() as patch:
        patch.setattr(residuals, "__version__", "0.3.0")
        patch.setattr(residuals, "_has_legacy_store", lambda _: True)
        render([ROW], **options)
    assert render([ROW], **options) == [legacy]
    assert render([{**ROW, "id": "new"}], append=True, **options) == [legacy] * 2
    (token_ids,) = InjectionSession(tmp_path / "s", llama).encode(["b"])
    assert llama.tokenizer.decode(token_ids) == "<s>[system]{x}</s>[user]b</s>[assistant]{"
    basinscope.capture_prompts(pd.DataFrame([ROW]), llama, tmp_path / "new", layer=0, tokens="last", **options)
    with pytest.raises(InputError, match="rendering"):
        basinscope.merge([tmp_path / "s", tmp_path / "new"], tmp_path / "merged")
    current = "<s>[system]{id}</s>[user]q\nA a, b, c</s>[assistant]{x} a, b, c"
    assert render([ROW], overwrite=True, **options) == [current]
