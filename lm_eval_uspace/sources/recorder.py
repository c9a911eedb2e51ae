"""The `Recorder`, which holds a model's weights and computes signals with them.

Every source that has local weights owns a recorder. Our engine generates with these weights. Tokens
from vLLM, a server or a file can be replayed with them.

The weights load only when a computation first needs them. Invalid settings therefore raise an error
before the slow load, and a finished run never loads the weights.

A `Job` is one generation in the engine: its prompt, its tokens and, once recorded, its signals.
"""

import platform
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from transformers import PreTrainedModel

from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.replay import replay
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.model.engine.self_test import choose_forced_pass_mode
from lm_eval_uspace.model.engine.steering import Steering
from lm_eval_uspace.model.lens.basis import Basis, BasisMaker
from lm_eval_uspace.model.loading import (
    LOADING_ARGS,
    PinnedHFLM,
    load_weights,
    refuse_unsupported_args,
)
from lm_eval_uspace.model.memory import free_unused_memory
from lm_eval_uspace.model.options import CANNOT_STEER_MESSAGE, OUR_MODEL_ARGS, RowLimit, SteerOption
from lm_eval_uspace.model.placement import choose_device, requested_device
from lm_eval_uspace.model.prompt_encoder import PromptEncoder, choose_setup
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.model.transcript import StopRules
from lm_eval_uspace.sources.source import AnswerRequest
from lm_eval_uspace.store.backends import BackendInfo
from lm_eval_uspace.store.settings import (
    NO_BASIS,
    BasisSettings,
    RankingSettings,
    RunSettings,
    Setup,
)
from lm_eval_uspace.store.trace import Floats32, Trace
from lm_eval_uspace.utils.console import Progress
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown_keys
from lm_eval_uspace.utils.files import Json

REPLAY_WINDOW = 2**21
"""Jobs are collected until they have this many tokens in total, and are then replayed together.

This is enough to form efficient batches, and the waiting jobs take about 100 MB of memory.
"""
LIKELIHOOD_ARGS = ("add_bos_token", "prefix_token_id", "max_length", "softmax_dtype")
"""The loading arguments that change no generated token, but can change a log-likelihood."""


class Recorder:
    """Holds a model's weights and its basis, and records the signals of any source's tokens.

    Args:
        pretrained: A name on the hub, a folder, or a model that is already loaded.
        can_steer: Whether the source generates with these weights. Only then can it take the
            option `steer`, which adds a direction of the basis to the hidden state.
        **args: The rest of `--model_args`.
    """

    def __init__(
        self, pretrained: str | PreTrainedModel, *, can_steer: bool = False, **args: Any
    ) -> None:
        _check_argument_names(pretrained, args)
        self._args = args
        # What is known of the model without its weights: its config, tokenizer and options.
        self.spec = ModelSpec(pretrained, **args)
        steer = self.spec.options.steer
        if steer and not can_steer:
            raise UspaceError(CANNOT_STEER_MESSAGE)
        self.steer = SteerOption.from_text(steer) if steer else None
        self.row_limit = RowLimit.from_args(self.spec.load_args)  # The limit on the batch size.
        self.device = choose_device(requested_device(self.spec.load_args))
        self._prompt_encoder: PromptEncoder | None = None

    def refresh(self) -> None:
        """Bring the recorder up to date with the model. Call this before each use.

        The user may have trained the model or overwritten its files. A model in memory is put in
        evaluation mode, and all cached state is dropped if the weights have changed.
        """
        if self.spec.in_memory:  # The user passed a loaded model, not a name or a folder.
            self.spec.pretrained.eval()  # Training leaves dropout on.
        if self.spec.weights_have_changed():
            self.spec = ModelSpec(self.spec.pretrained, **self._args)
            self._prompt_encoder = None
            self._forget_cached("basis", "basis_maker")
            self.unload()

    def _forget_cached(self, *names: str) -> None:
        """Drop the values of these cached properties, so that they are computed again."""
        for name in names:
            vars(self).pop(name, None)

    # Settings, which need no loaded weights

    def prompt_encoder(self, setup: Setup) -> PromptEncoder:
        """Return the encoder for this setup. It is reused until another setup is asked for."""
        if self._prompt_encoder is None or self._prompt_encoder.setup != setup:
            self._prompt_encoder = PromptEncoder(self.spec, setup)
        return self._prompt_encoder

    def default_setup(self, system: str | None) -> Setup:
        """Return the model's setup for our own tasks without any `--gen_kwargs`.

        `system` is the system instruction, or None if there is none.
        """
        return choose_setup(self.spec, gen_kwargs={}, system=system)

    def stop_tokens(self, system: str | None) -> list[int]:
        """Return the tokens that end the model's answers, whichever source generates them."""
        return self.default_setup(system).generation.stop_tokens

    def fits_context(self, tokens: int) -> bool:
        """Return whether this many tokens fit the model's context length, if it has a limit."""
        return self.spec.context is None or tokens <= self.spec.context

    def settings(self, setup: Setup, engine: BackendInfo) -> RunSettings:
        """Return the settings of a run with this model and setup.

        `engine` holds the name and options of the run's source, which need not be our own engine.
        """
        # `recipe` is a dict of the inputs from which the basis will be made.
        basis = BasisSettings(**self.basis_maker.recipe) if self.has_lens else NO_BASIS
        block = self.spec.block
        encoder = self.prompt_encoder(setup)
        prompt = encoder.chat.settings()
        # `identity` hashes the weights, and may first download them. It is read after the settings
        # above, so that a mistake such as an invalid lens raises its error without that delay.
        weights = self.spec.identity
        return RunSettings(
            engine=engine,
            weights=weights,
            prompt=prompt,
            marker=encoder.marker,
            generation=setup.generation,
            basis=basis,
            block=block,
        )

    def choices_settings(self) -> RunSettings:
        """Return the settings of a run that ranks multiple-choice options by log-likelihood.

        Such a run generates nothing, so it depends on no sampling and no lens. The field `prompt`
        holds a `RankingSettings`, which is what `RunSettings.is_option_ranking_run` tests for.
        """
        load_args = self.spec.load_args
        given: Json = {name: str(load_args[name]) for name in LIKELIHOOD_ARGS if name in load_args}
        return RunSettings(weights=self.spec.identity, prompt=RankingSettings(**given))

    def provenance(self) -> Json:
        """Return what a new run's manifest notes about the model and the machine."""
        has_gpu = torch.cuda.is_available()
        return {
            # The model's revision on the Hugging Face hub.
            "commit": None if self.spec.in_memory else self.spec.checkpoint.commit(),
            "in_memory": self.spec.in_memory,
            # Whether transformers runs the layers with compiled kernels from the hub.
            "hub_kernels": self.spec.uses_hub_kernels,
            "device": torch.cuda.get_device_name() if has_gpu else platform.machine(),
        }

    # The basis

    @property
    def has_lens(self) -> bool:
        """Whether the run uses a lens, and so has a basis. The option `lens=off` disables both."""
        return self.spec.options.lens != "off"

    @cached_property
    def basis(self) -> Floats32 | None:
        """The basis as a [hidden size, 4] array, or None with `lens=off`.

        To continue an existing run, a caller assigns the run's stored basis to this attribute, so
        that no new basis is made.
        """
        return self.make_basis().matrix.numpy() if self.has_lens else None

    @cached_property
    def basis_maker(self) -> BasisMaker:
        """The object that checks the lens options, and fits or reads the basis."""
        return BasisMaker(self.spec)

    def make_basis(self) -> Basis:
        """Return the basis and how it was made. A cached basis is read without loading weights."""
        return self.basis_maker.make(lambda: self.loaded.model)

    # The weights

    @cached_property
    def loaded(self) -> PinnedHFLM:
        """lm-eval's `hf` model with the weights loaded. Its `model` is the transformers model."""
        return load_weights(self.spec, self.device)

    @property
    def runner(self) -> ModelRunner:
        """The object that runs the model's forward passes, with the current basis and steering.

        Do not keep a reference to the runner. That would stop `unload` from freeing the weights'
        memory, which vLLM may need for its own copy of the model.
        """
        # A caller may have replaced `self.basis`. So the runner's basis, and the steering direction
        # that is taken from the basis, are set again on every access.
        if self.basis is not None:
            self._runner.basis = torch.tensor(self.basis)
        if self.steer:
            hidden_size = self.spec.architecture.width
            self._runner.steering = Steering.from_option(self.steer, self.basis, hidden_size)
        return self._runner

    @cached_property
    def _runner(self) -> ModelRunner:
        # The engine tests itself on a few prompts, and needs a chat formatter to encode them. Use
        # the formatter of the current setup, or the model's default if there is no setup yet.
        if self._prompt_encoder:
            chat = self._prompt_encoder.chat
        else:
            chat, _marker = self.spec.chat()
        return ModelRunner(self.loaded.model, self.spec.options, self.row_limit, chat.encode)

    @property
    def forced_runner(self) -> ModelRunner:
        """The `runner`, ready for teacher-forced passes such as replays."""
        runner = self.runner
        choose_forced_pass_mode(runner)  # Tests once whether this model can run them in batches.
        return runner

    def unload(self) -> None:
        """Free the weights' memory. They load again when they are next needed."""
        self._forget_cached("loaded", "_runner")
        free_unused_memory()

    # Recording signals

    def job_for_replay(self, setup: Setup, prompt: list[int], tokens: list[int]) -> Job:
        """Return a job that holds these tokens as one finished generation, ready for a replay.

        The setup's budgets and stop strings are not applied, so they cannot cut the tokens short.
        """
        setup_rules = self.prompt_encoder(setup).rules
        rules_without_limits = StopRules(
            tokenizer=setup_rules.tokenizer,
            stop_tokens=list(setup_rules.stop_tokens),
            marker=setup_rules.marker,
            keeps_whitespace=setup_rules.keeps_whitespace,
        )
        ample_budget = len(tokens) + 1  # A job that reaches its budget would count as truncated.
        job = Job(prompt, rules_without_limits, ample_budget)
        job.push_all(tokens)
        job.finish = "stop"  # Mark it as ended normally, even if no stop token is among the tokens.
        return job

    def replay(self, jobs: Iterable[Job], quiet_seconds: float = 0) -> Iterator[Job]:
        """Yield every job with its signals. A job that lacks signals is replayed first.

        Args:
            jobs: Jobs whose generation has ended. They may be yielded in another order.
            quiet_seconds: How long a replay runs before its progress bar appears.
        """
        waiting: list[Job] = []
        waiting_tokens = 0
        for job in jobs:
            if job.has_all_signals:
                yield job
                continue
            waiting.append(job)
            waiting_tokens += job.cached_length  # The prompt and all generated tokens but the last.
            if waiting_tokens >= REPLAY_WINDOW:
                yield from self._replay(waiting, quiet_seconds)
                waiting = []
                waiting_tokens = 0
        if waiting:
            yield from self._replay(waiting, quiet_seconds)

    def _replay(self, jobs: list[Job], quiet_seconds: float) -> Iterator[Job]:
        runner = self.forced_runner  # This may load the weights, which the bar should not time.
        with Progress("Replaying", len(jobs), quiet_seconds) as bar:
            for job in replay(runner, jobs):
                bar.add_tokens(len(job.tokens))
                bar.finish_one()
                yield job

    def trace(self, job: Job, request: AnswerRequest) -> Trace:
        """Return the trace to store for a job that has its signals."""
        architecture = self.spec.architecture
        return job.trace(request.task, request.seed, request.item, architecture, self.has_lens)


def _check_argument_names(pretrained: str | PreTrainedModel, args: Json) -> None:
    """Raise `UspaceError` for a key of `--model_args` that is unsupported or unknown."""
    refuse_unsupported_args(args)
    known_names = {*OUR_MODEL_ARGS, *LOADING_ARGS}
    known_args = {name: value for name, value in args.items() if name in known_names}
    has_other_args = len(known_args) < len(args)
    if has_other_args:
        # As in lm-eval's `hf` model, an argument may also override a key of the model's config.
        # To find these keys, the config is read with only the known arguments, since the others
        # have not been checked yet.
        config = ModelSpec(pretrained, **known_args).config
        refuse_unknown_keys(args, known_names | set(config.to_dict()), "--model_args")
