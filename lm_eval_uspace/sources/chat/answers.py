"""An answer from elsewhere, and the two ways in which it becomes a trace."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.files import Json
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.reading import Reading
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.provenance import provenance
from lm_eval_uspace.store.run import MANIFEST, NO_BASIS, Run, run_path
from lm_eval_uspace.store.trace import Trace


@dataclass(frozen=True, eq=False)
class Answer:
    item: Item
    completion: Completion
    where: str
    """For messages: its file and line, or its item."""
    messages: list[Json] | None = None
    """What the model was asked, unless that is the item's prompt as one user turn."""
    stops: Sequence[str] = ()


class Tracer(Protocol):
    def open_run(self, root: Path) -> Run: ...

    def traces(self, run: Run, cell: Cell, answers: Iterable[Answer]) -> Iterator[Trace]: ...


@dataclass(frozen=True)
class WithoutWeights:
    """Its traces have what the replies give. `Replaying` is the other `Tracer`."""

    model: str
    settings: Json
    reading: Reading

    def open_run(self, root: Path) -> Run:
        settings = {**self.settings, "basis": NO_BASIS}
        path = run_path(root, self.model, settings)
        if (path / MANIFEST).exists():
            return Run.open(path)
        return Run.create(
            path, model=self.model, settings=settings, basis=None, provenance=provenance()
        )

    def traces(self, run: Run, cell: Cell, answers: Iterable[Answer]) -> Iterator[Trace]:
        for one in answers:
            yield self.reading.trace(one.completion, cell.task, cell.seed, one.item, one.stops)
