"""A model at work: its weights, loaded late; its run folder; and the engine that fills it."""

import gc
import json
import logging
import platform
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timezone
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

import torch

from lm_eval_uspace.backends.vllm import Vllm, stashed_tokens
from lm_eval_uspace.backends.watch import Watch
from lm_eval_uspace.engine.job import Job
from lm_eval_uspace.engine.network import Network
from lm_eval_uspace.engine.self_test import LocalEngine
from lm_eval_uspace.engine.signals import Sampling
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.lens.basis import BasisMaker
from lm_eval_uspace.models.anatomy import find_anatomy
from lm_eval_uspace.models.setup import Setup
from lm_eval_uspace.models.subject import Subject
from lm_eval_uspace.progress import Progress
from lm_eval_uspace.traces.run import MANIFEST, Run, run_path

logger = logging.getLogger(__name__)

LIBRARIES = ("lm-eval-uspace", "lm-eval", "torch", "transformers", "math-verify", "vllm")


class Loaded(Protocol):
    """What holds the weights. The harness makes it, with lm-eval's own loading code."""

    @property
    def model(self) -> Any: ...


class Runner:
    def __init__(
        self,
        subject: Subject,
        load: Callable[[], Loaded],
        *,
        batch_size: int | None = None,
        max_batch_size: int | None = None,
        vllm: Vllm | None = None,
    ) -> None:
        self.subject = subject
        self.vllm = vllm
        self._load = load
        self._limits = {"batch_size": batch_size, "max_batch_size": max_batch_size}
        self._engines: dict[str, LocalEngine] = {}

    @cached_property
    def loaded(self) -> Loaded:
        return self._load()

    @cached_property
    def basis_maker(self) -> BasisMaker:
        return BasisMaker(self.subject)

    def unload(self) -> None:
        vars(self).pop("loaded", None)
        self._engines.clear()
        gc.collect()
        torch.cuda.empty_cache()

    @property
    def engine_settings(self) -> dict[str, Any]:
        return {"name": "vllm", **self.vllm.settings()} if self.vllm else {"name": "hf"}

    def settings(self, setup: Setup) -> dict[str, Any]:
        """All that changes a trace, as the manifest will give it back."""
        settings = {
            "basis": self.basis_maker.recipe,  # First, as a bad lens shows before any download.
            **self.subject.identity,
            **setup.settings(),
            "block": self.subject.block,
            "engine": self.engine_settings,
        }
        return json.loads(json.dumps(settings))

    def open_run(self, root: Path, setup: Setup, *, create: bool = True) -> Run:
        settings = self.settings(setup)
        path = run_path(root, self.subject.name, settings)
        if (path / MANIFEST).exists():
            return Run.open(path)
        if not create:
            raise UspaceError(
                f"This process does not see the run folder {path} that the first one made. "
                "Give every host the same model, and a run_dir on a file system that they share."
            )
        for other in sorted(root.glob(f"{path.name.rpartition('-')[0]}-*/{MANIFEST}")):
            _say_what_differs(other, settings)
        basis = self.basis_maker.make(lambda: self.loaded.model)
        vllm_args = (
            {k: v for k, v in self.vllm.args.items() if k != "hf_token"} if self.vllm else None
        )
        return Run.create(
            path,
            model=self.subject.name,
            settings=settings,
            basis=basis.matrix.numpy(),
            model_args=self.subject.saved_args(),
            vllm_args=vllm_args,
            lens=basis.about,
            provenance=_provenance(self.subject),
        )

    def engine(self, run: Run) -> LocalEngine:
        """It projects on the folder's own basis, so a resumed run never mixes two."""
        if run.fingerprint not in self._engines:
            model = self.loaded.model
            anatomy = find_anatomy(model, self.subject.options)
            network = Network(model, anatomy, run.block, torch.tensor(run.basis))
            self._engines = {run.fingerprint: LocalEngine(network, **self._limits)}
        return self._engines[run.fingerprint]

    def generate(
        self, run: Run, jobs: Sequence[Job], sampling: Sampling, label: str = "Generating"
    ) -> Iterator[Job]:
        """Yield each job as it finishes. Save it before asking for the next: it is then freed.

        With vLLM each job needs a `stash`.
        """
        if not jobs:
            return
        ready = self._generate_with_vllm(self.vllm, jobs, sampling, label) if self.vllm else jobs
        engine, watch = self.engine(run), Watch(0 if self.vllm else len(jobs))
        with Progress("Replaying" if self.vllm else label, len(ready)) as bar:
            if self.vllm:
                finished = engine.replay(ready, lambda j: stashed_tokens(j) or [], bar.add_tokens)
            else:
                finished = engine.generate(ready, sampling, bar.add_tokens)
            for job in finished:
                watch.see(job.transcript)
                yield job
                job.release()
                if job.stash:
                    job.stash.unlink(missing_ok=True)
                bar.finish_one()
        if missing := len(jobs) - len(ready):
            raise UspaceError(
                f"vLLM gave no whole generation for {missing} prompts. The rest are saved. Run "
                "the same command again to try those alone."
            )

    def _generate_with_vllm(
        self, vllm: Vllm, jobs: Sequence[Job], sampling: Sampling, label: str
    ) -> list[Job]:
        self.unload()
        vllm.generate(jobs, sampling, label)
        return [job for job in jobs if stashed_tokens(job) is not None]


def _say_what_differs(manifest: Path, settings: dict[str, Any]) -> None:
    """Someone who meant to resume should learn at once why a new run starts."""
    try:
        theirs = Run.open(manifest.parent).settings
    except UspaceError:
        return
    differing = ", ".join(name for name in settings if settings[name] != theirs.get(name))
    logger.info("Not adding to %s: it differs in %s.", manifest.parent, differing)


def _provenance(subject: Subject) -> dict[str, Any]:
    versions = {}
    for name in LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return {
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "commit": None if subject.in_memory else subject.checkpoint.commit(),
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else platform.machine(),
        "python": platform.python_version(),
        **versions,
    }
