"""Both studies: reference values on real models, and every experiment on tiny ones."""

from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import basinscope
from basinscope.analysis.data.current_basins import resolve_groups
from basinscope.analysis.data.pairs import sample_contrasting_pairs
from basinscope.analysis.data.pipeline import load_dataset
from basinscope.analysis.data.selection import Selection
from basinscope.model.engine import Engine
from basinscope.store.opening import open_store
from basinscope.studies.findings import load_bundled_prompts
from tests.support.real_models import GPT2, PYTHIA
from tests.support.tiny_saes import save_sae

pytestmark = pytest.mark.slow

FOLD_EXPERIMENTS = "dose logit-gap random swap context asymmetry depth distance damping heads components "
FOLD_EXPERIMENTS += "independence dominance split-brain inception exponent"
BASIN_EXPERIMENTS = "compass layers atlas basins detours local interpolation trajectories attractors ablation walls "
BASIN_EXPERIMENTS += "boundary sharpness geodesic alignment compare control"

PROBABILITY_TOL, LOGIT_TOL, THRESHOLD_TOL, COUNT_TOL = 0.002, 0.02, 0.2, 0
# The experiment, the prefix of the quantity, the absolute tolerance, and the values from plain hooks.
GPT2_REFERENCE = [
    ("dose", "8+8", PROBABILITY_TOL, [0.8832, 0.8780, 0.0011]),
    ("logit-gap", "4+4", LOGIT_TOL, [3.80, 4.07, 3.90, -0.85, -7.05]),
    ("random", "random", COUNT_TOL, [0]),
    ("swap", "8+8", PROBABILITY_TOL, [0.0327, 0.0818, 0.0016, 0.0008]),
    ("context", "8+8", THRESHOLD_TOL, [12.31, 23.12, 25.36, 27.47, 28.35, 29.99]),
    ("context", "baseline", PROBABILITY_TOL, [0.782, 0.414, 0.883, 0.682, 0.592, 0.643]),
    ("asymmetry", "4+4", THRESHOLD_TOL, [24.40, 22.47, 10.97, np.nan, 58.76, 77.47, 114.29, 90.65]),
    ("asymmetry", "mean create", THRESHOLD_TOL, [(24.40 + 22.47 + 10.97) / 3]),
    ("asymmetry", "8+8", PROBABILITY_TOL, [0.0002, 0.9233]),
    (
        "depth",
        "4+4, threshold at",
        THRESHOLD_TOL,
        [50.99, 43.54, 26.40, 24.40, 30.63, 32.37, 29.87, 36.18, 39.21, 55.91, 85.67, 102.18],
    ),
    ("depth", "8+8, same site, L", PROBABILITY_TOL, [0.8763, 0.1009]),
    (
        "depth",
        "8+8, same site, t",
        THRESHOLD_TOL,
        [32.61, 35.26, 26.20, 27.20, 28.13, 30.77, 30.34, 32.94, 40.13, 47.53, 74.54, 126.1],
    ),
    ("distance", "8+8 same-site threshold ÷", THRESHOLD_TOL, [27.2 / 4.79]),
    ("damping", "projection", LOGIT_TOL, [7.44, 3.22, -2.65]),
    ("heads", "L2", COUNT_TOL, [1, 2, 1, 1, 1, 1]),
    ("components", "8+8", PROBABILITY_TOL, [0.4679, 0.0111, 0.0014, 0.0011, 0.0435, 0.5539]),
    ("independence", "cosine", PROBABILITY_TOL, [-0.113]),
    ("dominance", ("neighbours", "L2", "pairs of 66"), PROBABILITY_TOL, [11, 0.0490, 50]),
    ("split-brain", "continuations of 20", COUNT_TOL, [19]),
    ("inception", "4+4", PROBABILITY_TOL, [0.8563, 0.5514, 0.0186, 0.0010, 0.0098]),
    ("exponent", "4+4", THRESHOLD_TOL, [30.35, 33.66, 30.64, 26.01, 21.48, 17.02, 10.74]),
    ("exponent", "δ", LOGIT_TOL, [0.403, 0.64]),
    (
        "exponent",
        ("no push, T = 0.5", "no push, T = 2", "no push, T = 3", "no push, T = 5"),
        PROBABILITY_TOL,
        [0.8888, 0.6305, 0.2464, 0.0593],
    ),
]
REFERENCE = {
    GPT2: GPT2_REFERENCE,
    PYTHIA: [
        ("dose", "8+8, L3, α = 0", PROBABILITY_TOL, [0.4730]),
        ("depth", "8+8, halving", THRESHOLD_TOL, [5.24, 3.06, 2.57, 2.35, 2.33, 2.28]),
    ],
    "openai-community/gpt2-medium": [
        ("dose", ("8+8, L6, α = 0", "first four"), PROBABILITY_TOL, [0.9362, 0.8889, 0.1047]),
        ("exponent", "first-four", THRESHOLD_TOL, [33.63, 29.82, 24.26, 16.32, 6.32]),
        ("exponent", "δ", LOGIT_TOL, [0.56]),
    ],
}


def get_measured_values(rows, experiment, prefix):
    return rows["measured"][(rows["experiment"] == experiment) & rows["quantity"].str.startswith(prefix)].tolist()


def assert_verdicts_have_rules(rows):
    claims = rows.dropna(subset="claim")
    assert set(claims["verdict"]) <= {"holds", "does not hold", "cannot tell"} and claims["rule"].notna().all()
    assert claims["measured"][claims["verdict"] == "does not hold"].notna().all()


@pytest.mark.parametrize("name", REFERENCE)
def test_fold_study_matches_reference_values(tmp_path, data, name):
    table = pd.read_csv(data / "fold_prompts.csv")
    if name != GPT2:
        table = table[table["group"].str.contains(r"^(?:small-)?(?:structural|numerical|probe)")]
    rows = basinscope.study_fold(tmp_path, model=name, prompts=table, draws=int(name == GPT2), figures=False).rows
    for experiment, prefix, tolerance, values in REFERENCE[name]:
        assert get_measured_values(rows, experiment, prefix)[: len(values)] == pytest.approx(
            values, abs=tolerance, nan_ok=True
        )
    assert rows["published"].count() > 30 if name == GPT2 else rows["published"].count() == 1


def test_fold_study_runs_on_bundled_prompts_and_resumes(tmp_path, cli, monkeypatch):
    command = ["study", "fold", "--model", GPT2, "--out", tmp_path, "--draws", 0]
    rows = pd.DataFrame(cli(*command, "--json").json["rows"])
    assert " ".join(rows["experiment"].unique()) == FOLD_EXPERIMENTS
    assert get_measured_values(rows, "dose", "8+8")[0] == pytest.approx(0.8832, abs=PROBABILITY_TOL)
    assert_verdicts_have_rules(rows)
    figure_names = {path.stem for path in (tmp_path / "figures").iterdir()}
    assert figure_names >= {"dose-response", "depth", "asymmetry", "dominance", "heads", "exponent"}
    monkeypatch.setattr(Engine, "__init__", None)
    assert "flips sharply" in cli(*command, "--no-figures").out


@pytest.mark.parametrize(("family", "options"), [("gemma3_text", {}), ("mamba", {"target": "a", "against": "b"})])
def test_fold_study_has_no_published_values_for_other_models(tmp_path, checkpoint, family, options):
    result = basinscope.study_fold(tmp_path, model=checkpoint(family), draws=2, figures=False, **options)
    rows = result.rows
    assert " ".join(rows["experiment"].unique()) == FOLD_EXPERIMENTS and rows["published"].isna().all()
    failed = set(rows["experiment"][rows["quantity"] == "not measured"])
    assert failed == ({"heads", "components", "exponent"} if family == "mamba" else set())
    assert_verdicts_have_rules(rows)


def test_roles_are_normalized_and_missing_roles_skip_experiments(tmp_path, llama):
    table = load_bundled_prompts("fold").query("group in ['structural', 'numerical', 'probe']")
    result = basinscope.study_fold(tmp_path, model=llama, prompts=table.assign(group=table["group"].str.title() + " "))
    assert set(result.rows["experiment"]) == {"dose", "random", "swap", "asymmetry", "depth", "distance", "components"}
    assert "heads" in result.summary["skipped"] and "'context'" in result.summary["notes"][-1]
    with pytest.raises(basinscope.InputError, match="structural, numerical and probe"):
        basinscope.study_fold(tmp_path, model=llama, prompts=table.query("group != 'numerical'"))


@pytest.fixture
def fast_options(monkeypatch, checkpoint):
    train = basinscope.sae_train
    monkeypatch.setattr(basinscope, "sae_train", lambda *args, **options: train(*args, steps=20, k=8, **options))
    return {"other_model": checkpoint("gpt2"), "generate": 4}


def test_basin_study_runs_every_experiment_and_resumes(tmp_path, llama, fast_options, monkeypatch):
    table = load_bundled_prompts("prompts").groupby("group").head(10)
    table["text"] = table["id"] + 40 * table["group"].str[0]  # so that a random model forms basins
    options = {"model": llama.name, "prompts": table, "toward": "group=story", "away": "group=fact", **fast_options}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(basinscope, "analyze_local", Mock(side_effect=KeyboardInterrupt))
        basinscope.study_basins(tmp_path, figures=False, **options)
    rows = basinscope.study_basins(tmp_path, **options).rows
    assert " ".join(rows["experiment"].unique()) == BASIN_EXPERIMENTS and "not measured" not in set(rows["quantity"])
    assert_verdicts_have_rules(rows)
    dataset = load_dataset(open_store(tmp_path / "store.zarr"), Selection(None))
    expected_pairs, _ = sample_contrasting_pairs(dataset, resolve_groups(dataset), 3)
    pairs = pd.read_csv(tmp_path / "tables/interpolation.csv")[["a", "b"]].drop_duplicates()
    assert pairs.to_numpy().tolist() == expected_pairs
    basins = basinscope.analyze_basins(tmp_path / "store.zarr").summary["basins"]
    assert get_measured_values(rows, "basins", "basins")[0] == basins and len(
        pd.read_csv(tmp_path / "findings.csv")
    ) == len(rows)
    assert len(list((tmp_path / "figures").iterdir())) > 20
    monkeypatch.setattr(Engine, "__init__", None)
    basinscope.analyze_basins(tmp_path / "store.zarr", eps=1e6)
    assert basinscope.study_basins(tmp_path, figures=False, **options).rows.equals(rows)
    assert basinscope.analyze_centroids(tmp_path / "store.zarr").parameters["eps"] == 1e6
    with pytest.raises(basinscope.InputError, match="`overwrite`"):
        basinscope.study_basins(tmp_path, figures=False, **{**options, "other_model": llama.name})
    assert str(tmp_path.parent) not in (tmp_path / "report.html").read_text("utf-8")


def test_basin_study_accepts_text_file_chat_template_and_sae(tmp_path, llama, fast_options):
    (tmp_path / "p.txt").write_text("\n".join(f"Count to {number}" for number in range(14)))
    save_sae(tmp_path / "sae")
    options = {"prompts": tmp_path / "p.txt", "chat": True, "sae": tmp_path / "sae", "figures": False, **fast_options}
    result = basinscope.study_basins(tmp_path / "out", model=llama, **options)
    rows = result.rows
    assert " ".join(rows["experiment"].unique()) == BASIN_EXPERIMENTS and not list((tmp_path / "out").glob("sae-*"))
    assert get_measured_values(rows, "basins", "basins")[0] == 1 and "bundled" in " ".join(result.summary["notes"])
    unmeasured = rows[rows["quantity"] == "not measured"]
    assert unmeasured["experiment"].tolist() == ["walls", "boundary", "sharpness", "geodesic", "alignment"]
    assert set(unmeasured["verdict"]) == {"cannot tell"}
    assert_verdicts_have_rules(rows)
