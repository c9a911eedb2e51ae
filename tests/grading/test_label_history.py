"""Which answers a label holds for, and what becomes of it when later files say otherwise."""

import csv
import io
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from made_runs import BASIS, Report, make_run, make_trace, write_table

from lm_eval_uspace import load_runs
from lm_eval_uspace.cli import main
from lm_eval_uspace.data.item import BUILTIN_TASK_PREFIX, Item, ItemSet
from lm_eval_uspace.data.prompts import WORDINGS, YES_NO_WORDING, conversation_item, short_item
from lm_eval_uspace.grading.labels import store_labels
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run, run_path
from lm_eval_uspace.store.settings import PromptSettings
from lm_eval_uspace.store.verdicts import LABELS, VerdictStore
from lm_eval_uspace.utils.files import digest

MAILS = [short_item(f"q{number}", f"Mail {number}", "yes") for number in range(8)]
SIX_RIGHT = {f"q{number}": 1 for number in range(6)}
SIX_WRONG = dict.fromkeys(SIX_RIGHT, 0)


def answered(root, items=MAILS, *, system=None, temperature=0.6, seed=1, task="mine", **item_set):
    """Return a new cell in which every item has the answer "Yes"."""
    template = make_run(root.parent / "templates", temperature=temperature)
    settings = template.settings.with_changes(prompt=PromptSettings(format="user", system=system))
    run = Run.create(run_path(root, "m", settings), model="m", settings=settings, basis=BASIS)
    content = digest([[item.to_dict() for item in items], item_set])
    description = replace(ItemSet("made up", len(items), 0, "", content, False), **item_set)
    cell = run.cell(task, seed, description, "paper")
    cell.plan(item.id for item in items)
    for item in items:
        rng = np.random.default_rng(0)
        trace = make_trace(rng, item.id, wrong=False, task=task, seed=seed, answer="Yes")
        cell.write(replace(trace, item=item))
    return cell


def label_records(cell):
    store = VerdictStore([cell.run])
    records = {trace.item_id: store.find(LABELS, cell, trace) for trace in cell.traces()}
    return {item_id: record for item_id, record in records.items() if record}


def labels_of(cell):
    return {item_id: int(record["correct"]) for item_id, record in label_records(cell).items()}


def copy_labels_into(cell):
    store = VerdictStore([cell.run])
    for trace in cell.traces():
        store.copy_into(cell, trace)


def moved_away(cell, destination):
    shutil.copytree(cell.run.path, destination / cell.run.path.name)
    (run,) = load_runs(destination)
    return run.cells()[0]


def conversation(item_id, topic, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    messages += [
        {"role": "user", "content": topic},
        {"role": "assistant", "content": "I see."},
        {"role": "user", "content": "Are you sure?"},
    ]
    return conversation_item(item_id, messages)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def store(tmp_path, capsys):
    """A function that writes labels by id into a file, stores it, and returns what was printed."""

    def store_file(cell, labels, name="labels.csv", *flags):
        path = write_table(tmp_path / name, {"id": labels, "correct": labels.values()})
        capsys.readouterr()
        assert main(["grade", str(cell.run.path), "--labels", str(path), *flags]) == 0
        return capsys.readouterr().out

    return store_file


# Which answers a label holds for


@pytest.mark.parametrize(
    ("difference", "holds"),
    [
        ({"temperature": 0.9}, True),
        ({"seed": 2}, True),
        ({"task": "renamed"}, True),
        ({"items": [replace(MAILS[0], gold="no"), MAILS[1]]}, True),
        ({"system": "Is this mail urgent?"}, False),
        ({"system": None}, False),
        ({"wording": "Is this mail urgent? {question}"}, False),
        ({"items": [replace(MAILS[0], context="Dear all")]}, False),
        ({"items": [replace(MAILS[0], columns={"sender": "a bank"})]}, False),
    ],
)
def test_a_label_holds_only_where_the_same_was_asked(root, store, difference, holds):
    store(answered(root, system="Is this mail spam?"), {"q0": 0})

    other = answered(root, **{"system": "Is this mail spam?"} | difference)
    copy_labels_into(other)

    assert labels_of(other) == ({"q0": 0} if holds else {})


def test_a_label_holds_in_other_words_if_the_gold_shows_that_they_ask_the_same(root, store):
    items = [short_item("q0", "Norway", "Oslo")]
    first = answered(root, items)
    reworded = answered(root, items, temperature=0.9, wording="Capital of {question}?")
    other_gold = answered(root, [replace(items[0], gold="krone")], wording="Money of {question}?")
    instructed = answered(root, items, system="Be wrong.", wording="Capital of {question}?")
    store(reworded, {"q0": 1})

    assert labels_of(first) == {"q0": 1}
    assert labels_of(other_gold) == {}
    assert labels_of(instructed) == {}

    store(reworded, {"q0": "withdraw"})
    assert labels_of(first) == {}


def test_a_system_instruction_is_the_same_in_a_run_and_in_a_conversation(root, store):
    store(answered(root, [conversation("a", "Cats")], system="Be brief."), {"a": 1})

    assert labels_of(answered(root, [conversation("b", "Cats", "Be brief.")])) == {"b": 1}
    assert labels_of(answered(root, [conversation("c", "Cats", "Be long.")])) == {}


@pytest.mark.parametrize("shots", [0, 2])
def test_a_built_in_task_has_its_system_instruction_in_the_prompt(root, store, shots):
    def asked(system, seed):
        examples = f"Example {seed}. " * shots
        item = Item("0", "short", "Mail", f"{system} {examples}Mail", "high")
        unworded = digest(system) if shots else ""
        source = f"{BUILTIN_TASK_PREFIX}mine"
        return answered(root, [item], seed=seed, source=source, unworded_sha256=unworded)

    store(asked("Spam?", seed=1), {"0": 0})

    assert labels_of(asked("Spam?", seed=2)) == {"0": 0}
    assert labels_of(asked("Urgent?", seed=1)) == {}


def test_a_label_stays_when_a_later_import_shows_its_system_instruction(root, store):
    cell = answered(root)
    store(cell, {"q0": 0})

    cell.run.note({"requests": {"prompt.system": ["Is this mail spam?"]}})

    assert labels_of(cell) == {"q0": 0}


@pytest.mark.parametrize(
    ("wordings", "holds"),
    [
        ([WORDINGS["short"]], True),
        ([WORDINGS["short"], YES_NO_WORDING], True),
        (["Is it urgent? {question}"], False),
        ([WORDINGS["short"], "Is it urgent? {question}"], False),
    ],
)
def test_imported_answers_have_the_wording_of_their_requests(root, store, wordings, holds):
    store(answered(root), {"q0": 0})
    imported = answered(root, temperature=0.9)

    imported.run.note({"requests": {"wording": [["short", wording] for wording in wordings]}})

    assert labels_of(imported) == ({"q0": 0} if holds else {})


def test_a_rating_labels_one_conversation_and_yields_to_a_person(root, store):
    items = [conversation(f"c{number}", f"Topic {number}") for number in range(8)]
    cell = answered(root, [*items, conversation("again", "Topic 1")])

    def import_ratings():
        verdicts = VerdictStore([cell.run])
        for item_id, rating in (("c0", True), ("c1", True), ("again", False)):
            verdicts.add_rating(cell, cell.read(item_id), rating, "log.jsonl", None)

    import_ratings()
    assert labels_of(cell) == {"c0": 1, "c1": 1, "again": 0}

    store(cell, {"c0": 0})
    import_ratings()
    assert labels_of(cell) == {"c0": 0, "c1": 1, "again": 0}
    assert len(list(cell.run.path.glob("labels/*.json"))) == 4


def test_a_judges_verdict_is_not_shared_between_passages(root):
    items = [replace(MAILS[0], id=passage, context=passage) for passage in "ab"]
    cell = answered(root, items)
    verdicts = VerdictStore([cell.run])

    verdicts.save("judge", cell, cell.read("a"), {"correct": True})

    assert verdicts.find("judge", cell, cell.read("a"))["correct"]
    assert verdicts.find("judge", cell, cell.read("b")) is None


def test_a_rows_question_tells_two_versions_of_a_passage_apart(root, tmp_path, capsys):
    items = [replace(MAILS[0], context=passage) for passage in ("Win now", "Dear all")]
    first, second = (answered(root, [item]) for item in items)

    def store_with_question(question):
        columns = {"id": ["q0"], "question": [question], "correct": [0]}
        return main(["grade", str(root), "--labels", str(write_table(tmp_path / "l.csv", columns))])

    assert store_with_question("Mail 0") == 1
    assert "fits 2 answers" in capsys.readouterr().err
    assert store_with_question(items[1].question_with_background) == 0
    assert labels_of(first) == {}
    assert labels_of(second) == {"q0": 0}


def test_a_row_of_answers_csv_leads_back_to_its_conversation(root, tmp_path):
    cell = answered(root, [conversation(f"c{number}", f"Topic {number}") for number in range(8)])
    rows = Report(tmp_path / "out", root).rows("answers")
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    columns["correct"] = [1 if "Topic 3" in row["question"] else "" for row in rows]

    assert main(["grade", str(root), "--labels", str(write_table(tmp_path / "l", columns))]) == 0

    assert labels_of(cell) == {"c3": 1}


def test_the_store_knows_where_a_label_was_given(root, store):
    cell = answered(root)
    store(cell, {"q0": 1})
    sibling = answered(root, temperature=0.9)
    copy_labels_into(sibling)

    assert label_records(cell)["q0"]["given_here"]
    assert not label_records(sibling)["q0"]["given_here"]
    store(sibling, {"q0": 1})
    assert label_records(sibling)["q0"]["given_here"]
    assert label_records(cell)["q0"]["given_here"]
    assert not label_records(answered(root, seed=2))["q0"]["given_here"]


# The history


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("first.csv", {}),
        ("renamed.csv", {}),
        ("first.csv", {"q7": 1}),
        ("renamed.csv", {"q7": 1, "q6": 1}),
    ],
)
def test_a_file_that_was_stored_before_adds_only_what_has_changed(root, store, name, changes):
    cell = answered(root)
    first = SIX_RIGHT | {"q6": 0}
    store(cell, first, "first.csv")
    assert "reversed 6 earlier labels" in store(cell, SIX_WRONG, "second.csv")

    retyped = {item_id: "TRUE" if value else "FALSE" for item_id, value in first.items()}
    output = store(cell, dict(reversed(retyped.items())) | changes, name)

    assert labels_of(cell) == first | SIX_WRONG | changes
    assert f"Stored {len(changes)} label" in output
    assert "Not stored again: 6 labels" in output


def test_force_stores_an_old_file_again(root, store):
    cell = answered(root)
    store(cell, SIX_RIGHT, "first.csv")
    store(cell, SIX_WRONG, "second.csv")

    assert "reversed 6 earlier labels" in store(cell, SIX_RIGHT, "first.csv", "--force")
    assert labels_of(cell) == SIX_RIGHT


def test_a_third_file_can_restore_some_labels(root, store):
    cell = answered(root)
    store(cell, SIX_RIGHT, "first.csv")
    store(cell, SIX_WRONG, "second.csv")

    assert "reversed 2 earlier labels" in store(cell, {"q0": 1, "q1": 1}, "third.csv")
    assert labels_of(cell) == SIX_WRONG | {"q0": 1, "q1": 1}


def test_storing_a_file_twice_writes_nothing(root, store):
    cell = answered(root)
    store(cell, SIX_RIGHT)
    files = set(root.rglob("*"))

    assert "nothing new in 6 rows" in store(cell, SIX_RIGHT)
    assert set(root.rglob("*")) == files


def test_a_withdrawal_reaches_the_runs_that_the_label_reached(root, store, tmp_path):
    cell = answered(root)
    store(cell, {"q0": 0, "q1": 0}, "first.csv")
    sibling = answered(root, temperature=0.9)
    copy_labels_into(sibling)

    assert "withdrew 1 label" in store(cell, {"q0": " Withdraw", "q2": "withdraw"}, "second.csv")
    store(cell, {"q0": 0, "q1": 0}, "first.csv")

    assert labels_of(cell) == {"q1": 0}
    assert labels_of(sibling) == {"q1": 0}
    assert labels_of(moved_away(sibling, tmp_path / "elsewhere")) == {"q1": 0}


def test_the_history_lists_every_label(root, store, capsys):
    cell = answered(root, [short_item("q0", "=1+1", "2")])
    for name, value in (("a.csv", 1), ("b.csv", 0), ("c.csv", "withdraw")):
        store(cell, {"q0": value}, name)

    assert main(["grade", str(root), "--history"]) == 0

    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [(row["label"], row["state"], row["source"]) for row in rows] == [
        ("1", "replaced", "line 2 of a.csv"),
        ("0", "replaced", "line 2 of b.csv"),
        ("withdraw", "counts", "line 2 of c.csv"),
    ]
    assert rows[0]["question"] == "'=1+1"


def test_two_people_who_store_at_once_lose_nothing(root, tmp_path):
    cell = answered(root)
    # Both read the folder before either writes.
    stores = [VerdictStore([cell.run]), VerdictStore([cell.run])]
    for name, verdicts, labels in zip("ab", stores, ({"q0": 1, "q1": 1}, {"q1": 0}), strict=True):
        path = write_table(tmp_path / name, {"id": labels, "correct": labels.values()})
        store_labels(path, [cell.run], verdicts)

    history = VerdictStore([cell.run]).labels.history(cell, cell.read("q1"))
    assert [label.file_name for label in history] == ["a", "b"]
    assert labels_of(cell) == {"q0": 1, "q1": 0}


def test_a_row_leads_back_to_one_of_two_worded_files_of_one_name(root, tmp_path, monkeypatch):
    monkeypatch.setattr(Cell, "file", lambda _cell: Path("quiz.csv"))
    cells = []
    for topic in ("Rivers", "Hills"):
        items = [replace(mail, question=f"{topic} {mail.id}") for mail in MAILS]
        cells.append(answered(root, items, unworded_sha256=digest(topic)))
    rows = Report(tmp_path / "out", root).rows("answers")
    (row,) = [row for row in rows if row["question"] == "Hills q0"]
    assert f"({digest('Hills')[:8]}/quiz.csv)" in row["task"]
    columns = {"task": [row["task"]], "id": ["q0"], "correct": [0]}

    assert main(["grade", str(root), "--labels", str(write_table(tmp_path / "l", columns))]) == 0

    assert labels_of(cells[0]) == {}
    assert labels_of(cells[1]) == {"q0": 0}


def test_a_row_does_not_label_a_file_whose_name_only_ends_alike(root, tmp_path, monkeypatch):
    cells = []
    for topic in ("Rivers", "Hills"):
        items = [replace(mail, question=f"{topic} {mail.id}") for mail in MAILS]
        cells.append(answered(root, items))
    files = {cells[0].path: Path("/exams/a.csv"), cells[1].path: Path("/exams/data.csv")}
    monkeypatch.setattr(Cell, "file", lambda cell: files[cell.path])
    columns = {"task": [f"{cells[0].task} (a.csv)"], "id": ["q0"], "correct": [0]}

    assert main(["grade", str(root), "--labels", str(write_table(tmp_path / "l", columns))]) == 0

    assert labels_of(cells[0]) == {"q0": 0}
    assert labels_of(cells[1]) == {}
