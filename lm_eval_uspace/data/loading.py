"""The items that a task serves, with the record of which they are."""

import logging
import os
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

from lm_eval_uspace.data import downloads
from lm_eval_uspace.data.benchmarks import PAPER_BENCHMARKS, PAPER_SIZE, PoolEntry
from lm_eval_uspace.data.custom import read_questions
from lm_eval_uspace.data.draw import draw, ids_sha256, shuffled
from lm_eval_uspace.data.item import OWN_FILE, Item, ItemSet
from lm_eval_uspace.data.prompts import check_wording, reworded
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest

logger = logging.getLogger(__name__)

BENCHMARKS = (*PAPER_BENCHMARKS, "demo", "custom")
METADATA_KEYS = ("data_dir", "items", "grading", "file", "columns", "encoding", "prompt")
"""What a task takes from lm-eval's `--metadata`."""
DEMO_FILE = Path(__file__).with_name("demo.jsonl")
PathLike = str | os.PathLike[str]


def load_items(
    benchmark: str,
    *,
    data_dir: PathLike | None = None,
    items: int | str | None = None,
    file: PathLike | None = None,
    columns: dict[str, str] | None = None,
    encoding: str | None = None,
    prompt: str | None = None,
) -> tuple[list[Item], ItemSet]:
    """The paper's items, checked against its hash, in a fixed shuffled order.

    `items`, a number or "all", makes an own draw instead. One command can run several tasks with
    the same settings, so only the paper's benchmarks look at `data_dir` and only custom at `file`.
    """
    if benchmark not in BENCHMARKS:
        raise UspaceError(f"There is no benchmark {benchmark!r}. Choose from {list(BENCHMARKS)}.")
    _check_items(items)
    if benchmark in PAPER_BENCHMARKS:
        if prompt is not None and not file:
            raise UspaceError(
                f"prompt is for your own questions: the wording of {benchmark} is part of that "
                "benchmark. Drop it, or put the questions in a file for uspace_custom."
            )
        return _load_benchmark(benchmark, data_dir, items)
    if benchmark == "custom" and not file:
        raise UspaceError(
            'uspace_custom needs your file of questions: add --metadata \'{"file": "q.csv"}\'.'
        )
    if benchmark == "demo":
        pool, source = read_questions(DEMO_FILE, {}), "bundled demo questions"
    else:
        path = _as_path("file", file)
        pool = read_questions(path, _checked_columns(columns), encoding and str(encoding))
        source = f"{OWN_FILE}{path.name}"
    served, item_set = _serve(_draw(pool, items or "all", benchmark), source, is_paper=False)
    if prompt is None:
        return served, item_set
    wording = check_wording(prompt)
    served = [reworded(item, wording) for item in served]
    return served, replace(
        item_set,
        content_sha256=_content_sha256(served),
        wording=wording,
        unworded_sha256=item_set.content_sha256,
    )


def _content_sha256(items: list[Item]) -> str:
    return digest([asdict(item) for item in items])


def item_choice(metadata: Json) -> Json:
    """The part of `--metadata` that chooses a task's items, with absolute paths."""
    keys = [key for key in METADATA_KEYS if key != "grading" and metadata.get(key) is not None]
    chosen = {key: metadata[key] for key in keys}
    paths = {key: _as_path(key, chosen[key]) for key in ("file", "data_dir") if chosen.get(key)}
    return chosen | {key: str(path.absolute()) for key, path in paths.items()}


def _check_items(items: object) -> None:
    is_count = str(items).isascii() and str(items).isdigit() and int(str(items)) > 0
    if not (items is None or items == "all" or is_count):
        raise UspaceError(f'items must be a whole number above 0 or "all", not {items!r}.')


def _checked_columns(columns: object) -> dict[str, str]:
    given = {} if columns is None else columns
    if not isinstance(given, dict) or not all(isinstance(one, str) for one in given.values()):
        raise UspaceError('columns must give your names for ours, as in {"question": "problem"}.')
    if len({one.strip().lower() for one in given.values()}) < len(given):
        raise UspaceError("columns names one of your columns twice. Give each to one of ours.")
    return given


def _as_path(key: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise UspaceError(f"{key} must be one path, not {value!r}.")
    return Path(value).expanduser()


def _load_benchmark(
    name: str, data_dir: PathLike | None, items: int | str | None
) -> tuple[list[Item], ItemSet]:
    benchmark = PAPER_BENCHMARKS[name]
    if folder := data_dir or os.environ.get("USPACE_DATA_DIR"):
        path = downloads.find_local(name, benchmark.source, _as_path("data_dir", folder))
        source = f"local copy {path.name}"
    else:
        path, source = downloads.fetch(name, benchmark.source), str(benchmark.source)
    drawn = _draw(_pool(name, path), items or PAPER_SIZE, benchmark.key)
    if items is not None:
        return _serve(drawn, source, is_paper=False)
    if (found := ids_sha256(candidate.id for candidate in drawn)) != benchmark.ids_sha256:
        raise UspaceError(
            f"The {len(drawn)} items drawn from {path} are not the paper's.\n"
            f"  expected SHA-256: {benchmark.ids_sha256}\n  found SHA-256:    {found}\n"
            f"Use a whole copy of {benchmark.source}, in its own order. Or make an own draw from "
            "this file, which is marked as not the paper's: --metadata '{\"items\": 100}'."
        )
    return _serve(drawn, source, is_paper=_is_pinned_file(path, benchmark.source))


def _pool(name: str, path: Path) -> list[PoolEntry]:
    rows = downloads.read_rows(path)
    benchmark = PAPER_BENCHMARKS[name]
    try:
        pool = list(benchmark.pool(rows))
        for id_, count in Counter(candidate.id for candidate in pool).items():
            if count > 1:
                raise ValueError(f"{count} rows have the id {id_}")
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        cause = f"a row has no {error}" if isinstance(error, KeyError) else error
        raise UspaceError(
            f"{path} is not laid out like {benchmark.source}: {cause}. Use a copy of that file, "
            "or run your own questions as uspace_custom."
        ) from error
    return pool


def _is_pinned_file(path: Path, source: downloads.Download) -> bool:
    """Ids that are line numbers say nothing of the questions, so the file's own hash must."""
    if source.sha256 is None or (found := downloads.file_sha256(path)) == source.sha256:
        return True
    logger.warning(
        "%s has the SHA-256 %s, but the paper's file has %s. Its items are marked as not the "
        "paper's.",
        path,
        found,
        source.sha256,
    )
    return False


def _draw(pool: list[PoolEntry], size: int | str, key: str) -> list[PoolEntry]:
    n = len(pool) if size == "all" else int(size)
    ids = set(draw({candidate.id: candidate.stratum for candidate in pool}, n, key))
    return [candidate for candidate in pool if candidate.id in ids]


def _serve(drawn: list[PoolEntry], source: str, *, is_paper: bool) -> tuple[list[Item], ItemSet]:
    whole = {candidate.id: candidate.item for candidate in drawn if candidate.item}
    if not whole:
        raise UspaceError(f"No row drawn from {source} has both a question and its gold answer.")
    if missing := [candidate.id for candidate in drawn if not candidate.item]:
        logger.warning(
            "%d of the %d rows drawn from %s have no question or no gold answer and are left "
            "out (ids %s).",
            len(missing),
            len(drawn),
            source,
            ", ".join(missing[:10]) + (", ..." if missing[10:] else ""),
        )
    items = [whole[id_] for id_ in shuffled(whole)]
    return items, ItemSet(
        source=source,
        size=len(items),
        left_out=len(missing),
        ids_sha256=ids_sha256(candidate.id for candidate in drawn),
        content_sha256=_content_sha256(items),
        is_paper=is_paper,
    )
