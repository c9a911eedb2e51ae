"""The baselines: scores that need further passes or samples, which `uspace score` adds to a run.

Start with `method.py`, which defines `ScoringMethod`, the base class of every baseline. `plan.py`
runs the methods and stores their results. `context.py`, `trace_refs.py` and `samples.py` hold what
the methods share. The other modules implement one baseline each, or a part of one.
"""
