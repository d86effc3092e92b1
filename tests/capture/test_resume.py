"""Resuming after crashes, full disks and kills; repeated captures; concurrent writers."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import basinscope
from basinscope import BasinscopeError, DamagedStoreError, InputError
from basinscope.core.filesystem import UNFINISHED_SUFFIX, replace_atomically
from basinscope.store.backends import files
from basinscope.store.writing.output_store import lock_output_directory
from basinscope.store.writing.writer import StoreWriter
from tests.support.reference_model import compute_relative_error
from tests.support.stores import assert_same_data
from tests.support.tiny_models import save_checkpoint


class SimulatedCrash(BaseException):
    pass


def create_failing_write(write_index, kind, snapshot):
    """Interrupt write `write_index`. A crash runs no cleanup, so the directory is copied to `snapshot` first."""
    write, calls, rng = files.DirectoryBackend.write, itertools.count(), np.random.default_rng(write_index)

    def write_or_fail(self, key, content):
        if next(calls) < write_index:
            return write(self, key, content)
        with replace_atomically(self.get_path(key)) as temporary:
            temporary.write_bytes(content[: rng.integers(len(content))])
            if kind == "full disk":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            shutil.copytree(self.root, snapshot)
            raise SimulatedCrash

    return write_or_fail


@pytest.mark.parametrize("kind", ["crash", "full disk"])
@pytest.mark.parametrize("job", ["capture", "append"])
@pytest.mark.slow
def test_resume_after_any_failed_write_gives_the_expected_data(tmp_path, prompts, llama, small_windows, kind, job):
    options = {"layer": 1, "tokens": ["last", "all"], "generate": 2, "append": job == "append"}
    initial, expected = tmp_path / "initial", tmp_path / "expected"
    if job == "append":
        basinscope.capture_prompts(prompts[:6], llama, initial, layer=1, tokens="last")
    basinscope.capture_prompts(prompts, llama, expected, **options)
    committed = []
    # A full disk differs from a crash only in the cleanup, which is the same for every write.
    for write_index in itertools.count(step=1 if kind == "crash" else 5):
        path, snapshot = tmp_path / f"run{write_index}", tmp_path / f"snapshot{write_index}"
        if job == "append":
            shutil.copytree(initial, path)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(files.DirectoryBackend, "write", create_failing_write(write_index, kind, snapshot))
            try:
                basinscope.capture_prompts(prompts, llama, path, **options)
                break
            except SimulatedCrash, OSError:
                path = snapshot if kind == "crash" else path
        committed.append(0)
        if (path / "zarr.json").exists():
            assert basinscope.verify(path).summary["faults"] == 0
            if count := len(incomplete := basinscope.open(path, allow_partial=True)):
                assert (
                    compute_relative_error(incomplete.vectors(1), basinscope.open(expected).vectors(1)[:count]) < 1e-5
                )
                committed[-1] = count
        else:
            with pytest.raises(InputError, match="no basinscope store"):
                basinscope.open(path)
        resumed = basinscope.capture_prompts(prompts, llama, path, **options)
        assert job == "append" or resumed.summary["prompts_run"] == 12 - committed[-1]
        assert_same_data(path, expected)
        assert not list(path.rglob(f"*{UNFINISHED_SUFFIX}"))
    # Later windows are written while the first is committed, so no failure need fall between the first two commits.
    expected_counts, counts = {0, 8, 12} if job == "capture" else {6, 8, 12}, set(committed) - {4}
    assert counts == expected_counts if kind == "crash" else counts and counts <= expected_counts


@pytest.mark.slow
def test_a_killed_capture_resumes(tmp_path, llama):
    (tmp_path / "p.txt").write_text("\n".join(f"{number**6} and so on" for number in range(2_500)))
    path = tmp_path / "killed"
    command = [sys.executable, "-m", "basinscope", "capture", tmp_path / "p.txt", "--model", llama.name, "--out", path]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (path / "commits" / "c.2").exists():
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    committed = basinscope.info(path).summary["committed_prompts"]
    assert 3 * 256 <= committed < 2_500
    assert basinscope.capture_prompts(tmp_path / "p.txt", llama, path).summary["prompts_run"] == 2_500 - committed
    basinscope.capture_prompts(tmp_path / "p.txt", llama, tmp_path / "expected")
    assert_same_data(path, tmp_path / "expected")


def test_data_is_flushed_before_its_commit(tmp_path, prompts, llama, monkeypatch):
    flushed, fsync, write = set(), os.fsync, files.DirectoryBackend.write
    unflushed_at_commit = []

    def record_write(self, key, content):
        if key.startswith("commits/c."):
            data = [*self.root.glob("vectors/*/*/c.*"), *self.root.glob("vectors/*/*/")]
            unflushed_at_commit.append((len(data), [path for path in data if path.stat().st_ino not in flushed]))
        write(self, key, content)

    monkeypatch.setattr(os, "fsync", lambda descriptor: (flushed.add(os.fstat(descriptor).st_ino), fsync(descriptor)))
    monkeypatch.setattr(files.DirectoryBackend, "write", record_write)
    basinscope.capture_prompts(prompts, llama, tmp_path / "s", layer="1,2")
    assert unflushed_at_commit == [(8, [])]  # a chunk and its directory, for two layers of last and mean


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.name.startswith(("c.", "zarr"))}


def test_a_finished_capture_runs_no_model_and_writes_nothing(store, prompts, llama):
    before, model = get_modification_times(store), basinscope.load_model(llama.name)
    assert basinscope.capture_prompts(prompts, model, store, layer="1,2").summary["prompts_run"] == 0
    assert "engine" not in vars(model)
    assert get_modification_times(store) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "1"}, r"layers \(1-2, not 1\)"),
        ({"tokens": "mean"}, "`tokens`"),
        ({"dtype": "bfloat16"}, r"dtype \(float32, not bfloat16\)"),
        ({"template": "Q: {text}"}, "`template`"),
        ({"truncate": True}, "`truncate`"),
        ({"chat": True}, "`chat`"),
    ],
)
def test_conflicting_options_are_rejected_by_name(store, prompts, llama, options, message):
    before = get_modification_times(store)
    with pytest.raises(InputError, match=message):
        basinscope.capture_prompts(prompts, llama.name, store, **{"layer": "1,2", **options})
    assert get_modification_times(store) == before


def test_other_text_is_refused_unless_overwritten(store, prompts, llama):
    basinscope.analyze_direction(store, "group=a", "group=b", name="old")
    prompts.loc[7, "text"] += "!"
    with pytest.raises(InputError, match=r"prompt text.*`overwrite`"):
        basinscope.capture_prompts(prompts, llama, store, layer="1,2")
    basinscope.capture_prompts(prompts[5:], llama, store, layer=0, overwrite=True)
    summary = basinscope.info(store).summary
    assert (summary["prompts"], summary["layers"], summary["directions"]) == (7, "0", ["old"])
    with pytest.raises(InputError, match="is outdated"):
        basinscope.open(store).direction("old")
    assert basinscope.verify(store).summary["ok"]


def test_other_weights_under_the_same_name_are_refused(tmp_path, prompts):
    basinscope.capture_prompts(prompts, save_checkpoint("llama", tmp_path / "model"), tmp_path / "s")
    for append in False, True:
        with pytest.raises(InputError, match="model weights"):
            other = save_checkpoint("llama", tmp_path / "model", seed=1)
            basinscope.capture_prompts(prompts, other, tmp_path / "s", append=append)


@pytest.mark.parametrize("name", ["thesis.tex", "zarr.json", "commits/notes.txt", "vectors/mine.npy"])
def test_foreign_directory_is_never_overwritten(tmp_path, prompts, llama, name):
    file = tmp_path / "mine" / name
    file.parent.mkdir(parents=True)
    file.write_text("{}")
    with pytest.raises(InputError, match="never overwritten"):
        basinscope.capture_prompts(prompts, llama, tmp_path / "mine", overwrite=True)
    assert [path for path in (tmp_path / "mine").rglob("*") if path.is_file()] == [file]


@pytest.mark.slow
def test_concurrent_writer_fails_with_lock_error(tmp_path, store):
    np.save(tmp_path / "v.npy", np.ones((3, 2)))
    command = [sys.executable, "-m", "basinscope", "import", tmp_path / "v.npy", "--out", store, "--overwrite"]
    with lock_output_directory(store, overwrite=False):
        process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2 and "Another process" in process.stderr
    assert len(basinscope.open(store)) == 12


@pytest.fixture
def partial_store(tmp_path, prompts, llama, small_windows):
    commit, calls = StoreWriter.commit_window, itertools.count()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(StoreWriter, "commit_window", lambda *arguments: commit(*arguments) if next(calls) < 2 else 1 / 0)
        basinscope.capture_prompts(prompts, llama, tmp_path / "partial", layer=1)
    return tmp_path / "partial"


def test_partial_store_reports_progress_and_requires_allow_partial(partial_store, cli):
    assert cli("info", partial_store, "--json").json["summary"]["committed_prompts"] == 8
    assert "8 of 12" in cli("verify", partial_store).get_error_line(1)
    assert "--allow-partial" in cli("analyze", "basins", partial_store).get_error_line(1)
    result = cli("analyze", "basins", partial_store, "--allow-partial", "--json").json
    assert len(result["rows"]) == 8 and "partial" in " ".join(result["summary"]["notes"])
    with pytest.raises(DamagedStoreError, match="partial"):
        basinscope.open(partial_store).vectors(1)
    with pytest.raises(BasinscopeError, match="rows 0 to 7"):
        basinscope.open(partial_store, allow_partial=True).vectors(1, rows=[9])


def test_a_result_from_a_partial_store_is_not_served_once_it_is_finished(partial_store, prompts, llama):
    assert len(basinscope.analyze_basins(basinscope.open(partial_store, allow_partial=True), draws=0).rows) == 8
    basinscope.capture_prompts(prompts, llama, partial_store, layer=1)
    assert len(basinscope.analyze_basins(partial_store, draws=0).rows) == 12


def test_committed_prompts_can_be_packed(partial_store, tmp_path, cli):
    assert cli("pack", partial_store, tmp_path / "a.zip").code == 1
    assert cli("pack", partial_store, tmp_path / "a.zip", "--allow-partial").code == 0
    assert basinscope.open(tmp_path / "a.zip").vectors(1).shape[0] == 8
