"""A model at work. The harness, the commands and notebooks all enter here."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from numbers import Integral
from os import PathLike, fspath
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, overload

import torch
from transformers import PreTrainedModel

from lm_eval_uspace import asking
from lm_eval_uspace.console import show_messages
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.network import Network
from lm_eval_uspace.model.engine.replay import replay
from lm_eval_uspace.model.engine.self_test import choose_reading
from lm_eval_uspace.model.leaks import Leaks
from lm_eval_uspace.model.lens.basis import Basis, BasisMaker
from lm_eval_uspace.model.loading import Loaded, choose_device, load_weights
from lm_eval_uspace.model.memory import free_unused
from lm_eval_uspace.model.options import RowLimit
from lm_eval_uspace.model.prompter import Setup
from lm_eval_uspace.model.sampling import Sampling
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.progress import Progress
from lm_eval_uspace.reply import Reply
from lm_eval_uspace.scores.origin import Origin
from lm_eval_uspace.sources import BACKENDS
from lm_eval_uspace.sources.fill import Filling
from lm_eval_uspace.sources.folders import find_folder, open_folder, same_extras, token_settings
from lm_eval_uspace.sources.source import Backend
from lm_eval_uspace.sources.watch import Watch
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import NO_BASIS, Run
from lm_eval_uspace.store.trace import Floats

logger = logging.getLogger(__name__)

# Tokens that wait in memory for one replay: enough to pack rows well, and about 100 MB.
REPLAY_WINDOW = 2**21
# Loading arguments that change no generated token, but can change a log-likelihood.
LIKELIHOOD_ARGS = ("add_bos_token", "prefix_token_id", "max_length", "softmax_dtype")
DEFAULT_SEED = 1234  # As lm-eval's.
# A quick answer in a notebook needs no progress bar.
QUIET_SECONDS = 5


class Recorder:
    """Gets tokens from a back end, and their signals from the weights.

    The weights load only when they are needed: after every check, and not for a finished run.
    """

    def __init__(self, backend_name: str, /, **model_args: Any) -> None:
        for name in ("run_dir", "record"):  # So that one set of arguments serves every way in.
            model_args.pop(name, None)
        backend_class = resolve_name(f"lm_eval_uspace.sources.{BACKENDS[backend_name]}")
        self._new_backend: Callable[[], Backend] = partial(backend_class, **model_args)
        self.backend = self._new_backend()
        self.rows = RowLimit.of(self.spec.load_args)
        self.device = choose_device(self.spec.load_args.get("device"))

    @classmethod
    def reopen(cls, run: Run, **changes: Any) -> tuple["Recorder", Setup]:
        """The model and setup of an existing run. `changes` may move it, but not alter it."""
        name = run.engine["name"]
        if "model_args" not in run.manifest:
            again = "with replay=WEIGHTS" if name == "api" else "with pretrained=WEIGHTS"
            raise UspaceError(
                f"This needs the model's weights, and {run.path} was made without them. Run its "
                f"command again {again} in --model_args: no answer is generated again."
            )
        args = run.manifest["model_args"] | (run.manifest.get(f"{name}_args") or {}) | changes
        recorder = cls(name, **args)
        setup = Setup.stored(recorder.spec, run.settings)
        now = token_settings(recorder.backend, setup)
        if run.settings["engine"] == recorder.backend.older_settings():
            del now["engine"]
        differing = [key for key, value in now.items() if value != run.settings[key]]
        if not same_extras(run, recorder.spec):
            differing.append("its code or its adapters' settings")
        if differing:
            commit = run.manifest["provenance"].get("commit") or "COMMIT"
            raise UspaceError(
                f"{args['pretrained']} differs from the model of {run.path} in "
                f"{', '.join(differing)}. Point to the same model with --model_args "
                f"pretrained=...,revision={commit}."
            )
        recorder.basis = run.basis
        return recorder, setup

    @property
    def spec(self) -> ModelSpec:
        return self.backend.spec

    def refresh(self) -> None:
        """Before each use: a model that has been trained or saved since is another model."""
        if self.spec.in_memory:
            self.spec.pretrained.eval()  # Training leaves dropout on.
        if self.spec.has_changed():
            self.backend = self._new_backend()
            for name in ("basis", "basis_maker"):
                vars(self).pop(name, None)
            self.unload()

    @property
    def block(self) -> int:
        """The read-out block, counted from 0."""
        return self.spec.block

    @cached_property
    def basis(self) -> Floats | None:
        """[d, 4] The U-Space basis, unless `lens=off`. Work on a run takes the run's own."""
        return self.make_basis().matrix.numpy() if self.has_lens else None

    @property
    def has_lens(self) -> bool:
        return self.spec.options.lens != "off"

    @cached_property
    def loaded(self) -> Loaded:
        return load_weights(self.spec, self.device)

    @property
    def network(self) -> Network:
        """Do not keep it: a back end may need the weights to be freed."""
        if self.basis is not None:
            self._network.basis = torch.tensor(self.basis)
        return self._network

    @cached_property
    def _network(self) -> Network:
        return Network(self.loaded.model, self.spec.options, self.rows)

    @property
    def reader(self) -> Network:
        """The network, once it has been tried for teacher-forced passes."""
        choose_reading(network := self.network)
        return network

    @cached_property
    def basis_maker(self) -> BasisMaker:
        return BasisMaker(self.spec)

    def make_basis(self) -> Basis:
        return self.basis_maker.make(lambda: self.loaded.model)

    def unload(self) -> None:
        for name in ("loaded", "_network"):
            vars(self).pop(name, None)
        free_unused()

    @overload
    def ask(self, prompt: asking.Prompt, *, seed: int = ..., **gen_kwargs: Any) -> Reply: ...
    @overload
    def ask(
        self, prompt: Iterable[asking.Prompt], *, seed: int = ..., **gen_kwargs: Any
    ) -> list[Reply]: ...
    def ask(self, prompt: Any, *, seed: int = DEFAULT_SEED, **gen_kwargs: Any) -> Any:
        """Answer and score, without a run folder.

        Args:
            prompt: The user's text, chat messages, or a list of either, which is batched.
            seed: With the same seed a prompt gets the same answer, whatever else is in the list.
            **gen_kwargs: As `--gen_kwargs`, such as `max_gen_toks` and `temperature`.

        Returns:
            A reply or, for a list, the replies in its order.
        """
        if not isinstance(seed, Integral):
            raise UspaceError(f"seed={seed!r} is not valid: give a whole number.")
        one = asking.is_one(prompt)
        asked = asking.conversations([prompt] if one else list(prompt))
        if self.spec.in_memory:
            self.refresh()
        replies, leaks = {}, Leaks()
        # A system message can turn thinking on or off, so each has a setup of its own.
        for system in dict.fromkeys(conversation.system for conversation in asked):
            setup = asking.open_setup(self.spec, gen_kwargs, system)
            owners = {c.job(setup, int(seed)): c.item for c in asked if c.system == system}
            settings = self._settings(setup)
            watch = Watch(
                "Answering", len(owners), QUIET_SECONDS, no_thinking=setup.thinking_unsure
            )
            for job in self.generate([*owners], setup.sampling, watch):
                trace = job.trace(
                    asking.TASK, int(seed), owners[job], self.spec.anatomy, self.has_lens
                )
                replies[trace.item_id] = Reply.of(
                    trace, Origin(self.spec.name, settings, trace.item.prompt)
                )
                leaks.see(trace)
        for sentence in leaks.sentences():
            logger.warning("%s", sentence)
        ordered = [replies[conversation.item.id] for conversation in asked]
        return ordered[0] if one else ordered

    def choose_setup(
        self,
        root: Path | None,
        gen_kwargs: Json,
        system: str | None,
        items: Mapping[str, Sequence[Item]],
    ) -> Setup:
        """vLLM's `max_model_len` cuts the default budgets only where these tasks need that."""
        cut = Setup.choose(self.spec, gen_kwargs, system)
        if not self.backend.has_own_limit:
            return cut
        whole = Setup.choose(self.spec, gen_kwargs, system, self.spec.own_context or sys.maxsize)
        if whole.generation == cut.generation:
            return cut
        # Release 0.1 always cut them, and its folders must still resume.
        begun = root and find_folder(root, self.backend, self._settings(cut))
        if begun and any(cell.task in items for cell in begun.cells()):
            return cut
        if all(whole.fits(task, own) for task, own in items.items()):
            return whole
        logger.warning(
            "The usual budget does not fit in max_model_len, so it is cut to half of that. To "
            "choose another, add --gen_kwargs max_gen_toks=N."
        )
        return cut

    def open_run(self, root: Path, setup: Setup, *, create: bool = True) -> Run:
        """The folder under `root` for this model and setup."""
        make = self.make_basis if self.has_lens else lambda: None
        return open_folder(root, self.backend, self._settings(setup), make if create else None)

    def _settings(self, setup: Setup) -> Json:
        # The basis comes first, so that a bad lens shows before any download.
        recipe = self.basis_maker.recipe if self.has_lens else NO_BASIS
        return {"basis": recipe, "block": self.block} | token_settings(self.backend, setup)

    def open_choices_run(self, root: Path, *, create: bool = True) -> Run:
        """The folder for options' log-likelihoods, which depend on no sampling and no lens."""
        args = self.spec.load_args
        reading = {name: str(args[name]) for name in LIKELIHOOD_ARGS if name in args}
        settings = {**self.spec.identity, "prompt": {"format": "choices", **reading}}
        return open_folder(root, self.backend, settings, (lambda: None) if create else None)

    def record(self, run: Run, setup: Setup, wanted: Mapping[Cell, Sequence[Item]]) -> None:
        """Give each item a trace in its cell. Tokens that a run beside it has are not made again.

        All cells share one batch, so that no task waits for another's longest trace.
        """
        filling = Filling(run, setup)
        for cell, items in wanted.items():
            filling.add(cell, items)
        self.basis = run.basis
        jobs = filling.to_generate
        # Those that go on are the long ones, and no sign of a fault.
        fresh = not any(job.tokens for job in jobs)
        watch = Watch("Generating", len(jobs), no_thinking=setup.thinking_unsure, judge_first=fresh)
        ended = chain(self._tokens(jobs, setup.sampling, watch), filling.ended())
        for job in self._recorded(ended, len(jobs) + len(filling.to_replay)):
            filling.save(job)
            run.note(self.backend.proven_fields())
        for sentence in filling.leaks.sentences():
            logger.warning("%s", sentence)

    def generate(self, jobs: Sequence[Job], sampling: Sampling, watch: Watch) -> Iterator[Job]:
        """Yield each job with its tokens and signals. Save it at once: it is then freed."""
        return self._recorded(self._tokens(jobs, sampling, watch), len(jobs))

    def _tokens(self, jobs: Sequence[Job], sampling: Sampling, watch: Watch) -> Iterable[Job]:
        return self.backend.generate(jobs, sampling, watch, self) if jobs else ()

    def _recorded(self, ended: Iterable[Job], expected: int) -> Iterator[Job]:
        missing = expected
        for job in self.replay(ended):
            yield job
            job.release()
            missing -= 1
        if missing:
            raise UspaceError(
                f"{missing} of {expected} answers could not be generated or replayed. The rest "
                "are saved, and so are their tokens: run the same command again to try those "
                "alone. If memory ran out, free some, or spread the model with parallelize=True."
            )

    def replay(self, jobs: Iterable[Job]) -> Iterator[Job]:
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
                yield from self._replay(waiting)
                waiting, tokens = [], 0
        if waiting:
            yield from self._replay(waiting)

    def _replay(self, jobs: list[Job]) -> Iterator[Job]:
        network = self.reader
        with Progress("Replaying", len(jobs)) as bar:
            for job in replay(network, jobs):
                bar.add_tokens(len(job.tokens))
                bar.finish_one()
                yield job


def load_model(pretrained: str | PathLike[str] | PreTrainedModel, **model_args: Any) -> Recorder:
    """Load a model, and fit or fetch its basis if that has not been done before.

    Args:
        pretrained: A name on the hub, a folder, or a loaded transformers model.
        **model_args: As `--model_args` of `uspace-hf`, such as `dtype`, `device` and `lens`.

    Returns:
        The model, with `ask`, `basis` and `block`.
    """
    show_messages()
    source = fspath(pretrained) if isinstance(pretrained, PathLike) else pretrained
    paths = {
        name: fspath(value) for name, value in model_args.items() if isinstance(value, PathLike)
    }
    recorder = Recorder("hf", pretrained=source, **(model_args | paths))
    recorder.spec.chat()  # A template that cannot be read must not wait for the weights.
    recorder.refresh()
    _ = recorder.basis, recorder.network
    return recorder
