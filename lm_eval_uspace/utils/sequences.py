"""Comparing sequences, such as texts or lists of token ids."""

from collections.abc import Sequence


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the longest start that two sequences share."""
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:  # The usual case, which this finds without a loop.
        return shorter
    for index in range(shorter):
        if first[index] != second[index]:
            return index
    return shorter  # Equal values in sequences of different types, such as a list and a tuple.
