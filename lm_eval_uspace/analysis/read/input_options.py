"""Parse and apply the options with which a user says how to interpret the inputs.

- `--column length=n` says which of a score table's columns holds one of ours.
- `--confidence NAME` says that a higher value of a score means more likely right.
- `--same-task A=B` says that two tasks are the same.

`inputs.py` calls these functions while it reads the inputs into `RawCell`s, which are cells whose
items are not yet matched across seeds and models. A function that takes `notes` appends its
messages for the user to that list.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.read.raw_cell import RawCell
from lm_eval_uspace.analysis.read.table_questions import has_task_prefix
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import join_with_and


def parse_columns(texts: Sequence[str]) -> dict[str, str]:
    """Map our column names to the user's, both in lower case, from the values of `--column`.

    For example, ["length=N_Tokens"] gives {"length": "n_tokens"}.
    """
    column_mapping: dict[str, str] = {}
    for text in texts:
        left, _, right = text.partition("=")
        our_name, user_name = left.strip().lower(), right.strip().lower()
        is_incomplete = not our_name or not user_name
        is_repeated = our_name in column_mapping or user_name in column_mapping.values()
        if is_incomplete or is_repeated:
            raise UspaceError(
                f"Cannot use --column {text}. Write our name and then yours, as in "
                "length=n_tokens, and each name only once."
            )
        column_mapping[our_name] = user_name
    return column_mapping


def to_our_names(names: Sequence[str], column_mapping: dict[str, str]) -> frozenset[str]:
    """Put column names in lower case, and apply the renaming that `--column` asks for.

    After `--column length=n_tokens`, both `n_tokens` and `length` give `length`.
    """
    our_name_by_user_name = {user_name: our_name for our_name, user_name in column_mapping.items()}
    lower_case_names = [name.strip().lower() for name in names]
    return frozenset(our_name_by_user_name.get(name, name) for name in lower_case_names)


def negate_confidences(
    cells: list[RawCell], confidences: frozenset[str], notes: list[str]
) -> list[RawCell]:
    """Negate the scores that `--confidence` names, so that higher means more likely wrong."""
    if not confidences:
        return cells
    _check_confidences_exist(cells, confidences)
    listed = join_with_and(sorted(confidences))
    notes.append(f"Negated as --confidence asks, so that higher means doubt: {listed}.")
    negated_cells = []
    for cell in cells:
        negated_columns = {}
        for score_name in cell.info.scores:
            if score_name.lower() in confidences:
                column = columns.score_column(score_name)
                negated_columns[column] = -cell.rows[column]
        negated_cells.append(replace(cell, rows=cell.rows.assign(**negated_columns)))
    return negated_cells


def _check_confidences_exist(cells: list[RawCell], confidences: frozenset[str]) -> None:
    score_names = {name.lower() for cell in cells for name in cell.info.scores}
    choices = sorted(score_names - {"length"})  # Length is never a confidence.
    for name in sorted(confidences):
        if name not in choices:
            raise UspaceError(
                f"--confidence names {name!r}, but no table has such a score. Choose "
                f"from: {', '.join(choices) or 'none'}."
            )


def rename_same_tasks(cells: list[RawCell], same_tasks: Sequence[str]) -> list[RawCell]:
    """Apply each `--same-task A=B` in turn, which renames task B to A.

    Tasks are never merged automatically, because only the user knows whether an id refers to the
    same question in both tasks.
    """
    for option_value in same_tasks:
        current_tasks = sorted({cell.info.task for cell in cells})
        new_task, old_task = _parse_same_task(option_value, current_tasks)
        cells = [
            _with_task_name(cell, new_task) if cell.info.task == old_task else cell
            for cell in cells
        ]
    return cells


def _parse_same_task(option_value: str, tasks: list[str]) -> tuple[str, str]:
    """Return the tasks A and B of `--same-task A=B`."""
    # A task's name can hold an equals sign too, so we try each pair instead of splitting the text.
    for task_a, task_b in permutations(tasks, 2):
        if option_value == f"{task_a}={task_b}":
            return task_a, task_b
    raise UspaceError(
        f"Cannot use --same-task {option_value}. Write it as A=B, where A and B are two of these "
        f"tasks: {', '.join(tasks)}."
    )


def _with_task_name(cell: RawCell, new_task: str) -> RawCell:
    """Return a copy of the cell that belongs to another task.

    The column `QUESTION` holds a *key* that identifies each row's question: its text, a hash, or
    the task's name followed by an id. Keys of the last form are renamed too, so that "old_task 17"
    becomes "new_task 17".
    """
    old_task = cell.info.task
    keys_may_be_texts = cell.info.question_form == "text"
    keys = []
    for key, item_id in zip(cell.rows[columns.QUESTION], cell.rows[columns.ID], strict=True):
        if keys_may_be_texts:
            # A text can start with the task's name by chance, as "translate this into French" does
            # in a task "translate". So this test also requires the rest to look like an id.
            # In a table from `load_answers`, the rest can be the row's own id, of any length.
            names_task = has_task_prefix(key, old_task) or key == f"{old_task} {item_id}"
        else:
            names_task = key.startswith(f"{old_task} ")
        keys.append(key.replace(old_task, new_task, 1) if names_task else key)
    rows = cell.rows.assign(**{columns.QUESTION: columns.text_column(keys)})
    return replace(cell, rows=rows).renamed(task=new_task)
