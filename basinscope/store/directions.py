"""A direction: one vector per layer, saved in a store, read from a file or given as an array."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from basinscope.core.errors import InputError
from basinscope.core.hook_point import SITE_COMPONENTS, Component
from basinscope.core.layers import (
    Layer,
    Site,
    format_layers,
    get_layer_depth,
)
from basinscope.prompts.selection import select_rows
from basinscope.store.catalog.items import compute_direction_fingerprint
from basinscope.store.direction_files import assign_vectors_to_layers
from basinscope.store.fits import Fit, FitSettings, is_fit_file, load_fit_file, read_fit
from basinscope.store.outliers import compute_norms, flag_outliers
from basinscope.store.reader import StoreReader


@dataclass
class Direction:
    name: str
    vectors: dict[Layer, np.ndarray]
    """Not normalized. For a direction that was computed from two groups, the difference of their means."""
    groups: dict[str, Any] = field(default_factory=dict)
    """The conditions and the token choice that define it. Empty unless it is of two groups in this store."""
    site: Site = "resid"
    settings: FitSettings = field(default_factory=FitSettings)
    """The vectors that it came from."""

    @classmethod
    def from_fit(cls, fit: Fit, groups: dict[str, Any] | None = None) -> Direction:
        if not fit.vectors:
            raise InputError(
                f"Probe {fit.name!r} has no single vector, so it is not a direction. Use one of two classes."
            )
        return cls(fit.name, fit.vectors, groups or {}, fit.settings.site, fit.settings)

    @property
    def component(self) -> Component:
        """The `component` of an edit that applies the direction at its own site."""
        return SITE_COMPONENTS[self.site]

    def is_compatible(self, site: Site) -> bool:
        """`resid`, `attn` and `mlp` share the residual stream's coordinates, and `heads` has its own."""
        return (self.site == "heads") == (site == "heads")

    def require_site(self, site: Site) -> None:
        if not self.is_compatible(site):
            raise InputError(
                f"Direction {self.name!r} is of --site {self.site}, whose coordinates are not those of {site}. "
                f"Use one from analyze direction --site {site}."
            )

    @property
    def layers(self) -> list[Layer]:
        return sorted(self.vectors, key=get_layer_depth)

    @cached_property
    def fingerprint(self) -> str:
        """Distinguishes it from a later direction of the same name."""
        return compute_direction_fingerprint(self.vectors, self.site)

    def get_unit_vector(self, layer: Layer) -> np.ndarray:
        if layer not in self.vectors:
            raise InputError(
                f"Direction {self.name!r} has no vector at layer {layer}, only at {format_layers(self.vectors)}. "
                "Use one of those, or capture that layer and run analyze direction again."
            )
        if not (norm := np.linalg.norm(self.vectors[layer])):
            raise InputError(f"Direction {self.name!r} is zero at layer {layer}. Use another layer or direction.")
        return (self.vectors[layer] / norm).astype(np.float32)

    def get_group_distance(self, layer: Layer) -> float:
        """The distance between the two groups' means, or NaN for a direction without groups."""
        return float(np.linalg.norm(self.vectors[layer])) if self.groups else np.nan

    def compute_calibration(self, store: StoreReader, layer: Layer) -> list[np.ndarray]:
        """The vectors of the `toward` group and of the `away` group."""
        if not self.groups:
            raise InputError(
                f"This needs the two groups of a direction, and {self.name!r} has none. Use one from analyze direction."
            )
        tokens = self.groups["tokens"]
        key = store.resolve_activation_key(layer, tokens, self.site)
        rows = select_rows(store.prompts.iloc[: store.get_readable_prompts(key)], self.groups["where"])
        sides = [select_rows(store.prompts.iloc[rows], self.groups[side]) for side in ("toward", "away")]
        vector_counts = store.tokens.lengths[rows] if tokens == "all" else 1
        row_indices = np.arange(len(rows)).repeat(vector_counts)
        is_inlier = np.ones(len(row_indices), dtype=bool)
        if not self.groups.get("keep_outliers"):  # the median norm is that of all selected rows, as in the fit
            step = store.manifest.window_rows
            blocks = (store.read_rows(key, rows[start : start + step]) for start in range(0, len(rows), step))
            is_inlier = ~flag_outliers(store, key, rows, np.concatenate(list(map(compute_norms, blocks))))
        vectors = (store.read_rows(key, rows[side])[is_inlier[np.isin(row_indices, side)]] for side in sides)
        return [group_vectors.astype(np.float64) for group_vectors in vectors]


def compute_unit_differences(weights: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Normalize `weights @ vectors`, where each row of `weights` sums to 0. Pure rounding error gives a zero row."""
    differences = weights @ vectors
    norms = np.linalg.norm(differences, axis=1, keepdims=True)
    return differences / np.where(norms > 1e-6 * np.linalg.norm(vectors, axis=1).mean(), norms, np.inf)


DirectionSource = str | os.PathLike[str] | np.ndarray | Direction


def find_direction(store: StoreReader, source: DirectionSource, site: Site | None = "resid") -> Direction:
    """Raises unless the direction has the coordinates of `site`. None accepts a direction of any site."""
    direction = _load_direction(store, source)
    if site is not None:
        direction.require_site(site)
    return direction


def _load_direction(store: StoreReader, source: DirectionSource) -> Direction:
    if isinstance(source, Direction):
        return source
    if not isinstance(source, str | os.PathLike):
        return Direction("array", assign_vectors_to_layers(store, np.asarray(source), None, "The direction"))
    if is_fit_file(store, name := os.fspath(source)):
        return Direction.from_fit(load_fit_file(store, name))
    item = store.catalog.get_direction(name)
    return Direction.from_fit(read_fit(store, item), dict(item.settings.get("groups", {})))
