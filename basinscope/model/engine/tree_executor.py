"""Runs a batch of requests as one token tree, then decodes from the tree's keys and values."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from basinscope.core.hook_point import QUERIES, HookPoint
from basinscope.core.layers import EMBED
from basinscope.model.adapter import BlockArguments, EarlyExit, ModelAdapter
from basinscope.model.engine.attention import AttentionPlan, select_kernels
from basinscope.model.engine.attention_backend import AttentionOptions, use_attention
from basinscope.model.engine.compilation import CompiledBlocks
from basinscope.model.engine.decoder import Decoder, append_token
from basinscope.model.engine.fast_paths import FastPath, FastPaths
from basinscope.model.engine.kv_cache import KVCache, get_block_size
from basinscope.model.engine.recorder import ActivationRecorder, check_logits, read_logits
from basinscope.model.engine.sampling import TokenSelector
from basinscope.model.engine.scoring import TokenScorer
from basinscope.model.engine.token_tree import TokenTree
from basinscope.model.prefixes import get_pass_tokens, sort_by_prefix
from basinscope.model.requests import Request, Response
from basinscope.model.transfer import copy_to_device

_MAX_CACHE_SLOTS = 24_576
_MAX_LOGIT_ROWS = 8_192
_MIN_CHAIN_LENGTH = 128
# Without FlashAttention each chain is a kernel launch of its own, which costs more on a GPU.
_MIN_UNBATCHED_GPU_CHAIN_LENGTH = 512


class TreeExecutor:
    name = "tree"

    def __init__(self, adapter: ModelAdapter, fast_paths: FastPaths) -> None:
        self._adapter, self._fast_paths = adapter, fast_paths
        self.pass_tokens = get_pass_tokens(adapter.device.type)
        has_low_launch_overhead = adapter.device.type == "cpu" or adapter.uses_cuda_fast_paths
        self.min_chain_length = _MIN_CHAIN_LENGTH if has_low_launch_overhead else _MIN_UNBATCHED_GPU_CHAIN_LENGTH
        self.decoder = Decoder(adapter, fast_paths)
        self.compiled_blocks: CompiledBlocks | None = None

    def split_batches(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """Indices of requests, in batches of about equal work that each fit in one forward pass."""
        leaders = _find_fork_leaders(requests)
        order, shared_lengths = sort_by_prefix(leader.tokens for leader in leaders)
        costs = [
            _count_new_tokens(requests[i], shared)
            if requests[i] is leaders[i]
            else _count_step_tokens(requests[i], requests[i - 1])
            for i, shared in zip(order, shared_lengths.tolist(), strict=True)
        ]
        target = sum(costs) / math.ceil(sum(costs) / self.pass_tokens) if costs else 0
        batch: list[int] = []
        token_count, cache_size = 0, _CacheSize(self._adapter.device)
        for index, shared, cost in zip(order.tolist(), shared_lengths.tolist(), costs, strict=True):
            request = requests[index]
            # Each pass computes a shared prefix again, so a long prefix justifies a longer pass.
            is_full = token_count + cost / 2 > max(target, 3 * shared) or len(batch) == _MAX_LOGIT_ROWS
            if cache_size.add(request, cost) > _MAX_CACHE_SLOTS or is_full:
                if batch:
                    yield batch
                batch, token_count, cache_size = [], 0, _CacheSize(self._adapter.device)
                cache_size.add(request, cost)
            batch.append(index)
            token_count += cost
        if batch:
            yield batch

    def uses_compiled_blocks(self, requests: Sequence[Request]) -> bool:
        is_enabled = self.compiled_blocks is not None and FastPath.COMPILED_BLOCKS in self._fast_paths
        return is_enabled and all(request.is_read_only and request.component == "block" for request in requests)

    def run(self, requests: Sequence[Request]) -> list[Response]:
        adapter = self._adapter
        min_chain_length = self.min_chain_length if FastPath.CAUSAL_KERNEL in self._fast_paths else math.inf
        prefill = _Prefill(adapter, requests, min_chain_length)
        with select_kernels():
            responses = prefill.run(self.compiled_blocks if self.uses_compiled_blocks(requests) else None)
            if prefill.cache:
                self.decoder.decode(prefill.cache, [responses[index] for index in prefill.decoding_indices])
        return responses


def _find_fork_leaders(requests: Sequence[Request]) -> list[Request]:
    """For each request, the first of the consecutive ones that extend one prompt under the same edits.

    Those are the steps of an answer. They share a fork, which is computed once if they are in one batch.
    """
    leaders = list(requests)
    for index, request in enumerate(requests[1:], 1):
        leader = leaders[index - 1]
        is_same_fork = request.edits and request.edits is leader.edits and not request.max_new_tokens
        if (
            is_same_fork
            and all(edit.position >= 0 and not edit.newest for edit in request.edits)
            and list(request.tokens[: len(leader.tokens)]) == list(leader.tokens)
        ):
            leaders[index] = leader
    return leaders


def _count_step_tokens(request: Request, previous: Request) -> int:
    """The nodes that `request` adds to the fork of the `previous` one."""
    shared_length = sort_by_prefix([previous.tokens, request.tokens])[1][1]
    return max(1, len(request.tokens) - int(shared_length))


def _count_new_tokens(request: Request, shared_length: int) -> int:
    """An upper bound on the nodes that `request` adds to a tree that has its first `shared_length` tokens."""
    length = len(request.tokens)
    forked = length - min((edit.position % length for edit in request.edits), default=length)
    return max(1, length - shared_length + forked)


class _CacheSize:
    """Estimates the slots of the `KVCache` of a growing batch, whose blocks are padded to the largest."""

    def __init__(self, device: torch.device) -> None:
        self._block_size = get_block_size(device)
        self._request_count = self._block_keys = self._max_block_keys = self._max_steps = 0

    def add(self, request: Request, new_token_count: int) -> int:
        self._block_keys += new_token_count  # a later request that decodes may share these nodes
        if request.max_new_tokens > 1:
            if self._request_count % self._block_size == 0:
                self._block_keys = len(request.tokens)
            self._max_block_keys = max(self._max_block_keys, self._block_keys)
            self._max_steps = max(self._max_steps, request.max_new_tokens)
            self._request_count += 1
        step_slots = min(self._block_size, self._request_count) * self._max_steps
        return math.ceil(self._request_count / self._block_size) * (self._max_block_keys + step_slots)


class _BlockNodes:
    """The nodes that a range of blocks computes."""

    def __init__(self, tree: TokenTree, block: int, device: torch.device) -> None:
        self.nodes, gather_indices = tree.select_nodes(block)
        self.is_whole_tree = len(self.nodes) == tree.size
        self.node_indices, self._gather_indices = (copy_to_device(a, device) for a in (self.nodes, gather_indices))
        self.attention_plans: dict[object, AttentionPlan] = {}

    def expand(self, values: torch.Tensor) -> torch.Tensor:
        """From a row for each computed node to a row for each node of the tree."""
        return values if self.is_whole_tree else values.index_select(0, self._gather_indices.to(values.device))


class _Prefill:
    """One forward pass over a token tree. It waits for the device only if a request needs the logits."""

    def __init__(self, adapter: ModelAdapter, requests: Sequence[Request], min_chain_length: float) -> None:
        self._adapter, self._requests, self._min_chain_length = adapter, requests, min_chain_length
        device, block_count = adapter.device, len(adapter.blocks)
        self._tree = tree = TokenTree(requests, block_count, skip_nodes=not adapter.shares_kv_between_blocks)
        self._recorder = ActivationRecorder(requests, tree.request_paths, block_count, device)
        self._last_nodes = last_nodes = np.array([path[-1] for path in tree.request_paths], dtype=np.int64)
        self._logit_indices = [index for index, request in enumerate(requests) if request.needs_head]
        self._logit_nodes = copy_to_device(last_nodes[self._logit_indices], device)
        self.decoding_indices = [i for i in np.argsort(last_nodes).tolist() if requests[i].max_new_tokens > 1]
        decoding_requests = [requests[index] for index in self.decoding_indices]
        self.cache = (
            KVCache(tree, decoding_requests, last_nodes[self.decoding_indices], device) if decoding_requests else None
        )
        self._change_points, self._max_length = tree.list_change_points(), tree.positions.max() + 1
        self._attention_call_count = 0

    def run(self, compiled_blocks: CompiledBlocks | None) -> list[Response]:
        adapter, tree, recorder = self._adapter, self._tree, self._recorder
        scorer = TokenScorer(adapter, self._requests, tree.request_paths)
        # After the last block that runs, only the tokens that are read matter.
        read_nodes = np.concatenate([recorder.read_rows, scorer.rows, self._last_nodes[self._logit_indices]])
        read_rows = np.unique(tree.select_nodes(max(0, recorder.depth - 1))[1][read_nodes])
        logits = None
        with scorer.record_pass(), ExitStack() as stack:
            stack.enter_context(use_attention(self._attend))
            stack.enter_context(adapter.register_block_hooks(self._before_block, self._after_block, self._before_head))
            stack.enter_context(adapter.register_component_hooks(recorder.hook_points, self._hook_component))
            stack.enter_context(adapter.restrict_mlp_rows(recorder.depth, copy_to_device(read_rows, adapter.device)))
            if compiled_blocks:  # not the last block, whose MLP has hooks
                stack.enter_context(compiled_blocks.activate(recorder.depth - 1))
            logits = adapter.forward_packed(*copy_to_device(np.stack([tree.token_ids, tree.positions]), adapter.device))
        if self._attention_call_count < recorder.depth:
            raise TypeError("some of its blocks do not use transformers' attention interface")
        responses = recorder.create_responses()
        scorer.attach_scores(responses)
        if logits is not None:
            self._read_head([responses[index] for index in self._logit_indices], logits)
        return responses

    def _read_head(self, responses: list[Response], logits: torch.Tensor) -> None:
        requests = [self._requests[index] for index in self._logit_indices]
        check_logits(logits, self._adapter.network.dtype)
        read_logits(requests, responses, logits, self._final_states)
        if any(request.max_new_tokens for request in requests):
            token_ids = TokenSelector(self._adapter, [r.sampling for r in requests], 1).select(logits).tolist()
            for request, response, token_id in zip(requests, responses, token_ids, strict=True):
                if request.max_new_tokens:
                    append_token(self._adapter, response, token_id)

    def _before_block(self, block: int, arguments: BlockArguments) -> BlockArguments:
        args, kwargs = arguments
        if block == 0:
            args = (self._recorder.hook(HookPoint(EMBED), args[0]), *args[1:])
        if block in self._change_points:
            self._block_nodes = _BlockNodes(self._tree, block, self._adapter.device)
        if self._block_nodes.is_whole_tree:
            return args, kwargs
        return _select_tokens((args, kwargs), self._block_nodes.node_indices, self._tree.size)

    def _after_block(self, block: int, hidden: torch.Tensor) -> torch.Tensor:
        return self._recorder.hook(HookPoint(block), self._block_nodes.expand(hidden[0])[None])

    def _hook_component(self, hook_point: HookPoint, hidden: torch.Tensor) -> torch.Tensor:
        edited = self._recorder.hook(hook_point, self._block_nodes.expand(hidden[0]))
        if self._block_nodes.is_whole_tree:
            return edited[None]
        return edited[self._block_nodes.node_indices.to(hidden.device)][None]

    def _before_head(self, hidden: torch.Tensor) -> torch.Tensor:
        self._recorder.read_head_inputs(hidden)
        if not self._logit_indices:
            raise EarlyExit
        self._final_states = hidden[0, self._logit_nodes.to(hidden.device)]
        return self._final_states[None]

    def _attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        block_nodes = self._block_nodes
        self._attention_call_count += 1
        if QUERIES in self._recorder.editor.edits:
            query = self._hook_component(QUERIES, query.flatten(1)[None]).reshape(query.shape)
        key, value = block_nodes.expand(key), block_nodes.expand(value)
        if self.cache:
            self.cache.add_layer(key, value, options)
        if options.window >= self._max_length:  # it hides no key, so these layers share the full layers' plan
            options = options._replace(window=0)
        plan_key = options.window, options.is_plain_softmax, query.device, query.shape[2]
        if plan_key not in block_nodes.attention_plans:
            plan = AttentionPlan(self._tree, block_nodes.nodes, options, query, self._min_chain_length)
            block_nodes.attention_plans[plan_key] = plan
        return block_nodes.attention_plans[plan_key].attend(query, key, value, options)


def _select_tokens(value: Any, nodes: torch.Tensor, node_count: int) -> Any:
    """A block's arguments, with each per-token tensor (states, positions, rotations) restricted to `nodes`."""
    if isinstance(value, torch.Tensor) and value.shape[:2] == (1, node_count):
        return value.index_select(1, nodes.to(value.device))
    if isinstance(value, tuple):
        return tuple(_select_tokens(item, nodes, node_count) for item in value)
    if isinstance(value, dict):
        return {name: _select_tokens(item, nodes, node_count) for name, item in value.items()}
    return value
