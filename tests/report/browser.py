"""Drives the report in Chromium and Firefox, through WebDriver with real pointer and keyboard input."""

import csv
import os
import shutil

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

TIMEOUT_SECONDS = 60
LAPTOP_SIZE, PHONE_SIZE = (1280, 800), (375, 700)

_EXECUTABLES = {"chromium": ("chromium", "chromedriver"), "firefox": ("firefox-esr", "geckodriver")}
_LOG_BLOCKED_REQUESTS = "() => addEventListener('securitypolicyviolation', (event) => console.error(event.blockedURI))"
# Firefox runs a WebDriver script outside the page's module graph, so a module of the page does the imports.
_EXPOSE_STATE = """document.body.append(Object.assign(document.createElement("script"), {type: "module", textContent: `
    import { data } from "#data";
    import { state, updateState, view } from "#state";
    const initialState = { ...state };
    const reset = () => updateState(initialState);
    window.explorer = { data, state, view, reset, map: document.getElementById("map") };`}))"""


def start_driver(name, download_directory):
    browser_path, driver_path = map(shutil.which, _EXECUTABLES[name])
    if not (browser_path and driver_path):
        pytest.skip(f"needs {' and '.join(_EXECUTABLES[name])} on the PATH; `source .ci/browsers` installs them")
    if name == "firefox":
        options, driver_type, service_type = webdriver.FirefoxOptions(), webdriver.Firefox, webdriver.FirefoxService
        options.add_argument("--headless")
        options.set_preference("browser.download.folderList", 2)  # 2 selects browser.download.dir
        options.set_preference("browser.download.dir", str(download_directory))
        options.set_preference("browser.download.alwaysOpenPanel", False)
    else:
        options, driver_type, service_type = webdriver.ChromeOptions(), webdriver.Chrome, webdriver.ChromeService
        for argument in (
            "--headless",
            "--enable-unsafe-swiftshader",
            "--disable-component-update",
            "--disable-dev-shm-usage",
        ):
            options.add_argument(argument)
        if os.geteuid() == 0:  # Chromium's sandbox does not start as root
            options.add_argument("--no-sandbox")
        options.add_experimental_option("prefs", {"download.default_directory": str(download_directory)})
    options.binary_location, options.enable_bidi = browser_path, True
    return driver_type(options=options, service=service_type(driver_path))


class ReportPage:
    """One browser tab. `errors` collects console errors, exceptions, and requests for anything but the page."""

    def __init__(self, driver, download_directory):
        self.driver, self.errors, self._download_directory, self._url = driver, [], download_directory, ""
        driver.script.add_console_message_handler(self._record_console_message)
        driver.script.add_javascript_error_handler(lambda entry: self.errors.append(entry.text))
        driver.script.add_preload_script(_LOG_BLOCKED_REQUESTS)
        driver.network.add_event_handler("before_request", self._record_request)

    def _record_console_message(self, entry):
        if entry.level == "error":
            self.errors.append(entry.text)

    def _record_request(self, event):
        if not (url := event["request"]["url"]).startswith(("data:", "blob:", self._url)):
            self.errors.append(url)

    def set_size(self, size):
        viewport = dict(zip(("width", "height"), size, strict=True))
        self.driver.browsing_context.set_viewport(self.driver.current_window_handle, viewport)

    def open(self, path, size=LAPTOP_SIZE):
        self.driver.get("about:blank")
        self._url = path.as_uri()
        self.set_size(size)
        self.driver.get(self._url)
        self.driver.execute_script(_EXPOSE_STATE)
        self.wait_until(lambda: self.driver.execute_script("return Boolean(window.explorer?.map.layout)"))
        return self

    def open_or_reset(self, path):
        """Restore the explorer's initial state if `path` is open at the default size, which is faster than a load."""
        if self._url != path.as_uri() or self.evaluate("innerWidth") != LAPTOP_SIZE[0]:
            return self.open(path)
        self.evaluate("{ explorer.reset(); scrollTo(0, 0); }")
        return self

    def wait_until(self, condition):
        return WebDriverWait(self.driver, TIMEOUT_SECONDS, poll_frequency=0.05).until(lambda _: condition())

    def wait_for_text(self, selector, expected):
        self.wait_until(lambda: self.get_text(selector) == expected)

    def evaluate(self, expression, *arguments):
        """`expression` can use `map`, the explorer's `data`, `state` and `view`, and `args`."""
        script = f"const args = arguments, {{data, state, view, map}} = window.explorer; return (() => {expression})()"
        return self.driver.execute_script(script, *arguments)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def find_all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def get_texts(self, selector):
        """Return the text of each element as it is rendered, so that collapsed whitespace shows."""
        script = "return [...document.querySelectorAll(arguments[0])].map((element) => element.innerText)"
        return self.driver.execute_script(script, selector)

    def get_text(self, selector):
        return next(iter(self.get_texts(selector)), None)

    def get_table_ids(self):
        return self.get_texts("#prompts td:nth-child(2) div")

    def get_legend(self):
        return dict(zip(self.get_texts("#legend .title"), self.get_texts("#legend .count"), strict=True))

    def get_options(self, menu_id):
        return [option.text for option in Select(self.find(f"#{menu_id}")).options]

    def get_trace_lengths(self):
        return self.evaluate("map.data.map((trace) => trace.x.length)")

    def _scroll_to(self, element):
        """WebDriver's own scrolling can leave an element under the sticky navigation."""
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        return element

    def click(self, selector, index=0, *, shift=False):
        element = self._scroll_to(self.find_all(selector)[index])
        actions = ActionChains(self.driver, duration=0)
        if shift:
            actions.key_down(webdriver.Keys.SHIFT).click(element).key_up(webdriver.Keys.SHIFT).perform()
        else:
            element.click()

    def select_option(self, menu_id, label):
        Select(self._scroll_to(self.find(f"#{menu_id}"))).select_by_index(self.get_options(menu_id).index(label))

    def type_text(self, selector, text):
        self.find(selector).send_keys(webdriver.Keys.CONTROL, "a")
        self.find(selector).send_keys(text)

    def search(self, query):
        self.type_text("#search", query)
        self.wait_until(lambda: self.evaluate("state.query") == query)

    def press_keys(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def get_pixels(self, points=None):
        """Return viewport coordinates by Plotly's own axes, after scrolling the map into view."""
        expression = """{
            map.scrollIntoView({block: "center"});
            const [box, {xaxis, yaxis}] = [map.getBoundingClientRect(), map._fullLayout];
            const toPixel = (start, axis, value) => start + axis._offset + axis.l2p(value);
            return (args[0] ?? [...view.x.keys()]).map((point) =>
                [toPixel(box.x, xaxis, view.x[point]), toPixel(box.y, yaxis, view.y[point])]);
        }"""
        return self.evaluate(expression, points)

    def hover_over_point(self, point):
        ((x, y),) = self.get_pixels([point])
        actions = ActionChains(self.driver, duration=0)
        pointer = actions.w3c_actions.pointer_action
        pointer.move_to_location(round(x) - 1, round(y)).pause(0.1).move_to_location(round(x), round(y)).pause(0.3)
        actions.perform()
        self.wait_until(lambda: self.evaluate("state.hoveredPoint") is not None)

    def click_point(self, point):
        self.hover_over_point(point)
        ActionChains(self.driver).click().perform()
        self.wait_until(lambda: self.evaluate("state.activePoint === state.hoveredPoint"))
        ActionChains(self.driver, duration=0).move_to_element(self.find("#details")).perform()
        self.wait_until(lambda: self.evaluate("state.hoveredPoint") is None)

    def drag_through(self, pixels, *, shift=False):
        if shift:
            ActionChains(self.driver).key_down(webdriver.Keys.SHIFT).perform()
        actions = ActionChains(self.driver, duration=0)
        pointer = actions.w3c_actions.pointer_action.move_to_location(*pixels[0]).pointer_down()
        for pixel in pixels[1:]:
            pointer.move_to_location(*pixel).pause(0.05)
        pointer.pointer_up()
        actions.perform()
        actions.reset_actions()

    def drag_box(self, pixels, margin=4, *, shift=False):
        """Select with the box tool around `pixels`."""
        self.driver.execute_script("document.querySelector('.modebar [data-val=select]').click()")
        corners = np.min(pixels, axis=0) - margin, np.max(pixels, axis=0) + margin
        self.drag_through(np.round(corners).astype(int).tolist(), shift=shift)

    def get_box(self, selector):
        return self.evaluate("document.querySelector(args[0]).getBoundingClientRect().toJSON()", selector)

    def download_bytes(self, selector, file_name):
        (path := self._download_directory / file_name).unlink(missing_ok=True)
        self.click(selector)
        self.wait_until(lambda: list(self._download_directory.iterdir()) == [path] and path.stat().st_size)
        content = path.read_bytes()
        path.unlink()
        return content

    def download_file(self, selector, file_name):
        return self.download_bytes(selector, file_name).decode("utf-8-sig")

    def download_rows(self):
        content = self.download_file("#download", "prompts.csv")
        return list(csv.DictReader(content.splitlines(keepends=True)))
