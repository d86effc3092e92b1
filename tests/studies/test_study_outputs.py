"""The demo, the studies, the report and GraphML never replace a user's file or direction."""

import numpy as np
import pytest

import basinscope
from basinscope.studies.findings import load_bundled_prompts


@pytest.fixture
def fold_options(llama):
    table = load_bundled_prompts("fold").query("group in ['structural', 'numerical', 'probe']")
    return {"model": llama, "prompts": table, "draws": 0, "figures": False}


@pytest.mark.parametrize(
    ("function", "name"),
    [
        ("demo", "sae/cfg.json"),
        ("demo", "map.png"),
        ("demo", "report.html"),
        ("study_basins", "findings.csv"),
        ("study_fold", "findings.json"),
        ("study_fold", "report.html"),
    ],
)
def test_user_file_raises_before_model_loads(tmp_path, function, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("user data")
    with pytest.raises(basinscope.InputError, match="never replaced"):
        getattr(basinscope, function)(tmp_path, model=tmp_path / "missing-model", overwrite=True)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["user data"]


@pytest.mark.slow
def test_user_table_aborts_study(tmp_path, fold_options):
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/swap.csv").write_text("user data")
    with pytest.raises(basinscope.InputError, match="never replaced"):
        basinscope.study_fold(tmp_path, **fold_options)
    assert (tmp_path / "tables/swap.csv").read_text() == "user data"


@pytest.mark.slow
def test_study_preserves_user_direction_and_reproduces_findings(tmp_path, fold_options):
    expected, store = basinscope.study_fold(tmp_path, **fold_options).rows, tmp_path / "store.zarr"
    basinscope.analyze_direction(store, "group=probe", "group=numerical", name="8v8", overwrite=True)
    user_direction = basinscope.open(store).direction("8v8")
    assert basinscope.study_fold(tmp_path, **fold_options).rows.equals(expected)
    assert np.array_equal(basinscope.open(store).direction("8v8"), user_direction)


@pytest.mark.slow
def test_demo_ignores_and_preserves_current_basins(tmp_path, llama):
    expected = basinscope.demo(tmp_path, model=llama.name)
    basinscope.analyze_basins(tmp_path / "store.zarr", eps=1e-9)
    assert basinscope.demo(tmp_path, model=llama.name).to_json() == expected.to_json()
    assert basinscope.analyze_centroids(tmp_path / "store.zarr").parameters["eps"] == 1e-9


def test_graphml_and_report_cannot_overwrite_input(clusters, tmp_path):
    basinscope.pack(clusters, archive := tmp_path / "run.zip")
    (tmp_path / "page.html").symlink_to(archive)
    content = archive.read_bytes()
    with pytest.raises(basinscope.InputError, match="is the input"):
        basinscope.analyze_detours(archive, graphml=archive)
    with pytest.raises(basinscope.InputError, match="is the input"):
        basinscope.write_report(archive, tmp_path / "page.html", overwrite=True)
    assert archive.read_bytes() == content


def test_replacing_direction_requires_overwrite(clusters):
    for _ in range(2):
        basinscope.analyze_direction(clusters, "group=a", "group=b", name="d")
    original = basinscope.open(clusters).direction("d")
    with pytest.raises(basinscope.InputError, match="`overwrite`"):
        basinscope.analyze_direction(clusters, "group=b", "group=a", name="d")
    assert np.array_equal(basinscope.open(clusters).direction("d"), original)
    basinscope.analyze_direction(clusters, "group=b", "group=a", name="d", overwrite=True)
    assert np.allclose(basinscope.open(clusters).direction("d"), -original)
