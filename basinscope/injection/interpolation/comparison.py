"""Compares the outputs along a spherical or geodesic path with those along the straight line between its ends."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from basinscope.core.progress import track_progress
from basinscope.injection.interpolation.curves import Polyline
from basinscope.injection.interpolation.distributions import (
    compute_distributions,
    compute_total_variations,
    iterate_distributions,
)
from basinscope.injection.interpolation.paths import InterpolationPath, measure_transitions
from basinscope.injection.replay import is_imported
from basinscope.injection.session import InjectionSession
from basinscope.model.requests import Request

_OUTPUT_COLUMNS = [
    prefix + name for name in ("length", "largest_step", "output_distance") for prefix in ("", "linear_")
]
_COLUMNS = ["linear_width", *_OUTPUT_COLUMNS, "matched_largest_step", "route"]
_MAX_REFERENCE_PROMPTS = 200


@dataclass
class PathComparison:
    """One instance serves all layers, since the outputs of the stored prompts do not depend on the layer."""

    session: InjectionSession

    def compare_paths(self, paths: Sequence[InterpolationPath], grid: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the `_COLUMNS` of each path, and the progress of its straight line on `grid`."""
        lines = [
            replace(path, curve=Polyline(path.curve.vertices[[0, -1]], path.curve.store_rows[[0, -1]]))
            for path in paths
        ]
        transitions, line_progress = measure_transitions(self.session, lines, grid)
        ids, records = self.session.store.prompts["id"].to_numpy(), []
        with track_progress("Comparing paths", len(paths), self.session.show_progress) as progress_callback:
            for path, line, line_width in zip(paths, lines, transitions["width"], strict=True):
                references = [self._sample_distributions]
                if rows := self._select_runnable_rows(np.setdiff1d(path.curve.store_rows, self._sample_rows)):
                    references.append(self._compute_stored_distributions(rows))
                record = self._measure_outputs(path, grid, references) | {"linear_width": line_width}
                record |= {f"linear_{key}": x for key, x in self._measure_outputs(line, grid, references).items()}
                # A longer path takes longer steps on the same grid, so it is also measured with the line's step length.
                interval_count = round((len(grid) - 1) * record["length"] / (record["linear_length"] or np.inf))
                matched = record
                if interval_count >= len(grid):
                    matched = self._measure_outputs(path, np.linspace(0, 1, interval_count + 1))
                record["matched_largest_step"] = matched["largest_step"]
                records.append({**record, "route": ids[path.curve.store_rows].tolist()})
                progress_callback(1)
        return pd.DataFrame(records, columns=_COLUMNS).astype(dict.fromkeys(_COLUMNS[:-1], float)), line_progress

    def _measure_outputs(
        self, path: InterpolationPath, grid: np.ndarray, references: Sequence[np.ndarray] = ()
    ) -> dict[str, float]:
        """Return `length` and `largest_step`, and with blocks of `references`, `output_distance`."""
        largest_step, distances, previous = 0.0, [], None
        for batch in iterate_distributions(self.session, (path.create_request(alpha, logits=True) for alpha in grid)):
            differences = np.diff(batch, axis=0, prepend=batch[:1] if previous is None else previous)
            largest_step, previous = max(largest_step, abs(differences).sum(axis=1).max() / 2), batch[-1:]
            if references:
                distances += list(np.hstack([compute_total_variations(batch, block) for block in references]).min(1))
        values = {"length": path.curve.length, "largest_step": largest_step}
        return values | ({"output_distance": float(np.mean(distances))} if references else {})

    @cached_property
    def _sample_rows(self) -> list[int]:
        """Evenly spaced rows of the store."""
        rows = self._select_runnable_rows(range(len(self.session.store)))
        return [
            rows[index] for index in np.linspace(0, len(rows) - 1, min(len(rows), _MAX_REFERENCE_PROMPTS), dtype=int)
        ]

    @cached_property
    def _sample_distributions(self) -> np.ndarray:
        return self._compute_stored_distributions(self._sample_rows)

    def _select_runnable_rows(self, rows: Iterable[int]) -> list[int]:
        """In an imported store, a prompt can lack a text."""
        texts, has_tokens = self.session.store.prompts["text"].to_numpy(), not is_imported(self.session.store)
        return [int(row) for row in rows if has_tokens or texts[row]]

    def _compute_stored_distributions(self, rows: Sequence[int]) -> np.ndarray:
        requests = (Request(self.session.get_stored_prompt(row)[0], logits=True) for row in rows)
        return compute_distributions(self.session, requests)
