"""Convert the responses of /v1/responses and /v1/completions to the shape of a chat completion.

Every response passes through `as_chat_completion` before it is parsed, so the parser in
`dialects.py` handles only the shape of /v1/chat/completions:

    {"choices": [{"message": ..., "logprobs": ..., "finish_reason": ...}], "usage": ...}
"""

from lm_eval_uspace.utils.files import Json


def as_chat_completion(response: Json) -> Json:
    """Return a response of any of the three endpoints as a chat completion."""
    is_responses_api = "choices" not in response and isinstance(response.get("output"), list)
    if is_responses_api:
        return _from_responses_api(response)
    usage = response.get("usage") or {}
    choices = [_with_message(choice, usage) for choice in response["choices"]]
    return {**response, "choices": choices}


def _with_message(choice: Json, usage: Json) -> Json:
    """Convert a choice of /v1/completions, which has a `text`, to one that has a `message`.

    The log-probabilities stay in the format of /v1/completions. The parser already reads that
    format, since some chat servers use it too. A chat completion's choice is returned unchanged.
    """
    if choice.get("message") or "text" not in choice:
        return choice
    text = choice["text"]
    logprobs = choice.get("logprobs") or {}

    # `logprobs` holds parallel lists with an entry for each token, such as `tokens` and
    # `token_logprobs`. A list that the server did not fill is empty or null.
    token_logprobs = logprobs.get("token_logprobs") or []
    # If the request had `echo=True`, the text and the lists begin with the prompt. We detect this
    # from the prompt's first token, which has no log-probability because no token precedes it.
    starts_with_prompt = bool(token_logprobs) and token_logprobs[0] is None
    # If the server does not give the prompt's length, the prompt has to stay in the text.
    prompt_length = usage.get("prompt_tokens") or 0
    can_remove_prompt = 0 < prompt_length < len(token_logprobs)  # Some tokens must remain.
    if starts_with_prompt and can_remove_prompt:
        logprobs = {name: values[prompt_length:] for name, values in logprobs.items() if values}
        text = "".join(logprobs["tokens"])
    return {**choice, "message": {"content": text}, "logprobs": logprobs}


def _from_responses_api(response: Json) -> Json:
    """Convert a response of the Responses API, whose `output` lists thinking and messages."""
    # Each entry of `output` may have a `content`: a list of *parts*, each with a type and a text.
    # An entry may also have a `summary` of the thinking. We ignore the summary, because it is not
    # the text that the model generated while it thought.
    parts: list[Json] = []
    for output_item in response["output"]:
        parts += output_item.get("content") or []
    answer_parts = [part for part in parts if part["type"] == "output_text"]
    thinking_texts = [part["text"] for part in parts if part["type"] == "reasoning_text"]
    refusals = [part["refusal"] for part in parts if part["type"] == "refusal"]

    logprob_entries: list[Json] = []  # One for each token of the answer.
    for part in answer_parts:
        logprob_entries += part.get("logprobs") or []
    message = {
        # The parts need not be joined: a chat message's content may be a list of parts too.
        "content": answer_parts,
        "reasoning": "".join(thinking_texts) or None,  # None means that no thinking was sent.
        "refusal": "".join(refusals),
    }
    choice = {
        "message": message,
        "logprobs": {"content": logprob_entries},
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
    return response.get("status")  # Usually `completed`, which the parser reads as `stop`.
