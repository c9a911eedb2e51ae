"""Comparing sequences, such as texts or lists of token ids."""

from collections.abc import Sequence


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the longest prefix that two sequences share."""
    min_length = min(len(first), len(second))
    # Fast path: one sequence is a prefix of the other.
    if first[:min_length] == second[:min_length]:
        return min_length
    for index in range(min_length):
        if first[index] != second[index]:
            return index
    # All elements are equal. This line is reached if the types differ, since [1, 2] != (1, 2).
    return min_length
