"""The disk cache of passed self-checks: what it skips, and what makes a check run again."""

import pytest
import torch

import basinscope
from basinscope.model.engine import attention, kv_cache, self_check
from basinscope.model.engine.fast_paths import FastPath
from basinscope.model.requests import Request
from tests.support.reference_model import ReferenceModel
from tests.support.requests import LAYERS, assert_matches_reference, create_tokens
from tests.support.tiny_models import save_checkpoint

REQUESTS = [Request(create_tokens(9, seed), (), LAYERS, logits=True, max_new_tokens=4) for seed in range(2)]


@pytest.fixture
def count_probes(monkeypatch):
    """Return a function that loads a model, decodes with it, and returns the number of probes that ran."""
    probes, find_failure = [], self_check._find_failure
    monkeypatch.setattr(self_check, "_find_failure", lambda *arguments: probes.append(1) or find_failure(*arguments))

    def load_and_decode(directory, **options):
        probes.clear()
        basinscope.load_model(directory, device="cpu", **options).engine.run(REQUESTS)
        return len(probes)

    return load_and_decode


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text"])
def test_second_load_runs_no_probe_and_computes_the_same(checkpoint, count_probes, family):
    first = basinscope.load_model(checkpoint(family), device="cpu").engine
    expected = first.run(REQUESTS)
    assert count_probes(checkpoint(family)) == 0
    second = basinscope.load_model(checkpoint(family), device="cpu").engine
    assert all((a.logits == b.logits).all() for a, b in zip(second.run(REQUESTS), expected, strict=True))
    assert_matches_reference(second, ReferenceModel(checkpoint(family)), REQUESTS)


def test_changed_input_of_a_verdict_runs_the_probes_again(tmp_path, count_probes, monkeypatch):
    directory = save_checkpoint("llama", tmp_path)
    assert [count_probes(directory), count_probes(directory)] == [2, 0]
    assert count_probes(directory, dtype="bfloat16") == 2
    assert [count_probes(directory, trust_remote_code=True) for _ in range(2)] == [2, 2]
    for apply_change in [
        lambda: save_checkpoint("llama", directory, seed=1),
        lambda: (directory / "config.json").write_text((directory / "config.json").read_text() + "\n"),
        lambda: monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "ALL"),
        lambda: monkeypatch.setattr(torch, "get_num_threads", lambda: 1_000),
        lambda: monkeypatch.setattr(self_check, "get_library_versions", lambda _: {"torch": "99"}),
        lambda: monkeypatch.setattr(self_check, "get_file_signature", lambda path: [path.name, "edited"]),
    ]:
        apply_change()
        assert [count_probes(directory), count_probes(directory)] == [2, 0]


@pytest.mark.parametrize(
    ("fast_path", "owner", "name"),
    [(FastPath.CAUSAL_KERNEL, attention, "_attend_causal"), (FastPath.KV_CACHE, kv_cache, "attend_masked")],
)
def test_failed_check_fails_again_at_the_next_load(checkpoint, monkeypatch, fast_path, owner, name):
    monkeypatch.setattr(owner, name, None)
    for _ in range(2):
        engine = basinscope.load_model(checkpoint("llama"), device="cpu").engine
        engine.run(REQUESTS)
        assert list(engine.fast_paths.disabled) == [fast_path]
