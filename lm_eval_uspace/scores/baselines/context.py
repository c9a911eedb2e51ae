"""What the methods of one `uspace score` command share in one run folder."""

from argparse import ArgumentTypeError, Namespace
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from lm_eval_uspace.grading.grader import Grader
from lm_eval_uspace.model.options import parse_args
from lm_eval_uspace.scores.baselines.trace_refs import choose_traces
from lm_eval_uspace.sources.source import Source, source_class
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.shard import Shard
from lm_eval_uspace.store.verdicts import VerdictStore

if TYPE_CHECKING:
    from lm_eval_uspace.sources.recorder import Recorder


class ScoringContext:
    """The chosen traces, the command's options, and the run's model if a method asks for it."""

    def __init__(self, run: Run, cells: Sequence[Cell], options: Namespace) -> None:
        self.run = run
        self.options = options
        self.changes = parse_args(options.model_args)
        self.shard = Shard.parse(self.changes.pop("shard", None))
        self.of_others = {
            cell: cell.planned() - self.shard.ids_in(cell) if self.shard else set()
            for cell in cells
        }
        """The ids that are left to the other shards."""
        self.cases = {
            cell: [
                case for case in choose_traces(cell, options.limit) if case.item.id not in others
            ]
            for cell, others in self.of_others.items()
        }
        self._verdicts = VerdictStore([run])
        self._graders: dict[Cell, Grader] = {}

    @cached_property
    def opened(self) -> tuple[Source, Setup]:
        """The run's source, checked against its manifest. No weights are loaded yet."""
        return source_class(self.run.settings.source).reopen(self.run, self.changes)

    @property
    def recorder(self) -> "Recorder":
        """For a method that needs the weights themselves."""
        self.run.require_weights()
        recorder = self.opened[0].recorder
        assert recorder
        return recorder

    def grader(self, cell: Cell) -> Grader:
        if cell not in self._graders:
            self._graders[cell] = Grader([cell], self._verdicts, self.options.grading)
        return self._graders[cell]

    def unload(self) -> None:
        if "opened" in vars(self) and (recorder := self.opened[0].recorder):
            recorder.unload()


def whole_number(least: int, text: str) -> int:
    """The type of an option, once `least` is bound."""
    if not text.isdecimal() or int(text) < least:
        raise ArgumentTypeError(f"give a whole number, {least} or more")
    return int(text)
