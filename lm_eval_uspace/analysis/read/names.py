"""What a report calls each model and task, so that different ones never share a name."""

from dataclasses import replace
from itertools import chain
from os.path import commonpath
from pathlib import Path

from lm_eval_uspace.analysis.scored import RunFacts, ScoredCell
from lm_eval_uspace.store.naming import distinguishing_tags
from lm_eval_uspace.utils.formatting import add_tag
from lm_eval_uspace.utils.grouping import group_by

Version = list[ScoredCell]
"""The cells of one task that served the very same items."""


def with_names(cells: list[ScoredCell]) -> list[ScoredCell]:
    """The cells of run folders, with a tag on each name that stands for several things."""
    # Runs with the same settings and wording are the same model, whatever it was called.
    runs = {_setting(cell): _facts(cell).run for cell in reversed(cells)}
    models: dict[tuple[str, str], str] = {}
    for model, keys in group_by(sorted(runs), lambda key: runs[key].model).items():
        tags = distinguishing_tags([(runs[key], key[1]) for key in keys]) if keys[1:] else [""]
        models |= {
            k: add_tag(model, tag) if tag else model for k, tag in zip(keys, tags, strict=True)
        }
    tasks: dict[ScoredCell, str] = {}
    for task, own in group_by(cells, lambda cell: cell.task).items():
        tasks |= _task_names(task, own)
    return [replace(cell, model=models[_setting(cell)], task=tasks[cell]) for cell in cells]


def _setting(cell: ScoredCell) -> tuple[str, str]:
    return _facts(cell).run.settings.fingerprint, _facts(cell).cell.items.wording


def _facts(cell: ScoredCell) -> RunFacts:
    assert cell.facts
    return cell.facts


def _contents(cells: list[ScoredCell]) -> dict[ScoredCell, str]:
    """A hash of each cell's questions.

    `--seed` also draws a few-shot task's examples, and such runs are seeds of one task. Only two
    draws under one seed are two tasks.
    """
    contents = {}
    for shared, own in group_by(cells, lambda c: _facts(c).cell.items.questions_sha256).items():
        is_once_each = len({(_setting(cell), cell.seed) for cell in own}) == len(own)
        for cell in own:
            contents[cell] = shared if is_once_each else _facts(cell).cell.items.content_sha256
    return contents


def _task_names(task: str, cells: list[ScoredCell]) -> dict[ScoredCell, str]:
    """Each file of other questions is a task of its own, and its versions get a tag."""
    contents = _contents(cells)
    sets: list[list[Version]] = []
    for version in group_by(cells, contents.__getitem__).values():
        related = [own for own in sets if any(_is_related(version, other) for other in own)]
        sets = [own for own in sets if own not in related]
        sets.append([*chain(*related), version])
    latest = [max(chain(*versions), key=lambda cell: _facts(cell).date) for versions in sets]
    files = _short_paths([_facts(cell).cell.file() for cell in latest])
    names: dict[ScoredCell, str] = {}
    for versions, file, last in zip(sets, files, latest, strict=True):
        if files.count(file) > 1:  # Their folders are not known.
            file = f"{contents[last][:8]}/{file}"
        name = f"{task} ({file})" if sets[1:] else task
        for cell in chain(*versions):
            names[cell] = add_tag(name, contents[cell][:8]) if versions[1:] else name
    return names


def _is_related(first: Version, second: Version) -> bool:
    """Whether they come from one file, by its path or as they share most questions."""
    files = [{_facts(cell).cell.file() for cell in version} for version in (first, second)]
    if Path() in files[0] | files[1] or any(file.is_absolute() for file in files[0] & files[1]):
        return True
    asked = [{q for cell in version for q in cell.questions or ()} for version in (first, second)]
    # Most of the larger one's, or a few questions of each would join two files.
    return 2 * len(asked[0] & asked[1]) > max(map(len, asked))


def _short_paths(files: list[Path]) -> list[str]:
    """Without the folders that all have in common."""
    if not all(file.is_absolute() and file.anchor == files[0].anchor for file in files):
        return [file.name for file in files]
    common = commonpath([file.parent for file in files])
    return [file.relative_to(common).as_posix() for file in files]
