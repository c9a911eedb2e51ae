"""Generations on disk, read and checked whole before any of them is imported."""

import re
from collections.abc import Sequence
from dataclasses import astuple, replace
from itertools import chain
from pathlib import Path

from lm_eval_uspace.data.logs import log_files
from lm_eval_uspace.data.tasks import Tasks
from lm_eval_uspace.data.user_files import read_records
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import digest
from lm_eval_uspace.sources.chat.source import ExternalAnswer
from lm_eval_uspace.sources.files.from_completions import read_completions
from lm_eval_uspace.sources.files.from_samples import read_samples
from lm_eval_uspace.sources.files.from_traces import read_traces
from lm_eval_uspace.sources.files.saved import COMPLETIONS, SavedAnswers
from lm_eval_uspace.sources.files.source import answer_key

_JSON_FILE = re.compile(r"[^.].*(?<!\.meta)\.jsonl?(\.gz)?", re.IGNORECASE)


def find_answers(paths: Sequence[Path], tasks: Tasks, seed: int) -> list[SavedAnswers]:
    """Each model, task and seed once, with each of its answers once."""
    found: list[SavedAnswers] = []
    for path in paths:
        if not path.exists():
            raise UspaceError(f"There is no {path}. Name a file of generations, or their folder.")
        if logs := log_files(path):
            found += [one for one in read_samples(logs, seed) if tasks.only in (None, one.task)]
            continue
        for file in _json_files(path):
            lines = read_records(file)
            if not (first := next(lines, None)):
                continue
            if "gen_ids" in first[1]:
                found.append(read_traces(file, chain([first], lines), tasks))
            else:
                found += read_completions(file, chain([first], lines), tasks, seed)
    merged: dict[str, SavedAnswers] = {}
    failed = [item for one in found for item in one.failed]
    for one in [one for one in found if one.answers]:
        names = [one.kind, one.model, one.task, one.seed]
        key = digest([*names, astuple(one.item_set), one.gen_kwargs, one.model_args])
        merged.setdefault(key, replace(one, answers=[])).answers += one.answers
    if not merged:
        raise UspaceError(
            f"There is no answer to import in {', '.join(map(str, paths))}. Name the authors' "
            "trace files, saved chat completions, or logged samples of a generative task."
        )
    for one in merged.values():
        one.answers = _once_each(one.answers)
        answered = {answer.item.id for answer in one.answers}
        # A failed request does not say which model it was for.
        own = {item.id: item for item in failed if item.id not in answered}
        one.failed = list(own.values()) if one.kind == COMPLETIONS else []
    return list(merged.values())


def _json_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.rglob("*") if _JSON_FILE.fullmatch(file.name))


def _once_each(answers: list[ExternalAnswer]) -> list[ExternalAnswer]:
    first: dict[str, ExternalAnswer] = {}
    for answer in answers:
        other = first.setdefault(answer.item.id, answer)
        if other is not answer and answer_key(other) != answer_key(answer):
            raise UspaceError(
                f"{answer.where}: item {answer.item.id} has another answer at {other.where}. "
                "Import them apart, each with its own --seed. Nothing was imported."
            )
    return list(first.values())
