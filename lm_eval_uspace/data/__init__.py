"""Questions, their prompts, and reading users' files."""
