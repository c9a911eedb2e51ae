"""Which run folder a model and its settings belong to, and making it."""

import json
import logging
import platform
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json
from lm_eval_uspace.model.lens.basis import Basis
from lm_eval_uspace.model.prompter import Setup
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.sources.source import Backend
from lm_eval_uspace.store.provenance import provenance
from lm_eval_uspace.store.run import MANIFEST, Run, run_path

logger = logging.getLogger(__name__)

BUDGETS = ("budgets", "think_budget")
NOT_OF_TOKENS = ("basis", "block", "extras_sha256")  # The last is compared by `same_extras`.


def token_settings(backend: Backend, setup: Setup) -> Json:
    """All that decides the tokens, beside the item and the seed, as a manifest gives it back."""
    settings = {**backend.spec.identity, **setup.settings(), "engine": backend.settings()}
    return json.loads(json.dumps(settings))


def same_extras(run: Run, spec: ModelSpec) -> bool:
    """A model's own code, and its adapters' switches. Release 0.1 did not note them."""
    now = spec.weights.extras_sha256()
    return bool(run.manifest.get("extras_sha256", now) == now)


def related_runs(run: Run, spec: ModelSpec) -> list[Run]:
    """The runs beside it whose tokens are its own, as far as both go."""
    related = []
    for manifest in sorted(run.path.parent.glob(f"[!.]*/{MANIFEST}")):
        with suppress(UspaceError, KeyError):  # Not a run that this release can read.
            other = Run.open(manifest.parent)
            same = _token_key(other.settings) == _token_key(run.settings)
            if same and other.fingerprint != run.fingerprint and same_extras(other, spec):
                related.append(other)
    return related


def _token_key(settings: Json) -> Json:
    """The settings without those that only end a trace sooner or later, or read it."""
    generation = {k: v for k, v in settings.get("generation", {}).items() if k not in BUDGETS}
    return {k: v for k, v in settings.items() if k not in NOT_OF_TOKENS} | {
        "generation": generation
    }


def find_folder(root: Path, backend: Backend, settings: Json) -> Run | None:
    spec = backend.spec
    older = [{**settings, "engine": backend.older_settings()}] if "engine" in settings else []
    for one in (*older, settings):
        for named in (one, {**one, "extras_sha256": spec.weights.extras_sha256()}):
            path = run_path(root, spec.name, named)
            if (path / MANIFEST).exists() and same_extras(run := Run.open(path), spec):
                return run
    return None


def open_folder(
    root: Path, backend: Backend, settings: Json, basis: Callable[[], Basis | None] | None
) -> Run:
    """The run with these settings. It is made if need be, unless `basis` is None.

    A run that needs no basis passes a function that gives none.
    """
    if run := find_folder(root, backend, settings):
        return run
    spec, extras = backend.spec, backend.spec.weights.extras_sha256()
    # They enter the fingerprint only once they differ, so that older folders keep theirs.
    if (run_path(root, spec.name, settings) / MANIFEST).exists():
        settings = {**settings, "extras_sha256": extras}
    path = run_path(root, spec.name, settings)
    if basis is None:
        raise UspaceError(
            f"This process does not see the run folder {path} that the first one made. "
            "Give every host the same model, and a run_dir on a file system that they share."
        )
    # Someone who meant to resume should learn at once why a new run starts.
    for other in sorted(root.glob(f"{path.name.rpartition('-')[0]}-*/{MANIFEST}")):
        with suppress(UspaceError, KeyError):
            theirs = Run.open(other.parent).settings
            if _token_key(theirs) == _token_key(settings):
                continue  # Its tokens are reused, and a later line says so.
            differing = ", ".join(name for name in settings if settings[name] != theirs.get(name))
            logger.info("Not adding to %s: it differs in %s.", other.parent, differing)
    made = basis()
    return Run.create(
        path,
        model=spec.name,
        settings=settings,
        basis=made.matrix.numpy() if made else None,
        lens=made.about if made else None,
        extras_sha256=extras,
        provenance=_provenance(spec),
        **backend.manifest_fields(),
    )


def _provenance(spec: ModelSpec) -> Json:
    return {
        "commit": None if spec.in_memory else spec.checkpoint.commit(),
        "in_memory": spec.in_memory,
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else platform.machine(),
        **provenance(),
    }
