"""The registry of all scores, and `score`, which computes the single-pass scores of an answer.

A `Score` describes one kind of score: its name, its definition and how it is computed. Modules add
theirs to `SCORES` when they are imported, through the decorator `single_pass`, the decorator
`baseline` in `baselines/method.py`, or `register`. lm-eval's table, the report and gates read it.

`Scores`, in the plural, holds the values for one answer.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.sources.chat.live import live_trace
from lm_eval_uspace.store.trace import AnswerOrigin, Signal, Trace
from lm_eval_uspace.utils.files import Json

if TYPE_CHECKING:  # Only for an annotation: that module imports this one.
    from lm_eval_uspace.scores.baselines.method import ScoringMethod

# The usual values of `Score.source`: the U-Space paper, and this project.
PAPER = "Braun et al. 2026"
OURS = "Ours"

TraceFormula = Callable[[Trace], float]
"""A function that computes a single-pass score from a trace."""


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
    needs: tuple[Signal, ...] = ()
    """The signals that the formula reads. A trace that lacks one of them has no such score."""
    method: "type[ScoringMethod] | None" = None
    """The class that `uspace score` runs to compute a baseline. Other scores have None."""
    in_table: bool = False
    """Whether lm-eval's table has rows for the score. The report has every score."""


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
        docstring = formula.__doc__ or ""
        first_paragraph = docstring.partition("\n\n")[0]
        definition = Score(
            name=formula.__name__,
            title=title,
            meaning=" ".join(first_paragraph.split()),
            source=source,
            formula=formula,
            needs=needs,
            in_table=in_table,
        )
        register(definition)
        return formula

    return decorate


def free_scores() -> list[str]:
    """Return the names of the scores that a run gives at no further cost.

    These are the single-pass scores and the multiple-choice scores. The latter have no formula,
    but are in lm-eval's table.
    """
    return [
        name for name, definition in SCORES.items() if definition.formula or definition.in_table
    ]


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
    """
    if not isinstance(trace, Trace):
        trace = live_trace(trace)
    has_signals = trace.finish != "non_finite" and len(trace.token_ids) > 0

    scores = Scores()
    for name, definition in SCORES.items():
        if definition.formula is None:
            continue
        if not all(trace.has(signal) for signal in definition.needs):
            continue
        if has_signals or name == "length":
            scores[name] = definition.formula(trace)
        else:
            scores[name] = math.nan

    if trace.fault:
        scores.status = trace.fault
    elif trace.answer.strip():
        scores.status = "scored"
    else:
        scores.status = "no_answer"
    scores.origin = replace(trace.origin, thinks=trace.thinking) if trace.origin else None
    scores.item = trace.item
    return scores


def absent_scores(trace: Trace) -> dict[str, str]:
    """Return the scores that the trace's source cannot give, as a dict from name to reason."""
    # A refused or faulty completion has no answer at all, which its status already says. Nor has
    # one whose budget ended inside hidden thinking.
    if trace.is_void or (trace.finish == "length" and not trace.text):
        return {}
    reasons = {}
    for name, definition in SCORES.items():
        for signal in definition.needs:
            if signal in trace.lacks:
                reasons[name] = trace.lacks[signal]
    return reasons


def absence_sentences(absent: Mapping[str, str]) -> list[str]:
    """Describe the result of `absent_scores` to a user, in one sentence for each reason."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in absent.items():
        names_by_reason.setdefault(reason, []).append(name)
    return [
        f"There is no {', '.join(names)}: {reason}." for reason, names in names_by_reason.items()
    ]
