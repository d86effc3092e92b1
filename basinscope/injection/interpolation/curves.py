"""Curves from one stored activation to another. A curve maps α in [0, 1] to a state."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_OPPOSITE_ANGLE_TOLERANCE = 1e-6
_LENGTH_SEGMENTS = 256


@dataclass
class Polyline:
    """Straight segments through `vertices`, parametrized by arc length. Two vertices give (1 − α)A + αB."""

    vertices: np.ndarray
    store_rows: np.ndarray
    """The store's row of each vertex."""

    @cached_property
    def _arc_lengths(self) -> np.ndarray:
        return _compute_arc_lengths(self.vertices)

    @property
    def length(self) -> float:
        return float(self._arc_lengths[-1])

    def interpolate_state(self, alpha: float) -> np.ndarray:
        position = np.interp(alpha * self.length, self._arc_lengths, np.arange(len(self.vertices)))
        index = min(int(position), len(self.vertices) - 2)
        return (index + 1 - position) * self.vertices[index] + (position - index) * self.vertices[index + 1]


class SphericalArc:
    """The direction rotates about the origin at a constant rate, and the norm changes linearly."""

    def __init__(self, line: Curve) -> None:
        self.vertices: np.ndarray = line.vertices
        self.store_rows: np.ndarray = line.store_rows
        self._norms = np.linalg.norm(line.vertices.astype(np.float64), axis=1)
        self._units = line.vertices / np.maximum(self._norms, 1e-300)[:, None]
        self._angle = 2 * np.arctan2(np.linalg.norm(np.subtract(*self._units)), np.linalg.norm(np.add(*self._units)))

    @property
    def is_defined(self) -> bool:
        """False if an endpoint is zero, or if the two point in opposite directions."""
        return bool(self._norms.all() and np.pi - self._angle > _OPPOSITE_ANGLE_TOLERANCE)

    @property
    def length(self) -> float:
        states = np.array(list(map(self.interpolate_state, np.linspace(0, 1, _LENGTH_SEGMENTS + 1))))
        return float(_compute_arc_lengths(states)[-1])

    def interpolate_state(self, alpha: float) -> np.ndarray:
        weights, half_turns = np.array([1 - alpha, alpha]), self._angle / np.pi
        # This equals sin(weights × angle) ÷ sin(angle), and is also defined at angle 0.
        unit_weights = weights * np.sinc(weights * half_turns) / np.sinc(half_turns)
        return (weights @ self._norms) * (unit_weights @ self._units)


type Curve = Polyline | SphericalArc


def _compute_arc_lengths(vertices: np.ndarray) -> np.ndarray:
    return np.r_[0, np.linalg.norm(np.diff(vertices.astype(np.float64), axis=0), axis=1).cumsum()]
