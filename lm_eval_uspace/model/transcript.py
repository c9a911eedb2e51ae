"""The tokens of one generation: when it ends, where its marker is, and what its answer is."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache

from lm_eval_uspace.model.chat import Tokenizer
from lm_eval_uspace.model.leaks import OPENERS
from lm_eval_uspace.store.settings import ThinkingMarker
from lm_eval_uspace.store.trace import Finish

# Tokens of context that a token needs to be decoded as it is within a longer text.
CONTEXT = 6
# Bytes that never become a character must not be decoded again and again.
LONGEST_WAIT = 64
# Not every tokenizer marks the tokens of its chat format as special.
CONTROL_TOKEN = re.compile(r"<[|\uff5c].+[|\uff5c]>")


class StopRules:
    """How a model's tokens read as text, and which of them end its thinking and its answer.

    `closing` is the text that ends the thinking at `think_budget`: the marker, with the white
    space that the model puts around it. None is the bare marker.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop_tokens: Sequence[int],
        marker: ThinkingMarker | None,
        think_budget: int | None = None,
        verbatim: bool = False,
        closing: str | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.stop_tokens = frozenset(stop_tokens)
        self.marker = marker
        self.think_budget = think_budget
        self.verbatim = verbatim
        """Whether white space around an answer stays, as a stock task's filters expect."""
        self.space_before, self.space_after = _space_around(marker, closing)
        self.piece = lru_cache(maxsize=None)(lambda token: self.decode([token]))

    @cached_property
    def closing(self) -> list[int]:
        """All the tokens that end the thinking: the marker, and the white space around it."""
        return self._encode(self.space_before) + self._from_marker

    def closing_after(self, tokens: Sequence[int]) -> list[int]:
        """The tokens that end this thinking: `closing`, less what the model has begun of it."""
        text = self.decode(tokens[-len(self.closing) - CONTEXT :])
        assert self.marker is not None
        if self.marker.token is None:
            for count in range(len(self._from_marker) - 1, 0, -1):
                if text.endswith(self.decode(self._from_marker[:count])):
                    return self._from_marker[count:]
        space = self.space_before
        written = max(size for size in range(len(space) + 1) if text.endswith(space[:size]))
        return self._encode(space[written:]) + self._from_marker

    @cached_property
    def _from_marker(self) -> list[int]:
        """The marker and the white space after it, as tokens."""
        assert self.marker is not None
        if self.marker.token is None:
            # Together, since the model too writes a spelt-out marker's end as one with the space.
            return self._encode(self.marker.text + self.space_after)
        return [self.marker.token, *self._encode(self.space_after)]

    def _encode(self, text: str) -> list[int]:
        """As within a longer text: without the space that SentencePiece puts at a text's start."""
        tokens = list(self.tokenizer.encode(text, add_special_tokens=False)) if text else []
        return tokens[1:] if tokens and self.decode(tokens[1:]) == text else tokens

    def decode(self, tokens: Sequence[int], *, special: bool = True) -> str:
        return self.tokenizer.decode(
            list(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def is_control(self, token: int) -> bool:
        """Whether the token belongs to the chat's format, and is no text."""
        piece = self.piece(token)
        return piece != self.decode([token], special=False) or bool(CONTROL_TOKEN.fullmatch(piece))

    def completes(self, tokens: list[int], text: str, start: int = 0) -> bool:
        """Whether the last token ends an occurrence of `text` that begins at `start` or later."""
        if text[-1].isascii() and text[-1] != " " and text[-1] not in self.piece(tokens[-1]):
            return False
        tail = tokens[max(start, len(tokens) - len(text.encode()) - CONTEXT) :]
        return self.decode(tail).count(text) > self.decode(tail[:-1]).count(text)

    def ends_marker(self, tokens: list[int]) -> bool:
        if self.marker is None:
            return False
        if self.marker.token is not None:
            return tokens[-1] == self.marker.token
        return self.completes(tokens, self.marker.text)


class Transcript:
    """Takes the tokens one by one, whichever engine chose them."""

    def __init__(self, rules: StopRules, budget: int, stop_strings: Sequence[str] = ()) -> None:
        self.rules = rules
        self.budget = budget
        self.stop_strings = stop_strings
        self.tokens: list[int] = []
        self.finish: Finish | None = None
        self.markers = 0
        self.first_marker: int | None = None
        self.dictated: list[int] = []
        """What must come next, whatever the model would choose."""
        self.forced = range(0)
        """The places of the dictated tokens, if the thinking ran into its budget."""

    def push(self, token: int) -> None:
        self.tokens.append(token)
        del self.dictated[:1]
        if self.rules.ends_marker(self.tokens):
            self.markers += 1
            if self.first_marker is None:
                self.first_marker = len(self.tokens) - 1
        if token in self.rules.stop_tokens or self._at_stop_string():
            self.finish = "stop"
        elif len(self.tokens) >= self.budget:
            self.finish = "length"
        elif self._thinking and len(self.tokens) == self.rules.think_budget:
            self.dictated = self.rules.closing_after(self.tokens)
            self.forced = range(len(self.tokens), len(self.tokens) + len(self.dictated))

    def push_all(self, tokens: Sequence[int]) -> None:
        """Tokens after the end, such as those past a stop string, are dropped."""
        for token in tokens:
            if self.finish is None:
                self.push(token)

    @property
    def steps_ahead(self) -> int:
        """How many tokens can be fed in a row, each chosen from the last, before one is pushed."""
        done, think_budget = len(self.tokens), self.rules.think_budget or 0
        if self._thinking and done < think_budget:
            return think_budget - done
        return self.budget - done + 1

    @property
    def readout(self) -> int | None:
        """The first marker, else the last token but one. None while that is not yet known."""
        if self.first_marker is not None:
            return self.first_marker
        return max(len(self.tokens) - 2, 0) if self.finish else None

    @property
    def derailed(self) -> bool:
        """Whether the model, made to stop thinking, began a new chat turn or thought again."""
        marker = self.rules.marker
        if not self.forced or marker is None or self._thinking:
            return False
        # What ends the answer may well be a control token.
        tokens = self.tokens[self._answer_start : -1 if self.finish == "stop" else None]
        opener = OPENERS.get(marker.text)
        thinks_again = self.markers > 1 or bool(opener and opener in self.rules.decode(tokens))
        return thinks_again or any(map(self.rules.is_control, set(tokens)))

    def answer(self) -> str:
        """The text after the marker. Empty if the thinking never ended, or the trace derailed."""
        if self._thinking or self.derailed:
            return ""
        tokens = self.tokens[self._answer_start :]
        if tokens and tokens[-1] in self.rules.stop_tokens:
            tokens = tokens[:-1]
        text = self._from_start(self._after_marker() + self.rules.decode(tokens, special=False))
        for stop in self.stop_strings:
            text = text.partition(stop)[0]
        return text if self.rules.verbatim else text.strip()

    def pieces(self) -> list[str]:
        """Each token's text. A token that ends within a character hands its bytes on."""
        pieces, done = [], 0
        for end in range(1, len(self.tokens) + 1):
            start = max(0, done - CONTEXT)
            before = self.rules.decode(self.tokens[start:done])
            text = self.rules.decode(self.tokens[start:end])
            if text.endswith("\ufffd") and end - done < LONGEST_WAIT and end < len(self.tokens):
                pieces.append("")
                continue
            whole = text.startswith(before)
            pieces.append(
                text[len(before) :] if whole else self.rules.decode(self.tokens[done:end])
            )
            done = end
        return pieces

    @property
    def _thinking(self) -> bool:
        return self.rules.marker is not None and self.first_marker is None

    @property
    def _answer_start(self) -> int:
        return 0 if self.first_marker is None else self.first_marker + 1

    def _from_start(self, text: str) -> str:
        """Even a stock task gets no white space from between the marker and the answer."""
        return text if self.rules.verbatim and self.first_marker is None else text.lstrip()

    def _after_marker(self) -> str:
        """The last token of a spelt-out marker can hold the start of the answer too."""
        marker, end = self.rules.marker, self._answer_start
        if marker is None or marker.token is not None:
            return ""
        tail = self.tokens[max(0, end - len(marker.text.encode())) : end]
        return self.rules.decode(tail).rpartition(marker.text)[2]

    def _at_stop_string(self) -> bool:
        """Stop strings count only in the answer, and not in the white space before it."""
        if self._thinking:
            return False
        start = self._answer_start
        hits = [
            stop for stop in self.stop_strings if self.rules.completes(self.tokens, stop, start)
        ]
        return any(
            stop in self._from_start(self.rules.decode(self.tokens[start:])) for stop in hits
        )


def _space_around(marker: ThinkingMarker | None, closing: str | None) -> tuple[str, str]:
    """The white space before and after the marker in `closing`."""
    if marker is None or closing is None:
        return "", ""
    before, found, after = closing.partition(marker.text)
    if not found or (before + after).strip():
        raise ValueError(f"{closing!r} is not the marker {marker.text!r} within white space")
    return before, after
