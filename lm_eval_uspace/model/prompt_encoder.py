"""Apply a setup to one local model: encode its prompts, and check that they fit its context."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Final

from lm_eval_uspace.data.item import SYSTEM_ROLES, Item
from lm_eval_uspace.data.prompts import chat_messages
from lm_eval_uspace.model.chat import ChatFormatter
from lm_eval_uspace.model.generation import choose_generation
from lm_eval_uspace.model.hf_compat import max_prompt_tokens
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.model.thinking import TEMPLATE_SWITCHES
from lm_eval_uspace.model.transcript import StopRules
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

# Two values of `Setup.form`. Our own tasks send each prompt as a user's turn in a chat. Built-in
# tasks use several other forms, of which only the ready-made text is encoded differently here.
_OUR_TASKS_FORM = "user"
_READY_MADE_FORM = "raw"
# The format under which a `ChatFormatter` only tokenises, and applies no chat template.
_TOKENISE_ONLY: Final = "task"


def choose_setup(
    spec: ModelSpec, gen_kwargs: Json, system: str | None = None, context: int | None = None
) -> Setup:
    """Return the setup with which a model answers our own tasks.

    Args:
        spec: The model.
        gen_kwargs: The user's `--gen_kwargs`.
        system: The system instruction, if there is one.
        context: The context length in tokens, or None to use the model's. A default budget is
            at most half of the context length.
    """
    chat, marker = spec.chat(system)
    generation = choose_generation(
        gen_kwargs,
        options=spec.options,
        checkpoint_settings=spec.checkpoint_generation_config,
        chat=chat,
        marker=marker,
        context=context or spec.context,
    )
    return Setup(generation, system)


class PromptEncoder:
    """Turns items into token ids for one model under one setup. It loads no weights.

    Attributes:
        has_ready_made_prompts: Whether a built-in task has written the full text of each prompt,
            as it does for local weights. Such prompts are encoded as lm-eval's own Hugging Face
            backend would encode them.
        chat: The formatter of the prompts.
        marker: What ends the model's thinking, or None if it does not think.
        rules: The rules by which a generation ends.
    """

    def __init__(self, spec: ModelSpec, setup: Setup) -> None:
        self.spec = spec
        self.setup = setup
        self.generation = setup.generation
        self.has_ready_made_prompts = setup.form == _READY_MADE_FORM
        if self.has_ready_made_prompts:
            self.chat = ChatFormatter(
                spec.tokenizer, format=_TOKENISE_ONLY, template_args=setup.template_args
            )
            self.marker = setup.marker  # There is no template in which to find the marker.
        else:
            self.chat, self.marker = spec.chat(setup.system)
        is_builtin_task = setup.form != _OUR_TASKS_FORM
        self.rules = StopRules(
            tokenizer=spec.tokenizer,
            stop_tokens=self.generation.stop_tokens,
            marker=self.marker,
            think_budget=self.generation.think_budget,
            # A built-in task's filters expect unstripped answers.
            keeps_whitespace=is_builtin_task,
            closing=self.generation.closing,
        )
        self._ids_by_prompt: dict[str, list[int]] = {}

    @property
    def assumes_no_thinking(self) -> bool:
        """Whether the model is merely assumed to be a non-thinking model.

        We assume this if the chat template shows no sign of thinking and the user has set no option
        about thinking. If the model then thinks after all, the run is stopped. Nothing is assumed
        for ready-made prompts, since we do not apply the chat template to them.
        """
        options = self.spec.options
        template_args = options.chat_template_args or {}
        # A switch is a template's variable that turns thinking on or off: `enable_thinking`, say.
        sets_a_switch = any(name in template_args for name in TEMPLATE_SWITCHES)
        user_has_decided = options.thinking is not None or sets_a_switch
        return self.marker is None and not user_has_decided and not self.has_ready_made_prompts

    def encode(self, item: Item, messages: list[Json] | None = None) -> list[int]:
        """Return the token ids of an item's prompt, including the setup's system instruction.

        If the argument `messages` is given, those chat messages are encoded exactly as they are.
        The item and the setup's system instruction are then ignored.
        """
        if messages:
            return self._encode_conversation(messages)
        if item.messages:  # The item is a whole conversation, and not only one question.
            self._check_system_message_is_kept(item)
            return self._encode_conversation(chat_messages(self.chat.system, item.messages))
        if item.prompt not in self._ids_by_prompt:
            ids = self.chat.encode(item.prompt)
            if self.has_ready_made_prompts:
                # Like lm-eval, cut off the start of a prompt that leaves no room for the budget.
                max_length = max_prompt_tokens(self.spec, self.setup)
                ids = ids[-max_length:]
            self._ids_by_prompt[item.prompt] = ids
        return self._ids_by_prompt[item.prompt]

    def _encode_conversation(self, messages: list[Json]) -> list[int]:
        chat = self.chat
        if self.has_ready_made_prompts:
            # `self.chat` applies no chat template here, but a conversation needs the model's.
            chat, _ = self.spec.chat()
        ids = chat.encode_conversation(messages)
        if ids is None:
            raise UspaceError(
                f"{self.spec.name} has no chat template for several turns. "
                "Pass the prompt as a single text."
            )
        return ids

    def _check_system_message_is_kept(self, item: Item) -> None:
        """Raise `UspaceError` if the chat template would leave out an item's own system message."""
        first, *others = item.messages
        # Only the model's own template needs the check. We write the other formats ourselves.
        if self.chat.format != "template" or first["role"] not in SYSTEM_ROLES:
            return
        # If changing the message leaves the prompt the same, the template has dropped the message.
        changed = {**first, "content": f"{first['content']} And more."}
        text = self.chat.apply_template([first, *others])
        if text == self.chat.apply_template([changed, *others]):
            raise UspaceError(
                f"Item {item.id} has a {first['role']} message, which the chat template of "
                f"{self.spec.name} drops. Move its text into the user's first message."
            )

    @cached_property
    def stop_token(self) -> int:
        """The stop token with which the model would most likely end an answer.

        This is the stop token that the chat template puts after the model's turn, or else the
        tokenizer's end-of-sequence token.
        """
        tokenizer = self.spec.tokenizer
        after_answer = ""
        if self.chat.format == "template":
            # Render any exchange, to see what the template writes after the model's answer.
            with suppress(UspaceError):  # Some templates refuse a finished exchange.
                _, _, after_answer = self.chat.render("Why?", "Because.").partition("Because.")
        candidates = tokenizer.encode(after_answer, add_special_tokens=False)
        for token in [*candidates, tokenizer.eos_token_id]:
            if token in self.rules.stop_tokens:
                return int(token)
        # No candidate is a stop token. The lowest id is an arbitrary but fixed choice.
        return int(min(self.rules.stop_tokens))

    def encode_finished_answer(self, text: str) -> list[int]:
        """Encode a text that the user supplies as if the model had generated it and then stopped.

        A stop token is added, unless the text already ends in a stop token or a stop string.
        """
        tokens = list(self.spec.tokenizer.encode(text, add_special_tokens=False))
        early_stops = self.rules.stop_tokens.intersection(tokens[:-1])
        if early_stops:
            stop_text = self.rules.piece(min(early_stops))  # Any of them would do for the message.
            raise UspaceError(
                f"The text goes on after {stop_text!r}, which ends an answer. Remove that token, "
                "or pass each part as a text of its own."
            )
        ends_in_stop_token = bool(tokens) and tokens[-1] in self.rules.stop_tokens
        # Stop strings are set for each kind of item. This text has no item, so "short" is assumed.
        ends_in_stop_string = text.endswith(tuple(self.generation.stop_strings["short"]))
        if not (ends_in_stop_token or ends_in_stop_string):
            tokens.append(self.stop_token)
        return tokens

    def check_prompts_fit_context(
        self, task: str, items: Sequence[Item], prompts: Sequence[list[int]]
    ) -> None:
        """Raise `UspaceError` unless each prompt, with its budget, fits the model's context.

        A prompt of our own tasks is never cut to make it fit. This method also checks that each
        budget leaves room for an answer after `think_budget`.
        """
        budgets = self.generation.budgets
        for kind in {item.kind for item in items}:
            self._check_room_to_answer(budgets[kind])
        context = self.spec.context
        if not context:  # The model states no limit on its context length.
            return
        too_long = []
        for item, ids in zip(items, prompts, strict=True):
            if len(ids) + budgets[item.kind] > context:
                too_long.append((len(ids), item))
        if not too_long:
            return
        length, item = max(too_long, key=lambda length_and_item: length_and_item[0])
        if length < context:
            remedy = f"Lower the budget with --gen_kwargs max_gen_toks={context - length}"
        else:
            remedy = "Choose a model with a longer context"
        raise UspaceError(
            f"{len(too_long)} of the prompts of {task} do not fit. The longest, item {item.id}, "
            f"has {length} tokens; with a budget of {budgets[item.kind]} that exceeds the model's "
            f"context of {context}. {remedy}."
        )

    def _check_room_to_answer(self, budget: int) -> None:
        """Raise `UspaceError` if `think_budget` leaves no tokens of the budget for an answer."""
        think_budget = self.generation.think_budget
        if think_budget is None:
            return
        # At `think_budget`, we force the tokens of the marker and of the white space around it.
        n_forced_tokens = len(self.rules.closing)
        # The forced tokens are followed by at least one token of answer, and a stop token.
        least_budget = think_budget + n_forced_tokens + 2
        if budget < least_budget:
            raise UspaceError(
                f"think_budget={think_budget} leaves no room to answer within the budget of "
                f"{budget} tokens. Lower it, or raise max_gen_toks well above {least_budget - 1}."
            )
