"""The scores that need further passes, which `uspace score` adds to a run."""
