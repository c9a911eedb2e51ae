"""How well a score tells wrong answers from right ones."""

from numpy.typing import ArrayLike

from lm_eval_uspace.analysis.stats.arrays import BALANCED, WITHOUT_LENGTH, checked
from lm_eval_uspace.analysis.stats.bootstrap import measure
from lm_eval_uspace.utils.errors import UspaceError


def auroc(wrong: ArrayLike, score: ArrayLike) -> float:
    """P(a wrong answer scores above a right one) + P(they tie) / 2.

    Args:
        wrong: For each answer, whether it is wrong.
        score: For each answer; higher means more likely wrong. NaN leaves the answer out.

    Returns:
        A share from 0 to 1, or NaN without both kinds of answer.
    """
    return _value(wrong, score, None, "auroc")


def auprc(wrong: ArrayLike, score: ArrayLike) -> float:
    """Average precision at finding wrong answers, as scikit-learn has it.

    Args:
        wrong: For each answer, whether it is wrong.
        score: For each answer; higher means more likely wrong. NaN leaves the answer out.

    Returns:
        A share from 0 to 1, or NaN without a wrong answer.
    """
    return _value(wrong, score, None, "auprc")


def aurc(wrong: ArrayLike, score: ArrayLike) -> float:
    """The mean error rate of every prefix, by rising score. Lower is better.

    Args:
        wrong: For each answer, whether it is wrong.
        score: For each answer; higher means more likely wrong. NaN leaves the answer out.

    Returns:
        A share from 0 to 1. Tied scores give the expected value over their orders.
    """
    return _value(wrong, score, None, "aurc")


def prr(wrong: ArrayLike, score: ArrayLike) -> float:
    """The prediction-rejection ratio: how far AURC lies from a random order's towards the best.

    Args:
        wrong: For each answer, whether it is wrong.
        score: For each answer; higher means more likely wrong. NaN leaves the answer out.

    Returns:
        1 for the best order, 0 for a random one, and NaN without both kinds of answer.
    """
    return _value(wrong, score, None, "prr")


def length_controlled(
    wrong: ArrayLike,
    score: ArrayLike,
    length: ArrayLike,
    *,
    metric: str = "auroc",
    balanced: bool = False,
) -> float:
    """The metric within the ten quantile bins of `length`, averaged by their size.

    Args:
        wrong: For each answer, whether it is wrong.
        score: For each answer; higher means more likely wrong. NaN leaves the answer out.
        length: For each answer, in any unit.
        metric: `auroc`, `auprc` or `aurc`.
        balanced: Gives `auroc_bal`, under which length itself has exactly 0.5. For AUROC only.

    Returns:
        NaN if no bin has 20 items and a defined metric, so this takes about 200 items.
    """
    if balanced and not metric.startswith("auroc"):
        raise UspaceError(f"Only AUROC has a balanced control. Drop metric={metric!r} or balanced.")
    name = f"{metric}_lc" if metric in WITHOUT_LENGTH else metric
    return _value(wrong, score, length, BALANCED if balanced else name)


def _value(wrong: ArrayLike, score: ArrayLike, length: ArrayLike | None, metric: str) -> float:
    return float(measure(checked(wrong, [score], length, metric), [metric])[0, 0])
