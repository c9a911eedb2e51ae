"""Answers that were generated elsewhere and saved to files, for `uspace import`."""
