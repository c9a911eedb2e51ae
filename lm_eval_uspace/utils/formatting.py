"""Numbers and lists as the report words them. Shares and metrics are shown in percent."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lm_eval_uspace.analysis.stats.intervals import Comparison, Interval

NOT_AVAILABLE = "n/a"
NAMED_SET = re.compile(r"(?P<task>.+?)(?: \((?P<file>.+)\))?(?: \[(?P<tag>[0-9a-f]{8})\])?")
"""A task as a report names it: with its file among several, and its tag among versions."""
_METRICS = {"auroc": "AUROC", "auprc": "AUPRC", "aurc": "AURC", "prr": "PRR"}


def percent(value: float, *, signed: bool = False) -> str:
    return NOT_AVAILABLE if math.isnan(value) else f"{100 * value:{'+' if signed else ''}.1f}"


def interval_bounds(low: float, high: float, *, signed: bool = False) -> str:
    if math.isnan(low):
        return ""
    return f"({percent(low, signed=signed)}, {percent(high, signed=signed)})"


def confidence_level(value: float) -> str:
    return f"{100 * value:.4g}%"


def utc_time(date: datetime) -> str:
    return f"{date:%Y-%m-%d %H:%M} UTC"


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def part_of_total(n: int, total: int) -> str:
    return f"{n:,}" if n == total else f"{n:,} of {total:,}"


def join_with_and(names: Iterable[str]) -> str:
    *first, last = list(names)
    return f"{', '.join(first)} and {last}" if first else last


def metric_name(metric: str) -> str:
    if metric == "auroc_bal":
        return "balanced AUROC"
    name = _METRICS[metric.removesuffix("_lc")]
    return f"length-controlled {name}" if metric.endswith("_lc") else name


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Nested settings under dotted names, as text."""
    flat: dict[str, str] = {}
    for key, value in sorted(values.items()):
        if isinstance(value, Mapping) and value:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value if isinstance(value, str) else json.dumps(value)
    return flat


def assignments(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={shortened(text)}" for key, text in flattened(values).items())


def shortened(text: str, limit: int = 200) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."


def printable(text: str) -> str:
    """On one line, and without characters that could steer a terminal."""
    return "".join(char if char.isprintable() else " " for char in text)


def without_escapes(text: str) -> str:
    """With its lines and tabs, but without the control codes that could steer a terminal."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", " ", text)


def with_interval(found: "Interval | Comparison", *, signed: bool = False) -> str:
    bounds = interval_bounds(found.low, found.high, signed=signed)
    return f"{percent(found.value, signed=signed)} {bounds}".strip()


def tagged(name: str, tag: str) -> str:
    """Tells apart two settings of a model, or two versions of a task's items."""
    return f"{name} [{tag}]"


def untagged(label: str) -> str:
    return re.sub(r" \[([0-9a-f]{8,}|[^][]+=[^][]*)\]$", "", label)


def whole_words(text: str, *, is_cut: bool) -> str:
    """Without the last word of a text that was cut off, since 9 may be the start of 95."""
    return re.sub(r"\S+$", "", text) if is_cut else text
