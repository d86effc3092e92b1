"""Patches GPT-2's residual stream with TransformerLens, nnsight or plain hooks. It runs in the peers' own environment.

Each peer patches all positions of a layer in one batch, and applies the output head to the last token only.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM


def patch_diagonal(hidden, source_states):
    """Row `p` of the batch gets the source's state at position `p`."""
    positions = torch.arange(len(hidden))
    hidden[positions, positions] = source_states[0]
    return hidden


def load_transformer_lens(name: str):
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
    hook_names = [f"blocks.{layer}.hook_out" for layer in range(model.cfg.n_layers)]

    def read_states(tokens):
        cache = model.run_with_cache(tokens, names_filter=hook_names, stop_at_layer=len(hook_names))[1]
        return [cache[hook_name] for hook_name in hook_names]

    def patch_layer(batch, layer, states):
        hooks = [(hook_names[layer], lambda hidden, hook: patch_diagonal(hidden, states))]
        return model.run_with_hooks(batch, fwd_hooks=hooks, use_cache=False, logits_to_keep=1)[:, -1]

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

    def patch_layer(batch, layer, states):
        outputs = []
        with model.trace({"input_ids": batch}, use_cache=False, logits_to_keep=1):
            patch_diagonal(model.transformer.h[layer].output, states)
            outputs.append(model.lm_head.output)
        return outputs[0][:, -1]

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

    def patch_layer(batch, layer, states):
        with network.transformer.h[layer].register_forward_hook(lambda *call: patch_diagonal(call[2], states)):
            return network(batch, use_cache=False, logits_to_keep=1).logits[:, -1]

    return lambda tokens: read_block_outputs(network, tokens), patch_layer


def load_block_loop(name: str):
    """A hand-written loop over the blocks after the patch. It needs knowledge of the architecture."""
    network, target_states = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), {}

    def patch_layer(batch, layer, states):
        if (key := tuple(batch[0].tolist())) not in target_states:
            target_states[key] = read_block_outputs(network, batch[:1])
        hidden = patch_diagonal(target_states[key][layer].repeat(len(batch), 1, 1), states)
        for block in network.transformer.h[layer + 1 :]:
            hidden = block(hidden)
        return network.lm_head(network.transformer.ln_f(hidden[:, -1]))

    return lambda tokens: read_block_outputs(network, tokens), patch_layer


@torch.no_grad()
def main(peer: str, name: str, directory: str) -> None:
    """For each workload, save the time for all layers, extrapolated from `layers`, and those layers' values."""
    read_states, patch_layer = globals()[f"load_{peer}"](name)
    for index, workload in enumerate(json.loads(Path(directory, "workloads.json").read_text("utf-8"))):
        source, target = torch.tensor([workload["source"]]), torch.tensor([workload["target"]])
        start = time.perf_counter()
        states = read_states(source)
        read_seconds, batch = time.perf_counter() - start, target.repeat(target.shape[1], 1)
        patch_layer(batch[:, :4][:4], 0, states[0][:, :4])  # warm-up
        start = time.perf_counter()
        logits = torch.stack([patch_layer(batch, n, states[n])[:, workload["answers"]] for n in workload["layers"]])
        seconds = read_seconds + (time.perf_counter() - start) * len(states) / len(workload["layers"])
        np.savez(Path(directory, f"{peer}-{index}.npz"), seconds, (logits[..., 0] - logits[..., 1]).numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
