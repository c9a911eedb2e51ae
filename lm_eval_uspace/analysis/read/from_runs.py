"""Read the cells that are stored in run folders.

One cell can be stored in several *parts*, such as shards in different folders. This module groups
the parts that belong together, and `run_cell.py` reads each group as one cell.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from lm_eval_uspace.analysis.read.added_scores import find_ambiguous_scores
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
    """Read stored cells in parallel, and give them the names that the report shows.

    Messages for the user are appended to `notes`.
    """
    # Raise an error if a server switched models between runs whose settings are equal.
    refuse_mixed_models(cells)
    # A score's name is ambiguous if different formulas have stored values under that name.
    ambiguous = find_ambiguous_scores(cells, notes)

    def read(parts: list[Cell], needs_judge: bool = False) -> RawCell:
        return read_cell(parts, rules.grader(parts), ambiguous=ambiguous, needs_judge=needs_judge)

    parts_per_cell = list(_group_parts(cells))
    read_calls = {index: partial(read, parts) for index, parts in enumerate(parts_per_cell)}
    raw_cells = in_parallel("Reading", read_calls)
    # If the judge is requested but has graded none of a cell's answers, `read_cell` falls back to
    # the built-in task's metric. But all cells of a task must be graded by the same rule. So if
    # another cell uses the judge, we read this cell again with `needs_judge`, which turns the
    # fallback off. The answers that need the judge then have no verdict yet.
    judged_tasks = {cell.info.task for cell in raw_cells.values() if cell.info.rule == JUDGE}
    for index, cell in raw_cells.items():
        if cell.info.task in judged_tasks and cell.info.rule != JUDGE:
            parts = parts_per_cell[index]
            requested_rule = rules.grader(parts).rule
            if requested_rule == JUDGE:  # A cell for which another rule was requested keeps it.
                raw_cells[index] = read(parts, needs_judge=True)

    named_cells = with_report_names(list(raw_cells.values()))
    for cell, parts in zip(named_cells, parts_per_cell, strict=True):
        if len(parts) > 1:
            paths = join_with_and(dict.fromkeys(str(part.run.path) for part in parts))
            notes.append(
                f"{cell.info.name} is merged from {paths}. If an answer is in more than one part, "
                "it counts once."
            )
    return named_cells


def _group_parts(cells: Sequence[Cell]) -> Iterator[list[Cell]]:
    """Yield the stored cells in groups, each of which is merged into one cell of the table.

    The parts in a group share their settings, task and seed. Each part has some or all of the items
    of the same *full set*. A part's *content* is its own items with their prompts and golds, hashed
    in `content_sha256`.
    """

    def group_key(cell: Cell) -> tuple[str, str, int, str]:
        # If a cell has only some of a task's items, as with lm-eval's `--samples`, `part_of` is a
        # hash of the full set. Otherwise `part_of` is "", and the cell's items are the full set.
        full_set_hash = cell.items.part_of or cell.items.content_sha256
        return cell.run.settings.fingerprint, cell.task, cell.seed, full_set_hash

    # Sort, so that parts with different content come in a fixed order.
    by_content = sorted(cells, key=lambda cell: cell.items.content_sha256)
    for parts in group_by(by_content, group_key).values():
        # Two subsets of the full set can give the same item different prompts. For example, a
        # few-shot task draws new examples for each subset that it is run on.
        same_content_groups = group_by(parts, lambda cell: cell.items.content_sha256).values()
        if _have_an_item_in_common(same_content_groups):
            # The item may have had a different prompt in each group, so the groups are not merged.
            yield from same_content_groups
        else:
            yield parts


def _have_an_item_in_common(groups: Iterable[list[Cell]]) -> bool:
    """Return whether any item was asked in more than one of these groups of cells."""
    seen_ids: set[str] = set()
    for group in groups:
        ids = {item_id for cell in group for item_id in cell.planned_ids()}
        if ids & seen_ids:
            return True
        seen_ids |= ids
    return False
