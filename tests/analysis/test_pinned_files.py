"""The report's CSV files on two seeded inputs, as release 0.3 wrote them.

The order of the rows decides the bootstrap's resamples, so this notices any change to it. The
fitted scores and the shares kept are not pinned: they were corrected after that release.
"""

import gzip
import json

import numpy as np
import pytest
from made_runs import Report, make_cell, make_columns, make_run, write_table
from places import TESTS

PINNED = TESTS / "fixtures" / "pinned_report.json.gz"
FILES = ("items", "metrics", "averages", "comparisons", "best", "models", "within", "votes")
FILES += ("budgets", "kinds", "rules", "answers", "disputes")
FITTED = ("combined", "probe")


def report_on_table(folder):
    """Two models with two seeds, with truncated and missing answers and repeated questions."""
    columns = make_columns([(model, "t", seed) for model in "ab" for seed in (1, 2)], n=240)
    rng = np.random.default_rng(1)
    columns["status"] = np.where(columns["length"] > 1500, "truncated", "scored")
    columns["status"][7] = "missing"
    columns["question"] = [f"What is number {int(id_[1:]) % 220}?" for id_ in columns["id"]]
    columns["prediction"] = np.where(columns["correct"], "A", rng.choice(list("BC"), 960))
    columns["noise"] = np.where(rng.random(960) < 0.03, "", columns["noise"])
    table = write_table(folder / "table.csv", columns)
    return Report(folder / "out", table, "--compare-models", "a:b")


def report_on_run(folder):
    """One run with two tasks, of which one has truncated answers."""
    run = make_run(folder / "runs")
    make_cell(run, 220, truncated=8)
    make_cell(run, 205, task="other", grading="careful")
    return Report(folder / "out", run.path)


def pinned_rows(report, name):
    """Return a file's rows without the fitted scores, and with numbers as floats."""
    rows = []
    for row in report.rows(name):
        subject = row.get("score", row.get("method", ""))
        if not any(fitted in subject for fitted in FITTED):
            kept = [column for column in row if not column.startswith(FITTED)]
            rows.append({column: as_number(row[column]) for column in kept})
    return rows


def as_number(text):
    try:
        return float(f"{float(text):.7g}")
    except ValueError:
        return text


def roughly(value):
    return pytest.approx(value, rel=1e-5, abs=1e-7) if isinstance(value, float) else value


@pytest.mark.slow
@pytest.mark.parametrize("make_report", [report_on_table, report_on_run])
def test_the_csv_files_are_those_of_the_last_release(make_report, tmp_path):
    pinned = json.loads(gzip.decompress(PINNED.read_bytes()))[make_report.__name__]
    report = make_report(tmp_path)
    for name in FILES:
        rows = pinned_rows(report, name)
        assert len(rows) == len(pinned[name]), name
        for row, expected in zip(rows, pinned[name], strict=True):
            assert list(row) == list(expected), name
            assert row == {column: roughly(value) for column, value in expected.items()}, name
