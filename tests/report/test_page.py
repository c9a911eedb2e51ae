"""The page, its figures and trace viewer, and text that must stay text."""

import base64
import hashlib
import json
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from made_runs import Report, make_cell, make_columns, make_run, make_trace, write_table
from PIL import Image

from lm_eval_uspace.analysis.score_names import FITTED_SCORES
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.report import glossary
from lm_eval_uspace.report.content import answers, viewer
from lm_eval_uspace.report.content.plots import kept_accuracy
from lm_eval_uspace.report.content.viewer import MOST_TOKENS
from lm_eval_uspace.scores.choices import CHOICE_SCORES
from lm_eval_uspace.scores.registry import SCORES
from lm_eval_uspace.store.trace import doubt_shares

pytestmark = pytest.mark.slow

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


def picked(page):
    """For each answer that the viewer suggests, its id and its trace."""
    data = json.loads(page.scripts[0])
    suggested = []
    for _, indexes in data["picks"]:
        suggested += [(data["rows"][i][1], data["traces"][str(i)]) for i in indexes]
    return suggested


def test_the_page_is_self_contained_and_opens_with_three_answers(made):
    _, report, page = made
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert not re.search(r"https?:|url\(|@import", report.html)
    first_screen = re.sub("<.*?>", "", report.html.partition("<body>")[2].partition("<details")[0])
    for question in (
        "Which score is best?",
        "Does U-Lens beat length?",
        "Can this run be trusted?",
    ):
        assert question in first_screen
        assert question in report.text
    assert "higher means more doubt" in first_screen
    assert "Not yet" in first_screen
    allowed = base64.b64encode(hashlib.sha256(page.scripts[1].encode()).digest()).decode()
    assert f"script-src 'sha256-{allowed}'" in report.html
    labels = ("Length", "handed", "chance", "Tenth of the thinking", "Budget")
    for figure, label in zip(page.figures(), labels, strict=True):
        assert label in figure


def test_every_score_has_its_name_and_its_meaning_one_tap_away(made):
    _, report, _ = made
    assert {*CHOICE_SCORES, *FITTED_SCORES, "p_true", "tokur_total"} < set(SCORES)
    for score in SCORES.values():
        assert score.title
        assert score.meaning.endswith(".")
        assert score.source
    for key in {row["score"] for row in report.rows("metrics")} - {"answers"}:
        (number,) = re.findall(f'popover id="term-(\\d+)" data-key="{key}"', report.html)
        assert f'popovertarget="term-{number}">{glossary.score_title(key)}<' in report.html
    assert "generated and scored on its weights" in report.text


def test_the_best_score_is_held_against_length_at_the_level_of_all_that_were_ranked(tmp_path):
    columns = make_columns([("m", "t", 1)], 600)
    report = Report(tmp_path / "out", write_table(tmp_path / "t.csv", columns))
    (row,) = report.rows("best")
    assert row["first"] == "good"
    assert row["level"] == "0.975"
    assert row["verdict"] == "better"
    assert "best? good." in report.text
    assert "length? Yes." in report.text
    assert "No warning sign" in report.text
    assert "as t.csv gives them" in report.text


def test_rows_that_are_equal_by_construction_say_why(tmp_path):
    make_cell(make_run(tmp_path), 30)
    text = Report(tmp_path / "out", tmp_path).text
    assert "| DeepConf tail" not in text.partition("## Is the difference real?")[0]
    assert re.search("Left out for being equal to DeepConf: [^.]*DeepConf tail", text)
    assert "window of 2,048" in text


def test_the_viewer_suggests_the_most_doubtful_answers_and_the_most_confident_errors(made):
    _, report, page = made
    ranked = sorted(report.rows("items"), key=lambda row: float(row["ulens"]))
    expected = ranked[::-1][:5] + [row for row in ranked if row["correct"] == "0"][:5]
    assert [item_id for item_id, _ in picked(page)] == [row["id"] for row in expected]
    assert len(json.loads(page.scripts[0])["rows"]) == 40


def test_a_long_trace_is_shown_whole_with_its_markup_as_text(made):
    cell, _, page = made
    shown, trace = picked(page)[0][1], cell.read("q0")
    assert "".join(shown["pieces"]) == trace.text
    assert shown["pieces"][shown["readout"]] == "</think>"
    assert "marquee" not in page.tags
    signals = np.frombuffer(base64.b64decode(shown["signals"]), np.uint8).reshape(16_000, 7)
    np.testing.assert_allclose(signals[:, :4], 100 * doubt_shares(trace.coordinates), atol=0.5)
    np.testing.assert_allclose(signals[:, 6], -20 * trace.logprob, atol=0.501)


def test_a_longer_trace_keeps_its_opening_and_its_read_out(made):
    shown = picked(made[2])[1][1]
    positions = [t for start, end in shown["stretches"] for t in range(start, end)]
    assert len(positions) == len(shown["pieces"]) == MOST_TOKENS
    assert positions[0] == 0
    assert shown["pieces"][positions.index(shown["readout"])] == "</think>"


def test_what_the_page_holds_is_bounded_and_it_says_so(tmp_path, monkeypatch):
    run = make_run(tmp_path)
    for task in "abcd":
        make_cell(run, 30, task=task)
    monkeypatch.setattr(viewer, "ALL_UP_TO", 100)
    monkeypatch.setattr(answers, "MOST_ANSWERS", 30)
    page = Page(Report(tmp_path / "out", tmp_path).html)
    data = json.loads(page.scripts[0])
    assert len(data["traces"]) <= viewer.MOST_PICKS
    assert len(data["picks"]) == 8
    assert f"holds {len(data['rows'])} of 120 answers" in page.text
    assert len(data["rows"]) < 60


def test_a_gold_is_one_readable_answer_with_its_aliases_apart():
    aliases = (
        "rihrih",
        "rianna",
        "robyn r fenty",
        "rihanna",
        "rihanna singer",
        "robyn rihanna fenty",
    )
    assert Item("1", "short", "?", "?", "", aliases).readable_golds[0] == "rihanna"
    assert Item("1", "short", "?", "?", "Rihanna", aliases[2:4]).readable_golds == (
        "Rihanna",
        "robyn r fenty",
    )
    assert Item("1", "choice", "?", "?", "B", options=("Quito", "Lima")).readable_golds == (
        "B. Lima",
    )
    assert Item("1", "short", "?", "?", "").readable_golds == ()


def test_figures_are_written_at_column_width_and_replace_only_our_own(tmp_path):
    out = tmp_path / "out"
    for model in ("../a", "b"):
        Report(out, write_table(tmp_path / "t.csv", make_columns([(model, "t", 1)], 15)), figures=1)
        (out / "figures" / "mine.png").write_bytes(b"mine")
    names = {path.name for path in (out / "figures").iterdir()}
    stems = {f"{kind}-b-t" for kind in ("auroc", "lengths", "handing-over")}
    assert names == {
        "mine.png",
        "captions.txt",
        *(f"{s}.{e}" for s in stems for e in ("pdf", "png")),
    }
    assert Image.open(out / "figures" / "auroc-b-t.png").width in (989, 990)
    assert b"/MediaBox [ 0 0 237.6" in (out / "figures" / "auroc-b-t.pdf").read_bytes()


@pytest.fixture(scope="module")
def with_markup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tex")
    columns = make_columns([(MARKUP + r" \input{x} 100% ~^_# -- é", "t&u", 41)])
    columns[r"[a]\end{tabular}"] = columns.pop("good")
    return Report(folder / "out", write_table(folder / "t.csv", columns))


def test_the_latex_tables_hold_the_numbers_of_the_csv_files_and_no_markup(with_markup):
    text = (with_markup.out / "tables.tex").read_text(encoding="ascii")
    assert r"\input{x}" not in text
    assert text.count(r"\end{tabular}") == text.count(r"\toprule") == 4
    table_rows = [
        line.removesuffix(r" \\").split(" & ")[1:]
        for line in text.splitlines()
        if line.startswith("noise &")
    ]
    metrics = (
        ("auroc", "auroc_lc", "auroc_bal"),
        ("auprc", "auprc_lc", "prr"),
        ("aurc", "aurc_lc"),
    )
    chance = with_markup.number("metrics", score="noise", metric="auprc_lc_random")
    assert table_rows[1].pop(2) == f"{100 * chance:.1f}"
    for cells, names in zip(table_rows, metrics, strict=True):
        rows = [with_markup.rows("metrics", score="noise", metric=name)[0] for name in names]
        numbers = [[100 * float(row[part]) for part in ("value", "low", "high")] for row in rows]
        assert cells == ["{:.1f} ({:.1f}, {:.1f})".format(*bounds) for bounds in numbers]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex with booktabs")
@pytest.mark.parametrize("name", ["tables.tex", "paper.tex"])
def test_the_latex_tables_compile_alone_and_within_a_paper(name, with_markup):
    (with_markup.out / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs}"
        r"\begin{document}A \input{tables} B\end{document}"
    )
    words = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", name]
    done = subprocess.run(
        words, cwd=with_markup.out, capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == 0, done.stdout[-2000:]
    assert "Output written" in done.stdout, done.stdout[-2000:]


def test_user_text_stays_text_everywhere(tmp_path, capsys):
    columns = make_columns([(f"={MARKUP}", "1. @task_", 41)], 30)
    columns["id"] = ["-1", "'+2", "=cmd()", *columns["id"][3:]]
    columns["@<i>$x^{$"] = columns.pop("good")
    report = Report(tmp_path / "out", write_table(tmp_path / "t.csv", columns), figures=1)
    page = Page(report.html)
    assert not {"marquee"} & set(page.tags)
    assert page.tags.count("script") == 2
    assert MARKUP in page.text
    assert "<i>$" not in report.html
    assert "@<i>$x^{$" in page.figures()[1]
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


@pytest.mark.parametrize("models", [1, 2, 4])
def test_the_terminal_gets_one_screen_with_the_answer_first(models, tmp_path, capsys):
    columns = make_columns([(f"m{number}", "t", 41) for number in range(models)])
    rng = np.random.default_rng(1)
    columns |= {f"more{n}": rng.normal(size=250 * models).round(4) for n in range(20)}
    report = Report(tmp_path / "out", write_table(tmp_path / "t.csv", columns))
    value = report.number("metrics", model="m0", score="good", metric="auroc")
    lines = capsys.readouterr().out.strip().splitlines()
    assert len(lines) <= 36
    assert lines[0].endswith("beat length?")
    assert all(f"m{number}, t: " in lines[1 + number] for number in range(models))
    assert any(re.match(rf"good +{100 * value:.1f} ", line) for line in lines)
    assert lines[-1].endswith("report.html")


def test_handing_over_keeps_the_lowest_scores_and_splits_ties_evenly():
    wrong = np.array([0, 0, 0, 0, 1, 0, 1, 0, 1, 1], dtype=bool)
    curve = kept_accuracy(wrong, np.array([1, 2, 3, 4, 5, 5, 5, 5, 9, 9]))
    assert curve[[0, 20, 40, 60]] == pytest.approx([6 / 10, 6 / 8, 5 / 6, 1])
