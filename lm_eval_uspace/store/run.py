"""`Run`, and the functions that find run folders.

A run folder holds one model's answers under one set of settings. It is named
`<model>-<fingerprint>`, and contains the manifest, the basis if the run has one, and a folder
under `traces/` for each cell. Run folders usually lie side by side in a root such as `uspace_runs`.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path

from lm_eval_uspace.data.item import ItemSet
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.cell_folders import cell_folders, cell_path, safe_folder_name
from lm_eval_uspace.store.run_folder import MANIFEST, RunFolder
from lm_eval_uspace.store.settings import RunSettings
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)

# The glob `[!.]*` skips hidden folders, such as those that `RunFolder.create` is still writing.
_MANIFEST_GLOB = f"[!.]*/{MANIFEST}"


class Run(RunFolder):
    """A run folder that has been opened: its manifest, its basis and its cells."""

    def cell(
        self,
        task: str,
        seed: int,
        items: ItemSet,
        grading: str,
        metadata: Json | None = None,
    ) -> Cell:
        """Return the cell for a task, seed and set of items. Nothing is read or written yet.

        Args:
            grading: The name of the grading rule.
            metadata: The value of lm-eval's `--metadata` option that selected the items, if any.
        """
        folder = cell_path(self.path, task, items, seed)
        return Cell(self, folder, task, seed, items, grading, metadata)

    def cells(self) -> list[Cell]:
        """Return the stored cells, sorted by their paths."""
        return Cell.all_in(self)

    def describe_stray_files(self) -> str | None:
        """Return a warning about the run folder's stray paths, or None if there are none.

        A stray path looks like part of the run but is never read. Most are copies that a file
        manager made, such as the folder `seed-1 (copy)`.
        """
        cells = self.cells()
        stray_folders = set(cell_folders(self.path)) - {cell.path for cell in cells}
        strays_in_cells = []
        for cell in cells:
            strays_in_cells += cell.stray_paths()
        stray_paths = sorted(stray_folders) + sorted(strays_in_cells)
        if not stray_paths:
            return None
        others = f" and {len(stray_paths) - 1:,} more" if len(stray_paths) > 1 else ""
        return f"Passed over as a copy or an unknown file: {stray_paths[0]}{others}."

    def traces(self) -> Iterator[Trace]:
        """Yield every finished trace, reading one at a time."""
        if note := self.describe_stray_files():
            logger.warning("%s", note)
        for cell in self.cells():
            yield from cell.traces()


def run_path(root: Path, model: str, settings: RunSettings) -> Path:
    """Return the folder under `root` for a new run of this model with these settings."""
    return root / f"{safe_folder_name(Path(model).name)}-{settings.fingerprint}"


def find_run(root: Path, settings: RunSettings) -> Run | None:
    """Return the run under `root` with these settings, or None.

    The model's name is ignored, so the run is found even if the model was moved or renamed.
    """
    # A folder that is named with this fingerprint is most likely the wanted run, so it comes first.
    # If it cannot be read, the user gets an error here, whereas `runs_in` would skip it silently.
    manifests = sorted(root.glob(f"*-{settings.fingerprint}/{MANIFEST}"))
    candidates = [Run.open(manifest.parent) for manifest in manifests]
    # An earlier release may have given the same settings another fingerprint, so all other runs
    # are tried too. A user's copy, such as `<name> (copy)`, is skipped because its name does not
    # end in the fingerprint that its own manifest stores.
    candidates += [run for run in runs_in(root) if run.path.name.endswith(run.fingerprint)]
    for run in candidates:
        differing_settings = run.differences(settings)
        if not differing_settings:
            return run
    return None


def runs_in(root: Path) -> list[Run]:
    """Return the runs directly under `root`, skipping any whose manifest cannot be read."""
    runs = []
    for manifest in sorted(root.glob(_MANIFEST_GLOB)):
        with suppress(UspaceError, KeyError, TypeError):  # A damaged manifest can raise these.
            run = Run.open(manifest.parent)
            _ = run.settings  # This raises an error if the settings cannot be parsed.
            runs.append(run)
    return runs


def load_runs(folder: str | PathLike[str]) -> list[Run]:
    """Open stored runs, without loading a model. A run that cannot be opened raises an error.

    Args:
        folder: A run folder, or a folder that contains run folders.

    Returns:
        The runs. Each has its `basis`, its read-out `block`, and `traces()` to read its answers.
    """
    path = Path(folder).expanduser()
    if (path / MANIFEST).is_file():
        return [Run.open(path)]
    runs = [Run.open(manifest.parent) for manifest in sorted(path.glob(_MANIFEST_GLOB))]
    if not runs:
        raise UspaceError(
            f"There is no run in {path}. Pass the folder that lm_eval printed when it finished, "
            "or the one above it (./uspace_runs unless run_dir was set)."
        )
    return runs
