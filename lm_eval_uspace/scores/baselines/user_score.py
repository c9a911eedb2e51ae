"""A user's function from a trace to a number."""

import importlib
import inspect
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from lm_eval_uspace.scores.baselines.context import ScoringContext
from lm_eval_uspace.scores.baselines.method import MethodResult, ScoringMethod
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef, choose_traces
from lm_eval_uspace.scores.registry import Score
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.stored_scores import StoredScore
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest, file_digest

# Items on which a function must repeat its stored values, for the others to be trusted.
CHECKED = 50


class UserScore(ScoringMethod):
    goes_first = True
    resumes = False  # What the function imports or reads may have changed.

    def __init__(self, scoring: ScoringContext, given: str) -> None:
        """`given` is `path/to/file.py:function` or `module:function`."""
        super().__init__(scoring)
        source, _, self.name = given.rpartition(":")
        self.scores = (Score(self.name, self.name, "A score of your own.", given),)
        if not (self.name.isidentifier() and self.name.isascii() and self.name[0] != "_"):
            raise UspaceError(f"{given} must end in a function's name that starts with a letter.")
        module = _load(source)
        try:
            self.function = getattr(module, self.name)
            inspect.signature(self.function).bind("a trace")
        except (AttributeError, TypeError, ValueError) as error:
            raise UspaceError(
                f"{source} has no function {self.name} that takes one trace. Define it as "
                f"`def {self.name}(trace):`, returning a number."
            ) from error
        file = getattr(module, "__file__", None)
        self.version = file_digest(Path(file))[:12] if file else None

    def settings(self, cell: Cell) -> Json:
        return {"function": self.name, "file_sha256": self.version}

    def outdated(self, added: StoredScore) -> bool:
        """Whether stored values, in a cell that this command leaves out, are another function's."""
        if added.settings != self.settings(added.cell):
            return True
        records = added.records()
        cases = [case for case in choose_traces(added.cell, CHECKED) if case.item.id in records]
        now = {case.item.id: [*filter(math.isfinite, r.values)] for case, r in self.compute(cases)}
        then = {case.item.id: records[case.item.id]["values"][self.name] for case in cases}
        return now != {id_: [] if value is None else [value] for id_, value in then.items()}

    def estimate(self, cases: Sequence[TraceRef]) -> str:
        return "no model needed"

    def results(self, cases: Sequence[TraceRef]) -> list[MethodResult]:
        return [self._result(self.function(case.trace())) for case in cases]

    def _result(self, value: Any) -> MethodResult:
        if value is None:
            return MethodResult(counts={"undefined": 1})
        if not hasattr(value, "__float__") or isinstance(value, str):
            raise TypeError(f"{self.name} returned a {type(value).__name__}, not a number")
        return MethodResult([float(value)])


def _load(source: str) -> ModuleType:
    try:
        if not source.endswith(".py"):
            return importlib.import_module(source)
        path = Path(source).expanduser().resolve()
        module = ModuleType(f"uspace_score_{digest(str(path))[:12]}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module  # Dataclasses look their module up there.
        # Not through the import system, whose bytecode cache can miss a quick edit.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        return module
    except Exception as error:  # It is the user's code.
        raise UspaceError(
            f"Cannot load {source} ({type(error).__name__}: {error}). Give a score as "
            "path/to/file.py:function, or as module:function for an installed module."
        ) from error
