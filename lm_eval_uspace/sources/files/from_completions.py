"""Saved chat completions: bare, beside their request, or as the output of a batch."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.data.user_files import Records
from lm_eval_uspace.sources.chat.completion import (
    BadCompletionError,
    Completion,
    FailedRequestError,
    read_completion,
)
from lm_eval_uspace.sources.chat.dialects import is_filter_error, joined_text
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.sources.files.requests import how_asked
from lm_eval_uspace.sources.files.saved import FORMATS, SavedAnswers
from lm_eval_uspace.store.settings import COMPLETIONS
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest

_NAME = "imported"
# Its hashes stay the same as answers are added, so that all of them are one set of items.
NO_TASK = TaskItems(
    _NAME, (), ItemSet("imported answers", 0, 0, digest(_NAME), digest(_NAME), False)
)
"""For answers to no task of ours. They have no gold, and can be labelled afterwards."""


def is_batch_input(record: Json) -> bool:
    body = record.get("body")
    return (
        "custom_id" in record
        and isinstance(body, dict)
        and "messages" in body
        and "choices" not in body
    )


def batch_requests(lines: Iterable[tuple[str, Json]]) -> dict[str, Json]:
    """The bodies of a batch's input, by the id that its output repeats."""
    return {_id(record, {}): _request({"request": record}, where) for where, record in lines}


def read_completions(
    path: Path, lines: Records, task: TaskItems, seed: int, requests: dict[str, Json]
) -> Iterator[SavedAnswers]:
    """One for each model that answers in the file, and one without a model for the rest."""
    by_model: dict[str, SavedAnswers] = {}
    for where, record in lines:
        reply = _within(record, "response", "completion", "body")
        completion, item_id = _completion(record, reply, where), _id(record, reply)
        request = _request(record, where) or requests.get(item_id, {})
        messages = request.get("messages")
        asked = messages[-1]["content"] if messages else ""
        if task is NO_TASK:
            name = item_id or digest([asked, completion.content if completion else where])[:16]
            item = Item(name, "short", asked, asked, gold="")
        elif item_id not in task.by_id and not record.get("custom_id") and asked in task.by_prompt:
            item = task.by_prompt[asked]
        else:
            item = task.item(item_id, where)
            has_answer = bool(completion and not completion.is_void)
            _check_match(item, asked, task, where, has_answer=has_answer)
        is_named = completion and (completion.model or completion.finish != "refused")
        model = (completion.author or path.name) if completion and is_named else ""
        saved = by_model.setdefault(model, SavedAnswers(COMPLETIONS, model, task, seed))
        saved.is_batch |= "custom_id" in record
        if completion:
            completion = completion.checked_against(messages or [{"content": item.with_options}])
            how = how_asked(item, request, task.item_set.wording) if request else {}
            saved.answers.append(ItemCompletion(item, completion, where, messages, request=how))
        else:
            saved.failed.append(item)
    yield from by_model.values()


def _completion(record: Json, reply: Json, where: str) -> Completion | None:
    """None for a request that failed."""
    if error := record.get("error") or reply.get("error"):
        return Completion.blocked() if is_filter_error(error) else None
    try:
        return read_completion(reply)
    except FailedRequestError:
        return None
    except BadCompletionError as error:
        raise UspaceError(
            f"{where}: {error!s:.300}. Mend or remove it. Nothing was imported. {FORMATS}"
        ) from error


def _check_match(item: Item, asked: str, task: TaskItems, where: str, *, has_answer: bool) -> None:
    """A row's number is no id: one inserted row would grade each later answer on another gold."""
    by_row = task.numbers_rows
    parts = (item.question, *item.options) if by_row else (item.question,)
    if asked and not all(part.strip() in asked for part in parts):
        raise UspaceError(f"{where} was asked another question than item {item.id} of {task.name}.")
    if by_row and has_answer and not asked:
        raise UspaceError(
            f"{where} names row {item.id} of a file of questions that has no column `id`, and "
            "holds no prompt that confirms it. Add a column `id` that gives each question the id "
            "that it was sent with, or name the batch's input file too. Nothing was imported."
        )


def _within(record: Json, *names: str) -> Json:
    for name in names:
        if isinstance(record.get(name), dict) and "choices" not in record:
            record = record[name]
    return record


def _id(record: Json, reply: Json) -> str:
    ids = (record.get("custom_id"), record.get("item_id"), record.get("id"), reply.get("id"))
    return next((str(one).strip() for one in ids if one is not None), "")


def _request(record: Json, where: str) -> Json:
    """Empty unless it has `messages`. Each of those then has one text as its content."""
    request = record.get("request")
    body = _within(request, "body") if isinstance(request, dict) else {}
    if (given := (body or record).get("messages")) is None:
        return {}
    try:
        messages = [{**one, "content": joined_text(one["content"])} for one in given]
    except (LookupError, TypeError, AttributeError):
        messages = []
    if not messages:
        raise UspaceError(f"{where}: each of its `messages` needs a role and a text as content.")
    return {**body, "messages": messages}
