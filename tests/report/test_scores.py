"""The page's scores are those of the vectors that each fit came from, and shade a prompt's tokens."""

import base64
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest

import basinscope
from basinscope.report.explorer import scores
from basinscope.store.opening import open_store
from tests.report.browser import PHONE_SIZE
from tests.report.conftest import HOSTILE_TEXT

pytestmark = pytest.mark.slow

TOKEN_SCORE = "score: monitor.safetensors (layer 1, highest token)"


@pytest.fixture(scope="module")
def scored_store(tmp_path_factory, llama):
    """A direction of means, and the scores of its exported file for every token. Under 10 prompts skip the analyses."""
    directory = tmp_path_factory.mktemp("scores")
    table = pd.DataFrame({"text": [f"😀 {HOSTILE_TEXT}", *(f"{n} {'xy'[n % 2] * (3 + n)}" for n in range(1, 8))]})
    table = table.assign(
        secret=["a", "b"] * 4, conversation=np.repeat(["private-1", "private-2"], 4), turn=[1, 2, 3, 4] * 2
    )
    basinscope.capture_prompts(table, llama, store := directory / "run.zarr", layer=1, tokens=["last", "mean", "all"])
    basinscope.analyze_direction(store, "secret=a", "secret=b", tokens="mean", name="means")
    basinscope.direction_export(store, "means", directory / "monitor.safetensors")
    basinscope.analyze_score(store, "means")
    basinscope.analyze_score(store, directory / "monitor.safetensors", tokens="all")
    return store


def compute_token_scores(store):
    """One array per prompt, without its first token."""
    opened = basinscope.open(store)
    values = opened.vectors(1, tokens="all") @ opened.direction("means", 1)
    return [part[1:] for part in np.split(values, open_store(store).tokens.offsets[1:-1])]


def write_page_data(store, path, **options):
    basinscope.write_report(store, path, **options)
    return json.loads(re.search('type="application/json">(.*?)</script>', path.read_text("utf-8"))[1])


def decode_array(encoded):
    return np.frombuffer(base64.b64decode(encoded["base64"]), encoded["typedArray"].removesuffix("Array").lower())


def test_direction_of_means_scores_means_on_a_map_of_last_tokens(scored_store, tmp_path):
    data, store = write_page_data(scored_store, tmp_path / "page.html"), basinscope.open(scored_store)
    ((score,),), (result,) = [layer["scores"] for layer in data["layers"]], data["scores"]
    assert (data["layers"][0]["tokens"], score["tokens"]) == ("last", "mean")
    expected = store.vectors(1, tokens="mean") @ store.direction("means", 1)
    assert decode_array(score["values"]) == pytest.approx(expected, abs=1e-4)
    assert decode_array(result["values"]) == pytest.approx(list(map(max, compute_token_scores(scored_store))), abs=1e-4)


def test_map_of_tokens_has_the_score_of_each_token(scored_store, tmp_path):
    data = write_page_data(scored_store, tmp_path / "page.html", tokens="all")
    expected = np.concatenate([[np.nan, *values] for values in compute_token_scores(scored_store)])
    for score in data["layers"][0]["scores"][0], data["scores"][0]:
        assert decode_array(score["values"]) == pytest.approx(expected, abs=1e-4, nan_ok=True)


def test_omitted_columns_reach_the_page_through_no_score(scored_store, tmp_path):
    data = write_page_data(scored_store, page := tmp_path / "page.html", columns="none")
    assert not data["layers"][0]["scores"] and [score["name"] for score in data["scores"]] == ["monitor.safetensors"]
    content = page.read_text("utf-8")
    assert "--using monitor.safetensors" in content and "--using means" not in content and "private-1" not in content


def test_score_saved_as_a_column_is_embedded_only_as_that_column(scored_store, tmp_path):
    store = shutil.copytree(scored_store, tmp_path / "run.zarr")
    basinscope.analyze_score(store, scored_store.parent / "monitor.safetensors", name="risk")
    data = write_page_data(store, tmp_path / "page.html", columns="none")
    assert not data["columns"] and [score["tokens"] for score in data["scores"]] == ["highest token"]


def test_tokens_are_shaded_by_their_scores(browser, scored_store, tmp_path):
    basinscope.write_report(scored_store, tmp_path / "page.html")
    page, token_scores = browser.open(tmp_path / "page.html"), compute_token_scores(scored_store)
    page.click("#prompts tbody tr", 3)
    page.click("#details p .link")
    assert page.get_text("#color option:checked") == TOKEN_SCORE
    tokens = page.evaluate(
        "[...document.querySelectorAll('#point-text .token')].map((t) => [t.textContent, +t.title, t.className])"
    )
    texts, values, classes = zip(*tokens, strict=True)
    assert list(texts) == open_store(scored_store).tokens.get_token_texts(3)[1:]
    assert values == pytest.approx(token_scores[3], rel=0.01)
    median = np.median(np.concatenate(token_scores))
    assert ["low" in name for name in classes] == (token_scores[3] < median - 1e-6).tolist()

    page.click("#prompts tbody tr", 0)
    assert page.evaluate("document.getElementById('point-text').textContent") == f"😀 {HOSTILE_TEXT}"
    assert page.get_texts("#point-text .token")[0] == "😀" and not page.find_all("#point-text :not(div, span)")
    page.set_size(PHONE_SIZE)
    page.wait_until(lambda: page.evaluate("document.documentElement.scrollWidth <= innerWidth"))


def test_shading_is_limited_to_the_prompts_of_highest_score(browser, scored_store, tmp_path, monkeypatch):
    token_scores = compute_token_scores(scored_store)
    order = np.argsort([-max(values) for values in token_scores]).tolist()
    monkeypatch.setattr(scores, "MAX_SHADED_TOKENS", sum(len(token_scores[row]) for row in order[:3]))
    shading = write_page_data(scored_store, tmp_path / "page.html")["scores"][0]["shading"]
    assert np.unique(decode_array(shading["prompts"])).tolist() == sorted(order[:3])
    page = browser.open(tmp_path / "page.html")
    page.select_option("color", TOKEN_SCORE)
    page.click("#prompts tbody tr", order[-1])
    assert "limited to the 3 prompts of highest score" in page.get_text("#details") and not page.find_all(".token")
