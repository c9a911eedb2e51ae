"""The source behind `--model uspace-vllm`: vLLM generates tokens, and transformers replays them.

vLLM runs in a child process (`vllm_child`), which saves each finished answer's tokens in the job's
*stash*, a file in the cell. When the child has exited and freed the GPU, `LocalSource` replays the
tokens to compute their signals. Either half resumes from the files after an interruption.

Of the model arguments, our own and those of transformers go to the replay, and the rest to vLLM.
"""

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
from typing import IO, Any

import torch

from lm_eval_uspace.data.draw import stream_seed
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.loading import refuse_unsupported
from lm_eval_uspace.model.options import OUR_ARGS, RowLimit
from lm_eval_uspace.model.placement import LM_EVAL_DEFAULT_DEVICE
from lm_eval_uspace.model.prompt_encoder import choose_setup
from lm_eval_uspace.model.transcript import Transcript
from lm_eval_uspace.sources.local import LocalSource, report_generation
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.source import DEFAULT_SEED, requests_for
from lm_eval_uspace.store.backends import VllmSettings
from lm_eval_uspace.store.run import Run, find_run
from lm_eval_uspace.store.settings import Sampling, Setup
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown_keys
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.subprocesses import child_command, child_environment

logger = logging.getLogger(__name__)

# These arguments of the replay are passed on to vLLM, so that both load the same files.
SHARED_ARGS = ("revision", "trust_remote_code", "tokenizer")
# These arguments go to transformers.
REPLAY_ARGS = (
    "dtype", "tokenizer", "trust_remote_code", "add_bos_token", "max_length", "device",
    "parallelize", "max_memory_per_gpu", "max_cpu_memory", "offload_folder", "attn_implementation",
    "device_map", "use_kernels",
)  # fmt: skip
# lm-eval's own `vllm` model accepts these. They are not passed on to vLLM.
DROPPED_ARGS = ("batch_size", "max_batch_size", "prefix_token_id", "truncation_side", "swap_space")
HUB_NAMES = {
    "hf_token": "token",
    "download_dir": "cache_dir",
    "tokenizer_revision": "tokenizer_revision",
}
"""Maps vLLM's argument names to transformers', so that the replay finds the same files."""
TRANSFORMERS_FORMAT = {"load_format": "hf", "config_format": "hf"}
"""Makes vLLM load the files that the run's hash covers and that the replay reads.

By default it prefers Mistral's `consolidated*.safetensors` and `params.json`. The two formats
must match, so a user who sets either one gets neither of these.
"""
# Our defaults for vLLM's batch limits. With its own, larger ones, a model of 30B parameters is
# reported not to start on one H100.
MAX_SEQUENCES = 256
MAX_BATCHED_TOKENS = 2048
# How often the parent looks for finished answers.
POLL_SECONDS = 1


class VllmSource(LocalSource):
    """A `LocalSource` that has vLLM generate its tokens.

    Attributes:
        args: The arguments that are passed through to vLLM.
        child_env: Environment variables that select the child's GPU.
        has_max_model_len: Whether the user has limited the context with `max_model_len`.
    """

    engine = VllmSettings()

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
        replay_args, vllm_args = _split_args(args)
        self.seed = _checked_seed(vllm_args.pop("seed", None))
        self.child_env = _visible_devices(replay_args.get("device"), vllm_args)
        self._run: Run | None = None
        self.has_max_model_len = bool(vllm_args.get("max_model_len"))
        if self.has_max_model_len:
            replay_args["max_length"] = vllm_args["max_model_len"]
        if vllm_args.get("quantization"):
            logger.warning("vLLM quantises the model, but signals come from its weights as stored.")
        if _gpu_count(vllm_args) > 1 and torch.cuda.device_count() > 1:
            replay_args.setdefault("parallelize", True)
        super().__init__(pretrained, **replay_args)
        if self.recorder.spec.weights.adapted:
            raise UspaceError(
                f"{pretrained} holds an adapter, which the replay would load and vLLM would not. "
                "Merge it into the weights, move it away, or use --model uspace-hf."
            )
        self.args = vllm_args
        self.engine = VllmSettings.from_json(vllm_args)

    def setup_for(self, tasks: Sequence[TaskItems], gen_kwargs: Json, system: str | None) -> Setup:
        """Return the setup, with the default budgets reduced only if these items need that.

        `setup` caps a default budget at half of the context, and so of `max_model_len`. That
        would start a new run even where the full budget fits behind every prompt.
        """
        reduced = self.setup(gen_kwargs, system)
        if not self.has_max_model_len:
            return reduced
        spec = self.recorder.spec
        model_context = spec.config_context or sys.maxsize
        full = choose_setup(spec, gen_kwargs, system, model_context)
        # A run that was begun under the reduced budget resumes under it.
        if full == reduced or self._has_begun(reduced, tasks):
            return reduced
        try:
            for task in tasks:
                self.check(full, requests_for(task))
        except UspaceError:
            logger.warning(
                "The usual budget does not fit in max_model_len, so it is cut to half of that. To "
                "choose another, add --gen_kwargs max_gen_toks=N."
            )
            return reduced
        return full

    def _has_begun(self, setup: Setup, tasks: Sequence[TaskItems]) -> bool:
        """Return whether a stored run under this setup has a cell for any of the tasks."""
        run = find_run(self.root, self.settings(setup)) if self.root else None
        if run is None:
            return False
        task_names = {task.name for task in tasks}
        return any(cell.task in task_names for cell in run.cells())

    def resume(self, run: Run, setup: Setup) -> None:
        """Prepare to add to this run, and remember it so that vLLM's arguments can be recorded."""
        super().resume(run, setup)
        self._run = run

    def notes(self) -> Json:
        """Return the arguments of the replay and of vLLM, for the manifest."""
        replay_args = self.recorder.spec.saved_args()
        if self.has_max_model_len:
            del replay_args["max_length"]  # It was derived from vLLM's `max_model_len`.
        return {"model_args": replay_args, "vllm_args": self.engine.options}

    def generate(
        self, jobs: Sequence[Job], sampling: Sampling, monitor: GenerationMonitor
    ) -> Iterator[Job]:
        """Have vLLM generate the jobs' tokens, and yield the jobs that ended.

        No job is yielded before vLLM has exited, so that the replay has the GPU to itself.
        vLLM cannot force the marker at `think_budget`. It stops there instead, and a second round
        continues after the marker that we append.
        """
        requests = _next_requests(jobs)
        while requests:
            self.recorder.unload()
            is_fresh = not any(request["tokens"] for request in requests.values())
            monitor.over(len(requests), is_fresh=is_fresh)
            failed = set(self._run_child(requests, sampling, monitor))
            requests = _next_requests([job for job in requests if job not in failed])
        for job in jobs:
            transcript = _stashed_transcript(job)
            if transcript.finish:
                job.push_all(transcript.tokens[len(job.tokens) :])
                job.finish = transcript.finish
                yield job

    def _run_child(
        self, requests: dict[Job, Json], sampling: Sampling, monitor: GenerationMonitor
    ) -> list[Job]:
        """Run vLLM once on these requests, and return the jobs for which it gave nothing."""
        with tempfile.NamedTemporaryFile(prefix="uspace-vllm-", buffering=0) as finished_log:
            plan = self._plan(requests, sampling) | {"finished_log": finished_log.name}
            with _child(plan) as child, monitor:
                unanswered = _follow_child(child, finished_log, requests, monitor)
        if child.returncode and unanswered:
            raise UspaceError(
                f"vLLM stopped with status {child.returncode}; its own message is above. Finished "
                "generations are kept: mend the cause and run the same command again."
            )
        # `uspace score` starts vLLM with the recorded arguments, so they are recorded only once
        # they are known to work.
        if self._run:
            public_args = {
                name: value for name, value in self.args.items() if not VllmSettings.is_secret(name)
            }
            self._run.note(self.notes() | {"vllm_args": public_args})
        return unanswered

    def _plan(self, requests: dict[Job, Json], sampling: Sampling) -> Json:
        """Return the instructions for the child process. `vllm_child` describes their fields."""
        jobs = list(requests)
        stop_tokens = sorted(jobs[0].rules.stop_tokens)  # All jobs have the same ones.
        return {
            "parent": os.getpid(),
            "environment": self.child_env,
            "engine": self._engine_defaults(jobs) | self.args,
            "sampling": {**asdict(sampling), "stop_token_ids": stop_tokens},
            "requests": list(requests.values()),
        }

    def _engine_defaults(self, jobs: Sequence[Job]) -> Json:
        """Return our arguments for `vllm.LLM`, which the user's own arguments override."""
        spec = self.recorder.spec
        # vLLM requires max_num_seqs <= max_num_batched_tokens, so each default yields to the
        # user's value for the other.
        user_batched_tokens = self.args.get("max_num_batched_tokens") or MAX_SEQUENCES
        user_sequences = self.args.get("max_num_seqs") or 0
        defaults = {
            "model": spec.name,
            "dtype": spec.dtype,
            "generation_config": "vllm",  # Ignore the checkpoint's own sampling defaults.
            "max_model_len": max(len(job.prompt_ids) + job.budget for job in jobs),
            "max_num_seqs": min(MAX_SEQUENCES, user_batched_tokens),
            "language_model_only": True,
            **{name: spec.load_args[name] for name in SHARED_ARGS if name in spec.load_args},
            "tokenizer_revision": spec.tokenizer_revision,
        }
        if not any(name in self.args for name in TRANSFORMERS_FORMAT):
            defaults |= TRANSFORMERS_FORMAT
        # Without chunked prefill a batch must hold a whole sequence, so we set no limit then.
        if self.args.get("enable_chunked_prefill") is not False:
            defaults["max_num_batched_tokens"] = max(MAX_BATCHED_TOKENS, user_sequences)
        return defaults


def _split_args(args: Json) -> tuple[Json, Json]:
    """Check the model arguments, and return those for the replay and those for vLLM."""
    replay_names = {*OUR_ARGS, *REPLAY_ARGS}
    replay_args = {}
    vllm_args = {}
    for name, value in args.items():
        if name in replay_names:
            replay_args[name] = value
        elif name not in DROPPED_ARGS:
            vllm_args[name] = value
    if vllm_args:  # Importing vLLM is slow, so it is skipped if there is nothing to check.
        refuse_unknown_keys(vllm_args, _vllm_names() | replay_names, "--model_args")

    max_batch_size = RowLimit.from_args(args).most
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
        del vllm_args["max_model_len"]  # We ask for just the length that the jobs need.
    return replay_args, vllm_args


def _gpu_count(args: Json) -> int:
    """Return the number of GPUs that vLLM uses under these arguments."""
    return int(args.get("tensor_parallel_size", 1) * args.get("pipeline_parallel_size", 1))


def _checked_seed(seed: object) -> int | None:
    """Validate the model argument `seed`, and return it, or None if `--seed` should decide.

    In lm-eval's own `vllm` model this argument seeds the sampling, so we use it as the run's seed.
    Its default value there counts as not given.
    """
    if seed is None or seed == DEFAULT_SEED:
        return None
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise UspaceError(f"seed={seed} is not valid: give a whole number below 2**32.")
    logger.info("seed=%d in --model_args is the run's seed, in place of --seed.", seed)
    return seed


def _visible_devices(device: str | None, args: Json) -> dict[str, str]:
    """Return the environment variables that put vLLM on the GPU that `--device` names.

    vLLM has no device argument, so its process is shown only that one GPU.
    """
    if device in (None, "auto", "cuda", LM_EVAL_DEFAULT_DEVICE):
        return {}
    kind, _, index = str(device).partition(":")
    if kind == "cuda" and index.isdigit() and _gpu_count(args) == 1:
        # `cuda:1` means the second of the GPUs that are visible to this process.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        gpu = visible[int(index)] if int(index) < len(visible) else index
        return {"CUDA_VISIBLE_DEVICES": gpu}
    logger.warning(
        "vLLM ignores --device %s, which moves only the replay. Choose its GPUs with "
        "CUDA_VISIBLE_DEVICES.",
        device,
    )
    return {}


def _vllm_names() -> set[str]:
    """Return the names of all arguments that the installed vLLM takes."""
    from vllm import LLM, EngineArgs

    return {*inspect.signature(LLM).parameters, *(field.name for field in fields(EngineArgs))}


def _stashed_transcript(job: Job) -> Transcript:
    """Return the job's tokens as far as its stash has them, with any marker that is now forced.

    The job itself is not changed, so that all jobs' tokens are never in memory at once.
    """
    stash = job.stash.read() if job.stash else None
    stashed_tokens = stash["tokens"] if stash else []
    transcript = Transcript(job.rules, job.budget, job.stop_strings)
    # The job may already have more tokens than its stash, from an earlier run.
    transcript.push_all(max(job.tokens, stashed_tokens, key=len))
    # `dictated` holds the marker's tokens if the thinking has just reached `think_budget`.
    transcript.push_all(list(transcript.dictated))
    if stash and not transcript.tokens:  # vLLM ended the generation before any token.
        transcript.finish = "stop"
    return transcript


def _next_requests(jobs: Sequence[Job]) -> dict[Job, Json]:
    """Return the request that continues each job, leaving out the jobs that have ended."""
    requests = {}
    for job in jobs:
        assert job.stash is not None
        transcript = _stashed_transcript(job)
        if transcript.finish:
            continue
        generated = len(transcript.tokens)
        limit = job.budget
        if transcript.first_marker is None and job.rules.think_budget:
            limit = job.rules.think_budget
        # vLLM cannot resume a stream of random numbers, and the same seed would repeat its first
        # numbers. So a continuation gets a seed of its own.
        seed = stream_seed(job.stream, "continued", "", generated) if generated else job.stream
        requests[job] = {
            "prompt_ids": job.prompt_ids,
            "tokens": transcript.tokens,
            "sampling": {"seed": seed, "max_tokens": limit - generated},
            "stash": str(job.stash.path.resolve()),
            "key": job.stash.key,
        }
    return requests


def _follow_child(
    child: "subprocess.Popen[bytes]",
    finished_log: IO[bytes],
    requests: dict[Job, Json],
    monitor: GenerationMonitor,
) -> list[Job]:
    """Show the child's progress until it exits, and return the jobs that it did not answer.

    The child appends each finished request's index to `finished_log`, and only those stashes are
    opened. To try every job's stash each second would burden a cluster's shared file system.
    """
    pending = dict(enumerate(requests))
    is_running = True
    while is_running:
        with suppress(subprocess.TimeoutExpired):
            child.wait(POLL_SECONDS)
        is_running = child.poll() is None
        if is_running:
            to_check = [int(index) for index in finished_log.read().split()]
        else:  # The child may have died between saving an answer and logging it.
            to_check = list(pending)
        for index in to_check:
            job = pending.get(index)
            if job is not None and _report_if_answered(job, requests[job], monitor):
                del pending[index]
    return list(pending.values())


def _report_if_answered(job: Job, request: Json, monitor: GenerationMonitor) -> bool:
    """Return whether the job's stash holds the answer to this request, and if so count it."""
    stash = job.stash.read() if job.stash else None
    if not stash:
        return False
    new_tokens = len(stash["tokens"]) - len(request["tokens"])
    # A continuation's stash may still be the previous round's. A fresh answer may be empty.
    if request["tokens"] and new_tokens <= 0:
        return False
    monitor.add_tokens(new_tokens)
    report_generation(_stashed_transcript(job), monitor)
    return True


@contextmanager
def _child(plan: Json) -> Iterator["subprocess.Popen[bytes]"]:
    """Start the child process and send it the plan. Kill it when the `with` block ends.

    The child leads its own process group, so that vLLM's workers are killed with it.
    """
    child = subprocess.Popen(
        child_command("lm_eval_uspace.sources.vllm_child"),
        stdin=subprocess.PIPE,
        stdout=2,  # Send its output to standard error, since lm-eval's table is on standard output.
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
