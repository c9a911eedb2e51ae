"""Turn a completion into a trace without the model's weights.

Servers send the thinking in one of three forms: in a separate field (`reasoning`), inside the
content with its marker, or inside the content with the marker stripped. `CompletionReader` finds
the thinking and the answer in each case, applies the stop strings, and fills the trace with the
signals that the server gave. All other signals are NaN.

The *listed* tokens are those that the server sent with a log-probability, and `pieces` are their
texts. The server's token count, `length`, can be higher, for example if it includes a stop token
that is not listed. A completion is *void* if the request was refused or if its `problem` is set.
An *opener* is the text that starts the thinking, such as <think>.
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
    find_thinking_marker,
)
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.store.trace import DOUBT_KINDS, UNKNOWN_TOKEN_ID, Floats32, Need, Signal, Trace

# These two reasons become part of messages about a missing score or an unusable completion.
_WHY_NEEDS_WEIGHTS = "that takes a replay on the model's weights"
WHY_LENGTH_UNKNOWN = (
    "neither its usage nor its log-probabilities count all its tokens, so its length is unknown. "
    "Name the weights, whose tokenizer can count them"
)
# gpt-oss uses a chat format called Harmony. With its special tokens stripped, the text reads like
# "analysisThe user asks...assistantfinalParis". This matches the leading "analysis" if a capital
# letter follows directly, or if "assistantfinal" comes later. It does not match "analysis shows".
_STRIPPED_HARMONY_START = re.compile(r"\s*analysis(?=[A-Z]|.*assistantfinal)", re.DOTALL)


class SplitText(NamedTuple):
    """The result of `CompletionReader.split`."""

    thinks: bool
    """Whether the completion has thinking."""
    markers: int
    """The number of markers: normally 1, but 0 if there is no thinking or it never ended."""
    answer: str
    """The text after the first marker, or the whole text if there is no thinking."""


@dataclass(frozen=True)
class CompletionReader:
    """Splits a completion into its thinking and its answer, and makes a trace of it.

    `thinking` says whether the model thinks, and `marker` is the text that ends the thinking. Both
    come from the user. Giving a `marker` implies that the model thinks, unless `thinking` is False.
    What the user leaves open is detected in each completion.
    """

    thinking: bool | None = None
    marker: str | None = None
    keeps_whitespace: bool = False
    """Whether to leave the answer unstripped, which the filters of built-in tasks expect."""

    @classmethod
    def from_options(cls, thinking: bool | None, think_end_token: object) -> "CompletionReader":
        """Build a reader from the options of the same names in `--model_args`.

        `think_end_token` is the marker's text, its token id, or None. An id is ignored, because
        there is no tokenizer here to decode it.
        """
        return cls(thinking, think_end_token if isinstance(think_end_token, str) else None)

    def text_with_markers(self, completion: Completion) -> str:
        """Return the content, with the thinking's markers put back if the server stripped them."""
        content = completion.content
        # Nothing needs restoring if there is no thinking, or if it is already set apart.
        if self.thinking is False or completion.reasoning or self._shows_thinking(content):
            return content

        # The listed tokens may still have the markers, so rebuild the text from them.
        from_tokens = "".join(
            piece
            for piece in completion.pieces or []
            if not self._is_unrelated_special_token(piece, content)
        )
        if self._shows_thinking(from_tokens):
            return from_tokens

        harmony_start = _STRIPPED_HARMONY_START.match(content)
        if harmony_start:
            # Restore the full opener and marker, of which only the plain words are left.
            opener = OPENER_BY_MARKER[HARMONY_MARKER]
            rest = content[harmony_start.end() :]
            return opener + rest.replace("assistantfinal", HARMONY_MARKER)
        return content

    def _is_unrelated_special_token(self, piece: str, content: str) -> bool:
        """Return whether a special token, such as <|im_end|>, must stay out of the rebuilt text."""
        if not SPECIAL_TOKEN.fullmatch(piece):
            return False
        # A special token stays if the server left it in the content, or if it is part of a marker
        # or an opener, which may take several tokens. `JOINED_MARKERS_AND_OPENERS` is one string of
        # all the known ones.
        texts_to_keep = content + JOINED_MARKERS_AND_OPENERS + (self.marker or "")
        return piece not in texts_to_keep

    def _shows_thinking(self, text: str) -> bool:
        """Return whether the text has the user's marker, or thinking in any known format."""
        if self.marker and self.marker in text:
            return True
        return bool(find_thinking_marker(text))

    def split(self, completion: Completion) -> SplitText:
        """Detect the completion's thinking, count its markers, and extract its answer."""
        content = self.text_with_markers(completion)
        marker = None
        if self.thinking is not False:
            # An opener is enough to detect the marker: <think> in the content gives </think>.
            marker = self.marker or find_thinking_marker(content)
        expects_thinking = bool(marker or self.thinking)
        inline_markers = content.count(marker) if marker else 0

        if _thought_outside_content(completion.reasoning, content, inline_markers):
            thinking_has_ended = bool(content.strip())
            # Add 1 for the marker that the server removed between the thinking and the content.
            markers = (1 + inline_markers) if thinking_has_ended else 0
            return SplitText(thinks=True, markers=markers, answer=content.lstrip())
        if marker and inline_markers:
            _, _, answer = content.partition(marker)
            return SplitText(thinks=True, markers=inline_markers, answer=answer.lstrip())
        if expects_thinking:  # The content has no marker, so the thinking never ended.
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
        # For each token, the character offset in `text` at which it ends.
        text_ends = np.cumsum([len(piece) for piece in pieces], dtype=np.int32)
        # Search from the end, since the thinking may contain the answer's text too. The result is
        # `len(text)` for an empty answer, and -1 if the tokens do not spell the answer exactly.
        answer_offset = text.rfind(answer)
        has_real_tokens = bool(completion.pieces)  # Otherwise `listed` holds placeholders.
        tokens_spell_answer = has_real_tokens and answer_offset >= 0

        count = len(pieces)  # How many tokens the trace keeps. A stop string can lower it.
        finish = completion.finish
        stop = None if completion.is_void else _first_stop(answer, stops)
        if stop:
            # The server went on past the stop string, and the extra text is not part of the answer.
            answer = answer[: stop.start]
            finish = "stop"
            if tokens_spell_answer:
                # Keep the tokens up to the one that completes the stop string.
                count = _last_token_before(answer_offset + stop.end, text_ends) + 1

        # `readout` is the index of the read-out token.
        if markers:
            # The read-out token is the marker's last token. Only white space lies between the
            # marker and the answer. If the answer was not found in `text`, `readout` becomes 0, and
            # `lacks` records below that the position is unknown.
            thinking_end = len(text[: max(0, answer_offset)].rstrip())
            readout = _last_token_before(thinking_end, text_ends)
        else:
            readout = count - 2  # The last token is normally the stop token, which is skipped.
        readout = max(0, min(readout, count - 1))  # The trace may have fewer than two tokens.

        lacks = _why_signals_are_missing(completion)
        if markers and not tokens_spell_answer and not completion.is_void:
            lacks["answer_start"] = "the server's tokens do not show where the answer starts"

        token_ids = completion.token_ids or [UNKNOWN_TOKEN_ID] * count
        # Scores skip the unlisted tokens at the trace's end. If the server listed no token at all,
        # none is skipped, and `lacks` says that the log-probabilities are missing.
        n_listed = len(completion.logprob or [])
        n_unlisted = max(0, count - n_listed) if n_listed else 0
        top_entropy = completion.top_entropy
        topk_ids, topk_logprobs = completion.top_candidates(count)
        # The prompt's ids, the hidden state and the vocabulary's size are left empty or 0. A replay
        # on the model's weights would supply them.
        return Trace(
            task=task,
            seed=seed,
            item=item,
            prompt_ids=np.zeros(0, np.int32),
            token_ids=np.array(token_ids, np.int32)[:count],
            finish=finish,
            thinking=thinks,
            markers=markers,
            readout=readout,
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
            unlisted=n_unlisted,
            problem=completion.problem,
            origin=completion.origin,
        )

    def _placeholder_pieces(self, completion: Completion) -> list[str]:
        """Make up token texts for a completion without listed tokens, as in ["", "", "Paris"].

        The last token gets the whole text, so that the trace has both its text and its length.
        """
        if not completion.length:
            return []
        parts = [completion.reasoning, self.text_with_markers(completion)]
        text = "\n".join(part for part in parts if part)
        return [""] * (completion.length - 1) + [text]


def _thought_outside_content(reasoning: str | None, content: str, inline_markers: int) -> bool:
    """Return whether the server took thinking out of the content, to send it apart or hide it.

    `reasoning` is the separate thinking. It is None if the server reported none, and blank if the
    server reported that the model thought but sent no text.
    """
    if reasoning is None:
        return False
    is_sent_apart = bool(reasoning.strip())
    if is_sent_apart:
        return True
    # `reasoning` is blank, so the server either left the thinking in the content or hid it.
    is_in_content = inline_markers or find_thinking_marker(content)
    return not is_in_content


def _with_usable_length(completion: Completion) -> Completion:
    """Return the completion with a length from which a trace can be built.

    A `length` of 0 despite some text means that the length is unknown. Setting `problem` then makes
    the completion void. A void completion loses its listed tokens, and gets a length of at least 1
    so that a placeholder token can hold its text.
    """
    has_text = bool(completion.content or completion.reasoning)
    if has_text and not completion.length and not completion.is_void:
        completion = replace(completion, problem=WHY_LENGTH_UNKNOWN)
    if completion.is_void:
        completion = replace(completion, length=max(1, completion.length), pieces=None)
    return completion


def _why_signals_are_missing(completion: Completion) -> dict[Need, str]:
    """Return `Trace.lacks`: the name of each missing signal, with the reason."""
    if completion.is_void:
        all_signals = get_args(Signal)
        return dict.fromkeys(all_signals, completion.problem or "it was refused")
    # "distribution" stands for `entropy` and `mean_logprob`, which need the probabilities of the
    # whole vocabulary.
    lacks: dict[Need, str] = {"distribution": _WHY_NEEDS_WEIGHTS, "coordinates": _WHY_NEEDS_WEIGHTS}
    lacks.update(completion.lacks.items())
    return lacks


def _last_token_before(offset: int, text_ends: np.ndarray) -> int:
    """Return the index of the token that contains the last character of `text[:offset]`."""
    return int(np.searchsorted(text_ends, offset))


class _Span(NamedTuple):
    """A range of characters in a text."""

    start: int
    end: int


def _first_stop(text: str, stops: Sequence[str]) -> _Span | None:
    """Return the span of the stop string that ends earliest in the text, or None if none occurs.

    Generation would have stopped there, as soon as any stop string was complete.
    """
    ends_and_stops = [(text.index(stop) + len(stop), stop) for stop in stops if stop in text]
    if not ends_and_stops:
        return None
    end, stop = min(ends_and_stops)
    return _Span(start=end - len(stop), end=end)


def _signal(values: list[float] | None, count: int) -> Floats32:
    """Return the values as an array of length `count`, cut or padded with NaN."""
    signal = np.full(count, np.nan, np.float32)
    known = (values or [])[:count]
    signal[: len(known)] = known
    return signal
