"""Store people's labels with their whole history, and find the one that counts for an answer.

Each label is a file `<run folder>/labels/<id>.json`, which is never changed or deleted. A
correction or a withdrawal is one more file. So two people can store labels at the same time without
a lock, and merging two folders merges their histories.

A label is matched to an answer by any of three keys, which `label.py` defines:

- `label_key` is a hash of the question, the system instruction, the wording and the answer's text.
  In a built-in task, it also covers the task's prompt.
- `gold_key` hashes the golds in place of the wording and the prompt, and so lets a label apply
  under another wording. It is "" where that is unsafe, as when there is no gold.
- A `Place` identifies one stored trace by its run, task, seed, item and answer.

`legacy_labels.py` reads the labels that older releases stored. Such a label is *unsettled* if it
was stored with too little detail to identify the answer that it was given for.
"""

import json
import logging
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta, timezone
from pathlib import Path

from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.label import HASH_LENGTH, Label, Place, gold_key, label_key
from lm_eval_uspace.store.legacy_labels import UnsettledLabel, migrate_labels
from lm_eval_uspace.store.run_folder import FORMAT, RunFolder
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import write_atomically
from lm_eval_uspace.utils.formatting import counted

logger = logging.getLogger(__name__)

LABELS = "labels"
"""The name of a run's folder of labels, and the rule name for labels, as in `--grading labels`."""


class LabelStore:
    """An index of the labels in some run folders.

    Args:
        folders: The resolved paths of all run folders to read: the runs that the caller opened,
            and their sibling runs.
        own_folders: Maps the path of each run that the caller opened, which may be relative or a
            symlink, to its resolved path.

    Attributes:
        migrated: The labels that older releases stored, except for the unsettled ones.
    """

    def __init__(self, folders: Sequence[Path], own_folders: Mapping[Path, Path]) -> None:
        self._resolved_by_opened_path = own_folders
        self._labels: dict[str, Label] = {}
        # For each label's id, the run folders that have a copy of the label.
        self._folders_by_id: dict[str, set[Path]] = defaultdict(set)
        self._ids_by_key: dict[str, set[str]] = defaultdict(set)
        self._ids_by_place: dict[Place, set[str]] = defaultdict(set)
        self._ids_by_gold_key: dict[str, set[str]] = defaultdict(set)
        for folder in folders:
            self._read_folder(folder)

        migration = migrate_labels(folders)
        self.migrated = list(migration.folders_by_label)
        for label, label_folders in migration.folders_by_label.items():
            for folder in label_folders:
                self._index(label, folder)
        self._unsettled = migration.unsettled
        self._unsettled_by_key: dict[str, list[UnsettledLabel]] = defaultdict(list)
        for unsettled in self._unsettled:
            for key in unsettled.keys:
                self._unsettled_by_key[key].append(unsettled)

    @property
    def is_empty(self) -> bool:
        """Whether no label was ever stored in these folders."""
        return not self._labels and not self._unsettled

    def history(self, cell: Cell, trace: Trace) -> list[Label]:
        """Return all labels of an answer, sorted so that the last one overrules the others.

        The first of these rules that tells two labels apart decides which one overrules the other:

        1. A label from `uspace grade` overrules a rating from a log.
        2. A label that was given under this wording overrules one under another wording.
        3. If a log has the same question and answer several times, the rating of this trace
           overrules the ratings of the other occurrences.
        4. A later label overrules an earlier one.
        """
        if not self._labels:
            return []
        place = Place.from_trace(cell, trace)
        same_wording_ids = set(self._ids_by_key.get(label_key(cell, trace), ()))
        # An imported answer's `label_key` changes if a later import reveals more of its request,
        # such as the system instruction. To keep the labels that were given before that change,
        # also match the labels in the cell's own run folder by `Place`.
        for label_id in self._ids_by_place.get(place, ()):
            if self._folder_of(cell) in self._folders_by_id[label_id]:
                same_wording_ids.add(label_id)
        all_ids = same_wording_ids | self._ids_under_any_wording(cell, trace)

        def rank(label: Label) -> tuple[object, ...]:
            # `given_for` lists the places of the answers that the person was looking at.
            is_for_this_place = place in label.given_for
            is_rating_of_this_trace = label.is_rating and is_for_this_place
            is_under_this_wording = label.id in same_wording_ids
            precedence = (not label.is_rating, is_under_this_wording, is_rating_of_this_trace)
            # The last two values only break ties, as between undated labels of an older release.
            return precedence, label.date, is_for_this_place, label.id

        return sorted((self._labels[label_id] for label_id in all_ids), key=rank)

    def _ids_under_any_wording(self, cell: Cell, trace: Trace) -> set[str]:
        """Return the ids of the labels that match an answer by `gold_key`, in any wording.

        For an answer to a built-in task, only the labels from other tasks are returned. Within one
        built-in task, the system instruction is a part of the prompt, which `gold_key` ignores.
        Labels from the same task must therefore match by `label_key`, which covers the prompt.
        """
        ids = set()
        for label_id in self._ids_by_gold_key.get(gold_key(cell, trace), ()):
            label = self._labels[label_id]
            is_from_same_task = any(place.task == cell.task for place in label.given_for)
            if cell.items.is_builtin and is_from_same_task:
                continue
            # Add the label with its corrections and withdrawals. They are looked up by `key`, since
            # their `gold_key` differs if the item's gold was edited after the label was given.
            ids |= self._ids_by_key[label.key]
        return ids

    def other_folder_name(self, label: Label, cell: Cell) -> str | None:
        """Return the name of the run folder that a label was read from, unless it is the cell's.

        The result is None if the cell's run folder has the label. If several other folders have
        the label, the first in sorted order is named.
        """
        folders = self._folders_by_id[label.id]
        return None if self._folder_of(cell) in folders else min(folders).name

    def unsettled(self, cell: Cell, trace: Trace) -> list[UnsettledLabel]:
        """Return the older releases' labels that may or may not have been given for an answer."""
        if not self._unsettled:
            return []
        labels = self._unsettled_by_key.get(label_key(cell, trace), [])
        return [label for label in labels if not self._is_settled(label)]

    def describe_unsettled(self) -> str | None:
        """Return a message about the opened runs' unsettled labels, or None if there are none."""
        opened_folders = set(self._resolved_by_opened_path.values())
        labels = [
            label
            for label in self._unsettled
            if label.folders & opened_folders and not self._is_settled(label)
        ]
        if not labels:
            return None
        file_names = ", ".join(sorted({label.file_name for label in labels}))
        return (
            f"Stored, but not used: {counted(len(labels), 'label')} from {file_names}. "
            "An earlier release did not store which conversation or instruction each was given "
            "for. To settle that, run `uspace grade FOLDER --labels FILE` again with that file "
            "and the run folder that it was made for. `uspace grade FOLDER --history` lists the "
            "answers in question."
        )

    def warn_of_unsettled(self) -> None:
        """Log the message of `describe_unsettled`, if there is one."""
        message = self.describe_unsettled()
        if message:
            logger.warning("%s", message)

    def add(
        self,
        answers: Sequence[tuple[Cell, Trace]],
        correct: bool | None,
        *,
        file_name: str,
        line: int | None,
        prediction: str | None = None,
        is_rating: bool = False,
    ) -> None:
        """Store a new label.

        Args:
            answers: The answers that it is given for. They all have the same `label_key`.
            correct: Whether the answers are right. None withdraws their label.
            file_name: The name of the file that the label came from.
            line: The label's line in that file. It is None for a rating without a line number.
            prediction: What the grading rule extracted from the answer.
            is_rating: Whether the label is a rating from a service's log.
        """
        earlier_labels = []
        for cell, trace in answers:
            earlier_labels += self.history(cell, trace)
        label = Label(
            id=uuid.uuid4().hex[:HASH_LENGTH],
            key=label_key(*answers[0]),
            correct=correct,
            date=_date_after(earlier_labels),
            file_name=file_name,
            source=f"line {line} of {file_name}" if line else f"a rating in {file_name}",
            given_for=tuple(Place.from_trace(cell, trace) for cell, trace in answers),
            gold_key=gold_key(*answers[0]),
            prediction=prediction,
            is_rating=is_rating,
        )
        for cell, _ in answers:
            self._write(label, cell.run)
        # Every run folder that has one of the earlier labels gets the new label too. Otherwise the
        # earlier label would count again if that folder were moved away from the others.
        for earlier in earlier_labels:
            outdated_folders = self._folders_by_id[earlier.id] - self._folders_by_id[label.id]
            for folder in sorted(outdated_folders):
                self._write_or_warn(label, folder)

    def copy_into(self, cell: Cell, trace: Trace) -> None:
        """Copy an answer's labels into the cell's run, which then keeps them if it is moved."""
        for label in self.history(cell, trace):
            self._write(label, cell.run)

    def _write_or_warn(self, label: Label, folder: Path) -> None:
        """Open a run folder and write a label into it. If that fails, only log a warning."""
        try:
            self._write(label, RunFolder.open(folder))
        except UspaceError as error:
            logger.warning(
                "%s The new label could not be copied into that run, so it applies there only "
                "while the run folders stay side by side.",
                error,
            )

    def _write(self, label: Label, run: RunFolder) -> None:
        """Write a label into a run folder, unless the folder has the label already."""
        # If the caller did not open this run, then `run.path` is already resolved.
        folder = self._resolved_by_opened_path.get(run.path, run.path)
        if folder in self._folders_by_id[label.id]:
            return
        # Write the current format version into the manifest. An older release then refuses to open
        # the folder, instead of silently ignoring this label.
        run.note({"format": FORMAT})
        path = folder / LABELS / f"{label.id}.json"
        write_atomically(path, json.dumps(label.to_json()).encode())
        self._index(label, folder)

    def _read_folder(self, folder: Path) -> None:
        """Add a run folder's labels to the index."""
        any_label_id = "?" * HASH_LENGTH
        for path in sorted(folder.glob(f"{LABELS}/{any_label_id}.json")):
            try:
                label = Label.from_json(json.loads(path.read_bytes()))
            except (OSError, ValueError, KeyError, TypeError):
                logger.warning(
                    "%s is damaged and left out. Restore it from a copy, or run `uspace grade "
                    "FOLDER --labels FILE` again with the file that the label came from.",
                    path,
                )
            else:
                self._index(label, folder)

    def _index(self, label: Label, folder: Path) -> None:
        self._labels.setdefault(label.id, label)
        self._folders_by_id[label.id].add(folder)
        self._ids_by_key[label.key].add(label.id)
        if label.gold_key:
            self._ids_by_gold_key[label.gold_key].add(label.id)
        for place in label.given_for:
            self._ids_by_place[place].add(label.id)

    def _is_settled(self, unsettled: UnsettledLabel) -> bool:
        """Return whether a newer label from `uspace grade` has replaced an unsettled label.

        One new label is enough, for any of the answers that the unsettled label may belong to.
        """
        for key in unsettled.keys:  # The `label_key` of each of those answers.
            for label_id in self._ids_by_key.get(key, ()):
                label = self._labels[label_id]
                if not label.is_rating and label.date >= unsettled.date:
                    return True
        return False

    def _folder_of(self, cell: Cell) -> Path:
        """Return the resolved path of the cell's run, which must be one that the caller opened."""
        return self._resolved_by_opened_path[cell.run.path]


def _date_after(labels: Sequence[Label]) -> str:
    """Return the date for a new label: now, but in any case after all these earlier labels.

    One of them may be dated in the future, if it was stored on a machine whose clock is ahead.
    """
    date = datetime.now(timezone.utc)
    for label in labels:
        if label.date:  # A label from an older release can have an empty date.
            date = max(date, datetime.fromisoformat(label.date) + timedelta(microseconds=1))
    return date.isoformat()
