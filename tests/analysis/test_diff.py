"""`analyze diff`, against NumPy and against a peft model with hooks."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel

import basinscope
from basinscope import InputError
from basinscope.analysis.diff import differences
from tests.support.figures import assert_figure_shows
from tests.support.processes import run_without_modules
from tests.support.reference_model import ReferenceModel
from tests.support.stores import import_token_choices
from tests.support.tiny_models import save_adapter


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_table(row_count):
    return pd.DataFrame({"text": [f"prompt {n}{' word' * (n % 3)}" for n in range(row_count)], "group": "a"})


def create_stores(row_count=60, width=8, seed=0):
    """Write `base` and `other`, which adds a shift and noise at layers 1 and 2. Return both arrays."""
    rng = np.random.default_rng(seed)
    base = rng.standard_normal((row_count, 3, width), np.float32)
    other = base.copy()
    other[:, 1:] += rng.standard_normal((2, width)) + 0.1 * rng.standard_normal((row_count, 2, width))
    other[7, 1:] += 1
    for name, vectors in ("base", base), ("other", other):
        import_token_choices(name, {"last": -vectors, "mean": vectors}, create_table(row_count), fingerprint=name)
    return base, other


def assert_matches_numpy(result, difference, layer, is_inlier=slice(None)):
    mean = difference[is_inlier].mean(axis=0, dtype=np.float64)
    np.testing.assert_allclose(result.arrays[f"difference/{layer}"], mean, atol=1e-5)
    changes = result.rows["change"][result.rows["layer"] == layer]
    np.testing.assert_allclose(changes, np.linalg.norm(difference - mean, axis=1), rtol=1e-5, atol=1e-4)


def test_summary_rows_and_figure_match_numpy(cli):
    base, other = create_stores()
    result = basinscope.analyze_diff("base", "other")
    for layer, summary in enumerate(result.summary["by_layer"]):
        assert_matches_numpy(result, (other - base)[:, layer], layer)
        norm, state_norms = np.linalg.norm((other - base)[:, layer].mean(0)), np.linalg.norm(base[:, layer], axis=1)
        assert (summary["norm"], summary["relative_norm"]) == pytest.approx((norm, norm / state_norms.mean()), 1e-5)
        assert summary["split_half_cosine"] == (pytest.approx(1, abs=0.01) if layer else None)
    assert result.summary["layer"] == 1 and result.summary["most_changed"][0]["text"] == "prompt 7 word"
    assert result.summary["notes"] == ["The mean difference is zero, up to rounding, at layer(s) 0."]
    assert_figure_shows(result)
    assert_figure_shows(basinscope.analyze_diff("base", "other", layer=2))
    assert_matches_numpy(basinscope.analyze_diff("base", "other", tokens="last"), (base - other)[:, 2], 2)
    output = cli("analyze", "diff", "base", "other", "--csv", "rows.csv")
    assert "split_half_cosine" in output.out and "prompt 7 word" in output.out
    assert pd.read_csv("rows.csv")["change"].to_numpy() == pytest.approx(result.rows["change"].to_numpy())


def test_split_half_cosine_of_noise_is_near_zero_although_prompts_repeat():
    rng, table = np.random.default_rng(0), create_table(40).iloc[np.arange(200) % 40]
    token_count = table["text"].str.split().str.len().sum()
    for name in "base", "other":
        vectors = {"mean": np.tile(rng.standard_normal((40, 1, 400)), (5, 1, 1)), "all": np.ones((token_count, 1, 400))}
        import_token_choices(name, vectors, table)
    cosines = [basinscope.analyze_diff("base", "other", seed=seed).summary["split_half_cosine"] for seed in range(3)]
    assert len(set(cosines)) == 3 and np.abs(cosines).max() < 0.2


@given(seed=st.integers(0, 1_000), block_values=st.sampled_from([1, 50, 10_000]), has_same_ids=st.booleans())
@settings(max_examples=8)
def test_result_is_independent_of_order_ids_and_block_size(tmp_path_factory, seed, block_values, has_same_ids):
    rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("stores")
    (base, other), rows = rng.standard_normal((2, 30, 1, 4), np.float32), rng.permutation(30)[:20]
    table = create_table(30).assign(id=[f"p{n}" for n in range(30)] if has_same_ids else range(30))
    basinscope.import_vectors(base, directory / "base", prompts=table)
    other_table = table.iloc[rows] if has_same_ids else table.iloc[rows].assign(id=range(20))
    basinscope.import_vectors(other[rows], directory / "other", prompts=other_table)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(differences, "BLOCK_VALUES", block_values)
        result = basinscope.analyze_diff(directory / "base", directory / "other")
    assert_matches_numpy(result, (other - base)[np.sort(rows), 0], 0)
    assert result.rows["id"].tolist() == table["id"].astype(str)[np.sort(rows)].tolist()
    notes = " ".join(result.summary["notes"])
    assert "Only 20 of the 30" in notes and ("matched by text" in notes) != has_same_ids


def test_outliers_are_excluded_from_the_mean_and_listed_only_if_the_other_model_causes_them():
    base, other = create_stores()
    base[3] *= 1_000
    other[3] *= 2_000
    other[5] *= 100
    for name, vectors in ("base", base), ("other", other):
        import_token_choices(name, {"mean": vectors}, create_table(60), fingerprint=name)
    result = basinscope.analyze_diff("base", "other", layer=1)
    assert_matches_numpy(result, (other - base)[:, 1], 1, ~np.isin(range(60), [3, 5]))
    assert result.rows["id"][result.rows["outlier"]].tolist() == ["3", "5"]
    assert [prompt["id"] for prompt in result.summary["most_changed"][:2]] == ["5", "7"]
    assert_matches_numpy(basinscope.analyze_diff("base", "other", layer=1, keep_outliers=True), (other - base)[:, 1], 1)


def test_all_tokens_have_one_row_each_and_first_tokens_are_outliers(monkeypatch):
    monkeypatch.setattr(differences, "BLOCK_VALUES", 100)
    table = create_table(40)
    positions = np.concatenate([range(length) for length in table["text"].str.split().str.len()])
    base, other = np.random.default_rng(0).standard_normal((2, len(positions), 1, 4), np.float32)
    for name, vectors in ("base", base), ("other", other):
        import_token_choices(name, {"all": vectors}, table, fingerprint=name)
    result = basinscope.analyze_diff("base", "other")
    assert_matches_numpy(result, (other - base)[:, 0], 0, positions > 0)
    assert (
        result.rows["id"].tolist()[:3] == ["0:0", "0:1", "1:0"] and "Used --tokens all" in result.summary["notes"][-1]
    )


def test_saved_direction_has_an_origin_and_is_replaced_only_by_the_same_definition():
    base, other = create_stores()
    mean = (other - base)[:, 1].mean(axis=0)
    for _ in range(2):
        assert basinscope.analyze_diff("base", "other", name="d").summary["saved_layers"] == 2
    np.testing.assert_allclose(basinscope.open("base").direction("d", 1), mean / np.linalg.norm(mean), atol=1e-5)
    item = basinscope.results("base").rows.iloc[0]
    assert (item["status"], item["origin"]) == ("current", "diff of mean tokens at layers 0-2")
    assert item["parameters"]["other"] == "other"
    basinscope.pack("base", "base.zip")
    scores = basinscope.analyze_score("base.zip", "d").rows["score"]  # it inherits the layer and `mean`
    np.testing.assert_allclose(scores, base[:, 1] @ mean / np.linalg.norm(mean), atol=1e-4)

    np.save("imported.npy", np.ones(8))
    basinscope.direction_import("base", "imported.npy", name="imported")
    with pytest.raises(InputError, match="another direction named 'imported'"):
        basinscope.analyze_diff("base", "other", name="imported")
    with pytest.raises(InputError, match="would lose"):
        basinscope.analyze_diff("base", "other", name="d", layer=1)
    import_token_choices("other", {"mean": base + 1}, create_table(60), fingerprint="retrained")
    with pytest.raises(InputError, match="another direction named 'd'"):
        basinscope.analyze_diff("base", "other", name="d")
    result = basinscope.analyze_diff("base.zip", "other", name="d", overwrite=True)
    np.testing.assert_allclose(basinscope.open("base.zip").direction("d", 0), np.full(8, 8**-0.5), atol=1e-5)
    assert not result.summary["most_changed"] and result.plot().subfigs[0].axes[1].texts


@pytest.mark.slow
def test_report_has_a_command_that_saves_the_direction():
    create_stores()
    basinscope.analyze_diff("base", "other", name="d", tokens="last")
    assert "diff" in basinscope.write_report("base", "page.html").summary["sections"]
    page = Path("page.html").read_text("utf-8")
    assert "<h3>Subtracted from other, at layers 0-2, saved as d</h3>" in page and "The figure requires" not in page
    assert page.count("<pre>basinscope analyze diff base other --layer 0,1,2 --tokens last --name d</pre>") == 2


def test_saved_column_selects_prompts_and_outdates_the_direction():
    base, other = create_stores()
    basinscope.annotate("base", pd.DataFrame({"id": range(10), "split": "test"}))
    result = basinscope.analyze_diff("base", "other", where="split=test", name="d")
    assert_matches_numpy(result, (other - base)[:10, 2], 2)
    basinscope.annotate("base", pd.DataFrame({"id": [10], "split": "test"}))
    assert basinscope.results("base").rows.set_index("name")["status"]["d"] == "outdated"
    assert_matches_numpy(basinscope.analyze_diff("base", "other", where="split=test"), (other - base)[:11, 2], 2)


@pytest.mark.parametrize(
    ("other_options", "options", "expected"),
    [
        ({"width": 5}, [], "base has vectors of width 4, and other of 5"),
        ({"layer": 3}, [], "base has layers 0, and other has 3"),
        ({"prefix": "other"}, [], "share no prompt: id '0' is 'prompt 0' and 'other 0'"),
        ({}, ["--layer", 1], "no layer 1: base has layers 0"),
        ({}, ["--tokens", "mean"], "base has no vectors of --tokens mean. Add them with capture --append"),
        ({}, ["--site", "mlp"], "capture --append --tokens mean --site mlp"),
        ({}, ["--tokens", "generated"], "own continuation"),
        ({}, ["--name", "d"], "The mean difference is zero"),
    ],
)
def test_mismatched_arrays_fail_with_the_difference(cli, other_options, options, expected):
    def import_store(name, width=4, layer=0, prefix="prompt"):
        table = pd.DataFrame({"text": [f"{prefix} {number}" for number in range(6)]})
        basinscope.import_vectors(np.ones((6, width)), name, prompts=table, layer=layer)

    import_store("base")
    import_store("other", **other_options)
    error = cli("analyze", "diff", "base", "other", *options, "--json").err.splitlines()[-1]
    assert error.startswith("Error: ") and expected in error


def test_mismatched_tokens_fail_with_the_cause(cli, llama, prompts):
    prompts = prompts.assign(part=prompts["text"].str[0])
    basinscope.capture_prompts(prompts, llama, "base", layer=1, tokens=["last", "span:part:first"])
    basinscope.capture_prompts(prompts, llama, "chat", layer=1, tokens="last", chat=True)
    assert "'p0': they differ in --chat" in cli("analyze", "diff", "base", "chat").get_error_line()
    basinscope.capture_prompts(prompts.assign(part=prompts["text"]), llama, "span", layer=1, tokens="span:part:first")
    assert "positions of --tokens span:part:first" in cli("analyze", "diff", "base", "span").get_error_line()
    token_count = prompts["text"].str.split().str.len().sum()
    vectors = np.ones((token_count, 2, llama.width))
    import_token_choices("words", {"last": vectors[:12], "all": vectors}, prompts)
    assert "their tokenizers differ" in cli("analyze", "diff", "base", "words").get_error_line()
    assert "the same weights" in basinscope.analyze_diff("base", "base").summary["notes"][0]


@pytest.mark.slow
def test_peak_memory_does_not_grow_with_the_vectors(monkeypatch):
    monkeypatch.setattr(differences, "BLOCK_VALUES", 1 << 17)
    peak_bytes = []
    for row_count in 512, 5_120:
        vectors = np.random.default_rng(0).standard_normal((row_count, 1, 1_024), np.float32)
        for name, offset in ("base", 0), ("other", 1):
            import_token_choices(name, {"mean": vectors + offset}, create_table(row_count), name, window_rows=128)
        tracemalloc.start()
        assert basinscope.analyze_diff("base", "other").summary["norm"] == pytest.approx(32)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] - peak_bytes[0] < vectors.nbytes / 5


@pytest.mark.slow
def test_command_runs_without_torch():
    create_stores()
    process = run_without_modules(["torch"], "analyze", "diff", "base", "other", "--name", "d")
    assert process.returncode == 0 and "saved_layers: 2" in process.stdout, process.stderr


@pytest.mark.slow
def test_lora_difference_matches_hooks_and_steers_the_base_model(llama, prompts, tmp_path):
    adapter = save_adapter(llama.name, tmp_path / "lora")
    basinscope.capture_prompts(prompts, llama, "base", layer="1,2", tokens="mean")
    basinscope.capture_prompts(prompts[::-1], llama.name, "tuned", adapter=adapter, layer="2,3", tokens="mean")
    lines = ["analyze diff base tuned --name lora", "inject controls base --direction lora --prompt x --alpha 1"]
    result, controls = basinscope.run_batch(lines)
    reference, token_ids = ReferenceModel(llama.name), [llama.tokenizer(text)["input_ids"] for text in prompts["text"]]

    def compute_means():
        return np.stack([reference.compute_states(ids)[2][1:].mean(axis=0) for ids in token_ids])

    base = compute_means()
    PeftModel.from_pretrained(reference.network, adapter)  # it modifies the network in place
    assert_matches_numpy(result, compute_means() - base, 2)
    assert result.summary["other_model"].endswith(" with adapter lora") and result.summary["relative_norm"] > 0.01
    assert "direction" in set(controls.rows["kind"]) and "shuffled" not in set(controls.rows["kind"])
