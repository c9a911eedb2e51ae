"""Measure a weak fitted score without the bias that comes from pooling its folds.

A fitted score's values come from five fits, each without the fold that it scores. A fold with many
wrong answers is scored by a fit that saw few, and so gets low values throughout. The same holds at
each length. Ranked together, the folds therefore point the wrong way: on pure noise, AUROC comes
out well below 0.5. The folds also depend on each other, since each is training data for the rest.
On noise that doubles the variance of a metric, which a bootstrap of the values does not see.

Both effects vanish beside a clear signal. So only a score that is not clearly above chance is
treated here. It gets *aligned* values, from which the differences between the folds are taken out,
and `Resampler.score_series` measures those and widens their intervals. No label enters the aligned
values, and the score's own values stay as they were fitted.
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

# A signal is clear if AUROC lies this many of a random score's standard errors above 0.5. That is
# nearly three of a fitted score's own, which noise reaches about once in 400 tries.
_CLEAR_SIGNAL = 4
# Keeps the logit of a chance of exactly 0 or 1 finite.
_LEAST_CHANCE = 1e-12


def fold_ids(cells: Sequence[ScoredCell]) -> list[str]:
    """Return, for all rows of one task's cells in turn, the text that decides the row's fold."""
    ids = []
    if any(cell.questions for cell in cells):
        for names in question_names(cells).values():
            ids += [name.matched_id for name in names]
    else:  # Each item is a question of its own, so there is nothing to look up.
        for cell in cells:
            ids += cell.matched_ids
    return ids


def aligned_columns(cells: Sequence[ScoredCell], score: str) -> dict[ScoredCell, dict[str, Floats]]:
    """Return the aligned values of a score that was cross-fitted on these cells, where it is weak.

    Returns:
        For each cell, up to two columns: one for the raw metrics and one for the controlled ones.
    """
    chance = np.concatenate([cell.column(score) for cell in cells])
    wrong = np.concatenate([cell.wrong for cell in cells])
    length = np.concatenate([cell.length for cell in cells])
    # The scored answers that have a value of this score.
    measured_rows = np.concatenate([cell.scored_rows_with(score) for cell in cells])
    if not measured_rows.any():
        return {}
    ids = np.array(fold_ids(cells), dtype=object)
    data = Observations(wrong[measured_rows], length[measured_rows], chance[measured_rows][None])
    raw_auroc, controlled_auroc = measure(data, ["auroc", "auroc_lc"])[0]
    threshold = _clear_auroc(wrong[measured_rows], questions=len(set(ids[measured_rows])))

    logits = logit(np.clip(chance, _LEAST_CHANCE, 1 - _LEAST_CHANCE))
    cell_ends = np.cumsum([len(cell.rows) for cell in cells])[:-1]
    aligned: dict[ScoredCell, dict[str, Floats]] = {cell: {} for cell in cells}
    for controlled, auroc in ((False, raw_auroc), (True, controlled_auroc)):
        if not auroc <= threshold:  # The signal is clear, or the metric undefined.
            continue
        # A raw metric needs the folds level on average, and a controlled one at every length.
        compares_by_length = controlled and not is_one_bin(data.wrong, data.length)
        basis = _length_basis(length) if compares_by_length else np.ones((len(length), 1))
        # Hashing the ids in this way gives each row the fold that it had in the fit.
        values = _align(logits, basis, hash_buckets(ids.tolist(), FOLDS, "fold"), measured_rows)
        column = columns.aligned_column(score, controlled=controlled)
        for cell, cell_values in zip(cells, np.split(values, cell_ends), strict=True):
            aligned[cell][column] = cell_values
    return aligned


def _clear_auroc(wrong: Bools, questions: int) -> float:
    """Return the AUROC above which a signal is clear, from the variance of Mann and Whitney's U."""
    variance_of_label = float(wrong.var())
    if not variance_of_label:
        return math.inf
    # A random score's AUROC has a variance of about 1 / (12 n p (1 - p)), for an error rate p.
    return 0.5 + _CLEAR_SIGNAL / math.sqrt(12 * questions * variance_of_label)


def _length_basis(length: Floats) -> Floats:
    """Return [rows, 3] the functions of length that `combined` can fit: 1, its rank, the square."""
    ranks = pd.Series(np.nan_to_num(length)).rank().to_numpy()
    # `ndtri` is the normal quantile function, so the ranks become normally distributed.
    normal = ndtri(ranks / (len(ranks) + 1))
    return np.column_stack([np.ones(len(ranks)), normal, normal**2])


def _align(logits: Floats, basis: Floats, folds: Ints, measured_rows: Bools) -> Floats:
    """Replace each fold's own trend by the trend of all folds together.

    A *trend* is the least-squares fit of the logits to the columns of `basis`. These are functions
    of length, or only a constant, and have nothing to do with the U-Space basis.
    """

    def trend(rows: Bools) -> Floats:
        weights = np.linalg.lstsq(basis[rows], logits[rows], rcond=None)[0]
        return basis @ weights

    aligned = logits + trend(measured_rows)
    for fold in np.unique(folds[measured_rows]):
        in_fold = folds == fold
        aligned[in_fold] -= trend(in_fold & measured_rows)[in_fold]
    # Values that are equal but for rounding must tie, or the rounding would rank the folds again.
    return aligned.round(9)
