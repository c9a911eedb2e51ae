"""The `Trace` class, which holds one generation with the signals that its scores are made from.

Every source produces traces, and every single-pass score reads them without needing a model.
The functions at the end compute A-cone from a token's coordinates, and divide the token's doubt
among the four categories.

In array shapes, T is the number of generated tokens and d is the model's hidden size.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.store.settings import RunSettings

Floats32 = NDArray[np.float32]
Ints32 = NDArray[np.int32]
Finish = Literal["stop", "length", "non_finite", "refused"]
"""Why generation ended.

- "stop": the model wrote a stop token or a stop string.
- "length": the budget was reached.
- "non_finite": the logits were NaN or infinite.
- "refused": a server refused the request.
"""
Signal = Literal[
    "first_logprob",
    "logprob",
    "top_logprob",
    "top_entropy",
    "distribution",
    "coordinates",
    "answer_start",
]
"""The stored parts of a trace that a score may need. Not every source provides all of them.

Each is the name of a field of `Trace`, except for these:

- "first_logprob": `logprob[0]`, which a source may give even if it omits the later values.
- "distribution": `entropy` and `mean_logprob`, which need every token's probability.
- "answer_start": the position of the first token after the thinking.
"""
RichSignal = Literal["topk", "states"]
"""The large signals that a user's score can ask for.

A replay computes them when they are needed. Without local weights, "topk" can come from a server.
"""
RICH_FIELDS: dict[RichSignal, tuple[str, ...]] = {
    "topk": ("topk_ids", "topk_logprobs"),
    "states": ("states",),
}
"""The fields of `Trace` that hold each rich signal."""
Need = Signal | RichSignal
"""Any signal, stored or rich, that a score can list among its needs."""
UNKNOWN_TOKEN_ID = -1
"""The placeholder for a token whose id the source did not give."""
DOUBT_KINDS = ("ambiguity", "incompleteness", "conflicting_evidence", "general_uncertainty")
"""The four categories of doubt (not an item's kind), in the order of the basis's directions."""
STATUSES = ("scored", "truncated", "no_marker", "multi_marker", "no_answer", "non_finite")
"""The statuses of an answer that arrived: `scored`, or the reason why it cannot be graded."""
MISSING = "missing"
"""The status of an answer that did not arrive in full, as after a network or server error.

Such an answer is in the class *lacking*, since a later request can still supply it.
"""
MAX_MISSING_SHARE = 0.01
"""The largest share of a cell's answers that may be lacking for the rest to count as unbiased.

The limit is low because long answers go missing more often than short ones, which biases the rest.
"""


@dataclass(frozen=True)
class TokenEnding:
    """What follows a finished answer's text: any stop token, and any further text.

    A score's value depends on whether it includes the stop token. A gate therefore checks that a
    new answer ends in the same way as the answers from which its threshold was chosen.
    """

    has_stop_token: bool
    """Whether the source gave a log-probability for a stop token."""
    tail: str
    """The generated text that follows the answer, such as a stop string."""

    def scores_stop_token(self, stop_strings: Iterable[str]) -> bool | None:
        """Return whether the source includes stop tokens in scores, or None if we cannot tell.

        We cannot tell if a stop string ended the answer, since the model then wrote no stop token.
        """
        ended_at_stop_string = any(stop_string in self.tail for stop_string in stop_strings)
        return None if ended_at_stop_string else self.has_stop_token


@dataclass(frozen=True)
class AnswerOrigin:
    """The model and settings that produced an answer, as far as they are known.

    A gate checks a new answer's origin against the run from which its threshold was chosen.
    """

    model: str
    settings: RunSettings | None = None
    """The run's settings. None if unknown, as for a completion that the user requested directly."""
    served_model: str = ""
    """The model name in the server's completions, or "" if there is none."""
    has_history: bool = False
    """Whether earlier turns of a conversation came before the question."""
    requests: Mapping[str, list] = field(default_factory=dict)
    """For imported answers, the distinct values that each setting had in their requests.

    An example is {"generation.temperature": [0, 0.7]}.
    """
    thinks: bool | None = None
    """The value of `Trace.thinking` for this answer, or None if unknown.

    It can differ within a run, since a server can turn thinking on while our settings are the same.
    """
    ending: TokenEnding | None = None
    """How this answer ends, or None if unknown.

    It can differ within a run, since some servers omit the stop token only when they stream.
    """


@dataclass(frozen=True, eq=False)
class Trace:
    """One generation of T tokens, which include the stop token if the source reported one.

    Below, p_t is the model's full distribution over token t, before temperature, top-k or top-p.
    U is the basis [d, 4], and h is a hidden state [d].
    """

    task: str
    seed: int
    item: Item
    prompt_ids: Ints32
    """The prompt's tokens. Empty unless local weights generated or replayed the trace."""
    token_ids: Ints32
    """[T] The generated tokens. An id is -1 where the source did not give it."""
    finish: Finish
    thinking: bool
    """Whether the generation begins with thinking, so that a marker must precede the answer."""
    markers: int
    """The number of markers in the generation."""
    readout: int
    """The position of the read-out, as an index into `token_ids`.

    This is the last token of the first marker. Without a marker, it is normally the second-to-last
    token, since the last is normally the stop token.
    """
    text: str
    """Everything generated, special tokens included."""
    text_ends: Ints32
    """[T] Where each token ends in `text`."""
    answer: str
    """The text after any thinking, without special tokens, and normally stripped.

    It is empty if the model followed a forced marker with more thinking or a new chat turn.
    """
    logprob: Floats32
    """[T] log p_t of the token that was generated."""
    entropy: Floats32
    """[T] The entropy of p_t."""
    mean_logprob: Floats32
    """[T] The mean of log p_t over the vocabulary."""
    top_logprob: Floats32
    """[T] The mean of the 20 largest log p_t. The single values are in `topk_logprobs`."""
    coordinates: Floats32
    """[T, 4] Uᵀh, where h is the read-out block's output after the model has read token t.

    If the trace was copied from a run with another basis, only the row at `readout` is known,
    since it follows from `state`. The other rows are then NaN.
    """
    state: Floats32
    """[d] The read-out: h at the position `readout`. Empty without local weights."""
    vocab_size: int
    """The number of tokens that p_t ranges over. 0 if unknown, as for a server."""
    forced: range = range(0)
    """The indices of the tokens that were forced at `think_budget`. Usually empty."""
    lacks: Mapping[Need, str] = field(default_factory=dict)
    """For each signal that the source did not give, the reason why. Use `has` to test for one."""
    top_entropy: Floats32 | None = None
    """[T] The entropy of the 20 largest p_t, renormalised. None unless a server gave the trace."""
    topk_ids: Ints32 | None = field(default=None, repr=False)
    """[T, 20] The likeliest tokens under p_t, best first. -1 where a server gave no id."""
    topk_logprobs: Floats32 | None = field(default=None, repr=False)
    """[T, 20] log p_t of the tokens in `topk_ids`.

    Both fields are normally None until a replay computes them, and are not saved. A run without
    local weights cannot replay, so it saves the values that its server gave.
    """
    states: Floats32 | None = field(default=None, repr=False)
    """[T, d] h at every token, of which `state` is one row. None until a replay computes it."""
    retokenised: bool = False
    """Whether we got the tokens by tokenising the text. They may then differ from the model's."""
    unlisted: int = 0
    """The number of *unlisted* tokens: those that a server counted, but did not return.

    The arrays end in this many placeholders, such as NaN, so that T equals the server's count.
    """
    problem: str | None = None
    """Why a server's completion is incomplete, as when its request broke off. None if complete.

    An incomplete trace is stored, but has the status `MISSING`.
    """
    origin: AnswerOrigin | None = field(default=None, repr=False)
    """What produced the answer. It is not in the trace's file: the run or `ask` fills it in."""

    @cached_property
    def chosen(self) -> NDArray[np.bool_]:
        """A mask [T] of the tokens to use in a score: all but the forced and the unlisted ones.

        The model did not choose the forced tokens, and the unlisted ones have no signals.
        """
        mask = np.ones(len(self.logprob), bool)
        mask[self.forced.start : self.forced.stop] = False
        first_unlisted = len(mask) - self.unlisted
        mask[first_unlisted:] = False
        mask.flags.writeable = False  # Every score reads this one array.
        return mask

    @property
    def answer_span(self) -> slice:
        """The slice of all tokens after the thinking. It is empty if the thinking never ended."""
        n_tokens = len(self.token_ids)
        if not self.thinking:
            return slice(0, n_tokens)
        if self.markers == 0:
            return slice(n_tokens, n_tokens)
        last_marker_token = self.readout
        return slice(last_marker_token + 1, n_tokens)

    @property
    def shares(self) -> dict[str, NDArray[np.float64]]:
        """For each category of doubt, its share [T] at each token. A token's shares sum to 1."""
        return dict(zip(DOUBT_KINDS, doubt_shares(self.coordinates).T, strict=True))

    @property
    def item_id(self) -> str:
        """The id of the item that was answered."""
        return self.item.id

    @property
    def is_void(self) -> bool:
        """Whether a server refused the request, or returned an incomplete completion."""
        return self.finish == "refused" or bool(self.problem)

    @property
    def failure_status(self) -> str | None:
        """The status that says why there is no answer to grade, or None if there is one."""
        if self.problem:
            return MISSING
        if self.finish == "refused":  # Unlike a missing answer, a refusal counts as failed.
            return "no_answer"
        if self.finish == "length":
            return "truncated"
        if self.finish != "stop":  # The only other value is "non_finite".
            return "non_finite"
        if self.thinking and self.markers != 1:
            return "multi_marker" if self.markers else "no_marker"
        if self._stopped_at_once:
            return "no_answer"
        was_thinking_cut_short = len(self.forced) > 0
        if was_thinking_cut_short and not self.answer:
            return "no_answer"
        return None  # Any other answer goes to the grading rule, even if it is empty.

    @property
    def _stopped_at_once(self) -> bool:
        """Whether the model generated nothing, or nothing but a stop token."""
        n_tokens = len(self.token_ids)
        if n_tokens != 1:
            return n_tokens == 0
        # A lone token is the stop token, unless the source omits stop tokens and there is text.
        is_one_token_answer = self._may_omit_stop_token and bool(self.answer)
        return not is_one_token_answer

    @property
    def _may_omit_stop_token(self) -> bool:
        """Whether the trace appears to be from a server or file, which may omit the stop token."""
        # A trace does not name its source, so look for what local generation never produces.
        return (
            self.retokenised  # The answer came as text.
            or self.has("top_entropy")  # Only a server gives this signal.
            or not self.has("distribution")  # Local weights always give this one.
        )

    @property
    def was_run_on_local_weights(self) -> bool:
        """Whether local weights generated or replayed the trace. Only they record `prompt_ids`."""
        return len(self.prompt_ids) > 0

    def has(self, signal: Need) -> bool:
        """Return whether the trace holds this signal."""
        if signal == "topk":
            return self.topk_logprobs is not None
        if signal == "states":
            return self.states is not None
        if signal == "top_entropy":
            return self.top_entropy is not None
        return signal not in self.lacks

    def pieces(self, first: int = 0) -> list[str]:
        """Split `text` into one piece for each token, and return those from token `first` on.

        A character that spans several tokens is in the piece of the last of them.
        """
        bounds = [0, *self.text_ends.tolist()]  # Token t spans bounds[t] to bounds[t + 1].
        return [self.text[start:end] for start, end in pairwise(bounds[first:])]


def _doubt_by_category(coordinates: ArrayLike) -> NDArray[np.float64]:
    """Compute the amount of doubt [..., 4] in each category from the coordinates [..., 4].

    The paper defines it as softplus(2z), where z is the coordinates scaled to unit length. It is
    always positive, and is small for a negative coordinate. A zero vector gives NaN.
    """
    values = np.asarray(coordinates, dtype=np.float64)
    with np.errstate(invalid="ignore"):
        sums_of_squares = np.einsum("...k,...k->...", values, values)
        norms = np.sqrt(sums_of_squares)[..., None]  # [..., 1]
        return np.log1p(np.exp(2 * values / norms))  # Softplus is log(1 + exp(x)).


def cone_norm(coordinates: ArrayLike) -> NDArray[np.float64]:
    """Compute A-cone from the coordinates [..., 4]: the Euclidean norm of the four doubts.

    It ranges from 2 softplus(-1) = 0.627, if all four coordinates are equal and negative, to
    2 softplus(1) = 2.627, if they are equal and positive.
    """
    return np.linalg.norm(_doubt_by_category(coordinates), axis=-1)


def doubt_shares(coordinates: ArrayLike) -> NDArray[np.float64]:
    """Compute each category's share [..., 4] of the summed doubt, in `DOUBT_KINDS` order."""
    doubts = _doubt_by_category(coordinates)
    return doubts / doubts.sum(axis=-1, keepdims=True)
