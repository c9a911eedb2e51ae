"""One server: its requests in flight, and what each kind of fault means for a run."""

import json
import logging
import os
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
    read_completion,
)
from lm_eval_uspace.sources.chat.dialects import is_filter_error
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import printable
from lm_eval_uspace.utils.redaction import secrets_in

logger = logging.getLogger(__name__)

KEY = "OPENAI_API_KEY"
SERVER_ARGS = ("base_url", "model", "num_concurrent", "timeout", "max_retries", "extra_body")
# After this many failures in a row, beside those in flight, the fault is not the items'.
MOST_FAILURES = 8
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# They are ours to set, since each changes what a reply is or which item it belongs to.
_OUR_FIELDS = ("model", "messages", "n", "stream", "stop")
K = TypeVar("K")
T = TypeVar("T")


class ServerError(UspaceError):
    """The server fails in a way that is not one request's."""


class ChatClient:
    """`timeout` is long: a thinking model can take an hour, and a retry would pay again."""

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
        for name, value, least in (
            ("num_concurrent", num_concurrent, 1),
            ("max_retries", max_retries, 0),
        ):
            if type(value) is not int or not least <= value <= 4096:
                raise UspaceError(f"{name}={value} is not valid: give from {least} to 4096.")
        if type(timeout) not in (int, float) or not timeout > 0:
            raise UspaceError(f"timeout={timeout} is not valid: give a number of seconds.")
        if not isinstance(extra_body, dict | None) or set(extra_body or ()) & set(_OUR_FIELDS):
            raise UspaceError(f"extra_body must be a JSON object without {', '.join(_OUR_FIELDS)}.")
        self.model = str(model)
        self.num_concurrent = num_concurrent
        self.extra_body = extra_body or {}
        self.last_failure = ""
        self._has_answered = False
        self._key = os.environ.get(KEY, "").strip()
        self._client = _client(self.base_url, self._key, timeout, max_retries)

    def body(self, messages: list[Json], fields: Json, *, own_sampling: bool = False) -> Json:
        """`extra_body` adds fields, replaces them, and with null takes them out.

        With `own_sampling` it replaces neither the sampling nor the seed, on which a probe or a
        baseline rests.
        """
        merged = {"model": self.model, "messages": messages, **fields, **self.extra_body}
        if merged.get("chat_template_kwargs"):  # Or it would undo the switch for thinking.
            ours = fields.get("chat_template_kwargs", {})
            merged["chat_template_kwargs"] = ours | merged["chat_template_kwargs"]
        for name in (*SAMPLING_KEYS, "seed") if own_sampling else ():
            if merged.get(name) is not None:
                merged[name] = fields.get(name)
        return {name: value for name, value in merged.items() if value is not None}

    def complete(self, body: Json) -> Completion:
        """Raises `BadCompletionError` if this request failed, and `ServerError` if every one would.

        An empty reply is asked for again, and so is a refusal, as filters can be erratic.
        """
        with suppress(EmptyCompletionError):
            if (completion := self._complete_once(body)).finish != "refused":
                return completion
        with suppress(EmptyCompletionError):
            return self._complete_once(body)
        return self._complete_once(body)

    def _complete_once(self, body: Json) -> Completion:
        import openai

        more = {name: value for name, value in body.items() if name not in ("model", "messages")}
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=body["model"], messages=body["messages"], extra_body=more
            )
            completion = read_completion(json.loads(response.content))
        except openai.APIStatusError as error:
            if is_filter_error(error.response.text):
                return Completion.blocked()
            raise self._refusal(error.status_code, error.response.text) from None
        except openai.APIConnectionError as error:
            cause = error.__cause__
            if type(cause).__name__.startswith("Connect"):
                raise ServerError(
                    f"Cannot reach {self.base_url} ({self._safe(cause)}). Check base_url and that "
                    "the server runs. Finished answers are saved."
                ) from None
            raise FailedRequestError(f"{error} {self._safe(cause)}") from None
        except EmptyCompletionError:
            raise
        except ValueError as error:
            raise FailedRequestError(f"the reply cannot be used: {self._safe(error)}") from None
        self._has_answered = True
        return completion

    def each(self, keys: Sequence[K], work: Callable[[K], T]) -> Iterator[tuple[K, T]]:
        """Do the work in threads, and yield it as it ends. What fails is left out.

        `work` should save its reply itself, so that an interruption loses only those in flight.
        """
        waiting, failures = deque(keys), 0
        results: SimpleQueue[tuple[K, T | Exception] | None] = SimpleQueue()
        running = min(self.num_concurrent, len(keys))
        for _ in range(running):
            # Unlike an executor's, these threads do not hold up the exit after Ctrl-C.
            threading.Thread(target=_work, args=(waiting, work, results), daemon=True).start()
        stop: Exception | None = None
        try:
            while running:
                if (arrived := results.get()) is None:
                    running -= 1
                elif isinstance(arrived[1], BadCompletionError):
                    failures += 1
                    stop = stop or self._note_failure(str(arrived[1]), failures)
                elif isinstance(arrived[1], Exception):
                    stop = stop or arrived[1]
                else:
                    failures = 0
                    yield arrived[0], arrived[1]
                if stop:
                    waiting.clear()  # Those in flight are paid for, and may still arrive.
        finally:
            waiting.clear()
        if stop:
            raise stop

    def _note_failure(self, text: str, in_a_row: int) -> UspaceError | None:
        if text != self.last_failure:
            logger.warning("A request failed, and is left for the next run: %s", text)
        self.last_failure = text
        if in_a_row < MOST_FAILURES + self.num_concurrent:
            return None
        return ServerError(
            f"{in_a_row} requests in a row failed at {self.base_url}, the last with: {text}\n"
            "Finished answers are saved. Check base_url, model and the settings that it names, "
            "then run the same command again."
        )

    def _refusal(self, status: int, text: str) -> Exception:
        said = f"status {status}, {self._safe(text)}"
        # OpenAI also answers so if a model gives no log-probabilities.
        is_forbidden = status == 403 and not self._has_answered and "logprobs" not in text
        if status == 401 or is_forbidden:
            fix = f"Check {KEY}" if self._key else f"Set {KEY}"
            return ServerError(f"{self.base_url} refuses the key ({said}). {fix}.")
        if status in (404, 405) or 300 <= status < 400:
            return ServerError(
                f"{self.base_url} does not serve {self.model} at /chat/completions ({said}). Check "
                "model, and base_url, which mostly ends in /v1. A redirect is not followed."
            )
        return FailedRequestError(said, status)

    def _safe(self, said: object) -> str:
        """Servers repeat the key in their complaints."""
        text = str(said)
        for key in filter(None, (self._key, *secrets_in(self.extra_body))):
            text = text.replace(key, "[key]").replace(json.dumps(key)[1:-1], "[key]")
        return printable(text[:300])


def _work(waiting: deque[K], work: Callable[[K], T], results: SimpleQueue) -> None:
    while True:
        try:
            key = waiting.popleft()
        except IndexError:
            results.put(None)
            return
        try:
            results.put((key, work(key)))
        except Exception as error:  # The caller's thread raises it, or counts it as a failure.
            if not isinstance(error, BadCompletionError):
                waiting.clear()
            results.put((key, error))


def _checked_address(given: object) -> str:
    example = "as in base_url=http://127.0.0.1:8000/v1"
    try:
        parts = urlsplit(str(given))
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UspaceError(f"Give the server's whole address, {example}. It has no default.")
    if parts.username or parts.password or parts.query:
        raise UspaceError(
            f"lm-eval stores base_url, so it must hold no secret or query. Use {KEY}."
        )
    # lm-eval's own client takes the whole path.
    return str(given).rstrip("/").removesuffix("/chat/completions")


def _client(base_url: str, key: str, timeout: float, max_retries: int) -> Any:
    if find_spec("openai") is None:
        raise UspaceError(
            "A server needs the openai package. Install this package with its extra, as in "
            "pip install '.[openai]'."
        )
    if not (key.isascii() and key.isprintable()):
        raise UspaceError(f"{KEY} holds a character that no key has. Set it again.")
    import openai

    # A proxy from the environment cannot reach this machine's own servers.
    is_local = urlsplit(base_url).hostname in _LOOPBACK
    return openai.OpenAI(
        base_url=base_url,
        api_key=key or "none",  # Local servers need none, but the client does.
        timeout=openai.Timeout(timeout, connect=min(timeout, 10)),
        max_retries=max_retries,
        http_client=openai.DefaultHttpxClient(follow_redirects=False, trust_env=not is_local),
    )
