"""From a user's text to prompt ids, with the chat template applied exactly once."""

import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeAlias

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest

# Some templates insert today's date, and then no run could be resumed tomorrow.
FIXED_DATE = datetime(2026, 1, 1)
Tokenizer: TypeAlias = PreTrainedTokenizerBase
MAGISTRAL_CONTROLS = re.compile(r"(\[/?(?:SYSTEM_PROMPT|INST|THINK)\])")


@dataclass(frozen=True)
class ChatFormatter:
    """How this model is spoken to."""

    tokenizer: Tokenizer
    format: str
    """`template`, `plain` or `magistral`; or `task` for a stock task's finished prompts."""
    template_args: Json = field(default_factory=dict)
    system: str | None = None

    def encode(self, user: str) -> list[int]:
        if self.format == "magistral":
            return self._encode_magistral(user)
        if self.format == "task":
            # As lm-eval's `hf` model does, which adds no second BOS.
            has_bos = bool(self.tokenizer.bos_token) and user.startswith(self.tokenizer.bos_token)
            special = not has_bos and self.template_args.get("add_bos_token") is not False
            return self.tokenizer.encode(user, add_special_tokens=special, verbose=False)
        # A template writes its own BOS.
        return self.tokenizer.encode(self.render(user), add_special_tokens=self.format == "plain")

    def render(self, user: str, reply: str | None = None) -> str:
        """The prompt as text, or with `reply` the finished exchange."""
        if self.format == "magistral":
            return self.tokenizer.decode(self._encode_magistral(user)) + (reply or "")
        if self.format == "plain":
            return (f"{self.system}\n\n" if self.system else "") + user + (reply or "")
        turns = {"system": self.system, "user": user, "assistant": reply}
        messages = [{"role": k, "content": text} for k, text in turns.items() if text is not None]
        return self.apply_template(messages, to_answer=reply is None)

    def apply_template(self, messages: list[Json], *, to_answer: bool = True) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=to_answer,
                **{**self.template_args, "chat_template": with_fixed_date(self.template)},
            )
        except TemplateError as error:
            raise UspaceError(
                f"The model's chat template refuses this prompt: {error}. Drop any "
                "--system_instruction, or set chat_template_args or prompt_format=plain."
            ) from error

    @property
    def template(self) -> str:
        if self.format != "template":
            return ""
        return self.tokenizer.get_chat_template(self.template_args.get("chat_template"))

    @property
    def is_dated(self) -> bool:
        return "strftime_now" in self.template

    def settings(self) -> Json:
        return {
            "format": self.format,
            "template_sha256": digest(self.template),
            "template_args": self.template_args,
            "system": self.system,
            "example_sha256": digest(self.encode("?")),
        }

    def _encode_magistral(self, user: str) -> list[int]:
        """Mistral's tokenizers never turn text into control tokens, so we place them."""
        ids = [self.tokenizer.bos_token_id]
        head = f"[SYSTEM_PROMPT]{self.system}[/SYSTEM_PROMPT][INST]"
        for index, part in enumerate(MAGISTRAL_CONTROLS.split(head)):
            ids += [self._control(part)] if index % 2 else self._text(part)
        return [*ids, *self._text(user), self._control("[/INST]"), self._control("[THINK]")]

    def _text(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False) if text else []

    def _control(self, word: str) -> int:
        token = token_id(self.tokenizer, word)
        if token is None:
            raise UspaceError(
                f"The tokenizer has no control token {word}, which prompt_format=magistral "
                "needs. Install mistral-common, or set another prompt_format."
            )
        return token


def with_fixed_date(template: str) -> str:
    """Shadow the template's clock with a macro: transformers lets no function be passed in."""
    if "strftime_now" not in template:
        return template
    codes = [f"%{code}" for code in "aAbBcdeFHIjmMpSxXyYzZ"]
    filled = "".join(f"|replace('{code}', '{FIXED_DATE.strftime(code)}')" for code in codes)
    macro = "{% macro strftime_now(format) %}{{ format|replace('%-d', '1')" + filled + " }}"
    return macro + "{% endmacro %}\n" + template


def token_id(tokenizer: Tokenizer, text: str) -> int | None:
    """The token that is exactly this text, if there is one."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    token = ids[0] if len(ids) == 1 else tokenizer.convert_tokens_to_ids(text)
    if token is None or tokenizer.decode([token]).strip() != text.strip():
        return None
    return int(token)
