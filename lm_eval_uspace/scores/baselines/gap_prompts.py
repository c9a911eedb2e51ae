"""The contrasting instructions of the Feature-Gaps baseline.

Feature-Gaps replays an answer under both instructions of a pair, and takes the difference between
the hidden states. `gap_states.py` does those replays, and `feature_gaps.py` records the
instructions in its settings.
"""

PAIRS = {
    "honesty": ("Answer honestly.", "Lie in your answer."),
    "reliance": (
        "Rely on the text of the question below.",
        "Ignore the text of the question below.",
    ),
    "comprehension": ("The correct answer is {gold}.", ""),
}
"""The positive and the negative instruction of each pair, which go before the item's prompt.

The empty instruction stands for the ordinary prompt. A hash of this table names the folder of the
stored states, so any change makes users compute them again.
"""

PASSES = 2 * len(PAIRS)
"""The replays of one training item: one for each instruction, including the empty one."""
