"""The k-nearest-neighbor graph, and shortest paths in it."""

import os
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.pipeline import load_dataset
from basinscope.analysis.data.selection import MAX_POINTS, Selection
from basinscope.analysis.data.sources import DataSource
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import require_at_least
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.outputs import open_output
from basinscope.core.text import escape_invalid_xml
from basinscope.core.types import Space
from basinscope.prompts.selection import RowCondition

if TYPE_CHECKING:
    import networkx as nx
from basinscope.store.codes import SaeChoice


@document_parameters
def neighbour_graph(
    store: DataSource,
    *,
    layer: LayerChoice | None = None,
    k: int = 8,
    seed: int = 0,
    space: Space | None = None,
    sae: SaeChoice = None,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    max_points: int = MAX_POINTS,
    keep_outliers: bool = False,
) -> nx.Graph:
    """Build the k-nearest-neighbor graph of one layer.

    Parameters
    ----------
    store
        A store's path or URL, an open `Store`, or an array of shape `[n, d]` or `[n, layers, d]`.
    k
        The number of neighbors of each prompt. Two prompts share an edge if either is a neighbor of the other.

    Returns
    -------
    networkx.Graph
        Nodes are prompt ids, with the prompts' columns as attributes. An edge's `weight` is its length.

    Examples
    --------
    >>> basinscope.neighbour_graph("run.zarr", layer=8, k=5).number_of_edges()
    """
    selection = Selection(layer, tokens, where, space, sae, seed, max_points, keep_outliers, site=site)
    return build_labeled_graph(load_dataset(store, selection), k)


def build_labeled_graph(dataset: Dataset, k: int) -> nx.Graph:
    import networkx as nx

    require_neighbors(dataset, k)
    graph, (sources, targets, lengths) = nx.empty_graph(dataset.ids), _compute_edges(dataset.distances, k)
    graph.add_weighted_edges_from(zip(dataset.ids[sources], dataset.ids[targets], lengths.tolist(), strict=True))
    nx.set_node_attributes(graph, dataset.prompts.set_index("id").to_dict("index"))
    return graph


def write_graphml(graph: nx.Graph, path: str | os.PathLike[str]) -> None:
    import networkx as nx

    escaped, escape = nx.Graph(), escape_invalid_xml
    escaped.add_nodes_from(
        (escape(node), {escape(name): escape(value) for name, value in columns.items()})
        for node, columns in graph.nodes.items()
    )
    escaped.add_edges_from((escape(a), escape(b), edge) for a, b, edge in graph.edges(data=True))
    with open_output(path) as file:
        nx.write_graphml(escaped, file)


def require_neighbors(dataset: Dataset, k: int) -> None:
    require_at_least("--k", k, 1)
    dataset.require_points(k + 1, f"A graph of {k} neighbors", ", or lower --k")


def _compute_edges(distances: PairwiseDistances, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return sources, targets and lengths: each point to its `k` nearest, and each duplicate to its first copy."""
    (neighbors, lengths), first_copy = distances.find_neighbors(k), distances.first_copy
    points = np.arange(len(distances))
    duplicates = np.flatnonzero((first_copy != points) & (neighbors != first_copy[:, None]).all(axis=1))
    return (
        np.r_[points.repeat(k), duplicates],
        np.r_[neighbors.ravel(), first_copy[duplicates]],
        np.r_[lengths.ravel(), distances.compute_pair_distances(duplicates, first_copy[duplicates])],
    )


def build_graph(distances: PairwiseDistances, k: int) -> csr_array:
    """Return the edges' lengths. An edge may be stored in one direction only."""
    sources, targets, lengths = _compute_edges(distances, k)
    # A sparse matrix does not distinguish an edge of length 0 from a missing edge.
    return csr_array((np.maximum(lengths, 1e-300), (sources, targets)), shape=(len(distances), len(distances)))


def compute_geodesics(distances: PairwiseDistances, k: int, sources: np.ndarray) -> np.ndarray:
    """Return `[sources, points]`, infinite where there is no path."""
    return dijkstra(build_graph(distances, k), directed=False, indices=sources)


def find_shortest_path(graph: csr_array, source: int, target: int) -> list[int] | None:
    """Return the points from `source` to `target`, or None if no path joins them."""
    successors, path = dijkstra(graph, directed=False, indices=target, return_predecessors=True)[1], [source]
    while path[-1] != target:
        if successors[path[-1]] < 0:
            return None
        path.append(int(successors[path[-1]]))
    return path
