"""`uspace-vllm`: vLLM generates in a child process, and the answers wait on disk for a replay."""

import inspect
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from importlib.util import find_spec
from typing import Any

import torch

from lm_eval_uspace.data.draw import stream_seed
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.loading import LM_EVAL_DEFAULT_DEVICE, refuse_unsupported
from lm_eval_uspace.model.options import OUR_ARGS, RowLimit
from lm_eval_uspace.model.prompt_encoder import choose_setup
from lm_eval_uspace.model.transcript import Transcript
from lm_eval_uspace.sources.local import LocalSource, show
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.source import requests_for
from lm_eval_uspace.store.run import Run, find_run
from lm_eval_uspace.store.settings import BackendInfo, Sampling, Setup
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.subprocesses import child_command, child_environment

logger = logging.getLogger(__name__)

# These change where and how fast vLLM runs, so a run may be resumed with other values.
NEUTRAL_ARGS = {
    "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "max_num_seqs",
    "distributed_executor_backend", "gpu_memory_utilization", "kv_cache_memory_bytes",
    "cpu_offload_gb", "max_num_batched_tokens", "max_model_len", "enforce_eager",
    "enable_chunked_prefill", "enable_prefix_caching", "disable_custom_all_reduce", "hf_token",
    "download_dir", "disable_log_stats", "enable_expert_parallel", "compilation_config",
    "language_model_only",
}  # fmt: skip
SHARED_ARGS = ("revision", "trust_remote_code", "tokenizer")
REPLAY_ARGS = (
    "dtype", "tokenizer", "trust_remote_code", "add_bos_token", "max_length", "device",
    "parallelize", "max_memory_per_gpu", "max_cpu_memory", "offload_folder", "attn_implementation",
)  # fmt: skip
DROPPED_ARGS = ("batch_size", "max_batch_size", "prefix_token_id", "truncation_side", "swap_space")
HUB_NAMES = {
    "hf_token": "token",
    "download_dir": "cache_dir",
    "tokenizer_revision": "tokenizer_revision",
}
"""transformers' names for vLLM's, so that the replay finds the same files."""
TRANSFORMERS_FORMAT = {"load_format": "hf", "config_format": "hf"}
"""Makes vLLM load the files that the run's hash covers and that the replay reads.

By default it prefers Mistral's `consolidated*.safetensors` and `params.json`. The two formats
must match, so a user who sets either one gets neither of these.
"""
# With vLLM's own defaults, a model of 30B parameters is reported not to start on one H100.
MOST_SEQUENCES = 256
MOST_BATCHED_TOKENS = 2048


class VllmSource(LocalSource):
    """It yields no job before vLLM has exited, so that the replay has the GPU to itself."""

    engine = BackendInfo("vllm")

    def __init__(self, pretrained: str, **args: Any) -> None:
        refuse_unsupported(args)
        if not isinstance(pretrained, str):
            raise UspaceError(
                "vLLM needs the model's name or folder in pretrained, not a loaded model."
            )
        if find_spec("vllm") is None:
            raise UspaceError(
                "vLLM is not installed. Install this package with its extra, as in "
                "pip install '.[vllm]', or use --model uspace-hf."
            )
        ours = {k: v for k, v in args.items() if k in (*OUR_ARGS, *REPLAY_ARGS)}
        theirs = {k: v for k, v in args.items() if k not in ours and k not in DROPPED_ARGS}
        if theirs:
            refuse_unknown(theirs, {*_vllm_names(), *OUR_ARGS, *REPLAY_ARGS}, "--model_args")
        if rows := RowLimit.of(args).most:
            theirs.setdefault("max_num_seqs", rows)
        if theirs.get("data_parallel_size", 1) != 1:
            raise UspaceError(
                "vLLM refuses data_parallel_size in one process. Use tensor_parallel_size, or run "
                "one command for each GPU with shard=I/N: together they are one run."
            )
        ours |= {name: theirs[key] for key, name in HUB_NAMES.items() if theirs.get(key)}
        if theirs.get("max_model_len") in (-1, "auto"):
            del theirs["max_model_len"]  # We ask for just the length that the jobs need.
        self.seed = _checked_seed(theirs.pop("seed", None))
        self.visible = _visible_devices(ours.get("device"), theirs)
        self._run: Run | None = None
        self.has_own_limit = bool(theirs.get("max_model_len"))
        if self.has_own_limit:
            ours["max_length"] = theirs["max_model_len"]
        if theirs.get("quantization"):
            logger.warning("vLLM quantises the model, but signals come from its weights as stored.")
        if _devices(theirs) > 1 and torch.cuda.device_count() > 1:
            ours.setdefault("parallelize", True)
        super().__init__(pretrained, **ours)
        if self.recorder.spec.weights.adapted:
            raise UspaceError(
                f"{pretrained} holds an adapter, which the replay would load and vLLM would not. "
                "Merge it into the weights, move it away, or use --model uspace-hf."
            )
        self.args = theirs
        """vLLM's own arguments, passed through."""
        self.engine = BackendInfo(
            "vllm", {k: v for k, v in theirs.items() if k not in NEUTRAL_ARGS}
        )

    def setup_for(self, tasks: Sequence[TaskItems], gen_kwargs: Json, system: str | None) -> Setup:
        """`max_model_len` cuts the default budgets only where these items need that."""
        spec, cut = self.recorder.spec, self.setup(gen_kwargs, system)
        if not self.has_own_limit:
            return cut
        whole = choose_setup(spec, gen_kwargs, system, spec.own_context or sys.maxsize)
        # A run that was begun under the cut budget resumes under it.
        begun = whole != cut and self.root and find_run(self.root, self.settings(cut))
        if whole == cut or (begun and {c.task for c in begun.cells()} & {t.name for t in tasks}):
            return cut
        try:
            for task in tasks:
                self.check(whole, requests_for(task))
        except UspaceError:
            logger.warning(
                "The usual budget does not fit in max_model_len, so it is cut to half of that. To "
                "choose another, add --gen_kwargs max_gen_toks=N."
            )
            return cut
        return whole

    def resume(self, run: Run, setup: Setup) -> None:
        super().resume(run, setup)
        self._run = run

    def notes(self) -> Json:
        ours = self.recorder.spec.saved_args()
        if self.has_own_limit:
            del ours["max_length"]
        return {"model_args": ours, "vllm_args": self.engine.options}

    def generate(
        self, jobs: Sequence[Job], sampling: Sampling, monitor: GenerationMonitor
    ) -> Iterator[Job]:
        # vLLM cannot write the marker for a model, so forced traces take a second round.
        waiting: Sequence[Job] = jobs
        while requests := {job: request for job in waiting if (request := _request(job))}:
            self.recorder.unload()
            monitor.over(
                len(requests), is_fresh=not any(one["tokens"] for one in requests.values())
            )
            failed = set(self._run_child(requests, sampling, monitor))
            waiting = [job for job in requests if job not in failed]
        for job in jobs:
            latest = _latest(job)
            if latest.finish:
                job.push_all(latest.tokens[len(job.tokens) :])
                job.finish = latest.finish
                yield job

    def _run_child(
        self, requests: dict[Job, Json], sampling: Sampling, monitor: GenerationMonitor
    ) -> list[Job]:
        """Returns the jobs for which vLLM gave nothing."""
        pending = dict(enumerate(requests))
        # The child appends each finished request's index to this log. To try every job's file
        # each second would burden a cluster's shared file system.
        with tempfile.NamedTemporaryFile(prefix="uspace-vllm-", buffering=0) as finished_log:
            plan = self._plan(requests, sampling) | {"finished_log": finished_log.name}
            with _child(plan) as child, monitor:
                running = True
                while running:
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(1)
                    running = child.poll() is None
                    if running:
                        to_check = [int(index) for index in finished_log.read().split()]
                    else:  # The child may have died between saving an answer and logging it.
                        to_check = list(pending)
                    for index in to_check:
                        job = pending.get(index)
                        if job is not None and _arrived(job, requests[job], monitor):
                            del pending[index]
        waiting = list(pending.values())
        if child.returncode and waiting:
            raise UspaceError(
                f"vLLM stopped with status {child.returncode}; its own message is above. Finished "
                "generations are kept: mend the cause and run the same command again."
            )
        # Only now, as an argument that stops vLLM must not stop `uspace score` on this run later.
        if self._run:
            proven = {k: v for k, v in self.args.items() if k != "hf_token"}
            self._run.note(self.notes() | {"vllm_args": proven})
        return waiting

    def _plan(self, requests: dict[Job, Json], sampling: Sampling) -> Json:
        spec, jobs = self.recorder.spec, [*requests]
        engine = {
            "model": spec.name,
            "dtype": spec.dtype,
            "generation_config": "vllm",  # Or the checkpoint's sampling would fill in for ours.
            "max_model_len": max(len(job.prompt_ids) + job.budget for job in jobs),
            "max_num_seqs": min(
                MOST_SEQUENCES, self.args.get("max_num_batched_tokens") or MOST_SEQUENCES
            ),
            "language_model_only": True,
            **{name: spec.load_args[name] for name in SHARED_ARGS if name in spec.load_args},
            "tokenizer_revision": spec.tokenizer_revision,
        }
        if not self.args.keys() & TRANSFORMERS_FORMAT.keys():
            engine |= TRANSFORMERS_FORMAT
        if self.args.get("enable_chunked_prefill") is not False:  # Or a whole trace has to fit.
            engine["max_num_batched_tokens"] = max(
                MOST_BATCHED_TOKENS, self.args.get("max_num_seqs") or 0
            )
        return {
            "parent": os.getpid(),
            "environment": self.visible,
            "engine": engine | self.args,
            "sampling": {**asdict(sampling), "stop_token_ids": sorted(jobs[0].rules.stop_tokens)},
            "requests": [*requests.values()],
        }


def _devices(args: Json) -> int:
    return int(args.get("tensor_parallel_size", 1) * args.get("pipeline_parallel_size", 1))


def _checked_seed(seed: object) -> int | None:
    """Under lm-eval's `vllm` it seeds the sampling. At its default there, --seed decides."""
    if seed is None or seed == 1234:
        return None
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise UspaceError(f"seed={seed} is not valid: give a whole number below 2**32.")
    logger.info("seed=%d in --model_args is the run's seed, in place of --seed.", seed)
    return seed


def _visible_devices(device: str | None, args: Json) -> dict[str, str]:
    """vLLM has no device argument, so its process is shown just the GPU of the replay."""
    if device in (None, "auto", "cuda", LM_EVAL_DEFAULT_DEVICE):
        return {}
    kind, _, index = str(device).partition(":")
    shown = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if kind == "cuda" and index.isdigit() and _devices(args) == 1:
        return {"CUDA_VISIBLE_DEVICES": shown[int(index)] if shown[int(index) :] else index}
    logger.warning(
        "vLLM ignores --device %s, which moves only the replay. Choose its GPUs with "
        "CUDA_VISIBLE_DEVICES.",
        device,
    )
    return {}


def _vllm_names() -> set[str]:
    from vllm import LLM, EngineArgs

    return {*inspect.signature(LLM).parameters, *(field.name for field in fields(EngineArgs))}


def _latest(job: Job) -> Transcript:
    """The job as far as its stash takes it. Jobs themselves stay small until they are yielded."""
    kept = job.stash.read() if job.stash else None
    latest = Transcript(job.rules, job.budget, job.stop_strings)
    latest.push_all(max(job.tokens, kept["tokens"] if kept else [], key=len))
    latest.push_all(list(latest.dictated))
    if kept and not latest.tokens:  # vLLM ended the generation before any token.
        latest.finish = "stop"
    return latest


def _request(job: Job) -> Json | None:
    """What vLLM has to add next, unless the job has ended."""
    assert job.stash is not None
    latest = _latest(job)
    if latest.finish:
        return None
    done, end = len(latest.tokens), job.budget
    if latest.first_marker is None:
        end = job.rules.think_budget or end
    # vLLM cannot go on within a stream, and the same seed would repeat its first numbers.
    seed = stream_seed(job.stream, "continued", "", done) if done else job.stream
    return {
        "prompt_ids": job.prompt_ids,
        "tokens": latest.tokens,
        "sampling": {"seed": seed, "max_tokens": end - done},
        "stash": str(job.stash.path.resolve()),
        "key": job.stash.key,
    }


def _arrived(job: Job, request: Json, monitor: GenerationMonitor) -> bool:
    kept = job.stash.read() if job.stash else None
    new = len(kept["tokens"]) - len(request["tokens"]) if kept else -1
    if new < 0 or (new == 0 and request["tokens"]):
        return False
    monitor.add_tokens(new)
    show(_latest(job), monitor)
    return True


@contextmanager
def _child(plan: Json) -> Iterator["subprocess.Popen[bytes]"]:
    """The child leads a process group, so that vLLM's workers end with it."""
    child = subprocess.Popen(
        child_command("lm_eval_uspace.sources.vllm_child"),
        stdin=subprocess.PIPE,
        stdout=2,  # lm-eval's table is on the standard output.
        env={"VLLM_NO_USAGE_STATS": "1", **child_environment(), **plan["environment"]},
        start_new_session=True,
    )
    try:
        assert child.stdin is not None
        with suppress(BrokenPipeError), child.stdin:
            child.stdin.write(json.dumps(plan).encode())
        yield child
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
