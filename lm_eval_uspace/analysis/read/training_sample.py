"""Find the answers of a stored cell that a supervised baseline may be trained on.

These are the answers that a report would count as scored, so this module uses the report's code to
classify them. The baselines in `scores/` may not import `analysis/`, so `uspace score` passes them
the function `training_sample` through the `ScoringContext`.

If only some answers have labels, a *bias test* checks that those answers are a random sample.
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
    """Return the ids of the answers that may be trained on, or no ids if the labels are biased.

    Args:
        cell: The cell to train on.
        grader_of: Gives the grader of any cell in the same run.
    """
    raw_cell = read_cell([cell], grader_of(cell))

    # As in a report, the bias test's significance level is divided by the number of partly labelled
    # cells in the run. A fully graded cell is not tested, so then no other cell needs to be read.
    rows_by_cell = [raw_cell.rows]
    has_unlabelled_answers = raw_cell.rows[columns.WHY_UNGRADED].isin(UNLABELLED).any()
    if has_unlabelled_answers:
        for other in Cell.all_in(cell.run):
            if other != cell:
                rows_by_cell.append(read_cell([other], grader_of(other)).rows)

    # The bias test looks at the answers' scores, except those listed in `fitted`. The supervised
    # baselines' scores are added to that list, since they were trained on these labels. Otherwise,
    # storing such a score could change the test's result the next time that the command runs.
    info = replace(raw_cell.info, fitted=raw_cell.info.fitted | _supervised_scores())
    # `label_origins` says which labels came from other runs or seeds, in a partly labelled cell.
    origins = raw_cell.run_facts.label_origins if raw_cell.run_facts else None
    info, rows = classify_cell(info, raw_cell.rows, origins, alpha_per_cell(rows_by_cell))

    why_biased = info.shortfall.label_bias  # Empty if the labels are not biased.
    if why_biased:
        return TrainingSample(item_ids=frozenset(), label_bias=why_biased)
    scored_rows = rows[rows[columns.COUNTS_AS] == SCORED]
    return TrainingSample(item_ids=frozenset(scored_rows[columns.ID]))


def _supervised_scores() -> set[str]:
    """Return the names of all scores that the supervised baselines compute."""
    names: set[str] = set()
    for method in baselines().values():
        if method.is_supervised:
            names.update(score.name for score in method.scores)
    return names
