"""Storing and looking up verdicts: people's labels, and the results of grading rules.

A verdict is filed under a hash of the question and the answer's text, not under a cell. So a label
or a judge's verdict still applies after another budget, an edited question file, a replay or a
merge. Its path is `<run folder>/verdicts/<rule>/<answer_name>-<hash of context>.json`.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.legacy import CellVerdicts, StoredVerdict
from lm_eval_uspace.store.run import FORMAT, MANIFEST, Run
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.files import Json, digest, write_atomically

logger = logging.getLogger(__name__)

LABELS = "labels"
"""The name under which a person's verdicts are stored, beside those of each rule."""


class VerdictStore:
    """An index of the verdicts in some runs, and in all run folders next to them.

    Attributes:
        rules: The rules that have any stored verdict. `LABELS` counts as a rule.
    """

    def __init__(self, runs: Iterable[Run]) -> None:
        self._resolved_paths = {run.path: run.path.resolve() for run in runs}
        folders = _with_sibling_runs(self._resolved_paths.values())
        # Format 2 kept verdicts inside each cell.
        self._legacy = CellVerdicts(folders)
        # The verdicts' files, by rule and `answer_name`.
        self._files: dict[tuple[str, str], set[Path]] = defaultdict(set)
        for folder in folders:
            for path in folder.glob("verdicts/*/*.json"):
                rule = path.parent.name
                answer_hash, _, _ = path.stem.partition("-")
                self._files[rule, answer_hash].add(path)
        self.rules = self._legacy.rules | {rule for rule, _ in self._files}

    def find(self, rule: str, cell: Cell, trace: Trace) -> Json | None:
        """Return the record of a rule's verdict on this answer, or None if there is none.

        Among labels, the latest wins. Among any other rule's verdicts, one from the cell's own
        run wins, and then the latest. A record from another run has that run's name in `folder`.
        """
        if rule not in self.rules:
            return None
        candidates = self._candidates(rule, cell, trace)
        if not candidates:
            return None
        run_folder = self._resolved_paths[cell.run.path]

        def priority(verdict: StoredVerdict) -> tuple[object, ...]:
            is_from_this_run = verdict.run_folder == run_folder
            date = verdict.record.get("date", "")
            if rule == LABELS:
                return date, is_from_this_run
            return is_from_this_run, date

        best = max(candidates, key=priority)
        if best.run_folder == run_folder:
            return best.record
        return {**best.record, "folder": best.run_folder.name}

    def _candidates(self, rule: str, cell: Cell, trace: Trace) -> list[StoredVerdict]:
        """Return all of a rule's readable verdicts that apply to this answer."""
        candidates = []
        for path in sorted(self._files.get((rule, answer_name(cell, trace)), ())):
            is_same_context = path.name == file_name(rule, cell, trace)
            if not is_same_context and rule != LABELS:
                continue
            record = _read_record(path)
            # A label that was given under another instruction applies only if the golds are the
            # same. That instruction may have asked the opposite, but then its golds would differ.
            if record and (is_same_context or _has_same_golds(record, trace)):
                candidates.append(StoredVerdict(run_folder=path.parents[2], record=record))
        cell_folder = self._resolved_paths[cell.run.path] / cell.path.relative_to(cell.run.path)
        return candidates + self._legacy.find(rule, cell_folder, trace)

    def save(self, rule: str, cell: Cell, trace: Trace, record: Json) -> None:
        """Store a verdict in the cell's run. It is dated now, unless `record` has a `date`."""
        run_folder = self._resolved_paths[cell.run.path]
        path = run_folder / "verdicts" / rule / file_name(rule, cell, trace)
        # An older release would miss this verdict. Raising the format stops it opening the folder.
        cell.run.note({"format": FORMAT})
        now = datetime.now(timezone.utc).isoformat()
        stored = {"date": now, **record, "golds": _golds_hash(trace)}
        write_atomically(path, json.dumps(stored).encode())
        self._files[rule, answer_name(cell, trace)].add(path)
        self.rules.add(rule)

    def copy_into(self, cell: Cell, trace: Trace) -> None:
        """Copy other runs' verdicts on this answer into the cell's run, so it can stand alone."""
        for rule in sorted(self.rules):
            record = self.find(rule, cell, trace)
            if record and record.get("folder"):
                del record["folder"]
                # An undated record stays undated, or its copy would win over later verdicts.
                self.save(rule, cell, trace, {"date": "", **record})


def _with_sibling_runs(run_folders: Iterable[Path]) -> list[Path]:
    """Return these run folders and all others that share a parent with one of them, sorted."""
    folders = set(run_folders)
    for root in {folder.parent for folder in folders}:
        folders.update(manifest.parent for manifest in root.glob(f"[!.]*/{MANIFEST}"))
    return sorted(folders)


def answer_name(cell: Cell, trace: Trace) -> str:
    """Return a hash of the question and the answer's text, which begins a verdict's file name."""
    item = trace.item
    # An imported answer may come without its question, and is then known by model, seed and id.
    question = item.text_identity if item.question else [cell.run.model, cell.seed, item.id]
    return digest([question, trace.answer.strip()])[:24]


def file_name(rule: str, cell: Cell, trace: Trace) -> str:
    """Return the name of the file for a rule's verdict on this answer.

    The name ends in a hash of the verdict's context. A label depends on the instruction that the
    model was given, and any other verdict depends on the gold.
    """
    context: object
    if rule != LABELS:
        context = [trace.item.kind, trace.item.golds, cell.items.is_builtin]
    elif cell.items.is_builtin:
        context = cell.task  # A built-in task's name stands for its instruction.
    else:
        context = cell.items.wording
    return f"{answer_name(cell, trace)}-{digest(context)[:12]}.json"


def _golds_hash(trace: Trace) -> str:
    """Return a short hash of the item's golds, or "" if it has none."""
    return digest(trace.item.golds)[:12] if trace.item.golds else ""


def _has_same_golds(record: Json, trace: Trace) -> bool:
    """Return whether the item has golds, and the verdict was stored with the same ones."""
    return bool(trace.item.golds) and record.get("golds") == _golds_hash(trace)


def _read_record(path: Path) -> Json | None:
    """Read a verdict's file. Warn and return None if it is damaged."""
    with suppress(OSError, ValueError):
        record = json.loads(path.read_bytes())
        if isinstance(record, dict) and "correct" in record:
            return record
    logger.warning("%s is damaged and left out. Its command makes it again.", path)
    return None
