"""One generation to make, and what is recorded of it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lm_eval_uspace.files import digest
from lm_eval_uspace.models.transcript import Transcript
from lm_eval_uspace.questions.item import Item
from lm_eval_uspace.traces.trace import Floats, Trace


def stream_seed(seed: int, task: str, item_id: str, sample: int | str = 0) -> int:
    """Names a random stream. Nothing of the batch, the process or the order goes into it."""
    return int(digest([seed, task, item_id, sample])[:15], 16)


@dataclass(eq=False)
class Job:
    prompt_ids: list[int]
    transcript: Transcript
    stream: int = 0
    forced: Sequence[int] | None = None
    """Tokens to take instead of sampling."""
    stash: Path | None = None
    """Where vLLM keeps the tokens until they have been replayed."""
    signals: "array[float]" = field(default_factory=lambda: array("f"))
    """Four a token, in the order of `token_signals`."""
    coordinates: "array[float]" = field(default_factory=lambda: array("f"))
    """Four a token. While generating, the latest token has none: it was not yet an input."""
    state: Floats | None = None

    @property
    def logprob(self) -> Floats:
        return np.array(self.signals[::4], np.float32)

    def release(self) -> None:
        """Once it is on disk. The list of all jobs must not hold every trace of a run."""
        self.signals, self.coordinates, self.state, self.forced = array("f"), array("f"), None, None
        self.transcript.tokens = []

    def trace(self, task: str, seed: int, item: Item, *, width: int, vocab_size: int) -> Trace:
        transcript = self.transcript
        assert transcript.finish is not None and transcript.readout is not None
        pieces = transcript.pieces()
        logprob, entropy, mean, top = np.array(self.signals, np.float32).reshape(-1, 4).T
        return Trace(
            task=task,
            seed=seed,
            item=item,
            prompt_ids=np.array(self.prompt_ids, np.int32),
            token_ids=np.array(transcript.tokens, np.int32),
            finish=transcript.finish,
            thinking=transcript.rules.marker is not None,
            markers=transcript.markers,
            readout=transcript.readout,
            text="".join(pieces),
            text_ends=np.cumsum([len(piece) for piece in pieces], dtype=np.int32),
            answer=transcript.answer(),
            logprob=logprob,
            entropy=entropy,
            mean_logprob=mean,
            top_logprob=top,
            coordinates=np.array(self.coordinates, np.float32).reshape(-1, 4),
            state=np.full(width, np.nan, np.float32) if self.state is None else self.state,
            vocab_size=vocab_size,
        )
