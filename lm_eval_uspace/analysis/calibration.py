"""Make a gate from labelled answers, and describe it to the user.

This module gathers the answers, and the conditions under which the gate is valid.
`gate_threshold.py` fits each answer's probability of being wrong and chooses a threshold for it.
`gate_description.py` writes the description, and `gate.py` applies the gate to new answers.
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
from lm_eval_uspace.analysis.table import RunFolderCell
from lm_eval_uspace.data.item import OWN_FILE_PREFIX
from lm_eval_uspace.data.prompts import wording_of
from lm_eval_uspace.store.trace import AnswerOrigin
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
        inputs: The answer table, and the options with which it was read.
        risk: The largest share of wrong answers to allow among those kept.
        level: The confidence level for that limit, such as 0.95.
        fit_on: The names of the scores to fit on, from `--scores`. None for the default choice.
    """
    # This lists a (cell, run_facts) pair for each cell that was read from a run folder.
    run_folder_cells = inputs.table.run_folder_cells(cells)
    _check_cells(cells, run_folder_cells)
    # This refuses unknown names and corrects their case. `chosen` is None if `fit_on` is None.
    chosen = check_chosen_scores(inputs.table, cells, fit_on)
    names = feature_names(cells, chosen)
    calibration = calibrate(calibration_data(cells, names), risk, level)
    conditions = _conditions(cells, run_folder_cells)
    budgets = _budgets(cells)
    finished_lengths = np.concatenate([cell.length[cell.finished_rows] for cell in cells])
    longest_finished = int(np.nanmax(finished_lengths, initial=0))
    known_units = {cell.info.unit for cell in cells} - {""}  # `_check_cells` allows at most one.
    # `calibration.fit` is a logistic regression. A parameter that it does not use is None.
    fit = {name: value for name, value in vars(calibration.fit).items() if value is not None}
    fields = {
        "risk": risk,
        "level": level,
        "holds_for": asdict(conditions),
        "scores": names,
        # The scores in which higher means more confident. The gate must negate these.
        "confidence": [name for name in names if name.lower() in inputs.negated_scores],
        "columns": inputs.columns,  # The user's names for our columns, from `--column`.
        "fit": {name: np.asarray(value).tolist() for name, value in fit.items()},
        "threshold": calibration.threshold,
        "budgets": budgets,
        # The gate defers any answer longer than this, because the labelled data had none. The limit
        # is the largest budget, or the longest finished answer if that is longer, as it can be in a
        # score table, whose budgets are only inferred. With no known budget, there is no limit.
        "longest": max(*budgets, longest_finished) if budgets else None,
        "length_unit": known_units.pop() if known_units else "",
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
            f"To use the gate, compute {name} with the same version of {formula['source']}."
            for name, formula in formulas.items()
        ),
        *unused_score_sentences(cells, chosen),
        *condition_sentences(conditions),
    ]
    return Gate(fields), sentences


def _formulas(cells: list[ScoredCell], names: list[str]) -> dict[str, dict[str, str]]:
    """Return the version of each user's formula among a gate's scores, and its file or plugin."""
    formulas = {}
    for cell in cells:
        for name, formula in cell.info.formulas.items():
            if name in names:
                formulas[name] = {"source": formula.source, "version": formula.version}
    return formulas


def calibration_data(cells: list[ScoredCell], names: list[str]) -> CalibrationData:
    """Return the cells' scored, failed and undecided answers, with the named scores as features.

    A deployed gate has no grader, and sees only whether an answer is finished. An unfinished
    answer, such as a truncated one, gets NaN features, so that the gate defers it. A finished
    answer keeps its features, and counts as wrong if it has no prediction or is undecided.
    """
    features, wrong = [], []
    answer_questions: list[QuestionName] = []
    answer_keys = []
    # A mask of each cell's rows to use, subsampled so that no task is overrepresented. If 50% of
    # one task is labelled and 10% of another, only a fifth of the first task's rows remain.
    counted_rows = counted_in_proportion(cells)
    for cell, questions in question_names(cells).items():
        is_finished = cell.finished_rows[:, None]  # [answers, 1]
        cell_features = np.where(is_finished, features_of(cell, names), np.nan)
        features.append(cell_features[counted_rows[cell]])
        wrong.append(cell.wrong[counted_rows[cell]])
        for row in np.flatnonzero(counted_rows[cell]):
            answer_questions.append(questions[row])
            answer_keys.append(_answer_key(questions[row], cell.matched_ids[row], cell.seed))
    return CalibrationData(
        np.concatenate(features), np.concatenate(wrong), answer_questions, answer_keys
    )


def _answer_key(question: QuestionName, matched_id: str, seed: str) -> str:
    """Return a key that tells an answer apart from the other answers to its question.

    `calibrate` hashes these keys to pick one random answer to each question. The seed is normally
    enough. But if the items q1 and q7 ask the same question, that question is named q1 and has two
    answers under seed 0. These get the keys "0" and "0 q7".
    """
    return seed if matched_id == question.matched_id else f"{seed} {matched_id}"


def _check_cells(cells: list[ScoredCell], run_folder_cells: list[RunFolderCell]) -> None:
    """Raise an `UspaceError` if these cells cannot be used to make a single gate."""
    has_scored_answers = any(cell.n_scored for cell in cells)
    requests_broke_off = any(cell.n_missing for cell in cells)
    # Requests that broke off are left to the next check, whose error says how to get their answers.
    if not has_scored_answers and not requests_broke_off:
        raise UspaceError(
            "No answer here is finished and has a verdict. `uspace report` shows their statuses, "
            "and `uspace grade --labels` stores your own verdicts."
        )
    if any(cell.lacks_many_answers for cell in cells):
        raise UspaceError(
            f"No gate is made: {describe_lacking_answers(cells)}. {describe_how_to_complete(cells)}"
        )
    if len({cell.info.unit for cell in cells} - {""}) > 1:  # "" is an unknown unit.
        raise UspaceError(
            "No gate is made: some of these lengths are in tokens, and some in characters. Name "
            "only the run folders, or only the logs."
        )
    # Several folders are allowed if they share a fingerprint, and therefore have the same settings.
    folder_by_fingerprint = {
        run_facts.run.settings.fingerprint: str(run_facts.run.path)
        for _, run_facts in run_folder_cells
    }
    if len(folder_by_fingerprint) > 1:
        raise UspaceError(
            "A gate holds for one set of settings, but these tasks were run with different "
            f"settings. Name one run folder: {', '.join(folder_by_fingerprint.values())}."
        )


def _conditions(cells: list[ScoredCell], run_folder_cells: list[RunFolderCell]) -> GateConditions:
    """Return the model, settings and wordings for which the gate is valid.

    `run_folder_cells` are the cells that come from run folders. Without any, as for a score table,
    only the names of the model, tasks and rules are known.
    """
    tasks = list(dict.fromkeys(cell.task for cell in cells))
    rules = []
    for cell in cells:
        rule = cell.info.rule or "the table's own"  # A score table brings its verdicts with it.
        if cell.info.uses_labels:  # The rule then grades only the answers without a label.
            rule = f"{LABELS}, and else {rule}"  # Such as "labels, and else careful".
        rules.append(rule)
    grading_description = join_with_and(dict.fromkeys(rules))
    if not run_folder_cells:
        return GateConditions(
            model=cells[0].model,
            settings=None,
            tasks=tasks,
            labels=grading_description,
            wordings=[],
            is_named=cells[0].info.is_named,  # False if the table has no column `model`.
        )
    wordings = set()
    thinks_values = set()
    is_json_values = set()
    endings = []
    items = []
    for cell in cells:
        for answer in compress(cell.answers, cell.scored):
            wordings.update(_wordings(answer))
            thinks_values.add(answer.thinks)
            is_json_values.add(is_json_object(answer.text))
            items.append(answer.item)
            if answer.ending:  # None if the trace has too little detail on its tokens.
                endings.append(answer.ending)
    run = run_folder_cells[0].run_facts.run
    origin = run.origin  # The model and the request settings that produced the run's answers.
    stop_strings = all_stop_strings(run.settings)
    # Whether each answer's scores include the stop token. An answer that a stop string ended has no
    # stop token, so it gives None and is ignored.
    stop_token_values = {ending.scores_stop_token(stop_strings) for ending in endings} - {None}
    return GateConditions(
        model=origin.model,
        settings=run.settings.to_json(),
        tasks=tasks,
        labels=grading_description,
        wordings=sorted(wordings),
        served_model=origin.served_model,
        # Values in the labelled requests that `settings` lacks, such as per-item system messages.
        requests=labelled_values(origin, items),
        # Request fields that differ between questions, such as an id. The gate ignores them.
        varying_fields=varying_fields(run),
        # Each of these three is None, and sets no condition, unless all answers share one value.
        thinks=thinks_values.pop() if len(thinks_values) == 1 else None,
        is_json=is_json_values.pop() if len(is_json_values) == 1 else None,
        scores_stop_token=stop_token_values.pop() if len(stop_token_values) == 1 else None,
    )


def _wordings(answer: StoredAnswer) -> list[tuple[str, str]]:
    """Return the (kind of question, wording) pairs that an answer may have been asked in.

    The list is empty if the wording is not known, as for a built-in task.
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
    # Imported answers to a benchmark are taken to be in its standard wording. For a user's own
    # questions there is no such standard, so the wording is unknown unless the user gave it.
    is_users_file = item_set.source.startswith(OWN_FILE_PREFIX)
    if is_users_file and run.settings.imported_from and not item_set.wording:
        return []
    return [(kind, wording_of(answer.item, item_set.wording))]


def _imported_wordings(origin: AnswerOrigin, kind: str) -> list[str]:
    """Return the wordings that an imported run's requests used for this kind of question.

    `origin.requests` lists the distinct values of each setting in those requests. It omits a
    setting that had too many values to list, in which case no wording is known.
    """
    kinds_and_wordings = origin.requests.get("wording", ())
    wordings = [wording for its_kind, wording in kinds_and_wordings if its_kind == kind]
    # The import inferred each wording by replacing the question in a prompt with "{question}". That
    # failed if the prompt did not contain the question verbatim.
    return [wording for wording in wordings if "{question}" in wording]


def _budgets(cells: list[ScoredCell]) -> list[int]:
    """Return the lengths at which answers are cut off.

    These are the budgets in a run's settings, and the length of each cell's longest truncated
    answer. For a score table, which has no settings, that length is the only sign of a budget.
    """
    budgets = set()
    for cell in cells:
        longest_truncated = int(np.nanmax(cell.length[cell.truncated], initial=0))
        budgets.add(longest_truncated)
        for answer in cell.answers:  # Empty unless the cell is from a run folder.
            run_settings = answer.cell.run.settings
            budgets.add(run_settings.budget(answer.item.kind))
    return sorted(budgets - {0})  # A cell without truncated answers has added 0.
