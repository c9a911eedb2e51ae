"""`UserFormula`, a score that a user wrote as a Python function from a trace to a number.

A formula reaches us through the decorator `scorer`, a plugin package, or `uspace score --add`.
Each of these makes a `UserFormula`, which checks the function, calls it safely, and knows its
version.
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
"""The attribute in which `scorer` leaves a function's `label` and `needs`."""
NO_DEFINITION = "A score of your own, taken as it is."
"""The definition that the report gives for a function without a docstring."""
NEEDS = (*get_args(RichSignal), *get_args(Signal))
"""The names of all signals that a formula can declare in its `needs`."""


class FormulaError(Exception):
    """A user's formula raised an error on one trace, or returned something that is no number."""


class FormulaRecord(NamedTuple):
    """What a report or a gate knows of a formula. It is stored, so they need not load the code."""

    name: str
    version: str
    label: str
    definition: str
    source: str

    @classmethod
    def from_stored(cls, stored: StoredScore) -> "FormulaRecord | None":
        """Return the record that is stored with a user's score, or None for any other method."""
        if not stored.formula_version:
            return None
        settings = stored.settings  # Releases before 0.4 stored no description.
        return cls(
            name=stored.method,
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
        source: Where the function comes from, for the report. A package has its name and version.
        data_hashes: The hashes of a package's data files, which count towards the version.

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
            inspect.signature(function).bind("a trace")  # This does not call the function.
        except (TypeError, ValueError) as error:
            raise UspaceError(
                f"{source} has no function {name} that takes one trace. Define it as "
                f"`def {name}(trace):`, returning a number."
            ) from error
        options = getattr(
            function, SCORER_OPTIONS_ATTRIBUTE, {}
        )  # Empty for a function that is not under `@scorer`.
        self.function: Callable[[Trace], Any] = function
        self.name = name
        self.source = source
        self.label = _checked_label(options.get("label"), name)
        self.needs = _checked_needs(options.get("needs", ()), name)
        self.definition = first_paragraph(function) or NO_DEFINITION
        self._data_hashes = sorted(data_hashes)
        self._hasher = FormulaHasher(function)
        # The hasher remembers the lists and dicts that the function uses as it first sees them. It
        # must see them now, before a call of the function can change them.
        self._hasher.version()

    @property
    def rich_needs(self) -> set[RichSignal]:
        """The needs that a stored trace usually lacks, so that they take a replay."""
        return {signal for signal in get_args(RichSignal) if signal in self.needs}

    @property
    def version(self) -> str:
        """A hash that changes whenever the code behind the values does."""
        code_version = self._hasher.version()
        if not self._data_hashes:
            return code_version
        return digest([code_version, self._data_hashes])[:VERSION_DIGITS]

    def record(self) -> FormulaRecord:
        """Return the formula's version and description."""
        return FormulaRecord(self.name, self.version, self.label, self.definition, self.source)

    def settings(self) -> Json:
        """Return the record as the settings under which the formula's values are stored."""
        settings = self.record()._asdict()
        settings["function"] = settings.pop("name")  # The stored format has this key for it.
        return settings

    def __call__(self, trace: Trace) -> float:
        """Return the trace's score, or NaN where it is undefined or infinite."""
        value = self.evaluate(trace)
        return value if value is not None and math.isfinite(value) else math.nan

    def evaluate(self, trace: Trace) -> float | None:
        """Return what the function gives. Any type of number will do, such as a tensor.

        Raises:
            FormulaError: If the function fails, or returns neither a number nor None.
        """
        try:
            value = self.function(self._private_copy(trace))
            if value is None:
                return None
            # NumPy's strings have `__float__` too, and must not be taken for numbers.
            is_number = hasattr(value, "__float__") and not isinstance(value, str)
            # An array or a tensor will do if it holds exactly one element.
            if is_number and math.prod(np.shape(value)) == 1:
                return float(value.item() if hasattr(value, "item") else value)
        except (Exception, SystemExit) as error:  # The user's code can fail in any way.
            problem = f"it raised {type(error).__name__}: {truncate_text(printable(str(error)))}"
            # A rich signal that was not declared is None, which is the likely cause of this error.
            if "NoneType" in problem and not self.rich_needs:
                problem += '. To read the top 20 or the states, declare @scorer(needs=("topk",))'
                problem += ' or needs=("states",)'
            raise FormulaError(problem) from error
        raise FormulaError(f"it returned a {type(value).__name__}, and not one number")

    def _private_copy(self, trace: Trace) -> Trace:
        """Return a copy that the function may change in place, without harm to other scores.

        The copy has no rich signal that the function did not ask for. Otherwise a function that
        forgot to declare one would work only while another score happens to need it.
        """
        arrays: dict[str, Any] = {}
        # `RICH_FIELDS` maps each rich signal to its fields, as "topk" to `topk_ids` and
        # `topk_logprobs`.
        for signal, names in RICH_FIELDS.items():
            if signal not in self.needs:
                arrays.update(dict.fromkeys(names))  # This sets the signal's fields to None.
        for name, value in vars(trace).items():
            # `vars` can also hold cached properties, which `replace` does not take.
            is_array_field = isinstance(value, np.ndarray) and name in trace.__dataclass_fields__
            if is_array_field and name not in arrays:
                arrays[name] = value.copy()
        return replace(trace, **arrays)


def with_signal_check(function: Any, needs: Any) -> Any:
    """Return the function, wrapped so that a direct call explains a lacking rich signal.

    A stored trace has None in place of the top 20 and the states, so the function would fail with
    an obscure error. A function that needs neither signal is returned as it is. The wrapper does
    not count towards a formula's version.
    """
    rich_needs = [signal for signal in RICH_FIELDS if signal in _as_tuple(needs)]
    if not rich_needs:
        return function
    name = function.__name__

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Trace) and not all(map(argument.has, rich_needs)):
                raise UspaceError(
                    f"{name} needs {' and '.join(rich_needs)}, and this trace lacks that. Use "
                    f'model.score(trace)["{name}"], which replays it on the model\'s weights.'
                )
        return function(*args, **kwargs)

    return checked


def first_paragraph(function: Any) -> str:
    """Return the first paragraph of a function's docstring on one line, or ""."""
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
    """Return `needs` as a tuple. A single name will do, since `("topk")` is a common slip."""
    is_collection = isinstance(needs, tuple | list | set | frozenset)
    return tuple(needs) if is_collection else (needs,)
