"""Store people's labels with their whole history, and find the one that counts for an answer.

Each label is a file `<run folder>/labels/<id>.json`, which is never changed or deleted. A
correction or a withdrawal is one more file. So two people can store labels at the same time without
a lock, and merging two folders merges their histories. `label.py` says which answers a label holds
for. `VerdictStore` owns a `LabelStore`, and `legacy_labels.py` reads what older releases stored.

A *rating* is a label that came with an answer from a service's log, such as a thumbs-up. An
*unsettled* label is one that an older release stored without enough detail to tell its answer.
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
"""The name of a run's folder of labels. It is also what labels are called in a list of rules."""


class LabelStore:
    """An index of the labels in some run folders.

    Args:
        folders: The resolved paths of all run folders to read.
        own_folders: The resolved path of each run whose answers are looked up, by the run's path.

    Attributes:
        migrated: The labels that older releases stored.
    """

    def __init__(self, folders: Sequence[Path], own_folders: Mapping[Path, Path]) -> None:
        self._own_folders = own_folders
        self._labels: dict[str, Label] = {}
        # The run folders that hold each label, by its id.
        self._holders: dict[str, set[Path]] = defaultdict(set)
        self._ids_by_key: dict[str, set[str]] = defaultdict(set)
        self._ids_by_place: dict[Place, set[str]] = defaultdict(set)
        self._ids_by_gold_key: dict[str, set[str]] = defaultdict(set)
        for folder in folders:
            self._read_folder(folder)

        migration = migrate_labels(folders)
        self.migrated = list(migration.holders)
        # `holders` has the old labels whose answer is known, each with the folders that hold it.
        for label, holders in migration.holders.items():
            for folder in holders:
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
        """Return all labels of an answer, in an order in which each overrules those before it.

        That is the order of their dates, except that some kinds of label are weaker than others:

        - A rating from a log is weaker than a label from `uspace grade`.
        - A label that was given under another wording is weaker than one under this wording.
        - If several requests got the same answer, the rating of this very request is stronger than
          the ratings of the others.
        """
        if not self._labels:
            return []
        place = Place.from_trace(cell, trace)
        ids = set(self._ids_by_key.get(label_key(cell, trace), ()))
        # A later import can add to what is known of an answer's request, which changes its key.
        # So labels are also looked up by `Place`, which names the very trace they were given for.
        for label_id in self._ids_by_place.get(place, ()):
            if self._folder_of(cell) in self._holders[label_id]:
                ids.add(label_id)

        reworded_ids = self._reworded_ids(cell, trace) - ids

        def rank(label: Label) -> tuple[object, ...]:
            is_for_this_place = place in label.given_for
            is_own_rating = label.is_rating and is_for_this_place
            is_under_this_wording = label.id in ids
            precedence = (not label.is_rating, is_under_this_wording, is_own_rating)
            # The last two values only break ties, as between undated labels of an older release.
            return precedence, label.date, is_for_this_place, label.id

        return sorted((self._labels[label_id] for label_id in ids | reworded_ids), key=rank)

    def _reworded_ids(self, cell: Cell, trace: Trace) -> set[str]:
        """Return the ids of the labels for the same question, golds and answer in any wording."""
        ids = set()
        for label_id in self._ids_by_gold_key.get(gold_key(cell, trace), ()):
            label = self._labels[label_id]
            # A built-in task writes its system instruction into the prompt. So within one such
            # task, another prompt may be another instruction, and the label does not carry over.
            is_same_task = any(place.task == cell.task for place in label.given_for)
            if not (cell.items.is_builtin and is_same_task):
                ids |= self._ids_by_key[label.key]  # With it come its corrections and withdrawals.
        return ids

    def other_folder_name(self, label: Label, cell: Cell) -> str | None:
        """Return the name of a run folder that holds a label, or None if the cell's own does.

        Of several folders, the first in sorted order is named.
        """
        holders = self._holders[label.id]
        return None if self._folder_of(cell) in holders else min(holders).name

    def unsettled(self, cell: Cell, trace: Trace) -> list[UnsettledLabel]:
        """Return the older releases' labels that may or may not have been given for an answer."""
        if not self._unsettled:
            return []
        labels = self._unsettled_by_key.get(label_key(cell, trace), [])
        return [label for label in labels if not self._is_settled(label)]

    def describe_unsettled(self) -> str | None:
        """Return a message on the unsettled labels of the runs at hand, if they have any."""
        own_folders = set(self._own_folders.values())
        labels = [
            label
            for label in self._unsettled
            if label.folders & own_folders and not self._is_settled(label)
        ]
        if not labels:
            return None
        file_names = ", ".join(sorted({label.file_name for label in labels}))
        return (
            f"Kept, but counted for no answer: {counted(len(labels), 'label')} from {file_names}. "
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
            correct: Whether they are right. None withdraws their label.
            file_name, line: Where the label came from.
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
        # The label also goes to each folder that holds one of those that it overrules.
        for earlier in earlier_labels:
            for folder in sorted(self._holders[earlier.id] - self._holders[label.id]):
                self._write_into_sibling(label, folder)

    def copy_into(self, cell: Cell, trace: Trace) -> None:
        """Copy an answer's history from other runs into the cell's run, so it can stand alone."""
        for label in self.history(cell, trace):
            self._write(label, cell.run)

    def _write_into_sibling(self, label: Label, folder: Path) -> None:
        """Write a new label into another run folder, which holds an earlier label of the answer.

        Otherwise the earlier label would count again if that folder were moved elsewhere.
        """
        try:
            self._write(label, RunFolder.open(folder))
        except UspaceError as error:
            logger.warning("%s The new label counts there only while it lies here.", error)

    def _write(self, label: Label, run: RunFolder) -> None:
        """Write a label into a run folder, unless that holds it already."""
        folder = self._own_folders.get(run.path, run.path)
        if folder in self._holders[label.id]:
            return
        # An older release would miss this label. So the manifest gets today's format number, which
        # makes such a release refuse the folder.
        run.note({"format": FORMAT})
        path = folder / LABELS / f"{label.id}.json"
        write_atomically(path, json.dumps(label.to_json()).encode())
        self._index(label, folder)

    def _read_folder(self, folder: Path) -> None:
        """Add a run folder's labels to the index."""
        for path in sorted(folder.glob(f"{LABELS}/{'?' * HASH_LENGTH}.json")):
            try:
                label = Label.from_json(json.loads(path.read_bytes()))
            except (OSError, ValueError, KeyError, TypeError):
                logger.warning(
                    "%s is damaged and left out. Restore it from a copy, or store its file of "
                    "labels again.",
                    path,
                )
            else:
                self._index(label, folder)

    def _index(self, label: Label, folder: Path) -> None:
        self._labels.setdefault(label.id, label)
        self._holders[label.id].add(folder)
        self._ids_by_key[label.key].add(label.id)
        if label.gold_key:
            self._ids_by_gold_key[label.gold_key].add(label.id)
        for place in label.given_for:
            self._ids_by_place[place].add(label.id)

    def _is_settled(self, unsettled: UnsettledLabel) -> bool:
        """Return whether a person has since labelled one of the answers in question."""
        for key in unsettled.keys:  # The `label_key` of each answer that it may be for.
            for label_id in self._ids_by_key.get(key, ()):
                label = self._labels[label_id]
                if not label.is_rating and label.date >= unsettled.date:
                    return True
        return False

    def _folder_of(self, cell: Cell) -> Path:
        return self._own_folders[cell.run.path]


def _date_after(labels: Sequence[Label]) -> str:
    """Return the date for a new label: now, but in any case after all these earlier labels.

    One of them may be dated in the future, if it was stored on a machine whose clock is ahead.
    """
    date = datetime.now(timezone.utc)
    for label in labels:
        if label.date:
            date = max(date, datetime.fromisoformat(label.date) + timedelta(microseconds=1))
    return date.isoformat()
