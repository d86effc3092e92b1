"""The report's headline, sections and commands, and the notebook representations of stores and results."""

import json
import re
import shlex
import shutil
from html import unescape

import numpy as np
import pandas as pd
import pytest

import basinscope
from basinscope.core.methods import get_method, list_reported_methods
from basinscope.report.headline import build_headline
from basinscope.report.saved_results import Omissions, list_shown_results
from basinscope.store.backends.documents import write_document
from basinscope.store.opening import open_store
from basinscope.store.result_files import write_result_file
from tests.support.figures import assert_figure_shows


def read_section(path, name):
    return unescape(re.search(rf'<section id="{name}">(.*?)</section>', path.read_text("utf-8"), re.DOTALL)[1])


def list_titles(path, section_name):
    return re.findall("<h3>(.*?)</h3>", read_section(path, section_name))


def read_store_state(path):
    """Return the rows of each reported result by cache key, the directions, and the prompt table."""
    store = open_store(path)
    results = (result for result in store.results.list_current_results() if get_method(result.method).title)
    rows = {result.cache_key: json.loads(result.to_json())["rows"] for result in results}
    directions = {item.name: item.data for item in store.catalog.list_items("direction")}
    return rows, directions, store.prompts.to_dict("list")


def assert_commands_reproduce_store(cli, monkeypatch, store, page, directory):
    """Run the page's commands in order on a copy of `store` that has no results, columns or directions."""
    shutil.copytree(store, directory / store.name, ignore=shutil.ignore_patterns("results"))
    monkeypatch.chdir(directory)
    for command in re.findall(r"<pre>(basinscope .*?)</pre>", page.read_text("utf-8"), re.DOTALL):
        arguments = [word.replace("OTHER", store.name) for word in shlex.split(unescape(command))[1:]]
        result = cli(*arguments, "--json")
        assert result.code == 0, (command, result.err)
    (rows, directions, columns), expected = read_store_state(directory / store.name), read_store_state(store)
    assert rows.keys() == expected[0].keys()
    assert rows == expected[0] and directions == expected[1]
    assert {name: columns[name] for name in expected[2]} == expected[2]


@pytest.mark.slow
def test_every_method_has_section_and_commands_reproduce_results(full_report, cli, monkeypatch, tmp_path):
    directory, result = full_report
    html = (directory / "page.html").read_text("utf-8")
    absent = {method.name for method in list_reported_methods()} - set(result.summary["sections"])
    assert all(name == "clusters" or get_method(name).command.startswith("study ") for name in absent), absent
    assert not result.summary["notes"] and not result.summary["left_out"] and "The figure requires" not in html
    assert str(directory.parent) not in html
    for name in "sae", "other.zarr":
        shutil.copytree(directory / name, tmp_path / name)
    assert_commands_reproduce_store(cli, monkeypatch, directory / "run.zarr", directory / "page.html", tmp_path)


@pytest.mark.slow
def test_entries_are_titled_with_what_they_measured(full_report):
    page = full_report[0] / "page.html"
    assert list_titles(page, "scores") == [
        "Toward id=1 away from group=z, at layer 2, saved as one",
        "Toward group=y away from group=z, at layer 2, saved as yz",
    ]
    assert list_titles(page, "threshold")[0].startswith(
        "Direction yz, metric prob of 'x' past 0.8 × its baseline, at layers 1-2, on “</script>"
    )
    assert "--name yz" in read_section(page, "scores") and "--name probed --toward y" in read_section(page, "probe")


@pytest.mark.slow
def test_commands_recreate_dependent_columns_and_directions(clusters, cli, monkeypatch, tmp_path):
    basinscope.analyze_clusters(clusters, layer=1, resolution=5.0, draws=0)  # its column is replaced below
    basinscope.analyze_basins(clusters, layer=1, name="part")
    basinscope.analyze_clusters(clusters, layer=0, draws=0)
    basinscope.analyze_basins(clusters, layer=0, where="cluster=1", eps=5.5, name="part")
    basinscope.analyze_direction(clusters, "part=0", "cluster=2", name="d")
    basinscope.analyze_centroids(clusters, by="cluster")
    page = tmp_path / "page.html"
    assert not basinscope.write_report(clusters, page).summary["left_out"]
    assert_commands_reproduce_store(cli, monkeypatch, clusters, page, tmp_path / "copy")


@pytest.mark.slow
def test_basins_of_any_layer_have_figure_and_map_layer(tmp_path):
    vectors = np.random.default_rng(0).standard_normal((30, 12, 4))
    basinscope.import_vectors(vectors, store := tmp_path / "run.zarr")
    basinscope.analyze_basins(store, layer=5)
    summary = basinscope.write_report(store, page := tmp_path / "page.html").summary
    assert summary["layers"] == "0,2,5,7,9,11" and summary["findings"].endswith("at layer 5")
    assert list_titles(page, "basins") == [f"At layer {layer}" for layer in (5, 0, 2, 7, 9, 11)]
    assert read_section(page, "basins").count("<img") == 1


@pytest.mark.slow
def test_store_without_residual_stream_is_reported_at_its_site(cli, llama, prompts, monkeypatch, tmp_path):
    options = {"layer": 1, "site": ["heads", "mlp"], "tokens": ["last", "generated"], "generate": 2}
    basinscope.capture_prompts(prompts, llama, store := tmp_path / "run.zarr", **options)
    basinscope.analyze_direction(store, "group=a", "group=b", site="heads", name="d")
    page = tmp_path / "page.html"
    for site, tokens in ("heads", "last"), ("mlp", "generated"):
        basinscope.write_report(store, page, site=site, tokens=tokens)
        data = json.loads(re.search('type="application/json">(.*?)</script>', page.read_text("utf-8"))[1])
        layer = data["layers"][data["initial"]["layer"]]
        assert (layer["site"], layer["tokens"]) == (site, tokens)
        assert [(score["site"], score["tokens"]) for score in layer["scores"]] == [("heads", "last")]
    assert_commands_reproduce_store(cli, monkeypatch, store, page, tmp_path / "copy")


@pytest.mark.slow
def test_outdated_result_is_listed_as_left_out(clusters, tmp_path):
    basinscope.analyze_basins(clusters, name="part")
    basinscope.analyze_centroids(clusters, by="part")
    basinscope.analyze_basins(clusters, eps=1_000, name="part")
    left_out = basinscope.write_report(clusters, page := tmp_path / "page.html").summary["left_out"]
    assert left_out == ["1 saved result (centroids): outdated or corrupt."]
    assert left_out[0] in read_section(page, "left-out")


@pytest.mark.slow
def test_by_column_drives_headline_analyses(cli, clusters, tmp_path):
    table = basinscope.open(clusters).prompts.assign(side=["left"] * 60 + ["right"] * 30)
    basinscope.import_vectors(basinscope.open(clusters).vectors(), store := tmp_path / "s", prompts=table)
    assert "no column 'sid'" in cli("report", store, "--out", tmp_path / "p.html", "--by", "sid").get_error_line()
    summary = cli("report", store, "--out", tmp_path / "p.html", "--by", "Side", "--json").json["summary"]
    assert summary["findings"] == "2 groups by side at layer 0"
    results = open_store(store).results.list_current_results()
    methods = {result.method for result in results if result.parameters.get("by") == "side"}
    assert methods == {"centroids", "detours", "voids"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "embedded"),
    [
        ([], ["group", "author"]),
        (["--columns", "all"], ["group", "author", "notes"]),
        (["--columns", "Notes,author"], ["author", "notes"]),
        (["--columns", "none"], []),
        (["--columns", "none", "--by", "author"], ["author"]),
    ],
)
def test_only_selected_columns_reach_page(cli, clusters, tmp_path, options, embedded):
    labels = basinscope.open(clusters).prompts["group"]
    values = {"group": "secret_group_", "author": "secret_author_", "notes": "secret_notes_ " + "long " * 30}
    table = pd.DataFrame({"text": "prompt", **{name: prefix + labels for name, prefix in values.items()}})
    table.loc[0, "group"] = table["group"][0].upper()  # results quote both spellings in a note
    basinscope.import_vectors(basinscope.open(clusters).vectors(), store := tmp_path / "s", prompts=table)
    for analyze in basinscope.analyze_clusters, basinscope.analyze_project, basinscope.analyze_local:
        analyze(store)
    basinscope.analyze_compare(store, store, draws=3)
    basinscope.analyze_direction(store, "author=secret_author_a", "group=secret_group_b", name="d")
    basinscope.analyze_centroids(store, by="notes")
    summary = cli("report", store, "--out", tmp_path / "p.html", "--json", *options).json["summary"]
    assert (
        summary["columns"][:2] == ["id", "text"] and [name for name in summary["columns"] if name in values] == embedded
    )
    assert [name for name in values if f"secret_{name}" in (tmp_path / "p.html").read_text("utf-8")] == embedded
    assert any("not embedded" in sentence for sentence in summary["left_out"]) == (len(embedded) < 3)
    assert any("--columns" in note for note in summary["notes"]) == (not options)


@pytest.mark.slow
def test_every_cached_result_figure_shows_its_values(full_report):
    store = open_store(full_report[0] / "run.zarr")
    results = [*store.results.list_current_results(), basinscope.analyze_cosines(store)]
    results = {result.method: result for result in results if getattr(get_method(result.method), "plot", None)}
    assert len(results) >= 27
    for result in results.values():
        assert_figure_shows(result)


@pytest.mark.slow
def test_report_runs_missing_analyses_and_does_not_overwrite_other_file(cli, clusters, tmp_path):
    (page := tmp_path / "page.html").write_text("user data")
    assert "--overwrite" in cli("report", clusters, "--out", page).get_error_line() and page.read_text() == "user data"
    page.unlink()
    for _ in range(2):
        assert cli("report", clusters, "--out", page, "--json").json["summary"]["sections"][:2] == ["basins", "voids"]
    assert "A valley in density separates" in page.read_text("utf-8") and "3 of the 3 pairs" in page.read_text("utf-8")


@pytest.mark.slow
def test_headline_describes_current_basins(tmp_path):
    basinscope.import_vectors(np.random.default_rng(0).random((300, 2)), tmp_path / "s")
    store = open_store(tmp_path / "s")
    key = store.resolve_activation_key(None, None)
    assert "so they are one cluster" in " ".join(build_headline(store, key, 0).sentences)
    basin_count = basinscope.analyze_basins(store, eps=0.055).summary["basins"]
    headline = build_headline(store, key, 0)
    text = " ".join(headline.sentences)
    assert basin_count > 5 and headline.title.startswith(f"{basin_count} basins")
    assert "eps 0.055" in text and "may be fragments of one cluster" in text and "between 0 of the" in text
    basinscope.analyze_basins(store, eps=1e-6)
    assert build_headline(store, key, 0).title.startswith("0 basins")


def rewrite_result(file, key=None, summary=None, **origin_fields):
    """Write a result again with another origin, and under another `key` if one is given."""
    origin, result = file.read_origin().model_copy(update=origin_fields), file.read_result()
    result.summary = summary or result.summary
    write_result_file(file.files, key or file.key, origin, result)


@pytest.mark.slow
def test_malformed_result_is_omitted_or_escaped(clusters, tmp_path):
    store = open_store(clusters)
    basinscope.analyze_local(store)
    (file,) = store.results.list_files()
    rewrite_result(file, "interpolation-a", method="interpolation")
    rewrite_result(file, "sweep-a", {"<u>": "<u>", "notes": ["<u>"]}, method="sweep")
    write_document(file.files, "basins-a.json", {"method": "basins", "parameters": [], "summary": 3})
    assert "could not be read" in basinscope.write_report(store, tmp_path / "p.html").summary["left_out"][-1]
    assert "<u>" not in (tmp_path / "p.html").read_text("utf-8").partition("<script")[0]


@pytest.mark.slow
def test_notebook_html_is_escaped_and_conversions_match_store(full_report, tmp_path):
    import anndata

    store = basinscope.open(full_report[0] / "run.zarr")
    for html in store._repr_html_(), basinscope.analyze_centroids(store, by="group")._repr_html_():
        assert "<table" in html and "<img" not in html and "&lt;/script&gt;" in html
    array = store.to_xarray()
    assert array.shape == (4, 30, 32) and np.array_equal(array.sel(layer=2, prompt="7"), store.vectors(2)[7])
    assert np.allclose(
        array.sel(layer=1).groupby("group").mean().sel(group="y"), store.vectors(1)[10:20].mean(axis=0), atol=1e-5
    )
    store.to_anndata(1).write_h5ad(tmp_path / "a.h5ad")
    loaded = anndata.read_h5ad(tmp_path / "a.h5ad")
    assert np.array_equal(loaded.X, store.vectors(1)) and (loaded.obsm["sae"] != store.codes(1)).nnz == 0
    assert loaded.obs["text"].tolist() == store.prompts["text"].tolist() and loaded.obs_names[0] == "<i>0"


def test_result_of_another_version_of_its_method_is_left_out(clusters):
    store = open_store(clusters)
    basinscope.analyze_layers(store, layer=0, shuffles=0, draws=0)
    basinscope.analyze_local(store, draws=0)
    layers_file, local_file = store.results.list_files()
    rewrite_result(layers_file, release="0.3.9", version=get_method("layers").version - 1)
    rewrite_result(local_file, release="0.3.9")
    shown = list_shown_results(store, (), omissions := Omissions())
    assert [result.method for result in shown] == ["local"]
    assert basinscope.results(store).rows["status"].tolist() == ["outdated", "current"]
    assert omissions.format_sentences() == ["1 saved result (layers): outdated or corrupt."]
