"""Store a person's labels from a file, for `uspace grade FOLDER --labels FILE`.

The file is usually a report's answers.csv, in which the person has changed the column `correct`.
Only the changed rows become labels, since the other rows still hold a rule's verdict. A row counts
as changed if `correct` differs from the column `reported`, which keeps the report's verdict. In a
file that a person wrote from scratch, every row is a label. The word "withdraw" in `correct`
removes an answer's label.

The whole file is checked before anything is stored. The user may pass the same file again, and
`LabelFile` then knows which of its rows were stored before. Labels are looked up by `label_key`, a
hash of the question and the answer. If several runs contain the same answer, these *copies* have
the same key, and so share their labels.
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
"""The column of answers.csv that repeats `correct` as the report wrote it, so that edits show."""


@dataclass(frozen=True)
class LabelRow:
    """A row of the file, with the stored answer that it is about."""

    line: int
    correct: bool | None
    """Whether the answer is right. None withdraws its label."""
    is_edited: bool
    """False if `correct` is still the report's verdict, and so is not a person's."""
    locations: tuple[tuple[Cell, str], ...]
    """The cell and item id of each copy of the answer that the row is about."""


@dataclass
class LabelCounts:
    """The number of a file's rows that had each outcome."""

    stored: int = 0
    """The labels that were stored."""
    contradicting: int = 0
    """The number of `stored` labels that contradict the grading rule."""
    reversed: int = 0
    """The number of `stored` labels that say the opposite of the answer's earlier label."""
    withdrawn: int = 0
    """The earlier labels that were withdrawn."""
    repeated: int = 0
    """The rows that add nothing: they were stored before, or there is no label to withdraw."""
    outdated: int = 0
    """The rows that were stored before, and whose label was later changed or withdrawn."""
    on_failed_answers: int = 0
    """The edited rows that were skipped, since the model did not complete their answer."""
    overruled: int = 0
    """The unedited rows that are overruled by a stored label, which says the opposite."""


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
        runs: The runs whose answers it labels.
        store: The verdicts of those runs.
        encoding: The file's text encoding, such as `cp1252`. None for a Unicode file.
        report_grading: The `--grading` of the report that wrote the file, or None to assume the
            run's own rule. It matters only if the file lacks the column `reported`.
        force: Whether to treat the file as new, even if it was stored before.

    Raises:
        UspaceError: If a row matches no answer, or contradicts another row.
    """
    graders: dict[Cell, Grader] = {}
    for run in runs:
        # A run that only ranks options has no answers to label.
        if not run.settings.is_multiple_choice_run:
            for cell in run.cells():
                graders[cell] = Grader([cell], store)
    # A `NamedCell` adds the names of model, task and seed by which a row can refer to the cell.
    named_cells = [NamedCell(cell, runs) for cell in graders]
    row_by_key = _read_rows(path, encoding, named_cells, _ReportVerdicts(graders, report_grading))

    file_labels = {key: row.correct for key, row in row_by_key.items() if row.is_edited}
    label_file = LabelFile(path, file_labels, store)
    # If this file was stored before, these are the keys of the rows that have not changed since.
    unchanged_keys = set() if force else label_file.unchanged_keys()

    counts = LabelCounts()
    labelled_runs: set[RunFolder] = set()
    for key, row in row_by_key.items():
        copies = [(cell, cell.read(item_id)) for cell, item_id in row.locations]
        # A trace with a `failure_status`, such as truncation, has no answer to label.
        answers = [(cell, trace) for cell, trace in copies if not trace.failure_status]
        if not answers:
            if row.is_edited:
                counts.on_failed_answers += 1
            continue
        cell, trace = answers[0]  # Copies share their labels, so the first copy is enough.
        if row.is_edited:
            _store_row(row, answers, graders[cell], path, counts, is_repeat=key in unchanged_keys)
            labelled_runs.update(copy_cell.run for copy_cell, _ in answers)
        else:
            # An unedited row changes nothing. It is only counted if a label disagrees with it.
            earlier_label = graders[cell].label(cell, trace)
            if earlier_label and earlier_label.correct != row.correct:
                counts.overruled += 1
    # Record the file as stored only now, so that an interrupted command can simply be run again.
    label_file.remember(labelled_runs)
    return counts


def _store_row(
    row: LabelRow,
    answers: list[tuple[Cell, Trace]],
    grader: Grader,
    path: Path,
    counts: LabelCounts,
    *,
    is_repeat: bool,
) -> None:
    """Store an edited row's label if it adds anything, and count the row in `counts`.

    Args:
        answers: The finished copies of the row's answer.
        grader: The grader of the first copy's cell.
        is_repeat: Whether the file had this row when it was stored before.
    """
    labels = grader.store.labels
    cell, trace = answers[0]
    history = labels.history(cell, trace)
    # The last label is the one in force. Its `correct` is None if it is a withdrawal.
    earlier_value = history[-1].correct if history else None

    # A stored withdrawal also counts as contradicting the row. Otherwise, passing an old file again
    # would bring the withdrawn label back.
    is_contradicted_by_label = bool(history) and earlier_value != row.correct
    if is_repeat and is_contradicted_by_label:
        counts.outdated += 1
        return
    is_stored_already = is_repeat and _is_every_copy_recorded(answers, history)

    # A label from an older release is *unsettled* if we cannot tell which answer it was given for.
    # Such a label is not in `history`, but the user can still withdraw it.
    has_label = earlier_value is not None or bool(labels.unsettled(cell, trace))
    withdraws_nothing = row.correct is None and not has_label
    if is_stored_already or withdraws_nothing:
        counts.repeated += 1
        return

    # The rule's own verdict, which ignores any label.
    rule_verdict = grader.verdict_by_rule(grader.rule, cell, trace)
    labels.add(
        answers, row.correct, file_name=path.name, line=row.line, prediction=rule_verdict.prediction
    )
    if row.correct is None:
        counts.withdrawn += 1
        return
    counts.stored += 1
    if earlier_value is not None and earlier_value != row.correct:
        counts.reversed += 1
    if rule_verdict.correct is not None and rule_verdict.correct != row.correct:
        counts.contradicting += 1


def _is_every_copy_recorded(answers: list[tuple[Cell, Trace]], history: list[Label]) -> bool:
    """Return whether each copy in `answers` is listed by some label in `history`.

    A label lists the copies that a person labelled. If a row now also names an unlisted copy, such
    as one in a newer run, the row must be stored again. Otherwise the report would assume that
    nobody chose to label that copy, and might reject its cell's labels as a biased sample.
    """
    labelled_places = {place for label in history for place in label.given_for}
    return all(Place.from_trace(cell, trace) in labelled_places for cell, trace in answers)


class _ReportVerdicts:
    """Works out what a report wrote in `correct`, for a report's file that lacks `reported`.

    We assume that the report used the rule that `report_grading` names, or else the run's rule. If
    the report really used another rule, that rule's verdicts would be mistaken for a person's
    edits. So if the user named no rule, this class also checks whether another rule fits better.
    """

    def __init__(self, graders: dict[Cell, Grader], report_grading: str | None) -> None:
        self._graders = graders
        self._is_rule_named = bool(report_grading)
        # `Grader` chooses the named rule if it can grade the cell, and else the cell's own rule.
        self._assumed_rules = {
            cell: Grader([cell], grader.store, report_grading).rule
            for cell, grader in graders.items()
        }
        # For each rule, how many more rows agree with it than with the assumed rule.
        self._lead_by_rule: Counter[str] = Counter()

    def reported(self, answer: StoredAnswer, correct_in_file: bool) -> bool | None:
        """Return the assumed rule's verdict, and count which rules agree with the file's row."""
        cell = answer.cell
        grader = self._graders[cell]
        assumed_rule = self._assumed_rules[cell]
        assumed_correct = grader.verdict_by_rule(assumed_rule, cell, answer.trace).correct
        if self._is_rule_named:
            return assumed_correct

        possible_rules = list(grader.rules)  # All rules for this task, except the judge.
        if JUDGE in grader.store.rules:  # The judge has stored some verdicts.
            possible_rules.append(JUDGE)
        assumed_fits = assumed_correct == correct_in_file
        for rule in possible_rules:
            rule_fits = grader.verdict_by_rule(rule, cell, answer.trace).correct == correct_in_file
            self._lead_by_rule[rule] += int(rule_fits) - int(assumed_fits)
        return assumed_correct

    def likelier_rules(self) -> list[str]:
        """Return the rules that agree with more rows so far than the assumed rule does."""
        return [rule for rule, lead in self._lead_by_rule.items() if lead > 0]


class _MergedRows:
    """Collects the rows of a file, and keeps one `LabelRow` for each `label_key`.

    Several rows can have the same key, as when two seeds gave the same answer. An edited row then
    replaces the unedited ones, and several edited rows are merged into one.
    """

    def __init__(self) -> None:
        self.row_by_key: dict[str, LabelRow] = {}
        self._row_by_locations: dict[tuple[tuple[Cell, str], ...], LabelRow] = {}

    def add(self, row: LabelRow, key: str) -> None:
        """Add a row, or raise a `ValueError` if it contradicts an earlier one."""
        # Two rows that name the same cells and ids must agree, even if one of them is unedited.
        # Rows that share only their key must agree only if both are edited, since a person may have
        # corrected just one copy of the answer.
        first_with_locations = self._row_by_locations.setdefault(row.locations, row)
        _check_agreement(first_with_locations, row)

        kept_row = self.row_by_key.setdefault(key, row)
        if not row.is_edited:
            return
        if kept_row.is_edited:
            _check_agreement(kept_row, row)
            locations = dict.fromkeys(kept_row.locations + row.locations)  # Without repeats.
            row = replace(row, locations=tuple(locations))
        self.row_by_key[key] = row


def _check_agreement(earlier: LabelRow, later: LabelRow) -> None:
    if earlier.correct != later.correct:
        raise ValueError(f"line {earlier.line} gives the same answer the opposite label. Keep one")


def _read_rows(
    path: Path, encoding: str | None, cells: list[NamedCell], report_verdicts: _ReportVerdicts
) -> dict[str, LabelRow]:
    """Read and check the file, and return the rows whose `correct` is filled in, by `label_key`."""
    # Each tuple lists the accepted names of one required column.
    required_columns = ColumnSpec.from_mapping(required=[("id",), ("correct",)], mapped={})
    table = read_table(path, required_columns, encoding)
    has_reported = REPORTED_COLUMN in table.columns
    reported_values = table.booleans(REPORTED_COLUMN) if has_reported else [None] * len(table.rows)
    # `booleans` gives None for a blank, but would refuse the word "withdraw".
    correct_values = _without_withdrawals(table).booleans("correct")
    is_from_report = "gold" in table.columns  # Only a report's answers.csv has that column.

    merged = _MergedRows()
    for row, correct, reported in zip(table.rows, correct_values, reported_values, strict=True):
        if correct is None and not _is_withdrawal(row):  # `correct` was left blank.
            continue
        row_texts = {column: str(value).strip() for column, value in row.values.items()}
        try:
            copies = find_answer(row_texts, cells)
            answer = copies[0]
            # If a report's file lacks the column `reported`, work out the value that it would have.
            if is_from_report and not has_reported and correct is not None:
                reported = report_verdicts.reported(answer, correct)
            # In a file written from scratch, `reported` is None, so every row counts as edited.
            label_row = LabelRow(
                line=row.line,
                correct=correct,
                is_edited=_is_withdrawal(row) or correct != reported,
                locations=tuple((copy.cell, copy.trace.item_id) for copy in copies),
            )
            merged.add(label_row, label_key(answer.cell, answer.trace))
        except ValueError as error:
            raise UspaceError(f"{path}, line {row.line}: {error}. No label was stored.") from error

    if not merged.row_by_key:
        raise UspaceError(
            f"{path} has no label for these runs. Fill its column `correct` with 1 and 0."
        )
    likelier_rules = report_verdicts.likelier_rules()
    if likelier_rules:
        raise UspaceError(
            f"{path} has no column `{REPORTED_COLUMN}`, so the rows that you changed are found by "
            f"comparing it with a grading rule. It agrees better with {likelier_rules[0]} than "
            "with the run's own rule. Use --grading to name the rule of the report that the file "
            "came from. No label was stored."
        )
    return merged.row_by_key


def _is_withdrawal(row: Row) -> bool:
    return str(row.values["correct"]).strip().lower() == WITHDRAW


def _without_withdrawals(table: Table) -> Table:
    """Return a copy of the table in which `correct` is blank wherever it withdraws a label."""
    rows = [
        Row(row.line, {**row.values, "correct": ""}) if _is_withdrawal(row) else row
        for row in table.rows
    ]
    return replace(table, rows=rows)
