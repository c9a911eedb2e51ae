"""Short replies that a model gives at once, without thinking first."""

from collections.abc import Sequence
from functools import partial

from lm_eval_uspace.data.prompts import as_messages
from lm_eval_uspace.model.chat import ChatFormatter
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.replay import replay
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.model.thinking import opening
from lm_eval_uspace.model.transcript import StopRules
from lm_eval_uspace.store.settings import ThinkingMarker

PLAIN_CUE = "\nReply:"
# Inside and after an empty thinking block, as these models' templates write one.
EMPTY_BLOCK = {"</think>": ("\n\n", "\n\n"), "<channel|>": ("thought\n", "")}


def encode(
    chat: ChatFormatter, marker: ThinkingMarker | None, turns: Sequence[str], word: str = ""
) -> tuple[list[int], list[int]]:
    """The prompt, with any thinking block closed, and the tokens of `word` after it.

    `turns` are the user's and the model's, in turn. Without a template they are one text.
    """
    plain, user = chat.format == "plain", "\n".join(turns)
    bare = partial(chat.tokenizer.encode, add_special_tokens=False)
    if chat.format == "magistral":
        closing = [] if marker is None else [marker.token] if marker.token else bare(marker.text)
        return chat.encode(user) + closing, bare(word)
    if plain:
        text = chat.render(user + PLAIN_CUE)
    else:
        text = chat.apply_template(as_messages(chat.system, turns))
    if marker:
        inside, after = EMPTY_BLOCK.get(marker.text, ("", ""))
        text += opening(chat, marker)
        text = text.removesuffix(inside).rstrip("\n") if inside else text
        text += inside + marker.text + after
    word = f" {word}" if plain else word
    # A word can be spelt with other tokens at the start of a text than within one.
    prompt, whole = (
        chat.tokenizer.encode(t, add_special_tokens=plain) for t in (text, text + word)
    )
    return prompt, whole[len(prompt) :] if whole[: len(prompt)] == prompt else bare(word)


def reply_logprobs(
    runner: ModelRunner, asked: Sequence[tuple[list[int], list[int]]]
) -> list[float]:
    """For each prompt and reply, the reply's log-probability."""
    jobs = [Job(prompt, StopRules(None, [], None), len(reply)) for prompt, reply in asked]
    for job, (_, reply) in zip(jobs, asked, strict=True):
        job.push_all(reply)
    if len(list(replay(runner, jobs))) < len(jobs):
        raise MemoryError("the prompt does not fit")
    return [float(job.logprob.sum(dtype=float)) for job in jobs]
