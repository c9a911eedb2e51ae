"""Scores of a choice among options that were ranked by log-likelihood. They are ours."""

from collections.abc import Sequence

import numpy as np

from lm_eval_uspace.scores.registry import OURS, Score, register

SHELF = "choices"
CHOICE_SCORES = (
    register(
        Score(
            "choice_prob",
            "Choice probability",
            "Minus the probability of the likeliest option.",
            OURS,
            in_table=True,
        )
    ),
    register(
        Score(
            "choice_margin",
            "Choice margin",
            "The second option's probability minus the first's.",
            OURS,
            in_table=True,
        )
    ),
    register(
        Score(
            "choice_entropy", "Choice entropy", "The entropy over the options.", OURS, in_table=True
        )
    ),
)


def choice_outcome(logprobs: Sequence[float]) -> tuple[str | None, dict[str, float]]:
    """Why there is no choice to grade, if so, and the scores. `length` is 1: nothing is written."""
    values = np.sort(np.array(logprobs, np.float64))
    if len(values) < 2 or not np.isfinite(values[-1]):
        status = "no_answer" if len(values) < 2 else "non_finite"
        return status, {"length": 1.0, **dict.fromkeys(CHOICE_SCORES, np.nan)}
    shares = np.exp(values - np.logaddexp.reduce(values))
    entropy = -sum(share * np.log(share) for share in shares if share)
    scores = map(float, (-shares[-1], shares[-2] - shares[-1], entropy))
    return None, {"length": 1.0, **dict(zip(CHOICE_SCORES, scores, strict=True))}
