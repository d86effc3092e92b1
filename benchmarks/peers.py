"""Captures prompts in file order with TransformerLens, nnsight or lmprobe. It runs in the peers' own environment."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer


def load_transformer_lens(name: str):
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
    hook_names = [f"blocks.{layer}.hook_out" for layer in range(model.cfg.n_layers)]

    def run(_, batch):
        options = {
            "attention_mask": batch["attention_mask"],
            "names_filter": hook_names,
            "stop_at_layer": len(hook_names),
        }
        cache = model.run_with_cache(batch["input_ids"], **options)[1]
        return [cache[hook_name] for hook_name in hook_names]

    return run


def load_nnsight(name: str):
    from nnsight import TransformersModel

    model = TransformersModel(name, task="text-generation", dtype=torch.float32, device="cpu", dispatch=True)

    def run(_, batch):
        states = []
        with model.trace(dict(batch)) as tracer:
            for block in model.transformer.h:
                states.append(block.output)
            tracer.stop()  # before the output head
        return states

    return run


def load_lmprobe(name: str):
    from lmprobe.extraction import ActivationExtractor

    extractor = ActivationExtractor(name, device="cpu", layers="all")
    layers = extractor.layer_indices
    return lambda texts, _: extractor.extract_batch(texts, layers)[0].chunk(len(layers), dim=-1)


@torch.no_grad()
def main(peer: str, name: str, directory: str) -> None:
    texts, run = json.loads(Path(directory, "texts.json").read_text("utf-8")), globals()[f"load_{peer}"](name)
    tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")

    def capture(texts: list[str], batch_size: int) -> tuple[float, np.ndarray]:
        start_time, parts = time.perf_counter(), []
        for start in range(0, len(texts), batch_size):
            batch = tokenizer(batch_texts := texts[start : start + batch_size], padding=True, return_tensors="pt")
            last = torch.arange(len(batch_texts)), batch["attention_mask"].sum(dim=1) - 1
            parts.append(torch.stack([states[last] for states in run(batch_texts, batch)]))
        return time.perf_counter() - start_time, torch.cat(parts, dim=1).numpy()

    capture(texts[:4], 4)
    best_batch_size = min((8, 32), key=lambda batch_size: capture(texts[:64], batch_size)[0])
    np.savez(Path(directory, "peer.npz"), *capture(texts, best_batch_size))


if __name__ == "__main__":
    main(*sys.argv[1:])
