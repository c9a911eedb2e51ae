"""Find the answers of a stored cell that a supervised baseline may be trained on.

They are the answers that a report counts as scored, so `counting.py` decides this too. `scores/`
cannot import this package, so `uspace score` passes `training_sample` to its `ScoringContext`.
"""

from collections.abc import Callable
from dataclasses import replace

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.counting import SCORED, UNLABELLED, alpha_per_cell
from lm_eval_uspace.analysis.read.build import classify_cell
from lm_eval_uspace.analysis.read.run_cell import read_cell
from lm_eval_uspace.grading.grader import Grader
from lm_eval_uspace.scores.baselines.context import TrainingSample
from lm_eval_uspace.scores.baselines.method import baselines
from lm_eval_uspace.store.cell import Cell


def training_sample(cell: Cell, grader_of: Callable[[Cell], Grader]) -> TrainingSample:
    """Return the answers that may be trained on, which are none if the labels are biased.

    Args:
        cell: The cell to train on.
        grader_of: Gives the grader of any cell in the same run.
    """
    raw_cell = read_cell([cell], grader_of(cell))

    # The test for bias shares its significance level among the partly labelled cells, as in a
    # report on this run. A fully graded cell is not tested, so the others need not be read.
    rows_by_cell = [raw_cell.rows]
    if raw_cell.rows[columns.WHY_UNGRADED].isin(UNLABELLED).any():
        for other in Cell.all_in(cell.run):
            if other != cell:
                rows_by_cell.append(read_cell([other], grader_of(other)).rows)

    # Scores that were trained on these labels are left out of the test. Otherwise the values that
    # one command stores could change what the next one decides.
    info = replace(raw_cell.info, fitted=raw_cell.info.fitted | _supervised_scores())
    origins = raw_cell.run_facts.label_origins if raw_cell.run_facts else None
    info, rows = classify_cell(info, raw_cell.rows, origins, alpha_per_cell(rows_by_cell))

    if info.shortfall.label_bias:
        return TrainingSample(item_ids=frozenset(), label_bias=info.shortfall.label_bias)
    scored_rows = rows[rows[columns.COUNTS_AS] == SCORED]
    return TrainingSample(item_ids=frozenset(scored_rows[columns.ID]))


def _supervised_scores() -> set[str]:
    names: set[str] = set()
    for method in baselines().values():
        if method.is_supervised:
            names.update(score.name for score in method.scores)
    return names
