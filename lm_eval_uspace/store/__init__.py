"""Run folders and all that they hold. docs/reference/run-folder.md describes the format."""
