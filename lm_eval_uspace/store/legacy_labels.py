"""Find the answers that the labels in run folders of formats 2 and 3 were given for.

`LabelStore` calls `migrate_labels` whenever it is opened. Nothing here writes a file.

Format 2 kept a label in its cell under the item's id, so its answer is known. Format 3 (release
0.3) kept it in the run folder, under a hash of only the question's last message and the answer's
text. That release also copied the file into every *sibling* (a run folder next to it) that had the
same texts, even under another system instruction. So the copies of each label are grouped, and
dates show which folder held the original. If the answers that remain were not all asked alike, the
label is *unsettled*: it counts for none of them, and the user is told.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.label import (
    HASH_LENGTH,
    Label,
    Place,
    gold_key,
    instructions_of,
    label_key,
)
from lm_eval_uspace.store.legacy import format_2_key
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.grouping import group_by

logger = logging.getLogger(__name__)

# Glob patterns. In format 2 a file's name is a hash of the item's id. In format 3 it is a hash of
# the texts (24 digits), and then one of the wording (12 digits).
_STEM = "?" * 24
_FORMAT_2_FILES = f"traces/*/*/seed-*/verdicts/labels/{_STEM}.json"
_FORMAT_3_FILES = f"verdicts/labels/{_STEM}-????????????.json"
_WRITING_SECONDS = 1.0
"""The time that writing one small file may take. Two times so close count as the same moment."""


class UnsettledLabel(NamedTuple):
    """An old label for which the stored data does not show the answer."""

    keys: frozenset[str]
    """The `label_key` of each answer that it may have been given for."""
    folders: frozenset[Path]
    """The run folders of those answers."""
    correct: bool
    date: str
    file_name: str
    source: str


@dataclass
class Migration:
    """The old labels of some run folders."""

    holders: dict[Label, set[Path]] = field(default_factory=dict)
    """Each label whose answer is known, with the run folders that hold it or a copy."""
    unsettled: list[UnsettledLabel] = field(default_factory=list)


class _Answer(NamedTuple):
    """A stored answer that an old label's file fits."""

    folder: Path
    key: str
    """Its `label_key`: today's hash of the question, the instructions and the answer."""
    gold_key: str
    """A similar hash that has the golds in place of the wording."""
    place: Place
    golds_hash: str
    """A hash of the golds as format 3 stored it with a label, or "" if there are none."""
    is_plain: bool
    """Whether it was asked without earlier messages, a system instruction or a user's wording."""
    earliest_time: float
    """A POSIX time before which the answer surely did not exist."""


class _OldFile(NamedTuple):
    """One file of an old label, with the answers in its own run folder that it fits."""

    path: Path
    record: Json
    texts_hash: str
    """Format 3's hash of the question's and the answer's text, which starts the file's name."""
    answers: list[_Answer]
    is_format_2: bool = False

    @property
    def date(self) -> str:
        """When the label was given. Empty for a label of format 2, or a copy of one."""
        return str(self.record.get("date", ""))

    @property
    def source(self) -> tuple[object, ...]:
        """The row of the user's file that the label came from."""
        record = self.record
        return self.texts_hash, record.get("by"), record.get("reason"), record["correct"]


def migrate_labels(folders: Sequence[Path]) -> Migration:
    """Read the old labels in these run folders, and attach each to its answer."""
    files: list[_OldFile] = []
    for folder in folders:
        # A sibling that cannot be opened is passed over. A report on it says what is wrong.
        with suppress(UspaceError):
            files += _format_2_files(folder)
            files += _format_3_files(folder)

    # A copy has the date of its original, to the microsecond.
    files.sort(key=lambda file: file.date)
    groups = list(group_by(files, lambda file: (file.date, file.source)).values())
    doubtful_paths = _maybe_for_an_unedited_row([group[0] for group in groups])
    migration = Migration()
    for copies in groups:
        _migrate_label(copies, migration, is_doubtful=copies[0].path in doubtful_paths)
    return migration


def _migrate_label(copies: list[_OldFile], migration: Migration, *, is_doubtful: bool) -> None:
    """Add one label to the migration, as settled or as unsettled.

    `copies` are all of its files. `is_doubtful` says that release 0.3 may have stored it by
    mistake, for a row that the user did not edit.
    """
    fitting_answers: list[_Answer] = []
    for copy in copies:
        fitting_answers += copy.answers
    originals = _possible_originals(copies)
    candidates = originals or fitting_answers
    if not candidates:  # No stored answer fits. The file stays, in case one does later.
        return
    keys = frozenset(answer.key for answer in candidates)
    if any(copy.is_format_2 for copy in copies):
        is_certain = True
    elif originals:
        is_certain = len(keys) == 1 and not is_doubtful
    else:
        # Only copies are left, as when the run with a smaller budget was deleted. They are
        # trusted where no instruction can have changed what the question means.
        is_certain = len(keys) == 1 and candidates[0].is_plain

    record = copies[0].record  # The copies were grouped by these fields, so any of them will do.
    fields = {
        "correct": record["correct"],
        "date": copies[0].date,
        "file_name": record.get("by", ""),
        "source": record.get("reason", ""),
    }
    if not is_certain:
        folders = frozenset(answer.folder for answer in candidates)
        migration.unsettled.append(UnsettledLabel(keys=keys, folders=folders, **fields))
        return
    # The id hashes the fields under their stored names, since copies of the label have that id.
    hashed = {
        "correct": fields["correct"],
        "date": fields["date"],
        "by": fields["file_name"],
        "reason": fields["source"],
    }
    for key in sorted(keys):
        labelled = [answer for answer in originals if answer.key == key]
        label = Label(
            id=digest([key, hashed])[:HASH_LENGTH],
            key=key,
            given_for=tuple(answer.place for answer in labelled),
            gold_key=labelled[0].gold_key if labelled else "",
            prediction=record.get("prediction"),
            **fields,
        )
        holders = {answer.folder for answer in fitting_answers if answer.key == key}
        migration.holders[label] = holders


def _possible_originals(copies: list[_OldFile]) -> list[_Answer]:
    """Return the answers that a label can have been given for, rather than copied to."""
    # A label without a date comes from format 2, whose own files each fit exactly one answer.
    if not copies[0].date:
        return [copy.answers[0] for copy in copies if copy.is_format_2]
    given_at = _posix_time(copies[0].date)

    # The original is the file that was written first. But copying a folder can renew its files'
    # times, so they are trusted only if the earliest still agrees with the label's own date.
    written_at = {copy.path: copy.path.stat().st_mtime for copy in copies}
    first_written_at = min(written_at.values())
    if abs(first_written_at - given_at) < _WRITING_SECONDS:
        copies = [copy for copy in copies if written_at[copy.path] == first_written_at]

    answers = []
    for copy in copies:
        answers += [answer for answer in copy.answers if answer.earliest_time <= given_at]
    # The label recorded its question's golds. Answers with those golds are the likelier originals.
    golds_hash = copies[0].record.get("golds")
    with_same_golds = [answer for answer in answers if answer.golds_hash == golds_hash]
    return with_same_golds or answers


def _maybe_for_an_unedited_row(files: list[_OldFile]) -> set[Path]:
    """Return the files that release 0.3 may have written for a row that nobody had changed.

    If rows of several runs in one answers.csv had the same texts, an edit of any of them was also
    stored for the first such row. That shows as labels from one line, written one after another.
    Only rows with a rule's verdict were affected, and so only questions with a gold.

    Args:
        files: One file of each label, in the order of their dates.
    """
    batches: list[list[_OldFile]] = []
    for file in files:
        if not file.date or not file.record.get("golds"):
            continue
        if batches and _is_written_right_after(file, batches[-1][-1]):
            batches[-1].append(file)
        else:
            batches.append([file])
    # A batch is the labels from one line. Its first is suspect if its last is for another question.
    return {batch[0].path for batch in batches if _is_asked_differently(batch[0], batch[-1])}


def _is_written_right_after(file: _OldFile, previous: _OldFile) -> bool:
    seconds_between = _posix_time(file.date) - _posix_time(previous.date)
    return file.source == previous.source and seconds_between < _WRITING_SECONDS


def _is_asked_differently(file: _OldFile, other: _OldFile) -> bool:
    return {answer.key for answer in file.answers} != {answer.key for answer in other.answers}


def _format_2_files(folder: Path) -> list[_OldFile]:
    """Return a run folder's labels of format 2 whose answer is still the labelled one."""
    records = list(_records(folder, _FORMAT_2_FILES))
    if not records:
        return []
    run = Run.open(folder)
    cells = {cell.path: cell for cell in run.cells()}
    files = []
    for path, record in records:
        # The path is <cell>/verdicts/labels/<file>.
        cell = cells.get(path.parents[2])
        trace = cell.find(record.get("id", "")) if cell else None
        if cell and trace and record.get("key") == format_2_key("labels", trace):
            answers = [_answer(cell, trace, earliest_time=0)]
            files.append(
                _OldFile(path, record, _texts_hash(cell, trace), answers, is_format_2=True)
            )
    return files


def _format_3_files(folder: Path) -> list[_OldFile]:
    """Return a run folder's labels of format 3. That reads its traces, if it has any such label."""
    files_by_stem = {}
    for path, record in _records(folder, _FORMAT_3_FILES):
        texts_hash, _, _ = path.stem.partition("-")
        files_by_stem[path.stem] = _OldFile(path, record, texts_hash, answers=[])
    if not files_by_stem:
        return []

    cells = Run.open(folder).cells()
    for cell in cells:
        wording_hash = digest(cell.task if cell.items.is_builtin else cell.items.wording)[:12]
        earliest_time = _earliest_time(cell, cells)
        for trace in cell.traces():
            item = trace.item
            # Format 3 had no passages, further columns or earlier turns. An answer with any of
            # those was added by a later release, and so after the label.
            is_newer = item.context or item.columns or item.has_earlier_turns
            file = files_by_stem.get(f"{_texts_hash(cell, trace)}-{wording_hash}")
            # `failure_status` is set if the trace has no answer to grade, as when it is truncated.
            if file and not trace.failure_status and not is_newer:
                file.answers.append(_answer(cell, trace, earliest_time))
    return list(files_by_stem.values())


def _records(folder: Path, pattern: str) -> Iterator[tuple[Path, Json]]:
    """Yield the path and record of each label that matches, and warn of those that are damaged."""
    for path in sorted(folder.glob(pattern)):
        record = None
        with suppress(OSError, ValueError):
            record = json.loads(path.read_bytes())
        if isinstance(record, dict) and "correct" in record:
            yield path, record
        else:
            logger.warning("%s is damaged and left out. Store its file of labels again.", path)


def _answer(cell: Cell, trace: Trace, earliest_time: float) -> _Answer:
    golds = trace.item.golds
    return _Answer(
        folder=cell.run.path,
        key=label_key(cell, trace),
        gold_key=gold_key(cell, trace),
        place=Place.from_trace(cell, trace),
        golds_hash=digest(golds)[:12] if golds else "",
        # `instructions_of` gives a tuple, whose fields are all empty by default.
        is_plain=not (trace.item.has_lost_messages or any(instructions_of(cell, trace.item))),
        earliest_time=earliest_time,
    )


def _texts_hash(cell: Cell, trace: Trace) -> str:
    """Return the hash by which format 3 knew a question and its answer."""
    item = trace.item
    question = item.text_identity if item.question else [cell.run.model, cell.seed, item.id]
    return digest([question, trace.answer.strip()])[:24]


def _earliest_time(cell: Cell, cells_of_run: list[Cell]) -> float:
    """Return a POSIX time before which a cell surely had no answers, or 0 if none is known."""
    # The date of a cell's last run is renewed when more ids are planned, and when a command
    # returns to it from another set of items. Otherwise it is still the date of its first run.
    is_planned_once = len(list(cell.path.glob("planned-*.json"))) == 1
    same_task = [other for other in cells_of_run if other.task == cell.task]
    is_only_item_set = all(other.items == cell.items for other in same_task)
    if is_planned_once and is_only_item_set and (cell.path / "last-run.json").is_file():
        return cell.date().timestamp()
    created = cell.run.manifest.get("provenance", {}).get("created")
    return _posix_time(created) if created else 0


def _posix_time(date: str) -> float:
    return datetime.fromisoformat(date).timestamp()
