"""Items, the hash-checked draw, and prompts."""
