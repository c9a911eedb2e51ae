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
    """Return the prompt that asks whether one answer is true.

    A multiple-choice question is shown with its options. The item's `background`, which is its
    earlier messages, passage and placed columns, comes first, since judging the answer needs it.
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
        # `self.scoring` gives access to the run that is being scored. This call is made only
        # because it raises if the run's source cannot be reopened.
        self.scoring.open_source()
        # `lacks` maps each missing signal to the reason why it is missing. "first_logprob" is the
        # first token's log-probability. All traces have the same source, so we check only one.
        reason = trace_refs[0].trace().lacks.get("first_logprob")
        if reason:
            raise UspaceError(f"p_true needs log-probabilities, but {reason}. Leave it out.")

    def score_group(self, trace_refs: Sequence[TraceRef]) -> list[MethodResult | None]:
        """Ask the model about each of these answers."""
        source, setup = self.scoring.open_source()
        traces = [trace_ref.trace() for trace_ref in trace_refs]
        questions = [question_text(trace.item, trace.answer) for trace in traces]
        # If the model normally thinks, the source must turn thinking off for these questions.
        thinks = any(trace.thinking for trace in traces)
        # `follow_ups` asks the run's model further questions. This gives, for each question, the
        # log-probability that the reply begins with "True".
        outcomes = source.follow_ups.word_logprobs(setup, questions, "True", thinks=thinks)
        return [_to_result(outcome) for outcome in outcomes]


def _to_result(outcome: float | str | None) -> MethodResult | None:
    """Convert what the source returned for one question.

    Args:
        outcome: The log-probability of "True". If there is none, it is a string that names the
            reason, such as "too_long", or None if the request failed.
    """
    if outcome is None:
        return None
    if isinstance(outcome, str):
        # The answer gets no score. The report counts how often each reason occurs.
        return MethodResult(counts={outcome: 1})
    return MethodResult(values=[-outcome])
