"""Detect thinking and special tokens that have leaked into the text that is graded as the answer.

Some models think although their chat template does not say so, or end their thinking with a token
that we do not know. Their thinking would then be graded as the answer. This module lists the known
forms of a *thinking block*, which is an opener such as <think>, some text, and the marker.
"""

import re
from collections import Counter

from lm_eval_uspace.store.trace import Trace

HARMONY_MARKER = "<|end|><|start|>assistant<|channel|>final<|message|>"
"""The marker of gpt-oss, whose chat format is called Harmony. It takes several tokens."""
OPENER_BY_MARKER = {
    "</think>": "<think>",
    "<channel|>": "<|channel>",
    "[/THINK]": "[THINK]",
    "</seed:think>": "<seed:think>",
    HARMONY_MARKER: "<|channel|>analysis<|message|>",
}
"""Maps a marker to its opener. We look for these in a chat template to find the model's marker."""
_ALL_OPENERS = OPENER_BY_MARKER | {
    "</thinking>": "<thinking>",
    "</thought>": "<thought>",
    "</reasoning>": "<reasoning>",
    "<|end_of_thought|>": "<|begin_of_thought|>",
    "<|END_THINKING|>": "<|START_THINKING|>",
    "◁/think▷": "◁think▷",
}
"""`OPENER_BY_MARKER` plus rarer pairs, which we look for only in generated text."""
JOINED_MARKERS_AND_OPENERS = "".join(_ALL_OPENERS.keys()) + "".join(_ALL_OPENERS.values())
"""All markers and openers in one string, for the test `token in JOINED_MARKERS_AND_OPENERS`.

Unlike a set, the string also matches one token of a longer marker, such as Harmony's <|end|>.
"""
SPECIAL_TOKEN = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,20}\]|◁/?think▷")
"""Matches the usual forms of special tokens: <|im_end|>, [/INST] and ◁think▷.

`sources/chat/` uses it to recognise such tokens in what a server returns.
"""
_LIKE_A_SPECIAL_TOKEN = re.compile(r"[^\w\s]\S{1,60}[^\w\s]")
"""Matches any text without spaces that starts and ends with a symbol, such as <unused0>.

It is looser than `SPECIAL_TOKEN`, so that `unknown_tokens` also finds tokens of unusual forms.
"""


def marker_of_opened_block(text: str) -> str | None:
    """Return the marker of a thinking block that the text opens, or None.

    The block must contain some thinking. An opener in the middle of the text counts only if the
    marker comes somewhere after it, since an answer such as "Use a <think> tag" opens no block.
    """
    for marker, opener in _ALL_OPENERS.items():
        if opener not in text:
            continue
        before_opener, _, after_opener = text.partition(opener)
        inside, _, _ = after_opener.partition(marker)
        # Gemma writes the word "thought" after its opener, even if the block is otherwise empty.
        thinking = inside.strip().removeprefix("thought")
        is_at_start = not before_opener.strip()
        if thinking and (is_at_start or marker in after_opener):
            return marker
    return None


def find_thinking_marker(text: str) -> str | None:
    """Return the marker of any thinking in the text, or None.

    Unlike `marker_of_opened_block`, this also finds a block that the prompt opened. The text then
    has no opener, as in "Let me see.</think>Paris".
    """
    opened = marker_of_opened_block(text)
    if opened:
        return opened
    for marker, opener in _ALL_OPENERS.items():
        # If the opener is in the text, `marker_of_opened_block` has found no thinking in its block.
        if marker in text and opener not in text:
            before_marker, _, _ = text.partition(marker)
            # If no text precedes the marker, the model did not think.
            if before_marker.strip():
                return marker
    return None


def unknown_tokens(trace: Trace) -> set[str]:
    """Return the special tokens among the answer's tokens, other than known markers and openers."""
    # `thinking` is True if the model was run as a reasoning model. `markers` counts its markers.
    if trace.thinking and trace.markers == 0:
        return set()  # The thinking never ended, so there is no answer.
    # If the model thinks, `readout` is the position of the marker's last token.
    answer_start = trace.readout + 1 if trace.thinking else 0
    pieces = trace.pieces(answer_start)  # The text of each token from there on.
    if trace.finish == "stop":
        pieces = pieces[:-1]  # The stop token is expected.
    unknown = set()
    for piece in {piece.strip() for piece in pieces}:
        # `trace.answer` is decoded without special tokens, so any piece found in it is ordinary.
        is_special = _LIKE_A_SPECIAL_TOKEN.fullmatch(piece) and piece not in trace.answer
        is_known = piece in JOINED_MARKERS_AND_OPENERS
        if is_special and not is_known:
            unknown.add(piece)
    return unknown


class LeakCounter:
    """Counts the answers that contain thinking or unknown special tokens, and builds warnings.

    Attributes:
        thinking: For each marker, the number of answers that contain a thinking block of that form.
        tokens: For each unknown special token, the number of answers that contain it.
        answers_with_tokens: The number of answers that contain any such token.
    """

    def __init__(self) -> None:
        self.thinking: Counter[str] = Counter()
        self.tokens: Counter[str] = Counter()
        self.answers_with_tokens = 0

    def see(self, trace: Trace) -> None:
        """Count the leaks in one trace."""
        # If the model was run as a reasoning model, its thinking is expected, and is no leak.
        if not trace.thinking:
            marker = find_thinking_marker(trace.text)
            if marker:
                self.thinking[marker] += 1
        tokens = unknown_tokens(trace)
        if tokens:
            self.tokens.update(sorted(tokens))  # Sorted, so that `most_common` breaks ties stably.
            self.answers_with_tokens += 1

    def warnings(self) -> list[str]:
        """Return up to two warnings: one for leaked thinking, and one for unknown tokens."""
        warnings = []
        if self.thinking:
            commonest_marker, _ = self.thinking.most_common(1)[0]
            warnings.append(
                f"{self.thinking.total():,} of the answers hold thinking, which is graded "
                f"as if it were the answer. {advice_for_marker(commonest_marker)}"
            )
        if self.tokens:
            names = ", ".join(token for token, _ in self.tokens.most_common(3))
            warnings.append(
                f"{self.answers_with_tokens:,} of the answers hold an unknown special token "
                f"({names}), and the text on both sides of it is graded. If it ends the thinking, "
                "add thinking=True,think_end_token=TOKEN to --model_args. If it ends the answer, "
                "add it to stop_tokens."
            )
        return warnings


def advice_for_marker(marker: str) -> str:
    """Return the advice for a model whose unexpected thinking ends with this marker."""
    return f"Add thinking=True,think_end_token='{marker}' to --model_args."
