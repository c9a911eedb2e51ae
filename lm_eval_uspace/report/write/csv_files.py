"""Write tables as CSV text, in full precision, with a blank where a number is undefined.

docs/reference/report.md describes the columns of a report's files.
"""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from lm_eval_uspace.analysis.columns import FORCED, TASK_CORRECT
from lm_eval_uspace.analysis.counting import TO_LABEL_FILE
from lm_eval_uspace.data.tables.csv_text import escape_formula

LABEL_FILES = ("answers.csv", TO_LABEL_FILE)
"""The files of a report in which people enter their labels."""
# A DataFrame holds these columns as floats for the sake of their blanks. A file has 1 for 1.0.
_WHOLE_NUMBERS = ("correct", "length", FORCED, TASK_CORRECT)
_BYTE_ORDER_MARK = "\ufeff"
# A large table is formatted in parts of this many rows, which bounds the memory for its fields.
_ROWS_PER_PART = 50_000


class Verbatim(str):
    """Text that is written without the guard against spreadsheet formulas.

    Use it for a number as the user typed it, whose leading minus does not make it a formula.
    """


def report_csv_text(name: str, frame: pd.DataFrame) -> str:
    """Return the text of one of a report's CSV files."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_format_field, frame.columns))
    for start in range(0, len(frame), _ROWS_PER_PART):
        part = frame.iloc[start : start + _ROWS_PER_PART]
        columns = [_format_column(_column_values(part, name)) for name in frame.columns]
        writer.writerows(zip(*columns, strict=True))
    text = buffer.getvalue()
    # People open these files in Excel, which without the mark reads them in a legacy encoding.
    if name in LABEL_FILES and not text.isascii():
        return _BYTE_ORDER_MARK + text
    return text


def frame_rows(frame: pd.DataFrame) -> Iterator[Sequence[Any]]:
    """Yield a DataFrame's header, and then its rows."""
    yield list(frame.columns)
    yield from zip(*(_column_values(frame, name) for name in frame.columns), strict=True)


def csv_text(rows: Iterable[Sequence[Any]], delimiter: str = ",") -> str:
    """Format rows as CSV, with text guarded so that a spreadsheet does not run it as a formula."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter)
    for row in rows:
        writer.writerow([_format_field(value) for value in row])
    return buffer.getvalue()


def _column_values(frame: pd.DataFrame, name: str) -> list[Any]:
    values = frame[name].tolist()
    return list(map(_as_int, values)) if name in _WHOLE_NUMBERS else values


def _format_column(values: list[Any]) -> list[str]:
    """Format a column's values. In a column of plain texts, each distinct one is guarded once."""
    # The exact type is tested, since `Verbatim` is a `str` that must not be guarded.
    if set(map(type, values)) == {str}:
        # `escape_formula` keeps a spreadsheet from running a text such as "=1+1".
        fields = {text: escape_formula(text) for text in set(values)}
        return [fields[text] for text in values]
    return list(map(_format_field, values))


def _format_field(value: str | float | None) -> str:
    if isinstance(value, Verbatim):
        return value
    if isinstance(value, str):
        return escape_formula(value)
    if value is None or math.isnan(value):
        return ""
    return str(value)


def _as_int(value: Any) -> Any:
    """Return a whole number as an `int`, and anything else unchanged."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
