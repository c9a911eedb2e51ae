"""Find out from the run folders where the labels of a partly labelled cell came from.

A *label* is a person's statement that an answer is right or wrong. `analysis/label_bias.py` uses
the origins to test whether the labelled answers are as good as a random sample of the cell.
"""

from collections.abc import Sequence

import numpy as np

from lm_eval_uspace.analysis.cell import StoredAnswer
from lm_eval_uspace.analysis.label_bias import LabelOrigins
from lm_eval_uspace.grading.grader import Grader
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.store.verdicts import LABELS


def find_label_origins(
    answers: Sequence[StoredAnswer], grader: Grader, *, n_missing: int
) -> LabelOrigins:
    """Collect the evidence for testing whether a partly labelled cell is a biased sample.

    An answer inherits the label of an identical answer in another run or seed. Answers that recur
    are mostly right, so inherited labels go mostly to right answers. The evidence for each answer
    is whether its label is inherited, and how many other seeds gave the same answer.
    """
    # The answers can be spread over several run folders, each with its own `Cell` on disk.
    stored_cells = {answer.cell for answer in answers}
    other_seed_cells = {cell: _cells_of_other_seeds(cell) for cell in stored_cells}
    # The cell's last rows are its missing answers, whose entries stay False and 0.
    n_rows = len(answers) + n_missing
    is_inherited = np.zeros(n_rows, bool)
    n_repeats = np.zeros(n_rows, np.intp)
    for row, answer in enumerate(answers):
        trace = answer.trace()
        label = grader.store.find(LABELS, answer.cell, trace)
        if label is not None:
            is_inherited[row] = not label["given_here"]  # "Here" is this run and seed.
        n_repeats[row] = _count_identical_answers(trace, other_seed_cells[answer.cell])
    return LabelOrigins(from_other_run=is_inherited, repeats=n_repeats)


def _cells_of_other_seeds(cell: Cell) -> list[Cell]:
    """Return the cells that hold the same run's answers to the same task under other seeds."""
    run_cells = Cell.all_in(cell.run)
    return [other for other in run_cells if other.task == cell.task and other.seed != cell.seed]


def _count_identical_answers(trace: Trace, cells: Sequence[Cell]) -> int:
    """Return how many of the cells gave the same answer as `trace` to its item."""
    count = 0
    for cell in cells:
        other_trace = cell.find(trace.item_id)
        if other_trace and other_trace.answer.strip() == trace.answer.strip():
            count += 1
    return count
