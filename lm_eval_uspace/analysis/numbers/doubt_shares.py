"""Compare the four categories of doubt in the right and wrong answers of one model to one task.

Each token's doubt divides into four *shares*, one for each category, which sum to 1. The shares are
averaged in each tenth of the thinking, and compared at the read-out.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis.columns import DOUBT_SHARES, N_TENTHS
from lm_eval_uspace.analysis.numbers.estimates import LEVEL
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.questions import question_keys_of
from lm_eval_uspace.analysis.stats.arrays import (
    Bools,
    Floats,
    count_not_nan,
    number_questions,
)
from lm_eval_uspace.analysis.stats.bootstrap import mean_series
from lm_eval_uspace.analysis.stats.intervals import Interval, bonferroni_level, percentile_interval
from lm_eval_uspace.store.trace import DOUBT_KINDS

_FEWEST_RIGHT_AND_WRONG = 10
"""`doubt_shares` needs at least this many right answers, and this many wrong ones."""
_READOUT = "read-out"
_Stage = int | str
"""Where in an answer a share is taken: in a tenth of the thinking (1 to 10), or at `_READOUT`."""
_ShareKey = tuple[str, str, _Stage]
"""A category of doubt, the verdict "right" or "wrong", and a stage."""


@dataclass(frozen=True)
class DoubtShares:
    """How the doubt divides among its categories, in the scored answers of all seeds."""

    by_tenth_of_thinking: dict[tuple[str, str, int], Interval]
    """The mean share by (category, "right" or "wrong", tenth). The tenths are numbered 1 to 10."""
    at_readout: dict[str, Interval]
    """Each category's gap at the read-out: the wrong answers' mean share minus the right ones'.

    The intervals have a Bonferroni correction for the four categories.
    """


def doubt_shares(scope: Scope) -> DoubtShares | None:
    """Compare the categories of doubt in right and wrong answers.

    Returns None if a cell has no shares, as when its run has no basis. Also returns None if too few
    right or too few wrong answers have shares in their thinking.
    """
    if any(cell.shares_by_tenth is None for cell in scope.cells):
        return None
    # `measured_rows` selects a cell's scored answers, or none if they are too biased a sample.
    cells = [cell.with_rows(cell.rows[cell.measured_rows]) for cell in scope.cells]
    # The shapes are [answers, tenths, categories], [answers, categories] and [answers].
    tenth_shares = np.concatenate([np.asarray(cell.shares_by_tenth) for cell in cells])
    readout_shares = np.concatenate([cell.rows[list(DOUBT_SHARES)].to_numpy() for cell in cells])
    wrong = np.concatenate([cell.wrong for cell in cells])

    has_thinking_shares = (~np.isnan(tenth_shares)).any(axis=(1, 2))
    n_right = (has_thinking_shares & ~wrong).sum()
    n_wrong = (has_thinking_shares & wrong).sum()
    if min(n_right, n_wrong) < _FEWEST_RIGHT_AND_WRONG:
        return None

    shares = _split_shares(tenth_shares, readout_shares, wrong)
    question_keys = np.concatenate([question_keys_of(cell) for cell in cells])
    series = _series_of_means(scope, shares, question_keys)

    means_by_tenth = {}
    for verdict, category, tenth in product(
        ("right", "wrong"), DOUBT_KINDS, range(1, N_TENTHS + 1)
    ):
        key = (category, verdict, tenth)
        means_by_tenth[key] = percentile_interval(series[key], LEVEL, count_not_nan(shares[key]))

    gaps_at_readout = {}
    corrected_level = bonferroni_level(len(DOUBT_KINDS))
    for index, category in enumerate(DOUBT_KINDS):
        gap_series = series[category, "wrong", _READOUT] - series[category, "right", _READOUT]
        n_answers = count_not_nan(readout_shares[:, index])
        gaps_at_readout[category] = percentile_interval(gap_series, corrected_level, n_answers)
    return DoubtShares(by_tenth_of_thinking=means_by_tenth, at_readout=gaps_at_readout)


def _split_shares(
    tenth_shares: Floats, readout_shares: Floats, wrong: Bools
) -> dict[_ShareKey, Floats]:
    """Return the answers' shares by category, verdict and stage.

    Every array has an entry for each answer. The entry is NaN if the answer has the other verdict.
    """
    shares: dict[_ShareKey, Floats] = {}
    for verdict, is_selected in (("right", ~wrong), ("wrong", wrong)):
        in_tenths = np.where(is_selected[:, None, None], tenth_shares, np.nan)
        at_readout = np.where(is_selected[:, None], readout_shares, np.nan)
        for index, category in enumerate(DOUBT_KINDS):
            for tenth in range(1, N_TENTHS + 1):
                shares[category, verdict, tenth] = in_tenths[:, tenth - 1, index]
        for index, category in enumerate(DOUBT_KINDS):
            shares[category, verdict, _READOUT] = at_readout[:, index]
    return shares


def _series_of_means(
    scope: Scope, shares: dict[_ShareKey, Floats], question_keys: NDArray
) -> dict[_ShareKey, Floats]:
    """Return each array's mean as a series. The means ignore NaN.

    All arrays get the same resamples, so that one series can be subtracted from another.
    """
    stacked = np.vstack(list(shares.values()))
    question_numbers = number_questions(question_keys)  # Answers to one question share a number.
    bootstrap_seed = scope.seed
    series = mean_series(stacked, scope.resamples, bootstrap_seed, question_numbers)
    return dict(zip(shares, series, strict=True))
