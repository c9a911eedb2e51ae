"""Follow the tokens of one generation: when it ends, where its marker is, and what its answer is.

`StopRules` holds what all generations under one setup share. A `Transcript` holds the tokens of
one of them. Our decode loop, vLLM and imported answers all push their tokens into a `Transcript`,
so they all end by the same rules.

A marker is either one token, or a text that is *spelt out* in several tokens. A spelt-out marker
has `marker.token` set to None, and is found by decoding the latest tokens.
"""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache

from lm_eval_uspace.model.chat import Tokenizer
from lm_eval_uspace.model.leaks import OPENER_BY_MARKER
from lm_eval_uspace.store.settings import ThinkingMarker
from lm_eval_uspace.store.trace import Finish

DECODING_CONTEXT = 6
"""How many earlier tokens are decoded along with a token, since its text can depend on them."""
INCOMPLETE_CHARACTER = "\ufffd"
"""What a tokenizer decodes when the tokens end in the middle of a character's bytes."""
LONGEST_WAIT = 64
"""The most tokens that `Transcript.pieces` joins while it waits for the end of a character."""
CONTROL_TOKEN = re.compile(r"<[|\uff5c].+[|\uff5c]>")
"""Matches a token such as <|im_start|>, also with DeepSeek's full-width bars (U+FF5C).

Not every tokenizer marks the tokens of its chat format as special.
"""


class StopRules:
    r"""The rules that end a model's thinking and its answer, with the tokenizer to apply them.

    Args:
        tokenizer: The model's tokenizer. It may be None if no text is needed.
        stop_tokens: The tokens that end an answer.
        marker: What ends the thinking, or None if the model does not think.
        think_budget: The number of thinking tokens after which the marker is forced. If None, the
            marker is never forced.
        keeps_whitespace: Whether to keep the white space around an answer, as the filters of a
            built-in task expect. White space that directly follows the marker is never kept.
        closing: The text to force at `think_budget`, such as "\n</think>\n\n": the marker with the
            white space that the model puts around it. If None, only the marker is forced.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop_tokens: Sequence[int],
        marker: ThinkingMarker | None,
        think_budget: int | None = None,
        keeps_whitespace: bool = False,
        closing: str | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.stop_tokens = frozenset(stop_tokens)
        self.marker = marker
        self.think_budget = think_budget
        self.keeps_whitespace = keeps_whitespace
        self._space_before, self._space_after = _space_around_marker(marker, closing)
        self.piece = lru_cache(maxsize=None)(lambda token: self.decode([token]))
        """A function that returns the text of one token. It is cached, as every step calls it."""

    def decode(self, tokens: Sequence[int], *, special: bool = True) -> str:
        """Return the exact text of the tokens, including special tokens if `special`."""
        return self.tokenizer.decode(
            list(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def is_control(self, token: int) -> bool:
        """Return whether the token belongs to the chat format, and is not ordinary text."""
        piece = self.piece(token)
        is_special = piece != self.decode([token], special=False)
        return is_special or bool(CONTROL_TOKEN.fullmatch(piece))

    def completes(self, tokens: list[int], text: str, start: int = 0) -> bool:
        """Return whether the last token completes an occurrence of `text` in `tokens[start:]`."""
        # To save decoding, first check that the last token contains the text's last character.
        # This check is unreliable for a space, which a token may lose when it is decoded alone,
        # and for a non-ASCII character, whose bytes may be split over several tokens.
        last_character = text[-1]
        can_test_quickly = last_character.isascii() and last_character != " "
        if can_test_quickly and last_character not in self.piece(tokens[-1]):
            return False
        # A token has at least one byte, so the text spans no more tokens than it has bytes.
        tail_length = len(text.encode()) + DECODING_CONTEXT
        tail = tokens[max(start, len(tokens) - tail_length) :]
        count_with_last_token = self.decode(tail).count(text)
        count_without_last_token = self.decode(tail[:-1]).count(text)
        return count_with_last_token > count_without_last_token

    def ends_marker(self, tokens: list[int]) -> bool:
        """Return whether the last token is the marker, or completes a spelt-out marker."""
        if self.marker is None:
            return False
        if self.marker.token is not None:
            return tokens[-1] == self.marker.token
        return self.completes(tokens, self.marker.text)

    @cached_property
    def closing(self) -> list[int]:
        """The token ids of the closing text: the marker and the white space around it."""
        return self._encode(self._space_before) + self._marker_and_space

    def closing_after(self, tokens: Sequence[int]) -> list[int]:
        r"""Return the tokens to force after these thinking tokens.

        If the model has just written the start of the closing text, only the rest is forced. For
        example, if that text is "\n</think>" and the thinking ends in "\n", "</think>" is forced.
        """
        assert self.marker is not None
        n_closing_tokens = len(self.closing)
        tail_length = n_closing_tokens + DECODING_CONTEXT
        ending = self.decode(tokens[-tail_length:])
        if self.marker.token is None:
            # The model may be partway through a spelt-out marker. Try the longest prefix first.
            for n_tokens in reversed(range(1, len(self._marker_and_space))):
                if ending.endswith(self.decode(self._marker_and_space[:n_tokens])):
                    return self._marker_and_space[n_tokens:]
        # The model may have written the start of the white space before the marker. Find the
        # longest such prefix. The loop stops at "" at the latest, since every text ends with "".
        written_space = self._space_before
        while not ending.endswith(written_space):
            written_space = written_space[:-1]
        missing_space = self._space_before.removeprefix(written_space)
        return self._encode(missing_space) + self._marker_and_space

    @cached_property
    def _marker_and_space(self) -> list[int]:
        """The tokens of the marker and of the white space after it."""
        assert self.marker is not None
        if self.marker.token is None:
            # Encode both together, since the model itself may write ">" and "\n" as one token.
            return self._encode(self.marker.text + self._space_after)
        return [self.marker.token, *self._encode(self._space_after)]

    def _encode(self, text: str) -> list[int]:
        """Encode a text without the tokens that a tokenizer adds at the start of its input."""
        if not text:
            return []
        tokens = list(self.tokenizer.encode(text, add_special_tokens=False))
        # SentencePiece adds a token for a space, so that "\n" becomes ["▁", "\n"]. The first token
        # is such an addition if the other tokens alone decode to the whole text.
        has_extra_first_token = bool(tokens) and self.decode(tokens[1:]) == text
        return tokens[1:] if has_extra_first_token else tokens


class Transcript:
    """The tokens of one generation, which are pushed in one by one.

    Attributes:
        finish: Why the generation ended, such as "stop" or "length". None while it goes on.
        markers: How many markers the tokens hold.
        first_marker_position: The position of the first marker's last token, once there is one.
        tokens_to_force: The forced tokens that are still to come. The caller must push these next,
            instead of the tokens that the model would choose.
        forced: The positions of all forced tokens. Empty unless `think_budget` was reached.
    """

    def __init__(self, rules: StopRules, budget: int, stop_strings: Sequence[str] = ()) -> None:
        self.rules = rules
        self.budget = budget
        self.stop_strings = stop_strings
        self.tokens: list[int] = []
        self.finish: Finish | None = None
        self.markers = 0
        self.first_marker_position: int | None = None
        self.tokens_to_force: list[int] = []
        self.forced = range(0)

    def push(self, token: int) -> None:
        """Add the next token, and update the attributes."""
        self.tokens.append(token)
        if self.tokens_to_force:
            self.tokens_to_force.pop(0)
        if self.rules.ends_marker(self.tokens):
            self.markers += 1
            if self.first_marker_position is None:
                self.first_marker_position = len(self.tokens) - 1
        if token in self.rules.stop_tokens or self._is_at_stop_string():
            self.finish = "stop"
        elif len(self.tokens) >= self.budget:
            self.finish = "length"
        elif self._is_thinking and len(self.tokens) == self.rules.think_budget:
            self.tokens_to_force = self.rules.closing_after(self.tokens)
            self.forced = range(len(self.tokens), len(self.tokens) + len(self.tokens_to_force))

    def push_all(self, tokens: Sequence[int]) -> None:
        """Push the tokens in order. Any that come after the generation has ended are dropped."""
        for token in tokens:
            if self.finish is None:
                self.push(token)

    @property
    def max_steps_ahead(self) -> int:
        """How many steps the decode loop may run before it has to push their tokens.

        On a GPU, the loop runs several steps before it looks at their tokens. It must not run past
        `think_budget`, where the marker is forced. It may run one step past `budget`, because the
        last token must be fed back into the model to get that token's hidden state.
        """
        generated = len(self.tokens)
        think_budget = self.rules.think_budget
        if self._is_thinking and think_budget is not None and generated < think_budget:
            return think_budget - generated
        return self.budget - generated + 1

    @property
    def readout(self) -> int | None:
        """The position of the token whose hidden state is the read-out, or None if not yet known.

        This is the position of the first marker. If the generation ends without a marker, it is the
        position of the second-to-last token, since the last is normally the stop token. If there is
        only one token, it is 0.
        """
        if self.first_marker_position is not None:
            return self.first_marker_position
        return max(len(self.tokens) - 2, 0) if self.finish else None

    @property
    def derailed(self) -> bool:
        """Whether the model began a new chat turn, or more thinking, after a forced marker."""
        marker = self.rules.marker
        # `forced` is set before its tokens are pushed, so the marker may still be to come.
        has_forced_marker = bool(self.forced) and not self._is_thinking
        if marker is None or not has_forced_marker:
            return False
        tokens = self.tokens[self._answer_start :]
        if self.finish == "stop":
            # Ignore the token that ended the answer, whether it is a stop token or completes a stop
            # string. It may be a control token such as <|im_end|>, but it begins no new turn.
            tokens = tokens[:-1]
        # The opener is the text that starts the thinking, such as <think> for the marker </think>.
        # It is None for a marker that we do not know.
        opener = OPENER_BY_MARKER.get(marker.text)
        if self.markers > 1 or (opener and opener in self.rules.decode(tokens)):
            return True
        return any(self.rules.is_control(token) for token in set(tokens))

    def answer(self) -> str:
        """Return the text after the marker, up to any stop string and without special tokens.

        It is empty if the thinking never ended, or if the generation has `derailed`.
        """
        if self._is_thinking or self.derailed:
            return ""
        tokens = self.tokens[self._answer_start :]
        if tokens and tokens[-1] in self.rules.stop_tokens:
            tokens = tokens[:-1]
        text = self._rest_of_marker_token() + self.rules.decode(tokens, special=False)
        # Strip the start first, or a stop string such as "\n" could match in the leading space.
        text = self._without_leading_space(text)
        for stop_string in self.stop_strings:
            text, _, _ = text.partition(stop_string)
        return text if self.rules.keeps_whitespace else text.strip()

    def pieces(self) -> list[str]:
        """Return the text of each token, such that the pieces join to the whole text.

        One character can span several tokens, as an emoji may. The last of these tokens then gets
        the whole character, and the earlier ones get "".
        """
        pieces = []
        start = 0  # The first token whose text is not yet in a piece.
        for end in range(1, len(self.tokens) + 1):
            # The new text is what these tokens add to the text of a few earlier ones.
            context_start = max(0, start - DECODING_CONTEXT)
            earlier_text = self.rules.decode(self.tokens[context_start:start])
            text = self.rules.decode(self.tokens[context_start:end])
            can_wait = end - start < LONGEST_WAIT and end < len(self.tokens)
            if text.endswith(INCOMPLETE_CHARACTER) and can_wait:
                pieces.append("")
                continue
            if text.startswith(earlier_text):
                pieces.append(text[len(earlier_text) :])
            else:  # The new tokens changed how the earlier ones decode.
                pieces.append(self.rules.decode(self.tokens[start:end]))
            start = end
        return pieces

    @property
    def _is_thinking(self) -> bool:
        """Whether the model is one that thinks, and has not yet written its marker."""
        return self.rules.marker is not None and self.first_marker_position is None

    @property
    def _answer_start(self) -> int:
        """The position of the answer's first token."""
        return 0 if self.first_marker_position is None else self.first_marker_position + 1

    def _without_leading_space(self, answer: str) -> str:
        """Strip the white space at the answer's start, if it is not to be kept."""
        if self.first_marker_position is not None:
            # This white space only separates the marker from the answer, so it is never kept.
            return answer.lstrip()
        return answer if self.rules.keeps_whitespace else answer.lstrip()

    def _rest_of_marker_token(self) -> str:
        """Return the text that follows a spelt-out marker within the marker's last token.

        For example, if "</think>It is" is split into "</", "think", ">It" and " is", return "It".
        """
        marker = self.rules.marker
        if marker is None or marker.token is not None:
            return ""
        end = self._answer_start
        start = max(0, end - len(marker.text.encode()))  # At most one token for each byte.
        _, _, rest = self.rules.decode(self.tokens[start:end]).rpartition(marker.text)
        return rest

    def _is_at_stop_string(self) -> bool:
        """Return whether the last token completes a stop string.

        Only the answer is searched. White space that is stripped from its start is skipped, so that
        a stop string such as a line break does not end an answer before it has begun.
        """
        if self._is_thinking:
            return False
        # The answer's text can begin within the marker's last token.
        first_token = self.first_marker_position or 0
        for stop_string in self.stop_strings:
            if self.rules.completes(self.tokens, stop_string, first_token):
                after_marker = self.rules.decode(self.tokens[self._answer_start :])
                answer = self._without_leading_space(self._rest_of_marker_token() + after_marker)
                if stop_string in answer:
                    return True
        return False


def _space_around_marker(marker: ThinkingMarker | None, closing: str | None) -> tuple[str, str]:
    """Return the white space before and after the marker in `closing`."""
    if marker is None or closing is None:
        return "", ""
    before, _, after = closing.partition(marker.text)
    if marker.text not in closing or (before + after).strip():
        raise ValueError(f"{closing!r} is not the marker {marker.text!r} within white space")
    return before, after
