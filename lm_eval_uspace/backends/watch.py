"""Say early when a run is going nowhere, not after the GPU-days are spent."""

import logging

from lm_eval_uspace.models.thinking import OPENERS
from lm_eval_uspace.models.transcript import Transcript
from lm_eval_uspace.progress import Progress

logger = logging.getLogger(__name__)

FIRST = 24
FAULTS = {
    "truncated": "hit the token budget. Raise it with --gen_kwargs max_gen_toks=N, or check "
    "stop_tokens with `uspace check`",
    "no_marker": "lack the end-of-thinking marker. Check thinking and think_end_token with "
    "`uspace check`",
    "thinks": "hold an end-of-thinking marker, though the model is run as one that does not "
    "think. Add thinking=True and think_end_token to --model_args",
    "non_finite": "met non-finite logits. If the model runs in float16, set dtype=bfloat16",
}


class Watch(Progress):
    """A progress bar that also looks at the first generations."""

    def __init__(self, label: str, total: int, delay: float = 0) -> None:
        super().__init__(label, total, delay)
        # The last few traces of a resumed run are the long ones, and no sign of a fault.
        self.left = FIRST if total >= FIRST else 0
        self.common = set(FAULTS)

    def see(self, transcript: Transcript) -> None:
        self.finish_one()
        if not self.left:
            return
        self.common &= _faults(transcript)
        self.left -= 1
        if not self.left and self.common:
            fault = next(text for name, text in FAULTS.items() if name in self.common)
            logger.warning("The first %d traces all %s. Ctrl-C stops the run.", FIRST, fault)


def _faults(transcript: Transcript) -> set[str]:
    rules = transcript.rules
    found = {
        "truncated": transcript.finish == "length",
        "no_marker": rules.marker is not None and not transcript.markers,
        "thinks": rules.marker is None
        and any(m in rules.decode(transcript.tokens) for m in OPENERS),
        "non_finite": transcript.finish == "non_finite",
    }
    return {name for name, present in found.items() if present}
