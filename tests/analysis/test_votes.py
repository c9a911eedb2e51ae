"""Several answers to one question: agreement, votes, and AUROC within a question."""

import csv
import gzip
import random
import re
from collections import Counter
from dataclasses import replace
from itertools import combinations, product
from statistics import mean

import numpy as np
import pandas as pd
import pytest
from made_runs import Report, make_run, make_trace, write_table
from reference_data import reference_file

from lm_eval_uspace.data.item import ItemSet
from lm_eval_uspace.data.prompts import math_item
from lm_eval_uspace.data.task_results import as_prediction

COLUMNS = ("id", "seed", "prediction", "correct", "length", "doubt")


def made_rows(seed):
    """With ties in every score, missing predictions, and items that have different seeds."""
    rng, rows = random.Random(seed), []
    for item in range(30):
        for number in rng.sample(range(12), rng.randint(1, 9)):
            said = rng.choice(["A", "A", "B", "C", "D", ""])
            values = item, number, said, int(said == "A"), rng.randint(1, 3), rng.randint(0, 4)
            rows.append(dict(zip(COLUMNS, values, strict=True)))
    return rows


def slow_majority(answers):
    votes = Counter(one["prediction"] for one in answers)
    return mean(said == "A" for said, n in votes.items() if n == max(votes.values()))


def slow_vote(method, group):
    way, _, name = method.partition(":")
    if not (answers := [one for one in group if one["prediction"]]):
        return 0
    if way == "majority":
        return slow_majority(answers)
    size = 1 if way == "lowest" else (len(answers) + 1) // 2
    lowest = sorted(one[name] for one in answers)[:size]
    choices = (own for own in combinations(answers, size) if sorted(a[name] for a in own) == lowest)
    return mean(map(slow_majority, choices))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_votes_within_and_disagreement_equal_slow_versions(seed, tmp_path):
    rows = made_rows(seed)
    table = write_table(tmp_path / "t.csv", {name: [row[name] for row in rows] for name in COLUMNS})
    report = Report(tmp_path / "out", table)
    items = [sorted((r for r in rows if r["id"] == n), key=lambda r: r["seed"]) for n in range(30)]
    found = [row for row in report.rows("votes") if "combined" not in row["method"]]
    assert len(found) == 5 * 4
    for row in found:
        k = int(row["k"])
        groups = [[own[n : n + k] for n in range(0, len(own) - k + 1, k)] for own in items]
        groups = [own for own in groups if own]
        right = mean(mean(slow_vote(row["method"], group) for group in own) for own in groups)
        cost = mean(mean(sum(a["length"] for a in group) for group in own) for own in groups)
        assert (float(row["value"]), float(row["tokens"])) == pytest.approx((right, cost))
    for name in ("length", "doubt"):
        pairs = [
            [
                np.sign(a[name] - b[name]) / 2 + 0.5
                for a in own
                for b in own
                if a["correct"] < b["correct"]
            ]
            for own in items
        ]
        assert report.number("within", score=name) == pytest.approx(
            mean(map(mean, filter(None, pairs)))
        )
    for row in report.rows("items"):
        others = [one for one in items[int(row["id"])] if one["seed"] != int(row["seed"])]
        differ = [not row["prediction"] or one["prediction"] != row["prediction"] for one in others]
        assert (
            row["disagreement"] == ""
            if not others
            else float(row["disagreement"]) == pytest.approx(mean(differ))
        )


@pytest.mark.slow
def test_the_check_figures_of_real_samples(tmp_path):
    with gzip.open(reference_file("samples/gpqa_diamond.csv.gz"), "rt", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["model"] == "gpt-oss-20b"]
    write_table(tmp_path / "t.csv", {name: [row[name] for row in rows] for name in rows[0]})
    report = Report(tmp_path / "out", tmp_path / "t.csv", figures=1)
    found = [
        *(
            report.number("averages", score=n, metric="auroc", items="own")
            for n in ("disagreement", "length")
        ),
        report.number("within", score="length"),
        *(report.number("votes", method="majority", k=k) for k in ("1", "4", "16")),
        report.number("votes", method="lowest:length", k="4"),
    ]
    assert found == pytest.approx(
        [0.8566, 0.7373, 0.5609, 0.6354, 0.6826, 0.7222, 0.6515], abs=5e-5
    )
    assert "Disagreement (needs further samples)" in report.text
    (gains,) = [line for line in report.text.splitlines() if "gain over one answer" in line]
    gain_of_four = [float(number) for number in re.findall(r"[+-][\d.]+", gains.split("|")[4])]
    assert gain_of_four == pytest.approx([4.7, 3.2, 6.2], abs=0.3)
    assert "combined" not in report.rows("items")[0]
    assert list(report.out.glob("figures/votes-*.pdf"))


def maths_run(root, temperature):
    run, rng = make_run(root, temperature=temperature), np.random.default_rng(0)
    said = {1: r"\boxed{\frac{1}{2}}", 2: r"\boxed{3}", 3: r"\boxed{0.5}", 4: "No idea."}
    for seed, answer in said.items():
        cell = run.cell("sums", seed, ItemSet("made up", 1, 0, "", "abc", False), "careful")
        cell.plan(["q"])
        trace = make_trace(rng, "q", wrong=False, task="sums", seed=seed, answer=answer)
        cell.write(replace(trace, item=math_item("q", "Half?", "1/2")))
    return Report(root / "out", root)


@pytest.mark.slow
def test_maths_is_equal_as_the_grader_sees_it_also_after_a_round_trip(tmp_path):
    report = maths_run(tmp_path / "sampled", 0.6)
    for one in (report, Report(tmp_path / "again", report.out / "items.csv")):
        half, three, same, none = (row["prediction"] for row in one.rows("items"))
        assert half == same != three
        assert none == ""
        assert [float(row["disagreement"]) for row in one.rows("items")] == pytest.approx(
            [2 / 3, 1, 2 / 3, 1]
        )
        assert one.number("votes", method="majority", k="4") == 1
    greedy = maths_run(tmp_path / "greedy", 0)
    assert not greedy.rows("votes")
    assert "disagreement" not in greedy.rows("items")[0]


def test_a_stock_tasks_prediction_is_what_its_filter_found():
    worked = "First add two and two, and then take the sum, which is 4."
    assert [as_prediction(one, worked) for one in ("4", "[invalid]", worked)] == ["4", "", ""]
    assert as_prediction("Paris", " Paris") == "Paris"


@pytest.mark.slow
def test_one_answer_and_a_majority_are_compared_on_the_same_items(tmp_path):
    """Only the easy items have several seeds, and an item's answers are all the same."""
    rows = [
        (item, seed, "A", int(item % 10 < (9 if item < 120 else 2)), 5 + seed, item)
        for item in range(200)
        for seed in range(4 if item < 120 else 1)
    ]
    table = write_table(
        tmp_path / "t.csv", dict(zip(COLUMNS, zip(*rows, strict=True), strict=True))
    )
    report = Report(tmp_path / "out", table, figures=1)
    assert "One answer is right on 90.0%, and the majority of 4 on 90.0%" in report.text
    assert "Every point is on the same 120 items" in report.html
    assert report.number("votes", method="majority", k="1") == pytest.approx(0.62)


@pytest.mark.slow
def test_the_majoritys_gain_is_the_difference_of_the_two_accuracies_beside_it(tmp_path):
    """A third of the items have two wrong answers and then two right. The others have two right."""
    rows = []
    for item in range(90):
        verdicts = [0, 0, 1, 1] if item % 3 == 0 else [1, 1]
        for seed, right in enumerate(verdicts):
            rows.append((item, seed, "A" if right else "B", right, 5 + seed, item))
    columns = dict(zip(COLUMNS, zip(*rows, strict=True), strict=True))
    report = Report(tmp_path / "out", write_table(tmp_path / "t.csv", columns))
    assert "One answer is right on 83.3%, and the majority of 2 on 83.3%" in report.text
    assert "that is a gain of 0.0 " in report.text


def test_an_unlabelled_answer_still_counts_in_the_others_disagreement(tmp_path):
    rows = [
        (item, seed, "A", "" if (item, seed) == (0, 0) else item % 2, 5, item)
        for item in range(30)
        for seed in range(4)
    ]
    columns = dict(zip(COLUMNS, zip(*rows, strict=True), strict=True))
    report = Report(tmp_path / "out", write_table(tmp_path / "t.csv", columns))
    assert {(r["prediction"], float(r["disagreement"])) for r in report.rows("items")} == {("A", 0)}
    assert "on the 29 items" in report.text


def test_the_summary_over_models_says_that_a_vote_depends_on_undecided_answers(tmp_path):
    """The lowest `doubt` always picks an undecided answer, and the majority is right on half."""
    rows = []
    for model, item, seed in product("ab", range(40), range(4)):
        row = {"model": model, "id": item, "seed": seed, "length": 5, "doubt": seed}
        if seed == 0:
            row |= {"prediction": "B", "status": "ungraded", "why_ungraded": "undecided"}
        else:
            row |= {"prediction": "A", "status": "scored", "correct": item % 2}
        rows.append(row)
    pd.DataFrame(rows).to_csv(tmp_path / "t.csv", index=False)
    text = Report(tmp_path / "out", tmp_path / "t.csv").text
    assert "Whether it beats the majority depends on the undecided answers" in text
    assert "beats the majority depends on the undecided answers in both models." in text
