"""`inject drift`: the attractor test. It injects an activation, decodes, and tracks the distance to each centroid."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from basinscope.analysis.algorithms.attraction import BasinGeometry, compute_monotonic_fraction
from basinscope.analysis.algorithms.sampling import create_rng
from basinscope.analysis.data.current_basins import BasinOptions, Groups, resolve_groups
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.pairs import sample_contrasting_pairs
from basinscope.analysis.data.pipeline import load_dataset, merge_layer_results
from basinscope.analysis.data.selection import Selection
from basinscope.core.errors import InputError, require_at_least
from basinscope.core.layers import LayerChoice
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ClusteringMethod
from basinscope.injection.interpolation.paths import (
    build_paths,
    find_pair_rows,
    measure_transitions,
    resolve_single_token_keys,
)
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.model.edits import ReplaceEdit
from basinscope.model.requests import Request
from basinscope.prompts.selection import parse_id_pairs
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result
from basinscope.store.schema.manifest import ActivationKey

DRIFT = Method(
    "drift",
    version=2,
    title="Attractors",
    description="Whether an injected activation converges toward a basin during decoding.",
    report_order=160,
    plot="geometry:draw_drift",
    command="inject drift STORE",
)

_MAX_BASINS = 12


@document_injection
def inject_drift(
    store: StoreLike,
    pairs: Iterable[Sequence[object]] | None = None,
    *,
    layer: LayerChoice | None = None,
    steps: int = 40,
    by: str | None = None,
    draws: int = 24,
    seed: int = 0,
    tokens: str | None = None,
    eps: float | None = None,
    min_samples: int | None = None,
    method: ClusteringMethod | None = None,
    basin_sample: Sequence[int] | None = None,
    keep_outliers: bool = False,
    **model_options: Unpack[ModelOptions],
) -> Result:
    """Test whether basins attract: inject an activation, decode, and track its distance to each centroid.

    For each pair, prompt A starts from the transition's midpoint, from its own activation, and from each centroid.

    Parameters
    ----------
    pairs
        Pairs `(A, B)` of prompt ids. None selects one pair across the two largest basins or groups.
    steps
        The number of greedy decoding steps.
    draws
        The number of activations to displace from their basin for the return test. 0 disables that test.

    Returns
    -------
    Result
        One row per layer, pair, initial activation and centroid, with the columns `layer`, `a`, `b`, `start`, `alpha`,
        `basin`, `nearest_at_start`, `steps`, `monotonic_fraction`, `start_distance`, `end_distance`, `text` and
        `distances`. The summary has the return test.

    Examples
    --------
    >>> basinscope.inject_drift("run.zarr", [("fact-0", "story-0")], by="group").summary["p_return"]
    """
    require_at_least("--steps", steps, 2)
    require_at_least("--draws", draws, 0)
    basin_options, given_pairs = BasinOptions(eps, min_samples, method, basin_sample), parse_id_pairs(pairs)
    session = InjectionSession(store, **model_options)

    def measure_layer(key: ActivationKey) -> Result:
        dataset = load_dataset(session.store, Selection(key.layer, key.tokens, keep_outliers=keep_outliers))
        groups = resolve_groups(dataset, by, basin_options)
        if not groups.names:
            raise InputError(f"Layer {key.layer} has no basin to track. Pass a larger --eps, or --by COLUMN.")
        id_pairs = given_pairs or sample_contrasting_pairs(dataset, groups, 2)[0][:1]
        pair_rows = find_pair_rows(session.store, key, id_pairs)
        compute = _DriftExperiment(session, dataset, pair_rows, groups, steps, draws, create_rng(seed)).compute_result
        parameters: dict[str, Any] = {"layer": key.layer, "tokens": key.tokens, "pairs": id_pairs, "steps": steps}
        parameters |= {**groups.parameters, "draws": draws, "seed": seed, **dataset.outlier_parameters}
        return get_or_compute_result(DRIFT, session.create_context(key), parameters, compute, depends_on=[groups])

    results = list(map(measure_layer, resolve_single_token_keys(session.store, layer, tokens)))
    return merge_layer_results(results, session.store, layer is None)


class _InitialState(NamedTuple):
    pair_rows: np.ndarray
    kind: str
    label: str
    alpha: float
    state: np.ndarray


@dataclass
class _DriftExperiment:
    session: InjectionSession
    dataset: Dataset
    pair_rows: np.ndarray
    groups: Groups
    step_count: int
    displaced_count: int
    rng: np.random.Generator

    def compute_result(self) -> Result:
        dataset, labels = self.dataset, self.groups.labels[self.dataset.point_indices]
        tracked_labels = np.sort(pd.Series(labels[labels >= 0]).value_counts().index[:_MAX_BASINS])
        members = [np.flatnonzero(labels == label) for label in tracked_labels]
        names = [self.groups.names[label] for label in tracked_labels]
        basins = BasinGeometry.from_groups([dataset.vectors[indices] for indices in members])
        paths = build_paths(self.session, dataset.activation_key, self.pair_rows)
        midpoints, starts = measure_transitions(self.session, paths)[0]["midpoint"], []
        for pair, path, alpha in zip(self.pair_rows, paths, midpoints.fillna(0.5), strict=True):
            starts.append(_InitialState(pair, "flip", "flip", alpha, path.interpolate_state(alpha)))
            starts.append(_InitialState(pair, "unedited", "unedited", 0.0, path.interpolate_state(0)))
            for name, centroid in zip(names, basins.centroids, strict=True):
                starts.append(_InitialState(pair, "centroid", f"centroid {name}", np.nan, centroid))
        displaced = self._sample_displaced_states(basins, members, labels)
        trajectories, texts = self._decode_from_states(
            [(start.pair_rows[0], start.state) for start in starts]
            + [(dataset.rows[point], state) for _, point, state in displaced]
            + [(dataset.rows[point], dataset.vectors[point]) for _, point, _ in displaced]
        )

        records = []
        for start, trajectory, text in zip(starts, trajectories, texts, strict=False):
            distance_matrix, (a, b) = cdist(basins.centroids, trajectory), dataset.full_dataset.ids[start.pair_rows]
            for index, (name, distances) in enumerate(zip(names, distance_matrix, strict=True)):
                records.append(
                    {"layer": dataset.layer, "a": a, "b": b, "start": start.label, "alpha": start.alpha, "basin": name}
                    | {"nearest_at_start": bool(index == distance_matrix[:, 0].argmin()), "steps": len(trajectory)}
                    | {"monotonic_fraction": compute_monotonic_fraction(distances), "start_distance": distances[0]}
                    | {"end_distance": distances[-1], "text": text, "distances": distances.tolist()}
                )
        rows, kinds = pd.DataFrame(records), np.array([start.kind for start in starts])
        fractions = rows["monotonic_fraction"][rows["nearest_at_start"]].groupby(kinds).mean()
        summary = {"layer": dataset.layer, **self.groups.summary, **fractions.add_prefix("monotonic_fraction_")}
        if displaced:
            source_basins, split = [basin for basin, _, _ in displaced], len(starts) + len(displaced)
            summary |= basins.run_return_test(source_basins, trajectories[len(starts) : split])
            controls = zip(source_basins, trajectories[split:], strict=True)
            stayed = [basins.contains_path(basin, trajectory) for basin, trajectory in controls if len(trajectory) > 1]
            summary["undisplaced_stayed"] = np.mean(stayed or np.nan)
        summary["notes"] = notes = list[str]()
        if midpoints.isna().any():
            notes.append("A pair's next-token distribution does not change, so its flip is set to α = 0.5.")
        if (rows["steps"] < 2).any():
            notes.append("A trajectory that ends at its first token has no monotonic fraction.")
        if len(names) < len(self.groups.names):
            notes.append(f"Tracked the {_MAX_BASINS} largest of {len(self.groups.names):,} basins.")
        return Result(DRIFT.name, rows, dataset.annotate_summary(summary, self.groups.column))

    def _sample_displaced_states(
        self, basins: BasinGeometry, members: list[np.ndarray], labels: np.ndarray
    ) -> list[tuple[int, int, np.ndarray]]:
        """Sample members round-robin from the basins, and displace each toward a random point outside its basin.

        Return `(basin_index, point_index, displaced_state)` for each.
        """
        vectors, displaced = self.dataset.vectors, []
        candidates = [
            (rank, basin, point)
            for basin, indices in enumerate(members)
            for rank, point in enumerate(self.rng.permutation(indices))
            if basins.radii[basin] > 0
        ]
        for _, basin, point in sorted(candidates)[: self.displaced_count]:
            outside_indices = np.flatnonzero(labels != labels[point])
            other_point = self.rng.choice(outside_indices if len(outside_indices) else len(vectors))
            midpoint = (vectors[point] + vectors[other_point]) / 2
            displaced.append((basin, point, basins.compute_displaced_state(basin, midpoint)))
        return displaced

    def _decode_from_states(self, injections: list[tuple[int, np.ndarray]]) -> tuple[list[np.ndarray], list[str]]:
        """Return the trajectory, which starts at `state`, and the text for each `(store_row, state)`."""
        session, key, requests = self.session, self.dataset.activation_key, []
        for row, state in injections:
            token_ids, position = session.get_stored_prompt(row, key.tokens)
            max_new_tokens = session.model.clamp_max_new_tokens(token_ids, self.step_count)
            edits = [ReplaceEdit(key.layer, state, position=position)]
            requests.append(Request(token_ids, edits, [key.layer], [position], max_new_tokens=max_new_tokens))
        responses, texts = session.generate_texts(requests, "Decoding")
        return [response.get_trajectory()[0] for response in responses], texts
