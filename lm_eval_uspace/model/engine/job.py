"""A job: one answer that is being generated or replayed, with all that is recorded of it.

A source makes a `Job` for each request. The job's tokens come from our engine, from vLLM or from a
stored answer. Their signals are recorded while our engine generates, or else in a replay.
`Job.trace` then turns the job into the `Trace` that is stored.
"""

from array import array
from collections.abc import Sequence

import numpy as np

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.model.architecture import Architecture
from lm_eval_uspace.model.transcript import StopRules, Transcript
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.trace import Floats32, Trace
from lm_eval_uspace.utils.files import digest

# A token's signals are its log-probability, the entropy, the mean log-probability of the whole
# vocabulary, and the mean log-probability of the most likely tokens.
SIGNALS_PER_TOKEN = 4
# A token's coordinates are its hidden state's projections on the four directions of the basis.
COORDINATES_PER_TOKEN = 4
# With `lens=off` there is no basis. The engine then records coordinates along dummy directions, and
# `Job.trace` replaces them with NaN. A rerun without `lens=off` adds a basis, and reuses the stored
# answers instead of generating new ones. The message below says so, and is stored in the trace.
NO_LENS = "lens=off gives no basis. The same command without it adds one, and generates nothing"


def stash_key(prompt_ids: list[int], sampling_seed: int, budget: int) -> str:
    """Hash the inputs that determine a job's tokens within one run.

    A *stash* is a file that keeps a job's tokens until its trace is saved, so that an interrupted
    run need not generate them again. A stash is reused only if it was saved with the same key.
    """
    return digest([prompt_ids, sampling_seed, budget])


class Job(Transcript):
    """One answer on its way to becoming a trace.

    The base class holds the generated `tokens`, finds the marker, and sets `finish` to the reason
    why the answer ended. This class adds the prompt and the *recorded numbers*: `signals`,
    `coordinates` and `state`. A job holds no tensor, so the engine can remove it from a batch at
    any time and resume it later.

    Args:
        prompt_ids: The prompt's tokens.
        rules: Which tokens end the thinking and the answer.
        budget: The most tokens to generate.
        stop_strings: Texts that end the answer.
        sampling_seed: The seed of the random numbers with which this job's tokens are sampled.
    """

    def __init__(
        self,
        prompt_ids: list[int],
        rules: StopRules,
        budget: int,
        stop_strings: Sequence[str] = (),
        sampling_seed: int = 0,
    ) -> None:
        super().__init__(rules, budget, stop_strings)
        self.prompt_ids = prompt_ids
        self.sampling_seed = sampling_seed
        self.task = ""
        """The name under which the engine groups this job with others, or "" if it was not set.

        Jobs are grouped by task, since the prompts of one task are likely to start alike.
        """
        self.stash: Artifact | None = None
        """A file in which a source may keep the tokens until the job's trace is saved."""
        self.is_decoded = False
        """Whether the engine's decode loop is done with this job.

        This normally happens one step after `finish` is set, since the last token must still be fed
        to the model to get its coordinates. If a recorded number is NaN or infinite, the loop is
        done with the job at once.
        """
        self.known_token_texts: list[str] | None = None
        """Each token's text, if an earlier trace has it. Detokenizing each token again is slow."""
        self.lacks_stop_token = False
        """Whether the answer has ended, but its source left the stop token out of `tokens`."""
        self.forget_signals()  # This creates `signals`, `coordinates` and `state`.

    def forget_signals(self) -> None:
        """Reset `signals`, `coordinates` and `state` to empty. The tokens are kept."""
        self.signals = array("f")
        """A flat float32 array: the first token's four signals, then the second's, and so on."""
        self.coordinates = array("f")
        """The coordinates, in the same layout. While decoding, the latest token has none yet."""
        self.state: Floats32 | None = None
        """[hidden size] The read-out, or None until the read-out token has been processed."""

    @property
    def has_all_signals(self) -> bool:
        """Whether the job has ended and has all its numbers, so that it needs no replay."""
        has_signals = len(self.signals) == SIGNALS_PER_TOKEN * len(self.tokens)
        has_coordinates = len(self.coordinates) == COORDINATES_PER_TOKEN * len(self.tokens)
        # A job whose numbers became NaN or infinite may never have reached its read-out.
        has_state_if_needed = self.state is not None or self.finish == "non_finite"
        return bool(self.finish) and has_signals and has_coordinates and has_state_if_needed

    @property
    def readout(self) -> int | None:
        """The index of the token whose hidden state is the read-out, or None while it is unknown.

        The read-out is at the first marker. Without a marker, it is at the last token before the
        stop token. The base class assumes that `tokens` ends with the stop token, so a job that
        lacks the stop token is handled here.
        """
        if self.lacks_stop_token and self.first_marker_position is None:
            return max(len(self.tokens) - 1, 0)
        return super().readout

    @property
    def key(self) -> str:
        """The job's `stash_key`."""
        return stash_key(self.prompt_ids, self.sampling_seed, self.budget)

    @property
    def signal_array(self) -> Floats32:
        """A copy of `signals` as a [tokens, 4] array."""
        return np.array(self.signals, np.float32).reshape(-1, SIGNALS_PER_TOKEN)

    @property
    def logprob(self) -> Floats32:
        """[tokens] The log-probability of each token, which is its first signal."""
        return np.array(self.signals[::SIGNALS_PER_TOKEN], np.float32)

    @property
    def cached_ids(self) -> list[int]:
        """The tokens in the key-value cache. The latest token has not been fed to the model yet."""
        return self.prompt_ids + self.tokens[:-1]

    @property
    def cached_length(self) -> int:
        """The length of `cached_ids`."""
        return len(self.prompt_ids) + max(0, len(self.tokens) - 1)

    def set_signals(self, signals: Floats32, coordinates: Floats32, state: Floats32 | None) -> None:
        """Replace the recorded numbers. `signals` and `coordinates` are [tokens, 4] arrays."""
        self.signals = array("f", signals.astype(np.float32).tobytes())
        self.coordinates = array("f", coordinates.astype(np.float32).tobytes())
        self.state = state

    def release(self) -> None:
        """Free the job's memory and delete its stash, once its trace is saved.

        Otherwise memory use would grow with every answer, for as long as the jobs are referenced.
        """
        self.forget_signals()
        self.tokens = []
        self.known_token_texts = None
        if self.stash:
            self.stash.clear()

    def trace(
        self, task: str, seed: int, item: Item, architecture: Architecture, has_lens: bool = True
    ) -> Trace:
        """Build the job's trace. Call this only if `has_all_signals` is true.

        Args:
            task: The task of the job's cell. `self.task` is not used, since it may not be set.
            seed: The seed of the job's cell, which is not the job's own `sampling_seed`.
            has_lens: Whether the run has a basis. If not, the coordinates are stored as NaN.
        """
        assert self.finish is not None
        assert self.readout is not None
        pieces = self.known_token_texts or self.pieces()  # The text of each token.
        logprob, entropy, mean_logprob, top_logprob = self.signal_array.T
        coordinates = np.array(self.coordinates, np.float32).reshape(-1, COORDINATES_PER_TOKEN)
        state = self.state
        if state is None:  # The numbers became NaN or infinite before the read-out.
            state = np.full(architecture.width, np.nan, np.float32)
        return Trace(
            task=task,
            seed=seed,
            item=item,
            prompt_ids=np.array(self.prompt_ids, np.int32),
            token_ids=np.array(self.tokens, np.int32),
            finish=self.finish,
            thinking=self.rules.marker is not None,  # Only a model that thinks has a marker.
            markers=self.markers,  # How often the marker occurred.
            readout=self.readout,
            text="".join(pieces),
            text_ends=np.cumsum([len(piece) for piece in pieces], dtype=np.int32),
            answer=self.answer(),
            logprob=logprob,
            entropy=entropy,
            mean_logprob=mean_logprob,
            top_logprob=top_logprob,
            coordinates=coordinates if has_lens else np.full_like(coordinates, np.nan),
            state=state,
            vocab_size=architecture.vocab_size,
            # The positions of the tokens that we inserted to end the thinking at `think_budget`.
            forced=self.forced,
            # The signals that the trace does not have, each with the reason.
            lacks={} if has_lens else {"coordinates": NO_LENS},
        )
