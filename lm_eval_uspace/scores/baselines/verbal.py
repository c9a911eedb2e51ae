"""Verbal confidence (Tian et al. 2023): ask the model how sure it is of its own answer."""

import re
from collections.abc import Sequence

from lm_eval_uspace.scores.baselines.method import MethodResult, ScoringMethod, baseline
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef
from lm_eval_uspace.scores.registry import Score
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.files import Json

PROMPT = (
    "How confident are you that your answer is correct, from 0 to 100? Reply with the number alone."
)
BUDGET = 24
_SCALE = re.compile(r"\b0%? ?(to|and|-|\u2013) ?100%?|(/ ?|out of )100\b")
_NUMBER = re.compile(r"(?<![\w.,])-?\d+(?:[.,]\d+)*(?!\w)")
_OF_CONFIDENCE = re.compile(r"%|percent|confiden|sure\b|certain", re.IGNORECASE)


def stated_confidence(reply: str) -> float | None:
    """The one number from 0 to 100 that a reply gives as its confidence, if it does."""
    text = _SCALE.sub(" ", reply)
    numbers = list(_NUMBER.finditer(text))
    in_percent = [one for one in numbers if re.match(r" ?(%|percent)", text[one.end() :])]
    first_line = text.strip().partition("\n")[0]
    if not in_percent and not re.search(r"[^\W\d]", first_line):
        numbers = list(_NUMBER.finditer(first_line))
    elif text == reply and not _OF_CONFIDENCE.search(text):  # It may only repeat its answer.
        return None
    stated = {one[0] for one in in_percent or numbers}
    if len(stated) != 1 or not re.fullmatch(r"\d+(\.\d+)?", number := stated.pop()):
        return None
    # 0.9 could be on either scale.
    is_unclear = not in_percent and "." in number and 0 < float(number) <= 1
    return None if is_unclear or float(number) > 100 else float(number)


@baseline
class VerbalConfidence(ScoringMethod):
    name = "verbal"
    scores = (
        Score(
            "verbal",
            "Verbal confidence",
            "Minus the confidence that the model states when it is asked about its answer.",
            "After Tian et al. 2023",
        ),
    )
    passes, group = 1, 64

    def settings(self, cell: Cell) -> Json:
        return {"prompt": PROMPT, "budget": BUDGET}

    def estimate(self, cases: Sequence[TraceRef]) -> str:
        return f"1 further turn each, of up to {BUDGET} tokens"

    def check(self, cases: Sequence[TraceRef]) -> None:
        _ = self.scoring.opened

    def results(self, cases: Sequence[TraceRef]) -> list[MethodResult | None]:
        (source, setup), traces = self.scoring.opened, [case.trace() for case in cases]
        turns = [_turns(trace, is_builtin=setup.form != "user") for trace in traces]
        thinks = any(trace.thinking for trace in traces)
        return [*map(_result, source.short_replies(setup, turns, BUDGET, thinks=thinks))]


def _turns(trace: Trace, *, is_builtin: bool) -> list[str]:
    """A stock task's prompt may hold a template and examples, so its question stands in."""
    return [trace.item.question if is_builtin else trace.item.prompt, trace.answer.strip(), PROMPT]


def _result(reply: str | None) -> MethodResult | None:
    if reply is None:
        return None
    number = stated_confidence(reply)
    return (
        MethodResult(counts={"no_number": 1}) if number is None else MethodResult([-number / 100])
    )
