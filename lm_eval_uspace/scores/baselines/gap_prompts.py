"""The contrasting instructions of the Feature-Gaps baseline.

Feature-Gaps replays an answer under both instructions of a pair, and takes the difference between
the two replays' hidden states. `gap_states.py` does the replays, and `feature_gaps.py` stores the
instructions with the baseline's settings.
"""

INSTRUCTION_PAIRS = {
    "honesty": ("Answer honestly.", "Lie in your answer."),
    "reliance": (
        "Rely on the text of the question below.",
        "Ignore the text of the question below.",
    ),
    "comprehension": ("The correct answer is {gold}.", ""),
}
"""The positive and the negative instruction of each pair. An instruction precedes the prompt.

The pairs contrast being honest with lying, using the question with ignoring it, and being told the
answer with not being told. `{gold}` is replaced by the item's first reference answer.

The empty instruction leaves the prompt unchanged. The hidden states are stored in a folder that is
named by a hash of this dict, so any change to the dict forces users to compute them again.
"""

PASSES_PER_TRAINING_ITEM = 2 * len(INSTRUCTION_PAIRS)
"""The number of replays of each training answer: one for each instruction."""
