"""Leiden community detection on a neighbor graph: the graph, the choice of a partition, and its controls."""
