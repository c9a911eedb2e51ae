"""Generations on disk, read and checked whole before any of them is imported."""

import re
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path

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

_JSON_FILE = re.compile(r"[^.].*(?<!\.meta)\.jsonl?(\.gz)?", re.IGNORECASE)


def find_answers(
    paths: Sequence[Path], only: str | None, metadata: Json, seed: int
) -> list[SavedAnswers]:
    """Each model, task and seed once, with each of its answers once. `only` is `--tasks`."""
    load_task = cache(partial(TaskItems.load, metadata=metadata))
    found: list[SavedAnswers] = []
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise UspaceError(f"There is no {path}. Name a file of generations, or their folder.")
        if logs := log_files(path):
            found += [one for one in read_samples(logs, seed) if only in (None, one.task.name)]
        else:
            files += _json_files(path)
    inputs = [file for file in files if is_batch_input(next(read_records(file), ("", {}))[1])]
    requests = batch_requests(line for file in inputs for line in read_records(file))
    for file in [file for file in files if file not in inputs]:
        lines = read_records(file)
        if not (first := next(lines, None)):
            continue
        refuse_other_logs(file, first[1], FORMATS)
        if "gen_ids" in first[1]:
            found.append(read_traces(file, chain([first], lines), only, load_task))
        else:
            task = load_task(only) if only else NO_TASK
            found += read_completions(file, chain([first], lines), task, seed, requests)
    if requests:
        task = load_task(only) if only else NO_TASK
        found += read_completions(
            inputs[0], _unanswered(requests, found, task), task, seed, requests
        )
    merged: dict[str, SavedAnswers] = {}
    failed = [item for one in found for item in one.failed]
    blocked = [answer for one in found if not one.model for answer in one.answers]
    for one in [one for one in found if one.answers and one.model]:
        names = [one.kind, one.model, one.task.name, one.seed]
        key = digest([*names, astuple(one.task.item_set), one.gen_kwargs, one.model_args])
        merged.setdefault(key, replace(one, answers=[])).answers += one.answers
    if not merged:
        raise UspaceError(
            f"There is no answer to import in {', '.join(map(str, paths))}. {FORMATS}"
        )
    for one in merged.values():
        one.task = replace(one.task, grading=metadata.get("grading"))
        # A request that failed or was blocked does not say which model it was for.
        is_chat = one.kind == COMPLETIONS
        one.answers = _once_each(one.answers + blocked * is_chat)
        answered = {answer.item.id for answer in one.answers}
        own = {item.id: item for item in failed if item.id not in answered}
        one.failed = list(own.values()) if is_chat else []
    return list(merged.values())


def _unanswered(requests: dict[str, Json], found: list[SavedAnswers], task: TaskItems) -> Records:
    """A line as of a failed request, for each of the batch's input that its output lacks."""
    named = {answer.item.id for one in found for answer in one.answers}
    for id_ in sorted(requests.keys() - named):
        if task is NO_TASK or id_ in task.by_id:
            yield f"request {id_} of the batch's input", {"custom_id": id_, "error": "no output"}


def _json_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.rglob("*") if _JSON_FILE.fullmatch(file.name))


def _once_each(answers: list[ItemCompletion]) -> list[ItemCompletion]:
    first: dict[str, ItemCompletion] = {}
    for answer in sorted(answers, key=lambda one: one.completion.is_void):
        other = first.setdefault(answer.item.id, answer)
        if (
            not answer.completion.is_void
            and other is not answer
            and answer_key(other) != answer_key(answer)
        ):
            raise UspaceError(
                f"{answer.where}: item {answer.item.id} has another answer at {other.where}. "
                "Import them apart, each with its own --seed. Nothing was imported."
            )
    return list(first.values())
