"""Items, the hash-checked draw, prompts and grading rules."""
