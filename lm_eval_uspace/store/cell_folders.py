"""Name and find the folders of a run's cells, which are at traces/<task>/<hash>/seed-<seed>."""

import re
from pathlib import Path

from lm_eval_uspace.data.item import ItemSet

_MAX_NAME_LENGTH = 80


def cell_path(run_path: Path, task: str, items: ItemSet, seed: int) -> Path:
    """Return the path of a cell's folder, whether or not it exists."""
    task_folder = run_path / "traces" / safe_folder_name(task)
    items_hash = items.content_sha256[:12]  # Keeps different versions of a task's items apart.
    return task_folder / items_hash / f"seed-{seed}"


def cell_folders(run_path: Path) -> list[Path]:
    """Return the folders that look like cells, and that contain at least one visible entry.

    This includes copies that a file manager made, such as `Copy of seed-1` or `seed-1 (copy)`. The
    caller can then warn about a copy, or use it if the original is gone.
    """
    candidates = sorted(run_path.glob("traces/*/*/*seed-*"))
    # `[!.]*` matches names that do not start with a dot, and so skips `.DS_Store`, for example.
    return [path for path in candidates if any(path.glob("[!.]*"))]


def safe_folder_name(name: str) -> str:
    """Turn a model's or task's name into a folder name: "org/my model" becomes "org_my_model"."""
    # Leading and trailing dots are removed, so that the folder is not hidden or named "..".
    cleaned = re.sub(r"[^\w.-]+", "_", name).strip(".")[:_MAX_NAME_LENGTH]
    return cleaned or "_"  # Nothing is left of a name such as "..".
