"""Pair the cells of two models for `--compare-models`, and cut each pair to its shared items.

To *cut* a cell is to keep only the items for which both models have a scored, failed or undecided
answer.

If both models have the same seeds, cells are paired by seed. Otherwise, every seed of one model is
paired with every seed of the other. To save time in that case, a model's seeds are grouped if they
agree on which items are scored, failed or undecided. Cutting the other model's cell gives the same
result for each seed of such a group, so that cut is made only once.
"""

from collections.abc import Hashable
from itertools import compress, product
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis import columns, counting
from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.numbers.scopes import Scope, ScopeLayout
from lm_eval_uspace.analysis.numbers.shared_sample import on_shared_sample
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import remove_tag
from lm_eval_uspace.utils.grouping import group_by

# Two columns that `_cut_to_shared` adds for each item: whether neither model's answer failed, and
# whether either answer is undecided. They are needed because the cut changes some answers' classes.
NEITHER_FAILED = "both_finished"
ANY_UNDECIDED = "any_undecided"


class CellPairs(NamedTuple):
    """Two models' cells with the same items. Each cell in `first` pairs with each in `second`."""

    first: list[ScoredCell]
    second: list[ScoredCell]


def pair_cells_by_task(names: tuple[str, str], layout: ScopeLayout) -> dict[str, list[CellPairs]]:
    """Return the pairs of cells for each task that both models have.

    The models may have been run on different versions of a task's items, whose names differ by a
    tag, as in `task [1a2b3c4d]`. Then only the best-matching pair of versions is compared.
    """
    first_scopes = [scope for scope in layout.tasks if scope.model == names[0]]
    second_scopes = [scope for scope in layout.tasks if scope.model == names[1]]
    first_by_task = group_by(first_scopes, lambda scope: remove_tag(scope.task))
    second_by_task = group_by(second_scopes, lambda scope: remove_tag(scope.task))
    pairs_by_task = {}
    for task, first_versions in first_by_task.items():
        candidates = list(product(first_versions, second_by_task.get(task, ())))
        if candidates:
            first, second = min(candidates, key=_mismatch)
            _check_same_rule(first, second)
            # The tag stays in the name only if both models have the same version.
            name = first.task if first.task == second.task else task
            if pairs := _pair_cells(first.cells, second.cells, name):
                pairs_by_task[name] = pairs
    if not pairs_by_task:
        listed = "; ".join(f"{s.model} has {s.task}" for s in first_scopes + second_scopes)
        raise UspaceError(
            f"{names[0]} and {names[1]} share no item: {listed}. Items are paired by task, and by "
            "their question or else their id, so a table needs a column `id` or `question`. If one "
            "task has two names, add --same-task A=B."
        )
    return pairs_by_task


def _mismatch(scopes: tuple[Scope, Scope]) -> tuple[bool, bool]:
    """Return a sort key for a pair of one task's versions. The lowest key is the best pair.

    The best pair has identical versions. The next best has two versions that the report includes in
    each model's mean over tasks.
    """
    first, second = scopes
    # `why_set_apart` is the reason why a version is left out of that mean, or None.
    is_left_out_of_mean = bool(first.why_set_apart or second.why_set_apart)
    return first.task != second.task, is_left_out_of_mean


def _check_same_rule(first: Scope, second: Scope) -> None:
    """Raise `UspaceError` if two runs of a built-in task are graded by different metrics.

    Our own tasks need no such check. When the report reads its inputs, it grades all runs of such a
    task by one common rule.
    """
    cells = first.cells + second.cells
    # Only a built-in task's rule has a comma. Its form is "metric,filter", as in "acc,none".
    metrics = {cell.info.rule for cell in cells if "," in cell.info.rule}
    if len(metrics) > 1:
        raise UspaceError(
            f"{first.name} and {second.name} are graded by different metrics, "
            f"{' and '.join(sorted(metrics))}, so they cannot be compared. Name one that both have "
            "with --grading, or run both with the same version of the task."
        )


def _pair_cells(first: list[ScoredCell], second: list[ScoredCell], task: str) -> list[CellPairs]:
    """Pair cells by seed if both models have the same seeds, or else in all combinations."""
    has_same_seeds = {cell.seed for cell in first} == {cell.seed for cell in second}
    # A score table's cell cannot be matched if it has neither ids nor question texts.
    first = [cell for cell in first if cell.can_be_matched]
    second = [cell for cell in second if cell.can_be_matched]
    if has_same_seeds:
        second_by_seed = group_by(second, lambda cell: cell.seed)
        groups = [
            ([cell], second_by_seed[cell.seed])
            for cell in first
            if cell.seed in second_by_seed  # Its partner may have been dropped just above.
        ]
    else:
        first_groups = group_by(first, _answer_pattern).values()
        second_groups = group_by(second, _answer_pattern).values()
        groups = list(product(first_groups, second_groups))

    # Equal cuts of a fully labelled cell share one object, so that they are resampled only once.
    known_cuts: dict[tuple[ScoredCell, bytes], ScoredCell] = {}

    def cut(cell: ScoredCell, other: ScoredCell) -> ScoredCell:
        """Cut `cell` to the items that it shares with `other`."""
        is_partly_labelled = cell.unsampled.any() or other.unsampled.any()
        if is_partly_labelled:
            return _cut_to_shared_sample(cell, other, task)

        cut_cell = _cut_to_shared(cell, other, task)
        key = (cell, _cut_key(cut_cell))
        if key not in known_cuts:
            known_cuts[key] = cut_cell
        return known_cuts[key]

    all_pairs = []
    for first_group, second_group in groups:
        # All cells of a group lead to the same cut, so the group's first cell represents it.
        pairs = CellPairs(
            first=[cut(cell, second_group[0]) for cell in first_group],
            second=[cut(cell, first_group[0]) for cell in second_group],
        )
        has_shared_items = bool(pairs.first[0].ids)  # All the cut cells have the same items.
        if has_shared_items:
            all_pairs.append(pairs)
    return all_pairs


def _cut_key(cut_cell: ScoredCell) -> bytes:
    """Return a key that is equal for two cuts of one cell if they have the same content."""
    kept_rows = cut_cell.rows.index.to_numpy()
    flags = cut_cell.rows[[NEITHER_FAILED, ANY_UNDECIDED]].to_numpy()  # [rows, 2]
    missing_scores = np.isnan(list(cut_cell.scores.values()))  # [scores, rows]
    return kept_rows.tobytes() + flags.tobytes() + missing_scores.tobytes()


def _answer_pattern(cell: ScoredCell) -> Hashable:
    """Return a key that describes a cell's items, their classes, and which scores are missing.

    All cells with the same key lead to the same cut of the other model's cell.
    """
    class_masks = [cell.scored, cell.failed, cell.undecided, cell.unsampled]
    # `cell.failed` omits the failures outside the labelled sample, which a cut can bring back in.
    has_failure_status = cell.rows[columns.STATUS].isin(columns.FAILURE_STATUSES).to_numpy()
    missing_score_masks = [np.isnan(values) for values in cell.scores.values()]
    masks = [*class_masks, has_failure_status, *missing_score_masks]
    questions = cell.questions or ()  # `cell.questions` is None if the input has no questions.
    items = (tuple(cell.matched_ids), tuple(questions))
    score_names = tuple(cell.scores)
    return items, score_names, np.array(masks).tobytes()


def _cut_to_shared_sample(cell: ScoredCell, other: ScoredCell, task: str) -> ScoredCell:
    """Cut `cell` to an unbiased sample of the shared items, if either cell is partly labelled.

    `_cut_to_shared` alone would keep too many failed answers, because a finished answer counts only
    if it was labelled, while a failed one needs no label.
    """
    # The sample is drawn by hashing the ids, so swapping the two cells gives the same items.
    sampled_cell, sampled_other = on_shared_sample([cell, other])
    return _cut_to_shared(sampled_cell, sampled_other, task)


def _cut_to_shared(cell: ScoredCell, other: ScoredCell, task: str) -> ScoredCell:
    """Return a cell with just the items that count in both cells.

    An item counts (`cell.counted`) if its answer is scored, failed or undecided. Both models must
    be measured on the same items, so an answer stays scored only if the other cell's answer is
    scored too. Likewise, a score becomes NaN if the other cell's answer lacks that score.
    """
    other_row_of = {other.matched_ids[row]: row for row in np.flatnonzero(other.counted)}
    is_shared = cell.counted & np.array([item in other_row_of for item in cell.matched_ids])
    # `cell.x[is_shared]` and `other.x[other_rows]` list the shared items in the same order.
    other_rows = [other_row_of[item] for item in compress(cell.matched_ids, is_shared)]
    rows = cell.rows[is_shared]
    only_scored_here = cell.scored[is_shared] & ~other.scored[other_rows]
    # An answer that is scored only here must stay out of the metrics on scored answers. Giving it
    # the class "failed" does that. It keeps its verdict, so a right answer is never counted wrong.
    classes = rows[columns.COUNTS_AS].mask(only_scored_here, counting.FAILED)
    changes = {
        columns.COUNTS_AS: classes,
        NEITHER_FAILED: ~cell.failed[is_shared] & ~other.failed[other_rows],
        ANY_UNDECIDED: cell.undecided[is_shared] | other.undecided[other_rows],
    }
    for name, values in cell.scores.items():
        other_lacks = np.isnan(other.column(name)[other_rows])
        changes[columns.score_column(name)] = np.where(other_lacks, np.nan, values[is_shared])
    return cell.with_rows(rows.assign(**changes), task=task)
