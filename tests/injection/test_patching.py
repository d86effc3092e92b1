"""`inject patch`, against plain hooks that patch one cell in each forward pass."""

import shlex
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import basinscope
from basinscope import InputError
from basinscope.core.methods import get_method
from basinscope.store.opening import open_store
from basinscope.store.schema.token_choices import parse_positions
from tests.support.hooks import COMPONENT_MODULES, get_hidden_states
from tests.support.real_models import GPT2
from tests.support.reference_model import ReferenceModel
from tests.support.tiny_models import BLOCKS, WIDTH

PROMPTS = pd.DataFrame(
    [
        ("a", "a cat", "x", "y", ""),
        ("b", "a dog", "y", "x", "a"),
        ("short", "ox", "z", "x", ""),
        ("long", "my dog", "w", "y", "short"),
        ("copy", "a cat", "", "", ""),
    ],
    columns=["id", "text", "answer", "distractor", "source"],
)
ANSWERS = {"target": "x", "against": "y"}
ANSWER_COLUMNS = {"target_column": "answer", "against_column": "answer", "answer_prefix": ""}
HEAD_COUNT = 4
COMPONENTS = {"attn": "attention", "mlp": "mlp", "heads": "heads"}


class Experiment:
    """A store of `PROMPTS`, and the reference implementation on the same checkpoint."""

    def __init__(self, family, checkpoint, directory, **capture_options):
        self.family, self.path = family, directory / "run.zarr"
        self.model, self.reference = basinscope.load_model(checkpoint), ReferenceModel(checkpoint)
        basinscope.capture_prompts(PROMPTS, self.model, self.path, **{"layer": 1, "tokens": "last"} | capture_options)
        self.tokens = {name: basinscope.open(self.path).token_ids(row) for row, name in enumerate(PROMPTS["id"])}

    def patch(self, *pairs, **options):
        return basinscope.inject_patch(self.path, pairs, model=self.model, **options)

    def create_logit_difference(self, target="x", against="y"):
        (first,), (second,) = map(self.model.tokenize_continuation, (target, against))
        return lambda logits: logits[first] - logits[second]

    def compute_logits(self, prompt_id):
        return self.reference.run(self.tokens[prompt_id])[1]

    def compute_patched_logits(self, source, target, site, layer, offsets, head=None):
        module, recorded = self.reference.blocks[0 if layer == "embed" else layer], []
        if site != "resid":
            module = module.get_submodule(COMPONENT_MODULES[self.family][COMPONENTS[site]])

        def record_then_patch(_, inputs, output=None):
            hidden = get_hidden_states(inputs if output is None else output)[0]
            coordinates = slice(None) if head is None else torch.arange(hidden.shape[1]).chunk(HEAD_COUNT)[head]
            for offset in offsets if recorded else ():
                hidden[offset, coordinates] = recorded[0][offset, coordinates]
            recorded.append(hidden.clone())

        patches_input = site == "heads" or layer == "embed"
        with (module.register_forward_pre_hook if patches_input else module.register_forward_hook)(record_then_patch):
            self.compute_logits(source)
            return self.compute_logits(target)

    def assert_rows_match(self, result, source, target, metric=None, joint_offsets=None):
        metric, length = metric or self.create_logit_difference(), len(self.tokens[target])
        source_value, target_value = (metric(self.compute_logits(name)) for name in (source, target))
        expected = []
        for row in result.rows.to_dict("records"):
            cell = result.parameters["site"], row["layer"], joint_offsets or [row["position"] - length], row.get("head")
            expected.append(metric(self.compute_patched_logits(source, target, *cell)))
        tolerance = 1e-3 * abs(source_value - target_value)
        assert np.ptp(expected) > 10 * tolerance
        np.testing.assert_allclose(result.rows["value"], expected, atol=tolerance)
        expected_recoveries = (np.array(expected) - target_value) / (source_value - target_value)
        np.testing.assert_allclose(result.rows["recovery"], expected_recoveries, atol=2e-3)


@pytest.fixture(scope="module")
def experiment(checkpoint, tmp_path_factory):
    return Experiment("llama", checkpoint("llama"), tmp_path_factory.mktemp("patching"))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen3", "gemma2"])
def test_every_site_matches_plain_hooks(tmp_path, checkpoint, family):
    experiment = Experiment(family, checkpoint(family), tmp_path)
    for site in "resid", "attn", "mlp", "heads":
        result = experiment.patch(("a", "b"), site=site, **ANSWERS)
        cells = product(range(BLOCKS), [5], range(HEAD_COUNT)) if site == "heads" else product(range(BLOCKS), range(6))
        assert list(result.rows.filter(["layer", "position", "head"]).itertuples(index=False, name=None)) == list(cells)
        experiment.assert_rows_match(result, "a", "b")


@pytest.mark.parametrize("family", ["opt", "gemma4_text", "bloom", "mamba"])
def test_other_families_patch_the_residual_and_refuse_components(tmp_path, checkpoint, family):
    experiment = Experiment(family, checkpoint(family), tmp_path)
    experiment.assert_rows_match(experiment.patch(("a", "b"), **ANSWERS), "a", "b")
    with pytest.raises(InputError, match="GPT-NeoX"):
        experiment.patch(("a", "b"), site="heads", **ANSWERS)


@pytest.mark.parametrize(("source", "target", "positions"), [("short", "long", [5, 6]), ("long", "short", [1, 2])])
def test_prompts_of_different_lengths_are_aligned_at_their_ends(experiment, source, target, positions):
    result = experiment.patch((source, target), layer="embed,0-3", **ANSWERS)
    assert result.rows["position"].unique().tolist() == positions
    assert result.summary["aligned_at_ends"] and "aligned at their ends" in result.summary["notes"][0]
    experiment.assert_rows_match(result, source, target)
    assert not experiment.patch(("a", "b"), **ANSWERS).summary["aligned_at_ends"]


def test_shared_prefix_and_last_block_need_no_run(experiment, monkeypatch):
    engine, edits = experiment.model.engine, []
    run = engine.run

    def record_edits(requests, *arguments):
        edits.extend(edit for request in requests for edit in request.edits)
        return run(requests, *arguments)

    monkeypatch.setattr(engine, "run", record_edits)
    rows = experiment.patch(("a", "b"), target="q", against="r").rows
    assert {(edit.layer, edit.position) for edit in edits} == {*product(range(3), [3, 4, 5]), (3, 5)}
    assert rows["recovery"].iloc[-1] == pytest.approx(1, abs=1e-3)
    assert rows["token"].head(6).tolist() == ["<s>", *"a dog"]
    assert rows["source_token"].head(6).tolist() == ["<s>", *"a cat"]


def test_heads_are_patched_at_chosen_positions_separately_or_jointly(experiment):
    result = experiment.patch(("a", "b"), site="heads", position=[3, -2], layer="0,2", **ANSWERS)
    assert result.rows["position"].unique().tolist() == [3, 4] and len(result.rows) == 2 * 2 * HEAD_COUNT
    experiment.assert_rows_match(result, "a", "b")
    result = experiment.patch(("short", "long"), site="heads", position="all", joint=True, **ANSWERS)
    assert len(result.rows) == BLOCKS * HEAD_COUNT
    experiment.assert_rows_match(result, "short", "long", joint_offsets=[-2, -1])


def test_patching_all_positions_jointly_recovers_the_source(experiment):
    rows = experiment.patch(("a", "b"), joint=True, layer="embed,0-3", **ANSWERS).rows
    assert rows["recovery"].tolist() == pytest.approx([1] * (BLOCKS + 1), abs=1e-3)


def test_default_metric_is_the_divergence_from_the_source(experiment):
    source = log_softmax(experiment.compute_logits("a"))
    result = experiment.patch(("a", "b"))
    assert result.summary["metric"] == "kl"
    experiment.assert_rows_match(result, "a", "b", lambda logits: np.exp(source) @ (source - log_softmax(logits)))


def test_python_metrics_do_not_share_a_cached_result(experiment):
    for index in 7, 8:
        metric = lambda logits, index=index: logits[index]  # noqa: E731
        experiment.assert_rows_match(experiment.patch(("a", "b"), metric=metric, layer=1), "a", "b", metric)


def test_mean_of_pairs_with_their_own_answers(experiment):
    result = experiment.patch(source_column="source", **ANSWER_COLUMNS)
    first = experiment.patch(("a", "b"), target="x", against="y")
    second = experiment.patch(("short", "long"), target="z", against="w")
    gaps = [abs(part.summary["source_value"] - part.summary["target_value"]) for part in (first, second)]
    # The longest target has one more token than the first pair's.
    parts = first.rows.assign(position=first.rows["position"] + 1, gap=gaps[0]), second.rows.assign(gap=gaps[1])
    cells = pd.concat(parts).groupby(["layer", "position"])
    rows = result.rows
    np.testing.assert_allclose(rows[["value", "recovery"]], cells[["value", "recovery"]].mean(), atol=1e-4)
    np.testing.assert_allclose(rows["recovery_se"], cells["recovery"].sem(), atol=1e-4)
    pooled = [np.average(cell["recovery"], weights=cell["gap"]) for _, cell in cells]
    np.testing.assert_allclose(rows["pooled_recovery"], pooled, atol=1e-4)
    assert rows["pairs"].head(6).tolist() == [1, 1, 1, 1, 2, 2]
    assert rows["token"].iloc[3:6].tolist() == list("dog") and rows["source_token"].iloc[3:6].tolist() == ["c", "", ""]


def test_distinct_answer_columns_are_read_from_the_source(experiment):
    result = experiment.patch(("short", "b"), layer=2, **ANSWER_COLUMNS | {"against_column": "distractor"})
    experiment.assert_rows_match(result, "short", "b", experiment.create_logit_difference("z", "x"))


def test_opposite_pairs_do_not_cancel(experiment):
    rows = experiment.patch(("a", "b"), ("b", "a"), **ANSWERS).rows
    assert rows[["recovery", "pooled_recovery"]].iloc[-1].tolist() == pytest.approx([1, 1], abs=1e-3)


@pytest.mark.parametrize("options", [ANSWERS, {}, {"target": "x"}, {"metric": lambda _: 0.0}])
@pytest.mark.parametrize("target", ["a", "copy"])
def test_equal_metric_raises(experiment, options, target):
    with pytest.raises(InputError, match="recovery is undefined"):
        experiment.patch(("a", target), **options)


def test_figure_and_largest_effects_of_several_pairs_are_pooled(experiment):
    result = experiment.patch(("a", "b"), ("long", "copy"), site="heads", **ANSWERS)
    pooled = result.rows["pooled_recovery"]
    assert (pooled - result.rows["recovery"]).abs().max() > 1e-3
    np.testing.assert_allclose(result.plot().axes[0].images[0].get_array().ravel(), pooled)
    assert [abs(row["pooled_recovery"]) for row in result.summary["largest_effects"]] == list(pooled.abs().nlargest(10))


def test_pair_with_equal_metric_is_excluded_from_the_mean(experiment):
    result = experiment.patch(("a", "copy"), ("a", "b"), **ANSWERS)
    assert [pair["status"] for pair in result.summary["each_pair"]] == ["same_metric", "patched"]
    assert "Excluded 1 pair" in result.summary["notes"][0]
    experiment.assert_rows_match(result, "a", "b")


def test_stored_states_are_used(tmp_path, checkpoint):
    experiment = Experiment("llama", checkpoint("llama"), tmp_path, layer="0,2", tokens=["all", "mean", "-2"])
    result = experiment.patch(("long", "b"), **ANSWERS)
    assert result.summary["stored_states"] == 2 * 5
    experiment.assert_rows_match(result, "long", "b")


@pytest.mark.slow
@pytest.mark.parametrize("site", ["attn", "heads"])
def test_stored_components_are_used(tmp_path, checkpoint, site):
    experiment = Experiment("llama", checkpoint("llama"), tmp_path, site=["attn", "heads"])
    result = experiment.patch(("a", "b"), site=site, position="last", **ANSWERS)
    assert result.summary["stored_states"] == 1
    experiment.assert_rows_match(result, "a", "b")
    assert experiment.patch(("a", "b"), **ANSWERS).summary["stored_states"] == 0


def test_half_precision_states_are_not_patched_into_a_float32_run(tmp_path, checkpoint, experiment):
    half_model = basinscope.load_model(checkpoint("llama"), dtype="bfloat16")
    basinscope.capture_prompts(PROMPTS, half_model, tmp_path / "s", layer=1, tokens="all")
    result, half_result = (
        basinscope.inject_patch(tmp_path / "s", [("a", "b")], model=model) for model in (experiment.model, half_model)
    )
    assert (result.summary["stored_states"], half_result.summary["stored_states"]) == (0, 6)
    np.testing.assert_allclose(result.rows["recovery"], experiment.patch(("a", "b")).rows["recovery"], atol=1e-4)


def test_imported_vector_is_patched_as_stored(tmp_path, experiment):
    vectors = np.random.default_rng(0).standard_normal((len(PROMPTS), 2, WIDTH)).astype(np.float32)
    basinscope.import_vectors(vectors, tmp_path / "s", prompts=PROMPTS)
    options = {"layer": 1, "position": "last", "model": experiment.model}
    (value,) = basinscope.inject_patch(tmp_path / "s", [("a", "b")], **options, **ANSWERS).rows["value"]
    logits = experiment.reference.run(experiment.tokens["b"], [(1, -1, lambda _: vectors[0, 1])])[1]
    assert value == pytest.approx(experiment.create_logit_difference()(logits), abs=1e-4)


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        ([], {}, "Pass either"),
        ([("a", "b")], {"source_column": "source"}, "Pass either"),
        ([("a", "b")], {"where": "id=a"}, "selects the targets"),
        ([], {"source_column": "source", "where": "id=a"}, "No selected prompt"),
        ([("a", "missing")], {}, "no prompt with id 'missing'"),
        ([("a", "b")], {"site": "keys"}, "resid, attn"),
        ([("a", "b")], {"site": "mlp", "layer": "embed"}, "no layer embed"),
        ([("a", "b")], {"position": 6}, "positions 0-5"),
        ([("a", "b")], {"position": "4-2"}, "Cannot read"),
        ([("short", "long")], {"position": 0}, "aligned only at their last 2"),
        ([("a", "b")], {"target": "x", "target_column": "answer"}, "not both"),
        ([("copy", "b")], {"target_column": "answer"}, "'copy' has no answer"),
        ([("a", "b")], {"answer_prefix": " "}, "requires"),
        ([("a", "short")], {"target_column": "answer", "against": "x"}, "pair is 'a' and 'short'"),
    ],
)
def test_invalid_input_raises(experiment, pairs, options, message):
    with pytest.raises(InputError, match=message):
        experiment.patch(*pairs, **options)


@given(st.integers(1, 40).flatmap(lambda n: st.tuples(st.just(n), st.lists(st.integers(-n, n - 1), min_size=1))))
def test_positions_follow_python_indexing(case):
    length, positions = case
    offsets = range(-length, 0)
    assert parse_positions(",".join(map(str, positions)), length) == sorted({offsets[index] for index in positions})
    assert parse_positions("all", length) == parse_positions(f"0-{length - 1}", length) == list(offsets)


@pytest.mark.slow
def test_command_of_a_saved_result_reproduces_it(cli, tmp_path, checkpoint):
    path = Experiment("llama", checkpoint("llama"), tmp_path).path
    options = ["--site", "heads", "--position", "-2,-1", "--joint", "--target", " ", "--against", "y"]
    rows = cli("inject", "patch", path, "--pair", "a", "b", "--pair", "short", "b", *options, "--json").json["rows"]
    (result,) = open_store(path).results.list_current_results()
    command = shlex.split(get_method("patching").format_command(result, str(path)))
    assert (
        cli(*command[1:], "--json").json["rows"] == rows and len(open_store(path).results.list_current_results()) == 1
    )
    assert "largest_effects" in cli(*command[1:]).out
    assert "same kl" in cli("inject", "patch", path, "--pair", "a", "copy").get_error_line()


def test_figure_shows_layers_by_positions(experiment):
    result = experiment.patch(("a", "b"), layer="embed,0-3", **ANSWERS)
    axes = result.plot().axes[0]
    np.testing.assert_array_equal(axes.images[0].get_array(), result.rows["recovery"].to_numpy().reshape(5, 6))
    assert [label.get_text() for label in axes.get_xticklabels()][1:4] == ["1 a", "2 ·", "3 c → d"]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["embed", *"0123"]
    assert sum(axes.images[0].get_clim()) == 0


def test_figure_shows_heads_at_the_positions_with_the_largest_effects(experiment):
    result = experiment.patch(("long", "b"), site="heads", position="all", **ANSWERS)
    positions = result.rows["recovery"].abs().groupby(result.rows["position"]).max().nlargest(4).index.sort_values()
    for axes, position in zip(result.plot().axes[:-1], positions, strict=True):
        expected = result.rows.loc[result.rows["position"] == position, "recovery"].to_numpy()
        np.testing.assert_array_equal(axes.images[0].get_array(), expected.reshape(BLOCKS, HEAD_COUNT))
        assert f"position {position}" in axes.get_xlabel()


@pytest.mark.slow
def test_gpt2_reference_values(tmp_path):
    model, names = basinscope.load_model(GPT2), ["Mary", "John"]
    texts = [f"After John and Mary went to the store, {name} gave a bottle of milk to" for name in names]
    basinscope.capture_prompts(pd.DataFrame({"id": names, "text": texts, "answer": names[::-1]}), model, tmp_path / "s")
    options = {"target": " John", "against": " Mary", "model": model}
    result = basinscope.inject_patch(tmp_path / "s", [names], **options)
    assert [result.summary["source_value"], result.summary["target_value"]] == pytest.approx(
        [4.1235, -2.2725], abs=0.002
    )
    grid = result.rows.pivot(index="layer", columns="position", values="recovery")
    assert grid.loc[5:10, 9].tolist() == pytest.approx([0.953, 0.909, 0.686, 0.110, 0.020, 0.020], abs=0.002)
    assert grid.loc[5:10, 15].tolist() == pytest.approx([-0.005, 0.010, 0.415, 0.854, 0.908, 0.907], abs=0.002)
    options = {"target_column": "answer", "against_column": "answer", "model": model}
    heads = basinscope.inject_patch(tmp_path / "s", [names], site="heads", **options).rows.set_index(["layer", "head"])
    recoveries = heads.loc[[(8, 10), (8, 6), (9, 9), (10, 7)], "recovery"]
    assert recoveries.tolist() == pytest.approx([0.285, 0.191, 0.169, -0.315], abs=0.002)
