"""A run folder: one model under one set of settings."""

import logging
import re
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from lm_eval_uspace.data.item import ItemSet
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json, digest, write_atomically, write_json
from lm_eval_uspace.store.cell import Cell, read_json
from lm_eval_uspace.store.trace import Floats, Trace

logger = logging.getLogger(__name__)

# Format 2 is for stock tasks, forced traces, answers from elsewhere and runs without a basis,
# which a reader of format 1 would misjudge.
FORMAT = 2
MANIFEST = "manifest.json"
BASIS = "basis.safetensors"
GIVEN = ("api", "import")
"""The engines whose answers were generated elsewhere."""
NO_BASIS = {"source": "off"}


@dataclass(frozen=True)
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
        cls, path: Path, *, model: str, settings: Json, basis: Floats | None, **more: Any
    ) -> "Run":
        """The folder appears whole. Of two jobs that start at once, the first one's basis stays."""
        staged = path.with_name(f".{uuid.uuid4().hex}.tmp")
        is_stock = settings.get("prompt", {}).get("format") in ("task", "choices")
        is_forced = "think_budget" in settings.get("generation", {})
        is_given = settings.get("engine", {}).get("name") in GIVEN
        version = FORMAT if is_stock or is_forced or is_given or basis is None else 1
        head = {"format": version, "model": model, "fingerprint": fingerprint(settings)}
        try:
            if basis is not None:
                write_atomically(staged / BASIS, save({"basis": basis.copy(order="C")}))
            write_json(staged / MANIFEST, {**head, "settings": settings, **more})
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

    @property
    def settings(self) -> Json:
        """All that changes a trace. The fingerprint is its hash."""
        return dict(self.manifest["settings"])

    @property
    def of_choices(self) -> bool:
        """Whether it holds options' log-likelihoods. It then has no traces, block or basis."""
        return self.settings.get("prompt", {}).get("format") == "choices"

    @property
    def engine(self) -> Json:
        """What generated the answers, by its `name` and what else of it changes them."""
        return dict(self.settings.get("engine", {}))

    @property
    def block(self) -> int | None:
        """None for a run that was made without weights."""
        return self.settings.get("block")

    @cached_property
    def basis(self) -> Floats | None:
        """[d, 4], orthonormal columns. None for a run that was made without one."""
        if self.settings.get("basis") == NO_BASIS:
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
        grading: str = "paper",
        metadata: Json | None = None,
    ) -> Cell:
        folder = self.path / "traces" / _safe(task) / items.content_sha256[:12] / f"seed-{seed}"
        return Cell(folder, task, seed, items, grading, metadata)

    def cells(self) -> list[Cell]:
        """Each task, set of items and seed once, however often its folder has been copied."""
        found: dict[Path, Cell] = {}
        for path in self._cell_folders():
            # Only a folder with a name of ours is missed if it lacks its description.
            if (path / "cell.json").exists() or re.fullmatch(r"seed-\d+", path.name):
                cell = Cell.open(path)
                home = self.cell(cell.task, cell.seed, cell.items).path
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


def fingerprint(settings: Json) -> str:
    return digest(settings)[:12]


def run_path(root: Path, model: str, settings: Json) -> Path:
    """The folder for these settings. A model that was moved or renamed finds its old one."""
    found = sorted(root.glob(f"*-{fingerprint(settings)}/{MANIFEST}"))
    return found[0].parent if found else root / f"{_safe(Path(model).name)}-{fingerprint(settings)}"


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
