"""Locates the modules at which a block's attention, MLP and heads are read and edited."""

from collections.abc import Callable
from contextlib import ExitStack, suppress

import numpy as np
import torch

from basinscope.core.errors import InputError
from basinscope.core.hook_point import Component
from basinscope.core.layers import EMBED
from basinscope.model.requests import Request, Response

_COMPONENTS: tuple[Component, ...] = ("attention", "mlp", "heads")
# The modules whose outputs are added to the residual stream, and the projection whose input holds the heads.
_LAYOUTS = (
    ("attn", "mlp", "attn.c_proj"),  # GPT-2
    ("attention", "mlp", "attention.dense"),  # GPT-NeoX
    ("post_attention_layernorm", "post_feedforward_layernorm", "self_attn.o_proj"),  # Gemma 2 and 3
    ("self_attn", "mlp", "self_attn.o_proj"),  # Llama
)


def get_component_modules(block: torch.nn.Module) -> dict[Component, torch.nn.Module]:
    for names in _LAYOUTS:
        with suppress(AttributeError):
            return dict(zip(_COMPONENTS, map(block.get_submodule, names), strict=True))
    raise _create_unsupported_block_error(block)


def _create_unsupported_block_error(block: torch.nn.Module) -> InputError:
    return InputError(
        f"The heads and components of a {type(block).__name__} cannot be edited or read. Use the residual stream, "
        "or a model with GPT-2, GPT-NeoX, Llama-style, Gemma 2 or Gemma 3 blocks."
    )


def probe_components(blocks: torch.nn.ModuleList, run: Callable[[list[Request]], list[Response]], eps: float) -> int:
    """Check that each block adds exactly its attention and MLP outputs, up to `eps`. Return the width of the heads."""
    token_ids, layers, head_widths = [5, 6, 7], range(len(blocks)), set[int]()
    requests = [Request(token_ids, layers=layers, component=component) for component in ("attention", "mlp")]
    with ExitStack() as hooks:
        for projection in [get_component_modules(block)["heads"] for block in blocks]:
            hooks.enter_context(
                projection.register_forward_pre_hook(lambda _, args: head_widths.add(args[0].shape[-1]))
            )
        responses = run([Request(token_ids, layers=[EMBED, *layers]), *requests])
    if len(head_widths) != 1:
        raise _create_unsupported_block_error(blocks[0])
    residuals, attention, mlp = (response.states[:, 0] for response in responses)
    norms, errors = (
        np.linalg.norm(residuals, axis=1),
        np.linalg.norm(np.diff(residuals, axis=0) - attention - mlp, axis=1),
    )
    tolerances = 1e-3 * np.linalg.norm(attention + mlp, axis=1) + 4 * eps * (norms[:-1] + norms[1:])
    if (errors > tolerances).any():
        raise _create_unsupported_block_error(blocks[int((errors > tolerances).argmax())])
    return head_widths.pop()
