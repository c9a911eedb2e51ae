"""Read the requests that belong to saved answers, and convert them to chat requests.

Requests to /v1/responses and /v1/completions are converted to the form of /v1/chat/completions, so
that later code has to handle only `messages`.

A provider's batch API takes an input file of requests, and returns an output file of completions.
The output file does not repeat the requests, so `BatchInputs` looks them up by their `custom_id`.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lm_eval_uspace.data.user_files import read_records
from lm_eval_uspace.sources.chat.dialects import joined_text
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.spool import Spool, Spooled

logger = logging.getLogger(__name__)

_QUESTION_FIELDS = {"messages", "input", "prompt"}
"""The fields that can hold a request's question.

/v1/chat/completions uses `messages`, /v1/responses uses `input`, and /v1/completions uses `prompt`.
"""
_NOT_IN_CHAT = {"input", "instructions", "prompt", "include", "echo", "background"}
"""The fields of /v1/responses and /v1/completions that are left out of the converted request.

`input`, `instructions` and `prompt` become messages. The others do not affect the answer.
"""
_HISTORY_FIELDS = ("previous_response_id", "conversation")
"""The fields by which a request to /v1/responses names earlier turns that the server keeps."""
_NAME_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
"""Splits a file's name into parts: "batchA_2.jsonl" has "batch", "A", "2" and "jsonl"."""


class SavedRequest(NamedTuple):
    """A saved request, converted to a chat request whose messages each have one text as content."""

    body: Json
    has_raw_prompt: bool = False
    """Whether the request went to /v1/completions, which applies no chat template to the prompt."""


def request_in(record: Json, where: str) -> SavedRequest | None:
    """Return the request in a record, or None if the record has none.

    The record may hold a whole request under `request`, or only the request's `messages`. `where`
    is the record's location, for error messages.
    """
    request = record.get("request")
    if isinstance(request, dict) and request:
        # A request from a batch's input file looks like `{"custom_id": ..., "body": {...}}`.
        body = request.get("body")
        return _as_chat_request(body if isinstance(body, dict) else request, where)
    return _as_chat_request({"messages": record.get("messages")}, where)


def _as_chat_request(body: Json, where: str) -> SavedRequest | None:
    """Convert any endpoint's request body to a chat request.

    Return None if the request has no prompt, or has it only as token ids.
    """
    try:
        if body.get("messages") is not None:
            return SavedRequest({**body, "messages": _with_plain_contents(body["messages"])})
        fields = {name: value for name, value in body.items() if name not in _NOT_IN_CHAT}
        if body.get("input") is not None:
            return SavedRequest(_from_responses_api(body, fields))
    except (LookupError, TypeError, AttributeError) as error:  # Malformed messages raise these.
        raise UspaceError(
            f"{where}: each of its `messages` needs a role and a text as content."
        ) from error

    # Without `messages` or `input`, this can only be a request to /v1/completions.
    prompts = body.get("prompt")
    if not isinstance(prompts, list):
        prompts = [prompts]
    # A list of numbers is one prompt as token ids. In any other list, each entry is a prompt.
    if len(prompts) > 1 and not isinstance(prompts[0], int):
        raise UspaceError(
            f"{where} has several prompts in one request. Save a separate record for each prompt."
        )
    if not prompts or not isinstance(prompts[0], str):  # The prompt is missing or is token ids.
        return None
    messages = [{"role": "user", "content": prompts[0]}]
    return SavedRequest({**fields, "messages": messages}, has_raw_prompt=True)


def _from_responses_api(body: Json, fields: Json) -> Json:
    """Convert the `body` of a /v1/responses request to a chat request.

    `fields` is a copy of `body` without the fields in `_NOT_IN_CHAT`. It is modified in place.
    """
    messages = []
    if body.get("instructions"):
        messages.append({"role": "system", "content": body["instructions"]})
    for name in _HISTORY_FIELDS:
        if fields.pop(name, None):
            # The earlier turns are not in the file. A placeholder message with their id keeps
            # requests apart that ask the same question after different turns.
            messages.append({"role": "assistant", "content": f"[{name}: {body[name]}]"})
    if isinstance(body["input"], str):
        messages.append({"role": "user", "content": body["input"]})
    else:
        # The input is a list of messages, tool calls, tool results and earlier thinking. Only a
        # message has a role, which overrides the default "tool" that all other entries get.
        messages += [{"role": "tool", **entry} for entry in body["input"]]
    if "max_output_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_output_tokens")
    return {**fields, "messages": _with_plain_contents(messages)}


def _with_plain_contents(messages: Sequence[Json]) -> list[Json]:
    """Return the messages, each with a single text as its content.

    Malformed messages raise a built-in error, which `_as_chat_request` reports to the user.
    """
    if not messages:
        raise LookupError("there is no message")
    plain_messages = []
    for message in messages:
        # Only a message that calls a tool, or gives a tool's result, may lack `content`. For any
        # other message, that raises a KeyError.
        is_about_tool = "tool_calls" in message or message.get("role") == "tool"
        content = message.get("content") if is_about_tool else message["content"]
        plain_messages.append({**message, "content": joined_text(content)})
    return plain_messages


def is_batch_input(record: Json) -> bool:
    """Return whether a record is a request from a batch's input file."""
    body = record.get("body")
    if "custom_id" not in record or not isinstance(body, dict):
        return False
    is_completion = "choices" in body or "output" in body  # /v1/responses returns `output`.
    has_question = any(name in body for name in _QUESTION_FIELDS)
    return has_question and not is_completion


class BatchInputs:
    """The requests in the input files of a provider's batch API, by their `custom_id`.

    The requests are kept in `spool`, a temporary file, since they may not fit in memory.

    Two batches can use the same ids. An output file then takes its requests from the input file
    that is *nearest* to it. A file in the same folder is nearer than a file elsewhere. If that
    leaves a tie, the file whose name shares more parts with the output's name is nearer.
    """

    def __init__(self, files: Sequence[Path], spool: Spool) -> None:
        self._requests: dict[Path, dict[str, Spooled[SavedRequest]]] = {}
        self._answered_ids: dict[Path, set[str]] = {file: set() for file in files}
        self._logged_pairs: set[tuple[Path, Path]] = set()  # (output file, input file)
        for file in files:
            self._requests[file] = {}
            for where, record in read_records(file):
                # Here the whole record is the request. `request_in` looks for it under "request".
                request = request_in({"request": record}, where)
                if request:
                    request_id = str(record.get("custom_id")).strip()
                    self._requests[file][request_id] = spool.put(request)

    def take(self, request_id: str, output: Path) -> SavedRequest | None:
        """Return the request for a completion in `output`, and mark that request as answered.

        Return None if no input file has a request with this id.

        Raises:
            UspaceError: If equally near input files have different requests under this id.
        """
        files = [file for file, requests in self._requests.items() if request_id in requests]
        if not files:
            return None
        best_nearness = max(_nearness(file, output) for file in files)
        nearest = [file for file in files if _nearness(file, output) == best_nearness]
        requests = [self._requests[file][request_id].read() for file in nearest]
        # Requests that differ only in `model` do not conflict, because the model's name is taken
        # from the completion.
        hashes_ignoring_model = {digest(request.body | {"model": None}) for request in requests}
        if len(hashes_ignoring_model) > 1:
            quoted_id = repr(request_id)[:80]  # Shortened, in case the id is very long.
            raise UspaceError(
                f"{nearest[0]} and {nearest[1]} have different requests for {quoted_id}, "
                f"and either could be the input of {output}. Import each output together with its "
                "own input, in a command of its own. Nothing was imported."
            )
        # If an input file with this id was passed over, log which file was chosen, but only once.
        if len(nearest) < len(files) and (output, nearest[0]) not in self._logged_pairs:
            self._logged_pairs.add((output, nearest[0]))
            logger.info(
                "Taking %s as the input of %s, since their paths match best.", nearest[0], output
            )
        # The nearest files all have the same request, so it counts as answered in each of them.
        for file in nearest:
            self._answered_ids[file].add(request_id)
        return requests[0]

    def unanswered(self) -> Iterator[tuple[Path, str, SavedRequest]]:
        """Yield (input file, id, request) for each request that `take` has not marked answered."""
        for file, requests in self._requests.items():
            for request_id in sorted(requests.keys() - self._answered_ids[file]):
                yield file, request_id, requests[request_id].read()


def _nearness(first: Path, second: Path) -> tuple[bool, int]:
    """Return (same folder, number of shared name parts). A greater tuple means nearer files."""
    shared_parts = set(_NAME_PART.findall(first.name)) & set(_NAME_PART.findall(second.name))
    return first.absolute().parent == second.absolute().parent, len(shared_parts)
