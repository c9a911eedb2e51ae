"""The registry of all scores.

A `Score` describes one score: its name, its definition and how it is computed. Our modules
add their scores to `SCORES` when they are imported, through the decorator `single_pass`, the
decorator `baseline` in `baselines/method.py`, or `register`. Users add scores through the decorator
`scorer`, or as a plugin (`plugins.py`). The registry is used to build lm-eval's results table, the
report and gates.

`compute.py` computes the values for one answer.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from lm_eval_uspace.scores import plugins
from lm_eval_uspace.scores.reserved_names import RESERVED_NAMES
from lm_eval_uspace.scores.user_formula import (
    SCORER_OPTIONS_ATTRIBUTE,
    UserFormula,
    first_paragraph,
    with_signal_check,
)
from lm_eval_uspace.store.trace import (
    Need,
    Signal,
    Trace,
)
from lm_eval_uspace.utils.console import OnceLogger
from lm_eval_uspace.utils.errors import UspaceError

# The usual values of `Score.source`: the U-Space paper, and this project.
USPACE_PAPER = "Braun et al. 2026"
OURS = "Ours"

TraceFormula = Callable[[Trace], float]
"""A function that computes a single-pass score from a trace."""
Function = TypeVar("Function", bound=Callable[..., Any])

_log_once = OnceLogger(__name__)


@dataclass(frozen=True)
class Score:
    """The description of one score: how tables name it, its definition, and what computes it."""

    name: str
    """The score's key in CSV files and in lm-eval's results."""
    title: str
    """The name that the report shows."""
    meaning: str
    """The definition that the report gives, in one sentence."""
    source: str
    """Who proposed the score. For a user's score, where it is defined, as in "From mine.py"."""
    formula: TraceFormula | None = None
    """The function that computes a single-pass score. Other scores have None."""
    needs: tuple[Need, ...] = ()
    """The signals that the formula reads. A trace that lacks one of them has no such score."""
    method: str | None = None
    """The name of the baseline that computes this score, as in `uspace score --add`, or None."""
    in_table: bool = False
    """Whether lm-eval's table has rows for the score. The report has every score."""

    @classmethod
    def from_user_formula(cls, formula: UserFormula) -> "Score":
        """Describe a user's formula as a score."""
        return cls(
            name=formula.name,
            title=formula.label,
            meaning=formula.definition,
            source=f"From {formula.source}",
            formula=formula,
            needs=formula.needs,
            in_table=True,
        )


SCORES: dict[str, Score] = {}
"""All registered scores by name, in the order of their registration."""


def register(*definitions: Score) -> tuple[str, ...]:
    """Add scores to `SCORES`, and return their names."""
    for definition in definitions:
        SCORES[definition.name] = definition
    return tuple(definition.name for definition in definitions)


def single_pass(
    title: str, source: str, *, needs: tuple[Signal, ...], in_table: bool = False
) -> Callable[[TraceFormula], TraceFormula]:
    """Return a decorator that registers a function from a trace to a number as a score.

    The function's name becomes the score's name, and the first paragraph of its docstring becomes
    its definition in the report. The arguments are the fields of `Score` with the same names.
    """

    def decorate(formula: TraceFormula) -> TraceFormula:
        definition = Score(
            name=formula.__name__,
            title=title,
            meaning=first_paragraph(formula),
            source=source,
            formula=formula,
            needs=needs,
            in_table=in_table,
        )
        register(definition)
        return formula

    return decorate


@overload
def scorer(function: Function, /, *, label: str = ..., needs: Iterable[Need] = ...) -> Function: ...
@overload
def scorer(*, label: str = ..., needs: Iterable[Need] = ...) -> Callable[[Function], Function]: ...
def scorer(function: Any = None, /, *, label: str | None = None, needs: Any = ()) -> Any:
    """Register a function as a score, for the rest of this process.

    Write `@scorer` or `@scorer(label=..., needs=...)` above the function. Its name becomes the
    score's name, and the first paragraph of its docstring becomes the definition in the report.
    Redefining the function replaces the score. Higher values must mean more likely wrong.

    Args:
        function: Takes a trace, and returns a number, or None where the score is undefined. The
            decorated function can still be called directly.
        label: How tables and plots name the score. By default, the function's name.
        needs: The signals that the function reads. Rich signals are computed only on request:
            with "topk" a trace has `topk_ids` and `topk_logprobs`, each [T, 20], and with "states"
            it has `states`, [T, d]. T is the number of generated tokens, and d is the hidden size.

    Raises:
        UspaceError: If the name is taken by one of our scores, or an argument is not valid.
    """

    def decorate(function: Function) -> Function:
        # `__name__` becomes the score's name, and the options are stored in `__dict__`. This test
        # also catches the mistake `@scorer("My label")`, which passes a string as the function.
        if not hasattr(function, "__name__") or not hasattr(function, "__dict__"):
            raise UspaceError(
                '@scorer goes above a function, and takes only keywords: @scorer(label="...").'
            )
        # Leave the options on the function, where `UserFormula` reads them.
        vars(function)[SCORER_OPTIONS_ATTRIBUTE] = {"label": label, "needs": needs}
        # The wrapper raises a clear error if it is called on a trace that lacks a rich signal.
        function = with_signal_check(function, needs)
        # While plugins.py imports a user's module, we register nothing here. The user may have
        # asked for only some of the module's functions, and those are registered afterwards.
        if not plugins.is_loading.get():
            formula = UserFormula(function, function.__name__, source="your own code")
            check_name_is_free(formula.name)
            register(Score.from_user_formula(formula))
        return function

    has_parentheses = function is None  # As in `@scorer(label=...)`, unlike a bare `@scorer`.
    return decorate if has_parentheses else decorate(function)


def check_name_is_free(name: str) -> None:
    """Raise `UspaceError` unless a user's score may have this name.

    A user's score may replace another user's score of exactly that name, but none of ours. Names
    that differ only in case clash, since a table's columns are matched without regard to case.
    """
    taken = set(RESERVED_NAMES)  # Names that tables use for other things.
    for definition in SCORES.values():
        may_be_replaced = definition.name == name and isinstance(definition.formula, UserFormula)
        if not may_be_replaced:
            taken.add(definition.name.lower())
        # A baseline's name can differ from its scores' names: "tokur" computes "tokur_total".
        if definition.method:
            taken.add(definition.method)
    if name.lower() in taken:
        raise UspaceError(f"The name {name} is taken. Give your function another.")


class _InstalledScores:
    """Adds the *installed scores* to `SCORES`, and keeps them up to date.

    These are the scores of plugins, and those listed in the environment variable `USPACE_SCORES`.

    Plugins are loaded on first use, and not when this module is imported, to avoid a circular
    import. A plugin imports `scorer` from here before it defines its functions. If a program
    imported that plugin first, we would find the plugin only half loaded.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # The values of `USPACE_SCORES` and `sys.path` at the last search. None before the first.
        self._search_state: tuple[str, ...] | None = None
        self._registered: list[Score] = []

    def refresh(self) -> None:
        """Register the installed scores, unless the search paths are the same as last time."""
        with self._lock:
            # A plugin may use the registry while it loads, which must not load the plugins again.
            if plugins.is_loading.get() or self._search_state == plugins.search_state():
                return
            formulas = list(plugins.installed_formulas())
            # Remove the previous search's scores, except any that `@scorer` has since replaced.
            for definition in self._registered:
                if SCORES.get(definition.name) is definition:
                    del SCORES[definition.name]
            self._registered = []
            for formula in formulas:
                self._register(formula)
            self._search_state = plugins.search_state()

    def _register(self, formula: UserFormula) -> None:
        """Register a formula. If another score already has its name, warn and leave it out."""
        left_out = f"The score {formula.name} of {formula.source} is left out"
        try:
            check_name_is_free(formula.name)
        except UspaceError:
            _log_once.warning(f"{left_out}: its name is taken. Its author must choose another.")
            return
        # `check_name_is_free` lets one user's score replace another, but an installed score must
        # not replace any. The same function may be registered again, though: if the user's program
        # has imported the plugin directly, then `@scorer` has registered the function already.
        earlier = SCORES[formula.name].formula if formula.name in SCORES else None
        if isinstance(earlier, UserFormula) and earlier.function is not formula.function:
            _log_once.warning(f"{left_out}: the score of that name from {earlier.source} is used.")
            return
        definition = Score.from_user_formula(formula)
        register(definition)
        self._registered.append(definition)


_installed_scores = _InstalledScores()


def all_scores() -> dict[str, Score]:
    """Register the installed scores, and return a copy of `SCORES`."""
    _installed_scores.refresh()
    return dict(SCORES)


def user_formulas() -> dict[str, UserFormula]:
    """Return the formulas of the users' scores that are registered, by name."""
    return {
        name: definition.formula
        for name, definition in all_scores().items()
        if isinstance(definition.formula, UserFormula)
    }


def automatic_score_names() -> list[str]:
    """Return the names of the scores that a run gives without `uspace score`.

    These are the single-pass scores, which have a `formula`, and the multiple-choice scores in
    choices.py, which are the only scores that set `in_table` without having a formula.
    """
    definitions = all_scores().values()
    return [score.name for score in definitions if score.formula or score.in_table]
