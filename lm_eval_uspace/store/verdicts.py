"""Stored verdicts. Each hangs on a question and an answer's text, wherever that answer lies.

So a person's label, or a judge's verdict, outlasts another budget, an edited file of questions,
a replay and a merge.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path

from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.legacy import CellVerdicts
from lm_eval_uspace.store.run import FORMAT, MANIFEST, Run
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.files import Json, digest, write_atomically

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
        self._files: dict[tuple[str, str], set[Path]] = defaultdict(set)
        """By rule and `answer_name`."""
        for path in (path for folder in folders for path in folder.glob("verdicts/*/*.json")):
            self._files[path.parent.name, path.stem.partition("-")[0]].add(path)
        self.rules = self._older.rules | {rule for rule, _ in self._files}
        """The rules of which any verdict is stored."""

    def find(self, rule: str, cell: Cell, trace: Trace) -> Json | None:
        """The latest label on this answer. Of a rule's verdicts, the run's own comes first."""
        if rule not in self.rules:
            return None
        home, found = self._homes[cell.run.path], []
        for path in sorted(self._files.get((rule, answer_name(cell, trace)), ())):
            if path.name == file_name(rule, cell, trace):
                found.append((path.parents[2], _read(path)))
            # Another instruction can ask the opposite of the same text, but then has other golds.
            elif rule == LABELS and (record := _read(path)).get("golds") == _golds(trace) != "":
                found.append((path.parents[2], record))
        found += self._older.find(rule, home / cell.path.relative_to(cell.run.path), trace)
        if not (sound := [(folder, record) for folder, record in found if record]):
            return None

        def rank(one: tuple[Path, Json]) -> tuple[bool, str, bool]:
            return one[0] == home and rule != LABELS, one[1].get("date", ""), one[0] == home

        folder, record = max(sound, key=rank)
        return record if folder == home else {**record, "folder": folder.name}

    def save(self, rule: str, cell: Cell, trace: Trace, record: Json) -> None:
        path = self._homes[cell.run.path] / "verdicts" / rule / file_name(rule, cell, trace)
        # An older release would not see it, and so must not open the folder.
        cell.run.note({"format": FORMAT})
        record = {"date": datetime.now(timezone.utc).isoformat(), **record}
        write_atomically(path, json.dumps({**record, "golds": _golds(trace)}).encode())
        self._files[rule, answer_name(cell, trace)].add(path)
        self.rules.add(rule)

    def copy_into(self, cell: Cell, trace: Trace) -> None:
        """Give the cell's run the other folders' verdicts on this answer, so it can stand alone."""
        for rule in sorted(self.rules):
            record = self.find(rule, cell, trace)
            if record and record.pop("folder", None):
                self.save(rule, cell, trace, {"date": "", **record})


def answer_name(cell: Cell, trace: Trace) -> str:
    """A hash of the question and the answer's text."""
    item = trace.item
    # An imported answer may come without its question, and then only its place tells which it is.
    question = item.identity if item.question else [cell.run.model, cell.seed, item.id]
    return digest([question, trace.answer.strip()])[:24]


def file_name(rule: str, cell: Cell, trace: Trace) -> str:
    """A rule's verdict also rests on the gold, and a label on the instruction."""
    gold = [trace.item.kind, trace.item.golds, cell.items.is_builtin]
    instruction = cell.task if cell.items.is_builtin else cell.items.wording
    return f"{answer_name(cell, trace)}-{digest(instruction if rule == LABELS else gold)[:12]}.json"


def _golds(trace: Trace) -> str:
    return digest(trace.item.golds)[:12] if trace.item.golds else ""


def _read(path: Path) -> Json:
    """Empty for a damaged file."""
    try:
        record = json.loads(path.read_bytes())
        return {**record, "correct": record["correct"]}
    except (OSError, ValueError, KeyError, TypeError):
        logger.warning("%s is damaged and left out. Its command makes it again.", path)
        return {}
