"""Gives the engine uniform access to the blocks, output head and end tokens of any causal model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from basinscope.core.errors import InputError
from basinscope.core.hook_point import BLOCK_PARTS, HookPoint
from basinscope.core.layers import EMBED
from basinscope.model import cuda
from basinscope.model.components import get_component_modules

BlockArguments = tuple[tuple[Any, ...], dict[str, Any]]
ActivationHook = Callable[[HookPoint, torch.Tensor], torch.Tensor]


class EarlyExit(Exception):
    """Raised from a hook to skip the rest of a forward pass."""


class HeadRecording:
    """Applies the output head to any of a pass's states, together with whatever the model does to its logits."""

    inputs: torch.Tensor
    """What the output head received in the pass."""

    def __init__(self, adapter: ModelAdapter, run_decoder: Callable[..., Any]) -> None:
        self._adapter, self._run_decoder = adapter, run_decoder
        self._decoder_output: Any = None
        self._states: torch.Tensor | None = None

    def run_decoder_once(self, *args: Any, **kwargs: Any) -> Any:
        if self._decoder_output is None:
            self._decoder_output = self._run_decoder(*args, **kwargs)
        return self._decoder_output

    def hook_head_input(self, hidden: torch.Tensor) -> torch.Tensor:
        if self._states is not None:
            return self._states[None]
        self.inputs = hidden
        return hidden

    def compute_logits(self, states: torch.Tensor) -> torch.Tensor:
        """Families soft-cap or scale logits in their own `forward`, so it runs again, without its decoder."""
        self._states, device = states, self._adapter.device
        token_ids = torch.zeros((1, 1), dtype=torch.int64, device=device)
        output = self._adapter.network(input_ids=token_ids, attention_mask=torch.ones_like(token_ids), use_cache=False)
        return output.logits[0].to(device)


class ModelAdapter:
    def __init__(self, network: Any) -> None:
        self.network = network
        self.config = network.config.get_text_config()
        self.blocks = _find_blocks(network)
        self.decoder = next(module for module in network.modules() if self.blocks in list(module.children()))
        self.head: torch.nn.Module = network.get_output_embeddings()
        devices = list(dict.fromkeys(getattr(network, "hf_device_map", {}).values()))
        # accelerate keeps offloaded weights on the CPU or disk, and copies each to the first device when it is used.
        self.offloaded = len(devices) > 1 and bool({"cpu", "disk"} & set(devices))
        first_device = next((device for device in devices if device not in ("cpu", "disk")), "cpu")
        self.device: torch.device = torch.device(first_device) if self.offloaded else network.device
        self.uses_cuda_fast_paths = cuda.is_enabled(self.device) and len(devices) <= 1
        eos_ids = network.generation_config.eos_token_id
        self.end_tokens: list[int] = [] if eos_ids is None else [eos_ids] if isinstance(eos_ids, int) else list(eos_ids)
        self.vocabulary_size: int = network.get_input_embeddings().weight.shape[0]
        self.logit_count: int = getattr(self.head, "out_features", self.vocabulary_size)
        self.shares_kv_between_blocks = bool(getattr(self.config, "num_kv_shared_layers", 0))
        if self.shares_kv_between_blocks:
            # Within `generate`, Gemma 4 passes only the last token through such blocks, and hooks need every token.
            network.get_decoder()._maybe_slice_kv_shared_inputs = lambda *inputs, **_: inputs[:4]

    def forward_packed(self, token_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The logits of one pass over a flat sequence of tokens, whose attention the engine computes."""
        # With no mask, transformers inspects the positions for packed sequences, which waits for the device.
        mask = torch.ones_like(token_ids, dtype=torch.bool)[None]
        inputs = {"input_ids": token_ids[None], "position_ids": positions[None], "attention_mask": mask}
        return self.network(**inputs, use_cache=False).logits[0].to(self.device)

    @contextmanager
    def register_block_hooks(
        self,
        before_block: Callable[[int, BlockArguments], BlockArguments],
        after_block: Callable[[int, torch.Tensor], torch.Tensor],
        before_head: Callable[[torch.Tensor], torch.Tensor],
    ) -> Iterator[None]:
        """Register the hooks for one `with` block. An `EarlyExit` leaves the block without an error."""

        def call_before_block(index: int, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BlockArguments:
            if not args:
                kwargs = dict(kwargs)
                args = (kwargs.pop("hidden_states"),)
            return before_block(index, (args, kwargs))

        with ExitStack() as hooks, suppress(EarlyExit):
            for index, block in enumerate(self.blocks):
                hooks.enter_context(
                    block.register_forward_pre_hook(partial(call_before_block, index), with_kwargs=True)
                )
                hooks.enter_context(block.register_forward_hook(partial(_map_output, partial(after_block, index))))
            hooks.enter_context(self.head.register_forward_pre_hook(lambda _, args: before_head(args[0])))
            yield

    @contextmanager
    def record_head_inputs(self) -> Iterator[HeadRecording]:
        """Record the first forward pass in the `with` block."""
        decoder = self.decoder
        if decoder is self.network:
            raise InputError(f"{type(decoder).__name__} has no separate decoder, so its tokens cannot be scored.")
        recording, own_forward = HeadRecording(self, decoder.forward), vars(decoder).get("forward")
        decoder.forward = recording.run_decoder_once
        try:
            with self.head.register_forward_pre_hook(partial(_map_input, recording.hook_head_input), prepend=True):
                yield recording
        finally:
            del decoder.forward
            if own_forward:  # accelerate's wrapper
                decoder.forward = own_forward

    def register_residual_hooks(
        self, hook: ActivationHook, before_head: Callable[[torch.Tensor], torch.Tensor]
    ) -> AbstractContextManager[None]:
        """Hooks that pass the residual stream through `hook` at every depth."""

        def before_block(block: int, arguments: BlockArguments) -> BlockArguments:
            args, kwargs = arguments
            return ((hook(HookPoint(EMBED), args[0]), *args[1:]), kwargs) if block == 0 else arguments

        return self.register_block_hooks(
            before_block, lambda block, hidden: hook(HookPoint(block), hidden), before_head
        )

    @contextmanager
    def register_component_hooks(self, hook_points: Iterable[HookPoint], hook: ActivationHook) -> Iterator[None]:
        """Register `hook` at those of `hook_points` that are inside a block."""
        with ExitStack() as hooks:
            for point in (point for point in hook_points if point.component in BLOCK_PARTS):
                module = get_component_modules(self.blocks[point.depth - 1])[point.component]
                if point.component == "heads":
                    hooks.enter_context(module.register_forward_pre_hook(partial(_map_input, partial(hook, point))))
                else:
                    hooks.enter_context(module.register_forward_hook(partial(_map_output, partial(hook, point))))
            yield

    @contextmanager
    def restrict_mlp_rows(self, depth: int, rows: torch.Tensor) -> Iterator[None]:
        """Run the MLP of the block before `depth` only on `rows`. Its output is zero for the other tokens."""
        mlp, token_count = getattr(self.blocks[depth - 1], "mlp", None) if depth else None, 0

        def gather_rows(hidden: torch.Tensor) -> torch.Tensor:
            nonlocal token_count
            token_count = hidden.shape[-2]
            return hidden.index_select(-2, rows.to(hidden.device))

        def scatter_rows(output: torch.Tensor) -> torch.Tensor:
            zeros = output.new_zeros((*output.shape[:-2], token_count, output.shape[-1]))
            return zeros.index_copy_(-2, rows.to(output.device), output)

        with ExitStack() as hooks:
            if mlp is not None:
                hooks.enter_context(mlp.register_forward_pre_hook(partial(_map_input, gather_rows)))
                hooks.enter_context(mlp.register_forward_hook(partial(_map_output, scatter_rows), prepend=True))
            yield


def _map_input(function: Callable[[torch.Tensor], torch.Tensor], _: Any, args: tuple[Any, ...]) -> Any:
    return function(args[0]), *args[1:]


def _map_output(function: Callable[[torch.Tensor], torch.Tensor], _: Any, __: Any, output: Any) -> Any:
    return type(output)((function(output[0]), *output[1:])) if isinstance(output, tuple | list) else function(output)


def _find_blocks(network: Any) -> torch.nn.ModuleList:
    block_count = network.config.get_text_config().num_hidden_layers
    for root in network.get_decoder(), network:
        for module in (*root.children(), *root.modules()):
            if isinstance(module, torch.nn.ModuleList) and len(module) == block_count:
                return module
    raise InputError(f"Cannot find the {block_count} blocks of {type(network).__name__}. Use a decoder-only model.")
