"""Find the answers of a stored cell that a supervised baseline may be trained on.

These are the answers that a report would count as scored, so this module uses the report's code to
classify them. The baselines in `scores/` may not import `analysis/`, so `uspace score` hands the
function `training_sample` to them as a callback.

If only some answers have labels, `classify_cell` runs a *bias test*. It checks that the labelled
answers are a random sample, for example by comparing their scores with those of the other answers.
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
    # `read_cell` takes a list because a report can merge one cell's answers from several run
    # folders. Here there is only one folder. `raw_cell.rows` is a DataFrame of the answers.
    raw_cell = read_cell([cell], grader_of(cell))

    # As in a report, the bias test's significance level is divided by the number of partly labelled
    # cells in the run. The other cells are read only if this cell needs the test.
    rows_by_cell = [raw_cell.rows]
    has_unlabelled_answers = raw_cell.rows[columns.WHY_UNGRADED].isin(UNLABELLED).any()
    if has_unlabelled_answers:
        for other in Cell.all_in(cell.run):
            if other != cell:
                rows_by_cell.append(read_cell([other], grader_of(other)).rows)
    significance_level = alpha_per_cell(rows_by_cell)

    # The bias test skips the scores in `fitted`. Add the supervised baselines' scores, since they
    # were trained on these labels. If they were tested, then storing one could change the test's
    # result the next time that `uspace score` runs.
    info = replace(raw_cell.info, fitted=raw_cell.info.fitted | _supervised_scores())
    # An answer inherits the label of an identical answer in another run or seed. Right answers
    # recur more often than wrong ones, so inherited labels can bias the sample. `label_origins`
    # tells the test which labels are inherited.
    # `read_cell` always sets `run_facts`, so the condition is only for the type checker.
    origins = raw_cell.run_facts.label_origins if raw_cell.run_facts else None
    info, rows = classify_cell(info, raw_cell.rows, origins, significance_level)

    # `shortfall` describes the cell's lacking answers. `label_bias` is "" if the test passed.
    why_biased = info.shortfall.label_bias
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
