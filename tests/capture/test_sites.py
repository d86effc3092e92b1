"""Every site and token choice equals plain hooks, and survives appends, repairs, packs and merges."""

import shutil
import zipfile
from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray
import zarr

import basinscope
from basinscope import DamagedStoreError, InputError
from basinscope.core import limits
from basinscope.injection.replay import measure_replay_error
from basinscope.store.opening import open_store
from basinscope.store.schema.manifest import ActivationKey, GenerationKey
from basinscope.store.writing.writer import StoreWriter
from tests.support.reference_model import ReferenceModel, compute_relative_error
from tests.support.sites import SITES, compute_site_states
from tests.support.stores import assert_same_data
from tests.support.tiny_models import BLOCKS, END, WIDTH

SUBJECTS = ["Paris", "Zürich", "東京", "New York", "x", "Rio"]
TABLE = pd.DataFrame(
    {
        "id": [f"p{row}" for row in range(len(SUBJECTS))],
        "text": [f"{'Tell me: ' * (row % 3)}is {subject} big?" for row, subject in enumerate(SUBJECTS)],
        "City": SUBJECTS,
        "answer": [["Yes", "No, it is not"][row % 2] for row in range(len(SUBJECTS))],
    }
)
CHOICES = ["last", "-2", "last-user", "mean", "all", "response", "generated", "span:City", "span-end:City"]
STEP_COUNT = 4
OPTIONS = {
    "chat": True,
    "prefill": "{answer}.",
    "generate": STEP_COUNT,
    "layer": 3,
    "site": SITES,
    "tokens": ["last", "all", "response", "generated", "span:City"],
}


def list_expected_positions(row, step_count):
    """The byte tokenizer has one token for each byte, and one for each of `<s>` and `</s>`."""
    user_start = 1 + len("[user]")
    user_stop = user_start + len(row.text.encode())
    span_start = user_start + row.text.encode().index(f" {row.City} ".encode()) + 1
    span_stop = span_start + len(row.City.encode())
    answer_start = user_stop + 1 + len("[assistant]")
    length = answer_start + len(row.answer) + 1
    return {
        "last": [length - 1],
        "-2": [length - 2],
        "last-user": [user_stop - 1],
        "mean": range(1, length),
        "all": range(length),
        "response": range(answer_start, length),
        "generated": range(length - 1, length - 1 + step_count),
        "span:City": range(span_start, span_stop),
        "span-end:City": [span_stop - 1],
    }


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "gemma3_text", "mixtral"])
def test_every_site_and_token_choice_equals_plain_hooks(family, checkpoint, tmp_path):
    table = TABLE[:4]
    basinscope.capture_prompts(
        table, checkpoint(family), tmp_path / "s", **OPTIONS | {"layer": "all", "tokens": CHOICES}
    )
    store, reference = basinscope.open(tmp_path / "s"), ReferenceModel(checkpoint(family))
    read_vectors = cache(lambda layer, choice, site: store.vectors(layer, choice, site=site))
    token_offsets = np.cumsum([0, *(len(store.token_ids(row)) for row in table.index)])
    for row in table.itertuples():
        prompt_ids = store.token_ids(row.Index)
        new_ids = [*reference.generate_greedy(prompt_ids, STEP_COUNT), END][:STEP_COUNT]
        states = compute_site_states(reference, family, prompt_ids + new_ids)
        for choice, positions in list_expected_positions(row, len(new_ids)).items():
            for (site, layer), values in states.items():
                expected = values[positions] if choice == "all" else values[positions].mean(axis=0, keepdims=True)
                start = token_offsets[row.Index] if choice == "all" else row.Index
                actual = read_vectors(layer, choice, site)[start : start + len(expected)]
                assert compute_relative_error(actual, expected) < 1e-4, (row.id, choice, site, layer)
    for choice in CHOICES:
        for layer in range(BLOCKS):
            parts = [read_vectors(layer, choice, site) for site in ("attn", "mlp")]
            block_input = read_vectors(layer - 1 if layer else "embed", choice, "resid")
            assert compute_relative_error(block_input + sum(parts), read_vectors(layer, choice, "resid")) < 1e-4


@pytest.fixture(scope="module")
def full_store(tmp_path_factory, llama):
    """Two windows. Tests must not modify it."""
    output_directory = tmp_path_factory.mktemp("full") / "full.zarr"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MAX_WINDOW_ROWS", 4)
        basinscope.capture_prompts(TABLE, llama, output_directory, **OPTIONS)
    return output_directory


def test_generated_is_the_mean_of_the_trajectory(full_store):
    store = basinscope.open(full_store)
    expected = [states.mean(axis=0) for states in store.trajectories(3)]
    assert compute_relative_error(store.vectors(3, "generated"), expected) < 1e-4


def test_plain_zarr_and_xarray_read_the_sites_by_their_transformer_lens_names(full_store):
    store, group = basinscope.open(full_store), zarr.open_group(full_store, mode="r")
    names = {"resid": "hook_resid_post", "attn": "hook_attn_out", "mlp": "hook_mlp_out", "heads": "attn.hook_z"}
    for site, name in names.items():
        np.testing.assert_array_equal(
            group[f"vectors/response/blocks.3.{name}"], store.vectors(3, "response", site=site)
        )
    dataset = xarray.open_zarr(full_store, group="vectors/response", consolidated=False)
    assert dict(dataset.sizes) == {"prompt": 6, "hidden": WIDTH, "head_hidden": 64, "bound": 2}
    assert (store.sites, store.head_count) == (list(SITES), 4)
    assert not [path for path in full_store.rglob("*") if ":" in path.name]


def test_conversions_and_batches_read_the_site(full_store):
    store = basinscope.open(full_store)
    expected = store.vectors(3, "span:city", site="heads")
    np.testing.assert_array_equal(store.to_xarray(3, "span:City", site="heads").to_numpy()[0], expected)
    np.testing.assert_array_equal(store.to_anndata(3, "span:City", site="heads").X, expected)
    ((vectors, rows),) = store.iter_batches(16, 3, "span:City", site="heads", return_rows=True)
    np.testing.assert_array_equal(vectors, expected[rows])


@pytest.mark.slow
def test_appends_of_prompts_sites_and_token_choices_equal_one_capture(full_store, tmp_path, llama, small_windows):
    output_directory, options = tmp_path / "s", {"chat": True, "prefill": "{answer}."}
    basinscope.capture_prompts(
        TABLE[:2], llama, output_directory, **options, layer=3, tokens="last", generate=STEP_COUNT
    )
    # The stored prompts are not in this file, so their spans are located from the store's own table.
    basinscope.capture_prompts(
        TABLE[2:3], llama, output_directory, **options, layer=3, tokens=OPTIONS["tokens"], append=True
    )
    basinscope.capture_prompts(TABLE[:5], llama, output_directory, **OPTIONS, append=True)
    basinscope.capture_prompts(TABLE, llama, output_directory, **options, append=True)
    assert_same_data(output_directory, full_store)


def test_appended_generated_vectors_use_the_stored_decoding(tmp_path, llama, monkeypatch):
    basinscope.capture_prompts(TABLE, llama, tmp_path / "s", layer=1, generate=STEP_COUNT)
    submit = llama.engine.submit

    def submit_without_decoding(requests, *arguments):
        assert not any(request.max_new_tokens for request in requests)
        return submit(requests, *arguments)

    monkeypatch.setattr(llama.engine, "submit", submit_without_decoding)
    basinscope.capture_prompts(TABLE, llama, tmp_path / "s", tokens="generated", append=True)
    store = basinscope.open(tmp_path / "s")
    expected = [states.mean(axis=0) for states in store.trajectories(1)]
    assert compute_relative_error(store.vectors(1, "generated"), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [
        f"{ActivationKey('span:City', 3, 'heads').path}/c.1.0",
        f"{ActivationKey('generated', 3, 'mlp').path}/c.0.0",
        f"{GenerationKey('ids').path}/c.1.0",
        "vectors/response/positions/c.0.0",
        "commits/c.1",
    ],
)
def test_verify_finds_a_missing_chunk_and_capture_repairs_it(full_store, tmp_path, llama, path):
    copy = shutil.copytree(full_store, tmp_path / "copy.zarr")
    (copy / path).unlink()
    assert not basinscope.verify(copy).summary["ok"]
    assert basinscope.capture_prompts(TABLE, llama, copy, **OPTIONS).summary["prompts_run"] <= 4
    assert_same_data(copy, full_store)


@pytest.mark.slow
def test_interrupted_capture_resumes(full_store, tmp_path, llama, monkeypatch, small_windows):
    commit_window = StoreWriter.commit_window

    def fail_at_second_window(writer, window, *arguments):
        if window == 1:
            raise OSError("No space left on device")
        commit_window(writer, window, *arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(StoreWriter, "commit_window", fail_at_second_window)
        basinscope.capture_prompts(TABLE, llama, tmp_path / "s", **OPTIONS)
    assert basinscope.info(tmp_path / "s").summary["committed_prompts"] == 4
    with pytest.raises(DamagedStoreError, match="partial"):
        basinscope.open(tmp_path / "s").vectors(3, site="mlp")
    assert basinscope.capture_prompts(TABLE, llama, tmp_path / "s", **OPTIONS).summary["prompts_run"] == 2
    assert_same_data(tmp_path / "s", full_store)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["zip", "h5"])
def test_pack_keeps_every_site_and_the_positions_of_the_selected_rows(full_store, tmp_path, llama, suffix):
    basinscope.pack(full_store, tmp_path / f"s.{suffix}", where="answer=Yes")
    basinscope.capture_prompts(TABLE[::2], llama, tmp_path / "expected", **OPTIONS)
    assert_same_data(tmp_path / f"s.{suffix}", tmp_path / "expected")
    actual, expected = (open_store(path).tokens.ranges for path in (tmp_path / f"s.{suffix}", tmp_path / "expected"))
    np.testing.assert_equal(actual, expected)


def test_append_to_a_store_that_was_packed_without_its_decoding_states(tmp_path, llama):
    basinscope.capture_prompts(TABLE[:4], llama, tmp_path / "s", layer="1,3", generate=3, generate_layer=3)
    basinscope.pack(tmp_path / "s", tmp_path / "s.zip", layer=1)
    with zipfile.ZipFile(tmp_path / "s.zip") as archive:
        archive.extractall(tmp_path / "unpacked")
    for path in tmp_path / "s", tmp_path / "unpacked":
        basinscope.capture_prompts(TABLE, llama, path, append=True)
    assert basinscope.open(tmp_path / "unpacked").continuations() == basinscope.open(tmp_path / "s").continuations()


def test_merge_keeps_the_shared_sites_and_token_choices(full_store, tmp_path, llama):
    basinscope.capture_prompts(TABLE[:3], llama, tmp_path / "a", **OPTIONS)
    options = {"site": "heads", "tokens": ["span:City", "generated"], "generate": STEP_COUNT + 1}
    basinscope.capture_prompts(TABLE[3:], llama, tmp_path / "b", **OPTIONS | options)
    basinscope.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "both")
    merged, expected = open_store(tmp_path / "both"), open_store(full_store)
    # Means over different numbers of steps are not comparable.
    assert {(key.site, key.tokens) for key in merged.manifest.activation_keys} == {
        ("heads", "span:City"),
        ("resid", "last"),
    }
    assert (
        compute_relative_error(*(store.read_vectors(3, "span:City", site="heads") for store in (merged, expected)))
        < 1e-5
    )
    np.testing.assert_array_equal(merged.tokens.ranges["span:City"], expected.tokens.ranges["span:City"])


def test_replay_check_covers_every_site_and_token_choice(full_store, llama):
    store = open_store(full_store)
    assert (
        max(measure_replay_error(store, llama, key) for key in store.manifest.activation_keys if key.layer == 3) < 1e-4
    )


def test_dry_run_plans_the_same_arrays_without_the_weights(full_store, checkpoint):
    summary = basinscope.capture_prompts(TABLE, checkpoint("llama"), dry_run=True, device="cpu", **OPTIONS).summary
    assert (summary["sites"], summary["token_choices"]) == (list(SITES), open_store(full_store).manifest.token_choices)
    sizes = {
        site: basinscope.capture_prompts(
            TABLE, checkpoint("llama"), dry_run=True, site=site, layer=1, tokens="all"
        ).summary["estimated_bytes"]
        for site in ("mlp", "heads")
    }
    token_count = sum(1 + len(text.encode()) for text in TABLE["text"])
    assert sizes["heads"] - sizes["mlp"] == pytest.approx(3.6 * token_count * (64 - WIDTH), abs=1)


def test_store_without_the_residual_stream_defaults_to_its_first_site(tmp_path, checkpoint, cli):
    TABLE.to_csv(tmp_path / "p.csv", index=False)
    arguments = ["capture", tmp_path / "p.csv", "--model", checkpoint("llama"), "--out", tmp_path / "s", "--json"]
    assert cli(*arguments, "--site", "heads", "--site", "MLP").json["summary"]["sites"] == ["mlp", "heads"]
    store, description = basinscope.open(tmp_path / "s"), cli("info", tmp_path / "s", "--json").json
    np.testing.assert_array_equal(store.vectors(), store.vectors(site="mlp"))
    assert {row["site"] for row in description["rows"] if row["layer"] == 0} == {
        "blocks.0.hook_mlp_out",
        "blocks.0.attn.hook_z",
    }
    assert (description["summary"]["heads"], description["summary"]["format"]) == (4, 4)
    with pytest.raises(InputError, match="no `site` resid, only 'mlp', 'heads'"):
        store.vectors(site="resid")
    assert "other --site (mlp, heads, not attn)" in cli(*arguments, "--site", "attn").get_error_line()
    assert "Unknown --site 'z'" in cli(*arguments, "--site", "z").get_error_line()
    assert "layer embed has none" in cli(*arguments, "--site", "mlp", "--layer", "embed").get_error_line()


@pytest.mark.parametrize(
    ("family", "site", "name"), [("mamba", "heads", "MambaBlock"), ("opt", "attn", "OPTDecoderLayer")]
)
def test_family_with_unknown_components_is_refused_by_name(family, site, name, checkpoint, tmp_path):
    with pytest.raises(InputError, match=name):
        basinscope.capture_prompts(TABLE, checkpoint(family), tmp_path / "s", site=site)
    assert not (tmp_path / "s").exists()


@pytest.mark.slow
def test_cluster_capture_equals_local_capture(full_store, tmp_path, checkpoint, cli):
    TABLE.to_csv(tmp_path / "p.csv", index=False)
    arguments = ["capture", tmp_path / "p.csv", "--model", checkpoint("llama"), "--out", tmp_path / "s", "--workers", 1]
    arguments += ["--chat", "--prefill", "{answer}.", "--generate", STEP_COUNT, "--layer", 3]
    arguments += [f"--site={site}" for site in SITES] + [f"--tokens={choice}" for choice in OPTIONS["tokens"]]
    assert cli(*arguments).code == 0
    assert_same_data(tmp_path / "s", full_store)
