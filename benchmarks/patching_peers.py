"""Patches GPT-2's residual stream with TransformerLens, nnsight or plain hooks. It runs in the peers' own environment.

Each peer batches the patches of a layer across positions and prompts, with no padding, and applies the output head
only where an answer is scored.
"""

import json
import sys
import time
from collections import defaultdict
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

_BATCH_TOKENS = 1_024


def patch_rows(hidden, patch):
    """Each row of the batch gets one vector at one position."""
    positions, vectors = patch
    hidden[torch.arange(len(hidden)), positions] = vectors
    return hidden


def load_transformer_lens(name: str):
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
    hook_names = [f"blocks.{layer}.hook_out" for layer in range(model.cfg.n_layers)]

    def read_states(tokens):
        cache = model.run_with_cache(tokens, names_filter=hook_names, stop_at_layer=len(hook_names))[1]
        return [cache[hook_name] for hook_name in hook_names]

    def patch_layer(batch, layer, patch, logit_count):
        hooks = [(hook_names[layer], lambda hidden, hook: patch_rows(hidden, patch))]
        return model.run_with_hooks(batch, fwd_hooks=hooks, use_cache=False, logits_to_keep=logit_count)

    return read_states, patch_layer


def load_nnsight(name: str):
    from nnsight import TransformersModel

    model = TransformersModel(name, task="text-generation", dtype=torch.float32, device="cpu", dispatch=True)

    def read_states(tokens):
        states = []
        with model.trace({"input_ids": tokens}) as tracer:
            for block in model.transformer.h:
                states.append(block.output)
            tracer.stop()  # before the output head
        return states

    def patch_layer(batch, layer, patch, logit_count):
        outputs = []
        with model.trace({"input_ids": batch}, use_cache=False, logits_to_keep=logit_count):
            patch_rows(model.transformer.h[layer].output, patch)
            outputs.append(model.lm_head.output)
        return outputs[0]

    return read_states, patch_layer


def read_block_outputs(network, tokens):
    states = []
    hooks = [block.register_forward_hook(lambda *call: states.append(call[2])) for block in network.transformer.h]
    network.transformer(tokens, use_cache=False)
    for hook in hooks:
        hook.remove()
    return states


def load_hooks(name: str):
    network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def patch_layer(batch, layer, patch, logit_count):
        with network.transformer.h[layer].register_forward_hook(lambda *call: patch_rows(call[2], patch)):
            return network(batch, use_cache=False, logits_to_keep=logit_count).logits

    return lambda tokens: read_block_outputs(network, tokens), patch_layer


def load_block_loop(name: str):
    """A hand-written loop over the blocks after the patch. It needs knowledge of the architecture, and one target."""
    network, target_states = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), {}

    def patch_layer(batch, layer, patch, logit_count):
        if (key := tuple(batch[0].tolist())) not in target_states:
            target_states[key] = read_block_outputs(network, batch[:1])
        hidden = patch_rows(target_states[key][layer].repeat(len(batch), 1, 1), patch)
        for block in network.transformer.h[layer + 1 :]:
            hidden = block(hidden)
        return network.lm_head(network.transformer.ln_f(hidden[:, -logit_count:]))

    return lambda tokens: read_block_outputs(network, tokens), patch_layer


def list_batches(shapes: list[tuple[int, ...]]):
    """Indices of items that have one shape, whose first number is the length of their tokens."""
    groups = defaultdict(list)
    for index, shape in enumerate(shapes):
        groups[shape].append(index)
    for shape, indices in groups.items():
        yield from map(list, batched(indices, _BATCH_TOKENS // shape[0], strict=False))


def read_source_states(read_states, pairs):
    """For each pair, `[layers, positions, width]`."""
    states = {}
    for indices in list_batches([(len(pair["source"]),) for pair in pairs]):
        batch_states = torch.stack(read_states(torch.tensor([pairs[index]["source"] for index in indices])), dim=1)
        states.update(zip(indices, batch_states, strict=True))
    return states


def measure_layer(patch_layer, pairs, states, layer: int):
    """For each of the pairs' matches, the logit difference with `against`, or else the answer's probability."""
    cells = [
        (pair, target, states[n][layer, source]) for n, pair in enumerate(pairs) for target, source in pair["matches"]
    ]
    values = torch.empty(len(cells))
    for indices in list_batches([(len(p["target"]) + len(p["answer"]) - 1, len(p["answer"])) for p, _, _ in cells]):
        batch_pairs, positions, vectors = zip(*(cells[index] for index in indices), strict=True)
        batch = torch.tensor([pair["target"] + pair["answer"][:-1] for pair in batch_pairs])
        answers = torch.tensor([pair["answer"] for pair in batch_pairs])
        logits = patch_layer(batch, layer, (torch.tensor(positions), torch.stack(vectors)), answers.shape[1])
        if "against" in pairs[0]:
            values[indices] = logits[:, 0, pairs[0]["answer"][0]] - logits[:, 0, pairs[0]["against"]]
        else:
            values[indices] = logits.log_softmax(2).gather(2, answers[..., None]).sum((1, 2)).exp()
    return values


@torch.no_grad()
def main(peer: str, name: str, directory: str) -> None:
    """For each workload, save the time for all layers, extrapolated from `layers`, and those layers' values."""
    read_states, patch_layer = globals()[f"load_{peer}"](name)
    for index, workload in enumerate(json.loads(Path(directory, "workloads.json").read_text("utf-8"))):
        pairs, layers = workload["pairs"], workload["layers"]
        if peer == "block_loop" and len(pairs) > 1:
            continue
        warm_up_pairs = [pairs[0] | {"matches": pairs[0]["matches"][:2]}]
        measure_layer(patch_layer, warm_up_pairs, read_source_states(read_states, warm_up_pairs), 0)
        start = time.perf_counter()
        states = read_source_states(read_states, pairs)
        middle = time.perf_counter()
        values = torch.stack([measure_layer(patch_layer, pairs, states, layer) for layer in layers])
        seconds = middle - start + (time.perf_counter() - middle) * len(states[0]) / len(layers)
        np.savez(Path(directory, f"{peer}-{index}.npz"), seconds, values.numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
