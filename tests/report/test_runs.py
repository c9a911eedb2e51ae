"""The report on run folders."""

import math
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from made_runs import WIDTH, Report, make_cell, make_run, make_trace
from sklearn.metrics import roc_auc_score

from lm_eval_uspace import UspaceError, interval, score
from lm_eval_uspace.analysis.numbers.random_bases import BASES, random_bases, random_metrics
from lm_eval_uspace.analysis.read.inputs import read_inputs
from lm_eval_uspace.analysis.stats.arrays import METRICS
from lm_eval_uspace.cli import main
from lm_eval_uspace.data.item import ItemSet
from lm_eval_uspace.grading.rules import RULES, GradingRule, Verdict
from lm_eval_uspace.store.stored_scores import StoredScore
from lm_eval_uspace.store.trace import cone_norm

pytestmark = pytest.mark.slow

COST = {"passes": 0, "samples": 10, "labels": 0}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    made = make_run(tmp_path_factory.mktemp("runs"))
    make_cell(made, 260, truncated=10)
    return made


@pytest.fixture(scope="module")
def report(run, tmp_path_factory):
    return Report(tmp_path_factory.mktemp("out"), run.path)


@pytest.fixture(scope="module")
def scored(run):
    return [trace for trace in run.traces() if trace.finish == "stop"]


def wrong_of(traces):
    return np.array(["Rome" in trace.answer for trace in traces])


def test_every_figure_is_the_one_that_lm_evals_table_gets_from_interval(report, scored):
    values = {name: [score(trace)[name] for trace in scored] for name in score(scored[0])}
    for name in values:
        for metric in METRICS:
            plain = interval(
                wrong_of(scored), values[name], values["length"], metric=metric, resamples=100
            )
            (row,) = report.rows("metrics", score=name, metric=metric)
            assert float(row["value"]) == pytest.approx(plain.value, abs=1e-12)
            assert int(row["n"]) == plain.n == 250
    right = (~wrong_of(scored)).sum()
    assert report.number("metrics", metric="acc") == pytest.approx(right / 250)
    assert report.number("metrics", metric="acc_all") == pytest.approx(right / 260)


def test_unscored_items_count_as_wrong_in_a_further_auroc(run, report):
    traces = list(run.traces())
    wrong = wrong_of(traces) | [trace.finish == "length" for trace in traces]
    expected = roc_auc_score(wrong, [score(trace)["ulens"] for trace in traces])
    assert report.number("metrics", score="ulens", metric="auroc_all") == pytest.approx(expected)


def test_the_default_comparisons_are_ours_and_the_lens_has_its_own(report):
    actual = [
        (r["family"], r["second"], r["metric"], r["level"][:6]) for r in report.rows("comparisons")
    ]
    assert actual == [
        ("default", "length", "auroc", "0.9833"),
        ("default", "msp", "auroc", "0.9833"),
        ("default", "mean_nll", "auroc_lc", "0.9833"),
        ("lens", "think_entropy", "auroc", "0.975"),
        ("lens", "think_entropy", "auroc_lc", "0.975"),
    ]
    assert "66.9 / 65.3" in report.text
    assert "paper's three" not in report.text
    assert "Paper (reference only)" in report.text
    assert "71.1 / 69.2" in report.text


def test_random_bases_are_orthonormal_unbiased_and_applied_to_the_stored_states(
    run, report, scored
):
    bases = random_bases(WIDTH).transpose(1, 0, 2)
    np.testing.assert_allclose(bases.transpose(0, 2, 1) @ bases, [np.eye(4)] * BASES, atol=1e-12)
    assert 0.4 < (bases[:, 0, 0] > 0).mean() < 0.6
    states = np.array([trace.state for trace in scored])
    expected = [roc_auc_score(wrong_of(scored), cone_norm(states @ basis)) for basis in bases[::20]]
    (cell,) = read_inputs([run.path]).table.cells
    np.testing.assert_allclose(random_metrics(cell)[::20, 0], expected)
    assert "above 100% of 200 random bases" in report.text


def test_our_own_items_csv_gives_the_same_numbers(report, tmp_path):
    again = Report(tmp_path, report.out / "items.csv")
    for name in ("items", "metrics", "averages", "comparisons"):
        assert again.rows(name) == report.rows(name)


def test_a_run_given_twice_or_copied_counts_once(run, report, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "copy")
    twice = Report(tmp_path / "out", run.path, run.path.parent, copy)
    assert twice.rows("averages") == report.rows("averages")
    assert "was given twice" in twice.text
    assert "it counts once" in twice.text


def test_every_item_has_one_status_even_in_a_damaged_and_unfinished_run(tmp_path):
    cell = make_cell(make_run(tmp_path), 30, truncated=4, pending=20)
    for id_, change in {
        "q10": {"markers": 0},
        "q11": {"markers": 2},
        "q12": {"token_ids": np.zeros(1, np.int32)},
        "q13": {"finish": "non_finite"},
    }.items():
        cell.write(replace(cell.read(id_), **change))
    cell.trace_path("q14").write_bytes(b"half a file")
    make_cell(make_run(tmp_path), 0, seed=42, pending=50)
    report = Report(tmp_path / "out", tmp_path, figures=1)
    statuses = "scored | truncated | no_marker | multi_marker | no_answer | non_finite"
    assert f"| Items | {statuses} | damaged | pending |" in report.text
    assert "| 41 | 50 | 21 | 4 | 1 | 1 | 1 | 1 | 1 | 20 |" in report.text
    assert f"{cell.trace_path('q14')} is damaged" in report.text
    assert "seed 41 is unfinished: 29 of 50 items (58.0%) count" in report.text
    assert "seed 42 is unfinished: 0 of 50" in report.text
    assert report.number("metrics", "n", score="ulens", metric="auroc_all") == 28


def test_a_run_with_no_trace_yet_says_so(tmp_path):
    make_cell(make_run(tmp_path), 0, pending=7)
    with pytest.raises(UspaceError, match="None of the 7 items"):
        Report(tmp_path / "out", tmp_path)


def test_grading_follows_the_run_unless_asked_and_counts_disagreements(tmp_path):
    cell = make_cell(make_run(tmp_path), 20, grading="careful")
    cell.write(make_trace(np.random.default_rng(0), "q0", wrong=True, answer="It is Romania."))

    def graded(*arguments):
        report = Report(tmp_path / "out", tmp_path, *arguments)
        assert "The paper and careful rules disagree on 1 of" in report.text
        return report.rows("items", id="q0", seed="41")[0]["correct"], report.text

    verdict, text = graded()
    assert verdict == "0"
    assert "careful rule, as the runs recorded" in text
    assert graded("--grading", "paper")[0] == "1"
    make_cell(make_run(tmp_path), 5, seed=42, grading="paper")
    verdict, text = graded()
    assert verdict == "0"
    assert "careful rule, since the runs recorded different rules" in text
    assert graded("--grading", "paper")[0] == "1"


def test_grader_problems_are_counted(tmp_path, monkeypatch):
    make_cell(make_run(tmp_path), 6)
    monkeypatch.setitem(
        RULES, "paper", GradingRule(lambda *_: Verdict("9^9^9", False, "timeout"), 1)
    )
    assert "could not finish on 6 items (timeout 6)" in Report(tmp_path / "out", tmp_path).text


def test_settings_and_item_sets_are_kept_apart_and_greedy_seeds_are_named(run, tmp_path):
    greedy = make_run(tmp_path, temperature=0)
    make_cell(greedy, 210, seed=41)
    make_cell(greedy, 210, seed=42)
    custom = make_cell(greedy, 220, paper=False)
    report = Report(tmp_path / "out", run.path, greedy.path)
    assert len({(row["model"], row["task"]) for row in report.rows("metrics")}) == 3
    assert report.number("averages", "n", model="all models", metric="acc") == 250 + 2 * 210
    for sentence in (
        "They differ in temperature",
        "2 settings of made/model are averaged as separate models",
        f"[{custom.items.content_sha256[:8]}] is not the paper's set of items",
        "is averaged instead",
        "[temperature=0] is greedy (temperature 0), so its seeds are not independent",
    ):
        assert sentence in report.text


def test_added_scores_show_their_cost_and_are_compared_on_shared_items(run, scored, tmp_path):
    (cell,) = type(run).open(shutil.copytree(run.path, tmp_path / "run")).cells()
    some, rng = scored[:80], np.random.default_rng(0)
    values = wrong_of(some) + rng.normal(size=80)
    added = StoredScore(cell, "mine", scores=["mine"], settings={"grading": "careful"}, cost=COST)
    added.make_current()

    def write(trace, value, **counts):
        record = {"id": trace.item_id, "values": {"mine": value}, "counts": counts}
        added.artifact(trace.item_id, "a key").write(record)

    for trace, value in zip(some, values, strict=True):
        write(trace, value, unfinished=2)
    write(scored[80], None, unfinished=10)
    report = Report(tmp_path / "out", tmp_path / "run", "--compare", "mine:ulens")
    mine = roc_auc_score(wrong_of(some), values)
    ulens = roc_auc_score(wrong_of(some), [score(trace)["ulens"] for trace in some])
    assert report.number("metrics", score="mine", metric="auroc") == pytest.approx(mine)
    assert math.isnan(report.number("metrics", score="mine", metric="auroc_all"))
    gap = report.number("comparisons", "difference", first="mine", n="80")
    assert gap == pytest.approx(mine - ulens)
    alike = report.number("averages", items="like_for_like", score="ulens", metric="auroc")
    assert alike == pytest.approx(ulens)
    for words in (
        "only 80 of the 250 scored items have mine",
        "| mine | 0 / 10 / no | grading=careful | unfinished=170 |",
        "verdicts from the careful rule, but is evaluated here by the paper rule",
    ):
        assert words in report.text


def test_the_command_is_cheap_to_import_and_the_report_needs_no_model_library():
    code = (
        "import sys, lm_eval_uspace.cli; assert 'numpy' not in sys.modules; "
        "import lm_eval_uspace.cli.report; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "lm_eval"} & set(loaded)


def test_copies_and_foreign_files_count_nothing_and_get_one_note(run, report, tmp_path, caplog):
    copy = type(run).open(shutil.copytree(run.path, tmp_path / "run"))
    (cell,) = copy.cells()
    for path in sorted(cell.path.glob("*.safetensors"))[:20]:
        shutil.copy(path, path.with_stem(f"{path.stem} (copy)"))
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    (cell.path / "planned-0 (conflicted copy).json").write_text("{")
    for twin in ("seed-41 (copy)", "seed-42", "Copy of seed-41"):
        shutil.copytree(cell.path, cell.path.with_name(twin))
    shutil.copytree(cell.path.parents[1], cell.path.parents[1].with_name("backup"))
    again = Report(tmp_path / "out", copy.path)
    assert again.rows("metrics") == report.rows("metrics")
    assert again.text.count("Passed over") == 1
    assert "250 of 260 answers" in again.text
    assert len(list(copy.traces())) == 260
    assert len(caplog.messages) == 1


def test_a_trace_of_another_seed_is_not_taken_for_this_ones(tmp_path):
    first, second = (make_cell(make_run(tmp_path), 3, seed=seed) for seed in (41, 42))
    shutil.copy(first.trace_path("q0"), second.trace_path("q0"))
    assert {trace.item_id for trace in second.traces()} == {"q1", "q2"}
    assert second.find("q0") is None


@pytest.mark.parametrize("dates_stored", [True, False])
@pytest.mark.parametrize("order", ["ab", "ba"])
def test_the_latest_version_of_a_questions_file_stands(order, dates_stored, tmp_path):
    run = make_run(tmp_path)
    make_cell(run, 220, task="other")
    for day, name in enumerate(order, 1):
        items = ItemSet("own file q.csv", 300, 0, "ids", name * 64, False)
        cell = make_cell(run, 300 - 40 * day, task="uspace_custom", items=items)
        if not dates_stored:
            (cell.path / "last-run.json").unlink()
            for path in cell.path.glob("*.safetensors"):
                os.utime(path, (0, 86_400 * day))
    report = Report(tmp_path / "out", run.path)
    assert report.number("averages", "n", task="mean over tasks", metric="acc") == 220 + 220
    assert f"[{order[1] * 8}] is averaged instead, as the latest version" in report.text
    dates = re.findall(r"from own file q.csv, last run (\d{4}-\d\d-\d\d)", report.text)
    assert len(dates) == 2
    assert dates_stored or dates == ["1970-01-03", "1970-01-02"]


def test_a_count_of_disputes_that_includes_labels_says_so(tmp_path):
    cell = make_cell(make_run(tmp_path / "runs"), 20, grading="careful")
    cell.write(make_trace(np.random.default_rng(0), "q0", wrong=True, answer="It is Romania."))
    labels = tmp_path / "labels.csv"
    labels.write_text("id,correct\nq0,1\n")
    assert main(["grade", str(tmp_path / "runs"), "--labels", str(labels)]) == 0
    report = Report(tmp_path / "out", tmp_path / "runs")
    assert "Your labels and the grading rules disagree on 1 " in report.text
