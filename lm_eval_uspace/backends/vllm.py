"""Generate with vLLM in a child process. Each finished generation waits on disk for its replay."""

import json
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import Any

from lm_eval_uspace.backends.watch import Watch
from lm_eval_uspace.child import child_command, child_environment
from lm_eval_uspace.engine.job import Job
from lm_eval_uspace.engine.signals import Sampling
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import digest
from lm_eval_uspace.models.subject import Subject
from lm_eval_uspace.models.transcript import Transcript
from lm_eval_uspace.progress import Progress

# These change where and how fast vLLM runs, so a run may be resumed with other values.
NEUTRAL_ARGS = {
    "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "max_num_seqs",
    "distributed_executor_backend", "gpu_memory_utilization", "kv_cache_memory_bytes",
    "cpu_offload_gb", "max_num_batched_tokens", "max_model_len", "enforce_eager", "seed",
    "enable_chunked_prefill", "enable_prefix_caching", "disable_custom_all_reduce", "hf_token",
    "download_dir", "disable_log_stats", "enable_expert_parallel", "compilation_config",
}  # fmt: skip
SHARED_ARGS = ("revision", "trust_remote_code", "tokenizer")


@dataclass(frozen=True)
class Vllm:
    subject: Subject
    args: dict[str, Any]
    """vLLM's own arguments, passed through."""

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.args.items() if name not in NEUTRAL_ARGS}

    def generate(self, jobs: Sequence[Job], sampling: Sampling, label: str) -> None:
        """Afterwards each job has its tokens in its stash, unless vLLM failed on it."""
        waiting = [job for job in jobs if stashed_tokens(job) is None]
        if not waiting:
            return
        require_vllm()
        watch = Watch(len(waiting))
        with _child(self._plan(waiting, sampling)) as child, Progress(label, len(waiting)) as bar:
            running = True
            while running:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(1)
                running = child.poll() is None
                waiting = [job for job in waiting if not _arrived(job, bar, watch)]
        if child.returncode and waiting:
            raise UspaceError(
                f"vLLM stopped with status {child.returncode}; its own message is above. Finished "
                "generations are kept: mend the cause and run the same command again."
            )

    def _plan(self, jobs: Sequence[Job], sampling: Sampling) -> dict[str, Any]:
        subject = self.subject
        engine = {
            "model": subject.name,
            "dtype": subject.dtype,
            "generation_config": "vllm",  # Or the checkpoint's sampling would fill in for ours.
            "max_model_len": max(len(job.prompt_ids) + job.transcript.budget for job in jobs),
            **{name: subject.load_args[name] for name in SHARED_ARGS if name in subject.load_args},
        }
        requests = [
            {
                "prompt_ids": job.prompt_ids,
                "sampling": {"seed": job.stream, "max_tokens": job.transcript.budget},
                "stash": str(job.stash),
                "key": _key(job),
            }
            for job in jobs
        ]
        stop_tokens = sorted(jobs[0].transcript.rules.stop_tokens)
        return {
            "parent": os.getpid(),
            "engine": engine | self.args,
            "sampling": {**asdict(sampling), "stop_token_ids": stop_tokens},
            "requests": requests,
        }


def require_vllm() -> None:
    if find_spec("vllm") is None:
        raise UspaceError(
            "vLLM is not installed. Install this package with its extra, as in "
            "pip install '.[vllm]', or use --model uspace-hf."
        )


def stashed_tokens(job: Job) -> list[int] | None:
    """None unless the stash holds a whole generation for this very prompt and random stream."""
    assert job.stash is not None
    try:
        kept = json.loads(job.stash.read_bytes())
        tokens, transcript = kept["tokens"], job.transcript
        stopped = not tokens or tokens[-1] in transcript.rules.stop_tokens
        whole = stopped or len(tokens) == transcript.budget
        return tokens if whole and kept["key"] == _key(job) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _key(job: Job) -> str:
    return digest([job.prompt_ids, job.stream, job.transcript.budget])


def _arrived(job: Job, bar: Progress, watch: Watch) -> bool:
    if (tokens := stashed_tokens(job)) is None:
        return False
    bar.add_tokens(len(tokens))
    bar.finish_one()
    if watch.left:
        trial = Transcript(job.transcript.rules, job.transcript.budget, job.transcript.stop_strings)
        trial.push_all(tokens)
        watch.see(trial)
    return True


@contextmanager
def _child(plan: dict[str, Any]) -> Iterator["subprocess.Popen[bytes]"]:
    """The child leads a process group, so that vLLM's workers end with it."""
    child = subprocess.Popen(
        child_command("lm_eval_uspace.backends.vllm_child"),
        stdin=subprocess.PIPE,
        stdout=2,  # lm-eval's table is on the standard output.
        env={"VLLM_NO_USAGE_STATS": "1", **child_environment()},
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
