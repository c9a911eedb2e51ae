"""The user turn of each kind of question. Scores are comparable only while these stay as they are.

The wordings are those of MMLU-Pro (Wang et al. 2024), Omni-MATH (Gao et al. 2024) and, for short
answers, Farquhar et al. (2024).
"""

from collections.abc import Sequence

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.matching.letters import LETTERS


def choice_item(id_: str, question: str, gold: str, options: Sequence[str], subject: str) -> Item:
    """Only a user's own question can be without a subject."""
    about = f" about {subject}" if subject else ""
    lines = "\n".join(f"{LETTERS[index]}. {option}" for index, option in enumerate(options))
    prompt = (
        f"The following are multiple choice questions (with answers){about}. Think step by step "
        'and then finish your answer with "the answer is (X)" where X is the correct letter '
        f"choice.\n\nQuestion:\n{question}\nOptions:\n{lines}"
    )
    return Item(id_, "choice", question, prompt, gold, options=tuple(options))


def math_item(id_: str, question: str, gold: str, aliases: Sequence[str] = ()) -> Item:
    prompt = (
        f"{question}\nPlease reason step by step, and put your final answer within \\boxed{{}}."
    )
    return Item(id_, "math", question, prompt, gold, tuple(aliases))


def short_item(id_: str, question: str, gold: str, aliases: Sequence[str] = ()) -> Item:
    prompt = (
        "Answer the following question in a single brief but complete sentence.\n"
        f"Question: {question}\nAnswer:"
    )
    return Item(id_, "short", question, prompt, gold, tuple(aliases))
