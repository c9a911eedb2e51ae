"""The results of a report, computed from an `AnswerTable`. `report/` puts them into words.

`analysis.py` is the entry point. `layout.py` says which cells each result averages, and the other
modules each compute one kind of result.
"""
