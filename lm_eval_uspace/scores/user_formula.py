"""`UserFormula`, a score that a user wrote as a Python function from a trace to a number.

A user supplies a formula through the decorator `@scorer`, a plugin package, or the command
`uspace score --add`. Each of these makes a `UserFormula`, which checks the function, computes its
version, and calls it on a copy of each trace.

`@scorer` takes two options. `label` is the score's title in the report. `needs` names the signals
that the function reads, including the two rich signals: "topk" (each token's 20 likeliest
alternatives) and "states" (each token's hidden state).
"""

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import wraps
from typing import Any, NamedTuple, get_args

import numpy as np

from lm_eval_uspace.scores.formula_version import VERSION_DIGITS, FormulaHasher
from lm_eval_uspace.store.stored_scores import StoredScore
from lm_eval_uspace.store.trace import RICH_FIELDS, Need, RichSignal, Signal, Trace
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.formatting import printable, truncate_text

SCORER_OPTIONS_ATTRIBUTE = "uspace_score_options"
"""The name of the function attribute in which `@scorer` stores `label` and `needs`."""
NO_DEFINITION = "A score of your own, taken as it is."
"""The definition that the report gives for a function without a docstring."""
NEEDS = (*get_args(RichSignal), *get_args(Signal))
"""The names of all signals that a formula can declare in its `needs`."""


class FormulaError(Exception):
    """A user's formula raised an error on one trace, or returned something other than a number."""


class FormulaRecord(NamedTuple):
    """A formula's stored description, which a report or a gate can use without loading the code."""

    name: str
    version: str
    label: str
    definition: str
    """The first paragraph of the function's docstring, or `NO_DEFINITION`."""
    source: str
    """Where the function came from, such as a file or a plugin. It is not a run's source."""

    @classmethod
    def from_stored(cls, stored: StoredScore) -> "FormulaRecord | None":
        """Return the record of a stored score, or None if the score is not a user's formula."""
        if not stored.formula_version:  # Only a user's formula has a version.
            return None
        settings = stored.settings
        # The defaults apply to scores from releases before 0.4, which did not store these keys.
        return cls(
            name=stored.method,  # A formula is stored as a "method" that gives one score.
            version=stored.formula_version,
            label=settings.get("label", stored.method),
            definition=settings.get("definition", NO_DEFINITION),
            source=settings.get("source", "`uspace score`"),
        )


class UserFormula:
    """A user's function as a score. Calling it gives the score of one trace.

    Args:
        function: Takes a trace, and returns a number, or None where the score is undefined.
        name: The score's key in CSV files and in lm-eval's results.
        source: The function's origin as the report shows it, such as a file's name or a plugin's
            name and version.
        data_hashes: The hashes of a plugin's data files, which are part of the formula's version.

    Raises:
        UspaceError: If the function, its name, its label or its needs cannot be used.
    """

    def __init__(
        self, function: Any, name: str, source: str, data_hashes: Iterable[str] = ()
    ) -> None:
        if not name.isidentifier() or not name.isascii() or name.startswith("_"):
            raise UspaceError(
                f"{name!r} cannot name a score. A function's name starts with a letter, and has "
                "only ASCII letters, digits and underscores."
            )
        try:
            # Check that the function accepts one argument. The string is only a placeholder.
            inspect.signature(function).bind("a trace")
        except (TypeError, ValueError) as error:
            raise UspaceError(
                f"{source} has no function {name} that takes one trace. Define it as "
                f"`def {name}(trace):`, returning a number."
            ) from error
        # A function without the decorator `@scorer` has no options.
        options = getattr(function, SCORER_OPTIONS_ATTRIBUTE, {})
        self.function: Callable[[Trace], Any] = function
        self.name = name
        self.source = source
        self.label = _checked_label(options.get("label"), name)
        self.needs = _checked_needs(options.get("needs", ()), name)
        self.definition = first_paragraph(function) or NO_DEFINITION
        self._data_hashes = sorted(data_hashes)
        self._hasher = FormulaHasher(function)
        # The version also depends on the global lists and dicts that the function uses. The hasher
        # reads their contents only once, in its first `version()` call. Make that call now, before
        # the function can run and change them, for example by filling a cache.
        self._hasher.version()

    @property
    def rich_needs(self) -> set[RichSignal]:
        """The rich signals among `needs`. Computing them usually requires a replay."""
        return {signal for signal in get_args(RichSignal) if signal in self.needs}

    @property
    def version(self) -> str:
        """A hash of the function's code and, for a plugin, of its data files.

        The code is hashed again on each access, because a notebook may redefine a helper that the
        function calls.
        """
        code_version = self._hasher.version()
        if not self._data_hashes:
            return code_version
        return digest([code_version, self._data_hashes])[:VERSION_DIGITS]

    def record(self) -> FormulaRecord:
        """Return the formula's version and description."""
        return FormulaRecord(self.name, self.version, self.label, self.definition, self.source)

    def settings(self) -> Json:
        """Return the record as a JSON object, which is stored with the formula's values."""
        settings = self.record()._asdict()
        settings["function"] = settings.pop("name")  # Stored files call the name "function".
        return settings

    def __call__(self, trace: Trace) -> float:
        """Return the trace's score, or NaN if the function returns None, NaN or infinity."""
        value = self.evaluate(trace)
        return value if value is not None and math.isfinite(value) else math.nan

    def evaluate(self, trace: Trace) -> float | None:
        """Call the function, and return its result as a float, or None if it returns None.

        Unlike `__call__`, this lets the caller tell None from NaN and infinity.

        Raises:
            FormulaError: If the function fails, or returns neither a number nor None.
        """
        try:
            value = self.function(self._private_copy(trace))
            if value is None:
                return None
            # NumPy's strings have `__float__` too, and must not be taken for numbers.
            is_number = hasattr(value, "__float__") and not isinstance(value, str)
            # An array or a tensor is accepted if it holds exactly one element.
            if is_number and math.prod(np.shape(value)) == 1:
                return float(value.item() if hasattr(value, "item") else value)
        except (Exception, SystemExit) as error:  # The user's code may even call `sys.exit`.
            problem = f"it raised {type(error).__name__}: {truncate_text(printable(str(error)))}"
            # A rich signal that `needs` omits is None in the trace, so an error that mentions
            # NoneType probably means that the user forgot to declare the signal. A user who has
            # declared a rich signal already knows of `needs`, and gets no hint.
            if "NoneType" in problem and not self.rich_needs:
                problem += (
                    '. To read the likeliest tokens, declare @scorer(needs=("topk",)). '
                    'To read the hidden states, declare needs=("states",)'
                )
            raise FormulaError(problem) from error
        raise FormulaError(f"it returned a {type(value).__name__}, and not one number")

    def _private_copy(self, trace: Trace) -> Trace:
        """Return a copy that the function may change in place, without harm to other scores.

        The copy has only the rich signals that `needs` declares. Otherwise a function that forgot
        to declare a signal would work only when another score happens to need the same signal.
        """
        new_fields: dict[str, Any] = {}
        # `RICH_FIELDS` maps each rich signal to its fields in `Trace`. For example, "topk" has the
        # fields `topk_ids` and `topk_logprobs`.
        for signal, field_names in RICH_FIELDS.items():
            if signal not in self.needs:
                for name in field_names:
                    new_fields[name] = None
        for name, value in vars(trace).items():
            # `vars` also lists cached properties, but `replace` accepts only dataclass fields.
            is_array_field = isinstance(value, np.ndarray) and name in trace.__dataclass_fields__
            if is_array_field and name not in new_fields:
                new_fields[name] = value.copy()
        return replace(trace, **new_fields)


def with_signal_check(function: Any, needs: Any) -> Any:
    """Wrap a function so that it raises a clear error if its trace lacks a needed rich signal.

    A user may call the function directly on a stored trace, whose rich signals are None. Without
    this check, the call would fail with an obscure error. A function that needs no rich signal is
    returned unchanged. Wrapping does not change the formula's version, because `FormulaHasher`
    follows the attribute `__wrapped__` to the user's function.
    """
    rich_needs = [signal for signal in RICH_FIELDS if signal in _as_tuple(needs)]
    if not rich_needs:
        return function
    name = function.__name__

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):  # The trace may be passed by keyword.
            if not isinstance(argument, Trace):
                continue
            if not all(argument.has(signal) for signal in rich_needs):
                raise UspaceError(
                    f"{name} needs {' and '.join(rich_needs)}, and this trace lacks that data. "
                    f'Use model.score(trace)["{name}"], which computes the data by a replay.'
                )
        return function(*args, **kwargs)

    return checked


def first_paragraph(function: Any) -> str:
    """Return the first paragraph of a function's docstring on one line, or ""."""
    # For a callable object, such as a `functools.partial`, `getdoc` would describe its class.
    docstring = inspect.getdoc(function) if inspect.isroutine(function) else None
    paragraph, _, _ = (docstring or "").partition("\n\n")
    return " ".join(paragraph.split())


def _checked_label(label: object, name: str) -> str:
    """Return the label on one line, or the score's name if no label is given."""
    if label is None:
        return name
    if not isinstance(label, str) or not label.strip():
        raise UspaceError(f'The label of {name} must be a text, such as label="Late entropy".')
    return " ".join(label.split())


def _checked_needs(needs: Any, name: str) -> tuple[Need, ...]:
    """Return `needs` as a tuple, after checking that each names a signal."""
    signals = _as_tuple(needs)
    for signal in signals:
        if signal not in NEEDS:
            raise UspaceError(
                f"{name} has {signal!r} in its needs. Choose from {', '.join(NEEDS)}."
            )
    return signals


def _as_tuple(needs: Any) -> tuple[Any, ...]:
    """Return `needs` as a tuple.

    A single name is accepted too, because users often write `("topk")` for `("topk",)`.
    """
    is_collection = isinstance(needs, tuple | list | set | frozenset)
    return tuple(needs) if is_collection else (needs,)
