"""The public metrics, which measure how well a score separates wrong answers from right ones.

Each function checks its arrays and returns one number, which `bootstrap.measure` computes. For the
same metrics with a confidence interval, see `intervals.py`.
"""

from numpy.typing import ArrayLike

from lm_eval_uspace.analysis.stats.arrays import (
    BALANCED_AUROC,
    METRICS_WITHOUT_LENGTH,
    check_observations,
)
from lm_eval_uspace.analysis.stats.bootstrap import measure
from lm_eval_uspace.utils.errors import UspaceError


def auroc(wrong: ArrayLike, score: ArrayLike) -> float:
    """Compute the area under the ROC curve.

    This is the probability that a wrong answer scores above a right one, with a tie counted half.

    Args:
        wrong: For each answer, whether it is wrong.
        score: Each answer's score. Higher means more likely wrong, and NaN leaves the answer out.

    Returns:
        A number from 0 to 1, or NaN if the answers are all right or all wrong.
    """
    return _compute("auroc", wrong, score)


def auprc(wrong: ArrayLike, score: ArrayLike) -> float:
    """Compute the area under the precision-recall curve for finding wrong answers.

    This is the average precision, as scikit-learn defines it.

    Args:
        wrong: For each answer, whether it is wrong.
        score: Each answer's score. Higher means more likely wrong, and NaN leaves the answer out.

    Returns:
        A number from 0 to 1, or NaN if no answer is wrong.
    """
    return _compute("auprc", wrong, score)


def aurc(wrong: ArrayLike, score: ArrayLike) -> float:
    """Compute the area under the risk-coverage curve. Lower is better.

    For each t from 1 to the number of answers, take the error rate among the t answers with the
    lowest scores. The AURC is the mean of these error rates.

    Args:
        wrong: For each answer, whether it is wrong.
        score: Each answer's score. Higher means more likely wrong, and NaN leaves the answer out.

    Returns:
        A number from 0 to 1. If scores are tied, it is the mean over all ways to order the ties.
    """
    return _compute("aurc", wrong, score)


def prr(wrong: ArrayLike, score: ArrayLike) -> float:
    """Compute the prediction-rejection ratio.

    This is (random - AURC) / (random - best). Here `random` is the expected AURC of a random score,
    and `best` is the AURC of a score that ranks every wrong answer above every right one.

    Args:
        wrong: For each answer, whether it is wrong.
        score: Each answer's score. Higher means more likely wrong, and NaN leaves the answer out.

    Returns:
        1 for a perfect score and 0 for a random one. NaN if the answers are all right or all wrong.
    """
    return _compute("prr", wrong, score)


def length_controlled(
    wrong: ArrayLike,
    score: ArrayLike,
    length: ArrayLike,
    *,
    metric: str = "auroc",
    balanced: bool = False,
) -> float:
    """Compute a metric within each of ten quantile bins of `length`, and average over the bins.

    Each bin is weighted by its number of answers.

    Args:
        wrong: For each answer, whether it is wrong.
        score: Each answer's score. Higher means more likely wrong, and NaN leaves the answer out.
        length: Each answer's length, in any unit.
        metric: `auroc`, `auprc` or `aurc`. The names of their length-controlled versions, such
            as `auroc_lc`, are accepted too. `prr` has no such version, and raises an error.
        balanced: Whether to also remove the effect of length within each bin. Only AUROC
            supports this. Length itself, used as the score, then has an AUROC of exactly 0.5.

    Returns:
        The mean over the bins that have at least 20 answers and a defined metric, or NaN if there
        is no such bin. Ten bins therefore need about 200 answers.
    """
    # `startswith` also accepts "auroc_lc" and "auroc_bal".
    if balanced and not metric.startswith("auroc"):
        raise UspaceError(f"Only AUROC has a balanced control. Drop metric={metric!r} or balanced.")
    # `_compute` selects the control by the name's suffix: "_lc", or "_bal" for the balanced one.
    if balanced:
        controlled_metric = BALANCED_AUROC
    elif metric in METRICS_WITHOUT_LENGTH:  # A name without a suffix, such as "auroc".
        controlled_metric = f"{metric}_lc"  # "prr" becomes "prr_lc", which `_compute` refuses.
    else:
        # The name already has a suffix, or it is unknown and `_compute` raises an error.
        controlled_metric = metric
    return _compute(controlled_metric, wrong, score, length)


def _compute(
    metric: str, wrong: ArrayLike, score: ArrayLike, length: ArrayLike | None = None
) -> float:
    """Check the arrays, and compute one metric of one score."""
    observations = check_observations(wrong, [score], length, metric)
    values = measure(observations, [metric])  # [1 score, 1 metric]
    return float(values[0, 0])
