"""Find the run that saved answers continue, where its settings differ only in the requests.

A run of imported answers is named by the settings of their requests. But release 0.3 left those
out, and the same answers can be imported once with their requests and once without. In these cases
the answers must find their earlier run, or they would be stored and counted twice.
"""

from collections.abc import Sequence
from pathlib import Path

from lm_eval_uspace.sources.files.batches import shared_values
from lm_eval_uspace.sources.files.saved import IMPORTED, SavedAnswers, answer_key
from lm_eval_uspace.sources.files.system_messages import SYSTEM_KEY
from lm_eval_uspace.store.request_settings import MAX_REQUEST_VALUES, RequestSettings
from lm_eval_uspace.store.run import Run, runs_in
from lm_eval_uspace.store.settings import RunSettings


def stored_system_settings(root: Path) -> list[str]:
    """Return the `system` setting of each imported run under `root` that has one."""
    requests = [run.settings.request for run in runs_in(root)]
    return [request.system for request in requests if request and request.system]


def continued_run(root: Path, settings: RunSettings, groups: Sequence[SavedAnswers]) -> Run | None:
    """Return the run under `root` that these answers continue despite other request settings.

    Args:
        root: The folder that holds the run folders.
        settings: The settings that a new run of the answers would have.
        groups: All of a command's answers that have these settings.
    """
    for run in runs_in(root):
        stored_request = run.settings.request
        if run.differences(settings.with_changes(request=stored_request)):
            continue
        if settings.request is None and stored_request is not None:
            continues = _has_some_of(run, groups)
        elif settings.request is not None and stored_request is None:
            continues = _was_asked_alike(run, settings.request, groups)
        else:
            continues = False
        if continues:
            return run
    return None


def mixed_settings(run: Run) -> list[str]:
    """Return the keys of the settings in which a run's requests differ, as 0.3 allowed them to."""
    noted = shared_values(run.manifest.get("requests", {}))
    return [key for key, values in noted.items() if 1 < len(values) <= MAX_REQUEST_VALUES]


def _was_asked_alike(run: Run, request: RequestSettings, groups: Sequence[SavedAnswers]) -> bool:
    """Return whether a run without request settings holds answers to requests like this one.

    Its manifest lists the values that its requests had, if it was imported with any.
    """
    noted = shared_values(run.manifest.get("requests", {}))
    values = request.known_values()
    if noted == {key: [value] for key, value in values.items()}:
        return True
    if groups[0].system_use.is_per_question:
        del values[SYSTEM_KEY]
    for key, value in values.items():
        noted_values = noted.get(key, [])
        varies_freely = len(noted_values) > MAX_REQUEST_VALUES
        if noted and value not in noted_values and not varies_freely:
            return False
    return _has_some_of(run, groups)


def _has_some_of(run: Run, groups: Sequence[SavedAnswers]) -> bool:
    """Return whether the answers fit the run, and some were imported or are awaited there.

    They fit if the run has no other answer to any of their items.
    """
    n_known = 0
    n_answers = 0
    n_awaited = 0
    for group in groups:
        cell = run.cell(group.task.name, group.cell_seed, group.task.item_set, grading="")
        failed_ids = cell.failed()
        for spooled in group.answers:
            n_answers += 1
            record = cell.artifact(IMPORTED, spooled.item_id, answer_key(group.read(spooled)))
            if record.read():
                n_known += 1
                continue
            trace = cell.find(spooled.item_id)
            if trace and not trace.is_void and not spooled.is_void:
                return False
            if trace or spooled.item_id in failed_ids:
                n_awaited += 1
    return n_known > 0 or 0 < n_awaited == n_answers
