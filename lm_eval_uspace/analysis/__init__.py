"""From answers and their scores to figures: readers, statistics, fitted scores and the gate."""
