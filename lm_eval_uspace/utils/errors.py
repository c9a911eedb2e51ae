"""The exception for a mistake that the user can fix, and a check for misspelt keys."""

import difflib
from collections.abc import Iterable

from lm_eval_uspace.utils.formatting import without_control_codes


class UspaceError(ValueError):
    """An error in the user's input or settings. The message names the cause and the fix."""

    def __str__(self) -> str:
        # The message may quote text from a file or a server. Control characters in that text, such
        # as ANSI escape codes, must not reach the user's terminal.
        return without_control_codes(super().__str__())


def refuse_unknown_keys(keys: Iterable[str], known: Iterable[str], where: str) -> None:
    """Raise a `UspaceError` for the first key that is not known, and suggest the nearest known one.

    Args:
        keys: The keys that the user gave.
        known: The keys that are allowed.
        where: Where the user gave them, for the message, such as "--gen_kwargs".
    """
    known_keys = sorted(known)
    for key in keys:
        if key in known_keys:
            continue
        key_text = str(key)  # Despite the annotation, a key from a YAML file can be a number.
        nearest = difflib.get_close_matches(key_text, known_keys, n=1)  # Empty if none is similar.
        hint = f"Did you mean {nearest[0]}?" if nearest else f"Known keys: {', '.join(known_keys)}."
        raise UspaceError(f"Unknown key {key!r} in {where}. {hint}")
