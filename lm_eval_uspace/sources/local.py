"""The source behind `--model uspace-hf`, which generates with our own decode loop.

Each request becomes a `Job`: the prompt's tokens, a budget, and the tokens and signals so far. The
decode loop records signals as it generates. A job that starts from an earlier run's tokens may
lack their signals, and is replayed once it has ended. Until then its tokens are saved in its
*stash*, a file in the cell, so that an interruption does not lose them.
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
from lm_eval_uspace.sources.chat.client import SERVER_ARGS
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

    def __init__(self, pretrained: str | PreTrainedModel, **args: Any) -> None:
        self.recorder = Recorder(pretrained, can_steer=self.engine.name == "hf", **args)
        if self.recorder.steer:
            self.engine = LocalSettings(steer=str(self.recorder.steer))
        self.model = self.recorder.spec.name

    @classmethod
    def reopen(cls, run: Run, changes: Json) -> tuple["LocalSource", Setup]:
        """Load a stored run's model, and check that it is still the same model."""
        run.require_weights()
        stored = run.settings
        assert stored.generation
        assert isinstance(stored.prompt, PromptSettings)

        backend_args = run.manifest.get(f"{cls.engine.name}_args") or {}  # Such as `vllm_args`.
        # `changes` may also hold a server's arguments, such as `base_url`, which weights do not
        # take.
        local_changes = {name: value for name, value in changes.items() if name not in SERVER_ARGS}
        args = run.manifest["model_args"] | backend_args | local_changes
        source = cls(**args)

        if stored.prompt.format == "task":  # A built-in task wrote the whole prompt.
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
            commit = run.manifest["provenance"].get("commit") or "COMMIT"
            raise UspaceError(
                f"{source.model} differs from the model of {run.path} in {', '.join(differing)}. "
                "Drop what changes that from --model_args, or point to the same model with "
                f"pretrained=...,revision={commit}."
            )
        source.recorder.basis = run.basis
        return source, setup

    def _reopened_settings(self, stored: RunSettings, setup: Setup) -> RunSettings:
        """Return a run's stored settings, with the model's parts replaced by the loaded model's.

        If the result differs from the stored settings, the loaded model is not the run's.
        """
        prompt_encoder = self.recorder.prompt_encoder(setup)
        # A run that came from a server or a file may be reopened on local weights. Its `engine`
        # (the source's name and options) then differs from ours on purpose, and is not compared.
        # But `engine` also records steering, which changes the model, so with steering it is always
        # compared.
        compare_engine = stored.source == self.engine.name or self.recorder.steer
        return stored.with_changes(
            engine=self.engine if compare_engine else stored.engine,
            weights=self.recorder.spec.identity,
            prompt=prompt_encoder.chat.settings(),
            marker=prompt_encoder.marker,
            # The run's basis is valid only at its own block, so another block is a difference. So
            # is `lens=off`, if the run has a basis.
            block=self.recorder.spec.block,
            basis=stored.basis if self.recorder.has_lens else NO_BASIS,
        )

    def setup(self, gen_kwargs: Json, system: str | None = None) -> Setup:
        """Combine `--gen_kwargs` and the system instruction with the model's defaults."""
        return choose_setup(self.recorder.spec, gen_kwargs, system)

    def facts(self, setup: Setup) -> dict[str, str]:
        """Describe the model and its prompt format, for the terminal."""
        return describe_model(self.recorder.spec) | describe_prompt(
            self.recorder.prompt_encoder(setup)
        )

    def check(self, setup: Setup, requests: Sequence[AnswerRequest]) -> None:
        """Raise an error if a prompt and its budget do not fit in the model's context."""
        prompts = [encode_prompt(self.recorder, setup, request) for request in requests]
        items = [request.item for request in requests]
        self.recorder.prompt_encoder(setup).check_prompts_fit_context(
            requests[0].task, items, prompts
        )

    def refuses_thinking(self, setup: Setup) -> bool:
        """Return whether the model is only assumed not to think, as its template does not say."""
        return self.recorder.prompt_encoder(setup).assumes_no_thinking

    @property
    def reuse_policy(self) -> TokenReuse:
        """The policy that takes tokens from runs with another budget, block or basis."""
        return TokenReuse(self.recorder)

    def answer(
        self, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
    ) -> RequestTraces:
        """Generate, continue or replay each request, and yield it with its trace."""
        request_by_job: dict[Job, AnswerRequest] = {}

        def start_job(request: AnswerRequest) -> Job:
            job = new_job(self.recorder, setup, request)
            request_by_job[job] = request
            if request.reuse:
                self.reuse_policy.give_tokens(job, request, request.reuse.cell)
            return job

        to_replay = []
        jobs = []
        for request in requests:
            if request.reuse and request.reuse.step == "replay":
                to_replay.append(request)
            else:
                jobs.append(start_job(request))

        generated = self.generate(jobs, setup.generation.sampling, monitor) if jobs else ()
        # These jobs are loaded lazily, as all their tokens together could fill the memory.
        already_ended = (start_job(request) for request in to_replay)
        # `replay` passes on unchanged any job that has its signals.
        for job in self.recorder.replay(chain(generated, already_ended)):
            request = request_by_job.pop(job)
            yield request, self.recorder.trace(job, request)
            job.release()  # The caller has saved the trace, so the job's memory and stash can go.

    def generate(
        self, jobs: Sequence[Job], sampling: Sampling, monitor: GenerationMonitor
    ) -> Iterator[Job]:
        """Generate the jobs' tokens, and yield each job once it has ended.

        The caller must replay any job that is not `has_all_signals`, since that one lacks signals.
        """
        runner = self.recorder.runner
        # Two self-tests find how this model can be batched, and whether its key-value cache can be
        # kept in pages of `page` tokens (0 if not). With `padded_first`, decoding moves to pages
        # only once padding wastes too much.
        choose_decoding_mode(runner)
        page = choose_page_size(runner, jobs)
        decoder = Decoder(runner, jobs, sampling, monitor.add_tokens, page=page, padded_first=True)
        is_fresh = not any(job.tokens for job in jobs)
        with monitor.progress_bar(len(jobs), is_fresh=is_fresh):
            for job in decoder.run():
                report_generation(job, monitor)
                if (
                    job.stash and not job.has_all_signals
                ):  # It was continued, and waits for a replay.
                    job.stash.write({"tokens": job.tokens})
                yield job


def report_generation(transcript: Transcript, monitor: GenerationMonitor) -> None:
    """Report a finished generation to the monitor."""
    rules = transcript.rules
    # Decoding a long generation is slow, so it is done only if the monitor looks at the text.
    text = rules.decode(transcript.tokens) if monitor.assumes_no_thinking else ""
    # `rules.marker` is None if the model does not think. `markers` counts those that it wrote.
    lacks_marker = bool(rules.marker) and not transcript.markers
    monitor.see(transcript.finish, lacks_marker=lacks_marker, text=text)
