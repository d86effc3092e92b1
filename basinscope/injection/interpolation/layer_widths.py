"""The summary of a transition's width across the layers of an interpolation or a boundary."""

import pandas as pd

from basinscope.core.result import Result, to_jsonable


def add_width_by_layer(result: Result, transitions: pd.DataFrame) -> Result:
    """Add "width_by_layer" to a multi-layer `result`. `transitions` has a row for each layer and pair.

    Pairs that were selected from basins or groups are summarized by the median of their `kind`.
    """
    if "by_layer" not in result.summary or "width" not in transitions:
        return result
    keys = ["layer", "kind"] if "kind" in transitions else ["layer", "a", "b"]
    widths = transitions.astype({"width": float}).groupby(keys, sort=False)["width"].median()
    result.summary["width_by_layer"] = to_jsonable(widths.reset_index().to_dict("records"))
    if (transitions.groupby(["a", "b"])["layer"].nunique() < transitions["layer"].nunique()).any():
        result.summary["notes"].append(
            "Each layer selected its own pairs. To compare the same pairs, name them with inject interpolate --pair."
        )
    return result
