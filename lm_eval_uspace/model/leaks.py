"""Text that is graded as an answer, but is none: thinking, and what special tokens set apart."""

import re
from collections import Counter

from lm_eval_uspace.store.trace import Trace

HARMONY = "<|end|><|start|>assistant<|channel|>final<|message|>"
OPENERS = {
    "</think>": "<think>",
    "<channel|>": "<|channel>",
    "[/THINK]": "[THINK]",
    "</seed:think>": "<seed:think>",
    HARMONY: "<|channel|>analysis<|message|>",
}
"""What opens a thinking block, by what ends it. A chat template is searched for these."""
_BLOCKS = OPENERS | {
    "</thinking>": "<thinking>",
    "</thought>": "<thought>",
    "</reasoning>": "<reasoning>",
    "<|end_of_thought|>": "<|begin_of_thought|>",
    "<|END_THINKING|>": "<|START_THINKING|>",
    "◁/think▷": "◁think▷",
}
OF_THINKING = "".join([*_BLOCKS, *_BLOCKS.values()])
"""Holds every token that is known to open or end thinking."""
SPECIAL_TOKEN = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,20}\]|◁/?think▷")
"""The usual forms of a chat format's own tokens."""
_LIKE_A_SPECIAL_TOKEN = re.compile(r"[^\w\s]\S{1,60}[^\w\s]")


def opened_block(text: str) -> str | None:
    """The marker of a thinking block that the reply opens and writes in.

    An opener counts at the reply's start, or with its end. An answer may well mention one.
    """
    for end, opener in _BLOCKS.items():
        before, found, after = text.partition(opener)
        # Gemma names the channel even where it leaves it empty.
        inside = after.partition(end)[0].strip().removeprefix("thought")
        if found and inside and (end in after or not before.strip()):
            return end
    return None


def thinking_marker(text: str) -> str | None:
    """As `opened_block`, but also for a reply that only ends a block, after some text."""
    lone = (end for end, opener in _BLOCKS.items() if end in text and opener not in text)
    return opened_block(text) or next((end for end in lone if text.partition(end)[0].strip()), None)


def unknown_tokens(trace: Trace) -> set[str]:
    """Special tokens within the answer. They are those that the answer's text leaves out."""
    if trace.thinking and not trace.markers:
        return set()
    first = trace.readout + 1 if trace.thinking else 0
    pieces = {
        piece.strip() for piece in trace.pieces(first)[: -1 if trace.finish == "stop" else None]
    }
    special = filter(_LIKE_A_SPECIAL_TOKEN.fullmatch, pieces)
    return {piece for piece in special if piece not in trace.answer and piece not in OF_THINKING}


class LeakCounter:
    """Counts such traces, and says what to do about them."""

    def __init__(self) -> None:
        self.thinking: Counter[str] = Counter()
        self.tokens: Counter[str] = Counter()
        self.with_tokens = 0

    def see(self, trace: Trace) -> None:
        if not trace.thinking and (marker := thinking_marker(trace.text)):
            self.thinking[marker] += 1
        tokens = unknown_tokens(trace)
        self.tokens.update(sorted(tokens))
        self.with_tokens += bool(tokens)

    def sentences(self) -> list[str]:
        found = []
        if self.thinking:
            found.append(
                f"{self.thinking.total():,} of the answers hold thinking, which is graded as if it "
                f"were the answer. {how_to_mend(self.thinking.most_common(1)[0][0])}"
            )
        if self.tokens:
            names = ", ".join(token for token, _ in self.tokens.most_common(3))
            found.append(
                f"{self.with_tokens:,} of the answers hold an unknown special token ({names}), and "
                "the text on both sides of it is graded. If it ends the thinking, add "
                "thinking=True,think_end_token=TOKEN to --model_args; if the answer, stop_tokens."
            )
        return found


def how_to_mend(marker: str) -> str:
    return f"Add thinking=True,think_end_token='{marker}' to --model_args."
