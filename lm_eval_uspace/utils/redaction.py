"""Keys among a request's own fields. They are sent to the server, and written nowhere."""

import re
from collections.abc import Iterator
from typing import Any

from lm_eval_uspace.utils.files import digest

HIDDEN = "[hidden"
"""How a text that was taken out begins."""
_KEY_NAME = re.compile(
    r"secret|passw|auth(?!or(?!iz))|credential|signature|cookie|jwt"
    r"|( |api.?|access.?|bearer.?|session.?|hf.?)(key|token)s?( |$)",
    re.IGNORECASE,
)
_KEY_VALUE = re.compile(r"(sk-|Bearer |eyJ).+")
_DOUBTFUL_NAME = re.compile("key|token", re.IGNORECASE)
_DOUBTFUL_VALUE = re.compile(
    r"(?=.*\d)[\w+=-]{24,}|.*(://[^/@]+@|(key|token|sig|secret|password|pwd)=).+", re.IGNORECASE
)


def hide_secrets(value: Any, name: str = "") -> Any:
    """A copy of a JSON value, without the texts that are named or look like keys.

    A new key must not start a new run. But a text that only may be a key can as well be a
    setting, such as an adapter's name, so a short hash still tells its values apart.
    """
    if isinstance(value, dict):
        return {key: hide_secrets(one, f"{name} {key}") for key, one in value.items()}
    if isinstance(value, list):
        return [hide_secrets(one, name) for one in value]
    if not isinstance(value, str) or value.startswith(HIDDEN):
        return value
    if _KEY_NAME.search(name) or _KEY_VALUE.fullmatch(value):
        return f"{HIDDEN}]"
    if _DOUBTFUL_NAME.search(name) or _DOUBTFUL_VALUE.fullmatch(value):
        return f"{HIDDEN} {digest(value)[:8]}]"
    return value


def secrets_in(value: Any) -> Iterator[str]:
    """The texts that `hide_secrets` takes out."""

    def differing(whole: Any, shown: Any) -> Iterator[str]:
        if isinstance(whole, dict | list):
            for key in whole if isinstance(whole, dict) else range(len(whole)):
                yield from differing(whole[key], shown[key])
        elif whole and whole != shown:
            yield whole

    return differing(value, hide_secrets(value))


def without_secrets(model_args: dict[str, Any]) -> dict[str, Any]:
    """Model arguments as they may be stored."""
    return {k: hide_secrets(v) if k == "extra_body" else v for k, v in model_args.items()}


class PrintedWithoutSecrets(dict[str, Any]):
    """For `extra_body`, as lm-eval prints the model's arguments to its log and above its table."""

    def __repr__(self) -> str:
        return repr(hide_secrets(self))
