"""Calibrate a gate: make it from graded answers, and describe it to the user.

This module gathers the answers, and the conditions under which the gate is valid.
`gate_threshold.py` learns to predict the probability that an answer is wrong, and chooses the
highest probability that the gate keeps. `gate_description.py` writes the description, and `gate.py`
applies the gate to new answers.

An answer is *finished* if it looks complete before grading. A truncated answer is not, for example.
"""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import compress
from typing import TypeVar

import numpy as np

from lm_eval_uspace.analysis.cell import (
    ScoredCell,
    StoredAnswer,
    describe_how_to_complete,
    describe_lacking_answers,
)
from lm_eval_uspace.analysis.gate import Gate
from lm_eval_uspace.analysis.gate_conditions import GateConditions, all_stop_strings, is_json_object
from lm_eval_uspace.analysis.gate_description import (
    condition_sentences,
    counting_sentences,
    result_sentences,
)
from lm_eval_uspace.analysis.gate_requests import labelled_values, varying_fields
from lm_eval_uspace.analysis.gate_threshold import CalibrationData, calibrate
from lm_eval_uspace.analysis.numbers.fitted import (
    check_chosen_scores,
    feature_names,
    features_of,
    unused_score_sentences,
)
from lm_eval_uspace.analysis.numbers.shared_sample import counted_in_proportion
from lm_eval_uspace.analysis.questions import QuestionName, question_names, repeat_sentences
from lm_eval_uspace.analysis.read.inputs import ReportInputs
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.stats.logistic import Logistic
from lm_eval_uspace.analysis.table import RunFolderCell
from lm_eval_uspace.data.item import OWN_FILE_PREFIX
from lm_eval_uspace.data.prompts import wording_of
from lm_eval_uspace.store.trace import AnswerOrigin
from lm_eval_uspace.store.verdicts import LABELS
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import join_with_and

Value = TypeVar("Value")

_UNKNOWN_UNIT = ""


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
        cells: The cells to make the gate from. They must all belong to one model.
        inputs: The answer table that holds the cells, and the user's options for reading it.
        risk: The largest share of wrong answers to allow among those kept.
        level: The confidence level for that limit, such as 0.95.
        fit_on: The scores that the gate should read, as the user typed them in `--scores`. None
            selects the default scores. The gate always reads the length too.
    """
    run_folder_cells = inputs.table.run_folder_cells(cells)
    _check_cells(cells, run_folder_cells)
    user_choice = check_chosen_scores(inputs.table, cells, fit_on)  # None if `fit_on` is None.
    score_names = feature_names(cells, user_choice)  # These never include the length.
    calibration = calibrate(calibration_data(cells, score_names), risk, level)
    conditions = _conditions(cells, run_folder_cells)
    budgets = _budgets(cells)
    formula_records = _formula_records(cells, score_names)

    fields = {
        "risk": risk,
        "level": level,
        "holds_for": asdict(conditions),
        "scores": score_names,
        # The gate negates the scores that the user listed in `--confidence` (kept in lower case).
        "confidence": [name for name in score_names if name.lower() in inputs.negated_scores],
        "columns": inputs.columns,  # The user's names for our columns, from `--column`.
        "fit": _regression_parameters(calibration.fit),
        "threshold": calibration.threshold,
        "budgets": budgets,
        "longest": _length_limit(cells, budgets),
        "length_unit": _shared_value(_known_length_units(cells)) or _UNKNOWN_UNIT,
        "evidence": calibration.evidence(),  # The counts from the threshold's test.
    }
    if formula_records:
        fields["formulas"] = formula_records
    sentences = [
        *result_sentences(calibration, risk, level),
        *counting_sentences(cells),
        *repeat_sentences(cells),
        *_score_sentences(score_names, formula_records),
        *unused_score_sentences(cells, user_choice),
        *condition_sentences(conditions),
    ]
    return Gate(fields), sentences


def _check_cells(cells: list[ScoredCell], run_folder_cells: list[RunFolderCell]) -> None:
    """Raise an `UspaceError` if these cells cannot be used to make a single gate."""
    has_scored_answers = any(cell.n_scored for cell in cells)
    has_broken_off_requests = any(cell.n_missing for cell in cells)
    # This error advises the user to add labels, which would not help if requests broke off.
    if not has_scored_answers and not has_broken_off_requests:
        raise UspaceError(
            "No answer here is finished and has a verdict. `uspace report` shows their statuses, "
            "and `uspace grade --labels` stores your own verdicts."
        )
    if any(cell.lacks_many_answers for cell in cells):
        raise UspaceError(
            f"No gate is made: {describe_lacking_answers(cells)}. {describe_how_to_complete(cells)}"
        )
    if len(_known_length_units(cells)) > 1:
        raise UspaceError(
            "No gate is made: some of these lengths are in tokens, and some in characters. Name "
            "only the run folders, or only the logs."
        )
    # Folders with the same settings, such as shards, have one fingerprint and so count as one.
    runs = [folder_cell.run_facts.run for folder_cell in run_folder_cells]
    folder_by_fingerprint = {run.settings.fingerprint: str(run.path) for run in runs}
    if len(folder_by_fingerprint) > 1:
        raise UspaceError(
            "A gate holds for one set of settings, but these tasks were run with different "
            f"settings. Name one run folder: {', '.join(folder_by_fingerprint.values())}."
        )


def calibration_data(cells: list[ScoredCell], score_names: list[str]) -> CalibrationData:
    """Gather the answers to make a gate from. Their features are the named scores and the length.

    These are the cells' scored, failed and undecided answers. An unfinished answer gets NaN
    features, so that the gate defers it. A finished answer keeps its features even if it could not
    be graded, because a gate in use cannot know that. Such an answer counts as wrong.
    """
    # If a larger share of one task was labelled than of another, some answers to the first task are
    # left out at random, so that it is not overrepresented.
    is_used_by_cell = counted_in_proportion(cells)
    question_names_by_cell = question_names(cells)

    features, wrong = [], []
    questions: list[QuestionName] = []
    draw_keys = []
    for cell in cells:
        is_used = is_used_by_cell[cell]
        is_finished = cell.finished_rows[:, None]  # [answers, 1]
        cell_features = np.where(is_finished, features_of(cell, score_names), np.nan)
        features.append(cell_features[is_used])
        wrong.append(cell.wrong[is_used])
        for index in np.flatnonzero(is_used):
            question = question_names_by_cell[cell][index]
            questions.append(question)
            draw_keys.append(_draw_key(question, cell.matched_ids[index], cell.seed))
    return CalibrationData(np.concatenate(features), np.concatenate(wrong), questions, draw_keys)


def _draw_key(question: QuestionName, matched_id: str, seed: str) -> str:
    """Return a key that tells an answer apart from the other answers to its question.

    The threshold is tested on one answer per question, which is picked by hashing these keys. A
    change to their format would therefore change which answers are tested.
    """
    # The seed normally suffices. But if item q7 repeats the question of item q1, that question has
    # two answers under seed 0. Their keys are then "0" for q1 and "0 q7" for q7.
    repeats_another_item = matched_id != question.matched_id
    return f"{seed} {matched_id}" if repeats_another_item else seed


def _conditions(cells: list[ScoredCell], run_folder_cells: list[RunFolderCell]) -> GateConditions:
    """Return the model, settings and wordings for which the gate is valid."""
    tasks = list(dict.fromkeys(cell.task for cell in cells))
    grading = _describe_grading(cells)
    if not run_folder_cells:  # Only a run folder records settings and wordings.
        return GateConditions(
            model=cells[0].model,
            settings=None,
            tasks=tasks,
            labels=grading,
            wordings=[],
            is_named=cells[0].info.is_named,  # Whether the input names the model.
        )

    run = run_folder_cells[0].run_facts.run  # `_check_cells` ensures that all runs' settings agree.
    origin = run.origin  # The model and the request settings that produced the run's answers.
    scored_answers = [answer for cell in cells for answer in compress(cell.answers, cell.scored)]
    wordings = {pair for answer in scored_answers for pair in _wordings(answer)}
    return GateConditions(
        model=origin.model,
        settings=run.settings.to_json(),
        tasks=tasks,
        labels=grading,
        wordings=sorted(wordings),
        served_model=origin.served_model,
        # What the requests contained beyond the run's settings, such as an item's system message.
        requests=labelled_values(origin, [answer.item for answer in scored_answers]),
        # Request fields that differ between questions, such as an id. The gate ignores them.
        varying_fields=varying_fields(run),
        # Each of these three becomes a condition only if the answers agree on it.
        thinks=_shared_value({answer.thinks for answer in scored_answers}),
        is_json=_shared_value({is_json_object(answer.text) for answer in scored_answers}),
        scores_stop_token=_scores_include_stop_token(
            scored_answers, all_stop_strings(run.settings)
        ),
    )


def _describe_grading(cells: list[ScoredCell]) -> str:
    """Describe where the cells' verdicts come from, as in "labels, and else careful"."""
    descriptions = []
    for cell in cells:
        rule = cell.info.rule or "the table's own"  # A score table brings its own verdicts.
        descriptions.append(f"{LABELS}, and else {rule}" if cell.info.uses_labels else rule)
    return join_with_and(dict.fromkeys(descriptions))


def _scores_include_stop_token(answers: list[StoredAnswer], stop_strings: set[str]) -> bool | None:
    """Return whether the stop token is among the tokens that the scores are computed from.

    The result is None if the answers differ in this, or if none of them shows it.
    """
    observed: set[bool] = set()
    for answer in answers:
        if not answer.ending:  # Its tokens' texts or log-probabilities were not recorded.
            continue
        includes_stop_token = answer.ending.scores_stop_token(stop_strings)
        if includes_stop_token is not None:  # None means that a stop string ended the answer first.
            observed.add(includes_stop_token)
    return _shared_value(observed)


def _wordings(answer: StoredAnswer) -> list[tuple[str, str]]:
    """Return the wordings that may have produced an answer, as (item's kind, wording) pairs.

    There is normally one. There is none if the wording is unknown, and there can be several if the
    answer was *imported*, that is, generated elsewhere and read by `uspace import`.
    """
    run = answer.cell.run
    item_set = answer.cell.items
    kind = answer.item.kind
    is_built_in_task = not answer.cell.task.startswith("uspace_")
    if is_built_in_task:
        return []
    was_imported_with_requests = "requests" in run.manifest
    if was_imported_with_requests:
        return [(kind, wording) for wording in _imported_wordings(run.origin, kind)]
    was_imported_without_requests = bool(run.settings.imported_from)
    if was_imported_without_requests and not item_set.wording:
        # The user named no wording. For a benchmark we assume its standard wording, but the user's
        # own questions have no such standard.
        is_own_file = item_set.source.startswith(OWN_FILE_PREFIX)
        if is_own_file:
            return []
    return [(kind, wording_of(answer.item, item_set.wording))]


def _imported_wordings(origin: AnswerOrigin, kind: str) -> list[str]:
    """Return the known wordings that an imported run's requests used for this kind of item."""
    # The entry is absent if the requests had too many distinct wordings to list.
    pairs = origin.requests.get("wording", ())
    wordings = [wording for item_kind, wording in pairs if item_kind == kind]
    # An imported wording is a prompt with the question replaced by "{question}". Without that
    # placeholder, the question was not found in the prompt, and the true wording is unknown.
    return [wording for wording in wordings if "{question}" in wording]


def _budgets(cells: list[ScoredCell]) -> list[int]:
    """Return the lengths at which answers are cut off.

    These are the budgets in a run's settings, and the length of each cell's longest truncated
    answer. For a score table, which has no settings, that length is the only sign of a budget.
    """
    budgets = set()
    for cell in cells:
        budgets.add(_longest(cell.length[cell.truncated]))  # This is 0 if none is truncated.
        for answer in cell.answers:  # Empty unless the cell is from a run folder.
            run_settings = answer.cell.run.settings
            budgets.add(run_settings.budget(answer.item.kind))
    return sorted(budgets - {0})


def _length_limit(cells: list[ScoredCell], budgets: list[int]) -> int | None:
    """Return the length above which the gate defers every answer, or None for no limit.

    If a budget cut off these answers, they say nothing about longer ones. The limit is therefore
    the largest budget. It is raised to the longest finished answer if necessary, because a score
    table's budgets are only inferred.
    """
    if not budgets:
        return None
    finished_lengths = np.concatenate([cell.length[cell.finished_rows] for cell in cells])
    return max(*budgets, _longest(finished_lengths))


def _longest(lengths: Floats) -> int:
    """Return the largest length that is not NaN, or 0 if there is none."""
    return int(np.nanmax(lengths, initial=0))


def _known_length_units(cells: list[ScoredCell]) -> set[str]:
    """Return the units, such as "tokens", in which the cells are known to measure length."""
    return {cell.info.unit for cell in cells} - {_UNKNOWN_UNIT}


def _regression_parameters(regression: Logistic) -> dict[str, object]:
    """Return a regression's parameters as plain numbers and lists, omitting any that is None."""
    parameters = vars(regression).items()
    return {name: np.asarray(value).tolist() for name, value in parameters if value is not None}


def _formula_records(cells: list[ScoredCell], score_names: list[str]) -> dict[str, dict[str, str]]:
    """Identify the formula of each named score that a user wrote.

    A record holds the formula's `version`, and under `source` the file or plugin that defines it.
    """
    records = {}
    for cell in cells:
        for name, formula in cell.info.formulas.items():
            if name in score_names:
                records[name] = {"source": formula.source, "version": formula.version}
    return records


def _score_sentences(
    score_names: list[str], formula_records: dict[str, dict[str, str]]
) -> list[str]:
    """Say which scores the gate reads, and which formulas must compute them."""
    sentences = [f"It reads {join_with_and([*score_names, 'length'])}."]
    for name, record in formula_records.items():
        sentences.append(
            f"To use the gate, compute {name} with the same version of {record['source']}."
        )
    return sentences


def _shared_value(values: set[Value]) -> Value | None:
    """Return a set's only value, or None if it has none or several."""
    return next(iter(values)) if len(values) == 1 else None
