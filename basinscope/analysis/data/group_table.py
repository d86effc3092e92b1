"""Descriptive statistics of each group of points: a basin, or a value of a column."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.points import Points, compute_distances_to
from basinscope.analysis.data.full_dataset import FullDataset, group_indices_by_label
from basinscope.prompts.columns import read_labels

_CENTRAL_PROMPT_COUNT = 3
_MAX_LISTED_GROUPS = 8


def describe_groups(
    points: FullDataset, labels: np.ndarray, names: Sequence[object]
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return one row per name, and the centroids. `labels` are indices into `names`."""
    centroids, members_by_label, records = points.compute_means(labels, len(names)), group_indices_by_label(labels), []
    distances = points.map_points(partial(_compute_centroid_distances, centroids), labels)
    for label, name in enumerate(names):
        members = members_by_label[label]
        central = members[distances[members].argsort(kind="stable")[:_CENTRAL_PROMPT_COUNT]]
        record = {"basin": name, "size": len(members), "radius": distances[members].mean()}
        record["nearest_id"] = points.ids[central[0]]
        if "group" in points.prompts:
            counts = read_labels(points.prompts["group"].iloc[members]).value_counts()
            record["groups"] = counts.head(_MAX_LISTED_GROUPS).to_dict()
        if text := points.prompts["text"].iloc[central[0]]:
            record["nearest_text"] = text
        records.append({**record, "central_ids": points.ids[central].tolist()})
    columns = None if records else ["basin", "size", "radius", "nearest_id", "central_ids"]
    return pd.DataFrame(records, columns=columns), centroids


def _compute_centroid_distances(centroids: np.ndarray, block: Points, labels: np.ndarray) -> np.ndarray:
    distances = np.full(len(labels), np.nan)
    for label, members in group_indices_by_label(labels).items():
        distances[members] = compute_distances_to(block[members], centroids[label])
    return distances
