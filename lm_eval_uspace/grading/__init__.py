"""Deciding whether an answer is right, by a string rule, a judge, a task's metric or a label."""
