"""The streaming capture: groups of windows, the bounded queue of writers, and the chunk encoder."""

import threading
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import xarray
import zarr

import basinscope
from basinscope.capture import scheduling
from basinscope.store.schema.layout import StoreLayout
from basinscope.store.writing.writer import StoreWriter
from tests.support.reference_model import ReferenceModel, compute_relative_error
from tests.support.tiny_models import save_checkpoint


@pytest.fixture
def one_window_per_group(small_windows, monkeypatch):
    monkeypatch.setattr(scheduling, "get_pass_tokens", lambda _: 1)


def test_windows_share_a_pass_and_their_prefix(tmp_path, llama, small_windows):
    texts, token_counts = [f"A shared prefix {letter}" for letter in "abcdefghijkl"], []
    with llama.engine.adapter.blocks[0].register_forward_hook(lambda *args: token_counts.append(args[2].shape[1])):
        basinscope.capture_prompts(pd.DataFrame({"text": texts}), llama, tmp_path / "s", tokens="last")
    assert token_counts == [len(texts[0]) + len(texts)]  # BOS and the prefix once, then one token for each prompt
    assert basinscope.verify(tmp_path / "s").summary["windows"] == 3


def test_windows_that_span_several_passes_equal_the_reference(tmp_path, llama, prompts, small_windows, monkeypatch):
    monkeypatch.setattr(llama.engine.executor, "pass_tokens", 12)
    prompts = prompts.sample(frac=1, random_state=0)
    basinscope.capture_prompts(prompts, llama, tmp_path / "s", layer="1,3", tokens=["last", "mean", "all"])
    store, reference = basinscope.open(tmp_path / "s"), ReferenceModel(llama.name)
    states = [reference.compute_states(store.token_ids(row))[3] for row in range(len(prompts))]
    assert compute_relative_error(store.vectors(3, "last"), [prompt[-1] for prompt in states]) < 1e-4
    assert compute_relative_error(store.vectors(3, "mean"), [prompt[1:].mean(axis=0) for prompt in states]) < 1e-4
    assert compute_relative_error(store.vectors(3, "all"), np.concatenate(states)) < 1e-4


@pytest.mark.slow
def test_compute_runs_ahead_of_a_slow_disk_by_a_bounded_amount(tmp_path, llama, one_window_per_group, monkeypatch):
    submit, commit, submissions, counts = llama.engine.submit, StoreWriter.commit_window, threading.Semaphore(0), []

    def commit_after_blocking(writer, window, *arguments):
        if window == 0:
            counts.append(sum(submissions.acquire(timeout=20) for _ in range(3)))
            time.sleep(0.5)
            counts.append(submissions.acquire(blocking=False))
        commit(writer, window, *arguments)

    monkeypatch.setattr(llama.engine, "submit", lambda *arguments: submissions.release() or submit(*arguments))
    monkeypatch.setattr(StoreWriter, "commit_window", commit_after_blocking)
    basinscope.capture_prompts(pd.DataFrame({"text": list(map(str, range(40)))}), llama, tmp_path / "s", layer=1)
    assert counts == [3, False]


def test_no_window_is_committed_after_a_failed_write(tmp_path, llama, prompts, one_window_per_group, monkeypatch):
    commit = StoreWriter.commit_window
    monkeypatch.setattr(
        StoreWriter, "commit_window", lambda *arguments: 1 / 0 if arguments[1] == 1 else commit(*arguments)
    )
    with pytest.raises(ZeroDivisionError):
        basinscope.capture_prompts(prompts, llama, tmp_path / "s", layer=1)
    assert [path.name for path in (tmp_path / "s" / "commits").glob("c.*")] == ["c.0"]


def test_overflow_preserves_the_store_being_overwritten(store, tmp_path, prompts):
    expected = basinscope.open(store).vectors(1)
    model = basinscope.load_model(save_checkpoint("llama", tmp_path / "model"))
    model.engine.adapter.blocks[2].register_forward_hook(lambda *arguments: arguments[2] / 0)
    with pytest.raises(basinscope.BasinscopeError, match="NaN or infinity at layer"):
        basinscope.capture_prompts(prompts, model, store, overwrite=True)
    assert np.array_equal(basinscope.open(store).vectors(1), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_plain_zarr_reads_every_array(tmp_path, llama, prompts, small_windows, dtype):
    options = {"layer": 1, "tokens": ["last", "all"], "generate": 3, "dtype": dtype}
    basinscope.capture_prompts(prompts[:10], llama.name, tmp_path / "s", **options)
    basinscope.pack(tmp_path / "s", tmp_path / "s.zip")
    store = basinscope.open(tmp_path / "s")
    for source in tmp_path / "s", zarr.storage.ZipStore(tmp_path / "s.zip"):
        root = zarr.open_group(source, mode="r")
        vectors = root["vectors/last/blocks.1.hook_resid_post"]
        assert np.array_equal(vectors[:], store.vectors(1, "last"))
        assert np.array_equal(root["generated/blocks.1.hook_resid_post"][9], store.trajectories(1)[9])
        assert root["prompts/text"][:].tolist() == prompts["text"][:10].tolist()
        assert root["tokens/ids"][:].tolist() == [token for row in range(10) for token in store.token_ids(row)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_means_are_rounded_once_to_the_dtype_of_the_model(tmp_path, llama, prompts, dtype):
    basinscope.capture_prompts(prompts, llama.name, tmp_path / "s", layer=2, tokens=["mean", "all"], dtype=dtype)
    store = basinscope.open(tmp_path / "s")
    states = np.split(store.vectors(2, "all"), np.cumsum([len(store.token_ids(row)) for row in range(11)]))
    exact = np.array([prompt[1:].mean(axis=0, dtype=np.float64) for prompt in states])
    group = xarray.open_zarr(tmp_path / "s", group="vectors/mean", consolidated=False, chunks=None)
    means = torch.tensor(group["blocks.2.hook_resid_post"].to_numpy())
    assert means.dtype == torch.float32
    assert torch.equal(means.to(getattr(torch, dtype)).float(), means)
    assert means.numpy() == pytest.approx(exact, rel=0.501 * torch.finfo(getattr(torch, dtype)).eps, abs=1e-7)


def test_an_lz4_store_stays_lz4_after_an_append(tmp_path, llama, prompts, monkeypatch):
    """Release 0.3.0 wrote half-precision captures with LZ4."""
    model, path = basinscope.load_model(llama.name, dtype="bfloat16"), tmp_path / "s"
    with monkeypatch.context() as patch:
        patch.setattr(StoreLayout, "create", partial(StoreLayout.create, compressor="lz4"))
        basinscope.capture_prompts(prompts[:5], model, path, layer=1)
    stored = basinscope.open(path).vectors(1, "mean")
    basinscope.capture_prompts(prompts, model, path, append=True)
    means = zarr.open_array(path / "vectors/mean/blocks.1.hook_resid_post", mode="r")
    assert means.metadata.to_dict()["codecs"][1]["configuration"]["cname"] == "lz4"
    assert np.array_equal(means[:5], stored)
    assert np.array_equal(means[:], basinscope.open(path).vectors(1, "mean"))
    assert basinscope.verify(path).summary["faults"] == 0
