"""Uncertainty scores for multiple-choice tasks, computed from the options' log-likelihoods.

In a built-in multiple-choice task the model writes nothing: lm-eval computes each option's
log-likelihood, and takes the best-ranked option as the answer. Depending on the task's metric, it
ranks the options by their log-likelihoods or by a normalised form of them. The options'
*probabilities* are the softmax of these ranking values.

To score an item, pass its stored record to `option_ranking_values`, and pass the result to
`choice_status_and_scores`. These scores are not in the U-Space paper.
"""

import math
from collections.abc import Sequence

import numpy as np

from lm_eval_uspace.scores.registry import OURS, Score, register
from lm_eval_uspace.utils.files import Json

CHOICES_ARTIFACT_KIND = "choices"
"""The folder within a cell that holds each item's log-likelihoods."""
NO_TEXTS_REASON = (
    "the metric needs each option's length, but the options' texts were not stored. Run the same "
    "lm_eval command again to store them"
)
"""Why an item has no scores if its metric needs the options' texts, and they were not stored."""

# The first two scores are negated, because a higher score must mean a less certain answer.
# `source` says who proposed a score, and `in_table` adds the score to lm-eval's results table.
CHOICE_SCORES = register(
    Score(
        name="choice_prob",
        title="Choice probability",
        meaning="The probability of the likeliest option, negated.",
        source=OURS,
        in_table=True,
    ),
    Score(
        name="choice_margin",
        title="Choice margin",
        meaning="The gap in probability between the two likeliest options, negated.",
        source=OURS,
        in_table=True,
    ),
    Score(
        name="choice_entropy",
        title="Choice entropy",
        meaning="The entropy of the options' probabilities.",
        source=OURS,
        in_table=True,
    ),
)
"""The names of the three scores, as `register` returns them."""


def option_ranking_values(record: Json, metric: str | None) -> list[float] | None:
    """Return the value by which a task's metric ranks each option.

    lm-eval grades the option with the highest value, which need not have the highest
    log-likelihood. The scores use the same values, so that they describe the graded option.

    Args:
        record: One item's stored data. "options" is the number of options, "texts" holds their
            texts if known, and "logprobs" holds their log-likelihoods. For `acc_mutual_info`,
            "logprobs" has a second half: each option's log-likelihood without the question.
        metric: The lm-eval metric, which may be followed by a filter, as in "acc_norm,none". If
            None, the options are ranked by their log-likelihoods.

    Returns:
        A value for each option, or None if the metric needs the options' texts and they are not
        known.
    """
    metric_name = metric.partition(",")[0] if metric else None
    n_options = record["options"]
    logprobs = list(record["logprobs"][:n_options])

    if metric_name == "acc_mutual_info":
        unconditional_logprobs = record["logprobs"][n_options:]
        return [
            logprob - unconditional
            for logprob, unconditional in zip(logprobs, unconditional_logprobs, strict=True)
        ]
    if metric_name not in ("acc_norm", "acc_bytes"):
        return logprobs

    # These two metrics divide by the option's length, in characters or in bytes.
    if not record.get("texts"):
        return None
    values = []
    for logprob, text in zip(logprobs, record["texts"], strict=True):
        size = len(text.encode()) if metric_name == "acc_bytes" else len(text)
        values.append(logprob / size if size > 0 else -math.inf)  # An empty option ranks last.
    return values


def choice_status_and_scores(
    ranking_values: Sequence[float] | None,
) -> tuple[str | None, dict[str, float]]:
    """Compute one item's scores from the values that `option_ranking_values` returned.

    Returns:
        The pair (failure status, scores by name). The failure status is "no_answer" if there are
        fewer than two options, "non_finite" if the largest value is NaN or infinite, and None
        otherwise. If `ranking_values` is None, the only score is `length`.
    """
    # Every answer needs a `length`. The model writes no text here, so the length is a constant.
    scores = {"length": 1.0}
    if ranking_values is None:
        # The options' texts were not stored. That is no failure, as lm-eval's verdict is valid.
        return None, scores

    ascending = np.sort(np.array(ranking_values, np.float64))
    undefined_scores = scores | dict.fromkeys(CHOICE_SCORES, np.nan)
    if len(ascending) < 2:
        return "no_answer", undefined_scores
    # Only the largest value must be finite, since minus infinity is just a probability of 0. NumPy
    # sorts NaN last, so this also finds a NaN anywhere.
    if not np.isfinite(ascending[-1]):
        return "non_finite", undefined_scores

    probabilities = np.exp(ascending - np.logaddexp.reduce(ascending))  # The softmax.
    likeliest = probabilities[-1]
    runner_up = probabilities[-2]
    scores["choice_prob"] = float(-likeliest)
    scores["choice_margin"] = float(runner_up - likeliest)
    scores["choice_entropy"] = float(-sum(p * np.log(p) for p in probabilities if p > 0))
    return None, scores
