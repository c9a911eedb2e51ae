"""Stage 2: metrics, intervals, averages and comparisons. Nothing is worded yet."""
