"""`ScoringMethod`, the base class of everything that computes new values for stored traces.

Baselines, studies and a user's own score are all methods. `ScoringPlan` in `plan.py` drives them.
It calls `estimate` to print the cost and `check` to fail early, and then stores what `compute`
yields. Traces are passed as `TraceRef`s, which are light references that load a trace on demand.

A new baseline subclasses `ScoringMethod`, and is registered with the decorator `baseline`.
"""

import logging
from abc import ABC, abstractmethod
from argparse import _ArgumentGroup
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from lm_eval_uspace.scores.baselines.context import ScoringContext
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef
from lm_eval_uspace.scores.registry import Score, register
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.stored_scores import ADDED_SCORES_FOLDER, StoredScore
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class MethodResult:
    """What a method computed for one trace."""

    values: Sequence[float] = ()
    """The values, in the order of `value_names`. Empty if they are undefined for this trace."""
    counts: dict[str, int] = field(default_factory=dict)
    """How often each named event occurred. The report sums these counts over the items.

    If `values` is empty, a count can give the reason, as in `{"too_few_samples": 1}`.
    """


TraceResults = Iterator[tuple[TraceRef, MethodResult]]
"""Traces with their results, which are stored one by one as they come."""


class ScoringMethod(ABC):
    """Computes new values for the stored traces of a run. Creating a method loads no weights.

    A subclass implements `settings`, `estimate`, and either `score_group` or `compute`.
    """

    name: str
    """The name that `--add` takes. It also names the method's folder under `root`."""
    scores: tuple[Score, ...] = ()
    """The scores that the method gives."""
    passes = 0
    """The number of extra forward passes that the method needs for each item."""
    group_size = 1
    """How many traces `score_group` gets at once."""
    needs_samples = False
    """Whether the method needs extra sampled answers for each item.

    Such a method runs last, after the run's model has generated the samples. That model is unloaded
    first, because the method loads a model of its own to compare the samples.
    """
    is_supervised = False
    """Whether the method is fitted on the verdicts of other items."""
    runs_first = False
    """Whether to run before the other methods.

    Set this if the method is quick, or if it may fail as soon as the weights are loaded. The user
    then sees the error at once, and not after the other methods have run for hours.
    """
    reuses_stored_values = True
    """Whether stored values are reused. If not, every command computes them again."""
    root = ADDED_SCORES_FOLDER
    """The subfolder of a cell that holds the results: "added", or "studies" for a study."""

    def __init__(self, scoring: ScoringContext) -> None:
        self.scoring = scoring
        self.options = scoring.options

    @classmethod  # noqa: B027 (empty but not abstract, since overriding it is optional)
    def add_arguments(cls, group: _ArgumentGroup) -> None:
        """Add the method's own options to `uspace score`. By default it has none."""

    @abstractmethod
    def settings(self, cell: Cell) -> Json:
        """Return everything that affects the method's values, apart from the run's own settings.

        A cell's results are stored under a hash of these settings. Compare `key`, which hashes
        the inputs of one trace's result.
        """

    @abstractmethod
    def estimate(self, trace_refs: Sequence[TraceRef]) -> str:
        """Describe in words the work that these traces need. This must not load any weights."""

    def compute(self, trace_refs: Sequence[TraceRef]) -> TraceResults:
        """Yield each trace with its result.

        If scoring a trace fails, the trace is left out, so that the next command tries it again.
        """
        for trace_ref, result in in_groups(self.score_group, trace_refs, self.group_size):
            if result is not None:
                yield trace_ref, result

    def score_group(self, trace_refs: Sequence[TraceRef]) -> Sequence[MethodResult | None]:
        """Return a result for each trace of one group.

        A result is None if the method asked the model about that trace and the request broke off.

        Only the default `compute` calls this, so a subclass that replaces `compute` can omit it.
        """
        raise NotImplementedError

    def value_names(self) -> list[str]:
        """Return the names of the values in a result."""
        return [score.name for score in self.scores]

    def check(self, trace_refs: Sequence[TraceRef]) -> None:  # noqa: B027
        """Raise an error if `compute` is sure to fail. This runs before any scoring starts."""

    def is_outdated(self, stored: StoredScore) -> bool:
        """Return whether this method's stored values for a cell differ from what it would give now.

        For example, a user edits a score's formula and then scores only one task again. The cells
        of the other tasks still hold the old formula's values. `ScoringPlan` calls this for each
        cell that it skips, and hides outdated values so that reports do not mix old and new.

        Only the method for a user's own score overrides this.
        """
        return False

    def key(self, trace_ref: TraceRef) -> str:
        """Return a hash of a result's inputs. A stored result is reused if its hash is the same.

        By default, the inputs are the trace's item, prompt and generated tokens.
        """
        return trace_ref.key


_BASELINE_CLASSES: dict[str, type[ScoringMethod]] = {}


def baseline(method: type[ScoringMethod]) -> type[ScoringMethod]:
    """Register a method's class and its scores, so that `uspace score` offers the method."""
    _BASELINE_CLASSES[method.name] = method
    for score in method.scores:
        register(replace(score, method=method.name))
    return method


def baselines() -> dict[str, type[ScoringMethod]]:
    """Return the registered baseline methods, by the name that `--add` takes."""
    return dict(_BASELINE_CLASSES)


def in_groups(
    work: Callable[[Sequence[TraceRef]], Sequence[T]], trace_refs: Sequence[TraceRef], size: int
) -> Iterator[tuple[TraceRef, T]]:
    """Call `work` on `size` traces at a time, and yield each trace with its result.

    A trace on which `work` fails is skipped with a warning. However, an `UspaceError` is raised
    to the caller, since it reports a problem that the user must fix.
    """
    for start in range(0, len(trace_refs), size):
        yield from _run_group(work, trace_refs[start : start + size])


def one_at_a_time(
    work: Callable[[TraceRef], T], trace_refs: Sequence[TraceRef]
) -> Iterator[tuple[TraceRef, T]]:
    """Yield each trace with the result of `work`. Errors are handled as in `in_groups`."""
    return in_groups(lambda group: [work(trace_ref) for trace_ref in group], trace_refs, size=1)


def _run_group(
    work: Callable[[Sequence[TraceRef]], Sequence[T]], trace_refs: Sequence[TraceRef]
) -> list[tuple[TraceRef, T]]:
    """Call `work` on one group. If that fails, retry each trace alone and skip the failures."""
    try:
        return list(zip(trace_refs, work(trace_refs), strict=True))
    except UspaceError:
        raise
    except Exception as error:  # A model, or a user's function, can fail in any way.
        if len(trace_refs) == 1:
            logger.warning("Skipping %s: %s: %s", trace_refs[0].name, type(error).__name__, error)
            return []

    # Retry outside the `except` block. Inside it, the error's traceback would keep the group's
    # tensors in memory.
    results = []
    for trace_ref in trace_refs:
        results += _run_group(work, [trace_ref])
    return results
