"""The judges that run on local weights: an entailment model, or any chat model.

The `judge` grading rule (`judge.py`) hands a judge short answers, each as a `JudgeQuery`. These are
answers that the string rule left undecided, and rejected answers that may paraphrase a gold. A
judge returns `(correct, reason)` for each query, where `correct` is None if it cannot say. A
judge's weights load when they are first needed.

An entailment model, or NLI (natural language inference) model, takes two texts: a *premise* and a
*hypothesis*. It gives the probabilities that the premise entails, or contradicts, the hypothesis.
"""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_eval_uspace.grading.judge_protocol import (
    Judge,
    JudgeQuery,
    judge_prompt,
    read_judge_response,
)
from lm_eval_uspace.matching.overlap import may_be_synonym
from lm_eval_uspace.model.kernels import no_cudnn_attention
from lm_eval_uspace.model.placement import choose_device
from lm_eval_uspace.model.text_model import EntailmentModel, HelperCheckpoint

# These three thresholds, and the wording in `claims`, were tuned on human-graded TriviaQA answers
# (`benchmarks/judge.py --part tuning`).
LEAST_ENTAILED = 0.5
"""The probability of entailment at or above which an answer is right."""
LEAST_SHARED = 0.5
"""The share of a gold's words that an answer must contain to pass the *overlap test*.

Without this test, NLI models often accept an answer that only restates the question.
"""
LEAST_ENTAILED_SYNONYM = 0.9
"""The probability that an answer needs if it fails the overlap test, but may be a synonym."""
CHAT_BUDGET = 256
"""A chat judge's budget. It leaves room for a model to explain before it says yes or no."""

# How much of a gold is quoted in a verdict's reason.
_MOST_QUOTED_CHARACTERS = 80


@cache
def open_judge(name: str) -> Judge:
    """Return the judge for a model's name or folder. Any classifier is taken to be an NLI model."""
    device = choose_device(None)  # The first GPU, or the CPU if there is no GPU.
    # Only an NLI model runs in this dtype. A chat model runs in the dtype in which it was saved.
    checkpoint = HelperCheckpoint(name, option="--judge", dtype="float32", device=device)
    # The config names the model's class, such as BartForSequenceClassification.
    class_names = checkpoint.config.architectures or ()
    is_classifier = any("Classification" in class_name for class_name in class_names)
    return EntailmentJudge(checkpoint) if is_classifier else ChatJudge(checkpoint)


def _name_with_version(checkpoint: HelperCheckpoint) -> str:
    return f"{checkpoint.identity['model']}@{checkpoint.identity['version']}"


class EntailmentJudge:
    """A judge that asks an NLI model whether the question and its answer entail the gold."""

    def __init__(self, checkpoint: HelperCheckpoint) -> None:
        self.checkpoint = checkpoint
        self.name = _name_with_version(checkpoint)

    @cached_property
    def entailment(self) -> EntailmentModel:
        """The loaded NLI model."""
        return EntailmentModel(self.checkpoint)

    def __call__(self, queries: Sequence[JudgeQuery]) -> list[tuple[bool | None, str]]:
        """Judge each query's answer against its `_closest_gold`."""
        probabilities = self._probabilities(queries)
        verdicts: list[tuple[bool | None, str]] = []
        for query in queries:
            gold = _closest_gold(query)
            quoted_gold = f'"{gold[:_MOST_QUOTED_CHARACTERS]}"'
            threshold = _threshold(query, gold)
            if threshold is None:
                # The model is not asked. The answer has too few of the gold's words, and cannot be
                # a synonym, for example because it names a different person or place.
                verdicts.append((False, f"has too little of {quoted_gold}, or names another"))
                continue
            # The probability of contradiction is only quoted in the reason, and decides nothing.
            p_entailed, p_contradicted = probabilities[claims(query, gold)]
            reason = f"{quoted_gold}: entailed {p_entailed:.3f}, denied {p_contradicted:.3f}"
            verdicts.append((p_entailed >= threshold, reason))
        return verdicts

    def _probabilities(
        self, queries: Sequence[JudgeQuery]
    ) -> dict[tuple[str, str], tuple[float, float]]:
        """Run the model once on each distinct (premise, hypothesis) that a verdict depends on.

        Returns:
            The probabilities of entailment and of contradiction for each such pair.
        """
        pairs = []
        for query in queries:
            gold = _closest_gold(query)
            if _threshold(query, gold) is not None:
                pairs.append(claims(query, gold))
        if not pairs:
            return {}
        distinct_pairs = list(dict.fromkeys(pairs))
        return dict(zip(distinct_pairs, self.entailment.probabilities(distinct_pairs), strict=True))


def _closest_gold(query: JudgeQuery) -> str:
    """Return the gold with the largest share of its words in the answer."""
    share_by_gold = query.golds  # Maps each gold to the share of its words that the answer has.
    return max(share_by_gold, key=lambda gold: share_by_gold[gold])


def _threshold(query: JudgeQuery, gold: str) -> float | None:
    """Return the entailment probability that an answer needs, or None to reject it outright."""
    # The overlap test is skipped for answers to a built-in task, and for undecided answers. An
    # undecided answer usually contains a gold, and the doubt is only whether it asserts that gold.
    if query.skip_overlap_test:
        return LEAST_ENTAILED
    passes_overlap_test = query.golds[gold] >= LEAST_SHARED
    if passes_overlap_test:
        return LEAST_ENTAILED
    # An answer may be a synonym, as "car" is of "automobile", if it has only a few words that are
    # not in the question, and none of them is a name or a number.
    if may_be_synonym(query.answer, query.question):
        return LEAST_ENTAILED_SYNONYM
    return None


def claims(query: JudgeQuery, gold: str) -> tuple[str, str]:
    """Return the premise and the hypothesis for the NLI model.

    The premise leaves out the question's passage, which would entail the gold even if the answer
    is wrong.
    """
    question = f"Question: {query.question} " if query.question else ""
    return f"{question}Answer: {query.answer.strip()}", f"The answer is {gold}."


class ChatJudge:
    """A judge that asks a chat model for yes or no, greedily and with thinking off."""

    def __init__(self, checkpoint: HelperCheckpoint) -> None:
        self.checkpoint = checkpoint
        self.name = _name_with_version(checkpoint)

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        """The tokenizer and the loaded model."""
        tokenizer = self.checkpoint.fetch(AutoTokenizer)
        # `open_judge` takes any model that is no classifier for a chat model, without checking.
        if not tokenizer.chat_template:
            raise self.checkpoint.error("is neither an entailment model nor has a chat template")
        return tokenizer, self.checkpoint.load_model(AutoModelForCausalLM, dtype="auto")

    def __call__(self, queries: Sequence[JudgeQuery]) -> list[tuple[bool | None, str]]:
        """Ask the model about each answer in turn."""
        return [read_judge_response(self.reply(query)) for query in queries]

    # cuDNN's attention kernel is turned off, since it repeats a slow set-up at every step.
    @torch.inference_mode()
    @no_cudnn_attention()
    def reply(self, query: JudgeQuery) -> str:
        """Return the model's response to the question of whether this answer is right."""
        tokenizer, model = self.loaded
        message = judge_prompt(query)
        # The message quotes the answer, in which a text such as `<|im_end|>` would end the turn.
        for special_token in tokenizer.all_special_tokens:
            message = message.replace(special_token, " ")
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": message}],
            add_generation_prompt=True,
            enable_thinking=False,
            return_dict=True,
            return_tensors="pt",
        ).to(model.device)
        # Allowing one extra token shows whether the response would exceed the budget.
        output_ids = model.generate(**prompt, max_new_tokens=CHAT_BUDGET + 1, do_sample=False)
        prompt_length = prompt["input_ids"].shape[1]
        response_ids = output_ids[0, prompt_length:]
        if len(response_ids) > CHAT_BUDGET:
            # A truncated response might have gone on to reverse its yes or no. This placeholder
            # contains neither word, so `read_judge_response` gives `correct=None`.
            return "(unfinished)"
        return str(tokenizer.decode(response_ids, skip_special_tokens=True))
