"""Reading answers that were generated elsewhere and saved to files, for `uspace import`.

`finding` picks a reader for each file: `from_completions`, `from_table`, `from_samples` or
`from_traces`. The readers return `SavedAnswers`, and `batches` splits those by how they were asked
for. A `source.FileSource` then turns each group into the traces of one cell.
"""
