"""No figure rests on a biased remainder: missing, unfinished, truncated or unscored answers."""

import json
from dataclasses import replace

import numpy as np
import pytest
from driving import command
from made_runs import Report, make_cell, make_columns, make_run, write_table
from sklearn.metrics import average_precision_score
from stub_server import Stub, completion

from lm_eval_uspace import UspaceError
from lm_eval_uspace.analysis.stats.bins import length_bins, random_auprc
from lm_eval_uspace.cli import main
from lm_eval_uspace.data.draw import shuffled

DEPENDS = "depends on the truncated answers"


def reply(number):
    """The first 60 of 100 are right, and each is longer than the one before."""
    return completion([" so"] * number + [" Paris" if number < 60 else " Rome", ""])


@pytest.fixture
def metadata(tmp_path):
    columns = {
        "id": range(100),
        "question": [f"No. {n}?" for n in range(100)],
        "answer": ["Paris"] * 100,
    }
    return [
        "--tasks",
        "uspace_custom",
        "--metadata",
        json.dumps({"file": str(write_table(tmp_path / "q.csv", columns))}),
    ]


def import_batch(folder, metadata, answered, expired=(), *flags):
    lines = [{"custom_id": n, "response": {"body": reply(n)}} for n in answered]
    lines += [
        {"custom_id": n, "response": None, "error": {"code": "batch_expired"}} for n in expired
    ]
    (folder / "batch.jsonl").write_text("\n".join(map(json.dumps, lines)))
    words = [str(folder / "batch.jsonl"), "--model_args", f"run_dir={folder / 'runs'}", *flags]
    assert main(["import", *words, *metadata]) == 0
    return Report(folder / "out", folder / "runs")


def makes_gate(path):
    return main(["calibrate", str(path), "--risk", "0.3", "--out", str(path.parent / "g")]) == 0


def assert_only_a_range(report, path):
    assert len(report.rows("items", status="missing")) == 20
    (row,) = report.rows("metrics", metric="acc")
    assert (row["value"], float(row["low"]), float(row["high"])) == (
        "",
        pytest.approx(0.6),
        pytest.approx(0.8),
    )
    assert {row["verdict"] for row in report.rows("comparisons")} == {"undefined"}
    assert "between 60.0% and 80.0%" in report.text
    assert "80 of 100 answers were scored" in report.text
    assert not report.rows("best")
    assert not makes_gate(path)


@pytest.mark.slow
@pytest.mark.parametrize("expired", [range(80, 100), ()], ids=["listed", "in another file"])
def test_expired_requests_are_missing_until_they_are_imported(expired, tmp_path, metadata):
    report = import_batch(tmp_path, metadata, range(80), expired)
    assert_only_a_range(report, tmp_path / "runs")
    assert_only_a_range(
        Report(tmp_path / "again", report.out / "items.csv"), report.out / "items.csv"
    )
    whole = import_batch(tmp_path, metadata, range(80, 100))
    assert whole.number("metrics", metric="acc") == 0.6
    assert makes_gate(tmp_path / "runs")
    assert import_batch(tmp_path, metadata, range(80), expired).rows("items") == whole.rows("items")


@pytest.mark.slow
@pytest.mark.parametrize(("answered", "flags"), [(range(99), ()), (range(80), ("--subset",))])
def test_one_in_a_hundred_or_a_chosen_subset_leaves_the_figures(
    answered, flags, tmp_path, metadata
):
    report = import_batch(tmp_path, metadata, answered, (), *flags)
    assert report.number("metrics", metric="acc") == pytest.approx(60 / len(answered))


@pytest.mark.slow
def test_a_servers_failed_requests_are_missing(tmp_path, metadata, monkeypatch):
    def answer(body):
        number = int(body["messages"][0]["content"].split("No. ")[1].split("?")[0])
        return reply(number) if number < 80 else (504, {})

    with Stub(answer) as stub, pytest.raises(UspaceError, match="20 of 100 answers are missing"):
        args = f"base_url={stub.url},model=m,max_retries=0,run_dir={tmp_path / 'runs'}"
        command("--model", "uspace-api", "--model_args", args, *metadata, limit=None)
    assert_only_a_range(Report(tmp_path / "out", tmp_path / "runs"), tmp_path / "runs")


def test_an_interrupted_run_counts_only_a_beginning_of_its_order(tmp_path):
    cell = make_cell(make_run(tmp_path / "runs"), 100)
    order = shuffled(cell.planned_ids())
    for id_ in order[40::2]:
        cell.trace_path(id_).unlink()
    cell.trace_path(order[5]).write_bytes(b"half")
    report = Report(tmp_path / "out", tmp_path / "runs")
    assert {row["id"] for row in report.rows("items")} == set(order[:40]) - {order[5]}
    assert "is unfinished: 39 of 100 items" in report.text


def table_with_truncated(path, truncated, their_score):
    """On the finished answers `good` beats length clearly. The truncated ones are the longest."""
    columns = make_columns([("m", "t", 1)], 600)
    columns["length"] = np.random.default_rng(1).integers(50, 100, 600)
    columns["length"][:truncated] = 100
    columns["good"] = [their_score] * truncated + columns["good"][truncated:].tolist()
    columns["status"] = ["truncated"] * truncated + ["scored"] * (600 - truncated)
    del columns["noise"]
    return write_table(path, columns)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("truncated", "their_score", "verdict"),
    [
        (120, -9, DEPENDS),
        (120, "", DEPENDS),
        (120, 9, "better"),
        (6, -9, "better"),
        (6, "", "better"),
    ],
)
def test_a_verdict_is_plain_only_if_it_holds_both_ways(truncated, their_score, verdict, tmp_path):
    report = Report(
        tmp_path / "out", table_with_truncated(tmp_path / "t.csv", truncated, their_score)
    )
    assert [row["verdict"] for name in ("comparisons", "best") for row in report.rows(name)] == [
        verdict
    ] * 2
    assert report.number("comparisons", "difference") > 0.25
    assert (report.number("comparisons", "difference_with_truncated") < 0) == (verdict == DEPENDS)
    assert ("m, t: Yes for good" in report.text) == (verdict == "better")
    assert verdict == "better" or "larger budget" in report.text


@pytest.mark.slow
@pytest.mark.parametrize(("lacking", "best", "n"), [(15, "costly", 385), (90, "good", 400)])
def test_the_best_score_and_its_test_use_the_same_answers_for_all(lacking, best, n, tmp_path):
    columns = make_columns([("m", "t", 1)], 400)
    costly = columns["good"] + 2 * (1 - columns["correct"])
    columns["costly"] = [""] * lacking + costly[lacking:].tolist()
    report = Report(tmp_path / "out", write_table(tmp_path / "t.csv", columns))
    assert [(row["first"], int(row["n"])) for row in report.rows("best")] == [(best, n)]
    said = "compared on the 385 answers" if best == "costly" else "Too many answers lack costly"
    assert said in report.text


def test_a_mean_has_only_the_scores_that_all_models_have(tmp_path):
    columns = make_columns([("a", "t", 1), ("b", "t", 1)])
    columns["good"] = columns["good"][:250].tolist() + [""] * 250
    report = Report(tmp_path / "out", write_table(tmp_path / "t.csv", columns))
    scores = {row["score"] for row in report.rows("averages", model="all models")}
    assert "noise" in scores
    assert "good" not in scores
    assert report.rows("best", model="all models")[0]["first"] == "noise"
    assert report.rows("comparisons", model="all models", first="good")[0]["verdict"] == "undefined"
    assert report.rows("comparisons", model="a", first="good")[0]["verdict"] == "better"


def test_a_constant_score_is_named_and_not_ranked(tmp_path):
    columns = make_columns([("m", "t", 1)]) | {"flat": [0.5] * 250}
    report = Report(
        tmp_path / "out", write_table(tmp_path / "t.csv", columns), "--compare", "flat:good"
    )
    assert [(row["verdict"], row["reason"]) for row in report.rows("comparisons")] == [
        ("undefined", "flat is constant")
    ]
    assert "Constant, and so not ranked: flat" in report.text
    assert report.number("best", "level") == pytest.approx(1 - 0.05 / 2)


@pytest.mark.slow
@pytest.mark.parametrize("n", [300, 1000])
def test_random_auprc_is_what_random_scores_get_in_the_same_bins(n):
    rng = np.random.default_rng(n)
    wrong, length = rng.random(n) < 0.3, rng.permutation(n).astype(float)
    bins = length_bins(length)
    found = [
        average_precision_score(wrong[bins == b], rng.random(n // 10))
        for b in range(10)
        for _ in range(60)
    ]
    assert random_auprc(wrong, length) == pytest.approx(np.mean(found), abs=0.01)
    assert random_auprc(wrong, length) > wrong.mean() + 0.02


@pytest.mark.slow
def test_the_report_sets_each_figure_beside_what_it_must_be_read_against(tmp_path):
    cell = make_cell(make_run(tmp_path / "runs"), 260, grading="careful")
    report = Report(tmp_path / "out", tmp_path / "runs")
    tex = (report.out / "tables.tex").read_text()
    assert "Random, same bins" in report.text
    assert "Random, same bins" in tex
    assert 0.4 < report.number("metrics", score="ulens", metric="auprc_lc_random") < 0.6
    findings = report.text.partition("## Findings")[2].partition("\n## ")[0]
    assert findings.count("% of 200 random bases") == 2
    assert "length-controlled AUROC of" in findings
    assert "Paper (reference only)" not in report.text
    replace(cell, grading="paper").plan([])
    assert "Paper (reference only)" in Report(tmp_path / "out", tmp_path / "runs").text


def test_a_seed_without_any_answer_is_a_warning_sign(tmp_path):
    columns = make_columns([("m", "t", 1), ("m", "t", 2)])
    columns["status"] = ["scored"] * 250 + ["missing"] * 250
    report = Report(tmp_path / "out", write_table(tmp_path / "t.csv", columns))
    assert "With care. The results leave out m, t, seed 2" in report.text


def test_a_score_that_is_constant_for_one_model_is_not_ranked_for_all(tmp_path):
    columns = make_columns([("a", "t", 1), ("b", "t", 1)])
    columns["good"][:250] = 1
    report = Report(tmp_path / "out", write_table(tmp_path / "t.csv", columns))
    assert [row["first"] for row in report.rows("best")] == ["noise", "good", "noise"]


@pytest.mark.slow
def test_a_request_of_the_input_file_without_an_output_is_missing(tmp_path, metadata):
    lines = (
        {"custom_id": n, "body": {"messages": [{"role": "user", "content": f"No. {n}?"}]}}
        for n in range(90)
    )
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    import_batch(tmp_path, metadata, range(70), (), "--subset")
    files = [str(tmp_path / name) for name in ("batch.jsonl", "in.jsonl")]
    words = ["--subset", "--model_args", f"run_dir={tmp_path / 'runs'}", *metadata]
    assert main(["import", *files, *words]) == 0
    report = Report(tmp_path / "out", tmp_path / "runs")
    assert {int(row["id"]) for row in report.rows("items", status="missing")} == {*range(70, 90)}
