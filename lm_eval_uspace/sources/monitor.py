"""A progress bar that also checks the answers, so that a bad setup shows before GPU-days are spent.

Local generation calls `see` as each answer ends. The threads that query a server call
`check_server_answer`. Every trace, new or stored, goes to `check_trace`.
"""

import logging
from collections import Counter

from lm_eval_uspace.model.leaks import LeakCounter, advice_for_marker, find_thinking_marker
from lm_eval_uspace.store.trace import Finish, Trace
from lm_eval_uspace.utils.console import Progress
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)

ANSWERS_BEFORE_WARNING = 24
"""How many answers of a run on local weights are checked for a fault that all of them share.

The same number defines a *long run*, which has more answers than this (see `check_trace`).
"""
MAX_UNUSABLE_FROM_SERVER = 8
"""A run on a server stops if this many answers are unusable before any is usable."""
# An answer is *unusable* if it cannot be graded, and its *fault* is the status that says why. Each
# text completes a sentence that starts with "The answers", and then gives the remedy.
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
        assumes_no_thinking: Whether we inferred from the chat template that the model does not
            think. If so, an answer that contains thinking stops the run. This is False if the user
            has set `thinking=False` explicitly.

    Attributes:
        leaks: Counts *leaks*, which are stray text in an answer, such as special tokens.
        problems: Counts the answers that a server delivered incompletely, by reason.
        has_usable_answer: Whether any answer so far could be graded.
    """

    def __init__(self, label: str, delay: float = 0, *, assumes_no_thinking: bool = False) -> None:
        super().__init__(label, total=0, delay=delay)
        self.assumes_no_thinking = assumes_no_thinking
        self.leaks = LeakCounter()
        self.problems: Counter[str] = Counter()
        self.has_usable_answer = False
        # `see` checks only the first answers. This is the number that it has yet to check.
        self._left_to_check = 0
        # The faults that every checked answer has. The set starts full, and can only shrink.
        self._shared_faults = set(FAULTS)
        self._unusable_reasons: list[str] = []

    def progress_bar(self, total: int, *, is_fresh: bool = True) -> "GenerationMonitor":
        """Prepare the bar for `total` answers, and return it for use in a `with` block.

        `is_fresh` means that all answers are generated from their first token, and none continues
        an earlier generation. `see` looks for a shared fault only if `is_fresh` is True and `total`
        is at least `ANSWERS_BEFORE_WARNING`. Continued answers tend to be long, and so do the few
        that an interrupted run left over. They may all be truncated even under a good setup.
        """
        self.total = total
        self._left_to_check = (
            ANSWERS_BEFORE_WARNING if is_fresh and total >= ANSWERS_BEFORE_WARNING else 0
        )
        return self

    def see(self, finish: Finish | None, *, lacks_marker: bool, text: str = "") -> None:
        """Count an answer that was just generated, and warn if the first ones share a fault.

        This method takes no `Trace`, because with vLLM the traces are only built much later.

        Args:
            finish: Why generation ended, such as "length" at the budget. None if vLLM has paused
                the answer at `think_budget`, and will continue it later.
            lacks_marker: Whether the model should have written a marker, but did not.
            text: The generated text. It is needed only if `assumes_no_thinking` is True.
        """
        self.finish_one()  # Advance the bar.
        self._refuse_thinking(text)
        if self._left_to_check == 0 or finish is None:
            return

        # Only these three of the `FAULTS` can be detected without a whole trace.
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
            # Of several shared faults, report the one that comes first in `FAULTS`. For example,
            # answers that are truncated while thinking also lack the marker, as a consequence.
            fault = next(name for name in FAULTS if name in self._shared_faults)
            logger.warning(
                "The first %d answers all %s. Ctrl-C stops the run.",
                ANSWERS_BEFORE_WARNING,
                FAULTS[fault],
            )

    def check_server_answer(self, trace: Trace) -> None:
        """Raise an error if a server's first answers are all unusable, to avoid paying for more.

        Several threads may call this at once.
        """
        fault = trace.failure_status  # None if the answer is usable.
        if not fault:
            self.has_usable_answer = True
            return
        if trace.problem:  # An incomplete answer brings its own reason, and is not in `FAULTS`.
            self._unusable_reasons.append(trace.problem)
        else:
            self._unusable_reasons.append(f"they {FAULTS[fault]}")
        reasons = self._unusable_reasons.copy()  # Other threads may append meanwhile.
        if not self.has_usable_answer and len(reasons) >= MAX_UNUSABLE_FROM_SERVER:
            commonest_reason, _ = Counter(reasons).most_common(1)[0]
            raise UspaceError(
                f"The first {MAX_UNUSABLE_FROM_SERVER} answers are all unusable, so no more are "
                f"paid for: {commonest_reason}. The server's responses are kept."
            )

    def check_trace(self, trace: Trace) -> None:
        """Check a trace for thinking and leaks, and update `has_usable_answer` and `problems`.

        This is also called for stored traces. So if a resumed run already has a usable answer,
        `check_server_answer` never stops the run.
        """
        self._refuse_thinking(trace.text)
        if not trace.failure_status:
            self.has_usable_answer = True
        if trace.problem:
            self.problems[trace.problem] += 1
        # `warnings` gives one warning for each type of leak that has been seen.
        n_leak_types_before = len(self.leaks.warnings())
        self.leaks.see(trace)
        # A long run warns at once about a new type of leak. A short run ends soon, so the warning
        # in `log_summary` is enough.
        is_long_run = self.total > ANSWERS_BEFORE_WARNING
        if is_long_run and len(self.leaks.warnings()) > n_leak_types_before:
            logger.warning("So far %s", " ".join(self.leaks.warnings()))

    def log_summary(self) -> None:
        """Log a summary of the problems and leaks, at the end of a run."""
        for reason, count in self.problems.items():
            logger.warning(
                "%d of the completions are kept but count as missing, since %s.", count, reason
            )
        for sentence in self.leaks.warnings():
            logger.warning("%s", sentence)

    def _refuse_thinking(self, text: str) -> None:
        """Raise an error if a model that is assumed not to think has written a marker."""
        if not self.assumes_no_thinking:
            return
        marker = find_thinking_marker(text)
        if marker:
            excerpt = repr(text)[:80]
            raise UspaceError(
                f"This model thinks, though its chat template does not say so: it wrote "
                f"{excerpt}. Its thinking would be graded as the answer. "
                f"{advice_for_marker(marker)} "
                "To grade all that it writes, add thinking=False."
            )
