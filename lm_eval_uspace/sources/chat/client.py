"""An HTTP client for one chat server, which sends requests in parallel and classifies failures.

There are two types of failure. A `BadCompletionError`, or its subclass `FailedRequestError` or
`EmptyCompletionError`, affects a single request. The run continues, and that request is sent again
when the command is repeated. A `ServerError` would affect every request, so it stops the run.
"""

import json
import logging
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from queue import SimpleQueue
from typing import Any, TypeVar
from urllib.parse import urlsplit

from lm_eval_uspace.model.sampling import SAMPLING_KEYS
from lm_eval_uspace.sources.chat.completion import (
    BadCompletionError,
    Completion,
    EmptyCompletionError,
    FailedRequestError,
)
from lm_eval_uspace.sources.chat.parsing import read_completion
from lm_eval_uspace.sources.chat.streaming import read_event_stream
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import printable
from lm_eval_uspace.utils.redaction import secrets_in

logger = logging.getLogger(__name__)

API_KEY_VARIABLE = "OPENAI_API_KEY"
"""The environment variable that holds the API key."""
CLIENT_ARGS = ("base_url", "model", "num_concurrent", "timeout", "max_retries", "extra_body")
"""The model arguments that go to `ChatClient`."""
# `map_concurrently` raises a `ServerError` after MAX_FAILURES + `num_concurrent` failures in a row.
# `num_concurrent` is added because one short outage can make all requests in flight fail.
MAX_FAILURES = 8
# A larger `num_concurrent` or `max_retries` is taken to be a typing mistake.
_MAX_COUNT = 4096
_CONNECT_SECONDS = 10
# A server's error text is cut to this many characters.
_MAX_ERROR_LENGTH = 300
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# `extra_body` may not set these fields. We choose the model, the prompt, the number of answers
# (`n`) and where an answer ends.
_OUR_FIELDS = ("model", "messages", "n", "stop")
# A *delivery* is the request fields that say whether the completion is streamed. `include_usage`
# asks for a last chunk with the token counts. Some servers reject that option.
_NOT_STREAMED: Json = {}
_STREAMED: Json = {"stream": True, "stream_options": {"include_usage": True}}
_STREAMED_WITHOUT_USAGE: Json = {"stream": True}
# Matches an error such as "Requests with max_tokens > 4096 must have stream=true".
_MENTIONS_STREAMING = re.compile(r"\bstream", re.IGNORECASE)
K = TypeVar("K")
T = TypeVar("T")


class ServerError(UspaceError):
    """The server fails in a way that would hit every request."""


class ChatClient:
    """A client for one model on one server. It checks its arguments, and sends nothing until asked.

    Args:
        base_url: The server's address, such as `http://127.0.0.1:8000/v1`.
        model: The model's name on the server. Both `base_url` and `model` are required. They
            default to None so that a user who omits one gets a helpful error.
        num_concurrent: How many requests `map_concurrently` keeps in flight.
        timeout: The seconds to wait for a completion. The default is long, since a thinking model
            can take an hour, and a request that is repeated after a timeout is billed again.
        max_retries: How often the `openai` library repeats a request after a transient failure.
        extra_body: Further fields for every request. If it sets `stream`, answers are streamed.

    Attributes:
        last_failure: The error text of the latest request that failed in `map_concurrently`.
    """

    def __init__(
        self,
        base_url: str | None = None,
        model: str | None = None,
        num_concurrent: int = 8,
        timeout: float = 7200,
        max_retries: int = 4,
        extra_body: Json | None = None,
    ) -> None:
        self.base_url = _checked_address(base_url)
        if model in (None, ""):
            raise UspaceError("Name the server's model: add model=NAME beside base_url.")
        _check_count("num_concurrent", num_concurrent, minimum=1)
        _check_count("max_retries", max_retries, minimum=0)
        # The type is compared exactly, because `isinstance(True, int)` is true.
        is_positive_number = type(timeout) in (int, float) and timeout > 0
        if not is_positive_number:
            raise UspaceError(f"timeout={timeout} is not valid: give a number of seconds.")
        if not _is_valid_extra_body(extra_body):
            raise UspaceError(f"extra_body must be a JSON object without {', '.join(_OUR_FIELDS)}.")
        self.model = str(model)
        self.num_concurrent = num_concurrent
        self.extra_body = extra_body or {}
        self.last_failure = ""
        self._has_answered = False
        self._delivery = _STREAMED if self.extra_body.get("stream") else _NOT_STREAMED
        self._key = os.environ.get(API_KEY_VARIABLE, "").strip()
        self._client = _openai_client(self.base_url, self._key, timeout, max_retries)

    def body(self, messages: list[Json], fields: Json, *, own_sampling: bool = False) -> Json:
        """Build a request's body.

        Args:
            messages: The conversation.
            fields: The request's other fields. `extra_body` can add a field, replace one, or remove
                one by setting it to None.
            own_sampling: If True, `extra_body` cannot add or replace a sampling option or the seed.
                This is for callers that need exact values, such as a baseline that samples at a
                given temperature. `extra_body` can still remove one, as the server may reject it.
        """
        merged = {"model": self.model, "messages": messages, **fields, **self.extra_body}
        extra_template_args = self.extra_body.get("chat_template_kwargs")
        if extra_template_args:
            # Merge the two dicts key by key, to keep the argument that turns thinking on or off.
            template_args = fields.get("chat_template_kwargs", {})
            merged["chat_template_kwargs"] = template_args | extra_template_args
        if own_sampling:
            for name in (*SAMPLING_KEYS, "seed"):
                if name not in fields:
                    merged.pop(name, None)  # Undo an addition by `extra_body`.
                elif merged[name] is not None:
                    merged[name] = fields[name]  # Undo a replacement, but not a removal.
        return {name: value for name, value in merged.items() if value is not None}

    def complete(self, body: Json, echo: str = "") -> Completion:
        """Send a request, and return its completion.

        There are at most three tries, not counting the `openai` library's own retries. An empty
        completion, which an overloaded server can send, is an error only on the third try. A
        refusal is retried once if it comes on the first try, since content filters can be erratic.

        `echo` is prompt text that the server repeats before its answer. It is cut from the result.

        Raises:
            BadCompletionError: If this request failed.
            ServerError: If every request would fail.
        """
        with suppress(EmptyCompletionError):  # The first try.
            completion = self._complete_once(body, echo)
            if completion.finish != "refused":
                return completion
        with suppress(EmptyCompletionError):  # The second try, which accepts a refusal.
            return self._complete_once(body, echo)
        return self._complete_once(body, echo)  # The third try, which raises if it is empty.

    def _complete_once(self, body: Json, echo: str) -> Completion:
        """Send a request, and translate the `openai` library's errors into ours."""
        import openai  # An optional dependency.

        try:
            completion = read_completion(self._post(body, self._delivery), echo)
        except openai.APIStatusError as error:
            # Some servers report a blocked prompt or a used-up token budget as an HTTP error.
            # `from_error` turns those two into a completion, and returns None for any other error.
            outcome = Completion.from_error(error.response.text, body)
            if outcome:
                return outcome
            raise self._status_error(error.status_code, error.response.text) from None
        except openai.APIConnectionError as error:
            cause = error.__cause__
            # The HTTP library's ConnectError and ConnectTimeout mean that no connection was made.
            if type(cause).__name__.startswith("Connect"):
                raise ServerError(
                    f"Cannot reach {self.base_url} ({self._redact(cause)}). Check base_url and "
                    "that the server runs. Finished answers are saved."
                ) from None
            raise FailedRequestError(f"{error} {self._redact(cause)}") from None
        except EmptyCompletionError:
            raise  # `complete` retries it. The next clause would catch it, as it is a ValueError.
        except ValueError as error:
            problem = self._redact(error)
            raise FailedRequestError(f"the completion cannot be used: {problem}") from None
        self._has_answered = True
        return completion

    def _post(self, body: Json, delivery: Json) -> Any:
        """Send a request, and return the JSON of its whole completion.

        Some servers give long answers only as a stream. If the server's error says so, the request
        is repeated with streaming on, and all later requests are streamed too.

        Args:
            body: The request.
            delivery: `_NOT_STREAMED`, `_STREAMED` or `_STREAMED_WITHOUT_USAGE`.
        """
        import openai

        # The library accepts only OpenAI's own fields as arguments, but passes on anything in its
        # `extra_body`. So every field but the two required ones goes there.
        extra = {name: value for name, value in body.items() if name not in ("model", "messages")}
        try:
            # `stream` is put in `extra_body` on purpose. The library then does not know that the
            # response is a stream, so it reads all of it, and retries if the connection breaks.
            response = self._client.chat.completions.with_raw_response.create(
                model=body["model"], messages=body["messages"], extra_body=extra | delivery
            )
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            if delivery == _NOT_STREAMED and _MENTIONS_STREAMING.search(error.response.text):
                return self._post(body, _STREAMED)
            if delivery == _STREAMED and "stream_options" in error.response.text:
                return self._post(body, _STREAMED_WITHOUT_USAGE)
            raise
        if delivery == _NOT_STREAMED:
            return json.loads(response.content)
        self._delivery = delivery  # This delivery worked, so later requests start with it.
        return read_event_stream(response.content)

    def map_concurrently(self, keys: Sequence[K], work: Callable[[K], T]) -> Iterator[tuple[K, T]]:
        """Call `work` on each key in parallel threads, and yield `(key, result)` as each finishes.

        A key whose work raises `BadCompletionError` is left out. After any other error, or too many
        failures in a row, no new work starts. The results of the requests in flight are still
        yielded, since they are billed anyway, and then the error is raised.

        `work` should save its completion itself, so that an interruption loses only the requests
        in flight.
        """
        waiting = deque(keys)
        # A thread puts each key with its result or error here, and None when it exits.
        results: SimpleQueue[tuple[K, T | Exception] | None] = SimpleQueue()
        running_threads = min(self.num_concurrent, len(keys))
        for _ in range(running_threads):
            # Daemon threads do not delay the exit after Ctrl-C, as a ThreadPoolExecutor would.
            threading.Thread(target=_worker, args=(waiting, work, results), daemon=True).start()

        failures_in_a_row = 0
        fatal_error: Exception | None = None
        try:
            while running_threads:
                arrived = results.get()
                if arrived is None:
                    running_threads -= 1
                    continue
                key, outcome = arrived
                if not isinstance(outcome, Exception):
                    failures_in_a_row = 0
                    yield key, outcome
                elif fatal_error is None:  # Once the run is stopping, further errors are ignored.
                    if isinstance(outcome, BadCompletionError):
                        failures_in_a_row += 1
                        fatal_error = self._note_failure(str(outcome), failures_in_a_row)
                    else:
                        fatal_error = outcome
                if fatal_error:
                    waiting.clear()  # Start no new work, but keep collecting what is in flight.
        finally:
            waiting.clear()  # Start no new work after Ctrl-C, or if the caller stops iterating.
        if fatal_error:
            raise fatal_error

    def _note_failure(self, text: str, in_a_row: int) -> UspaceError | None:
        """Store and log a failure. Return an error if too many came in a row, and else None."""
        if text != self.last_failure:
            logger.warning("A request failed. Repeat the command later to send it again: %s", text)
        self.last_failure = text
        if in_a_row < MAX_FAILURES + self.num_concurrent:
            return None
        return ServerError(
            f"{in_a_row} requests in a row failed at {self.base_url}, the last with: {text}\n"
            "Finished answers are saved. Check base_url, model and any settings that this error "
            "names, then run the same command again."
        )

    def _status_error(self, status: int, text: str) -> Exception:
        """Return the exception for an HTTP error status and the response's text."""
        details = f"status {status}, {self._redact(text)}"
        # Status 403 (forbidden) is blamed on the key, with two exceptions: the server has already
        # answered with this key, or the error mentions "logprobs". OpenAI sends such a 403 when
        # log-probabilities are requested from a model that has none.
        is_403_for_bad_key = status == 403 and not self._has_answered and "logprobs" not in text
        if status == 401 or is_403_for_bad_key:
            fix = f"Check {API_KEY_VARIABLE}" if self._key else f"Set {API_KEY_VARIABLE}"
            return ServerError(f"{self.base_url} refuses the key ({details}). {fix}.")
        if status in (404, 405) or 300 <= status < 400:
            return ServerError(
                f"{self.base_url} does not serve {self.model} at /chat/completions ({details}). "
                "Check model and base_url, which usually ends in /v1. Redirects are not followed."
            )
        return FailedRequestError(details, status)

    def _redact(self, error: object) -> str:
        """Return an error's text, shortened and without secrets. A server may quote the key."""
        text = str(error)
        for secret in (self._key, *secrets_in(self.extra_body)):
            if secret:
                json_escaped = json.dumps(secret)[1:-1]  # Without the surrounding quotes.
                text = text.replace(secret, "[key]").replace(json_escaped, "[key]")
        return printable(text[:_MAX_ERROR_LENGTH])


def _worker(waiting: deque[K], work: Callable[[K], T], results: SimpleQueue) -> None:
    """Run one thread of `map_concurrently`: take keys from `waiting` until none is left."""
    while True:
        try:
            key = waiting.popleft()
        except IndexError:
            results.put(None)
            return
        try:
            results.put((key, work(key)))
        except Exception as error:  # `map_concurrently` handles the error in the caller's thread.
            if not isinstance(error, BadCompletionError):
                # The error is fatal. Stop new work now, without waiting for the caller's thread.
                waiting.clear()
            results.put((key, error))


def _check_count(name: str, value: object, *, minimum: int) -> None:
    """Raise an `UspaceError` unless the argument is a whole number in the allowed range."""
    if type(value) is not int or not minimum <= value <= _MAX_COUNT:
        raise UspaceError(
            f"{name}={value} is not valid: give a whole number from {minimum} to {_MAX_COUNT}."
        )


def _is_valid_extra_body(extra_body: object) -> bool:
    """Return whether `extra_body` is None, or a dict that sets none of `_OUR_FIELDS`."""
    if extra_body is None:
        return True
    return isinstance(extra_body, dict) and not any(name in extra_body for name in _OUR_FIELDS)


def _checked_address(base_url: object) -> str:
    """Validate `base_url`, and return it without a final slash or `/chat/completions`."""
    example = "as in base_url=http://127.0.0.1:8000/v1"
    try:
        parts = urlsplit(str(base_url))
        # No server listens on port 0. A missing port is None, which is valid. For a port such as
        # "abc", `parts.port` raises a ValueError.
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UspaceError(f"Give the server's whole address, {example}. It has no default.")
    if parts.username or parts.password or parts.query:
        raise UspaceError(
            "lm-eval stores base_url, so it must not contain a secret or a query string. Put the "
            f"key in {API_KEY_VARIABLE}."
        )
    # lm-eval's own client needs an address that ends in /chat/completions, so we accept that too.
    return str(base_url).rstrip("/").removesuffix("/chat/completions")


def _openai_client(base_url: str, key: str, timeout: float, max_retries: int) -> Any:
    """Build the `openai` library's client. Redirects are off, since one could leak the key."""
    if find_spec("openai") is None:
        raise UspaceError(
            "A server needs the openai package. Install this package with its extra, as in "
            "pip install '.[openai]'."
        )
    if not (key.isascii() and key.isprintable()):
        raise UspaceError(
            f"{API_KEY_VARIABLE} contains a non-ASCII or unprintable character. Set it again."
        )
    import openai

    # A remote proxy cannot reach localhost. So for a local server, `trust_env=False` makes the
    # client ignore variables such as HTTP_PROXY.
    is_local = urlsplit(base_url).hostname in _LOOPBACK
    return openai.OpenAI(
        base_url=base_url,
        api_key=key or "none",  # The library requires a key, even if the server does not.
        timeout=openai.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
        max_retries=max_retries,
        http_client=openai.DefaultHttpxClient(follow_redirects=False, trust_env=not is_local),
    )
