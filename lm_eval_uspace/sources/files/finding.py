"""Find and read the files that were given to `uspace import`, and merge their answers.

Every file is read and checked before anything is imported. Three kinds are recognised: lm-eval's
logged samples, the U-Space authors' trace files, and saved chat completions. The last can be the
output of a provider's batch API, and then the batch's input file may supply their requests.
"""

import re
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.logs import log_files, refuse_other_logs
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.data.user_files import Records, read_records
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.sources.files.from_completions import (
    NO_TASK,
    batch_requests,
    is_batch_input,
    read_completions,
)
from lm_eval_uspace.sources.files.from_samples import read_samples
from lm_eval_uspace.sources.files.from_traces import read_traces
from lm_eval_uspace.sources.files.saved import FORMATS, SavedAnswers
from lm_eval_uspace.sources.files.source import answer_key
from lm_eval_uspace.store.settings import COMPLETIONS
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest

# Matches names such as `out.jsonl` and `a.json.gz`, but not hidden files or `*.meta.json`.
_JSON_FILE = re.compile(r"[^.].*(?<!\.meta)\.jsonl?(\.gz)?", re.IGNORECASE)


def find_answers(
    paths: Sequence[Path], only: str | None, metadata: Json, seed: int
) -> list[SavedAnswers]:
    """Read all saved answers in these files and folders.

    Args:
        paths: The files and folders that the user named.
        only: The task that `--tasks` names, if any.
        metadata: The value of `--metadata`, which selects a task's items and grading rule.
        seed: The seed for files that do not state their own.

    Returns:
        One group for each model, task and seed, with at most one answer for each item.
    """
    groups: list[SavedAnswers] = []
    json_files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise UspaceError(f"There is no {path}. Name a file of generations, or their folder.")
        logs = log_files(path)
        if logs:
            for group in read_samples(logs, seed):
                if only is None or group.task.name == only:
                    groups.append(group)
        else:
            json_files += _json_files(path)
    groups += _read_json_files(json_files, only, metadata, seed)

    merged = _merge_groups(groups)
    if not merged:
        raise UspaceError(
            f"There is no answer to import in {', '.join(map(str, paths))}. {FORMATS}"
        )

    # A request that failed, or that a content filter blocked, does not say which model it was for.
    # So it is given to every group of chat completions.
    failed_items: list[Item] = []
    blocked_answers: list[ItemCompletion] = []
    for group in groups:
        failed_items += group.failed
        if not group.model:
            blocked_answers += group.answers
    for group in merged:
        group.task = replace(group.task, grading=metadata.get("grading"))
        if group.kind == COMPLETIONS:
            group.answers = _deduplicate(group.answers + blocked_answers)
            group.failed = _still_unanswered(failed_items, group.answers)
        else:
            group.answers = _deduplicate(group.answers)
    return merged


def _read_json_files(
    files: list[Path], only: str | None, metadata: Json, seed: int
) -> list[SavedAnswers]:
    """Read trace files, chat completions and batch inputs. The arguments are `find_answers`'s."""
    load_task = cache(partial(TaskItems.load, metadata=metadata))
    batch_inputs = [file for file in files if _is_batch_input_file(file)]
    requests = batch_requests(chain.from_iterable(read_records(file) for file in batch_inputs))

    groups = []
    for file in files:
        if file in batch_inputs:
            continue
        lines = read_records(file)
        first_line = next(lines, None)
        if first_line is None:
            continue
        _, first_record = first_line
        refuse_other_logs(file, first_record, FORMATS)
        all_lines = chain([first_line], lines)
        if "gen_ids" in first_record:
            groups.append(read_traces(file, all_lines, only, load_task))
        else:
            task = load_task(only) if only else NO_TASK
            groups += read_completions(file, all_lines, task, seed, requests)

    if requests:
        task = load_task(only) if only else NO_TASK
        failures = _failure_lines(requests, groups, task)
        groups += read_completions(batch_inputs[0], failures, task, seed, requests)
    return groups


def _is_batch_input_file(file: Path) -> bool:
    """Return whether the file's first record is a request of a batch."""
    first_line = next(read_records(file), None)
    if first_line is None:
        return False
    _, record = first_line
    return is_batch_input(record)


def _merge_groups(groups: list[SavedAnswers]) -> list[SavedAnswers]:
    """Join the groups that agree in all but their answers. Drop any without answers or a model."""
    merged: dict[str, SavedAnswers] = {}
    for group in groups:
        if not group.answers or not group.model:
            continue
        names = [group.kind, group.model, group.task.name, group.seed]
        key = digest([*names, astuple(group.task.item_set), group.gen_kwargs, group.model_args])
        if key not in merged:
            merged[key] = replace(group, answers=[], failed=[])
        merged[key].answers += group.answers
    return list(merged.values())


def _still_unanswered(failed_items: list[Item], answers: list[ItemCompletion]) -> list[Item]:
    """Return each failed item once, unless a repeated request has answered it."""
    answered_ids = {answer.item.id for answer in answers}
    items_by_id = {item.id: item for item in failed_items if item.id not in answered_ids}
    return list(items_by_id.values())


def _failure_lines(
    requests: dict[str, Json], groups: list[SavedAnswers], task: TaskItems
) -> Records:
    """Yield a made-up line of a failed request, for each request of a batch that has no answer.

    Each line is a pair of its location, for messages, and a record as a batch's output has them.
    """
    answered_ids: set[str] = set()
    for group in groups:
        answered_ids.update(answer.item.id for answer in group.answers)
    for request_id in sorted(requests.keys() - answered_ids):
        if task is NO_TASK or request_id in task.by_id:
            where = f"request {request_id} of the batch's input"
            yield where, {"custom_id": request_id, "error": "no output"}


def _json_files(path: Path) -> list[Path]:
    """Return the JSON files anywhere in a folder, or just the path itself if it is a file."""
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.rglob("*") if _JSON_FILE.fullmatch(file.name))


def _deduplicate(answers: list[ItemCompletion]) -> list[ItemCompletion]:
    """Keep one answer for each item. A real answer wins over a refusal or an incomplete one.

    Raises:
        UspaceError: If an item has two different real answers.
    """
    kept: dict[str, ItemCompletion] = {}
    # The sort is stable, and puts the real answers first.
    for answer in sorted(answers, key=lambda answer: answer.completion.is_void):
        earlier = kept.get(answer.item.id)
        if earlier is None:
            kept[answer.item.id] = answer
        elif not answer.completion.is_void and answer_key(earlier) != answer_key(answer):
            raise UspaceError(
                f"{answer.where}: item {answer.item.id} has another answer at {earlier.where}. "
                "Import them apart, each with its own --seed. Nothing was imported."
            )
    return list(kept.values())
