"""The page of a report on several models, in a browser. test_browser.py says how to run this.

Two models have U-Lens, long thinking traces and a padding study. Five come from a score table.
"""

# ruff: noqa: F811  (A test's argument has the name of the fixture that is imported for it.)

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from made_runs import Report, make_cell, make_columns, make_run, make_trace
from report.browsing import (  # noqa: F401
    browser,
    driver,
    eventually,
    on_request,
    open_answer,
    open_everything,
    page,
    search,
)

from lm_eval_uspace.scores.compute import score
from lm_eval_uspace.store.stored_scores import STUDIES_FOLDER, StoredScore

pytestmark = on_request
TASK = "uspace_triviaqa"
TABLE_MODELS = ["alpha-7b", "alpha-7b-think", "beta", "gamma", "zeta"]
PADDING_SHIFTS = {"length": 30, "mean_nll": 1, "ulens": -1, "a_cone": 0}


def add_padding_study(cell, ids):
    """Store a study in which each multiple of the padding moves a score by its shift."""
    multiples = [1, 4]
    names = [f"{name}@{multiple}" for name in PADDING_SHIFTS for multiple in multiples]
    study = StoredScore(
        cell, "padding", names, {"multiples": multiples, "median": 30}, {}, STUDIES_FOLDER
    )
    study.make_current()
    for item_id in ids:
        plain = score(cell.read(item_id))
        values = {}
        for name, shift in PADDING_SHIFTS.items():
            values |= {f"{name}@{n}": plain[name] + n * shift for n in multiples}
        study.artifact(item_id, "made").write({"id": item_id, "values": values, "counts": {}})


def score_table():
    """Five models. The last has four seeds, of which one has few short wrong answers."""
    cells = [(model, TASK, 1) for model in TABLE_MODELS]
    cells += [("zeta", TASK, seed) for seed in (2, 3, 4)]
    frame = pd.DataFrame(make_columns(cells))
    wrong_letters = np.random.default_rng(0).choice(list("BCD"), len(frame))
    frame["prediction"] = np.where(frame.correct, "A", wrong_letters)
    frame["length_unit"] = "tokens"
    is_thin = (frame.seed == 4) & (frame.correct == 0)
    frame.loc[is_thin, "length"] += 128
    return frame


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    rng = np.random.default_rng(0)
    for model in ("lens/large", "lens/small"):
        cell = make_cell(make_run(folder / "runs", model=model), 220)
        for item_id in ("q0", "q1"):
            trace = make_trace(rng, item_id, wrong=True, tokens=30_000)
            cell.write(replace(trace, entropy=trace.entropy + 5))
        add_padding_study(cell, [f"q{number}" for number in range(2, 62)])
    score_table().to_csv(folder / "scores.csv", index=False)
    return folder / "runs", folder / "scores.csv"


@pytest.fixture(scope="module")
def report(inputs, tmp_path_factory):
    return Report(tmp_path_factory.mktemp("out"), *inputs, figures=2)


@pytest.fixture(scope="module")
def compared(inputs, tmp_path_factory):
    return Report(tmp_path_factory.mktemp("out"), *inputs, "--compare", "good:noise")


def open_section(page, title):
    section = page.locator("details.top", has=page.locator("h2", has_text=title))
    section.locator("> summary").click()
    return section


def open_part(section, model):
    name = section.page.locator("> summary", has_text=f"{model}, ")
    part = section.locator("> details", has=name)
    part.locator("> summary").click()
    return part


def opening(section):
    """Return the answer with which a section or a subsection opens."""
    return " ".join(section.locator("> .answer").all_inner_texts())


def test_each_line_names_the_score_that_it_judges(page):
    assert page.locator("#short h2").first.inner_text() == "Does a score beat length?"
    for model, title in (("lens/small", "U-Lens"), ("beta", "good")):
        verdict = page.locator(".leads li", has_text=model).locator(".verdict").inner_text()
        assert f"for {title}" in verdict


def test_the_comparison_that_was_asked_for_leads(page, compared):
    page.goto((compared.out / "report.html").as_uri())
    assert page.locator("#short h2").first.inner_text() == "Does good beat noise in AUROC?"
    gap = compared.number("comparisons", "difference", model="beta", first="good")
    assert f"{100 * gap:+.1f} (" in page.locator(".leads li", has_text="beta").inner_text()
    assert "lacks good" in page.locator(".leads li", has_text="lens/small").inner_text()


def test_one_plot_has_a_row_for_each_model_that_opens_its_entry(page):
    rows = page.locator("#short .chart .name a")
    assert rows.count() == 7
    rows.filter(has_text="gamma").click()
    assert page.locator("#findings > details[open] > summary").inner_text().startswith("gamma")


def test_padding_has_a_plot_and_says_which_scores_rise_fall_or_stay(page):
    section = open_section(page, "when only the length changes")
    assert "Mean NLL rises in both models" in opening(section)
    part = open_part(section, "lens/large")
    assert "rise: Length and Mean NLL. These fall: U-Lens." in opening(part)
    assert "no clear change: A-cone." in opening(part)
    assert part.locator(".chart .track .point").count() == 2 * len(PADDING_SHIFTS)


def test_votes_give_the_paired_gain_and_the_unit_of_the_cost(page, report):
    section = open_section(page, "pick the right answer")
    one, four = (report.number("votes", method="majority", k=k) for k in ("1", "4"))
    gain = re.escape(f"{100 * (four - one):+.1f}")
    assert re.search(rf"a gain of {gain} \(\+[\d.]+, \+[\d.]+\) points", opening(section))
    assert section.locator("tr", has_text="Cost of a group, in tokens").count() == 1


@pytest.mark.parametrize("title", ["How much of each score", "could be kept", "budget were"])
def test_a_section_opens_over_all_models_and_the_last_has_its_own_sentence(page, title):
    section = open_section(page, title)
    assert "7 models" in opening(section)
    assert not section.locator("> details[open]").count()
    assert opening(open_part(section, "zeta"))


def test_the_budget_says_whether_the_finding_changes_and_why_a_number_is_missing(page):
    section = open_section(page, "budget were")
    assert re.match("The finding (holds|changes)", opening(section))
    part = open_part(section, "zeta")
    assert "under 128, seed 4 keeps 0 wrong answers" in part.inner_text()


def test_trust_it_opens_that_models_entry_every_time(page):
    link = page.locator(".leads li", has_text="gamma").locator("a")
    entry = page.locator("#findings > details", has=page.locator("h3", has_text="gamma, "))
    for _ in range(2):
        link.click()
        assert entry.get_by_text("Can this run be trusted?").is_visible()
        assert 0 <= round(entry.bounding_box()["y"]) < 740
        entry.locator("> summary").click()
        page.locator("#findings > summary").click()


def test_no_row_says_undefined(page, report):
    assert report.rows("comparisons", verdict="undefined")
    open_everything(page)
    assert not page.locator("tr", has_text="undefined").count()
    assert "Left out, since they lack these scores: 5 of 7 models" in page.inner_text("main")


def test_the_models_stand_side_by_side_with_intervals(page, report):
    section = open_section(page, "side by side")
    (row,) = report.rows("metrics", model="beta", score="good", metric="auroc")
    assert (
        f"({100 * float(row['low']):.1f}, {100 * float(row['high']):.1f})" in section.inner_text()
    )


def test_a_wide_table_has_a_hint_and_no_section_is_endless(page):
    page.evaluate("document.querySelectorAll('.top').forEach((node) => { node.open = true; })")
    heights = page.evaluate("[...document.querySelectorAll('.top')].map((n) => n.offsetHeight)")
    assert max(heights) < 6000
    open_everything(page)
    eventually(
        page,
        """[...document.querySelectorAll(".scroll")].every((box) =>
        box.previousElementSibling.checkVisibility() === box.scrollWidth > box.clientWidth + 1)""",
    )
    is_phone = page.viewport_size["width"] < 500
    assert page.locator(".hint:visible").count() or not is_phone
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_score_tables_answers_show_the_prediction_and_are_found_by_model_and_id(page):
    search(page, "gamm")
    assert page.locator("#count").inner_text().endswith("of 250 answers")
    search(page, "alpha-7b")
    assert page.locator("#count").inner_text().endswith("of 250 answers")
    assert search(page, "beta q12").all_inner_texts() == ["Item q12"]
    frame = score_table()
    (prediction,) = frame.prediction[(frame.model == "beta") & (frame.id == "q12")]
    assert page.locator("#rows p").inner_text() == f"Prediction: {prediction}"
    open_answer(page, "beta q12")
    assert page.locator("#answer").inner_text() == prediction


def test_a_long_thinking_trace_opens_among_the_score_tables(page):
    open_answer(page, "lens/small q1")
    assert page.locator("#about").inner_text().endswith("item q1")
    assert page.locator("#tokens .gap").inner_text() == "10,000 tokens not shown"
    page.locator("#jump").click()
    assert 'the read-out: "</think>"' in page.locator("#token").inner_text()
    assert page.locator("dialog").evaluate("(node) => node.scrollWidth <= node.clientWidth")
