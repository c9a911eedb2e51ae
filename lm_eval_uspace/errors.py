"""The one exception that stands for a mistake that the user can mend."""

import difflib
from collections.abc import Iterable


class UspaceError(ValueError):
    """Bad input or settings. The message names the cause and the fix."""


def refuse_unknown(given: Iterable[str], known: Iterable[str], where: str) -> None:
    names = sorted(known)
    for name in given:
        if name not in names:
            close = difflib.get_close_matches(str(name), names, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Known keys: {', '.join(names)}."
            raise UspaceError(f"Unknown key {name!r} in {where}. {hint}")
