"""Find the existing run that saved answers belong to, where only one side has request settings.

A run of imported answers is identified by the settings of their requests, such as the temperature.
But runs from release 0.3 lack those settings, and the same answers can be imported once with their
requests and once without. The fingerprints then differ. The answers must still find their earlier
run, or they would be stored and counted twice.
"""

from collections.abc import Sequence
from pathlib import Path

from lm_eval_uspace.sources.files.batches import shared_values
from lm_eval_uspace.sources.files.saved import IMPORT_RECORD_KIND, SavedAnswers, answer_key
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
        # Skip a run that differs in anything besides the request settings.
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


def keys_with_mixed_values(run: Run) -> list[str]:
    """Return the keys of the settings that have a few different values among a run's requests.

    Release 0.3 put such requests into one run. A setting with more than `MAX_REQUEST_VALUES` values
    is taken for part of the questions, and is not returned.
    """
    manifest_values = shared_values(run.manifest.get("requests", {}))
    return [key for key, values in manifest_values.items() if 1 < len(values) <= MAX_REQUEST_VALUES]


def _was_asked_alike(run: Run, request: RequestSettings, groups: Sequence[SavedAnswers]) -> bool:
    """Return whether a run without request settings holds answers to requests like this one.

    Its manifest lists the values that its requests had, if it was imported with any.
    """
    manifest_values = shared_values(run.manifest.get("requests", {}))
    values = request.known_values()
    # The run's requests had exactly these settings, and no others.
    if manifest_values == {key: [value] for key, value in values.items()}:
        return True
    # The groups have the same settings, so the first stands for all.
    if groups[0].system_message_use.is_per_question:
        del values[SYSTEM_KEY]  # It holds each question's passage, so it cannot be compared.
    for key, value in values.items():
        earlier_values = manifest_values.get(key, [])
        varies_freely = len(earlier_values) > MAX_REQUEST_VALUES
        is_new_value = value not in earlier_values and not varies_freely
        if manifest_values and is_new_value:  # A run that lists no requests contradicts nothing.
            return False
    return _has_some_of(run, groups)


def _has_some_of(run: Run, groups: Sequence[SavedAnswers]) -> bool:
    """Return whether the run's own answers show that these answers belong to it.

    The run must have no different answer to any of their items. In addition, either one of them was
    imported there before, or all of them answer requests that failed or were refused there.
    """
    n_imported_before = 0
    n_answers = 0
    n_retried = 0
    for group in groups:
        # The grading rule does not decide which folder a cell is, so none is given.
        cell = run.cell(group.task.name, group.cell_seed, group.task.item_set, grading="")
        failed_ids = cell.failed()  # The items whose request has ever failed.
        for spooled in group.answers:
            n_answers += 1
            # This record can be read only if the very same answer was imported into the cell.
            record = cell.artifact(
                IMPORT_RECORD_KIND, spooled.item_id, answer_key(group.read(spooled))
            )
            if record.read():
                n_imported_before += 1
                continue
            trace = cell.find(spooled.item_id)
            if trace and not trace.is_void and not spooled.is_void:
                return False
            if trace or spooled.item_id in failed_ids:
                n_retried += 1
    are_all_retries = n_answers > 0 and n_retried == n_answers
    return n_imported_before > 0 or are_all_retries
