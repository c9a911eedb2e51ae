"""Stage 3: the numbers as a `Document` of sentences, tables and figures."""
