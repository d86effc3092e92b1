"""Reference implementations of edits, with plain forward hooks."""

import torch

LLAMA_COMPONENTS = {"attention": "self_attn", "mlp": "mlp", "heads": "self_attn.o_proj"}
GEMMA_COMPONENTS = LLAMA_COMPONENTS | {"attention": "post_attention_layernorm", "mlp": "post_feedforward_layernorm"}
COMPONENT_MODULES = {
    "gpt2": {"attention": "attn", "mlp": "mlp", "heads": "attn.c_proj"},
    "gpt_neox": {"attention": "attention", "mlp": "mlp", "heads": "attention.dense"},
    "llama": LLAMA_COMPONENTS,
    "qwen3": LLAMA_COMPONENTS,
    "mixtral": LLAMA_COMPONENTS,
    "gemma2": GEMMA_COMPONENTS,
    "gemma3_text": GEMMA_COMPONENTS,
}


def get_hidden_states(output):
    return output[0] if isinstance(output, tuple) else output


def register_add_hook(module, vector, tokens, *, before=False):
    def hook(_, inputs, output=None):
        get_hidden_states(inputs if before else output)[0, tokens] += torch.tensor(vector)

    return module.register_forward_pre_hook(hook) if before else module.register_forward_hook(hook)


def create_feature_edit(sae, features, value, is_centered=False):
    """The reference edit: decode the codes with `features` set to `value`, and add the reconstruction error."""

    def edit(states):
        inputs = torch.tensor(states - is_centered * states.mean(axis=1, keepdims=True))
        error = torch.tensor(states) - sae(inputs)
        codes = sae.encode(inputs)
        codes[:, features] = value
        return sae.decode(codes) + error

    return [(1, slice(1, None), edit)]
