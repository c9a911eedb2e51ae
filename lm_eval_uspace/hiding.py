"""Keys among a request's own fields. They are sent to the server, and written nowhere."""

import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "[hidden]"
_NAME = re.compile(r"key|token|secret|passw|auth|credential|signature|cookie", re.IGNORECASE)
_VALUE = re.compile(r"(sk-|Bearer ).+|(?=.*\d)[\w+=-]{24,}")


def hide_secrets(value: Any, name: str = "") -> Any:
    """A copy of a JSON value, without the texts that are named or look like keys."""
    if isinstance(value, dict):
        return {key: hide_secrets(one, f"{name} {key}") for key, one in value.items()}
    if isinstance(value, list):
        return [hide_secrets(one, name) for one in value]
    is_secret = isinstance(value, str) and (_NAME.search(name) or _VALUE.fullmatch(value))
    return HIDDEN if is_secret else value


def secrets_in(value: Any) -> Iterator[str]:
    """The texts that `hide_secrets` takes out."""

    def differing(whole: Any, shown: Any) -> Iterator[str]:
        if isinstance(whole, dict | list):
            for key in whole if isinstance(whole, dict) else range(len(whole)):
                yield from differing(whole[key], shown[key])
        elif whole and shown == HIDDEN:
            yield whole

    return differing(value, hide_secrets(value))


def without_secrets(model_args: dict[str, Any]) -> dict[str, Any]:
    """Model arguments as they may be stored."""
    return {k: hide_secrets(v) if k == "extra_body" else v for k, v in model_args.items()}
