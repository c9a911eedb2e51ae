"""Turn a chat completion that a user's program holds in memory into a trace.

`lm_eval_uspace.score` and a gate both accept such a completion in place of a trace. The completion
is parsed exactly as during a run. A server's *response* has one *choice* for each answer that the
request asked for, and each choice becomes a trace.

An answer has *bare zeros* if all its log-probabilities are 0 and come without alternative tokens.
Some servers send such zeros as placeholders, so they are normally discarded. They can be real in an
answer of one or two words, such as "B", where the model may be certain of every token.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.sources.chat.completion import BadCompletionError, Completion
from lm_eval_uspace.sources.chat.openai_objects import as_json
from lm_eval_uspace.sources.chat.parsing import read_choices
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.errors import UspaceError

# A trace needs an item, but a completion does not say what was asked.
_UNKNOWN_ITEM = Item(id="", kind="short", question="", prompt="", gold="")
# Without arguments, a reader detects in each completion whether and where the model thought.
_DEFAULT_READER = CompletionReader()


def is_completion(value: object) -> bool:
    """Return whether a dict or object looks like a server's response.

    A response has a list named `choices` or `output`. A row of a user's table can have such a list
    too, as in `{"choices": ["Paris", "Rome"]}`. A string or a number in the list marks it as a row.
    """
    for name in ("choices", "output"):  # OpenAI's Responses API has `output`.
        parts = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
        if isinstance(parts, list):
            is_table_row = any(isinstance(part, str | int | float) for part in parts)
            return not is_table_row
    return False


def live_trace(
    response: Any, reader: CompletionReader = _DEFAULT_READER, stops: Sequence[str] = ()
) -> Trace:
    """Build the trace of a response that has one choice. The arguments are as in `live_traces`."""
    traces = live_traces(response, reader, stops)
    if len(traces) > 1:
        raise UspaceError(
            f"Cannot read the response: it has {len(traces)} choices, but only one can be "
            "scored. Ask with n=1, or save the response and use `uspace import`."
        )
    return traces[0]


def live_traces(
    response: Any,
    reader: CompletionReader = _DEFAULT_READER,
    stops: Sequence[str] = (),
    *,
    trusts_zeros: bool = False,
) -> list[Trace]:
    """Build a trace for each choice of a response. A broken-off choice gets the status `missing`.

    Args:
        response: What the server sent, as a dict or as the `openai` library's object.
        reader: Says how to split the thinking from the answer.
        stops: The stop strings at which the answer is cut.
        trusts_zeros: Whether to keep the bare zeros of an answer of one or two words. Pass False if
            the request asked for alternative tokens, since real zeros would have come with them.
    """
    if not is_completion(response):
        raise UspaceError(
            f"This {type(response).__name__} is neither a trace nor a chat completion, which has "
            "`choices`. Pass a reply's `trace`, or the server's whole response."
        )
    try:
        outcomes = read_choices(as_json(response))
    except BadCompletionError as error:
        raise UspaceError(
            f"Cannot read the response: {error}. Pass one whole chat completion, not a streamed "
            "part."
        ) from error

    traces = []
    for outcome in outcomes:
        if isinstance(outcome, Completion):
            # Mark the completion as unusable if the server seems to have cut its prompt. The sent
            # messages are unknown here, so the check uses only what the server reported.
            completion = outcome.with_context_checked(messages=[])
            if trusts_zeros:
                completion = completion.with_zeros_trusted()
        else:
            # `outcome` is the error of a choice that broke off. Setting `problem` gives the trace
            # the status `missing`. The other three values are placeholders.
            completion = Completion(content="", finish="stop", length=0, problem=str(outcome))
        # The completion belongs to no run, so its task, seed and item are placeholders.
        traces.append(reader.trace(completion, task="", seed=0, item=_UNKNOWN_ITEM, stops=stops))
    return traces
