"""The report that `uspace report` makes from an `Analysis`. See docs/reference/report.md.

`content` turns the numbers into sentences, tables and plots, and `write` turns those into files.
`glossary` has the names and definitions that both use.
"""
