"""Length-controlled evaluation of uncertainty scores, as a plugin for lm-evaluation-harness.

The names in `__all__` are the public interface. Submodules may change in any release.
"""

from importlib import import_module
from typing import Any

# Imported on first use, so that reading a run folder never waits for torch or lm-eval.
_PUBLIC = {
    "UspaceError": "utils.errors",
    "register": "harness.startup",
    "grade": "grading.rules",
    "load_model": "api.model",
    "load_gate": "analysis.gate",
    "load_runs": "store.run",
    "score": "scores.registry",
    "auroc": "analysis.stats",
    "auprc": "analysis.stats",
    "aurc": "analysis.stats",
    "prr": "analysis.stats",
    "length_controlled": "analysis.stats",
    "interval": "analysis.stats",
    "compare": "analysis.stats",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_PUBLIC[name]}"), name)
