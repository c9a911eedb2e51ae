"""Turn a user's text into a model's prompt, with the chat template applied exactly once."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TypeAlias

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from lm_eval_uspace.data.item import SYSTEM_ROLES
from lm_eval_uspace.store.settings import PromptSettings
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest

Tokenizer: TypeAlias = PreTrainedTokenizerBase

FIXED_DATE = datetime(2026, 1, 1)
"""An arbitrary date that chat templates are given as today's date.

The real date would change the prompts every day, so a run could not be resumed on a later day.
"""
DATE_CODES = "aAbBcdeFHIjmMpSxXyYzZ"
"""The letters of the `strftime` codes that a template may use, such as Y for %Y."""
MAGISTRAL_CONTROLS = re.compile(r"(\[/?(?:SYSTEM_PROMPT|INST|THINK)\])")
"""Matches a control token of Mistral's Magistral models, such as [INST] or [/THINK]."""


@dataclass(frozen=True)
class ChatFormatter:
    """Formats prompts for one model, as text or as token ids."""

    tokenizer: Tokenizer
    format: str
    """How a prompt is made:

    - "template": by the model's chat template.
    - "plain": as the bare text, for a model without a template.
    - "magistral": with Magistral's control tokens, which we place ourselves.
    - "task": by a built-in task, which gives us the finished prompt. We only tokenise it.
    """
    template_args: Json = field(default_factory=dict)
    """Variables for the template, such as `enable_thinking`.

    The format "task" has no template, and reads only `add_bos_token` from here.
    """
    system: str | None = None
    """The system instruction, or None if there is none. The format "magistral" always has one."""

    def encode(self, user: str) -> list[int]:
        """Return the token ids of the prompt for one user message, whose text is `user`."""
        if self.format == "magistral":
            return self._encode_magistral(user)
        if self.format == "task":
            # Like lm-eval's `hf` model, we add no second beginning-of-sequence (BOS) token.
            bos = self.tokenizer.bos_token
            has_bos = bool(bos) and user.startswith(bos)
            bos_is_disabled = self.template_args.get("add_bos_token") is False  # None means unset.
            adds_bos = not (has_bos or bos_is_disabled)
            # `verbose=False` silences the tokenizer's warning about a very long prompt.
            return self.tokenizer.encode(user, add_special_tokens=adds_bos, verbose=False)
        # A template writes its own BOS token, so the tokenizer adds one only to plain text.
        return self.tokenizer.encode(self.render(user), add_special_tokens=self.format == "plain")

    def encode_conversation(self, messages: list[Json]) -> list[int] | None:
        """Return the token ids of a whole conversation, or None if this format cannot hold it.

        `messages` may start with a system message. After that, "plain" and "task" take only one
        user message, and "magistral" takes any number of user and assistant messages.

        Without a system message, "plain" and "magistral" use `self.system`. The format "template"
        does not: it passes `messages` to the template as they are.
        """
        if self.format == "template":
            return self.tokenizer.encode(self.apply_template(messages), add_special_tokens=False)
        if messages[0]["role"] in SYSTEM_ROLES:
            # A "system" or "developer" message replaces our system instruction.
            formatter = replace(self, system=messages[0]["content"])
            messages = messages[1:]
        else:
            formatter = self
        roles = [message["role"] for message in messages]
        texts = [message["content"] for message in messages]
        if roles == ["user"]:
            return formatter.encode(texts[0])
        if self.format == "magistral" and set(roles) <= {"user", "assistant"}:
            return formatter._encode_magistral(texts[-1], history=messages[:-1])
        return None

    def render(self, user: str, answer: str | None = None) -> str:
        """Return the prompt as text. If `answer` is given, it is appended as the model's turn.

        This method is not meant for the format "task", whose prompts are already finished text.
        """
        if self.format == "magistral":
            return self.tokenizer.decode(self._encode_magistral(user)) + (answer or "")
        if self.format == "plain":
            preamble = f"{self.system}\n\n" if self.system else ""
            return preamble + user + (answer or "")
        messages = []
        for role, content in (("system", self.system), ("user", user), ("assistant", answer)):
            if content is not None:
                messages.append({"role": role, "content": content})
        # The generation prompt opens the model's turn, so it is not wanted after an answer.
        return self.apply_template(messages, add_generation_prompt=answer is None)

    def apply_template(self, messages: list[Json], *, add_generation_prompt: bool = True) -> str:
        """Format the messages with the chat template, using `FIXED_DATE` as today's date."""
        args = {**self.template_args, "chat_template": with_fixed_date(self.template)}
        if add_generation_prompt and messages[-1]["role"] == "assistant":
            # The last message is the start of the model's turn, such as "The answer is". The model
            # is to continue that turn, so the generation prompt must not open a new one.
            args["continue_final_message"] = True
            add_generation_prompt = False
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **args
            )
        except TemplateError as error:
            raise UspaceError(
                f"The model's chat template refuses this prompt: {error}. Drop any "
                "--system_instruction, or set chat_template_args or prompt_format=plain."
            ) from error

    @property
    def template(self) -> str:
        """The chat template's Jinja source, or "" if this format uses no template."""
        if self.format != "template":
            return ""
        users_template = self.template_args.get("chat_template")  # None for the model's default.
        return self.tokenizer.get_chat_template(users_template)

    @property
    def writes_date(self) -> bool:
        """Whether the template puts today's date into the prompt."""
        return "strftime_now" in self.template

    def settings(self) -> PromptSettings:
        """Return everything that affects the prompts, to be stored in a run's settings."""
        return PromptSettings(
            format=self.format,
            system=self.system,
            template_args=self.template_args,
            template_sha256=digest(self.template),
            # Hashing the tokens of an example prompt also detects changes to the tokenizer.
            example_sha256=digest(self.encode("?")),
        )

    def _encode_magistral(self, user: str, history: Sequence[Json] = ()) -> list[int]:
        """Encode a prompt piece by piece, putting in Magistral's control tokens by their ids.

        Mistral's tokenizers would encode a text such as "[INST]" as ordinary characters.

        `user` is the text of the last user message, and `history` holds the earlier messages.
        """
        ids = [self.tokenizer.bos_token_id]
        # Magistral's system prompt itself contains [THINK] and [/THINK].
        preamble = f"[SYSTEM_PROMPT]{self.system}[/SYSTEM_PROMPT]"
        # The pattern has a capturing group, so `split` also returns the control tokens.
        for part in MAGISTRAL_CONTROLS.split(preamble):
            if MAGISTRAL_CONTROLS.fullmatch(part):
                ids.append(self._control_token(part))
            else:
                ids += self._encode_text(part)
        for message in [*history, {"role": "user", "content": user}]:
            text_ids = self._encode_text(message["content"])
            if message["role"] == "user":
                ids += [self._control_token("[INST]"), *text_ids, self._control_token("[/INST]")]
            else:
                ids += [*text_ids, self.tokenizer.eos_token_id]
        # The prompt ends by opening the model's thinking.
        return [*ids, self._control_token("[THINK]")]

    def _encode_text(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False) if text else []

    def _control_token(self, text: str) -> int:
        token = single_token_id(self.tokenizer, text)
        if token is None:
            raise UspaceError(
                f"The tokenizer has no control token {text}, which prompt_format=magistral "
                "needs. Install mistral-common, or set another prompt_format."
            )
        return token


def with_fixed_date(template: str) -> str:
    """Return a chat template whose `strftime_now(format)` gives `FIXED_DATE`.

    transformers does not let us replace that function. So we prepend a Jinja macro that shadows it.
    The macro replaces each code in the format with a fixed value, such as "%Y" with "2026".
    """
    if "strftime_now" not in template:
        return template
    # "%-d" is the day without a leading zero. It is handled separately, because `strftime` rejects
    # this code on Windows.
    replacements = f"|replace('%-d', '{FIXED_DATE.day}')"
    for letter in DATE_CODES:
        code = f"%{letter}"
        replacements += f"|replace('{code}', '{FIXED_DATE.strftime(code)}')"
    # The macro's body reads: {{ format|replace('%-d', '1')|replace('%a', 'Thu')|... }}
    macro = "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}\n"
    return macro + template


def single_token_id(tokenizer: Tokenizer, text: str) -> int | None:
    """Return the id of the single token that spells this text, or None if there is none."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    # Some tokenizers never encode text as a control token, but still know the token by name.
    token = ids[0] if len(ids) == 1 else tokenizer.convert_tokens_to_ids(text)
    # A name that does not exist gives None or the "unknown" token, which decodes to another text.
    if token is None or tokenizer.decode([token]).strip() != text.strip():
        return None
    return int(token)
