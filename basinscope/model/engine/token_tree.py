"""The token tree: the distinct (token, layer) pairs that a batch of requests needs.

A node is one token after one history of tokens and edits. Nodes are numbered depth first, so node `k` is an ancestor
of node `q`, or `q` itself, if and only if `k <= q < subtree_ends[k]`.

An edit forks the tree at its token. Below the edit's depth a forked node equals its base node, the same token on the
unedited path, so no block computes it there.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from basinscope.model.edits import Edit
from basinscope.model.prefixes import sort_by_prefix
from basinscope.model.requests import Request

_TOKEN_BITS = 32


class _Path(NamedTuple):
    keys: np.ndarray
    """For each position, the token id in the low bits and the id of its edits in the high bits."""
    depth: int
    """The number of blocks that must compute this path."""
    base_index: int
    """The index of the path with the same tokens and no edits, or -1 if no block needs one."""


class TokenTree:
    def __init__(self, requests: Sequence[Request], block_count: int, *, skip_nodes: bool = True) -> None:
        """Without `skip_nodes`, every block computes every node."""
        paths, forks = _list_paths(requests, block_count, skip_nodes)
        order, shared_lengths = sort_by_prefix(path.keys for path in paths)
        rank = np.argsort(order)
        lengths = np.array([len(path.keys) for path in paths])[order]
        columns = np.arange(lengths.max())
        in_path = columns < lengths[:, None]
        is_new = in_path & (columns >= shared_lengths[:, None])

        self._path_of_node, self.positions = np.nonzero(is_new)
        self.size = len(self.positions)
        keys = [paths[index].keys[start:] for index, start in zip(order, shared_lengths, strict=True)]
        self.token_ids = np.concatenate(keys) & ((1 << _TOKEN_BITS) - 1)
        # A shared prefix takes its nodes from the latest path that added one at that position.
        self._nodes = np.zeros(is_new.shape, dtype=np.int32)
        self._nodes[is_new] = np.arange(self.size)
        np.maximum.accumulate(self._nodes, axis=0, out=self._nodes)
        self.request_paths = [self._nodes[row, : lengths[row]] for row in rank[: len(requests)]]
        """The nodes of each request's tokens."""

        def reduce_to_nodes(path_values: np.ndarray) -> np.ndarray:
            maxima = np.zeros(self.size, dtype=np.int64)
            np.maximum.at(maxima, self._nodes[in_path], path_values.repeat(lengths))
            return maxima

        self.subtree_ends = reduce_to_nodes((lengths - shared_lengths).cumsum())
        self._stop_block = reduce_to_nodes(np.array([path.depth for path in paths])[order])
        self._start_block = np.zeros(self.size, dtype=np.int64)
        self._base_nodes = np.arange(self.size)
        if forks:
            path_indices, positions, depths = np.array(forks).T
            start_blocks = np.full(is_new.shape, block_count + 1, dtype=np.int16)
            np.minimum.at(start_blocks, (rank[path_indices], positions), depths)
            # A node with no edit at or before it still has the initial value, and starts at block 0.
            self._start_block = np.minimum.accumulate(start_blocks, axis=1)[is_new] % (block_count + 1)
            base_rows = rank[[path.base_index for path in paths]][order]
            self._base_nodes = self._nodes[base_rows[self._path_of_node], self.positions]

    def get_ancestors(self, node: int) -> np.ndarray:
        """The nodes from the root to `node`, inclusive."""
        return self._nodes[self._path_of_node[node], : self.positions[node] + 1]

    def select_nodes(self, block: int) -> tuple[np.ndarray, np.ndarray]:
        """The nodes that `block` computes and, for every node, the index among them of the one with its value."""
        computed = np.flatnonzero((self._start_block <= block) & (block < self._stop_block))
        gather_indices = np.zeros(self.size, dtype=np.int64)
        gather_indices[computed] = np.arange(len(computed))
        return computed, np.where(self._start_block > block, gather_indices[self._base_nodes], gather_indices)

    def list_change_points(self) -> set[int]:
        """The blocks whose nodes may differ from those of the block before."""
        return {0, *np.unique(self._start_block).tolist(), *np.unique(self._stop_block).tolist()}


def _list_paths(
    requests: Sequence[Request], block_count: int, skip_nodes: bool
) -> tuple[list[_Path], list[tuple[int, int, int]]]:
    """A path for each request, then the base paths; and each edit as (path index, position, fork depth)."""
    paths, forks = [], []
    edit_ids: dict[tuple[int, Edit], int] = {}
    base_paths: dict[bytes, _Path] = {}
    for index, request in enumerate(requests):
        token_ids = keys = np.asarray(request.tokens, dtype=np.int64)
        depth, base_index = request.get_required_depth(block_count) if skip_nodes else block_count, -1
        if request.edits:
            ids_by_position = [0] * len(token_ids)
            for edit in request.edits:
                positions = edit.get_positions(len(token_ids))
                for position in positions:
                    ids_by_position[position] = edit_ids.setdefault(
                        (ids_by_position[position], edit), len(edit_ids) + 1
                    )
                if skip_nodes:
                    forks.append((index, positions[0], edit.fork_depth))
            keys = token_ids | np.array(ids_by_position) << _TOKEN_BITS
        if skip_nodes and (fork_depth := max((edit.fork_depth for edit in request.edits), default=0)):
            base = base_paths.get(key := token_ids.tobytes()) or _Path(token_ids, 0, len(requests) + len(base_paths))
            base_paths[key] = base._replace(depth=max(base.depth, min(fork_depth, depth)))
            base_index = base.base_index
        paths.append(_Path(keys, depth, base_index))
    return [*paths, *base_paths.values()], forks
