"""Make one fair sample of items out of several partly labelled cells.

Votes, `--compare-models` and a cascade need the verdicts of several cells on the same item. Each
cell's labelled answers are a fair sample of that cell (`counting.py`), but the items that count in
all of them are not. A failure of the model, such as a truncated answer, needs no label. So how
often an item counts everywhere depends on which cells failed on it.

The remedy is rejection sampling. An item that needs fewer labels is more likely to have them all,
so it is kept with a smaller chance. Every item then has the same chance to be in the sample.

A gate pools several tasks, of which different shares can be labelled. The same remedy gives each
task the weight that it has among all answers.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from lm_eval_uspace.analysis import columns, counting
from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.analysis.stats.logistic import hash_buckets
from lm_eval_uspace.utils.grouping import group_by

# An item's hash is one of this many numbers, and stands in for a random draw between 0 and 1.
_DRAW_RANGE = 2**20


def on_shared_sample(cells: Sequence[ScoredCell]) -> list[ScoredCell]:
    """Return the cells of one task with the same rows, but counting only a fair sample of items.

    If no cell has answers outside a labelled sample, the cells are returned as they are.
    """
    if not any(cell.unsampled.any() for cell in cells):
        return list(cells)
    items = sorted({item for cell in cells for item in cell.matched_ids})
    place_of = {item: place for place, item in enumerate(items)}
    places = {cell: [place_of[item] for item in cell.matched_ids] for cell in cells}

    needs_label = np.zeros((len(items), len(cells)), bool)
    has_label = np.zeros_like(needs_label)
    for number, cell in enumerate(cells):
        needs_label[places[cell], number] = ~_is_failure(cell)
        has_label[places[cell], number] = cell.scored | cell.undecided
    # An item is *complete* if each of its answers that needs a label has one.
    is_complete = (has_label == needs_label).all(axis=1)
    draws = hash_buckets(items, _DRAW_RANGE, "shared sample") / _DRAW_RANGE

    chances = _chances_of_being_complete(needs_label, has_label)
    chance_with_most_labels = chances[needs_label.sum(axis=1).argmax()]
    # A complete item is kept with the chance `chance_with_most_labels / chances`, which brings
    # every item down to the chance of the item that needs the most labels.
    in_sample = is_complete & (draws * chances < chance_with_most_labels)
    return [_counting_only(cell, in_sample[places[cell]]) for cell in cells]


def counted_in_proportion(cells: Sequence[ScoredCell]) -> dict[ScoredCell, Bools]:
    """Return each cell's rows that count, thinned out at random to the same share in every task.

    If 50% of one task is labelled and 10% of another, a fifth of the first one's rows is kept.
    """
    by_task = group_by(cells, lambda cell: cell.task)
    shares = {task: _sampled_share(task_cells) for task, task_cells in by_task.items()}
    smallest_share = min(shares.values(), default=1.0)
    # `counted` marks the scored, failed and undecided answers.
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
        sampled.update(compress(cell.matched_ids, cell.counted))
        unsampled.update(compress(cell.matched_ids, cell.unsampled))
    return len(sampled) / len(sampled | unsampled) if unsampled else 1.0


def _is_failure(cell: ScoredCell) -> Bools:
    """Return the rows in which the model failed, inside the cell's own sample or outside it."""
    return cell.rows[columns.STATUS].isin(columns.FAILURE_STATUSES).to_numpy()


def _chances_of_being_complete(needs_label: Bools, has_label: Bools) -> Floats:
    """Estimate for each item the chance that all answers which need a label have one.

    Say that an item needs labels in cells 1 and 3. Its chance is the share that has both labels,
    among all items that need those two. Both arguments have the shape [items, cells].
    """
    patterns, pattern_of_item = np.unique(needs_label, axis=0, return_inverse=True)
    chances = []
    for needed_cells in patterns:
        needs_all = needs_label[:, needed_cells].all(axis=1)
        has_all = has_label[:, needed_cells].all(axis=1)
        chances.append(has_all.sum() / needs_all.sum())
    return np.array(chances)[pattern_of_item.ravel()]


def _counting_only(cell: ScoredCell, in_sample: Bools) -> ScoredCell:
    """Return the cell with just these rows counted, its failures among them."""
    # A failure outside the cell's own sample gets back its class `FAILED`. Then every row outside
    # the shared sample becomes `UNSAMPLED`.
    classes = cell.rows[columns.COUNTS_AS].mask(_is_failure(cell), counting.FAILED)
    classes = classes.where(in_sample, counting.UNSAMPLED)
    return cell.with_rows(cell.rows.assign(**{columns.COUNTS_AS: classes}))
