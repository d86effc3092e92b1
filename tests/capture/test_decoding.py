"""`capture --generate` and `analyze trajectories`."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.stats import pearsonr

import basinscope
from basinscope.analysis.trajectories import measure_motion
from tests.support.figures import assert_figure_shows
from tests.support.reference_model import ReferenceModel, compute_relative_error
from tests.support.tiny_models import CONTEXT, END, save_checkpoint


@pytest.fixture
def decoded_store(tmp_path, prompts, llama, small_windows, copy_template):
    capture = partial(basinscope.capture_prompts, prompts, llama, layer="1,2", generate=6)
    return copy_template("decoded", capture, tmp_path / "s")


def assert_same_decoding(actual, expected, rows=None, layer=2):
    actual, expected = basinscope.open(actual), basinscope.open(expected)
    assert basinscope.verify(actual).summary["ok"] and actual.continuations() == expected.continuations(rows)
    assert (
        compute_relative_error(np.vstack(actual.trajectories(layer)), np.vstack(expected.trajectories(layer, rows)))
        < 1e-5
    )


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "falcon"])
def test_text_and_states_equal_reference_greedy_decoding(tmp_path, prompts, checkpoint, family):
    model, reference = basinscope.load_model(checkpoint(family)), ReferenceModel(checkpoint(family))
    basinscope.capture_prompts(prompts[::3], model, tmp_path / "s", generate=7, generate_layer="1,3")
    store = basinscope.open(tmp_path / "s")
    for row, (text, trajectory) in enumerate(zip(store.continuations(), store.trajectories(3), strict=True)):
        ids = store.token_ids(row)
        generated_ids = reference.generate_greedy(ids, 7)
        assert text == model.tokenizer.decode(generated_ids)
        assert (
            compute_relative_error(trajectory, reference.compute_states(ids + generated_ids)[3][len(ids) - 1 :][:7])
            < 1e-4
        )
    with pytest.raises(basinscope.InputError, match="layers 1,3"):
        store.trajectories(2)


def test_velocity_and_curvature_of_a_circle_match_the_closed_form():
    angles = 0.3 * np.arange(10)
    actual = measure_motion(5 * np.c_[np.cos(angles), np.sin(angles)])
    assert (actual["velocity"], actual["curvature"]) == pytest.approx((10 * np.sin(0.15), 0.3))


def test_scores_gaps_and_the_correlation_follow_from_the_stored_states(decoded_store):
    basinscope.analyze_direction(decoded_store, "group=a", "group=b", name="ab")
    store, result = (
        basinscope.open(decoded_store),
        basinscope.analyze_trajectories(decoded_store, direction="ab", layer=1),
    )
    trajectories, unit_vector = store.trajectories(1), store.direction("ab", 1)
    velocities = [np.linalg.norm(np.diff(trajectory, axis=0), axis=1).mean() for trajectory in trajectories]
    expected = pearsonr(store.vectors(1) @ unit_vector, velocities)
    assert result.rows["velocity"].tolist() == pytest.approx(velocities, rel=1e-5)
    actual = [result.summary["r"], result.summary["p_value"], *result.summary["r_interval"]]
    assert actual == pytest.approx([*expected, *expected.confidence_interval()], abs=1e-4)
    gap = np.mean([(trajectory[0] - trajectory[1:].mean(axis=0)) @ unit_vector for trajectory in trajectories[:4]])
    assert result.summary["each_group"][0]["gap"] == pytest.approx(gap, rel=1e-4)
    assert_figure_shows(result)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_immediate_end_token_gives_no_velocity_and_a_note(tmp_path, prompts):
    def force_end_token(network):
        network.transformer.ln_f.weight.zero_()
        network.transformer.ln_f.bias.copy_(100 * network.lm_head.weight[END].mul_(5))

    model = basinscope.load_model(save_checkpoint("gpt2", tmp_path / "m", change=force_end_token))
    basinscope.capture_prompts(prompts, model, store := tmp_path / "s", generate=5)
    basinscope.analyze_direction(store, "group=a", "group=b", name="ab")
    result = basinscope.analyze_trajectories(store, direction="ab")
    assert (
        set(result.rows["text"]) == {""} and set(result.rows["steps"]) == {1} and result.rows["velocity"].isna().all()
    )
    assert result.summary["r"] is None and "only one step" in " ".join(result.summary["notes"])
    assert_figure_shows(result)
    drift = basinscope.inject_drift(store, [("p0", "p5")], by="group", model=model)
    assert drift.summary["p_return"] is None and "ends at its first" in " ".join(drift.summary["notes"])
    assert_figure_shows(drift)


def test_decoding_stops_at_the_context_limit(tmp_path, llama):
    table = pd.DataFrame({"text": ["x" * (CONTEXT - 3), "short"]})
    result = basinscope.capture_prompts(table, llama, tmp_path / "s", layer=1, generate=6)
    assert list(map(len, basinscope.open(tmp_path / "s").trajectories())) == [3, 6]
    assert "fewer steps" in result.summary["notes"][0]


@pytest.mark.slow
def test_append_adds_or_continues_decoding(decoded_store, tmp_path, prompts, llama):
    basinscope.capture_prompts(prompts, llama, tmp_path / "added", layer="1,2")
    assert basinscope.info(tmp_path / "added").summary["format"] == 4
    with pytest.raises(basinscope.InputError, match="`append` `generate`"):
        basinscope.analyze_trajectories(tmp_path / "added")
    basinscope.capture_prompts(prompts, llama, tmp_path / "added", generate=6, append=True)
    basinscope.capture_prompts(prompts[:6], llama, tmp_path / "appended", layer="1,2", generate=6)
    basinscope.capture_prompts(prompts, llama, tmp_path / "appended", append=True)
    for name in "added", "appended":
        assert_same_decoding(tmp_path / name, decoded_store)
    with pytest.raises(basinscope.InputError, match=r"`generate` \(6 steps at layers 1-2, not 9"):
        basinscope.capture_prompts(prompts, llama, decoded_store, generate=9, append=True)


@pytest.mark.slow
@pytest.mark.parametrize("chunk", ["ids/c.1.0", "text/c.1", "blocks.2.hook_resid_post/c.1.0.0"])
def test_missing_chunk_is_reported_and_repaired(decoded_store, tmp_path, prompts, llama, chunk):
    basinscope.pack(decoded_store, tmp_path / "before.zip")
    (decoded_store / "generated" / chunk).unlink()
    with pytest.raises(basinscope.DamagedStoreError, match=chunk):
        basinscope.analyze_trajectories(decoded_store, layer=2)
    assert (
        basinscope.capture_prompts(prompts, llama, decoded_store, layer="1,2", generate=6).summary["prompts_run"] == 4
    )
    assert_same_decoding(decoded_store, tmp_path / "before.zip")


@pytest.mark.parametrize("suffix", [".zip", ".h5"])
def test_pack_keeps_the_decoding_of_selected_prompts_and_layers(decoded_store, suffix):
    basinscope.pack(decoded_store, packed := decoded_store.with_suffix(suffix), layer=2, where="group=b")
    assert_same_decoding(packed, decoded_store, rows=range(4, 8))
    assert basinscope.info(packed).summary["generated"] == "6 steps at layers 2"
