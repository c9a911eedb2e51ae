"""A setup applied to one model: its prompts as token ids, and the rules that end its answers."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.model.chat import ChatFormatter
from lm_eval_uspace.model.generation import choose_generation
from lm_eval_uspace.model.hf_compat import prompt_room
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.model.thinking import SWITCHES
from lm_eval_uspace.model.transcript import StopRules
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json


def choose_setup(
    spec: ModelSpec, gen_kwargs: Json, system: str | None = None, context: int | None = None
) -> Setup:
    """For our own tasks. Default budgets take at most half of `context`, or of the model's."""
    chat, marker = spec.chat(system)
    own, context = spec.checkpoint_generation, context or spec.context
    return Setup(choose_generation(gen_kwargs, spec.options, own, chat, marker, context), system)


class PromptEncoder:
    """Turns items into prompts for one model under one setup. It loads no weights."""

    def __init__(self, spec: ModelSpec, setup: Setup) -> None:
        self.spec, self.setup, self.generation = spec, setup, setup.generation
        self.is_raw = setup.form == "raw"
        """Whether a stock task makes the prompts, and lm-eval's `hf` model sets the rules."""
        if self.is_raw:
            self.chat, self.marker = (
                ChatFormatter(spec.tokenizer, "task", setup.template_args),
                setup.marker,
            )
        else:
            self.chat, self.marker = spec.chat(setup.system)
        self.rules = StopRules(
            spec.tokenizer,
            self.generation.stop_tokens,
            self.marker,
            self.generation.think_budget,
            verbatim=setup.form != "user",
            closing=self.generation.closing,
        )
        self._encoded: dict[str, list[int]] = {}

    @property
    def thinking_unsure(self) -> bool:
        """Whether it runs as a model that does not think only because its template shows none."""
        said = self.spec.options.thinking is not None or any(
            name in (self.spec.options.chat_template_args or {}) for name in SWITCHES
        )
        return self.marker is None and not said and not self.is_raw

    def encode(self, item: Item, messages: list[Json] | None = None) -> list[int]:
        """The prompt's ids. `messages` stand in for an item that is more than one user turn."""
        if messages:
            chat = self.spec.chat()[0] if self.is_raw else self.chat
            if chat.format != "template":
                raise UspaceError(
                    f"{self.spec.name} has no chat template for several turns. Pass one text."
                )
            return list(
                chat.tokenizer.encode(chat.apply_template(messages), add_special_tokens=False)
            )
        if item.prompt not in self._encoded:
            ids = self.chat.encode(item.prompt)
            room = prompt_room(self.spec, self.setup) if self.is_raw else len(ids)
            self._encoded[item.prompt] = ids[-room:]
        return self._encoded[item.prompt]

    @cached_property
    def stop_token(self) -> int:
        """The stop token that the template puts after a reply, or else the tokenizer's own."""
        tokenizer, stops = self.spec.tokenizer, self.rules.stop_tokens
        after = ""
        if self.chat.format == "template":
            with suppress(UspaceError):
                after = self.chat.render("Why?", "Because.").partition("Because.")[2]
        likely = [*tokenizer.encode(after, add_special_tokens=False), tokenizer.eos_token_id]
        return int(next((token for token in likely if token in stops), min(stops)))

    def given_answer(self, text: str) -> list[int]:
        """The tokens of a text as a finished answer, which ends in a stop token or string."""
        tokens = list(self.spec.tokenizer.encode(text, add_special_tokens=False))
        if early := self.rules.stop_tokens & set(tokens[:-1]):
            raise UspaceError(
                f"The text goes on after {self.rules.piece(min(early))!r}, which ends an answer. "
                "Remove that, or read the parts apart."
            )
        stop_strings = tuple(self.generation.stop_strings["short"])
        has_ended = self.rules.stop_tokens & set(tokens[-1:]) or text.endswith(stop_strings)
        return tokens if has_ended else [*tokens, self.stop_token]

    def check_fit(self, task: str, items: Sequence[Item], prompts: Sequence[list[int]]) -> None:
        """A prompt that does not fit is an error, never cut."""
        context, budgets = self.spec.context, self.generation.budgets
        for kind in {item.kind for item in items}:
            self._check_room_to_answer(budgets[kind])
        sizes = [(len(ids), item) for ids, item in zip(prompts, items, strict=True)]
        over = [(n, item) for n, item in sizes if context and n + budgets[item.kind] > context]
        if context and over:
            length, item = max(over, key=lambda pair: pair[0])
            fix = "Choose a model with a longer context"
            if length < context:
                fix = f"Lower the budget with --gen_kwargs max_gen_toks={context - length}"
            raise UspaceError(
                f"{len(over)} of the prompts of {task} do not fit. The longest, item {item.id}, "
                f"has {length} tokens; with a budget of {budgets[item.kind]} that passes the "
                f"model's context of {context}. {fix}."
            )

    def _check_room_to_answer(self, budget: int) -> None:
        if (thinking := self.generation.think_budget) is None:
            return
        # The marker, one token of answer and the stop token.
        least = thinking + len(self.rules.closing) + 2
        if budget < least:
            raise UspaceError(
                f"think_budget={thinking} leaves no room to answer within the budget of {budget} "
                f"tokens. Lower it, or raise max_gen_toks well above {least - 1}."
            )
