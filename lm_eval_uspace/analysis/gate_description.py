"""The sentences in which `uspace calibrate` describes a new gate.

A gate is made from graded answers, which this module calls *labelled* whether a person or a rule
graded them. There are two steps, and a `Calibration` holds the outcome of both:

1. *The fit* uses some of the questions to learn an answer's *chance*: the probability that the
   answer is wrong.
2. *The test* uses one answer to each of the other questions, and tries many candidate thresholds on
   the chance. A threshold passes if the error rate of the answers that it keeps is shown to be at
   most `risk`, at the confidence `level` (such as 0.95).

The arrays `wrong`, `chance` and `kept` of a `Calibration` have one entry for each tested answer.
`wrong` is also True for an answer that could not be graded, such as an unfinished one.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.gate_conditions import GateConditions
from lm_eval_uspace.analysis.gate_threshold import PARTS, Calibration
from lm_eval_uspace.analysis.stats.risk import kept_and_errors, kept_needed
from lm_eval_uspace.store.labels import LABELS
from lm_eval_uspace.utils.formatting import counted, percent, percent_with_symbol

# The error rate of fewer kept answers than this is mostly noise, so no advice is based on it.
_MIN_KEPT_FOR_RATE = 30


class _Candidate(NamedTuple):
    """How one candidate threshold did on the tested answers."""

    n_kept: int
    error_rate: float


def result_sentences(calibration: Calibration, risk: float, level: float) -> Iterator[str]:
    """Say what the gate keeps, or why it keeps nothing, and then what data it was made from."""
    if calibration.threshold is None:  # No candidate passed the test.
        yield (
            f"This gate keeps nothing: no threshold shows, with {percent_with_symbol(level)} "
            f"confidence, that at most {percent_with_symbol(risk)} of the kept answers are wrong."
        )
        yield _advise_how_to_pass(calibration, risk, level)
    else:
        yield from _kept_sentences(calibration, risk, level)
    yield from _data_sentences(calibration)


def _kept_sentences(calibration: Calibration, risk: float, level: float) -> Iterator[str]:
    """Say how many answers the chosen threshold keeps, and how many of those are wrong."""
    n_tested = len(calibration.wrong)
    n_kept = int(calibration.kept.sum())
    n_errors = int(calibration.wrong[calibration.kept].sum())
    yield (
        f"This gate keeps {percent(n_kept / n_tested)}% of the answers, and hands the rest to a "
        f"person. With {percent_with_symbol(level)} confidence, at most "
        f"{percent_with_symbol(risk)} of the answers that it keeps are wrong."
    )
    yield (
        f"In the test it kept {n_kept:,} of {n_tested:,} answers, and {n_errors:,} of those were "
        f"wrong ({percent(n_errors / n_kept)}%). Of all {n_tested:,}, "
        f"{percent(calibration.wrong.mean())}% were wrong or unfinished."
    )


def _data_sentences(calibration: Calibration) -> Iterator[str]:
    """Say how many questions the fit and the test used, and how many no threshold could keep."""
    n_fitted = calibration.fitted_on
    n_tested = len(calibration.wrong)
    yield (
        f"It was made from {counted(n_fitted + n_tested, 'labelled item')}: {n_fitted:,} to fit "
        f"the chance of being wrong, and {n_tested:,} others to test the threshold."
    )
    n_always_deferred = int(np.isnan(calibration.chance).sum())
    if n_always_deferred:
        yield (
            f"{n_always_deferred:,} of those {n_tested:,} could not be kept by any threshold, "
            "because the answer was unfinished or a score was missing."
        )


def _advise_how_to_pass(calibration: Calibration, risk: float, level: float) -> str:
    """Say how many labels would let a threshold pass, or that more labels are unlikely to help."""
    n_labelled = len(calibration.wrong) + calibration.fitted_on
    candidates = _candidates_with_reliable_rate(calibration)
    if not candidates:
        return _advise_for_best_case(n_labelled, risk, level)

    labels_to_pass: dict[_Candidate, float] = {}
    for candidate in candidates:
        n_kept_to_pass = kept_needed(candidate.error_rate, risk, level)
        if n_kept_to_pass:  # None if no realistic number is enough.
            # Keeping twice as many answers takes twice as many labels.
            labels_to_pass[candidate] = n_kept_to_pass * n_labelled / candidate.n_kept
    if not labels_to_pass:
        return _advise_for_high_error_rate(candidates, risk, level)

    cheapest = min(labels_to_pass, key=lambda candidate: labels_to_pass[candidate])
    # The estimate is rough, and can even be below `n_labelled`, which has just proved too few. So
    # advise at least twice as many labels as the user has.
    n_advised = max(math.ceil(labels_to_pass[cheapest]), 2 * n_labelled)
    return (
        f"There are too few labels. One threshold kept {cheapest.n_kept:,} answers with "
        f"{percent(cheapest.error_rate)}% wrong. If that rate holds, about {n_advised:,} "
        "labelled items would be enough to pass the test. Or raise --risk."
    )


def _advise_for_high_error_rate(candidates: list[_Candidate], risk: float, level: float) -> str:
    """Say what to do if even the best threshold's error rate is near the risk, or above it."""
    best = min(candidates, key=lambda candidate: candidate.error_rate)
    n_errors = round(best.error_rate * best.n_kept)
    # The probability of this many errors or more, if the true error rate equals the risk.
    p_value = bdtrc(n_errors - 1, best.n_kept, risk)
    is_clearly_above_risk = p_value <= 1 - level
    if is_clearly_above_risk:
        return (
            "The model or its scores are too weak for this risk: at the best threshold, "
            f"{percent(best.error_rate)}% of the kept answers were wrong. More labels "
            "are unlikely to help. You need a --risk well above this rate, a better model or "
            "better scores."
        )
    return (
        f"The best threshold kept {best.n_kept:,} answers with {percent(best.error_rate)}% wrong. "
        "That is too close to the risk to tell whether more labels would help. Raise --risk, or "
        "try more labels."
    )


def _candidates_with_reliable_rate(calibration: Calibration) -> list[_Candidate]:
    """Measure each candidate threshold that keeps at least `_MIN_KEPT_FOR_RATE` answers."""
    candidate_thresholds = calibration.thresholds
    kept_counts, error_counts = kept_and_errors(
        calibration.wrong, calibration.chance, candidate_thresholds
    )
    return [
        _Candidate(n_kept, error_rate=n_errors / n_kept)
        for n_kept, n_errors in zip(kept_counts, error_counts, strict=True)
        if n_kept >= _MIN_KEPT_FOR_RATE
    ]


def _advise_for_best_case(n_labelled: int, risk: float, level: float) -> str:
    """Say how many labels are needed even if every tested answer is kept and right."""
    # The search for a threshold starts from two points, and each gets half the significance level.
    alpha = (1 - level) / 2
    # With n kept answers and no error, the p-value is (1 - risk)^n. Solve p-value <= alpha for n.
    fewest_kept = math.ceil(math.log(alpha) / math.log(1 - risk))
    # The questions are split into `PARTS` equal parts, and the test gets all parts but one.
    fewest_labels = math.ceil(fewest_kept * PARTS / (PARTS - 1))
    n_advised = max(fewest_labels, n_labelled + 1)  # `n_labelled` has just proved too few.
    return (
        "There are too few labels. Even if no kept answer is wrong, the test needs "
        f"{fewest_kept:,} kept answers, and so at least {n_advised:,} labelled items. Most "
        "models need several times that."
    )


def counting_sentences(cells: list[ScoredCell]) -> Iterator[str]:
    """Say if the gate uses only a sample of the answers, and how it counts the undecided ones."""
    has_answers_outside_sample = any(cell.unsampled.any() for cell in cells)
    if has_answers_outside_sample:
        yield (
            "Not all answers have a label. The labelled ones are taken as a fair sample. Failed "
            "answers, such as truncated ones, need no label, and are sampled at the same rate."
        )
        if len({cell.task for cell in cells}) > 1:
            yield "The same fraction of every task is used, so that the mix of tasks is unchanged."
    n_undecided = sum(int(cell.undecided.sum()) for cell in cells)
    if n_undecided:
        yield (
            f"The rule could not decide {counted(n_undecided, 'answer')}. Such answers count as "
            "wrong. With verdicts on those from the judge or from labels, the gate may keep more."
        )


def condition_sentences(conditions: GateConditions) -> Iterator[str]:
    """Say for which model, questions and wording the gate's risk is valid."""
    grading_description = conditions.labels
    yield (
        f"The gate is valid for {conditions.model} under the same settings, on questions like the "
        "labelled ones. The gate is only as good as the grading of the labelled answers "
        f"({_how_graded(grading_description)})."
    )
    if len(conditions.tasks) > 1:
        yield "The risk applies to all the tasks together. A single task can exceed it."
    if conditions.wordings:  # The prompt templates. The list is empty if they are unknown.
        yield "Ask in the run's wording, which gate.prompt(question) gives."
    else:
        yield "The gate stores no prompt template. Use the same one as for the labelled questions."


def _how_graded(grading_description: str) -> str:
    """Turn a gate's stored description of its grading into a phrase for the user.

    With the grading rule `paper`, for example:

    - "paper" becomes "by paper".
    - "labels, and else paper" becomes "by your labels where there are any, and otherwise by paper".
    """
    stored_phrase = f"{LABELS}, and else "  # `LABELS` is the word "labels".
    spelled_out = grading_description.replace(
        stored_phrase, "your labels where there are any, and otherwise by "
    )
    return f"by {spelled_out}"
