"""Reading a letter, a phrase or a formula out of text, and comparing it with another."""
