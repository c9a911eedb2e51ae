"""A run folder: one model under one set of settings."""

import logging
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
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
from lm_eval_uspace.store.settings import COMPLETIONS, NO_BASIS, RunSettings
from lm_eval_uspace.store.trace import AnswerOrigin, Floats32, Trace
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, write_atomically, write_json

logger = logging.getLogger(__name__)

FORMAT = 3
MANIFEST = "manifest.json"
BASIS = "basis.safetensors"
# Imported requests with more wordings or temperatures than this share none.
MOST_REQUEST_VALUES = 4


@dataclass(frozen=True, eq=False)
class Run:
    """A run folder that has been opened: its manifest, its basis and its cells."""

    path: Path
    manifest: Json

    @classmethod
    def open(cls, path: Path) -> "Run":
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
        """The folder appears whole. Of two jobs that start at once, the first one's basis stays."""
        staged = path.with_name(f".{uuid.uuid4().hex}.tmp")
        head = {"format": FORMAT, "model": model, "fingerprint": settings.fingerprint}
        try:
            if basis is not None:
                write_atomically(staged / BASIS, save({"basis": basis.copy(order="C")}))
            write_json(staged / MANIFEST, {**head, "settings": settings.to_json(), **more})
            staged.rename(path)
        except OSError:
            for name in (BASIS, MANIFEST):
                if (staged / name).exists() and not (path / name).exists():
                    (staged / name).replace(path / name)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        return cls.open(path)

    def note(self, fields: Json) -> None:
        """Change what the manifest says beside its settings."""
        if any(self.manifest.get(name) != value for name, value in fields.items()):
            self.manifest.update(fields)
            write_json(self.path / MANIFEST, self.manifest)

    @property
    def model(self) -> str:
        return str(self.manifest["model"])

    @property
    def fingerprint(self) -> str:
        return str(self.manifest["fingerprint"])

    @cached_property
    def settings(self) -> RunSettings:
        return legacy.settings_of(self.manifest)

    @cached_property
    def origin(self) -> AnswerOrigin:
        served = self.manifest.get("server", {}).get("served_model", "")
        if self.settings.engine and self.settings.imported_from == COMPLETIONS:
            served = self.settings.engine.options["model"]
        noted = self.manifest.get("requests", {})
        requests = {name: own for name, own in noted.items() if len(own) <= MOST_REQUEST_VALUES}
        return AnswerOrigin(self.model, self.settings.to_json(), served, requests=requests)

    def differences(self, settings: RunSettings, *, of_tokens: bool = False) -> list[str]:
        """The settings in which it differs from these, or only those that change its tokens."""
        ours, theirs = self.settings, legacy.as_far_as_noted(settings, self.manifest)
        every = ours.differences(theirs)
        if not of_tokens:
            return every
        # Only a steered run's tokens depend on its lens, which is no difference if it is the same.
        return [name for name in ours.of_tokens().differences(theirs.of_tokens()) if name in every]

    def require_weights(self) -> None:
        """Refuse a run from a server or a file that was not replayed."""
        if not self.settings.weights:
            again = "pretrained=WEIGHTS" if self.settings.imported_from else "replay=WEIGHTS"
            raise UspaceError(
                f"This needs the model's weights, and {self.path} was made without them. Run its "
                f"command again with {again} in --model_args: no answer is generated again."
            )

    @property
    def block(self) -> int | None:
        """None for a run that was made without weights."""
        return self.settings.block

    @cached_property
    def basis(self) -> Floats32 | None:
        """[d, 4], orthonormal columns. None for a run that was made without one."""
        if self.settings.basis in (None, NO_BASIS):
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
        folder = self.path / "traces" / _safe(task) / items.content_sha256[:12] / f"seed-{seed}"
        return Cell(self, folder, task, seed, items, grading, metadata)

    def cells(self) -> list[Cell]:
        """Each task, set of items and seed once, however often its folder has been copied."""
        found: dict[Path, Cell] = {}
        for path in self._cell_folders():
            # Only a folder with a name of ours is missed if it lacks its description.
            if (path / "cell.json").exists() or re.fullmatch(r"seed-\d+", path.name):
                cell = Cell.open(self, path)
                home = self.cell(cell.task, cell.seed, cell.items, cell.grading).path
                if path == home or home not in found:
                    found[home] = cell
        return [found[home] for home in sorted(found)]

    def strays_note(self) -> str | None:
        """One sentence on the files and folders that are passed over, if there are any."""
        cells = self.cells()
        strays = sorted(set(self._cell_folders()) - {cell.path for cell in cells})
        strays += sorted(path for cell in cells for path in cell.strays())
        if not strays:
            return None
        others = f" and {len(strays) - 1:,} more" if strays[1:] else ""
        return f"Passed over as a copy or not ours: {strays[0]}{others}."

    def traces(self) -> Iterator[Trace]:
        """Every finished trace, read one at a time."""
        if note := self.strays_note():
            logger.warning("%s", note)
        for cell in self.cells():
            yield from cell.traces()

    def _cell_folders(self) -> list[Path]:
        return [
            path for path in sorted(self.path.glob("traces/*/*/*seed-*")) if any(path.glob("[!.]*"))
        ]


def run_path(root: Path, model: str, settings: RunSettings) -> Path:
    """Where a new run with these settings goes."""
    return root / f"{_safe(Path(model).name)}-{settings.fingerprint}"


def find_run(root: Path, settings: RunSettings) -> Run | None:
    """The run with these settings. A model that was moved or renamed finds its old folder."""
    named = sorted(root.glob(f"*-{settings.fingerprint}/{MANIFEST}"))
    # An earlier release may have hashed the same settings otherwise.
    others = [run for run in runs_in(root) if run.path.name.endswith(run.fingerprint)]
    runs = [*(Run.open(manifest.parent) for manifest in named), *others]
    return next((run for run in runs if not run.differences(settings)), None)


def runs_in(root: Path) -> list[Run]:
    """The run folders directly under `root` that this release can read."""
    runs = []
    for manifest in sorted(root.glob(f"[!.]*/{MANIFEST}")):
        with suppress(UspaceError, KeyError, TypeError):
            if (run := Run.open(manifest.parent)).settings:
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
    runs = [Run.open(manifest.parent) for manifest in sorted(path.glob(f"[!.]*/{MANIFEST}"))]
    if not runs:
        raise UspaceError(
            f"There is no run in {path}. Pass the folder that lm_eval named as it ended, or the "
            "one above it (./uspace_runs unless run_dir was set)."
        )
    return runs


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip(".")[:80] or "_"
