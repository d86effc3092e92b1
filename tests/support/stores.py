"""Creating and comparing stores."""

import pandas as pd

import basinscope
from basinscope.store.opening import open_store
from tests.support.reference_model import compute_relative_error


def capture_with_direction(path, prompts, model, **options):
    basinscope.capture_prompts(prompts, model, path, **options)
    basinscope.analyze_direction(path, "group=a", "group=b", name="ab")
    return basinscope.open(path)


def assert_same_data(actual, expected):
    actual, expected = open_store(actual), open_store(expected)
    assert basinscope.verify(actual).summary["ok"]
    pd.testing.assert_frame_equal(actual.prompts, expected.prompts)
    assert actual.manifest.activation_keys == expected.manifest.activation_keys
    assert not expected.manifest.generated or actual.read_continuations() == expected.read_continuations()
    for key in expected.manifest.activation_keys:
        assert compute_relative_error(actual.read_rows(key, None), expected.read_rows(key, None)) < 1e-5


def save_labels(path, name, ids, labels, method="clusters", **options):
    """Save a column as an analysis of the store's first array does."""
    store = open_store(path)
    origin = store.catalog.create_origin(method, {}, store.manifest.activation_keys[:1])
    store.catalog.save_column(name, ids, labels, origin, **options)
