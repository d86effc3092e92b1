"""Injections locate a token name at the positions that `capture --tokens` reads."""

import json

import pandas as pd
import pytest

import basinscope
from basinscope import InputError
from basinscope.injection.session import InjectionSession
from basinscope.injection.steering.positions import SteeredPositions
from basinscope.injection.steering.prompts import SteeringPrompts
from basinscope.injection.token_positions import TokenLocator
from basinscope.store.opening import open_store


def format_conversation(question, answer):
    return json.dumps([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])


TEXTS = pd.DataFrame({"id": ["a", "b"], "text": ["my cat sat", "an old dog ran"], "noun": ["cat", "old dog"]})
CONVERSATIONS = TEXTS.drop(columns="text").assign(
    rejected=[format_conversation("a cat", "no"), format_conversation("my old dog", "no")],
    messages=[format_conversation("my cat?", "yes"), format_conversation("who?", "the old dog")],
)


@pytest.mark.parametrize(
    ("table", "options", "choices"),
    [
        (TEXTS, {}, ["span:noun", "span-end:noun", "last", "-3"]),
        (TEXTS, {"template": "Q: {text}!"}, ["span:text", "span:noun"]),
        (TEXTS, {"chat": True, "system": "a {noun}", "prefill": "{id}:"}, ["span:noun", "last-user", "response"]),
        (CONVERSATIONS, {"chat": True}, ["span:noun", "span-end:noun", "last-user", "response"]),
    ],
)
def test_stored_prompts_have_the_positions_of_a_capture(tmp_path, llama, table, options, choices):
    for name, tokens in ("expected", choices), ("actual", "last"):
        basinscope.capture_prompts(table, llama, tmp_path / name, layer=0, tokens=tokens, **options)
    session, expected = InjectionSession(tmp_path / "actual", llama), open_store(tmp_path / "expected").tokens
    for choice in choices:
        actual = TokenLocator(session, choice, "--at").locate_stored([1, 0])
        assert actual == [expected.get_range(choice, row) for row in (1, 0)]


def test_new_prompts_and_errors_that_name_the_option(tmp_path, llama):
    basinscope.capture_prompts(TEXTS, llama, tmp_path / "run.zarr", layer=0, tokens="last")
    session = InjectionSession(tmp_path / "run.zarr", llama)

    def locate(choice, text):
        table = pd.DataFrame({"id": ["new"], "noun": ["ox"]})
        return TokenLocator(session, choice, "--at").locate_new(table, [text], [session.formatter.shared_format])

    assert locate("span:NOUN", "an ox ran") == [range(4, 6)]  # BOS, and then one token for each character
    assert locate("span-end:noun:last", "ox ox") == [range(5, 6)]
    for choice, text, message in (
        ("span:noun", "ox ox", "`at` span:noun:first"),
        ("span:noun", "a cat", "does not contain its 'noun'"),
        ("span:verb", "an ox", "verb"),
        ("-9", "ox", "none for `at` -9"),
        ("last-user", "ox", "`at` last-user needs"),
    ):
        with pytest.raises(InputError, match=message):
            locate(choice, text)
    with pytest.raises(InputError, match="`at` last-user needs"):
        TokenLocator(session, "last-user", "--at").locate_stored([0])


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (TEXTS, {"template": "Q: {text}!"}),
        (TEXTS, {"template": "{id}: {text}!"}),
        (TEXTS.assign(question="Q: " + TEXTS["text"] + "!"), {"text_column": "question"}),
        (CONVERSATIONS.assign(text=["cat", "old dog"]), {"chat": True}),
    ],
)
def test_span_of_text_is_the_prompt_files_column(tmp_path, llama, table, options):
    basinscope.capture_prompts(table, llama, tmp_path / "run.zarr", layer=0, tokens="span:text", **options)
    session = InjectionSession(tmp_path / "run.zarr", llama)
    expected = [session.store.tokens.get_range("span:text", row) for row in range(2)]
    for prompt_file in table, None:
        prompts = SteeringPrompts(
            session, None, prompt_file, options.get("text_column"), None, False, default_to_store=True
        )
        assert SteeredPositions(prompts, "span:text").ranges == expected
