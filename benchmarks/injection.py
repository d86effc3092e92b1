"""Times sweeps against batched hooks, and interpolation against `generate` with a hook, in float32."""

import tempfile
from collections.abc import Iterator
from itertools import count

import numpy as np
import torch
from common import MODELS, Row, run_command, sweep_with_hooks, time_alternately
from transformers import AutoModelForCausalLM, GenerationConfig

import basinscope
from basinscope.store.opening import open_store
from basinscope.studies.findings import load_bundled_prompts

_SHORT_PROMPT = "The temperature was 98."
_LONG_PROMPT = "The nurse came in and read the chart again. " * 6 + _SHORT_PROMPT


def time_sweep(label: str, model, network, blocks, store, text: str, coefficient_count: int, repeats: int) -> Row:
    ids, alphas = model.tokenizer(text)["input_ids"], np.linspace(0, 60, coefficient_count)
    layers = np.linspace(0, len(blocks) - 1, 12).round().astype(int).tolist()
    peer_layers = layers[2::6]  # a hook at any layer costs the peer one whole pass
    steering_vectors = {
        layer: np.outer(alphas, store.direction("end", layer)).astype(np.float32) for layer in peer_layers
    }
    digits, results, run_counter = model.tokenizer.convert_tokens_to_ids(list("0123456789")), {}, count()

    def run_basinscope() -> None:  # the coefficients differ in their last digits, so that every run misses the cache
        open_store(store).memory_cache.clear()
        options = {"layer": layers, "metric": "digits", "model": model, "alphas": alphas + 1e-9 * next(run_counter)}
        results["basinscope"] = basinscope.inject_sweep(store, "end", text, **options)

    def run_reference() -> None:
        results["reference"] = sweep_with_hooks(
            network, blocks, ids, steering_vectors, lambda logits: logits.softmax(1)[:, digits].sum(1)
        )

    seconds = time_alternately({"basinscope": run_basinscope, "reference": run_reference}, repeats)
    rows = results["basinscope"].rows
    assert np.allclose(rows["value"][rows["layer"].isin(peer_layers)], results["reference"], atol=1e-3)
    title = f"Sweep, {label}, 12 layers × {coefficient_count} coefficients, {len(ids)} tokens"
    return Row(title, seconds["basinscope"], "batched hooks", seconds["reference"] * len(layers) / len(peer_layers))


def time_interpolation(label: str, model, network, blocks, store) -> Iterator[Row]:
    layer, results = open_store(store).resolve_activation_key(None, None).layer, {}
    rows = store.prompts.index[store.prompts["id"].isin(["fact-0", "story-0"])].tolist()
    (a, b), tokens = torch.tensor(store.vectors(layer, rows=rows)), torch.tensor([store.token_ids(rows[0])])
    end_token_id = network.generation_config.eos_token_id
    network.generation_config = GenerationConfig(eos_token_id=end_token_id, pad_token_id=end_token_id)

    def generate_text(alpha: float) -> str:
        def replace_state(_, __, hidden):
            if hidden.shape[1] > 1:
                hidden[:, -1] = (1 - alpha) * a + alpha * b

        with blocks[layer].register_forward_hook(replace_state):
            output = network.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=30)
        return model.tokenizer.decode(output[0, tokens.shape[1] :], skip_special_tokens=True)

    def run_basinscope(locate: bool) -> None:
        results["basinscope"] = basinscope.inject_interpolate(
            store, [("fact-0", "story-0")], model=model, locate=locate
        )

    basinscope.inject_interpolate(store, [("fact-1", "story-1")], model=model, steps=2, max_new_tokens=1)  # warm-up
    runs = {"basinscope": lambda: run_basinscope(False), "located": lambda: run_basinscope(True)}
    seconds = time_alternately(
        {**runs, "reference": lambda: results.update(reference=list(map(generate_text, np.linspace(0, 1, 11))))}, 1
    )
    assert results["basinscope"].rows["text"].tolist() == results["reference"]
    command_timing = run_command(
        "inject", "interpolate", open_store(store).location, "--pair", "fact-2", "story-2", "--no-locate"
    )
    remark = f"{seconds['located']:.1f} s with the search for flips, which the reference lacks"
    title = f"Interpolation, {label}, 11 coefficients × 30 tokens"
    yield Row(title, seconds["basinscope"], "`generate` with a hook", seconds["reference"], command_timing, remark)


def generate_rows() -> Iterator[Row]:
    for label, name in MODELS.items():
        model, network = (
            basinscope.load_model(name, device="cpu"),
            AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        )
        blocks = next(module for module in network.get_decoder().children() if isinstance(module, torch.nn.ModuleList))
        with tempfile.TemporaryDirectory() as store_path:
            basinscope.capture_prompts(load_bundled_prompts("prompts").groupby("group").head(4), model, store_path)
            basinscope.analyze_direction(store := basinscope.open(store_path), "group=story", "group=fact", name="end")
            shared_arguments = label, model, network, blocks, store
            short_row = time_sweep(*shared_arguments, _SHORT_PROMPT, 32, repeats=3)
            if label == "GPT-2":
                options = ["--direction", "end", "--alphas", "0:62:2", "--layer", "0-11", "--metric", "digits"]
                short_row.command = run_command("inject", "sweep", store_path, *options, "--prompt", _SHORT_PROMPT)
            yield from (short_row, time_sweep(*shared_arguments, _LONG_PROMPT, 32, repeats=1))
            if label == "GPT-2":
                yield time_sweep(*shared_arguments, _SHORT_PROMPT, 320, repeats=1)
                yield from time_interpolation(*shared_arguments)
