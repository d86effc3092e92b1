"""Times `inject generate` against transformers' `generate` on one padded batch with a hook, in float32."""

import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import count, takewhile

import numpy as np
import torch
from common import MODELS, Row, time_alternately
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import basinscope
from basinscope.store.opening import open_store
from basinscope.studies.findings import load_bundled_prompts

_RELATIVE_ALPHAS = (0, 0.1, 0.2, 0.3)
_CONTINUATION_COUNT, _NEW_TOKEN_COUNT, _REPEATS = 32, 30, 1


def time_generation(label: str, model, network, store, samples: int) -> Row:
    """Greedy decoding if `samples` is 1, and otherwise nucleus sampling."""
    tokenizer = AutoTokenizer.from_pretrained(model.name, padding_side="left")
    tokenizer.pad_token, end_token_id = tokenizer.eos_token, tokenizer.eos_token_id
    network.generation_config = GenerationConfig(eos_token_id=end_token_id, pad_token_id=end_token_id)
    blocks = next(module for module in network.get_decoder().children() if isinstance(module, torch.nn.ModuleList))
    layer, results, run_counter = 2 * len(blocks) // 3, {}, count()
    texts = store.prompts["text"].head(_CONTINUATION_COUNT // len(_RELATIVE_ALPHAS) // samples).tolist()
    alphas = np.array(_RELATIVE_ALPHAS) * float(np.linalg.norm(store.vectors(layer), axis=1).mean())
    vectors = np.outer(np.tile(alphas.repeat(samples), len(texts)), store.direction("story", layer))
    top_p = 0.9 if samples > 1 else 1.0

    def run_basinscope() -> None:  # the coefficients differ in their last digits, so that every run misses the cache
        open_store(store).memory_cache.clear()
        options = {"alphas": alphas * (1 + 1e-9 * next(run_counter)), "samples": samples, "top_p": top_p}
        results["basinscope"] = basinscope.inject_generate(
            store, texts, direction="story", layer=layer, max_new_tokens=_NEW_TOKEN_COUNT, model=model, **options
        ).rows["token_ids"]

    def add_vectors(_, __, hidden):
        hidden[:, -1] += torch.tensor(vectors, dtype=hidden.dtype)

    def run_reference() -> None:
        inputs = tokenizer(np.repeat(texts, len(alphas) * samples).tolist(), padding=True, return_tensors="pt")
        sampling = {"do_sample": True, "top_p": top_p, "top_k": 0} if samples > 1 else {}
        with blocks[layer].register_forward_hook(add_vectors), torch.inference_mode():
            output = network.generate(**inputs, max_new_tokens=_NEW_TOKEN_COUNT, **sampling)
        continuations = output[:, inputs["input_ids"].shape[1] :].tolist()
        results["reference"] = [list(takewhile(end_token_id.__ne__, token_ids)) for token_ids in continuations]

    basinscope.inject_generate(store, "A", direction="story", alpha=samples, max_new_tokens=2, model=model)  # warm-up
    seconds = time_alternately({"basinscope": run_basinscope, "reference": run_reference}, _REPEATS)
    assert samples > 1 or results["basinscope"].tolist() == results["reference"]
    decoding = f"{samples} samples with top-p {top_p}" if samples > 1 else "greedy"
    title = f"Steered generation, {label}, {len(texts)} prompts × {len(alphas)} coefficients, {decoding}"
    token_counts = " and ".join(f"{sum(map(len, results[name])):,}" for name in ("basinscope", "reference"))
    remark = f"{token_counts} tokens" if samples > 1 else f"The same {sum(map(len, results['reference'])):,} tokens"
    return Row(title, seconds["basinscope"], "batched `generate` with a hook", seconds["reference"], remark=remark)


def time_scoring(label: str, model, store) -> Row:
    """The cost of `--match` and `--score`, which is one more forward pass."""
    texts, run_counter = store.prompts["text"].head(4).tolist(), count()

    def run_generation(**measures: str) -> None:
        options = {"alphas": np.array(_RELATIVE_ALPHAS) * (1 + 1e-9 * next(run_counter)), "relative": True, **measures}
        basinscope.inject_generate(store, texts, direction="story", model=model, **options)

    runs = {"scored": partial(run_generation, match="once", score="story"), "plain": run_generation}
    seconds = time_alternately(runs, _REPEATS)
    title = f"Scored generation, {label}, {len(texts)} prompts × {len(_RELATIVE_ALPHAS)} coefficients"
    return Row(title, seconds["scored"], "the same without `--score`", seconds["plain"])


def generate_rows() -> Iterator[Row]:
    torch.manual_seed(0)
    for label, name in MODELS.items():
        model = basinscope.load_model(name, device="cpu")
        network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        with tempfile.TemporaryDirectory() as store_path:
            basinscope.capture_prompts(load_bundled_prompts("prompts").groupby("group").head(4), model, store_path)
            store = basinscope.open(store_path)
            basinscope.analyze_direction(store, "group=story", "group=fact", name="story")
            yield from (time_generation(label, model, network, store, samples) for samples in (1, 4))
            if name == MODELS["GPT-2"]:
                yield time_scoring(label, model, store)
