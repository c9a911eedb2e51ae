"""Loading weights. It goes through lm-eval's HFLM, so that arguments mean what they do for `hf`."""

import inspect
import logging
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from transformers import AutoConfig

from lm_eval_uspace.data.loading import METADATA_KEYS
from lm_eval_uspace.model.checkpoint import ADAPTER_FILES, WEIGHT_FILES
from lm_eval_uspace.model.identity import adapter_checkpoint
from lm_eval_uspace.model.internals import OF_LOADING, require
from lm_eval_uspace.model.kernels import dequantise_on_loading
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.model.weight_check import require_all_weights
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)

require(OF_LOADING)

LOADING_ARGS = (
    *(name for name in inspect.signature(HFLM).parameters if name != "kwargs"),
    "attn_implementation", "experts_implementation", "device_map", "cache_dir", "token",
    "local_files_only", "low_cpu_mem_usage", "use_kernels", "tokenizer_revision",
    "adapter_revision",
)  # fmt: skip
_QUANTISING = (
    "load_in_4bit", "load_in_8bit", "bnb_4bit_compute_dtype", "bnb_4bit_quant_type",
    "bnb_4bit_use_double_quant",
)  # fmt: skip
REFUSED = {
    **dict.fromkeys(
        _QUANTISING,
        "transformers 5 no longer takes it. Load the model with a BitsAndBytesConfig as its "
        "quantization_config, save it, and pass that folder or another quantised checkpoint.",
    ),
    "tp_plan": "Use parallelize=True, or --model uspace-vllm with tensor_parallel_size.",
    "mixed_precision_dtype": "Set dtype instead.",
    "lora_local_path": "The replay would miss the adapter. Merge it, or use uspace-hf with peft.",
    "hf_overrides": "The replay would miss them. Edit config.json in a local copy of the model.",
}
LM_EVAL_DEFAULT_DEVICE = "cuda:0"
INCOMPLETE_REMEDY = (
    "Download or save the model and any adapter again, and check that its config.json and "
    "--model_args describe these weights."
)


class PinnedHFLM(HFLM):
    """`hf` would ask every repository for the model's revision, and pass no token or cache_dir."""

    def __init__(self, spec: ModelSpec, **args: Any) -> None:
        self.spec = spec
        if not spec.in_memory and spec.config.model_type == "mistral3":
            self.AUTO_MODEL_CLASS, args["backend"] = spec.model_class, "causal"
        super().__init__(spec.pretrained, **args)

    def _get_config(self, *_args: object, **_options: object) -> None:
        self._config = self.spec.fetch(AutoConfig)
        if not self.spec.uses_hub_kernels:
            dequantise_on_loading(self._config)

    def _create_tokenizer(self, *_args: object, **_options: object) -> None:
        self.tokenizer = self.spec.load_tokenizer()


def load_weights(spec: ModelSpec, device: str) -> PinnedHFLM:
    """Its `model` is the transformers model, and the whole of it serves stock tasks."""
    args = {**spec.load_args, **spec.stock_args, "device": device}
    if args.get("parallelize") and device == "cpu":
        # With no GPU to fill, lm-eval would read every weight from disk at every step.
        logger.info("parallelize=True has no GPU to spread over. The model runs on the CPU.")
        args["parallelize"] = False
    if args.get("enable_thinking") and "think_end_token" not in args:
        marker = spec.chat()[1]
        args["think_end_token"] = marker and marker.text
    for name in ("peft", "delta"):
        if args.get(name) and args["adapter_revision"] != args["revision"]:
            args[name] = adapter_checkpoint(args, name).folder(ADAPTER_FILES + WEIGHT_FILES)
    args = {k: v for k, v in args.items() if k not in ("adapter_revision", "tokenizer_revision")}
    if not (args.get("autogptq") or args.get("gptqmodel")):  # These load without transformers.
        args["use_kernels"] = spec.uses_hub_kernels
    with spec.kernel_policy(), require_all_weights(spec.name, INCOMPLETE_REMEDY):
        loaded = PinnedHFLM(spec, **args)
    # Hours of vLLM can lie between hashing and loading, and a training job may save meanwhile.
    hashed = not spec.in_memory and vars(spec).get("identity")
    if hashed and hashed.weights_sha256 != spec.weights.sha256():
        raise UspaceError(
            f"The weights of {spec.name} changed during this command. Nothing was mixed: put "
            "the earlier ones back to go on, or run it again for a new run on these."
        )
    if not spec.in_memory:
        spec.pin()
    return loaded


def choose_device(device: str | None) -> str:
    """lm-eval's command passes cuda:0 even if nobody asked for it, so that means "choose"."""
    best = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if device in (None, "auto", LM_EVAL_DEFAULT_DEVICE):
        return "cpu" if best is None else f"{best.type}:0"
    kind, _, index = str(device).partition(":")
    present = best is not None and kind == best.type and (index.isdigit() or not index)
    if device != "cpu" and not (present and int(index or 0) < torch.accelerator.device_count()):
        raise UspaceError(f"This machine has no device {device}. Drop --device to let it choose.")
    return str(device)


def refuse_unsupported(args: Json) -> None:
    for name, value in args.items():
        if name in REFUSED and value is not None:
            raise UspaceError(f"{name} is not supported. {REFUSED[name]}")
        if name in METADATA_KEYS:
            raise UspaceError(f"""{name} belongs to the task: --metadata '{{"{name}": ...}}'.""")
