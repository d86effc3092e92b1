"""Uploads to and reads from `hf://` URLs, with huggingface_hub against a mock on loopback."""

from functools import partial

import fsspec
import numpy as np
import pandas as pd
import pytest
from huggingface_hub import constants, get_session

import basinscope
from basinscope import BasinscopeError, InputError
from tests.support.mock_hub import TOKEN, MockRepository, serve_mock_hub

URL = "hf://datasets/user/repo/run.zip"


def require_mock_url(mock_url, request):
    if not str(request.url).startswith(f"{mock_url}/"):
        pytest.fail(f"Blocked a request to {request.url}, which is not the mock.")


@pytest.fixture
def hub(monkeypatch):
    with serve_mock_hub() as server:
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url, "token": TOKEN})
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"  # computed from ENDPOINT at import time
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setitem(get_session().event_hooks, "request", [partial(require_mock_url, server.url)])
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # the mock implements LFS
        yield server


def log_out():
    fsspec.config.conf["hf"]["token"] = False


@pytest.mark.parametrize("name", ["run.zip", "nested/run.h5"])
def test_pack_creates_a_private_repository(hub, clusters, name):
    url = f"hf://datasets/user/repo/{name}"
    assert basinscope.pack(clusters, url).summary["public"] is False
    assert hub.repositories["user/repo"].private and list(hub.repositories["user/repo"].files) == [name]
    assert np.array_equal(basinscope.open(url).vectors(1), basinscope.open(clusters).vectors(1))
    log_out()
    with pytest.raises(InputError, match=r"no file at .*hf auth login"):
        basinscope.open(url)


def test_public_creates_a_repository_that_needs_no_token(hub, clusters, cli):
    assert cli("pack", clusters, URL, "--public", "--json").json["summary"]["public"] is True
    log_out()
    assert cli("verify", URL).code == 0


def test_an_existing_public_repository_needs_public(hub, clusters, cli):
    repository = hub.repositories["user/repo"] = MockRepository(private=False)
    assert "is public" in cli("pack", clusters, URL, "--overwrite").get_error_line()
    assert not repository.files and not hub.blobs
    assert cli("pack", clusters, URL, "--public").code == 0 and list(repository.files) == ["run.zip"]


def test_public_does_not_change_an_existing_private_repository(hub, clusters):
    repository = hub.repositories["user/repo"] = MockRepository(private=True)
    summary = basinscope.pack(clusters, URL, public=True).summary
    assert repository.private and not summary["public"] and "stays private" in summary["notes"][0]


def test_replacing_a_file_needs_overwrite_and_is_then_read(hub, clusters):
    basinscope.pack(clusters, URL, where="group=a")
    assert len(basinscope.open(URL)) == 30
    with pytest.raises(InputError, match="exists"):
        basinscope.pack(clusters, URL)
    basinscope.pack(clusters, URL, overwrite=True)
    assert len(basinscope.open(URL)) == 90


def test_replaced_hdf5_file_is_read_again_and_an_unchanged_one_is_not(hub, clusters):
    url = URL.replace(".zip", ".h5")
    for label in "ab":
        basinscope.annotate(clusters, pd.DataFrame({"id": [0], "label": label}), overwrite=True)
        basinscope.pack(clusters, url, overwrite=True)
        assert basinscope.open(url).prompts["label"][0] == label
    hub.downloaded_bytes = 0
    assert len(basinscope.open(url)) == 90 and hub.downloaded_bytes == 0


@pytest.mark.parametrize(("route", "status"), [("tree", 403), ("", 403), ("", 401)])
def test_failed_existence_check_does_not_replace_the_file(hub, clusters, route, status):
    repository = hub.repositories["user/repo"] = MockRepository(private=True, files={"run.zip": b"original"})
    hub.next_statuses[route] = status
    # The Hub's 401 also means that there is no such repository, so only the check before the upload finds the file.
    with pytest.raises(BasinscopeError, match="HTTP 403" if status == 403 else "HTTP 401|exists"):
        basinscope.pack(clusters, URL)
    assert repository.files == {"run.zip": b"original"}


def test_a_rejected_upload_is_one_line_without_the_token(hub, clusters, cli):
    hub.commit_status = 403
    result = cli("pack", clusters, URL)
    assert result.code == 1 and TOKEN not in result.err
    assert result.err.splitlines()[-1].startswith(f"Error: Cannot upload to {URL} (HTTP 403).")
    log_out()
    assert "hf auth login" in cli("pack", clusters, URL).get_error_line(1)


@pytest.mark.parametrize(
    ("out", "options"),
    [
        ("hf://datasets/user/repo.zip", {}),
        ("hf://datasets/run.zip", {}),
        ("hf://datasets/user/repo/run", {}),
        ("hf://spaces/user/repo/run.zip", {}),
        (URL, {"layer": 7}),
        ("run.zip", {"public": True}),
    ],
)
def test_invalid_arguments_create_no_repository(hub, clusters, monkeypatch, out, options):
    monkeypatch.chdir(clusters.parent)
    with pytest.raises(InputError):
        basinscope.pack(clusters, out, **options)
    assert not hub.repositories


@pytest.mark.parametrize("name", ["run.zip", "run.zarr", "directory", "archive"])
@pytest.mark.slow
def test_commands_read_a_store_from_the_hub(hub, store, llama, cli, tmp_path, name):
    basinscope.analyze_direction(store, "group=a", "group=b", name="ab")
    basinscope.pack(store, URL)
    files = hub.repositories["user/repo"].files
    files["archive"] = files["run.zip"]
    for path in filter(lambda path: path.is_file(), store.rglob("*")):
        files |= {f"{root}/{path.relative_to(store)}": path.read_bytes() for root in ("run.zarr", "directory")}
    url = f"hf://datasets/user/repo/{name}"
    assert cli("info", url, "--json").json["summary"]["directions"] == ["ab"]
    for command, options in [
        (["analyze", "centroids"], ["--by", "group", "--direction", "ab"]),
        (["inject", "sweep"], ["--direction", "ab", "--prompt", "x", "--layer", 2, "--model", llama.name]),
    ]:
        expected = cli(*command, store, *options, "--json").json["rows"]
        assert cli(*command, url, *options, "--json").json["rows"] == expected
    assert cli("direction", "export", url, "ab", tmp_path / "ab.npy").code == 0
    assert cli("pack", url, tmp_path / "copy.zip").code == cli("verify", url).code == 0


@pytest.mark.slow
def test_only_required_chunks_are_fetched(hub, tmp_path):
    vectors = np.random.default_rng(0).standard_normal((1_024, 10, 1_024), dtype=np.float32)
    basinscope.import_vectors(vectors, tmp_path / "big.zarr")
    basinscope.pack(tmp_path / "big.zarr", URL)
    assert np.array_equal(basinscope.open(URL).vectors(7), vectors[:, 7])
    assert hub.downloaded_bytes < 0.16 * vectors.nbytes


def test_a_missing_repository_is_invalid_input(hub):
    with pytest.raises(BasinscopeError, match="no file at") as error_info:
        basinscope.open(URL)
    assert error_info.value.exit_code == 2
