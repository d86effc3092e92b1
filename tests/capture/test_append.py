"""`--append`, and any sequence of adding, crashing, resuming, packing and verifying."""

import itertools
import shutil
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import basinscope
from basinscope import InputError
from basinscope.store.backends.files import DirectoryBackend
from basinscope.store.opening import open_store
from tests.support.reference_model import ReferenceModel, compute_relative_error


def test_append_of_prompts_and_layers_preserves_existing_vectors(tmp_path, prompts, llama, small_windows):
    path = tmp_path / "s"
    basinscope.capture_prompts(prompts[:6], llama, path, layer=1)
    before = basinscope.open(path).vectors(1)
    assert basinscope.capture_prompts(prompts[6:], llama, path, append=True).summary["prompts_run"] == 6
    assert basinscope.capture_prompts(prompts[6:], llama, path, append=True).summary["prompts_run"] == 0
    basinscope.capture_prompts(prompts[:1], llama, path, layer=3, append=True)
    basinscope.capture_prompts(prompts, llama, tmp_path / "expected", layer="1,3")
    appended, expected = basinscope.open(path), basinscope.open(tmp_path / "expected")
    assert np.array_equal(appended.vectors(1)[:6], before)
    pd.testing.assert_frame_equal(appended.prompts, prompts)
    for layer in 1, 3:
        assert compute_relative_error(appended.vectors(layer), expected.vectors(layer)) < 1e-5


def test_a_file_without_ids_is_appended_once(tmp_path, llama):
    for texts in "ab", "cd", "cd", "abcde":
        basinscope.capture_prompts(pd.DataFrame({"text": list(texts)}), llama, tmp_path / "s", append=True)
    assert basinscope.open(tmp_path / "s").prompts.to_dict("list") == {"id": list("01234"), "text": list("abcde")}


def test_append_rejects_a_changed_prompt(store, prompts, llama):
    with pytest.raises(InputError, match="'p0' is already stored with another text"):
        basinscope.capture_prompts(prompts.assign(text="other"), llama, store, append=True)


@pytest.mark.slow
def test_append_invalidates_cached_results_and_directions(store, prompts, llama):
    basinscope.analyze_direction(store, "group=a", "group=b", name="ab")
    basinscope.capture_prompts(prompts, llama, store, layer=3, append=True)
    assert basinscope.open(store).direction("ab", 1).shape == (32,)
    assert len(basinscope.analyze_basins(store, draws=0).rows) == 12
    basinscope.capture_prompts(pd.DataFrame({"id": ["new"], "text": ["more"]}), llama, store, append=True)
    assert len(basinscope.analyze_basins(store, draws=0).rows) == 13
    with pytest.raises(InputError, match="is outdated"):
        basinscope.open(store).direction("ab", 1)


@pytest.mark.slow
def test_any_operation_sequence_preserves_the_data(tmp_path, llama, small_windows):
    reference, store_ids = ReferenceModel(llama.name), itertools.count()
    texts = [f"{number**5}" for number in range(40)]
    expected_states = [reference.compute_states(llama.tokenizer(text)["input_ids"]) for text in texts]

    class StoreStateMachine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.path, self.count, self.layers, self.finished = tmp_path / f"s{next(store_ids)}", 0, set(), False

        def capture(self, failing_write_index=None):
            write, calls = DirectoryBackend.write, itertools.count()

            def write_or_fail(*arguments):
                if next(calls) == failing_write_index:
                    raise OSError("the disk is full")
                write(*arguments)

            table = pd.DataFrame({"text": texts[: self.count]})
            self.finished = False
            with pytest.MonkeyPatch.context() as patch, suppress(OSError):
                patch.setattr(DirectoryBackend, "write", write_or_fail)
                basinscope.capture_prompts(table, llama, self.path, layer=self.layers, tokens="last", append=True)
                self.finished = True

        def assert_vectors_match(self, store):
            reader = open_store(store)
            for layer in store.layers:
                if count := reader.get_committed_prompts(reader.resolve_activation_key(layer, None)):
                    assert (
                        compute_relative_error(
                            store.vectors(layer), [states[layer][-1] for states in expected_states[:count]]
                        )
                        < 1e-4
                    )

        @rule(
            added_count=st.integers(0, 5), layer=st.integers(0, 3), failing_write_index=st.none() | st.integers(0, 35)
        )
        def append_prompts(self, added_count, layer, failing_write_index):
            self.count = min(len(texts), max(1, self.count + added_count))
            self.layers.add(layer)
            self.capture(failing_write_index)

        @precondition(lambda self: self.count)
        @rule()
        def resume(self):
            self.capture()
            store = basinscope.open(self.path)
            assert (len(store), set(store.layers)) == (self.count, self.layers)

        @precondition(lambda self: self.finished)
        @rule(suffix=st.sampled_from([".zip", ".h5"]))
        def pack(self, suffix):
            basinscope.pack(self.path, archive := self.path.with_suffix(suffix), overwrite=True)
            assert basinscope.verify(archive).summary["ok"]
            assert len(basinscope.open(archive)) == self.count
            self.assert_vectors_match(basinscope.open(archive))

        @precondition(lambda self: (self.path / "zarr.json").exists())
        @invariant()
        def verify(self):
            summary = basinscope.verify(self.path).summary
            assert summary["faults"] == 0 and (summary["ok"] or not self.finished)
            self.assert_vectors_match(basinscope.open(self.path, allow_partial=True))

        def teardown(self):
            shutil.rmtree(self.path, ignore_errors=True)

    run_state_machine_as_test(StoreStateMachine, settings=settings(max_examples=20, stateful_step_count=8))
