"""Test whether the labelled answers of a partly labelled cell are as good as a random sample.

They are not if a score, or the way in which the labels arrived, predicts which answers have one.
`counting.py` decides what follows from that.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints

# A score whose AUROC for having a label lies this close to 0.5 does not make a sample unfair.
_HARMLESS_AUROC_GAP = 0.05


class LabelOrigins(NamedTuple):
    """How labels can have reached the answers of a partly labelled cell, one value per row.

    A label holds wherever the same answer turns up. Answers that are repeated are mostly right, so
    labels that spread in this way favour right answers.
    """

    from_other_run: Bools
    """Whether the answer's label was given only in another run, or for another seed."""
    repeats: Ints
    """How many other seeds of the run gave the same answer."""


def find_label_bias(
    rows: pd.DataFrame,
    scores: Iterable[str],
    origins: LabelOrigins | None,
    labelled: Bools,
    unlabelled: Bools,
    alpha: float,
) -> str:
    """Return why the labelled answers are no fair sample, or an empty text if they are one."""
    if origins and origins.from_other_run[labelled].all():
        return "their labels only came over from another run"
    # Each sign of bias is a column of values, under the reason to give if it predicts the labels.
    signs: dict[str, Floats] = {}
    if origins:
        signs["many labels came over from another run"] = origins.from_other_run.astype(float)
        signs["labels go with the answers that other seeds repeat"] = origins.repeats.astype(float)
    for score in scores:
        values = rows[columns.score_column(score)].to_numpy()
        signs[f"{score} tells labelled from unlabelled answers"] = values
    return _first_telling_sign(signs, labelled, unlabelled, alpha)


def _first_telling_sign(
    signs: Mapping[str, Floats], labelled: Bools, unlabelled: Bools, alpha: float
) -> str:
    """Return the key of the first column that tells labelled from unlabelled answers, or else "".

    A column does so if its AUROC for having a label is outside 0.45 to 0.55, and its interval
    excludes 0.5. The intervals are widened for the number of columns (Bonferroni).
    """
    gaps = {}
    for sign, values in signs.items():
        usable = (labelled | unlabelled) & ~np.isnan(values)
        if labelled[usable].any() and unlabelled[usable].any():
            gap, standard_error = _auroc_gap(values[usable], labelled[usable])
            if standard_error > 0:  # A constant column tells nothing, and is no further test.
                gaps[sign] = gap, standard_error
    for sign, (gap, standard_error) in gaps.items():
        # `ndtri` is the quantile function of the standard normal. The test is two-sided.
        half_width = ndtri(1 - alpha / len(gaps) / 2) * standard_error
        if abs(gap) > max(_HARMLESS_AUROC_GAP, half_width):
            return sign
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
    # By the Mann-Whitney formula, the positives' mean rank exceeds the mean of all ranks by (AUROC
    # - 0.5) * negatives.
    gap = (ranks[is_positive].mean() - ranks.mean()) / negatives
    variance = ranks.var() / (positives * negatives * (size - 1))
    return float(gap), math.sqrt(variance)
