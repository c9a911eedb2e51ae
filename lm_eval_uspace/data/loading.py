"""Load the items of one of our tasks: a benchmark of the paper, the demo, or a user's file.

All three are loaded in the same steps:

1. Read the file's *eligible* rows, such as only the hard questions of SuperGPQA.
2. Draw a random sample of those rows.
3. Drop the rows that lack a question or a gold, and put the rest in a fixed shuffled order. These
   are the task's items, and an `ItemSet` describes them by their origin, number and hashes.
"""

import logging
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from lm_eval_uspace.data import downloads
from lm_eval_uspace.data.benchmarks import PAPER_BENCHMARKS, PAPER_SIZE, EligibleRow
from lm_eval_uspace.data.custom import read_questions
from lm_eval_uspace.data.draw import draw, ids_sha256, shuffled
from lm_eval_uspace.data.item import OWN_FILE_PREFIX, Item, ItemSet
from lm_eval_uspace.data.own_wording import check_wording
from lm_eval_uspace.data.prompts import with_wording
from lm_eval_uspace.data.question_columns import ColumnNames, QuestionTable
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest

logger = logging.getLogger(__name__)

BENCHMARKS = (*PAPER_BENCHMARKS, "demo", "custom")
METADATA_KEYS = ("data_dir", "items", "grading", "file", "columns", "encoding", "prompt")
"""The keys of lm-eval's `--metadata` that our tasks read."""
DEMO_FILE = Path(__file__).with_name("demo.jsonl")
PathLike = str | os.PathLike[str]
_MOST_IDS_IN_WARNING = 10


def load_items(
    benchmark: str,
    *,
    data_dir: PathLike | None = None,
    items: int | str | None = None,
    file: PathLike | None = None,
    columns: ColumnNames | None = None,
    encoding: str | None = None,
    prompt: str | None = None,
) -> tuple[list[Item], ItemSet]:
    """Return a task's items in a fixed shuffled order, and the `ItemSet` that describes them.

    One command can run several tasks with the same settings, so a setting that does not apply to
    this task is ignored. The exception is `prompt`: with a benchmark of the paper and no
    `file`, it raises an error.

    Args:
        benchmark: One of `BENCHMARKS`.
        data_dir: A folder with local copies of the paper's benchmarks.
        items: How many items to draw, or "all". By default, a benchmark of the paper gives the
            paper's items, checked against the paper's hash, and any other file gives all its rows.
        file: The user's file of questions, for `custom`.
        columns: Maps our column names to the names in that file, as in {"question": "problem"}.
        encoding: That file's encoding, such as "cp1252". UTF-8, UTF-16 and UTF-32 are detected.
        prompt: A template that replaces our wording of the prompts, for `custom` and `demo`.
    """
    if benchmark not in BENCHMARKS:
        raise UspaceError(f"There is no benchmark {benchmark!r}. Choose from {list(BENCHMARKS)}.")
    _check_items(items)
    if benchmark in PAPER_BENCHMARKS:
        # A benchmark's wording is fixed. If `file` is given, the same command presumably also runs
        # uspace_custom, so `prompt` is meant for that task and is ignored here.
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
    if prompt is not None:
        check_wording(prompt)
    if benchmark == "demo":
        # The demo file uses our own column names, so none needs to be mapped.
        questions = QuestionTable.open(DEMO_FILE, names={}, prompt=prompt)
        origin = "bundled demo questions"
    else:
        path = _as_path("file", file)
        names = _checked_columns(columns)
        encoding = str(encoding) if encoding else None
        questions = QuestionTable.open(path, names, encoding, prompt)
        origin = f"{OWN_FILE_PREFIX}{path.name}"
    eligible = read_questions(questions)
    drawn = _draw_rows(eligible, size="all" if items is None else items, seed_key=benchmark)
    task_items, item_set = _make_items(drawn, origin, is_paper=False)
    if questions.own_wording is None:  # The user gave no `prompt`.
        return task_items, item_set

    # This is `prompt` with normalised placeholders: {Product name} has become {product_name}.
    wording = questions.own_wording.text
    reworded = [with_wording(item, wording) for item in task_items]
    return reworded, replace(
        item_set,
        content_sha256=_content_sha256(reworded),
        wording=wording,
        # The hash of the items with our default wording. It shows whether two runs with different
        # wordings asked the same questions.
        unworded_sha256=item_set.content_sha256,
    )


def _content_sha256(items: list[Item]) -> str:
    return digest([item.to_dict() for item in items])


def item_settings(metadata: Json) -> Json:
    """Return the part of `--metadata` that chooses a task's items, with absolute paths.

    The key `grading` is left out, because it does not affect the items.
    """
    settings = {}
    for key in METADATA_KEYS:
        if key != "grading" and metadata.get(key) is not None:
            settings[key] = metadata[key]
    for key in ("file", "data_dir"):
        if settings.get(key):
            settings[key] = str(_as_path(key, settings[key]).absolute())
    return settings


def _check_items(items: object) -> None:
    """Raise an error unless the setting `items` is None, "all" or a whole number above 0."""
    if items is None or items == "all":
        return
    text = str(items)
    # `isdigit` alone would also accept a superscript digit, on which `int` fails.
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise UspaceError(f'items must be a whole number above 0 or "all", not {items!r}.')


def _checked_columns(columns: object) -> ColumnNames:
    """Return the setting `columns` as a dictionary, or raise an error if it is malformed."""
    if columns is None:
        return {}
    how_to_write = (
        "columns must map each standard column name to its name in your file, "
        'as in {"question": "problem"}.'
    )
    if not isinstance(columns, dict):
        raise UspaceError(how_to_write)
    # With {"context": null} or {"context": ""}, no column is read as the passage. Every other
    # value must be the name of a column.
    names = []
    for ours, theirs in columns.items():
        turns_passage_off = ours == "context" and not theirs
        if not turns_passage_off:
            names.append(theirs)
    if not all(isinstance(name, str) and name for name in names):
        raise UspaceError(how_to_write)
    distinct_names = {name.strip().lower() for name in names}
    if len(distinct_names) < len(names):
        raise UspaceError(
            "columns names one of your columns twice. Use each for only one standard column."
        )
    return columns


def _as_path(key: str, value: object) -> Path:
    """Return the value of the setting `key` as a path."""
    if not isinstance(value, str | os.PathLike):
        raise UspaceError(f"{key} must be one path, not {value!r}.")
    return Path(value).expanduser()


def _load_benchmark(
    name: str, data_dir: PathLike | None, items: int | str | None
) -> tuple[list[Item], ItemSet]:
    """Load a benchmark of the paper. Unless `items` is given, the draw must be the paper's."""
    benchmark = PAPER_BENCHMARKS[name]
    folder = data_dir or os.environ.get("USPACE_DATA_DIR")
    if folder:
        path = downloads.find_local(name, benchmark.source, _as_path("data_dir", folder))
        origin = f"local copy {path.name}"
    else:
        path = downloads.fetch(name, benchmark.source)
        origin = str(benchmark.source)  # `source` is the benchmark's published file.
    eligible = _read_eligible_rows(name, path)
    size = PAPER_SIZE if items is None else items
    drawn = _draw_rows(eligible, size, seed_key=benchmark.key)
    if items is not None:  # The user chose the size, so the draw is not compared with the paper's.
        return _make_items(drawn, origin, is_paper=False)

    drawn_sha256 = ids_sha256(row.id for row in drawn)
    if drawn_sha256 != benchmark.ids_sha256:
        raise UspaceError(
            f"The {len(drawn)} items drawn from {path} are not the paper's.\n"
            f"  expected SHA-256: {benchmark.ids_sha256}\n  found SHA-256:    {drawn_sha256}\n"
            f"Use a complete copy of {benchmark.source}, in its original order. Or draw a new "
            "sample, which will be marked as not the paper's: --metadata '{\"items\": 100}'."
        )
    return _make_items(drawn, origin, is_paper=_passes_file_hash_check(path, benchmark.source))


def _read_eligible_rows(name: str, path: Path) -> list[EligibleRow]:
    """Return the rows of a benchmark's file that may be drawn."""
    rows = downloads.read_rows(path)
    benchmark = PAPER_BENCHMARKS[name]
    try:
        # `benchmark.pool` is the benchmark's own function that picks and converts its rows.
        eligible = list(benchmark.pool(rows))
        for item_id, count in Counter(row.id for row in eligible).items():
            if count > 1:
                raise ValueError(f"{count} rows have the id {item_id}")
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        # A `KeyError` prints as the missing column's name, as in "a row has no 'answer'".
        cause = f"a row has no {error}" if isinstance(error, KeyError) else error
        raise UspaceError(
            f"{path} is not laid out like {benchmark.source}: {cause}. Use a copy of that file, "
            "or run your own questions as uspace_custom."
        ) from error
    return eligible


def _passes_file_hash_check(path: Path, source: downloads.PinnedFile) -> bool:
    """Return False, with a warning, if the file's hash differs from `source.sha256`.

    Only Omni-MATH needs this check. Its item ids are just row numbers, so a file with other
    questions could still give the paper's ids. For the other benchmarks, `source.sha256` is None
    and the check passes.
    """
    if source.sha256 is None:
        return True
    sha256 = downloads.file_sha256(path)
    if sha256 == source.sha256:
        return True
    logger.warning(
        "%s has the SHA-256 %s, but the paper's file has %s. Its items are marked as not the "
        "paper's.",
        path,
        sha256,
        source.sha256,
    )
    return False


def _draw_rows(rows: list[EligibleRow], size: int | str, seed_key: str) -> list[EligibleRow]:
    """Draw `size` rows (a number, or "all"), and return them in their original order.

    Each stratum, such as a subject, is drawn in proportion to its size. `seed_key` is part of the
    random seed. A benchmark of the paper must pass the paper's name for it, such as "mmlupro" for
    `mmlu_pro`, to get the paper's items.
    """
    count = len(rows) if size == "all" else int(size)
    stratum_by_id = {row.id: row.stratum for row in rows}
    drawn_ids = set(draw(stratum_by_id, count, seed_key))
    return [row for row in rows if row.id in drawn_ids]


def _make_items(
    drawn: list[EligibleRow], origin: str, *, is_paper: bool
) -> tuple[list[Item], ItemSet]:
    """Return the drawn items in shuffled order with their `ItemSet`, and warn of unusable rows."""
    # `row.item` is None if the row lacks a question or a gold.
    item_by_id = {row.id: row.item for row in drawn if row.item}
    if not item_by_id:
        raise UspaceError(f"No row drawn from {origin} has both a question and its gold answer.")
    left_out_ids = [row.id for row in drawn if not row.item]
    if left_out_ids:
        listed_ids = ", ".join(left_out_ids[:_MOST_IDS_IN_WARNING])
        if len(left_out_ids) > _MOST_IDS_IN_WARNING:
            listed_ids += ", ..."
        logger.warning(
            "%d of the %d rows drawn from %s have no question or no gold answer and are left "
            "out (ids %s).",
            len(left_out_ids),
            len(drawn),
            origin,
            listed_ids,
        )
    items = [item_by_id[item_id] for item_id in shuffled(item_by_id)]
    return items, ItemSet(
        source=origin,
        size=len(items),
        left_out=len(left_out_ids),
        # As in the paper, this hash covers all drawn rows, including those that were left out.
        ids_sha256=ids_sha256(row.id for row in drawn),
        content_sha256=_content_sha256(items),
        is_paper=is_paper,
    )
