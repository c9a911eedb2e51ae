"""P(True) (Kadavath et al. 2022): ask the model whether its own answer is true."""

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
    return PROMPT.format(question=item.with_options, answer=answer)


@baseline
class PTrue(ScoringMethod):
    name = "p_true"
    scores = (
        Score(
            "p_true",
            "P(True)",
            'Minus the log-probability of "True" when the model is asked whether its answer is '
            "true.",
            "Kadavath et al. 2022",
        ),
    )
    passes, group = 1, 64

    def settings(self, cell: Cell) -> Json:
        return {"prompt": PROMPT}

    def estimate(self, cases: Sequence[TraceRef]) -> str:
        return "1 pass each, over the question and the answer without its thinking"

    def check(self, cases: Sequence[TraceRef]) -> None:
        _ = self.scoring.opened
        if why := cases[0].trace().lacks.get("first_logprob"):
            raise UspaceError(f"p_true needs log-probabilities, but {why}. Leave it out.")

    def results(self, cases: Sequence[TraceRef]) -> list[MethodResult | None]:
        (source, setup), traces = self.scoring.opened, [case.trace() for case in cases]
        questions = [question_text(trace.item, trace.answer) for trace in traces]
        thinks = any(trace.thinking for trace in traces)
        return [*map(_result, source.word_logprobs(setup, questions, "True", thinks=thinks))]


def _result(logprob: float | str | None) -> MethodResult | None:
    if isinstance(logprob, str):
        return MethodResult(counts={logprob: 1})
    return None if logprob is None else MethodResult([-logprob])
