"""The source behind `--model uspace-vllm`: vLLM generates tokens, and transformers replays them.

vLLM runs in a child process (`vllm_child`), which saves each finished answer's tokens in the job's
*stash*, a file in the cell. When the child has exited and freed the GPU, `LocalSource` replays the
tokens to compute their signals. Either half resumes from the files after an interruption.

`vllm_arguments` divides the model arguments between the two, `vllm_files` keeps them to the same
files, and `vllm_process` runs the child.
"""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

import torch

from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.loading import refuse_unsupported_args
from lm_eval_uspace.model.prompt_encoder import choose_setup
from lm_eval_uspace.sources.local import LocalSource
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.source import requests_to_check
from lm_eval_uspace.sources.vllm_arguments import (
    checked_seed,
    engine_defaults,
    gpu_count,
    split_args,
    visible_devices,
)
from lm_eval_uspace.sources.vllm_files import file_formats, refuse_unhashed_files
from lm_eval_uspace.sources.vllm_process import next_requests, run_child, stashed_transcript
from lm_eval_uspace.store.backends import VllmSettings
from lm_eval_uspace.store.run import Run, find_run
from lm_eval_uspace.store.settings import Sampling, Setup
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)


class VllmSource(LocalSource):
    """A `LocalSource` that has vLLM generate its tokens.

    Attributes:
        args: The arguments that are passed through to vLLM.
        child_env: Environment variables that select the child's GPU.
        has_max_model_len: Whether the user has limited the context with `max_model_len`.
    """

    engine = VllmSettings()

    def __init__(self, pretrained: str, **args: Any) -> None:
        refuse_unsupported_args(args)
        if not isinstance(pretrained, str):
            raise UspaceError(
                "vLLM needs the model's name or folder in pretrained, not a loaded model."
            )
        if find_spec("vllm") is None:
            raise UspaceError(
                "vLLM is not installed. Install this package with its extra, as in "
                "pip install '.[vllm]', or use --model uspace-hf."
            )
        replay_args, vllm_args = split_args(args)
        self.seed = checked_seed(vllm_args.pop("seed", None))
        self.child_env = visible_devices(replay_args.get("device"), vllm_args)
        self._run: Run | None = None
        self.has_max_model_len = bool(vllm_args.get("max_model_len"))
        if self.has_max_model_len:
            replay_args["max_length"] = vllm_args["max_model_len"]  # The replay's name for it.
        if vllm_args.get("quantization"):
            logger.warning("vLLM quantises the model, but signals come from its weights as stored.")
        # A model that vLLM spreads over several GPUs may not fit on one for the replay either.
        if gpu_count(vllm_args) > 1 and torch.cuda.device_count() > 1:
            replay_args.setdefault("parallelize", True)
        super().__init__(pretrained, **replay_args)
        if self.recorder.spec.weights.has_adapter:
            raise UspaceError(
                f"{pretrained} holds an adapter, which the replay would load and vLLM would not. "
                "Merge it into the weights, move it away, or use --model uspace-hf."
            )
        self.args = vllm_args
        self.engine = VllmSettings.from_json(vllm_args)

    def setup(self, gen_kwargs: Json, system: str | None = None) -> Setup:
        """Return the setup, after checking that vLLM would load the hashed files.

        The constructor does not check that, so that any stored run can be reopened for a replay.
        """
        refuse_unhashed_files(self.recorder.spec.checkpoint, self.args)
        return super().setup(gen_kwargs, system)

    def setup_for(self, tasks: Sequence[TaskItems], gen_kwargs: Json, system: str | None) -> Setup:
        """Return the setup, with the default budgets reduced only if these items need that.

        The method `setup` does not know the prompts, so it caps a default budget at half of
        `max_model_len`. Another budget means another run folder. So the usual budget is kept
        whenever it fits in `max_model_len` together with each of these prompts.
        """
        reduced = self.setup(gen_kwargs, system)
        if not self.has_max_model_len:
            return reduced
        spec = self.recorder.spec
        # The model's own context length, whatever `max_model_len` says. It may be unknown.
        model_context = spec.config_context_length or sys.maxsize
        full = choose_setup(spec, gen_kwargs, system, model_context)
        # A run that was begun under the reduced budget resumes under it.
        if full == reduced or self._has_begun(reduced, tasks):
            return reduced
        try:
            for task in tasks:
                self.check(full, requests_to_check(task))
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

    def args_for_manifest(self) -> Json:
        """Return the arguments of the replay and of vLLM, for the manifest."""
        replay_args = self.recorder.spec.args_for_manifest()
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
        requests = next_requests(jobs)
        while requests:
            self.recorder.unload()
            is_fresh = not any(request["tokens"] for request in requests.values())
            monitor.progress_bar(len(requests), is_fresh=is_fresh)
            failed = set(self._run_child(requests, sampling, monitor))
            # The jobs that stopped at `think_budget` go into another round. Failed ones do not.
            requests = next_requests([job for job in requests if job not in failed])
        for job in jobs:
            transcript = stashed_transcript(job)  # All its tokens so far, and whether they end.
            if transcript.finish:
                job.push_all(transcript.tokens[len(job.tokens) :])
                job.finish = transcript.finish
                yield job

    def _run_child(
        self, requests: dict[Job, Json], sampling: Sampling, monitor: GenerationMonitor
    ) -> list[Job]:
        """Run vLLM once on these requests, and return the jobs for which it gave nothing."""
        unanswered = run_child(self._plan(requests, sampling), requests, monitor)
        # `uspace score` starts vLLM with the recorded arguments, so they are recorded only once
        # they are known to work.
        if self._run:
            public_args = {
                name: value for name, value in self.args.items() if not VllmSettings.is_secret(name)
            }
            self._run.note(self.args_for_manifest() | {"vllm_args": public_args})
        return unanswered

    def _plan(self, requests: dict[Job, Json], sampling: Sampling) -> Json:
        """Return the instructions for the child process. `vllm_child` describes their fields."""
        spec = self.recorder.spec
        refuse_unhashed_files(spec.checkpoint, self.args)  # A reopened run has skipped `setup`.
        jobs = list(requests)
        stop_tokens = sorted(jobs[0].rules.stop_tokens)  # All jobs have the same ones.
        return {
            "parent": os.getpid(),
            "environment": self.child_env,
            "engine": engine_defaults(spec, self.args, jobs) | self.args | file_formats(self.args),
            "sampling": {**asdict(sampling), "stop_token_ids": stop_tokens},
            "requests": list(requests.values()),
        }
