"""The sentences in which `uspace calibrate` describes a new gate.

"The fit" and "the test" are the two steps of `gate_threshold.py`: fitting the chance of being wrong
on some questions, and testing thresholds on the others.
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
from lm_eval_uspace.utils.formatting import confidence_level, counted, percent

# When no threshold passes, the advice quotes the best error rate. It ignores thresholds that keep
# fewer answers than this, whose rate is mostly noise.
_FEWEST_TO_JUDGE = 30


def result_sentences(calibration: Calibration, risk: float, level: float) -> Iterator[str]:
    """Say what the gate keeps, and what stands behind that."""
    fitted = calibration.fitted_on
    tested = len(calibration.wrong)
    kept = int(calibration.kept.sum())
    errors = int(calibration.wrong[calibration.kept].sum())
    if calibration.threshold is None:
        yield (
            f"This gate keeps nothing: no threshold shows, with {confidence_level(level)} "
            f"confidence, that at most {confidence_level(risk)} of the kept answers are wrong."
        )
        yield _what_is_needed(calibration, risk, level)
    else:
        yield (
            f"This gate keeps {percent(kept / tested)}% of the answers, and hands the rest to a "
            f"person. With {confidence_level(level)} confidence, at most {confidence_level(risk)} "
            "of the answers that it keeps are wrong."
        )
        yield (
            f"In the test it kept {kept:,} of {tested:,} answers, and {errors:,} of those were "
            f"wrong ({percent(errors / kept)}%). Of all {tested:,}, "
            f"{percent(calibration.wrong.mean())}% were wrong or unfinished."
        )
    yield (
        f"{counted(fitted + tested, 'labelled item')} stand behind it: {fitted:,} to fit the "
        f"chance of being wrong, and {tested:,} others to test the threshold."
    )
    if deferred := int(np.isnan(calibration.chance).sum()):
        yield f"{deferred:,} of those {tested:,} were handed over as unfinished or lacking a score."


def counting_sentences(cells: list[ScoredCell]) -> Iterator[str]:
    """Say how answers without a verdict were counted."""
    if any(cell.unsampled.any() for cell in cells):
        yield (
            "Not all answers have a label. The labelled ones are taken as a fair sample, with the "
            "model's failures in proportion."
        )
        if len({cell.task for cell in cells}) > 1:
            yield "So that each task keeps its weight, the same share of each is used."
    if undecided := sum(int(cell.undecided.sum()) for cell in cells):
        yield (
            f"The rule could not decide {counted(undecided, 'answer')}, which count as wrong. With "
            "verdicts on those from the judge or from labels, the gate may keep more."
        )


def _what_is_needed(calibration: Calibration, risk: float, level: float) -> str:
    """Say what a gate that keeps nothing would need: more labels, or a better model."""
    kept, errors = kept_and_errors(calibration.wrong, calibration.chance, calibration.thresholds)
    labelled = len(calibration.wrong) + calibration.fitted_on
    large_enough = np.flatnonzero(kept >= _FEWEST_TO_JUDGE)
    if not len(large_enough):
        # There are two sequences of tests, so each may err with a chance of (1 - level) / 2. With
        # n kept answers and no error, the p-value is (1 - risk)^n, which must be below that.
        fewest_kept = math.ceil(math.log((1 - level) / 2) / math.log(1 - risk))
        # Only PARTS - 1 of every PARTS questions go to the test.
        fewest_labels = max(math.ceil(fewest_kept * PARTS / (PARTS - 1)), labelled + 1)
        return (
            "There are too few labels. Even with no error among them, the test needs "
            f"{fewest_kept:,} kept answers, and so at least {fewest_labels:,} labelled items. Most "
            "models need several times that."
        )
    error_rates = {place: errors[place] / kept[place] for place in large_enough}
    labels_needed = {}
    for place, rate in error_rates.items():
        if needed := kept_needed(rate, risk, level):
            # Scale the labels up by the factor by which the kept answers must grow.
            labels_needed[place] = needed * labelled / kept[place]
    if not labels_needed:
        return (
            "The model is too weak for this risk, or its scores are: at the best threshold, "
            f"{percent(min(error_rates.values()))}% of the kept answers were wrong. More labels "
            "are unlikely to help. That needs a --risk well above this rate, a better model or "
            "better scores."
        )
    best = min(labels_needed, key=labels_needed.__getitem__)
    # The estimate is rough, and the present labels were too few. So advise at least twice as many.
    labels_advised = max(math.ceil(labels_needed[best]), 2 * labelled)
    return (
        f"There are too few labels. One threshold kept {kept[best]:,} answers with "
        f"{percent(error_rates[best])}% wrong. If that rate holds, about "
        f"{labels_advised:,} labelled items would show it. Or "
        "raise --risk."
    )


def condition_sentences(conditions: GateConditions) -> Iterator[str]:
    # The gate's file says "labels, and else careful" if labels overrule the rule `careful`.
    graders = conditions.labels.replace(f"{LABELS}, and else ", "your labels, or without one by ")
    yield (
        f"It holds for {conditions.model} under the same settings, on questions like the ones that "
        f"it was made from. It is only as good as the grading of their answers (by {graders})."
    )
    if len(conditions.tasks) > 1:
        yield "The risk is that of the tasks' mixture. On one of them alone it can be higher."
    if conditions.wordings:
        yield "Ask in the run's wording, which gate.prompt(question) gives."
    else:
        yield "It does not know the wording: ask just as the labelled questions were asked."
