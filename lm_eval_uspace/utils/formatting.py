"""Turn numbers, lists and settings into text for reports and messages.

Shares and metrics are fractions in the code, and are shown in percent.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, Protocol

NOT_AVAILABLE = "n/a"
TASK_LABEL = re.compile(
    r"""
    (?P<task>.+?)
    (?:[ ]\((?P<file>.+)\))?           # The file, if the task was run on several.
    (?:[ ]\[(?P<tag>[0-9a-f]{8})\])?   # A hash, if the task has several versions.
    """,
    re.VERBOSE,
)
"""Matches a task's name in a report, such as "uspace_custom (exam.csv) [0a1b2c3d]"."""
# In this pattern, `[^][]` matches any character except a square bracket.
_TRAILING_TAG = re.compile(
    r"""
    [ ]\[
    (   [0-9a-f]{8,}      # A hash, as in "my-model [0a1b2c3d]",
    |   [^][]+=[^][]*     # or settings, as in "my-model [temperature=0.7]".
    )
    \]$
    """,
    re.VERBOSE,
)
_UNSAFE_CHARACTER = re.compile(
    "["
    "\0-\x08\x0b-\x1f"  # ASCII control codes, except the tab and the newline.
    "\x7f-\x9f"  # Delete, and the 8-bit control codes.
    "\u202a-\u202e\u2066-\u2069"  # Marks that change the direction of the text.
    "\ud800-\udfff"  # Lone surrogates, which cannot be encoded.
    "]"
)
_MAX_DECIMALS = 6  # For a signed percentage that is close to zero. See `percent`.
_METRIC_NAMES = {"auroc": "AUROC", "auprc": "AUPRC", "aurc": "AURC", "prr": "PRR"}


class _Estimate(Protocol):
    """Any object that has a value and the two ends of a confidence interval."""

    @property
    def value(self) -> float: ...
    @property
    def low(self) -> float: ...
    @property
    def high(self) -> float: ...


def percent(value: float, *, signed: bool = False) -> str:
    """Format a fraction in percent: 0.123 gives "12.3", or "+12.3" if `signed`. NaN gives "n/a".

    A signed value that would round to "+0.0" gets more decimals, as in "+0.03", because a report's
    conclusions depend on whether a difference is above or below zero.
    """
    if math.isnan(value):
        return NOT_AVAILABLE
    if not signed:
        return f"{100 * value:.1f}"
    for decimals in range(1, _MAX_DECIMALS + 1):
        text = f"{100 * value:+.{decimals}f}"
        if float(text) != 0:
            return text
    return "0.0"  # The value is zero to every decimal that was tried, so it gets no sign.


def format_interval(low: float, high: float, *, signed: bool = False) -> str:
    """Format an interval in percent, as in "(61.0, 70.2)". Return "" if its ends are NaN."""
    if math.isnan(low):
        return ""
    return f"({percent(low, signed=signed)}, {percent(high, signed=signed)})"


def format_with_interval(estimate: _Estimate, *, signed: bool = False) -> str:
    """Format a value and its interval in percent, as in "65.4 (61.0, 70.2)"."""
    bounds = format_interval(estimate.low, estimate.high, signed=signed)
    return f"{percent(estimate.value, signed=signed)} {bounds}".strip()


def percent_with_symbol(value: float) -> str:
    """Format a fraction with a percent sign and up to 4 significant digits: 0.95 gives "95%"."""
    return f"{100 * value:.4g}%"


def utc_time(date: datetime) -> str:
    """Format a time that is already in UTC, to the minute."""
    return f"{date:%Y-%m-%d %H:%M} UTC"


def counted(n: int, noun: str) -> str:
    """Format a count with its noun, as in "1 answer" or "1,200 answers"."""
    plural_ending = "" if n == 1 else "s"
    return f"{n:,} {noun}{plural_ending}"


def part_of_total(n: int, total: int) -> str:
    """Format a count as in "3 of 10", or as just "10" if it equals the total."""
    return f"{n:,}" if n == total else f"{n:,} of {total:,}"


def join_with_and(names: Iterable[str]) -> str:
    """Join one or more names, as in "a, b and c"."""
    *leading, last = names
    return f"{', '.join(leading)} and {last}" if leading else last


def metric_title(metric: str) -> str:
    """Return a metric's name for readers: `auroc_lc` gives "length-controlled AUROC"."""
    # The ending `_lc` stands for the length control, and `_bal` for the balanced one.
    if metric == "auroc_bal":
        return "balanced AUROC"
    name = _METRIC_NAMES[metric.removesuffix("_lc")]
    return f"length-controlled {name}" if metric.endswith("_lc") else name


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Flatten nested settings to text under dotted names: {"a": {"b": 1}} gives {"a.b": "1"}."""
    flat: dict[str, str] = {}
    for key, value in sorted(values.items()):
        name = f"{prefix}{key}"
        # An empty mapping is written as "{}", so that its name does not vanish.
        if isinstance(value, Mapping) and value:
            flat |= flatten_settings(value, prefix=f"{name}.")
        else:
            flat[name] = value if isinstance(value, str) else json.dumps(value)
    return flat


def format_assignments(values: Mapping[str, Any]) -> str:
    """Format nested settings on one line, as in "a.b=1, c=text". Long values are cut short."""
    return ", ".join(
        f"{key}={truncate_text(text)}" for key, text in flatten_settings(values).items()
    )


def truncate_text(text: str, limit: int = 200) -> str:
    """Cut a text after `limit` characters, and mark the cut with three dots."""
    return text if len(text) <= limit else f"{text[:limit]}..."


def printable(text: str) -> str:
    """Replace every unprintable character with a space, which also puts the text on one line."""
    return "".join(char if char.isprintable() else " " for char in text)


def without_control_codes(text: str) -> str:
    """Replace characters that could disrupt a terminal with spaces. Newlines and tabs are kept."""
    return _UNSAFE_CHARACTER.sub(" ", text)


def add_tag(name: str, tag: str) -> str:
    """Add a tag to a name, to tell apart two settings of a model or two versions of a task."""
    return f"{name} [{tag}]"


def remove_tag(name: str) -> str:
    """Remove a name's tag, if it is a hash or settings. Other text in square brackets is kept."""
    return _TRAILING_TAG.sub("", name)


def drop_cut_word(text: str, *, is_cut: bool) -> str:
    """Drop the last word of a truncated (`is_cut`) text, unless white space follows that word.

    The word may be incomplete: "Confidence: 9" could be the start of "Confidence: 95".
    """
    # `\Z` matches only at the very end. `$` would also match before a final line break.
    return re.sub(r"\S+\Z", "", text) if is_cut else text
