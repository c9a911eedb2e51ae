"""Make a gate from labelled answers, and say what it does.

This module gathers the answers, and the conditions under which the gate holds. `gate_threshold.py`
fits the chance of being wrong and tests thresholds on it, and `gate_description.py` puts the result
into words. `gate.py` applies the gate.
"""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import compress

import numpy as np

from lm_eval_uspace.analysis.cell import (
    ScoredCell,
    StoredAnswer,
    describe_how_to_complete,
    describe_lacking_answers,
)
from lm_eval_uspace.analysis.gate import Gate
from lm_eval_uspace.analysis.gate_conditions import GateConditions, all_stop_strings, is_json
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
from lm_eval_uspace.analysis.questions import question_names, repeat_sentences
from lm_eval_uspace.analysis.read.inputs import ReportInputs
from lm_eval_uspace.analysis.table import RunFolderCell
from lm_eval_uspace.data.item import OWN_FILE_PREFIX
from lm_eval_uspace.data.prompts import wording_of
from lm_eval_uspace.store.verdicts import LABELS
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import join_with_and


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
    run_folder_cells = inputs.table.run_folder_cells(cells)
    _check_cells(cells, run_folder_cells)
    # `fit_on` is checked, and spelt as the cells spell it. None stays None.
    chosen = check_chosen_scores(inputs.table, cells, fit_on)
    names = feature_names(cells, chosen)
    calibration = calibrate(calibration_data(cells, names), risk, level)
    conditions = _conditions(cells, run_folder_cells)
    budgets = _budgets(cells)
    # `keepable_rows` is a mask of the answers that look finished to a gate in service.
    finished_lengths = np.concatenate([cell.length[cell.keepable_rows] for cell in cells])
    longest_finished = int(np.nanmax(finished_lengths, initial=0))
    fit = {name: value for name, value in vars(calibration.fit).items() if value is not None}
    fields = {
        "risk": risk,
        "level": level,
        "holds_for": asdict(conditions),
        "scores": names,
        # The scores in which higher means surer, so that the gate must negate them.
        "confidence": [name for name in names if name.lower() in inputs.negated_scores],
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
        *result_sentences(calibration, risk, level),
        *counting_sentences(cells),
        *repeat_sentences(cells),
        f"It reads {join_with_and([*names, 'length'])}.",
        *(
            f"A service needs the score {name} from {formula['source']}, in this version."
            for name, formula in formulas.items()
        ),
        *unused_score_sentences(cells, chosen),
        *condition_sentences(conditions),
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
        cell_features = np.where(cell.keepable_rows[:, None], features_of(cell, names), np.nan)
        features.append(cell_features[counted_rows[cell]])
        wrong.append(cell.wrong[counted_rows[cell]])
        for row in np.flatnonzero(counted_rows[cell]):
            item = cell.matched_ids[row]
            # A question that is asked under several ids is named after only one of them.
            is_repeat = item != questions[row].matched_id
            items.append(questions[row])
            seeds.append(f"{cell.seed} {item}" if is_repeat else cell.seed)
    return CalibrationData(np.concatenate(features), np.concatenate(wrong), items, seeds)


def _check_cells(cells: list[ScoredCell], run_folder_cells: list[RunFolderCell]) -> None:
    """Refuse answers that are no sound basis for one gate."""
    if not any(cell.n_scored or cell.n_missing for cell in cells):
        raise UspaceError(
            "No answer here is finished and has a verdict. `uspace report` shows their statuses, "
            "and `uspace grade --labels` stores your own verdicts."
        )
    if any(cell.lacks_many_answers for cell in cells):
        raise UspaceError(
            f"No gate is made: {describe_lacking_answers(cells)}. {describe_how_to_complete(cells)}"
        )
    if len({cell.info.unit for cell in cells} - {""}) > 1:
        raise UspaceError(
            "No gate is made: some of these lengths are in tokens, and some in characters. Name "
            "only the run folders, or only the logs."
        )
    folders = {
        run_facts.run.settings.fingerprint: str(run_facts.run.path)
        for _, run_facts in run_folder_cells
    }
    if len(folders) > 1:
        raise UspaceError(
            "A gate holds for one set of settings, and these tasks each brought their own. Name "
            f"one run folder: {', '.join(folders.values())}."
        )


def _conditions(cells: list[ScoredCell], run_folder_cells: list[RunFolderCell]) -> GateConditions:
    """Return the model, settings and wordings for which the gate's risk holds.

    `run_folder_cells` are the cells that come from run folders. Without any, as for a score table,
    only the names of the model, tasks and rules are known.
    """
    tasks = list(dict.fromkeys(cell.task for cell in cells))
    rules = []
    for cell in cells:
        rule = cell.info.rule or "the table's own"
        rules.append(f"{LABELS}, and else {rule}" if cell.info.uses_labels else rule)
    labels = join_with_and(dict.fromkeys(rules))
    if not run_folder_cells:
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
    run = run_folder_cells[0].run_facts.run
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
