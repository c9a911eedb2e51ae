"""One generation to make, and what is recorded of it."""

from array import array
from collections.abc import Sequence

import numpy as np

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.model.architecture import Architecture
from lm_eval_uspace.model.transcript import StopRules, Transcript
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.trace import Floats32, Trace
from lm_eval_uspace.utils.files import digest

NO_LENS = "lens=off gives no basis. The same command without it adds one, and generates nothing"


def stash_key(prompt_ids: list[int], stream: int, budget: int) -> str:
    """Within one run, this decides the tokens."""
    return digest([prompt_ids, stream, budget])


class Job(Transcript):
    """One sequence on its way: a back end gives it tokens, and the engine their signals.

    It holds no tensor, so it can lose its place in a batch at any time and go on later.
    """

    def __init__(
        self,
        prompt_ids: list[int],
        rules: StopRules,
        budget: int,
        stop_strings: Sequence[str] = (),
        stream: int = 0,
    ) -> None:
        super().__init__(rules, budget, stop_strings)
        self.prompt_ids = prompt_ids
        self.stream = stream
        self.task = ""
        """Jobs of one task are likely to share the start of their prompts."""
        self.stash: Artifact | None = None
        """Where a back end may keep the tokens until the job is saved."""
        self.done = False
        """Whether the decoder is through with it."""
        self.known_pieces: list[str] | None = None
        """Its tokens' texts where an earlier trace has them, as they are slow to work out."""
        self.lacks_stop_token = False
        self.forget_signals()

    def forget_signals(self) -> None:
        self.signals = array("f")
        """Four a token, in the order of `token_signals`."""
        self.coordinates = array("f")
        """Four a token. While decoding, the latest token has none: it was not yet an input."""
        self.state: Floats32 | None = None

    @property
    def recorded(self) -> bool:
        """Whether it has ended, and has all its signals."""
        whole = len(self.signals) == len(self.coordinates) == 4 * len(self.tokens)
        return (
            bool(self.finish) and whole and (self.state is not None or self.finish == "non_finite")
        )

    @property
    def readout(self) -> int | None:
        """A source may leave out the stop token. The answer's own last token is then the last."""
        if self.lacks_stop_token and self.first_marker is None:
            return max(len(self.tokens) - 1, 0)
        return super().readout

    @property
    def key(self) -> str:
        return stash_key(self.prompt_ids, self.stream, self.budget)

    @property
    def signal_array(self) -> Floats32:
        """A copy of `signals` as a [tokens, 4] array."""
        return np.array(self.signals, np.float32).reshape(-1, 4)

    @property
    def logprob(self) -> Floats32:
        return np.array(self.signals[::4], np.float32)

    @property
    def context(self) -> list[int]:
        """What its cache holds between steps: all tokens but the latest that it generated."""
        return self.prompt_ids + self.tokens[:-1]

    @property
    def cached(self) -> int:
        """The length of `context`."""
        return len(self.prompt_ids) + max(0, len(self.tokens) - 1)

    def set_signals(self, signals: Floats32, coordinates: Floats32, state: Floats32 | None) -> None:
        """From [T, 4] arrays."""
        self.signals = array("f", signals.astype(np.float32).tobytes())
        self.coordinates = array("f", coordinates.astype(np.float32).tobytes())
        self.state = state

    def release(self) -> None:
        """Once it is saved. The list of all jobs must not hold every trace of a run."""
        self.forget_signals()
        self.tokens, self.known_pieces = [], None
        if self.stash:
            self.stash.clear()

    def trace(
        self, task: str, seed: int, item: Item, architecture: Architecture, has_lens: bool = True
    ) -> Trace:
        assert self.finish is not None and self.readout is not None
        pieces = self.known_pieces or self.pieces()
        logprob, entropy, mean, top = np.array(self.signals, np.float32).reshape(-1, 4).T
        coordinates = np.array(self.coordinates, np.float32).reshape(-1, 4)
        return Trace(
            task=task,
            seed=seed,
            item=item,
            prompt_ids=np.array(self.prompt_ids, np.int32),
            token_ids=np.array(self.tokens, np.int32),
            finish=self.finish,
            thinking=self.rules.marker is not None,
            markers=self.markers,
            readout=self.readout,
            text="".join(pieces),
            text_ends=np.cumsum([len(piece) for piece in pieces], dtype=np.int32),
            answer=self.answer(),
            logprob=logprob,
            entropy=entropy,
            mean_logprob=mean,
            top_logprob=top,
            coordinates=coordinates if has_lens else np.full_like(coordinates, np.nan),
            state=np.full(architecture.width, np.nan, np.float32)
            if self.state is None
            else self.state,
            vocab_size=architecture.vocab_size,
            forced=self.forced,
            lacks={} if has_lens else {"coordinates": NO_LENS},
        )
