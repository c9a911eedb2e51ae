"""`TraceRef`, a light reference to a stored trace, and the choice of which traces to score.

A run's traces may be too large to hold in memory all at once. `uspace score` and `uspace study`
therefore plan their work with references, and load each trace only when they score it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from lm_eval_uspace.data.draw import random_stream_seed
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.trace import Ints32, Trace
from lm_eval_uspace.utils.files import digest
from lm_eval_uspace.utils.grouping import group_by


@dataclass(frozen=True, eq=False)
class TraceRef:
    """A reference to a stored trace. It holds neither the generated tokens nor their signals.

    References are compared and hashed by identity, so they can be keys of a dict.
    """

    cell: Cell
    item: Item
    prompt_ids: Ints32
    """The prompt's tokens. Empty if no local model has generated or replayed the answer."""
    length: int
    """The number of generated tokens."""
    key: str
    """A hash of the item, the prompt and the generated tokens. It changes if any of them does."""

    @classmethod
    def from_trace(cls, cell: Cell, trace: Trace) -> "TraceRef":
        """Make the reference to a trace that is stored in `cell`."""
        key = digest([trace.item.to_dict(), trace.prompt_ids.tolist(), trace.token_ids.tolist()])
        return cls(
            cell=cell,
            item=trace.item,
            prompt_ids=trace.prompt_ids,
            length=len(trace.token_ids),
            key=key,
        )

    @property
    def name(self) -> str:
        """How messages refer to this trace."""
        return f"item {self.item.id} of {self.cell.name}"

    @property
    def length_with_prompt(self) -> int:
        """The number of tokens in the prompt and the generation together."""
        return len(self.prompt_ids) + self.length

    def trace(self) -> Trace:
        """Load the whole trace from its file."""
        return self.cell.read(self.item.id)

    def random_seed(self, purpose: str) -> int:
        """Return a seed that depends only on the cell's seed, the task, the item and `purpose`.

        `purpose` is any text that keeps different draws apart, such as "fold" or "sample-3".
        """
        return random_stream_seed(self.cell.seed, self.cell.task, self.item.id, purpose)


def choose_traces(cell: Cell, limit: int | None) -> list[TraceRef]:
    """Return references to a cell's finished traces, or to the first `limit` of them.

    A trace is finished unless it has a `failure_status`, such as "truncated".

    The traces are read in the order of a hash of their item ids. The first `limit` are therefore in
    effect a random sample, regardless of the order in which the answers were generated.
    """
    finished_traces = (trace for trace in cell.traces() if not trace.failure_status)
    return [TraceRef.from_trace(cell, trace) for trace in islice(finished_traces, limit)]


def split_by_cell(trace_refs: Sequence[TraceRef]) -> list[list[TraceRef]]:
    """Split references into one list for each cell, keeping their order."""
    return list(group_by(trace_refs, lambda trace_ref: trace_ref.cell).values())


def total_tokens(trace_refs: Sequence[TraceRef]) -> int:
    """Return the number of tokens in these traces, including their prompts."""
    return sum(trace_ref.length_with_prompt for trace_ref in trace_refs)
