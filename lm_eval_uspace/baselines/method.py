"""What every added score has in common."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lm_eval_uspace.baselines.cases import Case
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.traces.cell import Cell

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    values: Sequence[float] = ()
    """In the order of the method's `scores`. Empty where they are undefined: `counts` say why."""
    counts: dict[str, int] = field(default_factory=dict)


Results = Iterator[tuple[Case, Result]]


class Method(ABC):
    name: str
    scores: tuple[str, ...]
    resumes = True

    @abstractmethod
    def settings(self, cell: Cell) -> dict[str, Any]:
        """All that changes a value, beside the run's own settings."""

    @abstractmethod
    def cost(self) -> dict[str, int]:
        """Per item, for the report: `passes`, `samples` and `labels`."""

    @abstractmethod
    def estimate(self, cases: Sequence[Case]) -> str:
        """The work that these cases still need, in words. No weights may be loaded for it."""

    @abstractmethod
    def compute(self, cases: Sequence[Case]) -> Results:
        """A case that fails is left out, so that the next command tries it again."""

    def check(self, cases: Sequence[Case]) -> None:  # noqa: B027
        """Raise now what would otherwise stop `compute` after other methods' costly work."""

    def key(self, case: Case) -> str:
        """A stored value counts only while this stays the same."""
        return case.key


def surviving(
    work: Callable[[Sequence[Case]], Sequence[T]], cases: Sequence[Case]
) -> list[tuple[Case, T]]:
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
    work: Callable[[Sequence[Case]], Sequence[T]], cases: Sequence[Case], size: int
) -> Iterator[tuple[Case, T]]:
    for start in range(0, len(cases), size):
        yield from surviving(work, cases[start : start + size])
