"""A trace: one answer with the numbers behind its scores. Reading it needs no model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.utils.files import Json

Floats32 = NDArray[np.float32]
Ints32 = NDArray[np.int32]
Finish = Literal["stop", "length", "non_finite", "refused"]
Signal = Literal[
    "first_logprob",
    "logprob",
    "top_logprob",
    "top_entropy",
    "distribution",
    "coordinates",
    "answer_start",
]
"""`distribution` stands for `entropy` and `mean_logprob`, which need the whole vocabulary."""
CATEGORIES = ("ambiguity", "incompleteness", "conflicting_evidence", "general_uncertainty")
"""The four kinds of doubt, in the order of the basis and of a trace's coordinates."""
STATUSES = ("scored", "truncated", "no_marker", "multi_marker", "no_answer", "non_finite")
MISSING = "missing"
"""The status of a request that has no whole answer yet, for a reason that is not the model's."""
# Long answers are the ones that go missing, so beyond this share the rest are no fair sample.
MOST_MISSING = 0.01


@dataclass(frozen=True)
class AnswerOrigin:
    """What gave an answer, as far as that is known. A gate checks it."""

    model: str
    settings: Json | None = None
    """As a run's manifest has them."""
    served_model: str = ""
    """How a server named the model in its replies."""
    has_history: bool = False
    """Whether earlier turns of a conversation came before the question."""
    requests: Mapping[str, list] = field(default_factory=dict)
    """For imported answers, the wordings and settings that their requests had, by name."""
    thinks: bool | None = None
    """Whether this one answer has thinking. A server can begin to think with no setting changed."""


@dataclass(frozen=True, eq=False)
class Trace:
    """One generation of T tokens, the stop token included.

    p_t is the model's full distribution over token t, before temperature or any cut-off.
    """

    task: str
    seed: int
    item: Item
    prompt_ids: Ints32
    token_ids: Ints32
    """[T] Each is -1 where its source did not name the token."""
    finish: Finish
    thinking: bool
    markers: int
    """How often the end-of-thinking marker was generated."""
    readout: int
    """The index e of the token at which `state` was read."""
    text: str
    """Everything generated, special tokens included."""
    text_ends: Ints32
    """[T] Where each token ends in `text`."""
    answer: str
    """The text after the marker, without special tokens, stripped."""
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

    In a trace that took another basis without a replay, all but the read-out's are NaN.
    """
    state: Floats32
    """[d] h at `readout`."""
    vocab_size: int
    forced: range = range(0)
    """The places of the tokens that ended the thinking at `think_budget`. Mostly empty."""
    lacks: Mapping[Signal, str] = field(default_factory=dict)
    """Why its source did not give a signal, whose arrays are then NaN. Mostly empty."""
    top_entropy: Floats32 | None = None
    """From a server: for each of its tokens, the entropy of the renormalised top 20."""
    retokenised: bool = False
    """Whether its source gave only text, so that the model may have written other tokens."""
    unlisted: int = 0
    """How many tokens a server counted but did not list. The last places stand for them."""
    problem: str | None = None
    """Why a server's reply, which is kept, is not the model's whole answer to the prompt."""
    origin: AnswerOrigin | None = field(default=None, repr=False)
    """Set as it is read from a run, or given by `ask`. Its file does not hold it."""

    @cached_property
    def chosen(self) -> NDArray[np.bool_]:
        """[T] False for forced and unlisted tokens, which say nothing of the model's doubt."""
        chosen = np.ones(len(self.logprob), bool)
        chosen[self.forced.start : self.forced.stop] = False
        chosen[len(chosen) - self.unlisted :] = False
        chosen.flags.writeable = False  # Every score reads this one array.
        return chosen

    @property
    def answer_span(self) -> slice:
        """The tokens after the thinking, to the stop token. Empty if the thinking never ended."""
        count = len(self.token_ids)
        if not self.thinking:
            return slice(0, count)
        return slice(self.readout + 1 if self.markers else count, count)

    @property
    def shares(self) -> dict[str, NDArray[np.float64]]:
        """For each kind of doubt, its share [T] at each token. A token's four shares sum to 1."""
        return dict(zip(CATEGORIES, category_shares(self.coordinates).T, strict=True))

    @property
    def item_id(self) -> str:
        return self.item.id

    @property
    def is_void(self) -> bool:
        """Whether a server refused it, or gave something that is not the model's answer."""
        return self.finish == "refused" or bool(self.problem)

    @property
    def fault(self) -> str | None:
        """The status that says why it has no answer to grade, or None if it has one."""
        if self.is_void:
            return MISSING if self.problem else "no_answer"
        if self.finish != "stop":
            return "truncated" if self.finish == "length" else "non_finite"
        if self.thinking and self.markers != 1:
            return "multi_marker" if self.markers else "no_marker"
        if self.forced and not self.answer:  # It derailed into a new turn of the chat.
            return "no_answer"
        # Some servers do not count the stop token, and then one token can be a whole answer.
        is_external = self.retokenised or self.has("top_entropy") or not self.has("distribution")
        length = len(self.token_ids) + (is_external and bool(self.answer))
        return "no_answer" if length <= 1 else None

    def has(self, signal: Signal) -> bool:
        """Whether its source gave this signal."""
        return self.top_entropy is not None if signal == "top_entropy" else signal not in self.lacks

    def pieces(self, first: int = 0) -> list[str]:
        """Each token's text, from token `first`. A character of several goes to the last."""
        bounds = [0, *self.text_ends.tolist()][first:]
        return [self.text[start:end] for start, end in pairwise(bounds)]


def _activations(coordinates: ArrayLike) -> NDArray[np.float64]:
    """softplus(2z), z being the coordinates [..., 4] at unit length. NaN for a zero vector."""
    values = np.asarray(coordinates, dtype=np.float64)
    with np.errstate(invalid="ignore"):
        norms = np.sqrt(np.einsum("...k,...k->...", values, values))[..., None]
        return np.log1p(np.exp(2 * values / norms))


def cone_norm(coordinates: ArrayLike) -> NDArray[np.float64]:
    """‖softplus(2z)‖ over the last axis. It lies in [0.627, 2.627]."""
    return np.linalg.norm(_activations(coordinates), axis=-1)


def category_shares(coordinates: ArrayLike) -> NDArray[np.float64]:
    """softplus(2z) divided by its sum, in the order of `CATEGORIES`."""
    activations = _activations(coordinates)
    return activations / activations.sum(axis=-1, keepdims=True)
