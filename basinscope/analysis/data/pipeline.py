"""Runs the three steps that give a method its dataset (open, select, transform), and merges per-layer results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.selection import Selection, select_datasets
from basinscope.analysis.data.sources import DataSource, collect_store_notes, open_source
from basinscope.analysis.data.transforms import transform_dataset
from basinscope.core.errors import InputError
from basinscope.core.result import Result
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey


def iterate_datasets(source: DataSource, selection: Selection) -> Iterator[Dataset]:
    """Yield one layer at a time, so that only one is in memory."""
    for dataset in select_datasets(open_source(source), selection):
        yield transform_dataset(selection.space, dataset, selection.seed)


def load_dataset(source: DataSource, selection: Selection, layer_option: str = "--layer") -> Dataset:
    """Return the dataset of a `selection` that must name exactly one layer."""
    datasets = select_datasets(open_source(source), selection)
    dataset = next(datasets)
    if next(datasets, None) is not None:
        raise InputError(f"Pass one {layer_option}, not {selection.layer!r}.")
    return transform_dataset(selection.space, dataset, selection.seed)


def analyze_each_layer(analyze_layer: Callable[[Dataset], Result], source: DataSource, selection: Selection) -> Result:
    source = open_source(source)
    results = [analyze_layer(dataset) for dataset in iterate_datasets(source, selection)]
    result = merge_layer_results(results, source, selection.layer is None)
    result.summary["notes"][:0] = selection.notes
    return result


def merge_layer_results(results: Sequence[Result], source: StoreReader | np.ndarray, default_layer: bool) -> Result:
    """Concatenate the rows. With several layers, each one's summary is listed under `by_layer`."""
    first, layers = results[0], [result.summary["layer"] for result in results]
    notes = list(dict.fromkeys(note for result in results for note in result.summary.pop("notes", ())))
    if isinstance(source, StoreReader):
        if default_layer and len(source.layers) > 1:
            scope = " of those with codes" if "sae" in first.parameters else ""
            notes.insert(0, f"Used layer {layers[0]},{scope} nearest two thirds of the depth. --layer picks another.")
        key = ActivationKey(first.parameters["tokens"], layers[0], first.parameters.get("site", "resid"))
        notes += collect_store_notes(source, key)
    if len(results) == 1:
        return replace(first, summary={**first.summary, "notes": notes}, source=source)
    return Result(
        first.method,
        pd.concat([result.rows for result in results], ignore_index=True),
        {"by_layer": [result.summary for result in results], "notes": notes},
        {**first.parameters, "layer": layers},
        {f"{name}/{result.summary['layer']}": array for result in results for name, array in result.arrays.items()},
        source,
    )
