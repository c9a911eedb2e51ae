"""Convert the objects that the `openai` library returns back to the JSON that the server sent."""

from typing import Any


def as_json(value: Any) -> Any:
    """Convert the `openai` library's pydantic objects to dicts, and leave anything else as it is.

    pydantic's own `model_dump` does the same, but is slow here: each generated token has a
    *top list* of its 20 likeliest alternatives, and each of those is an object.
    """
    if _is_pydantic(value):
        return {name: as_json(field) for name, field in _fields(value).items()}
    # The library's lists hold one type of element, so the first stands for all.
    if isinstance(value, list) and value and _is_pydantic(value[0]):
        if hasattr(value[0], "top_logprobs"):  # This is the long list with an entry for each token.
            return [_token_entry_as_json(entry) for entry in value]
        return [as_json(element) for element in value]
    return value


def _token_entry_as_json(entry: Any) -> dict[str, Any]:
    """Convert one token's entry, without recursing into the flat objects of its top list."""
    candidates = [vars(candidate) for candidate in entry.top_logprobs or ()]
    return _fields(entry) | {"top_logprobs": candidates}


def _is_pydantic(value: object) -> bool:
    # Every pydantic object has this attribute, which holds the fields that its class lacks.
    return hasattr(value, "model_extra")


def _fields(model: Any) -> dict[str, Any]:
    """Return a pydantic object's fields, with undeclared ones such as `reasoning_content`."""
    return vars(model) | (model.model_extra or {})
