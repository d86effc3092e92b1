"""A cached result is served exactly when its version, parameters, data and upstream results are unchanged."""

from copy import copy
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from basinscope import Result
from basinscope.core import methods
from basinscope.core.methods import Method
from basinscope.store.opening import open_store
from basinscope.store.result_cache import ResultContext, get_or_compute_result


@pytest.fixture
def context(clusters, monkeypatch):
    monkeypatch.setattr(methods, "_registry", copy(methods._registry))
    store = open_store(clusters)
    return ResultContext(store.results, store.manifest.activation_keys[:1])


@pytest.fixture
def run_method(context):
    """The summary's `call` counts the computations so far, so a cache hit returns an earlier value."""
    calls = []

    def run(name="example", version=1, parameters=None, depends_on=(), context=context):
        def compute():
            calls.append(name)
            return Result(name, pd.DataFrame({"value": [0.5, np.nan]}), {"call": np.int64(len(calls))})

        method = Method(name, version=version)
        return get_or_compute_result(method, context, parameters or {}, compute, depends_on=depends_on)

    return run


def test_cache_hit_equals_the_computed_result(run_method):
    computed, cached = run_method(parameters={"k": 3}), run_method(parameters={"k": 3})
    assert cached.summary == {"call": 1} and cached.cache_key == computed.cache_key
    assert cached.to_json() == computed.to_json() and cached.parameters == {"k": 3}


def test_version_parameters_and_arrays_are_part_of_the_key(run_method):
    variants = [
        {},
        {"version": 2},
        {"parameters": {"k": 1}},
        {"depends_on": [np.zeros(2)]},
        {"depends_on": [np.ones(2)]},
    ]
    assert [run_method(**variant).summary["call"] for variant in variants * 2] == [1, 2, 3, 4, 5] * 2


def test_new_upstream_version_invalidates_all_downstream_results(run_method):
    def run_chain(version):
        return run_method("third", depends_on=[run_method("second", depends_on=[run_method("first", version)])])

    assert [run_chain(version).summary["call"] for version in (1, 1, 2)] == [3, 3, 6]


def test_result_is_written_under_the_key_that_holds_after_the_computation(run_method, context):
    @dataclass
    class ModelContext(ResultContext):
        identity: str

        def get_cache_key(self):
            return [self.identity]

        def compute_result(self, compute):
            self.identity = "loaded"
            return compute()

    contexts = (ModelContext(context.cache, context.activation_keys, name) for name in ("stale", "loaded", "stale"))
    assert [run_method(context=model_context).summary["call"] for model_context in contexts] == [1, 1, 2]


def test_context_without_a_cache_always_computes(run_method):
    results = [run_method(context=ResultContext(None, [])) for _ in range(2)]
    assert [(result.summary["call"], result.cache_key) for result in results] == [(1, None), (2, None)]
