"""A feature's entry: its examples, and how often it is active in each group."""

from typing import Any

import numpy as np

from basinscope.analysis.data.current_basins import Groups
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.features.contexts import ContextReader
from basinscope.analysis.features.maxima import FeatureBlock, find_prompt_points
from basinscope.analysis.features.separation import count_members, sum_by_group


def build_entries(dataset: Dataset, block: FeatureBlock, groups: Groups | None) -> dict[str, list[Any]]:
    """Return the columns `examples` and, with `groups`, `group_frequencies`, for the features of `block`."""
    reader = ContextReader(dataset)
    columns: dict[str, list[Any]] = {
        "examples": [list(reader.collect_examples(block, column).values()) for column in range(len(block.features))]
    }
    if groups:
        frequencies = np.divide(*count_active_prompts(dataset, block, groups)).tolist()
        columns["group_frequencies"] = [dict(zip(groups.names, values, strict=True)) for values in frequencies]
    return columns


def count_active_prompts(dataset: Dataset, block: FeatureBlock, groups: Groups) -> tuple[np.ndarray, np.ndarray]:
    """Return the `[features, groups]` numbers of prompts on which a feature is active, and the groups' sizes."""
    labels, group_count = groups.labels[find_prompt_points(dataset)], len(groups.names)
    counts = sum_by_group(np.ones(block.maxima.nnz), block.maxima, labels, group_count)
    return counts.toarray().astype(int), count_members(labels, group_count)
