"""Real Dask clusters on loopback, and a real S3 server."""

import os
import socket
import subprocess
import sys
import threading
import time
import uuid

import fsspec
import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn.datasets import make_blobs

import basinscope
from basinscope import BasinscopeError
from basinscope.capture import scheduling
from basinscope.core import cluster
from basinscope.store.lazy import StoreAddress
from basinscope.store.opening import open_store
from basinscope.store.writing import staging
from tests.support.stores import assert_same_data
from tests.support.tiny_saes import save_sae

pytestmark = pytest.mark.slow


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class ExternalCluster:
    """A cluster started with `dask scheduler` and `dask worker`."""

    def __init__(self):
        self.address, self.processes = f"tcp://127.0.0.1:{(port := find_free_port())}", []
        self._start_process("scheduler", "--port", port)

    def _start_process(self, *arguments):
        network_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", "dask", *map(str, arguments), *network_options]
        self.processes.append(
            subprocess.Popen(command, stderr=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"})
        )

    def add_workers(self, count, memory="0"):
        from distributed import Client

        for _ in range(count):
            self._start_process("worker", self.address, "--no-nanny", "--nthreads", 1, "--memory-limit", memory)
        with Client(self.address, timeout=60, set_as_default=False) as client:
            assert not count or client.wait_for_workers(count, 120) is None
        return self


@pytest.fixture
def external_cluster():
    yield (started := ExternalCluster())
    for process in started.processes:
        process.kill()
        process.wait()


@pytest.fixture
def many_prompts(prompts):
    return pd.DataFrame({"text": [f"{text} {n}" for n in range(8) for text in prompts["text"]]})


def test_capture_completes_after_a_worker_is_killed(
    tmp_path, many_prompts, llama, small_windows, external_cluster, monkeypatch
):
    options = {"tokens": ["last", "all"], "layer": "1,2", "generate": 3}
    options |= {"measure": ["loss", "entropy"], "target_column": "answer"}
    many_prompts["answer"] = many_prompts["text"].str[-4:]
    basinscope.capture_prompts(many_prompts, llama, tmp_path / "local", **options)
    commit_attempt, attempts, killed_worker = (
        staging.StagingArea.commit_attempt,
        [],
        external_cluster.add_workers(2).processes[1],
    )

    def commit_and_kill(self, attempt):
        commit_attempt(self, attempt)
        attempts.append(attempt)
        if len(attempts) == 6:
            killed_worker.kill()

    monkeypatch.setattr(scheduling, "get_pass_tokens", lambda _: 150)  # several tasks of a few windows
    monkeypatch.setattr(staging.StagingArea, "commit_attempt", commit_and_kill)
    with basinscope.on_cluster(external_cluster.address):
        basinscope.capture_prompts(many_prompts, llama.name, tmp_path / "distributed", **options)
    assert killed_worker.poll() is not None and len(attempts) == 24
    assert_same_data(tmp_path / "distributed", tmp_path / "local")
    assert not (tmp_path / "distributed" / staging.STAGING_DIRECTORY).exists()


def test_local_workers_listen_on_loopback_and_give_the_single_process_results(
    tmp_path, many_prompts, llama, small_windows
):
    save_sae(sae := tmp_path / "sae")
    points = make_blobs(900, 8, centers=3, random_state=0)[0]

    def run_pipeline(directory):
        for part in many_prompts[:10], many_prompts:  # the append starts inside a window
            basinscope.capture_prompts(part, llama, directory / "s", layer="1,2", sae=sae, append=True)
        basinscope.import_vectors(points, directory / "large")
        return basinscope.analyze_layers(directory / "s", draws=0), basinscope.analyze_basins(
            directory / "large", max_points=200
        )

    local = run_pipeline(tmp_path / "local")
    with basinscope.on_cluster(workers=2):
        distributed = run_pipeline(tmp_path / "distributed")
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        hosts = [
            c.laddr.ip for process in processes for c in process.net_connections() if c.status == psutil.CONN_LISTEN
        ]
        resource_counts = cluster.current_cluster.get().run_on_each_worker(lambda: len(cluster._worker_resources))
    assert len(hosts) >= 3 and set(hosts) == {"127.0.0.1"} and max(resource_counts) == 1
    assert_same_data(tmp_path / "distributed/s", tmp_path / "local/s")
    codes = [basinscope.open(tmp_path / name / "s").codes().toarray() for name in ("local", "distributed")]
    assert codes[0].any() and np.allclose(*codes, atol=1e-3)
    for actual, expected in zip(distributed, local, strict=True):
        pd.testing.assert_frame_equal(actual.rows, expected.rows, rtol=1e-3)


def test_unreachable_or_empty_cluster_raises_error(cli, store, external_cluster, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(cluster, "_FIRST_WORKER_TIMEOUT_SECONDS", 1)
    assert "dask scheduler" in cli(
        "analyze", "layers", store, "--scheduler", f"127.0.0.1:{find_free_port()}"
    ).get_error_line(1)
    assert "no workers" in cli(
        "analyze", "layers", store, "--scheduler", external_cluster.add_workers(0).address
    ).get_error_line(1)
    assert "at least 1" in cli("analyze", "layers", store, "--workers", 0).get_error_line(2)


def test_worker_without_store_access_raises_error_and_store_stays_valid(store, prompts, llama, external_cluster):
    def hide_store():
        from basinscope.store import lazy
        from basinscope.store.writing import staging

        staging.STAGING_DIRECTORY, lazy.open_location = "elsewhere", lambda *_, **__: basinscope.open("/nowhere")

    with basinscope.on_cluster(external_cluster.add_workers(1).address):
        cluster.current_cluster.get().run_on_each_worker(hide_store)
        with pytest.raises(BasinscopeError, match="worker cannot see"):
            basinscope.capture_prompts(prompts, llama, store, layer=3, append=True)
        with pytest.raises(BasinscopeError, match="worker cannot see"):
            basinscope.analyze_layers(store)
    assert basinscope.verify(store).summary["ok"] and basinscope.open(store).layers == [1, 2]


def test_model_over_worker_memory_limit_raises_error(tmp_path, prompts, llama, external_cluster):
    with (
        basinscope.on_cluster(external_cluster.add_workers(1, "800MB").address),
        pytest.raises(BasinscopeError, match="--memory-limit"),
    ):
        basinscope.capture_prompts(prompts, llama, tmp_path / "s")
    assert not (tmp_path / "s").exists()


def test_killed_scheduler_raises_error(external_cluster):
    with (
        basinscope.on_cluster(external_cluster.add_workers(1).address),
        pytest.raises(BasinscopeError, match="scheduler is unreachable"),
    ):
        threading.Timer(1, external_cluster.processes[0].kill).start()
        list(cluster.current_cluster.get().stream([lambda: time.sleep(60)]))


def test_dataset_over_memory_limit_raises_error(clusters, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: type("Memory", (), {"total": 20_000}))
    with pytest.raises(BasinscopeError, match="Lower `max_points`"):
        basinscope.analyze_basins(clusters)


@pytest.fixture
def bucket(monkeypatch):
    if not (endpoint := os.environ.get("BASINSCOPE_TEST_S3")):
        pytest.skip("needs an S3 server on loopback; .ci/run starts one, and gives its URL as BASINSCOPE_TEST_S3")
    settings = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test-secret"}
    for name, value in {**settings, "EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    fsspec.filesystem("s3").mkdir(name := f"test-{uuid.uuid4().hex}")
    return f"s3://{name}"


@pytest.mark.parametrize("suffix", [".zip", ".h5", ".zarr"])
def test_store_on_s3_matches_local_store(cli, clusters, bucket, suffix):
    basinscope.analyze_direction(clusters, "group=a", "group=b", name="ab")
    if suffix == ".zarr":
        fsspec.filesystem("s3").put(f"{clusters}/", f"{bucket}/run.zarr", recursive=True)
    else:
        assert cli("pack", clusters, f"{bucket}/run{suffix}").code == 0
        assert "--overwrite" in cli("pack", clusters, f"{bucket}/run{suffix}").get_error_line()
    url = f"{bucket}/run{suffix}"
    assert cli("verify", url).code == 0 and cli("info", url, "--json").json["summary"]["directions"] == ["ab"]
    assert np.array_equal(
        StoreAddress.from_store(open_store(url)).open().read_vectors(1), basinscope.open(clusters).vectors(1)
    )
    assert cli("analyze", "basins", url, "--json").json["summary"]["basins"] == 3
    assert cli("info", f"{bucket}/absent{suffix}").get_error_line()


def test_replaced_hdf5_file_on_s3_is_read_again(clusters, bucket):
    for label in "ab":
        basinscope.annotate(clusters, pd.DataFrame({"id": [0], "label": label}), overwrite=True)
        basinscope.pack(clusters, f"{bucket}/run.h5", overwrite=True)
        assert basinscope.open(f"{bucket}/run.h5").prompts["label"][0] == label


def test_workers_read_from_s3(cli, tmp_path, bucket):
    basinscope.import_vectors(make_blobs(900, 8, centers=3, random_state=0)[0], tmp_path / "s")
    basinscope.pack(tmp_path / "s", f"{bucket}/s.zip")
    command = ["analyze", "basins", "--max-points", 200, "--json"]
    assert cli(*command, f"{bucket}/s.zip", "--workers", 2).json["rows"] == cli(*command, tmp_path / "s").json["rows"]


def test_invalid_credentials_are_not_reported_as_missing_store(clusters, bucket):
    basinscope.pack(clusters, f"{bucket}/s.zip")
    command = [sys.executable, "-m", "basinscope", "info", f"{bucket}/s.zip"]
    process = subprocess.run(
        command, env=os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"}, capture_output=True, text=True
    )
    assert process.returncode == 1 and "credentials" in process.stderr and process.stderr.count("\n") == 1
