"""Generating, replaying and recording: the costly half."""
