"""A table as it was typed: which columns it has, and their values as numbers or truth values."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lm_eval_uspace.utils.errors import UspaceError

Value = str | list["Value"] | dict[str, "Value"]
BLANKS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
# With the words that spreadsheets save in German, French, Spanish, Portuguese, Italian and Dutch.
_TRUE = "1 true t yes y wahr vrai verdadero verdadeiro vero waar"
_FALSE = "0 false f no n falsch faux falso onwaar"
_TRUTH = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(_FALSE.split(), False)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?:[,\s'\u2019]\d{3})+(?![\d,])")
_SWAP_MARKS = str.maketrans(",.", ".,")


class ColumnSpec(NamedTuple):
    """One name of each entry of `required` must be a column. `ours` has our name for theirs."""

    required: Sequence[Sequence[str]]
    ours: Mapping[str, str]

    @classmethod
    def of(cls, required: Sequence[Sequence[str]], mapped: Mapping[str, str]) -> "ColumnSpec":
        """`mapped` has their name for ours, as the user typed both."""
        return cls(required, {v.strip().lower(): k.strip().lower() for k, v in mapped.items()})

    def names(self, typed: Iterable[str]) -> list[str]:
        """A mapped column takes the place of one that has our name, which is then unnamed."""
        names = [name.replace("\ufeff", "").strip().lower() for name in typed]
        taken = {self.ours.get(name) for name in names}
        return [self.ours.get(name, "" if name in taken else name) for name in names]

    def missing(self, names: Iterable[str]) -> list[Sequence[str]]:
        return [choices for choices in self.required if not set(choices) & set(names)]


class Row(NamedTuple):
    line: int
    values: dict[str, Value]


@dataclass(frozen=True)
class Table:
    """Every row has every column, empty if missing. Only JSON and Parquet nest."""

    path: Path
    form: str
    """The delimiter, or `json`, `parquet` or `xlsx`."""
    columns: list[str]
    rows: list[Row]
    mapped: set[str]
    """The columns that the file has under another name."""
    typed: dict[str, str]
    """Each column's name as the file spells it."""

    def texts(self, column: str) -> list[str]:
        return [str(row.values[column]).strip() for row in self.rows]

    def numbers(self, column: str) -> list[float]:
        """NaN for blank and NA. The decimal mark is what the column, or the file, proves."""
        texts = self.texts(column)
        mark = next(filter(None, map(_proven_mark, texts)), None)
        unclear = [text for text in texts if "." in text or "," in text]
        if unclear and not mark and _number(unclear[0], ".") is not None:
            mark = "," if "," in unclear[0] else "."
            if self._usual_marks() != {mark}:
                fix = "or a decimal. Drop thousands separators, or give decimals four places"
                raise self._bad(
                    column, unclear[0], f"could be {unclear[0].replace(mark, '')} {fix}"
                )
        values = {text: _number(text, mark or ".") for text in texts}
        if bad := [text for text, value in values.items() if value is None]:
            fix = f"Write all like 1234{mark or '.'}5, and leave a missing one blank"
            raise self._bad(column, bad[0], f"is not a number. {fix}")
        return [value for value in map(values.get, texts) if value is not None]

    def booleans(self, column: str) -> list[bool | None]:
        """From 1 and 0, 1.0, TRUE, yes and the like. None for blank and NA."""
        words = {
            text: re.sub(r"(?<=^[01])[.,]0+$", "", text.lower()) for text in self.texts(column)
        }
        if bad := [text for text, word in words.items() if word not in {*_TRUTH, *BLANKS}]:
            raise self._bad(column, bad[0], "is neither true nor false. Write 1 or 0, or nothing")
        return [_TRUTH.get(words[text]) for text in self.texts(column)]

    def _usual_marks(self) -> set[str | None]:
        seen = {_proven_mark(text) for column in self.columns for text in self.texts(column)} - {
            None
        }
        # Spreadsheets write semicolons just where the comma is the decimal mark.
        return {"."} if self.form == "json" or not (seen or self.form == ";") else seen

    def _bad(self, column: str, text: str, complaint: str) -> UspaceError:
        line = self.rows[self.texts(column).index(text)].line
        return UspaceError(f"{self.path}, line {line}: {text!r:.80} in {column!r} {complaint}.")


def as_truth(text: str) -> bool | None:
    return _TRUTH.get(text.lower())


def _proven_mark(text: str) -> str | None:
    """0,234 proves a comma, but 1,234 proves neither."""
    marks = [
        mark for mark in ".," if ("." in text or "," in text) and _number(text, mark) is not None
    ]
    return marks[0] if len(marks) == 1 else None


def _number(text: str, mark: str) -> float | None:
    if text.lower() in BLANKS:
        return math.nan
    text = (text.translate(_SWAP_MARKS) if mark == "," else text).replace("\u2212", "-")
    if whole := _THOUSANDS.match(text):
        text = re.sub(r"[^\d-]", "", whole[0]) + text[whole.end() :]
    try:
        # Python's float also takes 1_000, which in a table is more likely an id.
        return float(text.removesuffix("%").replace("_", "?")) / (100 if "%" in text else 1)
    except ValueError:
        return None
