"""The page in a real browser. It runs on request, with `chromium` on the PATH:

pip install playwright && USPACE_TEST_BROWSER=1 pytest tests/test_browser.py
"""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from made_runs import Report, make_cell, make_run, make_trace
from report.test_page import MARKUP

pytestmark = pytest.mark.skipif(
    not os.environ.get("USPACE_TEST_BROWSER"), reason="set USPACE_TEST_BROWSER=1"
)
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
SMALLEST_TEXT = """Math.min(...[...document.querySelectorAll("main *")]
    .filter((one) => one.checkVisibility() && one.textContent.trim())
    .map((one) => parseFloat(getComputedStyle(one).fontSize)))"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("runs"), np.random.default_rng(0)
    cell = make_cell(make_run(folder, model=MARKUP), 220, truncated=5)
    make_cell(make_run(folder), 30, task="other")
    trace = make_trace(rng, "q9", wrong=True, tokens=16_000, answer=f"Zürich {MARKUP}")
    entropy = np.zeros(16_000, np.float32)
    entropy[[70, 9000, 12_000]] = 2, 5, 3
    cell.write(replace(trace, entropy=entropy))
    return Report(folder / "out", folder, figures=1)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture(params=[(1200, "light"), (1200, "dark"), (375, "light"), (375, "dark")], ids=str)
def page(request, browser, report):
    width, scheme = request.param
    page, errors = (
        browser.new_page(viewport={"width": width, "height": 740}, color_scheme=scheme),
        [],
    )
    page.on("pageerror", errors.append)
    page.on("console", errors.append)
    page.goto((report.out / "report.html").as_uri())
    yield page
    assert not errors and not page.locator("marquee").count()
    page.close()


def tab_to(page, selector):
    """By the keyboard alone, and with a focus that shows."""
    for _ in range(150):
        page.keyboard.press("Tab")
        if page.evaluate("(selector) => document.activeElement.matches(selector)", selector):
            assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") != "none"
            return
    pytest.fail(f"Tab does not reach {selector}")


def test_it_fits_the_screen_follows_the_scheme_and_explains_a_name(page):
    is_dark = page.evaluate("matchMedia('(prefers-color-scheme: dark)').matches")
    assert (
        page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
    ) != is_dark
    assert page.locator(".short").nth(2).bounding_box()["y"] < 740
    tab_to(page, ".short .term")
    page.keyboard.press("Enter")
    assert "Higher means more doubt" in page.locator(":popover-open").inner_text()
    page.keyboard.press("Escape")
    page.evaluate("document.querySelectorAll('details').forEach((one) => { one.open = true; })")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate(SMALLEST_TEXT) >= 10
    table = page.locator(".scroll:has(.pinned)").first
    before = table.locator("tbody th").first.bounding_box()["x"]
    table.evaluate("(one) => { one.scrollLeft = 999; }")
    assert table.locator("tbody th").first.bounding_box()["x"] == before


def test_answers_are_filtered_and_sorted_as_the_csv_file_has_them(page, report):
    page.locator("#answers summary").click()
    page.select_option("#task", "uspace_triviaqa")
    page.select_option("#verdict", "wrong")
    page.select_option("#sort", label="Mean NLL")
    rows = sorted(
        report.rows("items", task="uspace_triviaqa", correct="0"),
        key=lambda r: float(r["mean_nll"]),
    )
    for order, expected in (("highest first", rows[::-1]), ("lowest first", rows)):
        page.select_option("#order", label=order)
        page.locator("#later").click()
        assert page.locator("#rows a").all_inner_texts() == [
            f"Which country is {r['id']}?" for r in expected[25:50]
        ]
    page.select_option("#verdict", "")
    page.select_option("#status", "truncated")
    assert page.locator("#count").inner_text() == "1 to 5 of 5 answers"


def test_an_answer_is_found_and_its_trace_read_by_the_keyboard_alone(page):
    tab_to(page, "#answers summary")
    page.keyboard.press("Enter")
    tab_to(page, "#search")
    page.keyboard.type("zurich")
    assert page.locator("#rows tr").count() == 1
    tab_to(page, "#rows a")
    page.keyboard.press("Enter")
    page.wait_for_selector("#tokens .chosen")
    assert (
        "<marquee" in page.locator("#answer").inner_text()
        and page.locator("#gold").inner_text() == "Oman"
    )
    assert page.locator("#tokens > span").count() == 16_000
    assert page.locator("#tokens :is(.some, .most)").count() == 3
    tab_to(page, "#jump")
    page.keyboard.press("Enter")
    assert 'the read-out: "</think>"' in page.locator("#token").inner_text()
    tab_to(page, "#tokens")
    for key, token in (
        ("ArrowUp", "12,001"),
        ("ArrowUp", "9,001"),
        ("ArrowRight", "9,002"),
        ("Home", "1"),
    ):
        page.keyboard.press(key)
        assert page.locator("#token").inner_text().startswith(f"Token {token} of 16,000")
    tab_to(page, "dialog details summary")
    page.keyboard.press("Enter")
    tab_to(page, "#scores .term")
    page.keyboard.press("Enter")
    assert page.locator("dialog :popover-open").is_visible()
    link = page.url
    for _ in range(2):
        page.keyboard.press("Escape")
    assert page.evaluate("document.activeElement.matches('#rows a')")
    page.goto("about:blank")
    page.goto(link)
    assert page.locator("#about").inner_text().endswith("item q9")
