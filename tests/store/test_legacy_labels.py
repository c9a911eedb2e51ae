"""Labels of format 3 count for the answers that they were given for, or else for none.

test_released.py checks the folders that release 0.3 wrote. The cases here are those that they lack,
written in that release's form.
"""

import json
import os
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest
from grading.test_label_history import MAILS, answered, label_records, labels_of, moved_away
from made_runs import Report, write_table

from lm_eval_uspace import load_runs
from lm_eval_uspace.cli import main
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.files import digest

SPAM, URGENT = "Is this mail spam?", "Is this mail urgent?"


def in_minutes(minutes):
    return datetime.now(timezone.utc) + timedelta(minutes=minutes)


def write_old_label(cell, date, written_at=None):
    """Label the answer to q0 as wrong. Without `written_at`, the file's time is of no use."""
    name = f"{digest([MAILS[0].text_identity, 'Yes'])[:24]}-{digest(cell.items.wording)[:12]}.json"
    record = {"date": date.isoformat(), "prediction": None, "correct": False}
    record |= {"reason": "line 2 of old.csv", "by": "old.csv", "golds": digest(["yes"])[:12]}
    path = cell.run.path / "verdicts" / "labels" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record))
    time = written_at.timestamp() if written_at else 0
    os.utime(path, (time, time))


def unsettled_note(cell):
    return VerdictStore([cell.run]).labels.describe_unsettled()


def store(cell, path, correct):
    write_table(path, {"id": ["q0"], "correct": [correct]})
    assert main(["grade", str(cell.run.path), "--labels", str(path)]) == 0


@pytest.fixture
def root(tmp_path):
    return tmp_path / "runs"


@pytest.mark.parametrize("difference", [{"system": URGENT}, {"wording": "Urgent? {question}"}])
def test_a_run_that_began_after_the_label_holds_only_a_copy(root, difference):
    first = answered(root, system=SPAM)
    date = in_minutes(0)
    second = answered(root, **{"system": SPAM, "temperature": 0.9} | difference)
    for cell in (first, second):
        write_old_label(cell, date)

    assert labels_of(first) == {"q0": 0}
    assert labels_of(second) == {}
    assert unsettled_note(second) is None


def test_the_files_times_show_the_original_if_both_runs_are_older(root):
    spam, urgent = answered(root, system=SPAM), answered(root, system=URGENT)
    date = in_minutes(1)
    write_old_label(spam, date, written_at=date)
    write_old_label(urgent, date, written_at=in_minutes(2))

    assert labels_of(spam) == {"q0": 0}
    assert labels_of(urgent) == {}


def test_a_label_that_fits_two_instructions_waits_until_its_file_is_stored_again(root, tmp_path):
    spam, urgent = answered(root, system=SPAM), answered(root, system=URGENT)
    date = in_minutes(0)
    for cell in (spam, urgent):
        write_old_label(cell, date)

    assert labels_of(spam) == {}
    assert labels_of(urgent) == {}
    assert "1 label from old.csv" in unsettled_note(spam)

    store(spam, tmp_path / "old.csv", 0)

    assert labels_of(spam) == {"q0": 0}
    assert labels_of(urgent) == {}
    assert unsettled_note(urgent) is None


def test_a_label_that_fits_several_conversations_counts_for_none_until_it_is_settled(
    root, tmp_path, capsys
):
    items = [replace(MAILS[0], id=f"q{number}") for number in range(8)]
    new_run = answered(root, items, task="imported").run
    del new_run.manifest["first_format"]
    new_run.note({"format": 3, "requests": {"earlier turns": [True]}})
    (cell,) = load_runs(root)[0].cells()
    write_old_label(cell, in_minutes(0))

    assert labels_of(cell) == {}
    assert main(["grade", str(root), "--history"]) == 0
    assert capsys.readouterr().out.count(",unsettled,") == 8
    assert "Stored, but not used: 1 label from old.csv" in Report(tmp_path / "out", root).text

    store(cell, tmp_path / "old.csv", 0)

    assert labels_of(cell) == {"q0": 0}
    assert unsettled_note(cell) is None


def test_an_edit_that_was_also_stored_for_another_runs_row_counts_only_for_its_own(root):
    spam, urgent = answered(root, system=SPAM), answered(root, system=URGENT)
    date = in_minutes(1)
    write_old_label(spam, date)
    write_old_label(urgent, date + timedelta(milliseconds=4))

    assert labels_of(urgent) == {"q0": 0}
    assert labels_of(spam) == {}
    assert unsettled_note(spam)


@pytest.mark.parametrize(("system", "expected"), [(None, {"q0": 0}), (URGENT, {})])
def test_a_copy_without_its_original_counts_if_there_is_no_instruction(root, system, expected):
    cell = answered(root, system=system)
    write_old_label(cell, in_minutes(-1))

    assert labels_of(cell) == expected
    assert bool(unsettled_note(cell)) == bool(system)


def test_an_old_label_and_its_copy_can_be_corrected_for_good(root, tmp_path):
    first = answered(root)
    date = in_minutes(0)
    second = answered(root, temperature=0.9)
    for cell in (first, second):
        write_old_label(cell, date)
    assert label_records(first)["q0"]["given_here"]
    assert not label_records(second)["q0"]["given_here"]

    store(first, tmp_path / "new.csv", "withdraw")
    store(first, tmp_path / "old.csv", 0)

    assert labels_of(first) == {}
    assert labels_of(moved_away(second, tmp_path / "elsewhere")) == {}
