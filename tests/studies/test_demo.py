"""The demo, on its real model."""

import re
import shlex
from html import unescape

import pytest

import basinscope
from basinscope.studies.findings import load_bundled_prompts

TOPIC_PATTERNS = {
    "cooking": r"\b(pasta|salad|soup|garlic|bread|cheese|roasted|sauce)",
    "astronomy": r"\b(star|sun|moon|orbit|galax|planet)",
    "law": r"\b(court|jury|defendant|prosecut|crime|judge)",
}


def test_last_word_does_not_identify_topic():
    table = load_bundled_prompts("topics")
    assert table["group"].value_counts().tolist() == [25] * 8 and table["id"].is_unique
    topics_by_last_word = table.groupby(table["text"].str.split().str[-1])["group"]
    assert (topics_by_last_word.nunique() > 1)[topics_by_last_word.size() > 2].all()


@pytest.mark.slow
def test_demo_ends_on_readable_results_and_its_suggested_commands_succeed(cli, tmp_path, monkeypatch):
    def run_demo(*arguments, run=basinscope.demo, **options):
        results.append(run(*arguments, **options))
        return results[0]

    results = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(basinscope, "demo", run_demo)
    output = cli("demo")
    assert output.code == 0 and "model-written" in output.out, output.err
    summary, texts = results[0].summary, results[0].rows.fillna({"topic": "none"}).set_index("topic")["text"]
    clusters, page = summary["clusters"], unescape((tmp_path / summary["report"]).read_text("utf-8"))
    assert clusters["clusters"] >= 4 and clusters["ari_with_groups"] > 0.6 and clusters["explained_by_form"] < 0.3
    assert f"<h1>{clusters['clusters']} clusters at layer {clusters['layer']}</h1>" in page and len(page) < 8e6
    assert (tmp_path / summary["map"]).stat().st_size > 10_000 and '<section id="features">' in page
    features = {row["topic"]: row for row in summary["features"]}
    assert len(features) == len(summary["words"]) == 8
    for topic, pattern in TOPIC_PATTERNS.items():
        for words in summary["words"][topic], features[topic]["top_tokens"]:
            assert (match := re.search(pattern, " ".join(words).lower())) and match[0] in output.out, words
        assert [name for name, text in texts.items() if re.search(pattern, text.lower())] == [topic], texts.tolist()
        assert texts[topic] in output.out and f'<dd class="text">{texts[topic]}</dd>' in page
    (tmp_path / "YOUR_PROMPTS.csv").write_text("text\nHello")
    for line in output.out.partition("Try next\n")[2].splitlines():
        assert cli(*shlex.split(line)[1:]).code == 0, line
