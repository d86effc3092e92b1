"""The independent reference: plain transformers with hooks, one prompt at a time and with no cache."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM


class ReferenceModel:
    def __init__(self, name, dtype=torch.float32):
        self.network = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
        self.blocks = next(m for m in self.network.get_decoder().children() if isinstance(m, torch.nn.ModuleList))

    @torch.no_grad()
    def run(self, tokens, edits=()):
        """Return all states by layer, and the last token's logits. An edit is (layer, position, function)."""
        states = {}

        def edit_and_record(layer, hidden):
            for _, position, function in (edit for edit in edits if edit[0] == layer):
                hidden[0, position] = torch.as_tensor(function(hidden[0, position].numpy()))
            states[layer] = hidden[0].double().numpy().copy()

        hooks = [self.blocks[0].register_forward_pre_hook(lambda _, args: edit_and_record("embed", args[0]))]
        for layer, block in enumerate(self.blocks):
            hooks.append(
                block.register_forward_hook(
                    lambda _, __, output, layer=layer: edit_and_record(
                        layer, output[0] if isinstance(output, tuple) else output
                    )
                )
            )
        logits = self.network(torch.tensor([tokens]), use_cache=False).logits[0, -1].double().numpy()
        for hook in hooks:
            hook.remove()
        return states, logits

    def compute_states(self, tokens):
        return self.run(tokens)[0]

    def generate_greedy(self, tokens, count, edits=()):
        generated_ids = []
        for _ in range(count):
            token = int(self.run([*tokens, *generated_ids], edits)[1].argmax())
            if token == self.network.config.eos_token_id:
                break
            generated_ids.append(token)
        return generated_ids


def compute_relative_error(actual, expected):
    """The maximum relative L2 error over the vectors."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return (np.linalg.norm(actual - expected, axis=-1) / (np.linalg.norm(expected, axis=-1) + 1e-30)).max()
