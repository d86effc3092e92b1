"""The k-nearest-neighbor graph for other tools: as a networkx graph, and as GraphML."""

import os

import networkx as nx

from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.pipeline import load_dataset
from basinscope.analysis.data.selection import MAX_POINTS, Selection
from basinscope.analysis.data.sources import DataSource
from basinscope.analysis.graph import compute_edges, require_neighbors
from basinscope.core.docstrings import document_parameters
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.outputs import open_output
from basinscope.core.text import escape_invalid_xml
from basinscope.core.types import Space
from basinscope.prompts.selection import RowCondition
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
    require_neighbors(dataset, k)
    graph, (sources, targets, lengths) = nx.empty_graph(dataset.ids), compute_edges(dataset.distances, k)
    graph.add_weighted_edges_from(zip(dataset.ids[sources], dataset.ids[targets], lengths.tolist(), strict=True))
    nx.set_node_attributes(graph, dataset.prompts.set_index("id").to_dict("index"))
    return graph


def write_graphml(graph: nx.Graph, path: str | os.PathLike[str]) -> None:
    escaped, escape = nx.Graph(), escape_invalid_xml
    escaped.add_nodes_from(
        (escape(node), {escape(name): escape(value) for name, value in columns.items()})
        for node, columns in graph.nodes.items()
    )
    escaped.add_edges_from((escape(a), escape(b), edge) for a, b, edge in graph.edges(data=True))
    with open_output(path) as file:
        nx.write_graphml(escaped, file)
