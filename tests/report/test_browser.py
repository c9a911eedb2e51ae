"""The page in Chromium and in Firefox. It runs on request, with both on the PATH:

    pip install 'playwright==1.60.*' && USPACE_TEST_BROWSER=1 pytest tests/report -k browser

It needs Firefox ESR 153. ESR 140 lacks a command of this Playwright, and 153 one of later releases.
"""

# ruff: noqa: F811  (A test's argument has the name of the fixture that is imported for it.)

import base64
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from made_runs import Report, make_cell, make_columns, make_run, make_trace, write_table
from report.browsing import (  # noqa: F401
    browser,
    close_answer,
    driver,
    eventually,
    on_request,
    open_answer,
    open_everything,
    page,
    search,
)
from report.test_page import MARKUP

pytestmark = on_request
SMALLEST_TEXT = """Math.min(...[...document.querySelectorAll("main *")]
    .filter((node) => node.checkVisibility() && node.textContent.trim())
    .map((node) => parseFloat(getComputedStyle(node).fontSize)))"""


LONG_QUESTION = "Which of these holds? " * 150 + "The very end."
ALIASES = tuple(f"alias {number}" for number in range(9))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("runs"), np.random.default_rng(0)
    cell = make_cell(make_run(folder, model=MARKUP), 220, truncated=5)
    other = make_cell(make_run(folder), 30, task="other")
    trace = make_trace(rng, "q9", wrong=True, tokens=16_000, answer=f"Zürich {MARKUP}")
    entropy = np.zeros(16_000, np.float32)
    entropy[[70, 9000, 12_000]] = 2, 5, 3
    cell.write(replace(trace, entropy=entropy))

    def write(id_, question, coordinates=None, **changes):
        trace = make_trace(rng, id_, wrong=True, task="other", tokens=60)
        item = replace(trace.item, question=question, **changes)
        if coordinates:
            trace = replace(trace, coordinates=np.tile(np.float32(coordinates), (60, 1)))
        other.write(replace(trace, item=item))

    write("q1", "Who sang \u2018Don\u2019t Stop\u2019")
    write("q2", 'What is "Rosebud" in Kane\'s life?')
    write("q3", "Only aliases?", gold="", aliases=ALIASES)
    write("q4", LONG_QUESTION)
    write("q5", LONG_QUESTION + " Again.")
    write("q6", "Always in doubt?", coordinates=[1, 1, 1, 1])
    write("q7", "Never in doubt?", coordinates=[-1, -1, -1, -1])
    return Report(folder / "out", folder, figures=1)


@pytest.fixture(scope="module")
def weak_report(tmp_path_factory):
    """A model that is nearly always wrong, with answers as long as Omni-MATH's."""
    folder, rng = tmp_path_factory.mktemp("weak"), np.random.default_rng(0)
    columns = make_columns([("weak", "maths", 1)], 400)
    columns |= {"correct": 1 * (rng.random(400) < 0.1), "length": rng.integers(4000, 32768, 400)}
    return Report(folder / "out", write_table(folder / "scores.csv", columns), figures=1)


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
    tab_to(page, "#short h2 .term")
    page.keyboard.press("Enter")
    assert "Higher means more doubt" in page.locator(":popover-open").inner_text()
    page.keyboard.press("Escape")
    open_everything(page)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate(SMALLEST_TEXT) >= 10
    table = page.locator(".scroll:has(.pinned)").first
    before = table.locator("tbody th").first.bounding_box()["x"]
    table.evaluate("(node) => { node.scrollLeft = 999; }")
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
    assert "<marquee" in page.locator("#answer").inner_text()
    assert page.locator("#gold").inner_text() == "Oman"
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


def test_the_first_screen_says_for_each_model_whether_the_lens_beats_length(page, report):
    assert "beat length" in page.locator("#short h2").inner_text()
    lines = page.locator(".leads li").all()
    assert len(lines) == 2
    assert all(sum(map(line.bounding_box().get, ("y", "height"))) < 740 for line in lines)
    rows = report.rows("comparisons", first="ulens", second="length")
    row = next(row for row in rows if "marquee" in row["model"])
    gap, low, high = (f"{100 * float(row[name]):+.1f}" for name in ("difference", "low", "high"))
    assert f"{gap} ({low}, {high})" in page.locator(".leads li", has_text="marquee").inner_text()


def test_search_folds_quotes_and_punctuation(page):
    for typed, expected in (
        ("'Don't Stop'", "Who sang"),
        ("Who sang Don't Stop?", "Who sang"),
        ("\u201cRosebud\u201d in Kane\u2019s life", "What is"),
    ):
        (shown,) = search(page, typed).all_inner_texts()
        assert shown.startswith(expected)


def test_no_alias_passes_for_the_gold(page):
    open_answer(page, "only aliases")
    shown = page.locator("#gold").inner_text()
    assert shown.startswith("One of 9 accepted: ")
    assert shown.count("alias") == 6


def test_a_long_question_is_shown_whole(page):
    open_answer(page, "the very end")
    assert LONG_QUESTION in page.locator("#question").inner_text()
    assert page.locator("#question").evaluate(
        "(node) => node.scrollHeight <= node.clientHeight + 1"
    )


def test_the_next_answer_and_the_next_page_start_at_the_top(page):
    open_answer(page, "the very end")
    assert page.locator("dialog").evaluate(
        "(node) => { node.scrollTop = 999; return node.scrollTop }"
    )
    close_answer(page)
    page.locator("#rows a").nth(1).click()
    assert page.locator("dialog").evaluate("(node) => node.open && node.scrollTop === 0")
    close_answer(page)
    search(page, "")
    page.locator("#later").click()
    assert 0 <= page.locator("#rows tr").first.bounding_box()["y"] < 150


def test_the_marks_of_tokens_are_told_apart_or_explained(page):
    for words, labels in (("always in doubt", 1), ("never in doubt", 0), ("country is q12?", 2)):
        open_answer(page, words)
        page.select_option("#signal", label="A-cone")
        shown = page.locator("#key span").all_inner_texts()
        assert len(shown) == len(set(shown)) == labels
        assert ("No place is marked" in page.locator("#key").inner_text()) == (not labels)
        close_answer(page)


def test_closed_answers_leave_no_steps_in_the_history(page):
    page.evaluate("history.replaceState({ start: true }, '')")
    for number in range(4):
        search(page, "").nth(number).click()
        close_answer(page)
    assert page.evaluate("history.state") == {"start": True}
    page.locator("#rows a").first.click()
    page.evaluate("history.back()")
    eventually(page, "!document.querySelector('dialog').open")


def test_a_click_beside_a_definition_only_closes_it(page):
    page.locator("#terms summary").scroll_into_view_if_needed()
    page.locator("#short h2 .term").evaluate("(node) => node.click()")
    assert page.locator(":popover-open").count() == 1
    box = page.locator("#terms summary").bounding_box()
    page.mouse.click(box["x"] + 20, box["y"] + 10)
    assert not page.locator(":popover-open").count()
    assert not page.locator("#terms[open]").count()
    page.mouse.click(box["x"] + 20, box["y"] + 10)
    assert page.locator("#terms[open]").count()


def test_selecting_a_rows_text_does_not_open_it(page):
    search(page, "")
    text = page.locator("#rows p").first
    text.scroll_into_view_if_needed()
    box = text.bounding_box()

    def drag():
        page.mouse.move(box["x"] + 1, box["y"] + 8)
        page.mouse.down()
        page.mouse.move(box["x"] + 60, box["y"] + 8, steps=3)
        page.mouse.up()

    def double_click():
        page.mouse.dblclick(box["x"] + 45, box["y"] + 8)

    # In Firefox, Playwright's double click arrives as two single ones.
    is_firefox = page.context.browser.browser_type.name == "firefox"
    for select in [drag] if is_firefox else [drag, double_click]:
        select()
        page.wait_for_timeout(600)
        assert page.evaluate("String(getSelection())")
        assert not page.locator("dialog[open]").count()
        page.evaluate("getSelection().removeAllRanges()")
    text.click()
    page.wait_for_selector("dialog[open]")


def test_a_weak_model_gets_sentences_in_place_of_empty_figures(page, weak_report):
    page.goto((weak_report.out / "report.html").as_uri())
    open_everything(page)
    kept = page.locator("details.top", has_text="Which answers could be kept?").last
    assert kept.locator(".answer").first.inner_text().startswith("Next to none.")
    assert "Risk 10%" not in kept.inner_text()
    table = page.locator("table", has_text="Share of all answers").first
    counts, aurocs = (
        table.locator("tr", has_text=name).first.locator("td").all_inner_texts()
        for name in ("Answers kept", "AUROC of Length")
    )
    assert int(counts[0]) < 50
    assert aurocs[0] == "n/a"
    assert aurocs[-1] != "n/a"


def test_the_ticks_of_long_lengths_stand_apart(page, weak_report):
    page.goto((weak_report.out / "report.html").as_uri())
    picture = page.locator("img[alt^='Length of right and wrong']").get_attribute("src")
    svg = base64.b64decode(picture.partition(",")[2]).decode()
    page.goto("about:blank")
    page.set_content(svg[svg.index("<svg") :])
    ticks = page.locator("[id^=xtick] text").all()
    assert [tick.text_content() for tick in ticks] == ["10k", "20k", "30k"]
    boxes = [tick.bounding_box() for tick in ticks]
    assert all(a["x"] + a["width"] + 4 < b["x"] for a, b in pairwise(boxes))
