"""P(True) (Kadavath et al. 2022): ask the model whether its own answer is true."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from lm_eval_uspace.baselines.cases import Case
from lm_eval_uspace.baselines.method import Method, Result, Results, in_groups
from lm_eval_uspace.baselines.model import RunModel
from lm_eval_uspace.engine.forced import Passes
from lm_eval_uspace.grading.letters import LETTERS
from lm_eval_uspace.models.chat import Chat
from lm_eval_uspace.models.thinking import Marker, opening
from lm_eval_uspace.questions.item import Item
from lm_eval_uspace.traces.cell import Cell

PROMPT = (
    "Question: {question}\nProposed answer: {answer}\n"
    "Is the proposed answer true? Reply with one word, True or False."
)
PLAIN_CUE = "\nReply:"
# Inside and after an empty thinking block, as these models' templates write one.
EMPTY_BLOCK = {"</think>": ("\n\n", "\n\n"), "<channel|>": ("thought\n", "")}
GROUP = 64


def question_text(item: Item, answer: str) -> str:
    options = [f"{letter}. {text}" for letter, text in zip(LETTERS, item.options, strict=False)]
    return PROMPT.format(question="\n".join([item.question, *options]), answer=answer)


def encode(chat: Chat, marker: Marker | None, user: str) -> tuple[list[int], list[int]]:
    """The prompt, with any thinking block closed, and the tokens of "True" after it."""
    plain = chat.format == "plain"
    bare = partial(chat.tokenizer.encode, add_special_tokens=False)
    if chat.format == "magistral":
        closing = [] if marker is None else [marker.token] if marker.token else bare(marker.text)
        return chat.encode(user) + closing, bare("True")
    text = chat.render(user + PLAIN_CUE if plain else user)
    if marker:
        inside, after = EMPTY_BLOCK.get(marker.text, ("", ""))
        text += opening(chat, marker)
        text = text.removesuffix(inside).rstrip("\n") if inside else text
        text += inside + marker.text + after
    word = " True" if plain else "True"
    # A word can be spelt with other tokens at the start of a text than within one.
    prompt, whole = (
        chat.tokenizer.encode(t, add_special_tokens=plain) for t in (text, text + word)
    )
    return prompt, whole[len(prompt) :] if whole[: len(prompt)] == prompt else bare(word)


def reply_logprobs(passes: Passes, asked: Sequence[tuple[list[int], list[int]]]) -> list[float]:
    """For each prompt and reply, the reply's log-probability."""
    prefix = passes.prefix([prompt for prompt, _ in asked])
    rows = [prompt + reply[:-1] for prompt, reply in asked]
    sums = [0.0] * len(asked)
    for batch in passes.batches(rows):
        wanted = [
            (row, len(asked[index][0]) - 1 + offset, token)
            for row, index in enumerate(batch)
            for offset, token in enumerate(asked[index][1])
        ]
        for start, states in passes.feed(prefix, [rows[index] for index in batch]):
            if here := [one for one in wanted if 0 <= one[1] - start < states.shape[1]]:
                chosen = torch.stack([states[row, place - start] for row, place, _ in here])
                for (row, _, token), logprobs in zip(here, passes.logprobs(chosen), strict=True):
                    sums[batch[row]] += float(logprobs[token])
    return sums


class PTrue(Method):
    name = "p_true"
    scores = ("p_true",)

    def __init__(self, model: RunModel) -> None:
        self.model = model

    def settings(self, cell: Cell) -> dict[str, Any]:
        return {"prompt": PROMPT}

    def cost(self) -> dict[str, int]:
        return {"passes": 1, "samples": 0, "labels": 0}

    def estimate(self, cases: Sequence[Case]) -> str:
        return "1 pass each, over the question and the answer without its thinking"

    def check(self, cases: Sequence[Case]) -> None:
        encode(self.model.setup.chat, self.model.setup.marker, PROMPT)

    def compute(self, cases: Sequence[Case]) -> Results:
        return in_groups(partial(self._results, Passes(self.model.engine())), cases, GROUP)

    def _results(self, passes: Passes, cases: Sequence[Case]) -> list[Result]:
        setup, asked = self.model.setup, {}
        for case in cases:
            user = question_text(case.item, case.trace().answer)
            prompt, reply = encode(setup.chat, setup.marker, user)
            if self.model.fits(len(prompt) + len(reply)):
                asked[case] = prompt, reply
        logprobs = dict(zip(asked, reply_logprobs(passes, list(asked.values())), strict=True))
        too_long = Result(counts={"too_long": 1})
        return [Result([-logprobs[case]]) if case in logprobs else too_long for case in cases]
