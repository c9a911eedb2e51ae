"""Stage 4: the terminal, Markdown, HTML and CSV. Each escapes text in its own way."""
