"""`batch` gives the results of separate commands, and loads each model and store once."""

import io
import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import basinscope
from basinscope.commands.shell_words import split_commands
from basinscope.store import freshness
from tests.support.reference_pages import reference


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_lines(cli):
    def run(*lines):
        Path("batch.txt").write_text("\n".join(lines), encoding="utf-8")
        return cli("batch", "batch.txt")

    return run


def record_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def record(*arguments, **keywords):
        calls.append(arguments)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, record)
    return calls


@pytest.mark.slow
def test_batch_equals_separate_commands_and_loads_once(store, cli, run_lines, monkeypatch):
    lines = ["analyze direction run.zarr --name ab --toward group=a --away group=b --json"]
    lines += [f"inject sweep run.zarr --direction ab --prompt 'It was {n}.' --alphas 0,3 --json" for n in range(3)]
    shutil.copytree(store, "copy.zarr")
    expected = [cli(*shlex.split(line.replace("run.zarr", "copy.zarr"))).json["rows"] for line in lines]
    model_loads = record_calls(monkeypatch, AutoModelForCausalLM, "from_pretrained")
    store_opens = record_calls(monkeypatch, freshness, "open_location")
    command_result = run_lines(*lines)
    assert [json.loads(line)["rows"] for line in command_result.out.splitlines()] == expected
    assert (command_result.code, len(model_loads), len(store_opens)) == (0, 1, 1)


@pytest.mark.slow
def test_only_one_model_holds_weights(checkpoint, prompts, monkeypatch):
    from basinscope.model.loading import Model

    prompts.to_csv("p.csv", index=False)
    created_models, loaded_counts = record_calls(monkeypatch, Model, "__init__"), []
    original = AutoModelForCausalLM.from_pretrained

    def count_loaded_models(*arguments, **keywords):
        loaded_counts.append(sum("engine" in vars(model) for model, *_ in created_models))
        return original(*arguments, **keywords)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", count_loaded_models)
    models = [shlex.quote(str(checkpoint(family))) for family in ("llama", "llama", "gpt2", "llama")]
    basinscope.run_batch(f"capture p.csv --model {model} --out s{index}" for index, model in enumerate(models))
    assert loaded_counts == [0, 0, 0]


def test_later_lines_see_a_replaced_store_and_archive():
    for row_count in 8, 12:
        np.save(f"v{row_count}.npy", np.random.default_rng(0).standard_normal((row_count, 4)))
    lines = ["import v{}.npy --out new/s --overwrite", "pack new/s s.zip --overwrite"]
    lines += ["analyze project new/s --csv new/rows.csv", "analyze project s.zip"]
    results = basinscope.run_batch([line.format(row_count) for row_count in (8, 12) for line in lines])
    assert [len(result.rows) for result in results if "x" in result.rows] == [8, 8, 12, 12]
    assert len(pd.read_csv("new/rows.csv")) == 12


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("analyze basin clusters.zarr", "No such command"),
        ("analyze basins clusters.zarr --eps wide", "--eps"),
        ("analyze basins clusters.zarr --help", "No such option"),
        ("analyze basins", "Missing argument"),
        ("analyze", "Usage"),
        ("info 'clusters.zarr", "quot"),
        ("info absent.zarr", "does not exist"),
        ("capture absent.csv --model m --out s", "does not exist"),
        ("info clusters.zarr --csv absent/rows.csv", "directory that exists"),
        ("capture batch.txt --model m --out s --chat-option x", "KEY=VALUE"),
        ("info clusters.zarr --csv batch.txt", "is the input"),
        ("info clusters.zarr > redirected.txt", "extra argument"),
        ("basinscope batch batch.txt", "cannot start"),
        ("batch batch.txt", "cannot start"),
        ("--install-completion", "cannot start"),
    ],
)
def test_invalid_line_is_named_before_any_line_runs(clusters, run_lines, line, expected):
    command_result = run_lines("info clusters.zarr --csv first.csv", "", "# a comment", line)
    assert expected in command_result.get_error_line(2) and "line 4" in command_result.err
    assert not command_result.out and not Path("first.csv").exists()


def test_failure_stops_the_batch_with_the_commands_exit_code(clusters, run_lines):
    next(clusters.glob("vectors/last/*/c.*")).unlink()
    command_result = run_lines("info clusters.zarr --json", "verify clusters.zarr", "info clusters.zarr --csv last.csv")
    assert (
        command_result.code == 1 and "line 2" in command_result.err.splitlines()[-1] and not Path("last.csv").exists()
    )
    with pytest.raises(basinscope.DamagedStoreError, match="line 2"):
        basinscope.run_batch("batch.txt")


def test_stdin_with_bom_and_crlf_keeps_shell_syntax_as_text(clusters, cli, monkeypatch):
    content = (
        "\ufeffinfo clusters.zarr --csv '#é $(x) $HOME.csv' # it's a comment\r\ninfo clusters.zarr --csv a#b.csv\r\n"
    )
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    assert cli("batch", "-").code == 0
    assert {path.name for path in Path().glob("*.csv")} == {"#é $(x) $HOME.csv", "a#b.csv"}


def test_lines_may_start_with_basinscope_and_quotes_may_span_lines(clusters, run_lines):
    lines = "basinscope info clusters.zarr --csv 'a", "b.csv'", "info clusters.zarr \\", r"  --csv $'c\nd\\n.csv'"
    assert run_lines(*lines).code == 0
    assert {path.name for path in Path().glob("*.csv")} == {"a\nb.csv", "c\nd\\n.csv"}
    assert "line 5" in run_lines(*lines, "info").get_error_line(2)


@given(st.lists(st.lists(st.text("a #'\"\\$\n\té", max_size=6), min_size=1, max_size=3), max_size=3))
def test_splitting_inverts_shell_quoting(commands):
    assert [arguments for _, arguments in split_commands("\n".join(map(shlex.join, commands)))] == commands


def test_double_quotes_keep_a_backslash_as_a_shell_does():
    assert list(split_commands(r'''a"\n \" \\ \$"b\ c ""''')) == [(1, [r'a\n " \ $b c', ""])]


def test_every_command_can_be_parsed_without_running():
    modules = {name: command.callback.__module__ for name, command in reference.list_commands().items()}
    assert [name for name, module in modules.items() if module != "basinscope.commands.registration"] == ["batch"]
