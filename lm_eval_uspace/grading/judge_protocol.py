"""The interface between the `judge` grading rule and the models that act as its judge.

The rule (`judge.py`) turns some of the answers into `JudgeQuery` objects, which a `Judge` decides.
The default judge is an entailment (NLI) model. The other judges are chat models, local or behind a
server, and they share `judge_prompt` and `read_judge_response`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from lm_eval_uspace.matching import yes_no

# How much of a judge's response is stored with its verdict.
_MOST_QUOTED_CHARACTERS = 200


class JudgeQuery(NamedTuple):
    """One short answer for a judge to decide, which the string rule may have graded wrongly."""

    question: str
    """The question itself, without any passage that was pasted into it."""
    answer: str
    golds: dict[str, float]
    """Maps each gold that the judge is shown to its word overlap with the answer, from 0 to 1.

    The overlap is the share of the gold's words that occur in the answer. The NLI judge is stricter
    when the overlap is low.
    """
    skip_overlap_test: bool = False
    """Whether the NLI judge should skip its test of the overlap, and decide by entailment alone.

    It is True for an answer to a built-in task. It is also True if the string rule could not call
    the answer right or wrong, usually because the answer contains a gold but may not assert it.
    For the other queries, the string rule has called the answer wrong.
    """
    context: str = ""
    """The passage and the earlier turns of a conversation. Only a chat model is shown them."""


class Judge(Protocol):
    """A model that decides whether answers are right."""

    name: str
    """The model's name and version, which are stored with its verdicts."""

    def __call__(self, queries: Sequence[JudgeQuery]) -> list[tuple[bool | None, str]]:
        """Return `(correct, reason)` for each query in `queries`.

        `correct` is None if the model gives no clear verdict.
        """


def judge_prompt(query: JudgeQuery) -> str:
    """Return the prompt that asks a chat model whether an answer is right."""
    golds = ", or ".join(query.golds.keys())
    context = f"Context: {query.context}\n\n" if query.context else ""
    return (
        f"{context}Question: {query.question}\nReference answer: {golds}\n"
        f"Candidate answer: {query.answer}\n\n"
        "Does the candidate give the reference answer, in whatever words? Reply yes or no."
    )


def read_judge_response(judge_text: str) -> tuple[bool | None, str]:
    """Read a chat model's response to `judge_prompt`.

    Returns:
        `(correct, reason)`. `correct` is True for yes, False for no, and None if the response is
        unclear. `reason` quotes the response, or only its start and end if it is long.
    """
    quoted = judge_text
    if len(judge_text) > _MOST_QUOTED_CHARACTERS:
        half = _MOST_QUOTED_CHARACTERS // 2
        gap = " ... "
        start = judge_text[: half - len(gap)]  # Leave room for the gap within the limit.
        end = judge_text[-half:]
        quoted = start + gap + end
    return yes_no.final_verdict(judge_text), f"the judge replied {quoted!r}"
