"""Find secrets, such as API keys, in a server's settings, and hide them.

The model argument `extra_body` is a JSON object of extra fields for every request to a chat
server, and users may put credentials in it. Those must be sent to the server, but never be
printed or stored. A secret is recognised by its field's name or by its value's format.
"""

import re
from collections.abc import Iterator
from typing import Any

from lm_eval_uspace.utils.files import digest

HIDDEN_PREFIX = "[hidden"
"""The start of both placeholders for a hidden value: "[hidden]" and "[hidden 0a1b2c3d]"."""

# A value's *path* lists the names of the fields that enclose it, each with a space before it. In
# {"headers": {"api_key": "abc"}}, the value "abc" has the path " headers api_key".
#
# A value is certainly a secret if this pattern occurs in its path. `[ ]` matches the space between
# names, and `.?` a separator such as "_". "jwt" is JSON Web Token, and "hf" is Hugging Face.
_SECRET_NAME = re.compile(
    r"""
      secret | passw | credential | signature | cookie | jwt
    | auth(?!or(?!iz))      # "auth" and "authorization", but not "author".
    # "key" or "token" at the end of a name, alone or after one of these words. This matches
    # "token" and "api_key", but not "max_tokens".
    | ([ ] | api.? | access.? | bearer.? | session.? | hf.?) (key|token)s? ([ ]|$)
    """,
    re.IGNORECASE | re.VERBOSE,
)
# An OpenAI key (sk-), the value of an Authorization header (Bearer), or a JSON Web Token (eyJ).
_SECRET_VALUE = re.compile(r"(sk-|Bearer |eyJ).+")
# A name that may mark a secret, but also occurs in harmless settings such as "stop_token".
_POSSIBLE_SECRET_NAME = re.compile("key|token", re.IGNORECASE)
# A value that may be a secret. The "long word" can contain +, = and -, to match base64 and UUIDs.
_POSSIBLE_SECRET_VALUE = re.compile(
    r"""
      (?=.*\d) [\w+=-]{24,}                            # A long word that has a digit.
    | .* ( ://[^/@]+@                                  # A URL with a login: "https://me:pw@host".
         | (key|token|sig|secret|password|pwd)=        # A parameter: "https://host?sig=abc".
         ) .+
    """,
    re.IGNORECASE | re.VERBOSE,
)


def hide_secrets(value: Any, path: str = "") -> Any:
    """Return a copy of a JSON value with a placeholder for each string that may be a secret.

    The copy becomes part of a run's fingerprint. A string that is certainly a secret becomes
    "[hidden]", so that changing an API key does not start a new run. A string that only might be a
    secret could instead be a setting that changes the answers, such as a LoRA adapter's name. Its
    placeholder includes a short hash of the string, so that a different setting starts a new run.

    Args:
        value: The JSON value.
        path: The names of the fields that enclose `value`, each with a space before it.
    """
    if isinstance(value, dict):
        return {name: hide_secrets(child, f"{path} {name}") for name, child in value.items()}
    if isinstance(value, list):
        return [hide_secrets(child, path) for child in value]
    # Only strings are hidden. A placeholder stays as it is, so that hiding twice changes nothing.
    if not isinstance(value, str) or value.startswith(HIDDEN_PREFIX):
        return value
    if _SECRET_NAME.search(path) or _SECRET_VALUE.fullmatch(value):
        return f"{HIDDEN_PREFIX}]"
    if _POSSIBLE_SECRET_NAME.search(path) or _POSSIBLE_SECRET_VALUE.fullmatch(value):
        return f"{HIDDEN_PREFIX} {digest(value)[:8]}]"
    return value


def secrets_in(value: Any) -> Iterator[str]:
    """Yield the strings in a JSON value that `hide_secrets` would hide."""
    return _changed_strings(value, hide_secrets(value))


def _changed_strings(original: Any, redacted: Any) -> Iterator[str]:
    """Walk two JSON values of the same shape, and yield the non-empty strings that were changed."""
    if isinstance(original, dict):
        for name, child in original.items():
            yield from _changed_strings(child, redacted[name])
    elif isinstance(original, list):
        for child, redacted_child in zip(original, redacted, strict=True):
            yield from _changed_strings(child, redacted_child)
    # Skip an empty secret. Callers search texts for each secret, and "" would match everywhere.
    elif original and original != redacted:
        yield original


def without_secrets(model_args: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the model's arguments that is safe to store, with `extra_body` redacted.

    Arguments such as `api_key` need no redaction, because the server source refuses them.
    """
    redacted = dict(model_args)
    if "extra_body" in redacted:
        redacted["extra_body"] = hide_secrets(redacted["extra_body"])
    return redacted


class PrintedWithoutSecrets(dict[str, Any]):
    """A dict that keeps its secrets, but hides them when it is printed.

    It wraps `extra_body`, because lm-eval prints the model's arguments in its log and its table.
    """

    def __repr__(self) -> str:
        return repr(hide_secrets(self))
