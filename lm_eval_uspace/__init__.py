"""Length-controlled evaluation of uncertainty scores, as a plugin for lm-evaluation-harness.

The names in `__all__` are the public interface. Submodules may change in any release.

Each public name is imported on first use, so that a program that only reads a run folder never
waits for torch or lm-eval. The imports under `TYPE_CHECKING` are for editors and type checkers.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.4.0"

__all__ = [
    "UspaceError",
    "analyze",
    "auprc",
    "aurc",
    "auroc",
    "compare",
    "grade",
    "interval",
    "join_chunks",
    "length_controlled",
    "load_answers",
    "load_gate",
    "load_model",
    "load_runs",
    "prr",
    "register",
    "score",
    "scorer",
]

_MODULE_BY_NAME = {
    "UspaceError": "utils.errors",
    "analyze": "report.api",
    "auprc": "analysis.stats",
    "aurc": "analysis.stats",
    "auroc": "analysis.stats",
    "compare": "analysis.stats",
    "grade": "grading.rules",
    "interval": "analysis.stats",
    "join_chunks": "sources.chat.streaming",
    "length_controlled": "analysis.stats",
    "load_answers": "analysis.export",
    "load_gate": "analysis.gate",
    "load_model": "api.model",
    "load_runs": "store.run",
    "prr": "analysis.stats",
    "register": "harness.startup",
    "score": "scores.compute",
    "scorer": "scores.registry",
}

if TYPE_CHECKING:
    from lm_eval_uspace.analysis.export import load_answers
    from lm_eval_uspace.analysis.gate import load_gate
    from lm_eval_uspace.analysis.stats import (
        auprc,
        aurc,
        auroc,
        compare,
        interval,
        length_controlled,
        prr,
    )
    from lm_eval_uspace.api.model import load_model
    from lm_eval_uspace.grading.rules import grade
    from lm_eval_uspace.harness.startup import register
    from lm_eval_uspace.report.api import analyze
    from lm_eval_uspace.scores.compute import score
    from lm_eval_uspace.scores.registry import scorer
    from lm_eval_uspace.sources.chat.streaming import join_chunks
    from lm_eval_uspace.store.run import load_runs
    from lm_eval_uspace.utils.errors import UspaceError
else:
    # This function is hidden from type checkers. If they saw a module-level `__getattr__`, they
    # would accept any attribute of the package, even a misspelt one.
    def __getattr__(name: str) -> object:
        """Import and return a public name. Python calls this for a name that the module lacks."""
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(f"{__name__}.{_MODULE_BY_NAME[name]}")
        return getattr(module, name)


def __dir__() -> list[str]:
    """List the module's names, so that tab completion offers those that are not yet imported."""
    return sorted([*globals(), *__all__])
