"""Write tables as CSV text, in full precision, with a blank where a number is undefined.

Text is *escaped*, unless it is marked as `Verbatim`: `escape_formula` puts an apostrophe before
text such as "=1+1", which a spreadsheet would otherwise run as a formula.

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
# These columns hold a count or a 0/1 flag. A DataFrame stores them as floats, so that a missing
# value can be NaN. They are written as integers: 1.0 becomes "1".
_WHOLE_NUMBERS = ("correct", "length", FORCED, TASK_CORRECT)
_BYTE_ORDER_MARK = "\ufeff"
# A large table is formatted in parts of this many rows, to limit memory use.
_ROWS_PER_PART = 50_000


class Verbatim(str):
    """Text that is written exactly as it is, without being escaped.

    Use it for a number that the user typed, such as "-1,5" with a decimal comma. Otherwise
    `escape_formula` would take the leading minus sign for the start of a formula.
    """


def report_csv_text(name: str, frame: pd.DataFrame) -> str:
    """Return the text of one of a report's CSV files. `name` is the file's name."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_format_field, frame.columns))
    for start in range(0, len(frame), _ROWS_PER_PART):
        part = frame.iloc[start : start + _ROWS_PER_PART]
        columns = [_format_column(_column_values(part, column)) for column in frame.columns]
        writer.writerows(zip(*columns, strict=True))
    text = buffer.getvalue()
    # People edit the label files in Excel, which needs a byte order mark to recognise UTF-8.
    # Plain ASCII reads correctly without the mark.
    if name in LABEL_FILES and not text.isascii():
        return _BYTE_ORDER_MARK + text
    return text


def frame_rows(frame: pd.DataFrame) -> Iterator[Sequence[Any]]:
    """Yield a DataFrame's header, and then its rows."""
    yield list(frame.columns)
    yield from zip(*(_column_values(frame, name) for name in frame.columns), strict=True)


def csv_text(rows: Iterable[Sequence[Any]], delimiter: str = ",") -> str:
    """Format rows as CSV, and escape their text."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter)
    for row in rows:
        writer.writerow([_format_field(value) for value in row])
    return buffer.getvalue()


def _column_values(frame: pd.DataFrame, name: str) -> list[Any]:
    values = frame[name].tolist()
    return list(map(_as_int, values)) if name in _WHOLE_NUMBERS else values


def _format_column(values: list[Any]) -> list[str]:
    """Return the CSV field for each value of a column."""
    # Compare exact types, because `Verbatim` is a subclass of `str` and must not be escaped.
    is_all_text = {type(value) for value in values} == {str}
    if is_all_text:
        # Texts such as a model's name repeat often, so it is faster to escape each only once.
        escaped = {text: escape_formula(text) for text in set(values)}
        return [escaped[text] for text in values]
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
