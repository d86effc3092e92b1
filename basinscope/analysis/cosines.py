"""`analyze cosines`: the cosine similarities of directions."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError
from basinscope.core.layers import LayerChoice, Site, parse_layers
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.store.directions import DirectionSource, find_direction
from basinscope.store.opening import StoreLike, open_store

COSINES = Method(
    "cosines",
    title="Cosines",
    description="Cosine similarities of the saved directions.",
    report_order=100,
    plot="steering:draw_cosines",
    command="analyze cosines STORE",
)


@document_parameters
def analyze_cosines(
    store: StoreLike, directions: Sequence[DirectionSource] | None = None, *, layer: LayerChoice = "all"
) -> Result:
    """Compute the cosine similarity of each pair of directions.

    Parameters
    ----------
    directions
        Saved directions' names, files or arrays. None selects every saved direction.
    layer
        The layers to compare. `"all"` selects those that every direction has.

    Returns
    -------
    Result
        One row per layer and pair, with the columns `layer`, `a`, `b` and `cosine`.

    Examples
    --------
    >>> basinscope.analyze_cosines("run.zarr", ["end", "digits"]).rows
    """
    store = open_store(store)
    sources = [directions] if isinstance(directions, str) else directions or store.catalog.list_direction_names()
    resolved = [find_direction(store, source, None) for source in sources]
    # A direction of the heads has other coordinates than those of the residual stream.
    site: Site = "heads" if 2 * sum(direction.site == "heads" for direction in resolved) > len(resolved) else "resid"
    if other_names := [direction.name for direction in resolved if not direction.is_compatible(site)]:
        if directions:
            raise InputError("A direction of --site heads can be compared only with other directions of that site.")
        resolved = [direction for direction in resolved if direction.is_compatible(site)]
    notes = [f"Left out direction {name!r}, whose coordinates are not those of --site {site}." for name in other_names]
    if len(resolved) < 2:
        raise InputError("A cosine needs two directions. Save them with analyze direction, or repeat --direction.")
    common_layers = [key for key in resolved[0].layers if all(key in direction.vectors for direction in resolved)]
    if not common_layers:
        raise InputError("These directions have no layer in common. Name others with --direction.")
    records = [
        (index, a.name, b.name, float(np.clip(a.get_unit_vector(index) @ b.get_unit_vector(index), -1, 1)))
        for index in parse_layers(layer, common_layers, "the set of directions", all_includes_embed=False)
        for a, b in combinations(resolved, 2)
    ]
    rows = pd.DataFrame(records, columns=["layer", "a", "b", "cosine"])
    summary = {"random_cosine_spread": len(resolved[0].vectors[common_layers[0]]) ** -0.5, "notes": notes}
    return Result(COSINES.name, rows, summary, {"directions": [direction.name for direction in resolved]}, source=store)
