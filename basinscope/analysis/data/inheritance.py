"""Makes the vectors that a saved column or direction came from the default of an analysis that uses it."""

import shlex
from dataclasses import replace
from typing import Any

import numpy as np

from basinscope.analysis.data.selection import PROJECTIONS, Selection
from basinscope.core.errors import InputError
from basinscope.prompts.selection import find_column
from basinscope.store.directions import Direction
from basinscope.store.reader import StoreReader

_KEY_OPTIONS = ("layer", "tokens", "site")
_FITTED_SPACES = ("standardized", "whitened", *PROJECTIONS)


def read_column_options(store: StoreReader, by: str) -> dict[str, Any]:
    """The `Selection` fields of the analysis that saved column `by`. Empty if there is no record of one."""
    item = store.catalog.find_item("column", find_column(store.prompts.columns, by))
    if item is None or not {"layer", "tokens"} <= item.origin.parameters.keys():
        return {}
    parameters = item.origin.parameters
    options = {"site": "resid"} | {name: parameters[name] for name in (*_KEY_OPTIONS, "sae") if name in parameters}
    space = item.settings.get("space") or parameters.get("space") or "raw"
    options["space"] = "codes" if space == "raw" and options.get("sae") else space
    if parameters.get("remove") in store.prompts:
        options["remove"] = parameters["remove"]
    # Only a fitted transform depends on the rows that have no label.
    if space in _FITTED_SPACES and parameters.get("where") and store.catalog.explain_outdated(item) is None:
        options["where"] = parameters["where"]
    return options


def inherit_from_column(
    source: StoreReader | np.ndarray, selection: Selection, by: str | None, *, allows_projection: bool = True
) -> Selection:
    """Fill the fields of `selection` that are None from the origin of column `by`, and add a note."""
    if by is None or isinstance(source, np.ndarray) or not (options := read_column_options(source, by)):
        return selection
    is_same_array = all(str(getattr(selection, name)) in ("None", str(options[name])) for name in _KEY_OPTIONS)
    # An SAE has codes for one array, and `--space` and `--sae` choose the space together.
    if selection.space not in (None, *PROJECTIONS) or selection.sae or (options.get("sae") and not is_same_array):
        options = {name: value for name, value in options.items() if name not in ("space", "sae", "where")}
    if selection.space in PROJECTIONS or (options.get("space") in PROJECTIONS and not allows_projection):
        options = {name: value for name, value in options.items() if name not in ("space", "where")}
    if selection.uses_codes:
        options.pop("remove", None)
    elif selection.remove and options.get("sae"):
        options = {name: options[name] for name in _KEY_OPTIONS}
    inherited = _apply_options(selection, options, f"column {by!r}")
    try:
        inherited.resolve_activation_keys(source)
    except InputError:  # `pack` can omit them. If the explicit options are the cause, they fail again later.
        note = f"The store lacks the vectors that column {by!r} came from, so this measures other ones."
        return replace(selection, notes=(*selection.notes, note))
    return inherited


def inherit_from_direction(store: StoreReader, selection: Selection, direction: Direction) -> Selection:
    """Like `inherit_from_column`, but a store that lacks the direction's tokens is an error: scores would be wrong."""
    settings = direction.settings
    if settings.tokens is None:
        return selection
    site = selection.site or settings.site
    stored = store.manifest.get_site_layers(site) if site in store.manifest.sites else {}
    if selection.tokens is None and settings.tokens not in stored:
        raise InputError(
            f"Direction {direction.name!r} came from --tokens {settings.tokens} at --site {settings.site}, which the "
            "store lacks. Add them with capture --append, or pass --tokens and --site to score other vectors."
        )
    options: dict[str, Any] = {"tokens": settings.tokens, "site": site}
    if settings.layer in stored.get(selection.tokens or settings.tokens, ()):
        options = {"layer": settings.layer, **options}
    if settings.remove is not None:
        if settings.remove.casefold() not in map(str.casefold, store.prompts):
            raise InputError(
                f"Direction {direction.name!r} removes column {settings.remove!r}, which the store lacks. "
                "Add it with annotate."
            )
        options["remove"] = settings.remove
    return _apply_options(selection, options, f"direction {direction.name!r}")


def _apply_options(selection: Selection, options: dict[str, Any], item: str) -> Selection:
    options = {name: value for name, value in options.items() if value is not None and getattr(selection, name) is None}
    words = [
        word
        for name, value in options.items()
        if (name, value) not in (("site", "resid"), ("space", "raw"))
        for argument in (value if isinstance(value, list) else [value])
        for word in (f"--{name}", str(argument))
    ]
    notes = [f"Used the vectors that {item} came from: {shlex.join(words)}."] if words else []
    return replace(selection, **options, notes=(*selection.notes, *notes))
