"""What `ask` is given, as prompts: a text, chat messages, or a list of either."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json, digest
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.prompter import Setup
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.store.streams import stream_seed

TASK = "ask"
Prompt = str | Sequence[Mapping[str, str]]
_FORMS = (
    'Pass a text, chat messages such as [{"role": "user", "content": "Why?"}], or a list of either.'
)


@dataclass(frozen=True, eq=False)
class Conversation:
    """One thing asked. Its item has no gold."""

    item: Item
    system: str | None
    turns: list[Json]
    """All messages but a leading system message."""

    def job(self, setup: Setup, seed: int) -> Job:
        chat = setup.chat
        if len(self.turns) == 1 and self.turns[0]["role"] == "user":
            ids = chat.encode(self.item.prompt)
        elif chat.format == "template":
            system = [{"role": "system", "content": self.system}] if self.system else []
            text = chat.apply_template(system + self.turns)
            ids = chat.tokenizer.encode(text, add_special_tokens=False)
        else:
            raise UspaceError(
                "This model has no chat template to lay out several turns. Pass one text."
            )
        setup.check_fit(TASK, [self.item], [ids])
        return Job.of(setup, self.item, ids, stream_seed(seed, TASK, self.item.id))


def is_one(asked: object) -> bool:
    """Whether it is one prompt, and not a list of them."""
    if isinstance(asked, str):
        return True
    if isinstance(asked, Mapping | bytes | set) or not hasattr(asked, "__iter__"):
        raise UspaceError(f"Cannot ask a {type(asked).__name__}. {_FORMS}")
    return isinstance(asked, Sequence) and bool(asked) and isinstance(asked[0], Mapping)


def conversations(prompts: Sequence[Prompt]) -> list[Conversation]:
    """An id comes from the content alone, so that the rest of the list changes no answer.

    A prompt that is repeated gets another id, and so another sample.
    """
    seen: Counter[str] = Counter()
    found = []
    for messages in map(_messages, prompts):
        name = digest([[message["role"], message["content"]] for message in messages])[:16]
        seen[name] += 1
        text = messages[-1]["content"]
        system = messages.pop(0)["content"] if messages[0]["role"] == "system" else None
        item = Item(f"{name}-{seen[name]}", "short", text, text, gold="")
        found.append(Conversation(item, system, messages))
    return found


def open_setup(spec: ModelSpec, gen_kwargs: Json, system: str | None) -> Setup:
    """A chat model ends its own answers, so it gets the largest budget, whatever it is asked."""
    setup = Setup.choose(spec, gen_kwargs, system)
    if setup.chat.format == "plain":
        return setup
    budgets = dict.fromkeys(setup.generation.budgets, max(setup.generation.budgets.values()))
    return replace(setup, generation=replace(setup.generation, budgets=budgets))


def _messages(prompt: Prompt) -> list[Json]:
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(given, Sequence) or not given or not all(map(_is_message, given)):
        raise UspaceError(f"Cannot ask {prompt!r:.80}. {_FORMS}")
    if given[-1]["role"] in ("system", "assistant") or not given[-1]["content"].strip():
        raise UspaceError(f"{prompt!r:.80} leaves nothing to answer. End it with the user's text.")
    return [dict(message) for message in given]


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )
