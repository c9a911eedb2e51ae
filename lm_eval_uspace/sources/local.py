"""`uspace-hf`: our own decode loop, in this process. It records signals as it makes the tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from transformers import PreTrainedModel

from lm_eval_uspace.model.describe import model_facts, prompt_facts
from lm_eval_uspace.model.engine.decode import Decoder
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.self_test import choose_mode, choose_page
from lm_eval_uspace.model.prompt_encoder import choose_setup
from lm_eval_uspace.model.transcript import Transcript
from lm_eval_uspace.sources.chat.client import SERVER_ARGS
from lm_eval_uspace.sources.fill import lacks_coordinates
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.source import AnswerRequest, Answers, ReusePlan, Source
from lm_eval_uspace.sources.token_reuse import adopt, best_first
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import NO_BASIS, BackendInfo, Sampling, Setup
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json


class LocalSource(Source):
    """Generates token by token on local weights, so it can go on from any stored beginning."""

    engine = BackendInfo("hf")
    recorder: Recorder

    def __init__(self, pretrained: str | PreTrainedModel, **args: Any) -> None:
        self.recorder = Recorder(pretrained, can_steer=self.engine.name == "hf", **args)
        if self.recorder.steer:
            self.engine = BackendInfo("hf", {"steer": str(self.recorder.steer)})
        self.model = self.recorder.spec.name

    @classmethod
    def reopen(cls, run: Run, changes: Json) -> tuple["LocalSource", Setup]:
        then, manifest = run.settings, run.manifest
        run.require_weights()
        assert then.generation
        args = manifest["model_args"] | (manifest.get(f"{cls.engine.name}_args") or {})
        source = cls(**args | {k: v for k, v in changes.items() if k not in SERVER_ARGS})
        setup = Setup(then.generation, then.prompt.get("system"))
        if then.prompt["format"] == "task":
            setup = Setup(then.generation, None, "raw", then.marker, then.prompt["template_args"])
        prompt_encoder, is_own = (
            source.recorder.prompt_encoder(setup),
            then.source == source.engine.name,
        )
        now = replace(
            then,
            engine=source.engine if is_own or source.recorder.steer else then.engine,
            weights=source.recorder.spec.identity,
            prompt=prompt_encoder.chat.settings(),
            marker=prompt_encoder.marker,
            # The run's basis belongs to its block, and is needed wherever the run has one.
            block=source.recorder.spec.block,
            basis=then.basis if source.recorder.has_lens else NO_BASIS,
        )
        if differing := run.differences(now):
            commit = manifest["provenance"].get("commit") or "COMMIT"
            raise UspaceError(
                f"{source.model} differs from the model of {run.path} in {', '.join(differing)}. "
                "Drop what changes that from --model_args, or point to the same model with "
                f"pretrained=...,revision={commit}."
            )
        source.recorder.basis = run.basis
        return source, setup

    def setup(self, gen_kwargs: Json, system: str | None = None) -> Setup:
        return choose_setup(self.recorder.spec, gen_kwargs, system)

    def facts(self, setup: Setup) -> dict[str, str]:
        return model_facts(self.recorder.spec) | prompt_facts(self.recorder.prompt_encoder(setup))

    def check(self, setup: Setup, requests: Sequence[AnswerRequest]) -> None:
        prompts = [self._prompt(setup, request) for request in requests]
        items = [request.item for request in requests]
        self.recorder.prompt_encoder(setup).check_fit(requests[0].task, items, prompts)

    def stops_at_thinking(self, setup: Setup) -> bool:
        return self.recorder.prompt_encoder(setup).thinking_unsure

    def accepts(self, setup: Setup, request: AnswerRequest, cell: Cell, trace: Trace) -> bool:
        is_whole = not (self.recorder.spec.options.reread and lacks_coordinates(trace))
        return is_whole and trace.prompt_ids.tolist() == self._prompt(setup, request)

    def reuse(
        self, setup: Setup, request: AnswerRequest, cells: Sequence[Cell]
    ) -> ReusePlan | None:
        assert request.cell
        job = self._job(setup, request)
        for cell in best_first(cells, request.cell.run, request.item):
            if self._adopt(job, request, cell):
                if job.recorded:
                    return ReusePlan(cell, "copy", self.recorder.trace(job, request))
                return ReusePlan(cell, "replay" if job.finish else "continue")
        return None

    def answer(
        self, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
    ) -> Answers:
        owners: dict[Job, AnswerRequest] = {}

        def job_of(request: AnswerRequest) -> Job:
            owners[job := self._job(setup, request)] = request
            if request.reuse:
                self._adopt(job, request, request.reuse.cell)
            return job

        ended = dict.fromkeys(one for one in requests if one.reuse and one.reuse.step == "replay")
        jobs = [job_of(request) for request in requests if request not in ended]
        generated = self.generate(jobs, setup.generation.sampling, monitor) if jobs else ()
        # Those that only lack signals are read one by one, as all would fill the memory.
        for job in self.recorder.replay(chain(generated, map(job_of, ended))):
            request = owners.pop(job)
            yield request, self.recorder.trace(job, request)
            job.release()

    def generate(
        self, jobs: Sequence[Job], sampling: Sampling, monitor: GenerationMonitor
    ) -> Iterator[Job]:
        """Yield each job once it has ended. One that is not yet `recorded` is then replayed."""
        choose_mode(runner := self.recorder.runner)
        page = choose_page(runner, jobs)
        decoder = Decoder(runner, jobs, sampling, monitor.add_tokens, page=page, padded_first=True)
        with monitor.over(len(jobs), is_fresh=not any(job.tokens for job in jobs)):
            for job in decoder.run():
                show(job, monitor)
                if job.stash and not job.recorded:  # It was continued, and waits for a replay.
                    job.stash.write({"tokens": job.tokens})
                yield job

    def _prompt(self, setup: Setup, request: AnswerRequest) -> list[int]:
        prompt_encoder = self.recorder.prompt_encoder(setup)
        return request.prompt_ids or prompt_encoder.encode(request.item, request.messages)

    def _job(self, setup: Setup, request: AnswerRequest) -> Job:
        rules, kind = self.recorder.prompt_encoder(setup).rules, request.item.kind
        budget, stops = setup.generation.budgets[kind], setup.generation.stop_strings[kind]
        job = Job(self._prompt(setup, request), rules, budget, stops, request.stream)
        job.task, job.stash = request.task, request.artifact("generated", job.key)
        return job

    def _adopt(self, job: Job, request: AnswerRequest, cell: Cell) -> bool:
        assert request.cell
        reread = self.recorder.spec.options.reread
        return adopt(job, request.item, cell, request.cell.run, reread=reread)


def show(transcript: Transcript, monitor: GenerationMonitor) -> None:
    """Let the watch see a generation. Decoding a long one is slow, so only if it looks at text."""
    rules = transcript.rules
    text = rules.decode(transcript.tokens) if monitor.no_thinking else ""
    monitor.see(
        transcript.finish, lacks_marker=bool(rules.marker and not transcript.markers), text=text
    )
