"""The user turn of each kind of question. Scores are comparable only while these stay as they are.

The wordings are those of MMLU-Pro (Wang et al. 2024), Omni-MATH (Gao et al. 2024) and, for short
answers, Farquhar et al. (2024).
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from lm_eval_uspace.data.item import Item, Kind
from lm_eval_uspace.matching.letters import LETTERS
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

WORDINGS: dict[Kind, str] = {
    "short": "Answer the following question in a single brief but complete sentence.\n"
    "Question: {question}\nAnswer:",
    "choice": "The following are multiple choice questions (with answers){about}. Think step by "
    'step and then finish your answer with "the answer is (X)" where X is the correct letter '
    "choice.\n\nQuestion:\n{question}\nOptions:\n{options}",
    "math": "{question}\nPlease reason step by step, and put your final answer within \\boxed{}.",
}
"""Only these three names in braces are filled in. Any other braces are text."""
_FIELD = re.compile(r"\{(question|options|about)\}")
# After a letter or a brace, a word in braces is LaTeX, as in \boxed{answer}.
_LIKE_A_FIELD = re.compile(r"(?<![\w}])\{\s*[A-Za-z_]\w+\s*\}")


def worded(wording: str, question: str, options: Sequence[str] = (), subject: str = "") -> str:
    """The user turn. In a wording that has no place for options, they follow the question."""
    lines = [f"{LETTERS[index]}. {option}" for index, option in enumerate(options)]
    values = {
        "question": question if "{options}" in wording else "\n".join([question, *lines]),
        "options": "\n".join(lines),
        "about": f" about {subject}" if subject else "",
    }
    return _FIELD.sub(lambda field: values[field[1]], wording)


def is_worded(prompt: str, wording: str) -> bool:
    """Whether some question gives this prompt."""
    first, *inner, last = _FIELD.split(wording)[::2]
    place = len(first)
    for text in inner:
        if (place := prompt.find(text, place)) < 0:
            return False
        place += len(text)
    return prompt.startswith(first) and prompt[place:].endswith(last)


def check_wording(wording: object) -> str:
    """A user's own, from `prompt` in --metadata."""
    example = 'as in "Answer briefly: {question}"'
    if not isinstance(wording, str) or "{question}" not in wording:
        raise UspaceError(f"prompt must be a text with {{question}} in it, {example}.")
    if "{{" in wording:
        raise UspaceError(f"prompt has {{{{, but braces are not doubled here. Write it {example}.")
    if other := [n for n in _LIKE_A_FIELD.findall(wording) if n not in ("{question}", "{options}")]:
        raise UspaceError(
            f"prompt has {other[0]}, but only {{question}} and {{options}} are filled in. Put "
            "that text into the column `question`."
        )
    if re.search("[\b\f]", wording):
        raise UspaceError("prompt holds a control character. In JSON, write \\\\boxed for \\boxed.")
    return wording


def reworded(item: Item, wording: str) -> Item:
    return replace(item, prompt=worded(wording, item.question, item.options))


def choice_item(id_: str, question: str, gold: str, options: Sequence[str], subject: str) -> Item:
    """Only a user's own question can be without a subject."""
    prompt = worded(WORDINGS["choice"], question, options, subject)
    return Item(id_, "choice", question, prompt, gold, options=tuple(options))


def math_item(id_: str, question: str, gold: str, aliases: Sequence[str] = ()) -> Item:
    return Item(id_, "math", question, worded(WORDINGS["math"], question), gold, tuple(aliases))


def short_item(id_: str, question: str, gold: str, aliases: Sequence[str] = ()) -> Item:
    return Item(id_, "short", question, worded(WORDINGS["short"], question), gold, tuple(aliases))


def as_messages(system: str | None, turns: Sequence[str]) -> list[Json]:
    """From the user's turns and the model's, one after the other."""
    first = [{"role": "system", "content": system}] if system else []
    roles = cycle(("user", "assistant"))
    return [*first, *({"role": next(roles), "content": turn} for turn in turns)]
