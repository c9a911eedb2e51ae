"""The authors' score files: scores/<model>/<dataset>_s<seed>/<method>.npz."""

import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from lm_eval_uspace.analysis.scored import ScoredCell, score_name
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.grouping import group_by

_CELL = re.compile(r"(?P<task>.+)_s(?P<seed>\d+)")
_ARRAYS = ("id", "error", "gen_length", "score")


@dataclass(frozen=True, eq=False)
class _Method:
    ids: list[str]
    error: Floats
    length: Floats
    score: Floats


def npz_files(path: Path) -> list[Path]:
    """The score files at `path`, which may be any level of the tree or the folder above it."""
    if path.is_file():
        return [path.resolve()] if path.suffix.lower() == ".npz" else []
    root = path.resolve() / "scores" if (path / "scores").is_dir() else path.resolve()
    found = (file for depth in range(3) for file in root.glob("*/" * depth + "[!.]*.npz"))
    return sorted(file for file in found if _CELL.fullmatch(file.parent.name))


def read_npz(files: list[Path]) -> list[ScoredCell]:
    folders = group_by(files, lambda file: file.parent)
    return [_read_cell(folder, members) for folder, members in folders.items()]


def _read_cell(folder: Path, files: list[Path]) -> ScoredCell:
    named = _CELL.fullmatch(folder.name)
    if not named:
        raise UspaceError(f"{files[0]} must lie in a folder <model>/<dataset>_s<seed>/.")
    methods = {file: _read_method(file) for file in files}
    items = _agreed_items(methods)
    ids = sorted(items)
    scores = {"length": np.array([items[id_][1] for id_ in ids])}
    for file, method in methods.items():
        if file.stem in ("length", "gen_length") and np.array_equal(method.score, method.length):
            continue
        values = dict(zip(method.ids, method.score, strict=True))
        scores[score_name(file.stem)] = np.array([values.get(id_, np.nan) for id_ in ids])
    wrong = np.array([items[id_][0] == 1 for id_ in ids], dtype=bool)
    status = np.full(len(ids), "scored")
    model = folder.parent.name
    return ScoredCell(model, named["task"], named["seed"], ids, status, wrong, scores, folder)


def _agreed_items(methods: dict[Path, _Method]) -> dict[str, tuple[float, float]]:
    """Each id's error and length. Files may cover different items, but not different answers."""
    items: dict[str, tuple[float, float]] = {}
    for file, method in methods.items():
        for id_, error, length in zip(method.ids, method.error, method.length, strict=True):
            if items.setdefault(id_, (error, length)) != (error, length):
                raise UspaceError(
                    f"{file} gives item {id_} another error or gen_length than the files beside "
                    "it, so they are not of the same answers. Make them again from one run."
                )
    return items


def _read_method(file: Path) -> _Method:
    try:
        with np.load(file, allow_pickle=False) as arrays:
            ids = arrays["id"].astype(str)
            error, length, score = (arrays[name].astype(np.float64) for name in _ARRAYS[1:])
    except (OSError, EOFError, KeyError, TypeError, ValueError, BadZipFile, zlib.error) as cause:
        raise UspaceError(
            f"Cannot read {file} ({cause}). It needs the arrays {', '.join(_ARRAYS)}, of plain "
            "numbers or text. Pickled objects are never loaded: save ids with astype(str)."
        ) from cause
    if ids.ndim != 1 or {error.shape, length.shape, score.shape} != {ids.shape}:
        raise UspaceError(f"In {file}, {', '.join(_ARRAYS)} must each hold one value per item.")
    repeated = np.ones(len(ids), bool)
    repeated[np.unique(ids, return_index=True)[1]] = False
    for faulty, fault in (
        (repeated, "appears twice"),
        (~np.isin(error, (0, 1)), "has an error other than 0 or 1"),
        (~(np.isfinite(length) & (length >= 0)), "has no usable gen_length"),
    ):
        if faulty.any():
            raise UspaceError(f"In {file}, item {ids[faulty][0]} {fault}. Mend or remove it.")
    return _Method(ids.tolist(), error, length, score)
