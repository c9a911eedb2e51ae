"""The public metrics, which measure how well a score tells wrong answers from right ones.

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
        A share from 0 to 1, or NaN without both kinds of answer.
    """
    return _compute("auroc", wrong, score)


def auprc(wrong: ArrayLike, score: ArrayLike) -> float:
    """Compute the area under the precision-recall curve for finding wrong answers.

    This is the average precision, as scikit-learn defines it.

    Args:
        wrong: For each answer, whether it is wrong.
        score: Each answer's score. Higher means more likely wrong, and NaN leaves the answer out.

    Returns:
        A share from 0 to 1, or NaN without a wrong answer.
    """
    return _compute("auprc", wrong, score)


def aurc(wrong: ArrayLike, score: ArrayLike) -> float:
    """Compute the area under the risk-coverage curve. Lower is better.

    This is the mean, over every t, of the error rate among the t answers with the lowest scores.

    Args:
        wrong: For each answer, whether it is wrong.
        score: Each answer's score. Higher means more likely wrong, and NaN leaves the answer out.

    Returns:
        A share from 0 to 1. Tied scores give the expected value over their orders.
    """
    return _compute("aurc", wrong, score)


def prr(wrong: ArrayLike, score: ArrayLike) -> float:
    """Compute the prediction-rejection ratio.

    This is how far the score's AURC lies on the way from a random order's AURC to the best one.

    Args:
        wrong: For each answer, whether it is wrong.
        score: Each answer's score. Higher means more likely wrong, and NaN leaves the answer out.

    Returns:
        1 for the best order, 0 for a random one, and NaN without both kinds of answer.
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
    """Compute a metric within ten quantile bins of `length`, and average it by the bins' sizes.

    Args:
        wrong: For each answer, whether it is wrong.
        score: Each answer's score. Higher means more likely wrong, and NaN leaves the answer out.
        length: Each answer's length, in any unit.
        metric: `auroc`, `auprc` or `aurc`.
        balanced: Whether to also remove the effect of length within each bin. This gives
            `auroc_bal`, under which length itself has exactly 0.5. It exists for AUROC only.

    Returns:
        The average over the bins that have at least 20 items and a defined metric, or NaN if there
        is none. So ten bins need about 200 items.
    """
    if balanced and not metric.startswith("auroc"):
        raise UspaceError(f"Only AUROC has a balanced control. Drop metric={metric!r} or balanced.")
    if balanced:
        controlled_metric = BALANCED_AUROC
    elif (
        metric in METRICS_WITHOUT_LENGTH
    ):  # A raw metric's controlled version has `_lc` after its name.
        controlled_metric = f"{metric}_lc"
    else:
        # The name is already that of a controlled metric. An unknown one is refused later.
        controlled_metric = metric
    return _compute(controlled_metric, wrong, score, length)


def _compute(
    metric: str, wrong: ArrayLike, score: ArrayLike, length: ArrayLike | None = None
) -> float:
    """Check the arrays, and compute one metric of one score."""
    observations = check_observations(wrong, [score], length, metric)
    values = measure(observations, [metric])  # [1 score, 1 metric]
    return float(values[0, 0])
