"""Run folders and all that they hold. docs/run-folder.md describes the format."""
