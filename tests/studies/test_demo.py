"""The demo, on its real model."""

import shlex

import pytest

from basinscope.studies.findings import load_bundled_prompts


def test_last_word_does_not_identify_topic():
    table = load_bundled_prompts("topics")
    assert table["group"].value_counts().tolist() == [25] * 8 and table["id"].is_unique
    topics_by_last_word = table.groupby(table["text"].str.split().str[-1])["group"]
    assert (topics_by_last_word.nunique() > 1)[topics_by_last_word.size() > 2].all()


@pytest.mark.slow
def test_demo_finds_topics_and_its_suggested_commands_succeed(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = cli("demo")
    assert output.code == 0
    for text in "1. Clusters", "model-written", "Across clusters", "Within one cluster", "4. Features":
        assert text in output.out
    summary = cli("demo", "--json").json["summary"]
    clusters = summary["clusters"]
    assert clusters["clusters"] >= 4 and clusters["ari_with_groups"] > 0.6 and clusters["explained_by_form"] < 0.3
    assert summary["each_pair"][0]["kind"] == "across" and summary["each_pair"][0]["flips"]
    assert summary["markers"] and summary["ari_with_groups"] < clusters["ari_with_groups"]
    assert (tmp_path / summary["map"]).stat().st_size > 10_000
    report = (tmp_path / summary["report"]).read_text("utf-8")
    assert (
        1e6 < len(report) < 8e6 and f"<h1>{clusters['clusters']} clusters at layer {clusters['layer']}</h1>" in report
    )
    (tmp_path / "YOUR_PROMPTS.csv").write_text("text\nHello")
    for line in output.out.partition("Try next\n")[2].splitlines():
        assert cli(*shlex.split(line)[1:]).code == 0, line
