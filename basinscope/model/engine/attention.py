"""Attention over a token tree, planned from its subtree intervals.

A long unbranched chain of queries needs no mask, and runs on the device's causal kernel. The other queries are split
into consecutive blocks. A block attends to the union of its queries' ancestors, under a mask from the intervals.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from basinscope.model import cuda
from basinscope.model.engine.attention_backend import AttentionOptions
from basinscope.model.engine.token_tree import TokenTree
from basinscope.model.transfer import copy_to_device

KEY_ALIGNMENT = 16
"""CUDA's memory-efficient kernel copies a mask whose rows are not a multiple of this length."""

# A batch of blocks copies its keys and values, which on a CPU should fit in the cache.
_CPU_KEYS_PER_BATCH, _GPU_KEYS_PER_BATCH = 1_024, 65_536
# Above this many mask entries in a pass, each layer recomputes the masks, so that memory stays linear in the tokens.
_MAX_CACHED_MASK_SIZE = 1 << 25

select_kernels = partial(sdpa_kernel, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
"""Excludes cuDNN, which builds a new plan for every shape."""


class KeyBlocks(NamedTuple):
    """The keys of each block of queries. Every array has shape `[blocks, keys]`, padded with invisible keys."""

    nodes: np.ndarray
    starts: np.ndarray
    """A key is visible to the queries with index in `range(start, stop)`."""
    stops: np.ndarray


def assign_keys(tree: TokenTree, query_nodes: np.ndarray, block_size: int, window: int = 0) -> KeyBlocks:
    """The ancestors of each `block_size` consecutive entries of the ascending `query_nodes`."""
    starts, stops = np.searchsorted(query_nodes, [np.arange(tree.size), tree.subtree_ends])
    block_counts = np.where(starts < stops, (stops - 1) // block_size - starts // block_size + 1, 0)
    nodes = np.arange(tree.size).repeat(block_counts)
    blocks = (starts // block_size).repeat(block_counts) + _enumerate_groups(block_counts)
    if window:
        first_positions = np.minimum.reduceat(tree.positions[query_nodes], range(0, len(query_nodes), block_size))
        in_window = tree.positions[nodes] > first_positions[blocks] - window
        nodes, blocks = nodes[in_window], blocks[in_window]
    order, key_counts = np.argsort(blocks, kind="stable"), np.bincount(blocks)
    table = np.zeros((3, len(key_counts), _align(int(key_counts.max()))), dtype=np.int64)
    nodes = nodes[order]
    table[:, blocks[order], _enumerate_groups(key_counts)] = nodes, starts[nodes], stops[nodes]
    return KeyBlocks(*table)


def _enumerate_groups(sizes: np.ndarray) -> np.ndarray:
    """The concatenation of `arange(size)` for each size."""
    return np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)


def _align(key_count: int) -> int:
    return -(-key_count // KEY_ALIGNMENT) * KEY_ALIGNMENT


def create_bias(visible: torch.Tensor, group_size: int, dtype: torch.dtype) -> torch.Tensor:
    """The additive mask for `attend_masked`, from booleans of shape `[blocks, queries, keys]`."""
    bias = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
    return bias[:, None, :, None].expand(-1, -1, -1, group_size, -1).flatten(2, 3)


def attend_masked(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor, options: AttentionOptions
) -> torch.Tensor:
    """`query` is `[blocks, queries, heads, head_dim]`; `key` and `value` are `[blocks, kv_heads, keys, head_dim]`.

    The result is a view of shape `[blocks, queries, kv_heads, group, head_dim]`.
    """
    query_count, kv_head_count = query.shape[1], key.shape[1]
    # Heads that share keys become extra queries of one head, so keys are never repeated.
    query = query.unflatten(2, (kv_head_count, -1)).transpose(1, 2).flatten(2, 3)
    if options.is_plain_softmax:
        output = scaled_dot_product_attention(query, key, value, attn_mask=bias, scale=options.scale)
    else:
        scores = query @ key.transpose(2, 3) * (options.scale / (options.softcap or 1))
        scores = torch.add(bias, scores.tanh(), alpha=options.softcap) if options.softcap else scores + bias
        if options.sinks is not None:
            sinks = options.sinks.view(1, kv_head_count, -1, 1).repeat(len(query), 1, query_count, 1)
            scores = torch.cat([scores, sinks.to(scores.dtype)], dim=3)
        output = scores.softmax(3)[..., : key.shape[2]] @ value
    return output.unflatten(2, (query_count, -1)).transpose(1, 2)


def needs_centered_keys(key: torch.Tensor, options: AttentionOptions) -> bool:
    """Softmax ignores a shift of all keys. Without one, Pythia's scores reach 1e5 and lose three digits."""
    return key.dtype == torch.float32 and options.is_plain_softmax


class _BlockBatch:
    """Consecutive blocks of queries that run in one kernel call."""

    def __init__(self, tree: TokenTree, query_nodes: np.ndarray, keys: KeyBlocks, device: torch.device) -> None:
        """`keys` counts queries from the first of `query_nodes`, which has shape `[blocks, block_size]`."""
        table = copy_to_device(np.stack([*keys, tree.positions[keys.nodes]]), device)
        self._key_nodes, self._intervals = table[0], table[1:, :, None]
        self._query_positions = copy_to_device(tree.positions[query_nodes][:, :, None], device)
        self.biases: dict[int, torch.Tensor] = {}
        """By the number of query heads for each key head."""

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        shape, group_size = self._query_positions.shape, query.shape[1] // key.shape[1]
        if group_size not in self.biases:
            starts, stops, key_positions = self._intervals
            indices = torch.arange(len(query), device=query.device).view(shape)
            visible = (starts <= indices) & (indices < stops)
            if options.window:
                visible &= key_positions > self._query_positions - options.window
            self.biases[group_size] = create_bias(visible, group_size, query.dtype)
        key, value = (
            tensor.index_select(0, self._key_nodes.flatten()).unflatten(0, self._key_nodes.shape).transpose(1, 2)
            for tensor in (key, value)
        )
        if needs_centered_keys(key, options):
            key = key - key.mean(dim=2, keepdim=True)
        output = attend_masked(query.unflatten(0, shape[:2]), key, value, self.biases[group_size], options)
        return output.reshape(*query.shape[:2], -1)


class AttentionPlan:
    """The attention of some nodes of a tree, for the layers that have the same options and device."""

    def __init__(
        self,
        tree: TokenTree,
        query_nodes: np.ndarray,
        options: AttentionOptions,
        query: torch.Tensor,
        min_chain_length: float,
    ) -> None:
        """`query` gives the device, dtype and head size."""
        self._device, use_flash = query.device, cuda.supports_flash_attention(query)
        chains = _find_chains(tree, query_nodes, min_chain_length) if options.is_plain_softmax else []
        paths = [tree.get_ancestors(query_nodes[chain[-1]]) for chain in chains]
        # Without FlashAttention's causal offset and window, a chain's prefix runs as zero queries that are discarded.
        selected = [
            (chain, path)
            for chain, path in zip(chains, paths, strict=True)
            if use_flash or len(path) <= min(2 * len(chain), options.window or len(path))
        ]
        self._flash = cuda.FlashAttention(selected, self._device) if use_flash and selected else None
        self._chains = [] if use_flash else [(rows, copy_to_device(path, self._device)) for rows, path in selected]

        is_masked = np.ones(len(query_nodes), dtype=bool)
        for chain, _ in selected:
            is_masked[chain.start : chain.stop] = False
        masked_rows = np.flatnonzero(is_masked)
        self._masked_rows = None if is_masked.all() else copy_to_device(masked_rows, self._device)
        self._mask_size = 0
        self._batches = list(self._plan_batches(tree, query_nodes, masked_rows, options.window))

    def _plan_batches(
        self, tree: TokenTree, query_nodes: np.ndarray, rows: np.ndarray, window: int
    ) -> Iterator[tuple[torch.Tensor, int, _BlockBatch]]:
        """Each batch with its padded rows of the query tensor, and the number of them that are not padding."""
        if not len(rows):
            return
        on_cpu, nodes = self._device.type == "cpu", query_nodes[rows]
        block_size = int(np.clip(2 ** np.floor(np.log2(tree.positions[nodes].mean() + 1)), 32 if on_cpu else 64, 256))
        block_size = min(block_size, len(rows))
        keys = assign_keys(tree, nodes, block_size, window)
        # The last block is padded with repeats of the last query, which sees the same keys.
        padded_rows = np.pad(rows, (0, -len(rows) % block_size), mode="edge").reshape(-1, block_size)
        keys.stops[keys.stops == len(rows)] = padded_rows.size
        key_counts = (keys.stops > 0).sum(axis=1)
        for start, stop in _split_blocks(key_counts, _CPU_KEYS_PER_BATCH if on_cpu else _GPU_KEYS_PER_BATCH):
            key_count, offset = int(key_counts[start:stop].max()), start * block_size
            key_nodes, starts, stops = (part[start:stop, : key_count if on_cpu else _align(key_count)] for part in keys)
            batch_keys, batch_rows = KeyBlocks(key_nodes, starts - offset, stops - offset), padded_rows[start:stop]
            self._mask_size += key_nodes.size * block_size
            yield (
                copy_to_device(batch_rows.ravel(), self._device),
                min(batch_rows.size, len(rows) - offset),
                _BlockBatch(tree, query_nodes[batch_rows], batch_keys, self._device),
            )

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        """`query` has a row for each query node; `key` and `value` have one for each node of the tree."""
        outputs = []
        for rows, row_count, batch in self._batches:
            outputs.append(batch.attend(query.index_select(0, rows), key, value, options)[:row_count])
            if self._mask_size > _MAX_CACHED_MASK_SIZE:
                batch.biases.clear()
        if self._masked_rows is None:
            return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        if self._flash and not outputs:
            return self._flash.attend(query, key, value, options.window, options.scale)
        output = query.new_empty((*query.shape[:2], value.shape[2]))
        if outputs:
            output.index_copy_(0, self._masked_rows, torch.cat(outputs))
        if self._flash:
            rows = self._flash.query_rows
            chain_output = self._flash.attend(query.index_select(0, rows), key, value, options.window, options.scale)
            output.index_copy_(0, rows, chain_output)
        for chain, path in self._chains:
            chain_key, chain_value = key.index_select(0, path), value.index_select(0, path)
            chain_rows = slice(chain.start, chain.stop)
            output[chain_rows] = _attend_causal(query[chain_rows], chain_key, chain_value, options)
        return output


def _find_chains(tree: TokenTree, query_nodes: np.ndarray, min_length: float) -> list[range]:
    """The runs of at least `min_length` queries in which each is a child of the one before, as query indices."""
    is_child = (np.diff(query_nodes) == 1) & (np.diff(tree.positions[query_nodes]) == 1)
    bounds = np.flatnonzero(np.concatenate([[True], ~is_child, [True]])).tolist()
    return [range(start, stop) for start, stop in pairwise(bounds) if stop - start >= min_length]


def _split_blocks(key_counts: np.ndarray, max_key_count: int) -> Iterator[tuple[int, int]]:
    """Ranges of blocks whose keys, padded to the longest, number at most `max_key_count`."""
    start = longest = 0
    for index, count in enumerate(key_counts.tolist()):
        longest = max(longest, count)
        if index > start and longest * (index - start + 1) > max_key_count:
            yield start, index
            start, longest = index, count
    yield start, len(key_counts)


def _attend_causal(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
) -> torch.Tensor:
    """Attention of the last `len(query)` tokens of one sequence."""
    prefix_length, group_size = len(key) - len(query), query.shape[1] // key.shape[1]
    if prefix_length:
        query = pad(query, (0, 0, 0, 0, prefix_length, 0))
    if needs_centered_keys(key, options):
        key = key - key.mean(dim=0)
    # Not every kernel has `enable_gqa`, and the fallback's memory is quadratic.
    key, value = (tensor.transpose(0, 1).repeat_interleave(group_size, dim=0)[None] for tensor in (key, value))
    query = query.transpose(0, 1)[None]
    output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=options.scale)
    return output[0, :, prefix_length:].transpose(0, 1)


def check_flash_attention(device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless FlashAttention aligns a chain with the end of its path and applies a window as the mask does."""
    key = torch.randn(24, 2, 16, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    query, value = key[:8].repeat(1, 2, 1), key.flip(0)
    if not cuda.supports_flash_attention(query):
        return
    distances = torch.arange(16, 24, device=device)[None, :, None] - torch.arange(24, device=device)
    for window in 0, 4:
        bias = create_bias((distances >= 0) & (distances < (window or 24)), 2, dtype)
        options = AttentionOptions(window, 0.25, 0.0, None)
        expected = attend_masked(query[None], key.transpose(0, 1)[None], value.transpose(0, 1)[None], bias, options)
        actual = cuda.FlashAttention([(range(8), np.arange(24))], device).attend(query, key, value, window, 0.25)
        torch.testing.assert_close(actual, expected.reshape(actual.shape), rtol=0.05, atol=0.05)
