"""Measure a weak fitted score without the bias that comes from ranking its folds together.

A fitted score is cross-fitted: the questions are split into five folds, and each fold is scored by
a model that was trained on the other four. This causes two problems:

1. Bias. If one fold happens to get many of the wrong answers, the other four have fewer. The model
   that scores this fold then predicts low error probabilities just where errors are common. When
   all folds are ranked together, the AUROC of pure noise is therefore well below 0.5. The same
   happens at each length: if a fold gets many of the long wrong answers, its model sees few of
   them, and gives low error probabilities to long answers.
2. Variance. The folds depend on each other, since each is training data for the others. On pure
   noise this doubles a metric's variance, and a bootstrap of the values misses the increase.

Both problems are negligible if the score is clearly better than chance. If it is not, the score is
*weak*, and this module computes its *aligned* values: its logits, minus the systematic differences
between the folds. These differences are estimated from the logits and the lengths, and not from
which answers are wrong. The aligned values go into new columns, beside the score's own column.

The report computes a weak score's metrics from the aligned values, which addresses problem 1.
`Resampler.score_series` widens the confidence intervals of those metrics to address problem 2.

A *raw* metric is computed over all answers, and a *controlled* metric within bins of length.
"""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import logit, ndtri

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.questions import question_names
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints, Observations
from lm_eval_uspace.analysis.stats.bins import is_one_bin
from lm_eval_uspace.analysis.stats.bootstrap import measure
from lm_eval_uspace.analysis.stats.logistic import FOLDS, hash_buckets

# A score is weak unless its AUROC exceeds 0.5 by this many standard errors. The standard error is
# that of a random score. Cross-fitting doubles the variance, so the threshold amounts to a z-score
# of 4 / sqrt(2) = 2.8, which a score fitted on pure noise exceeds about once in 400 times.
_STANDARD_ERRORS_ABOVE_CHANCE = 4
# Probabilities are kept this far from 0 and 1, so that their logits are finite.
_PROBABILITY_MARGIN = 1e-12


def fold_ids(cells: Sequence[ScoredCell]) -> list[str]:
    """Return the id that determines each row's fold, for the concatenated rows of one task's cells.

    Rows that ask the same question get the same id, and therefore the same fold. For example, if
    the items "3" and "8" have the same question text, the rows of both get the id "3".
    """
    ids = []
    # `cell.questions` has the text or hash of each row's question, or is None if they are unknown.
    are_questions_known = any(cell.questions for cell in cells)
    if are_questions_known:
        names_by_cell = question_names(cells)  # Rows with equal questions get equal names.
        for row_names in names_by_cell.values():
            ids += [name.matched_id for name in row_names]
    else:  # Treat each item as a different question.
        for cell in cells:
            ids += cell.matched_ids
    return ids


def aligned_columns(cells: Sequence[ScoredCell], score: str) -> dict[ScoredCell, dict[str, Floats]]:
    """Return the aligned values of a score that was cross-fitted on these cells, if it is weak.

    Returns:
        {cell: {column name: aligned values}}. There is a column for the raw metrics if the score is
        weak by raw AUROC, and one for the controlled metrics if it is weak by controlled AUROC. The
        result is empty if the score is missing for every scored answer.
    """
    # Each of these arrays has one entry for every row of every cell.
    error_probability = np.concatenate([cell.column(score) for cell in cells])
    wrong = np.concatenate([cell.wrong for cell in cells])
    length = np.concatenate([cell.length for cell in cells])
    # True where the answer is graded (its status is `scored`) and its score is not NaN.
    measured_rows = np.concatenate([cell.scored_rows_with(score) for cell in cells])
    if not measured_rows.any():
        return {}
    ids = np.array(fold_ids(cells), dtype=object)
    data = Observations(
        wrong=wrong[measured_rows],
        length=length[measured_rows],
        scores=error_probability[measured_rows][np.newaxis],  # [1 score, measured rows]
    )
    # `measure` returns [scores, metrics]. The suffix "lc" means length-controlled.
    raw_auroc, controlled_auroc = measure(data, ["auroc", "auroc_lc"])[0]
    # Count questions and not rows, since several answers to one question are not independent.
    max_weak_auroc = _max_weak_auroc(data.wrong, n_questions=len(set(ids[measured_rows])))

    logits = logit(np.clip(error_probability, _PROBABILITY_MARGIN, 1 - _PROBABILITY_MARGIN))
    cell_boundaries = np.cumsum([len(cell.rows) for cell in cells])[:-1]
    aligned: dict[ScoredCell, dict[str, Floats]] = {cell: {} for cell in cells}
    for controlled, auroc in ((False, raw_auroc), (True, controlled_auroc)):
        is_weak = auroc <= max_weak_auroc  # False if the AUROC is undefined (NaN).
        if not is_weak:
            continue
        # With all answers in one usable length bin, a controlled metric equals the raw one.
        compares_within_bins = controlled and not is_one_bin(data.wrong, data.length)
        # Within bins, the folds must agree at every length. Otherwise only their means must agree.
        features = _length_features(length) if compares_within_bins else np.ones((len(length), 1))
        # Hash the ids in the same way as the cross-fitting did, to recover each row's fold.
        folds = hash_buckets(ids.tolist(), FOLDS, purpose="fold")
        values = _align(logits, features, folds, measured_rows)
        column = columns.aligned_column(score, controlled=controlled)
        for cell, cell_values in zip(cells, np.split(values, cell_boundaries), strict=True):
            aligned[cell][column] = cell_values
    return aligned


def _max_weak_auroc(wrong: Bools, n_questions: int) -> float:
    """Return the highest AUROC at which a score is still considered weak."""
    # The AUROC of a random score has a variance of about 1 / (12 n p (1 - p)), for n questions and
    # an error rate p. This follows from the variance of the Mann-Whitney U statistic.
    verdict_variance = float(wrong.var())  # p (1 - p)
    if verdict_variance == 0:  # All answers are right, or all are wrong.
        return math.inf
    return 0.5 + _STANDARD_ERRORS_ABOVE_CHANCE / math.sqrt(12 * n_questions * verdict_variance)


def _length_features(length: Floats) -> Floats:
    """Return the features 1, z and z**2 as [rows, 3], where z is the rank-normalised length.

    These are the functions of length that the fitted score `combined` can learn, so its folds can
    differ in each of them.
    """
    ranks = pd.Series(np.nan_to_num(length)).rank().to_numpy()  # An unknown length counts as 0.
    # Dividing by n + 1 keeps the quantiles below 1. `ndtri` is the normal quantile function.
    z = ndtri(ranks / (len(ranks) + 1))
    return np.column_stack([np.ones(len(ranks)), z, z**2])


def _align(logits: Floats, features: Floats, folds: Ints, measured_rows: Bools) -> Floats:
    """Replace each fold's own trend by the trend of all folds together.

    A *trend* is the least-squares fit of the logits [rows] to the features [rows, 1 or 3]. If the
    only feature is the constant 1, the trend is the mean logit.
    """

    def trend(rows: Bools) -> Floats:
        """Fit a trend on the selected rows, and return its value at every row."""
        weights = np.linalg.lstsq(features[rows], logits[rows], rcond=None)[0]
        return features @ weights

    # The common trend is added so that the score keeps its overall dependence on length.
    aligned = logits + trend(measured_rows)
    for fold in np.unique(folds[measured_rows]):
        in_fold = folds == fold
        aligned[in_fold] -= trend(in_fold & measured_rows)[in_fold]
    # Round to 9 decimals, so that values that differ only by floating-point error become ties.
    # That error differs from fold to fold, so it would otherwise sort such values by their fold.
    return aligned.round(9)
