"""Store a person's labels from a file, for `uspace grade FOLDER --labels FILE`.

The file is usually a report's answers.csv, in which the person has edited the column `correct`. The
column `reported` keeps the report's verdict, so a row is *edited* if the two columns differ. Only
edited rows become labels. In a file that a person wrote from scratch, every row counts as edited.
The word "withdraw" in `correct` withdraws the answer's earlier labels.

Labels are looked up by `label_key`, a hash of the question and the answer. Answers with the same
key, such as identical answers in two runs or under two seeds, are *copies* and share their labels.

The whole file is checked before any label is stored. The user may pass a file a second time. A row
that it already had the first time is *resubmitted*, and must not undo a later correction.
"""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from lm_eval_uspace.data.tables.reading import read_table
from lm_eval_uspace.data.tables.table import ColumnSpec, Row, Table
from lm_eval_uspace.grading.grader import Grader
from lm_eval_uspace.grading.label_history import WITHDRAW
from lm_eval_uspace.grading.label_rows import NamedCell, StoredAnswer, find_answer
from lm_eval_uspace.grading.rules import JUDGE
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.label import Label, Place, label_key
from lm_eval_uspace.store.label_files import LabelFile
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.run_folder import RunFolder
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.errors import UspaceError

REPORTED_COLUMN = "reported"
"""The column of answers.csv that holds the report's own verdict, for comparison with `correct`."""

_Locations = tuple[tuple[Cell, str], ...]
"""Where the copies of an answer are: the cell and the item id of each."""
_Copies = list[tuple[Cell, Trace]]
"""The copies of an answer, loaded: the cell and the trace of each."""


@dataclass(frozen=True)
class LabelRow:
    """A row of the file, matched to the answer that it names."""

    line: int
    correct: bool | None
    """Whether the answer is right. None withdraws its label."""
    is_edited: bool
    """Whether `correct` is the person's own statement, rather than the report's verdict."""
    locations: _Locations


@dataclass
class LabelCounts:
    """What became of a file's rows. Rows that name copies of one answer count once."""

    stored: int = 0
    """Rows that were stored as a label of right or wrong."""
    contradicting: int = 0
    """The number of stored labels that say the opposite of the grading rule."""
    reversed: int = 0
    """The number of stored labels that say the opposite of the answer's previous label."""
    withdrawn: int = 0
    """Rows that withdrew a label."""
    repeated: int = 0
    """Resubmitted rows whose label is still in force, and withdrawals with no label to withdraw."""
    outdated: int = 0
    """Resubmitted rows that were skipped, because their label has been changed or withdrawn."""
    on_failed_answers: int = 0
    """Edited rows that were skipped, because the model did not complete their answer."""
    overruled: int = 0
    """Unedited rows in which the report's verdict is the opposite of a stored label."""


def store_labels(
    path: Path,
    runs: list[Run],
    store: VerdictStore,
    *,
    encoding: str | None = None,
    report_grading: str | None = None,
    force: bool = False,
) -> LabelCounts:
    """Store all the new labels in a file, or store nothing if any row is invalid.

    Args:
        path: The file of labels.
        runs: The runs whose answers the file labels.
        store: Holds the verdicts and the labels of those runs.
        encoding: The file's text encoding, such as `cp1252`. None for a Unicode file.
        report_grading: The option `--grading` of the report that wrote the file, or None to assume
            each cell's own rule. It matters only if the file lacks the column `reported`.
        force: Whether to treat every row as new, even a resubmitted one.

    Raises:
        UspaceError: If a row matches no answer, or contradicts another row.
    """
    cells = _cells_with_generated_answers(runs)
    graders = {cell: Grader([cell], store) for cell in cells}
    # A `NamedCell` knows the names of model, task and seed by which a row can refer to the cell.
    named_cells = [NamedCell(cell, runs) for cell in cells]
    report_rule = _AssumedReportRule(graders, report_grading)
    row_by_key = _read_label_rows(path, encoding, named_cells, report_rule)

    correct_by_key = {key: row.correct for key, row in row_by_key.items() if row.is_edited}
    # `LabelFile` compares this file with the records of the files that were passed earlier.
    label_file = LabelFile(path, correct_by_key, store)
    resubmitted_keys = set() if force else label_file.unchanged_keys()

    counts = LabelCounts()
    labelled_folders: set[RunFolder] = set()
    for key, row in row_by_key.items():
        copies = _completed_copies(row)
        if not row.is_edited:
            if copies and _is_overruled(row, copies, graders):
                counts.overruled += 1
        elif copies:
            _store_row(row, copies, graders, path, counts, is_resubmitted=key in resubmitted_keys)
            labelled_folders.update(cell.run for cell, _ in copies)
        else:
            counts.on_failed_answers += 1
    # Record the file in those folders last, so that an interrupted command can be run again.
    label_file.remember(labelled_folders)
    return counts


def _cells_with_generated_answers(runs: list[Run]) -> list[Cell]:
    """Return the cells, each once, of the runs that generate text rather than rank options."""
    generating_runs = [run for run in runs if not run.settings.is_option_ranking_run]
    return list(dict.fromkeys(cell for run in generating_runs for cell in run.cells()))


def _completed_copies(row: LabelRow) -> _Copies:
    """Load the copies that a row names, except the failed ones, which cannot be labelled."""
    copies = [(cell, cell.read(item_id)) for cell, item_id in row.locations]
    return [(cell, trace) for cell, trace in copies if not trace.failure_status]


def _is_overruled(row: LabelRow, copies: _Copies, graders: dict[Cell, Grader]) -> bool:
    """Return whether the row's answer has a label that says the opposite of the row."""
    cell, trace = copies[0]  # Copies share their labels, so the first is enough.
    label = graders[cell].label(cell, trace)
    return label is not None and label.correct != row.correct


def _store_row(
    row: LabelRow,
    copies: _Copies,
    graders: dict[Cell, Grader],
    path: Path,
    counts: LabelCounts,
    *,
    is_resubmitted: bool,
) -> None:
    """Store an edited row as a label or skip it, and add the outcome to `counts`.

    A new row that says right or wrong is always stored, even if it agrees with the label in force.
    """
    cell, trace = copies[0]  # Copies share their labels, so the first is enough.
    grader = graders[cell]
    labels = grader.store.labels
    history = labels.history(cell, trace)  # The last entry is in force. It can be a withdrawal.

    if is_resubmitted and history:
        # Passing an old file again must not undo a later correction or withdrawal.
        if history[-1].correct != row.correct:
            counts.outdated += 1
            return
        if _is_each_copy_labelled_directly(history, copies):
            counts.repeated += 1
            return

    previous_correct = history[-1].correct if history else None  # None if no label is in force.
    if row.correct is None:
        # Earlier versions of this package stored some labels with too little detail to tell which
        # answer they were for. These *unsettled* labels are not in `history`, but can be withdrawn.
        can_withdraw = previous_correct is not None or bool(labels.unsettled(cell, trace))
        if not can_withdraw:
            counts.repeated += 1
            return

    # A person says only right or wrong, so the label takes its prediction from the rule.
    rule_verdict = grader.verdict_by_rule(grader.rule, cell, trace)
    labels.add(
        copies, row.correct, file_name=path.name, line=row.line, prediction=rule_verdict.prediction
    )
    if row.correct is None:
        counts.withdrawn += 1
        return
    counts.stored += 1
    if previous_correct is not None and previous_correct != row.correct:
        counts.reversed += 1
    if rule_verdict.correct is not None and rule_verdict.correct != row.correct:
        counts.contradicting += 1


def _is_each_copy_labelled_directly(history: list[Label], copies: _Copies) -> bool:
    """Return whether each copy was itself labelled, and did not just inherit another copy's label.

    The difference matters because the report does not take inherited labels for a random sample.
    So a resubmitted row is stored again if it now names a further copy, such as one in a newer run.
    """
    labelled_places = {place for label in history for place in label.given_for}
    return all(Place.from_trace(cell, trace) in labelled_places for cell, trace in copies)


class _AssumedReportRule:
    """The rule that we assume a report used, if its answers.csv lacks the column `reported`.

    That rule's verdicts stand in for the column. It is the rule that `report_grading` names, or
    else each cell's own rule. If the report really used another rule, that rule's verdicts would be
    mistaken for a person's edits. So if the user named no rule, we also count whether another rule
    agrees with more of the file's rows.
    """

    def __init__(self, graders: dict[Cell, Grader], report_grading: str | None) -> None:
        self._graders = graders
        self.was_named_by_user = bool(report_grading)
        # `Grader` falls back on the cell's own rule if the named rule cannot grade the cell.
        self._rule_by_cell = {
            cell: Grader([cell], grader.store, report_grading).rule
            for cell, grader in graders.items()
        }
        # For each rule: the rows that agree with it, minus those that agree with the assumed rule.
        self._extra_agreements: Counter[str] = Counter()

    def grade(self, answer: StoredAnswer) -> bool | None:
        """Return whether the assumed rule finds an answer right, or None if it cannot tell."""
        return self._grade_by(self._rule_by_cell[answer.cell], answer)

    def count_agreements(self, answer: StoredAnswer, in_file: bool, assumed: bool | None) -> None:
        """Count which rules agree with one row. `assumed` is the result of `grade` for the row."""
        grader = self._graders[answer.cell]
        possible_rules = list(grader.rules)  # These never include the judge.
        has_judge_verdicts = JUDGE in grader.store.rules
        if has_judge_verdicts:
            possible_rules.append(JUDGE)
        assumed_rule_agrees = assumed == in_file
        for rule in possible_rules:
            rule_agrees = self._grade_by(rule, answer) == in_file
            self._extra_agreements[rule] += int(rule_agrees) - int(assumed_rule_agrees)

    def likelier_rules(self) -> list[str]:
        """Return the rules that agree with more of the counted rows than the assumed rule does."""
        return [rule for rule, extra in self._extra_agreements.items() if extra > 0]

    def _grade_by(self, rule: str, answer: StoredAnswer) -> bool | None:
        return self._graders[answer.cell].verdict_by_rule(rule, answer.cell, answer.trace).correct


class _MergedRows:
    """Collects the rows of a file, and keeps one `LabelRow` for each `label_key`.

    Rows that name copies of one answer have the same key. If any of them is edited, the edited ones
    are merged and the others are dropped. Otherwise the first is kept.
    """

    def __init__(self) -> None:
        self.row_by_key: dict[str, LabelRow] = {}
        self._first_row_by_locations: dict[_Locations, LabelRow] = {}

    def add(self, row: LabelRow, key: str) -> None:
        """Add a row, or raise a `ValueError` if it contradicts an earlier one."""
        # Two rows that name the very same copies must agree, whether edited or not.
        if row.locations in self._first_row_by_locations:
            _check_agreement(self._first_row_by_locations[row.locations], row)
        else:
            self._first_row_by_locations[row.locations] = row

        earlier = self.row_by_key.get(key)
        if earlier is None:
            self.row_by_key[key] = row
        elif row.is_edited and earlier.is_edited:
            _check_agreement(earlier, row)
            distinct_locations = tuple(dict.fromkeys(earlier.locations + row.locations))
            self.row_by_key[key] = replace(row, locations=distinct_locations)
        elif row.is_edited:
            # The two rows may disagree, because a person may have corrected just one of the copies.
            self.row_by_key[key] = row


def _check_agreement(earlier: LabelRow, later: LabelRow) -> None:
    if earlier.correct != later.correct:
        raise ValueError(f"line {earlier.line} gives the same answer the opposite label. Keep one")


def _read_label_rows(
    path: Path, encoding: str | None, cells: list[NamedCell], report_rule: _AssumedReportRule
) -> dict[str, LabelRow]:
    """Read and check the file, and return the rows whose `correct` is filled in, by `label_key`."""
    # Each tuple lists the accepted names of one required column.
    column_spec = ColumnSpec.from_mapping(required=[("id",), ("correct",)], mapped={})
    table = read_table(path, column_spec, encoding)
    has_reported = REPORTED_COLUMN in table.columns
    reported_values = table.booleans(REPORTED_COLUMN) if has_reported else [None] * len(table.rows)
    # `booleans` gives None for a blank, but would refuse the word "withdraw".
    correct_values = _with_withdrawals_blanked(table).booleans("correct")
    # A report's answers.csv has a column `gold`. We assume that a file from scratch has none.
    is_from_report = "gold" in table.columns
    must_infer_reported = is_from_report and not has_reported

    merged = _MergedRows()
    for row, correct, reported in zip(table.rows, correct_values, reported_values, strict=True):
        is_withdrawal = _is_withdrawal(row)
        is_blank = correct is None and not is_withdrawal
        if is_blank:
            continue
        row_texts = {column: str(value).strip() for column, value in row.values.items()}
        try:
            matches = find_answer(row_texts, cells)  # One match for each copy that the row names.
            answer = matches[0]
            if must_infer_reported and correct is not None:  # A withdrawal is always an edit.
                reported = report_rule.grade(answer)
                if not report_rule.was_named_by_user:
                    report_rule.count_agreements(answer, in_file=correct, assumed=reported)
            # `reported` is None if no report gave a verdict, so the row then counts as edited.
            is_edited = is_withdrawal or correct != reported
            locations = tuple((match.cell, match.trace.item_id) for match in matches)
            label_row = LabelRow(row.line, correct, is_edited, locations)
            merged.add(label_row, label_key(answer.cell, answer.trace))
        except ValueError as error:  # The row names no single answer, or contradicts another row.
            raise UspaceError(f"{path}, line {row.line}: {error}. No label was stored.") from error

    if not merged.row_by_key:
        raise UspaceError(
            f"{path} has no label for these runs. Fill its column `correct` with 1 and 0."
        )
    _check_assumed_rule(path, report_rule)
    return merged.row_by_key


def _check_assumed_rule(path: Path, report_rule: _AssumedReportRule) -> None:
    """Raise an `UspaceError` if the file agrees better with another rule than the assumed one."""
    likelier_rules = report_rule.likelier_rules()
    if likelier_rules:
        raise UspaceError(
            f"{path} has no column `{REPORTED_COLUMN}`, so the rows that you changed are found by "
            f"comparing it with a grading rule. It agrees better with {likelier_rules[0]} than "
            "with the run's own rule. Use --grading to name the rule of the report that the file "
            "came from. No label was stored."
        )


def _is_withdrawal(row: Row) -> bool:
    return str(row.values["correct"]).strip().lower() == WITHDRAW


def _with_withdrawals_blanked(table: Table) -> Table:
    """Return a copy of the table in which `correct` is blank wherever it withdraws a label."""
    rows = [
        Row(row.line, {**row.values, "correct": ""}) if _is_withdrawal(row) else row
        for row in table.rows
    ]
    return replace(table, rows=rows)
