"""From answers and their scores to results.

The readers in `read/` build one `AnswerTable` (`table.py`) from run folders, score tables and logs.
`numbers/` computes a report's results from that table with the statistics in `stats/`, and
`calibration.py` makes a gate from it.
"""
