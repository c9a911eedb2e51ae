"""Measure how well each score tells the wrong answers to one item from the right ones.

Each seed gives one answer to each item. Comparing only answers to the same item removes the effect
of the question's difficulty.
"""

import numpy as np

from lm_eval_uspace.analysis import columns, counting
from lm_eval_uspace.analysis.numbers.samples import (
    ITEM_INDEX,
    answer_classes,
    indexed_rows,
    mean_intervals,
    pivot,
    question_numbers,
)
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.read.predictions import are_independent_samples
from lm_eval_uspace.analysis.stats.intervals import (
    Interval,
    without_zero_width,
)
from lm_eval_uspace.analysis.stats.votes import within_auroc


def aurocs_within_questions(scope: Scope) -> dict[str, Interval]:
    """Return each score's AUROC among the answers to one item, averaged over the items.

    The result is empty in three cases: too many answers are lacking, the seeds do not give several
    independent answers to the same items, or no item has both a right and a wrong answer.
    """
    if scope.lacks_many_answers or not are_independent_samples(scope.cells):
        return {}
    rows = indexed_rows(scope.cells)
    # `pivot` makes an array [items, answers]. If an item has fewer answers than another, its empty
    # places are filled with the value `padding`.
    wrong_by_item = pivot(rows, rows[columns.WRONG], padding=False)
    is_scored = answer_classes(rows) == counting.SCORED
    item_aurocs = []
    varies_within_items = {}
    for name in scope.scores:
        values = rows[columns.score_column(name)].where(is_scored)
        # The unscored answers and the empty places are NaN, so `within_auroc` skips them.
        values_by_item = pivot(rows, values, padding=np.nan)
        item_aurocs.append(within_auroc(wrong_by_item, values_by_item))
        n_distinct_per_item = values.groupby(rows[ITEM_INDEX].to_numpy()).nunique()
        varies_within_items[name] = (n_distinct_per_item > 1).any()
    intervals = mean_intervals(scope, item_aurocs, question_numbers(rows))
    results = {}
    for name, interval in zip(scope.scores, intervals, strict=True):
        if varies_within_items[name]:
            # An interval of zero width usually means too few items, so its bounds become NaN.
            results[name] = without_zero_width(interval)
        else:
            results[name] = interval  # The AUROC is exactly 0.5, so a width of zero is correct.
    n_items_with_auroc = results["length"].n  # Length is always among the scores.
    return results if n_items_with_auroc else {}
