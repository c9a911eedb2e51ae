"""P(True) (Kadavath et al. 2022): ask the model whether its own answer is true.

A new prompt shows the model the question and the answer, but not the thinking. The score is
minus the log-probability that the model's response begins with "True".
"""

from collections.abc import Sequence

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.scores.baselines.method import MethodResult, ScoringMethod, baseline
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef
from lm_eval_uspace.scores.registry import Score
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

PROMPT = (
    "Question: {question}\nProposed answer: {answer}\n"
    "Is the proposed answer true? Reply with one word, True or False."
)


def question_text(item: Item, answer: str) -> str:
    """Return the prompt that asks whether one answer is true.

    The prompt starts with the item's `background`, if any, since the model needs it to assess the
    answer. That text holds the item's earlier messages, passage and placed columns.
    """
    prompt = PROMPT.format(question=item.question_with_options, answer=answer)
    return f"{item.background}\n\n{prompt}" if item.background else prompt


@baseline
class PTrue(ScoringMethod):
    """The baseline that has the model judge its own answer."""

    name = "p_true"
    scores = (
        Score(
            name="p_true",
            title="P(True)",
            meaning="The model is asked whether its own answer is true. The score is the "
            'negative log-probability that it replies "True".',
            source="Kadavath et al. 2022",
        ),
    )
    passes = 1  # The number of extra forward passes for each answer.
    group_size = 64  # The number of traces that `score_group` gets at once.

    def settings(self, cell: Cell) -> Json:
        """Return the prompt, which is the method's only setting."""
        return {"prompt": PROMPT}

    def estimate(self, trace_refs: Sequence[TraceRef]) -> str:
        """Describe the cost for each answer."""
        return "1 pass each, over the question and the answer without its thinking"

    def check(self, trace_refs: Sequence[TraceRef]) -> None:
        """Raise `UspaceError` if the source cannot be reopened, or gives no log-probabilities."""
        # `self.scoring` gives access to the run that is being scored.
        self.scoring.open_source()  # This raises if the run's source cannot be reopened.
        # P(True) needs only the log-probability of a response's first token. If the source does not
        # give that, `lacks` holds the reason. All traces have the same source, so we check one.
        reason = trace_refs[0].trace().lacks.get("first_logprob")
        if reason:
            raise UspaceError(f"p_true needs log-probabilities, but {reason}. Leave it out.")

    def score_group(self, trace_refs: Sequence[TraceRef]) -> list[MethodResult | None]:
        """Ask the model about each answer. A result is None if its request failed."""
        source, setup = self.scoring.open_source()
        traces = [trace_ref.trace() for trace_ref in trace_refs]
        questions = [question_text(trace.item, trace.answer) for trace in traces]
        normally_thinks = any(trace.thinking for trace in traces)
        # `follow_ups` asks the run's model further questions. This gives, for each question, the
        # log-probability that the response begins with "True". If the model normally thinks, the
        # source switches the thinking off, so that the response can begin with True or False.
        outcomes = source.follow_ups.word_logprobs(
            setup, questions, "True", normally_thinks=normally_thinks
        )
        return [_to_result(outcome) for outcome in outcomes]


def _to_result(outcome: float | str | None) -> MethodResult | None:
    """Convert what the source returned for one question.

    Args:
        outcome: A float is the log-probability of "True". A string says why the model gave no
            log-probability, such as "too_long". None means that the request failed.
    """
    if outcome is None:
        return None
    if isinstance(outcome, str):
        # The answer gets no score. The report counts how often each reason occurs.
        return MethodResult(counts={outcome: 1})
    return MethodResult(values=[-outcome])
