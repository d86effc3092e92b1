"""The data of each layer in the map: coordinates, basins, scores, neighbors and trajectories."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.communities.keywords import extract_keywords
from basinscope.analysis.algorithms.projection import compute_main_components, create_projector
from basinscope.analysis.data.current_basins import Groups, resolve_optional_groups
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.pipeline import load_dataset
from basinscope.analysis.data.selection import Selection
from basinscope.analysis.data.transforms import transform_dataset
from basinscope.analysis.project import analyze_project
from basinscope.core.result import Result
from basinscope.report.explorer.encoding import encode_array
from basinscope.report.explorer.lens import find_group_lens, find_point_lens
from basinscope.report.explorer.neighbors import extend_cluster_layout, find_page_neighbors
from basinscope.report.explorer.points import PagePoints
from basinscope.report.explorer.scores import encode_fit_scores
from basinscope.report.saved_results import find_label_results, get_activation_key, has_parameters
from basinscope.store.fits import Fit
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey

_MAX_TRAJECTORIES = 300


@dataclass
class LayerEncoder:
    store: StoreReader
    points: PagePoints
    results: Sequence[Result]
    """Those that the page may show."""
    clusters: Sequence[Result]
    """The results of the embedded cluster columns. The first for a layer gives its t-SNE layout."""
    basin_spaces: Mapping[ActivationKey, str]
    """For each array that is colored by its current basins, their space."""
    fits: Sequence[Fit]
    space: str | None
    seed: int

    def encode_layer(self, key: ActivationKey) -> dict[str, Any]:
        dataset = load_dataset(self.store, Selection(key.layer, key.tokens, seed=self.seed, site=key.site))
        project = create_projector(dataset.vectors, compute_main_components(dataset.distances.points, 2))
        layouts = {"pca": dataset.full_dataset.map_points(project)}
        if self.space == "umap" or any(
            has_parameters(result, key, where=[], sae=None, space="umap", seed=self.seed) for result in self.results
        ):
            options: dict[str, Any] = {"layer": key.layer, "tokens": key.tokens, "site": key.site, "seed": self.seed}
            layouts["umap"] = analyze_project(self.store, space="umap", **options).rows[["x", "y"]].to_numpy()
        neighbor_dataset, tsne_count = dataset, None
        if clusters := next((result for result in self.clusters if get_activation_key(result) == key), None):
            if not clusters.parameters.get("sae"):
                neighbor_dataset = transform_dataset(clusters.parameters["space"], dataset, self.seed)
            layouts["tsne"], tsne_count = extend_cluster_layout(neighbor_dataset, clusters)
        neighbors, is_exact = find_page_neighbors(neighbor_dataset, self.points.indices)
        basin_dataset = transform_dataset(self.basin_spaces.get(key), dataset, self.seed)
        basins = resolve_optional_groups(basin_dataset) if key in self.basin_spaces else None
        return {
            "name": str(key.layer),
            "tokens": key.tokens,
            "site": key.site,
            "layouts": {name: self._encode_values(dataset, layout) for name, layout in layouts.items()},
            "tsneCount": tsne_count,
            "basins": basins and self._encode_basins(basin_dataset, basins, layouts["pca"]),
            "outlierCount": len(dataset.outlier_indices),
            "scores": encode_fit_scores(self.points, self.fits, key, dataset.is_inlier[self.points.indices]),
            "neighbors": {"indices": encode_array(neighbors), "space": neighbor_dataset.space, "isExact": is_exact},
            "lens": find_point_lens(self._own_results, key, self.points.ids),
            "trajectories": self._encode_trajectories(dataset, project) if key.site == "resid" else [],
        }

    @property
    def _own_results(self) -> list[Result]:
        return [result for result in self.results if result.source is self.store]

    def _encode_values(self, dataset: Dataset, values: np.ndarray) -> dict[str, str]:
        """Encode one value or row for each point of the full dataset, by column and with NaN for outliers."""
        return encode_array(np.where(dataset.is_inlier, values.T, np.nan)[..., self.points.indices])

    def _encode_basins(self, dataset: Dataset, basins: Groups, coordinates: np.ndarray) -> dict[str, Any]:
        keywords: list[list[str]] = []
        if len(basins.names) > 1:
            labels, fitted = basins.labels[dataset.point_indices], pd.DataFrame(coordinates[dataset.point_indices])
            distances = np.linalg.norm(fitted - fitted.groupby(labels).transform("mean"), axis=1)
            texts = self.points.read_texts(dataset.activation_key.tokens, dataset.rows, dataset.ids)
            keywords = extract_keywords(texts, labels, distances, len(basins.names))
        return {
            "labels": encode_array(basins.labels[self.points.indices]),
            "count": len(basins.names),
            "description": basins.summary["basins_used"],
            "space": dataset.space,
            "keywords": [[str(label), words] for label, words in enumerate(keywords)],
            "lens": self._find_basin_lens(basins),
        }

    def _find_basin_lens(self, basins: Groups) -> dict[str, Any] | None:
        """Return the lens of a column that holds these basins' labels."""
        columns = find_label_results(self.store, [basins.basins] if basins.basins else [])
        return next(filter(None, (find_group_lens(self._own_results, column) for column in columns)), None)

    def _encode_trajectories(self, dataset: Dataset, project: Callable[[Any], np.ndarray]) -> list[dict[str, Any]]:
        """Project the first store's trajectories by PCA. A cached UMAP layout cannot transform new points."""
        for store in self.store, *(result.source for result in self.results):
            if store.manifest.generated and dataset.layer in store.manifest.generated.layers:
                points = self.points.ids.get_indexer(store.prompts["id"])
                rows = np.flatnonzero(points >= 0)[:_MAX_TRAJECTORIES]
                trajectories, texts = store.read_trajectories(dataset.layer, rows), store.read_continuations(rows)
                return [
                    {"point": int(point), "coordinates": encode_array(project(path).T), "text": text}
                    for point, path, text in zip(points[rows], trajectories, texts, strict=True)
                ]
        return []
