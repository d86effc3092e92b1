"""Measures a pair's metric under every patch of a grid of layers, positions and heads."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, product
from typing import NamedTuple

import numpy as np

from basinscope.core.errors import InputError
from basinscope.core.hook_point import SITE_COMPONENTS
from basinscope.core.layers import Layer, Site
from basinscope.injection.patching.pairs import PatchPair
from basinscope.injection.session import InjectionSession
from basinscope.model.edits import Edit, MaskedReplaceEdit, ReplaceEdit
from basinscope.model.requests import LogitMetric, Request
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey
from basinscope.store.schema.token_choices import is_mean_choice

_REQUESTS_PER_BATCH = 4_096
_MAX_STATE_BYTES = 256 << 20
_POSITION_RANGE = re.compile(r"(-?[0-9]{1,9})(?:-(-?[0-9]{1,9}))?")
# Two metric values are equal if they differ by less than this fraction of their scale, which rounding can cause.
_RELATIVE_TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
_LOGARITHMIC_METRICS = ("logit-diff", "margin", "kl")


def parse_positions(choice: str, length: int) -> list[int]:
    """Parse `all`, `last`, `9`, `-1`, `5-9` or a list of those, and return ascending negative indices."""
    offsets = set[int]()
    for part in choice.lower().replace(" ", "").split(","):
        match = _POSITION_RANGE.fullmatch({"all": "0--1", "last": "-1"}.get(part, part))
        bounds = [int(match[1]), int(match[2] or match[1])] if match else []
        if not all(-length <= bound < length for bound in bounds):
            raise InputError(f"--position {part} is outside the target, which has positions 0-{length - 1}.")
        if not bounds or bounds[0] % length > bounds[1] % length:
            raise InputError(f"Cannot read --position {choice!r}. Use all, last, 9, -2, 5-9 or 3,5,8.")
        offsets.update(range(bounds[0] % length - length, bounds[1] % length - length + 1))
    return sorted(offsets)


def list_stored_keys(store: StoreReader, site: Site, layers: Sequence[Layer]) -> list[ActivationKey]:
    """The arrays that hold states of single tokens at `site` and `layers`."""
    keys = store.manifest.activation_keys
    return [key for key in keys if key.site == site and key.layer in layers and not is_mean_choice(key.tokens)]


class PairMeasurement(NamedTuple):
    pair: PatchPair
    source_value: float
    target_value: float
    values: np.ndarray | None
    """`[layers, position groups, heads]`, with NaN where the prompts are not aligned. None if the values are equal."""
    stored_state_count: int


@dataclass
class PatchGrid:
    session: InjectionSession
    site: Site
    layers: list[Layer]
    offsets: list[int]
    """Ascending negative indices, which align prompts of different lengths at their ends."""
    joint: bool

    @cached_property
    def head_masks(self) -> np.ndarray | None:
        """`[heads, width]`: each head's coordinates. None unless the site is `heads`."""
        if self.site != "heads":
            return None
        engine = self.session.model.engine
        head_count = engine.adapter.config.num_attention_heads
        return np.eye(head_count, dtype=bool).repeat(engine.get_width("heads") // head_count, axis=1)

    @property
    def shape(self) -> tuple[int, int, int]:
        head_count = 1 if self.head_masks is None else len(self.head_masks)
        return len(self.layers), 1 if self.joint else len(self.offsets), head_count

    def get_aligned_offsets(self, pair: PatchPair) -> list[int]:
        return [offset for offset in self.offsets if -offset <= pair.aligned_length]

    def measure_pairs(
        self, pairs: Sequence[PatchPair], progress_callback: Callable[[int], None]
    ) -> Iterator[PairMeasurement]:
        """Small grids of several pairs share a batch. `progress_callback` receives numbers of finished patches."""
        state_bytes = 4 * len(self.layers) * len(self.offsets) * self.session.model.width
        pair_count = max(1, min(_REQUESTS_PER_BATCH // math.prod(self.shape), _MAX_STATE_BYTES // state_bytes))
        for batch in batched(pairs, pair_count, strict=False):
            yield from self._measure_batch(batch, progress_callback)

    def _measure_batch(
        self, pairs: Sequence[PatchPair], progress_callback: Callable[[int], None]
    ) -> list[PairMeasurement]:
        engine, metrics, component = self.session.model.engine, self._create_metrics(pairs), SITE_COMPONENTS[self.site]
        baseline_requests = []
        for pair, metric in zip(pairs, metrics, strict=True):
            offsets = self.get_aligned_offsets(pair)
            baseline_requests.append(
                Request(pair.source_tokens, (), self.layers, offsets, metric=metric, component=component)
            )
            baseline_requests.append(Request(pair.target_tokens, metric=metric))
        baselines = batched(engine.run(baseline_requests), 2, strict=True)

        measurements, patches = [], []
        for pair, metric, (source, target) in zip(pairs, metrics, baselines, strict=True):
            source_value, target_value = pair.metric.check_values([source.value, target.value]).tolist()
            values, stored_count = None, 0
            if not self._are_equal(pair.metric.name, source_value, target_value):
                stored_count = self._overwrite_with_stored_states(pair, source.states)
                values = np.full(self.shape, target_value)
                values[:, : max(0, self.shape[1] - len(self.get_aligned_offsets(pair)))] = np.nan
                for cell, edits in self._list_patches(pair, source.states):
                    patches.append((values, cell, Request(pair.target_tokens, edits, metric=metric)))
            measurements.append(PairMeasurement(pair, source_value, target_value, values, stored_count))

        if patches:  # the other cells need no run
            progress_callback(len(pairs) * math.prod(self.shape) - len(patches))
        for batch in batched(patches, _REQUESTS_PER_BATCH, strict=False):
            responses = engine.run([request for _, _, request in batch], progress_callback)
            patched_values = pairs[0].metric.check_values([response.value for response in responses])
            for (values, cell, _), value in zip(batch, patched_values, strict=True):
                values[cell] = value
        return measurements

    def _create_metrics(self, pairs: Sequence[PatchPair]) -> list[LogitMetric]:
        """`kl` is the divergence of the source's distribution from the patched one, so the source has the value 0."""
        from basinscope.model.logit_metrics import create_divergence_metric

        model = self.session.model
        if metrics := [metric for pair in pairs if (metric := pair.metric.create_logit_metric(model))]:
            return metrics
        responses = model.engine.run([Request(pair.source_tokens, logits=True) for pair in pairs])
        return [create_divergence_metric(np.asarray(response.logits)) for response in responses]

    def _are_equal(self, metric_name: str, source_value: float, target_value: float) -> bool:
        # The rounding error of a difference of logits does not shrink with that difference.
        scale = max(abs(source_value), abs(target_value), float(metric_name in _LOGARITHMIC_METRICS))
        return abs(source_value - target_value) <= _RELATIVE_TOLERANCES[self.session.model.dtype] * scale

    def _overwrite_with_stored_states(self, pair: PatchPair, states: np.ndarray) -> int:
        """Replace those of the source's `[layers, offsets, width]` states that the store has, and count them."""
        store, row, length = self.session.store, pair.source_row, len(pair.source_tokens)
        # The rounding error of a less precise capture would be measured as the effect of a patch.
        if store.provenance.get("dtype", "float32") not in ("float32", self.session.model.dtype):
            return 0
        columns = {length + offset: index for index, offset in enumerate(self.get_aligned_offsets(pair))}
        is_stored = np.zeros(states.shape[:2], dtype=bool)
        for key in list_stored_keys(store, self.site, self.layers):
            positions = range(length) if key.tokens == "all" else [self.session.get_stored_prompt(row, key.tokens)[1]]
            if row < store.get_readable_prompts(key) and not columns.keys().isdisjoint(positions):
                for position, vector in zip(positions, store.read_rows(key, [row]), strict=True):
                    if position in columns:
                        index = self.layers.index(key.layer), columns[position]
                        states[index], is_stored[index] = vector, True
        return int(is_stored.sum())

    def _list_patches(self, pair: PatchPair, states: np.ndarray) -> Iterator[tuple[tuple[int, int, int], list[Edit]]]:
        """Yield each cell's index and edits, unless the cell provably keeps the target's value."""
        offsets, last_layer = self.get_aligned_offsets(pair), self.session.model.block_count - 1
        changed = [index for index, offset in enumerate(offsets) if not pair.is_in_shared_prefix(offset)]
        first_group = len(self.offsets) - len(offsets)
        groups = [(0, changed)] if self.joint else [(first_group + index, [index]) for index in changed]
        # Position-major order keeps the forks that share a prefix in one forward pass.
        for (group, indices), (row, layer), head in product(groups, enumerate(self.layers), range(self.shape[2])):
            # Of the last block's outputs, only the last token's reaches the logits.
            effective = (index for index in indices if layer != last_layer or offsets[index] == -1)
            if edits := [self._create_edit(layer, offsets[index], head, states[row, index]) for index in effective]:
                yield (row, group, head), edits

    def _create_edit(self, layer: Layer, offset: int, head: int, vector: np.ndarray) -> Edit:
        component = SITE_COMPONENTS[self.site]
        if self.head_masks is None:
            return ReplaceEdit(layer, vector, component=component, position=offset)
        return MaskedReplaceEdit(layer, vector, self.head_masks[head], component=component, position=offset)
