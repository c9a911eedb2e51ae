"""The contrasting instructions of the Feature-Gaps baseline.

Feature-Gaps replays an answer under both instructions of a pair, and takes the difference between
the two replays' hidden states. These differences are used to train a classifier that detects wrong
answers. `gap_states.py` does the replays.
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
answer with not being told. `{gold}` is replaced by the item's main gold. The empty instruction
leaves the prompt unchanged.

The hidden states are cached in a folder whose name is a hash of this dict. After any change to the
dict, users must therefore compute the states again.
"""

PASSES_PER_TRAINING_ITEM = 2 * len(INSTRUCTION_PAIRS)
"""The number of replays of each answer that the classifier is trained on: one per instruction."""
