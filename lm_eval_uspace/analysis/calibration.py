"""Making a gate from labelled answers, and saying what it does."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import compress

import numpy as np

from lm_eval_uspace.analysis.gate import Gate
from lm_eval_uspace.analysis.gate_conditions import GateConditions
from lm_eval_uspace.analysis.numbers.fitted import (
    checked_choice,
    feature_names,
    features_of,
    unused_sentences,
)
from lm_eval_uspace.analysis.read.inputs import ReportInputs
from lm_eval_uspace.analysis.scored import (
    Answer,
    ScoredCell,
    how_to_complete,
    question_names,
    repeat_sentences,
    why_unfair,
)
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.analysis.stats.logistic import Logistic, is_finite, shares_of
from lm_eval_uspace.analysis.stats.risk import (
    candidates,
    kept_and_errors,
    kept_needed,
    most_generous,
    p_values,
)
from lm_eval_uspace.data.item import OWN_FILE_PREFIX
from lm_eval_uspace.data.prompts import WORDINGS
from lm_eval_uspace.grading.verdict import UNGRADED
from lm_eval_uspace.store.verdicts import LABELS
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import confidence_level, counted, join_with_and, percent
from lm_eval_uspace.utils.grouping import group_by

# One item in this many is for the fit. A dozen weights need fewer labels than the test does.
PARTS = 3
# In saying what a model could do at best, a threshold must keep this many to count.
_FEWEST_TO_JUDGE = 30


@dataclass(frozen=True, eq=False)
class CalibrationData:
    """Answers with their features, which are NaN for one that is unfinished."""

    features: Floats
    wrong: Bools
    items: list[tuple[str, str]]
    """Each answer's question, which other seeds and ids may share."""
    seeds: list[str]
    """What tells the answers to one question apart."""


@dataclass(frozen=True, eq=False)
class Calibration:
    fit: Logistic
    threshold: float | None
    fitted_on: int
    """Items, each with all its answers."""
    wrong: Bools
    """Of the one answer to each item that the threshold was tested on."""
    chance: Floats
    thresholds: Floats

    def evidence(self) -> dict[str, int]:
        kept = self.chance <= (-1 if self.threshold is None else self.threshold)
        return {
            "fitted_on": self.fitted_on,
            "tested_on": len(self.wrong),
            "kept": int(kept.sum()),
            "wrong_among_kept": int(self.wrong[kept].sum()),
        }


def calibrate(labelled: CalibrationData, risk: float, confidence: float) -> Calibration:
    """Nothing of the items that are tested on enters the fit, or the order of the tests."""
    features, wrong, items = labelled.features, labelled.wrong, labelled.items
    for_fit = shares_of(items, PARTS, "gate") == 0
    seen = for_fit & is_finite(features)
    fit = Logistic.fit(features[seen], wrong[seen])
    thresholds, starts = candidates(wrong[seen], fit.probability(features[seen]), risk)
    # An item's answers are not independent, so one is drawn, whether it is finished or not.
    draws = shares_of(list(zip(items, labelled.seeds, strict=True)), 2**40, "answer")
    by_item = group_by(np.flatnonzero(~for_fit).tolist(), items.__getitem__)
    rows = np.array([min(own, key=draws.__getitem__) for own in by_item.values()], np.intp)
    chance = fit.probability(features[rows])
    p = p_values(*kept_and_errors(wrong[rows], chance, thresholds), risk)
    place = most_generous(p, starts, confidence)
    threshold = None if place is None else float(thresholds[place])
    return Calibration(fit, threshold, len(set(items)) - len(rows), wrong[rows], chance, thresholds)


def make_gate(
    cells: list[ScoredCell],
    inputs: ReportInputs,
    risk: float,
    confidence: float,
    fit_on: Sequence[str] | None = None,
) -> tuple[Gate, list[str]]:
    """The gate for one model's cells among `inputs`, and what to say of it."""
    if any(cell.lacks_many for cell in cells):
        raise UspaceError(f"No gate is made: {why_unfair(cells)}. {how_to_complete(cells)}")
    chosen = checked_choice(cells, fit_on)
    names = feature_names(cells, chosen)
    found = calibrate(_labelled(cells, names), risk, confidence)
    fit = {name: value for name, value in vars(found.fit).items() if value is not None}
    promise, budgets = _promise(cells), _budgets(cells)
    seen = [int(cell.length[cell.scored].max(initial=0)) for cell in cells]
    fields = {
        "risk": risk,
        "level": confidence,
        "holds_for": asdict(promise),
        "scores": names,
        "confidence": [name for name in names if name.lower() in inputs.negated],
        "columns": inputs.columns,
        "fit": {name: np.asarray(value).tolist() for name, value in fit.items()},
        "threshold": found.threshold,
        "budgets": budgets,
        # A longer answer would have been truncated here, so the tests say nothing of one.
        "longest": max(*budgets, *seen) if budgets else None,
        "evidence": found.evidence(),
    }
    return Gate(fields), [
        *_sentences(found, risk, confidence),
        *repeat_sentences(cells),
        f"It reads {join_with_and([*names, 'length'])}.",
        *unused_sentences(cells, chosen),
        *_conditions(promise),
    ]


def _labelled(cells: list[ScoredCell], names: list[str]) -> CalibrationData:
    rows = [(cell, row) for cell in cells for row in np.flatnonzero(cell.status != UNGRADED)]
    if not any(cell.n_scored for cell in cells):
        raise UspaceError(
            "No answer here is finished and has a verdict. `uspace report` shows their statuses, "
            "and `uspace grade --labels` stores your own verdicts."
        )
    # No grader sees a reply of `ask`, so the gate can keep one in which none would find an
    # answer. Such answers are therefore tested like any other, as wrong.
    features = [
        np.where(np.isin(c.status, ("scored", "no_answer"))[:, None], features_of(c, names), np.nan)
        for c in cells
    ]
    questions = question_names(cells)
    labelled = np.concatenate([cell.status != UNGRADED for cell in cells])
    return CalibrationData(
        np.concatenate(features)[labelled],
        np.concatenate([cell.wrong for cell in cells])[labelled],
        [questions[cell][row] for cell, row in rows],
        [
            cell.seed + f" {cell.ids[row]}" * (cell.ids[row] != questions[cell][row][1])
            for cell, row in rows
        ],
    )


def _promise(cells: list[ScoredCell]) -> GateConditions:
    tasks = list(dict.fromkeys(cell.task for cell in cells))
    if not (facts := [cell.facts for cell in cells if cell.facts]):
        return GateConditions(cells[0].model, None, tasks, "the table's own", [], cells[0].is_named)
    rules = [
        f"{LABELS}, and else {one.base_rule}" if one.rule == LABELS else one.rule for one in facts
    ]
    finished = [one for c in cells for one in compress(c.answers, c.scored)]
    thinks = {answer.thinks for answer in finished}
    origin = facts[0].run.origin
    return GateConditions(
        model=origin.model,
        settings=origin.settings,
        tasks=tasks,
        labels=join_with_and(dict.fromkeys(rules)),
        wordings=sorted({wording for answer in finished for wording in _wordings(answer)}),
        served_model=origin.served_model,
        requests=origin.requests,
        thinks=thinks.pop() if len(thinks) == 1 else None,
    )


def _wordings(answer: Answer) -> list[tuple[str, str]]:
    """The templates that the answer may have been asked in, each with its kind of question."""
    cell, kind = answer.cell, answer.item.kind
    if not cell.task.startswith("uspace_"):
        return []
    if "requests" in cell.run.manifest:
        sent = cell.run.origin.requests.get("wording", ())
        return [(own, wording) for own, wording in sent if own == kind and "{question}" in wording]
    # A benchmark has its prompt. Of a user's own questions, only the user knows how they were put.
    is_own = cell.items.source.startswith(OWN_FILE_PREFIX)
    if is_own and cell.run.settings.imported_from and not cell.items.wording:
        return []
    return [(kind, cell.items.wording or WORDINGS[kind])]


def _budgets(cells: list[ScoredCell]) -> list[int]:
    """The lengths at which answers are cut off. A table shows them only in its truncated rows."""
    budgets = {int(np.nanmax(cell.length[cell.truncated], initial=0)) for cell in cells}
    answers = (answer for cell in cells for answer in cell.answers)
    budgets |= {answer.cell.run.settings.budget(answer.item.kind) for answer in answers}
    return sorted(budgets - {0})


def _sentences(found: Calibration, risk: float, confidence: float) -> Iterator[str]:
    fitted, tested, kept, errors = found.evidence().values()
    if found.threshold is None:
        yield (
            "This gate keeps nothing: no threshold shows, with "
            f"{confidence_level(confidence)} confidence, "
            f"that at most {confidence_level(risk)} of the kept answers are wrong."
        )
        yield _what_is_needed(found, risk, confidence)
    else:
        yield (
            f"This gate keeps {percent(kept / tested)}% of the answers, and hands the rest to a "
            f"person. With {confidence_level(confidence)} confidence, at most "
            f"{confidence_level(risk)} of the answers "
            "that it keeps are wrong."
        )
        yield (
            f"In the test it kept {kept:,} of {tested:,} answers, and {errors:,} of those were "
            f"wrong ({percent(errors / kept)}%). Of all {tested:,}, "
            f"{percent(found.wrong.mean())}% were wrong or unfinished."
        )
    yield (
        f"{counted(fitted + tested, 'labelled item')} stand behind it: {fitted:,} to fit "
        "the chance "
        f"of being wrong, and {tested:,} others to test the threshold."
    )
    if lacking := int(np.isnan(found.chance).sum()):
        yield f"{lacking:,} of those {tested:,} were handed over as unfinished or lacking a score."


def _what_is_needed(found: Calibration, risk: float, confidence: float) -> str:
    kept, errors = kept_and_errors(found.wrong, found.chance, found.thresholds)
    total = len(found.wrong) + found.fitted_on
    fewest = math.ceil(math.log((1 - confidence) / 2) / math.log(1 - risk))
    judged = np.flatnonzero(kept >= _FEWEST_TO_JUDGE)
    if not len(judged):
        least = max(math.ceil(fewest * PARTS / (PARTS - 1)), total + 1)
        return (
            f"There are too few labels. Even with no error among them, the test needs {fewest:,} "
            f"kept answers, and so at least {least:,} labelled "
            "items. Most models need several times that."
        )
    rates = errors[judged] / kept[judged]
    needs = [
        (needed * total / kept[place], place)
        for place, rate in zip(judged, rates, strict=True)
        if (needed := kept_needed(rate, risk, confidence))
    ]
    if not needs:
        return (
            f"The model is too weak for this risk, or its scores are: at the best threshold, "
            f"{percent(rates.min())}% of the kept answers were wrong. More labels are unlikely to "
            "help. That needs a --risk well above this rate, a better model or better scores."
        )
    labels, place = min(needs)
    return (
        f"There are too few labels. One threshold kept {kept[place]:,} answers with "
        f"{percent(errors[place] / kept[place])}% wrong. If that rate holds, about "
        f"{max(math.ceil(labels), 2 * total):,} labelled items would show it. Or raise --risk."
    )


def _conditions(promise: GateConditions) -> Iterator[str]:
    yield (
        f"It holds for {promise.model} under the same settings, on questions like those of "
        f"{join_with_and(promise.tasks)}, and is only as good as the labels ({promise.labels})."
    )
    if len(promise.tasks) > 1:
        yield "The risk is that of the tasks' mixture. On one of them alone it can be higher."
    if promise.wordings:
        yield "Ask in the run's wording, which gate.prompt(question) gives."
    else:
        yield "It does not know the wording: ask just as the labelled questions were asked."
