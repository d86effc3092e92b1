import gc
import json
import os
import shutil
import sys
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from uuid import uuid4

import hypothesis
import numpy as np
import pandas as pd
import pytest

import basinscope
from basinscope.cli import main
from basinscope.core import limits
from tests.support.reference_model import ReferenceModel
from tests.support.tiny_models import save_checkpoint

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=hypothesis.HealthCheck,
)
hypothesis.settings.load_profile("seeded")
# For a tiny model, compiling oneDNN's kernels takes far longer than running them, and tests repeat the same shapes.
os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="512", LRU_CACHE_CAPACITY="512")


def pytest_itemcollected(item):
    """A test that runs on several model families is fast on one of them, and slow on the others."""
    if hasattr(item, "callspec") and item.callspec.params.get("family", "llama") != "llama":
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Every full garbage collection would otherwise traverse the objects of torch and transformers."""
    gc.freeze()


def pytest_unconfigure():
    """nanobind would report Triton's frozen objects as leaks."""
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def disable_fsync():
    """No test cuts the power. Those that check for a flush replace `os.fsync` themselves."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def isolate_session_cache(tmp_path_factory):
    """Module and session fixtures run before `isolate_test_cache`, and must not write to the user's cache either."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BASINSCOPE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def isolate_test_cache(tmp_path_factory, monkeypatch):
    """`mktemp` would list all earlier tests' directories each time."""
    (directory := tmp_path_factory.getbasetemp() / "caches" / uuid4().hex).mkdir(parents=True)
    monkeypatch.setenv("BASINSCOPE_CACHE", str(directory))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A function from a model family to the directory of a tiny random checkpoint."""
    return cache(lambda family: save_checkpoint(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def llama(checkpoint):
    return basinscope.load_model(checkpoint("llama"))


@pytest.fixture
def small_windows(monkeypatch):
    import_module("basinscope.store.schema.manifest")  # the manifest reads the limits at import time
    monkeypatch.setattr(limits, "MAX_WINDOW_ROWS", 4)


@pytest.fixture
def prompts():
    texts = [f"{start} {number * 37}" for start in ("The capital of", "Once upon a time,", "x") for number in range(4)]
    return pd.DataFrame({"id": [f"p{n}" for n in range(12)], "text": texts, "group": np.repeat(list("abc"), 4)})


@pytest.fixture(scope="module")
def copy_template(tmp_path_factory):
    """A function that copies a store to `path`. `write_store(directory)` runs once for each `key`.

    Modules share no template, since some change the store's layout.
    """
    directories = {}

    def copy_store(key, write_store, path):
        if key not in directories:
            write_store(directory := tmp_path_factory.mktemp("template") / path.name)
            directories[key] = directory
        return shutil.copytree(directories[key], path)

    return copy_store


@pytest.fixture
def store(tmp_path, prompts, llama, small_windows, copy_template):
    """A complete capture of three windows."""
    capture = partial(basinscope.capture_prompts, prompts, llama, layer="1,2", tokens="last")
    return copy_template(prompts.to_json(), capture, tmp_path / "run.zarr")


@pytest.fixture
def clusters(tmp_path, copy_template):
    """An imported store of three well-separated groups at two layers."""
    rng = np.random.default_rng(0)
    labels = np.repeat(range(3), 30)
    vectors = 12 * rng.standard_normal((3, 2, 16))[labels] + rng.standard_normal((90, 2, 16))
    table = pd.DataFrame({"text": [f"prompt {n}" for n in range(90)], "group": np.array(list("abc"))[labels]})
    write_store = partial(basinscope.import_vectors, vectors, prompts=table)
    return copy_template(("clusters", limits.MAX_WINDOW_ROWS), write_store, tmp_path / "clusters.zarr")


@pytest.fixture(scope="session")
def data():
    """The real prompt sets, which are not part of the repository."""
    directory = Path(os.environ.get("BASINSCOPE_DATA", ""))
    if not (directory / "five_kinds.csv").is_file():
        pytest.skip("needs the real prompt sets; set BASINSCOPE_DATA to their directory")
    return directory


@dataclass
class CommandResult:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def get_error_line(self, code=2):
        """Assert that the command failed with exit `code` and a one-line error, and return that line."""
        assert self.code == code, (self.out, self.err)
        assert self.err.startswith("Error: ") and self.err.count("\n") == 1, self.err
        assert "BASINSCOPE_TRACEBACK" not in self.err
        return self.err


@pytest.fixture
def cli(monkeypatch, capsys):
    def run_command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["basinscope", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code or 0, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="module")
def load_model_pair(checkpoint):
    """A function from a model family to its engine and its `ReferenceModel`."""
    return cache(lambda family: (basinscope.load_model(checkpoint(family)).engine, ReferenceModel(checkpoint(family))))
