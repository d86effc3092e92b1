"""`inject lens --method jacobian`, against finite differences from plain hooks."""

import numpy as np
import pandas as pd
import pytest
import torch

import basinscope
from basinscope import InputError
from basinscope.core.methods import get_method
from basinscope.injection.lens import jacobian
from basinscope.report.explorer.lens import find_point_lens
from basinscope.store.opening import open_store
from tests.support.real_models import GPT2
from tests.support.reference_model import ReferenceModel
from tests.support.tiny_models import BLOCKS, WIDTH, save_checkpoint
from tests.support.tiny_saes import save_sae


@pytest.fixture(scope="module")
def reference(checkpoint):
    return ReferenceModel(checkpoint("llama"))


@torch.no_grad()
def compute_effects(reference, tokenizer, vector, layer, module=None):
    """The central difference of the head's mean output. With `module`, its input is edited and sets the step."""
    texts = [tokenizer(text).input_ids[: jacobian.MAX_TEXT_TOKENS] for text in jacobian.NEUTRAL_TEXTS]
    states = [reference.compute_states(ids)[layer][1:] for ids in texts]
    if module:
        states = []
        with module.register_forward_pre_hook(lambda _, args: states.append(args[0][0, 1:].numpy())):
            list(map(reference.run, texts))
    states = np.concatenate(states)
    step = jacobian.RELATIVE_STEP * np.median(np.linalg.norm(states - states.mean(0), axis=1))
    outputs = []

    def record_mean(_, __, logits):
        outputs.append(logits[0, logits.shape[1] // 2 :].double().mean(0).numpy())

    with reference.network.get_output_embeddings().register_forward_hook(record_mean):
        for sign in 1, -1:
            offset = (sign * step * vector / np.linalg.norm(vector)).astype(np.float32)
            for ids in texts:
                if module:
                    offsets = torch.tensor(np.outer(np.arange(len(ids)) > 0, offset))
                    with module.register_forward_pre_hook(lambda _, args, offsets=offsets: args[0] + offsets):
                        reference.run(ids)
                else:
                    reference.run(ids, [(layer, slice(1, None), offset.__add__)])
    plus, minus = np.reshape(outputs, (2, len(texts), -1)).mean(axis=1)[:, : len(tokenizer)]
    return (plus - minus - (plus - minus).mean()) / (2 * step)


def assert_top_effects(rows, effects, top=5):
    expected_ids = np.argsort(-effects)[:top]
    assert rows["rank"].tolist() == list(range(1, top + 1))
    assert rows["token_id"].tolist() == expected_ids.tolist()
    np.testing.assert_allclose(rows["effect"], effects[expected_ids], rtol=2e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3", "gemma4_text", "bloom", "mamba"])
def test_direction_matches_finite_differences(tmp_path, checkpoint, prompts, family):
    model, reference = basinscope.load_model(checkpoint(family)), ReferenceModel(checkpoint(family))
    basinscope.capture_prompts(prompts, model, tmp_path / "s", layer="embed,1,3", tokens="mean")
    basinscope.analyze_direction(tmp_path / "s", "group=a", "group=b", name="ab", layer="embed,1,3")
    rows = basinscope.inject_lens(tmp_path / "s", direction="ab", layer="embed,1,3", model=model).rows
    assert "probability" not in rows and rows["layer"].unique().tolist() == ["embed", 1, BLOCKS - 1]
    for layer, part in rows.groupby("layer", sort=False):
        vector = basinscope.open(tmp_path / "s").direction("ab", layer)
        assert_top_effects(part, compute_effects(reference, model.tokenizer, vector, layer))


def test_head_bias_cancels(tmp_path, prompts):
    directory = save_checkpoint("phi", tmp_path / "phi", change=lambda network: network.lm_head.bias.normal_(std=5))
    model, vector = basinscope.load_model(directory), np.arange(WIDTH) - 9.0
    basinscope.capture_prompts(prompts.head(1), model, tmp_path / "s", layer=1)
    rows = basinscope.inject_lens(tmp_path / "s", direction=vector, layer=1, model=model).rows
    assert_top_effects(rows, compute_effects(ReferenceModel(directory), model.tokenizer, vector, 1))


def test_centroids_and_prompts_are_centered(store, llama, reference):
    vectors = basinscope.open(store).vectors(1)
    options = {"layer": 1, "method": "jacobian", "model": llama}
    rows = basinscope.inject_lens(store, by="group", where=["group=a", "group=b"], **options).rows
    difference = vectors[:4].mean(0) - vectors[:8].mean(0)
    assert_top_effects(rows[rows["id"] == "a"], compute_effects(reference, llama.tokenizer, difference, 1))
    rows = basinscope.inject_lens(store, where="id=p5", **options).rows
    assert_top_effects(rows, compute_effects(reference, llama.tokenizer, vectors[5] - vectors.mean(0), 1))
    with pytest.raises(InputError, match="equal the overall mean"):
        basinscope.inject_lens(store, by="group", where="group=a", **options)


def test_layer_with_identical_vectors_is_skipped(tmp_path, llama):
    prompts = pd.DataFrame({"text": ["a.", "b.", "c."], "group": list("xxy")})
    basinscope.capture_prompts(prompts, llama, tmp_path / "s", layer="embed,1", tokens="last")
    result = basinscope.inject_lens(tmp_path / "s", by="group", layer="embed,1", method="jacobian", model=llama)
    assert set(result.rows["layer"]) == {1} and "Skipped 2 vector(s)" in result.summary["notes"][0]


def test_heads_direction_is_added_to_the_heads(tmp_path, prompts, llama, reference):
    basinscope.capture_prompts(prompts, llama, tmp_path / "s", layer=1, site="heads")
    basinscope.analyze_direction(tmp_path / "s", "group=a", "group=b", name="ab")
    vector = basinscope.open(tmp_path / "s").direction("ab", 1)
    effects = compute_effects(reference, llama.tokenizer, vector, 1, reference.blocks[1].self_attn.o_proj)
    assert_top_effects(basinscope.inject_lens(tmp_path / "s", direction="ab", model=llama).rows, effects)
    with pytest.raises(InputError, match="`method` jacobian"):
        basinscope.inject_lens(tmp_path / "s", direction="ab", method="logit", model=llama)


@pytest.mark.parametrize("sign", [1, -1])
def test_feature_is_its_decoder_row(store, tmp_path, llama, reference, sign):
    decoder = save_sae(tmp_path / "sae").W_dec.numpy()
    result = basinscope.inject_lens(store, sae=tmp_path / "sae", features=[7, 3], reverse=sign < 0, model=llama)
    assert result.rows["feature"].unique().tolist() == [7, 3] and set(result.rows["layer"]) == {1}
    for feature, rows in result.rows.groupby("feature"):
        assert_top_effects(rows, compute_effects(reference, llama.tokenizer, sign * decoder[feature], 1), top=10)
    key = open_store(store).resolve_activation_key(1, None)
    assert not find_point_lens([result], key, pd.Index(["3", "7"]))


def test_default_features_are_those_of_the_atlas(store, tmp_path, llama):
    save_sae(tmp_path / "sae", "topk")
    basinscope.sae_encode(store, tmp_path / "sae")
    featured = basinscope.sae_atlas(store).summary["featured"]
    rows = basinscope.inject_lens(store, sae=tmp_path / "sae", model=llama).rows
    assert featured and rows["feature"].unique().tolist() == featured


def test_result_does_not_depend_on_other_vectors(store, tmp_path, llama):
    save_sae(tmp_path / "sae")
    together = basinscope.inject_lens(store, sae=tmp_path / "sae", features=range(10, 44), model=llama).rows
    alone = basinscope.inject_lens(store, sae=tmp_path / "sae", features=43, model=llama).rows
    pd.testing.assert_frame_equal(together[together["feature"] == 43].reset_index(drop=True), alone, rtol=1e-3)


def test_command_reproduces_the_result_and_draws_effects(cli, store, llama, reference):
    basinscope.analyze_direction(store, "group=a", "group=b", name="ab", layer="all")
    result = basinscope.inject_lens(store, direction="ab", target="a", model=llama)
    command = get_method("lens").format_command(result, str(store)).split()[1:]
    assert cli(*command, "--json").json["rows"] == result.rows.to_dict("records")
    assert f"{result.rows['effect'][0]:.3g}" in cli(*command).out
    effects = compute_effects(reference, llama.tokenizer, basinscope.open(store).direction("ab", 2), 2)
    target = result.rows[result.rows["token"] == "a"].iloc[-1]
    assert target["rank"] == 1 + (effects > effects[target["token_id"]]).sum()
    axes = result.plot().axes
    assert axes[0].get_title("left").startswith("Jacobian lens")
    assert axes[1].lines[0].get_ydata()[-1] == target["effect"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "tuned"}, "Unknown `method`"),
        ({"features": 1}, "Pass `sae` too"),
        ({"sae": True, "features": 200}, "out of range"),
        ({"sae": True, "features": 1, "layer": 2}, "no layer 2"),
        ({"sae": True, "features": 1, "by": "group"}, "`sae` reads no stored vector"),
        ({"sae": True, "direction": np.ones(WIDTH)}, "one of `direction` and `sae`"),
        ({"sae": True}, "Run sae atlas first"),
    ],
)
def test_invalid_input_raises(store, tmp_path, llama, options, message):
    if "sae" in options:
        save_sae(tmp_path / "sae")
        options = options | {"sae": tmp_path / "sae"}
    with pytest.raises(InputError, match=message):
        basinscope.inject_lens(store, model=llama, **options)


@pytest.mark.slow
def test_gpt2_matches_finite_differences_and_names_the_topic(tmp_path):
    model = basinscope.load_model(GPT2)
    texts = ["Will it rain or snow today?", "Is a storm coming tonight?", "Who won the match?", "Is my flight late?"]
    prompts = pd.DataFrame({"text": texts, "group": ["weather", "weather", "other", "other"]})
    basinscope.capture_prompts(prompts, model, tmp_path / "s", layer=4, tokens="mean")
    basinscope.analyze_direction(tmp_path / "s", "group=weather", "group=other", name="weather")
    rows = basinscope.inject_lens(tmp_path / "s", direction="weather", model=model).rows
    vector = basinscope.open(tmp_path / "s").direction("weather", 4)
    assert_top_effects(rows, compute_effects(ReferenceModel(GPT2), model.tokenizer, vector, 4))
    assert rows["token"].str.contains("storm|rain|snow").any()
