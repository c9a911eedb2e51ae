"""Reading answers that were generated elsewhere and saved to files, for `uspace import`.

The module `finding` picks a reader for each file: `from_completions`, `from_table`, `from_samples`
or `from_traces`. A reader returns groups of answers, as `SavedAnswers`. The module `batches` splits
the groups by their requests' settings, such as the temperature. A `source.FileSource` then turns
each group into the traces of one cell.
"""
