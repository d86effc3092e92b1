"""`--path`: builds the linear, spherical or geodesic path of each pair of prompts."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.graph import build_graph, find_shortest_path, require_neighbors
from basinscope.core.errors import InputError, format_choices, require_at_least
from basinscope.injection.interpolation.curves import Curve, Polyline, SphericalArc
from basinscope.injection.interpolation.paths import InterpolationPath, build_paths
from basinscope.injection.session import InjectionSession
from basinscope.prompts.selection import find_rows_by_id
from basinscope.store.schema.manifest import ActivationKey

PathKind = Literal["linear", "slerp", "geodesic"]


@dataclass(frozen=True)
class PathSpec:
    """The validated `--path` and `--k`."""

    kind: PathKind
    k: int

    def __post_init__(self) -> None:
        if self.kind not in get_args(PathKind):
            raise InputError(f"Unknown --path {self.kind!r}. Use {', '.join(get_args(PathKind))}.")
        require_at_least("--k", self.k, 1)

    @property
    def is_linear(self) -> bool:
        return self.kind == "linear"

    @property
    def parameters(self) -> dict[str, Any]:
        """Only those that affect the result, and none for the default path."""
        return {} if self.is_linear else {"path": self.kind} | ({"k": self.k} if self.kind == "geodesic" else {})

    def build_paths(
        self, session: InjectionSession, key: ActivationKey, pair_rows: np.ndarray, load_nodes: Callable[[], Dataset]
    ) -> dict[int, InterpolationPath]:
        """Map the index of each pair that has a path to that path. `load_nodes` gives the points of the graph."""
        paths = build_paths(session, key, pair_rows)
        curves: dict[int, Curve] = {index: path.curve for index, path in enumerate(paths)}
        if self.kind == "slerp":
            curves = {index: arc for index, line in curves.items() if (arc := SphericalArc(line)).is_defined}
        elif self.kind == "geodesic":
            curves = self._find_geodesics(load_nodes(), session.store.prompts["id"].to_numpy()[pair_rows.ravel()])
        return {index: replace(paths[index], curve=curve) for index, curve in curves.items()}

    def _find_geodesics(self, dataset: Dataset, endpoint_ids: np.ndarray) -> dict[int, Curve]:
        dataset = dataset.include_ids(endpoint_ids.tolist())
        require_neighbors(dataset, self.k)
        graph, curves = build_graph(dataset.distances, self.k), dict[int, Curve]()
        pairs = np.reshape(find_rows_by_id(dataset.prompts, endpoint_ids.tolist()), (-1, 2))
        for index, (a, b) in enumerate(pairs.tolist()):
            if points := [a, b] if a == b else find_shortest_path(graph, a, b):
                curves[index] = Polyline(np.asarray(dataset.vectors[points]), dataset.rows[points])
        return curves

    def describe_missing_paths(self, path_indices: Collection[int], id_pairs: Sequence[Sequence[str]]) -> list[str]:
        """Return a note if some of `id_pairs` are not in `path_indices`."""
        if not (missing := [f"{a} to {b}" for index, (a, b) in enumerate(id_pairs) if index not in path_indices]):
            return []
        subject = f"There is no path from {format_choices(missing, 3)}"
        if self.kind == "slerp":
            return [f"{subject}: a state is zero, or the two are opposite. Use --path linear."]
        return [f"{subject} in the graph of {self.k} neighbors. A larger --k may connect the two prompts."]


def list_statuses(path_indices: Collection[int], pair_count: int) -> list[str]:
    return ["measured" if index in path_indices else "no path" for index in range(pair_count)]
