"""`uspace report`: from run folders or score tables to tables, figures and one HTML page.

Readers make `ScoredCell`s, `analysis` makes the numbers, `sections` lays them out as a
`document`, and `text`, `page` and `csv_files` write it. See docs/report.md.
"""
