"""Turn a completion into a trace without the model's weights.

A reasoning model writes an *opener* such as <think>, then its thinking, a marker such as </think>,
and its answer. A server sends this in one of four forms:

- The thinking is in the separate field `reasoning`, and `content` has the answer.
- `content` has both, with the marker between them.
- `content` has both, but the server has removed the opener and the marker.
- The thinking is hidden: the server only counts its tokens. `reasoning` is then "".

The *listed* tokens are those that the server sent with a log-probability. Their texts are
`Completion.pieces`. The server may count more tokens than it lists, such as a stop token.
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
from lm_eval_uspace.store.trace import (
    DOUBT_KINDS,
    UNKNOWN_TOKEN_ID,
    Finish,
    Floats32,
    Ints32,
    Need,
    Signal,
    Trace,
)

_WHY_NEEDS_WEIGHTS = "that takes a replay on the model's weights"
"""Ends a message about a score that is missing because no server gives its signals."""
_WHY_LENGTH_UNKNOWN = (
    "neither its usage nor its log-probabilities count all its tokens, so its length is unknown. "
    "Name the weights, whose tokenizer can count them"
)
"""Ends a message about a completion that cannot be used."""
_BARE_HARMONY_OPENER = re.compile(
    r"""
    \s*analysis
    (?=
        [A-Z]               # "analysisThe user asks", but not "analysis shows"
        | .*assistantfinal  # "analysis2+2 is 4.assistantfinal4"
    )
    """,
    re.DOTALL | re.VERBOSE,
)
"""Matches the opener of gpt-oss's chat format, Harmony, after its special tokens were removed.

The word "analysis" is then all that is left of the opener, and "assistantfinal" of the marker.
"""


class SplitText(NamedTuple):
    """The result of `CompletionReader.split`."""

    thinks: bool
    """Whether the completion has thinking."""
    n_markers: int
    """Normally 1, but 0 if there is no thinking or if the thinking never ended."""
    answer: str
    """The text without the thinking. It is "" if the thinking never ended."""


class _Tokens(NamedTuple):
    """The texts of a completion's tokens, joined into one string."""

    text: str
    ends: Ints32
    """For each token, the offset in `text` at which the token ends."""
    are_listed: bool
    """Whether the server gave the tokens' texts. If not, the last token has the whole text."""

    def can_locate(self, answer: str) -> bool:
        """Return whether we can tell at which token the answer starts."""
        return self.are_listed and answer in self.text

    def offset_of(self, answer: str) -> int:
        """Return where in `text` the answer starts. The answer must occur in `text`."""
        return self.text.rindex(answer)  # The thinking may contain the same words earlier.

    def index_completing(self, n_characters: int) -> int:
        """Return the index of the token that completes the first `n_characters` of `text`."""
        return int(np.searchsorted(self.ends, n_characters))


class _Kept(NamedTuple):
    """What remains of a completion after the stop strings are applied."""

    answer: str
    n_tokens: int
    finish: Finish
    """Why generation ended, such as "stop" or "length"."""


@dataclass(frozen=True)
class CompletionReader:
    """Splits a completion into its thinking and its answer, and makes a trace of it."""

    thinking: bool | None = None
    """Whether the model thinks, according to the user. None means that the user did not say."""
    marker: str | None = None
    """The marker that the user gave, or None to detect it in each completion.

    A marker implies that the model thinks, unless `thinking` is False.
    """
    keeps_whitespace: bool = False
    """Whether a trace's answer keeps its outer white space, as built-in tasks' filters expect.

    White space between the thinking and the answer is always dropped.
    """

    @classmethod
    def from_options(cls, thinking: bool | None, think_end_token: object) -> "CompletionReader":
        """Build a reader from the options of the same names in `--model_args`.

        `think_end_token` is the marker's text, its token id, or None. An id is ignored, because
        there is no tokenizer here to decode it.
        """
        return cls(thinking, think_end_token if isinstance(think_end_token, str) else None)

    def text_with_markers(self, completion: Completion) -> str:
        """Return the content, with the opener and the marker put back if the server removed them.

        The content is returned unchanged if the user said that the model does not think, or if the
        thinking came in the field `reasoning`.
        """
        content = completion.content
        if self.thinking is False or completion.reasoning:
            return content
        if self._shows_thinking(content):
            return content

        # A server that removes the marker from the content may still list the marker's tokens.
        pieces = completion.pieces or []
        listed_text = "".join(piece for piece in pieces if self._belongs_in_text(piece, content))
        if self._shows_thinking(listed_text):
            return listed_text

        bare_opener = _BARE_HARMONY_OPENER.match(content)
        if bare_opener:
            full_opener = OPENER_BY_MARKER[HARMONY_MARKER]
            after_opener = content[bare_opener.end() :]
            return full_opener + after_opener.replace("assistantfinal", HARMONY_MARKER)
        return content

    def _belongs_in_text(self, piece: str, content: str) -> bool:
        """Return whether a token is ordinary text, is in the content, or delimits the thinking.

        The result is False for other special tokens, such as the stop token <|im_end|>.
        """
        if not SPECIAL_TOKEN.fullmatch(piece):
            return True
        # These are substring tests, because a marker or an opener can take several tokens.
        is_part_of_known_delimiter = piece in JOINED_MARKERS_AND_OPENERS
        is_part_of_users_marker = piece in (self.marker or "")
        return is_part_of_known_delimiter or is_part_of_users_marker or piece in content

    def _shows_thinking(self, text: str) -> bool:
        """Return whether the text has the user's marker, or thinking in any known format."""
        if self.marker and self.marker in text:
            return True
        return find_thinking_marker(text) is not None

    def split(self, completion: Completion) -> SplitText:
        """Detect the completion's thinking, count its markers, and extract its answer."""
        text = self.text_with_markers(completion)
        marker = self._expected_marker(text)
        n_markers_in_text = text.count(marker) if marker else 0

        if _is_thinking_separate(completion.reasoning, text, n_markers_in_text):
            if not text.strip():  # No answer follows the thinking, so we take it as unfinished.
                return SplitText(thinks=True, n_markers=0, answer="")
            # Add 1 for the marker at which the server separated the thinking from the answer.
            return SplitText(thinks=True, n_markers=1 + n_markers_in_text, answer=text.lstrip())
        if marker and marker in text:
            _, _, answer = text.partition(marker)
            return SplitText(thinks=True, n_markers=n_markers_in_text, answer=answer.lstrip())
        if marker or self.thinking:  # A marker was expected but never came.
            return SplitText(thinks=True, n_markers=0, answer="")
        return SplitText(thinks=False, n_markers=0, answer=text)

    def _expected_marker(self, text: str) -> str | None:
        """Return the marker that should end the thinking in this text, or None if we know of none.

        The marker need not occur in the text: "<think>Let me" gives "</think>".
        """
        if self.thinking is False:
            return None
        return self.marker or find_thinking_marker(text)

    def trace(
        self, completion: Completion, task: str, seed: int, item: Item, stops: Sequence[str] = ()
    ) -> Trace:
        """Build the trace of a completion. `stops` are the stop strings that end the answer."""
        completion = _prepare_if_void(_void_if_length_unknown(completion))
        split = self.split(completion)
        tokens = self._tokens(completion)
        answer, n_tokens, finish = _apply_stop_strings(completion, tokens, split.answer, stops)

        token_ids = completion.token_ids or [UNKNOWN_TOKEN_ID] * n_tokens
        top_entropy = completion.top_entropy
        topk_ids, topk_logprobs = completion.top_candidates(n_tokens)
        return Trace(
            task=task,
            seed=seed,
            item=item,
            origin=completion.origin,
            problem=completion.problem,
            finish=finish,
            thinking=split.thinks,
            markers=split.n_markers,
            answer=answer if self.keeps_whitespace else answer.strip(),
            token_ids=np.array(token_ids, np.int32)[:n_tokens],
            text=tokens.text[: tokens.ends[n_tokens - 1]] if n_tokens else "",
            text_ends=tokens.ends[:n_tokens],
            readout=_readout_index(tokens, split, n_tokens),
            unlisted=_count_unlisted_tokens(completion, n_tokens),
            lacks=_why_signals_are_missing(completion, tokens, split),
            # The signals that a server can give.
            logprob=_cut_or_pad(completion.logprob, n_tokens),
            top_logprob=_cut_or_pad(completion.top_logprob, n_tokens),
            top_entropy=np.array(top_entropy[:n_tokens], np.float32) if top_entropy else None,
            topk_ids=topk_ids,
            topk_logprobs=topk_logprobs,
            # Blank values for the fields that only a replay on the model's weights fills.
            entropy=np.full(n_tokens, np.nan, np.float32),
            mean_logprob=np.full(n_tokens, np.nan, np.float32),
            coordinates=np.full((n_tokens, len(DOUBT_KINDS)), np.nan, np.float32),
            prompt_ids=np.zeros(0, np.int32),
            state=np.zeros(0, np.float32),
            vocab_size=0,
        )

    def _tokens(self, completion: Completion) -> _Tokens:
        """Return a text for each token that the server counted."""
        pieces = completion.pieces or self._placeholder_pieces(completion)
        unlisted_pieces = [""] * (completion.length - len(pieces))
        ends = np.cumsum([len(piece) for piece in pieces + unlisted_pieces], dtype=np.int32)
        return _Tokens(text="".join(pieces), ends=ends, are_listed=bool(completion.pieces))

    def _placeholder_pieces(self, completion: Completion) -> list[str]:
        """Make up token texts for a completion that has none, as in ["", "", "It is Paris"].

        The last token gets the whole text, so that the trace has both its text and its length.
        """
        if not completion.length:
            return []
        parts = [completion.reasoning, self.text_with_markers(completion)]
        text = "\n".join(part for part in parts if part)
        return [""] * (completion.length - 1) + [text]


def _is_thinking_separate(reasoning: str | None, text: str, n_markers_in_text: int) -> bool:
    """Return whether the model has thinking that the server kept out of `text`.

    `reasoning` is the completion's field of that name.
    """
    if reasoning is None:  # The server reported no separate thinking.
        return False
    if reasoning.strip():  # The server sent the thinking in this field.
        return True
    # A blank field means that the server reported thinking without its text, as by a token count.
    # The thinking is then hidden, unless it is in `text`.
    is_in_text = n_markers_in_text > 0 or find_thinking_marker(text) is not None
    return not is_in_text


def _void_if_length_unknown(completion: Completion) -> Completion:
    """Return the completion, made void if it has text but no token count."""
    if completion.length or completion.is_blank or completion.is_void:
        return completion
    return replace(completion, problem=_WHY_LENGTH_UNKNOWN)  # Any `problem` makes it void.


def _prepare_if_void(completion: Completion) -> Completion:
    """Drop a void completion's token texts, and leave it at least one token to hold its text."""
    if not completion.is_void:
        return completion
    return replace(completion, length=max(1, completion.length), pieces=None)


def _apply_stop_strings(
    completion: Completion, tokens: _Tokens, answer: str, stop_strings: Sequence[str]
) -> _Kept:
    """Cut the answer before its first stop string, and the tokens after that string.

    All tokens are kept if the answer cannot be located among them.
    """
    n_tokens = len(tokens.ends)
    end_by_stop_string = {
        string: answer.index(string) + len(string) for string in stop_strings if string in answer
    }
    if completion.is_void or not end_by_stop_string:
        return _Kept(answer, n_tokens, completion.finish)

    # Generation would have stopped as soon as any stop string was complete.
    end_in_answer = min(end_by_stop_string.values())
    ending_first = [string for string, end in end_by_stop_string.items() if end == end_in_answer]
    stop_string = min(ending_first)  # A tie is broken alphabetically.
    if tokens.can_locate(answer):
        end_in_text = tokens.offset_of(answer) + end_in_answer
        n_tokens = tokens.index_completing(end_in_text) + 1
    return _Kept(answer[: end_in_answer - len(stop_string)], n_tokens, finish="stop")


def _readout_index(tokens: _Tokens, split: SplitText, n_tokens: int) -> int:
    """Return the index of the read-out's token, among the first `n_tokens` tokens."""
    if not split.n_markers:
        index = n_tokens - 2  # The last token is treated as the stop token.
    elif split.answer in tokens.text:
        # Only white space lies between the marker's last token and the answer.
        before_answer = tokens.text[: tokens.offset_of(split.answer)]
        marker_end = len(before_answer.rstrip())
        # If the server listed no tokens, their texts are placeholders, and so is this index.
        index = tokens.index_completing(marker_end)
    else:
        index = 0  # The marker's position is unknown.
    return max(0, min(index, n_tokens - 1))


def _count_unlisted_tokens(completion: Completion, n_tokens: int) -> int:
    """Return how many of a trace's `n_tokens` tokens come after the last log-probability.

    The result is 0 without any log-probabilities. The whole signal then counts as missing.
    """
    if not completion.logprob:
        return 0
    return max(0, n_tokens - len(completion.logprob))


def _why_signals_are_missing(
    completion: Completion, tokens: _Tokens, split: SplitText
) -> dict[Need, str]:
    """Return `Trace.lacks`: each thing that a score may need but the trace lacks, and why."""
    if completion.is_void:  # Either it has a problem, or the request was refused.
        all_signals = get_args(Signal)
        return dict.fromkeys(all_signals, completion.problem or "it was refused")

    # "distribution" stands for the signals that need the whole vocabulary, such as the entropy.
    lacks: dict[Need, str] = {"distribution": _WHY_NEEDS_WEIGHTS, "coordinates": _WHY_NEEDS_WEIGHTS}
    for signal, reason in completion.lacks.items():
        lacks[signal] = reason
    if split.n_markers and not tokens.can_locate(split.answer):
        lacks["answer_start"] = "the server's tokens do not show where the answer starts"
    return lacks


def _cut_or_pad(values: list[float] | None, length: int) -> Floats32:
    """Return the values as an array of this length, padded with NaN if they are too few."""
    array = np.full(length, np.nan, np.float32)
    known = (values or [])[:length]
    array[: len(known)] = known
    return array
