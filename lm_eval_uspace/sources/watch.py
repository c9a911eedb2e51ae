"""Say early when a run is going nowhere, not after the GPU-days are spent."""

import logging

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.model.leaks import how_to_mend, opened_block
from lm_eval_uspace.model.transcript import Transcript
from lm_eval_uspace.progress import Progress

logger = logging.getLogger(__name__)

FIRST = 24
FAULTS = {
    "truncated": "hit the token budget. Raise it with --gen_kwargs max_gen_toks=N, or check "
    "stop_tokens with `uspace check`",
    "no_marker": "lack the end-of-thinking marker. Check thinking and think_end_token with "
    "`uspace check`",
    "non_finite": "met non-finite logits. If the model runs in float16, set dtype=bfloat16",
}


class Watch(Progress):
    """A progress bar that also looks at the generations. `no_thinking` stops at one that thinks."""

    def __init__(
        self,
        label: str,
        total: int,
        delay: float = 0,
        *,
        no_thinking: bool = False,
        judge_first: bool = True,
    ) -> None:
        super().__init__(label, total, delay)
        self.no_thinking = no_thinking
        # The last few traces of a resumed run are the long ones, and no sign of a fault.
        self.left = FIRST if judge_first and total >= FIRST else 0
        self.common = set(FAULTS)

    def see(self, transcript: Transcript) -> None:
        self.finish_one()
        if self.no_thinking:
            refuse_thinking(transcript.rules.decode(transcript.tokens))
        if not self.left or not transcript.finish:
            return
        self.common &= _faults(transcript)
        self.left -= 1
        if not self.left and self.common:
            fault = next(text for name, text in FAULTS.items() if name in self.common)
            logger.warning("The first %d traces all %s. Ctrl-C stops the run.", FIRST, fault)


def refuse_thinking(text: str) -> None:
    if marker := opened_block(text):
        raise UspaceError(
            f"This model thinks, though its chat template does not say so: it wrote {text!r:.80}. "
            f"Its thinking would be graded as the answer. {how_to_mend(marker)} To grade all that "
            "it writes, add thinking=False."
        )


def _faults(transcript: Transcript) -> set[str]:
    rules = transcript.rules
    found = {
        "truncated": transcript.finish == "length",
        "no_marker": rules.marker is not None and not transcript.markers,
        "non_finite": transcript.finish == "non_finite",
    }
    return {name for name, present in found.items() if present}
