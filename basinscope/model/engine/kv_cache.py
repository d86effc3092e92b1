"""The preallocated key-value cache for decoding.

Requests that are adjacent in the token tree form a block. A block holds one copy of the keys of its prompts'
nodes, then a fixed range of slots for each of its requests. Offset 0 of a range is for the prompt's last token when
it is run again, and offset `j` for generated token `j`, counted from 1.
"""

from collections.abc import Sequence

import numpy as np
import torch

from basinscope.core.hook_point import QUERIES
from basinscope.model.engine.attention import (
    KEY_ALIGNMENT,
    assign_keys,
    attend_masked,
    create_bias,
    needs_centered_keys,
)
from basinscope.model.engine.attention_backend import AttentionOptions
from basinscope.model.engine.editor import Editor
from basinscope.model.engine.token_tree import TokenTree
from basinscope.model.requests import Request
from basinscope.model.transfer import copy_to_device


def get_block_size(device: torch.device) -> int:
    """Requests in a block. A larger one copies shared prefixes less often, and masks more keys."""
    return 4 if device.type == "cpu" else 8


class KVCache:
    def __init__(
        self, tree: TokenTree, requests: Sequence[Request], last_nodes: np.ndarray, device: torch.device
    ) -> None:
        """`last_nodes` holds the node of each request's last token, in ascending order."""
        self.requests, self.device = requests, device
        self.block_size = size = min(get_block_size(device), len(requests))
        keys = assign_keys(tree, last_nodes, size)
        block_count, self._prompt_slot_count = keys.nodes.shape
        self._key_nodes = copy_to_device(keys.nodes, device)
        self.slots_per_request = max(request.max_new_tokens for request in requests)
        self.first_slots = self._prompt_slot_count + np.arange(len(requests)) % size * self.slots_per_request
        """The slot of each request's offset 0, within its block."""
        self.last_positions = tree.positions[last_nodes]

        slot_count = self._prompt_slot_count + -(-size * self.slots_per_request // KEY_ALIGNMENT) * KEY_ALIGNMENT
        slot_positions = np.zeros((block_count, slot_count), dtype=np.int64)
        slot_positions[:, : self._prompt_slot_count] = tree.positions[keys.nodes]
        is_readable = np.zeros((block_count, size, slot_count), dtype=bool)
        for index, request in enumerate(requests):
            block, lane = divmod(index, size)
            is_ancestor = (keys.starts[block] <= index) & (index < keys.stops[block])
            first_slot, last_position = self.first_slots[index], self.last_positions[index]
            if request.edits_newest_token:  # the tree has the edited last token, and offset 0 the unedited one
                is_ancestor &= keys.nodes[block] != last_nodes[index]
            is_readable[block, lane, : self._prompt_slot_count] = is_ancestor
            slots = slice(first_slot, first_slot + self.slots_per_request)
            is_readable[block, lane, slots] = True
            is_readable[block, lane, first_slot] = request.edits_newest_token
            slot_positions[block, slots] = last_position + np.arange(self.slots_per_request)
        self.slot_positions = copy_to_device(slot_positions[:, None], device)
        self.is_readable = copy_to_device(is_readable, device)
        """`[blocks, block_size, slots]`: whether a slot lies on a request's path."""
        self.layers: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = []
        """Keys and values `[blocks, kv_heads, slots, head_dim]`, and the offset that is subtracted from the keys."""

    def add_layer(self, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions) -> None:
        """Store one attention layer of the prefill. The tensors have a row for each node of the tree."""
        nodes, slot_count = self._key_nodes.to(key.device), self.is_readable.shape[2]
        keys, values = (
            tensor.new_zeros((len(nodes), tensor.shape[1], slot_count, tensor.shape[2])) for tensor in (key, value)
        )
        center = key.mean(dim=0) if needs_centered_keys(key, options) else None
        keys[:, :, : self._prompt_slot_count] = (key[nodes] if center is None else key[nodes] - center).transpose(1, 2)
        values[:, :, : self._prompt_slot_count] = value[nodes].transpose(1, 2)
        self.layers.append((keys, values, center))


class CacheCursor:
    """The slots and positions of the rows of a decoding step. It advances on the device."""

    def __init__(self, cache: KVCache, request_indices: np.ndarray, lags: np.ndarray, offsets: np.ndarray) -> None:
        """A row's lag is 1 if it re-runs the token before its request's newest, and otherwise 0."""
        self._cache, lane_count = cache, cache.block_size * (1 + lags.max())
        blocks, lanes = np.divmod(request_indices, cache.block_size)
        lanes += lags * cache.block_size
        rows_by_lane = np.zeros((len(cache.is_readable), lane_count), dtype=np.int64)  # unused lanes repeat row 0
        rows_by_lane[blocks, lanes] = np.arange(len(lanes))
        # A row that reaches its limit stays there, inside its slots and the model's context.
        max_offsets = np.array([cache.requests[index].max_new_tokens - 1 for index in request_indices]) - lags
        table = blocks, lanes, cache.first_slots[request_indices], cache.last_positions[request_indices], max_offsets
        self._blocks, self._lanes, self._first_slots, self._last_positions, self._max_offsets = copy_to_device(
            np.stack(table), cache.device
        )
        self._offsets = copy_to_device(offsets, cache.device)
        self._rows_by_lane = copy_to_device(rows_by_lane, cache.device)
        self._is_readable = cache.is_readable.repeat(1, 1 + int(lags.max()), 1)
        self._biases: dict[tuple[int, int, torch.device], torch.Tensor] = {}

    def start_step(self) -> torch.Tensor:
        """Return the position of each row."""
        self._layer_index, self._biases = 0, {}
        self._slots, self._positions = self._first_slots + self._offsets, self._last_positions + self._offsets
        return self._positions

    def advance(self) -> None:
        self._offsets.add_(self._offsets < self._max_offsets)

    def attend(
        self, editor: Editor, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        keys, values, center = self._cache.layers[self._layer_index]
        self._layer_index += 1
        if QUERIES in editor.edits:
            query = editor.apply(QUERIES, query.flatten(1)).view(query.shape)
        blocks, lanes, slots, rows_by_lane = (
            indices.to(key.device) for indices in (self._blocks, self._lanes, self._slots, self._rows_by_lane)
        )
        keys[blocks, :, slots] = key if center is None else key - center
        values[blocks, :, slots] = value
        group_size = query.shape[1] // key.shape[1]
        if (bias_key := (options.window, group_size, key.device)) not in self._biases:
            distances = self._positions[self._rows_by_lane, None] - self._cache.slot_positions
            visible = self._is_readable & (distances >= 0)
            if options.window:
                visible &= distances < options.window
            self._biases[bias_key] = create_bias(visible.to(key.device), group_size, query.dtype)
        output = attend_masked(query[rows_by_lane], keys, values, self._biases[bias_key], options)
        return output[blocks, lanes].flatten(1, 2)
