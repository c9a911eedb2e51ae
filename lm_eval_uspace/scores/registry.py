"""The registry of all scores, and `score`, which computes the single-pass scores of an answer.

A `Score` describes one kind of score: its name, its definition and how it is computed. Our modules
add theirs to `SCORES` when they are imported, through the decorator `single_pass`, the decorator
`baseline` in `baselines/method.py`, or `register`. Users add theirs through the decorator `scorer`,
or as a plugin (`plugins.py`). lm-eval's table, the report and gates read the registry.

`Scores`, in the plural, holds the values for one answer.
"""

import logging
import math
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, overload

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.scores import plugins
from lm_eval_uspace.scores.absence import why_absent
from lm_eval_uspace.scores.reserved_names import RESERVED_NAMES
from lm_eval_uspace.scores.user_formula import (
    MARK,
    FormulaError,
    UserFormula,
    first_paragraph,
    with_signal_check,
)
from lm_eval_uspace.sources.chat.ending import ending_of
from lm_eval_uspace.sources.chat.live import live_trace
from lm_eval_uspace.store.trace import (
    AnswerOrigin,
    Need,
    Signal,
    Trace,
)
from lm_eval_uspace.utils.console import OnceLogger
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

# The usual values of `Score.source`: the U-Space paper, and this project.
PAPER = "Braun et al. 2026"
OURS = "Ours"

TraceFormula = Callable[[Trace], float]
"""A function that computes a single-pass score from a trace."""
Function = TypeVar("Function", bound=Callable[..., Any])

logger = logging.getLogger(__name__)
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
    """Who proposed the score."""
    formula: TraceFormula | None = None
    """The function that computes a single-pass score. Other scores have None."""
    needs: tuple[Need, ...] = ()
    """The signals that the formula reads. A trace that lacks one of them has no such score."""
    method: str | None = None
    """For a baseline's score, the method's name in `uspace score --add`. Others have None."""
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
    """Make a function from a trace to a number a score, for the rest of this process.

    Write `@scorer` or `@scorer(label=..., needs=...)` above the function. Its name becomes the
    score's name, and the first paragraph of its docstring becomes the definition in the report.
    Defining it again replaces the score. Higher values must mean more likely wrong.

    Args:
        function: Returns a number, or None where the score is undefined. You can still call it.
        label: How tables and plots name the score. By default, the function's name.
        needs: Further signals that the function reads. With "topk" a trace has `topk_ids` and
            `topk_logprobs`, each [T, 20], and with "states" it has `states`, [T, d].

    Raises:
        UspaceError: If the name is taken by one of our scores, or an argument is not valid.
    """

    def decorate(function: Function) -> Function:
        if not hasattr(function, "__name__") or not hasattr(function, "__dict__"):
            raise UspaceError(
                '@scorer goes above a function, and takes only keywords: @scorer(label="...").'
            )
        # Leave the options on the function, where `UserFormula` reads them.
        vars(function)[MARK] = {"label": label, "needs": needs}
        # A direct call on a trace that lacks a rich signal then gives a clear error.
        function = with_signal_check(function, needs)
        # If we are loading the function's module, the loader decides which functions to register.
        if not plugins.is_loading.get():
            formula = UserFormula(function, function.__name__, source="your own code")
            check_name_is_free(formula.name)
            register(Score.from_user_formula(formula))
        return function

    return decorate if function is None else decorate(function)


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
        if definition.method:  # `--add` also takes a baseline's own name, such as "tokur".
            taken.add(definition.method)
    if name.lower() in taken:
        raise UspaceError(f"The name {name} is taken. Give your function another.")


class _InstalledScores:
    """Keeps the scores of plugins in `SCORES`.

    Plugins load on first use. Loading them when this module is imported would fail for a program
    that imports a plugin first. That plugin imports `scorer` from here before it defines its
    functions, so we would find it half loaded.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._search_state: tuple[str, ...] | None = None
        self._registered: list[Score] = []

    def refresh(self) -> None:
        """Register the installed scores, unless the places to look in are the same as last time."""
        with self._lock:
            # A plugin may use the registry while it loads, which must not load the plugins again.
            if plugins.is_loading.get() or self._search_state == plugins.search_state():
                return
            formulas = list(plugins.installed_formulas())
            # Remove those of the last search, except any that `@scorer` has since replaced.
            for definition in self._registered:
                if SCORES.get(definition.name) is definition:
                    del SCORES[definition.name]
            self._registered = []
            for formula in formulas:
                self._register(formula)
            self._search_state = plugins.search_state()

    def _register(self, formula: UserFormula) -> None:
        """Register a formula, or warn that its name is taken. The first to take a name keeps it."""
        left_out = f"The score {formula.name} of {formula.source} is left out"
        try:
            check_name_is_free(formula.name)
        except UspaceError:
            _log_once.warning(f"{left_out}: its name is taken. Its author must choose another.")
            return
        earlier = SCORES[formula.name].formula if formula.name in SCORES else None
        # A program that imports a plugin has registered the same function through `scorer`.
        if isinstance(earlier, UserFormula) and earlier.function is not formula.function:
            _log_once.warning(f"{left_out}: the score of that name from {earlier.source} is used.")
            return
        definition = Score.from_user_formula(formula)
        register(definition)
        self._registered.append(definition)


_installed_scores = _InstalledScores()


def all_scores() -> dict[str, Score]:
    """Return a copy of `SCORES`, once the scores of all plugins are in it."""
    _installed_scores.refresh()
    return dict(SCORES)


def user_formulas() -> dict[str, UserFormula]:
    """Return the formulas of the users' scores that are registered, by name."""
    return {
        name: definition.formula
        for name, definition in all_scores().items()
        if isinstance(definition.formula, UserFormula)
    }


def free_scores() -> list[str]:
    """Return the names of the scores that a run gives at no further cost.

    These are the single-pass scores, including users' registered ones, and the multiple-choice
    scores. The latter have no formula, but are in lm-eval's table.
    """
    definitions = all_scores().values()
    return [score.name for score in definitions if score.formula or score.in_table]


class Scores(dict[str, float]):
    """One answer's scores by name, with the facts about the answer that a gate checks.

    `scores.copy()` and `scores | {"mine": 0.3}` keep those facts. `dict(scores)` has only the
    numbers.
    """

    status = "scored"
    """The answer's status: `scored`, or why it cannot be graded."""
    origin: AnswerOrigin | None = None
    """The model and settings that produced the answer, if known."""
    item: Item | None = None
    """The item that was answered."""
    absent: Mapping[str, str] = {}
    """The registered scores that the answer does not have, each with the reason."""
    versions: Mapping[str, str] = {}
    """For each user's score among the values, the version of the formula that computed it."""

    def copy(self) -> "Scores":
        """Return a copy with the same scores and the same attributes."""
        copied = Scores(self)
        vars(copied).update(vars(self))
        return copied

    def __or__(self, other: Any) -> Any:
        merged = self.copy()
        merged.update(other)
        return merged


def score(trace: Trace | Json | Any) -> Scores:
    """Compute every score of one answer that needs no further forward pass.

    Args:
        trace: A trace, from a run's `traces()` or a reply's `trace`. It can also be a server's chat
            completion, as a dict or as the `openai` library's object.

    Returns:
        The scores by name. All but `length` are NaN without usable signals. A score that
        the answer's source cannot give, such as `ulens` under `lens=off`, is not among them.
        Nor is a user's score whose formula fails. `scores.absent` has the reasons.
    """
    if not isinstance(trace, Trace):
        trace = live_trace(trace)
    return compute_scores(trace, all_scores().values())


def compute_scores(trace: Trace, definitions: Iterable[Score]) -> Scores:
    """Compute the given scores of one trace. Those without a formula are passed over."""
    # "non_finite" means that the model's outputs were NaN or infinite.
    has_signals = trace.finish != "non_finite" and len(trace.token_ids) > 0
    scores = Scores()
    absent = {}
    versions = {}
    for definition in definitions:
        name, formula = definition.name, definition.formula
        if formula is None:
            continue
        if not all(trace.has(signal) for signal in definition.needs):
            reason = why_absent(name, definition.needs, trace)
            if reason:
                absent[name] = reason
            continue
        if isinstance(formula, UserFormula):
            if trace.is_void:  # There is no answer for it to read.
                continue
            versions[name] = formula.version
        try:
            is_computable = has_signals or name == "length"  # The length needs no signals.
            scores[name] = formula(trace) if is_computable else math.nan
        except FormulaError as error:
            # A formula need not cope with an unfinished answer, which is never graded.
            if not trace.fault:
                absent[name] = str(error)
                _warn_of_failure(name, versions[name], error)

    # `fault` is the status of a trace without an answer to grade, such as "truncated", or None.
    if trace.fault:
        scores.status = trace.fault
    elif trace.answer.strip():
        scores.status = "scored"
    else:
        scores.status = "no_answer"
    if trace.origin:
        # A gate also checks whether this answer has thinking, and how its tokens end, since a
        # server can change either with no change of settings.
        scores.origin = replace(trace.origin, thinks=trace.thinking, ending=ending_of(trace))
    scores.item = trace.item
    scores.absent = absent
    scores.versions = versions
    return scores


_reported_failures: set[tuple[str, str, type]] = set()


def _warn_of_failure(name: str, version: str, error: FormulaError) -> None:
    """Warn once for each formula and type of error. Its text could differ for every answer."""
    failure = (name, version, type(error.__cause__))
    if failure not in _reported_failures:
        _reported_failures.add(failure)
        logger.warning("The score %s has no value where its formula fails: %s.", name, error)


def absent_scores(trace: Trace) -> dict[str, str]:
    """Return the scores that lack a signal in this trace, as a dict from name to reason."""
    reasons = {name: why_absent(name, score.needs, trace) for name, score in all_scores().items()}
    return {name: reason for name, reason in reasons.items() if reason}


def absence_sentences(absent: Mapping[str, str]) -> list[str]:
    """Describe the result of `absent_scores` to a user, in one sentence for each reason."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in absent.items():
        names_by_reason.setdefault(reason, []).append(name)
    return [
        f"There is no {', '.join(names)}: {reason}." for reason, names in names_by_reason.items()
    ]
