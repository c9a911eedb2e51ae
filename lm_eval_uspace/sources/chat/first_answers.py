"""Stop a paid run whose first answers are all unusable, and name the fix."""

import threading
from collections import Counter

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.store.trace import Trace

FIRST = 8
_FAULTS = {
    "truncated": "they hit the token budget. Raise it with --gen_kwargs max_gen_toks=N",
    "no_marker": "their thinking has no end, or they have none. If the model does not think, drop "
    "thinking=True. If it does, name its marker with think_end_token=TEXT, or give the server its "
    "reasoning parser",
    "multi_marker": "they end their thinking several times. Check think_end_token",
    "no_answer": "they are empty or refused. Check the model's name, and the host's content filter",
}


class FirstAnswers:
    """Looks at fresh answers until one is usable. Several threads may show it theirs."""

    def __init__(self) -> None:
        self.has_usable = False
        self._faults: Counter[str] = Counter()
        self._lock = threading.Lock()

    def see(self, trace: Trace) -> None:
        with self._lock:
            if not trace.fault:
                self.has_usable = True
                return
            self._faults[trace.problem or _FAULTS[trace.fault]] += 1
            if not self.has_usable and self._faults.total() >= FIRST:
                why = self._faults.most_common(1)[0][0]
                self._faults.clear()
                raise UspaceError(
                    f"The first {FIRST} answers are all unusable, so no more are paid for: {why}. "
                    "The replies are kept."
                )
