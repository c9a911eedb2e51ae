"""Read run folders: group their cells into those that are parts of one, and read each group.

`run_cell.py` reads a single group.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from lm_eval_uspace.analysis.read.added_scores import (
    find_ambiguous_scores,
)
from lm_eval_uspace.analysis.read.names import with_report_names
from lm_eval_uspace.analysis.read.raw_cell import RawCell
from lm_eval_uspace.analysis.read.rules import RuleChoice
from lm_eval_uspace.analysis.read.run_cell import read_cell
from lm_eval_uspace.grading.rules import JUDGE
from lm_eval_uspace.sources.chat.served_models import refuse_mixed_models
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.formatting import join_with_and
from lm_eval_uspace.utils.grouping import group_by
from lm_eval_uspace.utils.parallel import in_parallel


def read_runs(cells: Sequence[Cell], rules: RuleChoice, notes: list[str]) -> list[RawCell]:
    """Read stored cells, on several cores, under the names that a report gives them."""
    refuse_mixed_models(cells)  # A server can give different models under the same settings.
    # The names under which these cells hold added scores from more than one formula.
    ambiguous = find_ambiguous_scores(cells, notes)

    def read(parts: list[Cell], needs_judge: bool = False) -> RawCell:
        return read_cell(parts, rules.grader(parts), ambiguous=ambiguous, needs_judge=needs_judge)

    all_parts = list(_group_parts(cells))
    jobs = {number: partial(read, parts) for number, parts in enumerate(all_parts)}
    raw_cells = in_parallel("Reading", jobs)
    # All runs of a task must have the same rule. A built-in task's run of which the judge has read
    # nothing falls back to its own metric. If other runs use the judge, it is read again under it.
    judged_tasks = {cell.info.task for cell in raw_cells.values() if cell.info.rule == JUDGE}
    for number, cell in raw_cells.items():
        is_left_out = cell.info.task in judged_tasks and cell.info.rule != JUDGE
        if is_left_out and rules.grader(all_parts[number]).rule == JUDGE:
            raw_cells[number] = read(all_parts[number], needs_judge=True)

    named_cells = with_report_names(list(raw_cells.values()))
    for cell, parts in zip(named_cells, all_parts, strict=True):
        if len(parts) > 1:
            paths = join_with_and(dict.fromkeys(str(part.run.path) for part in parts))
            notes.append(
                f"{cell.info.name} is merged from {paths}. Where an answer is in both, it counts "
                "once."
            )
    return named_cells


def _group_parts(cells: Sequence[Cell]) -> Iterator[list[Cell]]:
    """Yield the stored cells in groups, each of which is merged into one cell of the table.

    The parts in a group, such as shards, share their settings, task, seed and set of items.
    """

    def whole(cell: Cell) -> tuple[str, str, int, str]:
        # `part_of` is a hash that all parts of one set of items share. A whole set has none.
        items = cell.items.part_of or cell.items.content_sha256
        return cell.run.settings.fingerprint, cell.task, cell.seed, items

    by_content = sorted(cells, key=lambda cell: cell.items.content_sha256)
    for parts in group_by(by_content, whole).values():
        # Each part of a few-shot task draws its own examples, and so has its own content.
        draws = group_by(parts, lambda cell: cell.items.content_sha256).values()
        asked_ids: list[str] = []
        for draw in draws:
            asked_ids += {item_id for cell in draw for item_id in cell.planned_ids()}
        are_disjoint = len(asked_ids) == len(set(asked_ids))
        if are_disjoint:
            yield parts
        else:  # Two draws that share an item are two runs of the task.
            yield from draws
