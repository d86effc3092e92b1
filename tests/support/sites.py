"""The reference for every site: plain forward hooks on transformers, one prompt at a time."""

import numpy as np

from tests.support.hooks import COMPONENT_MODULES, get_hidden_states

SITES = ("resid", "attn", "mlp", "heads")
_COMPONENTS = {"attn": "attention", "mlp": "mlp", "heads": "heads"}


def compute_site_states(reference, family, token_ids):
    """Return `{(site, layer): [tokens, width]}`. `reference` is a `ReferenceModel`."""
    states, hooks = {}, []
    for layer, block in enumerate(reference.blocks):
        for site, component in _COMPONENTS.items():

            def record(_, inputs, output, key=(site, layer)):
                hidden = inputs[0] if key[0] == "heads" else get_hidden_states(output)
                states[key] = np.array(hidden.reshape(len(token_ids), -1).double().numpy())

            hooks.append(block.get_submodule(COMPONENT_MODULES[family][component]).register_forward_hook(record))
    residuals = reference.compute_states(token_ids)
    for hook in hooks:
        hook.remove()
    return states | {("resid", layer): values for layer, values in residuals.items()}
