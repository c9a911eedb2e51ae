"""From `--model_args` to a runner. Weights load through lm-eval's HFLM, as with `--model hf`."""

import inspect
import logging
from dataclasses import fields
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.utils import simple_parse_args_string

from lm_eval_uspace.backends.vllm import Vllm, require_vllm
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.models.generation import Generation
from lm_eval_uspace.models.options import OPTION_NAMES, refuse_unknown
from lm_eval_uspace.models.setup import Setup
from lm_eval_uspace.models.subject import Subject
from lm_eval_uspace.recorder import Runner
from lm_eval_uspace.traces.run import Run

logger = logging.getLogger(__name__)

parse_args = simple_parse_args_string

METADATA_KEYS = ("data_dir", "items", "grading", "file")
OUR_ARGS = (*OPTION_NAMES, "pretrained", "profile", "run_dir", "enable_thinking")
FROM_PRETRAINED_ARGS = (
    "attn_implementation", "experts_implementation", "device_map", "cache_dir", "token",
    "local_files_only", "low_cpu_mem_usage", "use_kernels", "load_in_4bit", "load_in_8bit",
    "bnb_4bit_compute_dtype", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant",
)  # fmt: skip
REPLAY_ARGS = (
    "dtype", "tokenizer", "trust_remote_code", "add_bos_token", "max_length", "device",
    "parallelize", "max_memory_per_gpu", "max_cpu_memory", "offload_folder", "attn_implementation",
)  # fmt: skip
REFUSED = {
    "tp_plan": "Use parallelize=True, or --model uspace-vllm with tensor_parallel_size.",
    "mixed_precision_dtype": "Set dtype instead.",
    "lora_local_path": "The replay would miss the adapter. Merge it, or use uspace-hf with peft.",
    "hf_overrides": "The replay would miss them. Edit config.json in a local copy of the model.",
}
LM_EVAL_DEFAULT_DEVICE = "cuda:0"


def hf_runner(pretrained: Any, **args: Any) -> Runner:
    _refuse_unsupported(args)
    stock = {name for name in inspect.signature(HFLM).parameters if name != "kwargs"}
    known = {*OUR_ARGS, *stock, *FROM_PRETRAINED_ARGS}
    if set(args) - known:
        # As with `hf`, any other key overrides the model's config.
        config = Subject(pretrained, **{k: args[k] for k in known & set(args)}).config
        refuse_unknown(args, known | set(config.to_dict()), "--model_args")
    batch_size, most = _batch_sizes(args)
    return _runner(Subject(pretrained, **args), args, batch_size=batch_size, max_batch_size=most)


def vllm_runner(pretrained: Any, **args: Any) -> Runner:
    _refuse_unsupported(args)
    if not isinstance(pretrained, str):
        raise UspaceError(
            "vLLM needs the model's name or folder in pretrained, not a loaded model."
        )
    require_vllm()
    batch_size, most = _batch_sizes(args)
    ours = {k: v for k, v in args.items() if k in (*OUR_ARGS, *REPLAY_ARGS)}
    dropped = ("batch_size", "max_batch_size", "prefix_token_id", "truncation_side")
    theirs = {k: v for k, v in args.items() if k not in ours and k not in dropped}
    if theirs:
        refuse_unknown(theirs, {*_vllm_names(), *OUR_ARGS, *REPLAY_ARGS}, "--model_args")
    if rows := min(filter(None, (batch_size, most)), default=None):
        theirs.setdefault("max_num_seqs", rows)
    if theirs.get("max_model_len"):
        ours["max_length"] = theirs["max_model_len"]
    if theirs.get("quantization"):
        logger.warning("vLLM quantises the model, but signals come from its weights as stored.")
    spread = theirs.get("tensor_parallel_size", 1) * theirs.get("pipeline_parallel_size", 1) > 1
    if spread and torch.cuda.device_count() > 1:
        ours.setdefault("parallelize", True)
    subject = Subject(pretrained, **ours)
    return _runner(subject, ours, vllm=Vllm(subject, theirs))


def reopen(run: Run, **changes: Any) -> tuple[Runner, Setup]:
    """The model and settings of an existing run. `changes` may move it, but not alter it."""
    vllm_args = run.manifest.get("vllm_args")
    args = run.manifest["model_args"] | (vllm_args or {}) | changes
    runner = hf_runner(**args) if vllm_args is None else vllm_runner(**args)
    chat, marker = runner.subject.chat(run.settings["prompt"]["system"])
    setup = Setup(runner.subject, chat, marker, Generation(**run.settings["generation"]))
    now = {**runner.subject.identity, **setup.settings(), "engine": runner.engine_settings}
    if differing := [name for name, value in now.items() if value != run.settings[name]]:
        commit = run.manifest["provenance"].get("commit") or "COMMIT"
        raise UspaceError(
            f"{args['pretrained']} differs from the model of {run.path} in {', '.join(differing)}. "
            f"Point to the same model with --model_args pretrained=...,revision={commit}."
        )
    return runner, setup


def _runner(subject: Subject, given: dict[str, Any], **more: Any) -> Runner:
    args = {**subject.load_args, "device": choose_device(given.get("device"))}
    if args.get("parallelize") and args["device"] == "cpu":
        # With no GPU to fill, lm-eval would read every weight from disk at every step.
        logger.info("parallelize=True has no GPU to spread over. The model runs on the CPU.")
        args["parallelize"] = False
    # These shape stock tasks too, so they reach HFLM exactly as the user gave them.
    for name in ("think_end_token", "enable_thinking", "chat_template_args"):
        if given.get(name) is not None:
            args[name] = given[name]

    def load() -> Any:
        if args.get("enable_thinking") and "think_end_token" not in args:
            marker = subject.chat()[1]
            args["think_end_token"] = marker and marker.text
        return HFLM(subject.pretrained, **args)

    return Runner(subject, load, **more)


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


def _batch_sizes(args: dict[str, Any]) -> tuple[int | None, int | None]:
    """1 is lm-eval's default, so like `auto` it leaves the choice to us."""
    size, most = str(args.get("batch_size", 1)), args.get("max_batch_size")
    if size.startswith("auto"):
        size = "1"
    if not size.isdigit() or int(size) < 1 or (most is not None and int(most) < 1):
        raise UspaceError("--batch_size and --max_batch_size must be 1 or more.")
    return int(size) if int(size) > 1 else None, most and int(most)


def _refuse_unsupported(args: dict[str, Any]) -> None:
    for name, value in args.items():
        if name in REFUSED and value is not None:
            raise UspaceError(f"{name} is not supported. {REFUSED[name]}")
        if name in METADATA_KEYS:
            raise UspaceError(f"""{name} belongs to the task: --metadata '{{"{name}": ...}}'.""")


def _vllm_names() -> set[str]:
    from vllm import LLM, EngineArgs

    return {*inspect.signature(LLM).parameters, *(field.name for field in fields(EngineArgs))}
