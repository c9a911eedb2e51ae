"""A table as it was typed, and its columns as numbers or truth values."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from lm_eval_uspace.errors import UspaceError

Value = str | list[str]
MAX_VALUE_CHARACTERS = 1_000_000

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
_TRUTH = dict.fromkeys(("1", "true", "t", "yes", "y"), True)
_TRUTH |= dict.fromkeys(("0", "false", "f", "no", "n"), False)
_THOUSANDS_OR_DECIMAL = re.compile(r"[+\u2212-]?[1-9]\d{0,2}[.,]\d{3}%?")
_NUMBER = {
    mark: re.compile(
        rf"(?P<whole>[+-]?(?:[1-9]\d{{0,2}}(?:[{other} '\u2019\u00a0\u202f]\d{{3}})+|\d*))"
        rf"(?:[{mark}](?P<part>\d*))?(?P<power>[eE][+-]?\d+)?(?P<percent>\s?%)?"
    )
    for mark, other in (".,", ",.")
}


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    """Where the row starts in the file, counted from 1."""
    values: dict[str, Value]
    """Text as typed, for every column. Empty if missing or null; a list only from a JSON array."""


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]
    """Trimmed and in lower case."""
    rows: list[Row]
    delimiter: str | None
    """None for JSON."""

    def numbers(self, column: str) -> list[float]:
        """The column as floats, with NaN for blank and NA. It may use decimal commas."""
        texts = self._texts(column)
        mark = self._decimal_mark(column, texts)
        values = []
        for row, text in zip(self.rows, texts, strict=True):
            value = _number(text, mark)
            if value is None:
                raise self._bad(
                    row,
                    column,
                    f"is not a number with {mark!r} as its decimal mark. Write every value in "
                    f"the column like 1234{mark}5, and leave a missing one blank",
                )
            values.append(value)
        return values

    def booleans(self, column: str) -> list[bool | None]:
        """The column as truth values (1/0, 1.0, TRUE, yes), with None for blank and NA."""
        values = []
        for row, text in zip(self.rows, self._texts(column), strict=True):
            word = text.lower()
            if word not in _TRUTH:
                word = re.sub(r"(?<=^[01])[.,]0+$", "", word)
            if word not in _TRUTH and word not in _MISSING:
                raise self._bad(
                    row, column, "is neither true nor false. Write 1 or 0, or leave it blank"
                )
            values.append(_TRUTH.get(word))
        return values

    def _texts(self, column: str) -> list[str]:
        if column not in self.columns:
            raise UspaceError(f"{self.path} has no column {column!r}. It has {self.columns}.")
        return [str(row.values[column]).strip() for row in self.rows]

    def _decimal_mark(self, column: str, texts: list[str]) -> str:
        """The mark that the column itself proves. 1,234 proves neither, and 0,234 a comma."""
        if proven := next(filter(None, map(_proven_mark, texts)), None):
            return proven
        for row, text in zip(self.rows, texts, strict=True):
            if _THOUSANDS_OR_DECIMAL.fullmatch(text):
                mark = "," if "," in text else "."
                if self._is_usual_mark(mark):
                    return mark
                whole, part = text.split(mark)
                raise self._bad(
                    row,
                    column,
                    f"could be {whole}{part} or a decimal. Save the column without thousands "
                    f"separators, or write decimals with four places ({whole}{mark}{part}0)",
                )
        return "."

    def _is_usual_mark(self, mark: str) -> bool:
        """Whether the rest of the file shows `mark` to be its only decimal mark."""
        if self.delimiter is None:
            return mark == "."
        seen = {
            _proven_mark(str(text).strip()) for row in self.rows for text in row.values.values()
        }
        seen.discard(None)
        # Spreadsheets write semicolons just where the comma is the decimal mark.
        return seen == {mark} or (not seen and mark == "." and self.delimiter != ";")

    def _bad(self, row: Row, column: str, complaint: str) -> UspaceError:
        value = repr(row.values[column])[:80]
        return UspaceError(f"{self.path}, line {row.line}: {value} in {column!r} {complaint}.")


def _proven_mark(text: str) -> str | None:
    if "." not in text and "," not in text:
        return None
    marks = [mark for mark in ".," if _number(text, mark) is not None]
    return marks[0] if len(marks) == 1 else None


def _number(text: str, mark: str) -> float | None:
    # Python's float also takes 1_000, which in a table is more likely an id.
    if "_" not in text and (mark == "." or "." not in text):
        try:
            return float(text.replace(mark, "."))
        except ValueError:
            pass
    if text.lower() in _MISSING:
        return math.nan
    found = _NUMBER[mark].fullmatch(text.replace("\u2212", "-"))
    if not found or not (found["whole"].strip("+-") or found["part"]):
        return None
    whole = re.sub(r"[^\d-]", "", found["whole"])
    value = float(f"{whole}.{found['part'] or 0}{found['power'] or ''}")
    return value / 100 if found["percent"] else value


def column_name(text: str) -> str:
    return text.replace("\ufeff", "").strip().lower()


def check_distinct(names: list[str], path: Path, line: int) -> None:
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise UspaceError(
                f"{path}, line {line}: two columns are named {name!r} (letter case does not "
                "count). Rename or remove one."
            )
        seen.add(name)


def value_too_long(path: Path, line: int) -> UspaceError:
    return UspaceError(
        f"{path}, line {line}: a value is over the limit of {MAX_VALUE_CHARACTERS:,} characters. "
        "Shorten it, or look for a quotation mark that is never closed."
    )
