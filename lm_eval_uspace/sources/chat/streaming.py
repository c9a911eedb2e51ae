"""Join the chunks of a streamed chat completion into one ordinary chat completion.

A chunk has the shape of a chat completion, but each choice has a `delta` in place of its `message`.
Texts, log-probabilities and token ids arrive piece by piece. The finish reason and `usage` arrive
at the end. The result is read like any other completion.
"""

import json
from collections.abc import Iterable
from typing import Any

from lm_eval_uspace.sources.chat.openai_objects import as_json
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

# The fields in which the servers vLLM and SGLang list the ids of a chunk's new tokens.
_TOKEN_ID_FIELDS = ("token_ids", "response_token_ids")


def join_chunks(chunks: Iterable[Any]) -> Json:
    """Join the chunks of a streamed chat completion, for use with a gate or `score()`.

    Args:
        chunks: Every chunk that the server sent with `stream=True`, in order, as dicts or as the
            `openai` library's objects. Request them with `stream_options={"include_usage": True}`,
            so that the last chunk gives the number of tokens.

    Returns:
        The chat completion, as a dict. If the stream broke off, its `finish_reason` is "error".
        Scoring such a completion gives the status `missing`.
    """
    completion: Json = {}
    choices: dict[int, Json] = {}
    for sent_chunk in chunks:
        chunk = as_json(sent_chunk)
        if not isinstance(chunk, dict):
            raise UspaceError(
                f"Cannot join a {type(sent_chunk).__name__}. Pass the list of all chunks of a chat "
                "completion, and not their texts."
            )
        # Keep the last non-empty value of each field, such as `model` or `usage`. Some servers
        # repeat `usage` in each chunk, and the last chunk then has the totals. The field `choices`
        # is copied too, but is replaced at the end by the joined choices.
        completion.update({name: value for name, value in chunk.items() if value})
        for chunk_choice in chunk.get("choices") or ():
            # `index` distinguishes the answers, if the request asked for more than one.
            index = chunk_choice.get("index") or 0
            _extend_choice(choices.setdefault(index, _empty_choice()), chunk_choice)

    # A stream without any choice gets an empty one, which the loop marks as an error.
    whole_choices = list(choices.values()) or [_empty_choice()]
    for choice in whole_choices:
        # The stream broke off if a chunk reported an error, or if no finish reason ever arrived.
        if completion.get("error") or not choice.get("finish_reason"):
            choice["finish_reason"] = "error"
    return completion | {"object": "chat.completion", "choices": whole_choices}


def read_event_stream(body: bytes) -> Json:
    """Return the chat completion in a body of server-sent events, with a chunk on each data line.

    Raises:
        ValueError: If a data line is not a valid chunk, for example because it was cut off.
    """
    data_lines = [line for line in body.splitlines() if line.startswith(b"data:")]
    payloads = [line.removeprefix(b"data:") for line in data_lines]
    # The line `data: [DONE]` marks the end of the stream, and is not JSON.
    chunks = (json.loads(payload) for payload in payloads if payload.strip() != b"[DONE]")
    try:
        return join_chunks(chunks)
    except (UspaceError, TypeError, AttributeError) as error:  # Valid JSON of the wrong shape.
        raise ValueError(f"it is not a streamed chat completion ({error})") from error


def _empty_choice() -> Json:
    """Return a choice to which no chunk has added anything yet."""
    return {"message": {"role": "assistant"}, "logprobs": {}}


def _extend_choice(choice: Json, chunk_choice: Json) -> None:
    """Add one chunk's `chunk_choice` to the `choice` that has been joined so far, in place."""
    for name, value in chunk_choice.items():
        if value is None:
            continue
        if name == "delta":
            # `_empty_choice` has set `role`. Appending it would give "assistantassistant".
            new_texts = {key: text for key, text in value.items() if key != "role"}
            _append_fields(choice["message"], new_texts)
        elif name == "logprobs":
            _append_fields(choice["logprobs"], value)
        elif name in _TOKEN_ID_FIELDS:
            _append_fields(choice, {name: value})
        else:
            choice[name] = value


def _append_fields(whole: Json, pieces: Json) -> None:
    """Append each text or list in `pieces` to the one of the same name in `whole`, in place.

    A piece of any other type, such as None, is ignored.
    """
    for name, piece in pieces.items():
        earlier = whole.get(name)
        # A field's pieces usually all have one type. But Mistral's server sends `content` as a
        # string in some chunks, and as a list of parts in others. `_as_parts` then converts the
        # strings, and the result is a list.
        if isinstance(piece, list):
            if earlier is None:
                whole[name] = []
            elif not isinstance(earlier, list):
                whole[name] = _as_parts(earlier)
            whole[name].extend(piece)
        elif isinstance(piece, str):
            if isinstance(earlier, list):
                earlier.extend(_as_parts(piece))
            else:
                whole[name] = (earlier or "") + piece


def _as_parts(text: str) -> list[Json]:
    """Return a text as a list with one content part, or [] if the text is empty."""
    return [{"type": "text", "text": text}] if text else []
