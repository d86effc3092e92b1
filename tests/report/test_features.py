"""The feature panel shows the stored codes, and colors the map by them."""

import shutil

import numpy as np
import pandas as pd
import pytest
from selenium.webdriver import Keys

import basinscope
from basinscope.analysis.features import featured
from basinscope.report.explorer import features
from basinscope.store.opening import open_store
from tests.report.browser import PHONE_SIZE
from tests.report.conftest import HOSTILE_TEXT
from tests.report.test_scores import decode_array, write_page_data
from tests.support.tiny_saes import save_sae

pytestmark = pytest.mark.slow

TEXTS = [f"a😀{HOSTILE_TEXT}", *(f"{n} {'xy'[n % 2] * (3 + n)}" for n in range(1, 8))]
GROUPS = np.array([HOSTILE_TEXT[:70], "plain"] * 4)  # longer labels are free text, which the page omits


@pytest.fixture(scope="module")
def atlas_store(tmp_path_factory, llama):
    """A store, and each prompt's codes without its first token. Under 10 prompts skip the report's analyses."""
    directory = tmp_path_factory.mktemp("features")
    save_sae(sae := directory / "sae", "topk", metadata={"neuronpedia_id": "tiny/1-res"})
    table = pd.DataFrame({"id": ["<i>0", *range(1, 8)], "text": TEXTS, "secret": GROUPS})
    basinscope.capture_prompts(table, llama, store := directory / "run.zarr", layer=1, tokens=["last", "all"], sae=sae)
    basinscope.sae_atlas(store, tokens="all", by="secret")
    codes = basinscope.open(store).codes(tokens="all").toarray()
    return store, [part[1:] for part in np.split(codes, open_store(store).tokens.offsets[1:-1])]


def test_reader_searches_reads_and_colors_by_a_feature(browser, atlas_store, llama, tmp_path):
    store, codes = shutil.copytree(atlas_store[0], tmp_path / "run.zarr"), atlas_store[1]
    peaks = np.array([values.max(axis=0) for values in codes])
    feature = int(np.flatnonzero((peaks.argmax(axis=0) == 0) & np.isin((peaks > 0).sum(axis=0), [3, 4, 5]))[0])
    values, order = peaks[:, feature], np.argsort(-peaks[:, feature], kind="stable")[: (peaks[:, feature] > 0).sum()]
    lens = basinscope.inject_lens(store, sae=atlas_store[0].parent / "sae", features=[feature], top=4, model=llama)
    basinscope.sae_atlas(store, tokens="last")
    basinscope.write_report(store, tmp_path / "page.html")
    page, active_count = browser.open(tmp_path / "page.html"), peaks.any(axis=0).sum()
    assert f"embeds {active_count} of the {active_count} active features" in page.get_text("#feature-selection")

    page.type_text("#feature-search", str(feature))
    assert page.get_text("#feature h3").startswith(f"Feature {feature} ")
    assert page.find("#feature a").get_attribute("href") == f"https://neuronpedia.org/tiny/1-res/{feature}"
    assert page.evaluate("args[0].map(JSON.parse)", page.get_texts("#feature .chips bdi")) == list(lens.rows["token"])
    assert list(map(float, page.get_texts(".example .count"))) == pytest.approx(values[order], rel=0.01)
    assert page.get_text(".example .text").strip("…") in TEXTS[0]
    assert page.get_texts(".example mark")[1:] == [TEXTS[row][codes[row][:, feature].argmax()] for row in order[1:]]
    titles = page.evaluate(
        "[...document.querySelectorAll('.example')[1].querySelectorAll('.token')].map((t) => t.title)"
    )
    expected = codes[order[1]][:, feature]
    assert list(map(float, titles)) == pytest.approx(expected[expected > 0], rel=0.01)
    counts = pd.Series(values > 0).groupby(GROUPS).sum().sort_values(ascending=False)
    assert page.get_texts(".frequency .count") == [f"{count} of 4" for count in counts if count]

    page.click("#color-by-feature")
    assert page.get_legend()["inactive"] == str(8 - len(order))
    assert [float(row[f"feature {feature}"]) for row in page.download_rows()] == pytest.approx(values, rel=1e-5)
    page.click(".example button")
    assert page.get_text("#point-id") == "<i>0" and page.get_text("#point-text") == TEXTS[0]
    titles = [float(token.get_attribute("title")) for token in page.find_all("#point-text .token")]
    assert max(titles) == pytest.approx(values[0], rel=0.01)
    page.click("#point-features button")
    assert page.get_text("#feature h3").startswith(f"Feature {peaks[0].argmax()} ")
    following = page.get_text('#feature-list li:has([aria-pressed="true"]) + li b')
    page.press_keys(Keys.ARROW_DOWN)
    assert page.get_text("#feature h3").startswith(f"Feature {following} ")

    page.type_text("#feature-search", "<img src=x")
    assert HOSTILE_TEXT[:20] in page.get_text("#feature-list small") and page.find_all("#feature-list li")
    assert not page.find_all("#features img, #features script, #feature b") and page.driver.title != "1"
    page.type_text("#feature-search", "no such text")
    assert page.get_text("#feature-status").startswith("No embedded feature matches.")
    page.type_text("#feature-search", Keys.BACKSPACE)
    page.select_option("feature-atlas", page.get_options("feature-atlas")[1])
    assert len(page.find_all("#feature-list li")) == np.any([values[-1] for values in codes], axis=0).sum()
    page.select_option("feature-atlas", page.get_options("feature-atlas")[0])
    page.set_size(PHONE_SIZE)
    page.wait_until(lambda: page.evaluate("document.documentElement.scrollWidth") <= PHONE_SIZE[0])


def test_map_of_tokens_has_the_activation_of_each_token(atlas_store, tmp_path):
    store, codes = atlas_store
    (atlas,) = write_page_data(store, tmp_path / "page.html", tokens="all")["atlases"]
    expected = np.concatenate([np.pad(values, ((1, 0), (0, 0)), constant_values=np.nan) for values in codes])
    assert decode_array(atlas["isRead"]).tolist() == np.isfinite(expected[:, 0]).tolist()
    for feature in atlas["features"]:
        values = expected[:, feature["index"]]
        assert decode_array(feature["points"]).tolist() == np.flatnonzero(values > 0).tolist()
        assert decode_array(feature["values"]).tolist() == values[values > 0].tolist()
        assert all(values[example["point"]] == example["activation"] for example in feature["examples"])


def test_page_is_bounded_and_embeds_requested_features_first(atlas_store, tmp_path, monkeypatch):
    store, options = shutil.copytree(atlas_store[0], tmp_path / "run.zarr"), {"tokens": "all", "where": "secret=plain"}
    monkeypatch.setattr(featured, "MAX_FEATURED", 5)
    result = basinscope.sae_atlas(store, **options)
    basinscope.sae_atlas(store, features=(requested := int(result.rows["feature"].iloc[-1])), **options)
    monkeypatch.setattr(features, "MAX_ACTIVATIONS", 2 * 40)
    whole, subset = write_page_data(store, tmp_path / "page.html")["atlases"]
    assert 32 < sum(len(decode_array(feature["points"])) for feature in whole["features"]) <= 40
    assert [feature["index"] for feature in subset["features"]] == [requested, *result.summary["featured"]]
    assert decode_array(subset["isRead"]).tolist() == (GROUPS == "plain").tolist()


def test_atlas_of_an_omitted_column_or_a_replaced_sae_is_left_out(atlas_store, tmp_path):
    store = shutil.copytree(atlas_store[0], tmp_path / "run.zarr")
    assert not write_page_data(store, page := tmp_path / "page.html", columns="none")["atlases"]
    assert "--by secret" not in page.read_text("utf-8")
    save_sae(tmp_path / "sae", "topk", seed=1)
    basinscope.sae_encode(store, tmp_path / "sae", overwrite=True)
    assert not write_page_data(store, page)["atlases"] and "--by secret" not in page.read_text("utf-8")


def test_packed_subset_has_the_lens_tokens_of_its_features(atlas_store, llama, tmp_path):
    store = shutil.copytree(atlas_store[0], tmp_path / "run.zarr")
    basinscope.inject_lens(store, sae=atlas_store[0].parent / "sae", method="logit", model=llama)
    basinscope.pack(store, tmp_path / "run.zip", tokens="all")
    (atlas,) = write_page_data(tmp_path / "run.zip", tmp_path / "page.html")["atlases"]
    assert all(feature["lens"] for feature in atlas["features"])


def test_atlas_of_unlabeled_prompts_is_embedded(atlas_store, tmp_path):
    store = shutil.copytree(atlas_store[0], tmp_path / "run.zarr")
    basinscope.annotate(store, pd.DataFrame({"id": ["1"], "group": ["a"]}))
    result = basinscope.sae_atlas(store, where="id=2")
    (atlas,) = write_page_data(store, tmp_path / "page.html")["atlases"]
    assert [feature["index"] for feature in atlas["features"]] == result.summary["featured"]
