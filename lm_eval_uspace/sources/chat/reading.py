"""Turn a completion into a trace without the model's weights.

Servers send the thinking in one of three ways: in a separate field (`reasoning`), inside the
content with its marker, or inside the content with the marker stripped. `CompletionReader` finds
the thinking and the answer in each case, applies the stop strings, and fills the trace with the
signals that the server gave. All other signals are NaN.

The *listed* tokens are those that the server sent with a log-probability, and `pieces` are their
texts. A completion is *void* if it holds no answer, because it was refused or broke off.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

import numpy as np

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.model.leaks import (
    HARMONY_MARKER,
    JOINED_MARKERS_AND_OPENERS,
    OPENER_BY_MARKER,
    SPECIAL_TOKEN,
    marker_of_any_thinking,
)
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.store.trace import DOUBT_KINDS, Floats32, Need, Signal, Trace

NO_WEIGHTS = "that takes a replay on the model's weights"
WHY_LENGTH_UNKNOWN = (
    "neither its usage nor its log-probabilities count all its tokens, so its length is unknown. "
    "Name the weights, whose tokenizer can count them"
)
# gpt-oss writes in the Harmony format. With its special tokens stripped, the text reads like
# "analysisThe user asks...assistantfinalParis". This matches that first word if a capital follows
# at once, or if "assistantfinal" comes later. So a plain answer "analysis shows..." is not matched.
_BARE_HARMONY = re.compile(r"\s*analysis(?=[A-Z]|.*assistantfinal)", re.DOTALL)


class SplitText(NamedTuple):
    """The result of `CompletionReader.split`."""

    thinks: bool
    """Whether the completion has thinking."""
    markers: int
    """How often the thinking was ended. A well-formed completion with thinking has 1."""
    answer: str
    """The text after the first marker. It is all the text if there is no thinking."""


@dataclass(frozen=True)
class CompletionReader:
    """Splits a completion into its thinking and its answer, and makes a trace of it.

    `thinking` says whether the model thinks, and `marker` is the text that ends the thinking. Both
    come from the user. Where they are None, they are detected in each completion.
    """

    thinking: bool | None = None
    marker: str | None = None
    keeps_whitespace: bool = False
    """Whether white space around an answer stays, as a built-in task's filters expect."""

    @classmethod
    def from_options(cls, thinking: bool | None, think_end_token: object) -> "CompletionReader":
        """Build a reader from the model arguments. A token id is ignored, as it needs weights."""
        return cls(thinking, think_end_token if isinstance(think_end_token, str) else None)

    def text_with_markers(self, completion: Completion) -> str:
        """Return the content, with the thinking's markers put back if the server stripped them."""
        content = completion.content
        if self.thinking is False or completion.reasoning or self._has_marker(content):
            return content

        # The listed tokens may still have the markers, so rebuild the text from them. A special
        # token is kept only if it occurs in the content, in the user's marker or in
        # `JOINED_MARKERS_AND_OPENERS`, a text of all known tokens that open or end thinking.
        allowed = content + JOINED_MARKERS_AND_OPENERS + (self.marker or "")
        from_tokens = "".join(
            piece
            for piece in completion.pieces or []
            if piece in allowed or not SPECIAL_TOKEN.fullmatch(piece)
        )
        if self._has_marker(from_tokens):
            return from_tokens

        bare_opener = _BARE_HARMONY.match(content)
        if bare_opener:
            rest = content[bare_opener.end() :]
            # `HARMONY_MARKER` is that format's marker, and `OPENER_BY_MARKER` gives the text that
            # opens its thinking.
            return OPENER_BY_MARKER[HARMONY_MARKER] + rest.replace("assistantfinal", HARMONY_MARKER)
        return content

    def _has_marker(self, text: str) -> bool:
        """Return whether the text has the user's marker, or a known sign of thinking."""
        if self.marker and self.marker in text:
            return True
        return bool(marker_of_any_thinking(text))

    def split(self, completion: Completion) -> SplitText:
        """Find whether the completion thinks, how often it ends the thinking, and its answer."""
        content = self.text_with_markers(completion)
        marker = None
        if self.thinking is not False:
            marker = self.marker or marker_of_any_thinking(content)
        inline_markers = content.count(marker) if marker else 0

        if completion.reasoning is not None:
            # The server sent the thinking separately, or hid it and left `reasoning` blank. A blank
            # one is disregarded only if the thinking turns out to be in the content.
            thinks_inline = inline_markers or marker_of_any_thinking(content)
            if completion.reasoning.strip() or not thinks_inline:
                # The server removed the first marker. Without content, the thinking never ended.
                markers = 1 + inline_markers if content.strip() else 0
                return SplitText(thinks=True, markers=markers, answer=content.lstrip())
        if marker and inline_markers:
            _, _, answer = content.partition(marker)
            return SplitText(thinks=True, markers=inline_markers, answer=answer.lstrip())
        if marker or self.thinking:  # The thinking never ended.
            return SplitText(thinks=True, markers=0, answer="")
        return SplitText(thinks=False, markers=0, answer=content)

    def trace(
        self, completion: Completion, task: str, seed: int, item: Item, stops: Sequence[str] = ()
    ) -> Trace:
        """Build the trace of a completion, with its answer cut at the first of the `stops`."""
        completion = _with_usable_length(completion)
        thinks, markers, answer = self.split(completion)

        # Tokens that were counted but not listed get an empty text.
        listed = completion.pieces or self._placeholder_pieces(completion)
        pieces = listed + [""] * (completion.length - len(listed))
        text = "".join(pieces)
        text_ends = np.cumsum([len(piece) for piece in pieces], dtype=np.int32)
        answer_start = text.rfind(answer)  # -1 if the tokens do not spell the answer exactly.
        is_aligned = bool(completion.pieces) and answer_start >= 0

        count = len(pieces)  # How many tokens the trace keeps. A stop string can lower it.
        finish = completion.finish
        stop = None if completion.is_void else _first_stop(answer, stops)
        if stop:
            # The server went on past the stop string, and those tokens are no part of the answer.
            answer = answer[: stop.start]
            finish = "stop"
            if is_aligned:
                # Keep the tokens up to the one that completes the stop string.
                count = int(np.searchsorted(text_ends, answer_start + stop.end)) + 1

        if markers:
            # The read-out is the marker's last token, and white space after it belongs to the
            # answer. So find the token that holds the last visible character before the answer.
            thinking_end = len(text[: max(0, answer_start)].rstrip())
            readout = int(np.searchsorted(text_ends, thinking_end))
        else:
            readout = count - 2  # The last token before the stop token.

        # Why each missing signal is missing. `distribution` stands for those that need the
        # probabilities of the whole vocabulary, such as the entropy.
        lacks: dict[Need, str] = {"distribution": NO_WEIGHTS, "coordinates": NO_WEIGHTS}
        lacks.update(completion.lacks.items())
        if completion.is_void:
            lacks = dict.fromkeys(get_args(Signal), completion.problem or "it was refused")
        elif markers and not is_aligned:
            lacks["answer_start"] = "the server's tokens do not show where the answer starts"

        token_ids = completion.token_ids or [-1] * count  # -1 stands for an unknown id.
        top_entropy = completion.top_entropy
        topk_ids, topk_logprobs = completion.top_candidates(count)
        return Trace(
            task=task,
            seed=seed,
            item=item,
            prompt_ids=np.zeros(0, np.int32),
            token_ids=np.array(token_ids, np.int32)[:count],
            finish=finish,
            thinking=thinks,
            markers=markers,
            readout=max(0, min(readout, count - 1)),
            text=text[: text_ends[count - 1]] if count else "",
            text_ends=text_ends[:count],
            answer=answer if self.keeps_whitespace else answer.strip(),
            logprob=_signal(completion.logprob, count),
            entropy=_signal(None, count),
            mean_logprob=_signal(None, count),
            top_logprob=_signal(completion.top_logprob, count),
            coordinates=np.full((count, len(DOUBT_KINDS)), np.nan, np.float32),
            state=np.zeros(0, np.float32),
            vocab_size=0,
            lacks=lacks,
            top_entropy=np.array(top_entropy[:count], np.float32) if top_entropy else None,
            topk_ids=topk_ids,
            topk_logprobs=topk_logprobs,
            # How many tokens the server counted, and gave no log-probability for.
            unlisted=max(0, count - len(completion.logprob or pieces)),
            problem=completion.problem,
            origin=completion.origin,
        )

    def _placeholder_pieces(self, completion: Completion) -> list[str]:
        """Return token texts for a completion that lists none. The last one holds all the text."""
        if not completion.length:
            return []
        parts = [completion.reasoning, self.text_with_markers(completion)]
        text = "\n".join(part for part in parts if part)
        return [""] * (completion.length - 1) + [text]


def _with_usable_length(completion: Completion) -> Completion:
    """Mark a text of unknown length as a problem, and give a void completion at least one token."""
    has_text = bool(completion.content or completion.reasoning)
    if has_text and not completion.length and not completion.is_void:
        completion = replace(completion, problem=WHY_LENGTH_UNKNOWN)
    if completion.is_void:
        completion = replace(completion, length=max(1, completion.length), pieces=None)
    return completion


class _Span(NamedTuple):
    """A range of characters in a text."""

    start: int
    end: int


def _first_stop(text: str, stops: Sequence[str]) -> _Span | None:
    """Return where the stop string that is completed first lies in the text, or None."""
    matches = [(text.index(stop) + len(stop), stop) for stop in stops if stop in text]
    if not matches:
        return None
    end, stop = min(matches)
    return _Span(start=end - len(stop), end=end)


def _signal(values: list[float] | None, count: int) -> Floats32:
    """Return the values as an array of length `count`, cut or padded with NaN."""
    signal = np.full(count, np.nan, np.float32)
    known = (values or [])[:count]
    signal[: len(known)] = known
    return signal
