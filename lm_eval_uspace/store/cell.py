"""The traces of one task, set of items and seed within a run folder."""

import json
import logging
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_eval_uspace.data.item import OWN_FILE, ItemSet
from lm_eval_uspace.data.logs import TaskVerdicts
from lm_eval_uspace.store import legacy
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.store.trace_file import DamagedTraceError, read_trace, write_trace
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest, write_atomically, write_json

if TYPE_CHECKING:
    from lm_eval_uspace.store.run import Run

logger = logging.getLogger(__name__)

TASK_VERDICTS = "verdicts/task"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UspaceError(
            f"Cannot read {path} ({error}). Restore it from a copy, or delete it and run the "
            "command that made it again: finished traces are kept."
        ) from error


def file_stem(item_id: str) -> str:
    """Ids come from users' files, so they never become a path as they are."""
    return digest(item_id)[:24]


def is_ours(path: Path) -> bool:
    """Whether it is named as `file_stem` names files, unlike `x (copy)` or macOS's `._x`."""
    return bool(re.fullmatch("[0-9a-f]{24}", path.stem))


@dataclass(frozen=True)
class Cell:
    """The folder `traces/<task>/<items' content hash>/seed-<seed>` of a run."""

    run: "Run" = field(compare=False, repr=False)
    path: Path
    task: str
    seed: int
    items: ItemSet
    grading: str
    """The rule that judges an answer without a label. Traces do not depend on it."""
    metadata: Json | None = field(default=None, compare=False)
    """The `--metadata` that chooses these items, where the command at hand has given it."""

    @classmethod
    def open(cls, run: "Run", path: Path) -> "Cell":
        fields = legacy.cell_fields(read_json(path / "cell.json"))
        return cls(run, path, **{**fields, "items": ItemSet(**fields["items"])})

    @property
    def name(self) -> str:
        return f"{self.task}, seed {self.seed}"

    def stored(self) -> "Cell | None":
        """The cell as its folder describes it, once a command has begun it."""
        try:
            return Cell.open(self.run, self.path)
        except UspaceError:  # `plan` writes the description again.
            return None

    def plan(self, item_ids: Iterable[str]) -> None:
        """Note what is about to be generated, so that a report can tell an unfinished run.

        Each process writes a list of its own, and the plan is their union: no lock is needed.
        A command that changes nothing writes nothing.
        """
        if self.stored() != self:
            fields = {"task": self.task, "seed": self.seed, "grading": self.grading}
            write_json(self.path / "cell.json", {**fields, "items": asdict(self.items)})
        ids = sorted(item_ids)
        is_new = not set(ids) <= self.planned()
        if is_new:
            write_json(self.path / f"planned-{digest(ids)[:12]}.json", ids)
        # Of several versions of a file, the report takes the one that was run last.
        others = (cell for cell in self.run.cells() if cell.task == self.task)
        if is_new or max(others, key=Cell.date).items != self.items:
            now = datetime.now(timezone.utc).isoformat()
            write_json(self.path / "last-run.json", {"date": now, "metadata": self.metadata})

    def planned(self) -> set[str]:
        """The ids that any command has asked for."""
        paths = self.path.glob(f"planned-{'?' * 12}.json")
        return {id_ for path in paths for id_ in read_json(path)}

    def note_failure(self, item_id: str) -> None:
        """Note that the item was asked for in vain. It is `missing` until it has a trace."""
        self.artifact("failed", item_id, "").write({"id": item_id})

    def failed(self) -> set[str]:
        return set(self.records("failed"))

    def last_run(self) -> Json:
        """The `date` and `metadata` of the latest command that added to it."""
        path = self.path / "last-run.json"
        return dict(read_json(path)) if path.is_file() else legacy.last_run(self.path, self.items)

    def date(self) -> datetime:
        return datetime.fromisoformat(self.last_run()["date"])

    def file(self) -> Path:
        """The user's file that its questions came from, or an empty path."""
        is_own = self.items.source.startswith(OWN_FILE)
        return Path((self.last_run()["metadata"] or {}).get("file", "") if is_own else "")

    def traces(self, on_damaged: Callable[[Path], None] | None = None) -> Iterator[Trace]:
        """Read the finished traces one by one. A damaged file is named and passed over."""
        for path in filter(is_ours, sorted(self.path.glob("*.safetensors"))):
            try:
                yield self.read_checked(path)
            except DamagedTraceError as error:
                logger.warning("%s It is left out: run the same lm_eval command again.", error)
                if on_damaged:
                    on_damaged(path)

    def strays(self) -> list[Path]:
        """Copies and other files that look like traces or added scores, and are never read."""
        files = [*self.path.glob("*.safetensors"), *self.path.glob("added/*/*/items/*.json")]
        folders = [
            path
            for path in self.path.glob("added/*/current.json")
            if not path.parent.name.isidentifier()
        ]
        return [path for path in files if not is_ours(path)] + [path.parent for path in folders]

    def trace_path(self, item_id: str) -> Path:
        return self.path / f"{file_stem(item_id)}.safetensors"

    def artifact(
        self, artifact_kind: str, item_id: str, key: str, ending: str = ".json"
    ) -> Artifact:
        """Where the folder `artifact_kind` keeps what it has for an item."""
        return Artifact(self.path / artifact_kind / f"{file_stem(item_id)}{ending}", key)

    def task_verdicts(self, item_id: str, response: object) -> TaskVerdicts:
        """What a stock task made of this very response. Empty if it has not judged it."""
        record = self._task_slot(item_id, response).read()
        return dict(record["verdicts"]) if record else {}

    def task_prediction(self, item_id: str, response: object, metric: str) -> str:
        """What the filter of a stock task's `metric,filter` made of this response, or nothing."""
        record = self._task_slot(item_id, response).read() or {}
        return str(record.get("predictions", {}).get(metric.partition(",")[2], ""))

    def save_task_verdicts(
        self,
        item_id: str,
        response: object,
        verdicts: TaskVerdicts,
        predictions: Json | None = None,
    ) -> None:
        """`predictions` are by the filter's name."""
        artifact = self._task_slot(item_id, response)
        record: Json = {"id": item_id, "verdicts": verdicts}
        record |= {"predictions": predictions} if predictions else {}
        if json.dumps(artifact.read()) != json.dumps(record | {"key": artifact.key}):
            artifact.write(record)

    def _task_slot(self, item_id: str, response: object) -> Artifact:
        """These lie in the cell, as they rest on the task's documents, filters and metrics."""
        return self.artifact(TASK_VERDICTS, item_id, digest([self.items.content_sha256, response]))

    def records(self, artifact_kind: str) -> dict[str, Json]:
        """All that `artifact_kind` holds as JSON, by item id, whatever its keys."""
        records = {}
        for path in filter(is_ours, sorted((self.path / artifact_kind).glob("*.json"))):
            try:
                record = read_json(path)
                records[record["id"]] = record
            except (UspaceError, KeyError, TypeError):
                logger.warning("%s is damaged and left out. Its command makes it again.", path)
        return records

    def read(self, item_id: str) -> Trace:
        return read_trace(self.trace_path(item_id), self.run.origin)

    def write(self, trace: Trace, derived: Mapping[str, bytes] | None = None) -> None:
        """`derived` has files that belong to it, by their paths within the cell.

        They come first: once the trace is there, nothing looks at the item again.
        """
        # Whatever was added for an earlier trace of this item does not describe the new one.
        for stale in self.path.glob(f"*/*/*/items/{file_stem(trace.item_id)}.json"):
            stale.unlink(missing_ok=True)
        for name, data in (derived or {}).items():
            write_atomically(self.path / name, data)
        write_trace(self.trace_path(trace.item_id), trace)

    def find(self, item_id: str) -> Trace | None:
        """The item's trace, unless it is missing or damaged."""
        try:
            return self.read_checked(self.trace_path(item_id))
        except FileNotFoundError:
            return None
        except DamagedTraceError as error:
            logger.warning("%s It is not reused.", error)
            return None

    def set_aside(self, item_id: str) -> None:
        """Move away the item's trace file, if it has one, so that a new one overwrites nothing."""
        if (path := self.trace_path(item_id)).exists():
            target = self.path / "set-aside" / f"{path.stem}-{uuid.uuid4().hex[:8]}{path.suffix}"
            target.parent.mkdir(exist_ok=True)
            logger.warning("%s is generated again. Moved to %s.", path, path.replace(target))

    def read_checked(self, path: Path) -> Trace:
        """A file that was renamed, or copied in from another seed, would count an answer twice."""
        trace = read_trace(path, self.run.origin)
        if (file_stem(trace.item_id), trace.task, trace.seed) != (path.stem, self.task, self.seed):
            raise DamagedTraceError(
                f"The trace file {path} is out of place: it holds item {trace.item_id} of "
                f"{trace.task}, seed {trace.seed}."
            )
        return trace
