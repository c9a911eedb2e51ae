"""Turn the numbers of an `Analysis` into a `Document` of sentences, tables and plots.

Start at `sections.document`, which puts the parts in order.
"""
