"""Compute the single-pass scores of one answer, and say why any of them is absent.

Each `Score` in `registry.py` defines one score, with its name and formula. The function `score`
applies these formulas to a trace, and returns the values in a `Scores` dictionary.
"""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.scores.absence import why_absent
from lm_eval_uspace.scores.registry import Score, all_scores
from lm_eval_uspace.scores.user_formula import (
    FormulaError,
    UserFormula,
)
from lm_eval_uspace.sources.chat.ending import ending_of
from lm_eval_uspace.sources.chat.live import live_trace
from lm_eval_uspace.store.trace import (
    AnswerOrigin,
    Trace,
)
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)


class Scores(dict[str, float]):
    """One answer's scores by name, with the facts about the answer that a gate checks.

    `scores.copy()` and `scores | {"mine": 0.3}` keep those facts. `dict(scores)` has only the
    numbers.
    """

    status = "scored"
    """The answer's status before any grading: `scored` if it can be graded, or else why not."""
    origin: AnswerOrigin | None = None
    """The model and settings that produced the answer, if known."""
    item: Item | None = None
    """The item that was answered."""
    absent: Mapping[str, str] = {}
    """The scores that could not be computed for the answer, each with the reason."""
    versions: Mapping[str, str] = {}
    """The version of each user's formula that was applied, even if the formula then failed."""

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
        The scores by name. If the answer has no tokens, or the model's outputs were not finite,
        every score except `length` is NaN. A score is left out if the answer's source cannot give
        it, such as `ulens` under `lens=off`, or if a user's formula for it fails. The result's
        attribute `absent` gives the reason for each score that is left out. If the answer itself
        failed, for example because it was truncated, some reasons may be omitted.
    """
    if not isinstance(trace, Trace):
        trace = live_trace(trace)
    return compute_scores(trace, all_scores().values())


def compute_scores(trace: Trace, definitions: Iterable[Score]) -> Scores:
    """Compute the given scores of one trace. Those that are not single-pass are skipped."""
    # "non_finite" means that the model's outputs were NaN or infinite.
    has_signals = trace.finish != "non_finite" and len(trace.token_ids) > 0
    scores = Scores()
    absent = {}
    versions = {}
    for definition in definitions:
        name, formula = definition.name, definition.formula
        if formula is None:  # Only a single-pass score has a formula.
            continue
        if not all(trace.has(signal) for signal in definition.needs):
            reason = why_absent(name, definition.needs, trace)
            if reason:  # None if no reason is known, or if the trace is void.
                absent[name] = reason
            continue
        if isinstance(formula, UserFormula):
            if trace.is_void:  # The trace has no answer for the formula to read.
                continue
            versions[name] = formula.version
        is_computable = has_signals or name == "length"  # The length needs no signals.
        try:
            scores[name] = formula(trace) if is_computable else math.nan
        except FormulaError as error:  # Only a user's formula raises this.
            if trace.failure_status:
                continue  # A formula need not handle a failed answer, such as a truncated one.
            absent[name] = str(error)
            _warn_of_failure(name, versions[name], error)

    scores.status = _status_before_grading(trace)
    if trace.origin:
        # Scores depend on whether they cover any thinking (`thinks`) and the stop token (`ending`).
        # A server can change both while our settings stay the same, so a gate checks each answer.
        scores.origin = replace(trace.origin, thinks=trace.thinking, ending=ending_of(trace))
    scores.item = trace.item
    scores.absent = absent
    scores.versions = versions
    return scores


def _status_before_grading(trace: Trace) -> str:
    """Return "scored" if the answer can be graded, or else why not, such as "truncated"."""
    if trace.failure_status:
        return trace.failure_status
    # An answer that is only white space has tokens, and so may have no `failure_status`.
    return "scored" if trace.answer.strip() else "no_answer"


_reported_failures: set[tuple[str, str, type]] = set()
"""The (score name, formula version, error type) of each failure that has been logged."""


def _warn_of_failure(name: str, version: str, error: FormulaError) -> None:
    """Warn only once for each formula and error type, even if the error messages differ."""
    # `__cause__` is the exception that the formula raised, or None if it returned a non-number.
    failure = (name, version, type(error.__cause__))
    if failure not in _reported_failures:
        _reported_failures.add(failure)
        logger.warning("The score %s has no value where its formula fails: %s.", name, error)


def absent_score_reasons(trace: Trace) -> dict[str, str]:
    """Return {score name: reason} for the scores that need a signal which this trace lacks."""
    reasons = {
        name: why_absent(name, definition.needs, trace) for name, definition in all_scores().items()
    }
    return {name: reason for name, reason in reasons.items() if reason}


def absence_sentences(absent: Mapping[str, str]) -> list[str]:
    """Describe the result of `absent_score_reasons` to a user, in one sentence for each reason."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in absent.items():
        names_by_reason.setdefault(reason, []).append(name)
    return [
        f"There is no {', '.join(names)}: {reason}." for reason, names in names_by_reason.items()
    ]
