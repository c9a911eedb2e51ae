"""Render a report for the terminal, and as Markdown, HTML, LaTeX, CSV and image files.

Each format escapes the user's and the model's text in its own way.
"""
