"""How well a score tells wrong answers from right ones.

`wrong` holds booleans, and a higher `score` means more likely wrong. Items whose score is NaN
are left out. An undefined metric is NaN; `interval` also says why.
"""

from numpy.typing import ArrayLike

from lm_eval_uspace.stats.arrays import RAW, checked
from lm_eval_uspace.stats.bootstrap import measure


def auroc(wrong: ArrayLike, score: ArrayLike) -> float:
    """P(a wrong answer scores above a right one) + P(they tie) / 2. Needs both kinds."""
    return _value(wrong, score, None, "auroc")


def auprc(wrong: ArrayLike, score: ArrayLike) -> float:
    """Average precision at finding wrong answers, as scikit-learn has it. Needs a wrong one."""
    return _value(wrong, score, None, "auprc")


def aurc(wrong: ArrayLike, score: ArrayLike) -> float:
    """The mean error rate of every prefix, by rising score. Lower is better.

    Tied scores give the expected value over their orders.
    """
    return _value(wrong, score, None, "aurc")


def length_controlled(
    wrong: ArrayLike, score: ArrayLike, length: ArrayLike, *, metric: str = "auroc"
) -> float:
    """The metric within the ten quantile bins of `length`, averaged by their size.

    Bins with under 20 items or an undefined metric are skipped, so this takes about 200 items.
    """
    return _value(wrong, score, length, f"{metric}_lc" if metric in RAW else metric)


def _value(wrong: ArrayLike, score: ArrayLike, length: ArrayLike | None, metric: str) -> float:
    return float(measure(checked(wrong, [score], length, metric), [metric])[0, 0])
