"""Store a person's labels from a file, for `uspace grade FOLDER --labels FILE`.

The file is usually a report's answers.csv, in which the person has changed the column `correct`.
Only the rows that they changed become labels, since the others still hold a rule's verdict. The
column `reported` keeps that verdict, to tell the two apart. In a file that a person wrote from
scratch, every row is a label.

The whole file is checked before anything is stored. `label_rows.py` finds each row's answer.
"""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from lm_eval_uspace.data.tables.reading import read_table
from lm_eval_uspace.data.tables.table import ColumnSpec
from lm_eval_uspace.grading.grader import Grader
from lm_eval_uspace.grading.label_rows import NamedCell, StoredAnswer, find_answer
from lm_eval_uspace.grading.rules import JUDGE
from lm_eval_uspace.grading.verdict import Verdict
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.verdicts import LABELS, VerdictStore, file_name
from lm_eval_uspace.utils.errors import UspaceError

REPORTED_COLUMN = "reported"
"""The column of answers.csv that repeats `correct` as the report wrote it, so that edits show."""


@dataclass(frozen=True)
class LabelRow:
    """A row of the file, with the stored answer that it is about."""

    line: int
    correct: bool
    is_edited: bool
    """False if `correct` is still the report's verdict, and so is not a person's."""
    item_ids: dict[Cell, str]
    """The answer's item id in each cell that holds a copy of the answer."""


@dataclass
class LabelCounts:
    """What became of a file's rows."""

    stored: int = 0
    """The labels that were stored."""
    contradicting: int = 0
    """The stored labels that contradict the grading rule."""
    unfinished: int = 0
    """The edited rows that were skipped, since their answer is unfinished."""
    overruled: int = 0
    """The unedited rows that differ from an earlier label. That label stays."""


def store_labels(
    path: Path, runs: list[Run], encoding: str | None = None, made_under: str | None = None
) -> LabelCounts:
    """Store all the labels in a file, or none if any row is at fault.

    Args:
        path: The file of labels.
        runs: The runs whose answers it labels.
        encoding: The file's encoding, if that is not Unicode.
        made_under: The `--grading` of the report that wrote the file. It matters only if the file
            lacks the column `reported`.

    Raises:
        UspaceError: If a row fits no answer or contradicts another row. The error names its line.
    """
    store = VerdictStore(runs)
    graders: dict[Cell, Grader] = {}
    for run in runs:
        if (
            not run.settings.is_multiple_choice_run
        ):  # A run that only ranks options has no answers to label.
            for cell in run.cells():
                graders[cell] = Grader([cell], store)
    named_cells = [NamedCell(cell, runs) for cell in graders]
    rows = _read_rows(path, encoding, named_cells, _ReportVerdicts(graders, made_under))

    counts = LabelCounts()
    for row in rows:
        copies = [(cell, cell.read(item_id)) for cell, item_id in row.item_ids.items()]
        finished_copies = [(cell, trace) for cell, trace in copies if not trace.fault]
        if not finished_copies:
            if row.is_edited:
                counts.unfinished += 1
            continue

        first_cell, first_trace = finished_copies[0]
        grader = graders[first_cell]
        if not row.is_edited:
            earlier_label = grader.label(first_cell, first_trace)
            if earlier_label and earlier_label.correct != row.correct:
                counts.overruled += 1
            continue

        rule_verdict = grader.under(grader.rule, first_cell, first_trace)
        reason = f"line {row.line} of {path.name}"
        label = Verdict(rule_verdict.prediction, row.correct, reason=reason, by=path.name)
        for cell, trace in finished_copies:
            grader.save(LABELS, cell, trace, label)
        counts.stored += 1
        if rule_verdict.correct is not None and rule_verdict.correct != row.correct:
            counts.contradicting += 1
    return counts


class _ReportVerdicts:
    """Works out what a report wrote in `correct`, for a report's file that lacks `reported`.

    The report is assumed to have used the rule that `made_under` names, or else the run's own.
    If it really used another rule, that rule's verdicts would be mistaken for a person's edits. So
    when no rule was named, this class also counts how well each other rule explains the file.
    """

    def __init__(self, graders: dict[Cell, Grader], made_under: str | None) -> None:
        self._graders = graders
        self._is_rule_named = bool(made_under)
        self._assumed_rules = {
            cell: Grader([cell], grader.store, made_under).rule for cell, grader in graders.items()
        }
        # For each rule, how many more rows agree with it than with the assumed rule.
        self._lead_by_rule: Counter[str] = Counter()

    def reported(self, answer: StoredAnswer, correct_in_file: bool) -> bool | None:
        """Return the assumed rule's verdict on a row's answer, and count which rules fit it."""
        cell = answer.cell
        grader = self._graders[cell]
        assumed = grader.under(self._assumed_rules[cell], cell, answer.trace).correct
        if self._is_rule_named:
            return assumed

        possible_rules = list(grader.rules)
        if JUDGE in grader.store.rules:
            possible_rules.append(JUDGE)
        for rule in possible_rules:
            rule_fits = grader.under(rule, cell, answer.trace).correct == correct_in_file
            assumed_fits = assumed == correct_in_file
            self._lead_by_rule[rule] += int(rule_fits) - int(assumed_fits)
        return assumed

    def likelier_rules(self) -> list[str]:
        """Return the rules that agree with more rows so far than the assumed rule does."""
        return [rule for rule, lead in self._lead_by_rule.items() if lead > 0]


class _MergedRows:
    """Collects the rows of a file, and keeps one `LabelRow` for each label.

    A label belongs to a question and an answer's text. Several rows can therefore be about the
    same label, as when two seeds gave the same answer. An edited row stands for the unedited ones.
    """

    def __init__(self) -> None:
        self.row_by_label: dict[str, LabelRow] = {}
        self._row_by_location: dict[tuple[tuple[Cell, str], ...], LabelRow] = {}

    def add(self, row: LabelRow, label_name: str) -> None:
        """Add a row, or raise a `ValueError` if it contradicts an earlier one."""
        # Rows for the very same cells and ids must always agree.
        same_location = self._row_by_location.setdefault(tuple(row.item_ids.items()), row)
        _check_agreement(same_location, row)

        same_label = self.row_by_label.setdefault(label_name, row)
        if row.is_edited:
            # Another seed's row with the same answer need not have been edited too.
            if same_label.is_edited:
                _check_agreement(same_label, row)
            self.row_by_label[label_name] = replace(
                row, item_ids=same_label.item_ids | row.item_ids
            )


def _check_agreement(earlier: LabelRow, later: LabelRow) -> None:
    if earlier.correct != later.correct:
        raise ValueError(f"line {earlier.line} says the opposite of this answer. Keep one")


def _read_rows(
    path: Path, encoding: str | None, cells: list[NamedCell], report_verdicts: _ReportVerdicts
) -> list[LabelRow]:
    """Read and check the file, and return one row for each answer whose `correct` is filled in."""
    required_columns = ColumnSpec.from_mapping(required=[("id",), ("correct",)], mapped={})
    table = read_table(path, required_columns, encoding)
    has_reported = REPORTED_COLUMN in table.columns
    reported_values = table.booleans(REPORTED_COLUMN) if has_reported else [None] * len(table.rows)
    correct_values = table.booleans("correct")
    is_from_report = "gold" in table.columns

    merged = _MergedRows()
    for row, correct, reported in zip(table.rows, correct_values, reported_values, strict=True):
        if correct is None:
            continue
        row_texts = {column: str(value).strip() for column, value in row.values.items()}
        try:
            copies = find_answer(row_texts, cells)
            answer = copies[0]
            if is_from_report and not has_reported:
                reported = report_verdicts.reported(answer, correct)
            label_row = LabelRow(
                line=row.line,
                correct=correct,
                is_edited=correct != reported,
                item_ids={copy.cell: copy.trace.item_id for copy in copies},
            )
            merged.add(label_row, label_name=file_name(LABELS, answer.cell, answer.trace))
        except ValueError as error:
            raise UspaceError(f"{path}, line {row.line}: {error}. No label was stored.") from error

    if not merged.row_by_label:
        raise UspaceError(
            f"{path} has no label for these runs. Fill its column `correct` with 1 and 0."
        )
    likelier_rules = report_verdicts.likelier_rules()
    if likelier_rules:
        raise UspaceError(
            f"{path} has no column `{REPORTED_COLUMN}`, so only the rule of its report "
            "shows which rows "
            f"you changed, and it is nearer to {likelier_rules[0]} than to the run's own. Name "
            "that report's rule with --grading. No label was stored."
        )
    return list(merged.row_by_label.values())
