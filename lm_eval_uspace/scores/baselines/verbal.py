"""Verbal confidence (Tian et al. 2023): ask the model how sure it is of its own answer.

The model is shown the question and its answer, and is asked in a further turn for a number from 0
to 100. `stated_confidence` reads that number out of its response. The score is negated so that
higher means more doubt: a confidence of 85 gives -0.85.
"""

import re
from collections.abc import Sequence

from lm_eval_uspace.data.prompts import Turn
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
"""The most tokens that the response may have."""

# Words that name the scale, as in "between 0 and 100". Their numbers are not the confidence.
_SCALE_MENTION = re.compile(
    r"""
    \b0%? [ ]? (to|and|-|\u2013) [ ]? 100%?  # "0 to 100" or "0%-100%"; \u2013 is an en dash
    | (/[ ]? | out[ ]of[ ]) 100\b            # "/100" or "out of 100"
    """,
    re.VERBOSE,
)
# A number that stands alone, such as "85", "-5", "99.5" or "1,000", but not the "2" of "H2O".
_NUMBER = re.compile(
    r"""
    (?<![\w.,])         # not the rest of a word or of another number
    -?\d+ (?:[.,]\d+)*
    (?!\w)              # not the start of a word
    """,
    re.VERBOSE,
)
# A number without a sign or a comma, such as "85" or "99.5".
_PLAIN_NUMBER = re.compile(r"\d+(\.\d+)?")
# What follows the number in "85%" or "85 percent".
_PERCENT_SUFFIX = re.compile(r" ?(%|percent)")
# A letter of any alphabet, or an underscore: a word character that is not a digit.
_LETTER = re.compile(r"[^\W\d]")
# A word that shows a sentence to be about confidence, as in "I am fairly sure". "confiden" covers
# both "confident" and "confidence".
_CONFIDENCE_WORD = re.compile(r"%|percent|confiden|sure\b|certain", re.IGNORECASE)


def stated_confidence(response: str) -> float | None:
    """Return the confidence from 0 to 100 that a response states, or None if it is unclear.

    For example, "85" and "I am 85% sure that it was in 1969" give 85. "Between 60 and 70" and
    "The answer is 42" give None.
    """
    # Remove phrases such as "out of 100". `subn` also returns how many there were.
    text, n_scale_mentions = _SCALE_MENTION.subn(" ", response)
    first_line = text.strip().partition("\n")[0]
    percentages = [
        match.group()
        for match in _NUMBER.finditer(text)
        if _PERCENT_SUFFIX.match(text, pos=match.end())
    ]

    if percentages:
        # A percentage is the clearest statement of confidence, so other numbers are ignored.
        candidates = percentages
    elif not _LETTER.search(first_line):
        # The first line has no words, so it should be the bare number. Later lines are ignored.
        candidates = _NUMBER.findall(first_line)
    elif n_scale_mentions > 0 or _CONFIDENCE_WORD.search(text):
        # The response is a sentence about confidence, so any number in it may be the confidence.
        candidates = _NUMBER.findall(text)
    else:
        # The response does not mention confidence, so a number in it may just repeat the answer.
        return None

    if len(set(candidates)) != 1:  # The response has no number, or several different ones.
        return None
    number = candidates[0]
    # Reject a negative number. Also reject a comma, which can mark thousands or decimals ("99,5").
    if not _PLAIN_NUMBER.fullmatch(number):
        return None
    confidence = float(number)
    # A bare "0.9" could mean either 90% or 0.9%, and "1.0" either 100% or 1%. The whole number "1"
    # is read on the scale that the prompt asks for.
    is_scale_unclear = not percentages and "." in number and 0 < confidence <= 1
    if is_scale_unclear or confidence > 100:
        return None
    return confidence


@baseline
class VerbalConfidence(ScoringMethod):
    """The baseline that asks the model to state its confidence. It needs no log-probabilities."""

    name = "verbal"
    scores = (
        Score(
            name="verbal",
            title="Verbal confidence",
            meaning="The model is asked how confident it is in its answer. The score is that "
            "confidence, from 0 to 1, negated.",
            source="After Tian et al. 2023",
        ),
    )
    passes = 1  # The number of extra passes through the model for each answer.
    group_size = 64  # The number of traces that `score_group` gets at once.

    def settings(self, cell: Cell) -> Json:
        """Return the prompt and the budget of the further turn."""
        return {"prompt": PROMPT, "budget": BUDGET}

    def estimate(self, trace_refs: Sequence[TraceRef]) -> str:
        """Describe the cost for each answer."""
        return f"1 further turn each, of up to {BUDGET} tokens"

    def check(self, trace_refs: Sequence[TraceRef]) -> None:
        """Raise `UspaceError` if the run's source cannot be rebuilt from its manifest."""
        self.scoring.open_source()

    def score_group(self, trace_refs: Sequence[TraceRef]) -> list[MethodResult | None]:
        """Ask the model for its confidence in each of these answers."""
        source, setup = self.scoring.open_source()
        traces = [trace_ref.trace() for trace_ref in trace_refs]
        # `setup.form` is the type of the prompts. Only our tasks have "user", a plain user message.
        is_builtin_task = setup.form != "user"
        conversations = [_conversation(trace, is_builtin_task=is_builtin_task) for trace in traces]
        # `short_responses` turns the thinking off, since it would use up the small `BUDGET`. The
        # argument `normally_thinks` only tells it whether this model has any thinking to turn off.
        is_reasoning_model = any(trace.thinking for trace in traces)
        responses = source.follow_ups.short_responses(
            setup, conversations, BUDGET, normally_thinks=is_reasoning_model
        )
        return [_to_result(response) for response in responses]


def _conversation(trace: Trace, *, is_builtin_task: bool) -> list[Turn]:
    """Return any earlier messages, the question, the answer, and our request for a number.

    The earlier messages are dicts with a role. The last three turns are plain strings. The source
    sends the answer as the model's turn, and the other two as the user's.
    """
    # A built-in task's prompt may hold a chat template and examples, so only its question is used.
    question = trace.item.question if is_builtin_task else trace.item.prompt
    return [*trace.item.history, question, trace.answer.strip(), PROMPT]


def _to_result(response: str | None) -> MethodResult | None:
    """Convert a response to a result. A failed request has the response None, and no result."""
    if response is None:
        return None
    confidence = stated_confidence(response)
    if confidence is None:
        # The answer gets no score. The report counts how often this happens.
        return MethodResult(counts={"no_number": 1})
    return MethodResult(values=[-confidence / 100])
