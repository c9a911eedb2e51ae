"""The interface between the `judge` grading rule and the models that act as its judge.

The rule (`judge.py`) turns each doubtful answer into a `JudgeQuery`. A `Judge` decides the queries.
The judges that are chat models, local or behind a server, share `judge_prompt` and
`read_judge_response`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from lm_eval_uspace.matching import yes_no

# How much of a judge's response is stored with its verdict.
_MOST_QUOTED_CHARACTERS = 200


class JudgeQuery(NamedTuple):
    """One short answer that the string rule is unsure of, as it is shown to a judge."""

    question: str
    """The sentences that ask, without any passage."""
    answer: str
    golds: dict[str, float]
    """The one or two golds to show the judge, each with the share of its words in the answer."""
    matched: bool = False
    """Whether the answer counts as containing a gold, so that only its meaning is in doubt."""
    context: str = ""
    """The passage and the earlier turns of a conversation. Only a chat model is shown them."""


class Judge(Protocol):
    """A model that decides whether answers are right."""

    name: str
    """The model's name and version, which are stored with its verdicts."""

    def __call__(self, doubts: Sequence[JudgeQuery]) -> list[tuple[bool | None, str]]:
        """Return `(correct, reason)` for each query. `correct` is None if the model cannot say."""


def judge_prompt(query: JudgeQuery) -> str:
    """Return the prompt that asks a chat model whether an answer is right."""
    # These are the dict's keys. A chat model is not shown the shares.
    golds = ", or ".join(query.golds)
    context = f"Context: {query.context}\n\n" if query.context else ""
    return (
        f"{context}Question: {query.question}\nReference answer: {golds}\n"
        f"Candidate answer: {query.answer}\n\n"
        "Does the candidate give the reference answer, in whatever words? Reply yes or no."
    )


def read_judge_response(judge_text: str) -> tuple[bool | None, str]:
    """Read a chat model's response to `judge_prompt`.

    Returns:
        Whether the model said yes, or None if its response is unclear; and the reason to store,
        which quotes the response. Only the start and the end of a long response are quoted.
    """
    quoted = judge_text
    if len(judge_text) > _MOST_QUOTED_CHARACTERS:
        half = _MOST_QUOTED_CHARACTERS // 2
        gap = " ... "
        quoted = judge_text[: half - len(gap)] + gap + judge_text[-half:]
    return yes_no.final_verdict(judge_text), f"the judge replied {quoted!r}"
