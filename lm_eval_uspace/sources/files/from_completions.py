"""Read files of saved chat completions, and match each completion to its item.

A record in such a file has one of three shapes:

    {"choices": [...], ...}                                         a bare completion
    {"id": ..., "request": {...}, "response": {"choices": ...}}     a completion with its request
    {"custom_id": ..., "response": {"body": {"choices": ...}}}      the output of a batch

A batch's output has no requests, but its input file has them under the same `custom_id`. Records
arrive as `(where, record)` pairs, in which `where` names the file and line for error messages.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.data.prompts import conversation_item
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.data.user_files import Records
from lm_eval_uspace.sources.chat.completion import (
    BadCompletionError,
    Completion,
    FailedRequestError,
    read_completion,
)
from lm_eval_uspace.sources.chat.dialects import joined_text
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.sources.files.requests import how_asked
from lm_eval_uspace.sources.files.saved import FORMATS, SavedAnswers
from lm_eval_uspace.store.settings import COMPLETIONS
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest

_NAME = "imported"
# The hashes are constants, so that answers which are imported later join the same cell.
NO_TASK = TaskItems(
    _NAME,
    (),
    ItemSet(
        source="imported answers",
        size=0,
        left_out=0,
        ids_sha256=digest(_NAME),
        content_sha256=digest(_NAME),
        is_paper=False,
    ),
)
"""The task of answers that are imported without `--tasks`. They have no gold, but take labels."""


def is_batch_input(record: Json) -> bool:
    """Return whether a record is a request from a batch's input file."""
    body = record.get("body")
    return (
        "custom_id" in record
        and isinstance(body, dict)
        and "messages" in body
        and "choices" not in body
    )


def batch_requests(lines: Iterable[tuple[str, Json]]) -> dict[str, Json]:
    """Return the request bodies of a batch's input, by the id that its output repeats."""
    requests = {}
    for where, record in lines:
        request_id = _record_id(record, response={})
        # Here the whole record is the request, while `_request_body` expects it under a key.
        requests[request_id] = _request_body({"request": record}, where)
    return requests


def read_completions(
    path: Path, lines: Records, task: TaskItems, seed: int, requests: dict[str, Json]
) -> Iterator[SavedAnswers]:
    """Read one file's completions.

    Args:
        path: The file. Its name stands in for the model if a completion names none.
        lines: The file's records.
        task: The task that was answered, or `NO_TASK`.
        seed: The seed under which to store the answers.
        requests: The result of `batch_requests`, for records that lack their request.

    Yields:
        One group for each model, and one with the model "" for failed and blocked requests.
    """
    by_model: dict[str, SavedAnswers] = {}
    for where, record in lines:
        response = _unwrap(record, "response", "completion", "body")
        item_id = _record_id(record, response)
        request = _request_body(record, where) or requests.get(item_id, {})
        completion = _parse_completion(record, response, request, where)
        messages = request.get("messages")
        prompt = messages[-1]["content"] if messages else ""

        if task is NO_TASK:
            if not item_id:
                history = messages[:-1] if messages else []
                answer_text = completion.content if completion else where
                item_id = digest([*history, prompt, answer_text])[:16]
            item = conversation_item(item_id, messages or [])
        elif item_id not in task.by_id and not record.get("custom_id") and prompt in task.by_prompt:
            # The id is only the server's own, such as `chatcmpl-1`, but the prompt is an item's.
            item = task.by_prompt[prompt]
        else:
            item = task.item(item_id, where)
            has_answer = completion is not None and not completion.is_void
            _check_match(item, prompt, task, where, has_answer=has_answer)

        model = _model_name(completion, path)
        group = by_model.setdefault(model, SavedAnswers(COMPLETIONS, model, task, seed))
        if "custom_id" in record:
            group.is_batch = True
        if completion is None:
            group.failed.append(item)
            continue
        # Without the request, the question alone is the least that the server must have read.
        completion = completion.checked_against(messages or [{"content": item.with_options}])
        settings = how_asked(item, request, task.item_set.wording) if request else None
        group.answers.append(ItemCompletion(item, completion, where, messages, request=settings))
    yield from by_model.values()


def _model_name(completion: Completion | None, path: Path) -> str:
    """Return the model that a completion is filed under, or "" if its request reached none."""
    if completion is None:
        return ""
    if completion.is_blank and not completion.model:
        return ""
    return completion.author or path.name


def _parse_completion(record: Json, response: Json, request: Json, where: str) -> Completion | None:
    """Return a record's completion, or None if its request failed."""
    server_error = record.get("error") or response.get("error")
    if server_error:
        return Completion.from_error(server_error, request)
    try:
        return read_completion(response)
    except FailedRequestError:
        return None
    except BadCompletionError as error:
        raise UspaceError(
            f"{where}: {error!s:.300}. Mend or remove it. Nothing was imported. {FORMATS}"
        ) from error


def _check_match(item: Item, prompt: str, task: TaskItems, where: str, *, has_answer: bool) -> None:
    """Raise an error unless the saved prompt, if there is one, asks the item's question.

    In a question file without ids, an item's id is its row number. One inserted row would then
    grade every later answer against another gold. So there the prompt is required, and it must
    contain the options too.
    """
    ids_are_row_numbers = task.has_row_number_ids
    parts = (item.question, *item.options) if ids_are_row_numbers else (item.question,)
    if prompt and not all(part.strip() in prompt for part in parts):
        raise UspaceError(f"{where} was asked another question than item {item.id} of {task.name}.")
    if ids_are_row_numbers and has_answer and not prompt:
        raise UspaceError(
            f"{where} names row {item.id} of a file of questions that has no column `id`, and "
            "holds no prompt that confirms it. Add a column `id` that gives each question the id "
            "that it was sent with, or name the batch's input file too. Nothing was imported."
        )


def _unwrap(record: Json, *keys: str) -> Json:
    """Descend through whichever of these keys are present, in order, until `choices` appears."""
    for key in keys:
        if isinstance(record.get(key), dict) and "choices" not in record:
            record = record[key]
    return record


def _record_id(record: Json, response: Json) -> str:
    """Return the id that a record gives for its item, or "" if it gives none."""
    ids = (record.get("custom_id"), record.get("item_id"), record.get("id"), response.get("id"))
    for value in ids:
        if value is not None:
            return str(value).strip()
    return ""


def _request_body(record: Json, where: str) -> Json:
    """Return the request that was saved in a record, or {} if the record has no `messages`.

    The messages can be in a whole `request`, or directly in the record. In the result, each
    message's content is a single text.
    """
    request = record.get("request")
    body = _unwrap(request, "body") if isinstance(request, dict) else {}
    saved_messages = body.get("messages") if body else record.get("messages")
    if saved_messages is None:
        return {}
    try:
        messages = [
            {**message, "content": joined_text(message["content"])} for message in saved_messages
        ]
    except (LookupError, TypeError, AttributeError):
        messages = []
    if not messages:
        raise UspaceError(f"{where}: each of its `messages` needs a role and a text as content.")
    return {**body, "messages": messages}
