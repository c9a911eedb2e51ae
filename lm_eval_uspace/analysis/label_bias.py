"""Test whether the labelled answers of a partly labelled cell are as good as a random sample.

The sample is biased if an uncertainty score predicts which answers have a label. Labels that were
inherited from other runs or seeds can also bias the sample (see `LabelOrigins`). A biased sample
cannot represent the whole cell.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints

# A predictor of which answers are labelled is ignored if its AUROC is at most this far from 0.5.
# In a large sample, even a negligible gap would be significant. The exact value is just a choice.
_HARMLESS_AUROC_GAP = 0.05


class LabelOrigins(NamedTuple):
    """Evidence that a cell's labels came from other runs or seeds, with one value per answer.

    An answer inherits the label of an identical answer in another run or seed. Right answers are
    identical more often than wrong ones, so inherited labels go mostly to right answers.
    """

    from_other_run: Bools
    """Whether the answer's label was given only in another run, or for another seed."""
    repeats: Ints
    """How many other seeds of the run gave the same answer, and so could pass on their label."""


def find_label_bias(
    rows: pd.DataFrame,
    scores: Iterable[str],
    origins: LabelOrigins | None,
    labelled: Bools,
    unlabelled: Bools,
    alpha: float,
) -> str:
    """Return why the labelled answers are a biased sample, or "" if no bias is found.

    Args:
        rows: The cell's rows of the answer table.
        scores: The names of the scores to test.
        origins: Where the labels came from. None if that is unknown, as for rows that were read
            from an earlier report's CSV file.
        labelled: Which rows were graded. Here a rule's verdict also counts as a label.
        unlabelled: Which rows still need a label. Some rows, such as failed answers, are in
            neither mask.
        alpha: The significance level of all the tests together.
    """
    # If every label is inherited, the sample is biased. The test below could miss this case,
    # because a few labels give no significant result.
    if origins and origins.from_other_run[labelled].all():
        return "all their labels were inherited from another run"
    # Each predictor is an array with one value per row. Its key is the message that is returned if
    # those values predict which rows are labelled.
    predictors: dict[str, Floats] = {}
    if origins:
        # This predictor tests whether over 10% of the labels are inherited. Only labelled rows can
        # inherit, so its AUROC is 0.5 plus half the inherited share, and up to 0.55 is harmless.
        is_inherited = origins.from_other_run.astype(float)
        predictors["many labels were inherited from another run"] = is_inherited
        repeats = origins.repeats.astype(float)
        predictors["having a label depends on how many other seeds gave that answer"] = repeats
    for score in scores:
        values = rows[columns.score_column(score)].to_numpy()
        predictors[f"{score} predicts which answers are labelled"] = values
    return _first_significant_predictor(predictors, labelled, unlabelled, alpha)


def _first_significant_predictor(
    predictors: Mapping[str, Floats], labelled: Bools, unlabelled: Bools, alpha: float
) -> str:
    """Return the key of the first predictor that separates labelled from unlabelled rows, or "".

    A predictor separates them if its AUROC is outside 0.45 to 0.55, and differs significantly from
    0.5. `alpha` is divided by the number of tests (the Bonferroni correction).
    """
    gaps_and_errors = {}
    for reason, values in predictors.items():
        usable = (labelled | unlabelled) & ~np.isnan(values)
        if labelled[usable].any() and unlabelled[usable].any():
            gap, standard_error = _auroc_gap(values[usable], labelled[usable])
            if standard_error > 0:  # It is 0 for a constant predictor, which is not tested.
                gaps_and_errors[reason] = gap, standard_error
    for reason, (gap, standard_error) in gaps_and_errors.items():
        alpha_per_test = alpha / len(gaps_and_errors)
        # `ndtri` is the quantile function of the standard normal. The test is two-sided.
        significant_gap = ndtri(1 - alpha_per_test / 2) * standard_error
        if abs(gap) > max(_HARMLESS_AUROC_GAP, significant_gap):
            return reason
    return ""


def _auroc_gap(values: Floats, is_positive: Bools) -> tuple[float, float]:
    """Return AUROC minus 0.5, and its standard error if the positives were drawn at random.

    This is the Mann-Whitney test with its correction for ties. Unlike a bootstrap, it stays valid
    when one of the two groups has only a few answers.
    """
    ranks = pd.Series(values).rank().to_numpy()
    size = len(ranks)
    positives = int(is_positive.sum())
    negatives = size - positives
    # Mann-Whitney: mean rank of the positives - mean of all ranks = (AUROC - 0.5) * negatives.
    gap = (ranks[is_positive].mean() - ranks.mean()) / negatives
    # This is the variance of `gap` if the positives' ranks are drawn from all ranks without
    # replacement. Ties need no further term, because they already lower `ranks.var()`.
    variance = ranks.var() / (positives * negatives * (size - 1))
    return float(gap), math.sqrt(variance)
