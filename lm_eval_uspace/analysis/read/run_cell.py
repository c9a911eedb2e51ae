"""Read one cell of a run folder: grade and score each stored answer, and merge the cell's parts.

A cell holds the answers of one run to one task under one seed. Its *parts*, such as shards, can lie
in several run folders.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell import CellInfo, QuestionForm, StoredAnswer
from lm_eval_uspace.analysis.label_bias import LabelOrigins
from lm_eval_uspace.analysis.read import stored_answers
from lm_eval_uspace.analysis.read.added_scores import (
    formula_records,
    read_added_scores,
)
from lm_eval_uspace.analysis.read.raw_cell import NORMALISED_PREDICTION, RawCell
from lm_eval_uspace.analysis.read.stored_answers import Record
from lm_eval_uspace.analysis.table import AddedMethod, RunFacts
from lm_eval_uspace.data.draw import shuffled
from lm_eval_uspace.grading.grader import Grader
from lm_eval_uspace.grading.rules import JUDGE
from lm_eval_uspace.grading.verdict import UNGRADED, Verdict
from lm_eval_uspace.model.leaks import LeakCounter
from lm_eval_uspace.scores.choices import CHOICES_ARTIFACT_KIND
from lm_eval_uspace.scores.registry import automatic_score_names, user_formulas
from lm_eval_uspace.sources.files.saved import IMPORT_RECORD_KIND
from lm_eval_uspace.store.cell import Cell, file_stem
from lm_eval_uspace.store.settings import (
    COMPLETION_IMPORT,
    LM_EVAL_LOG_IMPORT,
    TEXT_IMPORT,
    RunSettings,
)
from lm_eval_uspace.store.shard import sharded_item_count
from lm_eval_uspace.store.verdicts import LABELS
from lm_eval_uspace.utils.errors import UspaceError


@dataclass
class _StoredItems:
    """What was found on disk for the items of one cell."""

    records: dict[str, Record] = field(default_factory=dict)
    """The answers, by item id."""
    problems: dict[str, str] = field(default_factory=dict)
    """The reason why a stored trace is unusable, such as a broken-off request, by item id."""
    damaged: list[Path] = field(default_factory=list)
    """The trace files that cannot be read."""
    leaks: LeakCounter = field(default_factory=LeakCounter)
    """Counts the answers whose text wrongly contains thinking or special tokens."""

    def add(self, record: Record) -> None:
        """Add an answer. Raise an error if another part has a different answer to its item."""
        item_id = record[columns.ID]
        first = self.records.setdefault(item_id, record)
        if first[stored_answers.OUTPUT_IDENTITY] != record[stored_answers.OUTPUT_IDENTITY]:
            first_cell, cell = first[stored_answers.STORED_CELL], record[stored_answers.STORED_CELL]
            raise UspaceError(
                f"{first_cell.run.path} and {cell.run.path} hold different answers to item "
                f"{item_id} of {cell.name}, so they are not parts of one run. Pass only one."
            )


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
        only: The ids of the items to read. In a run that generates text, each must have a readable
            trace. By default, all items that the run planned to answer are read.
        keep: Whether to store newly computed verdicts. The judge is run only if this is True.
        ambiguous: The score names that `uspace score` has used for more than one formula. Such a
            score is tagged with its formula's hash, as in `mine [1a2b3c4d]`.
        needs_judge: If the grader's rule is the judge, but the judge has read no answer in this
            cell, a built-in task falls back to its lm-eval metric. True prevents that, so that all
            cells of a task can be graded by the same rule.
    """
    if only is None:
        planned_ids = {item_id for part in parts for item_id in part.planned_ids()}
    else:
        planned_ids = set(only)
    stored = _read_items(parts, grader, only, keep)

    # A planned item has no answer if its request failed, if its trace file is damaged, or if the
    # run has not finished it yet.
    unanswered = planned_ids - stored.records.keys()
    # A failed request leaves either an entry in `part.failed()` or a trace with a problem.
    logged_failures = {item_id for part in parts for item_id in part.failed()}
    failed_requests = unanswered & (logged_failures | stored.problems.keys())
    damaged_files = {path.stem: path for path in stored.damaged}
    damaged = {item_id for item_id in unanswered if file_stem(item_id) in damaged_files}
    pending = _not_yet_counted(planned_ids, ended={*stored.records, *failed_requests, *damaged})
    ids = sorted(stored.records.keys() - pending)
    records = [stored.records[item_id] for item_id in ids]

    rule = _choose_rule(records, grader, needs_judge)
    _drop_unused_judge_verdicts(records, rule)
    has_labels = any(LABELS in record[stored_answers.VERDICTS] for record in records)
    is_partly_labelled = False  # Whether the cell has labels, but some answers are still ungraded.
    if has_labels:
        _fill_in_missing_labels(records, rule)
        label_or_rule_verdicts = [record[stored_answers.VERDICTS][LABELS] for record in records]
        is_partly_labelled = any(verdict.status == UNGRADED for verdict in label_or_rule_verdicts)
    # Labels overrule the rule unless `--grading` names a rule alone, without "+labels".
    uses_labels = has_labels and grader.labels_overrule
    deciding_rule = LABELS if uses_labels else rule
    verdicts = [record[stored_answers.VERDICTS][deciding_rule] for record in records]
    answers = _gather(records, columns.STORED_ANSWER)
    missing_ids = sorted(failed_requests - pending)

    scores = _single_pass_scores(records)
    # This call inserts the scores from `uspace score` into `scores`, and returns their methods.
    added = read_added_scores(parts, ids, scores, ambiguous)
    run_facts = RunFacts(
        parts=parts,
        date=max(part.date() for part in parts),
        added=added,
        leaks=stored.leaks,
        # The number of answers that came as text, and had to be tokenised again.
        retokenised=sum(_gather(records, stored_answers.RETOKENISED, False)),
        # An unlisted token is one that a server counted, but gave no log-probability for.
        unlisted=[count for count in _gather(records, stored_answers.UNLISTED_TOKENS) if count],
        problems=Counter(
            why for item_id, why in stored.problems.items() if item_id in failed_requests
        ),
        absent=_absent_scores(records, added, present_scores=scores.keys()),
        label_origins=_label_origins(answers, grader, missing_ids) if is_partly_labelled else None,
    )

    first, settings = parts[0], parts[0].run.settings
    info = CellInfo(
        model=first.run.model,
        task=first.task,
        seed=str(first.seed),
        source=first.run.path,
        # A score is costly if it needs further passes or samples, as a baseline does.
        costly_scores=frozenset(scores) - set(automatic_score_names()),
        formulas=formula_records(scores, added),  # Describes the user's formulas among `scores`.
        unit=settings.length_unit,
        rule=rule,
        uses_labels=uses_labels,
        question_form=_question_form(answers, is_builtin=first.items.is_builtin),
        is_greedy=_is_greedy(settings),
        ranks_options=settings.is_multiple_choice_run,
        item_set=first.items,  # Describes which questions the task served.
        date=run_facts.date,
        pending=len(pending - damaged),  # Damaged items are reported separately.
        damaged=[damaged_files[file_stem(item_id)] for item_id in sorted(damaged)],
        # `sharded_item_count` is the total of all shards, or 0 if the run was not sharded.
        n_in_other_shards=max(0, sharded_item_count(parts) - len(planned_ids)),
        states=_stack(records, stored_answers.HIDDEN_STATE),
        # The shares of the four categories of doubt, in each tenth of an answer's thinking.
        shares_by_tenth=_stack(records, stored_answers.SHARES_BY_TENTH),
    )
    return RawCell.from_columns(
        info,
        ids=ids,
        status=[verdict.status for verdict in verdicts],
        wrong=[
            _is_wrong(record, verdict) for record, verdict in zip(records, verdicts, strict=True)
        ],
        scores=scores,
        optional=_optional_columns(info, parts, records, verdicts),
        missing_ids=missing_ids,
        run_facts=run_facts,
    )


def _read_items(
    parts: Sequence[Cell], grader: Grader, only: Collection[str] | None, keep: bool
) -> _StoredItems:
    stored = _StoredItems()
    for part in parts:
        if part.run.settings.is_multiple_choice_run:
            # Such a run has no traces. It stores the log-likelihoods of each item's options.
            for item_id, choice in part.records(CHOICES_ARTIFACT_KIND).items():
                if only is None or item_id in only:
                    stored.add(stored_answers.record_of_ranking(part, choice, str(grader.metric)))
            continue
        if only is None:
            traces = part.traces(on_damaged=stored.damaged.append)
        else:
            traces = map(part.read, only)
        for trace in traces:
            if trace.problem:
                stored.problems[trace.item_id] = trace.problem
                continue
            if trace.item_id not in stored.records:  # Two parts can hold the same answer.
                stored.leaks.see(trace)
            stored.add(stored_answers.record_of_trace(part, trace, grader, keep=keep))
    return stored


def _not_yet_counted(planned_ids: set[str], ended: set[str]) -> set[str]:
    """Return the items that are left out because the run is unfinished.

    An item has ended if it has an answer, a failed request or a damaged trace. The result is the
    first item in the shuffled order that has not ended, and all items after it. The items before it
    are a random sample. Counting every item that has ended would overestimate the accuracy, because
    short answers end first and are more often right.
    """
    return set(dropwhile(lambda item_id: item_id in ended, shuffled(planned_ids)))


def _choose_rule(records: list[Record], grader: Grader, needs_judge: bool) -> str:
    """Return the rule that grades the answers without a label."""
    if grader.rule != JUDGE or needs_judge or _judge_has_read_any(records):
        return grader.rule
    # The judge was requested, but has read no answer. A built-in task falls back to its metric.
    # Our own tasks have no metric, so they keep the judge.
    return grader.metric or JUDGE


def _judge_has_read_any(records: list[Record]) -> bool:
    """Return whether the judge's model has read at least one of the answers."""
    all_verdicts = _gather(records, stored_answers.VERDICTS)
    # A verdict's `by` names the judge's model. It is empty if that model never read the answer, for
    # example because the answer was truncated.
    return any(JUDGE in verdicts and verdicts[JUDGE].by for verdicts in all_verdicts)


def _drop_unused_judge_verdicts(records: list[Record], rule: str) -> None:
    """Remove the verdicts under `JUDGE`, unless the judge is the rule or has read some answer.

    `record_of_trace` adds a `JUDGE` verdict to every answer if the store holds any verdict of the
    judge, even for another cell. That verdict may be just "ungraded". Without this removal, the
    report would list the judge as a rule of cells that it never read.
    """
    if rule == JUDGE or _judge_has_read_any(records):
        return
    for record in records:
        record[stored_answers.VERDICTS].pop(JUDGE, None)


def _fill_in_missing_labels(records: list[Record], rule: str) -> None:
    """Give each unlabelled answer the verdict of `rule` under the key `LABELS`."""
    for record in records:
        verdicts = record[stored_answers.VERDICTS]  # By rule name. A label is under `LABELS`.
        verdicts.setdefault(LABELS, verdicts[rule])


def _is_wrong(record: Record, verdict: Verdict) -> bool:
    # A failed answer, such as a truncated one, is still right if a built-in task's metric accepts
    # it. Only a built-in task's failed answers have a `CORRECT_DESPITE_FAILURE`.
    return not (verdict.correct or record.get(stored_answers.CORRECT_DESPITE_FAILURE))


def _single_pass_scores(records: list[Record]) -> dict[str, NDArray]:
    """Return a column for each single-pass score that any answer has, in the registry's order.

    `length` always gets a column, even in a cell without answers. A user's formula is left out if
    all its values are NaN and it failed at least once.
    """
    scores_by_answer = _gather(records, stored_answers.SCORES)
    present = {"length"}
    absent: set[str] = set()
    for record in records:
        present.update(record[stored_answers.SCORES])
        absent.update(record[stored_answers.ABSENT_SCORES])
    failed_formulas = absent & user_formulas().keys()
    score_columns = {}
    for name in automatic_score_names():
        if name in present:
            values = np.array([scores.get(name, np.nan) for scores in scores_by_answer])
            is_unusable = name in failed_formulas and np.isnan(values).all()
            if not is_unusable:
                score_columns[name] = values
    return score_columns


def _absent_scores(
    records: list[Record], added: Sequence[AddedMethod], present_scores: Collection[str]
) -> dict[str, str]:
    """Return the scores that some or all finished answers lack, each with a reason.

    Failed answers, such as truncated ones, are checked only if there is no finished answer.
    `present_scores` names the scores that have a column in the cell.
    """
    finished = [
        record for record in records if record[columns.LIVE_STATUS] in columns.FINISHED_STATUSES
    ]
    absent: dict[str, str] = {}
    for record in finished or records:
        absent |= record[stored_answers.ABSENT_SCORES]
    # A score that `uspace score` has stored is not absent, even if the traces cannot provide it.
    for method in added:
        for name in method.scores:
            absent.pop(name, None)
    failed_formulas = absent.keys() & user_formulas().keys()
    # A formula that failed has a column only if it gave values for other answers.
    for name in failed_formulas.intersection(present_scores):
        absent[name] = f"for some of the answers, {absent[name]}"
    return absent


def _optional_columns(
    info: CellInfo, parts: Sequence[Cell], records: list[Record], verdicts: list[Verdict]
) -> dict[str, list[Any]]:
    """Return the optional columns of the `AnswerTable` that a run folder can fill."""
    answers = _gather(records, columns.STORED_ANSWER)
    # A built-in task's metric also grades failed answers, such as truncated ones.
    is_failed_but_graded = [
        record.get(stored_answers.CORRECT_DESPITE_FAILURE) is not None for record in records
    ]
    optional = {
        columns.QUESTION: _question_keys(parts, records),
        columns.WHY_UNGRADED: [
            stored_answers.why_ungraded(info.rule, verdict, answer)
            for verdict, answer in zip(verdicts, answers, strict=True)
        ],
        columns.LIVE_STATUS: _gather(records, columns.LIVE_STATUS),  # The status before grading.
        columns.FORCED: _gather(records, columns.FORCED, False),
        columns.FAILED_BUT_GRADED: is_failed_but_graded,
        columns.PREDICTION: _gather(records, columns.PREDICTION, ""),
        # The prediction as a built-in task's metric compares it, such as "1000" for "$1,000".
        NORMALISED_PREDICTION: _gather(records, NORMALISED_PREDICTION, ""),
        columns.STORED_ANSWER: answers,
    }
    # Each category of doubt has a share at the read-out, but only in a trace with coordinates.
    for name in columns.DOUBT_SHARES:
        if any(name in record for record in records):
            optional[name] = _gather(records, name, np.nan)
    return optional


def _question_keys(parts: Sequence[Cell], records: list[Record]) -> list[str]:
    """Return for each answer the key that is equal for equal questions.

    A run that was imported from an lm-eval log uses the keys that were saved from that log.
    """
    imported: dict[str, Any] = {}
    for part in parts:
        if part.run.settings.imported_from == LM_EVAL_LOG_IMPORT:
            imported |= part.records(IMPORT_RECORD_KIND)
    keys = []
    for record in records:
        import_record = imported.get(record[columns.ID], {})
        keys.append(import_record.get("question", record[columns.QUESTION]))
    return keys


def _question_form(answers: Sequence[StoredAnswer | None], *, is_builtin: bool) -> QuestionForm:
    """Return the form of the keys that `_question_keys` gives.

    The form is "identity" if the keys depend only on the questions themselves, and "prompt" if they
    may also depend on the run's wording.
    """
    # `answer` is None if options were ranked, and an imported answer can come without its question.
    has_questions = all(answer and answer.item.question for answer in answers)
    return "identity" if has_questions and not is_builtin else "prompt"


def _label_origins(
    answers: Sequence[StoredAnswer], grader: Grader, missing_ids: Sequence[str]
) -> LabelOrigins:
    """Find which labels came from another run or seed, and how many seeds repeat each answer.

    An answer inherits the label of an identical answer in another run or seed. Answers that recur
    are mostly right, so inherited labels are biased towards right answers. The result is used to
    test a partly labelled cell for that bias.
    """
    # The cell has a row for each answer, followed by a row for each item whose request failed
    # (`missing_ids`). The entries of those last rows stay False and 0.
    size = len(answers) + len(missing_ids)
    origins = LabelOrigins(from_other_run=np.zeros(size, bool), repeats=np.zeros(size, np.intp))
    other_seeds = {
        part: [
            cell
            for cell in Cell.all_in(part.run)
            if cell.task == part.task and cell.seed != part.seed
        ]
        for part in {answer.cell for answer in answers}
    }
    for row, answer in enumerate(answers):
        trace = answer.trace()
        label = grader.store.find(LABELS, answer.cell, trace)
        origins.from_other_run[row] = label is not None and not label["given_here"]
        for cell in other_seeds[answer.cell]:
            other = cell.find(trace.item_id)
            if other and other.answer.strip() == trace.answer.strip():
                origins.repeats[row] += 1
    return origins


def _is_greedy(settings: RunSettings) -> bool:
    """Return whether a run decoded greedily, or False if its sampling settings are unknown."""
    # For imported completions and texts, `generation` does not say how the answers were sampled.
    if settings.imported_from in (COMPLETION_IMPORT, TEXT_IMPORT) or settings.generation is None:
        return False
    return settings.generation.is_greedy


def _gather(records: list[Record], name: str, default: Any = None) -> list[Any]:
    """Return each record's value under `name`."""
    return [record.get(name, default) for record in records]


def _stack(records: list[Record], name: str) -> NDArray | None:
    """Stack the records' arrays under `name`, with a row of NaN for a record that has none.

    Return None if no record has such an array, or if the arrays differ in shape.
    """
    arrays = [record[name] for record in records if name in record]
    if len({array.shape for array in arrays}) != 1:
        return None
    return np.array(_gather(records, name, np.full_like(arrays[0], np.nan)))
