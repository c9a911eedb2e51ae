"""What a report calls each model and task, so that different ones never share a name."""

from collections import Counter
from dataclasses import replace
from os.path import commonpath
from pathlib import Path

from lm_eval_uspace.analysis.scored import RunFacts, ScoredCell
from lm_eval_uspace.groups import grouped
from lm_eval_uspace.words import tagged

Version = list[RunFacts]
"""The cells of one task that served the very same items."""


def with_names(cells: list[ScoredCell]) -> list[ScoredCell]:
    """The cells of run folders, with a tag on each name that stands for several things."""
    recorded = [cell.facts for cell in cells if cell.facts]
    # Runs with the same settings are the same model, whatever it was called.
    runs = {one.run.settings.fingerprint: one.run for one in reversed(recorded)}
    uses = Counter(run.model for run in runs.values())
    models = {
        key: tagged(run.model, run.fingerprint) if uses[run.model] > 1 else run.model
        for key, run in runs.items()
    }
    tasks: dict[RunFacts, str] = {}
    for task, own in grouped(recorded, lambda one: one.cell.task).items():
        tasks |= _task_names(task, own)
    return [
        replace(cell, model=models[one.run.settings.fingerprint], task=tasks[one])
        for cell, one in zip(cells, recorded, strict=True)
    ]


def _task_names(task: str, recorded: list[RunFacts]) -> dict[RunFacts, str]:
    """Each file of other questions is a task of its own, and its versions get a tag."""
    sets: list[list[Version]] = []
    for version in grouped(recorded, lambda one: one.cell.items.content_sha256).values():
        related = [own for own in sets if any(_is_related(version, other) for other in own)]
        sets = [own for own in sets if own not in related]
        sets.append([*(other for own in related for other in own), version])
    latest = [max((one for v in own for one in v), key=lambda one: one.date) for own in sets]
    files = _short_paths([one.cell.file() for one in latest])
    names: dict[RunFacts, str] = {}
    for versions, file, last in zip(sets, files, latest, strict=True):
        if files.count(file) > 1:  # Their folders are not known.
            file = f"{last.cell.items.content_sha256[:8]}/{file}"
        name = f"{task} ({file})" if sets[1:] else task
        for version in versions:
            tag = version[0].cell.items.content_sha256[:8]
            names |= dict.fromkeys(version, tagged(name, tag) if versions[1:] else name)
    return names


def _is_related(first: Version, second: Version) -> bool:
    """Whether they come from one file, by its path or as they share most questions."""
    files = [{one.cell.file() for one in version} for version in (first, second)]
    if Path() in files[0] | files[1] or any(file.is_absolute() for file in files[0] & files[1]):
        return True
    asked = [{a.identity for one in version for a in one.answers} for version in (first, second)]
    return 2 * len(asked[0] & asked[1]) >= min(map(len, asked)) > 0


def _short_paths(files: list[Path]) -> list[str]:
    """Without the folders that all have in common."""
    if not all(file.is_absolute() and file.anchor == files[0].anchor for file in files):
        return [file.name for file in files]
    common = commonpath([file.parent for file in files])
    return [file.relative_to(common).as_posix() for file in files]
