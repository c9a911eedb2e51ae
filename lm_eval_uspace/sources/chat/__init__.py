"""OpenAI's chat completions: asking a server, and reading its replies. None of it needs torch."""
