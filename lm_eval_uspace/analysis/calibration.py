"""Make a gate from labelled answers, and say what it does.

The questions are split in two. On a third of them, a logistic regression is fitted from an answer's
scores to its chance of being wrong. On the others, each candidate threshold on that chance gets an
exact binomial test of whether the share of wrong answers among those kept is within the risk. The
highest threshold that passes is taken. This is Learn then Test (Angelopoulos et al. 2021).

Below, "the fit" and "the test" are these two steps. `gate.py` applies the result.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import compress

import numpy as np

from lm_eval_uspace.analysis.audit import DRAW_RANGE
from lm_eval_uspace.analysis.cell import ScoredCell, StoredAnswer, how_to_complete, why_unfair
from lm_eval_uspace.analysis.gate import Gate
from lm_eval_uspace.analysis.gate_conditions import GateConditions, all_stop_strings, is_json
from lm_eval_uspace.analysis.gate_requests import labelled_values, varying_fields
from lm_eval_uspace.analysis.numbers.fitted import (
    checked_choice,
    feature_names,
    features_of,
    unused_sentences,
)
from lm_eval_uspace.analysis.numbers.shared_sample import counted_in_proportion
from lm_eval_uspace.analysis.questions import question_names, repeat_sentences
from lm_eval_uspace.analysis.read.inputs import ReportInputs
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.analysis.stats.logistic import Logistic, hash_buckets, is_finite
from lm_eval_uspace.analysis.stats.risk import (
    candidate_thresholds,
    highest_passing_threshold,
    kept_and_errors,
    kept_needed,
    p_values,
)
from lm_eval_uspace.analysis.table import RecordedCell
from lm_eval_uspace.data.item import OWN_FILE_PREFIX
from lm_eval_uspace.data.prompts import wording_of
from lm_eval_uspace.store.verdicts import LABELS
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import confidence_level, counted, join_with_and, percent
from lm_eval_uspace.utils.grouping import group_by

PARTS = 3
"""One question in this many goes to the fit, which has few weights. The test needs the rest."""
# When no threshold passes, the advice quotes the best error rate. It ignores thresholds that keep
# fewer answers than this, whose rate is mostly noise.
_FEWEST_TO_JUDGE = 30


@dataclass(frozen=True, eq=False)
class CalibrationData:
    """The answers that a gate is made from. Each field has one entry per answer."""

    features: Floats
    """[answers, features] NaN for an answer that the gate would hand over as unfinished."""
    wrong: Bools
    items: Sequence[tuple[str, str]]
    """The name of the answer's question. All answers to one question have the same name."""
    seeds: Sequence[str]
    """The answer's seed, followed by its id if its question repeats that of another item."""


@dataclass(frozen=True, eq=False)
class Calibration:
    """A fit and its threshold, with the answers that the threshold was tested on."""

    fit: Logistic
    threshold: float | None
    """The highest chance of being wrong that is kept. None if no threshold passed its test."""
    fitted_on: int
    """The number of questions in the fit, each with all its answers."""
    wrong: Bools
    """For each question of the test, whether its one answer is wrong."""
    chance: Floats
    """The fitted chance for each of those answers. NaN for one that is unfinished."""
    thresholds: Floats
    """All thresholds that could have been tested."""

    @property
    def kept(self) -> Bools:
        """The answers of the test that the threshold keeps."""
        if self.threshold is None:
            return np.zeros(len(self.chance), bool)
        return self.chance <= self.threshold

    def evidence(self) -> dict[str, int]:
        """Return the counts that a gate file stores under `evidence`."""
        return {
            "fitted_on": self.fitted_on,
            "tested_on": len(self.wrong),
            "kept": int(self.kept.sum()),
            "wrong_among_kept": int(self.wrong[self.kept].sum()),
        }


def calibrate(data: CalibrationData, risk: float, level: float) -> Calibration:
    """Fit the chance of being wrong, and find the most generous threshold that holds a risk.

    The test's questions influence neither the fit nor the order in which thresholds are tested.

    Args:
        data: The labelled answers.
        risk: The largest share of wrong answers to allow among those kept.
        level: The confidence with which that must hold, such as 0.95.
    """
    # `hash_buckets` gives each name a repeatable random number below its second argument.
    is_for_fit = hash_buckets(data.items, PARTS, "gate") == 0
    training = is_for_fit & is_finite(data.features)
    fit = Logistic.fit(data.features[training], data.wrong[training])
    training_chance = fit.probability(data.features[training])
    # `starts` are the positions in `thresholds` at which a sequence of tests begins.
    thresholds, starts = candidate_thresholds(data.wrong[training], training_chance, risk)

    # A question's answers are not independent, so the test takes only the one with the lowest
    # random draw, whether it is finished or not.
    draws = hash_buckets(list(zip(data.items, data.seeds, strict=True)), DRAW_RANGE, "answer")
    by_question = group_by(np.flatnonzero(~is_for_fit).tolist(), data.items.__getitem__)
    tested = np.array([min(rows, key=draws.__getitem__) for rows in by_question.values()], np.intp)
    chance = fit.probability(data.features[tested])
    kept, errors = kept_and_errors(data.wrong[tested], chance, thresholds)
    passing = highest_passing_threshold(p_values(kept, errors, risk), starts, level)
    return Calibration(
        fit=fit,
        threshold=None if passing is None else float(thresholds[passing]),
        fitted_on=len(set(data.items)) - len(tested),
        wrong=data.wrong[tested],
        chance=chance,
        thresholds=thresholds,
    )


def make_gate(
    cells: list[ScoredCell],
    inputs: ReportInputs,
    *,
    risk: float,
    level: float,
    fit_on: Sequence[str] | None = None,
) -> tuple[Gate, list[str]]:
    """Return a gate, and the sentences that describe it.

    Args:
        cells: One model's cells among `inputs`.
        inputs: All that was read.
        risk: The largest share of wrong answers to allow among those kept.
        level: The confidence with which that must hold.
        fit_on: The names of the scores to fit on, from `--scores`. None for the default choice.
    """
    # The cells that come from run folders, each with the facts about its run.
    recorded = inputs.table.recorded(cells)
    _check_cells(cells, recorded)
    # `fit_on` is checked, and spelt as the cells spell it. None stays None.
    chosen = checked_choice(inputs.table, cells, fit_on)
    names = feature_names(cells, chosen)
    calibration = calibrate(calibration_data(cells, names), risk, level)
    conditions = _conditions(cells, recorded)
    budgets = _budgets(cells)
    # `can_be_kept` is a mask of the answers that look finished to a gate in service.
    finished_lengths = np.concatenate([cell.length[cell.can_be_kept] for cell in cells])
    longest_finished = int(np.nanmax(finished_lengths, initial=0))
    fit = {name: value for name, value in vars(calibration.fit).items() if value is not None}
    fields = {
        "risk": risk,
        "level": level,
        "holds_for": asdict(conditions),
        "scores": names,
        # The scores in which higher means surer, so that the gate must negate them.
        "confidence": [name for name in names if name.lower() in inputs.negated],
        "columns": inputs.columns,
        "fit": {name: np.asarray(value).tolist() for name, value in fit.items()},
        "threshold": calibration.threshold,
        "budgets": budgets,
        # A longer answer would have been truncated here, so the tests say nothing of one.
        "longest": max(*budgets, longest_finished) if budgets else None,
        # All known units are equal, and an unknown one is "". So `max` picks the known one.
        "length_unit": max(cell.info.unit for cell in cells),
        "evidence": calibration.evidence(),
    }
    formulas = _formulas(cells, names)
    if formulas:
        fields["formulas"] = formulas
    sentences = [
        *_result_sentences(calibration, risk, level),
        *_counting_sentences(cells),
        *repeat_sentences(cells),
        f"It reads {join_with_and([*names, 'length'])}.",
        *(
            f"A service needs the score {name} from {formula['source']}, in this version."
            for name, formula in formulas.items()
        ),
        *unused_sentences(cells, chosen),
        *_condition_sentences(conditions),
    ]
    return Gate(fields), sentences


def _formulas(cells: list[ScoredCell], names: list[str]) -> dict[str, dict[str, str]]:
    """Return the version and source of each user's formula among a gate's scores."""
    formulas = {}
    for cell in cells:
        for name, formula in cell.info.formulas.items():
            if name in names:
                formulas[name] = {"source": formula.source, "version": formula.version}
    return formulas


def calibration_data(cells: list[ScoredCell], names: list[str]) -> CalibrationData:
    """Return the answers that count in some cells, with the named scores as their features.

    No grader sees a reply in service. So a gate can keep one in which a grader would find no
    answer, or could not decide. Such answers are therefore tested like any other, as wrong.
    """
    features, wrong = [], []
    items: list[tuple[str, str]] = []
    seeds = []
    # For each cell, a mask of the rows that count, thinned out to the same share in every task.
    counted_rows = counted_in_proportion(cells)
    for cell, questions in question_names(cells).items():
        cell_features = np.where(cell.can_be_kept[:, None], features_of(cell, names), np.nan)
        features.append(cell_features[counted_rows[cell]])
        wrong.append(cell.wrong[counted_rows[cell]])
        for row in np.flatnonzero(counted_rows[cell]):
            item = cell.matched_ids[row]
            # A question that is asked under several ids is named after only one of them.
            is_repeat = item != questions[row].matched_id
            items.append(questions[row])
            seeds.append(f"{cell.seed} {item}" if is_repeat else cell.seed)
    return CalibrationData(np.concatenate(features), np.concatenate(wrong), items, seeds)


def _check_cells(cells: list[ScoredCell], recorded: list[RecordedCell]) -> None:
    """Refuse answers that are no sound basis for one gate."""
    if not any(cell.n_scored or cell.n_missing for cell in cells):
        raise UspaceError(
            "No answer here is finished and has a verdict. `uspace report` shows their statuses, "
            "and `uspace grade --labels` stores your own verdicts."
        )
    if any(cell.lacks_many for cell in cells):
        raise UspaceError(f"No gate is made: {why_unfair(cells)}. {how_to_complete(cells)}")
    if len({cell.info.unit for cell in cells} - {""}) > 1:
        raise UspaceError(
            "No gate is made: some of these lengths are in tokens, and some in characters. Name "
            "only the run folders, or only the logs."
        )
    folders = {facts.run.settings.fingerprint: str(facts.run.path) for _, facts in recorded}
    if len(folders) > 1:
        raise UspaceError(
            "A gate holds for one set of settings, and these tasks each brought their own. Name "
            f"one run folder: {', '.join(folders.values())}."
        )


def _conditions(cells: list[ScoredCell], recorded: list[RecordedCell]) -> GateConditions:
    """Return the model, settings and wordings for which the gate's risk holds.

    `recorded` are the cells that come from run folders. Without any, as for a score table, only
    the names of the model, tasks and rules are known.
    """
    tasks = list(dict.fromkeys(cell.task for cell in cells))
    rules = []
    for cell in cells:
        rule = cell.info.rule or "the table's own"
        rules.append(f"{LABELS}, and else {rule}" if cell.info.uses_labels else rule)
    labels = join_with_and(dict.fromkeys(rules))
    if not recorded:
        return GateConditions(
            model=cells[0].model,
            settings=None,
            tasks=tasks,
            labels=labels,
            wordings=[],
            is_named=cells[0].info.is_named,
        )
    wordings = set()
    thinks = set()
    are_json = set()
    endings = []
    items = []
    for cell in cells:
        for answer in compress(cell.answers, cell.scored):
            wordings.update(_wordings(answer))
            thinks.add(answer.thinks)
            are_json.add(is_json(answer.text))
            items.append(answer.item)
            if answer.ending:
                endings.append(answer.ending)
    run = recorded[0].facts.run
    origin = run.origin
    stop_strings = all_stop_strings(run.settings)
    score_stop_token = {ending.scores_stop_token(stop_strings) for ending in endings} - {None}
    return GateConditions(
        model=origin.model,
        settings=run.settings.to_json(),
        tasks=tasks,
        labels=labels,
        wordings=sorted(wordings),
        served_model=origin.served_model,
        requests=labelled_values(origin, items),
        varying_fields=varying_fields(run),
        # Each of these three is a condition only if the answers agree on it.
        thinks=thinks.pop() if len(thinks) == 1 else None,
        is_json=are_json.pop() if len(are_json) == 1 else None,
        scores_stop_token=score_stop_token.pop() if len(score_stop_token) == 1 else None,
    )


def _wordings(answer: StoredAnswer) -> list[tuple[str, str]]:
    """Return the (kind of question, wording) pairs that an answer may have been asked in.

    The list is empty if the wording is not known, as for a built-in task.
    """
    cell = answer.cell
    kind = answer.item.kind
    if not cell.task.startswith("uspace_"):
        return []
    if "requests" in cell.run.manifest:  # It was imported, together with what was sent.
        sent = cell.run.origin.requests.get("wording", ())
        templates = [wording for sent_kind, wording in sent if sent_kind == kind]
        return [(kind, wording) for wording in templates if "{question}" in wording]
    # Imported answers to a benchmark are taken to be in its standard wording. For a user's own
    # questions there is no such standard, so the wording is unknown unless the user gave it.
    is_users_file = cell.items.source.startswith(OWN_FILE_PREFIX)
    if is_users_file and cell.run.settings.imported_from and not cell.items.wording:
        return []
    return [(kind, wording_of(answer.item, cell.items.wording))]


def _budgets(cells: list[ScoredCell]) -> list[int]:
    """Return the lengths at which answers are cut off.

    A run's settings state them. A score table has no settings, so the length of a cell's longest
    truncated answer is taken too.
    """
    budgets = set()
    for cell in cells:
        budgets.add(int(np.nanmax(cell.length[cell.truncated], initial=0)))
        budgets.update(each.cell.run.settings.budget(each.item.kind) for each in cell.answers)
    return sorted(budgets - {0})


def _result_sentences(calibration: Calibration, risk: float, level: float) -> Iterator[str]:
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


def _counting_sentences(cells: list[ScoredCell]) -> Iterator[str]:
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


def _condition_sentences(conditions: GateConditions) -> Iterator[str]:
    yield (
        f"It holds for {conditions.model} under the same settings, on questions like those of "
        f"{join_with_and(conditions.tasks)}, and is only as good as the labels "
        f"({conditions.labels})."
    )
    if len(conditions.tasks) > 1:
        yield "The risk is that of the tasks' mixture. On one of them alone it can be higher."
    if conditions.wordings:
        yield "Ask in the run's wording, which gate.prompt(question) gives."
    else:
        yield "It does not know the wording: ask just as the labelled questions were asked."
