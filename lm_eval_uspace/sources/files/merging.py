"""Merge the groups of answers that were read from several files, so that each fills one cell.

A *group* is a `SavedAnswers`: one file's answers of one model to one task under one seed. If a
request asked for several answers, each group holds one of them, and its `sample` says which one.
Each sample is stored under a seed of its own (`SavedAnswers.cell_seed`), and so fills its own cell.
A `SpooledAnswer` is a small handle to an answer that is kept in a temporary file.

A group has two lists. `answers` holds the requests that got a completion, even a void one, as when
a content filter blocked the answer. `failed` holds the *failed requests*, which got no completion,
as after a timeout.

Some files come from a provider's *batch API*, which answers an uploaded file of requests.
"""

from collections.abc import Sequence
from dataclasses import astuple, replace

from lm_eval_uspace.sources.files.saved import SavedAnswers, SpooledAnswer
from lm_eval_uspace.store.settings import COMPLETION_IMPORT, TEXT_IMPORT
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import digest
from lm_eval_uspace.utils.grouping import group_by

_ID_SUFFIX_DIGITS = 8
"""How many digits of an answer's hash are added to its id, if a server used that id twice."""
_FORMATS_WITH_FAILED_REQUESTS = (COMPLETION_IMPORT, TEXT_IMPORT)
"""The only file formats that can hold failed requests: servers' completions and users' tables."""


def merge_groups(groups: Sequence[SavedAnswers]) -> list[SavedAnswers]:
    """Join the groups that belong to the same cell, and keep one answer for each item.

    Raises:
        UspaceError: If an item has two different answers in one cell.
    """
    # Failed requests and void completions often name no model. They are added to every cell that
    # they may belong to.
    groups_without_model = [group for group in groups if not group.model]
    groups_with_model = [group for group in groups if group.model]

    merged = []
    for all_samples in group_by(groups_with_model, _key_without_sample).values():
        if not any(group.answers for group in all_samples):  # Every request failed.
            continue
        representative = all_samples[0]
        adopted_groups = [
            group for group in groups_without_model if _may_belong_to(group, representative)
        ]
        # `batch_ids` has every item that the files mention, answered or failed. A batch API can
        # lose requests, so the import later checks for items of the task that are not in this set.
        batch_ids: set[str] = set()
        for group in all_samples + adopted_groups:
            batch_ids.update(spooled.item_id for spooled in group.answers + group.failed)
        trusts_zeros = _has_real_logprobs(all_samples)
        for same_sample in group_by(all_samples, lambda group: group.sample).values():
            is_batch = any(group.is_batch for group in same_sample)
            # `same_sample` comes first, because the first group supplies the model and settings.
            joined = _joined(same_sample + adopted_groups)
            merged.append(
                replace(joined, is_batch=is_batch, batch_ids=batch_ids, trusts_zeros=trusts_zeros)
            )
    return merged


def _has_real_logprobs(groups: Sequence[SavedAnswers]) -> bool:
    """Return whether log-probabilities of 0 can be trusted. Some servers send 0 as a placeholder.

    An answer's `vouches_for_zeros` is True if the answer shows that the server sends real values,
    False if it shows that the server sends placeholders, and None if it shows neither.
    """
    evidence = {spooled.vouches_for_zeros for group in groups for spooled in group.answers}
    return True in evidence and False not in evidence


def _key_without_sample(group: SavedAnswers) -> str:
    """Return a hash of a group's file format, model, task, seed and settings."""
    file_format = group.kind
    names = [file_format, group.model, group.task.name, group.seed]
    request = group.request.to_json() if group.request else None
    settings = [group.gen_kwargs, group.model_args, request, group.system_message_use]
    return digest([names, astuple(group.task.item_set), settings])


def _may_belong_to(without_model: SavedAnswers, group: SavedAnswers) -> bool:
    """Return whether the requests in `without_model` may have been sent in the run of `group`."""
    file_format = group.kind
    if file_format not in _FORMATS_WITH_FAILED_REQUESTS:
        return False
    # The tasks need no comparing: one import reads all files of these formats as the same task.
    if without_model.seed != group.seed:
        return False
    # `request` holds the request settings. It is None if the files contain only the responses, and
    # then nothing shows that the two groups differ.
    if without_model.request is None or group.request is None:
        return True
    return without_model.request == group.request


def _joined(parts: Sequence[SavedAnswers]) -> SavedAnswers:
    """Return a copy of the first group that holds the answers of all groups.

    A failed request is dropped if any group has an answer to its item.
    """
    answers: list[SpooledAnswer] = []
    failed: list[SpooledAnswer] = []
    for group in parts:
        answers += group.answers
        failed += group.failed
    answer_by_id = _one_for_each_item(answers)
    failed_by_id = {spooled.item_id: spooled for spooled in failed}
    return replace(
        parts[0],
        file=None,  # The merged group no longer comes from a single file.
        answers=list(answer_by_id.values()),
        failed=[failed_by_id[item_id] for item_id in failed_by_id if item_id not in answer_by_id],
    )


def _one_for_each_item(answers: list[SpooledAnswer]) -> dict[str, SpooledAnswer]:
    """Map each item id to one answer.

    An id is either *chosen*, by the user or the task, or made up by the server. Two different
    answers that share a server's id are both kept, under distinct ids. Two that share a chosen id
    are an error, unless one of them is void and can be dropped.
    """
    kept: dict[str, SpooledAnswer] = {}
    # The void answers come last, so that any other answer to the same item is already in `kept`.
    for answer in sorted(answers, key=lambda answer: answer.is_void):
        earlier = kept.get(answer.item_id)
        is_id_from_server = not answer.has_chosen_id
        if is_id_from_server and earlier and earlier.content_hash != answer.content_hash:
            # The server gave the same id to two different requests, so rename the later one. For
            # example, the server Ollama has only about a thousand different ids.
            suffix = answer.content_hash[:_ID_SUFFIX_DIGITS]
            answer = replace(answer, item_id=f"{answer.item_id}-{suffix}")
            earlier = kept.get(answer.item_id)

        if earlier is None:
            kept[answer.item_id] = answer
        elif earlier.content_hash == answer.content_hash:
            # A log can have the same answer twice. If only one copy has a rating (`label`), keep
            # that rating. If one copy is rated right and the other wrong, we count it as wrong.
            is_rated = answer.label is not None
            was_rated_wrong = earlier.label is False
            if is_rated and not was_rated_wrong:
                kept[answer.item_id] = replace(earlier, label=answer.label)
        elif not answer.is_void:
            # `stored.read()` loads the whole answer, and `where` is its place in the user's file.
            raise UspaceError(
                f"{answer.stored.read().where}: item {answer.item_id} has another answer at "
                f"{earlier.stored.read().where}. Import them separately, each with its own "
                "--seed, or number them in a table's column `seed`. Nothing was imported."
            )
    return kept
