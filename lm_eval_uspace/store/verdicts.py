"""Storing and looking up verdicts: the results of grading rules, and people's labels.

A rule's verdict is a JSON *record* in the file
`<run folder>/verdicts/<rule>/<hash of question and answer>-<hash of gold>.json`. The file's name
does not depend on the cell. So a judge's verdict is reused wherever the same question gets the same
answer, for example in a run with another budget, or after other questions of the task were edited.

An answer can be labelled several times. `labels.py` stores that history, and this module only looks
up the label that counts. To get it, pass the constant `LABELS` in place of a rule's name.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.label import Place
from lm_eval_uspace.store.labels import LABELS, LabelStore
from lm_eval_uspace.store.legacy import CellVerdicts, StoredVerdict
from lm_eval_uspace.store.run_folder import FORMAT, MANIFEST, RunFolder
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.files import Json, digest, write_atomically

__all__ = ["LABELS", "VerdictStore"]

logger = logging.getLogger(__name__)


class VerdictStore:
    """An index of the verdicts in some runs and in their sibling runs.

    Attributes:
        folders: The resolved paths of all those run folders.
        labels: The labels in them.
    """

    def __init__(self, runs: Iterable[RunFolder]) -> None:
        # A run can be opened by a relative path or a symlink, so only resolved paths are compared.
        self._resolved_by_opened_path = {run.path: run.path.resolve() for run in runs}
        self.folders = _with_sibling_runs(self._resolved_by_opened_path.values())
        self.labels = LabelStore(self.folders, self._resolved_by_opened_path)
        # Run folders in the older format 2 kept a judge's verdicts inside each cell's folder.
        self._legacy = CellVerdicts(self.folders)
        # The verdicts' files, by rule and file name. Several runs can have a file of the same name.
        self._files: dict[tuple[str, str], set[Path]] = defaultdict(set)
        for folder in self.folders:
            for path in folder.glob("verdicts/*/*.json"):
                rule = path.parent.name
                # The older format 3 kept labels here too. `LabelStore` reads those files.
                if rule != LABELS:
                    self._files[rule, path.name].add(path)
        self._grading_rules = self._legacy.rules | {rule for rule, _ in self._files}

    @property
    def rules(self) -> set[str]:
        """The rules that have any stored verdict. `LABELS` counts as a rule."""
        return self._grading_rules if self.labels.is_empty else self._grading_rules | {LABELS}

    def find(self, rule: str, cell: Cell, trace: Trace) -> Json | None:
        """Return the record of a rule's verdict on this answer, or None if there is none.

        The latest record in the cell's own run is used, or else the latest in any other run. A
        record from another run gets the key `folder`, with the name of that run's folder. If `rule`
        is `LABELS`, the record is the answer's label.
        """
        if rule == LABELS:
            return self._find_label(cell, trace)
        if rule not in self._grading_rules:  # A shortcut, which avoids hashing the answer.
            return None
        candidates = self._candidates(rule, cell, trace)
        if not candidates:
            return None
        run_folder = self._resolved_by_opened_path[cell.run.path]

        def priority(verdict: StoredVerdict) -> tuple[bool, str]:
            is_from_own_run = verdict.run_folder == run_folder
            iso_date = verdict.record.get("date", "")  # An undated record sorts as the oldest.
            return is_from_own_run, iso_date

        best = max(candidates, key=priority)
        if best.run_folder == run_folder:
            return best.record
        return {**best.record, "folder": best.run_folder.name}

    def _find_label(self, cell: Cell, trace: Trace) -> Json | None:
        """Return the record of the answer's label, or None if it has none or it was withdrawn.

        The record's `given_here` is True if any of the answer's labels, even an overruled one, was
        given in this run and seed. It is False if all of them were given to an identical answer in
        another run or seed.
        """
        history = self.labels.history(cell, trace)
        # `history` is sorted by precedence, so its last label overrules the others. That label's
        # `correct` is None if it is a withdrawal.
        if not history or history[-1].correct is None:
            return None
        label = history[-1]
        labelled_runs_and_seeds: set[tuple[str, int]] = set()
        for entry in history:
            # `given_for` has a `Place` for each answer that the person saw when labelling.
            # `place.run` is the fingerprint of that answer's run.
            labelled_runs_and_seeds.update((place.run, place.seed) for place in entry.given_for)
        record: Json = {
            "prediction": label.prediction,
            "correct": label.correct,
            "reason": label.source,  # For example, "line 7 of answers.csv".
            "by": label.file_name,
            "given_here": (cell.run.fingerprint, cell.seed) in labelled_runs_and_seeds,
        }
        other_folder = self.labels.other_folder_name(label, cell)
        if other_folder:  # It is None if the cell's own run folder holds the label.
            record["folder"] = other_folder
        return record

    def _candidates(self, rule: str, cell: Cell, trace: Trace) -> list[StoredVerdict]:
        """Return all of a rule's readable verdicts that apply to this answer."""
        candidates = []
        for path in sorted(self._files.get((rule, _file_name(cell, trace)), ())):
            record = _read_record(path)
            if record:
                # The path is <run folder>/verdicts/<rule>/<file>.
                candidates.append(StoredVerdict(run_folder=path.parents[2], record=record))
        run_folder = self._resolved_by_opened_path[cell.run.path]
        resolved_cell_path = run_folder / cell.path.relative_to(cell.run.path)
        return candidates + self._legacy.find(rule, resolved_cell_path, trace)

    def save(self, rule: str, cell: Cell, trace: Trace, record: Json) -> None:
        """Store a rule's verdict in the cell's run. It is dated now, unless it has a `date`."""
        run_folder = self._resolved_by_opened_path[cell.run.path]
        path = run_folder / "verdicts" / rule / _file_name(cell, trace)
        # Write the current format number into the manifest. An older release, which would overlook
        # this verdict, then refuses to open the folder.
        cell.run.note({"format": FORMAT})
        now = datetime.now(timezone.utc).isoformat()
        write_atomically(path, json.dumps({"date": now, **record}).encode())
        self._files[rule, path.name].add(path)
        self._grading_rules.add(rule)

    def add_rating(
        self, cell: Cell, trace: Trace, correct: bool, file_name: str, line: int | None
    ) -> None:
        """Store a rating from a service's log, such as a thumbs-up, as the label of an answer.

        No new label is made if the answer's latest rating says the same, so a log can be imported
        again. A label from `uspace grade` overrules any rating. `file_name` and `line` say where in
        the log the rating was found. `line` is None if the rating has no line number.
        """
        # A `Place` identifies this one trace. An identical answer elsewhere has another `Place`.
        place = Place.from_trace(cell, trace)
        history = self.labels.history(cell, trace)
        ratings = [label for label in history if label.is_rating and place in label.given_for]
        if ratings and ratings[-1].correct == correct:
            # The stored rating may have been read from a sibling folder that is a copy of this run.
            # Make sure that this run's own folder has it too.
            self.labels.copy_into(cell, trace)
            return
        self.labels.add([(cell, trace)], correct, file_name=file_name, line=line, is_rating=True)

    def copy_into(self, cell: Cell, trace: Trace) -> None:
        """Copy this answer's verdicts into the cell's run, so that it needs no sibling run."""
        self.labels.copy_into(cell, trace)
        for rule in sorted(self._grading_rules):
            record = self.find(rule, cell, trace)
            if record and record.get("folder"):  # Only a record from another run has this key.
                del record["folder"]
                # A record without a date gets an empty one. Otherwise `save` would date it now, and
                # the sibling runs would prefer this copy to verdicts that are really newer.
                self.save(rule, cell, trace, {"date": "", **record})


def _with_sibling_runs(run_folders: Iterable[Path]) -> list[Path]:
    """Return these run folders and all others that share a parent with one of them, sorted."""
    folders = set(run_folders)
    for root in {folder.parent for folder in folders}:
        # `[!.]*` skips hidden folders, such as a run folder that is still being created.
        folders.update(manifest.parent for manifest in root.glob(f"[!.]*/{MANIFEST}"))
    return sorted(folders)


def _file_name(cell: Cell, trace: Trace) -> str:
    """Return the name of a verdict's file, which is made of hashes of a grading rule's inputs.

    The first hash covers the question with its passage and messages, and the answer's text. The
    second covers the golds, the item's kind, and whether the task is built in. No rule reads the
    run's system instruction or wording, so runs that differ in those share verdicts.
    """
    item = trace.item
    # `identity` is a hash of the question with its options, passage and messages. An imported
    # answer may come without its question, and is then known by model, seed and id.
    question = item.identity if item.question else [cell.run.model, cell.seed, item.id]
    # The hashes are cut short for a readable file name. Stored verdicts depend on these lengths.
    answer_hash = digest([question, trace.answer.strip()])[:24]
    gold_hash = digest([item.kind, item.golds, cell.items.is_builtin])[:12]
    return f"{answer_hash}-{gold_hash}.json"


def _read_record(path: Path) -> Json | None:
    """Read a verdict's file. Warn and return None if it is damaged."""
    with suppress(OSError, ValueError):
        record = json.loads(path.read_bytes())
        if isinstance(record, dict) and "correct" in record:
            return record
    logger.warning(
        "%s is damaged and left out. To recreate this verdict, run `uspace grade FOLDER` again "
        "with the same options.",
        path,
    )
    return None
