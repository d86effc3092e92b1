"""`inject lens`, against the model's own final norm and output head in plain transformers."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

import basinscope
from basinscope import InputError
from basinscope.core.methods import get_method
from basinscope.injection.lens import lens
from basinscope.store.opening import open_store
from tests.support.real_models import GPT2
from tests.support.reference_model import ReferenceModel
from tests.support.tiny_models import BLOCKS, VOCABULARY, WIDTH


@pytest.fixture(scope="module")
def reference(checkpoint):
    return ReferenceModel(checkpoint("llama"))


def compute_probabilities(reference, vector):
    """Apply Llama's final norm and head directly."""
    with torch.no_grad():
        logits = reference.network.lm_head(reference.network.model.norm(torch.tensor(vector, dtype=torch.float32)))
    return softmax(logits.double().numpy())


def assert_top_tokens(rows, probabilities, top=5):
    expected_ids = np.argsort(-probabilities)[:top]
    assert rows["rank"].tolist() == list(range(1, top + 1))
    assert rows["token_id"].tolist() == expected_ids.tolist()
    np.testing.assert_allclose(rows["probability"], probabilities[expected_ids], rtol=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "opt", "gemma2", "gemma4_text", "bloom", "mamba"])
def test_lens_matches_plain_hooks(tmp_path, checkpoint, prompts, family):
    model, reference = basinscope.load_model(checkpoint(family)), ReferenceModel(checkpoint(family))
    basinscope.capture_prompts(prompts.iloc[[0, 5]], model, tmp_path / "s", tokens="last")
    store = basinscope.open(tmp_path / "s")
    rows = basinscope.inject_lens(store, model=model).rows
    assert len(rows) == 2 * BLOCKS * 5
    for row, prompt_id in enumerate(["p0", "p5"]):
        states, final_logits = reference.run(store.token_ids(row))
        for layer in range(BLOCKS):
            edit = BLOCKS - 1, -1, lambda _, state=states[layer][-1]: state
            logits = final_logits if layer == BLOCKS - 1 else reference.run(store.token_ids(row), [edit])[1]
            assert_top_tokens(rows[(rows["id"] == prompt_id) & (rows["layer"] == layer)], softmax(logits))


def test_rows_are_sorted_by_id_layer_and_rank_across_windows(store, llama):
    rows = basinscope.inject_lens(store, where=["group=a", "group=c"], top=2, model=llama).rows
    expected = [(f"p{n}", layer, rank) for n in (0, 1, 2, 3, 8, 9, 10, 11) for layer in (1, 2) for rank in (1, 2)]
    assert list(rows[["id", "layer", "rank"]].itertuples(index=False, name=None)) == expected
    assert rows["token"].tolist() == [llama.tokenizer.decode([token_id]) for token_id in rows["token_id"]]


def test_centroid_is_the_mean_vector_of_each_value(store, llama, reference):
    result = basinscope.inject_lens(store, by="GROUP", model=llama)
    assert result.parameters["by"] == "group" and set(result.rows["size"]) == {4}
    for (group, layer), rows in result.rows.groupby(["id", "layer"]):
        opened = basinscope.open(store)
        centroid = opened.vectors(layer, rows=opened.prompts["group"] == group).mean(axis=0)
        assert_top_tokens(rows, compute_probabilities(reference, centroid))


def test_centroids_skip_unlabeled_rows_and_follow_a_rewritten_column(store, llama):
    basinscope.annotate(store, pd.DataFrame({"id": ["p0", "p1", "p2"], "topic": ["x", "x", "y"]}))
    rows = basinscope.inject_lens(store, by="topic", model=llama).rows
    assert dict(zip(rows["id"], rows["size"], strict=True)) == {"x": 2, "y": 1}
    with pytest.raises(InputError, match="No selected prompt has a label"):
        basinscope.inject_lens(store, by="topic", where="group=c", model=llama)
    basinscope.annotate(store, pd.DataFrame({"id": ["p0", "p1", "p2"], "topic": ["x", "y", "y"]}), overwrite=True)
    assert not [result for result in open_store(store).results.list_current_results() if result.method == "lens"]
    rows = basinscope.inject_lens(store, by="topic", model=llama).rows
    assert dict(zip(rows["id"], rows["size"], strict=True)) == {"x": 1, "y": 2}


@pytest.mark.parametrize("sign", [1, -1])
def test_direction_is_read_as_a_unit_vector(store, llama, reference, sign):
    for name, group in ("first", "a"), ("second", "b"):
        basinscope.analyze_direction(store, f"group={group}", "group=c", name=name)
    rows = basinscope.inject_lens(
        store, direction=["first", "second"], reverse=sign < 0, method="logit", model=llama
    ).rows
    assert len(rows) == 2 * 2 * 5
    for (name, layer), part in rows.groupby(["id", "layer"]):
        assert_top_tokens(part, compute_probabilities(reference, sign * basinscope.open(store).direction(name, layer)))


def test_different_arrays_do_not_share_a_cached_result(store, llama, reference):
    for vector in np.eye(WIDTH)[:2]:
        rows = basinscope.inject_lens(store, direction=vector, layer=2, method="logit", model=llama).rows
        assert_top_tokens(rows, compute_probabilities(reference, vector))


def test_target_is_listed_once_at_its_rank(store, llama, reference):
    probabilities = compute_probabilities(reference, basinscope.open(store).vectors(2)[0])
    target_ids = {text: llama.tokenize_continuation(text)[0] for text in "abc"}
    options = {"where": "id=p0", "layer": 2, "target": list(target_ids), "model": llama}
    rows = basinscope.inject_lens(store, top=1, **options).rows.set_index("token")
    for text, token_id in target_ids.items():
        assert rows.loc[text, "rank"] == 1 + (probabilities > probabilities[token_id]).sum()
        assert rows.loc[text, "probability"] == pytest.approx(probabilities[token_id], rel=1e-3)
    rows = basinscope.inject_lens(store, top=1_000, **options).rows
    assert len(rows) == VOCABULARY and rows["probability"].sum() == pytest.approx(1, abs=1e-4)


def test_all_tokens_and_the_embedding_are_read(tmp_path, llama, reference):
    prompts = pd.DataFrame({"id": ["q"], "text": ["abc"]})
    basinscope.capture_prompts(prompts, llama, tmp_path / "s", layer="embed,1", tokens="all")
    result = basinscope.inject_lens(tmp_path / "s", layer="embed,1", model=llama)
    states = reference.compute_states(basinscope.open(tmp_path / "s").token_ids(0))
    for position in range(4):
        for layer in "embed", 1:
            rows = result.rows[(result.rows["id"] == f"q:{position}") & (result.rows["layer"] == layer)]
            assert_top_tokens(rows, compute_probabilities(reference, states[layer][position]))
    assert [label.get_text() for label in result.plot().axes[0].get_xticklabels()] == ["embed", "1"]


def test_mlp_outputs_are_read_and_heads_are_refused(tmp_path, prompts, llama, reference):
    basinscope.capture_prompts(prompts.head(1), llama, tmp_path / "s", layer=1, site=["mlp", "heads"])
    probabilities = compute_probabilities(reference, basinscope.open(tmp_path / "s").vectors(1, site="mlp")[0])
    for by in None, "group":
        assert_top_tokens(basinscope.inject_lens(tmp_path / "s", site="mlp", by=by, model=llama).rows, probabilities)
    with pytest.raises(InputError, match="residual stream's coordinates"):
        basinscope.inject_lens(tmp_path / "s", site="heads", model=llama)


def test_terminal_table_has_one_line_per_vector(cli, store, monkeypatch):
    token = cli("inject", "lens", store, "--by", "group", "--json").json["rows"][-5]["token"]
    lines = [line for line in cli("inject", "lens", store, "--by", "group").out.splitlines() if line.startswith("c ")]
    assert len(lines) == 2 and repr(token) in lines[1]
    assert cli("inject", "lens", store, "--where", "id=p0", "--layer", 2, "--top", 30).out.count("\np0 ") == 30
    monkeypatch.setattr("basinscope.commands.patching._MAX_LENS_LINES", 5)
    output = cli("inject", "lens", store, "--by", "group")
    assert output.out.count("\nc ") == 1 and "layer 2 only" in output.err


def test_imported_vectors_need_no_text(tmp_path, llama, reference):
    vectors = np.random.default_rng(0).standard_normal((3, WIDTH))
    basinscope.import_vectors(vectors, tmp_path / "s")
    rows = basinscope.inject_lens(tmp_path / "s", model=llama).rows
    assert_top_tokens(rows.tail(5), compute_probabilities(reference, vectors[-1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top": 0}, "at least 1"),
        ({"by": "missing"}, "no column"),
        ({"layer": 3}, "no layer 3"),
        ({"target": "two"}, "3 tokens"),
        ({"reverse": True}, "negates a direction"),
        ({"direction": "missing"}, "no direction"),
        ({"direction": np.ones(WIDTH), "by": "group"}, "takes no"),
        ({"direction": [np.ones(WIDTH), np.ones(WIDTH)]}, "distinct name"),
        ({"top": 100}, "exceed the limit"),
    ],
)
def test_invalid_input_raises(store, llama, monkeypatch, options, message):
    monkeypatch.setattr(lens, "_MAX_ROWS", 1_000)
    with pytest.raises(InputError, match=message):
        basinscope.inject_lens(store, model=llama, **options)


def test_packed_store_has_the_result_and_its_command_reproduces_it(cli, store, tmp_path, checkpoint):
    options = ["--by", "group", "--top", "2", "--target", "a", "--layer", "2", "--model", checkpoint("llama")]
    rows = cli("inject", "lens", store, *options, "--json").json["rows"]
    basinscope.pack(store, tmp_path / "run.zip")
    (result,) = [r for r in open_store(tmp_path / "run.zip").results.list_current_results() if r.method == "lens"]
    assert result.rows.to_dict("records") == rows
    command = get_method("lens").format_command(result, str(store))
    assert cli(*command.split()[1:], "--json").json["rows"] == rows


@pytest.mark.parametrize(
    ("options", "shape"), [({}, (12, 2)), ({"where": "id=p3"}, (5, 2)), ({"by": "group", "layer": 1}, (3, 5))]
)
def test_figure_shows_tokens_and_probabilities(store, llama, options, shape):
    result = basinscope.inject_lens(store, model=llama, **options)
    rows, axes = result.rows if options else result.rows[result.rows["rank"] == 1], result.plot().axes[0]
    cells = axes.images[0].get_array()
    assert cells.shape == shape and len(axes.texts) == cells.size
    for text, row in zip(axes.texts, rows.itertuples(), strict=True):
        assert cells[text.get_position()[::-1]] == row.probability
        assert not row.token.isalnum() or text.get_text() == row.token


def test_figure_shows_the_target_probability_by_layer(store, llama):
    result = basinscope.inject_lens(store, where="id=p3", target="a", model=llama)
    (line,) = result.plot().axes[1].lines
    assert line.get_ydata().tolist() == result.rows.loc[result.rows["token"] == "a", "probability"].tolist()


@pytest.mark.slow
def test_gpt2_reference_values(tmp_path):
    model = basinscope.load_model(GPT2)
    prompts = pd.DataFrame({"text": ["The Eiffel Tower is in the city of"]})
    basinscope.capture_prompts(prompts, model, tmp_path / "s")
    rows = basinscope.inject_lens(tmp_path / "s", layer="8-11", target=" Paris", model=model).rows
    assert rows.loc[rows["rank"] == 1, "token"].tolist() == [" Rome", " London", " Paris", " Paris"]
    paris = rows[rows["token"] == " Paris"]
    assert paris["probability"].tolist() == pytest.approx([0.0255, 0.2484, 0.1834, 0.0700], abs=0.002)
