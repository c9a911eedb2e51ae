"""Run vLLM in a child process, and follow its progress through the jobs' stashes.

A `Job` is one answer that is being generated. Its *stash* is the file in which the child
(`vllm_child`) saves the answer's tokens. `VllmSource` calls `next_requests` and then `run_child`,
in rounds, until every job has ended. A second round is needed because vLLM cannot force the marker
at `think_budget`. It stops there instead, we append the marker, and the next round continues.
"""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from lm_eval_uspace.data.draw import random_stream_seed
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.transcript import Transcript
from lm_eval_uspace.sources.local import report_generation
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.subprocesses import child_command, child_environment

# How often the parent looks for finished answers.
POLL_SECONDS = 1


def run_child(plan: Json, requests: dict[Job, Json], monitor: GenerationMonitor) -> list[Job]:
    """Run vLLM once, and return the jobs that it did not answer although it exited normally.

    Args:
        plan: The instructions for the child process. `vllm_child` describes their fields.
        requests: The request of each job, in the same order as in `plan["requests"]`.
        monitor: Updates the progress bar as each answer ends.

    Raises:
        UspaceError: If vLLM failed before it had answered all the requests. A failure after the
            last answer is ignored.
    """
    with (
        tempfile.NamedTemporaryFile(prefix="uspace-vllm-", buffering=0) as finished_log,
        _child(plan | {"finished_log": finished_log.name}) as child,
        monitor,
    ):
        unanswered = _follow_child(child, finished_log, requests, monitor)
    if child.returncode and unanswered:
        raise UspaceError(
            f"vLLM stopped with status {child.returncode}; its own message is above. Finished "
            "generations are kept: fix the cause and run the same command again."
        )
    return unanswered


def stashed_transcript(job: Job) -> Transcript:
    """Return the job's tokens so far, followed by the marker if they have reached `think_budget`.

    The result's `finish` says why the generation ended, and is None if it has not ended. The job
    itself is left unchanged, so that the tokens of all jobs are not kept in memory at once.
    """
    # `job.stash` only names the file. Reading it gives None until the child has written it.
    stash = job.stash.read() if job.stash else None
    stashed_tokens = stash["tokens"] if stash else []
    # A `Transcript` checks each token that is pushed for the marker and for the answer's end.
    transcript = Transcript(job.rules, job.budget, job.stop_strings)
    # A job can start with tokens that are reused from an earlier run. A stash includes those tokens
    # and their continuation, so whichever list is longer is the more complete one.
    longer_tokens = max(job.tokens, stashed_tokens, key=len)
    transcript.push_all(longer_tokens)
    # `tokens_to_force` is the marker if the thinking has just reached `think_budget`, else empty.
    transcript.push_all(list(transcript.tokens_to_force))
    if stash and not transcript.tokens:  # vLLM has answered, but the answer is empty.
        transcript.finish = "stop"
    return transcript


def next_requests(jobs: Sequence[Job]) -> dict[Job, Json]:
    """Return the request that continues each job, leaving out the jobs that have ended."""
    requests = {}
    for job in jobs:
        assert job.stash is not None  # The child can return tokens only through a stash.
        transcript = stashed_transcript(job)
        if transcript.finish:
            continue
        n_generated = len(transcript.tokens)
        limit = job.budget
        is_still_thinking = transcript.first_marker_position is None
        if is_still_thinking and job.rules.think_budget:
            limit = job.rules.think_budget
        seed = job.sampling_seed
        if n_generated:
            # With the same seed, vLLM would reuse the random numbers of the first tokens. So a
            # continuation gets a new seed, which is a hash of the old seed and `n_generated`. The
            # old seed already differs between items, so `task` and `item_id` can be constants.
            seed = random_stream_seed(seed, task="continued", item_id="", sample=n_generated)
        requests[job] = {
            "prompt_ids": job.prompt_ids,
            "tokens": transcript.tokens,
            "sampling": {"seed": seed, "max_tokens": limit - n_generated},
            "stash": str(job.stash.path.resolve()),
            "key": job.stash.key,  # A hash of the job's inputs, which is saved with the tokens.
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
    opened. Opening every job's stash each second would burden a cluster's shared file system.
    """
    pending = dict(enumerate(requests))
    is_running = True
    while is_running:
        with suppress(subprocess.TimeoutExpired):
            child.wait(POLL_SECONDS)
        is_running = child.poll() is None
        if is_running:
            # `read` goes on from where it last stopped, so it gives only the new indexes.
            to_check = [int(index) for index in finished_log.read().split()]
        else:  # The child may have died between saving an answer and logging it.
            to_check = list(pending)
        for index in to_check:
            job = pending.get(index)
            if job is not None and _report_if_answered(job, requests[job], monitor):
                del pending[index]
    return list(pending.values())


def _report_if_answered(job: Job, request: Json, monitor: GenerationMonitor) -> bool:
    """Return whether the job's stash holds the answer to this request. If so, tell the monitor."""
    stash = job.stash.read() if job.stash else None
    if not stash:
        return False
    n_new_tokens = len(stash["tokens"]) - len(request["tokens"])
    is_continuation = bool(request["tokens"])
    # If a continuation's stash has no new tokens, it is still the stash of the previous round. A
    # first request has no earlier stash, so a stash without tokens means that its answer is empty.
    is_from_previous_round = is_continuation and n_new_tokens <= 0
    if is_from_previous_round:
        return False
    monitor.add_tokens(n_new_tokens)
    report_generation(stashed_transcript(job), monitor)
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
        # We switch vLLM's usage reports off. The user's environment or the plan can override that.
        env={"VLLM_NO_USAGE_STATS": "1", **child_environment(), **plan["environment"]},
        start_new_session=True,
    )
    try:
        assert child.stdin is not None
        # If the child dies at once, `run_child` reports its exit status.
        with suppress(BrokenPipeError), child.stdin:
            child.stdin.write(json.dumps(plan).encode())
        yield child
    finally:
        # Either error can mean that the group's processes have exited already.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
