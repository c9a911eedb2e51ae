"""The one reader for users' CSV, TSV and JSONL files: their questions and their score tables."""

from lm_eval_uspace.tables.reading import read_table
from lm_eval_uspace.tables.table import Row, Table

__all__ = ["Row", "Table", "read_table"]
