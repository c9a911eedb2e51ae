"""Scores of a choice among options that were ranked by log-likelihood. They are ours."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from lm_eval_uspace.scores.registry import OURS, Score, register
from lm_eval_uspace.utils.files import Json

SHELF = "choices"
NO_TEXTS = (
    "the metric weighs each option by its length, which was not kept. Run the same command again"
)
_score = partial(Score, source=OURS, in_table=True)
CHOICE_SCORES = register(
    _score("choice_prob", "Choice probability", "Minus the probability of the likeliest option."),
    _score("choice_margin", "Choice margin", "The second option's probability minus the first's."),
    _score("choice_entropy", "Choice entropy", "The entropy over the options."),
)


def ranked_values(record: Json, metric: str | None) -> list[float] | None:
    """What a task's metric ranks the options by, so that the scores describe the graded option.

    Args:
        record: The number of `options`, their `texts` if known, and their `logprobs`. Under
            `acc_mutual_info` those are followed by each option's without its question.

    Returns:
        None if the metric needs the options' texts, and they are not known.
    """
    name, logprobs, options = str(metric).partition(",")[0], record["logprobs"], record["options"]
    own = list(logprobs[:options])
    if name == "acc_mutual_info":
        return [one - alone for one, alone in zip(own, logprobs[options:], strict=True)]
    if name not in ("acc_norm", "acc_bytes"):
        return own
    if not record.get("texts"):
        return None
    sizes = [len(text.encode() if name == "acc_bytes" else text) for text in record["texts"]]
    return [one / size if size else -math.inf for one, size in zip(own, sizes, strict=True)]


def choice_outcome(logprobs: Sequence[float] | None) -> tuple[str | None, dict[str, float]]:
    """Why there is no choice to grade, if so, and the scores. `length` is 1: nothing is written."""
    if logprobs is None:
        return None, {"length": 1.0}
    values = np.sort(np.array(logprobs, np.float64))
    if len(values) < 2 or not np.isfinite(values[-1]):
        status = "no_answer" if len(values) < 2 else "non_finite"
        return status, {"length": 1.0, **dict.fromkeys(CHOICE_SCORES, np.nan)}
    shares = np.exp(values - np.logaddexp.reduce(values))
    entropy = -sum(share * np.log(share) for share in shares if share)
    scores = map(float, (-shares[-1], shares[-2] - shares[-1], entropy))
    return None, {"length": 1.0, **dict(zip(CHOICE_SCORES, scores, strict=True))}
