"""Read the U-Space authors' score files: scores/<model>/<dataset>_s<seed>/<method>.npz.

Each folder <dataset>_s<seed> is one cell. Each file in it holds one score, which is named after the
file. A file has four arrays: `id`, `error` (1 for a wrong answer), `gen_length` and `score`.
"""

import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from lm_eval_uspace.analysis.cell_info import CellInfo
from lm_eval_uspace.analysis.columns import SCORED
from lm_eval_uspace.analysis.read.raw_cell import RawCell
from lm_eval_uspace.analysis.score_names import safe_score_name
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.grouping import group_by

# A cell's folder, such as `omni_math_s41`.
_CELL_FOLDER = re.compile(r"(?P<task>.+)_s(?P<seed>\d+)")
# Glob patterns for the score files. `[!.]` skips hidden files, whose names begin with a dot.
_FILE_PATTERNS = (
    "[!.]*.npz",  # From a cell's folder.
    "*/[!.]*.npz",  # From a model's folder.
    "*/*/[!.]*.npz",  # From the folder `scores`.
)
_ARRAY_NAMES = "id, error, gen_length, score"
_READ_ERRORS = (OSError, EOFError, KeyError, TypeError, ValueError, BadZipFile, zlib.error)


@dataclass(frozen=True, eq=False)
class _ScoreFile:
    """The arrays of one file, with one value per item."""

    ids: list[str]
    error: Floats
    """1 for a wrong answer, and 0 for a right one."""
    length: Floats
    score: Floats


class _Outcome(NamedTuple):
    """One answer's verdict and length. All files of a cell must agree on them."""

    error: float
    length: float


def npz_files(path: Path) -> list[Path]:
    """Return the score files at or below `path`.

    `path` may be a score file, a cell's folder, a model's folder, the folder `scores`, or the
    folder that contains `scores`.
    """
    if path.is_file():
        return [path.resolve()] if path.suffix.lower() == ".npz" else []
    root = path.resolve()
    if (path / "scores").is_dir():
        root = root / "scores"
    files = [file for pattern in _FILE_PATTERNS for file in root.glob(pattern)]
    return sorted(file for file in files if _CELL_FOLDER.fullmatch(file.parent.name))


def read_npz(files: list[Path]) -> list[RawCell]:
    """Return one cell for each folder that these files lie in."""
    by_folder = group_by(files, lambda file: file.parent)
    return [_read_cell(folder, its_files) for folder, its_files in by_folder.items()]


def _read_cell(folder: Path, files: list[Path]) -> RawCell:
    folder_match = _CELL_FOLDER.fullmatch(folder.name)
    if not folder_match:  # `npz_files` does not check the folder of a file that is named directly.
        raise UspaceError(f"{files[0]} must lie in a folder <model>/<dataset>_s<seed>/.")
    contents = {file: _read_file(file) for file in files}
    outcomes = _agreed_outcomes(contents)
    ids = sorted(outcomes)
    scores = {"length": [outcomes[item_id].length for item_id in ids]}
    for file, content in contents.items():
        if file.stem in ("length", "gen_length") and np.array_equal(content.score, content.length):
            continue  # This file only repeats `scores["length"]`.
        # A reserved column name gets a suffix. For example, a file `length.npz` that holds other
        # values than the lengths gives the score `length_score`.
        score_name = safe_score_name(file.stem)
        score_by_id = dict(zip(content.ids, content.score, strict=True))
        scores[score_name] = [score_by_id.get(item_id, np.nan) for item_id in ids]
    task, seed = folder_match.group("task", "seed")
    return RawCell.from_columns(
        CellInfo(model=folder.parent.name, task=task, seed=seed, source=folder),
        ids=ids,
        status=[SCORED] * len(ids),  # Every answer in these files has a verdict.
        wrong=[outcomes[item_id].error == 1 for item_id in ids],
        scores=scores,
    )


def _agreed_outcomes(contents: dict[Path, _ScoreFile]) -> dict[str, _Outcome]:
    """Return the outcome of each item that occurs in any of the files.

    A file may omit items. But it is an error if two files give one item different outcomes.
    """
    outcomes: dict[str, _Outcome] = {}
    for file, content in contents.items():
        for item_id, error, length in zip(content.ids, content.error, content.length, strict=True):
            outcome = _Outcome(error, length)
            first_outcome = outcomes.setdefault(item_id, outcome)
            if outcome != first_outcome:
                raise UspaceError(
                    f"{file} and another file in its folder disagree on the `error` or "
                    f"`gen_length` of item {item_id}, so they do not describe the same answers. "
                    "Create all of the folder's files again from a single run."
                )
    return outcomes


def _read_file(file: Path) -> _ScoreFile:
    try:
        with np.load(file, allow_pickle=False) as arrays:
            ids = arrays["id"].astype(str)
            error = arrays["error"].astype(np.float64)
            length = arrays["gen_length"].astype(np.float64)
            score = arrays["score"].astype(np.float64)
    except _READ_ERRORS as cause:
        raise UspaceError(
            f"Cannot read {file} ({cause}). It needs the arrays {_ARRAY_NAMES}, of plain "
            "numbers or text. Pickled objects are never loaded: save ids with astype(str)."
        ) from cause
    if ids.ndim != 1 or any(array.shape != ids.shape for array in (error, length, score)):
        raise UspaceError(f"In {file}, {_ARRAY_NAMES} must each hold one value per item.")
    # Every position but the first occurrence of an id is a repeat.
    _unique_ids, first_occurrences = np.unique(ids, return_index=True)
    is_repeat = np.ones(len(ids), bool)
    is_repeat[first_occurrences] = False
    faults = {
        "appears twice": is_repeat,
        "has an error other than 0 or 1": ~np.isin(error, (0, 1)),
        "has no usable gen_length": ~(np.isfinite(length) & (length >= 0)),
    }
    for fault, is_faulty in faults.items():
        if is_faulty.any():
            first_faulty_id = ids[is_faulty][0]
            raise UspaceError(f"In {file}, item {first_faulty_id} {fault}. Fix or remove it.")
    return _ScoreFile(ids.tolist(), error, length, score)
