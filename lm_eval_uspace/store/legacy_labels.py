"""Read the labels that older releases stored, and find the answer that each one was given for.

`LabelStore` calls `migrate_labels` whenever it is opened. Nothing here writes a file.

Users give labels in a table such as answers.csv, with one row for each answer. Older releases
stored each label as a small JSON file, in one of two formats of the run folder:

- Format 2 (release 0.2) stored the file in the answer's cell, under the item's id. The answer is
  therefore known. The file has no date. Release 0.3 may have made copies of it in format 3.
- Format 3 (release 0.3) stored the file in the run folder. It identified the answer only by its
  text, the question's last message and the wording, so one file can *match* several answers.
  Release 0.3 also copied the file into every sibling run with a matching answer, even if that run
  had another system instruction.

We group the copies of each label, and use dates to find the original file. If we still cannot tell
which answer was meant, the label is *unsettled*: it applies to no answer, and the report says so.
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

# Glob patterns for the label files. In format 2, a file's name is a 24-digit hash of the item's id.
# In format 3, it is the 24-digit `_texts_hash`, a hyphen, and a 12-digit hash of the wording.
_24_DIGITS = "?" * 24
_12_DIGITS = "?" * 12
_FORMAT_2_FILES = f"traces/*/*/seed-*/verdicts/labels/{_24_DIGITS}.json"
_FORMAT_3_FILES = f"verdicts/labels/{_24_DIGITS}-{_12_DIGITS}.json"
_WRITING_SECONDS = 1.0
"""The time that we allow for writing one small file. Closer timestamps count as simultaneous."""


class UnsettledLabel(NamedTuple):
    """An old label whose answer cannot be identified."""

    keys: frozenset[str]
    """The `label_key` of each answer that the label may have been given for."""
    folders: frozenset[Path]
    """The run folders of those answers."""
    correct: bool
    date: str
    file_name: str
    """The name of the user's table that the label came from."""
    source: str
    """The label's position in that table, such as "line 7 of answers.csv"."""


@dataclass
class Migration:
    """The old labels of some run folders."""

    folders_by_label: dict[Label, set[Path]] = field(default_factory=dict)
    """Each label whose answer is known, with the run folders that hold it or a copy."""
    unsettled: list[UnsettledLabel] = field(default_factory=list)


class _Answer(NamedTuple):
    """A stored answer that an old label's file matches."""

    folder: Path
    key: str
    """The `label_key`: a hash of the question, system instruction, wording and answer."""
    gold_key: str
    """Like `key`, with the golds in place of the wording. It is only passed on to the `Label`."""
    place: Place
    """The run, cell and item under which the answer is stored."""
    golds_hash: str
    """A hash of the golds alone, or "" without golds. It is compared with an old file's "golds"."""
    is_bare_question: bool
    """Whether the model is known to have been given only the question.

    This is False under a system instruction or a user's wording. It is also False if the request
    may have had earlier messages that an old release did not store.
    """
    earliest_time: float
    """A POSIX time before which the answer surely did not exist."""


class _OldFile(NamedTuple):
    """One file of an old label, with the matching answers in the same run folder."""

    path: Path
    record: Json
    """The file's contents. Its key "by" names the user's table, and "reason" names the line."""
    texts_hash: str
    """The `_texts_hash` of the labelled answer."""
    answers: list[_Answer]
    is_format_2: bool = False

    @property
    def date(self) -> str:
        """When the label was given. Empty for a label of format 2, or a copy of one."""
        return str(self.record.get("date", ""))

    @property
    def row_identity(self) -> tuple[object, ...]:
        """The values that identify the row of the user's table that the label came from."""
        record = self.record
        return self.texts_hash, record.get("by"), record.get("reason"), record["correct"]


def migrate_labels(folders: Sequence[Path]) -> Migration:
    """Read the old labels in these run folders, and attach each to its answer."""
    files: list[_OldFile] = []
    for folder in folders:
        # Skip a run that cannot be opened. The user sees the error when reporting on that run.
        with suppress(UspaceError):
            files += _format_2_files(folder)
            files += _format_3_files(folder)

    files.sort(key=lambda file: file.date)
    # The files of one label refer to the same row of the user's table, and store the same date to
    # the microsecond, or no date at all.
    copies_by_label = group_by(files, lambda file: (file.date, file.row_identity))
    one_file_per_label = [copies[0] for copies in copies_by_label.values()]
    doubtful_paths = _find_doubtful_paths(one_file_per_label)
    migration = Migration()
    for copies in copies_by_label.values():
        _migrate_label(copies, migration, is_doubtful=copies[0].path in doubtful_paths)
    return migration


def _migrate_label(copies: list[_OldFile], migration: Migration, *, is_doubtful: bool) -> None:
    """Add one label to the migration, as settled or as unsettled.

    `copies` are all files of the label, including the original. `is_doubtful` says that release
    0.3 may have stored the label by mistake (see `_find_doubtful_paths`).
    """
    matching_answers: list[_Answer] = []
    for copy in copies:
        matching_answers += copy.answers
    originals = _possible_originals(copies)
    candidates = originals or matching_answers  # Without an original, only copies remain.
    if not candidates:  # The label is ignored for as long as no stored answer matches it.
        return
    keys = frozenset(answer.key for answer in candidates)
    if any(copy.is_format_2 for copy in copies):
        # A file of format 2 names its answer. If one table row was stored in several cells, each
        # cell has such a file, so there can be several candidates, and all of them were labelled.
        is_certain = True
    elif len(keys) > 1:
        is_certain = False
    elif originals:
        is_certain = not is_doubtful
    else:
        # Only copies remain, for example because the user deleted the original's run. The original
        # prompt is then unknown, so we take the label as a verdict on the bare question and answer.
        is_certain = candidates[0].is_bare_question

    record = copies[0].record  # All copies have the same values for the fields below.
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
    # The label's id is a hash of this dictionary. Do not rename its keys: run folders may already
    # hold this label in today's format, and the id must be the same as the id stored there.
    id_fields = {
        "correct": fields["correct"],
        "date": fields["date"],
        "by": fields["file_name"],
        "reason": fields["source"],
    }
    for key in sorted(keys):  # Only a label of format 2 can have several keys at this point.
        # This list is empty if only copies of the label remain.
        labelled = [answer for answer in originals if answer.key == key]
        label = Label(
            id=digest([key, id_fields])[:HASH_LENGTH],
            key=key,
            given_for=tuple(answer.place for answer in labelled),
            gold_key=labelled[0].gold_key if labelled else "",
            prediction=record.get("prediction"),
            **fields,
        )
        label_folders = {answer.folder for answer in matching_answers if answer.key == key}
        migration.folders_by_label[label] = label_folders


def _possible_originals(copies: list[_OldFile]) -> list[_Answer]:
    """Return the answers that the user may have labelled, as opposed to those that got a copy."""
    # A label without a date was given in format 2. Its originals are the files in that format, each
    # of which has exactly one answer. Any other files are copies that release 0.3 made.
    if not copies[0].date:
        return [copy.answers[0] for copy in copies if copy.is_format_2]
    given_at = _posix_time(copies[0].date)

    # The original is the file that was written first. But copying a folder can reset modification
    # times, so we use them only if the earliest one agrees with the date stored in the label.
    written_at = {copy.path: copy.path.stat().st_mtime for copy in copies}
    first_written_at = min(written_at.values())
    if abs(first_written_at - given_at) < _WRITING_SECONDS:
        copies = [copy for copy in copies if written_at[copy.path] == first_written_at]

    # The user cannot have labelled an answer that did not exist yet.
    answers = []
    for copy in copies:
        answers += [answer for answer in copy.answers if answer.earliest_time <= given_at]
    # The label recorded its question's golds. Answers with those golds are the likelier originals.
    golds_hash = copies[0].record.get("golds")
    with_same_golds = [answer for answer in answers if answer.golds_hash == golds_hash]
    return with_same_golds or answers


def _find_doubtful_paths(files: list[_OldFile]) -> set[Path]:
    """Return the paths of the label files that a bug in release 0.3 may have written.

    A user labels an answer by editing its verdict in answers.csv, which can cover several runs.
    If several rows had the same question and answer, release 0.3 also stored the edit for the
    first of those rows, even if the user had not edited it. For example, if line 3 (run A) and
    line 7 (run B) were alike, an edit of line 7 wrote a label in run A and then one in run B.

    Both labels name line 7, and were written in quick succession. We call such labels a *burst*.
    The bug can have added only a burst's first label. The user may also have meant that label, so
    it is doubtful rather than wrong.

    Args:
        files: One file of each label, in the order of their dates.
    """
    bursts: list[list[_OldFile]] = []
    for file in files:
        # A label without a date is older than the bug. And the bug affected only rows that a rule
        # had graded, which requires a gold.
        if not file.date or not file.record.get("golds"):
            continue
        if bursts and _is_written_right_after(file, previous=bursts[-1][-1]):
            bursts[-1].append(file)
        else:
            bursts.append([file])
    doubtful_paths = set()
    for burst in bursts:
        first, last = burst[0], burst[-1]
        # The first label is harmless if it applies to the same answers as the intended last one.
        if len(burst) > 1 and _answer_keys(first) != _answer_keys(last):
            doubtful_paths.add(first.path)
    return doubtful_paths


def _is_written_right_after(file: _OldFile, previous: _OldFile) -> bool:
    """Return whether both labels name the same row, and `file` was written just after the other."""
    seconds_between = _posix_time(file.date) - _posix_time(previous.date)
    return file.row_identity == previous.row_identity and seconds_between < _WRITING_SECONDS


def _answer_keys(file: _OldFile) -> set[str]:
    return {answer.key for answer in file.answers}


def _format_2_files(folder: Path) -> list[_OldFile]:
    """Return a run folder's labels of format 2, except those whose answer has since changed."""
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
        # The stored key is a hash of the prompt and the answer at the time of labelling.
        if cell and trace and record.get("key") == format_2_key("labels", trace):
            # `earliest_time` is only compared with a label's date, which format 2 does not have.
            answers = [_answer(cell, trace, earliest_time=0)]
            files.append(
                _OldFile(path, record, _texts_hash(cell, trace), answers, is_format_2=True)
            )
    return files


def _format_3_files(folder: Path) -> list[_OldFile]:
    """Return a run folder's labels of format 3, each with the answers that it matches."""
    files_by_stem = {}
    for path, record in _records(folder, _FORMAT_3_FILES):
        texts_hash, _hyphen, _wording_hash = path.stem.partition("-")
        files_by_stem[path.stem] = _OldFile(path, record, texts_hash, answers=[])
    if not files_by_stem:
        return []

    cells = Run.open(folder).cells()
    for cell in cells:
        # A built-in task writes its own prompts, so format 3 used the task's name as the wording.
        wording_hash = digest(cell.task if cell.items.is_builtin else cell.items.wording)[:12]
        earliest_time = _earliest_time(cell, cells)
        for trace in cell.traces():
            file = files_by_stem.get(f"{_texts_hash(cell, trace)}-{wording_hash}")
            # `failure_status` is set if the trace has no answer to grade, as when it is truncated.
            if file and not trace.failure_status and not _is_newer_than_format_3(trace):
                file.answers.append(_answer(cell, trace, earliest_time))
    return list(files_by_stem.values())


def _is_newer_than_format_3(trace: Trace) -> bool:
    """Return whether a trace has fields that release 0.3 did not yet store."""
    item = trace.item
    return bool(item.context or item.columns or item.has_earlier_turns)


def _records(folder: Path, pattern: str) -> Iterator[tuple[Path, Json]]:
    """Yield the path and record of each label file under a glob. Warn of damaged files."""
    for path in sorted(folder.glob(pattern)):
        record = None
        with suppress(OSError, ValueError):
            record = json.loads(path.read_bytes())
        if isinstance(record, dict) and "correct" in record:
            yield path, record
        else:
            logger.warning(
                "%s is damaged and left out. To restore this label, run `uspace grade FOLDER "
                "--labels FILE` again with the file that it came from.",
                path,
            )


def _answer(cell: Cell, trace: Trace, earliest_time: float) -> _Answer:
    golds = trace.item.golds
    # `instructions_of` returns a tuple whose fields are all empty if there was neither a system
    # instruction nor a wording that the user chose.
    has_instructions = any(instructions_of(cell, trace.item))
    return _Answer(
        folder=cell.run.path,
        key=label_key(cell, trace),
        gold_key=gold_key(cell, trace),
        place=Place.from_trace(cell, trace),
        golds_hash=digest(golds)[:12] if golds else "",
        is_bare_question=not (trace.item.has_lost_messages or has_instructions),
        earliest_time=earliest_time,
    )


def _texts_hash(cell: Cell, trace: Trace) -> str:
    """Return the hash of the question's and the answer's text, as format 3 computed it."""
    item = trace.item
    # `text_identity` is a hash of the question and its options. An imported answer may have no
    # question text, and is then identified by its model, seed and id.
    question = item.text_identity if item.question else [cell.run.model, cell.seed, item.id]
    return digest([question, trace.answer.strip()])[:24]


def _earliest_time(cell: Cell, cells_of_run: list[Cell]) -> float:
    """Return a POSIX time before which a cell surely had no answers, or 0 if none is known."""
    # `cell.date()` reads the date in last-run.json. That date is written before the cell gets its
    # first answer, but it is overwritten in two cases, which we must rule out:
    # 1. A later command asks for more items. Each such command adds a planned-*.json file.
    # 2. The user runs the task on another version of the questions, and then returns to this one.
    has_one_plan = len(list(cell.path.glob("planned-*.json"))) == 1
    same_task = [other for other in cells_of_run if other.task == cell.task]
    has_one_version = all(other.items == cell.items for other in same_task)
    if has_one_plan and has_one_version and (cell.path / "last-run.json").is_file():
        return cell.date().timestamp()
    # Otherwise, use the time at which the run folder was created.
    created = cell.run.manifest.get("provenance", {}).get("created")
    return _posix_time(created) if created else 0


def _posix_time(date: str) -> float:
    return datetime.fromisoformat(date).timestamp()
