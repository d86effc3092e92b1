"""`inject ablate`, compared with forward hooks and sae-lens."""

import numpy as np
import pytest
import torch

import basinscope
from tests.support.figures import assert_figure_shows
from tests.support.hooks import create_feature_edit
from tests.support.reference_model import ReferenceModel
from tests.support.stores import capture_with_direction
from tests.support.tiny_saes import FEATURES, save_sae

TEXTS = ["The capital of France", "The cat"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"architecture": "jumprelu"}),
        ("gemma3_text", {"architecture": "topk", "rescale_acts_by_decoder_norm": True}),
        (
            "gpt2",
            {"architecture": "standard", "metadata": {"model_from_pretrained_kwargs": {"center_writing_weights": 1}}},
        ),
        ("llama", {"architecture": "topk", "normalize_activations": "layer_norm"}),
        ("gptj", {"architecture": "standard", "normalize_activations": "constant_norm_rescale"}),
    ],
)
def test_scores_and_text_match_reference_hook(tmp_path, prompts, checkpoint, family, settings):
    model, reference = basinscope.load_model(checkpoint(family)), ReferenceModel(checkpoint(family))
    store, sae = capture_with_direction(tmp_path / "s", prompts, model), save_sae(tmp_path / "sae", **settings)
    options = {"direction": "ab", "layer": 3, "max_new_tokens": 5, "model": model}
    result = basinscope.inject_ablate(store, tmp_path / "sae", TEXTS, values=[0, 9], top=3, progressive=True, **options)
    order, direction = [entry["feature"] for entry in result.summary["ranking"]], store.direction("ab", 3)
    group_distance = (store.vectors(3)[:4].mean(axis=0) - store.vectors(3)[4:8].mean(axis=0)) @ direction
    assert len(result.rows) == 2 * (3 * 2 + 3) and result.rows["change"].abs().max() > 0.01
    for row in result.rows.itertuples():
        ids = model.tokenizer(row.prompt)["input_ids"]
        edits = create_feature_edit(sae, order[: row.removed] or [row.feature], row.value, "metadata" in settings)
        assert row.baseline == pytest.approx(reference.compute_states(ids)[3][-1] @ direction, abs=2e-4)
        assert row.score == pytest.approx(reference.run(ids, edits)[0][3][-1] @ direction, abs=2e-4)
        assert row.change_in_gaps == pytest.approx((row.score - row.baseline) / group_distance, rel=1e-4)
        assert row.text == model.tokenizer.decode(reference.generate_greedy(ids, 5, edits))
    zeroed_rows = result.rows.query("removed == 0 and value == 0")
    assert (
        order
        == zeroed_rows["change"]
        .abs()
        .groupby(zeroed_rows["feature"])
        .mean()
        .sort_values(ascending=False)
        .index.tolist()
    )
    assert_figure_shows(result)


def test_the_figure_shows_raw_changes_for_a_direction_without_groups(tmp_path, prompts, llama):
    store = capture_with_direction(tmp_path / "s", prompts, llama)
    save_sae(tmp_path / "sae")
    np.save(tmp_path / "d.npy", store.direction("ab", 3))
    options = {"direction": tmp_path / "d.npy", "layer": 3, "top": 3, "max_new_tokens": 0, "model": llama}
    result = basinscope.inject_ablate(store, tmp_path / "sae", TEXTS, progressive=True, **options)
    bar_axes, line_axes = result.plot(tmp_path / "ablation.png").axes
    expected = [entry["change"] for entry in result.summary["ranking"]]
    assert [bar.get_width() for bar in bar_axes.patches] == pytest.approx(expected) and any(expected)
    assert list(line_axes.lines[0].get_ydata()) == [0, *result.rows.query("removed > 0")["change"].iloc[:3]]


def test_zeroing_subtracts_the_activation_times_the_decoder_row(tmp_path, prompts, llama):
    store, sae = capture_with_direction(tmp_path / "s", prompts, llama), save_sae(tmp_path / "sae")
    codes = sae.encode(torch.tensor(store.vectors(1)[0]))
    feature = int(codes.argmax())
    options = {"direction": "ab", "layer": 1, "features": feature, "max_new_tokens": 0, "model": llama}
    rows = basinscope.inject_ablate(store, tmp_path / "sae", prompts["text"][0], **options).rows
    assert rows["change"][0] == pytest.approx(
        -(codes[feature] * sae.W_dec[feature]).numpy() @ store.direction("ab", 1), rel=1e-4
    )


def test_zeroing_an_inactive_feature_is_reported(tmp_path, prompts, llama):
    store, sae = capture_with_direction(tmp_path / "s", prompts, llama), save_sae(tmp_path / "sae", "topk")
    states = ReferenceModel(llama.name).compute_states(llama.tokenizer("Hi")["input_ids"])[1][1:]
    activations = sae.encode(torch.tensor(states, dtype=torch.float32)).amax(dim=0)
    active, inactive = int(activations.argmax()), int(activations.argmin())
    options = {"direction": "ab", "features": [active, inactive], "max_new_tokens": 0, "model": llama}
    result = basinscope.inject_ablate(store, tmp_path / "sae", "Hi", **options)
    assert result.rows["activation"].tolist() == pytest.approx([float(activations[active]), 0], abs=1e-4)
    assert result.summary["notes"][0].startswith(f"Feature {inactive} is inactive")


@pytest.mark.slow
def test_prompt_uses_store_chat_settings_unless_raw(tmp_path, prompts, llama, cli):
    store = capture_with_direction(tmp_path / "s", prompts, llama, chat=True, system="Be brief.")
    save_sae(tmp_path / "sae")
    command = ["inject", "ablate", tmp_path / "s", "--sae", tmp_path / "sae", "--direction", "ab", "--layer", 3]
    command += ["--prompt", prompts["text"][0], "--feature", 3, "--value", -2]
    (chat,), (raw,) = (cli(*command, *extra, "--json").json["rows"] for extra in ([], ["--raw"]))
    assert chat.keys() >= {"layer", "prompt", "feature", "value", "baseline", "score"} and chat["value"] == -2
    assert chat["baseline"] == pytest.approx(store.vectors(3)[0] @ store.direction("ab", 3), abs=1e-4)
    raw_state = ReferenceModel(llama.name).compute_states(llama.tokenizer(prompts["text"][0])["input_ids"])[3][-1]
    assert raw["baseline"] == pytest.approx(raw_state @ store.direction("ab", 3), abs=1e-4)
    assert "baseline" in cli(*command, "--plot", tmp_path / "figure.svg").out


@pytest.mark.slow
def test_replaced_direction_misses_the_cache(tmp_path, prompts, llama):
    store = capture_with_direction(tmp_path / "s", prompts, llama)
    save_sae(tmp_path / "sae")
    first = basinscope.inject_ablate(store, tmp_path / "sae", "Hi", direction="ab", top=1, model=llama)
    basinscope.analyze_direction(store, "group=b", "group=a", name="ab", overwrite=True)
    second = basinscope.inject_ablate(store, tmp_path / "sae", "Hi", direction="ab", top=1, model=llama)
    assert first.summary["layer"] == 2 and np.allclose(first.rows["score"], -second.rows["score"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--feature", FEATURES], "0 to 199"),
        (["--feature", -1], "0 to 199"),
        (["--feature", 10**20], "0 to 199"),
        (["--layer", 0], "later stored layer"),
        (["--value", "nan"], "finite"),
        (["--direction", "north"], "Saved: 'ab'"),
        (["--prompt", "y" * 199], "leaves 1 token(s)"),
    ],
)
def test_invalid_option_is_rejected_and_store_is_unchanged(tmp_path, prompts, llama, cli, options, message):
    capture_with_direction(store := tmp_path / "s", prompts, llama)
    save_sae(tmp_path / "sae")
    paths_before = set(store.rglob("*"))
    command = ["inject", "ablate", store, "--sae", tmp_path / "sae", "--direction", "ab", "--prompt", "Hi"]
    assert message in cli(*command, *options).get_error_line()
    assert set(store.rglob("*")) == paths_before
