"""Groups a capture's windows so that each group fills the device's forward passes."""

import math
from collections.abc import Iterable, Iterator

from basinscope.model.prefixes import count_distinct_tokens, get_pass_tokens
from basinscope.store.schema.layout import StoreLayout
from basinscope.store.schema.tokens import TokenTable
from basinscope.store.writing.writer import WindowRequest

# A group's vectors stay in memory until they are written.
_MAX_GROUP_VALUES = 1 << 28
_MIN_PASS_FILL = 0.6
_SAMPLED_WINDOWS = 16


def group_windows(
    windows: Iterable[WindowRequest], tokens: TokenTable, layout: StoreLayout, device_type: str
) -> Iterator[list[WindowRequest]]:
    """Yield groups of consecutive windows with enough distinct tokens for a pass. A group shares its prefixes."""
    group: list[WindowRequest] = []
    token_count = value_count = 0
    for window in windows:
        window_values = sum(
            len(layout.get_row_span(key, window.rows)) * math.prod(layout.manifest.get_array_spec(key).shape[1:])
            for key in window.array_keys
        )
        is_full = token_count >= _MIN_PASS_FILL * get_pass_tokens(device_type)
        if group and (is_full or value_count + window_values > _MAX_GROUP_VALUES):
            yield group
            group, token_count, value_count = [], 0, 0
        group.append(window)
        token_count += _count_window_tokens(tokens, window)
        value_count += window_values
    if group:
        yield group


def estimate_token_count(windows: list[WindowRequest], tokens: TokenTable) -> int:
    """The distinct tokens that the windows compute, extrapolated from evenly spaced ones."""
    sample = windows[:: -(-len(windows) // _SAMPLED_WINDOWS)]
    return sum(_count_window_tokens(tokens, window) for window in sample) * len(windows) // len(sample)


def _count_window_tokens(tokens: TokenTable, window: WindowRequest) -> int:
    return count_distinct_tokens([tokens.ids[tokens.offsets[row] : tokens.offsets[row + 1]] for row in window.rows])
