"""Finding the run folder for a source and a setup, or making it."""

import logging
import platform
from contextlib import suppress
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path

from lm_eval_uspace.sources.source import Source
from lm_eval_uspace.store.run import Run, find_run, run_path, runs_in
from lm_eval_uspace.store.settings import NO_BASIS, RunSettings
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, locked

logger = logging.getLogger(__name__)
LIBRARIES = ("lm-eval-uspace", "lm-eval", "torch", "transformers", "math-verify", "vllm", "openai")


def open_run(root: Path, source: Source, settings: RunSettings, *, create: bool = True) -> Run:
    """The run under `root` with these settings. A new one gets its basis, which may take a fit."""
    if run := find_run(root, settings):
        return run
    path = run_path(root, source.model, settings)
    if not create:
        raise UspaceError(
            f"This process does not see the run folder {path} that the first one made. "
            "Give every host the same model, and a run_dir on a file system that they share."
        )
    with locked(root / f".{settings.fingerprint}.lock", "Another job is making this run's folder"):
        return find_run(root, settings) or _new_run(path, source, settings)


def _new_run(path: Path, source: Source, settings: RunSettings) -> Run:
    # Someone who meant to resume should learn at once why a new run starts.
    for other in runs_in(path.parent):
        is_namesake = other.path.name.rpartition("-")[0] == path.name.rpartition("-")[0]
        if is_namesake and (differing := other.differences(settings, tokens_only=True)):
            logger.info("Not adding to %s: it differs in %s.", other.path, ", ".join(differing))
    recorder = source.recorder
    basis = recorder.make_basis() if recorder and settings.basis not in (None, NO_BASIS) else None
    return Run.create(
        path,
        model=source.model,
        settings=settings,
        basis=basis.matrix.numpy() if basis else None,
        lens=basis.about if basis else None,
        provenance=_provenance() | (recorder.provenance() if recorder else {}),
        **source.notes(),
    )


def _provenance() -> Json:
    """When and with what a run folder is made."""
    versions = {}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    created = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return {"created": created, "python": platform.python_version(), **versions}
