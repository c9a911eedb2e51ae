"""Describe a model from its arguments, config and tokenizer, without loading its weights.

Loading a large model takes minutes. A `ModelSpec` lets us check the user's arguments before that
wait. If a run already has all its answers, the spec is enough, and the weights are never loaded.
Otherwise `loading.py` loads the model that the spec describes.
"""

import json
import os
import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.utils import ENV_VARS_TRUE_VALUES

from lm_eval_uspace.model.architecture import Architecture, find_architecture
from lm_eval_uspace.model.chat import ChatFormatter, Tokenizer
from lm_eval_uspace.model.checkpoint import HUB_ARGS, Checkpoint, from_pretrained
from lm_eval_uspace.model.identity import LiveWeights, StoredWeights
from lm_eval_uspace.model.kernels import no_hub_kernels
from lm_eval_uspace.model.options import OPTION_NAMES, PATH_OPTIONS, find_profile, merge_options
from lm_eval_uspace.model.placement import single_device
from lm_eval_uspace.model.thinking import detect_thinking
from lm_eval_uspace.model.tokenizer import TokenizerLoader, choose_chat_formatter
from lm_eval_uspace.store.settings import ThinkingMarker, WeightsIdentity
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest

STANDARD_LOAD_ARGS = {
    *HUB_ARGS, "tokenizer", "dtype", "peft", "delta", "backend", "device", "device_map",
    "batch_size", "max_batch_size", "max_length", "parallelize", "max_memory_per_gpu",
    "max_cpu_memory", "offload_folder", "trust_remote_code", "logits_cache", "softmax_dtype",
    "truncation", "prefix_token_id", "use_fast_tokenizer", "add_bos_token", "low_cpu_mem_usage",
    "tokenizer_revision", "adapter_revision",
}  # fmt: skip
"""The loading arguments that are not copied into a run's fingerprint. All others are *overrides*.

Some, such as `device`, change only where and how fast a model runs. The fingerprint covers the rest
in another way. For example, it has a hash of the weights in place of `revision` and `peft`.
"""
BUILTIN_TASK_ARGS = ("think_end_token", "enable_thinking", "chat_template_args")
"""The arguments on thinking and the chat template that lm-eval's `hf` model accepts."""
CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "n_ctx", "max_seq_len")
"""The names under which different configs give the context length."""
COMMIT_HASH = re.compile("[0-9a-f]{40}")


class ModelSpec:
    """A model, as far as it is known without its weights.

    Args:
        pretrained: A name on the hub, a folder, or a model that is already loaded.
        profile: A YAML file with defaults for our options, or the name of a bundled one.
        **args: The rest of `--model_args`.

    Attributes:
        in_memory: Whether `pretrained` is a loaded model.
        options: Our own arguments, with defaults from the profile.
        load_args: All other arguments, which say how lm-eval and transformers load the model.
        builtin_task_args: Any of `BUILTIN_TASK_ARGS`, exactly as the user gave them. `loading.py`
            passes them on to lm-eval's `hf` model.
        requested_thinking: The user's `thinking` or `enable_thinking`, or None if neither was
            given. Unlike `options.thinking`, it never comes from the profile. Built-in tasks use
            this value, so that their prompts are the same as in plain lm-eval.
    """

    def __init__(
        self, pretrained: str | PreTrainedModel, *, profile: str | None = None, **args: Any
    ) -> None:
        # This is a string unless `in_memory` is True. Annotating it as a model avoids many casts.
        self.pretrained: PreTrainedModel = pretrained
        self.in_memory = not isinstance(pretrained, str)
        if isinstance(pretrained, str):
            self.name = pretrained
        else:
            self.name = pretrained.name_or_path or "model"
        self.builtin_task_args = {
            name: args[name] for name in BUILTIN_TASK_ARGS if args.get(name) is not None
        }

        # `enable_thinking` is lm-eval's name for our `thinking`.
        enable_thinking = args.pop("enable_thinking", None)
        if enable_thinking is not None:
            args.setdefault("thinking", enable_thinking)
            if args["thinking"] != enable_thinking:
                raise UspaceError("thinking and enable_thinking disagree. Give only one of them.")
        self.requested_thinking: bool | None = args.get("thinking")

        option_args = {name: args[name] for name in OPTION_NAMES if name in args}
        self.profile = find_profile(self.name, profile)
        self.options = merge_options(self.name, self.profile, option_args)

        self.load_args = {name: value for name, value in args.items() if name not in OPTION_NAMES}
        # `revision` is one of our options, so that a profile can set it, but loading needs it too.
        self.load_args["revision"] = self.options.revision
        # `peft` names an adapter, and `delta` names weights that are added to the base model's.
        if args.get("peft") or args.get("delta"):
            revision = _default_adapter_revision(option_args.get("revision"))
            self.load_args.setdefault("adapter_revision", revision)
        hub_args = {name: self.load_args[name] for name in HUB_ARGS if self.load_args.get(name)}
        self.checkpoint = Checkpoint(self.name, hub_args)
        self.tokenizer_loader = TokenizerLoader(self.checkpoint, self.load_args)
        # A value that changes whenever the weights do. It is None until `stamp_weights` sets it.
        self._stamp: object = None

    # The config

    @cached_property
    def config(self) -> PretrainedConfig:
        """The model's config, with any values that the arguments override."""
        if self.in_memory:
            return self.pretrained.config
        return from_pretrained(AutoConfig, self.checkpoint, self.load_args, **self._overrides)

    @property
    def _overrides(self) -> Json:
        """The loading arguments that are not standard, such as values for the model's config."""
        return {
            name: value for name, value in self.load_args.items() if name not in STANDARD_LOAD_ARGS
        }

    @cached_property
    def dtype(self) -> str:
        """The name of the dtype in which the model runs. It is "auto" if nothing states one."""
        dtype = self.pretrained.dtype if self.in_memory else self.load_args.get("dtype")
        if dtype in (None, "auto"):
            dtype = self.config.dtype or self.config.get_text_config().dtype or "auto"
        name = str(dtype).removeprefix("torch.")
        if name != "auto" and not isinstance(getattr(torch, name, None), torch.dtype):
            raise UspaceError(f"dtype={name} is unknown: use bfloat16, float16 or float32.")
        return name

    @cached_property
    def context(self) -> int | None:
        """The context length in tokens (prompt plus generation), or None if there is no limit."""
        max_length = self.load_args.get("max_length")
        return int(max_length) if max_length else self.config_context_length

    @cached_property
    def config_context_length(self) -> int | None:
        """The context length that the config states, if any. This ignores `max_length`."""
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        # RoPE (rotary position embedding) is how the model encodes positions.
        if rope.get("rope_type") == "longrope":
            # Once one row exceeds the original length, LongRoPE rescales the positions of all rows
            # in the batch, which changes their output. So we treat that length as the limit.
            return rope.get("original_max_position_embeddings")
        for key in CONTEXT_KEYS:
            length = getattr(config, key, None)
            # A length of 0 or less means that there is no limit.
            if length and length > 0:
                return length
        return None

    @cached_property
    def checkpoint_generation_config(self) -> Json:
        """The generation settings that the checkpoint states, without transformers' defaults.

        The key `eos_token_id` is always present. It defaults to the config's value, or to None.
        """
        if self.in_memory:
            stated = self.pretrained.generation_config.to_diff_dict()
        else:
            path = self.checkpoint.file("generation_config.json")
            stated = json.loads(path.read_bytes()) if path else {}
        eos_in_config = getattr(self.config.get_text_config(), "eos_token_id", None)
        return {"eos_token_id": eos_in_config} | stated

    # The tokenizer and the chat format

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer for our own prompts, whose decoding leaves white space as it is."""
        return self.tokenizer_loader.load_for_our_prompts(self.options.prompt_format)

    @property
    def tokenizer_revision(self) -> str:
        """The tokenizer's branch or commit on the hub."""
        return self.tokenizer_loader.revision

    def chat(self, system: str | None = None) -> tuple[ChatFormatter, ThinkingMarker | None]:
        """Return the formatter for our own prompts, and the marker if the model thinks.

        Args:
            system: The system instruction, if there is one.
        """
        chat = choose_chat_formatter(self.tokenizer, self.checkpoint, self.options, system)
        return detect_thinking(chat, self.options)

    # The model's modules

    @property
    def model_class(self) -> Any:
        """The transformers class that builds this model."""
        if self.config.model_type == "mistral3":
            # transformers builds Mistral 3 only as an image-and-text model. That works for us,
            # because a prompt without images never enters the image encoder.
            return AutoModelForImageTextToText
        return AutoModelForCausalLM

    @property
    def uses_hub_kernels(self) -> bool:
        """Whether transformers runs this model's layers on compiled code from the hub (kernels)."""
        if self.in_memory:
            return bool(getattr(self.pretrained, "use_kernels", False))
        use_kernels = self.load_args.get("use_kernels")
        if not isinstance(use_kernels, bool | None):
            raise UspaceError(f"use_kernels={use_kernels} is not valid: use True or False.")
        env_value = os.environ.get("USE_HUB_KERNELS", "YES")
        if use_kernels and env_value.upper() not in ENV_VARS_TRUE_VALUES:
            # transformers would run without kernels, while the manifest would record their use.
            raise UspaceError(
                f"use_kernels=True contradicts USE_HUB_KERNELS={env_value} in the environment. "
                "Drop one of them."
            )
        return bool(use_kernels)

    def kernel_context(self) -> AbstractContextManager[None]:
        """Return a context manager that disables hub kernels, unless the user asked for them."""
        # The user can also ask for a kernel by naming its repository, as in
        # attn_implementation=kernels-community/flash-attn2.
        names_a_kernel = "/" in str(self.load_args.get("attn_implementation"))
        if self.uses_hub_kernels or names_a_kernel:
            return nullcontext()
        return no_hub_kernels(self.name, "Allow them with use_kernels=True in --model_args.")

    @cached_property
    def meta_model(self) -> PreTrainedModel:
        """The model built on torch's meta device, whose tensors have shapes but take no memory.

        A model that is already loaded is returned as it is.
        """
        if self.in_memory:
            return self.pretrained
        trust = bool(self.load_args.get("trust_remote_code"))
        try:
            with self.kernel_context(), torch.device("meta"):
                return self.model_class.from_config(self.config, trust_remote_code=trust)
        except UspaceError:  # This subclass of ValueError already has a clear message.
            raise
        except ValueError as error:
            reason = str(error).splitlines()[0]
            raise UspaceError(f"{self.name} is not a causal language model: {reason}") from error

    @cached_property
    def architecture(self) -> Architecture:
        """The blocks, final norm and head of the `meta_model`."""
        return find_architecture(self.meta_model, self.options)

    @property
    def block(self) -> int:
        """The number of the read-out block."""
        return self.architecture.readout_block(self.options.block)

    # What a run stores of the model

    @cached_property
    def weights(self) -> LiveWeights | StoredWeights:
        """The object that hashes the model's weights, in memory or in their files."""
        if self.in_memory:
            return LiveWeights(self.pretrained)
        return StoredWeights(self.checkpoint, self.config, self.load_args)

    @cached_property
    def identity(self) -> WeightsIdentity:
        """The hashes and settings that identify the model. This may download the weights."""
        weights_sha256 = self.weights.sha256()
        self.stamp_weights()  # Lets `weights_have_changed` detect that the hash is out of date.
        return WeightsIdentity(
            weights_sha256=weights_sha256,
            vocabulary_sha256=digest(self.tokenizer.get_vocab()),
            dtype=self.dtype,
            loading={name: repr(value) for name, value in self._overrides.items()},
            # For a model in files, this is a hash of its custom Python code. For a model in
            # memory, it is a hash of its adapters' settings, such as which ones are active.
            extras_sha256=self.weights.extras_sha256(),
        )

    @property
    def has_computed_identity(self) -> bool:
        """Whether `identity` has been computed yet."""
        return "identity" in vars(self)  # `cached_property` stores its value in `vars(self)`.

    def stamp_weights(self) -> None:
        """Remember the weights' state for `weights_have_changed`. Later calls do nothing."""
        if self._stamp is None:
            self._stamp = self.weights.change_stamp()

    def weights_have_changed(self) -> bool:
        """Return whether the weights or their files were written to since `stamp_weights`."""
        return self._stamp is not None and self._stamp != self.weights.change_stamp()

    def args_for_manifest(self) -> Json:
        """Return the arguments for a manifest, from which a later command builds this spec again.

        That command may run on other hardware or in another folder, so the device and the batch
        size are left out, and paths are made absolute.
        """
        args = {"pretrained": self.name, **self.load_args, **asdict(self.options)}
        args.pop("token", None)  # This is the user's credential for the hub.
        for name in ("device", "batch_size", "max_batch_size"):
            args.pop(name, None)
        # A map like "cuda:1" only names a device. One that spreads the model, like "auto", stays.
        if single_device(args.get("device_map")):
            del args["device_map"]
        for name in ("pretrained", "tokenizer", "peft", "delta", *PATH_OPTIONS):
            if isinstance(args.get(name), str) and Path(args[name]).exists():
                args[name] = str(Path(args[name]).resolve())
        args["dtype"] = self.dtype
        # This drops arguments that are None, and Python objects such as a loaded tokenizer.
        json_types = (str, int, float, list, dict)
        return {name: value for name, value in args.items() if isinstance(value, json_types)}


def _default_adapter_revision(user_revision: object) -> str:
    """Return the revision of the `peft` or `delta` weights, for use without `adapter_revision`.

    As in lm-eval, a branch that the user gives for the base model also applies to these weights.

    Args:
        user_revision: The `revision` in `--model_args`, or None. Do not pass a profile's revision,
            which is meant for the base model only.
    """
    revision = str(user_revision or "main")
    # A commit of the base model does not exist in the repository of these weights.
    return "main" if COMMIT_HASH.fullmatch(revision) else revision
