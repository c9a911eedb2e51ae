"""`Table`, which holds a user's table as text, and reads its columns as numbers or truth values.

`reading.py` builds a table from a file and a `ColumnSpec`. The file may come from a spreadsheet in
any language, so a number's *decimal mark* may be a point or a comma.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lm_eval_uspace.utils.errors import UspaceError

Value = str | list["Value"] | dict[str, "Value"]
"""One value of a row. Only JSON and Parquet files can hold lists and dictionaries."""
BLANK_SPELLINGS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
"""The ways to write a missing number or truth value, in lower case."""

# The foreign words are those that spreadsheets save for TRUE and FALSE in German, French, Spanish,
# Portuguese, Italian and Dutch.
_TRUE_WORDS = "1 true t yes y wahr vrai verdadero verdadeiro vero waar"
_FALSE_WORDS = "0 false f no n falsch faux falso onwaar"
_TRUTH_BY_WORD = dict.fromkeys(_TRUE_WORDS.split(), True)
_TRUTH_BY_WORD.update(dict.fromkeys(_FALSE_WORDS.split(), False))
# Matches zero decimals after a leading 0 or 1: the ".0" of "1.0", or the ",00" of "0,00".
_ZERO_DECIMALS = re.compile(r"(?<=^[01])[.,]0+$")
# A whole number with thousands separators: 1,234,567 or 1 234 or 1'234 (\u2019 is a curly
# apostrophe). The look-ahead refuses a last group of another length, as in 1,2345 or 1,234,56.
_WITH_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?:[,\s'\u2019]\d{3})+(?![\d,])")
_SWAP_POINT_AND_COMMA = str.maketrans(",.", ".,")
_BYTE_ORDER_MARK = "\ufeff"


class ColumnSpec(NamedTuple):
    """The columns that a table must have, and the user's own names for any of our columns."""

    required: Sequence[Sequence[str]]
    """The names accepted for each required column, as in [("correct", "error"), ("length",)]."""
    our_name_by_file_name: Mapping[str, str]
    """Maps a column's name in the file to our name, as in {"ok": "correct"}, all in lower case."""
    nested_under: Sequence[str] = ()
    """The JSON keys that may hold a list of rows, such as "data" in {"data": [row, row]}."""

    @classmethod
    def from_mapping(
        cls, required: Sequence[Sequence[str]], mapped: Mapping[str, str]
    ) -> "ColumnSpec":
        """Build a spec from a mapping as users write it: {our name: the name in the file}."""
        our_name_by_their_name = {}
        for our_name, their_name in mapped.items():
            our_name_by_their_name[their_name.strip().lower()] = our_name.strip().lower()
        return cls(required, our_name_by_their_name)

    def names(self, header: Iterable[str]) -> list[str]:
        """Return the name under which each column of a file's header is read, in lower case.

        For example, if the user maps our "correct" to the file's "ok", the column "ok" is read as
        "correct". If the file has its own column "correct" too, that one is named "" and ignored.
        """
        header_names = [name.replace(_BYTE_ORDER_MARK, "").strip().lower() for name in header]
        mapped_columns = [name for name in header_names if name in self.our_name_by_file_name]
        taken_names = {self.our_name_by_file_name[name] for name in mapped_columns}
        names = []
        for name in header_names:
            if name in self.our_name_by_file_name:
                names.append(self.our_name_by_file_name[name])
            elif name in taken_names:
                names.append("")
            else:
                names.append(name)
        return names

    def missing(self, names: Iterable[str]) -> list[Sequence[str]]:
        """Return the entries of `required` for which none of the accepted names is in `names`."""
        present = set(names)
        return [accepted for accepted in self.required if present.isdisjoint(accepted)]


class Row(NamedTuple):
    """One row of a table: the line on which it starts, and its values by column."""

    line: int
    """The line number in the file. Parquet rows and nested JSON rows have their row number."""
    values: dict[str, Value]


@dataclass(frozen=True)
class Table:
    """A user's table. Every row has every column, and a missing value is an empty text."""

    path: Path
    file_format: str
    """`json`, `parquet` or `xlsx`. For a CSV file, this holds its delimiter, such as ";"."""
    columns: list[str]
    """The columns' names in lower case, after any mapping to our names."""
    rows: list[Row]
    mapped: set[str]
    """Our names for the columns that the user has mapped, and that the file has."""
    original_names: dict[str, str]
    """Maps each name in `columns` to that column's name as the file spells it."""

    def texts(self, column: str) -> list[str]:
        """Return a column's values as text, without outer spaces."""
        return [str(row.values[column]).strip() for row in self.rows]

    def numbers(self, column: str) -> list[float]:
        """Return a column's values as numbers, with NaN for a blank or NA.

        Raises:
            UspaceError: If a value is not a number, or if the decimal mark is unclear.
        """
        texts = self.texts(column)
        mark = self._decimal_mark(column, texts)
        number_by_text = {}
        for text in dict.fromkeys(texts):  # Each distinct text is parsed once.
            number = _parse_number(text, mark)
            if number is None:
                fix = f"Write every number like 1234{mark}5, and leave missing values blank"
                raise self._value_error(column, text, f"is not a number. {fix}")
            number_by_text[text] = number
        return [number_by_text[text] for text in texts]

    def booleans(self, column: str) -> list[bool | None]:
        """Return a column's values as truth values, with None for a blank or NA.

        A true value may be written as 1, 1.0, TRUE, yes and the like.
        """
        texts = self.texts(column)
        truth_by_text = {}
        for text in dict.fromkeys(texts):
            word = _ZERO_DECIMALS.sub("", text.lower())
            if word not in _TRUTH_BY_WORD and word not in BLANK_SPELLINGS:
                complaint = "is neither true nor false. Write 1 or 0, or nothing"
                raise self._value_error(column, text, complaint)
            truth_by_text[text] = _TRUTH_BY_WORD.get(word)
        return [truth_by_text[text] for text in texts]

    def _decimal_mark(self, column: str, texts: list[str]) -> str:
        """Infer a column's decimal mark from its values, or else from the rest of the file."""
        # The first value that proves a mark decides. The caller reports any value that conflicts.
        for text in texts:
            mark = _proven_mark(text)
            if mark:
                return mark

        # No value proves a mark. So a value with a point or comma is either ambiguous, like 1,234,
        # or is not a number at all, like 1.2.3. We examine only the first such value.
        with_marks = [text for text in texts if "." in text or "," in text]
        if not with_marks:
            return "."  # Either mark gives the same numbers.
        ambiguous = with_marks[0]
        # The value parses with both marks or with neither, so it is enough to try one.
        if _parse_number(ambiguous, ".") is None:
            return "."  # The caller then reports that the value is not a number.
        # Read "1,234" as a decimal only if the comma is the only decimal mark in the whole file,
        # and likewise for "1.234" and the point. Otherwise we raise an error, and do not guess
        # that it means 1234.
        mark = "," if "," in ambiguous else "."
        if self._decimal_marks_of_file() != {mark}:
            complaint = (
                f"could be {ambiguous.replace(mark, '')} or a decimal. Drop thousands separators, "
                "or write four decimal places, as in 1.2340"
            )
            raise self._value_error(column, ambiguous, complaint)
        return mark

    def _decimal_marks_of_file(self) -> set[str]:
        """Return the decimal marks that the file as a whole uses. The set is empty if unknown."""
        if self.file_format == "json":
            return {"."}  # JSON's syntax for numbers has no other mark.
        marks = set()
        for column in self.columns:
            for text in self.texts(column):
                mark = _proven_mark(text)
                if mark:
                    marks.add(mark)
        # If no value proves a mark, assume the point. Assume nothing for a semicolon-delimited
        # file, since spreadsheets write those in languages whose decimal mark is the comma.
        if not marks and self.file_format != ";":
            return {"."}
        return marks

    def _value_error(self, column: str, text: str, complaint: str) -> UspaceError:
        """Return an error about a value, which names the first line that has it."""
        row = self.rows[self.texts(column).index(text)]
        return UspaceError(f"{self.path}, line {row.line}: {text!r:.80} in {column!r} {complaint}.")


def as_value(parsed: object) -> Value:
    """Turn a parsed value into text, or into lists and dictionaries of text. Null is blank."""
    if isinstance(parsed, list):
        return [as_value(entry) for entry in parsed]
    # Our JSON reader returns each object as a tuple of (key, value) pairs.
    if isinstance(parsed, dict | tuple):
        return {str(key): as_value(entry) for key, entry in dict(parsed).items()}
    is_nan = parsed != parsed  # Only NaN differs from itself.
    if parsed is None or is_nan:
        return ""
    if isinstance(parsed, bool):
        return str(parsed).lower()
    return str(parsed)


def parse_boolean(text: str) -> bool | None:
    """Return the truth value of a word such as TRUE or no, or None for any other text."""
    return _TRUTH_BY_WORD.get(text.lower())


def _proven_mark(text: str) -> str | None:
    """Return the decimal mark that a text must have to be a number. None if both or neither fit.

    "0,234" proves a comma. "1,234" proves nothing, since its comma may separate thousands.
    """
    if "." not in text and "," not in text:
        return None
    possible_marks = [mark for mark in ".," if _parse_number(text, mark) is not None]
    return possible_marks[0] if len(possible_marks) == 1 else None


def _parse_number(text: str, decimal_mark: str) -> float | None:
    """Parse a number that uses this decimal mark. For example, "12.5%" gives 0.125.

    The result is NaN for one of the `BLANK_SPELLINGS`, and None if the text is not a number.
    """
    if text.lower() in BLANK_SPELLINGS:
        return math.nan
    # Swapping the marks turns 1.234,5 into 1,234.5, so the code below handles only that form.
    if decimal_mark == ",":
        text = text.translate(_SWAP_POINT_AND_COMMA)
    text = text.replace("\N{MINUS SIGN}", "-")
    whole_part = _WITH_THOUSANDS.match(text)
    if whole_part:
        without_separators = re.sub(r"[^\d-]", "", whole_part[0])  # "-1,234" becomes "-1234".
        text = without_separators + text[whole_part.end() :]
    if "_" in text:  # Python's float takes 1_000, but in a table that is more likely an id.
        return None
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        return None
    return number / 100 if text.endswith("%") else number
