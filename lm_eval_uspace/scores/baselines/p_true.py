"""P(True) (Kadavath et al. 2022): ask the model whether its own answer is true.

The model gets a new prompt with the question and its answer, but not its thinking. The score is
minus the log-probability that its reply begins with "True".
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
    """Return the prompt that asks about one answer. It lists any options of the question.

    Any passage or earlier messages come first, since the answer cannot be judged without them.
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
    passes = 1
    group_size = 64

    def settings(self, cell: Cell) -> Json:
        """Return the prompt, which is the method's only setting."""
        return {"prompt": PROMPT}

    def estimate(self, trace_refs: Sequence[TraceRef]) -> str:
        """Describe the cost for each answer."""
        return "1 pass each, over the question and the answer without its thinking"

    def check(self, trace_refs: Sequence[TraceRef]) -> None:
        """Raise `UspaceError` if the source cannot be reopened, or gives no log-probabilities."""
        self.scoring.open_source()
        # `lacks` maps each signal that the source did not give to the reason. "first_logprob" is
        # the first token's log-probability. One trace stands for all, as they share a source.
        reason = trace_refs[0].trace().lacks.get("first_logprob")
        if reason:
            raise UspaceError(f"p_true needs log-probabilities, but {reason}. Leave it out.")

    def score_group(self, trace_refs: Sequence[TraceRef]) -> list[MethodResult | None]:
        """Ask the model about each of these answers."""
        source, setup = self.scoring.open_source()
        traces = [trace_ref.trace() for trace_ref in trace_refs]
        questions = [question_text(trace.item, trace.answer) for trace in traces]
        # The source turns the thinking off for this question, so it must know if there is any.
        thinks = any(trace.thinking for trace in traces)
        # `follow_ups` asks the run's model further questions. This gives, for each question, the
        # log-probability that the reply begins with "True".
        outcomes = source.follow_ups.word_logprobs(setup, questions, "True", thinks=thinks)
        return [_to_result(outcome) for outcome in outcomes]


def _to_result(outcome: float | str | None) -> MethodResult | None:
    """Convert what the source returned for one question.

    Args:
        outcome: The log-probability of "True", or a short name for the reason why there is none,
            or None if the request failed.
    """
    if outcome is None:
        return None
    if isinstance(outcome, str):
        return MethodResult(counts={outcome: 1})
    return MethodResult([-outcome])
