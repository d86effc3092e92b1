"""`capture --where`, `--sample`, `--each-turn` and `--bos`."""

import json

import numpy as np
import pandas as pd
import pytest

import basinscope
from basinscope import InputError
from basinscope.injection.session import InjectionSession
from tests.support.reference_model import ReferenceModel, compute_relative_error
from tests.support.tiny_models import BOS, save_checkpoint

ROLES = ("user", "assistant")
CONVERSATIONS = [
    [{"role": "system", "content": "Be brief."}, *({"role": ROLES[n % 2], "content": f"a{n}"} for n in range(5))],
    [{"role": ROLES[n % 2], "content": f"b{n}"} for n in range(4)],
    [{"role": "user", "content": "c0"}],
]


def capture(prompts, model, out, **options):
    return basinscope.capture_prompts(prompts, model, out, **{"layer": 1, "tokens": "last"} | options).summary


def test_a_filtered_sample_is_seeded_and_resumes(tmp_path, prompts, llama, store, cli):
    prompts.to_csv(path := tmp_path / "prompts.csv", index=False)
    command = "capture", path, "--model", llama.name, "--where", "group!=b", "--sample", 5, "--json"
    planned = cli(*command, "--dry-run").json["summary"]
    assert planned["prompts"] == 5 and "Selected 5 of 12 prompts." in planned["notes"]
    assert cli(*command, "--out", tmp_path / "s", "--layer", 1, "--tokens", "last").code == 0
    assert capture(prompts, llama, tmp_path / "s", where="group!=b", sample=5)["prompts_run"] == 0
    subset = basinscope.open(tmp_path / "s")
    rows = pd.Index(prompts["id"]).get_indexer(subset.prompts["id"])
    assert sorted(rows) == list(rows) and set(subset.prompts["group"]) <= {"a", "c"}
    assert compute_relative_error(subset.vectors(1), basinscope.open(store).vectors(1)[rows]) < 1e-5
    with pytest.raises(InputError, match="other prompt id"):
        capture(prompts, llama, tmp_path / "s", where="group!=b", sample=5, seed=1)


@pytest.mark.parametrize("has_ids", [True, False])
def test_appending_subsets_of_one_file_stores_each_prompt_once(tmp_path, prompts, llama, has_ids):
    table = prompts if has_ids else prompts.drop(columns="id")
    assert capture(table, llama, tmp_path / "s", where="group=c", sample=2)["prompts"] == 2
    for options, count in ({"where": "group=c", "sample": 3}, 3), ({"where": "group=a"}, 7), ({}, 12), ({}, 12):
        assert capture(table, llama, tmp_path / "s", append=True, **options)["prompts"] == count
    texts = basinscope.open(tmp_path / "s").prompts.set_index("id")["text"]
    assert texts[prompts["id"] if has_ids else list(map(str, range(12)))].tolist() == prompts["text"].tolist()


def test_another_file_without_ids_is_appended_to_a_subset(tmp_path, prompts, llama):
    capture(prompts[["text", "group"]], llama, tmp_path / "s", where="group=b")
    for _ in range(2):
        capture(pd.DataFrame({"text": list("uvwxyz")}), llama, tmp_path / "s", append=True)
    table = basinscope.open(tmp_path / "s").prompts
    assert table["id"].tolist() == list(map(str, range(4, 14))) and table["text"][4:].tolist() == list("uvwxyz")


@pytest.mark.parametrize("column", ["messages", "conversation", "text"])
def test_each_turn_equals_a_capture_of_the_truncated_conversations(tmp_path, llama, column):
    table = pd.DataFrame({column: CONVERSATIONS, "Turn": ["3", "2", "1"]})
    capture(table, llama, tmp_path / "s", chat=True, each_turn=True, where="turn<3")
    options = {"chat": True, "each_turn": True, "append": True, "tokens": ["last", "last-user"]}
    assert capture(table, llama, tmp_path / "s", **options)["prompts"] == 6
    truncated = [CONVERSATIONS[row][:stop] for row, stop in ((0, 2), (0, 4), (1, 1), (1, 3), (2, 1), (0, 6))]
    capture(pd.DataFrame({"messages": truncated}), llama, tmp_path / "expected", chat=True)
    actual, expected = (basinscope.open(tmp_path / name) for name in ("s", "expected"))
    assert actual.prompts[["id", "conversation", "turn", "text", "source_Turn"]].agg(" ".join, axis=1).tolist() == [
        *("0-1 0 1 a0 3", "0-2 0 2 a2 3", "1-1 1 1 b0 2", "1-2 1 2 b2 2", "2-1 2 1 c0 1", "0-3 0 3 a4 3")
    ]
    assert list(map(json.loads, actual.prompts[column if column == "messages" else f"source_{column}"])) == truncated
    assert list(map(actual.token_ids, range(6))) == list(map(expected.token_ids, range(6)))
    assert compute_relative_error(actual.vectors(1), expected.vectors(1)) < 1e-5


def test_a_sample_of_turns_keeps_whole_conversations(llama):
    options = {"chat": True, "each_turn": True, "sample": 1, "dry_run": True}
    table = pd.DataFrame({"messages": CONVERSATIONS})
    assert {capture(table, llama, None, seed=seed, **options)["prompts"] for seed in range(12)} == {1, 2, 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"each_turn": True}, "Add `chat`"),
        ({"each_turn": True, "chat": True}, "the prompts have none"),
        ({"sample": 0}, "`sample`"),
        ({"sample": 1, "seed": -1}, "`seed`"),
        ({"where": "group=z"}, "No prompt has group='z'"),
    ],
)
def test_an_invalid_selection_writes_nothing(tmp_path, prompts, llama, options, message):
    with pytest.raises(InputError, match=message):
        capture(prompts, llama, tmp_path / "s", **options)
    assert not (tmp_path / "s").exists()


def test_bos_is_added_once_to_stored_and_injected_prompts(tmp_path):
    directory = save_checkpoint("gpt2", tmp_path / "model", post_template="$A")
    model, table = basinscope.load_model(directory), pd.DataFrame({"text": ["abc", "<s>abc", "xy"]})
    assert capture(table, directory, None, bos=True, dry_run=True)["tokens"] == 11
    capture(table, model, tmp_path / "s", bos=True)
    store = basinscope.open(tmp_path / "s")
    token_ids = [BOS, *model.tokenizer("abc")["input_ids"]]
    assert store.token_ids(0) == store.token_ids(1) == token_ids
    expected = ReferenceModel(directory).compute_states(token_ids)[1][-1]
    np.testing.assert_allclose(store.vectors(1)[0], expected, atol=1e-4)
    session = InjectionSession(store, model)
    assert session.encode(["abc"]) == session.encode(["abc"], raw=True) == [token_ids]
    with pytest.raises(InputError, match=r"`bos` \(True, not False\)"):
        capture(table, model, tmp_path / "s", append=True)
    capture(table, model, tmp_path / "plain")
    with pytest.raises(InputError, match="differ in option bos"):
        basinscope.merge([tmp_path / "s", tmp_path / "plain"], tmp_path / "merged")


def test_bos_changes_nothing_where_the_tokenizer_adds_it(store, prompts, llama):
    assert capture(prompts, llama, store, layer="1,2", bos=True)["prompts_run"] == 0


def test_the_note_on_trailing_spaces_counts_only_selected_prompts(llama):
    table = pd.DataFrame({"text": ["a ", "b ", "c ", "d"], "group": list("xxyz")})
    for group, expected in ("y", ["The text of 1 prompt(s)"]), ("z", []):
        notes = capture(table, llama, None, where=f"group={group}", dry_run=True)["notes"]
        assert [note[:23] for note in notes if "ends in a space" in note] == expected
