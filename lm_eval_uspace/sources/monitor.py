"""A progress bar that also checks the answers, so that a bad setup shows before GPU-days are spent.

Sources report to it in three ways. Local generation calls `see` as each answer ends. A server's
threads call `check_server_answer`. And every trace, new or stored, passes through `check_trace`.
"""

import logging
from collections import Counter

from lm_eval_uspace.model.leaks import LeakCounter, advice_for_marker, marker_of_any_thinking
from lm_eval_uspace.store.trace import Finish, Trace
from lm_eval_uspace.utils.console import Progress
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)

ANSWERS_BEFORE_WARNING = 24
"""A run on local weights warns if this many first answers all have the same fault."""
MAX_UNUSABLE_FROM_SERVER = 8
"""A run on a server stops if this many answers are unusable before any is usable."""
# For each faulty status, the end of a sentence that begins "The answers ...", and the remedy.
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
    """A progress bar that warns, or stops the run, when the answers are unusable.

    Args:
        label: The text in front of the bar.
        delay: The seconds to wait before showing the bar.
        assumes_no_thinking: Whether we only assume that the model does not think, since its chat
            template shows no thinking. An answer that does think then stops the run. It is False if
            the user has set `thinking=False`, which is a choice and no assumption.

    Attributes:
        leaks: Counts *leaks*: text in an answer that is no part of it, such as special tokens.
        problems: Counts the servers' incomplete answers, by the reason.
        has_usable: Whether any answer so far could be graded.
    """

    def __init__(self, label: str, delay: float = 0, *, assumes_no_thinking: bool = False) -> None:
        super().__init__(label, total=0, delay=delay)
        self.assumes_no_thinking = assumes_no_thinking
        self.leaks = LeakCounter()
        self.problems: Counter[str] = Counter()
        self.has_usable_answer = False
        # How many of the first answers `see` has yet to check, and the faults that all share.
        self._left_to_check = 0
        self._shared_faults = set(FAULTS)
        self._unusable_reasons: list[str] = []

    def progress_bar(self, total: int, *, is_fresh: bool = True) -> "GenerationMonitor":
        """Prepare the bar for `total` answers, and return it for use in a `with` block.

        The first answers are checked only if there are enough, and all are fresh (generated from
        the start). Continued answers and the last few of a run are the long ones, so it is no
        sign of a bad setup if they are all truncated.
        """
        self.total = total
        self._left_to_check = (
            ANSWERS_BEFORE_WARNING if is_fresh and total >= ANSWERS_BEFORE_WARNING else 0
        )
        return self

    def see(self, finish: Finish | None, *, lacks_marker: bool, text: str = "") -> None:
        """Count an answer that was just generated, and warn if the first ones share a fault.

        Under vLLM this is long before the answer becomes a trace. `finish` is None if vLLM has
        stopped at `think_budget`, and will continue the answer later. `text` is needed only with
        `assumes_no_thinking`.
        """
        self.finish_one()  # Advance the bar.
        self._refuse_thinking(text)
        if not self._left_to_check or not finish:
            return

        faults = set()
        if finish == "length":
            faults.add("truncated")
        if finish == "non_finite":
            faults.add("non_finite")
        if lacks_marker:
            faults.add("no_marker")
        self._shared_faults &= faults
        self._left_to_check -= 1

        if self._left_to_check == 0 and self._shared_faults:
            # Of several shared faults, report the one that comes first in `FAULTS`.
            failure_status = next(name for name in FAULTS if name in self._shared_faults)
            logger.warning(
                "The first %d traces all %s. Ctrl-C stops the run.",
                ANSWERS_BEFORE_WARNING,
                FAULTS[failure_status],
            )

    def check_server_answer(self, trace: Trace) -> None:
        """Raise an error once a server's first answers are all unusable, since each costs money.

        Several threads may call this at once.
        """
        if not trace.failure_status:
            self.has_usable_answer = True
            return
        # If the server did not deliver the model's whole answer, `problem` says why, in words.
        # For any other unusable answer, `problem` is None and `failure_status` is a key of
        # `FAULTS`.
        self._unusable_reasons.append(trace.problem or f"they {FAULTS[trace.failure_status]}")
        reasons = self._unusable_reasons.copy()  # Other threads may append meanwhile.
        if not self.has_usable_answer and len(reasons) >= MAX_UNUSABLE_FROM_SERVER:
            commonest_reason, _ = Counter(reasons).most_common(1)[0]
            raise UspaceError(
                f"The first {MAX_UNUSABLE_FROM_SERVER} answers are all unusable, so no more are "
                f"paid for: {commonest_reason}. The replies are kept."
            )

    def check_trace(self, trace: Trace) -> None:
        """Check a trace for thinking and leaks, and update `has_usable_answer` and `problems`.

        Stored traces come here too. So one usable answer from an earlier attempt at this run keeps
        `check_server_answer` from stopping it.
        """
        self._refuse_thinking(trace.text)
        if not trace.failure_status:
            self.has_usable_answer = True
        if trace.problem:
            self.problems[trace.problem] += 1
        # `warnings` gives one warning for each kind of leak that has been seen.
        warnings_before = len(self.leaks.warnings())
        self.leaks.see(trace)
        # A long run warns as soon as there is a new kind of leak. A short one waits for
        # `log_summary`.
        if self.total > ANSWERS_BEFORE_WARNING and len(self.leaks.warnings()) > warnings_before:
            logger.warning("So far %s", " ".join(self.leaks.warnings()))

    def log_summary(self) -> None:
        """Log a summary of the problems and leaks, at the end of a run."""
        for reason, count in self.problems.items():
            logger.warning(
                "%d of the replies are kept but count as missing, since %s.", count, reason
            )
        for sentence in self.leaks.warnings():
            logger.warning("%s", sentence)

    def _refuse_thinking(self, text: str) -> None:
        """Raise an error if a model that is assumed not to think has written a marker."""
        if not self.assumes_no_thinking:
            return
        marker = marker_of_any_thinking(text)
        if marker:
            # The message offers two remedies: to name the marker, or to set `thinking=False`. The
            # second turns `assumes_no_thinking` off, and with it this check.
            raise UspaceError(
                f"This model thinks, though its chat template does not say so: it wrote "
                f"{text!r:.80}. Its thinking would be graded as the answer. "
                f"{advice_for_marker(marker)} "
                "To grade all that it writes, add thinking=False."
            )
