import numpy as np
import pandas as pd
import pytest

import basinscope
from tests.report.browser import ReportPage, start_driver
from tests.support.tiny_saes import save_sae

HOSTILE_TEXT = "</script><img src=x onerror='document.title=1'><b>{{ 7*7 }}</b> $x^2$ [/x] \x1b[2J =1"


@pytest.fixture(scope="module")
def get_browser(tmp_path_factory):
    """A function from a browser's name to its `ReportPage`."""
    pages = {}

    def get_or_start(name):
        if name not in pages:
            directory = tmp_path_factory.mktemp("downloads")
            pages[name] = ReportPage(start_driver(name, directory), directory)
        return pages[name]

    yield get_or_start
    for page in pages.values():
        page.driver.quit()


@pytest.fixture
def browser(request, get_browser):
    """Chromium, unless the test is parametrized. Teardown asserts that there were no errors and no requests."""
    page = get_browser(getattr(request, "param", "chromium"))
    page.errors.clear()
    yield page
    assert not page.errors


@pytest.fixture(scope="session")
def full_report(tmp_path_factory, llama):
    """A store with a result of every kind, and hostile text wherever a user's text can be."""
    directory = tmp_path_factory.mktemp("report")
    texts = [f"{n * 37}{'' if n else HOSTILE_TEXT} {letter * 30}" for letter in "xyz" for n in range(10)]
    table = pd.DataFrame(
        {"id": ["<i>0", *range(1, 30)], "text": texts, "group": np.repeat([HOSTILE_TEXT, "y", "z"], 10)}
    )
    save_sae(sae := directory / "sae")
    basinscope.capture_prompts(table, llama, directory / "run.zarr", generate=4, sae=sae)
    store, model_option = basinscope.open(directory / "run.zarr"), {"model": llama}
    for name, toward in ("yz", "group=y"), ("one", "id=1"):
        basinscope.analyze_direction(store, toward, "group=z", name=name)
    for method in basinscope.analyze_local, basinscope.analyze_trajectories, basinscope.sae_atlas:
        method(store)
    basinscope.analyze_basins(store, name="basin")
    basinscope.analyze_project(store)
    basinscope.analyze_layers(store, draws=0)
    basinscope.analyze_probe(store, "group", where=["group=y", "group=z"], name="probed", toward="y")
    basinscope.analyze_score(store, "probed")
    basinscope.analyze_compare(store, store, draws=3)
    basinscope.import_vectors(2 * store.vectors(2), directory / "other.zarr", prompts=table, layer=2)
    basinscope.analyze_diff(store, directory / "other.zarr")
    basinscope.analyze_detours(store, [("<i>0", 15)], k=12)
    basinscope.inject_interpolate(store, [("<i>0", 15)], max_new_tokens=5, **model_option)
    basinscope.inject_ablate(store, sae, HOSTILE_TEXT, direction="yz", top=2, max_new_tokens=2, **model_option)
    basinscope.inject_drift(store, steps=3, draws=2, by="group", **model_option)
    basinscope.inject_lens(store, by="basin", **model_option)
    basinscope.inject_lens(store, where="id=17", **model_option)
    basinscope.inject_lens(store, target_column="group", answer_prefix="", **model_option)
    basinscope.inject_patch(store, [(11, 21)], position=-1, target="x", **model_option)
    boundary_options = {"by": "group", "between": ["y", "z"], "count": 2, **model_option}
    basinscope.inject_boundary(store, **boundary_options)
    basinscope.inject_walls(store, sae, top=2, **boundary_options)
    basinscope.inject_alignment(store, sae, direction="yz", top=2, **boundary_options)
    steering_options = {"prompts": HOSTILE_TEXT, "target": "x", **model_option}
    basinscope.inject_sweep(store, "probed", **steering_options)
    basinscope.inject_plane(store, ["<i>0", 15, 25], steps=3, **model_option)
    basinscope.inject_distance(store, fraction=0.8, layer="1-2", **steering_options)
    basinscope.inject_swap(store, "yz", **steering_options)
    basinscope.inject_damp(store, direction="yz", **steering_options)
    basinscope.inject_cross(store, alpha=2, **steering_options)
    basinscope.inject_generate(store, pushes=[("yz", 1, -2)], max_new_tokens=2, **steering_options)
    for name in "controls", "heads", "components", "dominance":
        getattr(basinscope, f"inject_{name}")(store, "yz", alpha=2, **steering_options)
    for name in "threshold", "temperature":
        getattr(basinscope, f"inject_{name}")(store, "yz", fraction=0.8, layer="1-2", reverse=True, **steering_options)
    return directory, basinscope.write_report(store, directory / "page.html")
