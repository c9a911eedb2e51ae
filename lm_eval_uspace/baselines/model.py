"""The model of an existing run, opened only if a method needs it."""

from collections.abc import Callable
from functools import cached_property

from lm_eval_uspace.engine.self_test import LocalEngine
from lm_eval_uspace.models.setup import Setup
from lm_eval_uspace.recorder import Runner
from lm_eval_uspace.traces.run import Run


class RunModel:
    def __init__(self, run: Run, reopen: Callable[[Run], tuple[Runner, Setup]]) -> None:
        self.run = run
        self._reopen = reopen

    @cached_property
    def opened(self) -> tuple[Runner, Setup]:
        """Checked against the run's manifest. The weights are not yet loaded."""
        return self._reopen(self.run)

    @property
    def runner(self) -> Runner:
        return self.opened[0]

    @property
    def setup(self) -> Setup:
        return self.opened[1]

    def engine(self) -> LocalEngine:
        """Do not keep it: sampling with vLLM needs the weights to be freed."""
        return self.runner.engine(self.run)

    def fits(self, tokens: int) -> bool:
        context = self.setup.subject.context
        return context is None or tokens <= context

    def unload(self) -> None:
        if "opened" in vars(self):
            self.runner.unload()
