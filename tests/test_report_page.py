"""The page, its figures and trace viewer, and text that must stay text."""

import base64
import hashlib
import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from made_runs import Report, make_cell, make_columns, make_run, make_trace, write_table

from lm_eval_uspace.report.content.figures import kept_accuracy
from lm_eval_uspace.report.content.viewer import MOST_TOKENS, MOST_TRACES
from lm_eval_uspace.scores.cone import category_shares

MARKUP = '</script><marquee onstart="x()">*a* | [b](c) $\\frac{$ {{ 7 * 7 }} <!-- \x1b[2J 中'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.scripts, self.text = [], [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        if self.cdata_elem == "script":
            self.scripts.append(data)
        else:
            self.text += data

    def figures(self):
        svgs = [link.partition(",")[2] for link in self.links if link.startswith("data:image/svg")]
        return ["".join(ElementTree.fromstring(base64.b64decode(svg)).itertext()) for svg in svgs]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The most doubtful answers are q0, of 16,000 tokens, and q1, of 60,000. Both hold markup."""
    folder, rng = tmp_path_factory.mktemp("runs"), np.random.default_rng(0)
    cell = make_cell(make_run(folder), 40)
    for i, tokens in enumerate((16_000, 60_000)):
        trace = make_trace(rng, f"q{i}", wrong=True, tokens=tokens, answer=MARKUP + "\ud83d")
        cell.write(replace(trace, entropy=trace.entropy + 100 / (1 + 9 * i)))
    report = Report(folder / "out", folder, figures=1)
    return cell, report, Page(report.html)


def test_the_page_is_self_contained_and_opens_with_findings(made):
    _, report, page = made
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert not re.search(r"https?:|url\(|@import", report.html)
    assert re.findall("<h2>(.*?)</h2>", report.html)[0] == "Findings"
    allowed = base64.b64encode(hashlib.sha256(page.scripts[1].encode()).digest()).decode()
    assert f"script-src 'sha256-{allowed}'" in report.html
    for figure, label in zip(page.figures(), ("AUROC", "Length", "handed", "Budget"), strict=True):
        assert label in figure


def test_the_viewer_holds_the_most_doubtful_answers_and_the_most_confident_errors(made):
    _, report, page = made
    ranked = sorted(report.rows("items"), key=lambda row: float(row["ulens"]))
    expected = ranked[::-1][:5] + [row for row in ranked if row["correct"] == "0"][:5]
    shown = [trace["question"] for trace in json.loads(page.scripts[0])]
    assert shown == [f"Which country is {row['id']}?" for row in expected]


def test_a_long_trace_is_shown_whole_with_its_markup_as_text(made):
    cell, _, page = made
    shown, trace = json.loads(page.scripts[0])[0], cell.read("q0")
    assert "".join(shown["pieces"]) == trace.text and shown["answer"] == trace.answer
    assert shown["pieces"][shown["readout"]] == "</think>" and "marquee" not in page.tags
    signals = np.frombuffer(base64.b64decode(shown["signals"]), np.uint8).reshape(16_000, 6)
    np.testing.assert_allclose(signals[:, :4], 100 * category_shares(trace.coordinates), atol=0.5)


def test_a_longer_trace_keeps_its_opening_and_its_read_out(made):
    shown = json.loads(made[2].scripts[0])[1]
    positions = [t for start, end in shown["positions"] for t in range(start, end)]
    assert len(positions) == len(shown["pieces"]) == MOST_TOKENS and positions[0] == 0
    assert shown["pieces"][positions.index(shown["readout"])] == "</think>"


def test_the_selection_stays_bounded_over_many_tasks(tmp_path):
    run = make_run(tmp_path)
    for task in "abcd":
        make_cell(run, 15, task=task)
    shown = json.loads(Page(Report(tmp_path / "out", tmp_path).html).scripts[0])
    assert len(shown) <= MOST_TRACES and len({trace["group"] for trace in shown}) == 8


def test_user_text_stays_text_everywhere(tmp_path, capsys):
    columns = make_columns([(f"={MARKUP}", "1. @task_", 41)], 30)
    columns["id"] = ["-1", "'+2", "=cmd()", *columns["id"][3:]]
    columns["@<i>$x^{$"] = columns.pop("good")
    report = Report(tmp_path / "out", write_table(tmp_path / "t.csv", columns), figures=1)
    page = Page(report.html)
    assert not {"marquee", "i", "script"} & set(page.tags) and MARKUP in page.text
    assert "@<i>$x^{$" in page.figures()[0]
    assert "\x1b" not in capsys.readouterr().out
    assert not re.search(r"(?<!\\)[<*\[$@]|task_", report.markdown)
    for table in re.findall(r"(?:^\|.*\n)+", report.markdown, re.MULTILINE):
        assert len({len(re.findall(r"(?<!\\)\|", line)) for line in table.splitlines()}) == 1
    for name in ("items", "metrics", "averages", "comparisons"):
        texts = {text for row in report.rows(name) for text in (*row, *row.values())}
        formulas = [text for text in texts if text.startswith(("=", "+", "-", "@"))]
        assert all(re.fullmatch(r"-\d\.[\de-]+", text) for text in formulas)
    assert Report(tmp_path / "again", report.out / "items.csv").rows("items") == report.rows(
        "items"
    )


def test_the_main_tables_print_in_the_terminal(tmp_path, capsys):
    table = write_table(tmp_path / "t.csv", make_columns([("m", "t", 41)]))
    value = Report(tmp_path / "out", table).number("metrics", score="good", metric="auroc")
    printed = capsys.readouterr().out
    assert re.search(rf"^good +{100 * value:.1f} \(", printed, re.MULTILINE)
    assert "good against length" in printed and printed.rstrip().endswith("report.html")


def test_handing_over_keeps_the_lowest_scores_and_splits_ties_evenly():
    wrong = np.array([0, 0, 0, 0, 1, 0, 1, 0, 1, 1], dtype=bool)
    curve = kept_accuracy(wrong, np.array([1, 2, 3, 4, 5, 5, 5, 5, 9, 9]))
    assert curve[[0, 20, 40, 60]] == pytest.approx([6 / 10, 6 / 8, 5 / 6, 1])
