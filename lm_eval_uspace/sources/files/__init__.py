"""Reading answers that were generated elsewhere and saved to files, for `uspace import`.

`finding` picks a reader (`from_completions`, `from_samples` or `from_traces`) for each file. The
readers return `SavedAnswers`, which `source.FileSource` then turns into a run's traces.
"""
