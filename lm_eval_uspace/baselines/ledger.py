"""One method's values in one cell: which are there, and which belong to traces that changed."""

import math
from collections.abc import Sequence
from typing import Any

from lm_eval_uspace.baselines.cases import Case
from lm_eval_uspace.baselines.method import Method, Result
from lm_eval_uspace.traces.added import Added
from lm_eval_uspace.traces.cell import Cell
from lm_eval_uspace.traces.trace_file import DamagedTraceError

# Kept among the values, so that it is written in one piece with them. No score has this name.
STAMP = "_inputs"


class Ledger:
    """Making one writes nothing."""

    def __init__(self, method: Method, cell: Cell, cases: Sequence[Case]) -> None:
        self.method, self.cell, self.cases = method, cell, cases
        scores, settings = list(method.scores), method.settings(cell)
        self.added = Added.of(
            cell, method.name, scores=scores, settings=settings, cost=method.cost()
        )
        self._stamps = {id_: _stamp_of(record) for id_, record in self.added.records().items()}
        self.waiting = [case for case in cases if not (method.resumes and self._holds(case))]

    def start(self) -> None:
        """Make these settings the reported ones, and blank each value that is out of date."""
        chosen = {case.item.id: case for case in self.cases}
        waiting = {case.item.id for case in self.waiting}
        for id_, stamp in self._stamps.items():
            if stamp is not None and (id_ in waiting or not self._holds(chosen.get(id_) or id_)):
                self.added.write(id_, {})
        self.added.start()

    def write(self, case: Case, result: Result) -> bool:
        """Returns whether the scores are defined."""
        values: dict[str, float | None] = dict.fromkeys(self.method.scores)
        finite = all(map(math.isfinite, result.values))
        if result.values and finite:
            values.update(zip(self.method.scores, result.values, strict=True))
        counts = result.counts if finite else {**result.counts, "non_finite": 1}
        self.added.write(case.item.id, {**values, STAMP: self._stamp(case)}, **counts)
        return bool(result.values) and finite

    def _holds(self, case: Case | str) -> bool:
        """An id stands for an item outside this command's subset."""
        if isinstance(case, str):
            try:
                case = Case.of(self.cell, self.cell.read(case))
            except (FileNotFoundError, DamagedTraceError):
                return False
        return self._stamps.get(case.item.id) == self._stamp(case)

    def _stamp(self, case: Case) -> int:
        return int(self.method.key(case)[:13], 16)  # 52 bits, which any JSON reader keeps.


def _stamp_of(record: dict[str, Any]) -> int | None:
    values = record.get("values")
    return values.get(STAMP) if isinstance(values, dict) else None
