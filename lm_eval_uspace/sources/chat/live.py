"""Turn a chat completion that a user's program holds in memory into a trace.

`score` and a gate accept such a completion in place of a trace. It is read exactly as a run would
read it.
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
# This reader detects the thinking from each completion itself.
_DEFAULT_READER = CompletionReader()


def is_completion(value: object) -> bool:
    """Return whether a dict or object has the shape of a server's response, of any endpoint.

    A row of a table may have a column `choices` or `output` too, but with texts or numbers in it.
    """
    for name in ("choices", "output"):  # The Responses API has `output`.
        parts = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
        if isinstance(parts, list):
            # A response's list holds dicts or objects. A row's holds option texts or scores.
            return not any(isinstance(part, str | float) for part in parts)
    return False


def live_trace(
    response: Any, reader: CompletionReader = _DEFAULT_READER, stops: Sequence[str] = ()
) -> Trace:
    """Build the trace of a response that has one choice. The arguments are as in `live_traces`."""
    traces = live_traces(response, reader, stops)
    if len(traces) > 1:
        raise UspaceError(
            f"Cannot read the reply: it has {len(traces)} choices, and a score belongs to one. "
            "Ask with n=1, or save the reply and use `uspace import`."
        )
    return traces[0]


def live_traces(
    response: Any,
    reader: CompletionReader = _DEFAULT_READER,
    stops: Sequence[str] = (),
    *,
    trusts_zeros: bool = False,
) -> list[Trace]:
    """Build a trace for each choice of a response. One that broke off gets the status `missing`.

    Args:
        response: What the server sent, as a dict or as the `openai` library's object.
        reader: Says how to split the thinking from the answer.
        stops: The stop strings at which the answer is cut.
        trusts_zeros: Whether the server is known to give real log-probabilities, and was asked
            for no alternative tokens (`top_logprobs`). If a short answer's log-probabilities are
            all 0, the model was then certain of it. Otherwise such zeros count as placeholders.
    """
    if not is_completion(response):
        raise UspaceError(
            f"This {type(response).__name__} is neither a trace nor a chat completion, which has "
            "`choices`. Pass a reply's `trace`, or all that the server sent."
        )
    try:
        outcomes = read_choices(as_json(response))
    except BadCompletionError as error:
        raise UspaceError(
            f"Cannot read the reply: {error}. Pass one whole chat completion, not a streamed part."
        ) from error

    traces = []
    for outcome in outcomes:
        if isinstance(outcome, Completion):
            # `with_context_checked` marks a completion whose prompt the server has cut. The
            # messages are unknown here, but a token count that just fills Ollama's context shows
            # that by itself.
            completion = outcome.with_context_checked(messages=[])
            if trusts_zeros:
                completion = completion.with_zeros_trusted()
        else:
            # `outcome` is the error of a choice that broke off. A `problem` gives the status
            # `missing`, whatever `finish` says.
            completion = Completion(content="", finish="stop", length=0, problem=str(outcome))
        traces.append(reader.trace(completion, task="", seed=0, item=_UNKNOWN_ITEM, stops=stops))
    return traces
