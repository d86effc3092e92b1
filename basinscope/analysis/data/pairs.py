"""The default pairs of prompts for methods that take pairs: across groups, and within groups as a control."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from basinscope.analysis.algorithms.points import compute_distances_to, compute_mean
from basinscope.analysis.data.current_basins import Groups
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.full_dataset import group_indices_by_label
from basinscope.core.errors import InputError, format_choices, require_at_least


def sample_contrasting_pairs(dataset: Dataset, groups: Groups, group_count: int) -> tuple[list[list[str]], list[str]]:
    """Return id pairs among the `group_count` largest groups, and each pair's kind: `across` or `within`.

    A pair across groups joins their most central prompts. A pair within a group joins the most central prompt to the
    member at the median distance from it, since the ratio to a nearest neighbor is always 1.
    """
    members_by_label = group_indices_by_label(groups.labels[dataset.point_indices])
    largest_groups = sorted(members_by_label.values(), key=len, reverse=True)[:group_count]
    centers = [
        members[compute_distances_to(points := dataset.vectors[members], compute_mean(points)).argmin()]
        for members in largest_groups
    ]
    pairs = [dataset.ids[[a, b]].tolist() for a, b in combinations(centers, 2)]
    kinds = ["across"] * len(pairs)
    for center, members in zip(centers, largest_groups, strict=True):
        if len(others := members[members != center]):
            order = dataset.distances.compute_pair_distances(others, [center] * len(others)).argsort(kind="stable")
            pairs.append(dataset.ids[[center, others[order[len(order) // 2]]]].tolist())
            kinds.append("within")
    if not pairs:
        raise InputError(
            f"Layer {dataset.layer} has no {groups.kind} to take pairs from. Pass --pair A B, or a larger --eps."
        )
    return pairs, kinds


def select_two_groups(dataset: Dataset, groups: Groups, between: Sequence[object] | None) -> dict[str, np.ndarray]:
    """Map the two group names in `between`, or else the two largest groups, to their distinct members' indices."""
    labels, names, kind = groups.labels[dataset.point_indices], list(map(str, groups.names)), groups.kind
    if len(names) < 2:
        raise InputError(
            f"Layer {dataset.layer} has {'only one' if names else 'no'} {kind}, and this needs two. "
            "Name your own with --by COLUMN."
        )
    if between is None:
        sizes = np.bincount(groups.labels[groups.labels >= 0])
        between = [names[label] for label in np.argsort(-sizes, kind="stable")[:2]]
    selected = list(map(str, between))
    if len(set(selected) & set(names)) != 2 or len(selected) != 2:
        raise InputError(f"--between takes two different {kind}s. There are {format_choices(names)}.")
    if missing := [name for name in selected if names.index(name) not in labels]:
        raise InputError(
            f"Group {missing[0]!r} has no member in the sample of this large store. Narrow it with --where."
        )
    members, first_copy = (
        {name: np.flatnonzero(labels == names.index(name)) for name in selected},
        dataset.distances.first_copy,
    )
    return {name: rows[np.unique(first_copy[rows], return_index=True)[1]] for name, rows in members.items()}


def sample_pairs(groups: dict[str, np.ndarray], count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `count` index pairs across two groups, and as many within them. Pairs of one kind are disjoint."""
    require_at_least("--count", count, 1)
    across = list(zip(*map(rng.permutation, groups.values()), strict=False))[:count]
    shuffled = [rng.permutation(members)[: count + count % 2] for members in groups.values()]
    within = [pair for members in shuffled for pair in zip(members[::2], members[1::2], strict=False)]
    return np.array(across), np.array(within, dtype=int).reshape(-1, 2)
