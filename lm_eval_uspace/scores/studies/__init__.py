"""Studies: the model reads a run's answers again, at other blocks or with padding."""
