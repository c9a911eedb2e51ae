"""Convert the responses of /v1/responses and /v1/completions to the shape of a chat completion.

`read_dialect` calls `as_chat_completion` first, so that all later code knows only one shape:

    {"choices": [{"message": ..., "logprobs": ..., "finish_reason": ...}], "usage": ...}
"""

from lm_eval_uspace.utils.files import Json


def as_chat_completion(response: Json) -> Json:
    """Return a response of any of the three endpoints as a chat completion."""
    if "choices" not in response and isinstance(response.get("output"), list):
        return _from_responses_api(response)
    usage = response.get("usage") or {}
    choices = [_with_message(choice, usage) for choice in response["choices"]]
    return {**response, "choices": choices}


def _with_message(choice: Json, usage: Json) -> Json:
    """Return a choice with a `message`. A choice of /v1/completions has a `text` in its place."""
    if choice.get("message") or "text" not in choice:
        return choice
    text = choice["text"]
    logprobs = choice.get("logprobs") or {}

    # With `echo=True`, the text and the lists begin with the prompt. The sign of that is a first
    # token without a log-probability, as nothing came before it.
    values = logprobs.get("token_logprobs") or []
    prompt_length = usage.get("prompt_tokens") or 0
    starts_with_prompt = bool(values) and values[0] is None
    if starts_with_prompt and prompt_length > 0 and len(values) > prompt_length:
        # Each value of `logprobs` is a list with an entry for each token, or is empty or null.
        logprobs = {name: column[prompt_length:] for name, column in logprobs.items() if column}
        text = "".join(logprobs["tokens"])
    return {**choice, "message": {"content": text}, "logprobs": logprobs}


def _from_responses_api(response: Json) -> Json:
    """Convert a response of the Responses API, whose `output` lists thinking and messages."""
    # The kinds of part are `output_text`, `refusal` and `reasoning_text`. A `summary` of the
    # thinking is left out, since the model did not generate that text.
    parts: list[Json] = []
    for output_item in response["output"]:
        parts += output_item.get("content") or []
    answer_parts = [part for part in parts if part["type"] == "output_text"]
    thinking_texts = [part["text"] for part in parts if part["type"] == "reasoning_text"]
    refusals = [part["refusal"] for part in parts if part["type"] == "refusal"]

    entries: list[Json] = []  # One for each token of the answer, with its log-probability.
    for part in answer_parts:
        entries += part.get("logprobs") or []
    message = {
        # A chat message's content may be a list of parts too. `read_dialect` joins their texts.
        "content": answer_parts,
        "reasoning": "".join(thinking_texts) or None,
        "refusal": "".join(refusals),
    }
    choice = {
        "message": message,
        "logprobs": {"content": entries},
        "finish_reason": _finish_reason(response),
    }
    usage = response.get("usage") or {}
    return {
        **response,
        "choices": [choice],
        "usage": {
            "prompt_tokens": usage.get("input_tokens"),
            "prompt_tokens_details": usage.get("input_tokens_details"),
            "completion_tokens": usage.get("output_tokens"),
            "completion_tokens_details": usage.get("output_tokens_details"),
            "total_tokens": usage.get("total_tokens"),
        },
    }


def _finish_reason(response: Json) -> str | None:
    """Return why a response of the Responses API ended, such as `max_output_tokens`."""
    why_incomplete = (response.get("incomplete_details") or {}).get("reason")
    if why_incomplete:
        return str(why_incomplete)
    # If the last entry of `output` has a type such as `function_call`, the model has called a tool
    # and has not answered yet. The API still gives the status `completed`, so we override that.
    output = response["output"]
    if output and str(output[-1].get("type")).endswith("_call"):
        return "tool_calls"
    return response.get("status")
