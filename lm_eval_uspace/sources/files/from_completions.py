"""Saved chat completions: bare, beside their request, or as the output of a batch."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.data.tasks import Tasks
from lm_eval_uspace.data.user_files import Records
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json, digest
from lm_eval_uspace.sources.chat.completion import BadReplyError, read_completion
from lm_eval_uspace.sources.chat.source import ExternalAnswer
from lm_eval_uspace.sources.files.saved import COMPLETIONS, SavedAnswers

TASK = "imported"
"""For answers to no task of ours. They have no gold, and can be labelled afterwards."""
# Its hashes stay the same as answers are added, so that all of them are one set of items.
_ITEMS = ItemSet("imported answers", 0, 0, digest(TASK), digest(TASK), is_paper=False)


def read_completions(path: Path, lines: Records, tasks: Tasks, seed: int) -> Iterator[SavedAnswers]:
    """One for each model that answers in the file, and one without a model for what failed."""
    by_model: dict[str, SavedAnswers] = {}
    task = tasks.only or TASK
    item_set = tasks.item_set(task) if tasks.only else _ITEMS
    by_prompt = cache(lambda: {item.prompt: item for item in tasks.items(task).values()})
    for where, record in lines:
        reply = _within(record, "response", "completion", "body")
        has_failed = record.get("error") or reply.get("error") or _is_stopped(reply)
        try:
            completion = None if has_failed else read_completion(reply)
        except BadReplyError as error:
            raise UspaceError(
                f"{where}: {error}. Mend or remove it. Nothing was imported."
            ) from error
        messages, item_id = _messages(record, where), _id(record, reply)
        asked = messages[-1]["content"] if messages else ""
        if not tasks.only:
            name = item_id or digest([asked, completion.content if completion else where])[:16]
            item = Item(name, "short", asked, asked, gold="")
        elif (
            asked
            and item_id not in tasks.items(task)
            and not record.get("custom_id")
            and asked in by_prompt()
        ):
            item = by_prompt()[asked]
        else:
            item = tasks.item(task, item_id, where)
        if asked and item.question.strip() not in asked:
            raise UspaceError(f"{where} was asked another question than item {item.id} of {task}.")
        model = (completion.model or path.name) if completion else ""
        saved = by_model.setdefault(model, SavedAnswers(COMPLETIONS, model, task, seed, item_set))
        saved.is_batch |= "custom_id" in record
        if completion:
            saved.answers.append(ExternalAnswer(item, completion, where, messages))
        else:
            saved.failed.append(item)
    yield from by_model.values()


def _within(record: Json, *names: str) -> Json:
    for name in names:
        if isinstance(record.get(name), dict) and "choices" not in record:
            record = record[name]
    return record


def _is_stopped(reply: Json) -> bool:
    choices = reply.get("choices")
    first = choices[0] if isinstance(choices, list) and choices else None
    return isinstance(first, dict) and first.get("finish_reason") in (
        "content_filter",
        "abort",
        "error",
    )


def _id(record: Json, reply: Json) -> str:
    ids = (record.get("custom_id"), record.get("item_id"), record.get("id"), reply.get("id"))
    return next((str(one).strip() for one in ids if one is not None), "")


def _messages(record: Json, where: str) -> list[Json] | None:
    request = record.get("request")
    given: Any = (_within(request, "body") if isinstance(request, dict) else record).get("messages")
    if given is None:
        return None
    if not (
        isinstance(given, list)
        and given
        and all(isinstance(one, dict) and isinstance(one.get("content"), str) for one in given)
    ):
        raise UspaceError(f"{where}: each of its `messages` needs a role and a text as content.")
    return given
