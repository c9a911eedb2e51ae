"""A gate: from one answer's scores to "keep it" or "hand it to a person". It needs no torch."""

import json
import logging
import math
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from lm_eval_uspace.analysis.stats.logistic import Logistic, with_log_length
from lm_eval_uspace.console import OnceLogger, show_messages
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json, digest, write_json
from lm_eval_uspace.scores.registry import Origin
from lm_eval_uspace.store.trace import STATUSES
from lm_eval_uspace.words import flattened

FORMAT = 1
MOST_BYTES = 2**24
# These leave an answer's scores as they are. What a budget changes is seen to by `longest`.
_NO_MATTER = ("engine.", "generation.budgets.", "extras_sha256")
_LENS_SCORES = {"a_cone", "ulens"}


class Gate:
    """What `uspace calibrate` wrote. `fields` is the file's content."""

    def __init__(self, fields: Json) -> None:
        self.fields = fields
        self._names: list[str] = list(fields["scores"])
        self._signs = [-1 if name in fields["confidence"] else 1 for name in self._names]
        fit = fields["fit"]
        arrays = [np.array(fit[name], np.float64) for name in ("mean", "scale", "weights")]
        self._fit = Logistic(arrays[0], arrays[1], arrays[2], float(fit["intercept"]))
        self._threshold = -math.inf if fields["threshold"] is None else float(fields["threshold"])
        self._longest = float(fields["longest"] or math.inf)
        self._log = OnceLogger(__name__)

    def probability(self, scores: Any) -> float:
        """The chance that the answer is wrong.

        Args:
            scores: A reply of `ask`, or its `scores`. Or a dict by name that includes `length`,
                with the values as the table had them.

        Returns:
            From 0 to 1. NaN for an unfinished answer, or one with a missing or infinite score.
        """
        scores = getattr(scores, "scores", scores)
        if not hasattr(scores, "items"):
            raise UspaceError(
                f"A gate takes one reply, or one dict of scores, and not a {type(scores).__name__}."
            )
        if origin := getattr(scores, "origin", None):
            self._check(origin)
        given = {str(name).strip().lower(): value for name, value in scores.items()}
        if absent := [name for name in (*self._names, "length") if name.lower() not in given]:
            self._log.warning(f"The gate defers for want of {', '.join(absent)}.")
        *values, length = (_number(given.get(name.lower())) for name in (*self._names, "length"))
        is_finished = getattr(scores, "is_finished", True) and _is_answered(given.get("status"))
        if not is_finished or length > self._longest:
            return math.nan
        columns = [
            np.array([sign * value]) for sign, value in zip(self._signs, values, strict=True)
        ]
        return float(self._fit.probability(with_log_length(columns, np.array([length])))[0])

    def defers(self, scores: Any) -> bool:
        """Whether a person should see the answer.

        Args:
            scores: As for `probability`.

        Returns:
            True also wherever `probability` is NaN.
        """
        return not self.probability(scores) <= self._threshold

    def save(self, path: Path) -> None:
        write_json(path, {**self.fields, "format": FORMAT, "sha256": _checksum(self.fields)})

    def _check(self, origin: Origin) -> None:
        holds = self.fields["holds_for"]
        if differing := list(self._differences(origin)):
            self._log.warning(
                f"The gate was calibrated for {holds['model']}, but this reply of {origin.model} "
                f"differs in {', '.join(differing)}. Its risk does not hold here: use the same "
                "model and settings, or calibrate again.",
            )
        wordings = holds["wordings"]
        if wordings and not any(
            origin.asked.startswith(before) and origin.asked.endswith(after)
            for before, after in wordings
        ):
            wording = "...".join(wordings[0])
            self._log.log(
                logging.INFO, f"The gate holds for questions that are put as {wording!r}."
            )

    def _differences(self, origin: Origin) -> Iterator[str]:
        holds = self.fields["holds_for"]
        if holds["settings"] is None:  # A table has no more than a name.
            if Path(origin.model).name.lower() != Path(holds["model"]).name.lower():
                yield "its name"
            return
        ignored = _NO_MATTER + (() if _LENS_SCORES & set(self._names) else ("basis", "block"))
        ours, theirs = flattened(holds["settings"]), flattened(origin.settings)
        for name in sorted(ours.keys() | theirs.keys()):
            if ours.get(name) != theirs.get(name) and not name.startswith(ignored):
                yield name


def load_gate(path: str | PathLike[str]) -> Gate:
    """Open a gate that `uspace calibrate` wrote. It needs no model.

    Args:
        path: The JSON file.

    Returns:
        The gate, with `probability(scores)` and `defers(scores)`.
    """
    show_messages()
    file, fix = Path(path).expanduser(), "Restore it, or make it again with `uspace calibrate`."
    try:
        if file.stat().st_size > MOST_BYTES:
            raise ValueError("no gate is over 16 MiB")
        fields = json.loads(file.read_bytes())
        is_newer = fields["format"] > FORMAT
        if not is_newer:
            if fields["sha256"] != _checksum(fields):
                raise ValueError("what it decides by has changed, so its risk would not hold")
            return Gate(fields)
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UspaceError(f"Cannot read the gate {file}: {reason}. {fix}") from error
    raise UspaceError(f"The gate {file} is in format {fields['format']}. Upgrade lm-eval-uspace.")


def _checksum(fields: Json) -> str:
    """Other JSON tools write 1.0 as 1, which is no damage."""
    names = ("scores", "confidence", "fit", "threshold", "longest", "risk", "level", "holds_for")
    return digest(json.loads(json.dumps([fields[name] for name in names]), parse_int=float))


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def _is_answered(status: object) -> bool:
    """A row of items.csv has a status. Another table's column of that name is not ours."""
    return status not in STATUSES[1:] if isinstance(status, str) else True
