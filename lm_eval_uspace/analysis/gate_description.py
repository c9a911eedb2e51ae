"""The sentences in which `uspace calibrate` describes a new gate.

`gate_threshold.py` makes a gate in two steps. *The fit* uses some of the questions to learn an
answer's chance of being wrong. *The test* uses the other questions to choose a threshold on that
chance. A threshold passes if a binomial test shows, at the confidence `level` (such as 0.95), that
the error rate of the kept answers is at most `risk`.

The arrays `wrong`, `chance` and `kept` of a `Calibration` have one entry for each tested answer.
The test uses one answer per question, so a count of tested answers is also a count of items.
`Calibration.fitted_on` is the number of questions that were assigned to the fit.
"""

import math
from collections.abc import Iterator

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.gate_conditions import GateConditions
from lm_eval_uspace.analysis.gate_threshold import PARTS, Calibration
from lm_eval_uspace.analysis.stats.risk import (
    kept_and_errors,
    kept_needed,
)
from lm_eval_uspace.store.labels import LABELS
from lm_eval_uspace.utils.formatting import counted, percent, percent_with_symbol

# When no threshold passes, the advice is based on the thresholds' error rates. It ignores any
# threshold that keeps fewer answers than this, because such a rate is mostly noise.
_MIN_KEPT_FOR_RATE = 30


def result_sentences(calibration: Calibration, risk: float, level: float) -> Iterator[str]:
    """Say how many answers the gate keeps, and how much data it was fitted and tested on."""
    fitted = calibration.fitted_on
    tested = len(calibration.wrong)
    kept = int(calibration.kept.sum())
    errors = int(calibration.wrong[calibration.kept].sum())
    if calibration.threshold is None:
        yield (
            f"This gate keeps nothing: no threshold shows, with {percent_with_symbol(level)} "
            f"confidence, that at most {percent_with_symbol(risk)} of the kept answers are wrong."
        )
        yield _what_is_needed(calibration, risk, level)
    else:
        yield (
            f"This gate keeps {percent(kept / tested)}% of the answers, and hands the rest to a "
            f"person. With {percent_with_symbol(level)} confidence, at most "
            f"{percent_with_symbol(risk)} of the answers that it keeps are wrong."
        )
        yield (
            f"In the test it kept {kept:,} of {tested:,} answers, and {errors:,} of those were "
            f"wrong ({percent(errors / kept)}%). Of all {tested:,}, "
            f"{percent(calibration.wrong.mean())}% were wrong or unfinished."
        )
    yield (
        f"It was made from {counted(fitted + tested, 'labelled item')}: {fitted:,} to fit the "
        f"chance of being wrong, and {tested:,} others to test the threshold."
    )
    # The chance is NaN for an answer that is unfinished or lacks a score. It is never kept.
    if deferred := int(np.isnan(calibration.chance).sum()):
        yield f"{deferred:,} of those {tested:,} were handed over as unfinished or lacking a score."


def counting_sentences(cells: list[ScoredCell]) -> Iterator[str]:
    """Say how answers without a verdict were counted."""
    # `unsampled` marks the answers outside the labelled sample.
    if any(cell.unsampled.any() for cell in cells):
        yield (
            "Not all answers have a label. The labelled ones are taken as a fair sample. Failed "
            "answers, such as truncated ones, need no label, and are sampled at the same rate."
        )
        if len({cell.task for cell in cells}) > 1:
            yield "The same fraction of every task is used, so that the mix of tasks is unchanged."
    if undecided := sum(int(cell.undecided.sum()) for cell in cells):
        yield (
            f"The rule could not decide {counted(undecided, 'answer')}, which count as wrong. With "
            "verdicts on those from the judge or from labels, the gate may keep more."
        )


def _what_is_needed(calibration: Calibration, risk: float, level: float) -> str:
    """Say what a gate that keeps nothing would need: more labels, or a better model."""
    # Both arrays have one count for each candidate threshold.
    kept, errors = kept_and_errors(calibration.wrong, calibration.chance, calibration.thresholds)
    labelled = len(calibration.wrong) + calibration.fitted_on
    usable_indices = np.flatnonzero(kept >= _MIN_KEPT_FOR_RATE)
    if not len(usable_indices):
        # No error rate is reliable, so advise the fewest labels that could pass in the best case.
        # The test searches the thresholds twice, from two different starting points. Each search
        # gets half of the significance level (a Bonferroni correction).
        alpha = (1 - level) / 2
        # With n kept answers and no error, the p-value is (1 - risk)^n. It must be at most alpha.
        fewest_kept = math.ceil(math.log(alpha) / math.log(1 - risk))
        # The questions are split into `PARTS` equal parts, and the test gets all parts but one.
        fewest_labels = math.ceil(fewest_kept * PARTS / (PARTS - 1))
        fewest_labels = max(fewest_labels, labelled + 1)  # Always advise more than the user has.
        return (
            "There are too few labels. Even with no error among them, the test needs "
            f"{fewest_kept:,} kept answers, and so at least {fewest_labels:,} labelled items. Most "
            "models need several times that."
        )
    error_rates = {index: errors[index] / kept[index] for index in usable_indices}
    labels_needed = {}  # For each threshold's index, about how many labels it needs to pass.
    for index, rate in error_rates.items():
        # The number of kept answers with which this error rate would pass the test. It is None if
        # no realistic number is enough.
        if needed := kept_needed(rate, risk, level):
            # The kept answers grow in proportion to the labels, so twice as many kept answers take
            # twice as many labels.
            labels_needed[index] = needed * labelled / kept[index]
    if not labels_needed:
        return (
            "The model or its scores are too weak for this risk: at the best threshold, "
            f"{percent(min(error_rates.values()))}% of the kept answers were wrong. More labels "
            "are unlikely to help. You need a --risk well above this rate, a better model or "
            "better scores."
        )
    best = min(labels_needed, key=lambda index: labels_needed[index])
    # The estimate is rough, and can even be below `labelled`, which has just proved too few. So
    # advise at least twice as many labels as the user has.
    labels_advised = max(math.ceil(labels_needed[best]), 2 * labelled)
    return (
        f"There are too few labels. One threshold kept {kept[best]:,} answers with "
        f"{percent(error_rates[best])}% wrong. If that rate holds, about {labels_advised:,} "
        "labelled items would be enough to pass the test. Or raise --risk."
    )


def condition_sentences(conditions: GateConditions) -> Iterator[str]:
    """Say for which model, questions and wording the gate's risk is valid."""
    # The field `labels` is a phrase that says how the answers were graded, such as "careful".
    graded_by = _spell_out_grading(conditions.labels)
    yield (
        f"The gate is valid for {conditions.model} under the same settings, on questions like the "
        f"labelled ones. It is only as good as the grading of their answers (by {graded_by})."
    )
    if len(conditions.tasks) > 1:
        yield "The risk applies to all the tasks together. A single task can exceed it."
    if conditions.wordings:  # The prompt templates. The list is empty if they are unknown.
        yield "Ask in the run's wording, which gate.prompt(question) gives."
    else:
        yield "The gate stores no prompt template. Use the same one as for the labelled questions."


def _spell_out_grading(grading: str) -> str:
    """Reword a gate's stored description of its grading, so that it can follow "graded by".

    "labels, and else careful" becomes "your labels where there are any, and otherwise by careful".
    A rule's name alone, such as "careful", is unchanged.
    """
    stored_phrase = f"{LABELS}, and else "
    return grading.replace(stored_phrase, "your labels where there are any, and otherwise by ")
