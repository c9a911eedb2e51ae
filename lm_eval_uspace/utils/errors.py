"""The one exception that stands for a mistake that the user can mend."""

import difflib
from collections.abc import Iterable

from lm_eval_uspace.utils.formatting import without_escapes


class UspaceError(ValueError):
    """Bad input or settings. The message names the cause and the fix."""

    def __str__(self) -> str:
        return without_escapes(super().__str__())  # It may quote a file or a server.


def refuse_unknown(given: Iterable[str], known: Iterable[str], where: str) -> None:
    names = sorted(known)
    for name in given:
        if name not in names:
            close = difflib.get_close_matches(str(name), names, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Known keys: {', '.join(names)}."
            raise UspaceError(f"Unknown key {name!r} in {where}. {hint}")
