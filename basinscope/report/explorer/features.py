"""The data of the feature panel: the featured features of saved `sae atlas` results, read from the stored codes."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from basinscope.analysis.data.current_basins import resolve_column_groups
from basinscope.analysis.data.sources import read_last_tokens
from basinscope.analysis.features.atlas import ATLAS, format_neuronpedia_link
from basinscope.analysis.features.contexts import ContextReader
from basinscope.analysis.features.entries import count_active_prompts
from basinscope.analysis.features.featured import MAX_FEATURED, describe_featured_features
from basinscope.analysis.features.maxima import FeatureBlock, read_feature_block
from basinscope.core.errors import DamagedStoreError, InputError
from basinscope.core.result import Result, to_jsonable
from basinscope.plots.maps import load_result_dataset
from basinscope.report.explorer.encoding import encode_array
from basinscope.report.explorer.points import PagePoints
from basinscope.report.explorer.scores import MAX_SHADED_TOKENS, encode_shading
from basinscope.report.titles import format_entry_title

MAX_ATLASES = 3
MAX_ACTIVATIONS = 2_000_000
"""The limit on the nonzero values that color the map. The atlases share it equally."""
_MAX_GROUP_COUNT = 5
_LENS_TOKEN_COUNT = 10
_HISTOGRAM_BIN_COUNT = 20
_LENS_NAMES = {"logit": "logit lens", "jacobian": "Jacobian lens"}
"""In ascending order of precedence."""
_DATASET_PARAMETERS = ("sae", "layer", "site", "tokens", "where", "keep_outliers", "by")


def encode_feature_panel(points: PagePoints, results: Sequence[Result]) -> dict[str, Any]:
    """Results that read the same codes and groups are one atlas. Those of all prompts and all tokens are first."""
    merged = defaultdict(list)
    for result in results:
        if result.method == ATLAS.name and len(result.rows):
            merged[str(list(map(result.parameters.get, _DATASET_PARAMETERS)))].append(result)

    def get_order(key: str) -> tuple[object, ...]:
        parameters = merged[key][0].parameters
        return bool(parameters.get("where")), parameters.get("tokens") != "all", not parameters.get("by"), key

    keys, atlases = sorted(merged, key=get_order)[:MAX_ATLASES], []
    for key in keys:
        # The store lacks those codes, or the result is malformed.
        with suppress(DamagedStoreError, InputError, IndexError, KeyError, TypeError, ValueError):
            atlases.append(_AtlasEncoder(points, merged[key], results, len(keys)).encode_atlas())
    return {"atlases": atlases, "omittedAtlasCount": len(merged) - len(atlases)}


class _AtlasEncoder:
    def __init__(self, points: PagePoints, parts: list[Result], results: Sequence[Result], atlas_count: int) -> None:
        self._points, self._atlas_count = points, atlas_count
        self._parts = sorted(parts, key=lambda part: not part.parameters["features"])
        self._dataset = dataset = load_result_dataset(parts[0])
        assert dataset.codes is not None
        self._codes, self._reader, self._by = dataset.codes, ContextReader(dataset), parts[0].parameters["by"]
        self._lenses = [_collect_lenses(results, dataset.codes.fingerprint, reverse) for reverse in (False, True)]
        self._rows = rows = dataset.full_dataset.rows
        last_tokens = read_last_tokens(points.store, dataset.activation_key, rows, dataset.full_dataset.ids)
        self._positions = last_tokens[1] if last_tokens else None
        first_points = points.table.index.searchsorted(rows)
        offsets = self._positions if points.are_tokens else 0
        self._page_points = np.where(np.isin(rows, points.prompt_rows) & dataset.is_inlier, first_points + offsets, -1)
        """The page's point for each point of the dataset, or -1."""

    def encode_atlas(self) -> dict[str, Any]:
        first, key, points = self._parts[0], self._dataset.activation_key, self._points
        tables = [part.rows.set_index("feature").loc[part.summary["featured"]] for part in self._parts]
        table = pd.concat(tables).reindex(columns=["top_tokens", "separates", "auc"])
        table = table[~table.index.duplicated()].head(2 * MAX_FEATURED)
        block = read_feature_block(self._dataset, table.index.to_numpy())
        names, sizes, counts = [], np.empty(0, int), np.empty((len(table), 0), int)
        if self._by and (groups := resolve_column_groups(self._dataset, self._by)):
            names, (counts, sizes) = groups.names, count_active_prompts(self._dataset, block, groups)
        features, remaining_count = [], MAX_ACTIVATIONS // self._atlas_count
        for column, record in enumerate(to_jsonable(table.loc[block.features].to_dict("records"))):
            activations, point_count = self._encode_activations(block, column)
            if (remaining_count := remaining_count - point_count) < 0:
                break
            order = np.argsort(-counts[column] / sizes, kind="stable")[:_MAX_GROUP_COUNT]
            order = order[counts[column, order] > 0]
            features.append(
                {"topTokens": record["top_tokens"], "separates": record["separates"], "auc": record["auc"]}
                | {"groups": order.tolist(), "groupCounts": counts[column, order].tolist()}
                | activations
                | self._describe_feature(block, column)
            )
        selection = {name: first.parameters.get(name) for name in _DATASET_PARAMETERS}
        title = format_entry_title(Result(ATLAS.name, table, {}, selection), None)
        rules = [
            "those named by --feature"
            if part.parameters["features"]
            else describe_featured_features(part.rows, self._by)
            for part in self._parts
        ]
        sentences = [
            f"{title}.",
            f"The page embeds {len(features):,} of the {first.summary['features_that_fire']:,} active features:",
            f"{'; then '.join(dict.fromkeys(rules))}.",
            "A prompt's activation is that of its highest token."
            if key.tokens == "all"
            else "It read one token of each prompt. An atlas of --tokens all shades every token.",
        ]
        return {
            "title": title,
            "description": " ".join(sentences),
            "layer": str(key.layer),
            "site": key.site,
            "tokens": "highest token" if key.tokens == "all" and not points.are_tokens else key.tokens,
            "promptCount": block.maxima.shape[0],
            "isRead": encode_array(np.isin(np.arange(len(points.table)), self._page_points).astype(int)),
            "by": self._by,
            "groupNames": names,
            "groupSizes": sizes.tolist(),
            "features": features,
        }

    def _encode_activations(self, block: FeatureBlock, column: int) -> tuple[dict[str, Any], int]:
        """Also return the number of the page's points on which the feature is active."""
        entries = slice(*block.codes.indptr[column : column + 2])
        indices, values = block.codes.indices[entries], block.codes.data[entries]
        is_embedded = self._page_points[indices] >= 0
        indices, values = indices[is_embedded], values[is_embedded]
        maxima, shading = pd.Series(values).groupby(self._page_points[indices]).max(), None
        if self._positions is not None:
            tokens = pd.DataFrame({"row": self._rows[indices], "position": self._positions[indices], "score": values})
            shading = encode_shading(
                self._points, tokens, MAX_SHADED_TOKENS // self._atlas_count // len(block.features)
            )
        return {"points": encode_array(maxima.index), "values": encode_array(maxima), "shading": shading}, len(maxima)

    def _describe_feature(self, block: FeatureBlock, column: int) -> dict[str, Any]:
        feature, maxima = (
            int(block.features[column]),
            block.maxima.data[slice(*block.maxima.indptr[column : column + 2])],
        )
        return {
            "index": feature,
            "link": format_neuronpedia_link(self._codes, feature),
            "promptCount": len(maxima),
            "max": float(maxima[0]),
            "histogram": np.histogram(maxima, _HISTOGRAM_BIN_COUNT, (0, maxima[0]))[0].tolist(),
            "lens": self._lenses[0].get(feature),
            "reversedLens": self._lenses[1].get(feature),
            "examples": [
                _encode_example(example, int(self._page_points[point]))
                for point, example in self._reader.collect_examples(block, column).items()
            ],
        }


def _encode_example(example: dict[str, Any], page_point: int) -> dict[str, Any]:
    start, position = example["start"], example["position"]
    return {
        **{name: example[name] for name in ("id", "quantile", "activation", "tokens")},
        "activations": [float(f"{value:.4g}") if value else 0 for value in example["activations"]],
        "markedIndex": None if position is None else position - start,
        "isTruncated": [start > 0, start + len(example["tokens"]) < example["token_count"]],
        "point": page_point,
    }


def _collect_lenses(results: Sequence[Result], sae_fingerprint: str, reverse: bool) -> dict[int, dict[str, Any]]:
    """Return the top tokens of each feature in the saved results of `inject lens --sae`."""
    lenses = {}
    for method, name in _LENS_NAMES.items():
        expected = {"sae_fingerprint": sae_fingerprint, "method": method, "reverse": reverse}
        matches = [
            result for result in results if result.method == "lens" and expected.items() <= result.parameters.items()
        ]
        for result in sorted(matches, key=lambda result: result.parameters["top"]):
            rows = result.rows[result.rows["rank"] <= min(_LENS_TOKEN_COUNT, result.parameters["top"])]
            for feature, tokens in rows.groupby("feature")["token"]:
                lenses[int(feature)] = {"method": name, "tokens": tokens.tolist()}
    return lenses
