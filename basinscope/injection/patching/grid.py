"""Measures a pair's metric under every patch of a grid of layers, positions and heads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, islice, product
from typing import NamedTuple

import numpy as np

from basinscope.core.hook_point import SITE_COMPONENTS
from basinscope.core.layers import Layer, Site
from basinscope.injection.patching.alignment import Alignment, Patch, TokenMatch
from basinscope.injection.patching.pairs import PatchPair, PatchPrompt
from basinscope.injection.prompt_metrics import Measurements, PromptMetric, measure_trials
from basinscope.injection.session import InjectionSession
from basinscope.model.edits import Edit, MaskedReplaceEdit, ReplaceEdit
from basinscope.model.requests import Request
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey
from basinscope.store.schema.token_choices import is_mean_choice

_PATCHES_PER_BATCH = 4_096
_MAX_STATE_BYTES = 256 << 20
# Two metric values are equal if they differ by less than this fraction of their scale, which rounding can cause.
_RELATIVE_TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
_LOGARITHMIC_METRICS = ("logit-diff", "margin", "kl")


def list_stored_keys(store: StoreReader, site: Site, layers: Sequence[Layer]) -> list[ActivationKey]:
    """The arrays that hold states of single tokens at `site` and `layers`."""
    keys = store.manifest.activation_keys
    return [key for key in keys if key.site == site and key.layer in layers and not is_mean_choice(key.tokens)]


class AlignedPair(NamedTuple):
    pair: PatchPair
    patches_by_label: list[list[Patch]]

    @property
    def patches(self) -> list[Patch]:
        """The distinct ones."""
        return list(dict.fromkeys(patch for patches in self.patches_by_label for patch in patches))

    @property
    def source_positions(self) -> list[int]:
        return sorted({match.source for patch in self.patches for match in patch})


class PairMeasurement(NamedTuple):
    pair: PatchPair
    patches_by_label: list[list[Patch]]
    source_value: float
    target_value: float
    values: np.ndarray | None
    """`[layers, labels, heads]`, with NaN where the pair has no tokens. None if the pair was not patched."""
    stored_state_count: int

    @property
    def status(self) -> str:
        return "patched" if self.values is not None else "same_metric" if any(self.patches_by_label) else "not_aligned"


class _Baseline(NamedTuple):
    source_value: float
    target_value: float
    states: np.ndarray
    """`[layers, source positions, width]`."""


@dataclass
class PatchGrid:
    session: InjectionSession
    site: Site
    layers: list[Layer]
    alignment: Alignment
    metric_name: str

    @cached_property
    def head_masks(self) -> np.ndarray | None:
        """`[heads, width]`: each head's coordinates. None unless the site is `heads`."""
        if self.site != "heads":
            return None
        engine = self.session.model.engine
        head_count = engine.adapter.config.num_attention_heads
        return np.eye(head_count, dtype=bool).repeat(engine.get_width("heads") // head_count, axis=1)

    @property
    def head_count(self) -> int:
        return 1 if self.head_masks is None else len(self.head_masks)

    def count_cells(self, pairs: Sequence[AlignedPair]) -> int:
        """The number of values to measure, before those of a label are averaged."""
        return len(self.layers) * self.head_count * sum(len(pair.patches) for pair in pairs)

    def measure_pairs(
        self, pairs: Sequence[AlignedPair], progress_callback: Callable[[float], None]
    ) -> Iterator[PairMeasurement]:
        """Small grids of several pairs share a batch. `progress_callback` receives numbers of finished cells."""
        position_count = max(len(pair.source_positions) for pair in pairs)
        state_bytes = 4 * len(self.layers) * position_count * self.session.model.width
        cell_count = max(self.count_cells([pair]) for pair in pairs)
        pair_count = max(1, min(_PATCHES_PER_BATCH // cell_count, _MAX_STATE_BYTES // state_bytes))
        for batch in batched(pairs, pair_count, strict=False):
            yield from self._measure_batch(batch, progress_callback)

    def _measure_batch(
        self, pairs: Sequence[AlignedPair], progress_callback: Callable[[float], None]
    ) -> Iterator[PairMeasurement]:
        metrics = self._create_metrics([aligned.pair for aligned in pairs])
        baselines = self._measure_baselines(pairs, metrics)
        grids, stored_counts, trials, cells = dict[int, np.ndarray](), [0] * len(pairs), [], []
        for index, (aligned, metric, baseline) in enumerate(zip(pairs, metrics, baselines, strict=True)):
            if aligned.patches and not self._are_equal(baseline.source_value, baseline.target_value):
                stored_counts[index] = self._overwrite_with_stored_states(aligned, baseline.states)
                grids[index] = np.full((len(self.layers), len(aligned.patches), self.head_count), baseline.target_value)
                for cell, edits in self._list_edits(aligned, baseline.states):
                    trials.append((metric, aligned.pair.target.token_ids, edits))
                    cells.append((index, cell))

        if trials:  # the other cells need no run
            progress_callback(self.count_cells(pairs) - len(trials))
        patched_values = measure_trials(self.session, trials, progress_callback).values
        for (index, cell), value in zip(cells, patched_values, strict=True):
            grids[index][cell] = value
        for index, (aligned, (source_value, target_value, _)) in enumerate(zip(pairs, baselines, strict=True)):
            values = _average_by_label(aligned, grids[index]) if index in grids else None
            yield PairMeasurement(*aligned, source_value, target_value, values, stored_counts[index])

    def _create_metrics(self, pairs: Sequence[PatchPair]) -> list[PromptMetric]:
        """`kl` is the divergence of the source's distribution from the patched one, so the source has the value 0."""
        from basinscope.model.logit_metrics import create_divergence_metric

        if metrics := [pair.metric for pair in pairs if pair.metric]:
            return metrics
        responses = self.session.model.engine.run([Request(pair.source.token_ids, logits=True) for pair in pairs])
        return [PromptMetric.from_logit_metric(create_divergence_metric(np.asarray(r.logits))) for r in responses]

    def _measure_baselines(self, pairs: Sequence[AlignedPair], metrics: Sequence[PromptMetric]) -> list[_Baseline]:
        """The source's states come from the first request of its metric."""
        requests, component = [], SITE_COMPONENTS[self.site]
        for aligned, metric in zip(pairs, metrics, strict=True):
            first, *others = metric.create_requests(aligned.pair.source.token_ids)
            positions = aligned.source_positions or [-1]
            requests += [replace(first, layers=self.layers, positions=positions, component=component), *others]
            requests += metric.create_requests(aligned.pair.target.token_ids)
        responses, baselines = iter(self.session.model.engine.run(requests)), []
        for metric in metrics:
            source, target = (list(islice(responses, len(metric.steps))) for _ in range(2))
            measurements = [metric.combine([response.value for response in side]) for side in (source, target)]
            source_value, target_value = Measurements.from_items(measurements).values.tolist()
            baselines.append(_Baseline(source_value, target_value, source[0].states))
        return baselines

    def _are_equal(self, source_value: float, target_value: float) -> bool:
        # The rounding error of a difference of logits does not shrink with that difference.
        scale = max(abs(source_value), abs(target_value), float(self.metric_name in _LOGARITHMIC_METRICS))
        return abs(source_value - target_value) <= _RELATIVE_TOLERANCES[self.session.model.dtype] * scale

    def _overwrite_with_stored_states(self, aligned: AlignedPair, states: np.ndarray) -> int:
        """Replace those of the source's `states` that the store has, and count them."""
        store, source = self.session.store, aligned.pair.source
        # The rounding error of a less precise capture would be measured as the effect of a patch.
        is_precise = store.provenance.get("dtype", "float32") in ("float32", self.session.model.dtype)
        if (row := source.row) is None or not is_precise:
            return 0
        columns = {position: index for index, position in enumerate(aligned.source_positions)}
        is_stored, all_positions = np.zeros(states.shape[:2], dtype=bool), range(len(source.token_ids))
        for key in list_stored_keys(store, self.site, self.layers):
            positions = all_positions if key.tokens == "all" else [self.session.get_stored_prompt(row, key.tokens)[1]]
            if row < store.get_readable_prompts(key) and not columns.keys().isdisjoint(positions):
                for position, vector in zip(positions, store.read_rows(key, [row]), strict=True):
                    if position in columns:
                        cell = self.layers.index(key.layer), columns[position]
                        states[cell], is_stored[cell] = vector, True
        return int(is_stored.sum())

    def _list_edits(self, aligned: AlignedPair, states: np.ndarray) -> Iterator[tuple[tuple[int, ...], list[Edit]]]:
        """Yield each cell's index and edits, unless the cell provably keeps the target's value."""
        source, target = aligned.pair.source, aligned.pair.target
        last_layer, last_position = self.session.model.block_count - 1, len(target.token_ids) - 1
        columns = {position: index for index, position in enumerate(aligned.source_positions)}
        # Position-major order keeps the forks that share a prefix in one forward pass.
        for patch_index, patch in enumerate(aligned.patches):
            changed = [match for match in patch if not _is_in_shared_prefix(source, target, match)]
            for (row, layer), head in product(enumerate(self.layers), range(self.head_count)):
                # Of the last block's outputs, only the last token's reaches the logits.
                matches = [match for match in changed if layer != last_layer or match.target == last_position]
                if edits := [self._create_edit(layer, m.target, head, states[row, columns[m.source]]) for m in matches]:
                    yield (row, patch_index, head), edits

    def _create_edit(self, layer: Layer, position: int, head: int, vector: np.ndarray) -> Edit:
        component = SITE_COMPONENTS[self.site]
        if self.head_masks is None:
            return ReplaceEdit(layer, vector, component=component, position=position)
        return MaskedReplaceEdit(layer, vector, self.head_masks[head], component=component, position=position)


def _is_in_shared_prefix(source: PatchPrompt, target: PatchPrompt, match: TokenMatch) -> bool:
    """Whether the prompts have the same tokens up to `match`, and thus the same states there."""
    return source.token_ids[: match.source + 1] == target.token_ids[: match.target + 1]


def _average_by_label(aligned: AlignedPair, grid: np.ndarray) -> np.ndarray:
    """From `[layers, distinct patches, heads]` to `[layers, labels, heads]`."""
    indices = {patch: index for index, patch in enumerate(aligned.patches)}
    values = np.full((len(grid), len(aligned.patches_by_label), grid.shape[2]), np.nan)
    for label_index, patches in enumerate(aligned.patches_by_label):
        if patches:
            values[:, label_index] = grid[:, [indices[patch] for patch in patches]].mean(axis=1)
    return values
