"""Read a file of a server's saved responses, for `uspace import`.

A *response* is the JSON that a server returned from /v1/chat/completions, /v1/completions or
/v1/responses. It is parsed into one `Completion` for each choice. A record in the file has one of
three shapes:

    {"choices": [...], ...}                                         a bare response
    {"id": ..., "request": {...}, "response": {"choices": ...}}     a response with its request
    {"custom_id": ..., "response": {"body": {"choices": ...}}}      the output of a batch
"""

from lm_eval_uspace.data.user_files import read_records
from lm_eval_uspace.sources.chat.completion import BadCompletionError, Completion
from lm_eval_uspace.sources.chat.parsing import read_choices
from lm_eval_uspace.sources.files.collector import AnswerCollector, SavedLine
from lm_eval_uspace.sources.files.ratings import RatingReader
from lm_eval_uspace.sources.files.request_bodies import BatchInputs, SavedRequest, request_in
from lm_eval_uspace.sources.files.saved import SUPPORTED_FORMATS_HINT
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json


def read_completions(
    collector: AnswerCollector, batch_inputs: BatchInputs, ratings: RatingReader
) -> None:
    """Read the file `collector.file`, and add each of its records to the collector.

    A batch's output has no requests, so `batch_inputs` supplies them from the batch's input files.
    `ratings` turns a record's thumbs up or down into a label.
    """
    # `where` is the record's location, for error messages.
    for where, record in read_records(collector.file):
        response = _unwrap(record)
        item_id = _first_id(record, "custom_id", "item_id")  # The id that the user chose, or "".
        # A record that wraps a response may name its item in `id`. In a bare response, `id` is only
        # the id that the server chose.
        is_wrapped = response is not record
        if not item_id and is_wrapped:
            item_id = _first_id(record, "id")
        server_id = _first_id(response, "id")
        request = request_in(record, where)
        if not request:
            # `take` marks the request as answered. It returns None if no input file has this id.
            # Without an item id, the server's id serves as the item's.
            request = batch_inputs.take(item_id or server_id, collector.file)
        choices = _choices(record, response, request, where)
        completions = [choice for choice in choices if choice]
        line = SavedLine(
            where=where,
            choices=choices,
            item_id=item_id,
            server_id=server_id,
            request=request,
            # `author` is the model's name, with its provider if any. It is the same in all choices.
            model=completions[0].author if completions else "",
            is_batch="custom_id" in record,
            label=ratings.label(record, where),
        )
        collector.add(line)
        del record, response  # They can be large, so free them before the next line is parsed.


def _choices(
    record: Json, response: Json, request: SavedRequest | None, where: str
) -> list[Completion | None]:
    """Return a completion for each of the response's `choices`, or None for one with no answer."""
    server_error = record.get("error") or response.get("error")
    if server_error:
        # `from_error` returns a completion if the error only says that a content filter blocked
        # the prompt, or that the token budget ran out. For any other error, it returns None.
        return [Completion.from_error(server_error, request.body if request else {})]
    # A service logs `"response": null` for a request that timed out, and so got no answer. If the
    # request is unknown too, the record is useless, and `read_choices` rejects it below.
    has_null_response = "response" in record and record["response"] is None
    if request and has_null_response:
        return [None]
    try:
        outcomes = read_choices(response)
    except BadCompletionError as error:
        raise UspaceError(
            f"{where}: {error!s:.300}. Nothing was imported. {SUPPORTED_FORMATS_HINT}"
        ) from error
    # For a choice that broke off or is empty, `read_choices` gives an error, not a `Completion`.
    choices = [outcome if isinstance(outcome, Completion) else None for outcome in outcomes]
    return choices or [None]  # A response without any choice counts as one unanswered request.


def _unwrap(record: Json) -> Json:
    """Return the response in a record, or the record itself if it is a bare response.

    It may be nested under the key `response`, `completion` or `body`, or under several of them in
    that order, as in a batch's `response.body`. An object with `choices` is not unwrapped further.
    """
    for key in ("response", "completion", "body"):
        if isinstance(record.get(key), dict) and "choices" not in record:
            record = record[key]
    return record


def _first_id(record: Json, *keys: str) -> str:
    """Return the value of the first of these keys that a record has, or ""."""
    for key in keys:
        if record.get(key) is not None:
            return str(record[key]).strip()
    return ""
