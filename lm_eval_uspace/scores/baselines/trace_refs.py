"""Which traces of a cell are scored, and what is remembered of each."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import islice

from lm_eval_uspace.data.draw import stream_seed
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.trace import Ints32, Trace
from lm_eval_uspace.utils.files import digest
from lm_eval_uspace.utils.grouping import group_by


@dataclass(frozen=True, eq=False)
class TraceRef:
    """A trace without its tokens and signals: a whole run of those does not fit in memory."""

    cell: Cell
    item: Item
    prompt_ids: Ints32
    length: int
    key: str
    """A hash of the item, the prompt and the generated tokens."""

    @classmethod
    def of(cls, cell: Cell, trace: Trace) -> "TraceRef":
        key = digest([asdict(trace.item), trace.prompt_ids.tolist(), trace.token_ids.tolist()])
        return cls(cell, trace.item, trace.prompt_ids, len(trace.token_ids), key)

    @property
    def name(self) -> str:
        return f"item {self.item.id} of {self.cell.name}"

    def trace(self) -> Trace:
        return self.cell.read(self.item.id)

    def stream(self, purpose: str) -> int:
        return stream_seed(self.cell.seed, self.cell.task, self.item.id, purpose)


def choose_traces(cell: Cell, limit: int | None) -> list[TraceRef]:
    """The finished traces, or the first `limit` of them.

    A cell gives its traces in the order of their ids' hashes. So the first ones are a fair
    sample, whatever the order of the questions or of their generation.
    """
    cases = (TraceRef.of(cell, trace) for trace in cell.traces() if not trace.fault)
    return list(islice(cases, limit))


def by_cell(cases: Sequence[TraceRef]) -> list[list[TraceRef]]:
    return list(group_by(cases, lambda case: case.cell).values())


def total_tokens(cases: Sequence[TraceRef]) -> int:
    return sum(len(case.prompt_ids) + case.length for case in cases)
