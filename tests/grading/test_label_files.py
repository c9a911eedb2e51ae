"""A label is never lost, and only what a person changed is one."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from driving import command
from harness.test_stock_tasks import SAY, Bench
from made_runs import Report, make_cell, make_run, make_trace, write_table
from stub_server import Stub, completion

from lm_eval_uspace import load_gate
from lm_eval_uspace.cli import main
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.grading.verdict import Gold

pytestmark = pytest.mark.slow


@pytest.fixture
def runs(tmp_path):
    make_cell(make_run(tmp_path / "runs"), 300)
    return tmp_path / "runs"


def report(runs, *flags):
    return Report(runs.parent / "out", runs, *flags)


def accuracy(made):
    return made.number("metrics", metric="acc")


def store(runs, rows, without=()):
    path = runs.parent / "edited.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        names = [name for name in rows[0] if name not in without]
        writer = csv.DictWriter(file, names, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    assert main(["grade", str(runs), "--labels", str(path)]) == 0


def corrected(made, first, last):
    """Its answers.csv, with some of the wrong answers called right."""
    rows = made.rows("answers")
    for row in [row for row in rows if row["correct"] == "0"][first:last]:
        row["correct"] = "1"
    return rows


@pytest.mark.parametrize("without", [(), ("reported",)])
def test_rows_that_were_not_changed_replace_no_label(runs, without, capsys):
    before = accuracy(report(runs))
    store(runs, corrected(report(runs), 0, 40), without)
    by_rule = report(runs, "--grading", "paper")
    assert accuracy(by_rule) == before
    store(runs, corrected(by_rule, 40, 45), without)
    assert "In 40 unchanged rows, the report's verdict differs" in capsys.readouterr().out
    after = report(runs)
    assert accuracy(after) == pytest.approx(before + 45 / 300)
    assert "45 of 300 answers have a person's label" in after.text


def test_a_label_can_be_taken_back_and_a_verdict_vouched_for(runs):
    before = accuracy(report(runs))
    store(runs, corrected(report(runs), 0, 2))
    rows = report(runs).rows("answers")
    next(row for row in rows if "Rome" in row["answer"] and row["correct"] == "1")["correct"] = "0"
    next(row for row in rows if "Oman" in row["answer"])["reported"] = ""
    store(runs, rows)
    after = report(runs)
    assert accuracy(after) == pytest.approx(before + 1 / 300)
    assert "3 of 300 answers have a person's label, and 1 of those" in after.text


def test_a_gate_rests_on_the_labels_unless_a_rule_is_named(runs):
    store(runs, corrected(report(runs), 0, 300))
    for flags, labels, errors in (
        ([], "labels, and else paper", False),
        (["--grading", "paper"], "paper", True),
    ):
        words = ["calibrate", str(runs), "--risk", "0.5", "--out", str(runs.parent / "g"), *flags]
        assert main(words) == 0
        fields = load_gate(runs.parent / "g").fields
        assert fields["holds_for"]["labels"] == labels
        assert bool(fields["evidence"]["wrong_among_kept"]) == errors


def test_the_latest_label_counts_in_every_folder_that_holds_the_answer(runs):
    (first,) = runs.iterdir()
    second = make_cell(make_run(runs, temperature=0.7), 300).run.path

    def verdict(folder):
        return Report(runs.parent / "out", folder).rows("items", id="q0")[0]["correct"]

    for folder, label in ((first, "1"), (second, "0"), (first, "1")):
        path = write_table(runs.parent / "l.csv", {"id": ["q0"], "correct": [label]})
        assert main(["grade", str(folder), "--labels", str(path)]) == 0
        assert verdict(first) == label
        assert verdict(second) == label


def test_answers_without_their_questions_share_no_label(tmp_path):
    cell = make_cell(make_run(tmp_path / "runs"), 2)
    for id_ in ("q0", "q1"):
        trace = make_trace(np.random.default_rng(0), id_, wrong=False, answer="Yes")
        cell.write(replace(trace, item=Item(id_, "short", "", "", "")))
    store(tmp_path / "runs", [{"id": "q0", "correct": 1}])
    assert [row["correct"] for row in report(tmp_path / "runs").rows("items")] == ["1", ""]


def test_labels_can_stand_over_the_judge(runs):
    with Stub(lambda _: completion(["Yes"])) as stub:
        judge = f"base_url={stub.url},model=j"
        assert main(["grade", str(runs), "--rule", "judge", "--judge", judge]) == 0
    rows = report(runs, "--grading", "judge").rows("answers")
    store(runs, [rows[0] | {"correct": "0"}, *rows[1:]])
    assert accuracy(report(runs, "--grading", "judge")) == 1
    assert accuracy(report(runs, "--grading", "judge+labels")) == pytest.approx(299 / 300)


def test_a_stock_task_takes_the_judge_and_labels_in_the_report_and_in_lm_evals_table(tmp_path):
    bench = Bench(tmp_path)
    task = bench.task("say", **SAY | {"filter_list": SAY["filter_list"][:1]})

    def answer(body):
        asked = body["messages"][-1]["content"]
        if "Reference answer: Paris" in asked:
            return completion(["Yes" if "light" in asked else "No"])
        return completion([("Paris", "The city of light", "Rome")[body["seed"] % 3], ""])

    with Stub(answer) as stub:
        server = f"base_url={stub.url},model=m"
        words = ["--model", "uspace-api", "--model_args", f"{server},run_dir={bench.runs}"]
        words += ["--include_path", tmp_path, "--tasks", task]
        command(*words, limit=30)
        assert main(["grade", str(bench.runs), "--rule", "judge", "--judge", server]) == 0
        assert not any("Candidate answer: Paris" in json.dumps(body) for body in stub.bodies)
        for flags, right in (
            ((), {"Paris"}),
            (("--grading", "judge"), {"Paris", "The city of light"}),
        ):
            rows = report(bench.runs, *flags).rows("answers")
            assert {row["answer"] for row in rows if row["correct"] == "1"} == right
        rows = report(bench.runs).rows("answers")
        store(bench.runs, [row | {"correct": int(row["id"]) % 2} for row in rows])
        table = command(*words, limit=30)["results"]["say"]
    made = report(bench.runs)
    assert accuracy(made) == 0.5
    assert table["auroc,msp"] == made.number("metrics", score="msp", metric="auroc")


@pytest.mark.parametrize(
    ("target", "golds"),
    [
        ("Paris", ["Paris"]),
        ("['Paris', 'City of Light']", ["Paris", "City of Light"]),
        ("9 * 2 = <<9*2=18>>18\n#### 18", ["18"]),
        ("[1, 2]", ["[1, 2]"]),
        ("", []),
    ],
)
def test_a_stock_tasks_target_gives_its_golds(target, golds):
    assert Gold.from_builtin_task(Item("1", "short", "?", "?", target)).answers == golds
