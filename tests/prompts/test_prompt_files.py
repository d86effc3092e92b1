"""Reading prompt files, including the variants that editors and spreadsheets save."""

import csv
import gzip
import json

import fsspec
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from basinscope import InputError
from basinscope.capture.append import find_rows_to_append
from basinscope.core import limits
from basinscope.prompts.table import read_prompts
from basinscope.store.opening import open_store

ROWS = [
    {"id": "007", "text": " a leading space", "group": "NA"},
    {"id": "1.10", "text": 'commas, a "quote"; and\na line break', "group": "x"},
    {"id": "null", "text": "NA", "group": "é"},
]


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, suffix=".csv", **options):
        path = tmp_path / f"prompts{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(path, **options)

    return write_and_read


def format_csv(separator=","):
    return pd.DataFrame(ROWS).to_csv(index=False, sep=separator)


@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        (".csv", lambda table, path: table.to_csv(path, index=False)),
        (".TSV", lambda table, path: table.to_csv(path, index=False, sep="\t")),
        (".json", lambda table, path: table.to_json(path, orient="records")),
        (".jsonl", lambda table, path: table.to_json(path, orient="records", lines=True)),
        (".json", lambda table, path: table.to_json(path)),
        (".json", lambda table, path: table.to_json(path, orient="split")),
        (".json", lambda table, path: table.set_index("id").to_json(path, orient="index")),
        (".json", lambda table, path: path.write_text(json.dumps(table.to_dict("list")))),
        (".json", lambda table, path: path.write_text(json.dumps([list(table), *table.to_numpy().tolist()]))),
        (".txt", lambda table, path: table.to_csv(path, index=False, sep="\t", lineterminator="\r\n")),
        (".csv.gz", lambda table, path: table.to_csv(path, index=False)),
        (".jsonl.GZ", lambda table, path: table.to_json(path, orient="records", lines=True, compression="gzip")),
        (".parquet", pd.DataFrame.to_parquet),
        (".xlsx", lambda table, path: table.to_excel(path, index=False)),
    ],
)
def test_each_format_preserves_values(tmp_path, suffix, write):
    write(pd.DataFrame(ROWS), tmp_path / f"p{suffix}")
    assert read_prompts(tmp_path / f"p{suffix}").table.to_dict("records") == ROWS


@pytest.mark.parametrize(
    "content",
    [
        format_csv(";"),
        format_csv("\t"),
        format_csv("|"),
        "\ufeff" + format_csv(),
        format_csv().replace("\n", "\r\n"),
        format_csv().replace("id,text,group", " ID, Text ,GROUP"),
        format_csv().replace("text", "Prompt"),
        "\n" + format_csv().replace("NA\n", "NA\n\n,,\n") + " \n",
        "My prompts, second try\n\n" + format_csv(),
        "Prompts;;\n;;\n" + format_csv(";"),
        "sep=;\n" + format_csv(";"),
    ],
)
def test_csv_variant_equals_canonical_csv(read_content, content):
    assert read_content(content).table.to_dict("records") == ROWS


@pytest.mark.slow
@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r")).filter(str.strip), min_size=1), st.data()
)
def test_any_text_round_trips_through_csv_and_json_lines(tmp_path_factory, texts, data):
    directory, rows = tmp_path_factory.mktemp("any"), [[str(n), text] for n, text in enumerate(texts)]
    with (directory / "p.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=data.draw(st.sampled_from(",;\t"))).writerows([["id", "text"], *rows])
    (directory / "p.jsonl").write_text(
        "\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in texts), "utf-8"
    )
    for name in "p.csv", "p.jsonl":
        assert read_prompts(directory / name).table.to_numpy().tolist() == rows


def test_text_file_has_one_prompt_per_line_and_counts_empty_rows(read_content):
    prompts = read_content('\ufefftext\r\n\r\n a, "b"\u2028c \r\n', ".txt")
    assert prompts.table.to_dict("list") == {"id": ["0", "1"], "text": ["text", ' a, "b"\u2028c ']}
    assert prompts.empty_rows == 1


def test_single_column_is_the_text_including_commas(read_content):
    assert read_content('sentence\nWell, hello\n"Yes, you"\n').table["text"].tolist() == ["Well, hello", "Yes, you"]


def test_space_after_every_separator_is_stripped(read_content):
    assert read_content('id, text\n1, a\n2, " b, c"\n').table["text"].tolist() == ["a", " b, c"]
    assert read_content('id, text, n\n1, a, 1\n2,"b,c\nd", 2\n3," e",\n').table["text"].tolist() == [
        "a",
        "b,c\nd",
        " e",
    ]
    assert read_content('id, text\n1,a\n2," b"\n').table["text"].tolist() == ["a", " b"]
    assert read_content("id,text\n1, a\n2, b\n").table["text"].tolist() == [" a", " b"]


def test_json_number_literals_are_preserved(read_content):
    assert read_content('[{"id": 1.10, "text": 7}]', ".json").table.to_numpy().tolist() == [["1.10", "7"]]


def test_workbook_with_title_extra_sheet_and_formatted_ids(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet()
    for row in ["Study 3"], [], ["ID", "Prompt"], [7, "hello"], [], [12, "there"]:
        sheet.append(row)
    sheet["A4"].number_format = "000"
    workbook.save(tmp_path / "p.xlsx")
    assert read_prompts(tmp_path / "p.xlsx").table.to_numpy().tolist() == [["007", "hello"], ["12", "there"]]


def test_file_name_is_the_default_group(tmp_path):
    (tmp_path / "joy.json").write_text('["a", "b"]')
    (tmp_path / "fear.csv").write_text("text,group\nc,dread\nd,\n")
    table = read_prompts([tmp_path / "joy.json", tmp_path / "fear.csv"]).table
    assert table.to_dict("list") == {"id": list("0123"), "text": list("abcd"), "group": ["joy", "joy", "dread", "fear"]}


def test_template_substitutes_columns_without_evaluation(read_content):
    table = read_content("Country,text\n{x.__class__},own\n", template="{{{country}}} {text}:").table
    assert table.iloc[0].to_dict() == {
        "id": "0",
        "text": "{{x.__class__}} own:",
        "Country": "{x.__class__}",
        "source_text": "own",
    }


def test_first_item_of_list_cell_is_used_with_a_note(read_content):
    prompts = read_content('{"turns": ["one", "two"], "n": 1}', ".jsonl", text_column="turns", chat=True)
    assert prompts.table["text"].tolist() == ["one"] and "first item" in prompts.notes[0]


@pytest.mark.parametrize(
    ("content", "suffix", "options", "message"),
    [
        ("", ".csv", {}, "holds no prompts"),
        ("id,text\n", ".csv", {}, "holds no prompts"),
        ('[\n"a"\n]', ".jsonl", {}, "in .json"),
        ("[]", ".json", {}, "holds no prompts"),
        ("q,a\n1,2\n", ".csv", {}, "'q', 'a'.*`text_column`"),
        ("text,prompt\n1,2\n", ".csv", {}, "`text_column`"),
        ("q,a\n1,2\n", ".csv", {"text_column": "b"}, "no column 'b'.*'q', 'a'"),
        ("q,a\n1,2\n", ".csv", {"template": "{b}"}, "no column 'b'"),
        ("id,text\n1,a\n1,b\n", ".csv", {}, "Duplicate ids: '1'"),
        ("id,text\n1,\n", ".csv", {}, "line 2 has no value in 'text'"),
        ("id,text\n1,a, b\n", ".csv", {}, "line 2 has more cells"),
        ('id,text\n1,"a\n2,b\n', ".csv", {}, "line 2 cannot be read"),
        ("Hello there\nAnother one\n", ".csv", {}, "may be a prompt or a title"),
        ("text\ncafé".encode("cp1252"), ".csv", {}, "line 2 is not UTF-8"),
        ("text\nhi".encode("utf-16"), ".csv", {}, "UTF-8"),
        ('{"text": "a"}\n{"text": ', ".jsonl", {}, "line 2 is not valid JSON"),
        ('["\\ud800"]', ".json", {}, "invalid Unicode"),
        pytest.param("[" * 100_000, ".json", {}, "nested too deeply", id="deep"),
        ('{"messages": [{"role": "user", "content": "a"}]}', ".jsonl", {}, "`chat`"),
        ('{"messages": [{"role": "user"}]}', ".jsonl", {"chat": True}, '"content"'),
        ("id, text\n1, a\n2,b\n", ".csv", {}, "in line 2, but not in line 3"),
        ('text\tg\n"To be\ta\nor\tb\nnot"\tc\n', ".tsv", {}, "line 2 opens a quote that closes on line 4"),
        ("id,text\n1,a\n", ".txt", {}, "looks like a table"),
        ("sentence\tlabel\na\t1\n", ".txt", {}, "looks like a table"),
        ('["a", "b"]\n', ".jsonl", {}, "in .json"),
        ('[\n"a"\n]\n["b"]', ".json", {}, "follows the JSON value"),
        ("[[1, 2], [3, 4]]", ".json", {}, "list or an object"),
        ('{"text": ["a", "b"], "n": [1]}', ".json", {}, "differ in length"),
        ('{"good": ["a"], "bad": ["b"]}', ".json", {}, "columns or splits"),
        ('{"labels": ["a"], "data": [{"text": "b"}, {"text": "c"}]}', ".json", {}, "columns or splits"),
        ('{"a": [{"text": "x", "split": "b"}], "b": []}', ".json", {}, "another value in 'split'"),
        ("messages\n\"[{'role': 'user', 'content': 'a'}]\"", ".csv", {"chat": True}, "invalid JSON"),
        ('messages\n"[{""role"": ""user"", ""content"": ""a""}]"', ".csv", {}, "`chat`"),
        ('[{"role": "user", "content": [{"type": "image_url"}]}]', ".jsonl", {"chat": True}, "'image_url'"),
        (gzip.compress(b"text\na\n")[:-6], ".csv.gz", {}, "not a valid gzip"),
        ("```csv\ntext\na\n```\n", ".csv", {}, "code fence"),
        ("word\napple\ntext\npear\n", ".csv", {}, "line 3, 'text', may be the header or a prompt"),
        ("My input,Its kind\na b,image\nc,text\nd,image\n", ".csv", {}, "'My input', 'Its kind'"),
        ("text", ".parquet", {}, "not a valid Parquet"),
        ("text", ".xlsx", {}, "not a valid xlsx"),
        ("text", ".docx", {}, r"\.csv, \.tsv"),
    ],
)
def test_invalid_or_ambiguous_file_reports_cause(read_content, content, suffix, options, message):
    with pytest.raises(InputError, match=message):
        read_content(content, suffix, **options)


def test_templated_and_plain_files_combine_without_id_collision(tmp_path):
    (tmp_path / "paths.csv").write_text("id,from,to\n1,hope,doubt\n2,fear,calm")
    (tmp_path / "plain.txt").write_text("A sentence.")
    prompt_table = read_prompts([tmp_path / "paths.csv", tmp_path / "plain.txt"], template="From {from} to {to}")
    assert prompt_table.table[["id", "text", "group"]].to_numpy().tolist() == [
        ["1", "From hope to doubt", "paths"],
        ["2", "From fear to calm", "paths"],
        ["plain-2", "A sentence.", "plain"],
    ]
    assert "used as it is" in prompt_table.notes[0]


@pytest.mark.parametrize(
    ("content", "suffix", "expected_note"),
    [
        ("\nParis\nLondon\n", ".csv", "line 2, 'Paris', as the header"),
        ("a b\nc \n", ".txt", "1 prompt(s) ends in a space or tab, and is used as it is: ids '1'"),
        ("a\xa0b\nc\x1b[0m\nd\n", ".txt", "2 prompt(s) has a no-break space"),
        ("text\nLondon\n", ".txt", "read 'text' as a prompt"),
        ("text,group\na,Fact\nb,fact \n", ".csv", "'Fact', 'fact '"),
    ],
)
def test_uncertain_interpretation_is_noted(read_content, content, suffix, expected_note):
    (note,) = read_content(content, suffix).notes
    assert expected_note in note


def test_prose_with_commas_or_one_tab_is_not_a_table(read_content):
    lines = ["Well, text, please", "def f():\treturn 1", "Yes, you"]
    assert read_content("\n".join(lines), ".txt").table["text"].tolist() == lines


def test_object_of_splits_with_list_rows(read_content):
    table = read_content(
        '{"train": [["wake me", "alarm"], ["rain?", "weather"]], "test": [["ring", "alarm"]]}', ".json"
    ).table
    assert table.drop(columns="id").to_dict("list") == {
        "text": ["wake me", "rain?", "ring"],
        "column_2": ["alarm", "weather", "alarm"],
        "split": ["train", "train", "test"],
    }


MESSAGES = [{"role": role, "content": f"{role} text"} for role in ("system", "user", "assistant")]
SHAREGPT = [
    {"from": sender, "value": message["content"]}
    for sender, message in zip(["system", "human", "gpt"], MESSAGES, strict=True)
]
CONTENT_PARTS = [
    {**message, "content": [{"type": "text", "text": text} for text in (message["role"], " text")]}
    for message in MESSAGES
]


@pytest.mark.parametrize("row", [{"conversations": SHAREGPT}, {"messages": CONTENT_PARTS}, {"conversation": MESSAGES}])
def test_conversation_formats_give_the_same_messages(read_content, tmp_path, row):
    frame = pd.DataFrame([{**row, "n": 1}])
    frame.to_parquet(tmp_path / "chat.parquet")
    for prompts in [
        read_content(json.dumps([row]), ".json", chat=True),
        read_content(json.dumps(row), ".json", chat=True),
        read_content(frame.to_json(), ".json", chat=True),
        read_content(frame.map(json.dumps).to_csv(index=False), chat=True),
        read_prompts(tmp_path / "chat.parquet", chat=True),
        read_prompts(pd.read_parquet(tmp_path / "chat.parquet"), chat=True),
    ]:
        assert prompts.chats == {0: MESSAGES} and prompts.table["text"].tolist() == ["user text"]


def test_typed_columns_keep_their_values(tmp_path):
    expected = {
        "id": ["7", "8", "9"],
        "text": ["a", "b", "c"],
        "label": ["1", "", "0"],
        "nullable": ["1", "", "0"],
        "score": ["1.0", "", "0.5"],
        "single": ["0.1", "0.2", "2.0"],
    }
    frame = pd.DataFrame(
        {
            "text": ["a", "b", "c"],
            "label": [1, None, 0],
            "nullable": pd.array([1, None, 0], dtype="Int64"),
            "score": [1.0, None, 0.5],
            "single": np.float32([0.1, 0.2, 2]),
        },
        index=pd.Index([7, 8, 9], name="id"),
    )
    frame.to_parquet(tmp_path / "p.parquet")
    for source in frame, tmp_path / "p.parquet":
        assert read_prompts(source).table.to_dict("list") == expected


def test_duplicate_data_frame_columns_are_rejected():
    with pytest.raises(InputError, match="two columns named 'text'"):
        read_prompts(pd.DataFrame([["a", "b"]], columns=["text", "text"]))


def test_hugging_face_dataset_and_dataset_dict():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(ROWS)
    assert read_prompts(dataset.select([2, 0]).with_format("numpy")).table.to_dict("records") == [ROWS[2], ROWS[0]]
    splits = datasets.DatasetDict(train=dataset.select([0, 1]), test=dataset.select([2]))
    assert read_prompts(splits).table["split"].tolist() == ["train", "train", "test"]
    with pytest.raises(InputError, match="streaming"):
        read_prompts(dataset.to_iterable_dataset())


def test_fsspec_url_is_read():
    fsspec.filesystem("memory").pipe("/prompts/p.csv", format_csv().encode())
    assert read_prompts("memory://prompts/p.csv").table.to_dict("records") == ROWS
    with pytest.raises(InputError, match="no prompt file"):
        read_prompts("memory://prompts/absent.csv")
    with pytest.raises(InputError, match="not supported"):
        read_prompts("unknown://prompts/p.csv")


def test_gzip_is_limited_by_its_decompressed_size(read_content, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROMPT_FILE_BYTES", 1_000)
    with pytest.raises(InputError, match="Split it"):
        read_content(gzip.compress(b"a\n" * 1_000), ".txt.gz")


def test_append_distinguishes_conversations_with_the_same_last_turn(read_content, clusters, monkeypatch):
    def read_conversation(system_text):
        return read_content(
            json.dumps({"conversations": [{"from": "system", "value": system_text}, SHAREGPT[1]]}), ".jsonl", chat=True
        )

    store = open_store(clusters)
    monkeypatch.setattr(store, "read_planned_prompts", lambda: read_conversation("merry").table)
    assert find_rows_to_append(store, read_conversation("merry"))[1].tolist() == []
    assert find_rows_to_append(store, read_conversation("glum"))[1].tolist() == [0]
