"""Find the existing run that newly imported answers belong to, although the fingerprints differ.

The fingerprint of an imported run includes the settings of its requests, such as the temperature.
But runs from release 0.3 lack those settings, and the same answers can be imported once with their
requests and once without. So either the run or the new answers may lack request settings. The
answers must still go into their earlier run, or they would be stored and counted twice.
"""

from collections.abc import Sequence
from pathlib import Path

from lm_eval_uspace.sources.files.batches import without_question_settings
from lm_eval_uspace.sources.files.saved import IMPORT_RECORD_KIND, SavedAnswers, answer_key
from lm_eval_uspace.sources.files.system_messages import SYSTEM_KEY
from lm_eval_uspace.store.request_settings import MAX_REQUEST_VALUES, RequestSettings
from lm_eval_uspace.store.run import Run, runs_in
from lm_eval_uspace.store.settings import RunSettings
from lm_eval_uspace.utils.files import Json


def stored_system_settings(root: Path) -> list[str]:
    """Return the stored system instruction of each imported run under `root` that has one."""
    requests = [run.settings.request for run in runs_in(root)]
    return [request.system for request in requests if request and request.system]


def continued_run(root: Path, settings: RunSettings, groups: Sequence[SavedAnswers]) -> Run | None:
    """Return the existing run to which the answers should be added, or None if there is none.

    This handles only the case in which either the run or the answers lack request settings.

    Args:
        root: The folder that holds the run folders.
        settings: The settings that a new run of the answers would have.
        groups: The answers to import. Each group holds the answers to one task under one seed.
    """
    for run in runs_in(root):
        stored_request = run.settings.request
        # Copy the run's request settings into ours, so that only the other settings are compared.
        if run.differences(settings.with_changes(request=stored_request)):
            continue
        if settings.request is None and stored_request is not None:
            continues = _answers_match_run(run, groups)
        elif settings.request is not None and stored_request is None:
            continues = _requests_match_run(run, settings.request, groups)
        else:  # Both have request settings or neither has, so the fingerprint finds the run.
            continues = False
        if continues:
            return run
    return None


def keys_with_mixed_values(run: Run) -> list[str]:
    """Return the keys of the settings that have a few different values among a run's requests.

    Release 0.3 put such requests into one run. A setting with more than `MAX_REQUEST_VALUES` values
    is assumed to vary from question to question, and is not returned.
    """
    manifest_values = _request_values_in_manifest(run)
    return [key for key, values in manifest_values.items() if 1 < len(values) <= MAX_REQUEST_VALUES]


def _request_values_in_manifest(run: Run) -> Json:
    """Return the distinct values that each setting had in the run's requests.

    An example is `{"generation.temperature": [0.0, 0.7]}`. The manifest has these lists even if
    `run.settings.request` is None. The result is empty if the run was imported without requests.
    """
    # The wording and the earlier chat turns are dropped, since they describe a question, not a run.
    return without_question_settings(run.manifest.get("requests", {}))


def _requests_match_run(run: Run, request: RequestSettings, groups: Sequence[SavedAnswers]) -> bool:
    """Return whether new answers with the settings `request` belong to a run that lacks them.

    Although `run.settings.request` is None, the manifest may list the values that the requests had.
    If it lists exactly the new settings, the answers belong to the run. Otherwise the new settings
    must not contradict the manifest, and the run's stored answers must confirm the match.
    """
    manifest_values = _request_values_in_manifest(run)
    values = request.known_values()  # For example, {"generation.temperature": 0.7}.
    has_identical_settings = manifest_values == {key: [value] for key, value in values.items()}
    if has_identical_settings:
        return True
    # All groups have the same settings, so it is enough to look at the first.
    if groups[0].system_message_use.is_per_question:
        # Each question has its own system message, for example one that includes its passage.
        # `values[SYSTEM_KEY]` then stands only for the text that these messages share, so it need
        # not equal any of the whole messages that the manifest lists.
        del values[SYSTEM_KEY]
    if manifest_values:  # It is empty if the run was imported without its requests.
        for key, value in values.items():
            # A setting that the run's requests never had gets [], and so is a contradiction.
            earlier_values = manifest_values.get(key, [])
            if len(earlier_values) > MAX_REQUEST_VALUES:
                continue  # This setting varies from question to question, so any value is accepted.
            if value not in earlier_values:
                return False
    return _answers_match_run(run, groups)


def _answers_match_run(run: Run, groups: Sequence[SavedAnswers]) -> bool:
    """Return whether the run's stored answers show that the new answers in `groups` belong to it.

    No new answer may conflict with a stored answer to the same item. In addition, either:

    - at least one new answer has been imported into the run before; or
    - every new answer is a *retry*: an earlier request for its item ended in an error, or the run
      has a trace of the item and either that trace or the new answer is void.
    """
    n_imported_before = 0
    n_answers = 0
    n_retried = 0
    for group in groups:
        # A cell's folder does not depend on the grading rule, so `grading` can be empty.
        cell = run.cell(group.task.name, group.cell_seed, group.task.item_set, grading="")
        ids_with_request_errors = cell.failed()
        for answer in group.answers:
            n_answers += 1
            full_answer = group.read(answer)  # `answer` is only a handle to data on disk.
            answer_hash = answer_key(full_answer)
            # Each import stores a record with the answer's hash. Reading the record succeeds only
            # if the hash matches, which means that this very answer was imported before.
            import_record = cell.artifact(IMPORT_RECORD_KIND, answer.item_id, answer_hash)
            if import_record.read():
                n_imported_before += 1
                continue
            trace = cell.find(answer.item_id)
            if trace:
                if not trace.is_void and not answer.is_void:
                    return False  # The run holds a different answer to this item.
                n_retried += 1
            elif answer.item_id in ids_with_request_errors:
                n_retried += 1
    are_all_retries = n_answers > 0 and n_retried == n_answers
    return n_imported_before > 0 or are_all_retries
