"""The `Trace` class, which holds one generation with the signals that its scores are made from.

Every source produces traces, and every single-pass score reads them without needing a model.
The module also has the formulas that turn a trace's coordinates into A-cone and its four shares.
The *coordinates* of a token say how far its hidden state points along each direction of the basis.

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
"""Why generation ended: at a stop, at the budget, on NaN or infinite logits, or by a refusal."""
Signal = Literal[
    "first_logprob",
    "logprob",
    "top_logprob",
    "top_entropy",
    "distribution",
    "coordinates",
    "answer_start",
]
"""The parts of a trace that a score may need. Not every source provides all of them.

Most are named after a field of `Trace`. `first_logprob` is the first value of `logprob`.
`distribution` means `entropy` and `mean_logprob`, which need the whole vocabulary.
`answer_start` means that we know at which token the answer begins.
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
UNKNOWN_TOKEN_ID = -1
"""The placeholder for a token whose id the source did not give."""
DOUBT_KINDS = ("ambiguity", "incompleteness", "conflicting_evidence", "general_uncertainty")
"""The four categories of doubt, in the order of the basis and of a trace's coordinates."""
STATUSES = ("scored", "truncated", "no_marker", "multi_marker", "no_answer", "non_finite")
"""The statuses of an answer that arrived: `scored`, or the reason why it cannot be graded."""
MISSING = "missing"
"""The status of a request that has no complete answer yet, as after a network or server error."""
MAX_MISSING_SHARE = 0.01
"""The largest share of missing answers at which we still treat the rest as a random sample.

The limit is low because long answers go missing more often than short ones, which biases the rest.
"""


@dataclass(frozen=True)
class TokenEnding:
    """How a finished answer's tokens end, as found by `ending_of` in sources/chat/ending.py.

    Scores differ depending on whether they include the stop token. A gate therefore checks that a
    new answer ends in the same way as the answers that the gate was fitted on.
    """

    has_stop_token: bool
    """Whether the stop token has a log-probability, and so enters the scores."""
    tail: str
    """The generated text that follows the answer, such as a stop string."""

    def scores_stop_token(self, stop_strings: Iterable[str]) -> bool | None:
        """Return whether the answer's scores include the stop token.

        The result is None if a stop string ended the answer. The model then never generated a stop
        token, so the answer does not show whether its source would have reported one.
        """
        if any(stop_string in self.tail for stop_string in stop_strings):
            return None
        return self.has_stop_token


@dataclass(frozen=True)
class AnswerOrigin:
    """The model and settings that produced an answer, as far as they are known.

    A gate compares them with those of the answers that it was fitted on.
    """

    model: str
    settings: RunSettings | None = None
    """The run's settings. None if unknown, as for a completion that the user requested directly."""
    served_model: str = ""
    """The model name in the server's completions, or "" if there is none."""
    has_history: bool = False
    """Whether earlier turns of a conversation came before the question."""
    requests: Mapping[str, list] = field(default_factory=dict)
    """The distinct values of each setting in the requests behind imported answers.

    An example is {"generation.temperature": [0, 0.7]}.
    """
    thinks: bool | None = None
    """Whether this particular answer has thinking, or None if unknown.

    It is kept for each answer, since a server can turn thinking on while our settings are the same.
    """
    ending: TokenEnding | None = None
    """How this particular answer ends, or None if unknown.

    It is kept for each answer, since some servers omit the stop token only when they stream.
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
    token_ids: Ints32
    """[T] The generated tokens. An id is -1 where the source did not give it."""
    finish: Finish
    thinking: bool
    """Whether the model thinks, so that its answer begins after a marker."""
    markers: int
    """How often the end-of-thinking marker was generated."""
    readout: int
    """The index of the token at which `state` was read.

    This is the last token of the first marker. Without a marker, it is the last token before the
    stop token.
    """
    text: str
    """Everything generated, special tokens included."""
    text_ends: Ints32
    """[T] Where each token ends in `text`."""
    answer: str
    """The text after the marker, without special tokens, stripped.

    It is empty if the model followed a forced marker with more thinking or a new chat turn.
    """
    logprob: Floats32
    """[T] log p_t of the token that was generated."""
    entropy: Floats32
    """[T] The entropy of p_t."""
    mean_logprob: Floats32
    """[T] The mean of log p_t over the vocabulary."""
    top_logprob: Floats32
    """[T] The mean of the 20 largest log p_t."""
    coordinates: Floats32
    """[T, 4] Uᵀh, with h the read-out block's output where token t is the input.

    If the trace was copied from a run with another basis, only the row at `readout` is known,
    since it follows from `state`. The other rows are then NaN.
    """
    state: Floats32
    """[d] h at `readout`."""
    vocab_size: int
    forced: range = range(0)
    """The indices of the tokens that were forced at `think_budget`. Usually empty."""
    lacks: Mapping[Need, str] = field(default_factory=dict)
    """Maps each signal that the source did not give to the reason. That signal's array is NaN."""
    top_entropy: Floats32 | None = None
    """[T] The entropy of the 20 largest p_t, renormalised. None unless a server gave the trace."""
    topk_ids: Ints32 | None = field(default=None, repr=False)
    """[T, 20] The likeliest tokens under p_t, best first. -1 where a server gave no id."""
    topk_logprobs: Floats32 | None = field(default=None, repr=False)
    """[T, 20] log p_t of the tokens in `topk_ids`.

    `topk_ids` and `topk_logprobs` are saved to disk only if they came from a server and there are
    no local weights to recompute them with. Otherwise they are None until a replay computes them.
    """
    states: Floats32 | None = field(default=None, repr=False)
    """[T, d] h at each token, as in `coordinates`. None until a replay computes it."""
    retokenised: bool = False
    """Whether we got the tokens by tokenising the text. They may then differ from the model's."""
    unlisted: int = 0
    """How many tokens a server included in its token count, but gave no log-probabilities for.

    The arrays end in this many entries of padding, so that T equals the server's count.
    """
    problem: str | None = None
    """Why a server's completion is incomplete, or None. Such a trace is stored, but not graded."""
    origin: AnswerOrigin | None = field(default=None, repr=False)
    """What produced the answer. It is not in the trace's file: the run or `ask` fills it in."""

    @cached_property
    def chosen(self) -> NDArray[np.bool_]:
        """A mask [T] of the tokens that the model chose and that have signals.

        Forced and unlisted tokens are False, since they say nothing of the model's doubt.
        """
        chosen = np.ones(len(self.logprob), bool)
        chosen[self.forced.start : self.forced.stop] = False
        n_listed = len(chosen) - self.unlisted
        chosen[n_listed:] = False  # The padding for unlisted tokens is at the end.
        chosen.flags.writeable = False  # Every score reads this one array.
        return chosen

    @property
    def answer_span(self) -> slice:
        """The slice of all tokens after the thinking. It is empty if the thinking never ended."""
        count = len(self.token_ids)
        if not self.thinking:
            return slice(0, count)
        if not self.markers:
            return slice(count, count)
        return slice(self.readout + 1, count)  # `readout` is the marker's last token.

    @property
    def shares(self) -> dict[str, NDArray[np.float64]]:
        """Each category's share [T] of a token's total doubt. See `doubt_shares`."""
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
        if self.finish == "refused":
            return "no_answer"
        if self.finish == "length":
            return "truncated"
        if self.finish != "stop":  # The only other value is "non_finite".
            return "non_finite"
        if self.thinking and self.markers != 1:
            return "multi_marker" if self.markers else "no_marker"
        if self._has_too_few_tokens:
            return "no_answer"
        if self.forced and not self.answer:  # We cut the thinking short, and no answer followed.
            return "no_answer"
        return None  # Any other answer goes to the grading rule, even if it is empty.

    @property
    def _has_too_few_tokens(self) -> bool:
        """Whether the generation is too short to hold a token of text and a stop token."""
        # Some servers do not count the stop token, so a single token can be a whole answer.
        may_lack_stop_token = self._is_from_server_or_file and bool(self.answer)
        fewest_tokens = 1 if may_lack_stop_token else 2
        return len(self.token_ids) < fewest_tokens

    @property
    def _is_from_server_or_file(self) -> bool:
        """Whether the trace shows any sign of coming from a server or a saved file.

        A trace does not name its source. But one from our engine is never retokenised, never has
        `top_entropy`, and always has the whole distribution.
        """
        return self.retokenised or self.has("top_entropy") or not self.has("distribution")

    @property
    def was_run_on_local_weights(self) -> bool:
        """Whether a model with local weights has run on this trace's tokens.

        Only such a trace has the token ids of its prompt, which a replay needs.
        """
        return len(self.prompt_ids) > 0

    def has(self, signal: Need) -> bool:
        """Return whether the trace holds this signal."""
        # These three signals are None when absent. Any other is listed in `lacks` when absent.
        if signal == "topk":
            return self.topk_logprobs is not None
        if signal == "states":
            return self.states is not None
        if signal == "top_entropy":
            return self.top_entropy is not None
        return signal not in self.lacks

    def pieces(self, first: int = 0) -> list[str]:
        """Return each token's text, starting at token `first`.

        A character that spans several tokens is in the text of the last of them.
        """
        bounds = [0, *self.text_ends.tolist()]  # Token t spans bounds[t] to bounds[t + 1].
        return [self.text[start:end] for start, end in pairwise(bounds[first:])]


def _activations(coordinates: ArrayLike) -> NDArray[np.float64]:
    """Compute softplus(2z), where z is the coordinates [..., 4] scaled to unit length.

    This is the U-Space paper's smooth way to keep only positive coordinates. A zero vector
    gives NaN.
    """
    values = np.asarray(coordinates, dtype=np.float64)
    with np.errstate(invalid="ignore"):
        sums_of_squares = np.einsum("...k,...k->...", values, values)
        norms = np.sqrt(sums_of_squares)[..., None]  # [..., 1]
        return np.log1p(np.exp(2 * values / norms))  # Softplus is log(1 + exp(x)).


def cone_norm(coordinates: ArrayLike) -> NDArray[np.float64]:
    """Compute A-cone, ‖softplus(2z)‖, where z is the coordinates [..., 4] at unit length.

    The minimum is 0.627, when all four coordinates are equal and negative. The maximum is 2.627,
    when they are equal and positive.
    """
    return np.linalg.norm(_activations(coordinates), axis=-1)


def doubt_shares(coordinates: ArrayLike) -> NDArray[np.float64]:
    """Compute each category's share [..., 4] of softplus(2z), in `DOUBT_KINDS` order."""
    activations = _activations(coordinates)
    return activations / activations.sum(axis=-1, keepdims=True)
