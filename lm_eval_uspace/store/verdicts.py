"""Stored verdicts. Each hangs on a question and an answer's text, wherever that answer lies.

So a person's label, or a judge's verdict, outlasts another budget, an edited file of questions,
a replay and a merge.
"""

import json
import logging
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path

from lm_eval_uspace.files import Json, digest, write_atomically
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.legacy import CellVerdicts
from lm_eval_uspace.store.run import FORMAT, MANIFEST, Run
from lm_eval_uspace.store.trace import Trace

logger = logging.getLogger(__name__)

LABELS = "labels"
"""The name under which a person's verdicts are stored, beside those of each rule."""


class VerdictStore:
    """The verdicts in some run folders, and in all run folders beside them."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self._homes = {run.path: run.path.resolve() for run in runs}
        roots = {home.parent for home in self._homes.values()}
        beside = (path.parent for root in roots for path in root.glob(f"[!.]*/{MANIFEST}"))
        folders = sorted({*self._homes.values(), *beside})
        self._older = CellVerdicts(folders)
        self._holders: dict[tuple[str, str], list[Path]] = {}
        for folder in folders:
            for path in folder.glob("verdicts/*/*.json"):
                self._holders.setdefault((path.parent.name, path.name), []).append(folder)
        self.rules = self._older.rules | {rule for rule, _ in self._holders}
        """The rules of which any verdict is stored."""

    def find(self, rule: str, cell: Cell, trace: Trace) -> Json | None:
        """The latest label on this answer. Of a rule's verdicts, the run's own comes first."""
        if rule not in self.rules:
            return None
        home, name = self._homes[cell.run.path], _file_name(rule, cell, trace)
        holders = self._holders.get((rule, name), [])
        found = [(folder, _read(folder / "verdicts" / rule / name)) for folder in holders]
        found += self._older.find(rule, home / cell.path.relative_to(cell.run.path), trace)
        if not (sound := [(folder, record) for folder, record in found if record]):
            return None

        def rank(one: tuple[Path, Json]) -> tuple[bool, str, bool]:
            return one[0] == home and rule != LABELS, one[1].get("date", ""), one[0] == home

        folder, record = max(sound, key=rank)
        return record if folder == home else {**record, "folder": folder.name}

    def save(self, rule: str, cell: Cell, trace: Trace, record: Json) -> None:
        home, name = self._homes[cell.run.path], _file_name(rule, cell, trace)
        # An older release would not see it, and so must not open the folder.
        cell.run.note({"format": FORMAT})
        record = {"date": datetime.now(timezone.utc).isoformat(), **record}
        write_atomically(home / "verdicts" / rule / name, json.dumps(record).encode())
        holders = self._holders.setdefault((rule, name), [])
        holders += [] if home in holders else [home]
        self.rules.add(rule)

    def copy_into(self, cell: Cell, trace: Trace) -> None:
        """Give the cell's run the other folders' verdicts on this answer, so it can stand alone."""
        for rule in sorted(self.rules):
            record = self.find(rule, cell, trace)
            if record and record.pop("folder", None):
                self.save(rule, cell, trace, {"date": "", **record})


def answer_name(cell: Cell, trace: Trace) -> str:
    """A hash of the question and the answer's text, which is all that a label depends on."""
    item = trace.item
    # An imported answer may come without its question, and then only its place tells which it is.
    question = item.identity if item.question else [cell.run.model, cell.seed, item.id]
    return digest([question, trace.answer.strip()])[:24]


def _file_name(rule: str, cell: Cell, trace: Trace) -> str:
    gold = digest([trace.item.kind, trace.item.golds, cell.items.is_stock])[:12]
    return answer_name(cell, trace) + ("" if rule == LABELS else f"-{gold}") + ".json"


def _read(path: Path) -> Json:
    """Empty for a damaged file."""
    try:
        record = json.loads(path.read_bytes())
        return {**record, "correct": record["correct"]}
    except (OSError, ValueError, KeyError, TypeError):
        logger.warning("%s is damaged and left out. Its command makes it again.", path)
        return {}
