"""Say early when a run is going nowhere, not after the GPU-days are spent."""

import logging
from collections import Counter

from lm_eval_uspace.model.leaks import LeakCounter, how_to_mend, thinking_marker
from lm_eval_uspace.store.trace import Finish, Trace
from lm_eval_uspace.utils.console import Progress
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)

FIRST = 24
"""With so many answers that all have one fault, a run on local weights warns."""
FIRST_PAID = 8
"""With so many unusable answers and no other, a run on a server stops."""
FAULTS = {
    "truncated": "hit the token budget. Raise it with --gen_kwargs max_gen_toks=N, or check "
    "stop_tokens with `uspace check`",
    "no_marker": "lack the end-of-thinking marker. If the model does not think, drop "
    "thinking=True. If it does, name its marker with think_end_token=TEXT, or give a server its "
    "reasoning parser",
    "non_finite": "met non-finite logits. If the model runs in float16, set dtype=bfloat16",
    "multi_marker": "end their thinking several times. Check think_end_token",
    "no_answer": "are empty or refused. Check the model's name, and the host's content filter",
}


class GenerationMonitor(Progress):
    """A progress bar that also looks at the answers. `no_thinking` stops at one that thinks."""

    def __init__(self, label: str, delay: float = 0, *, no_thinking: bool = False) -> None:
        super().__init__(label, 0, delay)
        self.no_thinking = no_thinking
        self.leaks = LeakCounter()
        self.problems = Counter[str]()
        self._to_judge = 0
        self._common = set(FAULTS)
        self._unusable: list[str] = []
        self.has_usable = False

    def over(self, total: int, *, is_fresh: bool = True) -> "GenerationMonitor":
        """The bar for `total` answers, for a `with` block.

        Continued answers, and the last few of a run, are the long ones and no sign of a fault.
        """
        self.total = total
        self._to_judge = FIRST if is_fresh and total >= FIRST else 0
        return self

    def see(self, finish: Finish | None, *, lacks_marker: bool, text: str = "") -> None:
        """Count an answer as soon as it is generated, which can be long before it is a trace."""
        self.finish_one()
        self._refuse_thinking(text)
        if not self._to_judge or not finish:
            return
        found = {"truncated": finish == "length", "non_finite": finish == "non_finite"}
        self._common &= {name for name, has in (found | {"no_marker": lacks_marker}).items() if has}
        self._to_judge -= 1
        if not self._to_judge and self._common:
            fault = next(text for name, text in FAULTS.items() if name in self._common)
            logger.warning("The first %d traces all %s. Ctrl-C stops the run.", FIRST, fault)

    def see_paid(self, trace: Trace) -> None:
        """Raise once the first answers are all unusable. Several threads may show it theirs."""
        if not trace.fault:
            self.has_usable = True
            return
        self._unusable.append(trace.problem or f"they {FAULTS[trace.fault]}")
        if not self.has_usable and len(self._unusable) >= FIRST_PAID:
            raise UspaceError(
                f"The first {FIRST_PAID} answers are all unusable, so no more are paid for: "
                f"{Counter(self._unusable[:]).most_common(1)[0][0]}. The replies are kept."
            )

    def inspect(self, trace: Trace) -> None:
        """Look for text that would be graded as the answer, but is none."""
        self._refuse_thinking(trace.text)
        if not trace.fault:
            self.has_usable = True
        if trace.problem:
            self.problems[trace.problem] += 1
        said = len(self.leaks.sentences())
        self.leaks.see(trace)
        if self.total > FIRST and len(self.leaks.sentences()) > said:
            logger.warning("So far %s", " ".join(self.leaks.sentences()))

    def conclude(self) -> None:
        for why, count in self.problems.items():
            logger.warning("%d of the replies are kept but count as missing, since %s.", count, why)
        for sentence in self.leaks.sentences():
            logger.warning("%s", sentence)

    def _refuse_thinking(self, text: str) -> None:
        if self.no_thinking and (marker := thinking_marker(text)):
            raise UspaceError(
                f"This model thinks, though its chat template does not say so: it wrote "
                f"{text!r:.80}. Its thinking would be graded as the answer. {how_to_mend(marker)} "
                "To grade all that it writes, add thinking=False."
            )
