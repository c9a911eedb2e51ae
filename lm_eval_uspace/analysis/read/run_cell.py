"""Read one cell of a run into a `RawCell`: settle its verdicts, and build its columns and facts.

A cell holds the answers of one run to one task under one seed. Its *parts*, such as shards, can lie
in several run folders. Each part is a `Cell` object, and `cell_parts.py` merges their answers.

A run either generates text and stores traces, or *ranks options* by log-likelihood and stores those
numbers. Either way, each answer is read into a *record*: a dict whose keys are constants such as
`columns.ID` or `stored_answers.SCORES`. The records then become the columns of a `RawCell`.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell import StoredAnswer
from lm_eval_uspace.analysis.cell_info import CellInfo, QuestionForm
from lm_eval_uspace.analysis.read import stored_answers
from lm_eval_uspace.analysis.read.added_scores import (
    formula_records,
    read_added_scores,
)
from lm_eval_uspace.analysis.read.cell_parts import (
    find_outcomes,
    read_items,
)
from lm_eval_uspace.analysis.read.label_origins import find_label_origins
from lm_eval_uspace.analysis.read.raw_cell import NORMALISED_PREDICTION, RawCell
from lm_eval_uspace.analysis.read.stored_answers import Record
from lm_eval_uspace.analysis.table import AddedMethod, RunFacts
from lm_eval_uspace.grading.grader import Grader
from lm_eval_uspace.grading.rules import JUDGE
from lm_eval_uspace.grading.verdict import UNGRADED, Verdict
from lm_eval_uspace.scores.registry import automatic_score_names, user_formulas
from lm_eval_uspace.sources.files.saved import IMPORT_RECORD_KIND
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.settings import (
    COMPLETION_IMPORT,
    LM_EVAL_LOG_IMPORT,
    TEXT_IMPORT,
    RunSettings,
)
from lm_eval_uspace.store.shard import sharded_item_count
from lm_eval_uspace.store.verdicts import LABELS


class _Grading(NamedTuple):
    """How a cell's answers were graded."""

    verdicts: list[Verdict]
    """Each answer's final verdict."""
    rule: str
    """The grading rule. Its verdict is final unless a label overrules it."""
    uses_labels: bool
    """Whether the cell has labels, and they overrule `rule`."""
    is_partly_labelled: bool
    """Whether the cell has labels, but some answer is graded by neither a label nor `rule`."""


def read_cell(
    parts: Sequence[Cell],
    grader: Grader,
    only: Collection[str] | None = None,
    *,
    keep: bool = False,
    ambiguous: Collection[str] = (),
    needs_judge: bool = False,
) -> RawCell:
    """Read the answers of one stored cell.

    Args:
        parts: The cell, or its parts in several run folders.
        grader: Gives the verdicts.
        only: The ids of the items to read. If the run stores traces, each of these items must have
            a readable one. By default, all items that the run planned to answer are read.
        keep: Whether to store newly computed verdicts, and to run the judge's model where needed.
        ambiguous: The names of the scores that different cells computed in different ways. Each
            gets a tag that tells the versions apart, as in `mine [1a2b3c4d]`.
        needs_judge: Whether a requested judge stays the rule even if it has read no answer in this
            cell. By default, a built-in task then falls back to its lm-eval metric.
    """
    if only is None:
        planned_ids = {item_id for part in parts for item_id in part.planned_ids()}
    else:
        planned_ids = set(only)
    stored = read_items(parts, grader, only, store_verdicts=keep)
    outcomes = find_outcomes(parts, planned_ids, stored)
    records = [stored.records[item_id] for item_id in outcomes.answered_ids]

    grading = _settle_verdicts(records, grader, allow_fallback=not needs_judge)
    label_origins = None
    if grading.is_partly_labelled:
        # Only a generated answer can be labelled, so every record here has a `StoredAnswer`.
        answers: list[StoredAnswer] = _gather(records, columns.STORED_ANSWER)
        label_origins = find_label_origins(answers, grader, n_missing=len(outcomes.missing_ids))

    score_columns = _automatic_score_columns(records)
    # Extend `score_columns` in place with the baselines and formulas that `uspace score` has added.
    added_methods = read_added_scores(parts, outcomes.answered_ids, score_columns, ambiguous)

    # `RunFacts` holds what only a run folder can tell. `CellInfo` exists for every type of input.
    unlisted_token_counts = _gather(records, stored_answers.UNLISTED_TOKENS)
    run_facts = RunFacts(
        parts=parts,
        date=max(part.date() for part in parts),
        added=added_methods,
        leaks=stored.leaks,
        # The number of answers that came as text, and had to be tokenised again.
        retokenised=sum(_gather(records, stored_answers.RETOKENISED, False)),
        # How many tokens lack a log-probability, for each answer that has such tokens.
        unlisted=[count for count in unlisted_token_counts if count],
        problems=outcomes.problem_counts,
        absent=_why_scores_are_absent(records, added_methods, score_columns.keys()),
        label_origins=label_origins,
    )

    first_part = parts[0]
    run_folder, settings, item_set = first_part.run.path, first_part.run.settings, first_part.items
    scores_only_from_uspace_score = frozenset(score_columns) - set(automatic_score_names())
    n_in_all_shards = sharded_item_count(parts)  # 0 if the run was not sharded.
    info = CellInfo(
        model=first_part.run.model,
        task=first_part.task,
        seed=str(first_part.seed),
        source=run_folder,
        costly_scores=scores_only_from_uspace_score,
        formulas=formula_records(score_columns, added_methods),  # Describes the user's formulas.
        unit=settings.length_unit,
        rule=grading.rule,
        uses_labels=grading.uses_labels,
        question_form=_question_form(records, is_builtin=item_set.is_builtin),
        is_greedy=_is_greedy(settings),
        ranks_options=settings.is_option_ranking_run,
        item_set=item_set,
        date=run_facts.date,
        pending=outcomes.n_pending,
        damaged=outcomes.damaged_files,
        n_in_other_shards=max(0, n_in_all_shards - len(planned_ids)),
        states=_stack(records, stored_answers.HIDDEN_STATE),  # Each answer's read-out.
        # How an answer's doubt divides among the four categories, in each tenth of its thinking.
        shares_by_tenth=_stack(records, stored_answers.SHARES_BY_TENTH),
    )
    return RawCell.from_columns(
        info,
        ids=outcomes.answered_ids,
        status=[verdict.status for verdict in grading.verdicts],
        wrong=[  # This is True for an ungraded answer too, as `RawCell` requires.
            not _is_right(record, verdict)
            for record, verdict in zip(records, grading.verdicts, strict=True)
        ],
        scores=score_columns,
        optional=_optional_columns(parts, records, grading),
        missing_ids=outcomes.missing_ids,
        run_facts=run_facts,
    )


def _settle_verdicts(records: list[Record], grader: Grader, *, allow_fallback: bool) -> _Grading:
    """Choose the cell's grading rule, and each answer's final verdict.

    Each record has a dict of verdicts by rule name, with any label under the key `LABELS`. These
    dicts are changed in place: an unused judge is removed, and if any answer has a label, the
    unlabelled ones get the rule's verdict under `LABELS`.
    """
    verdict_dicts = _gather(records, stored_answers.VERDICTS)
    judge_has_read_any = any(_was_read_by_judge(by_rule) for by_rule in verdict_dicts)
    rule = grader.rule
    if allow_fallback and rule == JUDGE and not judge_has_read_any:
        rule = grader.metric or JUDGE  # Only a built-in task has an lm-eval metric to fall back to.

    uses_judge = rule == JUDGE or judge_has_read_any
    if not uses_judge:
        # The records can have entries for the judge because it graded another cell. Remove them, so
        # that the report does not list the judge among this cell's rules.
        for by_rule in verdict_dicts:
            by_rule.pop(JUDGE, None)

    has_labels = any(LABELS in by_rule for by_rule in verdict_dicts)
    is_partly_labelled = False
    if has_labels:
        for by_rule in verdict_dicts:
            by_rule.setdefault(LABELS, by_rule[rule])
        is_partly_labelled = any(by_rule[LABELS].status == UNGRADED for by_rule in verdict_dicts)

    uses_labels = has_labels and grader.labels_overrule
    final_key = LABELS if uses_labels else rule
    verdicts = [by_rule[final_key] for by_rule in verdict_dicts]
    return _Grading(verdicts, rule, uses_labels, is_partly_labelled)


def _was_read_by_judge(verdicts_by_rule: dict[str, Verdict]) -> bool:
    # `by` names the judge's model. It is empty if the verdict was reached without that model, for
    # example because the answer was truncated.
    return JUDGE in verdicts_by_rule and bool(verdicts_by_rule[JUDGE].by)


def _is_right(record: Record, verdict: Verdict) -> bool:
    # A built-in task also grades failed answers. A truncated one may have the right number, say.
    is_failed_but_right = record.get(stored_answers.CORRECT_DESPITE_FAILURE)
    return bool(verdict.correct or is_failed_but_right)


def _automatic_score_columns(records: list[Record]) -> dict[str, NDArray]:
    """Return the columns of the *automatic* scores, which a run gives without `uspace score`.

    A score gets a column if any answer has it, even as NaN, and `length` always gets one. The
    exception is a user's formula that never worked.
    """
    scores_by_answer = _gather(records, stored_answers.SCORES)
    present_names = {"length"}
    absent_names: set[str] = set()
    for record in records:
        present_names.update(record[stored_answers.SCORES])
        absent_names.update(record[stored_answers.ABSENT_SCORES])
    absent_formulas = absent_names & user_formulas().keys()
    score_columns = {}
    for name in automatic_score_names():
        if name not in present_names:
            continue
        values = np.array([answer_scores.get(name, np.nan) for answer_scores in scores_by_answer])
        # An answer without tokens gets NaN without running the formula. So a formula can be in
        # `present_names` even though it failed whenever it ran.
        formula_never_worked = name in absent_formulas and np.isnan(values).all()
        if not formula_never_worked:
            score_columns[name] = values
    return score_columns


def _why_scores_are_absent(
    records: list[Record], added_methods: Sequence[AddedMethod], names_with_column: Collection[str]
) -> dict[str, str]:
    """Map each score that could not be computed for some answer to the reason.

    Failed answers, such as truncated ones, are considered only if every answer failed.
    """
    complete_records = []
    for record in records:
        status_before_grading = record[columns.STATUS_BEFORE_GRADING]
        if status_before_grading in columns.FINISHED_STATUSES:
            complete_records.append(record)
    reasons: dict[str, str] = {}
    for record in complete_records or records:
        reasons |= record[stored_answers.ABSENT_SCORES]
    # A score that `uspace score` has added is not absent, even if the traces cannot provide it.
    for method in added_methods:
        for name in method.scores:
            reasons.pop(name, None)
    absent_formulas = reasons.keys() & user_formulas().keys()
    partly_absent_formulas = absent_formulas.intersection(names_with_column)
    for name in partly_absent_formulas:
        reasons[name] = f"for some of the answers, {reasons[name]}"
    return reasons


def _optional_columns(
    parts: Sequence[Cell], records: list[Record], grading: _Grading
) -> dict[str, list[Any]]:
    """Return the optional columns of the answer table that a run folder can fill."""
    answers: list[StoredAnswer | None] = _gather(records, columns.STORED_ANSWER)
    # `CORRECT_DESPITE_FAILURE` is True or False only if a built-in task graded a failed answer.
    is_failed_but_graded = [
        record.get(stored_answers.CORRECT_DESPITE_FAILURE) is not None for record in records
    ]
    optional = {
        columns.QUESTION: _question_keys(parts, records),
        columns.WHY_UNGRADED: [  # `RawCell` blanks the reason unless the status is `ungraded`.
            stored_answers.why_ungraded(grading.rule, verdict, answer)
            for verdict, answer in zip(grading.verdicts, answers, strict=True)
        ],
        columns.STATUS_BEFORE_GRADING: _gather(records, columns.STATUS_BEFORE_GRADING),
        columns.FORCED: _gather(records, columns.FORCED, False),
        columns.FAILED_BUT_GRADED: is_failed_but_graded,
        columns.PREDICTION: _gather(records, columns.PREDICTION, ""),
        # The prediction as a built-in task compares it with the gold, such as "1000" for "$1,000".
        NORMALISED_PREDICTION: _gather(records, NORMALISED_PREDICTION, ""),
        columns.STORED_ANSWER: answers,
    }
    # One column for each category of doubt, with its share of the doubt at the read-out. Only a
    # trace with coordinates gives these shares.
    for name in columns.DOUBT_SHARES:
        if any(name in record for record in records):
            optional[name] = _gather(records, name, np.nan)
    return optional


def _question_keys(parts: Sequence[Cell], records: list[Record]) -> list[str]:
    """Return each answer's *question key*: a string that items with the same question share.

    If the run was imported from an lm-eval log, the keys that the import saved take precedence.
    """
    import_data_by_id: dict[str, Any] = {}
    for part in parts:
        if part.run.settings.imported_from == LM_EVAL_LOG_IMPORT:
            import_data_by_id |= part.records(IMPORT_RECORD_KIND)
    keys = []
    for record in records:
        import_data = import_data_by_id.get(record[columns.ID], {})
        keys.append(import_data.get("question", record[columns.QUESTION]))
    return keys


def _question_form(records: list[Record], *, is_builtin: bool) -> QuestionForm:
    """Return what the cell's question keys are derived from.

    The result is "identity" if they depend only on the questions themselves. It is "prompt" if they
    may also depend on the run's wording, which is always assumed for a built-in task.
    """
    if is_builtin:
        return "prompt"
    answers: list[StoredAnswer | None] = _gather(records, columns.STORED_ANSWER)
    # An imported answer can come without its question.
    all_have_questions = all(answer and answer.item.question for answer in answers)
    return "identity" if all_have_questions else "prompt"


def _is_greedy(settings: RunSettings) -> bool:
    """Return whether a run decoded greedily, or False if its sampling settings are unknown."""
    # For imported completions and texts, `generation` does not say how the answers were sampled.
    if settings.imported_from in (COMPLETION_IMPORT, TEXT_IMPORT) or settings.generation is None:
        return False
    return settings.generation.is_greedy


def _gather(records: list[Record], key: str, default: Any = None) -> list[Any]:
    """Return each record's value under `key`, or `default` for a record that has none."""
    return [record.get(key, default) for record in records]


def _stack(records: list[Record], key: str) -> NDArray | None:
    """Stack the records' arrays under `key`, with a row of NaN for a record that has none.

    Return None if no record has such an array, or if the arrays differ in shape.
    """
    arrays = [record[key] for record in records if key in record]
    shapes = {array.shape for array in arrays}
    if not arrays or len(shapes) > 1:
        return None
    all_nan = np.full_like(arrays[0], np.nan)
    return np.array([record.get(key, all_nan) for record in records])
