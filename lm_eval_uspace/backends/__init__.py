"""Where tokens come from. A back end takes jobs and gives them back with their tokens."""
