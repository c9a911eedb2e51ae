"""Stage 1: run folders, score tables and score files become `ScoredCell`s."""
