"""The report's explorer in real browsers. No test may cause a console error or a request."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.path import Path as Polygon
from scipy.spatial.distance import cdist
from selenium.webdriver import Keys
from sklearn.datasets import make_blobs

import basinscope
from basinscope.core.text import escape_spreadsheet_formula
from basinscope.plots.clusters import compute_cluster_layout
from tests.report.browser import PHONE_SIZE
from tests.report.conftest import HOSTILE_TEXT

pytestmark = pytest.mark.slow
in_both_browsers = pytest.mark.parametrize("browser", ["chromium", "firefox"], indirect=True)

TOPICS = ["galaxy orbit", "pasta oven", "court appeal"]
UNUSUAL_TEXTS = [
    "first line\nsecond line\n\nfourth",
    "    indented   and  spaced",
    "שלום עולם!",
    "start " + "filler " * 400 + "end",
    HOSTILE_TEXT,
    '=HYPERLINK("a", "b")',
    "\t@SUM(1;2)",
    "-1.5",
    'a, "quoted" 😀 日本語',
]


def write_page(directory, vectors, table, **options):
    basinscope.import_vectors(vectors, directory / "run.zarr", prompts=table)
    basinscope.write_report(directory / "run.zarr", directory / "page.html", **options)
    return directory / "page.html"


@pytest.fixture(scope="module")
def topics(tmp_path_factory):
    """A page, its table and its vectors: three topics of 40 prompts at layer 1, of which two coincide at layer 0."""
    rng, labels = np.random.default_rng(0), np.repeat(range(3), 40)
    centers = 12 * rng.standard_normal((3, 16))
    vectors = np.stack([centers[np.maximum(labels, 1)], centers[labels]], axis=1) + rng.standard_normal((120, 2, 16))
    vectors[119] = vectors[118]
    table = pd.DataFrame(
        {"id": [f"p{n}" for n in range(120)], "text": [f"{TOPICS[label]} {n}" for n, label in enumerate(labels)]}
    )
    table.loc[118, "text"] = "The capital of Canada is"
    table["category"] = np.array(["astronomy", "cooking", "law"])[labels]
    table["rating"] = [f"{value:.3f}" for value in rng.permutation(120) / 7]
    return write_page(tmp_path_factory.mktemp("topics"), vectors, table, layer="all"), table, vectors


@pytest.fixture
def topics_page(browser, topics):
    browser.open(topics[0]).select_option("layer", "1")
    return browser


def get_map_box(page):
    page.get_pixels([0])
    return page.evaluate(
        "(({left, top, right, bottom}) => [left, top + 32, right, bottom])(map.getBoundingClientRect())"
    )


@in_both_browsers
def test_search_hit_is_hovered_although_another_point_is_drawn_over_it(topics_page):
    topics_page.search("canada")
    assert topics_page.get_text("#matches") == "1 of 120 prompts" and topics_page.get_table_ids() == ["p118"]
    topics_page.hover_over_point(118)
    assert topics_page.get_text("#point-text") == "The capital of Canada is"


def test_search_covers_every_column_and_combines_with_legend(topics_page, topics):
    for query, expected in (
        ("COOKING", range(40, 80)),
        ("p117", [117]),
        ("17.000", [topics[1]["rating"].tolist().index("17.000")]),
        ("zebra", []),
    ):
        topics_page.search(query)
        assert topics_page.get_table_ids() == [f"p{n}" for n in expected]
    topics_page.search(" 11")
    topics_page.select_option("color", "category")
    expected = topics[1][topics[1].apply(lambda row: any("11" in value for value in row), axis=1)]
    assert topics_page.get_legend()["law"] == f"{(expected['category'] == 'law').sum()}/40"
    topics_page.click("#legend button", list(topics_page.get_legend()).index("law"))
    assert topics_page.get_table_ids() == expected["id"][expected["category"] == "law"].tolist()
    topics_page.press_keys(Keys.ESCAPE)
    assert topics_page.get_text("#matches") == "120 prompts" and not topics_page.find("#search").get_property("value")


@in_both_browsers
@pytest.mark.parametrize("tool", ["lasso", "select"])
def test_selection_fills_table_with_enclosed_points(topics_page, tool):
    topics_page.click(f".modebar [data-val={tool}]")
    left, top, _, bottom = (round(value) for value in get_map_box(topics_page))
    pixels = np.array(topics_page.get_pixels())
    middle = round(np.median(pixels[:, 0]))  # divides the middle cluster
    corners = [(left + 12, top + 12), (middle, top + 12), (middle, bottom - 5), (left + 12, bottom - 5)]
    topics_page.drag_through(corners if tool == "lasso" else [corners[0], corners[1], corners[2]])
    topics_page.wait_until(lambda: topics_page.find_all("#filters button"))
    selected = np.isin([f"p{n}" for n in range(120)], [row["id"] for row in topics_page.download_rows()])
    is_inside, is_clear = (Polygon(corners).contains_points(pixels, radius=radius) for radius in (-3, 3))
    assert 20 < selected.sum() < 100 and (selected == is_inside)[is_inside == is_clear].all()

    topics_page.select_option("layer", "0")
    assert topics_page.get_text("#matches") == f"{selected.sum()} of 120 prompts"
    topics_page.click("#filters button")
    assert topics_page.get_text("#matches") == "120 prompts"


def test_shift_extends_selection_and_zoom_survives_filters(topics_page):
    for label, shift, expected in (0, False, 40), (1, True, 80), (2, False, 40):
        topics_page.drag_box(topics_page.get_pixels(list(range(40 * label, 40 * label + 40))), shift=shift)
        topics_page.wait_for_text("#matches", f"{expected} of 120 prompts")
    full_range = topics_page.evaluate("map.layout.xaxis.range")
    topics_page.click(".modebar [data-val=in]")
    topics_page.wait_until(lambda: topics_page.evaluate("map.layout.xaxis.range") != full_range)
    zoomed_range = topics_page.evaluate("map.layout.xaxis.range")
    topics_page.search("court")
    assert topics_page.evaluate("map.layout.xaxis.range") == zoomed_range
    topics_page.click(".modebar [data-title='Reset zoom']")
    topics_page.wait_until(lambda: topics_page.evaluate("map.layout.xaxis.range") == full_range)


@in_both_browsers
def test_keyboard_walks_table_across_pages(topics_page):
    topics_page.find("#search").send_keys(Keys.ENTER)
    steps = (Keys.DOWN, 1), (Keys.PAGE_DOWN, 51), (Keys.UP * 2, 49), (Keys.END, 119), (Keys.DOWN, 119), (Keys.HOME, 0)
    for keys, expected in steps:
        topics_page.press_keys(keys)
        assert (
            topics_page.get_text("#point-id") == topics_page.get_text("tr:focus td:nth-child(2) div") == f"p{expected}"
        )


def test_basins_are_named_by_keywords_and_cards_show_label_column(browser, topics):
    browser.open(topics[0]).select_option("layer", "1")
    names = [set(title.partition(": ")[2].split(", ")) for title in browser.get_legend()]
    assert sorted(map(sorted, names)) == sorted(sorted(topic.split()) for topic in TOPICS)
    assert set(browser.get_texts("#labels span")) == set(browser.get_legend())
    assert any("category: astronomy 40" in text for text in browser.get_texts("#cards .card"))
    browser.click("#cards button")
    assert browser.get_text("#matches") == f"{browser.get_text('#cards h3 .muted').split()[0]} of 120 prompts"


def test_numeric_column_is_colored_and_sorted_by_value(topics_page, topics):
    assert topics_page.get_options("color") == ["basin", "category", "rating"]
    topics_page.select_option("color", "rating")
    by_rating = topics[1].sort_values("rating", key=lambda values: values.astype(float))["id"].tolist()
    assert (
        list(topics_page.get_legend().values()) == ["10"] * 12 and next(iter(topics_page.get_legend())) == "0 to 1.286"
    )
    topics_page.click("#legend button", 11)
    topics_page.click("#legend button", 0, shift=True)
    topics_page.click("#prompts th button", 3)
    assert topics_page.get_table_ids() == by_rating[:10] + by_rating[-10:]


def test_details_follow_layer_and_list_exact_neighbors(topics_page, topics):
    topics_page.click_point(3)
    point = topics_page.evaluate("state.activePoint")
    for layer in 0, 1:
        topics_page.select_option("layer", str(layer))
        basin = basinscope.analyze_basins(topics[2][:, layer]).rows["basin"][point]
        assert f"basin at layer {layer}\n{basin}: " in topics_page.get_text("#details")
        nearest = cdist(topics[2][[point], layer], topics[2][:, layer])[0].argsort()[1:6]
        assert topics_page.get_texts("#neighbors .text") == topics[1]["text"][nearest].tolist()
    ring = topics_page.find(".ring.shown")
    (expected,) = topics_page.get_pixels([point])
    center = topics_page.evaluate(
        "(({x, y, width}) => [x + width / 2, y + width / 2])(args[0].getBoundingClientRect())", ring
    )
    assert center == pytest.approx(expected, abs=2)
    topics_page.click("#neighbors button")
    assert topics_page.get_text("#point-id") == f"p{nearest[0]}"


@in_both_browsers
def test_text_is_shown_and_downloaded_as_typed(browser, tmp_path):
    table = pd.DataFrame({"id": [f"={n}" for n in range(9)], "text": UNUSUAL_TEXTS, "+note": UNUSUAL_TEXTS[::-1]})
    browser.open(write_page(tmp_path, np.eye(9), table, columns="all"))
    browser.find("#search").send_keys(Keys.ENTER)
    for text, cell in zip(UNUSUAL_TEXTS, browser.get_texts("#prompts .prompt div"), strict=True):
        assert browser.get_text("#point-text div") == text and cell == (text if len(text) < 300 else text[:300] + "…")
        is_right_to_left = browser.find("#point-text div").value_of_css_property("direction") == "rtl"
        assert is_right_to_left == text.startswith("ש")
        browser.press_keys(Keys.DOWN)
    browser.select_option("color", "+note")
    assert (
        HOSTILE_TEXT in browser.get_legend()
        and not browser.find_all("img[src=x], main b")
        and browser.driver.title != "1"
    )
    expected = table.map(escape_spreadsheet_formula).rename(columns=escape_spreadsheet_formula)
    pd.testing.assert_frame_equal(pd.DataFrame(browser.download_rows())[expected.columns], expected)


def test_one_of_hundreds_of_groups_is_found_and_shown_alone(browser, tmp_path):
    vectors, labels = make_blobs(1_800, 8, centers=600, random_state=0)
    table = pd.DataFrame({"text": "prompt", "intent": [f"intent_{label}_" for label in labels]})
    browser.open(write_page(tmp_path, vectors, table, by="intent"))
    assert browser.get_text("#groups h2") == "The 12 largest of 600 groups"
    assert len(browser.find_all("#cards .card")) == 12
    assert browser.get_text("#legend-status").startswith("500 of 600 groups")
    assert len(set(browser.evaluate("map.data.map(({marker}) => marker.color + marker.symbol)"))) == 100
    unlisted = min(set(table["intent"]) - set(browser.get_legend()))
    browser.type_text("#legend-search", unlisted + Keys.ENTER)
    assert browser.get_table_ids() == table.index[table["intent"] == unlisted].astype(str).tolist()
    assert browser.get_trace_lengths() == [1_797, 3] and browser.get_texts("#labels span") == [unlisted]


@pytest.mark.parametrize(
    ("options", "before", "marked"),
    [
        ({"tokens": "last"}, "😀 " + "long " * 20 + "en", "d"),
        ({"tokens": "-3"}, "😀 " + "long " * 20, "e"),
        ({"tokens": "last-user", "chat": True}, "<s>[user]😀 " + "long " * 20 + "en", "d"),
    ],
    ids=["last", "third-last", "chat"],
)
def test_details_mark_token_that_was_read(browser, tmp_path, llama, options, before, marked):
    table = pd.DataFrame({"text": ["😀 " + "long " * 20 + "end", "another"]})
    basinscope.capture_prompts(table, llama, tmp_path / "run.zarr", layer=1, **options)
    basinscope.write_report(tmp_path / "run.zarr", tmp_path / "page.html")
    browser.open(tmp_path / "page.html").click("#prompts tbody tr")
    assert browser.get_text("#point-text mark") == marked
    assert browser.evaluate("document.querySelector('#point-text mark').previousSibling.data") == before


def test_store_of_all_tokens_shows_each_token_in_its_context(browser, tmp_path, llama, prompts):
    basinscope.capture_prompts(prompts, llama, tmp_path / "run.zarr", layer=1, tokens="all")
    basinscope.write_report(tmp_path / "run.zarr", tmp_path / "page.html")
    browser.open(tmp_path / "page.html").search("p9")
    assert browser.get_table_ids() == [f"p9:{position}" for position in range(5)]
    assert browser.get_texts("#prompts mark") == ["", *"x 37"] and set(browser.get_texts(".prompt div")) == {"x 37"}
    assert [row["token"] for row in browser.download_rows()] == ["", *"x 37"]


@in_both_browsers
def test_theme_switches_page_and_map(topics_page):
    def get_colors():
        return topics_page.evaluate("[getComputedStyle(document.body).backgroundColor, map.layout.paper_bgcolor]")

    assert get_colors() == ["rgb(255, 255, 255)"] * 2
    topics_page.click("#theme")
    assert get_colors() == ["rgb(22, 24, 29)"] * 2 and topics_page.get_text("#theme") == "Light theme"


def test_theme_follows_system_preference(browser, topics):
    def emulate_scheme(value):
        features = [{"name": "prefers-color-scheme", "value": value}]
        browser.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    emulate_scheme("dark")
    assert browser.open(topics[0]).evaluate("map.layout.paper_bgcolor") == "rgb(22, 24, 29)"
    emulate_scheme("light")
    browser.wait_for_text("#theme", "Dark theme")


@in_both_browsers
def test_phone_has_navigation_on_first_screen_and_no_overflow(browser, full_report):
    browser.open(full_report[0] / "page.html", PHONE_SIZE)
    assert browser.evaluate("document.querySelector('nav').getBoundingClientRect().bottom") < 100
    browser.click("#prompts tbody td")
    assert browser.evaluate("document.documentElement.scrollWidth") <= PHONE_SIZE[0]
    browser.click("nav a[href='#threshold']")
    assert 0 < browser.evaluate("document.querySelector('#threshold h2').getBoundingClientRect().top") < 150


def test_map_shows_scores_lens_paths_and_trajectories(browser, full_report, llama):
    page, store = browser.open(full_report[0] / "page.html"), basinscope.open(full_report[0] / "run.zarr")
    lens = basinscope.inject_lens(store, by="basin", model=llama).rows.query("layer == 3 and rank <= 3")
    expected_tokens = lens.groupby("id")["token"].agg(list).to_dict()
    assert (
        dict(page.evaluate("view.grouping.groups.filter((g) => g.label >= 0).map((g) => [g.value, g.lensTokens])"))
        == expected_tokens
    )
    assert len(page.find_all("#legend small")) == len(expected_tokens) > 0
    page.select_option(
        "path", label := next(option for option in page.get_options("path") if option.startswith("<i>0 to 15"))
    )
    page.select_option("trajectory", "17")
    assert "lens at layer 2" in page.get_text("#details") and page.get_trace_lengths()[-2:] == [2, 4]

    page.select_option("layer", "1")
    page.select_option("color", "score: yz")
    assert page.get_text("#path option:checked") == label and page.get_trace_lengths()[-2:] == [2, 4]
    assert page.evaluate("[...view.x]") == pytest.approx(
        basinscope.analyze_project(store.vectors(1)).rows["x"], abs=1e-3
    )
    scores = [float(row["score of yz at layer 1"]) for row in page.download_rows()]
    assert scores == pytest.approx(store.vectors(1) @ store.direction("yz", 1), rel=1e-3)


def test_slider_shows_text_of_each_step_and_marks_flips(browser, full_report, llama):
    browser.open(full_report[0] / "page.html")
    result = basinscope.inject_interpolate(full_report[0] / "run.zarr", [("<i>0", 15)], max_new_tokens=5, model=llama)
    for text in result.rows["text"]:
        assert browser.find(".slider output").get_property("textContent") == text
        browser.find(".slider input").send_keys(Keys.RIGHT)
    assert len(browser.find_all(".flips i")) == result.rows["flipped"].sum() > 0
    commands = browser.download_file("#download-commands", "commands.txt").splitlines()
    assert commands[0].endswith("--name basin") and len(set(commands)) == len(commands) > 30


def test_large_map_is_thinned_and_selects_every_enclosed_point(browser, tmp_path):
    vectors, labels = make_blobs(21_000, 4, centers=3, random_state=0)
    basinscope.import_vectors(vectors, tmp_path / "s", prompts=pd.DataFrame({"text": "prompt", "group": labels}))
    basinscope.write_report(tmp_path / "s", tmp_path / "p.html", by="group")
    marker_count = sum(browser.open(tmp_path / "p.html").get_trace_lengths())
    assert 1_000 < marker_count < 10_000 and browser.evaluate("map.data[0].type") == "scattergl"
    browser.click_point(5)
    assert browser.get_text("#point-text") == "prompt" and "approximate" in browser.get_text("#details")
    pixels = np.array(browser.get_pixels())
    _, top, right, bottom = (round(value) for value in get_map_box(browser))
    middle = round(np.median(pixels[:, 0]))
    browser.drag_through([(middle, top + 12), (middle, bottom - 2), (right - 2, bottom - 2), (right - 2, top + 12)])
    selected = np.isin(np.arange(21_000), browser.wait_until(lambda: browser.evaluate("[...(state.selection ?? [])]")))
    assert selected[(pixels[:, 0] > middle + 5) & (pixels[:, 1] > top + 17)].all()
    assert not selected[pixels[:, 0] < middle - 5].any()
    marker_count = sum(browser.get_trace_lengths())
    browser.click(".modebar [data-val=in]")
    browser.wait_until(lambda: sum(browser.get_trace_lengths()) != marker_count)


def test_page_opens_with_saved_clusters_and_their_layout(browser, clusters, tmp_path):
    basinscope.analyze_clusters(clusters, layer=1, where="group=a", draws=0)
    result = basinscope.analyze_clusters(clusters, layer=0)
    summary = basinscope.write_report(clusters, tmp_path / "p.html").summary
    assert summary["findings"] == "3 clusters at layer 0" and summary["sections"][0] == "clusters"
    browser.open(tmp_path / "p.html")
    assert browser.get_text("#space option:checked") == "t-SNE" and browser.get_trace_lengths() == [30, 30, 30]
    assert browser.evaluate("[...view.x]") == pytest.approx(compute_cluster_layout(result)[1][:, 0], abs=1e-3)
    browser.click("#prompts tbody tr", 40)
    nearest = basinscope.analyze_nearest(clusters, 40, k=5, layer=0, space="whitened").rows["text"]
    assert browser.get_texts("#neighbors .text") == nearest.tolist()
    for layer, space in ("1", "pca"), ("0", "tsne"):
        browser.select_option("layer", layer)
        assert browser.evaluate("view.space") == space


@pytest.mark.parametrize("points", [np.ones((1, 3)), np.eye(6), np.ones((30, 3))], ids=["one", "few", "constant"])
def test_tiny_and_constant_stores_are_supported(browser, tmp_path, points):
    browser.open(write_page(tmp_path, points, None)).click("#prompts tbody tr")
    assert sum(browser.get_trace_lengths()) == len(points) and browser.get_text("#point-id") == "0"
    assert "1 prompts" not in browser.get_text("body")
    assert browser.get_text("#matches") == ("1 prompt" if len(points) == 1 else f"{len(points)} prompts")
