"""Reads from URLs, against a loopback server that can inject failures."""

import gzip
import hashlib
import json
import logging
import os
import re
import shutil
import threading
import time
import traceback
from email.utils import formatdate
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest

import basinscope
from basinscope import BasinscopeError, DamagedStoreError
from basinscope.core import remote
from basinscope.prompts.table import read_prompts

QUERY = "token=SECRET%2Fa%3D%7E+b"


class FaultyHandler(SimpleHTTPRequestHandler):
    """Serves `server.root`. `server.get_fault(request_count)` returns a status, "truncate", "disconnect" or None."""

    def do_GET(self):
        server = self.server
        server.request_paths.append(self.path)
        name = self.path.partition("?file=")[2] or self.path.partition("?")[0][1:]
        fault, path = server.get_fault(len(server.request_paths)), server.root / name
        if server.failing_name == path.name:
            fault = 503
        if fault == "disconnect":
            return
        if self.path.endswith("/") and path.is_dir():
            self.wfile.write(self.list_directory(path).read())
            return
        if isinstance(fault, int) or not path.is_file():
            self.send_error(fault if isinstance(fault, int) else server.missing_status)
            return
        body = content = path.read_bytes()
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "") if server.supports_ranges else None
        self.send_response(206 if match else 200)
        if match:
            body = content[int(match[1]) : int(match[2]) + 1]
            self.send_header("Content-Range", f"bytes {match[1]}-{match[2]}/{len(content)}")
        self.send_header("Content-Length", str(len(body)))
        for name, value in server.get_headers(path).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            server.body_sizes.append(len(body))
            self.wfile.write(body[: len(body) // 2] if fault == "truncate" else body)

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_POLICY", remote.RETRY_POLICY.new(backoff_factor=0))
    with ThreadingHTTPServer(("127.0.0.1", 0), FaultyHandler) as http_server:
        http_server.url, http_server.root = f"http://127.0.0.1:{http_server.server_port}", tmp_path
        http_server.request_paths, http_server.missing_status, http_server.get_fault = [], 404, lambda _: None
        http_server.body_sizes, http_server.supports_ranges, http_server.failing_name = [], True, None
        http_server.get_headers = lambda _: {}
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield http_server
        http_server.shutdown()


def publish_store(server, store_path, suffix):
    if suffix != ".zarr":
        basinscope.pack(store_path, store_path.with_suffix(suffix))
    return f"{server.url}/{store_path.stem}{suffix}?{QUERY}"


@pytest.mark.parametrize("suffix", [".zarr", ".zip", ".h5"])
@pytest.mark.parametrize("fault", [429, 500, "truncate", "disconnect"])
def test_transient_failure_is_retried_and_query_is_sent_unchanged(server, clusters, suffix, fault):
    url = publish_store(server, clusters, suffix)
    server.get_fault = lambda request_count: fault if request_count % 2 else None
    assert np.array_equal(basinscope.open(url).vectors(1), basinscope.open(clusters).vectors(1))
    assert {path.partition("?")[2] for path in server.request_paths} == {QUERY}


@pytest.mark.parametrize("suffix", [".zarr", ".zip"])
@pytest.mark.parametrize(("fault", "attempt_count"), [(500, 5), ("truncate", 5), ("disconnect", 5), (401, 1)])
def test_persistent_failure_is_bounded_and_hides_query(server, clusters, caplog, suffix, fault, attempt_count):
    caplog.set_level(logging.INFO)
    url = publish_store(server, clusters, suffix)
    server.get_fault = lambda request_count: fault if request_count > 1 else None
    with pytest.raises(BasinscopeError, match="Cannot fetch") as error_info:
        basinscope.open(url).vectors(1)
    assert len(server.request_paths) == 1 + attempt_count
    assert "SECRET" not in "".join(traceback.format_exception(error_info.value)) + caplog.text


def test_403_for_missing_key_is_treated_as_absent(server, clusters):
    server.missing_status = 403
    result = basinscope.analyze_basins(publish_store(server, clusters, ".zarr"), draws=0)
    assert result.rows.equals(basinscope.analyze_basins(clusters, draws=0).rows)


def test_403_after_token_expiry_is_not_reported_as_corruption(server, clusters):
    store = basinscope.open(publish_store(server, clusters, ".zarr"))
    server.get_fault = lambda _: 403
    with pytest.raises(BasinscopeError, match="HTTP 403") as error_info:
        store.vectors(1)
    assert not isinstance(error_info.value, DamagedStoreError)


def test_prompt_file_is_read_from_url_without_leaking_query(server, tmp_path):
    (tmp_path / "joy.csv.gz").write_bytes(gzip.compress(b"text\nhello\n"))
    (tmp_path / "fear.txt").write_text("boo")
    server.get_fault = lambda request_count: 503 if request_count == 1 else None
    table = read_prompts([f"{server.url}/{name}?{QUERY}" for name in ("joy.csv.gz", "fear.txt")]).table
    assert table[["text", "group"]].to_numpy().tolist() == [["hello", "joy"], ["boo", "fear"]]
    with pytest.raises(basinscope.InputError, match=r"no prompt file at .*/absent\.csv\.$"):
        read_prompts(f"{server.url}/absent.csv?{QUERY}")


@pytest.mark.parametrize("suffix", [".zarr", ".zip"])
@pytest.mark.slow
def test_s3_bucket_without_list_permission_is_readable(server, clusters, tmp_path, monkeypatch, request, suffix):
    s3fs = pytest.importorskip("s3fs")
    settings = {"ENDPOINT_URL": server.url, "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}
    for name, value in {**settings, "EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3fs.S3FileSystem.clear_instance_cache()
    request.addfinalizer(s3fs.S3FileSystem.clear_instance_cache)
    publish_store(server, clusters, suffix)
    (tmp_path / "bucket").symlink_to(tmp_path)
    server.missing_status = 403
    result = basinscope.analyze_basins(f"s3://bucket/clusters{suffix}", draws=0)
    assert result.rows.equals(basinscope.analyze_basins(clusters, draws=0).rows)


def test_prompt_file_is_read_from_mock_hub(server, tmp_path, monkeypatch):
    content = "text\nhello\n"
    entry = {"type": "file", "path": "p.csv", "size": len(content), "oid": "0" * 40}
    responses = {
        "api/datasets/user/repo/revision/main": json.dumps({"id": "user/repo"}),
        "api/datasets/user/repo/tree/main": json.dumps([entry]),
        "api/datasets/user/repo/paths-info/main": json.dumps([entry]),
        "datasets/user/repo/resolve/main/p.csv": content,
    }
    for path, body in responses.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(body)
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url, "token": False})
    assert read_prompts("hf://datasets/user/repo@main/p.csv").table["text"].tolist() == ["hello"]


@pytest.mark.parametrize("supports_ranges", [True, False])
@pytest.mark.parametrize("suffix", [".zarr", ".zip", ".h5"])
@pytest.mark.slow
def test_commands_read_store_from_url(store, server, llama, cli, tmp_path, suffix, supports_ranges):
    server.supports_ranges = supports_ranges
    basinscope.analyze_direction(store, "group=a", "group=b", name="ab")
    if suffix != ".zarr":
        basinscope.pack(store, store.with_suffix(suffix))
    url = f"{server.url}/run{suffix}"
    assert cli("info", url, "--json").json["summary"]["directions"] == ["ab"]
    assert cli("verify", url).code == 0
    for command, options in [
        (["analyze", "detours"], ["--pair", "p0", "p9"]),
        (["analyze", "centroids"], ["--by", "group", "--direction", "ab"]),
        (["inject", "interpolate"], ["--pair", "p0", "p9", "--steps", 2, "--model", llama.name]),
    ]:
        assert (
            cli(*command, url, *options, "--json").json["rows"] == cli(*command, store, *options, "--json").json["rows"]
        )
    assert cli("pack", url, tmp_path / "copy.zip").code == 0
    assert np.array_equal(basinscope.open(tmp_path / "copy.zip").vectors(2), basinscope.open(store).vectors(2))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".zarr", ".zip"])
def test_only_required_chunks_are_fetched(tmp_path, server, suffix):
    vectors = np.random.default_rng(0).standard_normal((1_024, 10, 256), dtype=np.float32)
    basinscope.import_vectors(vectors, tmp_path / "big.zarr")
    basinscope.pack(tmp_path / "big.zarr", tmp_path / "big.zip")
    assert np.array_equal(basinscope.open(f"{server.url}/big{suffix}").vectors(7), vectors[:, 7])
    assert sum(server.body_sizes) < 0.16 * vectors.nbytes


def test_missing_chunk_is_corruption_but_server_error_is_not(store, server):
    server.failing_name = "c.1.0"
    with pytest.raises(BasinscopeError, match="HTTP 503") as error_info:
        basinscope.open(f"{server.url}/run.zarr?signature=secret").vectors(1)
    assert not isinstance(error_info.value, DamagedStoreError) and "secret" not in str(error_info.value)
    server.failing_name = None
    (store / "vectors/last/blocks.1.hook_resid_post/c.1.0").unlink()
    with pytest.raises(DamagedStoreError, match=r"c\.1\.0 is missing"):
        basinscope.open(f"{server.url}/run.zarr").vectors(1)


@pytest.mark.parametrize("suffix", [".zarr", ".zip", ".h5"])
def test_missing_url_is_an_input_error(server, cli, suffix):
    assert f"nothing{suffix}" in cli("info", f"{server.url}/nothing{suffix}").get_error_line(2)


@pytest.mark.parametrize("supports_ranges", [True, False])
@pytest.mark.parametrize("suffix", [".zip", ".h5"])
def test_archive_without_suffix_opens_from_url_and_disk(server, clusters, tmp_path, suffix, supports_ranges):
    server.supports_ranges, path = supports_ranges, tmp_path / "files" / f"run{suffix}" / "content"  # as on Zenodo
    basinscope.pack(clusters, tmp_path / f"run{suffix}")
    path.parent.mkdir(parents=True)
    (tmp_path / f"run{suffix}").rename(path)
    for location in f"{server.url}/files/run{suffix}/content?{QUERY}", path:
        assert np.array_equal(basinscope.open(location).vectors(1), basinscope.open(clusters).vectors(1))


@pytest.mark.parametrize(("name", "missing_status"), [("run", 404), ("run", 403), ("run/", 404)])
def test_directory_without_suffix_opens_from_url(server, clusters, name, missing_status):
    server.missing_status, expected = missing_status, basinscope.open(clusters).vectors(1)
    clusters.rename(server.root / "run")
    assert np.array_equal(basinscope.open(f"{server.url}/{name}").vectors(1), expected)


def test_web_page_is_not_a_store(server):
    (server.root / "record").write_text("<html></html>")
    with pytest.raises(basinscope.InputError, match="no basinscope store"):
        basinscope.open(f"{server.url}/record")


VALIDATORS = {
    "none": lambda _: {},
    "etag": lambda path: {"ETag": hashlib.sha256(path.read_bytes()).hexdigest()},
    "last-modified": lambda path: {"Last-Modified": formatdate(path.stat().st_mtime, usegmt=True)},
}


def pack_with_label(store_path, out, label):
    basinscope.annotate(store_path, pd.DataFrame({"id": [0], "label": label}), overwrite=True)
    basinscope.pack(store_path, out, overwrite=True)


@pytest.mark.parametrize("validator", VALIDATORS)
def test_replaced_hdf5_file_is_read_again(server, clusters, validator):
    server.get_headers = VALIDATORS[validator]
    for label in "aba":
        pack_with_label(clusters, server.root / "run.h5", label)
        assert basinscope.open(f"{server.url}/run.h5").prompts["label"][0] == label


@pytest.mark.parametrize("validator", ["etag", "last-modified"])
def test_unchanged_hdf5_file_is_downloaded_once_per_cache(server, clusters, validator):
    server.get_headers, url = VALIDATORS[validator], publish_store(server, clusters, ".h5")
    os.utime(clusters.with_suffix(".h5"), (0, time.time() - 60))
    for _ in range(2):
        basinscope.open(url)
    assert sum(server.body_sizes) < clusters.with_suffix(".h5").stat().st_size + 10
    shutil.rmtree(Path(os.environ["BASINSCOPE_CACHE"], "unpacked"))
    assert len(basinscope.open(url)) == 90


def test_last_modified_of_the_current_second_is_not_a_version(server, tmp_path):
    (tmp_path / "file").write_text("content")
    server.get_headers = lambda _: {"ETag": "1", "Last-Modified": formatdate(time.time() + 60, usegmt=True)}
    assert remote.create_client(f"{server.url}/file").read_version() is None


@pytest.mark.parametrize("suffix", [".zip", ".h5"])
def test_urls_that_differ_in_their_query_are_different_files(server, clusters, suffix):
    server.get_headers = lambda _: {"ETag": "1"}  # an ETag is unique only within its URL
    for label in "ab":
        pack_with_label(clusters, server.root / f"{label}{suffix}", label)
    for label in "aba":
        assert basinscope.open(f"{server.url}/download?file={label}{suffix}").prompts["label"][0] == label
    basinscope.annotate(f"{server.url}/download?file=a{suffix}", pd.DataFrame({"id": [0], "mine": "x"}))
    assert "mine" in basinscope.open(f"{server.url}/download?file=a{suffix}").prompts
    assert "mine" not in basinscope.open(f"{server.url}/download?file=b{suffix}").prompts


@pytest.mark.parametrize("function", [basinscope.open, basinscope.verify])
def test_h5py_is_usable_in_another_thread_during_each_request(server, clusters, function):
    """A garbage collection in an I/O thread takes h5py's lock, so no request may be sent while it is held."""
    url, blocked_requests = publish_store(server, clusters, ".h5"), []

    def use_h5py(request_count):
        thread = threading.Thread(target=lambda: h5py.File(clusters.with_suffix(".h5")).close(), daemon=True)
        thread.start()
        thread.join(timeout=0 if blocked_requests else 10)
        if thread.is_alive():
            blocked_requests.append(request_count)

    server.get_fault = use_h5py
    function(url)
    assert not blocked_requests


@pytest.mark.parametrize("suffix", [".zip", ".h5"])
def test_open_store_and_saved_columns_follow_the_content_of_a_url(server, clusters, suffix):
    labels = pd.DataFrame({"id": [0], "label": "x"})
    for name in "ab":
        basinscope.pack(clusters, server.root / f"{name}{suffix}", where=f"group!={name}", layer=0)
    first, second = (basinscope.open(f"{server.url}/download?file={name}{suffix}") for name in "ab")
    basinscope.annotate(second, labels)
    assert "label" not in first.prompts and "label" in basinscope.open(server.root / f"b{suffix}").prompts
    shutil.copy(server.root / f"b{suffix}", server.root / f"a{suffix}")
    assert first.prompts["label"][0] == "x"
