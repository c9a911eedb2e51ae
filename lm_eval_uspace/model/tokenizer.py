"""Load a model's tokenizer, and choose the format of its prompts.

Both steps treat Mistral's models specially. The transformers library may load their tokenizer as a
wrapper around the package mistral-common, and that wrapper has no chat template. *Magistral* is
Mistral's reasoning model, for which we have a separate prompt format.

A prompt format is "template" (the tokenizer's chat template), "plain" (no template) or "magistral".
The user cannot ask for "template" directly: the default, "auto", chooses it if there is a template.
"""

from dataclasses import dataclass, replace
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import is_mistral_common_available

from lm_eval_uspace.model.chat import ChatFormatter, Tokenizer
from lm_eval_uspace.model.checkpoint import Checkpoint, from_pretrained
from lm_eval_uspace.model.options import ModelOptions
from lm_eval_uspace.model.thinking import PLACEHOLDER_TEXT
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json


@dataclass(frozen=True)
class TokenizerLoader:
    """Loads the tokenizer that a model's arguments ask for."""

    model: Checkpoint
    """The model's files, which hold the tokenizer unless the argument `tokenizer` names another."""
    load_args: Json
    """The loading arguments from `--model_args`, such as `revision` and `tokenizer`."""

    def load(self, tokenizer_class: Any = AutoTokenizer, **options: Any) -> Tokenizer:
        """Load a new tokenizer, or return the tokenizer object that the user passed.

        `options` are passed on to `from_pretrained`. They have no effect on a user's own object.
        """
        if self._is_in_memory:
            return self.load_args["tokenizer"]
        if self.load_args.get("add_bos_token") is not None:
            options["add_bos_token"] = self.load_args["add_bos_token"]
        try:
            return from_pretrained(tokenizer_class, self._files, self.load_args, **options)
        except (UspaceError, TypeError) as error:
            # Loading Mistral's tokenizer file, tekken.json, fails without the package
            # mistral-common. The error is a TypeError, or a UspaceError that `from_pretrained`
            # raised from an ImportError or a ValueError.
            cause = error.__cause__ or error
            if (
                isinstance(cause, ImportError | TypeError | ValueError)
                and not is_mistral_common_available()
                and self._has_file("tekken.json")
            ):
                raise UspaceError(
                    f"The tokenizer of {self.model.name} needs a recent mistral-common. Install "
                    "lm-eval-uspace with its extra, as in pip install '.[mistral]'."
                ) from error
            raise

    def load_for_our_prompts(self, prompt_format: str) -> Tokenizer:
        """Load a tokenizer that suits `prompt_format` and keeps all spaces when it decodes.

        A tokenizer object that the user passed is returned unchanged.
        """
        tokenizer = self.load(clean_up_tokenization_spaces=False)
        if (
            _is_mistral_common(tokenizer)
            and prompt_format == "auto"  # The user's other choices need no chat template.
            and self._has_file("tokenizer.json")
        ):
            # The mistral-common wrapper ignores chat templates, and encodes "[INST]" as ordinary
            # text instead of as a special token. The standard class, which reads tokenizer.json,
            # has neither problem. So we prefer it if the checkpoint has a template.
            standard = self.load(PreTrainedTokenizerFast, clean_up_tokenization_spaces=False)
            if standard.chat_template:
                return standard
        return tokenizer

    @property
    def revision(self) -> str:
        """The tokenizer's revision. It defaults to the model's if both are in one repository."""
        is_in_model_repository = self.load_args.get("tokenizer") in (None, self.model.name)
        default = self.load_args["revision"] if is_in_model_repository else "main"
        return str(self.load_args.get("tokenizer_revision") or default)

    @property
    def _is_in_memory(self) -> bool:
        """Whether the argument `tokenizer` is a loaded tokenizer object, instead of a name."""
        return not isinstance(self.load_args.get("tokenizer"), str | None)

    @property
    def _files(self) -> Checkpoint:
        """The repository or folder from which the tokenizer is loaded."""
        name = self.load_args.get("tokenizer") or self.model.name
        hub_args = {**self.model.hub_args, "revision": self.revision}
        if name != self.model.name:
            hub_args.pop("subfolder", None)  # `subfolder` applies only to the model's repository.
        return Checkpoint(name, hub_args)

    def _has_file(self, name: str) -> bool:
        return not self._is_in_memory and self._files.file(name) is not None


def choose_chat_formatter(
    tokenizer: Tokenizer, model: Checkpoint, options: ModelOptions, system: str | None
) -> ChatFormatter:
    """Return the formatter for our prompts. The caller still has to switch thinking on or off.

    Args:
        tokenizer: The model's tokenizer.
        model: The model's files. Magistral's default system prompt is read from them.
        options: The user's options, for `prompt_format` and `chat_template_args`.
        system: The system instruction, if there is one.
    """
    prompt_format = options.prompt_format
    if prompt_format == "auto":
        prompt_format = _detect_prompt_format(tokenizer)
    if prompt_format == "magistral" and system is None:
        system = _magistral_system_prompt(model)
    template_args = dict(options.chat_template_args or {})
    chat = ChatFormatter(tokenizer, prompt_format, template_args, system)
    if system and prompt_format == "template":
        # A template ignores the instruction if a dummy question renders the same without it.
        without_system = replace(chat, system=None)
        if chat.render(PLACEHOLDER_TEXT) == without_system.render(PLACEHOLDER_TEXT):
            raise UspaceError(
                "This model's chat template drops --system_instruction. Remove that flag."
            )
    return chat


def _detect_prompt_format(tokenizer: Tokenizer) -> str:
    if getattr(tokenizer, "chat_template", None):
        return "template"
    if _is_mistral_common(tokenizer):
        raise UspaceError(
            "This Mistral tokenizer comes with no chat template. Set prompt_format=magistral "
            "for a reasoning model, prompt_format=plain for a base model, or tokenizer=NAME "
            "to one with a template."
        )
    return "plain"


def _magistral_system_prompt(model: Checkpoint) -> str:
    path = model.file("SYSTEM_PROMPT.txt")
    if path is None:
        raise UspaceError(
            f"prompt_format=magistral needs SYSTEM_PROMPT.txt, which {model.name} lacks. "
            "Pass the text with --system_instruction."
        )
    return path.read_text(encoding="utf-8")


def _is_mistral_common(tokenizer: Tokenizer) -> bool:
    """Return whether the tokenizer is transformers' wrapper around the mistral-common package."""
    return "MistralCommon" in type(tokenizer).__name__
