"""A cell's folder, which holds the traces of one task, set of items and seed within a run.

Sources write traces through `Cell`, and reports and baselines read them through it. The folder
contains:

    cell.json               the task, the seed, the set of items and the grading rule
    planned-<hash>.json     the ids that a command set out to answer
    last-run.json           the date and `--metadata` of the cell's latest command (see `plan`)
    <stem>.safetensors      one item's trace; the stem is a hash of the item's id
    <folder>/<stem>.json    one item's artifact, in `failed/` or `verdicts/task/`, for example
    added/<method>/         a method's scores, as `<hash of its settings>/items/<stem>.json`
    studies/<method>/       a study's results, in the same layout
    set-aside/              trace files that were replaced

A *method* is a baseline, a user's score or a study whose results were added to the cell. An
artifact's folder is called its *artifact kind*. A *response* is what a built-in task grades: an
answer's text, or the log-likelihoods of a question's options.

Several processes can fill one cell at the same time.
"""

import json
import logging
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path

from lm_eval_uspace.data.item import OWN_FILE_PREFIX, ItemSet
from lm_eval_uspace.data.task_results import TaskVerdicts
from lm_eval_uspace.store import legacy
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.cell_folders import cell_folders, cell_path
from lm_eval_uspace.store.run_folder import RunFolder, read_json
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.store.trace_file import DamagedTraceError, read_trace, write_trace
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest, write_atomically, write_json

logger = logging.getLogger(__name__)

TASK_VERDICTS_KIND = "verdicts/task"
"""The kind of artifact that holds a built-in task's own verdicts."""
_PLANNED_GLOB = "planned-????????????.json"  # One "?" for each of the hash's 12 digits.


def file_stem(item_id: str) -> str:
    """Return the name, without its suffix, of the files that belong to an item.

    The name is a hash, since ids come from users' files and are not safe to use as paths.
    """
    return digest(item_id)[:24]


def is_item_file(path: Path) -> bool:
    """Return whether a file is named as by `file_stem`. A copy such as `<stem> (copy)` is not."""
    return bool(re.fullmatch("[0-9a-f]{24}", path.stem))


@dataclass(frozen=True)
class Cell:
    """The answers of one run to one task under one seed.

    The cell's folder within the run is `traces/<task>/<items' content hash>/seed-<seed>`.
    """

    run: RunFolder = field(compare=False, repr=False)
    path: Path
    task: str
    seed: int
    items: ItemSet
    """A description of the set of items, with its origin and hashes, but not the items."""
    grading: str
    """The grading rule for answers that have no label. Traces do not depend on the rule."""
    metadata: Json | None = field(default=None, compare=False)
    """lm-eval's `--metadata` option, such as {"file": "quiz.csv"}. `Cell.open` leaves it None."""

    @classmethod
    def open(cls, run: RunFolder, path: Path) -> "Cell":
        """Open the cell in the folder `path` from its `cell.json`."""
        # `legacy` converts what earlier releases stored to today's format.
        fields = legacy.cell_fields(read_json(path / "cell.json"))
        fields["items"] = ItemSet(**fields["items"])
        return cls(run, path, **fields)

    @classmethod
    def all_in(cls, run: RunFolder) -> list["Cell"]:
        """Return a run's stored cells, sorted by their paths.

        If a cell's folder has been copied, for example to `seed-1 (copy)`, the cell is listed once.
        The folder at the *proper path*, which `cell_path` gives, is preferred to its copies.
        """
        by_proper_path: dict[Path, Cell] = {}
        for path in cell_folders(run.path):
            # A folder named like `seed-1` that lacks its `cell.json` is damaged, and `Cell.open`
            # raises an error for it. Any other folder without that file is ignored.
            if not (path / "cell.json").exists() and not re.fullmatch(r"seed-\d+", path.name):
                continue
            cell = cls.open(run, path)
            proper_path = cell_path(run.path, cell.task, cell.items, cell.seed)
            if path == proper_path or proper_path not in by_proper_path:
                by_proper_path[proper_path] = cell
        return [by_proper_path[path] for path in sorted(by_proper_path)]

    @property
    def name(self) -> str:
        """The task and seed, for messages."""
        return f"{self.task}, seed {self.seed}"

    def stored(self) -> "Cell | None":
        """Return the cell as its `cell.json` describes it, or None if that cannot be read."""
        try:
            return Cell.open(self.run, self.path)
        except UspaceError:
            return None

    def plan(self, item_ids: Iterable[str]) -> None:
        """Record which items are about to be generated, so a report can detect missing answers.

        Each process writes its ids to a separate file, so no lock is needed. `planned_ids` joins
        the files. The command's date is recorded too, but only if the command adds items or goes
        back to an earlier set of items. So repeating the latest command writes no file.
        """
        # Write `cell.json` if it is missing, damaged or outdated, as after a change of `grading`.
        # The comparison ignores `run` and `metadata`, which that file does not hold.
        if self.stored() != self:
            fields = {"task": self.task, "seed": self.seed, "grading": self.grading}
            write_json(self.path / "cell.json", {**fields, "items": asdict(self.items)})

        ids = sorted(item_ids)
        has_new_ids = not self.planned_ids().issuperset(ids)
        if has_new_ids:
            write_json(self.path / f"planned-{digest(ids)[:12]}.json", ids)

        if has_new_ids or not self._has_latest_items():
            now = datetime.now(timezone.utc).isoformat()
            write_json(self.path / "last-run.json", {"date": now, "metadata": self.metadata})

    def _has_latest_items(self) -> bool:
        """Return whether the task was last run on this cell's set of items.

        Each version of a user's question file has its own cells, and the report shows the version
        that was run last. So when a user goes back to an earlier version, `plan` must update that
        cell's date even though no item is new.
        """
        same_task = [cell for cell in Cell.all_in(self.run) if cell.task == self.task]
        latest = max(same_task, key=Cell.date)
        return latest.items == self.items

    def planned_ids(self) -> set[str]:
        """Return the ids that any command has asked for."""
        item_ids: set[str] = set()
        for plan in self.planned_ids_by_command():
            item_ids.update(plan)
        return item_ids

    def planned_ids_by_command(self) -> list[list[str]]:
        """Return the planned ids as one list for each command that added items."""
        return [read_json(path) for path in sorted(self.path.glob(_PLANNED_GLOB))]

    def note_failure(self, item_id: str) -> None:
        """Record that an item's request ended in an error, and so left no trace.

        The item's status is `missing` until it has a trace. This differs from a *failed answer*,
        such as a truncated one, which has a trace.
        """
        # `key` is normally a hash of an artifact's inputs, but this artifact has no inputs.
        self.artifact("failed", item_id, key="").write({"id": item_id})

    def failed(self) -> set[str]:
        """Return the ids of the items whose request has ever failed, even if a retry succeeded."""
        return set(self.records("failed"))

    def last_run(self) -> Json:
        """Return the `date` and `metadata` of the latest command that `plan` recorded."""
        path = self.path / "last-run.json"
        if path.is_file():
            return dict(read_json(path))
        # Release 0.1 wrote no `last-run.json`, so use the date of the newest trace file.
        return legacy.last_run(self.path, self.items)

    def date(self) -> datetime:
        """Return the date of the latest command that `plan` recorded."""
        return datetime.fromisoformat(self.last_run()["date"])

    def file(self) -> Path:
        """Return the path of the user's question file, or the empty `Path()` if there is none."""
        if not self.items.source.startswith(OWN_FILE_PREFIX):
            return Path()
        # `items.source` lacks the folder, as in "own file quiz.csv". The metadata has the path.
        metadata = self.last_run()["metadata"] or {}
        return Path(metadata.get("file", ""))

    def traces(self, on_damaged: Callable[[Path], None] | None = None) -> Iterator[Trace]:
        """Read the stored traces one by one, including those of failed answers.

        A damaged file is skipped with a warning, and its path is passed to `on_damaged`.
        """
        for path in filter(is_item_file, sorted(self.path.glob("*.safetensors"))):
            try:
                yield self.read_checked(path)
            except DamagedTraceError as error:
                logger.warning("%s It is left out: run the same lm_eval command again.", error)
                if on_damaged:
                    on_damaged(path)

    def stray_paths(self) -> list[Path]:
        """Return the paths that look like traces or stored scores, but are never read.

        Most are copies that a file manager made, such as `p_true (copy)`.
        """
        files = [*self.path.glob("*.safetensors"), *self.path.glob("added/*/*/items/*.json")]
        stray_files = [path for path in files if not is_item_file(path)]
        # A method's folder is recognised by `current.json`, which holds the method's settings.
        method_folders = [path.parent for path in self.path.glob("added/*/current.json")]
        # Every method's name is a Python identifier, whereas `p_true (copy)` is not.
        stray_folders = [folder for folder in method_folders if not folder.name.isidentifier()]
        return stray_files + stray_folders

    def trace_path(self, item_id: str) -> Path:
        """Return the path of an item's trace file, whether or not it exists."""
        return self.path / f"{file_stem(item_id)}.safetensors"

    def artifact(
        self, artifact_kind: str, item_id: str, key: str, ending: str = ".json"
    ) -> Artifact:
        """Return an item's artifact of one kind.

        Args:
            artifact_kind: The subfolder of the cell that holds such artifacts.
            item_id: The item that the artifact belongs to.
            key: A hash of the inputs that the artifact is made from.
            ending: The rest of the file's name after the item's stem.
        """
        return Artifact(self.path / artifact_kind / f"{file_stem(item_id)}{ending}", key)

    def task_verdicts(self, item_id: str, response: object) -> TaskVerdicts:
        """Return a built-in task's verdicts on this exact response, or {} if none are stored.

        An example is `{"exact_match,strict-match": True}`, where the key is `<metric>,<filter>`.
        """
        record = self._task_verdicts_artifact(item_id, response).read()
        return dict(record["verdicts"]) if record else {}

    def task_prediction(
        self, item_id: str, response: object, metric_and_filter: str
    ) -> tuple[str, str]:
        """Return what a built-in task's filter extracted from this response, in two forms.

        Args:
            item_id: The item that was answered.
            response: The model's response to the item.
            metric_and_filter: The two names, joined by a comma: `exact_match,strict-match`.

        Returns:
            The extracted text, such as "$1,000", and the same text without the characters that the
            metric ignores, such as "1000". Each is "" if it is not stored.
        """
        record = self._task_verdicts_artifact(item_id, response).read() or {}
        # For example, {"strict-match": "$1,000", "exact_match,strict-match": "1000"}.
        predictions = record.get("predictions", {})
        _, _, filter_name = metric_and_filter.partition(",")
        extracted_text = str(predictions.get(filter_name, ""))
        compared_text = str(predictions.get(metric_and_filter, ""))
        return extracted_text, compared_text

    def save_task_verdicts(
        self,
        item_id: str,
        response: object,
        verdicts: TaskVerdicts,
        predictions: Json | None = None,
    ) -> None:
        """Store a built-in task's verdicts on a response, unless the same are stored already.

        `predictions` has the text that each filter extracted, and the text that each metric
        compared. An example is `{"strict-match": "$1,000", "exact_match,strict-match": "1000"}`.
        """
        artifact = self._task_verdicts_artifact(item_id, response)
        record: Json = {"id": item_id, "verdicts": verdicts}
        if predictions:
            record["predictions"] = predictions
        record_as_stored = record | {"key": artifact.key}  # `Artifact.write` adds the key.
        # Compare JSON texts, since a record that contains NaN would never equal its stored copy.
        if json.dumps(artifact.read()) != json.dumps(record_as_stored):
            artifact.write(record)

    def _task_verdicts_artifact(self, item_id: str, response: object) -> Artifact:
        """Return the artifact that holds a built-in task's verdicts on a response.

        These verdicts are stored in the cell, because they depend on the task's items, filters and
        metrics. In contrast, the verdicts of our own rules are stored once for the whole run.
        """
        return self.artifact(
            TASK_VERDICTS_KIND, item_id, digest([self.items.content_sha256, response])
        )

    def records(self, artifact_kind: str) -> dict[str, Json]:
        """Return all JSON artifacts of one kind by item id, even those with outdated inputs."""
        records = {}
        for path in filter(is_item_file, sorted((self.path / artifact_kind).glob("*.json"))):
            try:
                record = read_json(path)
                records[record["id"]] = record
            except (UspaceError, KeyError, TypeError):
                logger.warning(
                    "%s is damaged and left out. To recreate it, repeat the lm_eval or uspace "
                    "command that wrote it.",
                    path,
                )
        return records

    def read(self, item_id: str) -> Trace:
        """Read an item's trace, and raise an error if the file is missing or damaged.

        Unlike `find` and `traces`, this does not check that the file belongs to this cell.
        """
        return self._read_trace(self.trace_path(item_id))

    def _read_trace(self, path: Path) -> Trace:
        """Read a trace file, without checking that it belongs to this cell."""
        # `origin` is the run's model and settings, which the trace's file does not hold.
        trace = read_trace(path, self.run.origin)
        # Up to release 0.3, `uspace import` sometimes dropped a conversation's earlier messages.
        # If that may have happened to this item, `imported_item` flags the item as incomplete.
        item = legacy.imported_item(trace.item, self.task, self.run.manifest)
        return replace(trace, item=item)

    def write(self, trace: Trace, derived: Mapping[str, bytes] | None = None) -> None:
        """Store a trace, and delete what any method had stored for the item's earlier trace.

        Args:
            trace: The new trace.
            derived: Files that belong to the trace, by their paths within the cell. They are
                written first, since an item counts as answered once its trace exists.
        """
        # The pattern is <added or studies>/<method>/<settings' hash>/items/<stem>.json.
        for stale in self.path.glob(f"*/*/*/items/{file_stem(trace.item_id)}.json"):
            stale.unlink(missing_ok=True)
        for name, data in (derived or {}).items():
            write_atomically(self.path / name, data)
        write_trace(self.trace_path(trace.item_id), trace)

    def find(self, item_id: str) -> Trace | None:
        """Return an item's trace, or None if it is missing or damaged."""
        try:
            return self.read_checked(self.trace_path(item_id))
        except FileNotFoundError:
            return None
        except DamagedTraceError as error:
            logger.warning("%s It is not reused.", error)
            return None

    def set_aside(self, item_id: str) -> None:
        """Move the item's trace file, if any, to `set-aside/`, to make room for a new one."""
        path = self.trace_path(item_id)
        if not path.exists():
            return
        target = self.path / "set-aside" / f"{path.stem}-{uuid.uuid4().hex[:8]}{path.suffix}"
        target.parent.mkdir(exist_ok=True)
        path.replace(target)
        logger.warning("%s is generated again. Moved to %s.", path, target)

    def read_checked(self, path: Path) -> Trace:
        """Read a trace file, and check that it belongs at this path.

        A file that was renamed, or copied in from another seed, would count an answer twice.

        Raises:
            DamagedTraceError: If the file is damaged or out of place.
        """
        trace = self._read_trace(path)
        if (file_stem(trace.item_id), trace.task, trace.seed) != (path.stem, self.task, self.seed):
            raise DamagedTraceError(
                f"The trace file {path} is out of place: it holds item {trace.item_id} of "
                f"{trace.task}, seed {trace.seed}."
            )
        return trace
