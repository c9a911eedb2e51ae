"""A model's weights at work. They load after every check, and not for a finished run."""

import platform
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import torch
from transformers import PreTrainedModel

from lm_eval_uspace.model import short_replies
from lm_eval_uspace.model.chat import ChatFormatter
from lm_eval_uspace.model.engine.decode import Decoder
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.replay import replay
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.model.engine.self_test import choose_mode, choose_reading
from lm_eval_uspace.model.engine.steering import Steering
from lm_eval_uspace.model.lens.basis import Basis, BasisMaker
from lm_eval_uspace.model.loading import (
    LOADING_ARGS,
    PinnedHFLM,
    load_weights,
    refuse_unsupported,
)
from lm_eval_uspace.model.memory import free_unused
from lm_eval_uspace.model.options import NO_STEERING, OUR_ARGS, RowLimit, SteerOption
from lm_eval_uspace.model.placement import choose_device, requested_device
from lm_eval_uspace.model.prompt_encoder import PromptEncoder, choose_setup
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.model.transcript import StopRules
from lm_eval_uspace.sources.source import AnswerRequest
from lm_eval_uspace.store.settings import (
    NO_BASIS,
    BackendInfo,
    RunSettings,
    Sampling,
    Setup,
    ThinkingMarker,
)
from lm_eval_uspace.store.trace import Floats32, Trace
from lm_eval_uspace.utils.console import Progress
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import whole_words

# Tokens that wait in memory for one replay: enough to pack rows well, and about 100 MB.
REPLAY_WINDOW = 2**21
# Loading arguments that change no generated token, but can change a log-likelihood.
LIKELIHOOD_ARGS = ("add_bos_token", "prefix_token_id", "max_length", "softmax_dtype")


class Recorder:
    """Holds the weights and their basis, and records the signals of any source's tokens."""

    def __init__(
        self, pretrained: str | PreTrainedModel, *, can_steer: bool = False, **args: Any
    ) -> None:
        refuse_unsupported(args)
        known = {*OUR_ARGS, *LOADING_ARGS}
        if set(args) - known:
            # As with `hf`, any other key overrides the model's config.
            config = ModelSpec(pretrained, **{k: args[k] for k in known & set(args)}).config
            refuse_unknown(args, known | set(config.to_dict()), "--model_args")
        self._args = args
        self.spec = ModelSpec(pretrained, **args)
        if self.spec.options.steer and not can_steer:
            raise UspaceError(NO_STEERING)
        self.steer = SteerOption.of(self.spec.options.steer) if self.spec.options.steer else None
        self.rows = RowLimit.of(self.spec.load_args)
        self.device = choose_device(requested_device(self.spec.load_args))
        self._prompter: PromptEncoder | None = None

    def refresh(self) -> None:
        """Before each use: a model that has been trained or saved since is another model."""
        if self.spec.in_memory:
            self.spec.pretrained.eval()  # Training leaves dropout on.
        if self.spec.has_changed():
            self.spec, self._prompter = ModelSpec(self.spec.pretrained, **self._args), None
            for name in ("basis", "basis_maker"):
                vars(self).pop(name, None)
            self.unload()

    def prompt_encoder(self, setup: Setup) -> PromptEncoder:
        if self._prompter is None or self._prompter.setup != setup:
            self._prompter = PromptEncoder(self.spec, setup)
        return self._prompter

    def settings(self, setup: Setup, engine: BackendInfo) -> RunSettings:
        # The basis comes first, so that a bad lens shows before any download.
        recipe = self.basis_maker.recipe if self.has_lens else NO_BASIS
        block, prompt_encoder = self.spec.block, self.prompt_encoder(setup)
        prompt = prompt_encoder.chat.settings()
        return RunSettings(
            engine,
            self.spec.identity,
            prompt,
            prompt_encoder.marker,
            setup.generation,
            recipe,
            block,
        )

    def choices_settings(self) -> RunSettings:
        """For options' log-likelihoods, which depend on no sampling and no lens."""
        args = self.spec.load_args
        reading = {name: str(args[name]) for name in LIKELIHOOD_ARGS if name in args}
        return RunSettings(weights=self.spec.identity, prompt={"format": "choices", **reading})

    def provenance(self) -> Json:
        has_gpu = torch.cuda.is_available()
        return {
            "commit": None if self.spec.in_memory else self.spec.checkpoint.commit(),
            "in_memory": self.spec.in_memory,
            "hub_kernels": self.spec.uses_hub_kernels,
            "device": torch.cuda.get_device_name() if has_gpu else platform.machine(),
        }

    @cached_property
    def basis(self) -> Floats32 | None:
        """[d, 4] The U-Space basis, unless `lens=off`. Work on a run takes the run's own."""
        return self.make_basis().matrix.numpy() if self.has_lens else None

    @property
    def has_lens(self) -> bool:
        return self.spec.options.lens != "off"

    @cached_property
    def loaded(self) -> PinnedHFLM:
        return load_weights(self.spec, self.device)

    @property
    def runner(self) -> ModelRunner:
        """Do not keep it: vLLM may need the weights to be freed."""
        if self.basis is not None:
            self._network.basis = torch.tensor(self.basis)
        if self.steer:
            self._network.steering = Steering.of(
                self.steer, self.basis, self.spec.architecture.width
            )
        return self._network

    @cached_property
    def _network(self) -> ModelRunner:
        return ModelRunner(self.loaded.model, self.spec.options, self.rows)

    @property
    def reader(self) -> ModelRunner:
        """The network, once it has been tried for teacher-forced passes."""
        choose_reading(runner := self.runner)
        return runner

    @cached_property
    def basis_maker(self) -> BasisMaker:
        return BasisMaker(self.spec)

    def make_basis(self) -> Basis:
        return self.basis_maker.make(lambda: self.loaded.model)

    def unload(self) -> None:
        for name in ("loaded", "_network"):
            vars(self).pop(name, None)
        free_unused()

    def usual_setup(self, system: str | None) -> Setup:
        return choose_setup(self.spec, {}, system)

    def stop_tokens(self, system: str | None) -> list[int]:
        """Those that end the model's answers, whoever generates them."""
        return self.usual_setup(system).generation.stop_tokens

    def fits(self, tokens: int) -> bool:
        return self.spec.context is None or tokens <= self.spec.context

    def trace(self, job: Job, request: AnswerRequest) -> Trace:
        """Of a job that has its signals."""
        architecture, has_lens = self.spec.architecture, self.has_lens
        return job.trace(request.task, request.seed, request.item, architecture, has_lens)

    def word_logprobs(
        self, setup: Setup, questions: Sequence[str], word: str
    ) -> list[float | str | None]:
        """As `Source.word_logprobs`."""
        chat, marker = self._asides(setup)
        asked = [short_replies.encode(chat, marker, [question], word) for question in questions]
        fits = [self.fits(len(prompt) + len(reply)) for prompt, reply in asked]
        values = iter(short_replies.reply_logprobs(self.reader, [*compress(asked, fits)]))
        return [next(values) if fitting else "too_long" for fitting in fits]

    def short_replies(
        self, setup: Setup, conversations: Sequence[Sequence[str]], budget: int
    ) -> list[str | None]:
        """As `Source.short_replies`."""
        chat, marker = self._asides(setup)
        rules = StopRules(chat.tokenizer, self.prompt_encoder(setup).generation.stop_tokens, None)
        jobs = [
            Job(short_replies.encode(chat, marker, one)[0], rules, budget) for one in conversations
        ]
        if fitting := [job for job in jobs if self.fits(len(job.prompt_ids) + budget)]:
            choose_mode(runner := self.runner)
            list(Decoder(runner, fitting, Sampling()).run())
        return [whole_words(job.answer(), is_cut=job.finish != "stop") for job in jobs]

    def _asides(self, setup: Setup) -> tuple[ChatFormatter, ThinkingMarker | None]:
        """How to ask about an answer. A stock task's prompts have no form for another question."""
        prompt_encoder = self.prompt_encoder(setup)
        return (
            self.spec.chat()
            if prompt_encoder.is_raw
            else (prompt_encoder.chat, prompt_encoder.marker)
        )

    def finished_job(self, setup: Setup, prompt: list[int], tokens: list[int]) -> Job:
        """For tokens that are taken as one whole answer, whatever the setup's budgets and stops."""
        own = self.prompt_encoder(setup).rules
        rules = StopRules(own.tokenizer, [*own.stop_tokens], own.marker, verbatim=own.verbatim)
        job = Job(prompt, rules, len(tokens) + 1)
        job.push_all(tokens)
        job.finish = "stop"
        return job

    def replay(self, jobs: Iterable[Job], quiet_seconds: float = 0) -> Iterator[Job]:
        """Yield jobs that have ended, each with its signals. Those that lack them are read."""
        waiting: list[Job] = []
        tokens = 0
        for job in jobs:
            if job.recorded:
                yield job
                continue
            waiting.append(job)
            tokens += job.cached
            if tokens >= REPLAY_WINDOW:
                yield from self._replay(waiting, quiet_seconds)
                waiting, tokens = [], 0
        if waiting:
            yield from self._replay(waiting, quiet_seconds)

    def _replay(self, jobs: list[Job], quiet_seconds: float) -> Iterator[Job]:
        runner = self.reader
        with Progress("Replaying", len(jobs), quiet_seconds) as bar:
            for job in replay(runner, jobs):
                bar.add_tokens(len(job.tokens))
                bar.finish_one()
                yield job
