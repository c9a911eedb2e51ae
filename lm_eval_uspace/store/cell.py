"""The traces of one task, set of items and seed within a run folder."""

import json
import logging
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json, digest, write_atomically, write_json
from lm_eval_uspace.store.slot import Slot
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.store.trace_file import DamagedTraceError, read_trace, write_trace

logger = logging.getLogger(__name__)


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

    path: Path
    task: str
    seed: int
    items: ItemSet
    grading: str
    """The rule that the latest command asked for. Traces do not depend on it."""
    metadata: Json | None = field(default=None, compare=False)
    """The `--metadata` that chooses these items, where the command at hand has given it."""

    @classmethod
    def open(cls, path: Path) -> "Cell":
        fields = read_json(path / "cell.json")
        return cls(path=path, **{**fields, "items": ItemSet(**fields["items"])})

    def plan(self, item_ids: Iterable[str]) -> None:
        """Note what is about to be generated, so that a report can tell an unfinished run.

        Each process writes a list of its own, and the plan is their union: no lock is needed.
        """
        fields = asdict(self)
        del fields["path"], fields["metadata"]
        write_json(self.path / "cell.json", fields)
        now = datetime.now(timezone.utc).isoformat()
        write_json(self.path / "last-run.json", {"date": now, "metadata": self.metadata})
        ids = sorted(item_ids)
        write_json(self.path / f"planned-{digest(ids)[:12]}.json", ids)

    def planned(self) -> set[str]:
        """The ids that any command has asked for."""
        paths = self.path.glob(f"planned-{'?' * 12}.json")
        return {id_ for path in paths for id_ in read_json(path)}

    def last_run(self) -> Json:
        """The `date` and `metadata` of the latest command. Release 0.1 stored neither."""
        path = self.path / "last-run.json"
        return dict(read_json(path)) if path.is_file() else {}

    def date(self) -> datetime:
        """When a command last asked for it or, where that is not stored, its newest trace's."""
        if stored := self.last_run().get("date"):
            return datetime.fromisoformat(stored)
        files = [*filter(is_ours, self.path.glob("*.safetensors"))] or [self.path / "cell.json"]
        return datetime.fromtimestamp(max(path.stat().st_mtime for path in files), timezone.utc)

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

    def slot(self, shelf: str, item_id: str, key: str, ending: str = ".json") -> Slot:
        """Where the folder `shelf` keeps what it has for an item."""
        return Slot(self.path / shelf / f"{file_stem(item_id)}{ending}", key)

    def has_verdicts(self, rule: str) -> bool:
        return any(map(is_ours, (self.path / "verdicts" / rule).glob("*.json")))

    def records(self, shelf: str) -> dict[str, Json]:
        """All that `shelf` holds as JSON, by item id, whatever its keys."""
        records = {}
        for path in filter(is_ours, sorted((self.path / shelf).glob("*.json"))):
            try:
                record = read_json(path)
                records[record["id"]] = record
            except (UspaceError, KeyError, TypeError):
                logger.warning("%s is damaged and left out. Its command makes it again.", path)
        return records

    def read(self, item_id: str) -> Trace:
        return read_trace(self.trace_path(item_id))

    def write(self, trace: Trace, derived: Mapping[str, bytes] | None = None) -> None:
        """`derived` has files that belong to it, by their paths within the cell.

        They come first: once the trace is there, nothing looks at the item again.
        """
        # Whatever was added for an earlier trace of this item does not describe the new one.
        for stale in self.path.glob(f"added/*/*/items/{file_stem(trace.item_id)}.json"):
            stale.unlink(missing_ok=True)
        for name, data in (derived or {}).items():
            write_atomically(self.path / name, data)
        write_trace(self.trace_path(trace.item_id), trace)

    def recover(self, item: Item, prompt_ids: Sequence[int] | None) -> Trace | None:
        """The sound trace for this very prompt, if there is one.

        One made for another set of items is copied in, so that mending a gold or drawing more
        items generates nothing twice.
        """
        own = self.trace_path(item.id)
        others = sorted(self.path.parents[1].glob(f"*/{self.path.name}/{own.name}"))
        for path in dict.fromkeys([own, *others]):
            trace = self._read_or_set_aside(path)
            if trace and trace.item.kind == item.kind and _has_prompt(trace, item, prompt_ids):
                if trace.item != item or path != own:
                    self.write(trace := replace(trace, item=item))
                return trace
        if own.exists():
            logger.warning("%s is for another prompt. Moved to %s.", own, _set_aside(own))
        return None

    def read_checked(self, path: Path) -> Trace:
        """A file that was renamed, or copied in from another seed, would count an answer twice."""
        trace = read_trace(path)
        if (file_stem(trace.item_id), trace.task, trace.seed) != (path.stem, self.task, self.seed):
            raise DamagedTraceError(
                f"The trace file {path} is out of place: it holds item {trace.item_id} of "
                f"{trace.task}, seed {trace.seed}."
            )
        return trace

    def _read_or_set_aside(self, path: Path) -> Trace | None:
        try:
            return self.read_checked(path)
        except FileNotFoundError:
            return None
        except DamagedTraceError as error:
            logger.warning("%s Moved to %s; it is generated again.", error, _set_aside(path))
            return None


def _has_prompt(trace: Trace, item: Item, prompt_ids: Sequence[int] | None) -> bool:
    """Without ids, as where a server applies the template, the text decides."""
    if prompt_ids is None:
        return trace.item.prompt == item.prompt
    return bool(trace.prompt_ids.tolist() == list(prompt_ids))


def _set_aside(path: Path) -> Path:
    target = path.parent / "set-aside" / f"{path.stem}-{uuid.uuid4().hex[:8]}{path.suffix}"
    target.parent.mkdir(exist_ok=True)
    return path.replace(target)
