"""Traces, run folders and their files. See docs/run-folder.md for the format."""
