"""The options of a report, shared by the command `uspace report` and the function `analyze`.

Each field is a flag of the command and a keyword of `analyze`: the field `compare_models` is the
flag `--compare-models`. To add an option, add a field. `cli/arguments.py` builds the flags from
the fields.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeVar

from lm_eval_uspace.analysis.stats.intervals import RESAMPLES
from lm_eval_uspace.utils.errors import UspaceError

ValueType = Literal["text", "number", "path", "texts", "paths", "names"]
"""The type of an option's value. The plurals are lists, and "names" is also split at commas."""
LIST_KINDS: tuple[ValueType, ...] = ("texts", "paths", "names")
"""The value types that are lists."""
# Lets `from_keywords` return the class that it was called on.
OptionsType = TypeVar("OptionsType", bound="ReadingOptions")


def option(value_type: ValueType, metavar: str, about: str, default: Any = None) -> Any:
    """Declare an option as a dataclass field, with the placeholder and help text of its flag."""
    metadata = {"kind": value_type, "metavar": metavar, "help": about}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class ReadingOptions:
    """The options for reading answers, which `uspace calibrate` and `uspace apply` also take."""

    # Examples: "careful" grades by that rule and ignores people's labels, "careful+labels" lets the
    # labels overrule it, and "exact_match,strict-match" names a built-in task's metric and filter.
    grading: str | None = option(
        "text",
        "RULE",
        "how to grade: paper, careful, judge, or METRIC,FILTER of a built-in task; stored labels "
        "are ignored unless you append +labels (default: stored labels where there are any, "
        "otherwise the rule that the runs recorded)",
    )
    column: Sequence[str] = option(
        "texts",
        "OURS=THEIRS",
        "what your table calls one of our columns, such as length=n_tokens; repeat it for several",
        default=(),
    )
    confidence: Sequence[str] = option(
        "texts",
        "NAME",
        "a table's score in which higher means more likely right; repeat it for several",
        default=(),
    )
    encoding: str | None = option(
        "text",
        "NAME",
        "the text encoding of a table that is not saved as Unicode, such as cp1252 for Western "
        "Windows",
    )

    @classmethod
    def from_keywords(cls: type[OptionsType], keywords: Mapping[str, Any]) -> OptionsType:
        """Build the options from parsed flags, or from the keywords of a Python call.

        A value of None selects the default. A list option also accepts a single value, or a dict:
        `column={"length": "n_tokens"}` means `column=["length=n_tokens"]`.
        """
        value_types = {declared.name: declared.metadata["kind"] for declared in fields(cls)}
        values = {}
        for name, value in keywords.items():
            if name not in value_types:
                choices = ", ".join(value_types)
                raise UspaceError(f"There is no option {name!r}. Choose from {choices}.")
            if value is not None:
                values[name] = _convert(name, value_types[name], value)
        return cls(**values)


@dataclass(frozen=True)
class ReportOptions(ReadingOptions):
    """All options of a report."""

    # The inputs of the fitted score `combined`, which always uses the answer's length as well.
    scores: Sequence[str] | None = option(
        "names",
        "A,B",
        "the scores to fit on, beside length (default: a run's single-pass scores, or all of a "
        "table's)",
    )
    out: Path = option(
        "path",
        "DIR",
        "where to write the report (default: ./uspace_report)",
        default=Path("uspace_report"),
    )
    show: Sequence[str] | None = option(
        "names",
        "A,B",
        "the scores that tables and plots show, in this order; the CSV files keep every score "
        "(default: every score, except duplicates of another score)",
    )
    compare: Sequence[str] = option(
        "texts",
        "FIRST:SECOND[:METRIC]",
        "two scores to compare, in place of the default pairs; for example, ulens:msp:auroc_lc "
        "compares ulens with msp by the length-controlled AUROC; repeat it for several",
        default=(),
    )
    compare_models: str | None = option(
        "text",
        "A:B",
        "compare two models: give A's results minus B's, on the items that both have; name each "
        "model by its run folder, or by any part of its name in the report, such as block=25",
    )
    control: Sequence[str] = option(
        "texts",
        "NAME",
        "also control for this column, by comparing only answers with similar values in it; NAME "
        "can be difficulty, which is added automatically with six models or more; repeat the flag "
        "for several",
        default=(),
    )
    cascade: str | None = option(
        "text",
        "A:B",
        "show the accuracy and the cost if model A passes the questions on which it is least sure "
        "to model B; name the models as for --compare-models",
    )
    cost: Sequence[str] = option(
        "texts",
        "A=PRICE,B=PRICE",
        "what a token costs with each model of the cascade (default: 1)",
        default=(),
    )
    same_task: Sequence[str] = option(
        "texts",
        "A=B",
        "treat tasks A and B as one task, in which equal ids mean the same question",
        default=(),
    )
    leaderboard: Sequence[Path] = option(
        "paths",
        "PATH",
        "lm-eval's results for triviaqa, mmlu_pro or leaderboard_mmlu_pro, to compare with the "
        "results of our tasks",
        default=(),
    )
    # A comparison needs more resamples, because its interval is corrected for multiple comparisons.
    resamples: int = option(
        "number",
        "N",
        "bootstrap resamples per interval (default: 1000; comparisons use 2N or more)",
        default=RESAMPLES,
    )


def _convert(name: str, value_type: ValueType, value: Any) -> Any:
    """Return an option's value in the type of its field."""
    if value_type == "number":
        if not isinstance(value, Integral):
            raise UspaceError(f"{name} must be a whole number, and not {value!r}.")
        return int(value)
    if value_type not in LIST_KINDS:
        return _convert_one(name, value_type, value)
    if isinstance(value, Mapping):
        value = [f"{key}={entry}" for key, entry in value.items()]
    elif isinstance(value, str) or not isinstance(value, Iterable):
        value = [value]
    entries = [_convert_one(name, value_type, entry) for entry in value]
    if value_type != "names":
        return entries
    # For example, ["msp, ulens", "length"] gives three names.
    joined = ",".join(map(str, entries))
    names = [word.strip() for word in joined.split(",") if word.strip()]
    if not names:
        raise UspaceError(f"{name} is empty. Give one name, or several with commas between.")
    return names


def _convert_one(name: str, value_type: ValueType, value: Any) -> str | Path:
    """Return a single value, or one entry of a list, as a path or a string."""
    if value_type in ("path", "paths") and isinstance(value, str | PathLike):
        return Path(value).expanduser()
    if not isinstance(value, str):
        raise UspaceError(f"{name} takes text, written as on the command line, but got {value!r}.")
    return value
