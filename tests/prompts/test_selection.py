"""Row selection, label matching, and isolation of returned objects from the store."""

from contextlib import suppress

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import basinscope
from basinscope import InputError, Result
from basinscope.prompts.selection import select_rows
from basinscope.store.opening import open_store
from basinscope.store.schema.tokens import TokenTable

LABELS = pd.DataFrame(
    {
        "id": ["1", "01", "A", "a", "e"],
        "group": ["Fact", "fact", "fact ", "story", "story"],
        "label": ["1", "1.0", "True", " 1", "0.0"],
        "sign": ["=", "=a", "a", "b", "b"],
    }
)


@pytest.mark.parametrize(
    ("where", "spellings"), [("label=1", "'1', '1.0', 'True', ' 1'"), ("Group=Fact", "'Fact', 'fact', 'fact '")]
)
def test_value_with_several_spellings_is_an_error_that_lists_them(where, spellings):
    with pytest.raises(InputError, match=spellings):
        select_rows(LABELS, where)


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("group==fact", [1]),
        (["group=Fact", "group=fact", "group=fact "], [0, 1, 2]),
        ({"group": ["Fact", "fact", "fact "]}, [0, 1, 2]),
        ("group=Story", [3, 4]),
        ("label=0", [4]),
        ("id=1", [0]),
        ("id=a", [3]),
        ("sign==", [0]),
        ("sign==a", [1]),
    ],
)
def test_unambiguous_condition_selects_expected_rows(where, expected):
    assert select_rows(LABELS, where).tolist() == expected


@pytest.mark.parametrize("spelling", ["fact.", "\uff46act", "\xa0fact"])
def test_period_and_unicode_variants_are_listed(spelling):
    with pytest.raises(InputError, match="several spellings"):
        select_rows(pd.DataFrame({"group": ["fact", spelling]}), "group=fact")


def test_mask_as_condition_is_an_error():
    with pytest.raises(InputError, match="not a mask"):
        select_rows(LABELS, LABELS["id"] == "1")


@given(st.lists(st.booleans(), min_size=90, max_size=90), st.sampled_from([list, np.array, pd.Series]))
def test_boolean_mask_selects_same_rows_as_numpy(clusters, mask, container):
    store = basinscope.open(clusters)
    assert np.array_equal(store.vectors(1, rows=container(mask)), store.vectors(1)[np.array(mask)])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["3"], "integer indices"),
        ([1.5], "integer indices"),
        (3, "integer indices"),
        ([[1, 2]], "integer indices"),
        ([True, None], "integer indices"),
        ([True, False], "length 2"),
        (pd.Series([True] * 90)[::-1], "reordered index"),
        ([90], "0 to 89"),
        ([-1], "0 to 89"),
    ],
)
def test_invalid_rows_are_rejected(clusters, rows, message):
    with pytest.raises(InputError, match=message):
        basinscope.open(clusters).vectors(1, rows=rows)


def mutate_in_place(value, rng):
    """Overwrite every mutable object that is reachable from `value`, with seeded values."""
    if isinstance(value, Result):
        mutate_in_place([value.rows, value.summary, value.parameters, value.arrays], rng)
    elif isinstance(value, TokenTable):
        mutate_in_place(vars(value), rng)
    elif isinstance(value, nx.Graph):
        mutate_in_place([data for *_, data in [*value.nodes(data=True), *value.edges(data=True)]], rng)
        value.clear()
    elif isinstance(value, pd.DataFrame):
        for column in value:
            with suppress(ValueError):  # read-only
                value[column].array[:] = rng.permutation(value[column].to_numpy())
            value[column] = rng.permutation(value[column].to_numpy())
        value.index = value.index[::-1]
    elif isinstance(value, np.ndarray):
        with suppress(ValueError):  # read-only
            value[...] = rng.permutation(value.ravel()).reshape(value.shape)
    elif isinstance(value, dict | list):
        for item in list(value.values() if isinstance(value, dict) else value):
            mutate_in_place(item, rng)
        value.clear()


def serialize(value):
    if isinstance(value, Result):
        return value.to_json(), serialize(value.arrays)
    if isinstance(value, nx.Graph):
        return nx.node_link_data(value)
    if isinstance(value, TokenTable):
        return serialize(vars(value))
    if isinstance(value, dict):
        return {key: serialize(item) for key, item in value.items()}
    return value.to_csv() if isinstance(value, pd.DataFrame) else repr(np.asarray(value).tolist())


GETTERS = [
    lambda store: store.prompts,
    lambda store: open_store(store).tokens,
    lambda store: store.provenance,
    lambda store: store.layers,
    lambda store: store.token_ids(3),
    lambda store: store.vectors(1),
    lambda store: basinscope.info(store),
    lambda store: store.direction("ab", 1),
    lambda store: basinscope.neighbour_graph(store, k=3),
    lambda store: basinscope.analyze_centroids(store, by="group"),
    lambda store: basinscope.analyze_basins(store),
    lambda store: basinscope.analyze_direction(store, "group=a", "group=c"),
]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_mutating_returned_objects_changes_no_later_result(store, tmp_path, seed):
    basinscope.analyze_direction(store, "group=a", "group=b", name="ab")
    reference_path = store.copy(tmp_path / "reference.zarr")
    opened, rng = basinscope.open(store), np.random.default_rng(seed)
    for index in np.concatenate([rng.permutation(len(GETTERS)) for _ in range(2)]):
        actual = GETTERS[index](opened)
        expected = str(serialize(GETTERS[index](basinscope.open(reference_path))))
        assert str(serialize(actual)) == expected.replace(reference_path.name, store.name), index
        mutate_in_place(actual, rng)
    assert open_store(opened).manifest == open_store(reference_path).manifest
    assert basinscope.verify(store).summary["ok"]
