"""A gate: from one answer's scores to "keep it" or "hand it to a person". It needs no torch."""

import json
import math
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lm_eval_uspace.analysis.gate_conditions import GateConditions
from lm_eval_uspace.analysis.stats.logistic import Logistic, with_log_length
from lm_eval_uspace.api.reply import Reply
from lm_eval_uspace.data.prompts import fill_wording
from lm_eval_uspace.scores.registry import SCORES, Scores, score
from lm_eval_uspace.sources.chat.live import is_completion, live_trace
from lm_eval_uspace.store import legacy
from lm_eval_uspace.store.trace import MISSING, STATUSES, AnswerOrigin, Trace
from lm_eval_uspace.utils.console import OnceLogger, show_messages
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest, write_json
from lm_eval_uspace.utils.formatting import join_with_and

FORMAT = 2
MOST_BYTES = 2**26
_FORMS = (
    "A gate takes one reply, trace or chat completion, one dict of scores, or a pandas DataFrame "
    "with a row for each answer"
)


class Decision(NamedTuple):
    """What a gate makes of one answer."""

    probability: float
    reason: str | None
    """Why it is deferred. None if it is kept."""


class Gate:
    """What `uspace calibrate` wrote. `fields` is the file's content."""

    def __init__(self, fields: Json) -> None:
        self.fields = fields
        self.names: list[str] = list(fields["scores"])
        """The scores that it reads, beside `length`."""
        self.promise = GateConditions(**fields["holds_for"])
        self._signs = [-1 if name in fields["confidence"] else 1 for name in self.names]
        fit = {name: np.array(value, np.float64) for name, value in fields["fit"].items()}
        self._fit = Logistic(
            fit["mean"], fit["scale"], fit["weights"], float(fit["intercept"]), fit.get("knots")
        )
        # A score of the user's own may read anything.
        needs = (SCORES[name].needs if name in SCORES else ["coordinates"] for name in self.names)
        self._reads_lens = any("coordinates" in own for own in needs)
        self._log = OnceLogger(__name__)

    def probability(self, scores: Any) -> Any:
        """The chance that the answer is wrong.

        Args:
            scores: A reply of `ask`, a trace, a chat completion, or what `score` gives for one. Or
                a dict by name that includes `length`, with the values as the table had them. Or a
                pandas DataFrame of such rows, for an array with a value for each.

        Returns:
            From 0 to 1. NaN for an answer that is unfinished, lacks a score or lies outside the
            gate's promise.
        """
        return self._each(scores, lambda one: one.probability, float)

    def defers(self, scores: Any) -> Any:
        """Whether a person should see the answer.

        Args:
            scores: As for `probability`.

        Returns:
            True also wherever `probability` is NaN.
        """
        return self._each(scores, lambda one: one.reason is not None, bool)

    def reason(self, scores: Any) -> Any:
        """Why the answer is deferred.

        Args:
            scores: As for `probability`.

        Returns:
            A phrase, or None for an answer that is kept.
        """
        return self._each(scores, lambda one: one.reason, object)

    def prompt(
        self, question: str, options: Sequence[str] = (), *, subject: str = "", kind: str = ""
    ) -> str:
        """The question in the wording that the gate holds for.

        Args:
            question: The user's text.
            options, subject: For multiple choice.
            kind: `short` or `math`, if the gate holds for both in different wordings.

        Returns:
            The user turn to send.
        """
        if not self.promise.wordings:
            raise UspaceError(
                "This gate was made from a table, a stock task or answers without their prompts, "
                "so it knows no wording. Ask just as the labelled questions were asked."
            )
        kinds = [kind] if kind else ["choice"] if len(options) else ["short", "math"]
        fitting = {wording for own, wording in self.promise.wordings if own in kinds}
        if len(fitting) != 1 or isinstance(options, str) or (kind == "choice" and not options):
            known = join_with_and(dict.fromkeys(own for own, _ in self.promise.wordings))
            raise UspaceError(
                f"This gate holds for {known} questions. Pass a list "
                'of options for multiple choice and none otherwise, and kind="math" or '
                'kind="short" to choose between those.'
            )
        return fill_wording(fitting.pop(), question, options, subject)

    def decide(self, given: Any) -> Decision:
        """On one answer, in any form that `probability` takes."""
        scores = self._scores(given)
        values = {str(name).strip().lower(): value for name, value in scores.items()}
        numbers = {name: _number(values.get(name.lower())) for name in (*self.names, "length")}
        if why := self._why_outside(scores, values) or self._why_unusable(scores, values, numbers):
            return Decision(math.nan, why)
        signed = [np.array([s * numbers[n]]) for s, n in zip(self._signs, self.names, strict=True)]
        features = with_log_length(signed, np.array([numbers["length"]]))
        chance, threshold = float(self._fit.probability(features)[0]), self.fields["threshold"]
        if threshold is None:
            return Decision(chance, "this gate keeps nothing, as no threshold passed its test")
        too_high = f"its chance of being wrong is over the threshold of {threshold:.3g}"
        return Decision(chance, None if chance <= threshold else too_high)

    def save(self, path: Path) -> None:
        fields = {**self.fields, "format": FORMAT}
        write_json(path, {**fields, "sha256": _checksum(fields)})

    def _each(self, given: Any, part: Any, dtype: type) -> Any:
        if not (hasattr(given, "columns") and hasattr(given, "iterrows")):
            return part(self.decide(given))
        columns = {str(name).strip().lower() for name in given.columns}
        if absent := [name for name in (*self.names, "length") if name.lower() not in columns]:
            raise UspaceError(
                f"The DataFrame has no column {join_with_and(absent)}. Add or rename it."
            )
        return np.array([part(self.decide(row)) for row in given.to_dict("records")], dtype)

    def _scores(self, given: Any) -> Any:
        if is_completion(given):
            given = live_trace(given, *self.promise.reading())
        if isinstance(given, Trace | Reply):
            return score(given) if isinstance(given, Trace) else given.scores
        if not hasattr(given, "items"):
            raise UspaceError(f"{_FORMS}, and not a {type(given).__name__}.")
        return given

    def _why_outside(self, scores: Mapping[str, Any], values: Json) -> str | None:
        origin, item = getattr(scores, "origin", None), getattr(scores, "item", None)
        if origin is None and isinstance(values.get("model"), str):
            origin = AnswerOrigin(values["model"])
        why = origin and self.promise.why_not(origin, item, reads_lens=self._reads_lens)
        if why:
            self._log.warning(f"The gate defers an answer outside its promise: {why}.")
        return why or None

    def _why_unusable(
        self, scores: Mapping[str, Any], values: Json, numbers: dict[str, float]
    ) -> str | None:
        # A row of items.csv has a status. Another table's column of that name is not ours.
        status = scores.status if isinstance(scores, Scores) else values.get("status")
        status = status.strip().lower() if isinstance(status, str) else None
        if status in (*STATUSES[1:], MISSING):
            return f"it is no finished answer: its status is {status}"
        if absent := [name for name in numbers if name.lower() not in values]:
            self._log.warning(f"The gate defers for want of {', '.join(absent)}.")
        length = numbers["length"]
        lacking = [name for name, value in numbers.items() if not math.isfinite(value)]
        if lacking or length < 0:
            return f"it has no usable {join_with_and(lacking or ['length'])}"
        if length > (self.fields["longest"] or math.inf):
            return "it is longer than the budget of the labelled answers"
        if length in self.fields["budgets"] and status not in ("scored", "ungraded"):
            return "it is as long as the budget, and so was probably truncated"
        return None


def load_gate(path: str | PathLike[str]) -> Gate:
    """Open a gate that `uspace calibrate` wrote. It needs no model.

    Args:
        path: The JSON file.

    Returns:
        The gate, with `probability`, `defers`, `reason` and `prompt`.
    """
    show_messages()
    file, fix = Path(path).expanduser(), "Restore it, or make it again with `uspace calibrate`."
    try:
        if file.stat().st_size > MOST_BYTES:
            raise ValueError("no gate is over 64 MiB")
        fields = json.loads(file.read_bytes())
        is_newer = fields["format"] > FORMAT
        if not is_newer:
            if fields["sha256"] != _checksum(fields):
                raise ValueError("what it decides by has changed, so its risk would not hold")
            return Gate(legacy.gate_fields(fields))
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UspaceError(f"Cannot read the gate {file}: {reason}. {fix}") from error
    raise UspaceError(f"The gate {file} is in format {fields['format']}. Upgrade lm-eval-uspace.")


def _checksum(fields: Json) -> str:
    """Other JSON tools write 1.0 as 1, which is no damage."""
    names = ["scores", "confidence", "fit", "threshold", "longest", "risk", "level", "holds_for"]
    names += ["budgets"] if "budgets" in fields else []
    return digest(json.loads(json.dumps([fields[name] for name in names]), parse_int=float))


def _number(value: Any) -> float:
    if np.ndim(value):
        raise UspaceError(f"{_FORMS}, and not a dict of lists.")
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
