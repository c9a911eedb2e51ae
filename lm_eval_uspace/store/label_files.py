"""Remember what each stored file of labels said, to see what is new if it is stored again.

Storing an old file once more must not undo the corrections that were made since. A file's bytes do
not identify it, as it may have been renamed, saved by a spreadsheet or extended. So what it said
about which answers is recorded in `<run folder>/labels/files/<id>.json`, and compared.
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
"""What a file says of each answer: whether it is right, or None to withdraw its label.

The keys are `label_key` hashes, each of which stands for a question and its answer.
"""


class _Version(NamedTuple):
    """A file of labels, as it was when it was stored."""

    date: str
    location: str
    """A hash of its path. For a file that an older release stored, only its name is known."""
    labels: FileLabels


class LabelFile:
    """A file of labels that is being stored, with the files that were stored before it.

    Args:
        path: The file.
        labels: What it says.
        store: The verdicts of the runs that it is for.
    """

    def __init__(self, path: Path, labels: FileLabels, store: VerdictStore) -> None:
        self._labels = dict(labels)
        self._location = digest(str(path.resolve()))[:HASH_LENGTH]
        versions = _stored_versions(store)
        locations = (self._location, path.name)  # An older release kept only the file's name.
        self._at_this_path = [version for version in versions if version.location in locations]
        self._original = _closest_original(labels, versions)

    def unchanged_keys(self) -> set[str]:
        """Return the keys of the labels that this file already had when it was last stored.

        Each label is compared with the latest one for the same answer from a file at this path. If
        there is none, it is compared with the stored file that this one seems to be a copy of.
        """
        earlier_labels = dict(self._original)
        for version in self._at_this_path:
            earlier_labels.update(version.labels)
        # `&` keeps the pairs that are in both: the same answer with the same label.
        return {key for key, _ in self._labels.items() & earlier_labels.items()}

    def remember(self, runs: Iterable[RunFolder]) -> None:
        """Record the file in these runs, unless it says the same as last time."""
        if self._at_this_path and self._at_this_path[-1].labels == self._labels:
            return
        now = datetime.now(timezone.utc).isoformat()
        version = _Version(date=now, location=self._location, labels=self._labels)
        name = f"{uuid.uuid4().hex[:HASH_LENGTH]}.json"
        for run in runs:
            path = run.path / LABELS / "files" / name
            write_atomically(path, json.dumps(version._asdict()).encode())


def _closest_original(labels: FileLabels, versions: list[_Version]) -> FileLabels:
    """Return the labels of the stored file that this one is a copy of, or {} if there is none.

    A file counts as a copy if it labels every answer that the original did, and agrees with it on
    at least half. That allows for corrections and additions. Of several possible originals, the
    one with the most labels in common is taken, and of those the latest.
    """
    closest: FileLabels = {}
    most_in_common = 0
    for version in versions:
        n_in_common = len(labels.items() & version.labels.items())
        covers_its_answers = version.labels.keys() <= labels.keys()
        agrees_on_half = 2 * n_in_common >= len(version.labels)
        is_copy = covers_its_answers and agrees_on_half
        if is_copy and n_in_common >= most_in_common:
            closest = version.labels
            most_in_common = n_in_common
    return closest


def _stored_versions(store: VerdictStore) -> list[_Version]:
    """Return all files that were stored in the runs or the runs next to them, oldest first."""
    versions = []
    # Older releases did not record files. So their files are rebuilt from the labels that they
    # stored (`migrated`).
    for file_name, labels in group_by(store.labels.migrated, lambda label: label.file_name).items():
        by_date = sorted(labels, key=lambda label: label.date)
        file_labels = {label.key: label.correct for label in by_date}
        versions.append(_Version(date=by_date[-1].date, location=file_name, labels=file_labels))
    for folder in store.folders:
        # The pattern takes only names of an id's length, and so skips a copy such as `<id> (1)`.
        for path in folder.glob(f"{LABELS}/files/{'?' * HASH_LENGTH}.json"):
            try:
                versions.append(_Version(**json.loads(path.read_bytes())))
            except (OSError, ValueError, TypeError):
                logger.warning("%s is damaged, so a file that it describes counts as new.", path)
    return sorted(versions, key=lambda version: version.date)
