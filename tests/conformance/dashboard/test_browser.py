"""The site in Debian's Chromium, from the disk and with the network off. SCREENSHOTS names a folder for pictures."""

import os
import shutil
from pathlib import Path

import pytest
from dashboard_files import MARKUP, write_mixed, write_one, write_thousand
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

from portable_sampling_conformance.cli import main
from portable_sampling_conformance.offline.costs.results import read_costs
from portable_sampling_conformance.reports.report import read_report

pytestmark = pytest.mark.slow

STORED = Path(__file__).parents[3] / "results"
PAINTED = """return [...document.querySelectorAll("canvas")].map((canvas) =>
    canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.some((byte) => byte))"""
LINES = """return Object.fromEntries(
    Chart.getChart(arguments[0]).data.datasets.map((line) => [line.label, line.data.map((point) => point.y)]))"""
OPEN_ALL = """document.querySelectorAll("details").forEach((details) => (details.open = true))"""
#: What scrolls sideways or spills out of its box.
CUT_OFF = """return [...document.querySelectorAll("main *:not(select, option, script)")]
    .filter((e) => e.clientWidth && e.scrollWidth > e.clientWidth + 1).map((e) => e.outerHTML.slice(0, 120))"""
#: Whether the element is in the window with nothing over it.
IN_VIEW = """const box = arguments[0].getBoundingClientRect();
    return [box.left + 2, box.right - 2].every((x) =>
        arguments[0].contains(document.elementFromPoint(x, (box.top + box.bottom) / 2)))"""


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    built = {}
    for name, write in (("one", write_one), ("thousand", write_thousand), ("mixed", write_mixed), ("stored", None)):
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


@pytest.fixture(params=[1280, 360])
def width(request):
    return request.param


@pytest.fixture
def visit(browser, sites, width):
    """Opens a page at each width, with everything unfolded."""

    def open_page(site, name="index"):
        resize(browser, width)
        browser.get((sites[site] / f"{name}.html").as_uri())
        browser.execute_script(OPEN_ALL)

    return open_page


def seen(browser, selector):
    """The text of what is displayed."""
    script = "return [...document.querySelectorAll(arguments[0])].filter((e) => e.offsetParent).map((e) => e.innerText)"
    return [" ".join(found.split()) for found in browser.execute_script(script, selector)]


def op_cells(browser, width, backend):
    """The front page's cells for a backend's first column, by op."""
    if width == 360:
        number = [summary.split()[0] for summary in seen(browser, "#lists summary")].index(backend) + 1
        rows, cell = f"#lists details:nth-child({number}) tr", "td"
    else:
        number = [heading.split()[0] for heading in seen(browser, "#matrix thead th")].index(backend) + 1
        rows, cell = "#matrix tbody tr", f"td:nth-child({number})"
    return dict(zip(seen(browser, f"{rows} th"), seen(browser, f"{rows} {cell}"), strict=True))


def menus(browser):
    return [browser.find_element(By.ID, menu).get_attribute("value") for menu in ("title", "batch")]


def wait(browser, until):
    WebDriverWait(browser, 30, poll_frequency=0.05).until(lambda _: until())


def text(browser, selector):
    return [found.get_attribute("textContent").strip() for found in browser.find_elements(By.CSS_SELECTOR, selector)]


def choose(browser, menu, entry, until):
    Select(browser.find_element(By.ID, menu)).select_by_visible_text(entry)
    wait(browser, until)


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize("site", ["one", "thousand", "mixed", "stored"])
def test_every_page_draws_and_fits(browser, sites, site, width):
    for page in sorted(sites[site].glob("*.html")):
        resize(browser, width)
        browser.get(page.as_uri())
        assert browser.get_log("browser") == []  # A script's error, or a request that failed.
        assert browser.execute_script("return [window.injected, document.images.length]") == [None, 0]
        timed = page.name.startswith("backend-") and not text(browser, "#no-timings")
        assert browser.execute_script(PAINTED) == [True] * 3 * timed
        if folder := os.environ.get("SCREENSHOTS"):
            resize(browser, width, min(browser.execute_script("return document.documentElement.scrollHeight"), 2200))
            assert browser.save_screenshot(f"{folder}/{site}-{page.stem[:20]}-{width}.png")
        browser.execute_script(OPEN_ALL)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width, page.name
        assert browser.execute_script(CUT_OFF) == [], page.name


def test_the_wide_layout_fits_its_narrowest_window(browser, sites):
    resize(browser, 1000)
    for page in ("index", "backend-cuda", "backend-cpu"):
        browser.get((sites["stored"] / f"{page}.html").as_uri())
        browser.execute_script(OPEN_ALL)
        assert seen(browser, "thead") and browser.execute_script(CUT_OFF) == [], page


def test_markup_stays_text(browser, sites):
    browser.get((sites["thousand"] / "index.html").as_uri())
    assert text(browser, ".card h2") == [MARKUP, "cuda", "ascend"]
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
    assert lines("trend")["vllm"] == pytest.approx([624] * 199)


def test_skips_and_fallbacks_are_grouped_by_reason(browser, visit):
    visit("mixed", "backend-acme")
    assert seen(browser, ".reason summary") == [
        "6 skipped: too large bitmask (4), bincount (2)",
        "1 skipped: no graphs post_update (1)",
        "3 fallback: not implemented suffix_drafts (3)",
    ]
    assert "post_update/hard/no graphs-0" in seen(browser, ".reason li")

    visit("stored", "backend-ascend")
    stored = [tally for tally in read_report(STORED / "reports/ascend.json").tallies if tally.outcome != "passed"]
    assert sorted(seen(browser, ".reason b")) == sorted(f"{sum(t.cases.values()):,} {t.outcome}:" for t in stored)


def test_each_chip_stands_against_its_limits(browser, visit):
    visit("mixed", "backend-acme")
    assert seen(browser, ".chips tbody tr") == [
        "sm_80 2 compiled 900 of 1,000 (90%) _draw 255 of 255 (100%) _draw ! 160 at most; 1 variant _draw",
        "new 1 compiled 1,200 of 1,000 (over the limit) _draw 40 (limit not known) _draw not reported",
    ]
    assert "_ban 1 compiled 10 of 1,000 (1%) 32 of 255 (12%) none" in seen(browser, "details .usage tr")


def test_host_time_and_instructions_have_a_label_of_their_own(browser, visit):
    host = read_costs(STORED / "costs.json").host_times[0]
    visit("stored", "backend-cuda")
    titles = seen(browser, "#costs h3")
    assert titles[0] == "Host time not device time" and "Instruction counts a count, not a time" in titles
    first = seen(browser, "#costs tbody tr")[0]
    assert first.startswith(f"{host.name} {host.ours.microseconds:.0f} ({host.ours.launches})")

    visit("mixed", "backend-cuda")
    assert seen(browser, "#costs tbody th") == [MARKUP] and seen(browser, "#no-timings")
    assert not seen(browser, "canvas, .timing")


def test_only_a_whole_pass_gets_a_tick(browser, visit, width):
    visit("mixed")
    cells = op_cells(browser, width, "acme")
    assert [op for op, cell in cells.items() if "✓" in cell] == ["sample"]
    assert cells["bitmask"].startswith("! not run all 4 skipped")
    assert cells["entropy"].startswith("◐ 1 passed a single case")
    assert cells["bincount"].startswith("◐ 5 passed 2 skipped")
    assert cells["apply_min_p"] == "◐ 2 passed chosen cases only"
    assert "5 of 7 ops pass with 3 cases skipped only some cases were run" in seen(browser, ".card")[0]


def test_older_figures_stand_under_their_own_run(browser, visit, width):
    visit("mixed")
    cells = op_cells(browser, width, "acme")
    assert "older run, 2026-01-01" in cells["entropy"] and "older" not in cells["apply_min_p"]
    card = seen(browser, ".card")[0]
    assert "Peers: numpy, torch. This run lacks flashinfer, vllm, which other runs on this hardware had." in card
    assert "0.18\u00d7 the best peer's speed" in card and "bbbbbbb" in card
    for page in ("index", "backend-acme"):
        visit("mixed", page)
        newer, older = seen(browser, "section.run")
        assert "Run of bbbbbbb" in newer and "greedy" in newer and "top-k-top-p" not in newer
        assert "Older run of aaaaaaa" in older and "top-k-top-p" in older and "greedy" not in older
    assert "top-k-top-p" in seen(browser, "#run")[0] and "Older run of aaaaaaa" in seen(browser, "#run")[0]


def test_a_stream_of_its_own_is_said_to_be_not_portable(browser, visit):
    visit("mixed")
    assert [card.split()[0] for card in seen(browser, ".card") if "tokens are not portable" in card] == ["native"]
    assert sum("not portable" in heading for heading in seen(browser, "#matrix thead th, #lists summary")) == 1
    for name, said in (("native", True), ("acme", False)):
        visit("mixed", f"backend-{name}")
        assert ("tokens are not portable" in seen(browser, "main")[0]) == said


def test_the_front_page_says_first_whether_an_accelerator_ran(browser, visit):
    ran = any(read_report(path).ran_on_accelerator for path in STORED.glob("reports/*.json"))
    visit("stored")
    assert seen(browser, "main")[0].startswith("No GPU or NPU has run this code.") != ran
    assert browser.execute_script(IN_VIEW, browser.find_element(By.ID, "hardware-notice"))
    visit("mixed")
    assert "No GPU or NPU" not in seen(browser, "main")[0]
    assert seen(browser, "main")[0].startswith(
        "Run on a GPU or NPU: acme on Chip A; native on Chip A. Only simulated, interpreted or compiled: cuda."
    )


def test_a_simulated_pass_does_not_look_real(browser, visit, width):
    visit("mixed")
    cells = op_cells(browser, width, "cuda")
    assert (cells["sample"], cells["entropy"]) == ("○ simulated 3 passed", "○ compiled never run")
    assert "not run on its hardware simulated 1 of 3 ops pass in simulation" in seen(browser, ".card.unproven")[-1]
    real, simulated = (browser.find_element(By.CSS_SELECTOR, f"td.{look} b") for look in ("good", "stand-in"))
    assert real.value_of_css_property("color") != simulated.value_of_css_property("color")


def test_a_timing_shows_both_times_and_a_loss_in_words(browser, visit):
    visit("mixed")
    loss, win, *_ = seen(browser, ".speed .timing")
    assert loss == "0.18\u00d7 ▼ slower ours 100 µs numpy 18.0 µs argmax"
    assert win == "4.0\u00d7 ours 6.30 µs flashinfer 25.2 µs"


@pytest.mark.parametrize("page", ["index", "backend-acme"])
def test_a_timing_opens_its_chart(browser, visit, page):
    visit("mixed", page)
    cell = browser.find_element(By.CSS_SELECTOR, ".speed .timing")
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", cell)
    cell.click()
    wait(browser, lambda: text(browser, "#run") and "greedy" in text(browser, "#run")[0])
    assert menus(browser) == ["sample: greedy", "1"]
    assert browser.execute_script(LINES, "latency")["numpy"] == [18]
    assert "▼ slower than numpy, torch" in seen(browser, "#figures .ours")[0]
    wait(browser, lambda: browser.execute_script(IN_VIEW, browser.find_element(By.ID, "latency")))


def test_headings_stay_in_view_and_cover_no_figure(browser, visit, width):
    visit("stored")
    if width == 360:
        assert not seen(browser, "#matrix, .speed thead")
        cell = browser.find_element(By.CSS_SELECTOR, ".speed td")
        assert "Batch 1" in browser.execute_script("return getComputedStyle(arguments[0], '::before').content", cell)
    pairs = {
        1280: [("#matrix thead th:last-child", "#matrix tr:last-child td"), (".speed th", ".speed tr:last-child td")],
        360: [("#lists summary", "#lists tr:last-child td"), (".run h3", ".speed tr:last-child td")],
    }
    resize(browser, width, 400)
    for selectors in pairs[width]:
        heading, cell = (browser.find_element(By.CSS_SELECTOR, selector) for selector in selectors)
        browser.execute_script("arguments[0].scrollIntoView({block: 'end'})", cell)
        assert browser.execute_script(IN_VIEW, heading) and browser.execute_script(IN_VIEW, cell), selectors


def test_back_undoes_a_change_of_menu(browser, visit):
    def shows(title, batch):
        return menus(browser) == [title, batch] and title in text(browser, "#run")[0]

    visit("one", "backend-cuda")
    browser.execute_cdp_cmd("Page.resetNavigationHistory", {})  # A full history drops entries that no hand made.
    first = browser.execute_script(LINES, "latency")
    choose(browser, "title", "sample: greedy", lambda: shows("sample: greedy", "32"))
    choose(browser, "batch", "256", lambda: "batch=256" in browser.current_url)
    for wanted in (("sample: greedy", "32"), ("sample: top-k-top-p", "32")):
        browser.back()
        wait(browser, lambda wanted=wanted: shows(*wanted))
    assert browser.execute_script(LINES, "latency") == first
    browser.forward()
    wait(browser, lambda: shows("sample: greedy", "32"))
    assert browser.execute_script(LINES, "latency") != first


def test_a_link_to_a_section_keeps_the_chart(browser, visit):
    visit("one", "backend-cuda")
    choose(browser, "title", "sample: greedy", lambda: "greedy" in browser.current_url)
    for name, section in (("Every op's speed", "peers"), ("Charts", "controls"), ("Charts", "controls")):
        browser.execute_script("scrollTo(0, 0)")
        browser.find_element(By.LINK_TEXT, name).click()
        wait(
            browser, lambda section=section: section in browser.current_url and browser.execute_script("return scrollY")
        )
        assert browser.execute_script(IN_VIEW, browser.find_element(By.ID, section))
        assert menus(browser) == ["sample: greedy", "32"]
    browser.refresh()
    assert menus(browser) == ["sample: greedy", "32"] and not seen(browser, "#no-such-case")


def test_an_address_of_a_case_that_does_not_exist_says_so(browser, sites):
    browser.get((sites["one"] / "backend-cuda.html").as_uri() + "#title=sample:+<b>mirostat&batch=32")
    (notice,) = seen(browser, "#no-such-case")
    assert "nothing for “sample: <b>mirostat”," in notice and "show “sample: top-k-top-p” instead" in notice
    choose(browser, "title", "sample: greedy", lambda: not seen(browser, "#no-such-case"))

    # A menu that takes away another menu's choice is no mistake of the reader's.
    browser.get((sites["mixed"] / "backend-acme.html").as_uri())
    choose(browser, "title", "sample: greedy", lambda: "greedy" in browser.current_url)
    assert menus(browser) == ["sample: greedy", "32"] and not seen(browser, "#no-such-case")


def test_our_trend_fills_its_own_scale(browser, sites):
    browser.get((sites["thousand"] / "backend-cuda.html").as_uri())
    lines = browser.execute_script(LINES, "trend")
    top = browser.execute_script("return Chart.getChart('trend').scales.y.max")
    assert lines.keys() == {"cuda", "flashinfer"} and max(lines["cuda"]) > 0.7 * top


def test_an_audit_shows_each_outcome_as_text(browser, visit):
    visit("mixed")
    assert seen(browser, ".servers h2") == ["tiny", MARKUP]
    browser.find_element(By.CSS_SELECTOR, ".servers .card").click()
    rows = seen(browser, "#audit-1 tbody tr")
    assert rows[0].startswith("later-tokens") and "✓ passed" in rows[0] and "✗ failed" in rows[-1]
    assert seen(browser, "#audit-2 td b") == ["! refused", "! unsupported"]
    assert "only some checks were run" in seen(browser, "#audit-2")[0]


def test_columns_that_differ_only_by_triton_say_so(browser, visit):
    visit("mixed")
    assert [heading for heading in seen(browser, "#matrix thead th, #lists summary") if "differs" in heading] == [
        f"cuda simulated sm_90 triton {version}: only the Triton version differs" for version in ("3.6.0", "3.9.0")
    ]
