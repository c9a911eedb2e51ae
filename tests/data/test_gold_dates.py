"""A gold, alias or option that a spreadsheet made a date is named, in text files too."""

import csv
import json

import pytest

from lm_eval_uspace.data.loading import load_items

MADE = [
    "2-Jan", "02-Jan", "Jan-02", "Mar-50", "2-Jan-26", "02. Jan", "03. Mrz", "Jan 02", "02-janv",
    "1-févr.", "02/ene", "3/1/2026", "01/02/26", "01.02.2026", "01.02.26", "2-1-2026", "2026-01-02",
    "2026/1/2", "2026-01-02 00:00:00", "1月2日", "01:30:00", "1:30:00 AM",
]  # fmt: skip
TYPED = [
    "1/2", "3-1", "1.2.10", "1/2/3", "1:30", "2:03:59", "2026", "May", "Jan Hus", "May 15",
    "20 July 1969", "1969-07-20", "7/4/1776", "Catch-22", "2-Octanol", "192.168.0.1", "40-40-2026",
]  # fmt: skip


def warnings_of(path, rows, caplog, delimiter=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)
    load_items("custom", file=path)
    return [message for message in caplog.messages if "a date or time" in message]


@pytest.mark.parametrize("gold", MADE)
def test_a_gold_that_became_a_date_is_named_by_its_line(tmp_path, caplog, gold):
    rows = [{"question": "Who?", "answer": "Ada"}, {"question": "How much?", "answer": gold}]
    (warning,) = warnings_of(tmp_path / "q.csv", rows, caplog)
    assert "q.csv, line 3 (1 in all)" in warning


def test_what_a_person_would_type_is_not_named(tmp_path, caplog):
    rows = [{"question": f"What is {n}?", "answer": gold} for n, gold in enumerate(TYPED)]
    assert warnings_of(tmp_path / "q.csv", rows, caplog) == []


@pytest.mark.parametrize(
    ("name", "delimiter", "line", "cells"),
    [
        ("q.tsv", "\t", 2, {"answer": "half", "aliases": "0.5|2-Jan"}),
        ("q.csv", ";", 2, {"answer": "A", "A": "eins", "B": "01. Feb"}),
        ("q.jsonl", None, 1, {"answer": "3/1/2026"}),
    ],
)
def test_aliases_options_and_other_forms_are_checked(
    tmp_path, caplog, name, delimiter, line, cells
):
    (warning,) = warnings_of(tmp_path / name, [{"question": "Which?", **cells}], caplog, delimiter)
    assert f"line {line} (1 in all)" in warning
