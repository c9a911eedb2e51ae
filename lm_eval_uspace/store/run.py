"""Creating, finding and opening run folders.

A run folder holds one model's answers under one set of settings. It is named
`<model>-<fingerprint>`, and contains the manifest, the basis if the run has one, and a folder
under `traces/` for each cell. Run folders usually lie side by side in a root such as `uspace_runs`.
"""

import logging
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from lm_eval_uspace.data.item import ItemSet
from lm_eval_uspace.store import legacy
from lm_eval_uspace.store.cell import Cell, read_json
from lm_eval_uspace.store.request_settings import MAX_REQUEST_VALUES
from lm_eval_uspace.store.schema import diff, names_of
from lm_eval_uspace.store.settings import COMPLETIONS, RunSettings
from lm_eval_uspace.store.trace import AnswerOrigin, Floats32, Trace
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, locked, write_atomically, write_json

logger = logging.getLogger(__name__)

FORMAT = 4
"""The version of the folder format that this release writes."""
MANIFEST = "manifest.json"
BASIS = "basis.safetensors"
# The glob `[!.]*` skips hidden folders, such as those that `Run.create` is still writing.
_MANIFEST_GLOB = f"[!.]*/{MANIFEST}"


@dataclass(frozen=True, eq=False)
class Run:
    """A run folder that has been opened: its manifest, its basis and its cells."""

    path: Path
    manifest: Json

    @classmethod
    def open(cls, path: Path) -> "Run":
        """Open the run folder at `path`.

        Raises:
            UspaceError: If it is not a run folder, or a newer release wrote it.
        """
        manifest = read_json(path / MANIFEST)
        version = manifest.get("format") if isinstance(manifest, dict) else None
        if not isinstance(version, int):
            raise UspaceError(f"{path} is not a run folder: its {MANIFEST} names no format.")
        if version > FORMAT:
            raise UspaceError(
                f"{path} is in format {version}, and this release reads up to {FORMAT}. "
                "Upgrade lm-eval-uspace. The folder was not changed."
            )
        return cls(path, manifest)

    @classmethod
    def create(
        cls, path: Path, *, model: str, settings: RunSettings, basis: Floats32 | None, **more: Any
    ) -> "Run":
        """Create a run folder, and return it opened.

        The folder is written under a temporary name and then renamed, so that it appears whole.
        If two jobs create it at once, the first one's basis and manifest stay.

        Args:
            path: The new folder.
            model: The model's name.
            settings: The run's settings.
            basis: The basis [hidden size, 4], or None for a run without one.
            **more: Further fields for the manifest.
        """
        staged = path.with_name(f".{uuid.uuid4().hex}.tmp")
        head = {"format": FORMAT, "model": model, "fingerprint": settings.fingerprint}
        # `format` is raised when a later release adds to the folder, and `first_format` is not.
        head["first_format"] = FORMAT
        try:
            if basis is not None:
                # safetensors needs an array that is laid out row by row, which is C order.
                write_atomically(staged / BASIS, save({"basis": basis.copy(order="C")}))
            write_json(staged / MANIFEST, {**head, "settings": settings.to_json(), **more})
            staged.rename(path)
        except OSError:
            # The rename failed since the folder exists already. Only what it lacks is moved in.
            for name in (BASIS, MANIFEST):
                if (staged / name).exists() and not (path / name).exists():
                    (staged / name).replace(path / name)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        return cls.open(path)

    def note(self, fields: Json) -> None:
        """Update fields of the manifest other than its settings, and save it if they changed."""
        if any(self.manifest.get(name) != value for name, value in fields.items()):
            self.manifest.update(fields)
            write_json(self.path / MANIFEST, self.manifest)

    @contextmanager
    def latest_manifest(self) -> Iterator[Json]:
        """Lock the manifest for the `with` block, and yield it freshly read from the disk.

        Use this around a `note` whose value depends on what other shards have noted.
        """
        with locked(self.path / f".{MANIFEST}.lock"):
            self.manifest.update(read_json(self.path / MANIFEST))
            yield self.manifest

    @property
    def model(self) -> str:
        """The model's name."""
        return str(self.manifest["model"])

    @property
    def fingerprint(self) -> str:
        """The hash of the settings, as it was computed when the run was created."""
        return str(self.manifest["fingerprint"])

    @cached_property
    def settings(self) -> RunSettings:
        """The run's settings, in today's form whichever release stored them."""
        try:
            return legacy.read_settings(self.manifest)
        except UspaceError as error:
            raise UspaceError(
                f"Cannot read the settings in {self.path / MANIFEST}: {error} If a newer release "
                "wrote them, upgrade lm-eval-uspace. Otherwise restore the file."
            ) from error

    @cached_property
    def origin(self) -> AnswerOrigin:
        """The model and settings that produced this run's answers, for a gate to check."""
        served_model = self.manifest.get("server", {}).get("served_model", "")
        if self.settings.engine and self.settings.imported_from == COMPLETIONS:
            # Imported chat completions have the server's name for the model in `engine`, which is
            # the part of the settings that describes the source.
            served_model = self.settings.engine.options["model"]
        # `requests` lists the distinct values of each setting among imported requests. A setting
        # with very many values varies freely, and so is left out.
        request_values = {
            name: values
            for name, values in self.manifest.get("requests", {}).items()
            if len(values) <= MAX_REQUEST_VALUES
        }
        return AnswerOrigin(
            model=self.model,
            settings=self.settings,
            served_model=served_model,
            requests=request_values,
        )

    def differences(self, settings: RunSettings, *, tokens_only: bool = False) -> list[str]:
        """Return the names of the settings in which this run differs from `settings`.

        Args:
            settings: The settings to compare with.
            tokens_only: Whether to list only settings that change which tokens are generated.
        """
        # This drops any setting that the release which made this run did not record.
        other = legacy.comparable_settings(settings, self.manifest)
        if tokens_only:
            return names_of(self.settings.token_differences(other))
        return names_of(diff(self.settings, other))

    def require_weights(self) -> None:
        """Raise an `UspaceError` if the answers came from a server or a file without a replay."""
        # `weights` has the hashes of the weights that read the answers, or is None if none did.
        if not self.settings.weights:
            argument = "pretrained=WEIGHTS" if self.settings.imported_from else "replay=WEIGHTS"
            raise UspaceError(
                f"This needs the model's weights, and {self.path} was made without them. Run its "
                f"command again with {argument} in --model_args: no answer is generated again."
            )

    @property
    def block(self) -> int | None:
        """The block at which the read-out is taken. None for a run without weights."""
        return self.settings.block

    @cached_property
    def basis(self) -> Floats32 | None:
        """The basis [hidden size, 4], with orthonormal columns. None for a run without one."""
        if not self.settings.has_basis:
            return None
        try:
            return load_file(self.path / BASIS)["basis"]
        except (OSError, KeyError, SafetensorError) as error:
            raise UspaceError(
                f"Cannot read {self.path / BASIS} ({error}). Restore it from a copy: the "
                "traces' coordinates belong to that very basis."
            ) from error

    def cell(
        self,
        task: str,
        seed: int,
        items: ItemSet,
        grading: str,
        metadata: Json | None = None,
    ) -> Cell:
        """Return the cell for a task, seed and set of items. Nothing is read or written yet."""
        folder = (
            self.path
            / "traces"
            / _safe_folder_name(task)
            / items.content_sha256[:12]
            / f"seed-{seed}"
        )
        return Cell(self, folder, task, seed, items, grading, metadata)

    def cells(self) -> list[Cell]:
        """Return the stored cells, sorted by their paths.

        If a cell's folder has been copied, as to `seed-1 (copy)`, the cell is listed once. The
        folder at the proper path wins over its copies.
        """
        by_proper_path: dict[Path, Cell] = {}
        for path in self._cell_folders():
            # A folder named like `seed-1` that lacks its `cell.json` is damaged, and `Cell.open`
            # raises an error for it. Any other folder without that file is ignored.
            if not (path / "cell.json").exists() and not re.fullmatch(r"seed-\d+", path.name):
                continue
            cell = Cell.open(self, path)
            proper_path = self.cell(cell.task, cell.seed, cell.items, cell.grading).path
            if path == proper_path or proper_path not in by_proper_path:
                by_proper_path[proper_path] = cell
        return [by_proper_path[path] for path in sorted(by_proper_path)]

    def describe_stray_files(self) -> str | None:
        """Return a sentence about the copies and foreign files that are ignored, if any are."""
        cells = self.cells()
        stray_folders = set(self._cell_folders()) - {cell.path for cell in cells}
        strays_in_cells = []
        for cell in cells:
            strays_in_cells += cell.stray_paths()
        stray_paths = sorted(stray_folders) + sorted(strays_in_cells)
        if not stray_paths:
            return None
        others = f" and {len(stray_paths) - 1:,} more" if len(stray_paths) > 1 else ""
        return f"Passed over as a copy or not ours: {stray_paths[0]}{others}."

    def traces(self) -> Iterator[Trace]:
        """Yield every finished trace, reading one at a time."""
        if note := self.describe_stray_files():
            logger.warning("%s", note)
        for cell in self.cells():
            yield from cell.traces()

    def _cell_folders(self) -> list[Path]:
        """Return the folders that look like cells or copies of cells, and hold a visible file."""
        # The path is traces/<task>/<hash>/seed-<seed>. A copy may have text before or after that
        # name, as in `Copy of seed-1`. `[!.]*` skips hidden files, such as `.DS_Store`.
        candidates = sorted(self.path.glob("traces/*/*/*seed-*"))
        return [path for path in candidates if any(path.glob("[!.]*"))]


def run_path(root: Path, model: str, settings: RunSettings) -> Path:
    """Return the folder under `root` for a new run of this model with these settings."""
    return root / f"{_safe_folder_name(Path(model).name)}-{settings.fingerprint}"


def find_run(root: Path, settings: RunSettings) -> Run | None:
    """Return the run under `root` with these settings, or None.

    The model's name is ignored, so a model that was moved or renamed finds its old folder.
    """
    manifests = sorted(root.glob(f"*-{settings.fingerprint}/{MANIFEST}"))
    candidates = [Run.open(manifest.parent) for manifest in manifests]
    # An earlier release may have given the same settings another fingerprint, so the other runs
    # are tried too. A folder whose name does not end in its fingerprint is a user's copy.
    candidates += [run for run in runs_in(root) if run.path.name.endswith(run.fingerprint)]
    for run in candidates:
        if not run.differences(settings):
            return run
    return None


def runs_in(root: Path) -> list[Run]:
    """Return the runs directly under `root`, skipping any that this release cannot read."""
    runs = []
    for manifest in sorted(root.glob(_MANIFEST_GLOB)):
        with suppress(UspaceError, KeyError, TypeError):
            run = Run.open(manifest.parent)
            _ = run.settings  # Parse them now, so that a run with unreadable ones is skipped.
            runs.append(run)
    return runs


def load_runs(folder: str | PathLike[str]) -> list[Run]:
    """Open stored runs. It needs no model.

    Args:
        folder: A run folder, or the folder above several.

    Returns:
        The runs, each with `basis`, `block` and `traces()`.
    """
    path = Path(folder).expanduser()
    if (path / MANIFEST).is_file():
        return [Run.open(path)]
    runs = [Run.open(manifest.parent) for manifest in sorted(path.glob(_MANIFEST_GLOB))]
    if not runs:
        raise UspaceError(
            f"There is no run in {path}. Pass the folder that lm_eval named as it ended, or the "
            "one above it (./uspace_runs unless run_dir was set)."
        )
    return runs


def _safe_folder_name(name: str) -> str:
    """Turn a model's or task's name into a folder name that is short, visible and not empty."""
    cleaned = re.sub(r"[^\w.-]+", "_", name).strip(".")[:80]
    return cleaned or "_"
