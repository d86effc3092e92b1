"""The command contract that scripts depend on."""

import csv
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest

import basinscope
from tests.support.processes import run_without_modules
from tests.support.stores import capture_with_direction

DIRECTION_OPTIONS = ["--name", "d", "--toward", "group=a", "--away", "group=b"]
STEERING_OPTIONS = ["--direction", "ab", "--prompt", "It was 98.", "--metric", "digits"]
COMMANDS = {
    "analyze layers": ([], {"k", "silhouette", "p_shuffle", "p_null"}),
    "analyze basins": ([], {"id", "basin"}),
    "analyze centroids": ([], {"basin", "size", "nearest_id"}),
    "analyze detours": (["--pair", "p0", "p1", "--pair", "p2", "p9"], {"a", "b", "linear", "geodesic", "ratio"}),
    "analyze direction": (DIRECTION_OPTIONS, {"id", "score"}),
    "inject interpolate": (["--pair", "p0", "p9", "--steps", 3], {"a", "b", "alpha", "text"}),
    "analyze project": ([], {"id", "x", "y"}),
    "analyze voids": (["--by", "group"], {"a", "b", "p_value"}),
    "analyze local": (["--k", 5], {"id", "dimension", "curvature"}),
    "analyze trajectories": (["--direction", "ab"], {"id", "velocity", "curvature"}),
    "analyze compare": (["{store}"], {"measure", "value", "null"}),
    "inject boundary": (["--by", "group", "--between", "a", "c"], {"a", "b", "kind", "midpoint", "width"}),
    "inject plane": (["--ids", "p0", "p5", "p9", "--steps", 3], {"u", "v", "token"}),
    "inject distance": ([*STEERING_OPTIONS, "--fraction", 0.9], {"prompt", "distance", "value", "status"}),
    "inject drift": (["--pair", "p0", "p9", "--steps", 3], {"start", "basin", "monotonic_fraction"}),
    "inject sweep": ([*STEERING_OPTIONS, "--alphas", "-2,0,2"], {"prompt", "alpha", "value"}),
    "inject threshold": ([*STEERING_OPTIONS, "--fraction", 0.9], {"prompt", "alpha", "status"}),
    "inject swap": (STEERING_OPTIONS, {"value", "norm_change"}),
    "inject controls": ([*STEERING_OPTIONS, "--alpha", 2, "--draws", 3], {"kind", "value"}),
    "inject heads": ([*STEERING_OPTIONS, "--alpha", -2], {"head", "value"}),
    "inject components": ([*STEERING_OPTIONS, "--alpha", 2], {"component", "value"}),
    "inject temperature": ([*STEERING_OPTIONS, "--fraction", 0.9], {"temperature", "alpha", "status"}),
}


@pytest.fixture
def store(tmp_path, prompts, llama, small_windows, copy_template):
    write_store = partial(capture_with_direction, prompts=prompts, model=llama, layer="1,2", tokens="last", generate=3)
    return copy_template("with a direction and generation", write_store, tmp_path / "run.zarr")


@pytest.mark.parametrize("layers", [[], ["--layer", "1-2"]], ids=["default layer", "two layers"])
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.slow
def test_each_command_outputs_json_csv_table_and_figure(cli, store, tmp_path, command, layers):
    options, columns = COMMANDS[command]
    arguments = [*command.split(), store, *(str(option).format(store=store) for option in options), *layers]
    output = cli(*arguments, "--json", "--csv", tmp_path / "rows.csv", "--plot", tmp_path / "figure.png").json
    assert output["rows"][0].keys() >= {"layer", *columns} and isinstance(output["summary"], dict)
    assert {row["layer"] for row in output["rows"]} == ({1, 2} if layers or "layers" in command else {2})
    assert pd.read_csv(tmp_path / "rows.csv").shape == (len(output["rows"]), len(output["rows"][0]))
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    table_output = cli(*arguments)
    assert table_output.code == 0 and "layer" in table_output.out
    assert ("Used layer 2" in table_output.err) == (not layers and "layers" not in command)


@pytest.mark.slow
def test_multi_layer_commands_accept_their_options(cli, store, tmp_path):
    assert cli("direction", "export", store, "ab", tmp_path / "d.npy", "--layer", 1).code == 0
    assert cli("direction", "import", store, tmp_path / "d.npy", "--name", "copy").code == 0
    assert cli("analyze", "cosines", store, "--json").json["rows"][0]["cosine"] == pytest.approx(1)
    for command, options, count in [
        ("dominance", ["--alpha", 2], 1),
        ("damp", ["--layer", "1-3", "--factors", "1,0"], 2),
        ("cross", ["--direction", "copy", "--alpha", 2, "--layer", 1], 4),
        ("generate", ["--alpha", 2, "--push", "copy", 3, -4, "--alone"], 4),
    ]:
        assert len(cli("inject", command, store, *STEERING_OPTIONS, *options, "--json").json["rows"]) == count


def test_missing_number_is_null_in_json(cli, clusters):
    (row,) = cli("analyze", "detours", clusters, "--pair", 0, 89, "--json").json["rows"]
    assert row["geodesic"] is row["ratio"] is row["route"] is None


def test_import_accepts_one_or_several_layers(cli, tmp_path):
    vectors = np.random.default_rng(0).standard_normal((5, 3, 4)).astype(np.float16)
    for name, array, options, layers in [
        ("flat", vectors[:, 2], [], [0]),
        ("named", vectors[:, 2], ["--layer", 8], [8]),
        ("deep", vectors, [], [0, 1, 2]),
        ("listed", vectors, ["--layer", "3,5,8"], [3, 5, 8]),
    ]:
        np.save(tmp_path / "v.npy", array)
        assert cli("import", tmp_path / "v.npy", "--out", tmp_path / name, *options).code == 0
        store = basinscope.open(tmp_path / name)
        assert store.layers == layers and np.array_equal(store.vectors(layers[-1]), vectors[:, 2])
        assert store.prompts["id"].tolist() == list("01234")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("capture {dir}/p.csv --model {dir}/no/model --out {dir}/s", "no/model"),
        ("capture {dir}/p.csv --model basinscope-tests/no-such-model --out {dir}/s", "no-such-model"),
        ("capture {dir}/p.csv --model {model} --out {dir}/s --layer 4", "embed,0-3"),
        ("capture {dir}/p.csv --model {model} --out {dir}/s --text-column q", "'text'"),
        ("capture {dir}/p.csv --model {model} --out {dir}/s.zip", "pack"),
        ("capture {dir}/p.csv --model {model} --out {dir}/p.csv/s", "p.csv"),
        ("capture {dir}/p.csv --model {model}", "--out"),
        ("capture {dir}/empty.csv --model {model} --out {dir}/s", "no prompts"),
        ("capture {dir}/absent.csv --model {model} --out {dir}/s", "absent.csv"),
        ("import {dir}/nan.npy --out {dir}/s", "Vector 1"),
        ("import {dir}/nan.npy --out {dir}/s --prompts {dir}/p.csv", "2 vectors and 1 prompts"),
        ("import {dir}/p.csv --out {dir}/s", "numpy.save"),
        ("info {dir}/absent", "no basinscope store"),
        ("pack {store} {dir}/s.tar", ".zip or .h5"),
        ("analyze basins {store} --layer 3", "layers 1-2"),
        ("analyze basins {store} --tokens mean", "--append"),
        ("analyze basins {store} --where group=a", "at least 5 prompts"),
        ("analyze basins {store} --where group=z", "'a', 'b', 'c'"),
        ("analyze basins {store} --eps nan", "--eps"),
        ("analyze basins {store} --plot {dir}/figure.doc", ".png"),
        ("analyze basins {store} --csv {dir}/absent/rows.csv", "directory that exists"),
        ("analyze layers {store} --k 12", "at least 13 prompts"),
        ("analyze centroids {store} --by kind", "'id', 'text', 'group'"),
        ("analyze centroids {store} --direction north", "analyze direction"),
        ("analyze detours {store} --pair p0 q1", "'q1'"),
        ("analyze detours {store} --k 12", "lower --k"),
        ("analyze direction {store} --name ../d --toward group=a --away group=b", "cannot name"),
        ("analyze direction {store} --name d --toward group=a --away id=p0", "overlap"),
        ("analyze direction {store} --name d --toward a --away group=b", "column=value"),
        ("inject interpolate {store} --pair p0 q1", "'q1'"),
        ("inject interpolate {store} --pair p0 p1 --steps 1", "--steps"),
        ("capture {dir}/p.csv --model {model} --out {dir}/s --generate -1", "--generate"),
        ("analyze basins {store} --method hdbscan --eps 3", "--eps requires --method dbscan"),
        ("analyze local {store} --k 12", "lower --k"),
        ("analyze compare {store} {store} --where group=a", "needs 10"),
        ("analyze cosines {store}", "two directions"),
        ("analyze direction {store} --name d --toward group=a --away group=none", "No prompt has group='none'"),
        ("inject boundary {store} --by group --between a z", "'a', 'b', 'c'"),
        ("inject sweep {store} --direction ab", "--prompt"),
        ("inject sweep {store} --direction ab --where group=none", "No prompt has"),
        ("inject distance {store} --above 0.5 --prompt x --target cat", "3 tokens ('c', 'a', 't')"),
        ("inject sweep {store} --direction ab --prompt x --metric prob", "needs --target"),
        ("inject sweep {store} --direction ab --prompt x --alphas 1;2", "0,20,30"),
        ("inject sweep {store} --direction ab --prompt x --layer 1 --read-at input", "no vector at layer 0"),
        ("inject sweep {store} --direction {dir}/absent.npy --prompt x", "absent.npy"),
        ("inject threshold {store} --direction ab --prompt x", "--below"),
        ("inject threshold {store} --direction ab --prompt x --below 1 --above 2", "one of"),
        ("inject threshold {store} --direction ab --prompt x --metric kl --fraction 0.5", "--fraction is undefined"),
        ("inject threshold {store} --direction ab --prompt x --below 1 --max-alpha -3", "--reverse"),
        ("inject generate {store} --direction ab --prompt x", "--alpha"),
        ("study fold --model {model} --out {dir}/s --prompts {dir}/p.csv", "group"),
        ("study basins --model {model} --out {dir}/s --toward group=story", "--away"),
        ("study basins --model {model} --out {store}", "is a store"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_2(cli, store, llama, tmp_path, monkeypatch, arguments, expected):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "p.csv").write_text("text\nhello")
    (tmp_path / "empty.csv").touch()
    np.save(tmp_path / "nan.npy", [[0, 0], [0, np.nan]])
    command_result = cli(*(word.format(dir=tmp_path, store=store, model=llama.name) for word in arguments.split()))
    assert expected in command_result.get_error_line(2) and not command_result.out
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize("options", [["--eps", "wide"], ["--no-such-option"]])
def test_usage_error_exits_2(cli, store, options):
    command_result = cli("analyze", "basins", store, *options)
    assert command_result.code == 2 and options[0] in command_result.err


def test_user_text_is_escaped_in_every_output(cli, tmp_path):
    unsafe_texts = ["=1+1", "\x1b[2J[bold]x", r"$\frac{$ <script>"]
    table = pd.DataFrame({"id": unsafe_texts, "text": unsafe_texts, "group": unsafe_texts})
    basinscope.import_vectors(np.eye(3), tmp_path / "s", prompts=table)
    command = ["analyze", "centroids", tmp_path / "s", "--by", "group"]
    output = cli(*command, "--plot", tmp_path / "f.svg").out
    assert "\x1b" not in output and "[bold]" in output
    assert "<script>" not in (tmp_path / "f.svg").read_text()
    assert [row["basin"] for row in cli(*command, "--json", "--csv", tmp_path / "r.csv").json["rows"]] == unsafe_texts
    with (tmp_path / "r.csv").open(newline="") as file:
        assert next(csv.DictReader(file))["basin"] == "'=1+1"


@pytest.mark.slow
def test_analysis_runs_without_torch_and_model_commands_name_the_extra(store, llama, tmp_path):
    extra_modules = ["torch", "transformers", "accelerate", "sae_lens"]
    (tmp_path / "p.txt").write_text("hello")
    capture = ["capture", tmp_path / "p.txt", "--model", llama.name, "--out", tmp_path / "s"]
    for arguments in (
        [*capture, "--dry-run", "--chat"],
        ["analyze", "detours", store, "--plot", tmp_path / "f.pdf"],
        ["report", store, "--out", tmp_path / "r.html"],
    ):
        assert (process := run_without_modules(extra_modules, *arguments)).returncode == 0, process.stderr
    for arguments in capture, ["inject", "interpolate", store, "--pair", "p0", "p1"]:
        process = run_without_modules(extra_modules, *arguments)
        assert process.returncode == 2 and process.stderr.count("\n") == 1 and ".[model]" in process.stderr


@pytest.mark.slow
def test_shell_completes_commands_and_options():
    for words, expected in ("basinscope inject thr", "threshold"), ("basinscope analyze basins --max", "--max-points"):
        variables = {"_BASINSCOPE_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        process = subprocess.run(
            [sys.executable, "-m", "basinscope"], env=os.environ | variables, capture_output=True, text=True
        )
        assert process.stdout.split() == [expected]


def test_help_loads_no_heavy_library():
    process = run_without_modules(["torch", "numpy", "pandas", "zarr"], "analyze", "basins", "--help")
    assert process.returncode == 0 and "Example: basinscope analyze basins" in process.stdout


@pytest.mark.parametrize(("argument", "exit_code"), [("--version", 0), ("--no-such-option", 2)])
def test_process_exits_with_its_code_after_threads_and_exit_handlers(argument, exit_code):
    script = """
import atexit, threading
from basinscope import cli

def run_main(main=cli.main):
    atexit.register(print, "handler")
    threading.Timer(0.1, print, ["thread"]).start()
    main()

cli.main = run_main
cli.run_process()
"""
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    process = subprocess.run([sys.executable, "-c", script, argument], capture_output=True, text=True, env=environment)
    lines = [line for line in process.stdout.splitlines() if line != basinscope.__version__]
    assert (process.returncode, lines) == (exit_code, ["thread", "handler"])
