"""The title of a result's entry: what it measured, from its parameters."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from basinscope.core.layers import format_layers
from basinscope.core.result import Result
from basinscope.core.text import shorten_labels
from basinscope.report.formatting import format_count, format_text

_PHRASES = {
    "other": "subtracted from {}",
    "by": "by {}",
    "toward": "toward {}",
    "away": "away from {}",
    "direction": "direction {}",
    "metric": "metric {}",
    "target": "of {}",
    "target_column": "of column {}",
    "against": "against {}",
    "against_column": "against column {}",
    "below": "below {}",
    "above": "above {}",
    "fraction": "past {} × its baseline",
    "alpha": "α {}",
    "match": "matching {}",
    "score": "scored by {}",
    "ids": "prompts {}",
    "between": "between {}",
    "train": "trained on {}",
    "train_by": "trained on each {}",
    "test_by": "tested on each {}",
    "layer": "at {}",
    "site": "site {}",
    "position": "position {}",
    "source_column": "sources from column {}",
    "source_text_column": "source texts from column {}",
    "tokens": "tokens {}",
    "space": "{} space",
    "sae": "SAE {}",
    "path": "{} path",
    "where": "where {}",
    "resolution": "resolution {}",
    "method": "{}",
    "eps": "eps {}",
}
_DEFAULTS = {"site": "resid", "tokens": "last", "space": "raw", "path": "linear", "method": "dbscan", "position": "all"}
_QUOTED_PARAMETERS = ("target", "against")
_CONTINUATIONS = ("away", "target", "target_column", "against", "against_column", "below", "above", "fraction")
"""These follow the previous phrase without a comma."""


def format_entry_title(result: Result, saved_name: str | None) -> str:
    """Return a title such as `Direction doubt, metric digits below 0.5, at layer 8`."""
    title = ""
    for name, phrase in _PHRASES.items():
        if (value := result.parameters.get(name)) not in (None, [], "", _DEFAULTS.get(name)):
            separator = "" if not title else " " if name in _CONTINUATIONS else ", "
            title += separator + phrase.format(_format_parameter(name, value))
    if isinstance(prompts := result.parameters.get("prompts"), list) and prompts:
        subject = f"“{format_text(prompts[0], 50)}”" if len(prompts) == 1 else format_count(len(prompts), "prompt")
        title += f"{', ' if title else ''}on {subject}"
    if (pairs := result.parameters.get("pairs")) and not result.parameters.get("kinds"):
        subject = " to ".join(shorten_labels(pairs[0], 30)) if len(pairs) == 1 else format_count(len(pairs), "pair")
        title += f"{', ' if title else ''}{'from' if len(pairs) == 1 else 'on'} {subject}"
    return title[:1].upper() + title[1:] + (f", saved as {format_text(saved_name, 60)}" if saved_name else "")


def disambiguate_titles(titles: Sequence[str], results: Sequence[Result]) -> list[str]:
    """Extend each title that several results share with the parameters that differ, or failing that a number."""
    extended, counts = [], Counter[str]()
    for title, result in zip(titles, results, strict=True):
        others = [other.parameters for shared, other in zip(titles, results, strict=True) if shared == title]
        differences = [
            f"{format_text(name.replace('_', ' '), 40)} {format_text(value, 40)}"
            for name, value in result.parameters.items()
            if not isinstance(value, dict | None) and any(other.get(name) != value for other in others)
        ]
        text = ", ".join(filter(None, [title, *differences]))
        counts[text] += 1
        extended.append(text if counts[text] == 1 else f"{text} ({counts[text]})")
    return extended


def _format_parameter(name: str, value: Any) -> str:
    values = value if isinstance(value, list) else [value]
    if name == "layer":
        return f"{'layer' if len(values) == 1 else 'layers'} {format_layers(values)}"
    return format_text(list(map(repr, values)) if name in _QUOTED_PARAMETERS else values, 60)
