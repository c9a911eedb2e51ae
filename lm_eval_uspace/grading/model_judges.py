"""The models that settle the `judge` rule's doubts: an entailment model, or any chat model."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_eval_uspace.grading.judge_protocol import Judge, JudgeQuery, as_question, yes_or_no
from lm_eval_uspace.matching.overlap import may_be_synonym
from lm_eval_uspace.model.kernels import no_cudnn_attention
from lm_eval_uspace.model.placement import choose_device
from lm_eval_uspace.model.text_model import Entailment, TextCheckpoint

# The wording of the claims, and these three, were chosen on the tuning part of benchmarks/judge.py.
LEAST_ENTAILED = 0.5
LEAST_SHARED = 0.5
"""With less of a gold's words, a text that only restates the question often seems to entail it."""
LEAST_ENTAILED_SYNONYM = 0.9
"""For an answer with less than that, if it is so brief that it may be the gold in other words."""
REPLY_TOKENS = 256
"""Enough for a chat model that explains first. One that does not stops after a few."""


@cache
def open_judge(name: str) -> Judge:
    device = choose_device(None)
    checkpoint = TextCheckpoint(name, "--judge", "float32", device)
    classifies = any("Classification" in one for one in checkpoint.config.architectures or ())
    return EntailmentJudge(checkpoint) if classifies else ChatJudge(checkpoint)


def _name(checkpoint: TextCheckpoint) -> str:
    return "{model}@{version}".format(**checkpoint.identity)


class EntailmentJudge:
    """Does the answer, as a reply to the question, entail that the gold is the answer?"""

    def __init__(self, checkpoint: TextCheckpoint) -> None:
        self.checkpoint, self.name = checkpoint, _name(checkpoint)

    @cached_property
    def entailment(self) -> Entailment:
        return Entailment(self.checkpoint)

    def __call__(self, doubts: Sequence[JudgeQuery]) -> list[tuple[bool | None, str]]:
        golds = [max(doubt.golds, key=doubt.golds.__getitem__) for doubt in doubts]
        bars = [_bar(doubt, gold) for doubt, gold in zip(doubts, golds, strict=True)]
        pairs = [claims(doubt, gold) for doubt, gold in zip(doubts, golds, strict=True)]
        asked = [*dict.fromkeys(pair for pair, bar in zip(pairs, bars, strict=True) if bar)]
        chances = dict(zip(asked, self.entailment.chances(asked), strict=True)) if asked else {}
        said: list[tuple[bool | None, str]] = []
        for gold, bar, pair in zip(golds, bars, pairs, strict=True):
            if bar is None:
                said.append((False, f'has too little of "{gold:.80}", or names another'))
                continue
            entailed, denied = chances[pair]
            reason = f'"{gold:.80}": entailed {entailed:.3f}, denied {denied:.3f}'
            said.append((entailed >= bar, reason))
        return said


def _bar(doubt: JudgeQuery, gold: str) -> float | None:
    """How likely entailment must be. None for an answer that is wrong whatever the model says."""
    if doubt.matched or doubt.golds[gold] >= LEAST_SHARED:
        return LEAST_ENTAILED
    return LEAST_ENTAILED_SYNONYM if may_be_synonym(doubt.answer, doubt.question) else None


def claims(doubt: JudgeQuery, gold: str) -> tuple[str, str]:
    """The premise and the hypothesis."""
    asked = f"Question: {doubt.question} " if doubt.question else ""
    return f"{asked}Answer: {doubt.answer.strip()}", f"The answer is {gold}."


class ChatJudge:
    """Asks for yes or no, greedily and with thinking off."""

    def __init__(self, checkpoint: TextCheckpoint) -> None:
        self.checkpoint, self.name = checkpoint, _name(checkpoint)

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        tokenizer = self.checkpoint.fetch(AutoTokenizer)
        if not tokenizer.chat_template:
            raise self.checkpoint.error("is neither an entailment model nor has a chat template")
        model = self.checkpoint.load_model(AutoModelForCausalLM, dtype="auto")
        return tokenizer, model

    def __call__(self, doubts: Sequence[JudgeQuery]) -> list[tuple[bool | None, str]]:
        return [yes_or_no(self.reply(doubt)) for doubt in doubts]

    @torch.inference_mode()
    @no_cudnn_attention()
    def reply(self, doubt: JudgeQuery) -> str:
        tokenizer, model = self.loaded
        asked = as_question(doubt)
        for special in tokenizer.all_special_tokens:  # An answer must not end the turn.
            asked = asked.replace(special, " ")
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": asked}],
            add_generation_prompt=True,
            enable_thinking=False,
            return_dict=True,
            return_tensors="pt",
        ).to(model.device)
        ids = model.generate(**prompt, max_new_tokens=REPLY_TOKENS + 1, do_sample=False)
        reply = ids[0, prompt["input_ids"].shape[1] :]
        # A reply that was cut short may have been about to take back its first word.
        if len(reply) > REPLY_TOKENS:
            return "(unfinished)"
        return str(tokenizer.decode(reply, skip_special_tokens=True))
