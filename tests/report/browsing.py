"""Fixtures and helpers for the tests that open a report's page in a browser.

A test module imports the fixtures, and defines a fixture `report` for `page` to open.
"""

import os
import shutil

import pytest

on_request = pytest.mark.skipif(
    not os.environ.get("USPACE_TEST_BROWSER"), reason="set USPACE_TEST_BROWSER=1"
)
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def driver():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as started:
        yield started


@pytest.fixture(
    scope="module",
    params=["chromium-light", "chromium-dark", "firefox-light", "firefox-dark"],
)
def browser(request, driver):
    name, scheme = request.param.split("-")
    if name == "chromium":
        launched = driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
    else:
        launched = driver.firefox.launch(
            channel="moz-firefox",
            executable_path=shutil.which("firefox") or shutil.which("firefox-esr"),
            firefox_user_prefs={
                "layout.css.prefers-color-scheme.content-override": int(scheme == "light"),
                "network.dns.disabled": True,
            },
        )
    yield launched, scheme
    launched.close()


@pytest.fixture(params=[1200, 390])
def page(request, browser, report):
    launched, scheme = browser
    page = launched.new_page(viewport={"width": request.param, "height": 740}, color_scheme=scheme)
    errors = []
    for event in ("pageerror", "console"):
        page.on(event, lambda error: errors.append(error))
    page.goto((report.out / "report.html").as_uri())
    assert page.evaluate(f"matchMedia('(prefers-color-scheme: {scheme})').matches")
    yield page
    assert not errors
    assert not page.locator("marquee").count()
    page.close()


def search(page, words):
    page.evaluate("document.getElementById('answers').open = true")
    page.fill("#search", words)
    return page.locator("#rows a")


def open_answer(page, words):
    search(page, words).first.click()
    page.wait_for_selector("dialog[open]")


def close_answer(page):
    page.locator("dialog form button").click()
    eventually(page, "!location.hash")


def eventually(page, condition):
    """Playwright's own waiting evaluates text, which the page's policy forbids."""
    for _ in range(100):
        if page.evaluate(condition):
            return
        page.wait_for_timeout(50)
    pytest.fail(f"Never true: {condition}")


def open_everything(page):
    page.evaluate("document.querySelectorAll('details').forEach((node) => { node.open = true; })")
