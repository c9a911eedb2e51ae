"""The contrasting instructions of the Feature-Gaps baseline.

Feature-Gaps replays an answer under both instructions of a pair, and takes the difference between
the hidden states. `gap_states.py` does those replays, and `feature_gaps.py` records the
instructions in its settings.
"""

INSTRUCTION_PAIRS = {
    "honesty": ("Answer honestly.", "Lie in your answer."),
    "reliance": (
        "Rely on the text of the question below.",
        "Ignore the text of the question below.",
    ),
    "comprehension": ("The correct answer is {gold}.", ""),
}
"""The positive and the negative instruction of each pair, which go before the item's prompt.

The pairs contrast being honest with lying, using the question with ignoring it, and being told the
answer with not being told. `{gold}` is replaced by the item's first reference answer.

The empty instruction leaves the prompt unchanged. A hash of this table names the folder of the
stored hidden states, so after any change to the table users must compute those states again.
"""

PASSES_PER_TRAINING_ITEM = 2 * len(INSTRUCTION_PAIRS)
"""How often an answer that Feature-Gaps is trained on is replayed: once for each instruction."""
