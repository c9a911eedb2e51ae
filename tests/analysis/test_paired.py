"""`--compare-models`, and several models side by side."""

import csv
from itertools import product
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from driving import evaluate
from made_runs import Report, make_cell, make_columns, make_run, write_table
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from lm_eval_uspace import UspaceError
from lm_eval_uspace.analysis.cell_info import CellInfo
from lm_eval_uspace.analysis.numbers import cell_pairs
from lm_eval_uspace.analysis.numbers.layout import make_layout
from lm_eval_uspace.analysis.numbers.paired import anchor_rate, compare_models
from lm_eval_uspace.analysis.read.build import build_table
from lm_eval_uspace.analysis.read.raw_cell import RawCell
from lm_eval_uspace.cli import main


@pytest.mark.slow
def test_the_paired_interval_covers_a_known_difference_at_about_its_level():
    """The two models share each item's difficulty and noise, so unpaired intervals cover always."""
    rng, n, covered = np.random.default_rng(0), 150, []
    truth = {
        ("answers", "acc"): norm.cdf(0.5) - norm.cdf(0.2),
        ("doubt", "auroc"): norm.cdf(1 / 2**0.5) - norm.cdf(0.6 / 2**0.5),
    }
    ids, status = [f"q{i:03}" for i in range(n)], ["scored"] * n
    for _ in range(200):
        hardness, noise, cells = rng.normal(size=n), rng.normal(size=n), []
        for model, skill, signal in (("a", 0.5, 1), ("b", 0.2, 0.6)):
            wrong = 0.9 * hardness + 0.19**0.5 * rng.normal(size=n) > skill
            own = 0.9 * noise + 0.19**0.5 * rng.normal(size=n)
            scores = {"length": np.ones(n), "doubt": signal * wrong + own}
            info = CellInfo(model, "t", "1", Path())
            cells.append(
                RawCell.from_columns(info, ids=ids, status=status, wrong=wrong, scores=scores)
            )
        gaps = compare_models(("a", "b"), make_layout(build_table(cells), 200)).gaps["t"]
        covered.append([gaps[key].low <= value <= gaps[key].high for key, value in truth.items()])
    assert all(0.9 <= share <= 0.985 for share in np.mean(covered, 0))


def test_differences_are_on_the_items_that_both_have(tmp_path, capsys):
    columns = make_columns([("org/a:7b", "t", 1), ("b", "t", 1)], n=300)
    keep = np.r_[0:280, 320:600]
    columns = {name: np.array(own, object)[keep] for name, own in columns.items()}
    columns["good"][300:350] = ""
    report = Report(
        tmp_path / "out", write_table(tmp_path / "t.csv", columns), "--compare-models", "a:7b:b"
    )
    a, b = ({k: v[rows] for k, v in columns.items()} for rows in (slice(20, 280), slice(280, 540)))
    assert list(a["id"]) == list(b["id"])
    (acc,) = report.rows("models", metric="acc")
    assert list(acc) == ["task", "score", "metric", "value", "low", "high", "n"]
    assert acc["n"] == "260"
    assert float(acc["value"]) == pytest.approx(a["correct"].mean() - b["correct"].mean())
    both = b["good"] != ""
    first, second = (
        roc_auc_score(1 - m["correct"][both].astype(int), m["good"][both]) for m in (a, b)
    )
    assert report.number("models", score="good", metric="auroc") == pytest.approx(first - second)
    assert report.number("models", "n", score="good", metric="auroc") == 210
    assert "Models side by side: t" in (report.out / "tables.tex").read_text()
    said = capsys.readouterr().out
    assert said.index("b, t:") < said.index("all models")
    assert len(said.splitlines()) < 45


@pytest.mark.slow
def test_a_run_and_a_table_are_paired_once_the_user_says_their_tasks_are_one(tmp_path):
    make_cell(make_run(tmp_path / "runs"), 60)
    table = write_table(tmp_path / "t.csv", make_columns([("theirs", "triviaqa", 1)], n=80))
    words = [tmp_path / "runs", table, "--compare-models"]
    for asked, cause in (("made:theirs", "--same-task"), ("made:nobody", "'theirs'")):
        with pytest.raises(UspaceError, match=cause):
            Report(tmp_path / "out", *words, asked)
    report = Report(
        tmp_path / "out", *words, "made:theirs", "--same-task", "uspace_triviaqa=triviaqa"
    )
    assert report.number("models", "n", metric="acc") == 60


@pytest.mark.slow
def test_runs_of_one_model_are_named_by_what_differs_and_take_their_own_labels(thinker, tmp_path):
    for args, metadata in (({}, {}), ({"block": 1}, {}), ({}, {"prompt": "Say, now: {question}"})):
        evaluate(
            thinker,
            tmp_path / "runs",
            model_args=args,
            metadata=metadata,
            limit=12,
            bootstrap_iters=0,
        )
    report = Report(tmp_path / "out", tmp_path / "runs", "--compare-models", "block=1:now")
    tags = {row["model"].removeprefix(thinker) for row in report.rows("items")}
    assert tags == {
        " [block=1, prompt=usual]",
        " [block=2, prompt=usual]",
        " [block=2, prompt=Say now: {question}]",
    }
    assert {row["task"] for row in report.rows("items")} == {"uspace_demo"}
    assert report.number("models", "n", metric="anchor_rate") == 12
    rows = report.rows("answers")
    changed = next(row for row in rows if "now" in row["model"] and row["correct"] == "0")
    with (tmp_path / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(changed), (changed | {"correct": "1"}).values()])
    assert main(["grade", str(tmp_path / "runs"), "--labels", str(tmp_path / "labels.csv")]) == 0
    again = Report(tmp_path / "out", tmp_path / "runs")
    assert again.number("items", "correct", model=changed["model"], id=changed["id"]) == 1


def test_the_rate_of_anchor_words_counts_whole_words():
    assert anchor_rate("It is Unclear, or ambiguous; unclearish too.") == 2 / 7


def test_the_same_answers_under_two_budgets_differ_only_in_what_was_cut(tmp_path):
    whole = make_columns([("long", "t", 1)], n=300) | {"status": ["scored"] * 300}
    is_cut = whole["length"] > np.median(whole["length"])
    cut = whole | {"model": ["short"] * 300, "status": np.where(is_cut, "truncated", "scored")}
    tables = [write_table(tmp_path / f"{n}.csv", own) for n, own in enumerate((whole, cut))]
    report = Report(tmp_path / "out", *tables, "--compare-models", "long:short")
    for where in ({"metric": "acc"}, {"score": "good", "metric": "auroc"}):
        (row,) = report.rows("models", **where)
        assert [float(row[name]) for name in ("value", "low", "high")] == [0, 0, 0]
        assert int(row["n"]) == (~is_cut).sum()
    lost = whole["correct"][is_cut].sum() / 300
    assert report.number("models", metric="acc_all") == pytest.approx(lost)
    assert "depends on the failed answers" in report.text


def test_a_seed_on_a_few_hard_items_makes_no_difference_between_equal_runs(tmp_path):
    first = make_columns([("a", "t", 1)], n=300)
    hard = np.argsort(first["correct"])[90:130]
    second = {name: np.array(own)[hard] for name, own in first.items()} | {"seed": [2] * 40}
    own = (first, second, first | {"model": ["b"] * 300})
    tables = [write_table(tmp_path / f"{n}.csv", one) for n, one in enumerate(own)]
    report = Report(tmp_path / "out", *tables, "--compare-models", "a:b")
    for where in ({"metric": "acc"}, {"score": "good", "metric": "auroc"}):
        assert report.number("models", **where) == pytest.approx(0)
    assert "340 of 340 answers were scored, and the mean accuracy" in report.text
    assert "a, t, seed 2 has under 30" in report.text


@pytest.mark.slow
def test_other_seeds_on_the_same_items_give_the_difference_of_the_means(tmp_path):
    cells = [("a", "t", 1), ("a", "t", 2), ("a", "t", 3), ("b", "t", 3), ("b", "t", 4)]
    table = write_table(tmp_path / "t.csv", make_columns(cells))
    report = Report(tmp_path / "out", table, "--compare-models", "a:b")
    where = {"score": "good", "metric": "auroc_lc"}
    a, b = (report.number("averages", model=model, items="own", **where) for model in "ab")
    assert report.number("models", **where) == pytest.approx(a - b)


def test_other_seeds_give_the_mean_over_all_pairs_without_cutting_each_pair(monkeypatch):
    rng = np.random.default_rng(0)
    n = 120
    ids = [f"q{number:03}" for number in range(n)]
    answers = {"a": [], "b": []}
    cells = []
    for model, seeds in (("a", range(7)), ("b", range(10, 15))):
        for seed in seeds:
            is_scored = np.arange(n) >= (30 if seed in (0, 1, 10) else 0)
            wrong = (rng.random(n) < 0.4) | ~is_scored
            doubt = wrong + rng.normal(size=n)
            answers[model].append((is_scored, wrong, doubt))
            cell = RawCell.from_columns(
                CellInfo(model, "t", str(seed), Path()),
                ids=ids,
                status=np.where(is_scored, "scored", "truncated").tolist(),
                wrong=wrong,
                scores={"length": np.ones(n), "doubt": doubt},
            )
            cells.append(cell)
    cut = Mock(wraps=cell_pairs._cut_to_shared)
    monkeypatch.setattr(cell_pairs, "_cut_to_shared", cut)

    gaps = compare_models(("a", "b"), make_layout(build_table(cells), 100)).gaps["t"]

    accuracy_gaps = []
    auroc_gaps = []
    for (a_scored, a_wrong, a_doubt), (b_scored, b_wrong, b_doubt) in product(*answers.values()):
        both = a_scored & b_scored
        accuracy_gaps.append(b_wrong[both].mean() - a_wrong[both].mean())
        a_auroc = roc_auc_score(a_wrong[both], a_doubt[both])
        auroc_gaps.append(a_auroc - roc_auc_score(b_wrong[both], b_doubt[both]))
    assert gaps["answers", "acc"].value == pytest.approx(np.mean(accuracy_gaps))
    assert gaps["doubt", "auroc"].value == pytest.approx(np.mean(auroc_gaps))
    # Each model's seeds have two patterns of truncated answers, so each cell is cut twice.
    assert cut.call_count == 2 * len(cells)


def test_an_id_that_names_another_question_is_no_shared_item(tmp_path):
    columns = make_columns([("a", "t", 1), ("b", "t", 1)], n=100)
    columns["question"] = [f"What is no. {n}?" for n in (*range(100), *range(60), *range(200, 240))]
    table = write_table(tmp_path / "t.csv", columns)
    report = Report(tmp_path / "out", table, "--compare-models", "a:b")
    assert report.number("models", "n", metric="acc") == 60


def test_a_score_on_few_answers_is_marked_beside_the_others(tmp_path, capsys):
    columns = make_columns([("a", "t", 1), ("b", "t", 1)])
    columns["rare"] = [value if n % 25 == 0 else "" for n, value in enumerate(columns["good"])]
    Report(tmp_path / "out", write_table(tmp_path / "t.csv", columns))
    (line,) = [one for one in capsys.readouterr().out.splitlines() if one.startswith("rare")]
    assert line.count("(on 10)") == 2


@pytest.mark.slow
@pytest.mark.parametrize("blank", ["correct", "length", "question"])
def test_what_one_of_two_equal_runs_leaves_blank_makes_no_difference(blank, tmp_path):
    first = make_columns([("a", "t", 1)], n=200)
    first["question"] = [f"What is the number {n}?" for n in range(200)]
    if blank == "length":
        first["status"] = ["truncated"] * 50 + ["scored"] * 150
    second = first | {"model": ["b"] * 200, "question": [q[:-1] for q in first["question"]]}
    count = 200 if blank == "question" else 50
    second[blank] = [""] * count + list(first[blank][count:])
    tables = [write_table(tmp_path / f"{n}.csv", own) for n, own in enumerate((first, second))]
    report = Report(tmp_path / "out", *tables, "--compare-models", "a:b")
    assert {float(row["value"]) for row in report.rows("models", score="answers")} == {0}
    assert report.number("models", "n", metric="acc") == (200 if blank == "question" else 150)


def test_two_items_get_no_verdict(tmp_path):
    columns = make_columns([("a", "t", 1), ("b", "t", 1)], n=2) | {"correct": [1, 1, 0, 0]}
    table = write_table(tmp_path / "t.csv", columns)
    assert "t: They share only 2" in Report(tmp_path / "out", table, "--compare-models", "a:b").text
