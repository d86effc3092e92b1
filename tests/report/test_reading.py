"""What a reader of the page sees, finds, selects and downloads is what the store holds. Driven in Chromium."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from selenium.webdriver import Keys

import basinscope
from basinscope.plots.style import COLORS
from tests.report.browser import LAPTOP_SIZE, PHONE_SIZE

pytestmark = pytest.mark.slow

PROMPT_COUNT, OUTLIER, NOISE, DUPLICATES = 200, 199, 198, list(range(190, 198))
INTENTS = ["wrong_exchange_rate", "exchange_rate", "pin"]
NUMBERS = ["-5.63e-06", "+1E3", "-.5", "-2.", "-inf"]


def create_id(index):
    return f"a-long-name-of-the-source-file-{index}"


@pytest.fixture(scope="module")
def intents(tmp_path_factory):
    """A directory with a store and its pages, and the prompt table. Three adjacent blobs, and three odd points."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("intents")
    labels = np.repeat(range(3), [90, 60, 50])
    vectors = 8 * np.eye(12)[labels] + rng.standard_normal((PROMPT_COUNT, 12))
    vectors[DUPLICATES], vectors[NOISE], vectors[OUTLIER] = 12 * np.eye(12)[2], -9 * np.eye(12)[0], 1_000
    table = pd.DataFrame({"id": list(map(create_id, range(PROMPT_COUNT)))[::-1], "text": "prompt"})
    table["intent"] = np.array(INTENTS)[labels]
    table["sparse"] = np.where(np.arange(PROMPT_COUNT) < 14, rng.uniform(1, 2, PROMPT_COUNT), 0)
    table["infinite"] = [np.inf, *rng.random(PROMPT_COUNT - 1)]
    table["year"] = 2020 + rng.permutation(PROMPT_COUNT) * 0.0045
    table["effect"] = NUMBERS * (PROMPT_COUNT // len(NUMBERS))
    basinscope.import_vectors(vectors, store := directory / "run.zarr", prompts=table)
    basinscope.analyze_layers(store, k=3, draws=0)
    basinscope.analyze_basins(store, eps=4.5, draws=0)
    basinscope.analyze_clusters(store, draws=0)
    basinscope.write_report(store, directory / "page.html")
    return directory, table


@pytest.fixture
def page(browser, intents):
    return browser.open_or_reset(intents[0] / "page.html")


def get_colors(page):
    return page.evaluate("[...view.x.keys()].map((point) => view.grouping.getGroup(point).style.light)")


def get_selection(page):
    return sorted(page.wait_until(lambda: page.evaluate("[...(state.selection ?? [])]")))


def test_scale_gives_frequent_value_one_step_and_divides_the_rest(page, intents):
    page.select_option("color", "sparse")
    colors = pd.Series(get_colors(page))
    assert next(iter(page.get_legend().items())) == ("0", "186") and colors[14:].nunique() == 1
    assert colors[:14].nunique() >= 10 and colors[14] not in set(colors[:14])


def test_scale_gives_infinity_its_own_step_and_sorts_it_last(page, intents):
    page.select_option("color", "infinite")
    *finite, last = page.get_legend().items()
    assert last == ("inf", "1") and len(finite) == 12 and {count for _, count in finite} == {"16", "17"}
    column_index, ids = page.get_texts("#prompts th button").index("infinite"), intents[1]["id"]
    ascending = ids[intents[1]["infinite"].argsort()]
    for expected in ascending, ascending[::-1], ids:
        page.click("#prompts th button", column_index)
        assert page.get_table_ids() == expected[:50].tolist()


def test_scale_prints_the_digits_that_tell_its_ranges_apart(page, intents):
    page.select_option("color", "year")
    bounds = np.array([title.split(" to ") for title in page.get_legend()], dtype=float)
    assert len(bounds) == 12 and (np.diff(bounds, axis=0) > 0).all() and (np.diff(bounds, axis=1) > 0).all()
    assert bounds[[0, -1], [0, 1]] == pytest.approx(intents[1]["year"].agg(["min", "max"]).tolist(), abs=0.01)


def test_exact_group_and_exact_id_come_first(page, intents):
    page.select_option("color", "intent")
    page.type_text("#legend-search", "exchange_rate" + Keys.ENTER)
    assert list(page.get_legend()) == INTENTS[1::-1] and page.get_text("#matches") == "60 of 200 prompts"
    page.press_keys(Keys.ESCAPE)
    page.search(create_id(1))
    assert page.get_text("#matches") == "111 of 200 prompts" and page.get_table_ids()[0] == create_id(1)
    page.search("exchange_rate")
    assert page.get_table_ids()[0] == intents[1]["id"][90]


def test_escape_clears_selection_and_keeps_keyboard_focus(page):
    page.drag_box(page.get_pixels(list(range(10))))
    assert get_selection(page)
    page.evaluate("document.activeElement.blur()")
    page.press_keys(Keys.ESCAPE)
    assert page.get_text("#matches") == "200 prompts"

    page.search("pin")
    page.press_keys(Keys.ENTER, Keys.ESCAPE, Keys.DOWN)
    assert page.get_text("#matches") == "200 prompts" and page.get_text("#point-id") == create_id(199 - 151)
    page.search("pin")
    page.click("#filters button")
    assert page.evaluate("document.activeElement.id") == "matches"


def test_selection_omits_faded_points(page):
    page.search("pin")
    page.select_option("space", "PCA")
    page.drag_box(page.get_pixels(list(range(OUTLIER))))
    assert get_selection(page) == list(range(150, OUTLIER))


def test_shared_marker_is_larger_and_says_how_many_points_it_has(page):
    page.select_option("space", "PCA")
    sizes = page.evaluate("map.data.flatMap(({x, marker}) => Array.from(x, (_, i) => marker.size[i] ?? marker.size))")
    assert np.count_nonzero(np.array(sizes) > 1.6 * min(sizes)) == len(DUPLICATES)
    page.hover_over_point(DUPLICATES[0])
    assert "8 prompts share this marker" in page.get_text("#details")


def test_downloaded_and_saved_numbers_stay_numbers(page, intents, tmp_path):
    basinscope.Result("test", intents[1], {}).to_csv(tmp_path / "rows.csv")
    for source in io.StringIO(page.download_file("#download", "prompts.csv")), tmp_path / "rows.csv":
        assert pd.read_csv(source)["effect"][:5].tolist() == list(map(float, NUMBERS))


def test_outliers_are_not_counted_as_noise(page, intents):
    summary = basinscope.analyze_basins(intents[0] / "run.zarr", eps=4.5, draws=0).summary
    page.select_option("color", "basin")
    legend = page.get_legend()
    assert int(legend["noise"]) == summary["noise"] and legend["outliers (not on the map)"] == "1"


def test_clusters_have_detours_and_a_route_has_ends_and_a_list(page, intents):
    detours = basinscope.analyze_detours(intents[0] / "run.zarr", by="cluster", space="whitened").rows
    detours = detours.dropna(subset="ratio")
    options = page.get_options("path")[1:]
    assert len(set(options)) == len(detours) >= 3 and "Detour" in page.get_text("#findings")
    index, route = max(enumerate(detours["route"]), key=lambda item: len(item[1]))
    assert all(end[-3:] in options[index] for end in (route[0], route[-1]))
    page.select_option("path", options[index])
    assert page.get_texts("#route bdi") == route
    assert page.get_texts("#labels .step") == ["A", *map(str, range(1, len(route) - 1)), "B"]
    (expected,) = page.get_pixels([intents[1]["id"].tolist().index(route[0])])
    box = page.get_box("#labels .step")
    assert [box["x"] + box["width"] / 2, box["y"] + box["height"] / 2] == pytest.approx(expected, abs=2)
    page.click("#route button", -1)
    assert page.get_text("#point-id") == route[-1]


def test_terms_are_explained(page):
    page.click("#terms summary")
    assert "adjusted Rand index" in dict(zip(*map(page.get_texts, ("#terms dt", "#terms dd")), strict=True))["ARI"]


def test_image_of_map_has_legend(page):
    page.select_option("color", "intent")
    page.evaluate("""{
        const {fillText} = CanvasRenderingContext2D.prototype;
        window.drawnTexts = [];
        CanvasRenderingContext2D.prototype.fillText = function (text, ...position) {
            drawnTexts.push(text);
            fillText.call(this, text, ...position);
        };
    }""")
    image = imread(io.BytesIO(page.download_bytes(".modebar [data-title$='PNG']", "map.png")))[..., :3]
    legend = image[:, 2 * page.evaluate("map.clientWidth") :]
    has_color = [np.isclose(legend, to_rgb(color), atol=0.01).all(axis=2).any() for color in COLORS[:4]]
    assert has_color == [True, True, True, False]
    assert {"wrong_exchange_rate (90)", "exchange_rate (60)", "pin (49)"} <= set(page.evaluate("drawnTexts"))


def test_figures_take_the_background_of_each_theme(page):
    for expected in (255, 255, 255), (22, 24, 29):
        page.evaluate("document.querySelector('article img').scrollIntoView({block: 'center'})")
        image = 255 * imread(io.BytesIO(page.find("article img").screenshot_as_png))[..., :3]
        assert np.median(image, axis=(0, 1)) == pytest.approx(expected, abs=1) and np.ptp(image.mean(axis=2)) > 200
        page.click("#theme")


@pytest.mark.parametrize("size", [LAPTOP_SIZE, PHONE_SIZE], ids=["laptop", "phone"])
def test_details_of_a_clicked_row_are_on_the_screen_with_it(browser, intents, size):
    browser.open_or_reset(intents[0] / "page.html").set_size(size)
    browser.evaluate("scrollBy(0, document.querySelector('.prompts').getBoundingClientRect().top - 250)")
    browser.find_all("#prompts tbody td:nth-child(2)")[3].click()
    row, panel = browser.get_box("tr[aria-selected=true]"), browser.get_box("#details")
    assert browser.get_text("#point-id") == create_id(196)
    assert 40 < row["top"] < row["bottom"] <= panel["top"] + 1 and panel["bottom"] <= size[1] + 1
    browser.find("#details .close").click()
    assert browser.get_box("#details")["top"] < 0


def test_map_of_subtopics_selects_only_the_prompts_that_it_shows(browser, clusters, tmp_path):
    basinscope.analyze_clusters(clusters, layer=0, draws=0)
    result = basinscope.analyze_clusters(clusters, layer=0, where="cluster=0", name="subtopic", draws=0)
    basinscope.write_report(clusters, tmp_path / "page.html", by="subtopic", layer=0)
    members = np.flatnonzero(basinscope.open(clusters).prompts["id"].isin(result.rows["id"])).tolist()
    browser.open(tmp_path / "page.html").drag_box(browser.get_pixels(members))
    assert len(members) == 30 and get_selection(browser) == members
    assert "It omits 60 prompts" in browser.get_text("#caption")


def test_page_describes_basins_that_were_tuned_in_another_space_and_layer(browser, tmp_path):
    rng, labels = np.random.default_rng(0), np.repeat(range(2), 40)
    vectors = rng.standard_normal((80, 3, 2)) * [100, 0.01]
    vectors[:, 0, 1] += labels  # a gap that only standardizing reveals
    basinscope.import_vectors(vectors, store := tmp_path / "run.zarr")
    assert basinscope.analyze_basins(store, layer=0, draws=0).summary["basins"] == 1
    basinscope.analyze_basins(store, layer=0, space="standardized", eps=1.5, draws=0)
    basinscope.analyze_basins(store, layer=0, space="pca", eps=1_000, draws=0)
    basinscope.write_report(store, tmp_path / "page.html")
    assert browser.open(tmp_path / "page.html").get_text("h1") == "2 basins at layer 0"
    assert "eps 1.5, min_samples 5, in standardized space" in browser.get_text("#findings")
    assert [int(row["basin at layer 0"]) for row in browser.download_rows()] == labels.tolist()
    assert browser.get_text("#findings .note").endswith("under Basins: At layer 0, pca space, eps 1000.")


@pytest.fixture(scope="module")
def injections(tmp_path_factory, llama):
    """A page of injections on prompts with line breaks, a sweep, and a patch of 3 layers of over 40 positions."""
    store = tmp_path_factory.mktemp("injections") / "run.zarr"
    texts = [f"{letter * 40}\nend {letter}" for letter in "abcd"]
    basinscope.capture_prompts(pd.DataFrame({"text": texts}), llama, store, tokens=["last", "all"], layer=1)
    basinscope.analyze_direction(store, "id=0", "id=1", name="d")
    options = {"target": "x", "model": llama}
    sweep = basinscope.inject_sweep(store, "d", prompts=texts, **options)
    patch = basinscope.inject_patch(store, [(0, 1)], **options)
    for pair, is_joint in ((0, 2), False), ((0, 3), False), ((0, 3), True):
        basinscope.inject_patch(store, [pair], position="1-2", joint=is_joint, **options)
    basinscope.inject_interpolate(store, [(0, 1)], steps=3, max_new_tokens=1, model=llama)
    basinscope.write_report(store, store.with_name("page.html"), layer=1, tokens="all")
    return store.with_name("page.html"), sweep, patch


def read_tables(page, article):
    """Return the tables in an entry's numbers, by caption."""
    page.evaluate("args[0].querySelector('details').open = true", article)
    script = """[...args[0].querySelectorAll('table')].map((table) =>
        [table.caption?.innerText, [...table.rows].map((row) => [...row.cells].map((cell) => cell.innerText))])"""
    return {name: pd.DataFrame(rows[1:], columns=rows[0]) for name, rows in page.evaluate(script, article)}


def test_numbers_have_summary_tables_and_every_effect_largest_first(browser, injections):
    path, sweep, patch = injections
    each_alpha = read_tables(browser, browser.open_or_reset(path).find("#sweep article"))["each_alpha"]
    expected = [row["mean_change"] for row in sweep.summary["each_alpha"]]
    assert each_alpha["mean_change"].astype(float).tolist() == pytest.approx(expected, rel=1e-3)
    tables = (read_tables(browser, article) for article in browser.find_all("#patching article"))
    rows = max((table for entry in tables for table in entry.values()), key=len)
    expected = sorted(patch.rows["recovery"], key=abs, reverse=True)
    assert len(expected) > 100 and rows["recovery"].astype(float).tolist() == pytest.approx(expected, rel=1e-3)


def test_titles_name_what_differs(browser, injections):
    titles = browser.open_or_reset(injections[0]).get_texts("#patching h3")
    assert sorted(re.search("from .*", title)[0] for title in titles) == [
        "from 0 to 1",
        "from 0 to 2",
        "from 0 to 3, joint no",
        "from 0 to 3, joint yes",
    ]


def test_slider_shows_line_breaks(browser, injections):
    assert browser.open_or_reset(injections[0]).get_texts(".slider bdi") == [
        f"{letter * 40}\nend {letter}" for letter in "ab"
    ]
    assert "\\n" not in browser.evaluate("document.querySelector('main').textContent").replace("'\\n'", "")


def test_token_is_found_by_its_id(browser, injections):
    browser.open_or_reset(injections[0]).search("2:1")
    assert browser.get_table_ids() == ["2:1", *(f"2:{position}" for position in range(10, 20))]
    browser.search("d")
    assert set(browser.get_texts("#prompts mark")[:45]) == {"d"}
