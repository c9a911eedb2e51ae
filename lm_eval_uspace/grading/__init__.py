"""From an answer and its gold to a verdict. `rules.py` has the one table of rules."""
