"""Divide the model arguments of `uspace-vllm` between vLLM and the replay, and add our defaults.

vLLM generates the tokens, and transformers then replays them to compute the signals. This package's
arguments and those of transformers go to the replay. The others go to vLLM, except `DROPPED_ARGS`.
The arguments that locate the model's files (`SHARED_ARGS` and `HUB_NAMES`) reach both.
"""

import inspect
import logging
import os
from collections.abc import Sequence
from dataclasses import fields

from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.options import OUR_MODEL_ARGS, RowLimit
from lm_eval_uspace.model.placement import LM_EVAL_DEFAULT_DEVICE
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.sources.source import DEFAULT_SEED
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown_keys
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)

# The replay gets our own arguments (`OUR_MODEL_ARGS`, such as `revision`), and these arguments,
# which say how transformers loads the model.
REPLAY_ARGS = (
    "dtype", "tokenizer", "trust_remote_code", "add_bos_token", "max_length", "device",
    "parallelize", "max_memory_per_gpu", "max_cpu_memory", "offload_folder", "attn_implementation",
    "device_map", "use_kernels",
)  # fmt: skip
# `vllm_defaults` copies these arguments from the replay to vLLM, so that both load the same files.
SHARED_ARGS = ("revision", "trust_remote_code", "tokenizer")
# We accept these arguments because lm-eval's `vllm` model does, but do not pass them on to vLLM.
# `split_args` turns the two batch sizes into vLLM's `max_num_seqs`, and ignores the other three.
DROPPED_ARGS = ("batch_size", "max_batch_size", "prefix_token_id", "truncation_side", "swap_space")
HUB_NAMES = {
    "hf_token": "token",
    "download_dir": "cache_dir",
    "tokenizer_revision": "tokenizer_revision",
}
"""Maps vLLM's arguments for downloading a model to the replay's names for the same arguments."""
# Our defaults for vLLM's batch limits. vLLM's defaults are larger, and reportedly keep a model of
# 30B parameters from starting on one H100.
MAX_SEQUENCES = 256
MAX_BATCHED_TOKENS = 2048


def split_args(args: Json) -> tuple[Json, Json]:
    """Check the model arguments, and return those for the replay and those for vLLM."""
    replay_names = {*OUR_MODEL_ARGS, *REPLAY_ARGS}
    replay_args = {}
    vllm_args = {}
    for name, value in args.items():
        if name in replay_names:
            replay_args[name] = value
        elif name not in DROPPED_ARGS:
            vllm_args[name] = value
    if vllm_args:  # Importing vLLM is slow, so it is skipped if there is nothing to check.
        # `replay_names` is included so that the error can suggest one of them for a misspelt name.
        refuse_unknown_keys(vllm_args, _vllm_names() | replay_names, "--model_args")

    # This is the user's limit from `batch_size` and `max_batch_size`, or None if there is none.
    max_batch_size = RowLimit.from_args(args).max_rows
    if max_batch_size:
        vllm_args.setdefault("max_num_seqs", max_batch_size)
    if vllm_args.get("data_parallel_size", 1) != 1:
        raise UspaceError(
            "vLLM refuses data_parallel_size in one process. Use tensor_parallel_size, or run "
            "one command for each GPU with shard=I/N: together they are one run."
        )
    for vllm_name, replay_name in HUB_NAMES.items():
        if vllm_args.get(vllm_name):
            replay_args[replay_name] = vllm_args[vllm_name]
    if vllm_args.get("max_model_len") in (-1, "auto"):
        # Both values ask for an automatic length. `vllm_defaults` sets one that fits the jobs.
        del vllm_args["max_model_len"]
    return replay_args, vllm_args


def vllm_defaults(spec: ModelSpec, args: Json, jobs: Sequence[Job]) -> Json:
    """Return our default arguments for `vllm.LLM`, sized for the longest of the `jobs` to run.

    `args` are the user's arguments for vLLM's engine. They are read here only so that no default
    conflicts with them. The caller merges the two dicts, and the user's values win.
    """
    # vLLM requires max_num_seqs <= max_num_batched_tokens. If the user has set a low limit on
    # tokens, we lower our default for sequences to match.
    max_sequences = MAX_SEQUENCES
    if args.get("max_num_batched_tokens"):
        max_sequences = min(MAX_SEQUENCES, args["max_num_batched_tokens"])
    defaults = {
        "model": spec.name,
        "dtype": spec.dtype,
        "generation_config": "vllm",  # Ignore the checkpoint's own sampling defaults.
        "max_model_len": max(len(job.prompt_ids) + job.budget for job in jobs),
        "max_num_seqs": max_sequences,
        # If the model is multimodal, load only its text part.
        "language_model_only": True,
        **{name: spec.load_args[name] for name in SHARED_ARGS if name in spec.load_args},
        "tokenizer_revision": spec.tokenizer_revision,
    }
    # Chunked prefill lets vLLM spread a long prompt over several batches. Without it, a whole
    # sequence must fit in one batch, so our limit on a batch's tokens could be too low.
    uses_chunked_prefill = args.get("enable_chunked_prefill") is not False  # It is on by default.
    if uses_chunked_prefill:
        defaults["max_num_batched_tokens"] = MAX_BATCHED_TOKENS
        if args.get("max_num_seqs"):  # Again, max_num_seqs must not exceed the limit on tokens.
            defaults["max_num_batched_tokens"] = max(MAX_BATCHED_TOKENS, args["max_num_seqs"])
    return defaults


def gpu_count(args: Json) -> int:
    """Return the number of GPUs that vLLM uses under these arguments."""
    return int(args.get("tensor_parallel_size", 1) * args.get("pipeline_parallel_size", 1))


def checked_seed(seed: object) -> int | None:
    """Validate the model argument `seed`, and return it, or None if `--seed` should decide.

    In lm-eval's own `vllm` model this argument seeds the sampling, so we use it as the run's seed.
    That model's default is `DEFAULT_SEED` (1234), so we treat `seed=1234` as if no seed were given.
    """
    if seed is None or seed == DEFAULT_SEED:
        return None
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise UspaceError(f"seed={seed} is not valid: give a whole number below 2**32.")
    logger.info("seed=%d in --model_args is the run's seed, in place of --seed.", seed)
    return seed


def visible_devices(device: str | None, args: Json) -> dict[str, str]:
    """Return the environment variables that put vLLM on the GPU that `--device` names.

    vLLM has no device argument, so its process is shown only that one GPU. The result is empty if
    `device` names no particular GPU, or if `args` spread the model over several GPUs.
    """
    # These values select no particular GPU. That includes lm-eval's default, "cuda:0", which
    # lm-eval passes even if the user named no device.
    if device in (None, "auto", "cuda", LM_EVAL_DEFAULT_DEVICE):
        return {}
    device_type, _, index = str(device).partition(":")
    if device_type == "cuda" and index.isdigit() and gpu_count(args) == 1:
        return {"CUDA_VISIBLE_DEVICES": _gpu_id(index)}
    logger.warning(
        "vLLM ignores --device %s, which moves only the replay. Choose its GPUs with "
        "CUDA_VISIBLE_DEVICES.",
        device,
    )
    return {}


def _gpu_id(index: str) -> str:
    """Return the machine's id for the GPU that this process calls `cuda:<index>`.

    `index` is at least 1, because `visible_devices` has already handled "cuda:0".
    """
    listed_ids = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if int(index) < len(listed_ids):  # Under CUDA_VISIBLE_DEVICES=4,6, `cuda:1` is GPU 6.
        return listed_ids[int(index)]
    # If the variable is unset, `cuda:1` is GPU 1. An index for which there is no GPU also ends up
    # here, and `choose_device` refuses it before vLLM starts.
    return index


def _vllm_names() -> set[str]:
    """Return the names of all arguments that the installed vLLM takes."""
    from vllm import LLM, EngineArgs

    return {*inspect.signature(LLM).parameters, *(field.name for field in fields(EngineArgs))}
