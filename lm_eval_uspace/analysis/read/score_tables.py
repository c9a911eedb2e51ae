"""A score table's columns as texts, numbers or truth values, from a file or from a DataFrame.

`from_table.py` reads both through `ScoreTable`, so that they follow the same rules.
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
"""A score table must have at least one column from each tuple."""

# The first columns of a report's items.csv, by which such a table is recognised.
_ITEMS_HEAD = ["model", "task", "seed", "id", "status", "correct", "length"]
# A text that is meant as one number, such as `-1,5`, `$3`, `1'000` or `2e-3 %`. A list or a date is
# none. The pattern's last two lines take the decimals, an exponent, and a symbol such as `%`.
_LIKE_A_NUMBER = re.compile(
    r"""
    [^\w\[{]*                   # a sign or a currency, but no bracket that opens a list
    \d+ (?:[,.\s'\u2019]\d{3})*  # the whole part, with any thousands separators
    (?:[.,]\d+)? (?:[eE]\W?\d+)?
    \W*
    """,
    re.VERBOSE,
)
# A whole number as pandas writes it once its column has a gap, such as `70.0`. It has at most two
# zeros, since `70.000` may mean seventy thousand.
_WHOLE_AS_FLOAT = re.compile(r"^(-?\d+)[.,]00?$")
# The columns of `load_answers` that hold no score, even where an answer is a number.
_FRAME_TEXTS = ("answer", "trace")


class ScoreTable(ABC):
    """A user's table with a row for each answer. Our own columns have their names in lower case."""

    path: Path
    """The file. For a DataFrame it is only a name for messages."""
    columns: list[str]
    mapped: set[str]
    """The columns that the table has under another name, as `--column` says."""
    size: int
    """The number of rows."""

    @abstractmethod
    def texts(self, column: str) -> list[str]:
        """Return a column as texts. They are empty for a blank, and if there is no such column."""

    @abstractmethod
    def numbers(self, column: str) -> Floats:
        """Return a column as numbers, with NaN for a blank. Anything else is an error."""

    @abstractmethod
    def booleans(self, column: str) -> list[bool | None]:
        """Return a column as truth values, with None for a blank. Anything else is an error."""

    @abstractmethod
    def place(self, row: int) -> str:
        """Return where the user finds a row, such as `line 7`."""

    @property
    def is_from_report(self) -> bool:
        """Whether the table begins as a report's items.csv and `load_answers` do."""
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
        """Return a column's converted texts as an array. Each distinct one is converted once."""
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
        # A report writes `'=x` for `=x`, so that no spreadsheet runs it. This takes the `'` off.
        return [unescape_formula(text) for text in self.table.texts(column)]

    def numbers(self, column: str) -> Floats:
        return np.array(self.table.numbers(column))

    def booleans(self, column: str) -> list[bool | None]:
        return self.table.booleans(column)

    def place(self, row: int) -> str:
        return f"line {self.table.rows[row].line}"


class FrameScoreTable(ScoreTable):
    """A score table that was passed as a DataFrame. Its scores keep their names as they are spelt.

    Args:
        frame: The answers, one in each row. The DataFrame is not changed.
        mapped: The frame's own name for any of our columns, or for a score.
    """

    def __init__(self, frame: pd.DataFrame, mapped: Mapping[str, str]) -> None:
        self.path = Path("DataFrame")
        self.size = len(frame)
        spec = ColumnSpec.from_mapping(REQUIRED_COLUMNS, mapped)
        # An index such as `set_index("id")` makes is read like a column.
        index_names = [name for name in frame.index.names if name and name not in frame.columns]
        self._row_names = frame.index
        if index_names:
            frame = frame.reset_index(index_names)
        spellings = [str(name).strip() for name in frame.columns]
        self.mapped = {name for name in mapped if mapped[name] in map(str.lower, spellings)}
        our_names = {*columns.NOT_SCORES, columns.FORCED, columns.TASK_CORRECT, "length"}
        self._series: dict[str, pd.Series] = {}
        # `spec.names` gives each name in lower case, and renamed as `mapped` says.
        for position, name in enumerate(spec.names(spellings)):
            if not name or name in _FRAME_TEXTS:
                continue
            if name in map(str.lower, self._series):
                raise UspaceError(f"The DataFrame has two columns named {name!r}. Rename one.")
            is_ours = name in our_names or name in self.mapped
            self._series[name if is_ours else spellings[position]] = frame.iloc[:, position]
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
            if is_blank[row] or (
                isinstance(value, str) and value.strip().lower() in BLANK_SPELLINGS
            ):
                continue
            try:
                # NumPy would turn an array with a single entry into that number.
                values[row] = float(value.tolist() if isinstance(value, np.ndarray) else value)
            except (TypeError, ValueError) as error:
                raise UspaceError(
                    f"{self.path}, {self.place(row)}: {value!r:.80} in {column!r} is not a number. "
                    "Use NaN for a missing one."
                ) from error
        return values

    def booleans(self, column: str) -> list[bool | None]:
        texts = self.texts(column)
        unclear = {text for text in set(texts) if parse_boolean(text) is None}
        unclear = {text for text in unclear if text.lower() not in BLANK_SPELLINGS}
        complaint = f"{column!r} is neither true nor false. Use 1 or 0, or NaN"
        self.refuse(np.array([text in unclear for text in texts]), complaint)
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
    """Return a value as text. pandas turns 41 into 41.0 once a column has a gap."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip()
