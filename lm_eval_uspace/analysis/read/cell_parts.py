"""Merge the answers in the parts of a stored cell, and work out what became of each planned item.

A cell holds the answers of one run to one task under one seed. Its *parts*, such as shards, can lie
in several run folders. Each part is a `Cell` object.

`read_items` reads each answer into a *record*, which is a dict with its verdicts and scores (see
`stored_answers.py`). `find_outcomes` then tells which items count as answered, and which are
missing, damaged or left out because the run is unfinished.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.read import stored_answers
from lm_eval_uspace.analysis.read.stored_answers import Record
from lm_eval_uspace.data.draw import shuffled
from lm_eval_uspace.grading.grader import Grader
from lm_eval_uspace.model.leaks import LeakCounter
from lm_eval_uspace.scores.choices import CHOICES_ARTIFACT_KIND
from lm_eval_uspace.store.cell import Cell, file_stem
from lm_eval_uspace.utils.errors import UspaceError


@dataclass
class StoredItems:
    """What was found on disk for the items of one cell."""

    records: dict[str, Record] = field(default_factory=dict)
    """Each answer's record, by item id."""
    problems: dict[str, str] = field(default_factory=dict)
    """For each request that broke off but left a trace, the reason, by item id."""
    damaged: list[Path] = field(default_factory=list)
    """The trace files that cannot be read."""
    leaks: LeakCounter = field(default_factory=LeakCounter)
    """Counts the answers whose text wrongly contains thinking or special tokens."""

    def add(self, record: Record) -> None:
        """Add a record. Raise an error if another part has a different answer to its item."""
        item_id = record[columns.ID]
        if item_id not in self.records:
            self.records[item_id] = record
            return
        earlier = self.records[item_id]
        if earlier[stored_answers.OUTPUT_IDENTITY] != record[stored_answers.OUTPUT_IDENTITY]:
            earlier_part = earlier[stored_answers.STORED_CELL]
            part = record[stored_answers.STORED_CELL]
            raise UspaceError(
                f"{earlier_part.run.path} and {part.run.path} hold different answers to item "
                f"{item_id} of {part.name}, so they are not parts of one run. Pass only one."
            )


class ItemOutcomes(NamedTuple):
    """What became of a cell's items."""

    answered_ids: list[str]
    """The items whose answers enter the cell."""
    missing_ids: list[str]
    """The items that enter the cell with the status `missing`, because their request broke off."""
    problem_counts: Counter[str]
    """How many requests broke off for each known reason."""
    damaged_files: list[Path]
    """The unreadable trace files of the items that have no answer."""
    n_pending: int
    """How many items are left out because the run is unfinished, not counting damaged ones."""


def read_items(
    parts: Sequence[Cell], grader: Grader, only: Collection[str] | None, *, store_verdicts: bool
) -> StoredItems:
    """Read, grade and score the answers in all parts of a cell.

    Args:
        parts: The cell's parts.
        grader: Gives the verdicts.
        only: The ids of the items to read, or None for all stored items. Give ids only with a
            single part, and only for items whose answers are stored and readable.
        store_verdicts: Whether to save newly computed verdicts in the run folder.
    """
    stored = StoredItems()
    for part in parts:
        ranks_options = part.run.settings.is_option_ranking_run
        if ranks_options:
            lm_eval_metric = str(grader.metric)  # Never None: only built-in tasks rank options.
            for item_id, ranking in part.records(CHOICES_ARTIFACT_KIND).items():
                if only is None or item_id in only:
                    stored.add(stored_answers.record_of_ranking(part, ranking, lm_eval_metric))
            continue
        if only is None:
            traces = part.traces(on_damaged=stored.damaged.append)
        else:
            traces = map(part.read, only)
        for trace in traces:
            if trace.problem:
                stored.problems[trace.item_id] = trace.problem
                continue
            if trace.item_id not in stored.records:  # Count a leak once, even if two parts hold it.
                stored.leaks.see(trace)
            stored.add(stored_answers.record_of_trace(part, trace, grader, keep=store_verdicts))
    return stored


def find_outcomes(
    parts: Sequence[Cell], planned_ids: set[str], stored: StoredItems
) -> ItemOutcomes:
    """Work out which items were answered, and why the other planned items were not."""
    unanswered_ids = planned_ids - stored.records.keys()
    broke_off_without_trace = {item_id for part in parts for item_id in part.failed()}
    broke_off_with_trace = stored.problems.keys()
    broken_off_ids = unanswered_ids & (broke_off_without_trace | broke_off_with_trace)

    damaged_by_stem = {path.stem: path for path in stored.damaged}
    damaged_ids = {item_id for item_id in unanswered_ids if file_stem(item_id) in damaged_by_stem}

    attempted_ids = {*stored.records, *broken_off_ids, *damaged_ids}
    pending_ids = _pending_ids(planned_ids, attempted_ids)
    return ItemOutcomes(
        answered_ids=sorted(stored.records.keys() - pending_ids),
        missing_ids=sorted(broken_off_ids - pending_ids),
        problem_counts=Counter(
            reason for item_id, reason in stored.problems.items() if item_id in broken_off_ids
        ),
        damaged_files=[damaged_by_stem[file_stem(item_id)] for item_id in sorted(damaged_ids)],
        n_pending=len(pending_ids - damaged_ids),
    )


def _pending_ids(planned_ids: set[str], attempted_ids: set[str]) -> set[str]:
    """Return the items that are left out because the run is unfinished.

    They are the first unattempted item in the shuffled order and all later items, even answered
    ones. The items that remain are a random sample. Using every answer would overestimate the
    accuracy, because short answers arrive first and are more often right.
    """
    shuffled_ids = shuffled(planned_ids)
    for position, item_id in enumerate(shuffled_ids):
        if item_id not in attempted_ids:
            return set(shuffled_ids[position:])
    return set()
