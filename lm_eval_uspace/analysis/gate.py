"""A gate decides from one answer's scores whether to keep it, or to hand it to a person.

`uspace calibrate` makes a gate (`calibration.py`), and a service opens it with `load_gate`. The
gate computes an answer's chance of being wrong, and keeps it if that is at most the threshold.

Two kinds of answer are deferred at once, and their chance is NaN: one that is unfinished or lacks
a score, and one from another model or other settings than the *labelled answers*, which are the
graded answers that the gate was made from. The gate's risk says nothing about either.

A service imports this module, so it must load neither torch nor pandas.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lm_eval_uspace.analysis.gate_conditions import GateConditions
from lm_eval_uspace.analysis.gate_formulas import why_not_formula
from lm_eval_uspace.analysis.gate_wordings import worded_prompt
from lm_eval_uspace.analysis.stats.logistic import Logistic, with_log_length
from lm_eval_uspace.api.reply import Reply
from lm_eval_uspace.scores.compute import Scores, score
from lm_eval_uspace.scores.registry import SCORES
from lm_eval_uspace.sources.chat.live import is_completion, live_traces
from lm_eval_uspace.store import legacy
from lm_eval_uspace.store.trace import MISSING, STATUSES, AnswerOrigin, Trace
from lm_eval_uspace.store.verdicts import LABELS
from lm_eval_uspace.utils.console import OnceLogger, enable_log_output
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest, write_json
from lm_eval_uspace.utils.formatting import join_with_and

FORMAT = 3
"""The version of the gate file that this release writes. Older versions are read too."""
MOST_BYTES = 2**26
"""A larger file is no gate, and is not parsed."""
_ACCEPTED_FORMS = (
    "A gate takes one reply, trace or chat completion, one dict of scores, or a pandas DataFrame "
    "with a row for each answer"
)
_NO_REQUEST = (
    "A completion does not show how it was asked for, so the gate cannot tell if its risk holds "
    "for this one. Pass the body that you sent too, as in gate.defers(completion, request=body)."
)
_UNFINISHED_STATUSES = (*(status for status in STATUSES if status != "scored"), MISSING)


class Decision(NamedTuple):
    """What a gate makes of one answer."""

    probability: float
    """The chance that the answer is wrong. NaN if the gate cannot say."""
    reason: str | None
    """Why the answer is deferred. None if it is kept."""

    @property
    def is_kept(self) -> bool:
        return self.reason is None


class Gate:
    """A threshold on an answer's chance of being wrong, with the fit that gives that chance.

    Args:
        fields: The content of the file that `uspace calibrate` wrote. Among its keys are:

            - `confidence`: the scores in which higher means surer, and which are negated;
            - `budgets`: the lengths at which the labelled answers were truncated;
            - `longest`: the greatest length that the gate accepts, or None for any.
    """

    def __init__(self, fields: Json) -> None:
        self.fields = fields
        self.names: list[str] = list(fields["scores"])
        """The scores that the gate reads, beside `length`."""
        self.conditions = GateConditions(**fields["holds_for"])
        """The model, settings and wordings for which the gate's risk holds."""
        fit = {name: np.array(value, np.float64) for name, value in fields["fit"].items()}
        self._fit = Logistic(
            mean=fit["mean"],
            scale=fit["scale"],
            weights=fit["weights"],
            intercept=float(fit["intercept"]),
            knots=fit.get("knots"),
        )
        self._formulas: dict[str, Json] = fields.get("formulas", {})
        """The `version` and `source` of the formula behind each user's score that it reads."""
        # The basis and block must match the labelled run's only if a score depends on them. We
        # cannot tell that of a user's score or of an unknown one, so we assume that it does.
        # `SCORES` is the registry, in which each score lists the signals that it `needs`.
        self._reads_lens = bool(self._formulas) or any(
            name not in SCORES or "coordinates" in SCORES[name].needs for name in self.names
        )
        self._log = OnceLogger(__name__)

    @property
    def grading_rules(self) -> list[str]:
        """The rules and task metrics that graded the answers which the gate was made from."""
        # The file has them in words, as in "labels, and else careful and exact_match,none".
        text = self.conditions.labels.replace(f"{LABELS}, and else ", "")
        return re.split(", | and ", text)

    def probability(self, scores: Any, *, request: Json | None = None) -> Any:
        """Return the chance that the answer is wrong.

        Args:
            scores: A reply of `ask`, a trace, a chat completion, or what `score` gives for one. Or
                a dict by name that includes `length`, with the values as the table had them. Or a
                pandas DataFrame of such rows, for an array with a value for each. A completion
                with several choices gives an array too.
            request: The body of the chat request that was answered. Pass it with a completion,
                which does not show how it was asked for.

        Returns:
            From 0 to 1. NaN for an answer that is unfinished, lacks a score or lies outside the
            gate's promise.
        """
        return self._for_each(scores, request, lambda decision: decision.probability, float)

    def defers(self, scores: Any, *, request: Json | None = None) -> Any:
        """Return whether a person should see the answer.

        Args:
            scores: As for `probability`.
            request: As for `probability`.

        Returns:
            True also wherever `probability` is NaN.
        """
        return self._for_each(scores, request, lambda decision: not decision.is_kept, bool)

    def reason(self, scores: Any, *, request: Json | None = None) -> Any:
        """Return why the answer is deferred.

        Args:
            scores: As for `probability`.
            request: As for `probability`.

        Returns:
            A phrase, or None for an answer that is kept.
        """
        return self._for_each(scores, request, lambda decision: decision.reason, object)

    def prompt(
        self,
        question: str | Sequence[Json],
        options: Sequence[str] = (),
        *,
        subject: str = "",
        kind: str = "",
        context: str | Sequence[str] | None = None,
        **columns: object,
    ) -> Any:
        """Return the question in the wording that the gate holds for.

        Args:
            question: The user's text, or chat messages that end with the user's.
            options: The options of a multiple-choice question.
            subject: The subject that a multiple-choice prompt names.
            kind: `short` or `math`, if the gate holds for both in different wordings. `yes_no` or
                `sentence` says which a short question is, in place of a guess from its form.
            context: The passage, or a list of passages, if the labelled questions had one.
            **columns: A value for each further column that the wording places.

        Returns:
            The user turn to send. For chat messages, the list of messages to send.
        """
        if not self.conditions.wordings:
            raise UspaceError(
                "This gate was made from a table, a built-in task or answers without their "
                "prompts, so it knows no wording. Ask just as the labelled questions were asked."
            )
        return worded_prompt(
            self.conditions.wordings,
            question,
            options=options,
            subject=subject,
            kind=kind,
            context=context,
            columns=columns,
            is_imported=bool(self.conditions.requests),
        )

    def decide(self, answer: Any, request: Json | None = None) -> Decision:
        """Decide on one answer, in any form that `probability` takes but a table or completion."""
        scores = self._scores_of(answer)
        # A table's row may spell its column names in any case, and may hold more than scores.
        entries = {str(name).strip().lower(): value for name, value in scores.items()}
        numbers = {name: _as_number(entries.get(name.lower())) for name in (*self.names, "length")}
        reason = self._why_outside(scores, entries, request)
        reason = reason or self._why_unusable(scores, entries, numbers)
        if reason:
            return Decision(math.nan, reason)
        # Each score as an array of one answer, with the sign under which higher means wrong.
        doubts = [
            np.array([-numbers[name] if name in self.fields["confidence"] else numbers[name]])
            for name in self.names
        ]
        features = with_log_length(doubts, np.array([numbers["length"]]))
        chance = float(self._fit.probability(features)[0])
        threshold = self.fields["threshold"]
        if threshold is None:
            return Decision(chance, "this gate keeps nothing, as no threshold passed its test")
        if chance <= threshold:
            return Decision(chance, None)
        return Decision(
            chance, f"its chance of being wrong is over the threshold of {threshold:.3g}"
        )

    def save(self, path: Path) -> None:
        """Write the gate's file, with a checksum of all that it decides by."""
        fields = {**self.fields, "format": FORMAT}
        write_json(path, {**fields, "sha256": _checksum(fields)})

    def _for_each(
        self, answers: Any, request: Json | None, result: Callable[[Decision], Any], dtype: type
    ) -> Any:
        """Return one result for one answer, or an array for several choices or rows."""
        if is_completion(answers):
            results = [result(decision) for decision in self._decide_completion(answers, request)]
            return results[0] if len(results) == 1 else np.array(results, dtype)
        is_frame = hasattr(answers, "columns") and hasattr(answers, "iterrows")
        if not is_frame:
            return result(self.decide(answers, request))
        columns = {str(name).strip().lower() for name in answers.columns}
        if absent := [name for name in (*self.names, "length") if name.lower() not in columns]:
            raise UspaceError(
                f"The DataFrame has no column {join_with_and(absent)}. Add or rename it."
            )
        rows = answers.to_dict("records")
        return np.array([result(self.decide(row, request)) for row in rows], dtype)

    def _decide_completion(self, completion: Any, request: Json | None) -> list[Decision]:
        """Decide on each choice of a chat completion."""
        if request is None:
            self._log.warning(_NO_REQUEST)
        # The completion must be split into thinking and answer just as the labelled ones were.
        reader, stop_strings = self.conditions.reading()
        # Some servers send log-probabilities of 0 as placeholders. This server gave real ones when
        # the gate was made, so zeros can mean that the model was certain. They are trusted only if
        # the request is known and has no `top_logprobs`, which would tell the two cases apart.
        trusts_zeros = isinstance(request, Mapping) and not request.get("top_logprobs")
        decisions = []
        for trace in live_traces(completion, reader, stop_strings, trusts_zeros=trusts_zeros):
            decision = self.decide(trace, request)
            # Without the request, the text is the only clue to how it was asked for: an answer in
            # JSON is deferred if the labelled ones were plain text, and the other way round.
            if request is None and not math.isnan(decision.probability):
                reason = self.conditions.why_not_without_request(trace.answer)
                if reason:
                    decision = Decision(math.nan, reason)
            decisions.append(decision)
        return decisions

    def _scores_of(self, answer: Any) -> Mapping[str, Any]:
        if isinstance(answer, Trace):
            return score(answer)
        if isinstance(answer, Reply):
            return answer.scores
        # Anything with `items` serves as a dict, such as a row of a DataFrame.
        if not hasattr(answer, "items"):
            raise UspaceError(f"{_ACCEPTED_FORMS}, and not a {type(answer).__name__}.")
        return answer

    def _why_outside(
        self, scores: Mapping[str, Any], entries: Json, request: Json | None
    ) -> str | None:
        """Return why the risk does not hold for an answer, as far as the answer shows that.

        Args:
            scores: Those from `score` or a reply know their origin. A plain dict does not.
            entries: The same values, under names in lower case.
            request: The chat request that it answers, if the user gave it.
        """
        origin = scores.origin if isinstance(scores, Scores) else None
        item = scores.item if isinstance(scores, Scores) else None
        if origin is not None:
            unit: object = _length_unit(origin)
        else:  # A table's row can state its unit and its model in columns.
            unit = entries.get("length_unit")
            if isinstance(entries.get("model"), str):
                origin = AnswerOrigin(entries["model"])
        reason = None
        if origin:
            reason = self.conditions.why_not(origin, item, reads_lens=self._reads_lens)
        if request is not None:
            # A malformed request raises, even if the answer is deferred anyway.
            request_reason = self.conditions.why_not_request(request)
            reason = reason or request_reason
        # The ending is whether the stop token has a log-probability. It is checked after the
        # request, since a different request can be the cause, and is then the better reason.
        if origin and not reason:
            reason = self.conditions.why_not_ending(origin.ending)
        gate_unit = self.fields.get("length_unit")
        both_units_known = bool(gate_unit) and isinstance(unit, str) and unit != ""
        if not reason and both_units_known and unit != gate_unit:
            reason = f"its length is in {unit}, and that of the labelled answers in {gate_unit}"
        if reason:
            self._log.warning(f"The gate defers an answer outside its promise: {reason}.")
        return reason

    def _why_unusable(
        self, scores: Mapping[str, Any], entries: Json, numbers: dict[str, float]
    ) -> str | None:
        """Return why no chance can be computed: the answer is unfinished, or lacks a score.

        Args:
            scores: The answer's scores, as they were given.
            entries: The same values, under names in lower case.
            numbers: The scores that the gate reads, and `length`, with NaN where one is lacking.
        """
        # A row of a report's items.csv has one of our statuses. Another table may use a column
        # `status` for something else, so a value that we do not know is ignored.
        status = scores.status if isinstance(scores, Scores) else entries.get("status")
        status = status.strip().lower() if isinstance(status, str) else None
        if status in _UNFINISHED_STATUSES:
            return f"it is no finished answer: its status is {status}"
        for name, formula in self._formulas.items():
            reason = why_not_formula(name, formula, scores, is_given=name.lower() in entries)
            if reason:
                self._log.warning(f"An answer is deferred, as {reason}.")
                return reason
        if absent := [name for name in numbers if name.lower() not in entries]:
            self._log.warning(f"The gate defers for want of {', '.join(absent)}.")
        length = numbers["length"]
        unusable = [name for name, value in numbers.items() if not math.isfinite(value)]
        if unusable or length < 0:
            return f"it has no usable {join_with_and(unusable or ['length'])}"
        if self.fields["longest"] and length > self.fields["longest"]:
            return "it is longer than the budget of the labelled answers"
        is_known_to_be_finished = status in ("scored", "ungraded")
        if length in self.fields["budgets"] and not is_known_to_be_finished:
            return "it is as long as the budget, and so was probably truncated"
        return None


def load_gate(path: str | PathLike[str]) -> Gate:
    """Open a gate that `uspace calibrate` wrote. It needs no model.

    Args:
        path: The JSON file.

    Returns:
        The gate, with `probability`, `defers`, `reason` and `prompt`.
    """
    enable_log_output()
    file = Path(path).expanduser()
    fix = "Restore it, or make it again with `uspace calibrate`."
    try:
        if file.stat().st_size > MOST_BYTES:
            raise ValueError("no gate is over 64 MiB")
        fields = json.loads(file.read_bytes())
        is_newer = fields["format"] > FORMAT
        if not is_newer:
            if fields["sha256"] != _checksum(fields):
                raise ValueError("what it decides by has changed, so its risk would not hold")
            # `gate_fields` brings the fields of an older format up to date.
            return Gate(legacy.gate_fields(fields))
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UspaceError(f"Cannot read the gate {file}: {reason}. {fix}") from error
    raise UspaceError(f"The gate {file} is in format {fields['format']}. Upgrade lm-eval-uspace.")


def _length_unit(origin: AnswerOrigin) -> str:
    """Return the unit of an answer's length. A completion from no run is counted in tokens."""
    return origin.settings.length_unit if origin.settings else "tokens"


def _checksum(fields: Json) -> str:
    """Return a hash of the fields that the gate decides by.

    A gate of format 1 has no `budgets`, and only one that reads users' scores has `formulas`.
    """
    names = ["scores", "confidence", "fit", "threshold", "longest", "risk", "level", "holds_for"]
    names += [name for name in ("budgets", "formulas") if name in fields]
    text = json.dumps([fields[name] for name in names])
    # Other JSON tools write 1.0 as 1, which is no damage. So every number is hashed as a float.
    return digest(json.loads(text, parse_int=float))


def _as_number(value: Any) -> float:
    """Return a score's value as a float, or NaN if it is none."""
    if np.ndim(value):
        raise UspaceError(f"{_ACCEPTED_FORMS}, and not a dict of lists.")
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
