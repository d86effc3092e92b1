"""No command deletes, replaces or truncates a file that it was not asked to write."""

import errno
import gzip
import os
import random
import shlex
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import basinscope
from basinscope import InputError
from basinscope.core import limits, outputs
from basinscope.core.errors import OutputConflictError
from basinscope.core.outputs import OutputDirectory, open_output
from basinscope.store.operations import packing

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, limits or devices")


def read_tree(root):
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def write_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"user data in {name}")
    return {name: (root / name).read_bytes() for name in names}


@pytest.fixture
def workspace(tmp_path, clusters, monkeypatch):
    """The working and home directory, with a store, its archive, input files and links to them."""
    monkeypatch.chdir(tmp_path)
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path))
    basinscope.analyze_direction(clusters, "group=a", "group=b", name="ab")
    basinscope.pack(clusters, "s.zip")
    basinscope.direction_export(clusters, "ab", "d.npy")
    np.save("v.npy", np.random.default_rng(1).standard_normal((12, 16)))
    pd.DataFrame({"text": list("abcdefghijkl")}).to_csv("p.csv", index=False)
    Path("symlink.csv").symlink_to("p.csv")
    Path("hardlink.csv").hardlink_to("p.csv")
    Path("alias").symlink_to("clusters.zarr")
    write_files(tmp_path, "model/config.json")
    return tmp_path


@pytest.mark.parametrize(
    "line",
    [
        "capture p.csv --model model --out new --csv p.csv",
        "capture p.csv --model model --out new --csv model/config.json",
        "capture p.csv --model model --out model --overwrite",
        "import v.npy --prompts p.csv --out new --csv symlink.csv",
        "import v.npy --prompts p.csv --out new --csv hardlink.csv",
        "import v.npy --prompts symlink.csv --out new --csv=~/p.csv",
        "import v.npy --out new --csv v.npy",
        "import v.npy --out new --csv ./new",
        "info s.zip --csv s.zip",
        "verify s.zip --csv model/../s.zip",
        "info clusters.zarr --csv alias/zarr.json",
        "info s.zip --csv clusters.zarr/results/catalog.json",
        "pack s.zip s.zip --overwrite",
        "pack clusters.zarr clusters.zarr/inside.zip",
        "pack clusters.zarr new.zip --csv new.zip",
        "analyze basins s.zip --csv new.png --plot new.png",
        "analyze detours s.zip --graphml s.zip",
        "analyze compare clusters.zarr s.zip --csv s.zip",
        "analyze centroids s.zip --direction d.npy --csv d.npy",
        "direction import s.zip d.npy --name new --csv d.npy",
        "direction export s.zip d.npy d.npy --overwrite",
        "inject sweep s.zip --direction ab --prompts p.csv --csv p.csv",
        "inject generate s.zip --prompt x --push d.npy 1 2 --csv d.npy",
        "sae train clusters.zarr --out alias --overwrite",
        "study fold --prompts p.csv --out new --csv p.csv",
    ],
)
def test_conflicting_output_is_rejected_before_any_write(workspace, cli, line):
    expected = read_tree(workspace)
    message = cli(*line.split()).get_error_line(2)
    assert "Choose another output path" in message or "Give each its own path" in message
    assert read_tree(workspace) == expected and not Path("new").exists()


def test_python_functions_reject_an_output_that_is_their_input(workspace):
    expected = read_tree(workspace)
    with pytest.raises(OutputConflictError):
        basinscope.pack("s.zip", "~/s.zip", overwrite=True)
    with pytest.raises(OutputConflictError):
        basinscope.analyze_basins("s.zip").to_csv("s.zip")
    assert read_tree(workspace) == expected


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_random_commands_change_only_the_requested_files(workspace, cli, seed):
    rng = random.Random(seed)
    user_files = write_files(
        workspace, "clusters.zarr/results/my-notes.json", "clusters.zarr/prompts/p.csv", "proj/vectors/c.0", "old.csv"
    )
    Path("link.csv").symlink_to("old.csv")
    paths = ["p.csv", "symlink.csv", "v.npy", "d.npy", "s.zip", "clusters.zarr", "alias", "proj", "old.csv", "link.csv"]
    paths += ["new.zip", "new.npy", "new.csv", "new.zarr", "alias/zarr.json", "proj/vectors"]
    templates = [
        "info {store}",
        "verify {store}",
        "analyze centroids {store} --by group",
        "analyze direction {store} --name ab --toward group=c --away group=a",
        "direction import {store} d.npy --name copy",
        "direction export {store} ab {out} --overwrite",
        "pack {store} {out} --overwrite",
        "import v.npy --prompts p.csv --out {out} --overwrite",
    ]
    success_count = 0
    for _ in range(40):
        store, out, csv = rng.choice(["clusters.zarr", "alias", "s.zip"]), rng.choice(paths), rng.choice(paths)
        template = rng.choice(templates)
        arguments = template.format(store=store, out=out).split()
        inputs = {word for word in template.format(store=store, out="").split() if Path(word).is_file()}
        requested = [out] if "{out}" in template else []
        if (rng.random() < 0.5 and csv not in ("s.zip", "v.npy", "d.npy", "p.csv", "symlink.csv")) or csv in inputs:
            arguments += ["--csv", csv]
            requested.append(csv)
        before = read_tree(workspace)
        command_result = cli(*arguments)
        after = read_tree(workspace)
        success_count += command_result.code == 0
        writable = [Path(path).resolve() for path in [*requested, Path(store, "results")]]
        for name in before.keys() | after.keys():
            if before.get(name) != after.get(name):
                description = name, shlex.join(arguments), command_result.err
                assert command_result.code == 0 or name not in before, description
                assert any(map(Path(name).resolve().is_relative_to, writable)), description
                assert name not in inputs and not (Path(name).match("catalog.*.data") and name in before), description
                assert name not in user_files or name == "old.csv", description
    assert success_count >= 5  # most random paths conflict, and the property must cover writes too


def test_failed_capture_does_not_take_ownership_of_the_directory(tmp_path, cli, llama):
    (tmp_path / "p.csv").write_text("text\nhello")
    (output_directory := tmp_path / "output_directory").mkdir()
    cli("capture", tmp_path / "p.csv", "--model", tmp_path / "absent", "--out", output_directory).get_error_line(2)
    assert not list(output_directory.iterdir())
    expected = write_files(output_directory, "prompts/p.csv", "results/t.txt")
    assert "never overwritten" in cli(
        "capture", tmp_path / "p.csv", "--model", llama.name, "--out", output_directory
    ).get_error_line(2)
    assert read_tree(output_directory) == expected


def test_marker_of_a_killed_capture_does_not_cover_later_files(tmp_path):
    expected = write_files(tmp_path, "commits/basinscope", "prompts/p.csv")
    with pytest.raises(InputError, match="never overwritten"):
        basinscope.import_vectors(np.eye(3), tmp_path, overwrite=True)
    assert read_tree(tmp_path) == expected


def test_overwrite_deletes_the_old_arrays_and_keeps_user_files(clusters):
    basinscope.analyze_centroids(clusters, by="group")
    user_files = write_files(clusters, "prompts/p.csv", "results/my-notes.json", "vectors/last/x.npy", "README")
    basinscope.import_vectors(np.eye(3), clusters, layer=5, overwrite=True)
    basinscope.import_vectors(np.eye(3), fresh := clusters.with_name("fresh"), layer=5)
    assert read_tree(clusters) == read_tree(fresh) | user_files


def test_directory_with_only_system_files_is_empty(tmp_path):
    write_files(tmp_path, ".DS_Store")
    basinscope.import_vectors(np.eye(3), tmp_path)
    assert np.array_equal(basinscope.open(tmp_path).vectors(), np.eye(3))


def test_sae_train_keeps_a_config_that_is_not_an_sae(clusters, tmp_path):
    expected = write_files(tmp_path / "proj", "cfg.json")
    with pytest.raises(OutputConflictError, match=r"cfg\.json"):
        basinscope.sae_train(clusters, tmp_path / "proj", overwrite=True)
    assert read_tree(tmp_path / "proj") == expected


@pytest.mark.parametrize("name", ["sae/cfg.json", "findings.csv", "report.html"])
def test_output_directory_rejects_user_files_even_with_overwrite(tmp_path, name):
    expected = write_files(tmp_path, name)
    with pytest.raises(OutputConflictError, match="never replaced"):
        OutputDirectory(tmp_path, ["sae", "findings.csv", "report.html"], overwrite=True)
    assert read_tree(tmp_path) == expected


def test_output_directory_replaces_its_own_files_until_they_are_modified(tmp_path):
    for content in "first", "second":
        with OutputDirectory(tmp_path).reserve_path("findings.csv") as path:
            path.write_text(content)
    path.write_text("edited by the user")
    with pytest.raises(OutputConflictError, match="`overwrite`"):
        OutputDirectory(tmp_path, ["findings.csv"])
    with pytest.raises(OutputConflictError, match="is the input"):
        OutputDirectory(tmp_path, ["findings.csv"], inputs=[[path]], overwrite=True)
    assert OutputDirectory(tmp_path, ["findings.csv"], overwrite=True).path == tmp_path


def test_output_directory_does_not_index_an_output_that_was_never_written(tmp_path):
    with pytest.raises(MemoryError), OutputDirectory(tmp_path).reserve_path("sae"):
        raise MemoryError
    write_files(tmp_path, "sae/cfg.json")
    with pytest.raises(OutputConflictError):
        OutputDirectory(tmp_path, ["sae"], overwrite=True)


@pytest.mark.parametrize("has_anonymous_files", [True, False])
def test_failed_write_keeps_the_previous_file(tmp_path, monkeypatch, has_anonymous_files):
    if not has_anonymous_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    expected = write_files(tmp_path, "rows.csv")
    with pytest.raises(KeyboardInterrupt), open_output(tmp_path / "rows.csv") as file:
        file.write(b"partial")
        raise KeyboardInterrupt
    assert read_tree(tmp_path) == expected


@posix_only
def test_output_follows_a_symlink_and_keeps_permissions(workspace, cli):
    Path("p.csv").chmod(0o600)
    assert cli("analyze", "centroids", "s.zip", "--by", "group", "--csv=~/symlink.csv").code == 0
    assert Path("symlink.csv").is_symlink() and stat.S_IMODE(Path("p.csv").stat().st_mode) == 0o600
    assert pd.read_csv("p.csv")["size"].tolist() == [30, 30, 30]


def test_csv_suffix_selects_compression(workspace):
    result = basinscope.analyze_centroids("s.zip", by="group")
    for name in "rows.csv", "rows.csv.gz":
        result.to_csv(name)
    assert gzip.decompress(Path("rows.csv.gz").read_bytes()) == Path("rows.csv").read_bytes()


def run_cli_process(setup, *arguments, **environment):
    script = f"{setup}\nfrom basinscope.cli import main\nmain()"
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, env=os.environ | environment, check=False)


@posix_only
@pytest.mark.parametrize(
    "line",
    [
        "analyze direction clusters.zarr --name ab --toward group=a --away group=b --csv old.csv",
        "pack clusters.zarr old.h5 --overwrite",
    ],
)
@pytest.mark.slow
def test_full_disk_keeps_the_previous_output(workspace, line):
    write_files(workspace, "old.csv", "old.h5")
    expected = read_tree(workspace)
    process = run_cli_process("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2200, 2200))", *line.split())
    assert process.returncode == 1 and b"Traceback" not in process.stderr, process.stderr
    assert b"File too large" in process.stderr and read_tree(workspace) == expected


@posix_only
@pytest.mark.parametrize("has_anonymous_files", [True, False])
@pytest.mark.slow
def test_killed_pack_leaves_no_file_behind(workspace, has_anonymous_files):
    expected = read_tree(workspace).keys()
    setup = (
        "import os; from basinscope.store.writing.writer import StoreWriter as W; "
        "W.finalize = lambda _: os.kill(os.getpid(), 9)"
    )
    if not has_anonymous_files:
        setup += "; vars(os).pop('O_TMPFILE', None)"
    elif (file := outputs._open_anonymous_file(workspace)) is None:
        pytest.skip("needs O_TMPFILE")
    else:
        file.close()
    assert run_cli_process(setup, "pack", "clusters.zarr", "s.h5").returncode == -signal.SIGKILL
    assert len(read_tree(workspace).keys() - expected) == (0 if has_anonymous_files else 1)
    basinscope.pack("clusters.zarr", "s.h5")
    assert read_tree(workspace).keys() - expected == {"s.h5"}


def test_interrupt_in_a_finalizer_stops_pack(workspace, cli, monkeypatch, request):
    # A shell's background job starts with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))

    class InterruptedFinalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def copy_with_interrupt(*arguments, copy_store=packing.copy_store):
        InterruptedFinalizer()
        return copy_store(*arguments)

    monkeypatch.setattr(packing, "copy_store", copy_with_interrupt)
    expected = read_tree(workspace)
    assert cli("pack", "clusters.zarr", "s.h5").code == 130 and read_tree(workspace) == expected


@pytest.mark.slow
@posix_only
def test_legacy_stdout_encoding_and_csv_to_stdout(workspace):
    basinscope.import_vectors(np.eye(2), "模型", prompts=pd.DataFrame({"text": ["a", "b"], "α": ["x", "y"]}))
    process = run_cli_process("", "info", "模型", "--csv", "/dev/stdout", PYTHONIOENCODING="cp1252")
    assert process.returncode == 0 and b"\\u03b1" in process.stdout, process.stderr
    assert process.stdout.startswith(basinscope.info("模型").rows.head(0).to_csv(index=False).strip().encode())


@posix_only
def test_directory_fsync_may_be_unsupported(tmp_path, monkeypatch):
    def fsync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync_files_only)
    basinscope.import_vectors(np.eye(3), tmp_path / "s")
    basinscope.pack(tmp_path / "s", tmp_path / "s.zip")
    assert basinscope.verify(tmp_path / "s.zip").summary["ok"]


@pytest.mark.parametrize(
    ("membership", "limit_files"),
    [
        ("0::/", {"memory.max": "5000"}),
        ("0::/job/step", {"job/memory.max": "5000", "job/step/memory.max": "max"}),
        ("5:cpu:/other\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "5000"}),
    ],
)
def test_memory_limit_is_that_of_the_cgroup(tmp_path, monkeypatch, membership, limit_files):
    for name, content in {"cgroup": membership, **limit_files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(limits, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "_read_cgroup_limits", limits._read_cgroup_limits.__wrapped__)  # without its cache
    assert limits.get_memory_limit() == 5000
    with pytest.raises(basinscope.BasinscopeError, match="Reading needs"):
        limits.require_memory(5001, "Reading")


@pytest.mark.parametrize(
    ("command", "name"), [("demo", "sae/cfg.json"), ("study fold", "findings.csv"), ("study basins", "findings.json")]
)
def test_demo_and_studies_keep_user_files(tmp_path, cli, command, name):
    expected = write_files(tmp_path, name)
    command_result = cli(*command.split(), "--out", tmp_path, "--model", tmp_path / "absent", "--overwrite")
    assert "never replaced" in command_result.get_error_line(2) and read_tree(tmp_path) == expected
