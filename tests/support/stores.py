"""Creating and comparing stores."""

import re
from functools import partial

import numpy as np
import pandas as pd

import basinscope
from basinscope.core.ragged import compute_offsets
from basinscope.store.opening import open_store
from basinscope.store.schema.layout import StoreLayout
from basinscope.store.schema.manifest import ActivationKey
from basinscope.store.schema.tokens import TokenTable
from basinscope.store.writing.output_store import lock_output_directory
from tests.support.reference_model import compute_relative_error


def capture_with_direction(path, prompts, model, **options):
    basinscope.capture_prompts(prompts, model, path, **options)
    basinscope.analyze_direction(path, "group=a", "group=b", name="ab")
    return basinscope.open(path)


def assert_same_data(actual, expected):
    actual, expected = open_store(actual), open_store(expected)
    assert basinscope.verify(actual).summary["ok"]
    numeric_measures = dict.fromkeys({"loss", "entropy", "target_logprob"} & set(expected.manifest.measures), float)
    pd.testing.assert_frame_equal(*(store.prompts.astype(numeric_measures) for store in (actual, expected)), atol=1e-4)
    assert actual.manifest.activation_keys == expected.manifest.activation_keys
    assert not expected.manifest.generated or actual.read_continuations() == expected.read_continuations()
    for key in expected.manifest.activation_keys:
        assert compute_relative_error(actual.read_rows(key, None), expected.read_rows(key, None)) < 1e-5


def save_labels(path, name, ids, labels, method="clusters", **options):
    """Save a column as an analysis of the store's first array does."""
    store = open_store(path)
    origin = store.catalog.create_origin(method, {}, store.manifest.activation_keys[:1])
    store.catalog.save_column(name, ids, labels, origin, **options)


def import_token_choices(path, vectors, table, fingerprint="model", window_rows=32):
    """Write a store without a model. `vectors` has `[points, layers, width]` for each token choice.

    With the choice `all`, each word of a text is a token.
    """
    table, tokens = table.assign(id=np.arange(len(table)).astype(str)).astype(str), None
    offsets = compute_offsets(table["text"].str.split().str.len())
    if "all" in vectors:
        ends = np.array([word.end() for text in table["text"] for word in re.finditer(r"\S+", text)], np.int32)
        tokens = TokenTable(table["text"].to_numpy(object), ends, ends, offsets, np.full(len(table), -1, np.int32))
    _, layer_count, width = next(iter(vectors.values())).shape
    keys = [ActivationKey(choice, layer) for choice in vectors for layer in range(layer_count)]
    provenance = {"source": "import", "model": fingerprint, "fingerprint": fingerprint}
    table = table[["id", "text", *table.columns.drop(["id", "text"])]]
    layout = StoreLayout.create(table, tokens, keys, width=width, window_rows=window_rows, provenance=provenance)

    def read_window(rows):
        points = {"all": slice(offsets[rows.start], offsets[rows.stop])}
        blocks = {key: vectors[key.tokens][points.get(key.tokens, rows), key.layer] for key in keys}
        return [{key: block.astype(np.float32).view for key, block in blocks.items()}]

    with lock_output_directory(path, overwrite=True) as output_store:
        plan = output_store.prepare(layout)
        plan.run(([request], partial(read_window, request.rows)) for request in plan.list_requests())
    return path
