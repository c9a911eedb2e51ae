"""Find the run folder for a source's settings, or create it with its basis and manifest."""

import logging
import platform
from contextlib import suppress
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path

from lm_eval_uspace.sources.source import Source
from lm_eval_uspace.store.run import Run, find_run, run_path, runs_in
from lm_eval_uspace.store.settings import RunSettings
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, file_lock

logger = logging.getLogger(__name__)

LIBRARIES = ("lm-eval-uspace", "lm-eval", "torch", "transformers", "math-verify", "vllm", "openai")
"""The packages whose versions a manifest records, if they are installed."""


def open_run(root: Path, source: Source, settings: RunSettings, *, create: bool = True) -> Run:
    """Return the run under `root` with these settings, creating it if there is none.

    Creating a run computes its basis, which may require fitting a lens. A file lock ensures that
    only one process does this work.

    Args:
        root: The folder that holds the run folders.
        source: The source that will fill the run.
        settings: The run's settings.
        create: If False, a missing run raises an error. In a distributed evaluation, only the first
            process passes True, and the other processes must find the folder that it made.
    """
    run = find_run(root, settings)
    if run:
        return run
    path = run_path(root, source.model, settings)
    if not create:
        raise UspaceError(
            f"This process does not see the run folder {path} that the first one made. "
            "Give every host the same model, and a run_dir on a file system that they share."
        )
    lock_path = root / f".{settings.fingerprint}.lock"
    message_if_waiting = "Another process is making this run's folder"
    with file_lock(lock_path, message_if_waiting):
        # Another process may have created the run while this one waited for the lock.
        return find_run(root, settings) or _create_run(path, source, settings)


def _create_run(path: Path, source: Source, settings: RunSettings) -> Run:
    """Create a run folder at `path`, with a basis if the settings ask for one."""
    _explain_new_run(path, settings)
    # The source supplies the basis (or None), further manifest fields, and facts about the machine.
    contents = source.new_run_contents(settings)
    # Despite its name, the field "lens" describes how the whole basis was made. Every manifest has
    # the field, so it is set to None unless the source gives it.
    manifest_fields = {"lens": None} | contents.manifest
    return Run.create(
        path,
        model=source.model,
        settings=settings,
        basis=contents.basis,
        provenance=_provenance() | contents.provenance,
        **manifest_fields,
    )


def _explain_new_run(path: Path, settings: RunSettings) -> None:
    """Log the differences that keep the new run from reusing this model's existing runs.

    A user who meant to resume one of those runs can then see why the answers are generated anew.
    """
    for other in runs_in(path.parent):
        if _model_name(other.path) != _model_name(path):
            continue
        # Report only the settings that change the generated tokens. If only the basis differs, for
        # example, the new run can reuse the stored answers.
        differing = other.differences(settings, tokens_only=True)
        if differing:
            logger.info("Not adding to %s: it differs in %s.", other.path, ", ".join(differing))


def _model_name(run_folder: Path) -> str:
    """Return `<model>` from a run folder's name, `<model>-<fingerprint>`."""
    return run_folder.name.rpartition("-")[0]


def _provenance() -> Json:
    """Return the current time, and the versions of Python and of `LIBRARIES`."""
    versions = {}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    created = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return {"created": created, "python": platform.python_version(), **versions}
