"""Where a cell's folder lies within its run folder."""

import re
from pathlib import Path

from lm_eval_uspace.data.item import ItemSet


def cell_path(run_path: Path, task: str, items: ItemSet, seed: int) -> Path:
    """Return the path of a cell's folder, whether or not it exists."""
    task_folder = run_path / "traces" / safe_folder_name(task)
    return task_folder / items.content_sha256[:12] / f"seed-{seed}"


def cell_folders(run_path: Path) -> list[Path]:
    """Return the folders that look like cells or copies of cells, and hold a visible file."""
    # The path is traces/<task>/<hash>/seed-<seed>. A copy may have text before or after that
    # name, as in `Copy of seed-1`. `[!.]*` skips hidden files, such as `.DS_Store`.
    candidates = sorted(run_path.glob("traces/*/*/*seed-*"))
    return [path for path in candidates if any(path.glob("[!.]*"))]


def safe_folder_name(name: str) -> str:
    """Turn a model's or task's name into a folder name that is short, visible and not empty."""
    cleaned = re.sub(r"[^\w.-]+", "_", name).strip(".")[:80]
    return cleaned or "_"
