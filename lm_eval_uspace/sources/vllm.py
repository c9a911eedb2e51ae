"""The source behind `--model uspace-vllm`: vLLM generates tokens, and transformers replays them.

vLLM runs in a child process (`vllm_child`), which saves each finished answer's tokens in a file in
the cell, the job's *stash*. When the child has exited and freed the GPU, `LocalSource` replays the
tokens to compute their signals. After an interruption, both steps resume from the saved files.

Three modules help this one. `vllm_arguments` divides the model arguments between vLLM and the
replay. `vllm_files` makes sure that both load the same model files. `vllm_process` runs the child.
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
    gpu_count,
    split_args,
    visible_devices,
    vllm_defaults,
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
        args: All arguments that are passed through to vLLM. `engine.options` holds only those that
            change the answers.
        seed: The run's seed from the model arguments, or None if lm-eval's `--seed` decides.
        child_env: Environment variables that select the child's GPU.
        has_max_model_len: Whether the user has limited the context with `max_model_len`.
    """

    engine = VllmSettings()
    """The stored setting `engine`: the name "vllm", and the vLLM arguments that change the answers.

    This class-level value has no arguments. `LocalSource.reopen` reads the name from it before an
    instance exists. `__init__` gives each instance its own value, which includes the arguments.
    """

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
        """The run that is getting new traces, or None if `resume` has not been called."""
        self.has_max_model_len = bool(vllm_args.get("max_model_len"))
        if self.has_max_model_len:
            replay_args["max_length"] = vllm_args["max_model_len"]  # The replay has the same limit.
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
        """Return the setup, after checking that vLLM would load only fingerprinted model files.

        The check is not in the constructor, because reopening a stored run for a replay does not
        start vLLM, and must always be possible.
        """
        refuse_unhashed_files(self.recorder.spec.checkpoint, self.args)
        return super().setup(gen_kwargs, system)

    def setup_for(self, tasks: Sequence[TaskItems], gen_kwargs: Json, system: str | None) -> Setup:
        """Return the setup for these tasks, with uncapped default budgets whenever they fit.

        The method `setup` does not know the prompts, so it caps a default budget at half of
        `max_model_len`. This method drops the cap if every prompt plus the uncapped budget fits in
        `max_model_len`.

        A needless cap would change the run's fingerprint. A user who adds `max_model_len` partway
        through a run would then start a new run instead of resuming.
        """
        capped = self.setup(gen_kwargs, system)
        if not self.has_max_model_len:
            return capped
        spec = self.recorder.spec
        # The model's own context length, regardless of `max_model_len`. Unlimited if it is unknown.
        model_context = spec.config_context_length or sys.maxsize
        uncapped = choose_setup(spec, gen_kwargs, system, model_context)
        # If a run was begun with the capped budget, keep the cap so that the run resumes.
        if uncapped == capped or self._has_begun(capped, tasks):
            return capped
        try:
            for task in tasks:
                self.check(uncapped, requests_to_check(task))  # Raises if a prompt does not fit.
        except UspaceError:
            logger.warning(
                "The usual budget does not fit in max_model_len, so it is cut to half of that. To "
                "choose another, add --gen_kwargs max_gen_toks=N."
            )
            return capped
        return uncapped

    def _has_begun(self, setup: Setup, tasks: Sequence[TaskItems]) -> bool:
        """Return whether a stored run under this setup has a cell for any of the tasks."""
        # `root` is the parent folder of the runs, or None if this source was not given one.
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
        """Return the replay's arguments, and those of vLLM's arguments that change the answers."""
        replay_args = self.recorder.spec.args_for_manifest()
        if self.has_max_model_len:
            del replay_args["max_length"]  # It was derived from vLLM's `max_model_len`.
        return {"model_args": replay_args, "vllm_args": self.engine.options}

    def generate(
        self, jobs: Sequence[Job], sampling: Sampling, monitor: GenerationMonitor
    ) -> Iterator[Job]:
        """Have vLLM generate the jobs' tokens, and yield the jobs that ended.

        No job is yielded before vLLM has exited, so that the replay has the GPU to itself.

        vLLM cannot force the marker at `think_budget`, so we have it stop there instead.
        `next_requests` then appends the marker, and vLLM runs again to generate the rest.
        """
        requests = next_requests(jobs)  # Maps each unfinished job to its request for vLLM.
        while requests:
            self.recorder.unload()  # Free the GPU for vLLM.
            already_generated = [request["tokens"] for request in requests.values()]
            all_start_from_scratch = not any(already_generated)
            # With `is_fresh`, the monitor warns if the first answers are, say, all truncated.
            monitor.progress_bar(len(requests), is_fresh=all_start_from_scratch)
            plan = self._plan(requests, sampling)
            unanswered = set(run_child(plan, requests, monitor))
            self._store_vllm_args()
            # The jobs that stopped at `think_budget` go into another round. A job for which vLLM
            # gave nothing is dropped, since it could otherwise be requested forever.
            requests = next_requests([job for job in requests if job not in unanswered])
        for job in jobs:
            transcript = stashed_transcript(job)  # All of the answer's tokens so far.
            if transcript.finish:  # Why the answer ended, such as "stop". None if it has not ended.
                # `job.tokens` is empty, unless the job continues the tokens of a sibling run.
                new_tokens = transcript.tokens[len(job.tokens) :]
                job.push_all(new_tokens)
                job.finish = transcript.finish
                yield job

    def _store_vllm_args(self) -> None:
        """Write all of vLLM's arguments to the run's manifest, except any that may be a credential.

        This adds those that `args_for_manifest` leaves out, such as `gpu_memory_utilization`. Call
        it only after vLLM has run successfully, because `uspace score` reuses the stored arguments.
        """
        if self._run:
            public_args = {
                name: value for name, value in self.args.items() if not VllmSettings.is_secret(name)
            }
            self._run.note(self.args_for_manifest() | {"vllm_args": public_args})

    def _plan(self, requests: dict[Job, Json], sampling: Sampling) -> Json:
        """Return the instructions for the child process. `vllm_child` describes their fields."""
        spec = self.recorder.spec
        # Repeat the check of `setup`, because that method is not called for a reopened run.
        refuse_unhashed_files(spec.checkpoint, self.args)
        jobs = list(requests)
        stop_rules = jobs[0].rules  # All jobs have the same stop tokens.
        return {
            "parent": os.getpid(),
            "environment": self.child_env,
            # The arguments of `vllm.LLM`. Each dict overrides those to its left.
            "engine": vllm_defaults(spec, self.args, jobs) | self.args | file_formats(self.args),
            "sampling": {**asdict(sampling), "stop_token_ids": sorted(stop_rules.stop_tokens)},
            "requests": list(requests.values()),
        }
