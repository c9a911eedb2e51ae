"""Store people's labels, and find the history of labels of an answer.

Each label is a file `<run folder>/labels/<id>.json`, which is never changed or deleted. A
correction or a withdrawal is one more file. So two people can store labels at the same time without
a lock, and merging two folders merges their histories.

A label can be matched to an answer in three ways, which `label.py` defines:

- By `label_key`, a hash of the question, its instructions and the answer's text. The instructions
  are the system instruction, the wording and, in a built-in task, the task's prompt. A label keeps
  this hash as `label.key`.
- By `gold_key`, a hash of the question, the system instruction, the golds and the answer's text. It
  lets a label apply under another wording. Some answers, such as those without a gold, have none.
- By `Place`, the address of one stored answer: its run, cell and item, and a hash of its text. A
  label lists the places of the answers that it was given for in `label.given_for`.

Older releases stored some labels with too little detail to identify their answers. Such an
`UnsettledLabel` applies to no answer, and is reported until the user replaces it with a new label.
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
"""The name of a run's folder of labels. It is also the rule's name in `--grading labels`."""
_ID_LENGTH = HASH_LENGTH


class LabelStore:
    """Reads the labels of some run folders, looks them up, and stores new ones.

    Args:
        folders: The resolved paths of all run folders to read: the runs that the caller opened,
            and their sibling runs.
        resolved_by_opened_path: The resolved path of each run that the caller opened. The key is
            the path as the caller gave it, which may be relative or a symlink.

    Attributes:
        migrated: The labels of older releases whose answers could be identified. They are
            converted in memory only.
    """

    def __init__(
        self, folders: Sequence[Path], resolved_by_opened_path: Mapping[Path, Path]
    ) -> None:
        self._resolved_by_opened_path = resolved_by_opened_path
        self._labels_by_id: dict[str, Label] = {}
        # Several run folders can hold a copy of the same label.
        self._folders_by_label_id: dict[str, set[Path]] = defaultdict(set)
        self._ids_by_label_key: dict[str, set[str]] = defaultdict(set)
        self._ids_by_place: dict[Place, set[str]] = defaultdict(set)
        self._ids_by_gold_key: dict[str, set[str]] = defaultdict(set)
        for folder in folders:
            self._read_folder(folder)

        migration = migrate_labels(folders)
        self.migrated = list(migration.folders_by_label)
        for label, label_folders in migration.folders_by_label.items():
            for folder in label_folders:
                self._add_to_index(label, folder)

        self._unsettled_labels = migration.unsettled
        self._unsettled_by_label_key: dict[str, list[UnsettledLabel]] = defaultdict(list)
        for old_label in self._unsettled_labels:
            for possible_label_key in old_label.keys:  # One for each answer that may be meant.
                self._unsettled_by_label_key[possible_label_key].append(old_label)

    @property
    def is_empty(self) -> bool:
        """Whether the folders have no label at all, not even a withdrawn or unsettled one."""
        return not self._labels_by_id and not self._unsettled_labels

    def history(self, cell: Cell, trace: Trace) -> list[Label]:
        """Return all labels of an answer, sorted so that the last one is the one that counts.

        The first of these rules that tells two labels apart decides which one overrules the other:

        1. A label from `uspace grade` overrules a rating.
        2. A label that was given under this wording overrules one under another wording.
        3. This very answer's rating overrules the rating of an identical answer, as when two users
           of a service asked the same question and got the same text.
        4. A later label overrules an earlier one.
        """
        if not self._labels_by_id:
            return []
        place = Place.from_trace(cell, trace)
        same_wording_ids = self._ids_under_same_wording(cell, trace, place)
        all_ids = same_wording_ids | self._ids_with_same_golds(cell, trace)

        def sort_key(label: Label) -> tuple[object, ...]:
            is_from_grade_command = not label.is_rating
            is_for_this_answer = place in label.given_for
            return (
                is_from_grade_command,  # Rule 1.
                label.id in same_wording_ids,  # Rule 2.
                label.is_rating and is_for_this_answer,  # Rule 3.
                label.date,  # Rule 4.
                # The rest only breaks ties, as between undated labels of an older release.
                is_for_this_answer,
                label.id,
            )

        return sorted((self._labels_by_id[label_id] for label_id in all_ids), key=sort_key)

    def _ids_under_same_wording(self, cell: Cell, trace: Trace, place: Place) -> set[str]:
        """Return the ids of the labels that match an answer by `label_key` or by its place."""
        ids = set(self._ids_by_label_key.get(label_key(cell, trace), ()))
        # An imported answer's `label_key` changes if a later import adds, say, the system
        # instruction. The answer's earlier labels are then found by their place.
        for label_id in self._ids_by_place.get(place, ()):
            # A place names its run only by the fingerprint, which another folder can have too.
            is_in_own_folder = self._folder_of(cell) in self._folders_by_label_id[label_id]
            if is_in_own_folder:
                ids.add(label_id)
        return ids

    def _ids_with_same_golds(self, cell: Cell, trace: Trace) -> set[str]:
        """Return the ids of the labels that apply to an answer through its `gold_key`."""
        ids = set()
        for label_id in self._ids_by_gold_key.get(gold_key(cell, trace), ()):
            label = self._labels_by_id[label_id]
            is_from_same_task = any(place.task == cell.task for place in label.given_for)
            if cell.items.is_builtin and is_from_same_task:
                # A built-in task writes the system instruction into its prompt, which `gold_key`
                # does not cover. The task may have been run again with another instruction, so its
                # own labels must match by `label_key` or by place.
                continue
            # Take all labels with this `label_key`, so that no correction or withdrawal is missed.
            # A correction has another `gold_key` if the item's gold was edited in between.
            ids |= self._ids_by_label_key[label.key]
        return ids

    def other_folder_name(self, label: Label, cell: Cell) -> str | None:
        """Return the name of a run folder that has the label, or None if the cell's own has it."""
        folders = self._folders_by_label_id[label.id]
        if self._folder_of(cell) in folders:
            return None
        first_folder = min(folders)
        return first_folder.name

    def unsettled(self, cell: Cell, trace: Trace) -> list[UnsettledLabel]:
        """Return the unsettled labels that may be meant for an answer, except for replaced ones."""
        if not self._unsettled_labels:
            return []
        old_labels = self._unsettled_by_label_key.get(label_key(cell, trace), [])
        return [old_label for old_label in old_labels if not self._is_replaced(old_label)]

    def describe_unsettled(self) -> str | None:
        """Return a message about the opened runs' unsettled labels, or None if there are none."""
        opened_folders = set(self._resolved_by_opened_path.values())
        old_labels = []
        for old_label in self._unsettled_labels:
            may_belong_to_opened_run = bool(old_label.folders & opened_folders)
            if may_belong_to_opened_run and not self._is_replaced(old_label):
                old_labels.append(old_label)
        if not old_labels:
            return None
        file_names = ", ".join(sorted({old_label.file_name for old_label in old_labels}))
        return (
            f"Stored, but not used: {counted(len(old_labels), 'label')} from {file_names}. "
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
        """Store one new label for one or more identical answers.

        Args:
            answers: The answers to label. They must all have the same `label_key`. The label gets
                the `gold_key` of the first.
            correct: Whether the answers are right. None withdraws their earlier labels.
            file_name: The name of the file that the label came from.
            line: The label's line in that file. Only a rating may have None here.
            prediction: What the grading rule extracted from the answer. It becomes the prediction
                in the verdict that this label gives.
            is_rating: Whether the label is a rating from a service's log.
        """
        earlier_labels = []
        for cell, trace in answers:
            earlier_labels += self.history(cell, trace)
        label = Label(
            id=uuid.uuid4().hex[:_ID_LENGTH],
            key=label_key(*answers[0]),
            correct=correct,
            date=_timestamp_after(earlier_labels),
            file_name=file_name,
            source=f"line {line} of {file_name}" if line else f"a rating in {file_name}",
            given_for=tuple(Place.from_trace(cell, trace) for cell, trace in answers),
            gold_key=gold_key(*answers[0]),
            prediction=prediction,
            is_rating=is_rating,
        )
        for cell, _ in answers:
            self._write(label, cell.run)
        self._copy_next_to(earlier_labels, new_label=label)

    def _copy_next_to(self, earlier_labels: Sequence[Label], new_label: Label) -> None:
        """Copy a new label into every run folder that has one of the earlier labels.

        Otherwise an earlier label would count again if its folder were moved away from the others.
        """
        for earlier_label in earlier_labels:
            folders_with_earlier = self._folders_by_label_id[earlier_label.id]
            folders_with_new = self._folders_by_label_id[new_label.id]
            for folder in sorted(folders_with_earlier - folders_with_new):
                try:
                    self._write(new_label, RunFolder.open(folder))
                except UspaceError as error:  # For example, a newer release wrote that folder.
                    logger.warning(
                        "%s The new label could not be copied into that run, so it applies there "
                        "only while the run folders stay side by side.",
                        error,
                    )

    def copy_into(self, cell: Cell, trace: Trace) -> None:
        """Copy an answer's labels into the cell's run folder, so that they move along with it."""
        for label in self.history(cell, trace):
            self._write(label, cell.run)

    def _write(self, label: Label, run: RunFolder) -> None:
        """Write a label into a run folder and index it, unless the folder has it already."""
        # A sibling run is not in this mapping, but we only ever open one by its resolved path.
        folder = self._resolved_by_opened_path.get(run.path, run.path)
        if folder in self._folders_by_label_id[label.id]:
            return
        # Write the current format version into the manifest. An older release then refuses to open
        # the folder, instead of silently ignoring this label.
        run.note({"format": FORMAT})
        path = folder / LABELS / f"{label.id}.json"
        write_atomically(path, json.dumps(label.to_json()).encode())
        self._add_to_index(label, folder)

    def _read_folder(self, folder: Path) -> None:
        """Add a run folder's labels to the index."""
        id_glob = "?" * _ID_LENGTH
        for path in sorted(folder.glob(f"{LABELS}/{id_glob}.json")):
            try:
                label = Label.from_json(json.loads(path.read_bytes()))
            except (OSError, ValueError, KeyError, TypeError):
                logger.warning(
                    "%s is damaged and left out. Restore it from a copy, or run `uspace grade "
                    "FOLDER --labels FILE` again with the file that the label came from.",
                    path,
                )
            else:
                self._add_to_index(label, folder)

    def _add_to_index(self, label: Label, folder: Path) -> None:
        """Record that a folder has a label, and make the label findable in all three ways."""
        self._labels_by_id.setdefault(label.id, label)
        self._folders_by_label_id[label.id].add(folder)
        self._ids_by_label_key[label.key].add(label.id)
        if label.gold_key:
            self._ids_by_gold_key[label.gold_key].add(label.id)
        for place in label.given_for:
            self._ids_by_place[place].add(label.id)

    def _is_replaced(self, old_label: UnsettledLabel) -> bool:
        """Return whether `uspace grade` has since labelled an answer that the old label may mean.

        One such answer is enough, because the new label shows which answer the user meant.
        """
        for possible_label_key in old_label.keys:
            for label_id in self._ids_by_label_key.get(possible_label_key, ()):
                label = self._labels_by_id[label_id]
                is_from_grade_command = not label.is_rating
                # The dates are ISO timestamps, which can be compared as strings.
                if is_from_grade_command and label.date >= old_label.date:
                    return True
        return False

    def _folder_of(self, cell: Cell) -> Path:
        """Return the resolved path of the cell's run, which must be one that the caller opened."""
        return self._resolved_by_opened_path[cell.run.path]


def _timestamp_after(earlier_labels: Sequence[Label]) -> str:
    """Return the ISO timestamp for a new label: now, but in any case after the earlier labels.

    An earlier label may be dated in the future, if it was stored on a machine whose clock is ahead.
    """
    time = datetime.now(timezone.utc)
    for label in earlier_labels:
        if label.date:  # A label from an older release can have an empty date.
            time = max(time, datetime.fromisoformat(label.date) + timedelta(microseconds=1))
    return time.isoformat()
