"""Small helpers that every other part may use: errors, files, text formatting and processes."""
