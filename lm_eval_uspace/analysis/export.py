"""Export the `AnswerTable` for users, as the rows of items.csv or as `load_answers`' DataFrame.

Either export can be read again as a score table, and must then give the same results. So it holds
more than verdicts and scores: it also says which rows ask the same question, and why an answer has
no verdict.

A *question key* is a string that is equal for rows that ask the same question, or "" if the
question is unknown. All keys of a cell have one form, its `question_form`:

- "text": the question's own text, from a score table.
- "identity": a hash of the question without any run's wording, so it matches across runs.
- "prompt": a hash that can include the run's wording, so it matches only within the cell.

items.csv has the keys in its column `question`, as the `AnswerTable` does. The DataFrame has the
readable question in that column, and the keys in `question_key`.
"""

import re
from collections.abc import Sequence
from os import PathLike

import numpy as np
import pandas as pd

from lm_eval_uspace.analysis import columns, counting
from lm_eval_uspace.analysis.cell import StoredAnswer
from lm_eval_uspace.analysis.options import ReadingOptions
from lm_eval_uspace.analysis.read.inputs import as_paths, read_inputs
from lm_eval_uspace.analysis.read.table_questions import has_task_prefix
from lm_eval_uspace.analysis.score_names import FITTED_SCORES, score_names
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.store.trace import MISSING
from lm_eval_uspace.utils.console import enable_log_output

TEXT_COLUMNS = (columns.QUESTION, "gold", "answer")
"""The names under which `StoredAnswer.texts` are exported."""


def load_answers(
    *paths: str | PathLike[str], grading: str | None = None, traces: bool = False
) -> pd.DataFrame:
    """Load answers with their verdicts and scores, as a DataFrame with one row for each.

    The rows and values are those of a report's items.csv, without the fitted scores. Add numeric
    columns of your own, and pass the result to `analyze`.

    Args:
        *paths: Run folders or the folders above them, score tables, or lm-eval's logged samples.
        grading: The rule to grade by, as for `--grading`. By default, an answer's stored label is
            used if it has one, and otherwise the rule that its run recorded.
        traces: Whether to add the column `trace`. It is None where an answer has no trace.

    Returns:
        The columns `model`, `task`, `seed`, `id`, `status`, `correct` and `length`, and one for
        each score. `correct` is 1 or 0, or NaN without a verdict. Where the texts are known,
        there are also `question`, `gold` and `answer`.
    """
    enable_log_output()
    options = ReadingOptions.from_keywords({"grading": grading})
    table = read_inputs(as_paths(paths), options).table.without_fitted(FITTED_SCORES)
    frame = items_frame(table)
    frame["seed"] = seeds_as_numbers(frame["seed"])
    has_whole_lengths = frame["length"].notna().all() and (frame["length"] % 1 == 0).all()
    if has_whole_lengths:
        frame["length"] = frame["length"].astype(np.int64)

    # `items_frame` may have put keys in the question column, which is to hold readable text here.
    frame = frame.drop(columns=columns.QUESTION, errors="ignore")
    _add_texts(frame, table)

    has_question_keys = (table.rows[columns.QUESTION] != "").any()
    if has_question_keys:
        frame[columns.QUESTION_KEY] = _question_keys(table)
    # `table.infos` describes each cell. Its `unit` is "tokens" or "characters", if known. The unit
    # is exported even if all cells agree, since the user may join frames whose units differ.
    if any(info.unit for info in table.infos):
        frame[columns.LENGTH_UNIT] = _per_row(table, [info.unit for info in table.infos])
    if traces:
        loaded = [answer.trace() if answer else None for answer in _stored_answers(table)]
        frame["trace"] = pd.Series(loaded, dtype=object)
    return frame


def _stored_answers(table: AnswerTable) -> list[StoredAnswer | None]:
    """Return each row's `StoredAnswer`, or None for a row that has no trace in a run folder."""
    return list(table.rows[columns.STORED_ANSWER])


def _add_texts(frame: pd.DataFrame, table: AnswerTable) -> None:
    """Add the readable `TEXT_COLUMNS` to `frame`, which has one row for each row of `table`.

    A row from a run folder has all three texts. A row from a score table has at most the question,
    which is recovered from its question key.
    """
    stored = _stored_answers(table)
    if any(stored):
        no_texts = (None,) * len(TEXT_COLUMNS)
        texts = [answer.texts if answer else no_texts for answer in stored]
        frame[list(TEXT_COLUMNS)] = pd.DataFrame(texts, dtype=object)
    for cell in table.cells:
        question_keys = cell.questions  # None if the cell's questions are unknown.
        if question_keys and cell.info.question_form == "text":
            questions = _question_texts(cell.task, question_keys)
            frame.loc[cell.rows.index, columns.QUESTION] = questions


def items_frame(table: AnswerTable) -> pd.DataFrame:
    """Return the rows of items.csv. An optional column is there only if some answer needs it."""
    rows = table.rows
    has_verdict = rows[columns.STATUS] == columns.SCORED
    has_answer = rows[columns.STATUS] != MISSING  # False if the request for the answer broke off.
    correct = 1.0 - rows[columns.WRONG]
    exported = {
        "model": _per_row(table, [info.model for info in table.infos]),
        "task": _per_row(table, [info.task for info in table.infos]),
        "seed": _per_row(table, [info.seed for info in table.infos]),
        columns.ID: rows[columns.ID],
        columns.STATUS: rows[columns.STATUS],
        "correct": correct.where(has_verdict),  # `where` puts NaN in the other rows.
    }
    for name in dict.fromkeys(["length", *score_names(table.cells)]):  # Length first, and once.
        exported[name] = rows[columns.score_column(name)]
    if (rows[columns.PREDICTION] != "").any():
        exported[columns.PREDICTION] = rows[columns.PREDICTION]
    # `DOUBT_SHARES` has a column for each category of doubt, with its share at the read-out.
    exported |= {name: rows[name] for name in columns.DOUBT_SHARES if name in rows}
    if rows[columns.FORCED].any():
        exported[columns.FORCED] = rows[columns.FORCED].astype(float).where(has_answer)
    # A built-in task also grades answers whose status is not `scored`, such as truncated ones.
    # `FAILED_BUT_GRADED` marks those rows, and their `WRONG` holds the task's verdict.
    if rows[columns.FAILED_BUT_GRADED].any():
        exported[columns.TASK_CORRECT] = correct.where(
            has_verdict | rows[columns.FAILED_BUT_GRADED]
        )
    return pd.DataFrame(exported | _round_trip_columns(table))


def _round_trip_columns(table: AnswerTable) -> dict[str, pd.Series]:
    """Return the further columns that items.csv needs to give the same results when read again.

    Each column is exported only if it is needed:

    - `matched_id`, if some row's matched id differs from its id.
    - `question` (the question keys), if two rows of one cell have the same key. Matching the rows
      across cells needs no keys, because the matched ids already do that.
    - `why_ungraded`, if some answer is ungraded for a reason other than a missing label. A missing
      label is the reason that is assumed when the column is absent.
    - `length_unit`, if some cells count lengths in tokens and others in characters.
    """
    rows = table.rows
    exported = {}
    keys_by_cell = [cell.questions for cell in table.cells if cell.questions]
    has_repeated_question = any(len(set(keys)) < len(keys) for keys in keys_by_cell)
    if has_repeated_question:
        exported[columns.QUESTION] = rows[columns.QUESTION]
    if (rows[columns.MATCHED_ID] != rows[columns.ID]).any():
        exported[columns.MATCHED_ID] = rows[columns.MATCHED_ID]
    if not rows[columns.WHY_UNGRADED].isin(("", counting.NO_LABEL)).all():
        exported[columns.WHY_UNGRADED] = rows[columns.WHY_UNGRADED]
    units = [info.unit for info in table.infos]
    if columns.TOKENS in units and columns.CHARACTERS in units:
        exported[columns.LENGTH_UNIT] = _per_row(table, units)
    return exported


def _per_row(table: AnswerTable, cell_values: Sequence[str]) -> pd.Series:
    """Turn one value per cell into one value per row, by giving each row its cell's value."""
    cell_index_of_row = table.rows[columns.CELL].to_numpy()
    values = np.array(cell_values, dtype=object)[cell_index_of_row]
    return pd.Series(values, dtype=object)


def _question_keys(table: AnswerTable) -> pd.Series:
    """Return the DataFrame's column `question_key`, in which "identity" keys get a prefix.

    When the frame is read again, the prefix says that a hash may be matched across runs. This lets
    a user join the frames of several calls. items.csv relies on its matched ids instead.
    """
    keys = table.rows[columns.QUESTION]
    forms = _per_row(table, [info.question_form for info in table.infos])
    needs_prefix = (forms == "identity") & (keys != "")
    return keys.mask(needs_prefix, columns.IDENTITY_PREFIX + keys)


def _question_texts(task: str, keys: Sequence[str]) -> list[str]:
    """Turn question keys of the form "text" back into the questions.

    Such a key is usually the question itself. The key of a very short question starts with the
    task's name, which is removed here: in the task "quiz", the key "quiz 2+2?" gives "2+2?".
    """
    return [key.removeprefix(f"{task} ") if has_task_prefix(key, task) else key for key in keys]


def seeds_as_numbers(seeds: pd.Series) -> pd.Series:
    """Convert the seeds from strings to numbers, unless that would alter one, such as "007"."""
    texts = set(seeds.dropna())
    # Allow no leading zero, and at most 15 digits. If a seed is None or NaN, the column becomes
    # floats, which would round longer numbers.
    if all(re.fullmatch("0|[1-9][0-9]{0,14}", text) for text in texts):
        return pd.to_numeric(seeds)
    return seeds
