"""Find the stored answer that a row of answers.csv is about.

A report lists answers in answers.csv, and a person enters labels there, usually in a spreadsheet.

A row names its answer by the columns `model`, `task`, `seed` and `id`, and may repeat its
`question` and `answer`. Only `id` is required. `find_answer` narrows the stored answers down by
each column that the row has, and fails unless one answer, or several copies of one answer, are
left. `labels.py` then stores the row's label for that answer.
"""

from collections.abc import Mapping
from typing import NamedTuple

from lm_eval_uspace.data.tables.csv_text import fit_spreadsheet_cell, unescape_formula
from lm_eval_uspace.grading.retyped import is_same_text, normalise_number
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.label import label_key
from lm_eval_uspace.store.naming import has_tag
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.formatting import TASK_LABEL, add_tag
from lm_eval_uspace.utils.grouping import group_by

_CELL_COLUMNS = ("model", "task", "seed")
"""The columns that say which cell a row belongs to."""


class NamedCell:
    """A cell, with every name that a report may have given it in answers.csv.

    A report passes model names and ids through `fit_spreadsheet_cell`, which removes control
    characters and shortens a very long text. This class does the same, so that the names match.

    Attributes:
        model_names: The names that the cell's model may have in a report.
        names: The cell's plain `model`, `task` and `seed`, to which a report may add a tag or a
            file name. `model` is the first of `model_names`, and so is equal in all shards.
    """

    def __init__(self, cell: Cell, runs: list[Run]) -> None:
        self.cell = cell
        # Run folders with the same fingerprint, such as shards, count as one run. Each may have
        # loaded the model from a different path, and a report uses any one of the resulting names.
        fingerprint = cell.run.settings.fingerprint
        same_runs = [run for run in runs if run.settings.fingerprint == fingerprint]
        self.model_names = [fit_spreadsheet_cell(run.model) for run in same_runs]
        self.names = {"model": self.model_names[0], "task": cell.task, "seed": str(cell.seed)}
        # A spreadsheet may save the id "007" as "7". So we group the ids of the cell's items by
        # their saved form, as in {"7": ["007", "7"]}.
        self._ids_by_normalised_id = group_by(
            sorted(cell.planned_ids()),
            lambda item_id: normalise_number(fit_spreadsheet_cell(item_id)),
        )

    def fits(self, column: str, value: str) -> bool:
        """Return whether a row's `model`, `task` or `seed` matches this cell or is blank."""
        if not value:
            return True
        if column == "seed":
            return normalise_number(value) == self.names["seed"]
        if column == "model":
            return any(self._fits_model(value, name) for name in self.model_names)
        return self._fits_task(value)

    def _fits_model(self, value: str, model_name: str) -> bool:
        """Return whether `value` is the model's name, alone or with a tag that fits this run.

        A report tells runs of one model apart as "NAME [TAG]". The tag is the run's fingerprint,
        or the settings that differ between the runs.
        """
        if value == model_name:
            return True
        run = self.cell.run
        tag = value.removeprefix(f"{model_name} [").removesuffix("]")
        if value != add_tag(model_name, tag):  # `value` does not have the form "NAME [TAG]".
            return False
        # `has_tag` checks that the run has the settings in a tag such as "temperature=0.7".
        return tag == run.fingerprint or has_tag(run, self.cell.items.wording, tag)

    def _fits_task(self, value: str) -> bool:
        """Return whether `value` is the task's name, and any file or tag in it matches this cell.

        If a task was run on several sets of questions, a report writes names such as
        "uspace_custom (exam.csv) [0a1b2c3d]". `TASK_LABEL` splits such a name into the `task`, the
        `file` (the end of the question file's path) and the `tag` (the start of the set's hash).
        """
        if value == self.cell.task:
            return True
        name_parts = TASK_LABEL.fullmatch(value)
        if not name_parts or name_parts["task"] != self.cell.task:
            return False
        # Two imported logs may each have half of a task's questions, and so different hashes. A
        # report merges them under one tag, so the tag need not match such a cell's own hash.
        may_be_merged = bool(self.cell.items.part_of)
        tag = name_parts["tag"]
        if tag and not may_be_merged:
            return any(sha256.startswith(tag) for sha256 in self._item_set_hashes())
        return self._fits_file(name_parts["file"] or "")

    def _item_set_hashes(self) -> tuple[str, str]:
        """Return the two hashes by which a report may name this cell's set of questions."""
        return self.cell.items.questions_sha256, self.cell.items.content_sha256

    def _fits_file(self, path_ending: str) -> bool:
        """Return whether `path_ending` is blank, or names this cell's question file."""
        # If two files would get the same name, a report writes "1a2b3c4d/quiz.csv", with a hash in
        # place of the folder. Remove this cell's hash. Any other stays, and fails the comparison.
        for sha256 in self._item_set_hashes():
            path_ending = path_ending.removeprefix(f"{sha256[:8]}/")
        if not path_ending:
            return True
        # Only whole names match, so that a row for a.csv is not taken to be about data.csv.
        question_file = self.cell.file().as_posix()
        return question_file == path_ending or question_file.endswith(f"/{path_ending}")

    def traces(self, row_id: str) -> list[Trace]:
        """Return the stored traces that a row with this id may be about.

        A spreadsheet saves 007 as 7. If a task has both ids, a row with 7 may therefore be about
        either item, so both traces are returned. A row with 007 can only be about item 007.
        """
        normalised_id = normalise_number(row_id)
        item_ids = self._ids_by_normalised_id.get(normalised_id, [])
        is_original_spelling = row_id != normalised_id  # A spreadsheet never turns 7 into 007.
        if is_original_spelling and row_id in item_ids:
            item_ids = [row_id]
        traces = [self.cell.find(item_id) for item_id in item_ids]
        return [trace for trace in traces if trace]


class StoredAnswer(NamedTuple):
    """A trace, and the cell that holds it."""

    named_cell: NamedCell
    trace: Trace

    @property
    def cell(self) -> Cell:
        return self.named_cell.cell

    def text_in_column(self, column: str) -> str:
        """Return what a report writes for this answer in the column `question` or `answer`."""
        text = (
            self.trace.item.question_with_background if column == "question" else self.trace.answer
        )
        return fit_spreadsheet_cell(text)


def find_answer(row: Mapping[str, str], cells: list[NamedCell]) -> list[StoredAnswer]:
    """Return the one answer that a row is about, once for each cell that holds a copy of it.

    Args:
        row: The row's values by column.
        cells: All the cells of the runs that are being labelled.

    Raises:
        ValueError: If no answer fits, or several different ones do. The message is for the user.
    """
    # A report writes "=1" as "'=1", so that spreadsheets do not evaluate it. Undo that here.
    row_id = unescape_formula(row.get("id", ""))
    candidates = []
    for named_cell in _fitting_cells(row, cells):
        for trace in named_cell.traces(row_id):
            candidates.append(StoredAnswer(named_cell, trace))
    if not candidates:
        raise ValueError(f"no answer here has the id {row_id!r}. Fix or remove the row")

    for column in ("question", "answer"):
        if column not in row:
            continue
        unchanged = _with_text(row[column], column, candidates)
        if not unchanged:
            stored_text = candidates[0].text_in_column(column)
            raise ValueError(
                f"the {column} of {row_id!r} has changed: the run has {stored_text!r:.80}, but the "
                f"row has {row[column]!r:.80}. Label it again from a new answers.csv. If only the "
                f"spreadsheet changed the text, delete the column `{column}`"
            )
        candidates = unchanged

    # Several candidates are fine if they are copies of one answer. Copies have the same model, task
    # and seed, and the same `label_key`, which hashes the question and the answer.
    distinct_answers = set()
    for candidate in candidates:
        cell_names = tuple(candidate.named_cell.names.values())
        distinct_answers.add((cell_names, label_key(candidate.cell, candidate.trace)))
    if len(distinct_answers) > 1:
        raise ValueError(
            f"the id {row_id!r} fits {len(candidates)} answers. Name one run folder, or label a "
            "new report's answers.csv and keep its columns model, task, seed, question and answer"
        )
    return candidates


def _with_text(text: str, column: str, candidates: list[StoredAnswer]) -> list[StoredAnswer]:
    """Return the candidates that have this text in the column `question` or `answer`.

    A report writes a question together with its passage and earlier messages. If no candidate has
    that whole text, `text` is compared with only the question and its options, so that a row may
    leave out the rest.
    """
    matches = [answer for answer in candidates if is_same_text(text, answer.text_in_column(column))]
    if matches or column != "question":
        return matches
    return [
        answer
        for answer in candidates
        if is_same_text(text, fit_spreadsheet_cell(answer.trace.item.question_with_options))
    ]


def _fitting_cells(row: Mapping[str, str], cells: list[NamedCell]) -> list[NamedCell]:
    """Return the cells that fit the row's model, task and seed, or raise a `ValueError`."""
    for column in _CELL_COLUMNS:
        value = unescape_formula(row.get(column, ""))
        fitting = [cell for cell in cells if cell.fits(column, value)]
        if not fitting:
            known_values = sorted({cell.names[column] for cell in cells})
            raise ValueError(
                f"there is no {column} {value!r} here, only {known_values}. Name the folder that "
                "the report was made from, or remove the row"
            )
        cells = fitting
    return cells
