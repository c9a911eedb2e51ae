"""What every added score has in common."""

import logging
from abc import ABC, abstractmethod
from argparse import _ArgumentGroup
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from lm_eval_uspace.scores.baselines.context import ScoringContext
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef
from lm_eval_uspace.scores.registry import SCORES, Score, register
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.stored_scores import ADDED, StoredScore
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class MethodResult:
    values: Sequence[float] = ()
    """In the order of the method's `scores`. Empty where they are undefined: `counts` say why."""
    counts: dict[str, int] = field(default_factory=dict)


Results = Iterator[tuple[TraceRef, MethodResult]]


class ScoringMethod(ABC):
    """One way to score the finished traces of a run. Making one loads no weights."""

    name: str
    scores: tuple[Score, ...] = ()
    passes = 0
    """Further forward passes for each item."""
    group = 1
    """How many cases `results` gets at once."""
    sampled = False
    """Whether it reads `SampleSet`. It then runs after the model has been freed."""
    supervised = False
    goes_first = False
    """For a method that is free, or can tell only from the loaded weights that it cannot run."""
    resumes = True
    root = ADDED

    def __init__(self, scoring: ScoringContext) -> None:
        self.scoring = scoring
        self.options = scoring.options

    @classmethod  # noqa: B027
    def add_arguments(cls, group: _ArgumentGroup) -> None:
        """Its own options of `uspace score`."""

    @abstractmethod
    def settings(self, cell: Cell) -> Json:
        """All that changes a value, beside the run's own settings."""

    @abstractmethod
    def estimate(self, cases: Sequence[TraceRef]) -> str:
        """The work that these cases still need, in words. No weights may be loaded for it."""

    def compute(self, cases: Sequence[TraceRef]) -> Results:
        """A case that fails is left out, so that the next command tries it again."""
        return ((case, one) for case, one in in_groups(self.results, cases, self.group) if one)

    def results(self, cases: Sequence[TraceRef]) -> Sequence[MethodResult | None]:
        """For one group, with None where a request failed. A method writes this, or `compute`."""
        raise NotImplementedError

    def value_names(self) -> list[str]:
        """The names of a result's values."""
        return [score.name for score in self.scores]

    def check(self, cases: Sequence[TraceRef]) -> None:  # noqa: B027
        """Raise now what would otherwise stop `compute` after other methods' costly work."""

    def outdated(self, added: StoredScore) -> bool:
        """Whether its values in a cell that this command leaves out must go."""
        return False

    def key(self, case: TraceRef) -> str:
        """A stored value counts only while this stays the same."""
        return case.key


def baseline(method: type[ScoringMethod]) -> type[ScoringMethod]:
    """A decorator that registers a method's scores."""
    register(*(replace(score, method=method) for score in method.scores))
    return method


def baselines() -> dict[str, type[ScoringMethod]]:
    """By the name that `--add` takes."""
    return {score.method.name: score.method for score in SCORES.values() if score.method}


def surviving(
    work: Callable[[Sequence[TraceRef]], Sequence[T]], cases: Sequence[TraceRef]
) -> list[tuple[TraceRef, T]]:
    """Each case with its result. If the group fails, only the cases that fail alone are lost."""
    try:
        return list(zip(cases, work(cases), strict=True))
    except UspaceError:
        raise
    except Exception as error:  # A model, or a user's function, can fail in any way.
        if len(cases) == 1:
            logger.warning("Skipping %s: %s: %s", cases[0].name, type(error).__name__, error)
            return []
    # Outside the handler, whose traceback would keep the failed group's tensors alive.
    return [pair for case in cases for pair in surviving(work, [case])]


def in_groups(
    work: Callable[[Sequence[TraceRef]], Sequence[T]], cases: Sequence[TraceRef], size: int
) -> Iterator[tuple[TraceRef, T]]:
    for start in range(0, len(cases), size):
        yield from surviving(work, cases[start : start + size])
