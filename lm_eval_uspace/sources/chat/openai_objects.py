"""Convert the objects that the `openai` library returns back to the JSON that the server sent."""

from typing import Any


def as_json(value: Any) -> Any:
    """Convert the `openai` library's pydantic objects to dicts, and leave anything else as it is.

    pydantic's `model_dump` does the same, but is slow on a response with so many objects: each
    generated token has one for each of its 20 likeliest alternatives, in the list `top_logprobs`.
    """
    if _is_pydantic(value):
        return {name: as_json(field) for name, field in _fields(value).items()}
    # All elements of one of the library's lists have the same type, so checking one is enough.
    if isinstance(value, list) and value and _is_pydantic(value[0]):
        is_list_of_tokens = hasattr(value[0], "top_logprobs")
        if is_list_of_tokens:
            return [_token_entry_as_json(entry) for entry in value]
        return [as_json(element) for element in value]
    return value


def _token_entry_as_json(entry: Any) -> dict[str, Any]:
    """Convert the entry of one generated token, faster than `as_json` would.

    An alternative contains no nested pydantic objects, so `vars` converts it without recursion.
    """
    # `top_logprobs` is None if the server sent no alternatives.
    alternatives = [vars(alternative) for alternative in entry.top_logprobs or ()]
    return _fields(entry) | {"top_logprobs": alternatives}


def _is_pydantic(value: object) -> bool:
    # Every pydantic object has this attribute. It holds any fields that the server sent but the
    # class does not declare.
    return hasattr(value, "model_extra")


def _fields(value: Any) -> dict[str, Any]:
    """Return a pydantic object's fields, including undeclared ones like `reasoning_content`."""
    return vars(value) | (value.model_extra or {})
