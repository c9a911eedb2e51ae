"""What the methods of one `uspace score` command share in one run folder."""

from argparse import ArgumentTypeError, Namespace
from collections.abc import Sequence
from functools import cached_property

from lm_eval_uspace.grading.task_verdicts import cell_rule
from lm_eval_uspace.model.loading import choose_device
from lm_eval_uspace.model.options import parse_args
from lm_eval_uspace.model.prompter import Setup
from lm_eval_uspace.scores.baselines.cases import choose_cases
from lm_eval_uspace.sources.chat.client import ARGS
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.requests import Requests
from lm_eval_uspace.sources.server import ServerModel
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run


class Scoring:
    """The chosen traces, the command's options, and the run's model if a method asks for it."""

    def __init__(self, run: Run, cells: Sequence[Cell], options: Namespace) -> None:
        self.run = run
        self.options = options
        self.cases = {cell: choose_cases(cell, options.limit) for cell in cells}
        self._rules: dict[Cell, str] = {}
        self.changes = parse_args(options.model_args)
        self.device = choose_device(self.changes.get("device"))

    @cached_property
    def opened(self) -> tuple[Recorder, Setup]:
        """Checked against the run's manifest. The weights are not yet loaded."""
        return Recorder.reopen(self.run, **{k: v for k, v in self.changes.items() if k not in ARGS})

    @property
    def has_weights(self) -> bool:
        return "model_args" in self.run.manifest

    @cached_property
    def served(self) -> tuple[ServerModel, Requests] | None:
        """The server of an `uspace-api` run, unless its weights are to do the work."""
        if self.run.engine.get("name") != "api" or (
            self.has_weights and "base_url" not in self.changes
        ):
            return None
        return ServerModel.reopen(self.run, **self.changes)

    @property
    def recorder(self) -> Recorder:
        return self.opened[0]

    @property
    def setup(self) -> Setup:
        return self.opened[1]

    def fits(self, tokens: int) -> bool:
        context = self.setup.spec.context
        return context is None or tokens <= context

    def rule(self, cell: Cell) -> str:
        if cell not in self._rules:
            self._rules[cell] = cell_rule(cell, self.options.grading)
        return self._rules[cell]

    def unload(self) -> None:
        if "opened" in vars(self):
            self.recorder.unload()


def whole_number(least: int, text: str) -> int:
    """The type of an option, once `least` is bound."""
    if not text.isdecimal() or int(text) < least:
        raise ArgumentTypeError(f"give a whole number, {least} or more")
    return int(text)
