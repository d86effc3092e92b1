"""Each guide runs once on the real model, and gives the values that it quotes."""

import re

import pandas as pd
import pytest

from tests.support.guides import DOCS, copy_example_files, read_guide, run_guide

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_example_files()


def test_exploration_guide(cli):
    capture, clusters, nearest, basins, report = run_guide(cli, "explore")
    page = read_guide("explore")

    assert f"has {capture['summary']['prompts']} prompts on eight topics" in page
    assert (clusters["summary"]["clusters"], clusters["summary"]["ari_with_groups"]) == (8, 1)
    assert any(f'"{", ".join(cluster["keywords"])}"' in page for cluster in clusters["summary"]["each_cluster"])
    assert [row["label"] for row in nearest["rows"]] == ["cooking"] * 3

    assert f"finds {basins['summary']['basins']} basins" in page
    assert basins["summary"]["ari_with_groups"] < 0.1 and basins["summary"]["explained_by_last_token"] > 0.8
    assert any("last token" in note for note in basins["summary"]["notes"])
    assert report["summary"]["findings"].startswith("8 clusters")


def test_monitor_guide(cli):
    _, probe, _, _, prompt_scores, token_scores, _ = (output["summary"] for output in run_guide(cli, "monitor"))
    page = read_guide("monitor")

    splits = pd.read_csv("examples/requests.csv")["split"]
    assert (
        f"has {len(splits)} requests: {sum(splits == 'train')} to train on, {probe['calibration_negatives']} negatives "
        f"to set the threshold, and {prompt_scores['prompts']} new ones"
    ) in page
    assert f"accuracy is {probe['accuracy']:.2f}, against {probe['text_baseline']:.2f} for" in page
    for scores, sentence in (
        (prompt_scores, "marks {} of the {} banking requests, and {} of the {} others"),
        (token_scores, "highest: {} of {}, and {} of {}."),
    ):
        hit_count = scores["flagged"] - scores["false_positives"]
        assert sentence.format(hit_count, scores["positives"], scores["false_positives"], scores["negatives"]) in page


def test_probe_guide(cli):
    _, layers, heads, probe = run_guide(cli, "probe")
    accuracies = {row["layer"]: row["accuracy"] for row in layers["rows"]}
    assert [accuracies[0], accuracies[5], layers["summary"]["text_baseline"]] == pytest.approx(
        [0.62, 0.98, 0.5], abs=0.01
    )
    assert (heads["summary"]["top_heads"][0], heads["summary"]["accuracy"]) == ("5.2", 1)

    (probe_row,) = pd.DataFrame(probe["rows"]).query("layer == 8 and test == 'test'").itertuples()
    assert (probe_row.accuracy, probe_row.text_baseline) == (1, 0.5)


def test_intervention_guide(cli):
    _, trace, _, _, sweep, controls = run_guide(cli, "intervene")
    lines = (DOCS / "guides" / "intervene.md").read_text("utf-8").replace(" to ", "|").splitlines()
    table_rows = [list(map(float, line.split("|")[1:-1])) for line in lines if re.match(r"\| \d", line)]
    recoveries = {(row["layer"], row["position"]): row["pooled_recovery"] for row in trace["rows"]}
    effects = pd.DataFrame(sweep["summary"]["each_alpha"]).set_index("alpha")
    for layer, *quoted_values in table_rows[:3]:
        assert [recoveries[layer, "span-last"], recoveries[layer, "last"]] == pytest.approx(quoted_values, abs=0.01)
    for alpha, *quoted_values in table_rows[3:]:
        actual = effects.loc[alpha, ["mean_change", "low", "high", "flip_rate", "kl"]].tolist()
        assert actual == pytest.approx(quoted_values, abs=0.01)
    assert (len(table_rows), sweep["summary"]["prompts"], len(controls["rows"])) == (6, 12, 301)
    assert [entry["p_value"] for entry in controls["summary"]["each_control"]] == pytest.approx([1 / 101] * 3)


def test_finetune_guide(cli):
    exec(re.search(r"```python\n(.*?)```", (DOCS / "guides" / "finetune.md").read_text("utf-8"), re.DOTALL)[1], {})
    *_, diff, lens = run_guide(cli, "finetune")
    page, summary = read_guide("finetune"), diff["summary"]
    quoted_values = re.search(r"At layer (\d+), .* is ([\d.]+) of .* cosine of (0\.\d+)", page).groups()
    actual_values = [summary[key] for key in ("layer", "relative_norm", "split_half_cosine")]
    assert actual_values == pytest.approx(list(map(float, quoted_values)), abs=0.01)
    quoted_tokens = set(re.findall(r'"(\w+)"', page.partition("The top tokens include")[2]))
    assert len(quoted_tokens) == 4 and quoted_tokens <= {row["token"].strip() for row in lens["rows"]}
