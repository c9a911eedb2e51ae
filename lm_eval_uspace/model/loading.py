"""Load the weights of the model under test.

Loading goes through lm-eval's `HFLM`, the class behind `--model hf`, so that model arguments have
the same meaning as with `--model hf`. The loaded `HFLM` has two uses. Its `model` attribute is the
transformers model that our engine runs. The `HFLM` itself answers the requests of built-in tasks
for which we store no trace, such as log-likelihood requests.
"""

import inspect
from typing import Any

from lm_eval.models.huggingface import HFLM
from transformers import AutoConfig

from lm_eval_uspace.data.loading import METADATA_KEYS
from lm_eval_uspace.model.checkpoint import ADAPTER_FILES, WEIGHT_FILES, from_pretrained
from lm_eval_uspace.model.identity import adapter_checkpoint
from lm_eval_uspace.model.internals import LM_EVAL_NAMES_FOR_LOADING, require_lm_eval_names
from lm_eval_uspace.model.kernels import DEQUANTISED_FORMATS, dequantise_on_loading
from lm_eval_uspace.model.loading_progress import our_progress_bars
from lm_eval_uspace.model.memory import is_out_of_memory
from lm_eval_uspace.model.placement import has_spilled_to_disk, placement_args
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.model.weight_check import require_all_weights
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

# Fail on import if the installed lm-eval lacks one of the internals that this module uses.
require_lm_eval_names(LM_EVAL_NAMES_FOR_LOADING)

_HFLM_ARGS = tuple(name for name in inspect.signature(HFLM).parameters if name != "kwargs")
# HFLM accepts these arguments through its `**kwargs`, and passes them on to transformers.
_TRANSFORMERS_ARGS = (
    "attn_implementation", "experts_implementation", "device_map", "cache_dir", "token",
    "local_files_only", "low_cpu_mem_usage", "use_kernels",
)  # fmt: skip
# HFLM lacks these two arguments, so we apply them ourselves.
_REVISION_ARGS = ("tokenizer_revision", "adapter_revision")
LOADING_ARGS = (*_HFLM_ARGS, *_TRANSFORMERS_ARGS, *_REVISION_ARGS)
"""The keys of `--model_args` that say how to load a model."""

_BITSANDBYTES_ARGS = (
    "load_in_4bit", "load_in_8bit", "bnb_4bit_compute_dtype", "bnb_4bit_quant_type",
    "bnb_4bit_use_double_quant",
)  # fmt: skip
REFUSED_ARGS = {
    **dict.fromkeys(
        _BITSANDBYTES_ARGS,
        "transformers 5 no longer takes it. Load the model with a BitsAndBytesConfig as its "
        "quantization_config, save it, and pass that folder or another quantised checkpoint.",
    ),
    "tp_plan": "Use parallelize=True, or --model uspace-vllm with tensor_parallel_size.",
    "mixed_precision_dtype": "Set dtype instead.",
    "lora_local_path": "vLLM would use the adapter, but the replay that computes the scores would "
    "not. Merge the adapter into the model, or use uspace-hf with peft.",
    "hf_overrides": "vLLM would use the overrides, but the replay that computes the scores would "
    "not. Edit config.json in a local copy of the model.",
}
"""The arguments of lm-eval's `hf` and `vllm` models that we do not support, each with advice."""
INCOMPLETE_REMEDY = (
    "Download or save the model and any adapter again, and check that its config.json and "
    "--model_args describe these weights."
)
"""The advice for a checkpoint that lacks some of the model's weights."""


class PinnedHFLM(HFLM):
    """An `HFLM` that takes its config and tokenizer from a `ModelSpec`.

    `HFLM` itself would load the tokenizer at the model's revision, even from another repository.
    It would also download the config and tokenizer without the user's `token` and `cache_dir`.
    """

    def __init__(self, spec: ModelSpec, **args: Any) -> None:
        self.spec = spec
        if not spec.in_memory and spec.config.model_type == "mistral3":
            # Mistral 3 is a causal model, but transformers builds it only with its image-and-text
            # class, `spec.model_class`. HFLM would choose AutoModelForCausalLM, and fail.
            self.AUTO_MODEL_CLASS = spec.model_class
            args["backend"] = "causal"
        super().__init__(spec.pretrained, **args)

    def _get_config(self, *_args: object, **_options: object) -> None:
        # `HFLM`'s constructor calls this method and `_create_tokenizer`. We load a fresh config
        # instead of using `spec.config`, because `dequantise_on_loading` modifies it in place.
        self._config = from_pretrained(AutoConfig, self.spec.checkpoint, self.spec.load_args)
        # Hub kernels are compiled code that transformers downloads from the Hugging Face Hub. Some
        # quantised formats cannot run without them, and must then be expanded to plain weights.
        if not self.spec.uses_hub_kernels:
            dequantise_on_loading(self._config)

    def _create_tokenizer(self, *_args: object, **_options: object) -> None:
        self.tokenizer = self.spec.tokenizer_loader.load()


def load_weights(spec: ModelSpec, device: str) -> PinnedHFLM:
    """Load a model onto `device`, or spread it over the GPUs if its arguments ask for that.

    Raises:
        UspaceError: If the model does not fit, lacks weights, needs a hub kernel that is not
            allowed, or has changed since its weights were hashed.
    """
    args = _hflm_args(spec, device)
    try:
        with (
            spec.kernel_context(),  # Blocks hub kernels, unless the user asked for them.
            our_progress_bars(),
            require_all_weights(spec.name, INCOMPLETE_REMEDY),
        ):
            loaded = PinnedHFLM(spec, **args)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise _too_large_error(spec, args) from error
    # A model that was passed as an object is already placed, and has no files to check.
    if spec.in_memory:
        return loaded
    # If the GPUs are too small, transformers leaves the rest on disk without an error.
    if has_spilled_to_disk(loaded.model, spec.load_args):
        raise _too_large_error(spec, args)
    _check_weights_match_earlier_hash(spec)
    # Note the files' sizes and modification times. `Recorder.refresh` compares them before each use
    # of the model, which is much quicker than hashing the files again.
    spec.stamp_weights()
    return loaded


def _check_weights_match_earlier_hash(spec: ModelSpec) -> None:
    """Raise `UspaceError` if the weight files have changed since they were hashed.

    A vLLM run calls `load_weights` only for the replay, perhaps hours after the run began. A
    training script may have overwritten the files in between.
    """
    if not spec.has_computed_identity:  # The files have not been hashed yet.
        return
    cached_identity = spec.identity  # It keeps the hash from when it was first computed.
    hash_of_current_files = spec.weights.sha256()
    if cached_identity.weights_sha256 != hash_of_current_files:
        raise UspaceError(
            f"The weights of {spec.name} changed during this command. The run has no results from "
            "the new weights. Restore the earlier weights to resume the run, or repeat the command "
            "to start a new run on the new weights."
        )


def refuse_unsupported_args(args: Json) -> None:
    """Raise `UspaceError` for a model argument that is unsupported or belongs in --metadata."""
    for name, value in args.items():
        if name in REFUSED_ARGS and value is not None:
            raise UspaceError(f"{name} is not supported. {REFUSED_ARGS[name]}")
        if name in METADATA_KEYS:
            raise UspaceError(f"""{name} belongs to the task: --metadata '{{"{name}": ...}}'.""")


def _hflm_args(spec: ModelSpec, device: str) -> Json:
    """Return the keyword arguments with which `HFLM` loads this model."""
    args = {
        **spec.load_args,
        **spec.builtin_task_args,  # The user's arguments on thinking and the chat template.
        **placement_args(spec.load_args, device),  # `device`, `device_map` and `parallelize`.
    }
    if spec.in_memory and (args["parallelize"] or spec.load_args.get("device_map")):
        raise UspaceError(
            "A model that is already loaded stays where it is. Drop device_map and parallelize "
            "here, and pass device_map to from_pretrained."
        )
    if args.get("enable_thinking") and "think_end_token" not in args:
        # HFLM refuses `enable_thinking` without `think_end_token`, so we pass the detected marker.
        # If no marker was detected, `marker` is None, and HFLM raises its own error.
        _formatter, marker = spec.chat()
        args["think_end_token"] = marker.text if marker else None
    # `peft` names an adapter, and `delta` names a checkpoint of differences to add to the weights.
    # `adapter_revision` applies to both, and is always in `args` if either is given.
    for name in ("peft", "delta"):
        if args.get(name) and args["adapter_revision"] != args["revision"]:
            # HFLM would download the adapter or delta at the model's revision. So we download it at
            # `adapter_revision` ourselves, and give HFLM the local folder.
            args[name] = adapter_checkpoint(args, name).folder(ADAPTER_FILES + WEIGHT_FILES)
    for name in _REVISION_ARGS:
        args.pop(name, None)
    # `use_kernels` is an argument of transformers. With `autogptq` or `gptqmodel`, HFLM loads the
    # model with another library instead.
    loads_with_transformers = not (args.get("autogptq") or args.get("gptqmodel"))
    if loads_with_transformers:
        args["use_kernels"] = spec.uses_hub_kernels
    return args


def _too_large_error(spec: ModelSpec, args: Json) -> UspaceError:
    """Return the error for a model that does not fit, with the remedies that apply to it."""
    if args["device"] == "cpu":
        place = "this machine's memory"
        remedies = ["ask for more memory"]
    elif args["parallelize"]:
        place = "the GPUs' memory"
        remedies = [
            "use more GPUs",
            "let a part run slowly from the host's memory with max_cpu_memory=100GiB",
        ]
    else:
        place = f"the memory of {args['device']}"
        remedies = ["spread it over several GPUs with parallelize=True or device_map=auto"]
    if spec.dtype == "float32":
        remedies.append("halve its size with dtype=bfloat16")
    quantisation = getattr(spec.config, "quantization_config", None) or {}
    if quantisation.get("quant_method") in DEQUANTISED_FORMATS and not spec.uses_hub_kernels:
        remedies.append("keep its weights quantised with use_kernels=True")
    return UspaceError(
        f"{spec.name} does not fit in {place}. End other programs that use it, "
        f"{', '.join(remedies)}, or choose a smaller model."
    )
