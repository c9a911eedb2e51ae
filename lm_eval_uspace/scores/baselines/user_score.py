"""A score that a user writes as a Python function from a trace to a number.

`uspace score --add my_file.py:my_function` creates a `UserScore`, which loads the function and
calls it on each chosen trace. The function may return None where the score is undefined.
"""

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

TRACES_TO_RECHECK = 50
"""On how many of a cell's traces a function must repeat its values for the rest to be trusted."""


class UserScore(ScoringMethod):
    """The method that runs a user's function. The score takes the function's name.

    Args:
        scoring: The context of the command.
        reference: Where the function is, as `path/to/file.py:function` or `module:function`.

    Raises:
        UspaceError: If the function cannot be loaded, or cannot be called with one argument.
    """

    goes_first = True
    resumes = False  # What the function imports or reads may have changed since the last command.

    def __init__(self, scoring: ScoringContext, reference: str) -> None:
        super().__init__(scoring)
        location, _, name = reference.rpartition(":")
        if not name.isidentifier() or not name.isascii() or name.startswith("_"):
            raise UspaceError(
                f"{reference} must end in a function's name that starts with a letter."
            )
        self.name = name
        self.scores = (
            Score(name=name, title=name, meaning="A score of your own.", source=reference),
        )

        module = _load_module(location)
        try:
            self.function = getattr(module, name)
            # `bind` raises unless the function takes one argument. It does not call the function.
            inspect.signature(self.function).bind("a trace")
        except (AttributeError, TypeError, ValueError) as error:
            raise UspaceError(
                f"{location} has no function {name} that takes one trace. Define it as "
                f"`def {name}(trace):`, returning a number."
            ) from error
        file = getattr(module, "__file__", None)
        self.file_hash = file_digest(Path(file))[:12] if file else None

    def settings(self, cell: Cell) -> Json:
        """Return the function's name, and a hash of the file that defines it."""
        return {"function": self.name, "file_sha256": self.file_hash}

    def is_outdated(self, stored: StoredScore) -> bool:
        """Return whether a cell's stored values come from another version of the function.

        A function can change while its file stays the same, through what it imports or reads. So
        it is also run again on some of the cell's traces, and must give the stored values.
        """
        if stored.settings != self.settings(stored.cell):
            return True
        records = stored.records()
        chosen = choose_traces(stored.cell, TRACES_TO_RECHECK)
        trace_refs = [trace_ref for trace_ref in chosen if trace_ref.item.id in records]

        stored_values = {}
        for trace_ref in trace_refs:
            stored_values[trace_ref.item.id] = records[trace_ref.item.id]["values"][self.name]

        current_values = {}
        for trace_ref, result in self.compute(trace_refs):
            # A value that is undefined or not finite would be stored as None.
            is_defined = len(result.values) > 0 and math.isfinite(result.values[0])
            current_values[trace_ref.item.id] = result.values[0] if is_defined else None
        return current_values != stored_values

    def estimate(self, trace_refs: Sequence[TraceRef]) -> str:
        """Say that the score costs no forward pass."""
        return "no model needed"

    def score_group(self, trace_refs: Sequence[TraceRef]) -> list[MethodResult]:
        """Call the user's function on each trace."""
        return [self._to_result(self.function(trace_ref.trace())) for trace_ref in trace_refs]

    def _to_result(self, value: Any) -> MethodResult:
        """Convert what the function returned. Any type of number will do, such as a tensor."""
        if value is None:
            return MethodResult(counts={"undefined": 1})
        # NumPy's strings have `__float__` too, and must not be taken for numbers.
        if not hasattr(value, "__float__") or isinstance(value, str):
            raise TypeError(f"{self.name} returned a {type(value).__name__}, not a number")
        return MethodResult([float(value)])


def _load_module(location: str) -> ModuleType:
    """Import an installed module by its name, or run a `.py` file as a new module."""
    try:
        if not location.endswith(".py"):
            return importlib.import_module(location)
        path = Path(location).expanduser().resolve()
        module = ModuleType(f"uspace_score_{digest(str(path))[:12]}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module  # Dataclasses look their module up there.
        # The file is run directly, since the import system's bytecode cache can miss a quick edit.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        return module
    except Exception as error:  # The user's code can fail in any way.
        raise UspaceError(
            f"Cannot load {location} ({type(error).__name__}: {error}). Give a score as "
            "path/to/file.py:function, or as module:function for an installed module."
        ) from error
