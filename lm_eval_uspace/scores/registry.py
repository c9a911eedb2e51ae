"""The one registry of scores. Each states what it is and what it needs, beside its formula."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.sources.chat.live import live_trace
from lm_eval_uspace.store.trace import AnswerOrigin, Signal, Trace
from lm_eval_uspace.utils.files import Json

if TYPE_CHECKING:
    from lm_eval_uspace.scores.baselines.method import ScoringMethod

PAPER, OURS = "Braun et al. 2026", "Ours"
TraceFormula = Callable[[Trace], float]


@dataclass(frozen=True)
class Score:
    """One score, as the tables name it and the report defines it."""

    name: str
    """Its key in CSV files and in lm-eval's results."""
    title: str
    meaning: str
    """One sentence."""
    source: str
    """Who proposed it."""
    formula: TraceFormula | None = None
    """For a score that needs only the trace."""
    needs: tuple[Signal, ...] = ()
    """What the formula reads. An answer whose source lacks one of these has no such score."""
    method: "type[ScoringMethod] | None" = None
    """For a score that needs further passes, what `uspace score` runs."""
    in_table: bool = False
    """Whether lm-eval's table has rows for it. The report has every score."""


SCORES: dict[str, Score] = {}


def register(*scores: Score) -> tuple[str, ...]:
    """Returns their names."""
    SCORES.update({one.name: one for one in scores})
    return tuple(one.name for one in scores)


def single_pass(
    title: str, source: str, *, needs: tuple[Signal, ...], in_table: bool = False
) -> Callable[[TraceFormula], TraceFormula]:
    """A decorator that registers a function from a trace to a number, under its own name.

    The first paragraph of its docstring is its definition in the report.
    """

    def decorate(formula: TraceFormula) -> TraceFormula:
        meaning = " ".join((formula.__doc__ or "").partition("\n\n")[0].split())
        register(Score(formula.__name__, title, meaning, source, formula, needs, in_table=in_table))
        return formula

    return decorate


def free_scores() -> list[str]:
    """Those that come with every run that can give them, at no further cost."""
    return [name for name, one in SCORES.items() if one.formula or one.in_table]


class Scores(dict[str, float]):
    """One answer's scores by name. It also remembers its answer, so that a gate can check it.

    So does `scores | {"mine": 0.3}`, while `dict(scores)` is only the numbers.
    """

    status = "scored"
    origin: AnswerOrigin | None = None
    item: Item | None = None

    def copy(self) -> "Scores":
        copied = Scores(self)
        vars(copied).update(vars(self))
        return copied

    def __or__(self, more: Any) -> Any:
        joined = self.copy()
        joined.update(more)
        return joined


def score(trace: Trace | Json | Any) -> Scores:
    """Every score that needs no further forward pass.

    Args:
        trace: From a run's `traces()`, or a reply's `trace`. Or a server's chat completion, as a
            dict or as the `openai` library's object.

    Returns:
        The scores by name. All but `length` are NaN without usable signals. A score that
        the answer's source cannot give, such as `ulens` under `lens=off`, is not among them.
    """
    if not isinstance(trace, Trace):
        trace = live_trace(trace)
    has_signals = trace.finish != "non_finite" and len(trace.token_ids) > 0
    scores = Scores()
    for name, one in SCORES.items():
        if one.formula and all(map(trace.has, one.needs)):
            scores[name] = one.formula(trace) if has_signals or name == "length" else math.nan
    scores.status = trace.fault or ("scored" if trace.answer.strip() else "no_answer")
    scores.origin = trace.origin and replace(trace.origin, thinks=trace.thinking)
    scores.item = trace.item
    return scores


def absent_scores(trace: Trace) -> dict[str, str]:
    """Those that the trace's source cannot give, each with the reason."""
    if trace.is_void:  # It has no answer, which its status says.
        return {}
    needs = ((name, signal) for name, one in SCORES.items() for signal in one.needs)
    return {name: trace.lacks[signal] for name, signal in needs if signal in trace.lacks}


def absence_sentences(absent: Mapping[str, str]) -> list[str]:
    """One for each reason."""
    return [
        f"There is no {', '.join(name for name in absent if absent[name] == reason)}: {reason}."
        for reason in dict.fromkeys(absent.values())
    ]
