"""The questions of our tasks, their prompts, and the readers of files that users supply."""
