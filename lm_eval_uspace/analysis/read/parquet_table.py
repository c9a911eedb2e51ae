"""Read a Parquet score table column by column, so that a million rows take seconds.

A numeric column that is read as numbers is converted directly to an array. In any other case, the
column's distinct values are parsed, each once, by the same `Table` class that parses CSV and JSON
files. So a value has the same meaning in every format.
"""

from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from lm_eval_uspace.analysis.read.score_tables import FileScoreTable, ScoreTable
from lm_eval_uspace.analysis.stats.arrays import Floats, Ints
from lm_eval_uspace.data.tables.formats import parquet_rows
from lm_eval_uspace.data.tables.reading import TableBuilder, naming_table_errors
from lm_eval_uspace.data.tables.table import ColumnSpec, Row, Table, as_value

# This many rows from the top also go through the slow row-by-row reader, `TableBuilder`. It checks
# the columns' names, and applies the user's mapping from the file's column names to ours. The exact
# number of rows is arbitrary.
_CHECKED_ROWS = 100


class _DistinctValues(NamedTuple):
    """One column, without its repeats."""

    table: FileScoreTable
    """One row per distinct value. An error names the line where the bad value first occurs."""
    codes: Ints
    """For each row of the file, the row of `table` that has its value."""


class ParquetScoreTable(ScoreTable):
    """A score table in a Parquet file of any size.

    Parquet has no lines, so the "line" in a message is the row's number in the file, from 1.
    """

    def __init__(self, path: Path, spec: ColumnSpec) -> None:
        with naming_table_errors(path), path.open("rb") as file:
            # `is_limited=False` turns off the limits on the size of the file and of each value.
            builder = TableBuilder(path, "parquet", spec, is_limited=False)
            head = builder.build(islice(parquet_rows(file), _CHECKED_ROWS))
            data = ParquetFile(file).read()
        self.path = path
        self.columns = head.columns
        self.mapped = head.mapped  # The new names of the columns that the user renamed.

        # Rows in which every column is null are dropped, like blank lines in a text file.
        is_null = [values.is_null().to_numpy() for values in data.columns]  # [columns, rows]
        is_blank = np.logical_and.reduce(is_null)  # [rows]
        if is_blank.any():
            data = data.filter(pa.array(~is_blank))
        self._lines = np.flatnonzero(~is_blank) + 1  # The line number of each remaining row.
        # `original_names` gives the file's own spelling of each column's name.
        self._values = {name: data[head.original_names[name]] for name in self.columns}
        self.size = len(self._lines)

    def texts(self, column: str) -> list[str]:
        """Return a column as texts, with "" for a blank. A missing column is all blanks."""
        if column not in self.columns:
            return [""] * self.size
        distinct = self._distinct(column)
        return np.array(distinct.table.texts(column), dtype=object)[distinct.codes].tolist()

    def numbers(self, column: str) -> Floats:
        """Return a column as numbers, with NaN for a blank. The column must exist."""
        values = self._values[column]
        if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
            return values.to_numpy().astype(np.float64)  # A null becomes NaN.
        distinct = self._distinct(column)
        return distinct.table.numbers(column)[distinct.codes]

    def booleans(self, column: str) -> list[bool | None]:
        """Return a column as truth values, with None for a blank. The column must exist."""
        distinct = self._distinct(column)
        return np.array(distinct.table.booleans(column), dtype=object)[distinct.codes].tolist()

    def place(self, row: int) -> str:
        """Return a row's location in the file, for an error message."""
        return f"line {self._lines[row]}"

    def numbers_unless_text(self, column: str) -> Floats | None:
        """Return a column as numbers, or None if it holds texts, lists or objects."""
        # The type alone reveals lists and objects. The base class parses the values to find texts.
        if pa.types.is_nested(self._values[column].type):
            return None
        return super().numbers_unless_text(column)

    def _distinct(self, column: str) -> _DistinctValues:
        """Return a column's distinct values as a small table, and each row's index into it."""
        values = self._values[column]
        if pa.types.is_dictionary(values.type):  # That is how pandas saves a categorical column.
            values = values.cast(values.type.value_type)
        try:
            # For example, ["a", null, "a"] gives the values ["a", None] and the codes [0, 1, 0].
            encoded = values.dictionary_encode(null_encoding="encode").combine_chunks()
            distinct_values = encoded.dictionary.to_pylist()
            codes = encoded.indices.to_numpy()
        except pa.ArrowException:
            # Arrow cannot encode some types, such as lists. We then treat every value as distinct.
            distinct_values = values.to_pylist()
            codes = np.arange(self.size)
        # `first_rows[i]` is the first row whose code is i, and so has `distinct_values[i]`.
        _, first_rows = np.unique(codes, return_index=True)
        # `as_value` converts each value to text, which is the form that a `Table` holds.
        rows = [
            Row(line, {column: as_value(value)})
            for line, value in zip(self._lines[first_rows].tolist(), distinct_values, strict=True)
        ]
        # This table only parses values, so it needs no record of renamed columns.
        table = Table(self.path, "parquet", [column], rows, mapped=set(), original_names={})
        return _DistinctValues(FileScoreTable(table), codes)
