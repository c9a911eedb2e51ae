"""The source behind `--model uspace-hf`, which generates with our own decode loop.

Each request becomes a `Job`: the prompt's tokens, a budget, and the tokens and signals so far. The
decode loop records signals as it generates. A job that starts from an earlier run's tokens may
lack the signals of those tokens, and is then replayed after it has ended. While it waits for the
replay, its tokens are saved in a *stash* (a file in the cell), so that an interruption does not
lose them.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from transformers import PreTrainedModel

from lm_eval_uspace.model.describe import describe_model, describe_prompt
from lm_eval_uspace.model.engine.decode import Decoder
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.self_test import choose_decoding_mode, choose_page_size
from lm_eval_uspace.model.prompt_encoder import choose_setup
from lm_eval_uspace.model.transcript import Transcript
from lm_eval_uspace.sources.chat.client import CLIENT_ARGS
from lm_eval_uspace.sources.jobs import encode_prompt, new_job
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.source import AnswerRequest, RequestTraces
from lm_eval_uspace.sources.token_reuse import TokenReuse
from lm_eval_uspace.sources.weights_source import WeightsSource
from lm_eval_uspace.store.backends import BackendInfo, LocalSettings
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import NO_BASIS, PromptSettings, RunSettings, Sampling, Setup
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json


class LocalSource(WeightsSource):
    """A source that generates on local weights, and can continue an answer from stored tokens.

    The methods that `Source` declares are documented there. `VllmSource` is a subclass that
    replaces `generate`.
    """

    engine: BackendInfo = LocalSettings()
    """Holds the source's name ("hf" or "vllm") and any of its options that affect the answers."""

    def __init__(self, pretrained: str | PreTrainedModel, **args: Any) -> None:
        # Only our decode loop can steer. `VllmSource` runs this code too, with its own `engine`.
        can_steer = self.engine.name == "hf"
        self.recorder = Recorder(pretrained, can_steer=can_steer, **args)
        if self.recorder.steer:  # Steering changes the answers, so it becomes a stored setting.
            self.engine = LocalSettings(steer=str(self.recorder.steer))
        self.model = self.recorder.spec.name

    @classmethod
    def reopen(cls, run: Run, changes: Json) -> tuple["LocalSource", Setup]:
        """Load a stored run's model, and check that it is still the same model.

        `changes` are the user's `--model_args`, which override the run's stored arguments.
        """
        run.require_weights()
        stored = run.settings
        # Only a run that generated text is reopened. A multiple-choice run, which ranks options by
        # their likelihood, would lack these two settings.
        assert stored.generation
        assert isinstance(stored.prompt, PromptSettings)

        backend_args = run.manifest.get(f"{cls.engine.name}_args") or {}  # Such as `vllm_args`.
        # Arguments for a server, such as `base_url`, do not apply to local weights.
        local_changes = {name: value for name, value in changes.items() if name not in CLIENT_ARGS}
        args = run.manifest["model_args"] | backend_args | local_changes
        source = cls(**args)

        has_ready_made_prompts = stored.prompt.format == "task"  # A built-in task wrote them.
        if has_ready_made_prompts:
            # With `form="raw"`, a prompt is tokenised as it is. There is then no chat template in
            # which to find the marker, so the run's marker is used. `template_args` is restored
            # because it can hold `add_bos_token`, which affects how a prompt is tokenised.
            setup = Setup(
                stored.generation,
                form="raw",
                marker=stored.marker,
                template_args=stored.prompt.template_args or {},
            )
        else:
            setup = Setup(stored.generation, system=stored.prompt.system)

        differing = run.differences(source._reopened_settings(stored, setup))
        if differing:
            # If the commit was not recorded, the message shows a placeholder.
            commit = run.manifest["provenance"].get("commit") or "COMMIT"
            raise UspaceError(
                f"{source.model} differs from the model of {run.path} in {', '.join(differing)}. "
                "Remove the --model_args that change these settings, or point to the same model "
                f"with pretrained=...,revision={commit}."
            )
        source.recorder.basis = run.basis  # Use the stored basis instead of making a new one.
        return source, setup

    def _reopened_settings(self, stored: RunSettings, setup: Setup) -> RunSettings:
        """Return a copy of a run's settings in which the model's fields describe the loaded model.

        If the copy differs from `stored`, the loaded model is not the one that made the run.
        """
        prompt_encoder = self.recorder.prompt_encoder(setup)
        return stored.with_changes(
            engine=self._reopened_engine(stored),
            weights=self.recorder.spec.identity,
            prompt=prompt_encoder.chat.settings(),
            marker=prompt_encoder.marker,
            # The run's basis is valid only at the run's block, so the blocks must match.
            block=self.recorder.spec.block,
            # `reopen` reuses the stored basis, so only the option `lens=off` can change this field.
            basis=stored.basis if self.recorder.has_lens else NO_BASIS,
        )

    def _reopened_engine(self, stored: RunSettings) -> BackendInfo | None:
        """Return the value that `stored.engine` must equal for the run to be reopened."""
        if self.recorder.steer:  # A steered model may reopen only a run with the same steering.
            return self.engine
        if stored.source == self.engine.name:  # The same source must have the same options.
            return self.engine
        return stored.engine  # Any run of another source, such as a server, is accepted.

    def setup(self, gen_kwargs: Json, system: str | None = None) -> Setup:
        """Combine `--gen_kwargs` and the system instruction with the model's defaults."""
        return choose_setup(self.recorder.spec, gen_kwargs, system)

    def facts(self, setup: Setup) -> dict[str, str]:
        """Describe the model and its prompt format, for the terminal."""
        prompt_encoder = self.recorder.prompt_encoder(setup)
        return describe_model(self.recorder.spec) | describe_prompt(prompt_encoder)

    def check(self, setup: Setup, requests: Sequence[AnswerRequest]) -> None:
        """Raise an error if a prompt and its budget do not fit in the model's context."""
        prompts = [encode_prompt(self.recorder, setup, request) for request in requests]
        items = [request.item for request in requests]
        task = requests[0].task  # All the requests belong to one task.
        self.recorder.prompt_encoder(setup).check_prompts_fit_context(task, items, prompts)

    def assumes_no_thinking(self, setup: Setup) -> bool:
        """Return whether the run must stop with an error if an answer contains thinking.

        This is True if the chat template shows no sign of thinking and the user has not said
        whether the model thinks. The run is then set up for a model that answers directly.
        """
        return self.recorder.prompt_encoder(setup).assumes_no_thinking

    @property
    def reuse_policy(self) -> TokenReuse:
        """The object that reuses the tokens of earlier runs with another budget, block or basis."""
        return TokenReuse(self.recorder)

    def answer(
        self, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
    ) -> RequestTraces:
        """Generate, continue or replay each request, and yield it with its trace."""
        request_by_job: dict[Job, AnswerRequest] = {}

        def start_job(request: AnswerRequest) -> Job:
            job = new_job(self.recorder, setup, request)
            request_by_job[job] = request
            if request.reuse:  # An earlier run has stored tokens for this request.
                self.reuse_policy.give_tokens(job, request, request.reuse.cell)
            return job

        requests_to_replay = []  # Their stored tokens are complete, but lack signals.
        jobs_to_generate = []
        for request in requests:
            if request.reuse and request.reuse.step == "replay":
                requests_to_replay.append(request)
            else:
                jobs_to_generate.append(start_job(request))

        sampling = setup.generation.sampling
        # `generate` needs at least one job.
        generated = self.generate(jobs_to_generate, sampling, monitor) if jobs_to_generate else ()
        # These jobs are created one at a time, as all their stored tokens could fill the memory.
        already_ended = (start_job(request) for request in requests_to_replay)
        # `replay` yields every job, after computing any signals that the job lacks.
        for job in self.recorder.replay(chain(generated, already_ended)):
            request = request_by_job.pop(job)
            yield request, self.recorder.trace(job, request)
            job.release()  # The caller has saved the trace, so the job's memory and stash can go.

    def generate(
        self, jobs: Sequence[Job], sampling: Sampling, monitor: GenerationMonitor
    ) -> Iterator[Job]:
        """Generate the jobs' tokens, and yield each job once it has ended.

        A job that was continued from stored tokens may lack signals. The caller must replay it.
        """
        runner = self.recorder.runner  # The object that runs the model's forward passes.
        # This tests whether the model can decode in batches, and stores the result in `runner`.
        choose_decoding_mode(runner)
        page_size = choose_page_size(runner, jobs)  # Tokens per cache page, or 0 for no pages.
        # With `padded_first=True`, the key-value cache starts with every row padded to the longest.
        # The decoder moves the cache into pages only if that padding wastes too much memory.
        decoder = Decoder(
            runner, jobs, sampling, monitor.add_tokens, page=page_size, padded_first=True
        )
        # With `is_fresh=True`, the monitor warns if the first answers all share a fault, such as
        # being truncated. Continued answers tend to be long, and would cause false alarms.
        no_job_is_continued = not any(job.tokens for job in jobs)
        with monitor.progress_bar(len(jobs), is_fresh=no_job_is_continued):
            for job in decoder.run():
                report_generation(job, monitor)
                # `job.stash` is None if the request has no cell in which to store the file.
                if job.stash and not job.has_all_signals:
                    job.stash.write({"tokens": job.tokens})
                yield job


def report_generation(transcript: Transcript, monitor: GenerationMonitor) -> None:
    """Report a finished generation to the monitor, which shows progress and warns of problems.

    A `Transcript` holds the tokens of one generation. `Job` is a subclass of it.
    """
    rules = transcript.rules  # Holds the model's marker, and turns the model's tokens into text.
    # Turning tokens into text is slow, so it is done only if the monitor must check the text for
    # unexpected thinking.
    text = rules.decode(transcript.tokens) if monitor.assumes_no_thinking else ""
    model_thinks = bool(rules.marker)
    marker_count = transcript.markers  # How many times the marker occurs in the tokens.
    lacks_marker = model_thinks and not marker_count
    monitor.see(transcript.finish, lacks_marker=lacks_marker, text=text)
