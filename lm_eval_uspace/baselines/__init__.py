"""The scores that `uspace score` adds to a run. See docs/baselines.md."""
