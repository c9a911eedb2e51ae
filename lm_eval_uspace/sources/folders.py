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

    A new run gets its basis, which may mean fitting a lens. A lock lets only one job do that.

    Args:
        root: The folder that holds the run folders.
        source: The source that will fill the run.
        settings: The run's settings.
        create: False in the further processes of a distributed job, which must find the folder
            that the first process made.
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
    with file_lock(
        root / f".{settings.fingerprint}.lock", "Another job is making this run's folder"
    ):
        # Another job may have created the run while this one waited for the lock.
        return find_run(root, settings) or _create_run(path, source, settings)


def _create_run(path: Path, source: Source, settings: RunSettings) -> Run:
    """Create a run folder at `path`, with a basis if the settings ask for one."""
    _explain_new_run(path, settings)
    contents = source.new_run_contents(settings)
    return Run.create(
        path,
        model=source.model,
        settings=settings,
        basis=contents.basis,
        provenance=_provenance() | contents.provenance,
        # Every manifest has the key `lens`, which describes how the basis was made. It is None
        # unless `contents.manifest` sets it.
        **({"lens": None} | contents.manifest),
    )


def _explain_new_run(path: Path, settings: RunSettings) -> None:
    """Log how the same model's existing runs differ, for a user who meant to resume one."""
    for other in runs_in(path.parent):
        if _model_name(other.path) != _model_name(path):
            continue
        # Only settings that change the tokens are named. Another basis, for example, is not, since
        # the model need not answer again for it.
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
