"""Give each cell that was read from a run folder its model name and task name for the report.

A model that was run under several settings gets a tag for each, as in `model [block=25]`. No tag is
needed if the differences come from the tasks, as when two built-in tasks set different budgets. If
a task's items were edited between runs, each version of the task gets a tag too.
"""

from collections.abc import Sequence
from itertools import chain
from os.path import commonpath
from pathlib import Path
from typing import NamedTuple

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.read.raw_cell import RawCell
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.naming import distinguishing_tags
from lm_eval_uspace.utils.formatting import add_tag
from lm_eval_uspace.utils.grouping import group_by

Version = list[RawCell]
"""The cells of one task that have the same hash of their questions. See `_content_hashes`."""
_TAG_LENGTH = 8  # A version's tag is this many hex digits of the hash of its questions.
_NO_FILE = Path()  # What `Cell.file` returns if no question file is known.


class _Variant(NamedTuple):
    """One variant of a model: a run's settings and a wording. Its cells share a model name."""

    fingerprint: str
    wording: str


def with_report_names(cells: list[RawCell]) -> list[RawCell]:
    """Return the cells of run folders, in the same order, under their names in a report."""
    models = _model_names(cells)
    tasks: dict[RawCell, str] = {}
    for task, task_cells in group_by(cells, lambda cell: cell.info.task).items():
        tasks |= _task_names(task, task_cells)
    return [cell.renamed(model=models[_variant(cell)], task=tasks[cell]) for cell in cells]


def _stored(cell: RawCell) -> Cell:
    """Return the cell in the run folder that `cell` was read from.

    If `cell` was merged from several stored cells, such as shards, the first one is returned.
    """
    assert cell.run_facts  # Only a cell that was not read from a run folder has none.
    return cell.run_facts.cell


def _variant(cell: RawCell) -> _Variant:
    return _Variant(_stored(cell).run.settings.fingerprint, _stored(cell).items.wording)


def _model_names(cells: list[RawCell]) -> dict[_Variant, str]:
    """Return the model name to show for each variant, with a tag where one is needed."""
    cells_by_variant = group_by(cells, _variant)
    runs = {variant: _stored(group[0]).run for variant, group in cells_by_variant.items()}
    names: dict[_Variant, str] = {}
    variants_by_model = group_by(sorted(cells_by_variant), lambda variant: runs[variant].model)
    for model, variants in variants_by_model.items():
        if _differ_only_by_task([cells_by_variant[variant] for variant in variants]):
            names |= dict.fromkeys(variants, model)
            continue
        # Each tag names what sets one variant apart from the others, such as `block=25`.
        tags = distinguishing_tags([(runs[variant], variant.wording) for variant in variants])
        for variant, tag in zip(variants, tags, strict=True):
            names[variant] = add_tag(model, tag) if tag else model
    return names


def _differ_only_by_task(groups: Sequence[list[RawCell]]) -> bool:
    """Return whether a model's variants differ only because their tasks do, and so need no tags.

    Each built-in task sets its own prompt format, budget and stop strings, so one command with
    several tasks can fill several run folders. Such folders have the same weights, source, basis
    and read-out block, and no task in common.

    Args:
        groups: The cells of each variant.
    """
    stored = [[_stored(cell) for cell in group] for group in groups]
    seen_tasks: set[str] = set()
    for cells in stored:
        tasks = {cell.task for cell in cells}
        if tasks & seen_tasks:
            return False
        seen_tasks |= tasks
    # Unlike built-in tasks, `uspace_` tasks all share one run's settings. So if two variants both
    # have such a task, the difference is the user's choice of options or wording.
    n_variants_with_our_task = sum(
        any(not cell.items.is_builtin for cell in cells) for cells in stored
    )
    if n_variants_with_our_task > 1:
        return False
    run_settings = [cells[0].run.settings for cells in stored]  # Equal within each group.
    # `engine` describes the source. A run that ranks options by log-likelihood and generates no
    # text (`is_option_ranking_run`) has no `engine`, basis or block to compare.
    compared = [
        (settings.engine, settings.basis, settings.block)
        for settings in run_settings
        if not settings.is_option_ranking_run
    ]
    same_weights = all(settings.weights == run_settings[0].weights for settings in run_settings)
    return same_weights and all(values == compared[0] for values in compared)


def _task_names(task: str, cells: list[RawCell]) -> dict[RawCell, str]:
    """Return the task name to show for each cell that was run under the name `task`.

    These cells may come from different question files, which gives the names `task (a.csv)` and
    `task (b.csv)`. A file may also have been edited between runs. The versions of one file form a
    *family*, and each version gets its hash as a tag, as in `task [1a2b3c4d]`.
    """
    hashes = _content_hashes(cells)
    versions = list(group_by(cells, lambda cell: hashes[cell]).values())
    families = _group_into_families(versions)
    # A file may have been renamed, so a family is named after the file that its latest cell read.
    latest_cells = [max(chain.from_iterable(family), key=_timestamp) for family in families]
    files = _short_paths([_stored(cell).file() for cell in latest_cells])
    names: dict[RawCell, str] = {}
    for family, file, latest in zip(families, files, latest_cells, strict=True):
        # If a file's folder is unknown, `files` holds bare names, and two of them can be equal. A
        # hash then tells them apart, as in `1a2b3c4d/quiz.csv`.
        if files.count(file) > 1:
            file = f"{hashes[latest][:_TAG_LENGTH]}/{file}"
        name = f"{task} ({file})" if len(families) > 1 else task
        for cell in chain.from_iterable(family):
            names[cell] = add_tag(name, hashes[cell][:_TAG_LENGTH]) if len(family) > 1 else name
    return names


def _group_into_families(versions: list[Version]) -> list[list[Version]]:
    """Group the versions into *families*. A family holds all versions of one question file."""
    families: list[list[Version]] = []
    for version in versions:
        related = [
            family for family in families if any(_is_related(version, other) for other in family)
        ]
        # Replace the related families with one family that holds their versions and this version.
        families = [family for family in families if family not in related]
        families.append([*chain.from_iterable(related), version])
    return families


def _timestamp(cell: RawCell) -> float:
    """Return the time at which the run last added to the cell."""
    assert cell.info.date  # A cell from a run folder always has a date.
    return cell.info.date.timestamp()


def _content_hashes(cells: list[RawCell]) -> dict[RawCell, str]:
    """Return a hash of each cell's questions.

    The hash normally ignores few-shot examples, because `--seed` selects those examples, and runs
    that differ only in their seed must remain one task.

    But the examples also depend on `--samples` and on the number of processes. So two cells can
    have the same questions, variant and seed, and differ only in their examples. To keep those two
    apart, every cell with these questions then gets a hash that includes its examples.
    """
    hashes = {}
    # `questions_sha256` leaves out the few-shot examples, and `content_sha256` includes them.
    by_questions = group_by(cells, lambda cell: _stored(cell).items.questions_sha256)
    for questions_hash, group in by_questions.items():
        by_variant_and_seed = group_by(group, lambda cell: (_variant(cell), cell.info.seed))
        names_would_clash = any(len(alike) > 1 for alike in by_variant_and_seed.values())
        for cell in group:
            if names_would_clash:
                hashes[cell] = _stored(cell).items.content_sha256
            else:
                hashes[cell] = questions_hash
    return hashes


def _is_related(first: Version, second: Version) -> bool:
    """Return whether two versions come from one file, by its path or by their questions."""
    first_files = {_stored(cell).file() for cell in first}
    second_files = {_stored(cell).file() for cell in second}
    # If either version has no file, as with gsm8k, their common task name is enough to relate them.
    if _NO_FILE in first_files or _NO_FILE in second_files:
        return True
    # Only an absolute path identifies a file. Older releases stored a bare name such as `quiz.csv`.
    share_an_absolute_path = any(file.is_absolute() for file in first_files & second_files)
    if share_an_absolute_path:
        return True
    first_questions, second_questions = _question_keys(first), _question_keys(second)
    # They must share over half of the larger version's questions. Half of the smaller version is
    # not enough: a small file with questions from two unrelated files would then link those two.
    larger = max(len(first_questions), len(second_questions))
    return 2 * len(first_questions & second_questions) > larger


def _question_keys(version: Version) -> set[str]:
    """Return the keys of the version's questions. Equal questions have equal keys."""
    keys = {key for cell in version for key in cell.rows[columns.QUESTION]}
    return keys - {""}  # The row of a request that broke off has an empty key.


def _short_paths(files: list[Path]) -> list[str]:
    """Return the paths without the folders that all have in common.

    If any path is relative, or if the paths are on different drives (their `anchor`), there is no
    common folder. Only the file names are then returned.
    """
    if not all(file.is_absolute() and file.anchor == files[0].anchor for file in files):
        return [file.name for file in files]
    common = commonpath([file.parent for file in files])
    return [file.relative_to(common).as_posix() for file in files]
