"""A gate decides from one answer's scores whether to keep it, or to hand it to a person.

`uspace calibrate` makes a gate (`calibration.py`), and a service opens it with `load_gate`. The
gate computes an answer's chance of being wrong, and keeps the answer if that chance is at most the
threshold. The *labelled answers* are the graded answers that the gate was made from.

The gate's *promise* is that the share of wrong answers among the kept ones is at most its risk.
The promise covers only answers from the same model and settings as the labelled answers. Any other
answer is deferred, and its chance is NaN. The same goes for an answer that is unfinished, lacks a
score, or is longer than the labelled answers were allowed to be.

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
"""The size limit for a gate's file, 64 MiB. A larger file is rejected without being parsed."""
_ACCEPTED_FORMS = (
    "A gate takes one reply, trace or chat completion, one dict of scores, or a pandas DataFrame "
    "with a row for each answer"
)
_NO_REQUEST = (
    "A completion does not include its prompt or settings, so the gate cannot check them. "
    "Pass the body that you sent too, as in gate.defers(completion, request=body)."
)
# An answer is unfinished if it has a status such as "truncated" or "no_answer", or if its request
# broke off (`MISSING`).
_UNFINISHED_STATUSES = (*(status for status in STATUSES if status != "scored"), MISSING)
# An `ungraded` answer is complete, but has no verdict.
_FINISHED_STATUSES = ("scored", "ungraded")


class Decision(NamedTuple):
    """A gate's decision on one answer."""

    probability: float
    """The chance that the answer is wrong. NaN if the gate cannot compute a valid one."""
    reason: str | None
    """Why the answer is deferred. None if it is kept."""

    @property
    def is_kept(self) -> bool:
        return self.reason is None


class Gate:
    """A threshold on an answer's chance of being wrong, and the logistic fit that computes it.

    Args:
        fields: The content of the file that `uspace calibrate` wrote. Among its keys are:

            - `confidence`: the names of the scores in which higher means more confident. The gate
              negates these scores;
            - `threshold`: the highest chance at which an answer is kept, or None if calibration
              found no threshold that meets the risk;
            - `budgets`: the length limits under which the labelled answers were generated. There
              can be several, since each kind of question has its own;
            - `longest`: the greatest length that the gate accepts. It is the largest budget, or the
              length of the longest finished labelled answer if that is greater. It is None, for no
              limit, if no budget is known;
            - `level`: the confidence level of the promise, such as 0.9;
            - `columns`: the `--column` options of `uspace calibrate`, which `uspace apply` reuses,
              such as {"length": "n_tokens"}.
    """

    def __init__(self, fields: Json) -> None:
        self.fields = fields
        self.names: list[str] = list(fields["scores"])
        """The scores that the gate reads in addition to `length`."""
        self.conditions = GateConditions(**fields["holds_for"])
        """The model, settings and wordings that the gate's promise covers."""
        fit = {name: np.array(value, np.float64) for name, value in fields["fit"].items()}
        self._fit = Logistic(
            mean=fit["mean"],
            scale=fit["scale"],
            weights=fit["weights"],
            intercept=float(fit["intercept"]),
            knots=fit.get("knots"),
        )
        self._formulas: dict[str, Json] = fields.get("formulas", {})
        """The `version` and `source` (such as a package) of each user-defined score in `names`."""
        # If a score uses coordinates, a new answer must have the same basis and block as the
        # labelled answers. We cannot inspect a user-defined score, so we assume that it uses them.
        self._uses_basis = bool(self._formulas) or any(map(_may_need_coordinates, self.names))
        self._log = OnceLogger(__name__)

    @property
    def grading_rules(self) -> list[str]:
        """The rules and task metrics that graded the answers which the gate was made from."""
        # The gate stores its grading only as a phrase. "careful and paper" names two rules.
        # "labels, and else careful" names one, which graded the answers that no person labelled.
        grading_phrase = self.conditions.labels
        rules_phrase = grading_phrase.replace(f"{LABELS}, and else ", "")
        return re.split(", | and ", rules_phrase)

    def probability(self, scores: Any, *, request: Json | None = None) -> Any:
        """Return the chance that the answer is wrong.

        Args:
            scores: One answer or several, in any of these forms:

                - a reply of `ask`, a trace or a chat completion;
                - the result of `score` for one answer;
                - a dict of scores by name, including `length`. Each value must have the same sign
                  and scale as in the data that the gate was made from;
                - a pandas DataFrame with one such row for each answer.
            request: The body of the chat request that was answered. Pass it with a completion,
                since a completion does not include its prompt or its sampling settings.

        Returns:
            A number from 0 to 1, or an array of them for a DataFrame or for a completion with
            several choices. The number is NaN if the answer is unfinished, is too long, lacks a
            score, or comes from another model or other settings than the gate was made for.
        """
        return self._for_each(scores, request, lambda decision: decision.probability, float)

    def defers(self, scores: Any, *, request: Json | None = None) -> Any:
        """Return whether a person should see the answer.

        Args:
            scores: As for `probability`.
            request: As for `probability`.

        Returns:
            True if the chance of being wrong is over the threshold or is NaN. A gate that has no
            threshold defers every answer.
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
        """Return the question in the same wording as the labelled questions.

        Args:
            question: The user's text, or chat messages that end with the user's.
            options: The options of a multiple-choice question.
            subject: The subject that a multiple-choice prompt names.
            kind: Selects the wording, if the gate has several for questions without options:

                - `math`: a maths problem;
                - `yes_no`: a short question that asks for yes or no;
                - `sentence`: any other short question;
                - `short`: a short question. The gate guesses whether it asks for yes or no.
            context: The passage, or a list of passages, if the labelled questions had one.
            **columns: A value for each other field of the wording, such as `title="Dune"` for
                `{title}`.

        Returns:
            The user turn to send. For chat messages, the list of messages to send.
        """
        if not self.conditions.wordings:
            raise UspaceError(
                "This gate was made from a table, a built-in task or answers without their "
                "prompts, so it knows no wording. Ask just as the labelled questions were asked."
            )
        # `requests` is set only if the labelled answers were imported from chat logs or
        # conversations.
        wordings_are_imported = bool(self.conditions.requests)
        return worded_prompt(
            self.conditions.wordings,
            question,
            options=options,
            subject=subject,
            kind=kind,
            context=context,
            columns=columns,
            is_imported=wordings_are_imported,
        )

    def decide(self, answer: Any, request: Json | None = None) -> Decision:
        """Decide on one answer, which is a reply, a trace or a mapping of scores by name."""
        scores = self._scores_of(answer)
        # A table's row may use upper or lower case in its names, and may have other columns too.
        columns = {str(name).strip().lower(): value for name, value in scores.items()}
        numbers = {name: _as_number(columns.get(name.lower())) for name in (*self.names, "length")}
        reason = self._why_outside_promise(scores, columns, request)
        reason = reason or self._why_unusable(scores, columns, numbers)
        if reason:
            return Decision(math.nan, reason)
        # The fit expects an array for each score, in which higher means more likely wrong.
        uncertainties = [
            np.array([-numbers[name] if name in self.fields["confidence"] else numbers[name]])
            for name in self.names
        ]
        features = with_log_length(uncertainties, np.array([numbers["length"]]))  # [1, scores + 1]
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
        """Write the gate's file, with a checksum that lets `load_gate` detect later edits."""
        fields = {**self.fields, "format": FORMAT}
        write_json(path, {**fields, "sha256": _checksum(fields)})

    def _for_each(
        self, answers: Any, request: Json | None, result: Callable[[Decision], Any], dtype: type
    ) -> Any:
        """Return `result(decision)` for one answer, or an array for several choices or rows."""
        if is_completion(answers):
            results = [result(decision) for decision in self._decide_completion(answers, request)]
            return results[0] if len(results) == 1 else np.array(results, dtype)
        # `isinstance` would require importing pandas.
        is_frame = hasattr(answers, "columns") and hasattr(answers, "iterrows")
        if not is_frame:
            return result(self.decide(answers, request))
        header = {str(name).strip().lower() for name in answers.columns}
        if absent := [name for name in (*self.names, "length") if name.lower() not in header]:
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
        # Some servers send 0 as a placeholder for every log-probability. So values that are all 0
        # normally count as real only if they come with alternative tokens. A request without
        # `top_logprobs` gets no alternatives, so its zeros are accepted as they are.
        trusts_zeros = isinstance(request, Mapping) and not request.get("top_logprobs")
        decisions = []
        for trace in live_traces(completion, reader, stop_strings, trusts_zeros=trusts_zeros):
            decision = self.decide(trace, request)
            passed_other_checks = not math.isnan(decision.probability)
            if request is None and passed_other_checks:
                # The request's settings are unknown, but the answer shows whether JSON was asked
                # for. Its format, JSON or plain text, must match that of the labelled answers.
                reason = self.conditions.why_not_answer_format(trace.answer)
                if reason:
                    decision = Decision(math.nan, reason)
            decisions.append(decision)
        return decisions

    def _scores_of(self, answer: Any) -> Mapping[str, Any]:
        if isinstance(answer, Trace):
            return score(answer)
        if isinstance(answer, Reply):
            return answer.scores
        # Any object with an `items` method is accepted, such as a row of a DataFrame.
        if not hasattr(answer, "items"):
            raise UspaceError(f"{_ACCEPTED_FORMS}, and not a {type(answer).__name__}.")
        return answer

    def _why_outside_promise(
        self, scores: Mapping[str, Any], columns: Json, request: Json | None
    ) -> str | None:
        """Return how the answer's model or settings differ from those of the labelled answers.

        The result is None if they agree. Whatever is unknown about the answer is not checked.

        Args:
            scores: The answer's scores. A `Scores` object also records the answer's item, and its
                `origin`: the model and settings that produced it. A plain dict does not.
            columns: The same values, under names in lower case.
            request: The chat request that was answered, if the user gave it.
        """
        origin = scores.origin if isinstance(scores, Scores) else None
        item = scores.item if isinstance(scores, Scores) else None
        if origin is not None:
            unit: object = _length_unit(origin)
        else:  # A table's row can state its length unit and its model in columns.
            unit = columns.get("length_unit")
            if isinstance(columns.get("model"), str):
                origin = AnswerOrigin(columns["model"])
        reason = None
        if origin:
            reason = self.conditions.why_not(origin, item, uses_basis=self._uses_basis)
        if request is not None:
            # This runs even if there is a reason already, so that a malformed request raises.
            request_reason = self.conditions.why_not_request(request)
            reason = reason or request_reason
        # Some servers omit the stop token's log-probability, which changes the scores. The new
        # answer must have that log-probability if and only if the labelled answers have it.
        if origin and not reason:
            reason = self.conditions.why_not_ending(origin.ending)
        gate_unit = self.fields.get("length_unit")  # Such as "tokens". Empty or None if unknown.
        both_units_known = bool(gate_unit) and isinstance(unit, str) and unit != ""
        if not reason and both_units_known and unit != gate_unit:
            reason = f"its length is in {unit}, and that of the labelled answers in {gate_unit}"
        if reason:
            self._log.warning(
                f"The gate defers an answer that its risk guarantee does not cover: {reason}."
            )
        return reason

    def _why_unusable(
        self, scores: Mapping[str, Any], columns: Json, numbers: dict[str, float]
    ) -> str | None:
        """Return why no chance can be computed from the answer's scores, or None if one can be.

        The answer may be unfinished or too long, or a score may be absent, not finite, or from
        another version of its formula.

        Args:
            scores: The answer's scores, as they were given.
            columns: The same values, under names in lower case.
            numbers: The scores that the gate reads, and `length`, with NaN for a missing value.
        """
        # A row from our report's items.csv has the answer's status in a column `status`. A user's
        # table may use that column for something else, so an unknown value is ignored.
        status = scores.status if isinstance(scores, Scores) else columns.get("status")
        status = status.strip().lower() if isinstance(status, str) else None
        if status in _UNFINISHED_STATUSES:
            return f"it is no finished answer: its status is {status}"
        for name, formula in self._formulas.items():
            # A user-defined score must come from the same version of its formula as at calibration.
            reason = why_not_formula(name, formula, scores, is_given=name.lower() in columns)
            if reason:
                self._log.warning(f"An answer is deferred, as {reason}.")
                return reason
        # An absent score is NaN in `numbers`, so the check for finite values defers the answer.
        if absent := [name for name in numbers if name.lower() not in columns]:
            self._log.warning(f"The gate defers an answer that lacks {', '.join(absent)}.")
        length = numbers["length"]
        unusable = [name for name, value in numbers.items() if not math.isfinite(value)]
        if unusable:
            return f"it has no usable {join_with_and(unusable)}"
        if length < 0:
            return "it has no usable length"
        if self.fields["longest"] and length > self.fields["longest"]:
            return "it is longer than the budget of the labelled answers"
        # An answer without a status can still be recognised as truncated, by its exact length.
        is_known_finished = status in _FINISHED_STATUSES  # False for an absent or unknown status.
        if length in self.fields["budgets"] and not is_known_finished:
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
            raise ValueError("it is over the limit of 64 MiB")
        fields = json.loads(file.read_bytes())
        is_newer = fields["format"] > FORMAT
        if not is_newer:
            if fields["sha256"] != _checksum(fields):
                raise ValueError("its content has changed since it was calibrated")
            # `gate_fields` brings the fields of an older format up to date.
            return Gate(legacy.gate_fields(fields))
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UspaceError(f"Cannot read the gate {file}: {reason}. {fix}") from error
    # This line is reached only if a newer release wrote the file.
    raise UspaceError(f"The gate {file} is in format {fields['format']}. Upgrade lm-eval-uspace.")


def _may_need_coordinates(name: str) -> bool:
    """Return whether a score is computed from coordinates. An unknown score is assumed to be."""
    return name not in SCORES or "coordinates" in SCORES[name].needs


def _length_unit(origin: AnswerOrigin) -> str:
    """Return the unit in which an answer's length is measured."""
    # A completion that the caller got directly from a server has no run settings.
    return origin.settings.length_unit if origin.settings else "tokens"


def _checksum(fields: Json) -> str:
    """Return a hash of the fields that define the gate and its promise, to detect later edits."""
    names = ["scores", "confidence", "fit", "threshold", "longest", "risk", "level", "holds_for"]
    # Format 1 had no `budgets`, and only a gate with user-defined scores has `formulas`.
    names += [name for name in ("budgets", "formulas") if name in fields]
    values = [fields[name] for name in names]
    if fields["format"] >= 3:  # The checksums of older formats do not cover these two.
        values += [fields.get("length_unit"), fields.get("columns")]
    text = json.dumps(values)
    # Every number is hashed as a float, so the hash survives a JSON tool that rewrites 1.0 as 1.
    return digest(json.loads(text, parse_int=float))


def _as_number(value: Any) -> float:
    """Return a score's value as a float, or NaN if it is missing or not a number."""
    if np.ndim(value):
        raise UspaceError(f"{_ACCEPTED_FORMS}, and not a dict of lists.")
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
