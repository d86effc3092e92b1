"""`report`: a self-contained HTML page of a store's results, which needs neither a network nor a server."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path, PurePath
from typing import Any, get_args

import pandas as pd

from basinscope.analysis.algorithms.clustering import ClusteringConfig
from basinscope.analysis.clusters import CLUSTERS
from basinscope.analysis.cosines import analyze_cosines
from basinscope.analysis.data.basin_fit import BASINS
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError, OutputConflictError, format_choices
from basinscope.core.layers import LayerChoice, Site, format_layers
from basinscope.core.outputs import REPORT_SIGNATURE, check_output_paths, expand_user, has_signature, open_output
from basinscope.core.progress import show_status
from basinscope.core.result import Result
from basinscope.core.text import escape_control_characters
from basinscope.core.types import Projection
from basinscope.prompts.selection import find_column
from basinscope.report.definitions import Definitions
from basinscope.report.explorer.columns import ColumnSelection, select_columns
from basinscope.report.explorer.data import build_explorer_data
from basinscope.report.explorer.scores import ScoreSources
from basinscope.report.formatting import format_text
from basinscope.report.headline import build_cluster_headline, build_headline
from basinscope.report.map_keys import select_map_keys
from basinscope.report.rendering import render_page
from basinscope.report.saved_results import (
    Omissions,
    find_label_results,
    get_activation_key,
    has_parameters,
    list_basin_keys,
    list_shown_results,
    remove_omitted_columns,
)
from basinscope.report.sections import build_sections
from basinscope.report.tuned_basins import TunedBasins
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey
from basinscope.store.writing.copying import strip_local_paths


@document_parameters
def write_report(
    store: StoreLike,
    out: str | os.PathLike[str],
    *,
    layer: LayerChoice | None = None,
    by: str | None = None,
    space: Projection | None = None,
    tokens: str | None = None,
    site: Site | None = None,
    columns: str | Sequence[str] | None = None,
    seed: int = 0,
    also: Sequence[Result] = (),
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Write an HTML page with a summary, an explorer of the prompts and a section for each cached result.

    Parameters
    ----------
    out
        The output file, whose name ends in `.html`.
    layer
        The layers of the map. None selects up to six, evenly spaced, or two above 5,000 prompts, and those with
        clusters or analyzed basins.
    by
        Summarize and color the prompts by this column. None selects the saved clusters, or else the current basins.
        For a column that `analyze_clusters` wrote, the page opens with that result's layer and t-SNE layout.
    space
        The map's initial projection. None selects `"pca"`, or the layout of the clusters.
    columns
        The columns to embed beside `id`, `text` and `by`: names, `"all"` or `"none"`. None selects all but long
        free text. Results that were computed from any other column are left out.
    also
        Results of other stores to include.
    overwrite
        Replace a file at `out` that is not a report.

    Returns
    -------
    Result
        It has no rows. Its summary has `out`, `findings` (the page's title), `layers`, `basins_used`, `sections`,
        `columns` (those embedded), `omitted_columns`, `left_out`, `bytes` and `notes`.

    Examples
    --------
    >>> basinscope.write_report("run.zarr", "run.html", by="group")
    """
    store, path = open_store(store), Path(expand_user(out))
    if space not in (None, *get_args(Projection)):
        raise InputError(f"--space must be pca or umap here, not {space!r}.")
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"Cannot write the report to {out}. Pass a file name that ends in .html.")
    check_output_paths({"--out": out}, [store])
    if path.exists() and not overwrite and not has_signature(path, REPORT_SIGNATURE):
        raise OutputConflictError(f"{out} exists and is not a report. Choose another name, or pass --overwrite.")
    by = None if by is None else find_column(store.prompts.columns, by)
    selection = select_columns(store, columns, by)
    results = list_shown_results(store, selection.omitted, Omissions())
    clusters = _find_clusters(store, results, selection)
    basin_keys = list_basin_keys(store)
    tuned_basins = TunedBasins(results, basin_keys)
    by, keys, main_key = select_map_keys(store, layer, tokens, site, by, clusters, basin_keys, tuned_basins.spaces)
    with show_status("Building the map", progress):
        if by in clusters:
            headline = build_cluster_headline(clusters[by], by)
        else:
            headline = build_headline(store, main_key, seed, by, tuned_basins.spaces.get(main_key, "raw"))
        results = [*list_shown_results(store, selection.omitted, Omissions()), *also]
        scores = ScoreSources.from_store(store, results, selection.omitted)
        data = build_explorer_data(
            store,
            keys,
            main_key,
            columns=selection.embedded,
            by=by,
            space=space,
            seed=seed,
            clusters=clusters,
            basin_spaces=dict.fromkeys(keys if by is None else basin_keys, "raw") | tuned_basins.spaces,
            results=results,
            scores=scores,
            headline=headline,
        )

    omissions = Omissions()
    results = list_shown_results(store, selection.omitted, omissions)  # now with the basins of the map's layers
    definitions = Definitions(store, results, selection.omitted)
    results += remove_omitted_columns(store, also, selection.omitted, omissions)
    with suppress(InputError):  # the store has fewer than two valid directions
        results.append(analyze_cosines(store))
    featured_keys = [*basin_keys, *([main_key] if by is None else [])]
    with show_status("Drawing the figures", progress):
        sections = build_sections(results, definitions, omissions, partial(_is_map_byproduct, store, featured_keys))
    name, notes, left_out = PurePath(store.name).name, _list_notes(store, data), omissions.format_sentences()
    left_out += scores.left_out
    notes += tuned_basins.describe_unused(keys)
    page = render_page(
        name=name,
        headline=headline,
        definitions=definitions.items,
        sections=sections,
        provenance=_format_provenance(store),
        notes=notes,
        left_out=left_out,
        omitted_column_count=len(selection.omitted),
        data=data,
    )
    with open_output(path) as file:
        file.write(page.encode(errors="backslashreplace"))
    basins = data["layers"][keys.index(main_key)]["basins"]
    summary: dict[str, Any] = {
        "out": str(out),
        "findings": headline.title,
        "layers": format_layers({key.layer for key in keys}),
        "basins_used": basins and basins["description"],
        "sections": [section.method.name for section in sections],
        "columns": list(dict.fromkeys(["id", "text", *selection.embedded])),
        "omitted_columns": selection.omitted,
        "left_out": left_out,
        "bytes": path.stat().st_size,
        "notes": notes,
    }
    if columns is None and selection.omitted:
        names = format_choices(selection.omitted)
        summary["notes"] = [*notes, f"Long free text is not embedded: {names}. Name a column in --columns to embed it."]
    return Result("report", pd.DataFrame(), summary)


def _find_clusters(store: StoreReader, results: list[Result], selection: ColumnSelection) -> dict[str, Result]:
    matches = find_label_results(store, results).items()
    return {name: result for name, result in matches if result.method == CLUSTERS.name and name in selection.embedded}


def _is_map_byproduct(store: StoreReader, featured_keys: list[ActivationKey], result: Result) -> bool:
    """Return whether `result` has default basins that were fitted only to color a layer of the map."""
    if result.method != BASINS.name or result.source is not store:
        return False
    key, defaults = get_activation_key(result), {**asdict(ClusteringConfig()), "space": "raw", "where": []}
    return key not in featured_keys and has_parameters(result, key, **defaults)


def _list_notes(store: StoreReader, data: dict[str, Any]) -> list[str]:
    notes = []
    if counts := [
        f"{item['outlierCount']:,} at layer {item['name']}" for item in data["layers"] if item["outlierCount"]
    ]:
        notes.append(f"The map omits outliers: {', '.join(counts)}. Color by basin to list them.")
    if len(data["ids"]) < len(store):
        notes.append(f"The explorer has an even sample of {len(data['ids']):,} of the {len(store):,} prompts.")
    if not store.finished:
        notes.append(f"The store is partial: {len(store):,} of {store.manifest.prompts:,} prompts.")
    return notes


def _format_provenance(store: StoreReader) -> dict[str, str]:
    manifest = store.manifest
    values = {"prompts": len(store), "width": store.width, "layers": format_layers(manifest.layers)}
    values |= {
        "tokens": manifest.token_choices,
        "sites": manifest.sites,
        "decoding": manifest.generated and str(manifest.generated),
    }
    values |= {"SAEs": [codes.sae for codes in manifest.codes]} | strip_local_paths(store.provenance) | manifest.options
    return {
        escape_control_characters(key): format_text(value, 300)
        for key, value in values.items()
        if value and key != "chat_template"
    }
