"""A chat completion that a program holds in memory, read just as a run would read it."""

from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.sources.chat.completion import (
    BadCompletionError,
    Completion,
    FailedRequestError,
    read_completion,
)
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.errors import UspaceError

_UNKNOWN_ITEM = Item("", "short", "", "", "")
_AS_IT_SHOWS = CompletionReader()


def is_completion(given: object) -> bool:
    """By its shape alone. A row of a table may have a column `choices` too, but no messages."""
    choices = given.get("choices") if isinstance(given, Mapping) else getattr(given, "choices", 0)
    return isinstance(choices, list) and not any(isinstance(one, str | float) for one in choices)


def live_trace(
    given: Any, reader: CompletionReader = _AS_IT_SHOWS, stops: Sequence[str] = ()
) -> Trace:
    """From a dict, or the `openai` library's object. A request that broke off is `missing`."""
    if not is_completion(given):
        raise UspaceError(
            f"This {type(given).__name__} is neither a trace nor a chat completion, which has "
            "`choices`. Pass a reply's `trace`, or all that the server sent."
        )
    try:
        completion = read_completion(_as_json(given)).checked_against([])
    except FailedRequestError as error:
        completion = Completion("", "stop", 0, problem=str(error))
    except BadCompletionError as error:
        raise UspaceError(
            f"Cannot read the reply: {error}. Pass one whole chat completion, not a streamed part."
        ) from error
    return reader.trace(completion, "", 0, _UNKNOWN_ITEM, stops)


def _as_json(given: Any) -> Any:
    """As pydantic's `model_dump`, which is slow on the many objects of the top lists."""
    if isinstance(given, list) and given and hasattr(given[0], "model_extra"):
        if hasattr(given[0], "top_logprobs"):
            return [
                _fields(entry) | {"top_logprobs": [*map(vars, entry.top_logprobs or ())]}
                for entry in given
            ]
        return [*map(_as_json, given)]
    if hasattr(given, "model_extra"):
        return {name: _as_json(value) for name, value in _fields(given).items()}
    return given


def _fields(model: Any) -> dict[str, Any]:
    """With those that only some servers send, such as `reasoning_content`."""
    return vars(model) | (model.model_extra or {})
