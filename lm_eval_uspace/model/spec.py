"""A model as its config, tokenizer and arguments describe it. Nothing here loads its weights."""

import json
import os
import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.utils import ENV_VARS_TRUE_VALUES, is_mistral_common_available

from lm_eval_uspace.model.architecture import Architecture, find_architecture
from lm_eval_uspace.model.chat import ChatFormatter, Tokenizer
from lm_eval_uspace.model.checkpoint import HUB_ARGS, Checkpoint
from lm_eval_uspace.model.identity import LiveWeights, StoredWeights
from lm_eval_uspace.model.kernels import no_hub_kernels
from lm_eval_uspace.model.options import OPTION_NAMES, PATH_OPTIONS, find_profile, merge_options
from lm_eval_uspace.model.placement import single_device
from lm_eval_uspace.model.thinking import PROBE, detect_thinking
from lm_eval_uspace.store.settings import ThinkingMarker, WeightsIdentity
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest

# Loading arguments that are hashed in another way, or change only where and how fast a model runs.
NEUTRAL_ARGS = {
    *HUB_ARGS, "tokenizer", "dtype", "peft", "delta", "backend", "device", "device_map",
    "batch_size", "max_batch_size", "max_length", "parallelize", "max_memory_per_gpu",
    "max_cpu_memory", "offload_folder", "trust_remote_code", "logits_cache", "softmax_dtype",
    "truncation", "prefix_token_id", "use_fast_tokenizer", "add_bos_token", "low_cpu_mem_usage",
    "tokenizer_revision", "adapter_revision",
}  # fmt: skip
STOCK_ARGS = ("think_end_token", "enable_thinking", "chat_template_args")
CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "n_ctx", "max_seq_len")


class ModelSpec:
    """A model, as far as it is known without its weights.

    It is built from `--model_args`: ours become `options`, and the rest are `load_args`.
    """

    def __init__(
        self, pretrained: str | PreTrainedModel, *, profile: str | None = None, **args: Any
    ) -> None:
        self.pretrained: PreTrainedModel = pretrained
        """A name, a folder, or with `in_memory` a loaded model."""
        self.in_memory = not isinstance(pretrained, str)
        self.name = (
            pretrained if isinstance(pretrained, str) else pretrained.name_or_path or "model"
        )
        # These shape stock tasks too, so they reach lm-eval exactly as the user gave them.
        self.stock_args = {name: args[name] for name in STOCK_ARGS if args.get(name) is not None}
        switch = args.pop("enable_thinking", None)
        if switch is not None and args.setdefault("thinking", switch) != switch:
            raise UspaceError("thinking and enable_thinking disagree. Give only one of them.")
        self.said_thinking: bool | None = args.get("thinking")
        """What the user said, as against a profile, which is written for our own prompts."""
        self.profile = find_profile(self.name, profile)
        ours = {name: args.pop(name) for name in OPTION_NAMES if name in args}
        self.options = merge_options(self.name, self.profile, ours)
        self.load_args = {**args, "revision": self.options.revision}
        if args.get("peft") or args.get("delta"):
            # lm-eval asks each repository for the same revision, but a pin is the base model's.
            asked = str(ours.get("revision") or "main")
            is_commit = re.fullmatch("[0-9a-f]{40}", asked)
            self.load_args.setdefault("adapter_revision", "main" if is_commit else asked)
        hub_args = {name: self.load_args[name] for name in HUB_ARGS if self.load_args.get(name)}
        self.checkpoint = Checkpoint(self.name, hub_args)
        self._stamp: object = None

    @cached_property
    def config(self) -> PretrainedConfig:
        if self.in_memory:
            return self.pretrained.config
        return self.fetch(AutoConfig, **self._overrides)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self.load_tokenizer(clean_up_tokenization_spaces=False)
        is_mistrals = "MistralCommon" in type(tokenizer).__name__
        if (
            is_mistrals
            and self.options.prompt_format == "auto"
            and self._tokenizer_file("tokenizer.json")
        ):
            # That class reads no chat template, and never turns one's text into control tokens.
            usual = self.load_tokenizer(PreTrainedTokenizerFast, clean_up_tokenization_spaces=False)
            return usual if usual.chat_template else tokenizer
        return tokenizer

    def load_tokenizer(self, kind: Any = AutoTokenizer, **more: Any) -> Tokenizer:
        given = self.load_args.get("tokenizer")
        if not isinstance(given, str | None):
            return given
        if (bos := self.load_args.get("add_bos_token")) is not None:
            more["add_bos_token"] = bos
        try:
            return self.fetch(kind, self._tokenizer_files, **more)
        except (UspaceError, TypeError) as error:
            is_tekken = isinstance(error.__cause__ or error, ImportError | TypeError | ValueError)
            if (
                is_tekken
                and not is_mistral_common_available()
                and self._tokenizer_file("tekken.json")
            ):
                raise UspaceError(
                    f"The tokenizer of {self.name} needs a recent mistral-common. Install this "
                    "package with its extra, as in pip install '.[mistral]'."
                ) from error
            raise

    @property
    def tokenizer_revision(self) -> str:
        """The model's revision holds for no other repository."""
        is_own = self.load_args.get("tokenizer") in (None, self.name)
        usual = self.options.revision if is_own else "main"
        return str(self.load_args.get("tokenizer_revision") or usual)

    @property
    def _tokenizer_files(self) -> Checkpoint:
        name = self.load_args.get("tokenizer") or self.name
        args = {**self.checkpoint.hub_args, "revision": self.tokenizer_revision}
        if name != self.name:
            args.pop("subfolder", None)
        return Checkpoint(name, args)

    def _tokenizer_file(self, name: str) -> Path | None:
        is_named = isinstance(self.load_args.get("tokenizer"), str | None)
        return self._tokenizer_files.file(name) if is_named else None

    @property
    def model_class(self) -> Any:
        """transformers has mistral3 only together with its image encoder, which text passes by."""
        is_mistral3 = self.config.model_type == "mistral3"
        return AutoModelForImageTextToText if is_mistral3 else AutoModelForCausalLM

    @property
    def uses_hub_kernels(self) -> bool:
        """Whether transformers replaces this model's layers with kernels from the hub."""
        if self.in_memory:
            return bool(getattr(self.pretrained, "use_kernels", False))
        is_asked = self.load_args.get("use_kernels")
        if not isinstance(is_asked, bool | None):
            raise UspaceError(f"use_kernels={is_asked} is not valid: use True or False.")
        switch = os.environ.get("USE_HUB_KERNELS", "YES")
        if is_asked and switch.upper() not in ENV_VARS_TRUE_VALUES:
            # transformers would go on without them, and the manifest would say that they were on.
            raise UspaceError(
                f"use_kernels=True contradicts USE_HUB_KERNELS={switch} in the environment. "
                "Drop one of them."
            )
        return bool(is_asked)

    def kernel_policy(self) -> AbstractContextManager[None]:
        """Return the context in which to build the model: without hub kernels, unless asked."""
        # To name a repository, as in attn_implementation=kernels-community/flash-attn2, is to ask.
        names_a_kernel = "/" in str(self.load_args.get("attn_implementation"))
        if self.uses_hub_kernels or names_a_kernel:
            return nullcontext()
        return no_hub_kernels(self.name, "Allow them with use_kernels=True in --model_args.")

    @cached_property
    def skeleton(self) -> PreTrainedModel:
        """The model's modules, without weights."""
        if self.in_memory:
            return self.pretrained
        trust = bool(self.load_args.get("trust_remote_code"))
        try:
            with self.kernel_policy(), torch.device("meta"):
                return self.model_class.from_config(self.config, trust_remote_code=trust)
        except ValueError as error:
            reason = str(error).splitlines()[0]
            raise UspaceError(f"{self.name} is not a causal language model: {reason}") from error

    @cached_property
    def architecture(self) -> Architecture:
        return find_architecture(self.skeleton, self.options)

    @property
    def block(self) -> int:
        return self.architecture.readout_block(self.options.block)

    @cached_property
    def dtype(self) -> str:
        chosen = self.pretrained.dtype if self.in_memory else self.load_args.get("dtype")
        if chosen in (None, "auto"):
            chosen = self.config.dtype or self.config.get_text_config().dtype or "auto"
        name = str(chosen).removeprefix("torch.")
        if name != "auto" and not isinstance(getattr(torch, name, None), torch.dtype):
            raise UspaceError(f"dtype={name} is unknown: use bfloat16, float16 or float32.")
        return name

    @cached_property
    def context(self) -> int | None:
        """The most tokens of prompt and answer together. None where there is no limit."""
        if chosen := self.load_args.get("max_length"):
            return int(chosen)
        return self.own_context

    @cached_property
    def own_context(self) -> int | None:
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this length the longest row would change the positions of all rows in a batch.
            return rope.get("original_max_position_embeddings")
        lengths = (getattr(config, key, None) for key in CONTEXT_KEYS)
        return next((n for n in lengths if n and n > 0), None)

    @cached_property
    def checkpoint_generation(self) -> Json:
        """What the checkpoint itself says of generation, with none of transformers' defaults."""
        if self.in_memory:
            own = self.pretrained.generation_config.to_diff_dict()
        else:
            path = self.checkpoint.file("generation_config.json")
            own = json.loads(path.read_bytes()) if path else {}
        return {"eos_token_id": getattr(self.config.get_text_config(), "eos_token_id", None)} | own

    def chat(self, system: str | None = None) -> tuple[ChatFormatter, ThinkingMarker | None]:
        form = self.options.prompt_format
        if form == "auto":
            form = self._detect_format()
        if form == "magistral" and system is None:
            system = self._own_system_prompt()
        chat = ChatFormatter(
            self.tokenizer, form, dict(self.options.chat_template_args or {}), system
        )
        if (
            system
            and form == "template"
            and chat.render(PROBE) == replace(chat, system=None).render(PROBE)
        ):
            raise UspaceError("This model's chat template drops --system_instruction. Remove it.")
        return detect_thinking(chat, self.options)

    @cached_property
    def weights(self) -> LiveWeights | StoredWeights:
        if self.in_memory:
            return LiveWeights(self.pretrained)
        return StoredWeights(self.checkpoint, self.config, self.load_args)

    def pin(self) -> None:
        """Note the state of the weights, unless it is noted already."""
        if self._stamp is None:
            self._stamp = self.weights.stamp()

    def has_changed(self) -> bool:
        """Whether the weights or their files have been written to since they were pinned."""
        return self._stamp is not None and self._stamp != self.weights.stamp()

    @cached_property
    def identity(self) -> WeightsIdentity:
        """What decides the model's outputs. This downloads the weights, but does not load them."""
        weights_sha256 = self.weights.sha256()
        self.pin()
        return WeightsIdentity(
            weights_sha256=weights_sha256,
            vocabulary_sha256=digest(self.tokenizer.get_vocab()),
            dtype=self.dtype,
            loading={name: repr(value) for name, value in self._overrides.items()},
            extras_sha256=self.weights.extras_sha256(),
        )

    def saved_args(self) -> Json:
        """Arguments that make this spec again, from any folder. They hold no credentials."""
        args = {"pretrained": self.name, **self.load_args, **asdict(self.options)}
        for name in ("token", "device", "batch_size", "max_batch_size"):
            args.pop(name, None)
        if single_device(args.get("device_map")):  # Like `device`, it suits only this machine.
            del args["device_map"]
        for name in ("pretrained", "tokenizer", "peft", "delta", *PATH_OPTIONS):
            if isinstance(args.get(name), str) and Path(args[name]).exists():
                args[name] = str(Path(args[name]).resolve())
        args["dtype"] = self.dtype
        plain = (str, int, float, list, dict)
        return {name: value for name, value in args.items() if isinstance(value, plain)}

    @property
    def _overrides(self) -> Json:
        return {k: v for k, v in self.load_args.items() if k not in NEUTRAL_ARGS}

    def _detect_format(self) -> str:
        if getattr(self.tokenizer, "chat_template", None):
            return "template"
        if "MistralCommon" in type(self.tokenizer).__name__:
            raise UspaceError(
                "This Mistral tokenizer comes with no chat template. Set prompt_format=magistral "
                "for a reasoning model, prompt_format=plain for a base model, or tokenizer=NAME "
                "to one with a template."
            )
        return "plain"

    def _own_system_prompt(self) -> str:
        if (path := self.checkpoint.file("SYSTEM_PROMPT.txt")) is None:
            raise UspaceError(
                f"prompt_format=magistral needs SYSTEM_PROMPT.txt, which {self.name} lacks. "
                "Pass the text with --system_instruction."
            )
        return path.read_text(encoding="utf-8")

    def fetch(self, auto_class: Any, files: Checkpoint | None = None, **more: Any) -> Any:
        """From the model's own checkpoint, unless `files` is another."""
        files = files or self.checkpoint
        name, args = files.name, {**files.hub_args, **more}
        if gguf := self.load_args.get("gguf_file"):
            args["gguf_file"] = gguf
        trust = bool(self.load_args.get("trust_remote_code"))
        try:
            return auto_class.from_pretrained(name, trust_remote_code=trust, **args)
        except (OSError, ValueError, ImportError) as error:
            raise UspaceError(
                f"Cannot load {name}: {error}\nCheck pretrained and revision in --model_args."
            ) from error
