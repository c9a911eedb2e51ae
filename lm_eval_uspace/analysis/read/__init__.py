"""Readers for run folders, score tables, DataFrames and logs, which all end in one `AnswerTable`.

`inputs.py` tells what each path is. Each `from_*.py` turns one kind of source into `RawCell`s, and
`build.py` makes the table from those.
"""
