"""Record the contents of each label file, to find out which labels are new when it is stored again.

To *store* a file means to add its labels to a run. Suppose that a user stores file A, corrects one
of A's labels with file B, and then stores A again. Storing A again must not undo the correction, so
A has to be recognised. Its name and bytes are not enough for that, since A may have been renamed,
re-saved by a spreadsheet or extended. Each stored file's labels are therefore recorded in
`<run folder>/labels/files/<id>.json`, and every new file is compared with those records.
"""

import json
import logging
import uuid
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from lm_eval_uspace.store.label import HASH_LENGTH
from lm_eval_uspace.store.labels import LABELS
from lm_eval_uspace.store.run_folder import RunFolder
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.files import digest, write_atomically
from lm_eval_uspace.utils.grouping import group_by

logger = logging.getLogger(__name__)

FileLabels = Mapping[str, bool | None]
"""A file's label for each answer: True for right, False for wrong, None to withdraw earlier labels.

The keys are hashes of a question together with its answer, as made by `label_key`.
"""


class _Version(NamedTuple):
    """A file of labels, as it was when it was stored. Storing an edited file adds a version."""

    date: str
    location: str
    """A hash of the file's path, or the file's name if an older release stored it."""
    labels: FileLabels


class LabelFile:
    """A label file that is being stored now. It is compared with the files stored earlier.

    Args:
        path: The file.
        labels: The labels in the file.
        store: The stored verdicts and labels of the runs whose answers the file labels.
    """

    def __init__(self, path: Path, labels: FileLabels, store: VerdictStore) -> None:
        self._labels = dict(labels)
        self._location = digest(str(path.resolve()))[:HASH_LENGTH]
        versions = _stored_versions(store)
        # An older release recorded the file's name as its location, instead of the path's hash.
        locations = (self._location, path.name)
        self._same_path_versions = [
            version for version in versions if version.location in locations
        ]
        self._original_labels = _closest_original(labels, versions)

    def unchanged_keys(self) -> set[str]:
        """Return the keys of the labels that were already stored from this file or its original.

        Each label is compared with the latest label that a file at this path gave the same answer.
        If no file at this path has labelled that answer, the label is compared with the one in the
        *original*: the stored file of which this file seems to be a copy, if there is one.
        """
        earlier_labels = dict(self._original_labels)
        for version in self._same_path_versions:  # Oldest first, so that the latest label wins.
            earlier_labels.update(version.labels)
        # `&` keeps the pairs that are in both: the same answer with the same label.
        return {key for key, _ in self._labels.items() & earlier_labels.items()}

    def remember(self, runs: Iterable[RunFolder]) -> None:
        """Record the file in these runs, unless the last file at this path had the same labels."""
        if self._same_path_versions and self._same_path_versions[-1].labels == self._labels:
            return
        now = datetime.now(timezone.utc).isoformat()
        version = _Version(date=now, location=self._location, labels=self._labels)
        name = f"{uuid.uuid4().hex[:HASH_LENGTH]}.json"
        for run in runs:
            path = run.path / LABELS / "files" / name
            write_atomically(path, json.dumps(version._asdict()).encode())


def _closest_original(labels: FileLabels, versions: list[_Version]) -> FileLabels:
    """Return the labels of the stored file that this one is a copy of, or {} if there is none.

    A file counts as a copy if it labels every answer that the original did, and repeats at least
    half of the original's labels unchanged. That allows for corrections and additions, and the
    limit of one half is just a choice. If several originals qualify, the one with the most labels
    in common is chosen. `versions` must be oldest first, so that the latest wins a tie.
    """
    closest: FileLabels = {}
    most_in_common = 0
    for version in versions:
        n_in_common = len(labels.items() & version.labels.items())
        covers_all_answers = version.labels.keys() <= labels.keys()
        agrees_on_half = 2 * n_in_common >= len(version.labels)
        is_copy = covers_all_answers and agrees_on_half
        if is_copy and n_in_common >= most_in_common:
            closest = version.labels
            most_in_common = n_in_common
    return closest


def _stored_versions(store: VerdictStore) -> list[_Version]:
    """Return all label files recorded in the store's runs or their sibling runs, oldest first."""
    versions = []
    # Older releases kept no record of a whole file, but stored each label with its file's name.
    # `migrated` lists those labels, and grouping them by that name reconstructs the files.
    for file_name, labels in group_by(store.labels.migrated, lambda label: label.file_name).items():
        by_date = sorted(labels, key=lambda label: label.date)
        file_labels = {label.key: label.correct for label in by_date}
        versions.append(_Version(date=by_date[-1].date, location=file_name, labels=file_labels))
    for folder in store.folders:
        # Each "?" matches one character of the id, so a stray copy like `<id> (1).json` is skipped.
        for path in folder.glob(f"{LABELS}/files/{'?' * HASH_LENGTH}.json"):
            try:
                versions.append(_Version(**json.loads(path.read_bytes())))
            except (OSError, ValueError, TypeError):
                logger.warning(
                    "%s is damaged, so the label file that it records is treated as new.", path
                )
    return sorted(versions, key=lambda version: version.date)
