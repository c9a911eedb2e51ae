"""Read a score table's columns as texts, numbers or truth values.

The table is a file or a DataFrame. `from_table.py` reads both through `ScoreTable`, so that they
follow the same rules. *Our columns* are those with a fixed meaning, such as `id`, `correct` and
`length`. Any other column of numbers is a score.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.data.tables.csv_text import unescape_formula
from lm_eval_uspace.data.tables.table import BLANK_SPELLINGS, ColumnSpec, Table, parse_boolean
from lm_eval_uspace.utils.errors import UspaceError

REQUIRED_COLUMNS = [("correct", "error", columns.GOLD), ("length",)]
"""A score table must have at least one column from each tuple.

The first tuple lists the sources of a verdict. `correct` states it, and `error` is `correct`
negated. If a table has only `gold`, we grade the table's predictions against that column.
"""

# The first columns of the tables that we export: a report's items.csv, and `load_answers`' result.
_ITEMS_HEAD = ["model", "task", "seed", "id", "status", "correct", "length"]
# Matches a text that is meant as one number, such as `-1,5`, `$3`, `1'000` or `2e-3 %`, but not a
# list or a date. The whole part can be followed by decimals, an exponent and a symbol such as `%`.
# The exponent's sign is `\W`, which also matches a Unicode minus. U+2019 is a curly apostrophe.
_LIKE_A_NUMBER = re.compile(
    r"""
    [^\w\[{]*                   # a sign or a currency, but no bracket that opens a list
    \d+ (?:[,.\s'\u2019]\d{3})*  # the whole part, with any thousands separators
    (?:[.,]\d+)? (?:[eE]\W?\d+)?
    \W*
    """,
    re.VERBOSE,
)
# Matches `70.0`, which is how pandas writes 70 in a column that has missing values. At most two
# zeros are allowed, since `70.000` may mean seventy thousand.
_WHOLE_AS_FLOAT = re.compile(r"^(-?\d+)[.,]00?$")
# The DataFrame that `load_answers` makes from a run has these columns. They are never scores, even
# if the column `answer` holds only numbers.
_IGNORED_FRAME_COLUMNS = ("answer", "trace")


class ScoreTable(ABC):
    """A user's table with a row for each answer. Our columns have lower-case names."""

    path: Path
    """The file. For a DataFrame it is only a name for messages."""
    columns: list[str]
    mapped: set[str]
    """The new names of the columns that the user renamed: `--column correct=ok` adds "correct"."""
    size: int
    """The number of rows."""

    @abstractmethod
    def texts(self, column: str) -> list[str]:
        """Return a column as texts, with "" for a blank. A missing column is all blanks."""

    @abstractmethod
    def numbers(self, column: str) -> Floats:
        """Return an existing column as numbers, with NaN for a blank. Other values are errors."""

    @abstractmethod
    def booleans(self, column: str) -> list[bool | None]:
        """Return a column as truth values, with None for a blank. Anything else is an error."""

    @abstractmethod
    def place(self, row: int) -> str:
        """Return where the user finds a row, such as `line 7`."""

    @property
    def is_from_report(self) -> bool:
        """Whether the table begins with the same columns as the tables that we export."""
        return self.columns[: len(_ITEMS_HEAD)] == _ITEMS_HEAD

    def numbers_unless_text(self, column: str) -> Floats | None:
        """Return a column as numbers, or None if it holds texts or lists.

        If most of its values look like numbers, it was meant as a score. A value that cannot be
        read is then an error.
        """
        try:
            return self.numbers(column)
        except UspaceError:
            filled = [text for text in self.texts(column) if text]
            like_numbers = [text for text in filled if _LIKE_A_NUMBER.fullmatch(text)]
            if len(like_numbers) > len(filled) / 2:
                raise
            return None

    def converted_texts(self, column: str, convert: Callable[[str], str]) -> NDArray:
        """Apply `convert` to a column's texts, calling it only once for each distinct text."""
        texts = self.texts(column)
        conversions = {text: convert(text) for text in set(texts)}
        return np.array([conversions[text] for text in texts], dtype=object)

    def refuse(self, is_faulty: Bools, complaint: str) -> None:
        """Raise an error that names the first faulty row, if there is one."""
        if is_faulty.any():
            raise UspaceError(f"{self.path}, {self.place(int(is_faulty.argmax()))}: {complaint}.")


class FileScoreTable(ScoreTable):
    """A score table that was read from a file."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.path = table.path
        self.columns = table.columns
        self.mapped = table.mapped
        self.size = len(table.rows)

    def texts(self, column: str) -> list[str]:
        if column not in self.columns:
            return [""] * self.size
        # A report writes `=x` as `'=x`, so that spreadsheets do not run it as a formula. Undo that.
        return [unescape_formula(text) for text in self.table.texts(column)]

    def numbers(self, column: str) -> Floats:
        return np.array(self.table.numbers(column))

    def booleans(self, column: str) -> list[bool | None]:
        return self.table.booleans(column)

    def place(self, row: int) -> str:
        return f"line {self.table.rows[row].line}"


class FrameScoreTable(ScoreTable):
    """A score table that was passed as a DataFrame. Score names keep their letter case.

    Args:
        frame: The answers, one in each row. The DataFrame is not changed.
        mapped: The columns to rename, as {new name: old name} in lower case, such as
            {"correct": "ok"}. An old name that the frame does not have is ignored.
    """

    def __init__(self, frame: pd.DataFrame, mapped: Mapping[str, str]) -> None:
        self.path = Path("DataFrame")
        self.size = len(frame)
        spec = ColumnSpec.from_mapping(REQUIRED_COLUMNS, mapped)
        self._row_names = frame.index  # Messages name a row by the user's own index.
        # A named index, as after `set_index("id")`, is read like a column.
        index_names = [name for name in frame.index.names if name and name not in frame.columns]
        if index_names:
            frame = frame.reset_index(index_names)
        frame_names = [str(name).strip() for name in frame.columns]
        lower_case_names = {name.lower() for name in frame_names}
        self.mapped = {new for new, old in mapped.items() if old in lower_case_names}
        our_names = {*columns.NOT_SCORES, columns.FORCED, columns.TASK_CORRECT, "length"}
        self._series: dict[str, pd.Series] = {}
        # `spec.names` lower-cases the names and applies `mapped`. If "ok" is renamed to "correct"
        # and the frame already has a column "correct", the existing column gets the name "".
        for position, name in enumerate(spec.names(frame_names)):
            if not name or name in _IGNORED_FRAME_COLUMNS:
                continue
            # Names such as "Entropy" and "entropy" count as the same. `name` is in lower case.
            if any(name == earlier.lower() for earlier in self._series):
                raise UspaceError(f"The DataFrame has two columns named {name!r}. Rename one.")
            # A score that was not renamed keeps the letter case that it has in the frame.
            is_ours_or_renamed = name in our_names or name in self.mapped
            final_name = name if is_ours_or_renamed else frame_names[position]
            self._series[final_name] = frame.iloc[:, position]
        self.columns = list(self._series)
        # `missing` lists the tuples of `REQUIRED_COLUMNS` of which the frame has no column.
        missing = spec.missing(self.columns)
        if missing:
            choices = missing[0]
            raise UspaceError(
                f"The DataFrame has no column {' or '.join(map(repr, choices))}. Add it, or name "
                f'yours with column={{"{choices[0]}": NAME}}.'
            )
        if not self.size:
            raise UspaceError("The DataFrame has no rows. Check how it was filtered.")

    def texts(self, column: str) -> list[str]:
        if column not in self._series:
            return [""] * self.size
        series = self._series[column]
        values = zip(series.tolist(), series.isna().tolist(), strict=True)
        return ["" if is_blank else _as_text(value) for value, is_blank in values]

    def numbers(self, column: str) -> Floats:
        series = self._series[column]
        if pd.api.types.is_numeric_dtype(series) and not pd.api.types.is_complex_dtype(series):
            return series.to_numpy(dtype=np.float64, na_value=np.nan, copy=True)
        values = np.full(self.size, np.nan)
        is_blank = series.isna().to_numpy()
        for row, value in enumerate(series.tolist()):
            is_blank_text = isinstance(value, str) and value.strip().lower() in BLANK_SPELLINGS
            if is_blank[row] or is_blank_text:
                continue
            try:
                # Reject an array by passing it to `float` as a list, which raises a TypeError.
                # Given the array itself, `float` would accept one that has a single entry.
                values[row] = float(value.tolist() if isinstance(value, np.ndarray) else value)
            except (TypeError, ValueError) as error:
                raise UspaceError(
                    f"{self.path}, {self.place(row)}: {value!r:.80} in {column!r} is not a number. "
                    "Use NaN for a missing value."
                ) from error
        return values

    def booleans(self, column: str) -> list[bool | None]:
        texts = self.texts(column)
        # `parse_boolean` returns None both for a blank, which is allowed, and for an invalid text.
        not_boolean = {text for text in set(texts) if parse_boolean(text) is None}
        invalid = {text for text in not_boolean if text.lower() not in BLANK_SPELLINGS}
        complaint = f"{column!r} is neither true nor false. Use 1 or 0, or NaN"
        self.refuse(np.array([text in invalid for text in texts]), complaint)
        return [parse_boolean(text) for text in texts]

    def place(self, row: int) -> str:
        return f"row {self._row_names[row]}"


def is_among(texts: NDArray, choices: Collection[str]) -> Bools:
    """Return which texts are among the choices. NumPy's `isin` is slow on Python objects."""
    return pd.Series(texts, dtype=object).isin(choices).to_numpy()


def without_zero_decimals(text: str) -> str:
    """Turn `70.0` into `70`, and leave any other text as it is."""
    return _WHOLE_AS_FLOAT.sub(r"\1", text)


def _as_text(value: object) -> str:
    """Return a value as text, with 41.0 written as "41"."""
    # pandas stores integers as floats if their column has missing values.
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip()
