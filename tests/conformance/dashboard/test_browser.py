"""The site in Debian's Chromium, from the disk and with the network off. SCREENSHOTS names a folder for pictures."""

import os
import shutil
from pathlib import Path

import pytest
from dashboard_files import MARKUP, write_one, write_thousand
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

from portable_sampling_conformance.cli import main

pytestmark = pytest.mark.slow

STORED = Path(__file__).parents[3] / "results"
PAINTED = """return [...document.querySelectorAll("canvas")].map((canvas) =>
    canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.some((byte) => byte))"""
LINES = """return Object.fromEntries(
    Chart.getChart(arguments[0]).data.datasets.map((line) => [line.label, line.data.map((point) => point.y)]))"""


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    built = {}
    for name, write in (("one", write_one), ("thousand", write_thousand), ("stored", None)):
        built[name] = folder = tmp_path_factory.mktemp(name)
        if write:
            write(folder)
        assert main(["dashboard", str(folder if write else STORED), "--out", str(folder)]) == 0
    assert len(list(built["thousand"].glob("*.json"))) == 1000
    return built


@pytest.fixture(scope="module")
def browser():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert binary and driver, "Chromium is missing: run `make chromium`"
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in ("headless=new", "no-sandbox", "disable-gpu", "disable-dev-shm-usage", "disable-component-update"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


def resize(browser, width, height=900):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def text(browser, selector):
    return [found.get_attribute("textContent").strip() for found in browser.find_elements(By.CSS_SELECTOR, selector)]


def choose(browser, menu, entry, until):
    Select(browser.find_element(By.ID, menu)).select_by_visible_text(entry)
    WebDriverWait(browser, 30).until(lambda _: until())


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize("site", ["one", "thousand", "stored"])
def test_every_page_draws_and_fits(browser, sites, site, width):
    for page in sorted(sites[site].glob("*.html")):
        resize(browser, width)
        browser.get(page.as_uri())
        assert browser.get_log("browser") == []  # A script's error, or a request that failed.
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width, page.name
        assert browser.execute_script("return [window.injected, document.images.length]") == [None, 0]
        timed = page.name != "index.html" and not text(browser, "#no-timings")
        assert browser.execute_script(PAINTED) == [True] * 3 * timed
        if folder := os.environ.get("SCREENSHOTS"):
            resize(browser, width, min(browser.execute_script("return document.documentElement.scrollHeight"), 2200))
            assert browser.save_screenshot(f"{folder}/{site}-{page.stem[:20]}-{width}.png")


def test_markup_stays_text(browser, sites):
    browser.get((sites["thousand"] / "index.html").as_uri())
    assert text(browser, ".card h2") == [MARKUP, "ascend", "cuda"]
    browser.find_element(By.CSS_SELECTOR, ".card").click()
    assert text(browser, "h1") == text(browser, "#hardware option") == [MARKUP]
    assert text(browser, "#figures td")[1] == MARKUP and MARKUP in browser.title


def test_a_backend_without_timings_says_so(browser, sites):
    browser.get((sites["thousand"] / "backend-ascend.html").as_uri())
    assert "No device timings" in text(browser, "main")[0] and "\u00b5s" not in text(browser, "main")[0]


def test_the_menus_change_the_charts_and_survive_a_reload(browser, sites):
    def lines(chart):
        return browser.execute_script(LINES, chart)

    browser.get((sites["thousand"] / "backend-cuda.html").as_uri())
    assert lines("latency").keys() == {"cuda", "vllm", "flashinfer", "floor"}
    assert lines("latency")["floor"] == pytest.approx([2.1, 5.2, 27.6])
    assert len(lines("trend")["cuda"]) == 796 and max(lines("trend")["cuda"]) < 16
    choose(browser, "hardware", "Chip B", lambda: len(lines("trend")["cuda"]) == 199)
    choose(browser, "title", "sample: greedy", lambda: lines("latency")["vllm"][0] == pytest.approx(252))
    browser.refresh()
    assert lines("trend")["best peer"] == pytest.approx([624] * 199)
