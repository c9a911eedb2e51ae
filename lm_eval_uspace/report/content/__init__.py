"""Turn the numbers of an `Analysis` into a `Document` of sentences, tables and plots.

Start at `sections.build_document`, which puts the parts in order.
"""
