"""Draw one unbiased sample of items from several partly labelled cells.

Majority votes over seeds, `--compare-models` and a cascade need the verdicts of several cells on
the same item. Each cell's labelled answers are a random sample of that cell, but the items that
have a verdict in every cell are a biased sample. The reason is that a failed answer, such as a
truncated one, needs no label. An item with many failed answers needs few labels, and so is more
likely to be *complete*, which means that none of its answers lacks a needed label.

`on_shared_sample` removes this bias by rejection sampling: such an item is kept with a smaller
probability. Every item then has about the same probability of being in the sample.

A gate combines several tasks, and one task may have a larger share of labelled answers than
another. `counted_in_proportion` uses rejection sampling to make those shares equal.

In this module, any answer that was graded is called labelled, even if a rule left it undecided.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from lm_eval_uspace.analysis import columns, counting
from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.analysis.stats.logistic import hash_buckets
from lm_eval_uspace.utils.grouping import group_by

# An item's hash is an integer below this number. Dividing by the number gives a repeatable
# pseudo-random draw in [0, 1). The string passed to `hash_buckets` acts as the seed.
_DRAW_RANGE = 2**20


def on_shared_sample(cells: Sequence[ScoredCell]) -> list[ScoredCell]:
    """Restrict the cells of one task to one unbiased sample of items.

    No row is removed. The rows outside the sample get the class `UNSAMPLED`, and so enter no
    result. If no cell has unsampled answers to begin with, the cells are returned unchanged.
    """
    if not any(cell.unsampled.any() for cell in cells):
        return list(cells)
    items = sorted({item for cell in cells for item in cell.matched_ids})
    index_of = {item: index for index, item in enumerate(items)}
    item_indices = {cell: [index_of[item] for item in cell.matched_ids] for cell in cells}

    # Both masks are [items, cells]. They stay False where a cell does not have the item.
    needs_label = np.zeros((len(items), len(cells)), bool)
    has_label = np.zeros_like(needs_label)
    for cell_index, cell in enumerate(cells):
        needs_label[item_indices[cell], cell_index] = ~_is_failure(cell)
        has_label[item_indices[cell], cell_index] = cell.scored | cell.undecided
    # A failed answer never has a label, so the two masks differ only where a label is lacking.
    is_complete = (has_label == needs_label).all(axis=1)
    draws = hash_buckets(items, _DRAW_RANGE, "shared sample") / _DRAW_RANGE

    chances = _chances_of_being_complete(needs_label, has_label)
    # The target is the chance of the item that needs the most labels, which is normally the lowest.
    # The chances are estimates, so `chances.min()` would let one noisy value shrink the sample.
    item_needing_most_labels = needs_label.sum(axis=1).argmax()
    target_chance = chances[item_needing_most_labels]
    # A complete item is kept with probability `target_chance / chances`, or always if that exceeds
    # 1. An item's overall chance of being both complete and kept is then about `target_chance`.
    in_sample = is_complete & (draws * chances < target_chance)
    return [_restricted_to_sample(cell, in_sample[item_indices[cell]]) for cell in cells]


def counted_in_proportion(cells: Sequence[ScoredCell]) -> dict[ScoredCell, Bools]:
    """Return a row mask for each cell, such that every task contributes the same share of items.

    The masks are random subsets of `cell.counted`, which selects the scored, failed and undecided
    answers.

    For example, 50% of task A is labelled and 10% of task B. A fifth of A's counted rows is then
    kept, so that both tasks contribute 10% of their items.
    """
    by_task = group_by(cells, lambda cell: cell.task)
    shares = {task: _sampled_share(task_cells) for task, task_cells in by_task.items()}
    smallest_share = min(shares.values(), default=1.0)
    rows = {cell: cell.counted for cell in cells}
    for cell in cells:
        if shares[cell.task] > smallest_share:
            names = [(cell.task, item) for item in cell.matched_ids]
            draws = hash_buckets(names, _DRAW_RANGE, "task share") / _DRAW_RANGE
            # A row stays with the chance `smallest_share / shares[cell.task]`.
            rows[cell] = cell.counted & (draws * shares[cell.task] < smallest_share)
    return rows


def _sampled_share(cells: Sequence[ScoredCell]) -> float:
    """Return the share of a task's items that lie in the labelled sample of any of its cells."""
    sampled: set[str] = set()
    unsampled: set[str] = set()
    for cell in cells:
        # `compress` yields the ids at which the mask is True.
        sampled.update(compress(cell.matched_ids, cell.counted))
        unsampled.update(compress(cell.matched_ids, cell.unsampled))
    return len(sampled) / len(sampled | unsampled) if unsampled else 1.0


def _is_failure(cell: ScoredCell) -> Bools:
    """Return a mask of all failed answers, whatever their class.

    In a partly labelled cell, `counting.classify` marks some failed answers as `UNSAMPLED`, so that
    failures are not overrepresented in the cell's own sample. `cell.failed` omits those answers.
    """
    return cell.rows[columns.STATUS].isin(columns.FAILURE_STATUSES).to_numpy()


def _chances_of_being_complete(needs_label: Bools, has_label: Bools) -> Floats:
    """Estimate each item's probability of being complete.

    For example, an item needs labels in cells 1 and 3. Take all items that need labels in at least
    those two cells, since any of them could have got both labels. The chance is the share of these
    items that did get both.

    Both arguments have the shape [items, cells], and the result has the shape [items].
    """
    # A pattern is a distinct row of `needs_label`: a mask of the cells in which labels are needed.
    patterns, pattern_of_item = np.unique(needs_label, axis=0, return_inverse=True)
    chances = []
    for needed_cells in patterns:
        needs_all = needs_label[:, needed_cells].all(axis=1)
        has_all = has_label[:, needed_cells].all(axis=1)
        chances.append(has_all.sum() / needs_all.sum())
    # `ravel` is needed because NumPy 2.0.0 returns `pattern_of_item` with the shape [items, 1].
    return np.array(chances)[pattern_of_item.ravel()]


def _restricted_to_sample(cell: ScoredCell, in_sample: Bools) -> ScoredCell:
    """Return a copy of the cell in which the rows outside `in_sample` are `UNSAMPLED`."""
    classes = cell.rows[columns.COUNTS_AS]
    # The shared sample replaces the cell's own, so first reset every failed answer to `FAILED`.
    # `mask` replaces the values where the condition is True.
    classes = classes.mask(_is_failure(cell), counting.FAILED)
    classes = classes.mask(~in_sample, counting.UNSAMPLED)
    return cell.with_rows(cell.rows.assign(**{columns.COUNTS_AS: classes}))
